// The order in which backward takes the keys of a list.
#pragma once

#include "sm90/gather/work.cuh"

namespace magi::gather {

// Where in its list a work tile starts. It goes round from there, since the order of the keys changes only rounding.
//
// When dK's sums do not fit L2, each atomic costs a read and a write of DRAM, unless another CTA has just added to the
// same key. The lists are sorted, so CTAs at the same place are at nearly the same keys. Starting at the place that the
// CTAs have reached in the mean keeps them together, where they would drift further apart with each token.
MAGI_DEVICE int first_column(const GatherBackward& arguments, const TokenTile& tile) {
  if (!arguments.steps_done || tile.count <= 0) return 0;
  const unsigned columns_done = *static_cast<volatile unsigned*>(arguments.steps_done) * kKeys;
  return min(columns_done / arguments.schedule.clusters % (tile.steps() * kKeys), tile.count - 1);
}

template <typename T>
MAGI_DEVICE T* uniform_pointer(T* pointer) {
  return reinterpret_cast<T*>(__shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(pointer), 0));
}

// What the steps need of a work tile, for uniform registers. A load from shared memory would wait behind the atomics.
struct RotatedList {
  const int* const list;
  const uint16_t* const k;
  const int count, first;

  MAGI_DEVICE RotatedList(const TokenTile& tile, int first_column)
      : list(uniform_pointer(tile.list)),
        k(uniform_pointer(tile.k)),
        count(uniform(tile.count)),
        first(uniform(first_column)) {}

  // The row of k this far from the first, or -1 after a whole round.
  MAGI_DEVICE int key(int column) const {
    const int place = first + column;
    return column < count ? __ldcs(list + (place < count ? place : place - count)) : -1;
  }
};

}  // namespace magi::gather
