// What the forward kernel does differently in 8 bits. docs/quantization.md gives the reasons for the arithmetic.
//
//   score = (Q8 . K8) * the key's scale        logit = scale * (score * the row's unit + the row's offset)
//
// Q8 and K8 are in INT8 or E4M3, the 8-bit float whose largest number is 448. V is in E4M3 too, as a share of its
// channel's amax. Before Ada it arrives widened to 16 bits, which is exact, and softmax.cuh multiplies it by P.
#pragma once

#include "sm80/softmax.cuh"

namespace magi::sm80 {

// An integer product starts from kBiasBits, and so ends with the bits of the float kBias + the product. A conversion
// would compete with the exponentials for the special function unit.
constexpr float kBias = 0x1.8p23f;
constexpr int kBiasBits = 0x4b400000;

MAGI_DEVICE float scaled(int product, float scale) { return fmaf(__int_as_float(product), scale, -kBias * scale); }
MAGI_DEVICE float scaled(float product, float scale) { return product * scale; }

template <int kBands, int kCount>
MAGI_DEVICE void apply_key_scales(float (&scores)[kBands][kCount], const auto& products, const float* key_scales) {
#pragma unroll
  for (int i = 0; i < kCount; i += 4) {
    const float2 pair = reinterpret_cast<const float2*>(key_scales)[i + lane() % 4];
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
#pragma unroll
      for (int j = i; j < i + 4; ++j) scores[band][j] = scaled(products[band][j], j % 2 ? pair.y : pair.x);
    }
  }
}

// Softmax with P V in E4M3. It takes a new max in every step, so that each row's largest P there is 448.
//
// Ada's E4M3 accumulator keeps only some 13 bits. So each step's P V starts from zero, and is added to O in fp32 by the
// multiply-add that rescales O.
template <typename V>
struct E4m3Softmax {
  // A step whose logits are this far below the row's largest counts for nothing. The bound keeps the sums finite.
  static constexpr float kDepth = 24, kLog2Largest = 8.8073549f;
  static constexpr int kBlocks = V::kKeys / 32;

  SoftmaxRow rows[V::kBands][2];

  // Returns in `factor` what the band's earlier sums must be multiplied by.
  MAGI_DEVICE void compute_p(int band, float (&scores)[V::kKeys / 2], uint4 (&p)[kBlocks], float (&factor)[2]) {
    float top[2] = {-INFINITY, -INFINITY};
#pragma unroll
    for (int i = 0; i < V::kKeys / 2; ++i) top[row_of(i)] = fmaxf(top[row_of(i)], scores[i]);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      SoftmaxRow& row = rows[band][half];
      top[half] = max_of_row(top[half]), row.max_score = fmaxf(row.max_score, top[half]);
      const float floor = fmaxf(fmaf(row.max_score, row.scale, -kDepth), kLowestMax);
      const float moved = fmaxf(top[half] * row.scale, floor) - kLog2Largest;
      factor[half] = fast_exp2(row.row_max - moved), row.row_max = moved;
    }
#pragma unroll
    for (int i = 0; i < V::kKeys / 2; ++i)
      scores[i] = fast_exp2(fmaf(scores[i], rows[band][row_of(i)].scale, -rows[band][row_of(i)].row_max));

    // A column of ones sums the rounded P. Each of a row's four threads gets the whole sum, and keeps a quarter.
    constexpr uint32_t kOnes = 0x38383838;
    float sums[4] = {};
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      const auto word = [&](int i) { return pack_e4m3(word_at(scores, 4 * block + i)); };
      p[block] = {word(0), word(1), word(2), word(3)};
      mma<kAda, kE4m3Scores>(sums, p[block], kOnes, kOnes);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half)
      rows[band][half].row_sum = fmaf(rows[band][half].row_sum, factor[half], sums[2 * half] / 4);
  }

  // ldmatrix transposes pairs of bytes, so a thread gets two keys of two neighbouring columns. Picking the even columns
  // for one product and the odd ones for another puts the keys in the order of `word_at`, and leaves each thread four
  // neighbouring columns of O.
  MAGI_DEVICE void attend(float (&scores)[V::kBands][V::kKeys / 2], const auto& values,
                          float (&out)[V::kBands][V::kValueDim / 2]) {
    uint4 p[V::kBands][kBlocks];
    float factor[V::kBands][2];
#pragma unroll
    for (int band = 0; band < V::kBands; ++band) compute_p(band, scores[band], p[band], factor[band]);

#pragma unroll
    for (int first = 0; first < V::kValueDim / 2; first += 16) {
      uint4 pairs[2 * kBlocks];
#pragma unroll
      for (int i = 0; i < 2 * kBlocks; ++i) pairs[i] = values.right_transposed(16 * i, first / 16);
      const auto by_column = [&](int n, int block) {
        const auto pick = [&](int i, uint32_t bytes) {
          const uint4 own = pairs[2 * block + i];
          return n ? __byte_perm(own.z, own.w, bytes) : __byte_perm(own.x, own.y, bytes);
        };
        return uint4{pick(0, 0x6420), pick(1, 0x6420), pick(0, 0x7531), pick(1, 0x7531)};
      };
      float pv[V::kBands][16] = {};
      gemm<kAda, kE4m3Scores, kBlocks>(pv, [&](int band, int block) { return p[band][block]; }, by_column);
#pragma unroll
      for (int band = 0; band < V::kBands; ++band) {
#pragma unroll
        for (int i = 0; i < 16; ++i) {
          float& sum = out[band][first + i];
          sum = fmaf(sum, factor[band][row_of(i)], pv[band][i / 8 * 8 + i % 2 * 4 + row_of(i) * 2 + i / 4 % 2]);
        }
      }
    }
  }
};

}  // namespace magi::sm80
