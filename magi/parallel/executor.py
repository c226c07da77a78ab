"""Runs one rank's part of a plan: takes the planner's list of steps (magi/planner/steps.py), and queues each in turn.

What a step does to the tensors is in a *pipeline* (pipelines.py), which holds one pass's buffers, and for a head
exchange in ulysses.py; moved_queries.py has the pipelines of a plan whose queries move.

Starting a transfer returns a `Wait`, a function to call before its result is used. On a GPU that only makes the CUDA
stream wait, never the host.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.profiler import record_function

from magi.comm.transport import Tensors
from magi.comm.two_level import Wait
from magi.kernels import latent
from magi.kernels.interface import Backend, Options, Overlapping, SmMargin
from magi.kernels.ops import Gradients
from magi.kernels.quantization import start_quantized
from magi.kernels.schedule.documents import Runs, find_documents
from magi.kernels.schedule.stages import HostStages, Origin
from magi.mask import Mask
from magi.parallel import margins
from magi.parallel.moved_queries import Gathering, QueryBackward, QueryForward, gathered_stages
from magi.parallel.pipelines import BackwardPipeline, ForwardPipeline
from magi.parallel.rank_setup import RankSetup, rank_setup
from magi.parallel.scales import ScaleExchange
from magi.parallel.ulysses import PROFILER_RANGE, UlyssesBackward, UlyssesForward
from magi.planner.layout import Layout
from magi.planner.routes import StageRoute
from magi.planner.stages import local_masks, split_by_keys
from magi.planner.steps import Action, Step, Stream, Task, backward_steps, forward_steps
from magi.tensors import current_stream, stream_for, switched_to

_Returning = BackwardPipeline | QueryForward | QueryBackward
_Pipeline = ForwardPipeline | _Returning
# A list has these steps for all head chunks one after another, on the main stream, so they share a profiler range.
_FOR_ALL_CHUNKS = Action.TO_HEADS, Action.UNPACK


class Executor:
    """One rank's routes, local masks and lists of steps. `forward` and `backward` are collective, and check nothing.

    `layout` is what the planner decided for all ranks. `_hops` has the routes of each stage after stage 0, and
    `_chunks` those of each head chunk; it is empty without a head split.
    """

    def __init__(self, layout: Layout, group: ProcessGroup | None, setup: RankSetup | None = None) -> None:
        setup = setup or rank_setup(layout, group)
        self._layout, self._rank, self._sm_margin = layout, setup.rank, setup.sm_margin
        self._pipeline, self._wire = layout.pipeline, layout.settings.cluster.wire
        self._make_route, self._choose_transport = setup.make_route, setup.choose_transport
        self._hops, self._chunks = setup.connect(layout)
        self._gathering = None
        if layout.outline.moves_queries:
            self._gathering = Gathering(
                self._hops[0], gathered_stages(layout, setup.stages[0], setup.rank), layout.relays
            )
        else:
            self._masks, self._stages = _local_stages(layout, setup.stages, setup.rank // layout.head_parallel)
        # Count the stages in `setup`, not in the layout: the benchmarks' baselines, such as the ring, pass their own.
        self._outline = layout.outline._replace(stages=len(self._hops))
        self.forward_steps = forward_steps(self._outline)

    @cached_property
    def backward_steps(self) -> Sequence[Step]:
        # A rank without keys has no early part, even if the others do.
        early = not self._gathering and self._backward_stages is not self._stages
        return backward_steps(self._outline._replace(early=early))

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, backend: Backend, options: Options
    ) -> tuple[Tensor, Tensor, Tensors | None]:
        """Returns `out`, `lse` and, under a head split, what backward needs: each head chunk's q, k, v, out and lse.

        `options` are for all heads. `options.max_logits` is updated in place, from the pairs that this rank computes.
        """
        if self._choose_transport and q.is_cuda and (self._hops or self._chunks):
            self._choose_transport(q.device)  # Its trial runs attention, so it must not start between two launches.
        start, run = partial(self._start_forward, backend), partial(self._run, self.forward_steps, q, backend)
        if not self._chunks:
            out, lse = run(lambda _: start(q, k, v, options))
            return out, lse, None
        ulysses = UlyssesForward(self._chunks, (q, k, v), options)
        run(lambda chunk: start(*ulysses.receive(chunk)), ulysses)
        return ulysses.results()

    def backward(
        self, saved: Tensors, dout: Tensor, dlse: Tensor | None, backend: Backend, options: Options
    ) -> Gradients:
        """`saved` is q, k, v, out and lse: those that `forward` returned, if any, and else the rank's own.

        Returns dq, dk, dv and the sink's gradient, which is not yet summed over the tokens.
        """
        run = partial(self._run, self.backward_steps, dout, backend)
        if gathering := self._gathering:
            gradients: Gradients = run(lambda _: QueryBackward(gathering, backend, saved, dout, dlse, options))
            return gradients
        wire = saved[1].dtype if self._wire == "input" else None
        start = partial(BackwardPipeline, self._hops, self._backward_stages, backend, wire)
        if not self._chunks:
            dq, dk, dv, dsink = run(lambda _: start(saved, dout, dlse, options))
            return dq, dk.to(dq.dtype), None if dv is None else dv.to(dq.dtype), dsink
        ulysses = UlyssesBackward(self._chunks, saved, dout, dlse, options)
        run(lambda chunk: start(*ulysses.receive(chunk)), ulysses)
        return ulysses.results()

    def _run(
        self,
        steps: Sequence[Step],
        x: Tensor,
        backend: Backend,
        start: Callable[[int], _Pipeline],
        ulysses: UlyssesForward | UlyssesBackward | None = None,
    ) -> Any:
        """Queues the steps on the device of `x`. Returns the pipeline's results, unless `ulysses` takes them.

        `start` makes a head chunk's pipeline. A `Wait` keeps its transfer's tensors in memory, so no variable may hold
        one after its last use.
        """
        in_flight: dict[Task, Wait] = {}
        pipeline: _Pipeline | None = None
        results: Any = None
        fork: _Fork | None = None
        sms = self._sm_margin if backend.PERSISTENT and x.is_cuda else 0

        def send(*transfers: Task) -> list[Wait]:
            for transfer in transfers:
                match transfer.action:
                    case Action.FETCH if pipeline:
                        in_flight[transfer] = pipeline.fetch(transfer.stage)
                    case Action.RETURN if isinstance(pipeline, _Returning):
                        in_flight[transfer] = pipeline.send_back(transfer.stage)
                    case Action.TO_HEADS if ulysses:
                        in_flight[transfer] = ulysses.to_heads(transfer.chunk)
                    case Action.TO_TOKENS if ulysses:
                        in_flight[transfer] = ulysses.to_tokens(transfer.chunk)
                    case _:
                        raise AssertionError(f"the executor cannot run '{transfer}' at this place in the list")
            return [in_flight[transfer] for transfer in transfers]

        def margin_of(kernel: Step) -> AbstractContextManager[SmMargin | None]:
            if not (sms and kernel.beside):
                send(*kernel.starts)  # Behind a kernel that leaves no SMs, they could not start until it ends.
                return nullcontext()
            ends_first = kernel.task in self._ending_first
            if kernel.starts:
                return margins.starting(x, sms, partial(send, *kernel.starts), ends_first=ends_first)
            transfers = [in_flight[transfer] for transfer in kernel.beside]
            return nullcontext(margins.beside(x, sms, transfers, ends_first=ends_first))

        for (stream, exchanging), neighbours in groupby(steps, _context_key):
            with _context(fork if stream is Stream.SECOND else None, exchanging):
                for step in neighbours:
                    action, stage, chunk = step.task
                    for awaited in step.waits:
                        if awaited.action is Action.FETCH:
                            in_flight[awaited]()
                        # Only a fetch is awaited here. `start`, `add` and `unpack` wait for their transfers themselves.
                        del in_flight[awaited]
                    match action:
                        case Action.START:
                            pipeline = start(chunk)
                        case Action.PREPARE if pipeline:
                            pipeline.prepare()
                        case Action.PACK if isinstance(pipeline, ForwardPipeline | BackwardPipeline):
                            pipeline.pack(stage)
                        case Action.FORWARD | Action.BACKWARD if pipeline:
                            if fork and stream is Stream.SECOND:
                                fork.attention.lead(fork.main)
                            with margin_of(step) as margin:
                                pipeline.attend(stage, margin)
                        case Action.EARLY if isinstance(pipeline, BackwardPipeline):
                            with margin_of(step) as margin:
                                pipeline.attend_early(margin)
                        case Action.FINISH if pipeline:
                            pipeline.finish()
                        case Action.END if pipeline:
                            results, pipeline = pipeline.results, None
                            if ulysses:
                                ulysses.keep(chunk, results)
                                results = None
                        case Action.ADD if isinstance(pipeline, _Returning):
                            pipeline.add(stage)
                        case Action.FORK if isinstance(pipeline, BackwardPipeline):
                            fork = _fork(pipeline.overlapping(), x.device)
                        case Action.JOIN:
                            if fork:
                                fork.main.wait_stream(fork.second)
                            fork = None
                        case Action.UNPACK if ulysses:
                            ulysses.unpack(chunk)
                        case _:
                            send(step.task)
        return results

    def _start_forward(self, backend: Backend, q: Tensor, k: Tensor, v: Tensor, options: Options) -> _Pipeline:
        if self._gathering:
            return QueryForward(self._gathering, backend, (q,), (k, v), options)
        v_dim = v.shape[2]
        if not options.quantize:
            open_pass = partial(backend.forward, q, v_dim, self._stages, options)
            return ForwardPipeline(self._hops, latent.key_rows(k, v, options), v_dim, open_pass)
        # Keys travel in 8 bits, so they are quantized before the first fetch. That also opens the back end's pass.
        documents, complete = self._scales.documents.tables(self._stages, k.device), self._scales.complete
        attention, own = start_quantized(backend, self._stages, documents, (q, k, v), options, complete)
        return ForwardPipeline(self._hops, own, v_dim, lambda: attention)

    @cached_property
    def _ending_first(self) -> set[Task]:
        return self._layout.kernels_ending_first(self._rank) if self._hops else set()

    @cached_property
    def _scales(self) -> ScaleExchange:
        return ScaleExchange(self._layout, self._stages, self._rank, self._make_route)

    @cached_property
    def _backward_stages(self) -> HostStages:
        """Backward's stages. If stage 0's first keys run early, the back end gets them as one more stage, the last."""
        own, *others = self._masks
        early, late = split_by_keys(own, self._pipeline.early_pairs)
        if not early.shape[1]:
            return self._stages
        origin = self._stages.origin
        first, rest = origin.keys[0].split(early.shape[1])
        return HostStages([late, *others, early], origin._replace(keys=[rest, *origin.keys[1:], first]))


def _local_stages(layout: Layout, routes: Sequence[StageRoute], context_rank: int) -> tuple[list[Mask], HostStages]:
    """A rank's queries against its own keys, and against those that each route brings."""
    mask, queries, keys = layout.mask, layout.context_queries, layout.context_keys
    arrivals = [Runs(route.starts, route.lengths) for route in routes]
    masks = local_masks(mask, queries, keys, arrivals, context_rank)
    runs = Runs(*queries.runs(context_rank)), [Runs(*keys.runs(context_rank)), *arrivals]
    return masks, HostStages(masks, Origin(mask.slices, mask.shape, find_documents(mask.slices), *runs))


class _Fork(NamedTuple):
    main: torch.cuda.Stream
    second: torch.cuda.Stream
    attention: Overlapping


def _fork(attention: Overlapping | None, device: torch.device) -> _Fork | None:
    """Makes the second stream wait for the current one, if the pass can overlap its kernels."""
    if attention is None:
        return None
    main, second = current_stream(device), stream_for("a lone stage", device)
    second.wait_stream(main)
    return _Fork(main, second, attention)


def _context_key(step: Step) -> tuple[Stream, bool]:
    """Neighbouring steps share a stream context or a profiler range, since entering either takes microseconds."""
    return step.stream, step.task.action in _FOR_ALL_CHUNKS


def _context(fork: _Fork | None, exchanging: bool) -> AbstractContextManager[object]:
    if fork:
        return switched_to(fork.second)
    return record_function(PROFILER_RANGE) if exchanging else nullcontext()
