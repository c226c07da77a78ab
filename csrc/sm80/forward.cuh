// The forward kernel on mma.sync, in 16 bits and in 8.
//
//   logit = Q K^T * scale * log2(e),  masked        P = exp2(logit - row_max)        row_sum = sum of P
//   out = (sum over key tiles of P V) / row_sum     lse = (row_max + log2(row_sum)) * ln(2)
//
// A CTA takes one work tile: 128 rows of Q, which are some tokens of one or more heads. A step takes one key tile from
// the schedule. The template parameter V is the variant: the family, type and head dims that a kernel is compiled for.
//
// Warps      All alike. Each has one or two bands of 16 rows, and copies its share of the next step's K and V.
//            Warp 0 also looks up the steps.
// Barriers   One a step. It says that this step's K and V have arrived, and that the other buffer is free.
//            One more ends each stretch of steps with a frozen max: see frozen_max.cuh.
// Shared memory at head dim 128, in 16 bits: half of Q, 16 KB, and two buffers of 16 KB for K and V. The half of Q that
// stays in registers passes through the second buffer, and at the end `out` passes through it all.
#pragma once

#include "sm80/forward_8bit.cuh"
#include "sm80/forward_epilogue.cuh"
#include "sm80/frozen_max.cuh"

namespace magi::sm80 {

template <Family kOwnFamily, ScoreType kOwnType, int kOwnKeyDim>
struct ForwardVariant {
  static constexpr Family kFamily = kOwnFamily;
  static constexpr ScoreType kType = kOwnType;
  static constexpr bool kQuantized = kType >= kInt8Scores;
  static constexpr ScoreType kWidenedType = kFamily == kTuring ? kFp16Scores : kBf16Scores;
  static constexpr ScoreType kValueType = !kQuantized ? kType : kFamily == kAda ? kE4m3Scores : kWidenedType;
  static constexpr bool kFreezesMax = kQuantized && kValueType == kBf16Scores;
  static constexpr int kKeyDim = kOwnKeyDim, kValueDim = value_dim(kKeyDim);

  static constexpr ForwardTiles kTiles = forward_tiles(kFamily, kKeyDim, kQuantized);
  static constexpr int kKeys = kTiles.keys, kWarps = kTiles.warps, kBands = kForwardQueries / 16 / kWarps;
  static constexpr int kThreads = 32 * kWarps, kCtasPerSm = kWarpsPerSm / kWarps;

  // Of a row: of Q or K, of Q's part in registers and the rest, and of V.
  static constexpr int kKeyBytes = kKeyDim * (kQuantized ? 1 : 2);
  static constexpr int kHeldBytes = kTiles.q_columns_in_registers * kKeyBytes / kKeyDim,
                       kRestBytes = kKeyBytes - kHeldBytes;
  static constexpr int kValueBytes = kValueDim * (kValueType == kE4m3Scores ? 1 : 2);
};

// Optional parts are derived classes: with [[no_unique_address]], nvcc's host and device code disagree on the layout.
template <typename V>
struct ForwardBuffers {
  using Keys = SmemTile<V::kKeys, V::kKeyBytes>;
  using Values = SmemTile<V::kKeys, V::kValueBytes>;

  struct Tiles {
    Keys k;
    Values v;
  };
  struct ScaledTiles : Tiles {
    float key_scales[V::kKeys];
  };
  using Buffer = std::conditional_t<V::kQuantized, ScaledTiles, Tiles>;

  union {
    Buffer buffers[2];
    struct {
      Buffer first;
      SmemTile<16, V::kHeldBytes> bands[kForwardQueries / 16];
    } held_q;
    SmemTile<16, 2 * V::kValueDim> out[V::kWarps];
  };
  StepRing steps;
};

template <typename V>
struct BuffersAndRestOfQ : ForwardBuffers<V> {
  SmemTile<16, V::kRestBytes> rest_of_q[kForwardQueries / 16];
};

template <typename V>
using ForwardStorage = std::conditional_t<V::kRestBytes != 0, BuffersAndRestOfQ<V>, ForwardBuffers<V>>;

// The copies of one step.
template <typename V>
struct KeyCopies {
  using Storage = ForwardStorage<V>;
  TileCopy<V::kFamily, typename Storage::Keys, V::kThreads> k;
  TileCopy<V::kFamily, typename Storage::Values, V::kThreads> v;
  WordCopy<V::kFamily, float> key_scale;

  MAGI_DEVICE void start(const ForwardArguments& arguments, const Step step, Storage::Buffer& buffer) {
    const int key_head = step.head();
    // Steps with a frozen max need the registers in which the compiler would keep parts of these addresses.
    const unsigned thread = V::kFreezesMax ? fresh_thread() : threadIdx.x;
    k.start(buffer.k, GlobalRows::of(arguments.k, step.start, step.rows(), key_head), thread);
    v.start(buffer.v, GlobalRows::of(arguments.v, step.start, step.rows(), key_head), thread);
    if constexpr (V::kQuantized) {
      const int key = thread;
      const char* const source = GlobalRows::of(arguments.quantization.key_scales, step.start, 0, key_head).at(key, 0);
      if (key < V::kKeys) key_scale.start(buffer.key_scales + key, source, key < step.rows());
    }
  }

  MAGI_DEVICE void finish(Storage::Buffer& buffer) const {
    k.finish(buffer.k), v.finish(buffer.v);
    if constexpr (V::kQuantized) {
      if (threadIdx.x < V::kKeys) key_scale.finish(buffer.key_scales + threadIdx.x);
    }
    wait_for_copies<V::kFamily>();
  }
};

template <typename V>
struct ForwardWarp {
  using Storage = ForwardStorage<V>;
  static constexpr int kBands = V::kBands, kHeldBlocks = V::kHeldBytes / 32;

  const ForwardArguments& arguments;
  Storage& shared;
  const int first_band;
  uint4 q[kBands][kHeldBlocks];
  float out[kBands][V::kValueDim / 2] = {};
  std::conditional_t<V::kValueType == kE4m3Scores, E4m3Softmax<V>, Softmax<V>> softmax;

  // Starts the copies of the warp's own rows of Q, and starts their softmax.
  MAGI_DEVICE void copy_q(const WorkTile& work) {
#pragma unroll
    for (int index = 0; index < kBands; ++index) {
      const Band band(arguments, work, first_band + index);
      const auto from = [&](int byte) { return GlobalRows::of(arguments.q, band.start, band.rows, band.head, byte); };
      copy_tile<V::kFamily, 32>(shared.held_q.bands[first_band + index], from(0));
      if constexpr (V::kRestBytes != 0)
        copy_tile<V::kFamily, 32>(shared.rest_of_q[first_band + index], from(V::kHeldBytes));
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float scale = arguments.scales.log2;
        if (V::kQuantized && band.has(half))  // It must stay above 0, or a hidden score's logit would be NaN.
          scale = fmaxf(scale * arguments.quantization.terms[band.place(arguments, half)].unit, 1e-30f);
        softmax.rows[index][half] = SoftmaxRow::start(scale);
      }
    }
  }

  MAGI_DEVICE void hold_q() {
    __syncwarp();
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
#pragma unroll
      for (int block = 0; block < kHeldBlocks; ++block)
        q[band][block] = shared.held_q.bands[first_band + band].left(0, block);
    }
  }

  // `start_copies` is called once the first products are under way, so that they hide its arithmetic.
  MAGI_DEVICE void compute_scores(float (&scores)[kBands][V::kKeys / 2], const Storage::Buffer& buffer,
                                  auto start_copies, unsigned k_place = Storage::Keys::lane_place(false)) const {
    const auto multiply = [&](auto& products, auto start) {
#pragma unroll
      for (int i = 0; i < kBands * V::kKeys / 2; ++i) products[i % kBands][i / kBands] = start;
      const auto own_q = [&](int band, int block) {
        if (band == 0 && block == (V::kKeyBytes > 128 ? 2 : 1)) start_copies();
        if constexpr (V::kRestBytes != 0) {
          if (block >= kHeldBlocks) return shared.rest_of_q[first_band + band].left(0, block - kHeldBlocks);
        }
        return q[band][block % kHeldBlocks];
      };
      gemm<V::kFamily, V::kType, V::kKeyBytes / 32>(
          products, own_q, [&](int n, int block) { return buffer.k.right(16 * n, block, k_place); });
    };
    if constexpr (V::kQuantized) {
      Sum<V::kType> products[kBands][V::kKeys / 2];
      multiply(products, V::kType == kInt8Scores ? kBiasBits : 0);
      apply_key_scales(scores, products, buffer.key_scales);
    } else {
      multiply(scores, 0);
    }
  }

  // A key tile needs masking if it has a bitmask, or fewer keys than a full one. Rows past the query tile's end read
  // another tile's bits, but their results are never stored.
  MAGI_DEVICE void attend(const Step& step, const Storage::Buffer& buffer, auto start_copies) {
    float scores[kBands][V::kKeys / 2];
    compute_scores(scores, buffer, start_copies);
    if (!V::kQuantized && __builtin_expect(arguments.capped, 0)) {
#pragma unroll
      for (auto& band : scores) apply_softcap(band, arguments.scales.inner);
    }
    if (__builtin_expect(step.bitmask >= 0 || step.rows() < V::kKeys, 0)) {
      const uint32_t real = columns_below(step.rows());
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        const uint2 bits = load_bitmask(arguments.schedule, step, Band::bitmask_group(arguments, first_band + band));
        apply_mask(scores[band], {bits.x & real, bits.y & real});
      }
    }
    softmax.attend(scores, buffer.v, out);
  }

  MAGI_DEVICE void write(auto& staging) {
    const WorkTile work(arguments.schedule);
#pragma unroll
    for (int index = 0; index < kBands; ++index) {
      const Band band(arguments, work, first_band + index);
      if (band.rows > 0) write_band<V>(arguments, work, band, softmax.rows[index], out[index], staging);
    }
  }
};

// Computes and writes the CTA's work tile. If a frozen max fell too far behind, it writes nothing and returns false.
template <typename V, bool kFreezes>
MAGI_DEVICE bool try_work_tile(const ForwardArguments& arguments) {
  auto& shared = shared_memory<V, ForwardStorage<V>>();
  const WorkTile work(arguments.schedule);
  if (work.descriptor.rows == 0) return true;
  const int warp = uniform(threadIdx.x / 32);
  ForwardWarp<V> own{arguments, shared, warp * V::kBands};
  own.copy_q(work);

  const auto prepare_step = [&](unsigned number) {
    if (warp == 0)
      shared.steps.prepare(arguments.schedule,
                           {.heads = 1, .interleaved = true, .wave = 0, .groups_per_head = arguments.packs}, number);
  };
  prepare_step(0);
  __syncthreads();
  KeyCopies<V> copies;
  copies.start(arguments, shared.steps.at(0), shared.buffers[0]);
  copies.finish(shared.buffers[0]);
  own.hold_q();

#pragma unroll 1
  for (unsigned done = 0; done < work.steps; ++done) {
    prepare_step(done + 1);
    __syncthreads();
    if constexpr (kFreezes) {
      if (const unsigned whole = stretch_length<V>(shared.steps, done)) {
        attend_frozen<V>(own, shared, done, done + whole);
        // The vote tells ptxas that all lanes agree, so that it keeps `done` in a uniform register.
        if (!__all_sync(kAllLanes, __syncthreads_and(catch_up(own.softmax, own.out)))) return false;
        done += whole - 1;
        continue;
      }
    }
    auto& next = shared.buffers[~done & 1];
    own.attend(shared.steps.at(done), shared.buffers[done & 1],
               [&] { copies.start(arguments, shared.steps.at(done + 1), next); });
    copies.finish(next);
  }

  __syncthreads();
  own.write(shared.out[warp]);
  return true;
}

template <typename V>
__global__ __launch_bounds__(V::kThreads,
                             V::kCtasPerSm) void forward(const __grid_constant__ ForwardArguments arguments) {
  if constexpr (V::kFreezesMax) {
    // A frozen max does not find the largest logit. A launch of its own does, so that it changes no bit of O.
    if (!arguments.max_logits && try_work_tile<V, true>(arguments)) return;
  }
  try_work_tile<V, false>(arguments);
}

template <typename V>
Kernel forward_kernel() {
  return {.family = V::kFamily,
          .backward = false,
          .softcap = !V::kQuantized,
          .type = V::kType,
          .key_dim = V::kKeyDim,
          .value_dim = V::kValueDim,
          .queries = kForwardQueries,
          .keys = V::kKeys,
          .warps = V::kWarps,
          .value_bits = 8 * V::kValueBytes / V::kValueDim,
          .max_logits_apart = V::kFreezesMax,
          .shared_bytes = sizeof(ForwardStorage<V>),
          .function = reinterpret_cast<const void*>(forward<V>)};
}

template <Family kFamily, ScoreType kType, int... kKeyDims>
AddKernels add_forward() {
  return AddKernels(forward_kernel<ForwardVariant<kFamily, kType, kKeyDims>>()...);
}

}  // namespace magi::sm80
