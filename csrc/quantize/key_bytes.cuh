// Rounds keys and values to bytes, for the passes that write them by key and by tile.
#pragma once

#include <type_traits>

#include "quantize/row_part.cuh"

namespace magi {

// The table of scales, in one head.
template <int kDim>
struct HeadScales {
  const uint16_t* first;
  unsigned stride;

  MAGI_DEVICE HeadScales(const uint16_t* scales, int heads, int head)
      : first(scales + head * scales_size(kDim)), stride(heads * scales_size(kDim)) {}
  MAGI_DEVICE const uint16_t* operator[](unsigned document) const { return first + uint64_t{document} * stride; }
};

// A thread's part of a key. `scale` is the share of its document's reach that the bytes span, or 0 if it is not seen.
template <int kDim>
struct RoundedKey {
  using Own = Part<kDim, 32>;
  Own::Bytes bytes;
  float scale;
};

// The whole warp calls this. A key of document 0 may hold anything, and becomes zeros.
template <HalfType kType, bool kIntegers, int kDim>
MAGI_DEVICE RoundedKey<kDim> round_key(typename RoundedKey<kDim>::Own::Packed packed, int document,
                                       HeadScales<kDim> scales, const bool* is_short) {
  using Own = RoundedKey<kDim>::Own;
  Own part = Own::widen(packed, kType);
  part.rotate();
  const Own mean = Own::load(scales[document], kKeyMean);
#pragma unroll
  for (int i = 0; i < Own::kOwn; ++i) part.values[i] -= mean.values[i];
  const float reach = key_reach(scales[document], kDim);
  float share = fminf(bounded(part.amax()) / bounded(reach), 1);
  // A power of 2 leaves the digits of a float as they are, in the second rounding.
  if (!kIntegers) share = __int_as_float((__float_as_int(share) + 0x7fffff) & 0x7f800000);
  if (is_short[document]) share = 1;
  const RoundedKey<kDim> key{part.rounded(kIntegers, 1 / (unit(reach, kIntegers) * share)), share};
  return document ? key : RoundedKey<kDim>{};
}

// What takes a channel of v with this amax to the range of E4M3.
MAGI_DEVICE float value_factor(float reach) { return __fdividef(kLargestE4m3, fmaxf(reach, kLeastValue)); }

// A value that is not finite becomes 0, or it would reach all documents of its tile. Its own gets it as a scale.
MAGI_DEVICE float scaled_value(float value, float factor) {
  const float scaled = value * factor;
  return isfinite(scaled) ? scaled : 0;
}

// Returns `choose(dim, type, integers)`, whose arguments are constants that can name a kernel's instantiation.
auto instantiation(const RowTensor& k, bool integers, auto choose) {
  const auto by_format = [&](auto dim, auto type) {
    return integers ? choose(dim, type, std::true_type{}) : choose(dim, type, std::false_type{});
  };
  const auto by_type = [&](auto dim) {
    return k.type == kFp16 ? by_format(dim, std::integral_constant<HalfType, kFp16>{})
                           : by_format(dim, std::integral_constant<HalfType, kBf16>{});
  };
  return k.columns == 64 ? by_type(std::integral_constant<int, 64>{}) : by_type(std::integral_constant<int, 128>{});
}

}  // namespace magi
