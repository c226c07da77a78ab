"""Head parallelism: which heads each of the ranks that pool their tokens, a lane each, works on."""

from functools import cached_property, lru_cache
from itertools import pairwise

import numpy as np

from magi.mask.slices import Integers
from magi.planner.geometry import even_counts, offsets

# Nothing hides the exchange before the first wave and after the last, so each has only this fraction of the heads.
END_WAVE = 1 / 8


class Lanes:
    """The heads are rows of `(start, stop)`, one for each lane. Lanes that outnumber the key heads share them."""

    def __init__(self, query_heads: Integers, key_heads: Integers) -> None:
        self.query_heads, self.key_heads = query_heads, key_heads
        self.query_counts, self.key_counts = queries, keys = np.ptp(query_heads, axis=1), np.ptp(key_heads, axis=1)
        # The heads of one rank's tokens that each lane receives from the others: of q, of k and v, and of the output.
        self.exchanged = (len(queries) - 1) * queries, (len(queries) - 1) * 2 * keys, queries.sum() - queries
        # The largest of each of those five.
        self.most = [int(heads.max()) for heads in (queries, keys, *self.exchanged)]
        self.one_key_head = self.most[1] == 1

    @cached_property
    def waves(self) -> list["Lanes"]:
        """Every lane's heads in up to three parts, so that one can travel while another is worked on.

        A wave has whole key heads, unless the lanes have only one each. Then all waves share it.
        """
        counts = self.query_counts if self.one_key_head else self.key_counts
        if len(counts) == 1 or counts.min() == 1:
            return [self]
        end = np.maximum(1, (counts * END_WAVE).astype(np.int64))
        cuts = [0 * end, end, counts - end, counts] if counts.min() > 2 else [0 * end, end, counts]
        parts = [np.stack(part, axis=1) for part in pairwise(cuts)]
        first_query, first_key, group = self.query_heads[:, :1], self.key_heads[:, :1], self.query_counts // counts
        return [
            Lanes(first_query + part * group[:, None], self.key_heads if self.one_key_head else first_key + part)
            for part in parts
        ]


@lru_cache
def lanes_of(heads: tuple[int, int], count: int) -> Lanes:
    """As even a split as leaves each lane whole key heads, or a part of one. `count` is at most the query heads."""
    query_heads, key_heads = heads
    group = query_heads // key_heads
    if count <= key_heads:
        query_edges = offsets(even_counts(key_heads, count)) * group
    else:
        query_edges = offsets(np.concatenate([even_counts(group, lanes) for lanes in even_counts(count, key_heads)]))
    queries = np.stack([query_edges[:-1], query_edges[1:]], axis=1)
    return Lanes(queries, (queries + np.array([0, group - 1])) // group)
