"""The transport on torch.distributed: pack the rows, all-to-all, and reduce."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.distributed_c10d import _coalescing_manager

from magi.comm import all_to_all, communicator, drain, liveness
from magi.comm.process_groups import device_types
from magi.comm.reduce import Reducer, TorchReducer
from magi.comm.streams import record_stream
from magi.comm.traffic import Traffic
from magi.comm.transport import Finish, Op, PendingReduce, Tensors, TransportOptions
from magi.tensors import ByPlace, current_place, dense, take, upload


class TorchTransport:
    """A `Transport` for any back end of torch.distributed that has an all-to-all."""

    def __init__(self, traffic: Traffic, group: ProcessGroup | None, options: TransportOptions | None = None) -> None:
        self._traffic, self._group, self._options = traffic, group, options or TransportOptions()
        self._device_types = None if group is None else device_types(group)
        self._rows: ByPlace[Tensor] = ByPlace()
        self._reducers: ByPlace[Reducer] = ByPlace()

    def refusal(self, device: torch.device) -> str | None:
        if self._device_types is None or device.type in self._device_types:
            return None
        return f"the route's group carries only tensors on {' or '.join(self._device_types)}"

    def cast(self, tensors: Tensors, into: Tensors | None = None) -> Finish:
        # Without a group the packed rows are the result, so they must not be a view of the input.
        if self._group is not None and (contiguous_rows := self._traffic.contiguous_rows) is not None:
            packed = tuple(x[contiguous_rows] for x in tensors)
        else:
            packed = tuple(take(x, 0, self._copy_rows(x.device)) for x in tensors)
        return self._start_all_to_all(packed, self._traffic.send_counts, self._traffic.receive_counts, into=into)

    def reduce_in_place(self, parts: Tensors) -> PendingReduce:
        arrive = self._send_back(parts)

        def add_to(totals: Tensors) -> None:
            for total, copies in zip(totals, arrive(), strict=True):
                self._reducer(total.device).add(copies, total)

        return PendingReduce(arrive, add_to)

    def reduce(self, parts: Tensors, own: Tensors | None, op: Op, rows: int) -> Finish:
        arrive = self._send_back(parts, own or ())
        return lambda: self._reducer(parts[0].device).reduce(arrive(), own, op, rows)

    def _send_back(self, parts: Tensors, read_later: Tensors = ()) -> Finish:
        # Without a group the sent tensors are the received ones, which the reduction overwrites.
        sent = tuple(x.clone() for x in parts) if self._group is None else parts
        return self._start_all_to_all(sent, self._traffic.receive_counts, self._traffic.send_counts, read_later)

    def _reducer(self, device: torch.device) -> Reducer:
        return self._reducers.get(device, lambda: self._new_reducer(device))

    def _new_reducer(self, device: torch.device) -> Reducer:
        return TorchReducer(self._traffic, device)

    def _copy_rows(self, device: torch.device) -> Tensor:
        return self._rows.get(device, lambda: upload(self._traffic.rows, device))

    def _start_all_to_all(
        self,
        sent: Tensors,
        send_counts: list[int],
        receive_counts: list[int],
        read_later: Tensors = (),
        into: Tensors | None = None,
    ) -> Finish:
        """Starts sending `send_counts[r]` rows to rank r and receiving `receive_counts[r]` rows from it."""
        sent = received = tuple(map(dense, sent))
        works = []
        if self._group is not None:
            received = into or tuple(x.new_empty(sum(receive_counts), *x.shape[1:]) for x in sent)
            with liveness.check_on_failure(self._group):
                works = self._send(self._group, list(zip(sent, received, strict=True)), send_counts, receive_counts)
        _, start_stream = current_place(sent[0].device)
        local_copy = start_stream.record_event() if start_stream is not None and not works else None

        def arrive() -> Tensors:
            with liveness.check_on_failure(self._group):
                for work in works:
                    work.wait()  # On NCCL this makes the stream wait, not the host. It may be repeated.
            _, stream = current_place(sent[0].device)
            if stream is not None and works:
                drain.track(stream)
            if stream is not None and start_stream is not None and stream != start_stream:
                if local_copy is not None:
                    stream.wait_event(local_copy)
                # Otherwise the starting stream could reuse their memory while the transfer is still under way.
                record_stream((*sent, *received, *read_later), stream)
            return received

        return arrive

    def _send(self, group: ProcessGroup, pairs: list[tuple[Tensor, Tensor]], *counts: list[int]) -> list[Any]:
        """Starts the transfer of each (source, target), and returns what to wait for."""
        device, options = pairs[0][0].device, self._options
        if not (options.sms and communicator.serves(group, device)):
            return [all_to_all.start(group, *pair, *counts) for pair in pairs]
        if not options.alone:
            group = communicator.communicator(group, device, options.sms)
        send = _pairwise if options.within_nodes and options.node_size < group.size() else _coalesced
        batches = [pairs] if communicator.batches_tensors() else [[pair] for pair in pairs]
        return [work for batch in batches for work in send(group, batch, *counts)]


def _coalesced(group: ProcessGroup, pairs: list[tuple[Tensor, Tensor]], *counts: list[int]) -> list[Any]:
    """An all-to-all for each pair, all in one kernel."""
    device = pairs[0][0].device
    if len(pairs) == 1 or not group._get_backend(device).supports_coalescing:
        return [all_to_all.start(group, *pair, *counts) for pair in pairs]
    with _coalescing_manager(group, device, async_ops=True) as together:
        for pair in pairs:
            all_to_all.start(group, *pair, *counts)
    return list(together.works)


def _pairwise(group: ProcessGroup, pairs: list[tuple[Tensor, Tensor]], *counts: list[int]) -> list[Any]:
    """Sends only to the ranks that get rows. NCCL's all-to-all has a step for every rank, so it is also a barrier."""
    rank, operations = group.rank(), []
    for source, target in pairs:
        outgoing, incoming = all_to_all.byte_counts(source, *counts)
        sent, received = _pieces(source, outgoing), _pieces(target, incoming)
        if rank in sent:
            received.pop(rank).copy_(sent.pop(rank))
        for call, pieces in ((dist.irecv, received), (dist.isend, sent)):
            operations += [dist.P2POp(call, piece, group=group, group_peer=peer) for peer, piece in pieces.items()]
    return dist.batch_isend_irecv(operations) if operations else []


def _pieces(x: Tensor, sizes: list[int]) -> dict[int, Tensor]:
    """The bytes of `x` by rank, for the ranks that have any."""
    ranks = [rank for rank, size in enumerate(sizes) if size]
    pieces = all_to_all.as_bytes(x).split_with_sizes([sizes[rank] for rank in ranks])
    return dict(zip(ranks, pieces, strict=True))
