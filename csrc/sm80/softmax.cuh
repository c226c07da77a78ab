// Online softmax, and the product of its P with V in 16 bits. Four threads share a row, and a thread has two rows in
// each of its warp's bands.
//
// A *score* is an element of Q K^T, after any softcap's tanh. A *logit* is a score times its row's `scale`. That
// includes log2(e), so logits and `row_max` are "in base 2": they go into exp2.
#pragma once

#include "common/scores.cuh"
#include "sm80/mma.cuh"

namespace magi::sm80 {

MAGI_DEVICE float max_of_row(float own) {
  own = fmaxf(own, __shfl_xor_sync(kAllLanes, own, 1));
  return fmaxf(own, __shfl_xor_sync(kAllLanes, own, 2));
}

// Finite, so that a hidden score's -inf less this is not NaN.
constexpr float kLowestMax = -3e38f;

// P = exp2(logit - row_max). It has no default values: in an array of arrays, nvcc 13.0 gives them only to the first.
struct SoftmaxRow {
  float scale, row_max;
  float row_sum, max_score;  // Of this thread's columns only.

  MAGI_DEVICE static SoftmaxRow start(float scale) { return {scale, kLowestMax, 0, -INFINITY}; }
};

// Conditional rescaling: `row_max` is updated only when a logit exceeds it by more than kRescaleThreshold, so most
// steps neither rescale O nor compare maxima between threads. Each row decides alone, so its result does not depend on
// its neighbours.
template <typename V>
struct Softmax {
  SoftmaxRow rows[V::kBands][2];

  // Adds a step's P V to `out`.
  MAGI_DEVICE void attend(float (&scores)[V::kBands][V::kKeys / 2], const auto& values,
                          float (&out)[V::kBands][V::kValueDim / 2]) {
    const auto exceeds = [](const SoftmaxRow& row, float score) {
      return fmaf(score, row.scale, -row.row_max) > kRescaleThreshold;
    };
    bool any = false;
#pragma unroll
    for (int band = 0; band < V::kBands; ++band) {
#pragma unroll
      for (int i = 0; i < V::kKeys / 2; i += 2) {
        float& most = rows[band][row_of(i)].max_score;
        most = fmaxf(most, fmaxf(scores[band][i], scores[band][i + 1]));
      }
#pragma unroll
      for (const SoftmaxRow& row : rows[band]) any |= exceeds(row, row.max_score);
    }

    if (__builtin_expect(__any_sync(kAllLanes, any), 0)) {
      rescale(out, [&](const SoftmaxRow& row) {
        const float top = max_of_row(row.max_score);
        return exceeds(row, top) ? top_logit(top, row.scale) : row.row_max;
      });
    }
    add_pv(scores, out, [&](int n, int block) { return values.right_transposed(16 * block, n); });
  }

  // Moves each row's `row_max` to `new_max(row)`.
  MAGI_DEVICE void rescale(float (&out)[V::kBands][V::kValueDim / 2], auto new_max) {
#pragma unroll
    for (int band = 0; band < V::kBands; ++band) {
      float factor[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        SoftmaxRow& row = rows[band][half];
        const float moved = new_max(row);
        factor[half] = fast_exp2(row.row_max - moved);
        row.row_max = moved, row.row_sum *= factor[half];
      }
#pragma unroll
      for (int i = 0; i < V::kValueDim / 2; ++i) out[band][i] *= factor[row_of(i)];
    }
  }

  // With `row_max` as it is. `values` gives the right operands of `gemm`.
  MAGI_DEVICE void add_pv(float (&scores)[V::kBands][V::kKeys / 2], float (&out)[V::kBands][V::kValueDim / 2],
                          auto values) {
    const auto p = [&](int band, int block) {
      float* const own = scores[band] + 8 * block;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        SoftmaxRow& row = rows[band][row_of(i)];
        row.row_sum += own[i] = fast_exp2(fmaf(own[i], row.scale, -row.row_max));
      }
      return to_operand(HalfType(V::kValueType), own);
    };
    gemm<V::kFamily, V::kValueType, V::kKeys / 16>(out, p, values);
  }
};

}  // namespace magi::sm80
