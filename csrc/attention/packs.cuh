// Which rows the warps of a forward job have, and where their results go.
#pragma once

#include "attention/launch.h"
#include "attention/softmax.cuh"

namespace magi {

struct Pack {
  int first, count;  // Query heads.

  MAGI_DEVICE static Pack at(const Packing& packing, unsigned index) {
    const int size = kForwardQueries >> packing.tokens_log2, offset = index % packing.packs * size;
    return {int(index / packing.packs * packing.group + offset), min(size, packing.group - offset)};
  }
};

// A warp's 16 rows are the span's from `row` on. They may lie past its end.
struct Band {
  Span span;
  int row;

  MAGI_DEVICE static Band of(const Packing& packing, Pack pack, int start, int rows, int warp) {
    const int head = warp * 16 >> packing.tokens_log2;
    return {{start, head < pack.count ? rows : 0, pack.first + head}, warp * 16 - (head << packing.tokens_log2)};
  }

  MAGI_DEVICE bool empty() const { return row >= span.rows; }

  // This thread's first or second row.
  MAGI_DEVICE bool has(int half) const { return row + lane() / 4 + 8 * half < span.rows; }
  MAGI_DEVICE int64_t token(int half) const { return span.start + row + lane() / 4 + 8 * half; }

  MAGI_DEVICE float sink(const Results& results) const {
    return results.sink && !empty() ? __ldg(results.sink + span.head) : -INFINITY;
  }

  MAGI_DEVICE void store_lse(const Packing& packing, const Results& results, const float (&lse)[2]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (has(half) && lane() % 4 == 0) results.lse[token(half) * packing.heads + span.head] = lse[half];
    }
  }
};

MAGI_DEVICE constexpr int place_vectors(int value_dim) { return (value_dim / 8 + 1) * kConsumers; }

MAGI_DEVICE float4* place_at(const Results& results, int value_dim, int pack, int place) {
  return results.state + (int64_t{pack} * results.places + place) * place_vectors(value_dim);
}

}  // namespace magi
