// The rows of a forward work tile, and how their results are written.
#pragma once

#include "sm80/softmax.cuh"
#include "sm80/steps.cuh"
#include "sm80/tile.cuh"

namespace magi::sm80 {

// 16 of a work tile's rows: the tokens from `start` on in one head. Only the first `rows` count, which may be none.
struct Band {
  int start, rows, head;

  MAGI_DEVICE Band(const ForwardArguments& arguments, const WorkTile& work, int index) {
    const int key_head = work.head_group / arguments.packs, pack = work.head_group % arguments.packs;
    const int member = (pack * kForwardQueries + 16 * index) >> arguments.tokens_log2;
    const int row = 16 * bitmask_group(arguments, index);
    start = work.descriptor.start + row, head = key_head * arguments.group + member;
    rows = member < arguments.group ? work.descriptor.rows - row : 0;
  }

  // All heads of a head pack share a bitmask.
  MAGI_DEVICE static int bitmask_group(const ForwardArguments& arguments, int index) {
    return index & ((1 << (arguments.tokens_log2 - 4)) - 1);
  }

  // `half` picks this thread's first or second row.
  MAGI_DEVICE bool has(int half) const { return lane() / 4 + 8 * half < rows; }
  MAGI_DEVICE int token(int half) const { return start + lane() / 4 + 8 * half; }
  MAGI_DEVICE int64_t place(const ForwardArguments& arguments, int half) const {
    return int64_t{token(half)} * arguments.heads + head;
  }
};

// There is no atomic float max. Floats >= 0 order as signed integers, and floats < 0 as unsigned ones in reverse.
MAGI_DEVICE void raise_max_logit(float* largest, float own) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) own = fmaxf(own, __shfl_xor_sync(kAllLanes, own, distance));
  const int bits = __float_as_int(own);
  if (lane() == 0 && bits >= 0) atomicMax(reinterpret_cast<int*>(largest), bits);
  if (lane() == 0 && bits < 0) atomicMin(reinterpret_cast<unsigned*>(largest), bits);
}

// Normalises a band's O and merges it, by lse, with an earlier stage's partial result. Then it stores either the final
// O and lse, with the sink, or a partial result in fp32. Under split-KV that is always a partial result.
template <typename V>
MAGI_DEVICE void write_band(const ForwardArguments& arguments, const WorkTile& work, const Band& band,
                            const SoftmaxRow (&rows)[2], float (&out)[V::kValueDim / 2],
                            SmemTile<16, 2 * V::kValueDim>& staging) {
  constexpr int kPairs = V::kValueDim / 8;
  constexpr bool kByFours = V::kValueType == kE4m3Scores;
  const int flags = arguments.schedule.splits > 1 ? 0 : work.descriptor.flags;
  const bool only_max = V::kFreezesMax && arguments.max_logits;
  float max_logit = -INFINITY;

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const SoftmaxRow& row = rows[half];
    const bool real = band.has(half);
    const int64_t place = band.place(arguments, half), slot = work.split * arguments.partials.rows + place;
    const auto pair = [&](int n) -> float2& { return *reinterpret_cast<float2*>(out + 4 * n + 2 * half); };
    const auto partial = [&](int n) {
      return reinterpret_cast<float2*>(arguments.partials.out + slot * V::kValueDim + column_of<kByFours>(n));
    };

    float sum = row.row_sum + __shfl_xor_sync(kAllLanes, row.row_sum, 1);
    sum += __shfl_xor_sync(kAllLanes, sum, 2);
    float offset = 0, factor = sum == 0 ? 0 : share_of(1, sum);
    if (V::kQuantized && real && sum != 0) {
      const Quantization& bytes = arguments.quantization;
      const int64_t own =
          int64_t{bytes.documents[band.token(half)]} * arguments.key_heads + band.head / arguments.group;
      const uint16_t* const reaches = bytes.scales + own * scales_size(V::kKeyDim) + kValueReach * V::kKeyDim;
#pragma unroll
      for (int n = 0; n < kPairs; ++n) {
        const float2 reach = unpack(kBf16, __ldg(reinterpret_cast<const uint32_t*>(reaches + column_of<kByFours>(n))));
        pair(n).x *= reach.x, pair(n).y *= reach.y;
      }
      offset = bytes.terms[place].offset * arguments.scales.log2;
      factor = isfinite(offset) ? factor / kLargestE4m3 : CUDART_NAN_F;  // INT8 holds no NaN.
    }
    float lse = sum == 0 ? -INFINITY : (row.row_max + offset + __log2f(sum)) * CUDART_LN2_F;
    if (real) max_logit = fmaxf(max_logit, fmaf(row.max_score, row.scale, offset) * CUDART_LN2_F);
    if (only_max) continue;

    float earlier_factor = 0;
    const bool resumes = flags & kResume && real;
    if (resumes) {
      const LseMerge merge(lse, arguments.partials.lse[slot]);
      lse = merge.lse, factor *= merge.first, earlier_factor = merge.second;
    }
    if (flags & kFinal && arguments.sink) {
      const LseMerge merge(lse, arguments.sink[band.head]);
      lse = merge.lse, factor *= merge.first, earlier_factor *= merge.first;
    }
#pragma unroll
    for (int n = 0; n < kPairs; ++n) pair(n).x *= factor, pair(n).y *= factor;
    if (resumes) {
#pragma unroll
      for (int n = 0; n < kPairs; ++n) {
        const float2 earlier = *partial(n);
        pair(n).x += earlier.x * earlier_factor, pair(n).y += earlier.y * earlier_factor;
      }
    }

    __syncwarp();  // All of the row's threads have read its earlier lse.
    if (real && lane() % 4 == 0) (flags & kFinal ? arguments.lse[place] : arguments.partials.lse[slot]) = lse;
    if (real && !(flags & kFinal)) {
#pragma unroll
      for (int n = 0; n < kPairs; ++n) *partial(n) = pair(n);
    }
  }

  if (arguments.max_logits) raise_max_logit(arguments.max_logits + band.head, max_logit);
  if (flags & kFinal && !only_max) {
    const GlobalRows target = GlobalRows::of(arguments.out, band.start, band.rows, band.head);
    store_rounded<kByFours>(V::kQuantized ? arguments.type : HalfType(V::kType), target, out, staging);
  }
}

}  // namespace magi::sm80
