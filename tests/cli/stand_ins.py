"""The peers' interfaces on the CPU. Each reads its mask as its library documents it, and checks what that checks."""

import sys
from types import SimpleNamespace

import torch

import magi
from tests import oracle


def install(monkeypatch):
    flash = SimpleNamespace(flash_attn_func=_flash, flash_attn_varlen_func=_flash_varlen)
    modules = dict.fromkeys(("flash_attn", "flash_attn_interface", "flash_attn.cute"), flash) | {
        "flash_attn.cute.block_sparsity": SimpleNamespace(BlockSparseTensorsTorch=_block_tables),
        "cudnn.flex_attention": SimpleNamespace(create_mask_plan=_mask_plan, flex_attn_func=_planned),
        "magi_attention.api": SimpleNamespace(flex_flash_attn_func=_flexible),
    }
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)


def _assert_tables(*tables):
    assert all(x.dtype == torch.int32 and x.is_contiguous() for x in tables)


def _documents(cu_q, cu_k, *, causal=False, window_size=(-1, -1)):
    window = tuple(None if side < 0 else side for side in window_size)
    return magi.Mask.from_cu_seqlens(cu_q, cu_k, causal=causal, window=window).to_dense()


def _flash_varlen(q, k, v, *, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, **options):
    _assert_tables(cu_seqlens_q, cu_seqlens_k)
    assert (max_seqlen_q, max_seqlen_k) == (cu_seqlens_q.diff().max(), cu_seqlens_k.diff().max())
    return oracle.attention(q, k, v, _documents(cu_seqlens_q, cu_seqlens_k, **options))[0]


def _flash(q, k, v, *, block_sparse_tensors=None, block_sparse_tensors_bwd=None, **options):
    (q,), (k,), (v,) = q, k, v
    if block_sparse_tensors is None:
        dense = _documents([0, len(q)], [0, len(k)], **options)
    else:
        assert torch.equal(block_sparse_tensors, block_sparse_tensors_bwd.mT)
        dense = _sparse(*block_sparse_tensors[..., : len(q), : len(k)], **options).numpy()
    return oracle.attention(q, k, v, dense)[0][None], None


def _block_tables(*lists, block_size):
    """By head, which pairs lie in partly visible blocks, and which in wholly visible ones."""
    _assert_tables(*lists)
    tables = torch.zeros(2, *lists[1].shape[1:], dtype=torch.bool)
    for table, counts, columns in zip(tables, lists[::2], lists[1::2], strict=True):
        for row, count, listed in zip(table.flatten(0, 1), counts.flatten(), columns.flatten(0, 2), strict=True):
            row[listed[:count]] = True
    return tables.repeat_interleave(block_size[0], 2).repeat_interleave(block_size[1], 3)


def _sparse(partly, wholly, mask_mod=None, aux_tensors=()):
    _assert_tables(*aux_tensors)
    assert not (partly & wholly).any()
    index = torch.arange(partly.shape[-1])
    return wholly | partly & (mask_mod(0, 0, index[:, None], index[None], None, aux_tensors) if mask_mod else True)


def _mask_plan(mask_func, q, k, v, *, build_backward, cu_seqlens_q=None, **varlen):
    """A key is visible if an even number of its query's endpoints lie at or before it, counted in its sequence."""
    assert build_backward and q.ndim == (3 if varlen else 4)
    edges = torch.tensor([0, q.shape[-3]], dtype=torch.int32) if cu_seqlens_q is None else cu_seqlens_q
    _assert_tables(mask_func, edges)
    sequences = []
    for endpoints in mask_func[0].split(edges.diff().tolist(), dim=1):
        count, length = endpoints.shape
        assert count % 2 and (endpoints.diff(dim=0) >= 0).all() and 0 <= endpoints.min() <= endpoints.max() <= length
        sequences.append((endpoints[..., None] <= torch.arange(length)).sum(0) % 2 == 0)
    return q.shape, torch.block_diag(*sequences).numpy()


def _planned(q, k, v, *, mask_plan):
    shape, dense = mask_plan
    assert q.shape == shape
    return oracle.attention(*(x.flatten(0, -3) for x in (q, k, v)), dense)[0].reshape(shape)


def _flexible(q, k, v, q_ranges, k_ranges, *, attn_type_map):
    mask = magi.Mask.from_ranges(q_ranges, k_ranges, attn_type_map, shape=(len(q), len(k)))
    return oracle.attention(q, k, v, mask.to_dense())
