// A thread's part of a row of q, k or v, in the passes that round them.
#pragma once

#include "quantize/rounding.cuh"

namespace magi {

constexpr int kPassThreads = 256;

// kOwn values of a row, as neighbours in each of its halves. The kLanes threads of a row are neighbours too.
//
// With 32 values, a thread does the work of two neighbours with 16, in the same order. So it gets the same bits with
// fewer shuffles, but needs more registers.
template <int kDim, int kValues = 16>
struct Part {
  static constexpr int kOwn = kValues, kLanes = kDim / kOwn, kRows = kPassThreads / kLanes;
  float values[kOwn];

  union Packed {
    uint32_t pairs[kOwn / 2];
    uint4 eights[kOwn / 8];
  };
  struct Bytes {
    uint32_t words[kOwn / 4];
  };

  MAGI_DEVICE static int column(int i, int thread) {
    return i / 8 % 2 * (kDim / 2) + thread * (kOwn / 2) + i / 16 * 8 + i % 8;
  }
  MAGI_DEVICE static int column(int i) { return column(i, threadIdx.x % kLanes); }

  // Into L2, a sector of 32 bytes at a time.
  MAGI_DEVICE static void prefetch(const uint16_t* row) {
#pragma unroll
    for (int i = 0; i < kOwn; i += 16)
      asm volatile("prefetch.global.L2 [%0];" ::"l"(row + (threadIdx.x % kLanes * 16 + i * kLanes)));
  }

  MAGI_DEVICE static Packed fetch(const uint16_t* row) {
    const uint16_t* const first = row + column(0);
    Packed packed;
#pragma unroll
    for (int i = 0; i < kOwn; i += 8)
      packed.eights[i / 8] = __ldg(reinterpret_cast<const uint4*>(first + column(i, 0)));
    return packed;
  }

  MAGI_DEVICE static Part widen(Packed packed, HalfType type) {
    Part part;
    const auto as = [&](HalfType known) {
#pragma unroll
      for (int i = 0; i < kOwn / 2; ++i) reinterpret_cast<float2*>(part.values)[i] = unpack(known, packed.pairs[i]);
    };
    type == kFp16 ? as(kFp16) : as(kBf16);
    return part;
  }

  // One of a document's scales by channel.
  MAGI_DEVICE static Part load(const uint16_t* scales, int which) { return widen(fetch(scales + which * kDim), kBf16); }

  // Of the whole row.
  MAGI_DEVICE float amax() const {
    float most = 0;
#pragma unroll
    for (const float value : values) most = fmaxf(most, fabsf(value));
#pragma unroll
    for (int distance = 1; distance < kLanes; distance *= 2)
      most = fmaxf(most, __shfl_xor_sync(kAllLanes, most, distance));
    return most;
  }

  MAGI_DEVICE void rotate() {
    // A channel's sign is a product over pairs of its six lowest bits. Taking out a constant pair saves registers.
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      const float sign = is_flipped(column(i / 4 * 4) % 64) ? -1.f : 1.f;
      values[i] *= i % 4 == 3 ? -sign : sign;
    }
    butterflies<1>(values);
#pragma unroll
    for (int distance = 1; distance < kLanes; distance *= 2) {
      const float sign = threadIdx.x & distance ? -1 : 1;
#pragma unroll
      for (float& value : values) value = fmaf(value, sign, __shfl_xor_sync(kAllLanes, value, distance));
    }
  }

  MAGI_DEVICE Bytes rounded(bool integers, float factor) const {
    Bytes bytes;
#pragma unroll
    for (int i = 0; i < kOwn; i += 4)
      bytes.words[i / 4] = pack_bytes(integers, {values[i], values[i + 1], values[i + 2], values[i + 3]}, factor);
    return bytes;
  }

  MAGI_DEVICE static void store(uint8_t* row, const Bytes& bytes) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint8_t* const first = row + column(0) + half * (kDim / 2);
      const uint32_t* const words = bytes.words + 2 * half;
      if constexpr (kOwn == 16) {
        *reinterpret_cast<uint2*>(first) = {words[0], words[1]};
      } else {
        *reinterpret_cast<uint4*>(first) = {words[0], words[1], words[4], words[5]};
      }
    }
  }
};

// The rows of one head.
struct HeadRows {
  const uint16_t* first;
  int64_t stride;

  MAGI_DEVICE HeadRows(const RowTensor& tensor, int head)
      : first(static_cast<uint16_t*>(tensor.data) + head * tensor.head_stride), stride(tensor.row_stride) {}
  MAGI_DEVICE const uint16_t* operator[](unsigned row) const { return first + row * stride; }
};

}  // namespace magi
