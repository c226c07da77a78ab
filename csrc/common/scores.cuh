// What every architecture does to scores: the mask, the softcap, the exponential, and the merging of partial results.
#pragma once

#include <math_constants.h>

#include <cmath>

#include "common/warp.cuh"

namespace magi {

// Replaces the scores whose bit is clear. A select, not an addition, so that it also removes NaN.
template <typename Score, int kCount>
MAGI_DEVICE void apply_mask(Score (&scores)[kCount], uint2 visible, Score hidden = -INFINITY) {
#pragma unroll
  for (int row = 0; row < 2; ++row) {
#pragma unroll
    for (int bit = 0; bit < kCount / 2; ++bit) {
      Score& score = scores[bit / 2 * 4 + row * 2 + bit % 2];
      score = (row ? visible.y : visible.x) & 1u << bit ? score : hidden;
    }
  }
}

MAGI_DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

MAGI_DEVICE float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// The logit of a row's largest score, to subtract from all its logits. Those come out of an fma, unrounded, so the
// largest P is exp2 of this product's rounding error, which grows with the logits. Rounding down makes that P at least
// 1: past about 1e8 it overflows and the row shows NaN, where an underflow would give zeros in silence.
MAGI_DEVICE float top_logit(float score, float scale) { return __fmul_rd(score, scale); }

// `part / row_sum`, or NaN for a sum that has overflowed: from 2^126 on, the fast division gives 0.
MAGI_DEVICE float share_of(float part, float row_sum) {
  return row_sum < 0x1p126f ? __fdividef(part, row_sum) : CUDART_NAN_F;
}

// tanh(score * scale / cap). The factor cap is folded into the softmax's scale.
template <int kCount>
MAGI_DEVICE void apply_softcap(float (&scores)[kCount], float scale_over_cap) {
#pragma unroll
  for (float& score : scores) score = fast_tanh(score * scale_over_cap);
}

// Merges two partial results of one row: lse = log(exp(lse1) + exp(lse2)), and the factor exp(lse_i - lse) on each.
struct LseMerge {
  float lse, first, second;

  MAGI_DEVICE LseMerge(float first_lse, float second_lse) {
    const float top = fmaxf(first_lse, second_lse), base = top == -INFINITY ? 0 : top;
    first = __expf(first_lse - base), second = __expf(second_lse - base);
    const float total = first + second, share = total == 0 ? 0 : __fdividef(1, total);
    first *= share, second *= share, lse = base + __logf(total);
  }
};

}  // namespace magi
