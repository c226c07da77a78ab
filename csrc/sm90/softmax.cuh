// Online softmax. A thread holds a quarter of the columns of two rows, so four threads share a row.
//
// A *score* is an element of Q K^T, after any softcap's tanh. A *logit* is a score times `scale`. That includes
// log2(e), so logits and `row_max` are "in base 2": they go into exp2.
#pragma once

#include "sm90/fragment.cuh"
#include "sm90/launch.h"
#include "sm90/tile_scheduler.cuh"

namespace magi {

// Raises `thread_max`, which is not negative, to the largest of this thread's scores in each row. It compares their
// bits as integers, since the integer max takes three operands. That is exact, as the result is not negative.
template <int kCount>
MAGI_DEVICE void raise_max(float (&thread_max)[2], const float (&scores)[kCount]) {
  int top[2][2] = {{__float_as_int(thread_max[0])}, {__float_as_int(thread_max[1])}};
#pragma unroll
  for (int i = 0; i < kCount; i += 2) {
    int& most = top[row_of(i)][i / 4 % 2];
    most = __vimax3_s32(most, __float_as_int(scores[i]), __float_as_int(scores[i + 1]));
  }
#pragma unroll
  for (int row = 0; row < 2; ++row) thread_max[row] = __int_as_float(max(top[row][0], top[row][1]));
}

// `condition ? if_so : if_not`, in PTX. From C++ the compiler may make a branch, which slows the whole main loop.
MAGI_DEVICE float select(bool condition, float if_so, float if_not) {
  float chosen;
  asm("{ .reg .pred p; setp.ne.b32 p, %1, 0; selp.f32 %0, %2, %3, p; }"
      : "=f"(chosen)
      : "r"(int(condition)), "f"(if_so), "f"(if_not));
  return chosen;
}

// P = exp2(logit - row_max), with logits in base 2.
struct SoftmaxState {
  float row_max[2] = {0, 0};
  float row_sum[2] = {0, 0};  // Of this thread's columns only.

  // Returns a row's lse, as a natural log and with its sink, and the factor that normalises its O: 0 if it saw no key.
  MAGI_DEVICE float2 finish(int row, float sink) const {
    const float base = fmaxf(row_max[row], sink * CUDART_L2E_F), kept = fast_exp2(row_max[row] - base);
    float own = row_sum[row] + __shfl_xor_sync(kAllLanes, row_sum[row], 1);
    own += __shfl_xor_sync(kAllLanes, own, 2);
    const float total = fmaf(own, kept, fast_exp2(__fmul_rn(sink, CUDART_L2E_F) - base));
    return own == 0 ? float2{sink, 0} : float2{(base + __log2f(total)) * CUDART_LN2_F, share_of(kept, total)};
  }
};

// Conditional rescaling: `row_max` is updated only when a logit exceeds it by more than kRescaleThreshold, so most
// steps skip rescaling O. P may then exceed 1, which costs a float no precision. Each row decides alone, so its result
// does not depend on its neighbours.
struct Softmax : SoftmaxState {
  // The warp calls `update_max` if a score exceeds its row's limit. Normally that is the score above which `row_max`
  // must change. For `max_logits`, it is instead the row's largest score while that is negative, since `thread_max`
  // cannot hold one. A lower limit only causes more calls, and `update_max` decides without it whether `row_max` must
  // rise. So asking for `max_logits` changes no bit of the result.
  float limit[2] = {-INFINITY, -INFINITY};
  float thread_max[2] = {0, 0};  // The largest score in this thread's columns, or 0.

  // Whether all the warp's scores are within their limits. A negative limit always gives false.
  template <int kCount>
  MAGI_DEVICE bool within_threshold(const float (&scores)[kCount]) {
    raise_max(thread_max, scores);
    return __all_sync(kAllLanes, thread_max[0] <= limit[0] && thread_max[1] <= limit[1]);
  }

  // Updates `row_max` in the rows that need it. What they have summed so far must be multiplied by `factor`.
  template <int kCount>
  MAGI_DEVICE void update_max(const float (&scores)[kCount], float scale, RescaleThreshold threshold,
                              float (&factor)[2]) {
    const auto bound = [&](float of_max) { return fmaf(of_max, threshold.per_logit, threshold.scores); };
    float top[2] = {-INFINITY, -INFINITY};
#pragma unroll
    for (int i = 0; i < kCount; ++i) top[row_of(i)] = fmaxf(top[row_of(i)], scores[i]);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      thread_max[row] = fmaxf(thread_max[row], top[row]);
      top[row] = fmaxf(top[row], __shfl_xor_sync(kAllLanes, top[row], 1));
      top[row] = fmaxf(top[row], __shfl_xor_sync(kAllLanes, top[row], 2));
      const bool first = limit[row] == -INFINITY & top[row] > -INFINITY, moves = first | top[row] > bound(row_max[row]);
      const float moved = select(moves, top_logit(top[row], scale), row_max[row]);
      factor[row] = fast_exp2(fminf(row_max[row] - moved, 0));  // A row's first max may be below 0.
      row_sum[row] *= factor[row];
      row_max[row] = moved;
      const float seen = fmaxf(limit[row], top[row]);
      limit[row] = select(seen <= threshold.exact_up_to, seen, bound(moved));
    }
  }

  // For `max_logits`: a row's largest score is the largest of this over its four threads.
  MAGI_DEVICE float max_score(int row) const { return limit[row] < 0 ? limit[row] : thread_max[row]; }

  // Replaces the scores by P.
  template <int kCount>
  MAGI_DEVICE void compute_p(float (&scores)[kCount], float scale) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      scores[i] = fast_exp2(fmaf(scores[i], scale, -row_max[row_of(i)]));
      row_sum[row_of(i)] += scores[i];
    }
  }
};

}  // namespace magi
