// The parts of a step that backward's main loops share. backward.cuh has the overview.
#pragma once

#include "common/scores.cuh"
#include "sm80/backward_storage.cuh"
#include "sm80/mma.cuh"

namespace magi::sm80 {

template <typename V>
struct BackwardWarp {
  using Storage = BackwardStorage<V>;
  static constexpr int kBands = V::kBands, kSpan = V::kTiles.span, kChunk = V::kTiles.chunk;
  static constexpr HalfType kHalf = HalfType(V::kType);

  const BackwardArguments& arguments;
  Storage& shared;
  const unsigned warp;
  const int keys;  // In the work tile.

  template <int kDepth>
  MAGI_DEVICE static void multiply(auto& sums, auto left, auto right) {
    gemm<V::kFamily, V::kType, kDepth / 16>(sums, left, right);
  }

  MAGI_DEVICE int key_row(int band) const {
    return 16 * ((V::kPaired ? warp % V::kPairs : warp / V::kSplits) * kBands + band);
  }
  MAGI_DEVICE int column_split() const { return warp % V::kSplits; }

  // Loads the warp's rows of K or V as left operands, each thread its own words.
  MAGI_DEVICE void hold(uint4 (&held)[kBands][V::kHeldBlocks], const GlobalRows& source) const {
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
#pragma unroll
      for (int block = 0; block < V::kHeldBlocks; ++block) {
        const auto word = [&](int half, int chunk) {
          const int row = key_row(band) + 8 * half + lane() / 4, byte = 32 * block + 16 * chunk;
          const auto* const first = reinterpret_cast<const uint32_t*>(source.at(row, lane() % 4 * 4) + byte);
          return row < source.rows && byte < source.bytes ? __ldg(first) : 0;
        };
        held[band][block] = {word(0, 0), word(1, 0), word(0, 1), word(1, 1)};
      }
    }
  }

  // S of the kSpan queries from `first` on, after the softcap's tanh and the mask.
  MAGI_DEVICE void compute_scores(int first, float (&scores)[kBands][kSpan / 2], const Step& step, auto own_k,
                                  const Storage::Q& q) const {
#pragma unroll
    for (int i = 0; i < kBands * kSpan / 2; ++i) scores[i % kBands][i / kBands] = 0;
    multiply<V::kKeyDim>(scores, own_k, [&](int n, int block) { return q.right(first + 16 * n, block); });
    if constexpr (V::kCapped) {
#pragma unroll
      for (auto& band : scores) apply_softcap(band, arguments.scales.inner);
    }
    if (__builtin_expect(step.bitmask >= 0 || keys < V::kKeys, 0)) {
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        const uint2 bits = load_bitmask(arguments.schedule, step, key_row(band) / 16);
        const int key = key_row(band) + lane() / 4;  // Past the tile's end lie another's bits.
        apply_mask(scores[band], {key < keys ? bits.x >> first / 4 : 0, key + 8 < keys ? bits.y >> first / 4 : 0});
      }
    }
  }

  // The lse and -D of this thread's columns among the kChunk queries from `first` on. -D comes as an accumulator.
  MAGI_DEVICE void load_statistics(int first, const RowStatistics* all, float (&lse)[kChunk / 4],
                                   float (&negated_delta)[kBands][kChunk / 2]) const {
#pragma unroll
    for (int n = 0; n < kChunk / 8; ++n) {
      const float4 two = reinterpret_cast<const float4*>(all + first + 8 * n)[lane() % 4];
      lse[2 * n] = two.x, lse[2 * n + 1] = two.z;
#pragma unroll
      for (auto& band : negated_delta) band[4 * n] = band[4 * n + 2] = two.y, band[4 * n + 1] = band[4 * n + 3] = two.w;
    }
  }

  // A score's P, and what dP - D must be multiplied by to give dS.
  MAGI_DEVICE float2 weigh(float score, float lse) const {
    const float p = fast_exp2(fmaf(score, arguments.scales.log2, -lse));
    return {p, V::kCapped ? p * __saturatef(fmaf(-score, score, 1)) : p};
  }

  // Adds P dO to dV, or dS Q to dK, for the kChunk queries from `first` on.
  template <int kCount>
  MAGI_DEVICE void add_product(int first, float (&sums)[kBands][kCount], const auto& left, const auto& right) const {
    multiply<kChunk>(
        sums, [&](int band, int block) { return left[band][block]; },
        [&](int n, int block) {
          return right.right_transposed(first + 16 * block, column_split() * (kCount / 8) + n);
        });
  }

  MAGI_DEVICE void store_ds(int first, const uint4 (&own)[kBands][kChunk / 16], Storage::Ds& ds) const {
#pragma unroll
    for (int i = 0; i < kBands * kChunk / 16; ++i) {
      if (column_split() == 0) ds.store(key_row(i % kBands), first / 16 + i / kBands, own[i % kBands][i / kBands]);
    }
  }

  // Adds the warp's part of a step's dQ, without the scale, to the accumulator.
  MAGI_DEVICE void add_dq(const Step& step, const Storage::Ds& ds) const {
    constexpr int kDown = V::kQueries / V::kDqRows;
    const int top = warp % kDown * V::kDqRows, left = warp / kDown * V::kDqColumns;
    float dq[V::kDqRows / 16][V::kDqColumns / 2] = {};
    multiply<V::kKeys>(
        dq, [&](int band, int block) { return ds.left_transposed(16 * block, top / 16 + band); },
        [&](int n, int block) { return shared.k.right_transposed(16 * block, left / 16 + n); });

    const int row = top + lane() / 4, rows = step.rows();
    float* const first = arguments.dq.at(step.head(), step.start + row) + 8 * left + lane() % 4;
    const auto add_row = [&](int down) {
#pragma unroll
      for (int i = 0; i < V::kDqColumns / 4; ++i)
        atomicAdd(first + down * V::kKeyDim + 32 * i, dq[down / 16][i / 2 * 4 + down / 8 % 2 * 2 + i % 2]);
    };
    // Under a condition each row would compute its address anew, and first wait for the atomics of the row before.
    if (__builtin_expect(rows == V::kQueries, 1)) {
#pragma unroll
      for (int down = 0; down < V::kDqRows; down += 8) add_row(down);
    } else {
#pragma unroll
      for (int down = 0; down < V::kDqRows; down += 8) {
        if (row + down < rows) add_row(down);
      }
    }
  }

  // Writes a band of dK or dV.
  template <int kCount>
  MAGI_DEVICE void write(const Operand& gradient, int band, const float (&values)[kCount],
                         SmemTile<16, 4 * kCount>& staging) const {
    const WorkTile work(arguments.schedule);
    const int key_head = work.head_group * arguments.walk.heads / arguments.group;
    const int top = work.descriptor.start + key_row(band), rows = keys - key_row(band),
              left = column_split() * 2 * kCount;
    if (arguments.mode == kRound)
      return store_rounded(kHalf, GlobalRows::of(gradient, top, rows, key_head, 2 * left), values, staging);
    const GlobalRows target = GlobalRows::of(gradient, top, rows, key_head, 4 * left);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = 8 * half + lane() / 4, columns = row < rows ? target.bytes / 4 : 0;
      float* const first = reinterpret_cast<float*>(target.at(row, lane() % 4 * 8));
      const auto for_each_pair = [&](auto visit) {
#pragma unroll
        for (int i = 0; i < kCount; i += 4) {
          if (2 * i < columns) visit(first + 2 * i, values[i + 2 * half], values[i + 2 * half + 1]);
        }
      };
      if (arguments.mode == kAddFp32) {
        for_each_pair([](float* at, float x, float y) { atomicAdd(at, x), atomicAdd(at + 1, y); });
      } else {
        for_each_pair([](float* at, float x, float y) { *reinterpret_cast<float2*>(at) = {x, y}; });
      }
    }
  }
};

}  // namespace magi::sm80
