// The forward kernel. A job is one query tile of a pack of heads; docs/kernels.md explains the design.
#include "attention/forward_feed.cuh"
#include "attention/persistent.cuh"
#include "common/wgmma.cuh"

namespace magi {
namespace {

MAGI_DEVICE void raise_max_logit(const ForwardArguments& arguments, const Band& band, const Softmax& softmax) {
  const float peak = fmaxf(band.has(0) ? softmax.peak(0) : -INFINITY, band.has(1) ? softmax.peak(1) : -INFINITY);

  // The bits of floats order as signed integers above 0, and against the order of unsigned ones below.
  const unsigned own = __float_as_uint(peak * arguments.scales.log2 * CUDART_LN2_F);
  const int highest = __reduce_max_sync(kAllLanes, int(own)), nearest_zero = __reduce_min_sync(kAllLanes, own);
  const int bits = highest >= 0 ? highest : nearest_zero;
  float* const largest = arguments.max_logits + band.span.head;
  if (lane() == 0 && bits >= 0) atomicMax(reinterpret_cast<int*>(largest), bits);
  if (lane() == 0 && bits < 0) atomicMin(reinterpret_cast<unsigned*>(largest), bits);
  __syncwarp();
}

// Normalises a job's output, merges it with an earlier stage's, and writes it for good or to the state.
template <typename V>
MAGI_DEVICE void write_result(const ForwardArguments& arguments, Shared<V>& shared, const Share& share, int warp,
                              const Softmax& softmax, float (&out)[V::kValueDim / 2]) {
  constexpr int kCount = V::kValueDim / 2;
  const Band band = share.band;
  const int flags = uniform(share.flags);
  if (flags < 0) return;
  if (arguments.max_logits) raise_max_logit(arguments, band, softmax);

  float4* const state = share.place + warp * 32 + lane();
  float2& state_lse = *reinterpret_cast<float2*>(state + kCount / 4 * kConsumers);
  float factor[2], earlier_factor[2], lse[2];
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const float2 own = softmax.finish(row, share.sink);
    lse[row] = own.x, factor[row] = own.y;
    if (flags & kResume) {
      const Merge merge(lse[row], row ? state_lse.y : state_lse.x);
      lse[row] = merge.lse, factor[row] *= merge.first, earlier_factor[row] = merge.second;
    }
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) out[i] *= factor[row_of(i)];

  if (flags & kResume) {
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      const float4 earlier = __ldcs(state + i / 4 * kConsumers);
      out[i] += earlier.x * earlier_factor[0], out[i + 1] += earlier.y * earlier_factor[0];
      out[i + 2] += earlier.z * earlier_factor[1], out[i + 3] += earlier.w * earlier_factor[1];
    }
  }
  if (flags & kFinal) {
    store_rounded(V::kType, arguments.out, band.span, band.row, out, shared.staging[warp]);
    band.store_lse(arguments.packing, arguments.results, lse);  // Last, or the fence before would wait for it.
  } else {
#pragma unroll
    for (int i = 0; i < kCount; i += 4)
      __stcs(state + i / 4 * kConsumers, {out[i], out[i + 1], out[i + 2], out[i + 3]});
    state_lse = {lse[0], lse[1]};
  }
  __syncwarp();
}

// Two warpgroups of 64 rows each. A step starts Q K for one key tile and P V for the one before, which may be the
// last job's, and takes the softmax while the tensor cores work on those and on the other warpgroup's.
template <typename V>
struct Consumer {
  // The columns of Q that stay in registers. If they are all, the next job's load while this one runs.
  static constexpr int kHeld = V::kKeyDim == 256 ? 16 : V::kKeyDim == 192 ? 96 : V::kKeyDim;
  // Whether the warpgroups issue their products strictly by turns. At dim 64 they would wait for each other's softmax.
  static constexpr bool kTakesTurns = V::kKeyDim > 64;

  const ForwardArguments& arguments;
  Shared<V>& shared;
  unsigned warp;
  int releases;  // Whether this warp frees slots, in the block whose rank is its own number.

  uint32_t q[kHeld / 4], weights[V::kKeys / 4];
  float out[V::kValueDim / 2];
  Softmax softmax;
  Cursor<Shared<V>::kSlots> ring;
  int steps;  // Of this job, the current one included.

  MAGI_DEVICE void release(int slot) const {
    if (releases && elect()) shared.free[slot].arrive_in(warp % 4);
  }

  // Takes the queries of the block's job number `count`, if there is one.
  MAGI_DEVICE bool begin(unsigned count) {
    shared.q_full.wait(count & 1);
    steps = uniform(shared.tasks[count % kJobsAhead].steps);
    read_fragment(q, shared.q, warp * 16, lane());
    __syncwarp();
    if (kHeld == V::kKeyDim && elect()) shared.q_free.arrive();
    return steps;
  }

  MAGI_DEVICE int start_values() {
    const auto [slot, parity] = ring.advance();
    shared.full[slot].wait(parity);
    multiply<V::kType, kAdd>(out, weights, columns_of(shared.template at<typename Shared<V>::Values>(slot)));
    return slot;
  }

  // kFirst: this is a job's first key tile.
  template <bool kFirst>
  MAGI_DEVICE void step() {
    if (kTakesTurns) await_turn(1 + warp);
    const int key_slot = ring.advance().slot;
    const KeyTile tile = shared.key_tiles[key_slot];
    float scores[V::kKeys / 2];
    multiply<V::kType, V::kKeyDim>(scores, q, rows_of(shared.q, warp / 4 * 64),
                                   rows_of(shared.template at<typename Shared<V>::Keys>(key_slot)));
    const int pattern = uniform(tile.pattern), keys = uniform(tile.keys);
    uint2 visible;
    if (pattern >= 0) visible = __ldg(&arguments.schedule.patterns[pattern].threads[warp * 32 + lane()]);
    const int value_slot = start_values();
    if (kTakesTurns) pass_turn(1 + (warp ^ 4));

    wait_for<1>(scores);
    release(key_slot);
    if (kHeld < V::kKeyDim && steps == 1 && elect()) shared.q_free.arrive();

    // Both branches have the cap, so that the maxima of a full tile are taken under its slow tanh.
    if (kFirst) softmax = {};
    bool moved = kFirst;
    if (pattern >= 0 || keys < V::kKeys) {
      if (pattern < 0) visible.x = visible.y = columns_below(keys);
      if (V::kCapped) cap(scores, arguments.scales.inner);
      hide(scores, visible);
      if (V::kCapped && !kFirst) moved = !softmax.fits(scores);
    } else if (V::kCapped) {
      pin(scores);
      cap(scores, arguments.scales.inner);
      if (!kFirst) moved = !softmax.fits(scores);
      pin(scores);
    }
    if (!V::kCapped && !kFirst) moved = !softmax.fits(scores);
    float factor[2];
    if (moved) softmax.follow(scores, arguments.scales.log2, arguments.slack, factor);

    // The next step's keys: here the barrier's latency passes while P V runs.
    shared.full[ring.slot].wait(ring.parity);
    wait_for<0>(out);
    softmax.weigh(scores, arguments.scales.log2);
    pack(V::kType, weights, scores);
    pin(weights), pin(softmax.sum);  // Or they sink below the branches that follow, and no longer overlap.
    release(value_slot);
    if (!kFirst && moved) {
#pragma unroll
      for (int i = 0; i < V::kValueDim / 2; ++i) out[i] *= factor[row_of(i)];
    }
  }

  MAGI_DEVICE void run() {
    if (!begin(0)) return;
    shared.full[0].wait(0);
    if (kTakesTurns && warp >= 4) pass_turn(1 + (warp ^ 4));
    unsigned count = 0;
    do {
      const Softmax ended = softmax;
      const Share share = shared.tasks[(count - 1) % kJobsAhead].shares[warp];
      step<true>();
      if (count) write_result(arguments, shared, share, warp, ended, out);
#pragma unroll
      for (float& value : out) value = 0;
#pragma unroll 1
      while (--steps) step<false>();
    } while (begin(++count));
    if (kTakesTurns && warp < 4) await_turn(1 + warp);

    start_values();
    wait_for<0>(out);
    write_result(arguments, shared, shared.tasks[(count - 1) % kJobsAhead].shares[warp], warp, softmax, out);
    wait_for_store_reads();
  }
};

template <typename V>
__global__ __launch_bounds__(kThreads, 1) void forward(const __grid_constant__ ForwardArguments arguments) {
  Shared<V>& shared = shared_memory<Shared<V>>();
  const bool paired = arguments.cluster > 1;
  if (threadIdx.x == 0) shared.init(arguments.cluster);
  if (threadIdx.x == 32) prefetch_maps(arguments.q, arguments.k, arguments.v, arguments.out);
  paired ? cluster_sync() : __syncthreads();

  const unsigned warp = uniform(threadIdx.x / 32);
  if (warp < 4) {
    give_up_registers<40>();
    if (warp == 0) {
      if (elect()) load_keys(arguments, shared);
    } else if (warp == 1) {
      start_jobs(arguments, shared);
    }
  } else {
    take_registers<232>();
    Consumer<V>{arguments, shared, warp - 4, __shfl_xor_sync(kAllLanes, warp % 4 < arguments.cluster, 1)}.run();
    if (paired) cluster_sync();  // The partner's arrivals must find this block still here.
  }
}

}  // namespace

void launch_forward(const ForwardArguments& arguments, const Launch& launch) {
  with_variant<64, 128, 192, 256>(launch.kind, [&]<typename V>(V) {
    launch_persistent<Shared<V>>(forward<V>, arguments, arguments.cluster, launch);
  });
}

}  // namespace magi
