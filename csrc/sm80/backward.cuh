// The backward kernel on mma.sync.
//
//   S = K Q^T    P = exp2(S * scale - lse)    dP = V dO^T    dS = P * (dP - D),  where D = rowsum(dO * O) - dlse
//   dV += P dO        dK += dS Q * scale        dQ += dS^T K * scale        under a softcap, dS *= 1 - tanh^2
//
// A CTA takes one work tile: a key tile against some query heads of its key head. A step is one query tile of one head.
// S is transposed, so a thread's rows are keys. P and dS then feed dV and dK from registers, and only dQ's GEMM reads
// dS from shared memory. dK and dV stay in registers, and dQ is added to an fp32 accumulator by atomics.
//
// There are two main loops, and tuning.h picks one. That of backward_paired.cuh serves head dims 128 and 256. In the
// one below, a warp computes both dK and dV:
//
// Warps      All alike. Each has one or two bands of 16 keys, and a part of each step's dQ. With column splits, two
//            warps have the same keys and half the columns of dK and dV each, so both compute S and dP. Warp 0 also
//            looks up the steps.
//
// A step's parts                  The barrier before it says
//   S of the first queries
//   more S; dP, P, dS, dV, dK     dO, lse and D have arrived, and dS is free. The next Q starts to load.
//   dQ                            dS is written, the next Q has arrived, and dO is free. The next dO starts to load.
//
// Shared memory: K, two tiles of Q, dO, dS, and what registers do not hold of V. At the end dK and dV pass through the
// place of K and Q.
#pragma once

#include "sm80/backward_paired.cuh"

namespace magi::sm80 {

template <typename V>
struct UnpairedLoop {
  using Storage = BackwardStorage<V>;
  static constexpr int kBands = V::kBands, kSpan = V::kTiles.span, kChunk = V::kTiles.chunk;
  static constexpr HalfType kHalf = HalfType(V::kType);

  const BackwardWarp<V> own;
  uint4 v[kBands][V::kHeldBlocks];
  float dk[kBands][V::kDkColumns / 2] = {}, dv[kBands][V::kDvColumns / 2] = {};

  MAGI_DEVICE void start(auto rows_of) {
    const BackwardArguments& arguments = own.arguments;
    if constexpr (V::kRestBytes != 0)
      copy_tile<V::kFamily, V::kThreads>(own.shared.rest_of_v, rows_of(arguments.v, 32 * V::kHeldBlocks));
    own.hold(v, rows_of(arguments.v, 0));
  }

  // For the kChunk queries from `first` on: adds to dK and dV, and writes dS to shared memory.
  MAGI_DEVICE void add_chunk(int first, const float (&scores)[kBands][kSpan / 2], const Storage::Q& q) {
    Storage& shared = own.shared;
    float lse[kChunk / 4], dp[kBands][kChunk / 2];  // dP starts from -D.
    own.load_statistics(first, shared.statistics[0], lse, dp);
    const auto own_v = [&](int band, int block) {
      if constexpr (V::kRestBytes != 0) {
        if (block >= V::kHeldBlocks) return shared.rest_of_v.left(own.key_row(band), block - V::kHeldBlocks);
      }
      return v[band][block % V::kHeldBlocks];
    };
    own.template multiply<V::kValueDim>(dp, own_v,
                                        [&](int n, int block) { return shared.dout[0].right(first + 16 * n, block); });

    uint4 p[kBands][kChunk / 16], ds[kBands][kChunk / 16];
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      float unrounded[kChunk / 2];
#pragma unroll
      for (int i = 0; i < kChunk / 2; ++i) {
        const float2 weights = own.weigh(scores[band][first % kSpan / 2 + i], lse[i / 4 * 2 + i % 2]);
        unrounded[i] = weights.x, dp[band][i] *= weights.y;
      }
#pragma unroll
      for (int block = 0; block < kChunk / 16; ++block)
        p[band][block] = to_operand(kHalf, unrounded + 8 * block),
        ds[band][block] = to_operand(kHalf, dp[band] + 8 * block);
    }

    own.add_product(first, dv, p, shared.dout[0]);
    own.store_ds(first, ds, shared.ds[0]);
    own.add_product(first, dk, ds, q);
  }

  MAGI_DEVICE void run(unsigned count) {
    const BackwardArguments& arguments = own.arguments;
    Storage& shared = own.shared;
    if (own.warp == 0) shared.steps.prepare(arguments.schedule, arguments.walk, 0);
    __syncthreads();
    TileCopy<V::kFamily, typename Storage::Q, V::kThreads> q_copy;
    DoutCopy<V> dout_copy;
    const auto start_q = [&](Storage::Q& q, const Step step) {
      q_copy.start(q, GlobalRows::of(arguments.q, step.start, step.rows(), step.head()));
    };
    const auto own_k = [&](int band, int block) { return shared.k.left(own.key_row(band), block); };
    start_q(shared.q[0], shared.steps.at(0));
    dout_copy.start(arguments, shared.steps.at(0), shared, 0);
    q_copy.finish(shared.q[0]), wait_for_copies<V::kFamily>();
    __syncthreads();

#pragma unroll 1
    for (unsigned done = 0; done < count; ++done) {
      if (own.warp == 0) shared.steps.prepare(arguments.schedule, arguments.walk, done + 1);
      const Step &step = shared.steps.at(done), &next = shared.steps.at(done + 1);
      auto &q = shared.q[done % V::kQBuffers], &next_q = shared.q[~done % V::kQBuffers];
      float scores[kBands][kSpan / 2];
      own.compute_scores(0, scores, step, own_k, q);
      dout_copy.finish(shared);
      __syncthreads();

#pragma unroll
      for (int first = 0; first < V::kQueries; first += kChunk) {
        if (first && first % kSpan == 0) own.compute_scores(first, scores, step, own_k, q);
        add_chunk(first, scores, q);
        if (first == 0 && V::kQBuffers == 2) start_q(next_q, next);
      }
      if (V::kQBuffers == 2) q_copy.finish(next_q), wait_for_copies<V::kFamily>();
      __syncthreads();

      if (V::kQBuffers == 1) start_q(next_q, next);
      dout_copy.start(arguments, next, shared, 0);
      own.add_dq(step, shared.ds[0]);
      if (V::kQBuffers == 1) q_copy.finish(next_q), __syncthreads();
    }
    wait_for_copies<V::kFamily>();
    __syncthreads();
  }

  MAGI_DEVICE void write() {
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
#pragma unroll
      for (float& value : dk[band]) value *= own.arguments.scale;
      own.write(own.arguments.dk, band, dk[band], own.shared.staging[own.warp].dk);
      own.write(own.arguments.dv, band, dv[band], own.shared.staging[own.warp].dv);
    }
  }
};

template <typename V>
__global__ __launch_bounds__(V::kThreads,
                             V::kCtasPerSm) void backward(const __grid_constant__ BackwardArguments arguments) {
  auto& shared = shared_memory<V, BackwardStorage<V>>();
  const WorkTile work(arguments.schedule);
  const int start = work.descriptor.start, keys = work.descriptor.rows;
  if (keys == 0 || (work.steps == 0 && arguments.mode == kAddFp32)) return;
  const int key_head = work.head_group * arguments.walk.heads / arguments.group;
  const BackwardWarp<V> own{arguments, shared, unsigned(uniform(threadIdx.x / 32)), keys};
  std::conditional_t<V::kPaired, PairedLoop<V>, UnpairedLoop<V>> loop{own};

  if (work.steps) {
    const auto rows_of = [&](const Operand& tensor, int first_byte) {
      return GlobalRows::of(tensor, start, keys, key_head, first_byte);
    };
    copy_tile<V::kFamily, V::kThreads>(shared.k, rows_of(arguments.k, 0));
    loop.start(rows_of);
    loop.run(work.steps * arguments.walk.heads);
  }

  loop.write();
}

template <typename V>
Kernel backward_kernel() {
  return {.family = V::kFamily,
          .backward = true,
          .softcap = V::kCapped,
          .type = V::kType,
          .key_dim = V::kKeyDim,
          .value_dim = V::kValueDim,
          .queries = V::kQueries,
          .keys = V::kKeys,
          .warps = V::kWarps,
          .value_bits = 16,
          .shared_bytes = sizeof(BackwardStorage<V>),
          .function = reinterpret_cast<const void*>(backward<V>)};
}

template <Family kFamily, ScoreType kType, int... kKeyDims>
AddKernels add_backward() {
  return AddKernels(backward_kernel<BackwardVariant<kFamily, kType, kKeyDims, false>>()...,
                    backward_kernel<BackwardVariant<kFamily, kType, kKeyDims, true>>()...);
}

}  // namespace magi::sm80
