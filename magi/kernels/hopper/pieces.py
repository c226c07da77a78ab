"""Cuts the long items of a forward pass with few jobs into pieces, so that the chip stays full."""

import numpy as np

from magi.arrays import expand
from magi.kernels.hopper.work import FIRST_RUN, FLAGS, ROWS, SKIP, START, STEPS, TILE, Table, Work

# In steps: what merging the pieces costs, and the shortest piece.
JOIN_COST, SHORTEST = 6, 2


def cut(work: Work, jobs: int, sms: int) -> tuple[Table, Table] | None:
    """The items with pieces for the long ones, and their joints (csrc/attention/schedule.h), if that is faster.

    Each item runs in `jobs` blocks. A piece leaves its result in a place of its own in the state.
    """
    steps = work.items[:, STEPS].astype(np.int64)
    total = int(steps.sum())
    if total == 0 or steps.max() <= 1.25 * total * jobs / sms + JOIN_COST:
        return None

    # Two pieces for each multiprocessor, rounded down: a few more would start a third wave.
    counts = np.clip(2 * sms * steps // (total * jobs), 1, np.maximum(1, steps // SHORTEST))
    item, rank = expand(counts)
    first, stop = (steps[item] * (rank + end) // counts[item] for end in (0, 1))
    runs = work.runs.reshape(-1, 4)
    passed = np.concatenate([(0,), np.cumsum(runs[:, 2] - runs[:, 1])])
    start = passed[work.items[item, FIRST_RUN]] + first
    run = passed.searchsorted(start, "right") - 1

    pieces, split = work.items[item], counts[item] > 1
    pieces[:, FIRST_RUN], pieces[:, SKIP], pieces[:, STEPS] = run, start - passed[run], stop - first
    pieces[split, TILE], pieces[split, FLAGS] = np.arange(split.sum()), 0
    ends = np.cumsum(counts[counts > 1])
    joints = np.column_stack([work.items[counts > 1][:, [START, ROWS]], ends - counts[counts > 1], ends])
    return (pieces[np.argsort(first - stop, kind="stable")], joints.astype(np.int32)) if len(joints) else None
