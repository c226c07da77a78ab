// Backward for key dims above 128. dk and dv leave few registers, so a warpgroup takes its products one after
// another and the other warpgroup fills the gaps. Shared memory has no room to stage dq, so threads add their own.
#include "attention/backward.cuh"

namespace magi {
namespace {

template <typename V>
struct Direct : Feed<V, 2> {
  Tile<16, 64> staging[kConsumerWarps];
  int fresh[2];

  // Lets the warpgroup add, and waits until it has.
  MAGI_DEVICE void add_dq(float*, int half, int parity, bool is_fresh) {
    fresh[half] = is_fresh;
    this->dq_free[half].arrive();
    this->dq_full[half].wait(parity);
  }
};

// Each warpgroup has half the columns of dq. As dq needs the dscores of both, it runs one step late.
template <typename V>
struct Wide : Worker<V, Direct<V>> {
  using Base = Worker<V, Direct<V>>;
  using Base::arguments, Base::shared, Base::warp, Base::own_lane, Base::ring, Base::step;

  // Turns scores into weights and their derivatives.
  MAGI_DEVICE void weigh(float (&scores)[kScores], int pattern, uint2 visible, uint32_t (&weights)[kScores / 2],
                         uint32_t (&slopes)[kScores / 2]) const {
    float lse[kScores];
    this->read_columns(lse, shared.statistics[ring.slot].lse);
    Base::weigh(scores, lse, pattern, visible, weights);
    pack(V::kType, slopes, scores);
  }

  MAGI_DEVICE static void chain(uint32_t (&dweights)[kScores / 2], const uint32_t (&slopes)[kScores / 2],
                                const float (&dscores)[kScores]) {
#pragma unroll
    for (int i = 0; i < kScores / 2; ++i) {
      const float2 slope = unpack(V::kType, slopes[i]);
      dweights[i] = pack(V::kType, slope.x * dscores[2 * i], slope.y * dscores[2 * i + 1]);
    }
  }

  template <int kCount>
  MAGI_DEVICE void start_dq(float (&dq)[kCount], unsigned column) const {
    multiply<V::kType, kAssign, V::kKeys>(dq, columns_of(shared.dscores[~step & 1]), columns_of(shared.k, column));
  }

  // Waits until the dq of the step before may be added, and returns this thread's first place in the sums.
  MAGI_DEVICE float4* await_sums() const {
    const int query_tile = shared.steps[(step - 1) % kStepsKept].query_tile;
    shared.dq_free[warp / 4].wait(~step & 1);
    return reinterpret_cast<float4*>(shared.sums(arguments, query_tile)) + warp * (V::kKeyDim / 16 * 32) + own_lane;
  }

  // Predicated by hand, as in `write_wide`.
  template <int kCount>
  MAGI_DEVICE void add(float4* sums, const float (&dq)[kCount]) const {
    const int fresh = shared.fresh[warp / 4];
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      asm volatile(
          "{ .reg .pred fresh; setp.ne.b32 fresh, %5, 0; @fresh st.global.v4.f32 [%0], {%1, %2, %3, %4};"
          " @!fresh red.global.add.v4.f32 [%0], {%1, %2, %3, %4}; }" ::"l"(sums + i / 4 * 32),
          "f"(dq[i]), "f"(dq[i + 1]), "f"(dq[i + 2]), "f"(dq[i + 3]), "r"(fresh)
          : "memory");
    }
  }
};

// Key dim 192: each warpgroup has 64 keys, with their dk and dv.
template <typename V>
struct ByKeys : Wide<V> {
  using Base = Wide<V>;
  using Base::arguments, Base::shared, Base::warp, Base::own_lane, Base::ring, Base::step;

  float dk[V::kKeyDim / 2], dv[V::kValueDim / 2];

  // A product may not leave a box that it starts inside, so the middle box is shared out on its own.
  struct Dq {
    float outer[32], middle[16];
  };

  MAGI_DEVICE void start_dq(Dq& dq) const {
    Base::start_dq(dq.outer, warp / 4 * 128);
    Base::start_dq(dq.middle, 64 + warp / 4 * 32);
  }

  MAGI_DEVICE void add_dq(const Dq& dq) const {
    float4* const sums = this->await_sums();
    this->add(sums + (warp < 4 ? 0 : 4 * 32), dq.outer);
    this->add(sums + (warp < 4 ? 8 * 32 : 0), dq.middle);
    shared.dq_full[warp / 4].arrive_as_warp();
  }

  MAGI_DEVICE void take_step(bool first) {
    asm volatile("" : "+r"(own_lane));
    const int slot = ring.slot;
    shared.full[slot].wait(ring.parity);
    float scores[kScores];
    multiply<V::kType, kAssign, V::kKeyDim>(scores, rows_of(shared.k, warp / 4 * 64), rows_of(shared.q[slot]));
    const int pattern = uniform(shared.steps[step % kStepsKept].pattern);
    const uint2 visible = this->read_pattern(pattern);
    wait_for<0>(scores);
    uint32_t weights[kScores / 2], slopes[kScores / 2], dweights[kScores / 2];
    this->weigh(scores, pattern, visible, weights, slopes);

    // Starting from -delta spares its registers. With a softcap the slopes are not the weights, and wait elsewhere.
    if (V::kCapped) write_fragment(shared.staging[warp], 0, slopes, own_lane);
    multiply<V::kType, kAdd>(dv, weights, columns_of(shared.dout[slot]));
    float dscores[kScores];
    this->read_columns(dscores, shared.statistics[slot].delta);
#pragma unroll
    for (float& value : dscores) value = -value;
    multiply<V::kType, kAdd, V::kValueDim>(dscores, rows_of(shared.v, warp / 4 * 64), rows_of(shared.dout[slot]));
    wait_for<0>(dscores, dv, weights);
    if (V::kCapped) read_fragment(weights, shared.staging[warp], 0, own_lane);
    this->chain(dweights, weights, dscores);
    multiply<V::kType, kAdd>(dk, dweights, columns_of(shared.q[slot]));
    shared.stepped.wait(~step & 1);
    write_fragment(shared.dscores[step % 2], warp * 16, dweights, own_lane);

    // A job's first dq is of stale data, and is dropped: a branch around a product would serialise them all.
    Dq dq;
    wait_for<0>(dk);
    start_dq(dq);
    fence_async();
    this->release(ring.advance().slot);
    wait_for<0>(dq.outer, dq.middle);
    shared.stepped.arrive_as_warp();
    if (!first) add_dq(dq);
    ++step;
  }

  MAGI_DEVICE void work(int steps) {
#pragma unroll
    for (int i = 0; i < V::kKeyDim / 2; ++i) dk[i] = dv[i % (V::kValueDim / 2)] = 0;
    if (steps == 0) return;
    if (V::kCapped) wait_for_store_reads(), __syncwarp();
#pragma unroll 1
    for (int done = 0; done < steps; ++done) take_step(done == 0);
    Dq dq;
    shared.stepped.wait(~step & 1);
    start_dq(dq);
    wait_for<0>(dq.outer, dq.middle);
    add_dq(dq);
  }

  MAGI_DEVICE void write_results(const KeyTask& task) {
#pragma unroll
    for (float& value : dk) value *= arguments.scale;
    this->write_both(task, dk, dv, shared.staging[warp]);
  }
};

// Key dim 256: both warpgroups have the same 64 keys. The first makes the weights and dv, the second their gradient
// and dk. The weights pass through the place of that gradient.
template <typename V>
struct ByRoles : Wide<V> {
  using Base = Wide<V>;
  using Base::arguments, Base::shared, Base::warp, Base::own_lane, Base::ring, Base::step;

  float gradient[V::kKeyDim / 2];

  MAGI_DEVICE void add_dq(const float (&dq)[V::kKeyDim / 4]) const {
    this->add(this->await_sums(), dq);
    shared.dq_full[warp / 4].arrive_as_warp();
  }

  MAGI_DEVICE void take_step(bool first) {
    asm volatile("" : "+r"(own_lane));
    const bool weighs = warp < 4;
    const int slot = ring.slot;
    shared.full[slot].wait(ring.parity);
    float scores[kScores];
    multiply<V::kType, kAssign, V::kKeyDim>(scores, rows_of(weighs ? shared.k : shared.v),
                                            rows_of(weighs ? shared.q[slot] : shared.dout[slot]));
    const int pattern = uniform(shared.steps[step % kStepsKept].pattern);
    const uint2 visible = this->read_pattern(pattern);
    wait_for<0>(scores);

    uint32_t left[kScores / 2], slopes[kScores / 2];
    auto& passed = shared.dscores[step % 2];
    if (weighs) {
      this->weigh(scores, pattern, visible, left, slopes);
      shared.stepped.wait(~step & 1);
      write_fragment(passed, this->key_row(), slopes, own_lane);
      shared.weighed.arrive_as_warp();
    } else {
      float delta[kScores];
      this->read_columns(delta, shared.statistics[slot].delta);
#pragma unroll
      for (int i = 0; i < kScores; ++i) scores[i] -= delta[i];
      shared.weighed.wait(step & 1);
      read_fragment(slopes, passed, this->key_row(), own_lane);
      this->chain(left, slopes, scores);
      write_fragment(passed, this->key_row(), left, own_lane);
      fence_async();
    }

    float dq[V::kKeyDim / 4];
    multiply<V::kType, kAdd>(gradient, left, columns_of(weighs ? shared.dout[slot] : shared.q[slot]));
    this->start_dq(dq, warp / 4 * 128);
    wait_for<1>(gradient);
    this->release(ring.advance().slot);
    wait_for<0>(dq);
    shared.stepped.arrive_as_warp();
    if (!first) add_dq(dq);
    ++step;
  }

  MAGI_DEVICE void work(int steps) {
#pragma unroll
    for (float& value : gradient) value = 0;
    if (steps == 0) return;
#pragma unroll 1
    for (int done = 0; done < steps; ++done) take_step(done == 0);
    float dq[V::kKeyDim / 4];
    shared.stepped.wait(~step & 1);
    this->start_dq(dq, warp / 4 * 128);
    wait_for<0>(dq);
    add_dq(dq);
  }

  MAGI_DEVICE void write_results(const KeyTask& task) {
    const bool weighs = warp < 4;
#pragma unroll
    for (float& value : gradient) value *= weighs ? 1 : arguments.scale;
    if (this->is_wide(task)) {
      this->in_turn(task, [&] {
        this->write_wide(weighs ? arguments.wide_dv : arguments.wide_dk,
                         weighs ? arguments.value_dim : arguments.key_dim, task.span, gradient);
      });
    } else {
      store_rounded(V::kType, weighs ? arguments.dv : arguments.dk, task.span, this->key_row(), gradient,
                    shared.staging[warp]);
    }
  }
};

}  // namespace

void launch_wide_backward(const BackwardArguments& arguments, const Launch& launch) {
  with_variant<192>(launch.kind, [&]<typename V>(V) { launch_backward<ByKeys<V>>(arguments, launch); });
  with_variant<256>(launch.kind, [&]<typename V>(V) { launch_backward<ByRoles<V>>(arguments, launch); });
}

}  // namespace magi
