"""magi behind torch's flash-attention operators.

torch has no CPU kernels for them. So on the CPU these tests register some that only raise, and replace those with
magi's torch back end. The dispatcher, autograd's formulas, `varlen_attn` and the meta kernels are the real ones.
"""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounter
from torch.nn import attention as torch_attention
from torch.nn.attention import SDPBackend
from torch.nn.attention.varlen import AuxRequest, varlen_attn
from torch.profiler import ProfilerActivity, profile
from torch.utils._pytree import tree_map

from magi.kernels import torch_backend
from magi_extensions import sdpa
from magi_extensions.sdpa._operators import Replacement
from tests import oracle
from tests.extensions.definitions import draw, sequences

aten = torch.ops.aten
OPERATORS = [
    "_flash_attention_forward",
    "_flash_attention_backward",
    "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_flash_attention_backward",
]


class TorchsOwn(Exception):
    """The call has reached the kernel that was there before magi's."""


def raise_torchs_own(*args, **kwargs):
    raise TorchsOwn(args, kwargs)


@pytest.fixture
def on_the_cpu(monkeypatch):
    library = torch.library.Library("aten", "IMPL")
    for name in OPERATORS:
        library.impl(name, raise_torchs_own, "CPU")
    registered = torch_attention._registry._FLASH_ATTENTION_IMPLS
    monkeypatch.setitem(registered, "magi", lambda: Replacement("CPU", "torch", lambda device: True))
    yield
    sdpa.restore()
    library._destroy()


@pytest.fixture
def active(device, request):
    if device == "cpu":
        request.getfixturevalue("on_the_cpu")
    sdpa.activate()
    yield device
    sdpa.restore()


def tensors(q_shape, k_shape, device="cpu", dim=16):
    shapes = [(*shape, dim) for shape in (q_shape, k_shape, k_shape, q_shape)]
    return [x.detach() for x in draw(*shapes, dtype=torch.bfloat16, device=device)]


def in_magis_terms(lse):
    assert not lse.isneginf().any(), "torch marks a row without keys by +inf"
    return lse.masked_fill(lse.isposinf(), -torch.inf).mT


@pytest.mark.parametrize("heads_outermost", [False, True])
@pytest.mark.parametrize(
    ("queries", "keys", "key_heads", "causal", "scale"),
    [
        (20, 20, 4, True, None),
        (9, 21, 2, False, 0.4),
        (9, 21, 1, True, None),
        (21, 9, 2, True, None),
        (1, 5, 4, False, 1),
    ],
)
def test_the_operator_of_scaled_dot_product_attention(active, queries, keys, key_heads, causal, scale, heads_outermost):
    def attend(*qkv):
        qkv = (x.transpose(1, 2).contiguous() if heads_outermost else x.transpose(1, 2) for x in qkv)
        out, lse, *_ = aten._scaled_dot_product_flash_attention(*qkv, 0.0, causal, scale=scale)
        return out.transpose(1, 2), in_magis_terms(lse)

    q, k, v, dout = tensors((3, queries, 4), (3, keys, key_heads), active)
    visible, _ = sequences([0, queries], [0, keys], (queries, keys), causal)
    oracle.check(oracle.differentiate(attend, q, k, v, dout), q, k, v, visible.numpy(), dout, scale=scale)


@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (3, 0), (2, 1), (4, -1)])
def test_varlen_attn(active, window):
    edges = [0, 7, 7, 12, 30], [0, 11, 15, 15, 24]
    cu_q, cu_k = (torch.tensor(side, dtype=torch.int32, device=active) for side in edges)

    def attend(q, k, v):
        out, lse = varlen_attn(q, k, v, cu_q, cu_k, 18, 11, return_aux=AuxRequest(lse=True), window_size=window)
        return out, in_magis_terms(lse)

    q, k, v, dout = tensors((30, 2), (24, 2), active)
    visible, _ = sequences(*edges, (30, 24), window_size=window)
    oracle.check(oracle.differentiate(attend, q, k, v, dout), q, k, v, visible.numpy(), dout)


def test_a_batch_with_a_window(active):
    def attend(q, k, v):
        window = {"window_size_left": 2, "window_size_right": 3}  # Causality overrides the right side.
        out, lse, *_ = aten._flash_attention_forward(q, k, v, None, None, 8, 11, 0.0, True, False, **window)
        return out, in_magis_terms(lse)

    q, k, v, dout = tensors((2, 8, 4), (2, 11, 2), active)
    visible, _ = sequences([0, 8], [0, 11], (8, 11), window_size=(2, 0))
    oracle.check(oracle.differentiate(attend, q, k, v, dout), q, k, v, visible.numpy(), dout)


def test_backward_uses_the_results_that_it_is_given(active, monkeypatch):
    """As ring attention does: each half of the keys gets its gradients from the `out` and `lse` of all keys."""
    q, k, v, dout = tensors((2, 6, 2), (2, 10, 2), active)
    out, lse, state, unused, _ = aten._flash_attention_forward(q, k, v, None, None, 6, 10, 0.0, False, False)
    monkeypatch.setattr(torch_backend, "forward", None)
    halves = [
        aten._flash_attention_backward(dout, q, *half, out, lse, None, None, 6, 5, 0.0, False, state, unused)
        for half in zip(k.split(5, 1), v.split(5, 1), strict=True)
    ]
    dq, dk, dv = zip(*halves, strict=True)
    gradients = {"dq": dq[0] + dq[1], "dk": torch.cat(dk, 1), "dv": torch.cat(dv, 1)}
    oracle.check(gradients, q, k, v, torch.ones(6, 10, dtype=torch.bool).numpy(), dout)


LAYOUTS = {
    "heads outermost": lambda x: x,
    "tokens outermost": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "batch inside tokens": lambda x: x.permute(2, 0, 1, 3).contiguous().permute(1, 2, 0, 3),
    "a third of qkv": lambda x: torch.stack([x.transpose(1, 2)] * 3, 2)[:, :, 1].transpose(1, 2),
}


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_results_have_the_shapes_types_and_strides_that_the_compiler_expects(active, layout, batch):
    def compare(operator, *arguments):
        def on_meta(x):
            return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta") if torch.is_tensor(x) else x

        def described(x):
            if not torch.is_tensor(x):
                return x
            return x.shape, x.dtype, [stride for stride, size in zip(x.stride(), x.shape, strict=True) if size > 1]

        results = operator(*arguments)
        assert tree_map(described, results) == tree_map(described, operator(*map(on_meta, arguments)))
        return results

    q, k, v, dout = map(LAYOUTS[layout], tensors((batch, 4, 6), (batch, 2, 9), active))
    out, lse, *lengths, state, unused, _ = compare(aten._scaled_dot_product_flash_attention, q, k, v)
    rest = *lengths, 0.0, False, state, unused
    compare(aten._scaled_dot_product_flash_attention_backward, dout, q, k, v, out, lse, *rest)

    q, k, v, dout = (x[0].transpose(0, 1) for x in (q, k, v, dout))
    lengths = *(torch.tensor([0, 2, n], dtype=torch.int32, device=active) for n in (6, 9)), 4, 7
    out, lse, state, unused, _ = compare(aten._flash_attention_forward, q, k, v, *lengths, 0.0, False, False)
    compare(aten._flash_attention_backward, dout, q, k, v, out, lse, *lengths, 0.0, False, state, unused)


@pytest.mark.parametrize("mode", ["compiled", "checkpointed", "inference", "autocast"])
def test_in_torchs_other_modes(active, mode):
    def attend(*qkv):
        return aten._scaled_dot_product_flash_attention(*(x.transpose(1, 2) for x in qkv))[0].transpose(1, 2)

    q, k, v, dout = tensors((2, 6, 2), (2, 6, 2), active)
    if mode == "inference":
        with torch.inference_mode():
            results = {"out": attend(q, k, v)}
    elif mode == "autocast":
        # On a GPU, torch itself first casts the inputs to autocast's type.
        with torch.autocast(active, torch.float16 if active == "cpu" else q.dtype):
            results = oracle.differentiate(lambda *qkv: (attend(*qkv), None), q, k, v, dout)
    elif mode == "compiled":
        compiled = torch.compile(attend, fullgraph=True, backend="aot_eager" if active == "cpu" else "inductor")
        results = oracle.differentiate(lambda *qkv: (compiled(*qkv), None), q, k, v, dout)
    else:
        checkpoint = torch.utils.checkpoint.checkpoint
        results = oracle.differentiate(
            lambda *qkv: (checkpoint(attend, *qkv, use_reentrant=False), None), q, k, v, dout
        )
    oracle.check(results, q, k, v, torch.ones(6, 6, dtype=torch.bool).numpy(), dout)


@pytest.mark.usefixtures("on_the_cpu")
def test_the_compiler_does_not_trace_the_kernel_under_a_frame_that_it_skips():
    sdpa.activate()
    x, *_ = tensors((2, 4, 4), (2, 4, 4))
    skipped = torch.compiler.disable(lambda x: aten._scaled_dot_product_flash_attention(x, x, x)[0], recursive=False)
    compiler = CompileCounter()
    assert torch.equal(torch.compile(lambda x: skipped(x), backend=compiler)(x), skipped(x))
    assert compiler.frame_count == 0


@pytest.mark.usefixtures("on_the_cpu")
@pytest.mark.parametrize(
    ("change", "dropout", "scale"),
    [
        (lambda x: x, 0.1, None),
        (lambda x: x, 0.0, -1.0),
        (lambda x: x.float(), 0.0, None),
        (lambda x: x[..., :12], 0.0, None),
        (lambda x: x.repeat(1, 1, 1, 17), 0.0, None),
        (lambda x: x[:0], 0.0, None),
    ],
    ids=["dropout", "negative scale", "fp32", "dim 12", "dim 272", "no samples"],
)
def test_all_four_operators_leave_the_same_calls_to_torch(change, dropout, scale):
    sdpa.activate()
    x = change(tensors((2, 4, 4), (2, 4, 4))[0])
    backward = x, x, x, x, x, x[..., 0].float(), None, None, 4, 4, dropout, True, x, x
    forward = x, x, x, None, None, 4, 4, dropout, True, False
    for name, arguments in zip(OPERATORS, (forward, backward, (x, x, x, dropout, True), backward), strict=True):
        with pytest.raises(TorchsOwn) as raised:
            getattr(aten, name)(*arguments, scale=scale)
        args, kwargs = raised.value.args
        assert (len(args), kwargs.get("scale")) == (len(arguments), scale)


@pytest.mark.usefixtures("on_the_cpu")
@pytest.mark.parametrize("keyword", ["alibi_slopes", "seqused_k", "return_debug_mask"])
def test_other_options_are_left_to_torch(keyword):
    sdpa.activate()
    (x, *_), value = tensors((2, 4, 4), (2, 4, 4)), True if keyword == "return_debug_mask" else torch.zeros(2)
    with pytest.raises(TorchsOwn):
        aten._flash_attention_forward(
            x, x, x, None, None, 4, 4, 0.0, False, **{"return_debug_mask": False, keyword: value}
        )


@pytest.mark.usefixtures("on_the_cpu")
def test_on_and_off():
    x, *_ = tensors((2, 4, 4), (2, 4, 4))
    with torch_attention.sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.MATH], set_priority=True):
        before = torch._C._get_sdp_priority_order()
        for _ in range(2):
            sdpa.activate()
            aten._scaled_dot_product_flash_attention(x, x, x)
            flash = SDPBackend.FLASH_ATTENTION.value
            assert torch._C._get_sdp_priority_order() == [flash, *(other for other in before if other != flash)]
            assert torch_attention.current_flash_attention_impl() == "magi"
        for _ in range(2):
            sdpa.restore()
            assert torch._C._get_sdp_priority_order() == before
            with pytest.raises(TorchsOwn):
                aten._scaled_dot_product_flash_attention(x, x, x)


def test_without_a_gpu_it_refuses_and_changes_nothing(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ValueError, match="needs a Hopper GPU"):
        torch_attention.activate_flash_attention_impl("magi")
    assert torch_attention.current_flash_attention_impl() is None


def kernels_of(run):
    """Whether any of magi's kernels ran in forward, and in backward."""
    seen = []

    @contextlib.contextmanager
    def watching():
        with profile(activities=[ProfilerActivity.CUDA]) as profiler:
            yield
            torch.cuda.synchronize()
        seen.append(any("magi" in event.name for event in profiler.events() if event.device_type.name == "CUDA"))

    with watching():
        out = run()
    with watching():
        out.sum().backward()
    return seen


@pytest.mark.gpu
def test_a_profile_shows_magis_kernels():
    q, k, v = draw(*[(2, 4, 512, 128)] * 3, dtype=torch.bfloat16, device="cuda")
    cu = torch.tensor([0, 200, 512], dtype=torch.int32, device="cuda")
    served = [
        lambda: F.scaled_dot_product_attention(q, k, v, is_causal=True),
        lambda: F.scaled_dot_product_attention(q, k[:, :2], v[:, :2], enable_gqa=True),
        lambda: varlen_attn(*(x[0].transpose(0, 1) for x in (q, k, v)), cu, cu, 312, 312),
    ]
    left = [
        lambda: F.scaled_dot_product_attention(q, k, v, dropout_p=0.1),
        lambda: F.scaled_dot_product_attention(q, k, v, attn_mask=torch.zeros_like(q[0, 0, :, 0]).expand(512, 512)),
    ]
    sdpa.activate()
    try:
        assert [kernels_of(run) for run in served + left] == [[True, True]] * 3 + [[False, False]] * 2
    finally:
        sdpa.restore()
    assert [kernels_of(run) for run in served] == [[False, False]] * 3


@pytest.mark.gpu
@pytest.mark.parametrize("forward_on_magi", [False, True])
def test_either_pass_can_be_torchs_own(forward_on_magi):
    def attend(*qkv):
        (sdpa.activate if forward_on_magi else sdpa.restore)()
        out, lse, *_ = aten._scaled_dot_product_flash_attention(*(x.transpose(1, 2) for x in qkv), 0.0, True)
        (sdpa.restore if forward_on_magi else sdpa.activate)()
        return out.transpose(1, 2), in_magis_terms(lse)

    q, k, v, dout = tensors((2, 300, 4), (2, 200, 2), "cuda", dim=128)
    try:
        results = oracle.differentiate(attend, q, k, v, dout)
    finally:
        sdpa.restore()
    oracle.check(results, q, k, v, sequences([0, 300], [0, 200], (300, 200), True)[0].numpy(), dout)
