// Forward's softmax under a softcap. The special function unit has no time for a tanh beside each exponential, so
// most logits come from a polynomial: see quintic.h.
#pragma once

#include "attention/softmax.cuh"
#include "common/wgmma.cuh"

namespace magi {

// A step is an `attempt` and, if that fails, `follow_reach` and `weigh`. Both ways give a row the same bits wherever an
// attempt holds for it, so it does not matter to a row which way its neighbours force on the warp.
struct QuinticSoftmax : Softmax {
  // If a step's weights in this thread sum to less, none of its scores is beyond the row's limit or the reach.
  float most[2] = {-1, -1};
  bool calm = false;  // Whether an attempt held in the last step, or would have. If not, the next is given up early.

  // The polynomial's coefficients that differ by row.
  struct Curve {
    float factor[2], rest[2];

    MAGI_DEVICE explicit Curve(const Quintic& own) : factor{own.factor, own.factor}, rest{own.rest, own.rest} {}
  };

  // In base 2.
  MAGI_DEVICE static float logit(float score, Scales scales) { return fast_tanh(score * scales.inner) * scales.log2; }

  // Takes no maximum and leaves the scores whole. Returns whether the weights stand. If not, nothing else has changed.
  // `await` must free `weights`, and is called when there is no more room to keep them elsewhere.
  template <int kCount>
  MAGI_DEVICE bool attempt(Half type, uint32_t (&weights)[kCount / 2], const float (&scores)[kCount],
                           const Quintic& quintic, auto await) {
    constexpr int kEarly = 12;  // The weights that wait in spare registers.
    float exact[kCount], sums[2];
    exponentiate<0, kEarly>(exact, sums, scores, Curve(quintic), quintic.offset);
    await(sums[0] + sums[1]);
    if (!calm) return false;
    exponentiate<kEarly, kCount>(exact, sums, scores, Curve(quintic), quintic.offset);
    pack(type, weights, exact);
    pin(weights);
    const bool holds = within(sums);
#pragma unroll
    for (int row = 0; row < 2; ++row) sum[row] += holds ? sums[row] : 0;
    return holds;
  }

  // Like `fits` and `follow`, and returns whether a row has moved. Where the polynomial does not serve this thread's
  // part of a row, the scores become their tanh and the curve a straight line. `hide` must then hide them again.
  template <bool kFirst, int kCount>
  MAGI_DEVICE bool follow_reach(float (&scores)[kCount], Curve& curve, float (&factor)[2],
                                const ForwardArguments& arguments, auto hide) {
    const Quintic& quintic = arguments.quintic;
    const Scales scales = arguments.scales;
    float top[2] = {0, 0};  // Of this step alone.
    if (!kFirst) raise(top, scores), high[0] = fmaxf(high[0], top[0]), high[1] = fmaxf(high[1], top[1]);
    const bool moved = kFirst || !fits();
    if (moved) {
      const float2 own = largest(scores);
      if (kFirst) top[0] = own.x, top[1] = own.y;
      const auto slack = [&](float score) { return score < quintic.slack_from ? 0 : quintic.slack; };
      follow(own, [&](float score) { return logit(score, scales); }, slack, factor);
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        constexpr float kMargin = 0.1f;  // Far more than the polynomial differs from tanh.
        most[row] = fast_exp2(logit(fminf(limit[row], quintic.reach), scales) - shift[row] - kMargin);
        pin(most);  // Or what follows becomes a branch.
        if (limit[row] <= quintic.floor | arguments.max_logits != nullptr) most[row] = -1;
      }
    }

    bool beyond[2];
#pragma unroll
    for (int row = 0; row < 2; ++row)
      beyond[row] = top[row] > quintic.reach | (limit[row] <= quintic.floor & limit[row] > -INFINITY);
    if (__any_sync(kAllLanes, beyond[0] | beyond[1])) {
      constexpr float kSmall = 0x1p-12f;  // So that the higher powers vanish.
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        if (beyond[row]) curve.factor[row] = kSmall;
        if (beyond[row]) curve.rest[row] = scales.log2 / kSmall - quintic.offset * quintic.offset;
      }
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        asm("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p mul.f32 %0, %0, %2; @p tanh.approx.f32 %0, %0; }"
            : "+f"(scores[i])
            : "r"(int(beyond[row_of(i)])), "f"(scales.inner));
      }
      hide();
    }
    return moved;
  }

  // Turns scores into weights.
  template <int kCount>
  MAGI_DEVICE void weigh(float (&scores)[kCount], const Curve& curve, float offset) {
    float sums[2];
    exponentiate<0, kCount>(scores, sums, scores, curve, offset);
    sum[0] += sums[0], sum[1] += sums[1];
    calm = within(sums);
  }

 private:
  MAGI_DEVICE bool within(const float (&sums)[2]) const {
    return __all_sync(kAllLanes, sums[0] < most[0] & sums[1] < most[1]);
  }

  template <int kBegin, int kEnd>
  MAGI_DEVICE void exponentiate(float* weights, float (&sums)[2], const float* scores, const Curve& curve,
                                float offset) const {
#pragma unroll
    for (int i = kBegin; i < kEnd; ++i) {
      const int row = row_of(i);
      const float x = scores[i] * curve.factor[row], square = fmaf(x, x, offset);
      weights[i] = fast_exp2(fmaf(x, fmaf(square, square, curve.rest[row]), -shift[row]));
      sums[row] = i == 2 * row ? weights[i] : sums[row] + weights[i];
    }
  }
};

}  // namespace magi
