// The backward kernel's variants and shared memory, and the copy of a step's dO. backward.cuh has the overview.
#pragma once

#include <type_traits>

#include "sm80/steps.cuh"
#include "sm80/tile.cuh"

namespace magi::sm80 {

template <Family kOwnFamily, ScoreType kOwnType, int kOwnKeyDim, bool kHasCap>
struct BackwardVariant {
  static constexpr Family kFamily = kOwnFamily;
  static constexpr ScoreType kType = kOwnType;
  static constexpr bool kCapped = kHasCap;
  static constexpr int kKeyDim = kOwnKeyDim, kValueDim = value_dim(kKeyDim);

  static constexpr BackwardTiles kTiles = backward_tiles(kFamily, kKeyDim);
  static constexpr int kKeys = kTiles.keys, kQueries = kTiles.queries, kWarps = kTiles.warps;
  static constexpr int kThreads = 32 * kWarps, kCtasPerSm = kWarpsPerSm / kWarps, kQBuffers = kTiles.q_buffers;
  static constexpr int kHeldBlocks = kTiles.v_columns_in_registers / 16, kRestBytes = 2 * kValueDim - 32 * kHeldBlocks;
  static_assert(kQBuffers == 2 || kFamily == kTuring);

  static constexpr bool kPaired = kTiles.paired;
  static constexpr int kPairs = kWarps / 2, kBuffers = kPaired ? 2 : 1;  // Of dO, dS and the statistics.

  // A warp's part of dK and dV, and of dQ.
  static constexpr int kSplits = kTiles.column_splits, kBands = kKeys / 16 * kSplits / (kPaired ? kPairs : kWarps);
  static constexpr int kDkColumns = kKeyDim / kSplits, kDvColumns = kValueDim / kSplits;
  static constexpr int kDqRows = kTiles.dq_rows, kDqColumns = kQueries / kDqRows * kKeyDim / kWarps;
  static_assert(kDqColumns % 16 == 0);
};

template <typename V>
struct BackwardStorage {
  using Q = SmemTile<V::kQueries, 2 * V::kKeyDim>;
  using Dout = SmemTile<V::kQueries, 2 * V::kValueDim>;
  using Ds = NarrowTile<V::kKeys, 2 * V::kQueries>;

  union {
    struct {
      NarrowTile<V::kKeys, 2 * V::kKeyDim> k;
      Q q[V::kQBuffers];
    };
    union {
      SmemTile<16, 2 * V::kDkColumns> dk;
      SmemTile<16, 2 * V::kDvColumns> dv;
    } staging[V::kWarps];
  };
  Dout dout[V::kBuffers];
  Ds ds[V::kBuffers];
  std::conditional_t<V::kRestBytes != 0, NarrowTile<V::kKeys, V::kRestBytes>, char> rest_of_v;
  // What a pair's dV warp passes to its dK warp, as the threads hold it.
  std::conditional_t<V::kPaired, float4[V::kPairs][V::kBands][V::kQueries / 8][32], char> p;
  StepRing steps;
  alignas(16) RowStatistics statistics[V::kBuffers][V::kQueries];
};

// The copy of a step's dO, lse and D. Queries past the tile's end get zeros in these and in Q, and so add nothing.
template <typename V>
struct DoutCopy {
  TileCopy<V::kFamily, typename BackwardStorage<V>::Dout, V::kThreads> dout;
  WordCopy<V::kFamily, float2> statistics;

  MAGI_DEVICE void start(const BackwardArguments& arguments, const Step step, BackwardStorage<V>& shared,
                         unsigned buffer) {
    const auto thread = [] { return V::kPaired ? fresh_thread() : threadIdx.x; };
    dout.start(shared.dout[buffer], GlobalRows::of(arguments.dout, step.start, step.rows(), step.head()), thread());
    const int row = thread();
    const RowStatistics* const source = arguments.statistics + step.head() * arguments.tokens + step.start + row;
    if (row < V::kQueries) statistics.start(shared.statistics[buffer] + row, source, row < step.rows());
  }

  // Only for storage with one buffer.
  MAGI_DEVICE void finish(BackwardStorage<V>& shared) const {
    dout.finish(shared.dout[0]);
    if (threadIdx.x < V::kQueries) statistics.finish(shared.statistics[0] + threadIdx.x);
    wait_for_copies<V::kFamily>();
  }
};

}  // namespace magi::sm80
