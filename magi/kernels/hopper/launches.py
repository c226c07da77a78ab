"""A schedule made ready for Hopper's kernels: tiled for a kernel, refined for the head counts, with a launch config."""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from magi.core import core, serves
from magi.kernels.hopper import heuristics, splits, tuning
from magi.kernels.hopper.heuristics import BackwardConfig, ForwardConfig
from magi.kernels.hopper.tile64 import pack_size as tile64_pack_size
from magi.kernels.hopper.tuning import BACKWARD_QUERIES, FORWARD_QUERIES, TILE64, KernelShape
from magi.kernels.schedule.host_builder import from_library
from magi.kernels.schedule.picked import PickedStages
from magi.kernels.schedule.resident import upload_together
from magi.kernels.schedule.stages import Stages
from magi.kernels.schedule.tables import DESCRIPTOR_WORDS, RUN_WORDS, HostTables, Table, TileSchedule, Tiling
from magi.tensors import capturing

_counters: dict[torch.Stream, Tensor] = {}


class ForwardLaunches(NamedTuple):
    schedules: list[TileSchedule]  # By stage, as are the configs.
    configs: list[ForwardConfig]
    pack: int  # PackGQA: the query heads of a tile.
    packs: int  # Of all key heads.
    partials: tuple[int, int]  # The packs and slots of partial results: see ForwardOutputs in csrc/sm90/launch.h.
    combine_list: Tensor | None  # With split-KV.


class BackwardLaunch(NamedTuple):
    schedule: TileSchedule
    config: BackwardConfig
    accumulated: range  # The keys whose dK and dV several work tiles may add to.


def forward(
    stages: Stages, device: torch.device, shape: KernelShape, heads: int, k_heads: int, quantized: bool
) -> ForwardLaunches:
    def build() -> ForwardLaunches:
        group, typical = heads // k_heads, stages.typical
        pack = 1
        if shape.tile64:
            pack = tile64_pack_size(stages, heads, k_heads)
        elif stages.mask_heads <= k_heads:
            pack = typical.cached(("pack", group, quantized), lambda: heuristics.pack_size(typical, group, quantized))
        packs, tokens = k_heads * -(-group // pack), TILE64 if shape.tile64 else FORWARD_QUERIES // pack
        schedules = stages.schedules(Tiling(tokens, shape.keys), device)
        configs = [heuristics.forward_config(x.hints, shape, packs, k_heads, stages.mask_heads) for x in schedules]
        schedules, slots, combine_list = with_partials(schedules, packs, 2 // pack if shape.tile64 else 1)
        partials = -(-heads // 2) if shape.tile64 else packs, slots  # Two heads' tiles of 64 fill one.
        return ForwardLaunches(schedules, configs, pack, packs, partials, combine_list)

    return stages.on_device((ForwardLaunches, shape, heads, k_heads, quantized), device, build)


def with_partials(
    schedules: list[TileSchedule], packs: int, workers: int = 1
) -> tuple[list[TileSchedule], int, Tensor | None]:
    """Forward's schedules, with split-KV if that pays; a head pack's slots of partial results; and the combine list.

    An SM runs `workers` work tiles at once.
    """
    first, device = schedules[0], schedules[0].runs.device
    if len(schedules) > 1:
        return schedules, len(first.q_edges) - 1, None
    sms = workers * _sms(device)
    if len(first.descriptors) == 1 and splits.needs_split_kv(first.hints, packs, sms):
        if first.host:
            descriptors, entries = splits.split_kv(first.host, packs, sms)
            if len(entries):
                (combine_list,) = upload_together([entries], device)
                return [_refined(first, descriptors, first.host.runs)], int(entries[-1, -1]), combine_list
        elif (count := splits.even_splits(first.hints, packs, sms)) > 1:
            first, combine_list = splits.split_kv_evenly(first, count)
            return [first], first.descriptors.shape[1], combine_list
    return schedules, 0, None


def most_splits(packs: int, device: torch.device) -> int:
    """For a builder that splits keys itself: two splits for each SM, as in `splits.split_kv`."""
    return 2 * _sms(device) // packs


def backward_schedules(stages: Stages, device: torch.device, shape: KernelShape) -> list[TileSchedule]:
    return stages.schedules(Tiling(BACKWARD_QUERIES, shape.keys, by_key=True), device)


def backward(
    stages: Stages,
    stage: int,
    schedule: TileSchedule,
    heads: int,
    k_heads: int,
    *,
    fp32: bool,
    deterministic: bool,
    tile64: bool = False,
) -> BackwardLaunch:
    """`fp32` says that dK and dV are wanted in fp32."""
    device, host, hints, k_len = schedule.runs.device, schedule.host, schedule.hints, stages.k_lens[stage]
    key = stage, schedule.tiling, hints.total, heads, k_heads, fp32, deterministic, tile64
    sms, picked = _sms(device) * (2 if tile64 else 1), isinstance(stages, PickedStages)  # A worker counts as an SM.

    def choose() -> BackwardConfig:
        config = heuristics.backward_config(
            hints, heads, k_heads, sms, k_len=k_len, fp32=fp32, picked=picked, tile64=tile64
        )
        if deterministic:
            return heuristics.deterministic_config(config, hints, host, heads, k_heads, sms)
        return config

    def build() -> BackwardLaunch:
        config, group = stages.typical.cached((BackwardConfig, device, *key), choose), heads // k_heads
        if stages.mask_heads > k_heads:
            config = config._replace(splits=group)
        if host and deterministic:
            ordered = order_dq(host, len(schedule.q_edges) - 1, group // config.splits, config.lists, sms)
            return BackwardLaunch(_refined(schedule, *ordered), config, accumulated(config))
        if host and not fp32 and (cut := splits.split_queries(host, group, k_heads, config.splits, sms)):
            config = config._replace(splits=1, section=k_heads)
            return BackwardLaunch(_refined(schedule, cut.descriptors, cut.runs), config, cut.accumulated)
        if isinstance(stages, PickedStages) and not deterministic and sorting_pays(config):
            by_length = stages.longest_first(stage, schedule, tuning.SORTED_WAVES * sms)
            # Sorted, the work tiles of one document form waves, as those of a causal mask do.
            config = config._replace(in_waves=stages.typical.schedules(schedule.tiling, device)[stage].hints.nested)
            return BackwardLaunch(by_length, config, accumulated(config))
        return BackwardLaunch(schedule, config, accumulated(config))

    def sorting_pays(config: BackwardConfig) -> bool:
        """Some key tiles are picked more often than others, and a long work tile that starts last holds up the end."""
        work_tiles = len(hints.steps) * k_heads * config.splits
        return work_tiles > sms and hints.total * heads >= tuning.SORT_FROM * work_tiles and serves(device)

    def accumulated(config: BackwardConfig) -> range:
        return range(k_len if config.splits > 1 and not fp32 else 0)

    return stages.on_device((BackwardLaunch, *key), device, build)


def order_dq(host: HostTables, q_tiles: int, heads: int, lists: int, sms: int) -> HostTables:
    """The ordered tables for work tiles of that many heads: see csrc/schedule/dq_order.h."""
    copies = host.descriptors.copy(), host.runs.copy()  # The bindings take no read-only array.
    descriptors, runs = map(from_library, core().order_dq(*copies, q_tiles, heads, lists, sms))
    return HostTables(descriptors.reshape(-1, DESCRIPTOR_WORDS), runs.reshape(-1, RUN_WORDS))


def _refined(schedule: TileSchedule, descriptors: Table, runs: Table) -> TileSchedule:
    own, own_runs, count = upload_together([descriptors, runs, np.array([len(descriptors)])], schedule.runs.device)
    counts = torch.cat([count, schedule.counts[1:]])
    return schedule._replace(descriptors=own.view(1, *descriptors.shape), counts=counts, runs=own_runs, host=None)


def counter(device: torch.device) -> Tensor:
    """The counter that CTAs fetch work tiles from. A launch leaves it at 0, so one serves a whole stream.

    A captured graph gets its own, since it may replay on any stream.
    """
    if capturing(device):
        return torch.zeros(1, dtype=torch.int32, device=device)
    stream = torch.accelerator.current_stream(device.index)
    if stream not in _counters:
        _counters[stream] = torch.zeros(1, dtype=torch.int32, device=device)
    return _counters[stream]


@functools.cache
def _sms(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).multi_processor_count)
