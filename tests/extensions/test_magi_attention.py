"""MagiAttention's calls, against the signatures and conventions of its source, and in programs like its examples."""

import inspect

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.checkpoint import checkpoint

from magi_extensions import magi_attention
from magi_extensions.magi_attention import (
    AttnMaskType,
    AttnOverlapMode,
    AttnRange,
    AttnRanges,
    DispatchConfig,
    DistAttnConfig,
    GrpCollConfig,
    MinHeapDispatchAlg,
    OverlapConfig,
    SequentialDispatchAlg,
    UniformOverlapAlg,
    calc_attn,
    clear_cache,
    compute_pad_size,
    dispatch,
    flex_flash_attn_func,
    get_most_recent_key,
    get_position_ids,
    infer_varlen_mask_from_batch,
    magi_attn_flex_key,
    magi_attn_varlen_dispatch,
    magi_attn_varlen_key,
    make_flex_key_for_new_mask_after_dispatch,
    make_varlen_key_for_new_mask_after_dispatch,
    roll,
    squash_batch_dim,
    undispatch,
)
from tests import ranks
from tests.extensions.definitions import assert_same, attention, draw, sequences

# Slices of each type, wide and tall, among them an empty one. Rows 27 and 28 see nothing.
Q_RANGES = [[0, 6], [6, 9], [9, 16], [16, 19], [19, 25], [25, 27], [25, 27], [4, 4]]
K_RANGES = [[0, 10], [3, 11], [12, 16], [10, 18], [18, 22], [20, 29], [0, 3], [0, 29]]
TYPES = [0, 1, 1, 2, 2, 3, 0, 1]
TOKENS = 29

KEY = "num_heads_q, num_heads_kv, head_dim, pad_size, cp_group_or_mesh"
VARLEN = f"cu_seqlens_q, cu_seqlens_k, {KEY}, causal=False, window_size=(-1, -1), dist_attn_config='CONFIG'"
FLEX = (
    f"q_ranges, k_ranges, attn_mask_type, total_seqlen_q, total_seqlen_k, {KEY}, dist_attn_config='CONFIG', "
    "is_same_source=True, is_q_permutable=True, is_k_permutable=True, chunk_size=None"
)
# MagiAttention's own, less the keywords in UNUSED.
SIGNATURES = {
    "flex_flash_attn_func": "q, k, v, q_ranges=None, k_ranges=None, attn_type_map=None, *, sink=None, "
    "sink_layout='sh', softmax_scale=None, softcap=0.0, deterministic=False, return_max_logits=False",
    "magi_attn_flex_key": FLEX,
    "magi_attn_flex_dispatch": f"x, {FLEX}",
    "magi_attn_varlen_key": f"{VARLEN}, chunk_size=None",
    "magi_attn_varlen_dispatch": f"x, {VARLEN}, chunk_size=None",
    "make_flex_key_for_new_mask_after_dispatch": "q_ranges, k_ranges, attn_mask_type, key_for_dispatch, "
    "dist_attn_config=None",
    "make_varlen_key_for_new_mask_after_dispatch": "cu_seqlens_q, cu_seqlens_k, key_for_dispatch, causal=False, "
    "window_size=(-1, -1), dist_attn_config=None",
    "dispatch": "x, key, pad_value=0.0",
    "undispatch": "x, key, is_partial_grad=False",
    "roll": "x, shift, dim, key",
    "roll_simple": "x, shift, dim, key",
    "clear_cache": "cp_group=None",
    "calc_attn": "q, k, v, key, sink=None, softmax_scale=None, softcap=0.0, return_max_logits=False",
    "get_position_ids": "key",
    "get_most_recent_key": "cp_group=None",  # It requires the group.
    "compute_pad_size": "total_seqlen_q, cp_size, chunk_size",
    "squash_batch_dim": "x",
    "infer_varlen_mask_from_batch": "batch_size, seq_len, device=None",  # Its default is "cuda".
    "infer_attn_mask_from_sliding_window": "q_range, k_range, window_size",
    "infer_attn_mask_from_cu_seqlens": "cu_seqlens_q, cu_seqlens_k, causal=False, window_size=(-1, -1), "
    "global_window_size=0",
    "apply_padding": "q_ranges, k_ranges, attn_mask_type, total_seqlen, pad_size",
    "pad_at_dim": "x, dim, pad_size, value=0.0, side='right'",
    "unpad_at_dim": "x, dim, pad_size",
    "AttnForwardMeta": "lse, max_logits",
}
# The other keywords of its flex_flash_attn_func, before and after it renamed some, with their defaults.
UNUSED = {
    "sm_margin": 0,
    **dict.fromkeys(["q_block_size", "k_block_size", "sparse_k_block_size"], 1),
    **dict.fromkeys(["index_attn_indices", "index_sparse_indices"]),
    **dict.fromkeys(["ref_block_size", "max_seqlen_q", "max_seqlen_k", "swap_bwd_qk_loop"]),
    **dict.fromkeys([f"disable_{part}_atomic_reduction" for part in ("fwd", "bwd_dkv", "bwd_dq")], False),
    **dict.fromkeys(["auto_range_merge", "range_merge", "swap_ab", "pack_gqa", "cat_gqa"], False),
    **dict.fromkeys(["sparse_load", "block_sparse", "index_attn", "index_sparse", "profile_mode"], False),
}


def slices(types):
    visible = torch.zeros(TOKENS, TOKENS, dtype=torch.bool)
    for (q0, q1), (k0, k1), kind in zip(Q_RANGES, K_RANGES, types, strict=True):
        full = torch.ones(q1 - q0, k1 - k0, dtype=torch.bool)
        causal, inverse = full.tril((k1 - k0) - (q1 - q0)), full.triu()
        visible[q0:q1, k0:k1] = [full, causal, inverse, causal & inverse][kind]
    return visible


def summed(x, group):
    x = x.clone()
    dist.all_reduce(x, group=group)
    return x


def varlen_key(edges, group, pad_size=0, **options):
    edges = torch.tensor(edges, dtype=torch.int32)
    return magi_attn_varlen_key(edges, edges, 4, 2, 8, pad_size, group, **options)


@pytest.mark.parametrize("name", SIGNATURES)
def test_the_signatures_are_magiattentions(name):
    parameters = inspect.signature(getattr(magi_attention, name)).parameters.values()
    plain = [one.replace(annotation=one.empty) for one in parameters if one.kind != one.VAR_KEYWORD]
    plain = [one.replace(default="CONFIG") if isinstance(one.default, DistAttnConfig) else one for one in plain]
    assert str(inspect.Signature(plain)) == f"({SIGNATURES[name]})"


def test_its_other_keywords_are_taken_at_their_defaults():
    (x,), ranges = draw((8, 2, 8)), torch.tensor([[0, 8]], dtype=torch.int32)
    arguments = x, x, x, ranges, ranges
    assert torch.equal(flex_flash_attn_func(*arguments, **UNUSED)[0], flex_flash_attn_func(*arguments)[0])


@pytest.mark.parametrize(
    ("code", "name", "value", "wide", "tall"),
    [
        (0, "FULL", "full", [[0, 1, 2], [0, 1, 2]], [[0, 1], [0, 1], [0, 1]]),
        (1, "CAUSAL", "causal", [[0, 1], [0, 1, 2]], [[], [0], [0, 1]]),
        (2, "INVCAUSAL", "inv_causal", [[0, 1, 2], [1, 2]], [[0, 1], [1], []]),
        (3, "BICAUSAL", "bi_causal", [[0, 1], [1, 2]], [[], [], []]),
    ],
)
def test_each_type_has_its_code_its_name_and_its_keys(code, name, value, wide, tall):
    kind = AttnMaskType[name]
    assert AttnMaskType(value) is AttnMaskType.from_int_type(code) is kind and kind.to_int_type() == code
    q, v = torch.zeros(3, 1, 8, dtype=torch.bfloat16), torch.eye(3, 8, dtype=torch.bfloat16)[:, None]
    for rows, keys, seen in (2, 3, wide), (3, 2, tall):
        slices = [torch.tensor(x, dtype=torch.int32) for x in ([[0, rows]], [[0, keys]], [code])]
        out, meta = flex_flash_attn_func(q[:rows], q[:keys], v[:keys], *slices, return_max_logits=True)
        assert [row.nonzero().flatten().tolist() for row in out[:, 0]] == seen
        torch.testing.assert_close(meta.lse, torch.tensor([[len(row)] for row in seen]).log())
        assert (out.dtype, meta.max_logits.dtype, meta.max_logits.shape) == (q.dtype, torch.float32, (1,))


@pytest.mark.parametrize(
    ("types", "sink_shape", "options"),
    [
        (None, None, {}),
        (TYPES, None, {"softmax_scale": 0.7, "softcap": 1.5}),
        (TYPES, (3, 4), {}),
        (TYPES, (TOKENS, 2, 4), {}),
    ],
)
def test_flex_attention_follows_the_definition(device, types, sink_shape, options):
    q, k, v, *sinks = leaves = draw((TOKENS, 4, 8), *[(TOKENS, 2, 8)] * 2, *filter(None, [sink_shape]), device=device)
    options = options | {"sink": sinks[0] if sinks else None}
    ranges = [AttnRanges.from_ranges(x).to_tensor(device) for x in (Q_RANGES, K_RANGES)]
    ranges.append(types and torch.tensor(types, dtype=torch.int32, device=device))
    layout = "ssh" if sinks and sinks[0].ndim == 3 else "sh"
    out, meta = flex_flash_attn_func(q, k, v, *ranges, sink_layout=layout, return_max_logits=True, **options)
    wanted, lse, largest = attention(q, k, v, slices(types or [0] * 8), **options)
    assert_same(out, wanted, leaves)
    torch.testing.assert_close((meta.lse, meta.max_logits), (lse, largest))

    tuned, meta = flex_flash_attn_func(q, k, v, *ranges, sink_layout=layout, max_seqlen_q=7, sm_margin=8, **options)
    torch.testing.assert_close(tuned, out)
    assert meta.max_logits is None


def _quick_start(group, device):
    x, projection, sink = draw((TOKENS, 16), (64, 16), (2, 4), device=device)
    names = [AttnMaskType.FULL, "causal", AttnMaskType.INVCAUSAL, AttnMaskType.BICAUSAL]
    pad_size = compute_pad_size(total_seqlen_q=TOKENS, cp_size=group.size(), chunk_size=4)
    key = magi_attn_flex_key(
        q_ranges=AttnRanges.from_ranges(Q_RANGES),
        k_ranges=AttnRanges.from_ranges(K_RANGES),
        attn_mask_type=[names[kind] for kind in TYPES],
        total_seqlen_q=TOKENS,
        total_seqlen_k=TOKENS,
        num_heads_q=4,
        num_heads_kv=2,
        head_dim=8,
        pad_size=pad_size,
        chunk_size=4,
        cp_group_or_mesh=group,
        dist_attn_config=DistAttnConfig(
            dispatch_config=DispatchConfig(alg=MinHeapDispatchAlg()),
            overlap_config=OverlapConfig(mode=AttnOverlapMode.STATIC, degree=2, alg=UniformOverlapAlg()),
            grpcoll_config=GrpCollConfig(num_sms=24),
        ),
    )

    def project(x):
        return F.linear(x, projection / 4).view(-1, 8, 8).split([4, 2, 2], dim=1)

    local = dispatch(x, key=key)
    assert len(local) * group.size() == TOKENS + pad_size == key.total_seqlen_q
    assert get_position_ids(key).device == x.device
    out, meta = calc_attn(*project(local), key=key, sink=sink, softmax_scale=0.5, softcap=3.0, return_max_logits=True)
    out = undispatch(x=out, key=key)
    wanted, lse, largest = attention(*project(x), slices(TYPES), sink=sink, softmax_scale=0.5, softcap=3.0)
    torch.testing.assert_close((out, undispatch(meta.lse, key), meta.max_logits), (wanted, lse, largest))

    # Every rank gets the whole gradient of what it dispatched, and its own rows' part of the parameters'.
    dx, *parts = torch.autograd.grad(out.square().sum(), [x, projection, sink])
    gradients = torch.autograd.grad(wanted.square().sum(), [x, projection, sink])
    torch.testing.assert_close((dx, *(summed(part, group) for part in parts)), gradients)


@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_a_flex_key_gives_one_devices_results_and_gradients(device, world_size):
    ranks.run(world_size, _quick_start, device=device)


def _language_model(group, device):
    """One token carries all the loss. The attention layer finds its key as in MagiAttention's transformers example."""
    embedding, positions, head = leaves = draw((11, 64), (21, 64), (11, 32))
    tokens, labels = torch.arange(21).view(3, 7) % 11, torch.full((21,), -100).index_fill(0, torch.tensor(12), 5)
    cu_q, cu_k = infer_varlen_mask_from_batch(3, 7)
    pad_size = compute_pad_size(21, group.size(), 2)
    key = magi_attn_varlen_key(cu_q, cu_k, 4, 2, 8, pad_size, group, causal=True, chunk_size=2)
    assert get_most_recent_key() is get_most_recent_key(group) is key

    def logits(tokens, ids, attend):
        q, k, v = (embedding[tokens] + positions[ids]).view(-1, 8, 8).split([4, 2, 2], dim=1)
        return F.linear(attend(q, k, v)[0].flatten(1), head)

    visible, _ = sequences([0, 7, 14, 21], [0, 7, 14, 21], (21, 21), causal=True)
    wanted = F.cross_entropy(logits(tokens.flatten(), torch.arange(21), lambda *x: attention(*x, visible)), labels)
    gradients = torch.autograd.grad(wanted, leaves)
    local_tokens = dispatch(squash_batch_dim(tokens), key)
    local = logits(local_tokens, get_position_ids(key), lambda *x: calc_attn(*x, get_most_recent_key(group)))
    for loss in [
        F.cross_entropy(undispatch(local, key), labels),
        F.cross_entropy(undispatch(local, key, is_partial_grad=True), labels) / group.size(),
        F.cross_entropy(local, dispatch(labels, key, pad_value=-100), reduction="sum"),
    ]:
        parts = torch.autograd.grad(loss, leaves, retain_graph=True)
        torch.testing.assert_close([summed(part, group) for part in parts], list(gradients))


@pytest.mark.parametrize("world_size", [1, 2, 4])
def test_the_gradients_sum_to_one_devices_at_any_world_size(world_size):
    ranks.run(world_size, _language_model)


def _idle_in_a_checkpoint(group, device):
    edges = torch.tensor([0, 8])
    key = magi_attn_varlen_key(edges, edges, 4, 2, 8, 0, group, chunk_size=2)
    x = torch.arange(8.0).requires_grad_()

    def layer(x):
        whole = undispatch(dispatch(x, key), key)
        return whole if group.rank() else whole.tanh()  # Only rank 0 has a tensor to save.

    found, wanted = (torch.autograd.grad(y.sum(), x) for y in (checkpoint(layer, x, use_reentrant=False), layer(x)))
    torch.testing.assert_close(found, wanted)


def test_a_checkpoint_repeats_undispatch_on_all_ranks():
    ranks.run(2, _idle_in_a_checkpoint)


def _attend(q, k, v, key):
    out, meta = calc_attn(*(dispatch(x, key) for x in (q, k, v)), key)
    return undispatch(out, key), undispatch(meta.lse, key)


def _varlen_masks(group, device):
    q, k, v = leaves = draw((23, 4, 8), (23, 2, 8), (23, 2, 8))

    # A document keeps its bits when another changes.
    key = varlen_key([0, 15, 23], group)
    before, after = _attend(q, k, v, key)[0], _attend(q, k.index_fill(0, torch.tensor(5), 1), v, key)[0]
    assert torch.equal(before[15:], after[15:]) and not torch.equal(before[:5], after[:5])

    # A window of two to the left holds three keys.
    _, lse = _attend(q * 0, k, v, varlen_key([0, 23], group, window_size=(2, 0)))
    torch.testing.assert_close(lse.exp()[:, 0], torch.arange(1.0, 24).clamp(max=3).double())

    # Sequences may be empty on either side. Under a window, the queries beyond a sequence's keys see nothing.
    cu_q, cu_k = [0, 0, 12, 23, 23], [0, 4, 11, 20, 23]
    for options, blind in ({}, []), ({"causal": True}, []), ({"window_size": (1, 3)}, [0, 1, 2, 3, 4, 12, 13]):
        key = magi_attn_varlen_key(torch.tensor(cu_q), torch.tensor(cu_k), 4, 2, 8, 0, group, **options)
        visible, _ = sequences(cu_q, cu_k, (23, 23), **options)
        visible[blind] = False
        out, _ = _attend(q, k, v, key)
        assert_same(out, attention(q, k, v, visible)[0], leaves)
        assert not any(x[:4].any() or x[20:].any() for x in torch.autograd.grad(out.sum(), [k, v]))


def test_varlen_keys_keep_their_masks():
    ranks.run(2, _varlen_masks)


def _varlen_dispatch(group, device):
    (x,), edges = draw((9, 2, 8)), torch.tensor([0, 4, 9])
    local, key = magi_attn_varlen_dispatch(
        x, edges, edges, 2, 2, 8, 3, cp_group_or_mesh=group, causal=True, chunk_size=2
    )
    assert len(local) == 6
    visible, _ = sequences([0, 4, 9], [0, 4, 9], (9, 9), causal=True)
    assert_same(undispatch(calc_attn(local, local, local, key)[0], key), attention(x, x, x, visible)[0], [x])


def test_one_call_makes_a_key_and_dispatches():
    ranks.run(2, _varlen_dispatch)


def _new_masks(group, device):
    q, k, v = leaves = draw((TOKENS, 4, 8), *[(TOKENS, 2, 8)] * 2)
    first = varlen_key([0, TOKENS], group, 3, causal=True)
    local = [dispatch(x, first) for x in leaves]

    # The sequences may end before the tokens do.
    edges, ranges = [0, 11, 11, 27], [AttnRanges.from_ranges(x) for x in (Q_RANGES, K_RANGES)]
    window = make_varlen_key_for_new_mask_after_dispatch(*[torch.tensor(edges)] * 2, first, window_size=(3, 1))
    flex = make_flex_key_for_new_mask_after_dispatch(*ranges, [*map(AttnMaskType.from_int_type, TYPES)], window)
    assert get_most_recent_key(group) is flex
    for key, visible in [
        (first, torch.ones(TOKENS, TOKENS).tril().bool()),
        (window, sequences(edges, edges, (TOKENS, TOKENS), window_size=(3, 1))[0]),
        (flex, slices(TYPES)),
    ]:
        assert torch.equal(get_position_ids(key), get_position_ids(first))
        assert_same(undispatch(calc_attn(*local, key)[0], key), attention(q, k, v, visible)[0], leaves)


def test_keys_for_new_masks_serve_the_rows_already_dispatched():
    ranks.run(2, _new_masks)


def test_ranges_count_and_list_themselves():
    ranges = AttnRanges.from_ranges([[0, 5], [3, 6], [6, 6]])
    assert (ranges.size, ranges.total_seqlen, ranges.to_naive_ranges()) == (3, 8, [(0, 5), (3, 6), (6, 6)])


def test_sorting_ranges_makes_a_copy():
    ranges = AttnRanges.from_ranges([[3, 9], [0, 5], [3, 6]])
    assert ranges.sort().to_naive_ranges() == [(0, 5), (3, 9), (3, 6)] and ranges[0] == (3, 9)


def _chunks(group, device):
    """A chunk is at most an eighth of a rank's share, rounded up: 42 tokens here."""
    for chunk_size, padding in (16, 8), (32, 56), (512, 8), (5, 5), (None, 8):
        config = DistAttnConfig(DispatchConfig(chunk_size=chunk_size))
        for options in {"chunk_size": chunk_size}, {"dist_attn_config": config}:
            key = varlen_key([0, 1000], group, **options)
            assert (key.pad_size, len(get_position_ids(key))) == (padding, (1000 + padding) // 3)


def test_without_a_pad_size_every_rank_gets_whole_chunks():
    ranks.run(3, _chunks)


def _rows(group, device):
    (x,) = draw((10, 3))
    uneven = DistAttnConfig(DispatchConfig(chunk_size=512, uneven_shard=True))
    for asked, config, padding in (0, None, 2), (8, None, 8), (3, None, 5), (8, uneven, 0):
        key = varlen_key([0, 10], group, asked, causal=True, dist_attn_config=config)
        assert key.pad_size == padding
        local = dispatch(x, key, pad_value=-100)
        assert summed((local[:, 0] == -100).sum(), group) == padding
        assert torch.equal(get_position_ids(key), dispatch(torch.arange(10), key, pad_value=9))
        for shift in -1, 4, 13:
            assert torch.equal(roll(local, shift, 0, key), dispatch(x.roll(shift, 0), key, pad_value=-100))
            assert_same(undispatch(roll(local.T, shift, 1, key).T, key), x.roll(shift, 0), [x])

    in_order = DistAttnConfig(DispatchConfig(alg=SequentialDispatchAlg()))
    key = varlen_key([0, 3000], group, causal=True, dist_attn_config=in_order)
    assert torch.equal(get_position_ids(key), torch.arange(3000).chunk(3)[group.rank()])


def test_padding_positions_and_roll():
    ranks.run(3, _rows)


def _meshes(group, device):
    q, k, v = draw((21, 4, 8), (21, 2, 8), (21, 2, 8))
    ranges = AttnRanges([AttnRange(start=0, end=21)])
    flat, grid = (
        DeviceMesh.from_group(group, "cpu"),
        DeviceMesh("cpu", [[0, 1, 2, 3], [4, 5, 6, 7]], mesh_dim_names=("inter", "intra")),
    )
    keys = [
        magi_attn_flex_key(ranges, ranges, AttnMaskType.CAUSAL, 21, 21, 4, 2, 8, 0, mesh)
        for mesh in (flat, grid, grid["intra"])
    ]
    assert [len(get_position_ids(key)) for key in keys] == [3, 3, 6]
    for key in keys:
        torch.testing.assert_close(_attend(q, k, v, key)[0], attention(q, k, v, torch.ones(21, 21).tril().bool())[0])
    assert get_most_recent_key() is keys[2] and get_most_recent_key(keys[1].cp_group) is keys[1]
    assert get_most_recent_key(group) is keys[1]  # Any group of the same ranks finds it.

    clear_cache(keys[2].cp_group)
    assert get_most_recent_key() is keys[1]
    clear_cache()
    with pytest.raises(ValueError, match="no key has been made"):
        get_most_recent_key()


def test_meshes_of_one_and_two_dimensions():
    ranks.run(8, _meshes)


def _errors(group, device):
    x, ranges = torch.zeros(8, 2, 8), AttnRanges.from_cu_seqlens([0, 3, 8], 8)
    table, key = ranges.to_tensor(), varlen_key([0, 7], group)
    flex, chunked = (x, x, x, table, table), DistAttnConfig(DispatchConfig(chunk_size=2))

    def flex_key(kinds="full", keys=8, **options):
        return magi_attn_flex_key(ranges, ranges, kinds, 8, keys, 4, 2, 8, 0, group, **options)

    def new_key(key, end=7, config=None):
        return make_flex_key_for_new_mask_after_dispatch([(0, end)], [(0, end)], "full", key, config)

    for message, call in {
        "needs both q_ranges and k_ranges": lambda: flex_flash_attn_func(x, x, x, table),
        "got 'causal'": lambda: flex_flash_attn_func(*flex, causal=True),
        "sink_layout is 'shd'": lambda: flex_flash_attn_func(*flex, sink_layout="shd"),
        r"sink has shape \(7, 2, 2\)": lambda: flex_flash_attn_func(*flex, sink=x[1:, :, :2], sink_layout="ssh"),
        r"q_ranges\[1\] is \[6, 16\]": lambda: flex_flash_attn_func(x, x, x, table * 2, table),
        r"kinds\[0\] is 'window'": lambda: flex_key("window"),
        "kinds has 1 entries": lambda: flex_key(["full"]),
        "8 queries and 9 keys": lambda: flex_key(keys=9),
        "are False, True and True": lambda: flex_key(is_same_source=False),
        "dist_attn_config is {}": lambda: flex_key(dist_attn_config={}),
        "chunk_size is 4, and 2 in": lambda: flex_key(dist_attn_config=chunked, chunk_size=4),
        "chunk_size is -2": lambda: flex_key(chunk_size=-2),
        "alg is 'zigzag'": lambda: DispatchConfig(alg="zigzag"),
        "pad_size is -1": lambda: varlen_key([0, 7], group, -1),
        "cp_group_or_mesh is 512": lambda: varlen_key([0, 7], 512),
        "the key's 7 tokens": lambda: dispatch(x, key),
        "key is a NoneType": lambda: calc_attn(x, x, x, None),
        "key is a str": lambda: new_key("key"),
        r"q_ranges\[0\] is \[0, 8\]": lambda: new_key(key, end=8),
        "dist_attn_config is 3": lambda: new_key(key, config=3),
        "no key has been made": lambda: get_most_recent_key("cp"),
        "chunk_size is 0": lambda: compute_pad_size(7, 2, 0),
        "runs from 0 to 3": lambda: AttnRanges.from_cu_seqlens([0, 3], 8),
    }.items():
        with pytest.raises((NotImplementedError, TypeError, ValueError), match=message):
            call()


def test_what_cannot_be_honoured_raises():
    ranks.run(2, _errors)
