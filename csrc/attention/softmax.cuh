// Online softmax over the two rows that a thread has a quarter of.
#pragma once

#include "attention/launch.h"
#include "attention/walk.cuh"
#include "common/fragment.cuh"

namespace magi {

// Two results of one row, by their lse: that of both together, and the factor on each.
struct Merge {
  float lse, first, second;

  MAGI_DEVICE Merge(float first_lse, float second_lse) {
    const float top = fmaxf(first_lse, second_lse), base = top == -INFINITY ? 0 : top;
    first = __expf(first_lse - base), second = __expf(second_lse - base);
    const float total = first + second, share = total == 0 ? 0 : __fdividef(1, total);
    first *= share, second *= share, lse = base + __logf(total);
  }
};

// A row's weights are 2^(logit - shift), with logits in base 2.
struct Totals {
  float shift[2] = {0, 0};
  float sum[2] = {0, 0};  // Of this thread's columns only.

  // A row's lse with its sink, in natural units, and the factor that normalises its output: 0 if it saw no key.
  MAGI_DEVICE float2 finish(int row, float sink) const {
    const float base = fmaxf(shift[row], sink * CUDART_L2E_F), kept = fast_exp2(shift[row] - base);
    float own = sum[row] + __shfl_xor_sync(kAllLanes, sum[row], 1);
    own += __shfl_xor_sync(kAllLanes, own, 2);
    const float total = fmaf(own, kept, fast_exp2(__fmul_rn(sink, CUDART_L2E_F) - base));
    return own == 0 ? float2{sink, 0} : float2{(base + __log2f(total)) * CUDART_LN2_F, __fdividef(kept, total)};
  }
};

// Under a softcap, a logit less `shift`. A tanh costs as much as the exponential, and would make a step half as long
// again. So scores take a series if they can, and warps whose scores all can skip the tanh.
MAGI_DEVICE float by_series(float score, Series series, float shift) {
  const float square = score * score;
  return fmaf(score, fmaf(square, fmaf(square, series.fifth, series.third), series.first), -shift);
}

MAGI_DEVICE float capped(float score, Scales scales, Series series, float shift) {
  const float near = by_series(score, series, shift), far = fmaf(fast_tanh(score * scales.inner), scales.log2, -shift);
  return fabsf(score) > series.reach & score != -INFINITY ? far : near;
}

// As unsigned integers, floats order by their size, and all negative ones come last.
template <int kCount>
MAGI_DEVICE float lowest_or_positive(const float (&scores)[kCount]) {
  unsigned last[4] = {};
#pragma unroll
  for (int i = 0; i < kCount; i += 2)
    last[i / 2 % 4] = __vimax3_u32(last[i / 2 % 4], __float_as_uint(scores[i]), __float_as_uint(scores[i + 1]));
  return __uint_as_float(max(__vimax3_u32(last[0], last[1], last[2]), last[3]));
}

// The shift follows the row's maximum only once that has outgrown
// it by kSlack: the floating-point weights lose nothing by it, and most steps then need no rescaling. Each row
// decides alone, so its bits do not depend on its neighbours.
template <bool kCapped>
struct Softmax : Totals {
  float limit[2] = {-INFINITY, -INFINITY};  // A score above this moves the shift.
  float high[2] = {0, 0};                   // The largest score in this thread's columns, or 0.

  MAGI_DEVICE static float logit(float score, Scales scales) {
    return (kCapped && score != -INFINITY ? fast_tanh(score * scales.inner) : score) * scales.log2;
  }

  // Whether all the warp's scores are within their limits. Floats that are not negative order as integers do,
  // and the integer maximum takes three operands. A negative limit merely says no.
  template <int kCount>
  MAGI_DEVICE bool fits(const float (&scores)[kCount]) {
    int top[2][2] = {{__float_as_int(high[0])}, {__float_as_int(high[1])}};
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      int& most = top[row_of(i)][i / 4 % 2];
      most = __vimax3_s32(most, __float_as_int(scores[i]), __float_as_int(scores[i + 1]));
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) high[row] = __int_as_float(max(top[row][0], top[row][1]));
    return __all_sync(kAllLanes, high[0] <= limit[0] && high[1] <= limit[1]);
  }

  // Moves the shift of the rows that need it. What they have summed so far must shrink by `factor`.
  template <int kCount>
  MAGI_DEVICE void follow(const float (&scores)[kCount], Scales scales, Slack slack, float (&factor)[2]) {
    float top[2] = {-INFINITY, -INFINITY};
#pragma unroll
    for (int i = 0; i < kCount; ++i) top[row_of(i)] = fmaxf(top[row_of(i)], scores[i]);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      high[row] = fmaxf(high[row], top[row]);
      top[row] = fmaxf(top[row], __shfl_xor_sync(kAllLanes, top[row], 1));
      top[row] = fmaxf(top[row], __shfl_xor_sync(kAllLanes, top[row], 2));
      const bool moves = top[row] > limit[row];
      const float moved = moves ? logit(top[row], scales) : shift[row];
      factor[row] = fast_exp2(fminf(shift[row] - moved, 0));  // A row's first shift may be below 0.
      sum[row] *= factor[row];
      shift[row] = moved;
      limit[row] = moves ? top[row] + (top[row] < 0 ? slack.below_zero : slack.usual) : limit[row];
    }
  }

  // Without slack below zero, a row's largest logit is the largest of these over its four threads.
  MAGI_DEVICE float2 peaks(Scales scales) const {
    return {logit(limit[0] < 0 ? limit[0] : high[0], scales), logit(limit[1] < 0 ? limit[1] : high[1], scales)};
  }

  // Whether the warp's largest scores so far, and each thread's `lowest`, are no larger than `reach` in size.
  MAGI_DEVICE bool within(float reach, float lowest) const {
    return __all_sync(kAllLanes, high[0] <= reach & high[1] <= reach & lowest >= -reach);
  }

  // Turns scores into weights.
  template <int kCount>
  MAGI_DEVICE void weigh(float (&scores)[kCount], auto exponent) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      scores[i] = fast_exp2(exponent(scores[i], shift[row_of(i)]));
      sum[row_of(i)] += scores[i];
    }
  }
};

}  // namespace magi
