// Backward's main loop in which two warps share their keys and divide the products. backward.cuh has the overview.
//
// A warp then has one accumulator in place of two, and so room for twice the keys. Each operand of Q and dO that it
// loads feeds twice the products.
//
//                   Holds        A step
//   The dV warp     K and dV     S, P and dV; then its part of the last step's dQ
//   The dK warp     V and dK     its part of the last step's dQ; then dP, dS and dK
//
// Both run on one scheduler of the SM, and in this order one multiplies while the other takes exponentials or adds dQ.
//
// Barriers   One a step for the CTA. It says that this step's Q, dO, lse and D have arrived, that the last step's dS is
//            written, and that P and the other buffers are free.
//            For each pair, up to two a step. Each says that a part of P is written. Only the dK warp waits at them.
// Shared memory: K, one P in fp32, and two each of Q, dO and dS.
#pragma once

#include <algorithm>

#include "sm80/backward_warp.cuh"

namespace magi::sm80 {

template <typename V>
struct PairedLoop {
  using Storage = BackwardStorage<V>;
  static constexpr int kBands = V::kBands, kSpan = V::kTiles.span, kChunk = V::kTiles.chunk, kDim = V::kKeyDim;
  static constexpr int kPart = std::max(V::kQueries / 2, kChunk);  // The queries of a part of P.
  static constexpr HalfType kHalf = HalfType(V::kType);
  static_assert(V::kFamily != kTuring && V::kValueDim == kDim && V::kRestBytes == 0 && V::kSplits == 1);

  const BackwardWarp<V> own;
  uint4 held[kBands][V::kHeldBlocks];
  float sums[kBands][kDim / 2] = {};

  MAGI_DEVICE bool has_dv() const { return own.warp < V::kPairs; }
  MAGI_DEVICE unsigned pair() const { return own.warp % V::kPairs; }
  MAGI_DEVICE unsigned barrier(int query) const { return 1 + query / kPart * V::kPairs + pair(); }

  // This thread's four elements of P in the 8 queries from `first` on. Under a softcap they include its derivative.
  MAGI_DEVICE float4& passed(int band, int first) const { return own.shared.p[pair()][band][first / 8][lane()]; }

  MAGI_DEVICE void start(auto rows_of) { own.hold(held, rows_of(has_dv() ? own.arguments.k : own.arguments.v, 0)); }

  // `number` counts the work tile's steps.
  MAGI_DEVICE void start_copies(unsigned number) const {
    const Step step = own.shared.steps.at(number);
    TileCopy<V::kFamily, typename Storage::Q, V::kThreads>().start(
        own.shared.q[number % 2], GlobalRows::of(own.arguments.q, step.start, step.rows(), step.head()),
        fresh_thread());
    DoutCopy<V>().start(own.arguments, step, own.shared, number % 2);
  }

  MAGI_DEVICE void add_dv(unsigned number) {
    const Storage& shared = own.shared;
    const auto own_k = [&](int band, int block) { return held[band][block]; };
    float scores[kBands][kSpan / 2];
#pragma unroll
    for (int first = 0; first < V::kQueries; first += kChunk) {
      if (first % kSpan == 0) own.compute_scores(first, scores, shared.steps.at(number), own_k, shared.q[number % 2]);
      float lse[kChunk / 4], unused[kBands][kChunk / 2];
      own.load_statistics(first, shared.statistics[number % 2], lse, unused);
      uint4 p[kBands][kChunk / 16];
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        float unrounded[kChunk / 2], factors[4];
#pragma unroll
        for (int i = 0; i < kChunk / 2; ++i) {
          const float2 weights = own.weigh(scores[band][first % kSpan / 2 + i], lse[i / 4 * 2 + i % 2]);
          unrounded[i] = weights.x, factors[i % 4] = weights.y;
          if (i % 4 == 3) passed(band, first + i / 4 * 8) = {factors[0], factors[1], factors[2], factors[3]};
          if (i % 8 == 7) p[band][i / 8] = to_operand(kHalf, unrounded + i - 7);
        }
      }
      if ((first + kChunk) % kPart == 0) asm volatile("bar.arrive %0, 64;" ::"r"(barrier(first)) : "memory");
      own.add_product(first, sums, p, shared.dout[number % 2]);
      if (first == 0) start_copies(number + 1);
    }
  }

  MAGI_DEVICE void add_dk(unsigned number) {
    Storage& shared = own.shared;
#pragma unroll
    for (int first = 0; first < V::kQueries; first += kChunk) {
      float unused[kChunk / 4], dp[kBands][kChunk / 2];  // dP starts from -D.
      own.load_statistics(first, shared.statistics[number % 2], unused, dp);
      own.template multiply<kDim>(
          dp, [&](int band, int block) { return held[band][block]; },
          [&](int n, int block) { return shared.dout[number % 2].right(first + 16 * n, block); });
      if (first % kPart == 0) asm volatile("bar.sync %0, 64;" ::"r"(barrier(first)) : "memory");
      uint4 ds[kBands][kChunk / 16];
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
#pragma unroll
        for (int i = 0; i < kChunk / 2; i += 4) {
          const float4 factors = passed(band, first + 2 * i);
          float* const four = dp[band] + i;
          four[0] *= factors.x, four[1] *= factors.y, four[2] *= factors.z, four[3] *= factors.w;
          if (i % 8 == 4) ds[band][i / 8] = to_operand(kHalf, four - 4);
        }
      }
      own.add_product(first, sums, ds, shared.q[number % 2]);
      own.store_ds(first, ds, shared.ds[number % 2]);
    }
  }

  // A last round has only the last step's dQ.
  MAGI_DEVICE void run(unsigned count) {
    Storage& shared = own.shared;
    const auto prepare_step = [&](unsigned number) {
      if (own.warp == 0) shared.steps.prepare(own.arguments.schedule, own.arguments.walk, number);
    };
    prepare_step(0);
    __syncthreads();
    start_copies(0);

#pragma unroll 1
    for (unsigned done = 0; done <= count; ++done) {
      prepare_step(done + 1);
      wait_for_copies<V::kFamily>();
      __syncthreads();
      if (done < count) has_dv() ? add_dv(done) : start_copies(done + 1);
      if (done > 0) own.add_dq(shared.steps.at(done - 1), shared.ds[~done % 2]);
      if (done < count && !has_dv()) add_dk(done);
    }
    __syncthreads();
  }

  MAGI_DEVICE void write() {
    const BackwardArguments& arguments = own.arguments;
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
#pragma unroll
      for (float& value : sums[band]) value *= has_dv() ? 1 : arguments.scale;
      own.write(has_dv() ? arguments.dv : arguments.dk, band, sums[band], own.shared.staging[own.warp].dk);
    }
  }
};

}  // namespace magi::sm80
