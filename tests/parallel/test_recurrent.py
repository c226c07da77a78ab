"""`runs`, `halo`, `pass_state`, `to_heads` and `to_tokens`, against loops over the whole sequence."""

import itertools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import magi
from magi import Mask
from tests import ranks

MASKS = {
    "one document": Mask.causal(61),
    "short documents": Mask.documents([2, 1, 37, 0, 3, 20]).pad(2),
    "trees": Mask.tree([9, 1, 1, 7, 12, 2, 5, 6], [-1, 0, 1, 1, 0, 2, -1, 6]),
    "fewer tokens than ranks": Mask.causal(2),
    "no linked run": Mask.documents([1] * 6),
}


def planned(group, name):
    return magi.plan(MASKS[name], group, heads=(1, 1), head_dim=8)


def random(device, *shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(sum(shape))).to(device)


def compare(plan, local_layer, whole_layer, *inputs):
    """The result and the gradients of a layer on this rank's rows, with those of one on all rows."""
    whole = [x.clone().requires_grad_() for x in inputs]
    local = [plan.dispatch(x).requires_grad_() for x in inputs]
    expected = whole_layer(*whole)
    gradient = random(expected.device, *expected.shape)
    out = local_layer(*local)
    torch.testing.assert_close(out, plan.dispatch(expected.detach()))
    wanted = torch.autograd.grad(expected, whole, gradient, materialize_grads=True)
    found = torch.autograd.grad(out, local, plan.dispatch(gradient), materialize_grads=True)
    torch.testing.assert_close(found, tuple(map(plan.dispatch, wanted)))


def runs_of(plan):
    return [slice(*pair) for pair in itertools.pairwise(plan.runs.edges.tolist())]


def convolve(group, device, name, rows):
    plan, previous = planned(group, name), torch.tensor([*MASKS[name].previous, -1])
    weights = random(device, rows + 1)

    def whole_layer(x):
        x, tokens, out = torch.cat([x, torch.zeros_like(x[:1])]), torch.arange(len(x)), 0
        for weight in weights.flip(0):
            out, tokens = out + weight * x[tokens], previous[tokens]
        return out

    def local_layer(x):
        halo = plan.halo(x, rows)
        assert halo.shape == (len(runs_of(plan)), rows, 3)
        runs = [torch.cat([before, x[run]]) for before, run in zip(halo, runs_of(plan), strict=True)]
        return torch.cat([halo[:0].flatten(0, 1), *(run.unfold(0, rows + 1, 1) @ weights for run in runs)])

    compare(plan, local_layer, whole_layer, random(device, len(previous) - 1, 3))


def recur(group, device, name, heads, form):
    """Each token maps the state S to A S + B, and its output is the new state."""
    plan, previous = planned(group, name), MASKS[name].previous.tolist()
    identity = torch.eye(3, dtype=torch.float64, device=device).expand(heads, 3, 3)

    def matrix(a):
        return a if form == 2 else identity * a.view(heads, -1, 1)

    def whole_layer(a, b):
        states = []
        for token, before in enumerate(previous):
            states.append(b[token] + matrix(a[token]) @ (states[before] if before >= 0 else 0 * b[token]))
        return torch.stack(states)

    def local_layer(a, b):
        empty = (a.sum() + b.sum()).expand(0, heads, 3, 3)  # It keeps a rank with no linked run in the graph.
        maps = []
        for run in runs_of(plan):
            product, state, steps = identity, torch.zeros_like(b[0]), []
            for own_a, own_b in zip(a[run], b[run], strict=True):
                steps.append((product := matrix(own_a) @ product, state := matrix(own_a) @ state + own_b))
            maps.append(steps)
        lasts = [steps[-1] for steps, linked in zip(maps, plan.runs.linked, strict=True) if linked]
        products = torch.cat([empty, *(product[None] for product, _ in lasts)])
        states = torch.cat([empty[..., :2], *(state[None] for _, state in lasts)])
        starts = plan.pass_state(states, [products[..., 0, 0], products.diagonal(0, 2, 3), products][form])
        outs, following = [starts[:0]], iter(starts)
        for steps, linked in zip(maps, plan.runs.linked, strict=True):
            start = next(following) if linked else torch.zeros_like(b[0])
            outs += [(product @ start + state)[None] for product, state in steps]
        return torch.cat(outs)

    a = random(device, len(previous), heads, *[3] * form)
    # Transitions that keep a state's size, so that the first token still counts at the last.
    a = torch.linalg.qr(a).Q if form == 2 else a.sign() + 0.05 * a
    compare(plan, local_layer, whole_layer, a, random(device, len(previous), heads, 3, 2))


def trade(group, device, name, heads):
    plan = planned(group, name)
    x, scales = random(device, MASKS[name].shape[0], heads, 2), random(device, heads, 1)
    own = plan.head_slice(heads)
    assert torch.equal(plan.to_heads(plan.dispatch(x)), x[:, own])

    def local_layer(x):
        return plan.to_tokens(plan.to_heads(x).cumsum(0) * scales[own], heads)

    compare(plan, local_layer, lambda x: x.cumsum(0) * scales, x)


def all_layers(group, device, name):
    for rows in 1, 3, 25:
        convolve(group, device, name, rows)
    for heads, form in (2, 0), (5, 1), (1, 2), (4, 2):
        recur(group, device, name, heads, form)
    for heads in 2, 7:
        trade(group, device, name, heads)


@pytest.mark.parametrize("world_size", [1, 3, 4])
@pytest.mark.parametrize("name", MASKS)
def test_layers_on_runs_are_those_on_the_whole_sequence(device, world_size, name):
    ranks.run(world_size, all_layers, name, device=device)


def overwriting(group, device):
    plan = planned(group, "one document")
    x = plan.dispatch(random(device, 61, 1, 2)).requires_grad_()
    maps = random(device, int(plan.runs.linked.sum()), 1, 2, 2).requires_grad_()
    for source, call in [
        (x, lambda: plan.halo(x, 2)),
        (x, lambda: plan.to_heads(x)),
        (x, lambda: plan.to_tokens(plan.to_heads(x), 1)),
        (maps, lambda: plan.pass_state(maps, maps)),
    ]:
        before = source.clone()
        found, wanted = (torch.autograd.grad(out.sum(), source) for out in (call().mul_(3), call() * 3))
        torch.testing.assert_close((found, source), (wanted, before))


@pytest.mark.parametrize("world_size", [1, 3])
def test_results_may_be_changed_in_place(world_size):
    ranks.run(world_size, overwriting)


def second_gradients(group, device):
    plan = planned(group, "trees")
    x = plan.dispatch(random(device, 43, 2)).requires_grad_()
    for move in lambda x: plan.halo(x, 3), plan.to_heads:
        (readers,) = torch.autograd.grad(move(x).sum(), x)
        (first,) = torch.autograd.grad(move(x).pow(3).sum(), x, create_graph=True)
        torch.testing.assert_close(torch.autograd.grad(first.sum(), x)[0], 6 * readers * x)


def test_moved_rows_have_second_gradients():
    ranks.run(3, second_gradients)


def test_a_second_derivative_of_states_is_refused():
    plan = planned(None, "trees")
    maps = torch.ones(int(plan.runs.linked.sum()), 1, 2, 2, requires_grad=True)
    with pytest.raises(RuntimeError, match="pass_state has no second derivative"):
        torch.autograd.grad(plan.pass_state(maps, maps).sum(), maps, create_graph=True)


def test_the_transition_of_a_first_run_is_never_used():
    plan = magi.plan(Mask.tree([1] * 5, [-1, 0, 0, 1, 1]), heads=(1, 1), head_dim=8)
    states = torch.ones(5, 1, 1, 1, requires_grad=True)
    starts = plan.pass_state(states, torch.tensor([torch.inf, 1, 1, 1, 1])[:, None])
    assert starts.flatten().tolist() == [0, 1, 1, 2, 2]
    assert torch.autograd.grad(starts.sum(), states)[0].flatten().tolist() == [4, 2, 0, 0, 0]


def idle_in_a_checkpoint(group, device):
    """Only rank 0 computes after a transfer, and so has tensors to save."""
    plan = planned(group, "one document")
    x = plan.dispatch(random(device, 61, 1, 2)).requires_grad_()
    route = magi.comm.Route([(0, 3, [0, 1])], group)
    for move in (
        plan.to_heads,
        lambda x: plan.halo(x, 2),
        lambda x: magi.comm.group_cast(x, route),
        lambda x: magi.comm.group_reduce(x[:6], route),
    ):

        def layer(x, move=move):
            return move(x) if group.rank() else move(x).tanh()

        found, wanted = (torch.autograd.grad(y.sum(), x) for y in (checkpoint(layer, x, use_reentrant=False), layer(x)))
        torch.testing.assert_close(found, wanted)


def test_a_checkpoint_repeats_a_transfer_on_all_ranks():
    ranks.run(2, idle_in_a_checkpoint)


def captured(group, device):
    plan = planned(group, "one document")
    x = plan.dispatch(random(device, 61, 2, 2)).requires_grad_()
    maps = (random(device, int(plan.runs.linked.sum()), 2, 2, 2) / 2).requires_grad_()

    def step():
        outs = plan.halo(x, 2), plan.to_heads(x), plan.pass_state(maps, maps)
        return *(out.detach() for out in outs), *torch.autograd.grad(sum(out.square().sum() for out in outs), (x, maps))

    with torch.cuda.stream(side := torch.cuda.Stream()):
        side.wait_stream(torch.cuda.default_stream())
        step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side, capture_error_mode="thread_local"):
        found = step()
    for tensor in x, maps:
        tensor.detach().mul_(1.5)
    graph.replay()
    torch.testing.assert_close(found, step())


@pytest.mark.gpu
def test_a_graph_replays_the_transfers_on_new_values():
    ranks.run(3, captured, device="cuda")


def under_autocast(group, device):
    plan = planned(group, "one document")
    maps = random(device, int(plan.runs.linked.sum()), 4, 3, 3).float().requires_grad_()
    results = []
    for enabled in False, True:
        with torch.autocast(maps.device.type, torch.bfloat16, enabled):
            starts = plan.pass_state(maps, maps)
            results.append((starts, *torch.autograd.grad(starts.sum(), maps)))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_autocast_leaves_states_in_fp32(device):
    ranks.run(4, under_autocast, device=device)


def nan_in_one_document(group, device):
    plan = magi.plan(Mask.documents([30, 30]), group, heads=(1, 1), head_dim=8, placement="contiguous")
    firsts = plan.indices[plan.runs.edges[:-1]][plan.runs.linked]
    spoiled = torch.where(firsts < 30, torch.nan, 1).view(-1, 1, 1, 1).expand(-1, 2, 3, 3)
    states, transitions = spoiled.clone().requires_grad_(), spoiled.clone().requires_grad_()
    starts = plan.pass_state(states, transitions)
    starts.backward(spoiled)
    assert all(x[firsts >= 30].isfinite().all() for x in (starts, states.grad, transitions.grad))
    return starts.isnan().any().item()


def test_nan_stays_in_its_document():
    assert ranks.run(4, nan_in_one_document) == [False, True, False, False]


def disagreeing(group, device):
    plan = planned(group, "one document")
    x = plan.dispatch(torch.ones(61, 2))
    with pytest.raises(ValueError, match=r"rows is \d here and \d on rank"):
        plan.halo(x, 2 + group.rank())
    states = torch.ones(int(plan.runs.linked.sum()), 2, 3, 3 + group.rank())
    with pytest.raises(ValueError, match="the last dims of states is"):
        plan.pass_state(states, states[..., 0, 0])


def test_ranks_that_disagree_all_raise():
    ranks.run(2, disagreeing)


def test_bad_arguments_are_named():
    plan = planned(None, "trees")
    states = torch.ones(int(plan.runs.linked.sum()), 2, 3, 4)
    for error, message, call in [
        (ValueError, "this rank's 43 tokens", lambda: plan.halo(torch.ones(5), 1)),
        (ValueError, "rows is -1", lambda: plan.halo(torch.ones(43), -1)),
        (ValueError, r"this rank's \d linked runs", lambda: plan.pass_state(states[1:], states[1:, :, 0, 0])),
        (ValueError, "transitions has shape", lambda: plan.pass_state(states, states)),
        (TypeError, "floating point", lambda: plan.pass_state(states.long(), states[..., 0])),
        (ValueError, r"\[tokens, heads, ...\]", lambda: plan.to_heads(torch.ones(43))),
        (ValueError, "3 of the 3 heads", lambda: plan.to_tokens(torch.ones(43, 2), 3)),
    ]:
        with pytest.raises(error, match=message):
            call()
    with pytest.raises(ValueError, match="no previous"):
        magi.plan(Mask.from_dense([[True]]), heads=(1, 1), head_dim=8).halo(torch.ones(1), 1)
