// The memory-bound passes over k and v before an 8-bit forward: magi/kernels/quantization.py says what they compute.
#include <cmath>

#include "attention/rotation.cuh"
#include "common/error.h"

namespace magi {
namespace {

constexpr int kThreads = 256, kTurns = 4;
constexpr int kOwn = 16;  // The values of a row that a thread has: 8 neighbours in each half of the row.
constexpr float kLeastValue = 1e-30f;

union Packed {
  uint32_t pairs[kOwn / 2];
  uint4 halves[2];
};

// A thread's part of a row. The kLanes threads of a row are neighbours.
template <int kDim>
struct Part {
  static constexpr int kLanes = kDim / kOwn, kRows = kThreads / kLanes;
  float values[kOwn];

  MAGI_DEVICE static int column(int i) { return i / 8 * (kDim / 2) + threadIdx.x % kLanes * 8 + i % 8; }

  MAGI_DEVICE static const uint16_t* row_at(const Rows& tensor, int64_t row, int head) {
    return static_cast<uint16_t*>(tensor.data) + row * tensor.row_stride + head * tensor.head_stride;
  }

  MAGI_DEVICE static void prefetch(const Rows& tensor, int64_t row, int head) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(row_at(tensor, row, head) + threadIdx.x % kLanes * kOwn));
  }

  // Zeros unless `wanted`.
  MAGI_DEVICE static Packed fetch(const Rows& tensor, int64_t row, int head, bool wanted) {
    const uint16_t* const first = row_at(tensor, row, head);
    Packed packed{};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (wanted) packed.halves[half] = __ldg(reinterpret_cast<const uint4*>(first + column(8 * half)));
    }
    return packed;
  }

  MAGI_DEVICE static Part widen(Packed packed, Half type) {
    Part part;
    const auto as = [&](Half known) {
#pragma unroll
      for (int i = 0; i < kOwn / 2; ++i) reinterpret_cast<float2*>(part.values)[i] = unpack(known, packed.pairs[i]);
    };
    type == kFp16 ? as(kFp16) : as(kBf16);
    return part;
  }

  // Of a row of the scales.
  MAGI_DEVICE static Part load(const float* scales, int head, int which) {
    Part part;
#pragma unroll
    for (int i = 0; i < kOwn; i += 4) {
      reinterpret_cast<float4*>(part.values)[i / 4] =
          __ldg(reinterpret_cast<const float4*>(scales + (head * kScaleRows + which) * kDim + column(i)));
    }
    return part;
  }

  MAGI_DEVICE void rotate() {
#pragma unroll
    for (int i = 0; i < kOwn; ++i) values[i] *= is_flipped(column(i)) ? -1.f : 1.f;
    butterflies<1>(values);
#pragma unroll
    for (int distance = 1; distance < kLanes; distance *= 2) {
      const float sign = threadIdx.x & distance ? -1 : 1;
#pragma unroll
      for (float& value : values) value = fmaf(value, sign, __shfl_xor_sync(kAllLanes, value, distance));
    }
  }

  MAGI_DEVICE void store(uint8_t* row, bool integers, float factor) const {
    uint32_t words[kOwn / 4];
#pragma unroll
    for (int i = 0; i < kOwn; i += 4)
      words[i / 4] = pack_bytes(integers, {values[i], values[i + 1], values[i + 2], values[i + 3]}, factor);
#pragma unroll
    for (int half = 0; half < 2; ++half)
      *reinterpret_cast<uint2*>(row + column(8 * half)) = {words[2 * half], words[2 * half + 1]};
  }
};

// A block takes some rows of one head, and writes [kSurveyRows, dim].
template <int kDim>
__global__ __launch_bounds__(kThreads, 2) void survey(Keys keys, float* found) {
  using Own = Part<kDim>;
  constexpr int kRows = Own::kRows;
  const int heads = keys.k.heads, head = blockIdx.x % heads, stride = gridDim.x / heads * kRows;
  float totals[kSurveyRows][kOwn];
#pragma unroll
  for (int i = 0; i < kOwn; ++i) totals[0][i] = 0, totals[1][i] = totals[2][i] = -INFINITY;

  // Each turn fetches rows, and counts those of the turn before.
  Packed next_key{}, next_value{}, sizes{};
  bool next_counts = false;
  for (int first = blockIdx.x / heads * kRows; first - stride < keys.count; first += stride) {
    const Packed packed_key = next_key, packed_value = next_value;
    const bool counts = next_counts;
    const int row = first + threadIdx.x / Own::kLanes;
    next_key = Own::fetch(keys.k, row, head, row < keys.count),
    next_value = Own::fetch(keys.v, row, head, row < keys.count);
    next_counts = row < keys.count && keys.seen[row];
    if (row + 2 * stride < keys.count)
      Own::prefetch(keys.k, row + 2 * stride, head), Own::prefetch(keys.v, row + 2 * stride, head);
    Own key = Own::widen(packed_key, keys.k.type);
    key.rotate();
    if (!counts) continue;
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      totals[0][i] += key.values[i], totals[1][i] = fmaxf(totals[1][i], key.values[i]);
      totals[2][i] = fmaxf(totals[2][i], -key.values[i]);
    }
#pragma unroll
    for (int i = 0; i < kOwn / 2; ++i) sizes.pairs[i] = __vmaxu2(sizes.pairs[i], packed_value.pairs[i] & 0x7fff7fff);
  }
#pragma unroll
  for (int i = 0; i < kOwn; ++i) totals[3][i] = Own::widen(sizes, keys.k.type).values[i];

  __shared__ float by_row[kRows][kDim + 1];
#pragma unroll
  for (int which = 0; which < kSurveyRows; ++which) {
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kOwn; ++i) by_row[threadIdx.x / Own::kLanes][Own::column(i)] = totals[which][i];
    __syncthreads();
    if (threadIdx.x >= kDim) continue;
    float total = by_row[0][threadIdx.x];
    for (int row = 1; row < kRows; ++row)
      total = which ? fmaxf(total, by_row[row][threadIdx.x]) : total + by_row[row][threadIdx.x];
    found[(int64_t{blockIdx.x} * kSurveyRows + which) * kDim + threadIdx.x] = total;
  }
}

// A block for each head of q, and a thread for each channel.
__global__ void settle(const float* found, int parts, int group, float count, float* scales) {
  const int dim = blockDim.x, heads = gridDim.x / group;
  float totals[kSurveyRows] = {0, -INFINITY, -INFINITY, 0};
#pragma unroll 8
  for (int part = 0; part < parts; ++part) {
#pragma unroll
    for (int which = 0; which < kSurveyRows; ++which) {
      const float value =
          found[((int64_t{part} * heads + blockIdx.x / group) * kSurveyRows + which) * dim + threadIdx.x];
      totals[which] = which ? fmaxf(totals[which], value) : totals[which] + value;
    }
  }
  // Floats that are not negative order as integers do.
  const float mean = totals[0] / count;
  __shared__ int reach;
  if (threadIdx.x == 0) reach = 0;
  __syncthreads();
  atomicMax(&reach, __float_as_int(fmaxf(totals[1] - mean, totals[2] + mean)));
  __syncthreads();
  float* const own = scales + blockIdx.x * kScaleRows * dim + threadIdx.x;
  own[kKeyMean * dim] = mean, own[kKeyReach * dim] = __int_as_float(reach), own[kValueReach * dim] = totals[3];
}

// A block takes kTurns times as many rows of one head as it has room for, of k or of v.
template <int kDim>
__global__ __launch_bounds__(kThreads) void quantize_keys(const __grid_constant__ Keys keys, const float* scales,
                                                          int group, bool integers, uint8_t* k8, uint8_t* v8) {
  using Own = Part<kDim>;
  const int heads = keys.k.heads, head = blockIdx.x % heads;
  const int first = blockIdx.x / heads * kTurns * Own::kRows + threadIdx.x / Own::kLanes;
  const bool values = blockIdx.y;
  const Rows& source = values ? keys.v : keys.k;
  Packed packed[kTurns];
  bool counts[kTurns];
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    const int row = first + turn * Own::kRows;
    packed[turn] = Own::fetch(source, row, head, row < keys.count), counts[turn] = row < keys.count && keys.seen[row];
  }
  Own terms = Own::load(scales, head * group, values ? kValueReach : kKeyMean);
  const float factor = 1 / unit(scales[(head * group * kScaleRows + kKeyReach) * kDim], integers);
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    if (values) terms.values[i] = __fdividef(kLargestE4m3, fmaxf(terms.values[i], kLeastValue));
  }
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    Own part = Own::widen(counts[turn] ? packed[turn] : Packed{}, source.type);
    if (values) {
#pragma unroll
      for (int i = 0; i < kOwn; ++i) part.values[i] *= terms.values[i];
    } else {
      part.rotate();
#pragma unroll
      for (int i = 0; i < kOwn; ++i) part.values[i] -= terms.values[i];
    }
    const int64_t row = first + turn * Own::kRows;
    if (row < keys.count)
      part.store((values ? v8 : k8) + (row * heads + head) * kDim, integers && !values,
                 values         ? 1
                 : counts[turn] ? factor
                                : 0);
  }
}

// A block turns one key tile of one head, and a thread 16 keys of 4 columns. In the result, the keys of each 16 are in
// the order in which the forward kernel's threads hold their weights: 0, 1, 8, 9, 2, 3, 10, 11 and so on.
template <int kDim>
__global__ void turn_values(const uint32_t* v8, int heads, const int* edges, uint4* turned) {
  constexpr int kChunks = kQuantizedKeys / 16;
  const int head = blockIdx.x % heads, tile = blockIdx.x / heads, word = threadIdx.x / kChunks;
  const int chunk = threadIdx.x % kChunks, first = edges[tile] + chunk * 16, stop = edges[tile + 1];
  uint32_t rows[16], columns[4][4];
#pragma unroll
  for (int i = 0; i < 16; ++i)
    rows[i] = first + i < stop ? __ldg(v8 + (int64_t{first + i} * heads + head) * (kDim / 4) + word) : 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
#pragma unroll
    for (int pair = 0; pair < 2; ++pair) {
      const uint32_t bytes = pair ? 0x7362 : 0x5140, near = __byte_perm(rows[2 * i], rows[2 * i + 1], bytes),
                     far = __byte_perm(rows[2 * i + 8], rows[2 * i + 9], bytes);
      columns[2 * pair][i] = __byte_perm(near, far, 0x5410), columns[2 * pair + 1][i] = __byte_perm(near, far, 0x7632);
    }
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    turned[((int64_t{tile} * kDim + 4 * word + i) * heads + head) * kChunks + chunk] = {columns[i][0], columns[i][1],
                                                                                        columns[i][2], columns[i][3]};
  }
}

unsigned blocks_for(const Rows& tensor, int64_t rows) {
  const int together = kTurns * kThreads * kOwn / tensor.columns;
  return (rows + together - 1) / together * tensor.heads;
}

}  // namespace

void launch_survey(Keys keys, float* found, int parts, cudaStream_t stream) {
  const auto kernel = keys.k.columns == 64 ? survey<64> : survey<128>;
  kernel<<<parts * keys.k.heads, kThreads, 0, stream>>>(keys, found);
  check(cudaGetLastError(), "launch the survey of k and v");
}

void launch_settle(const float* found, int parts, int heads, int group, int dim, int64_t count, float* scales,
                   cudaStream_t stream) {
  settle<<<heads, dim, 0, stream>>>(found, parts, group, count, scales);
  check(cudaGetLastError(), "launch the settling of scales");
}

void launch_quantize_keys(Keys keys, const float* scales, int group, bool integers, uint8_t* k8, uint8_t* v8,
                          cudaStream_t stream) {
  const auto kernel = keys.k.columns == 64 ? quantize_keys<64> : quantize_keys<128>;
  kernel<<<dim3(blocks_for(keys.k, keys.count), 2), kThreads, 0, stream>>>(keys, scales, group, integers, k8, v8);
  check(cudaGetLastError(), "launch the quantisation of k and v");
}

void launch_turn_values(Rows v8, const int* edges, int tiles, void* turned, cudaStream_t stream) {
  const int dim = 2 * v8.columns;
  const auto kernel = dim == 64 ? turn_values<64> : turn_values<128>;
  kernel<<<tiles * v8.heads, dim / 4 * (kQuantizedKeys / 16), 0, stream>>>(static_cast<uint32_t*>(v8.data), v8.heads,
                                                                           edges, static_cast<uint4*>(turned));
  check(cudaGetLastError(), "launch the turning of v");
}

}  // namespace magi
