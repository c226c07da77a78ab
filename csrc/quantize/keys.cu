// The memory-bound passes over K and V before an 8-bit forward. magi/kernels/quantization.py defines their results.
//
//   measure_keys         each chunk's statistics; or its document's scales, if it is the only chunk
//   combine_statistics   a document's scales, from the statistics of its chunks or of several ranks
//   quantize_keys        bytes, with a scale for each key
#include <cmath>

#include "common/error.h"
#include "quantize/key_bytes.cuh"

namespace magi {
namespace {

constexpr int kThreads = kPassThreads, kLargestDim = 128, kOwn = Part<kLargestDim>::kOwn;

// Floats that are not negative order as integers do, with NaN on top.
MAGI_DEVICE float max_or_nan(float a, float b) { return __uint_as_float(max(__float_as_uint(a), __float_as_uint(b))); }

MAGI_DEVICE float merge(int which, float a, float b) {
  return which <= kWeight ? a + b : which == kValueMax ? max_or_nan(a, b) : fmaxf(a, b);
}

// The whole CTA calls this. Thread i has the statistics of channel i % dim.
MAGI_DEVICE void write_target(const Targets& targets, int target, int head, const float (&found)[kStatistics]) {
  const int dim = targets.dim;
  const bool writes = threadIdx.x < dim;
  if (target < 0) {
    float* const own = targets.statistics + (int64_t{~target} * targets.heads + head) * kStatistics * dim + threadIdx.x;
#pragma unroll
    for (int which = 0; which < kStatistics; ++which) {
      if (writes) own[which * dim] = found[which];
    }
    return;
  }
  const uint32_t pair = pack(kBf16, found[kWeightedSum] / (found[kWeight] == 0 ? 1 : found[kWeight]), found[kValueMax]);
  const float mean = unpack(kBf16, pair).x;
  const float reach = block_max(fmaxf(found[kKeyMax] - mean, found[kNegatedKeyMax] + mean));
  uint16_t* const own = targets.scales + (int64_t{target} * targets.heads + head) * scales_size(dim);
  if (writes) own[kKeyMean * dim + threadIdx.x] = pair, own[kValueReach * dim + threadIdx.x] = pair >> 16;
  if (threadIdx.x < 4) reinterpret_cast<float*>(own + kKeyReach * dim)[threadIdx.x] = reach;
}

// One thread's statistics of the rows that it has met.
template <int kDim>
struct Totals {
  Part<kDim> sum{}, highest, negated;
  Part<kDim>::Packed sizes{};  // The amax of v, whose bits order as integers do.
  int seen = 0;

  MAGI_DEVICE Totals() {
#pragma unroll
    for (int i = 0; i < kOwn; ++i) highest.values[i] = negated.values[i] = -INFINITY;
  }

  MAGI_DEVICE void add(const Part<kDim>& key, const Part<kDim>::Packed& value) {
    ++seen;
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      sum.values[i] += key.values[i], highest.values[i] = fmaxf(highest.values[i], key.values[i]);
      negated.values[i] = fmaxf(negated.values[i], -key.values[i]);
    }
#pragma unroll
    for (int i = 0; i < kOwn / 2; ++i) sizes.pairs[i] = __vmaxu2(sizes.pairs[i], value.pairs[i] & 0x7fff7fff);
  }
};

__shared__ float4 by_row[2][kThreads * kOwn / 4];  // Two statistics of each thread, for merge_rows.

// Merges two statistics over the CTA's rows, in their order, into `found`. A thread takes one channel of one of them.
template <int kDim, int kFirst, int kSecond>
MAGI_DEVICE void merge_rows(const Part<kDim>& first, const Part<kDim>& second, float (&found)[kStatistics][kDim]) {
  using Own = Part<kDim>;
  // A row's threads write neighbouring quads, so that their banks differ.
#pragma unroll
  for (int i = 0; i < kOwn; i += 4) {
    const int quad = threadIdx.x / Own::kLanes * (kDim / 4) + i / 4 * Own::kLanes + threadIdx.x % Own::kLanes;
    by_row[0][quad] = {first.values[i], first.values[i + 1], first.values[i + 2], first.values[i + 3]};
    by_row[1][quad] = {second.values[i], second.values[i + 1], second.values[i + 2], second.values[i + 3]};
  }
  __syncthreads();
  const int place = threadIdx.x % kDim, quad = place / 4;
  const auto merge_all = [&](int which, const float4* rows) {
    const float* const own = &rows->x + place;
    float total = own[0];
#pragma unroll
    for (int row = 1; row < Own::kRows; ++row) total = merge(which, total, own[row * kDim]);
    found[which][Own::column(quad / Own::kLanes * 4 + place % 4, quad % Own::kLanes)] = total;
  };
  if (threadIdx.x / kDim == 0) merge_all(kFirst, by_row[0]);
  if (threadIdx.x / kDim == 1) merge_all(kSecond, by_row[1]);
  __syncthreads();
}

// A CTA takes one chunk of one head. While it works on kRounds rows a thread, the next ones are on their way to L2.
template <int kDim, HalfType kType>
__global__ __launch_bounds__(kThreads, 2) void measure_keys(Keys keys, const Chunk* chunks, Targets targets) {
  using Own = Part<kDim>;
  constexpr int kRounds = 2, kStep = kRounds * Own::kRows;
  const int head = blockIdx.x % targets.heads;
  const Chunk chunk = chunks[blockIdx.x / targets.heads];
  __shared__ int seen;
  if (threadIdx.x == 0) seen = 0;

  const HeadRows k(keys.k, head), v(keys.v, head);
  Totals<kDim> totals;
  for (int first = chunk.start; first < chunk.stop; first += kStep) {
    typename Own::Packed packed_keys[kRounds], packed_values[kRounds];
    int documents[kRounds];
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      // A row past the chunk's end repeats its last, and is not counted.
      const int row = first + round * Own::kRows + threadIdx.x / Own::kLanes, held = min(row, chunk.stop - 1);
      documents[round] = row < chunk.stop ? __ldg(keys.documents + row) : 0;
      packed_keys[round] = Own::fetch(k[held]), packed_values[round] = Own::fetch(v[held]);
    }
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const int row = first + kStep + round * Own::kRows + threadIdx.x / Own::kLanes;
      if (row < chunk.stop) Own::prefetch(k[row]), Own::prefetch(v[row]);
    }
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      Own key = Own::widen(packed_keys[round], kType);
      key.rotate();
      if (documents[round]) totals.add(key, packed_values[round]);
    }
  }

  __shared__ float merged[kStatistics][kDim];
  merge_rows<kDim, kWeightedSum, kValueMax>(totals.sum, Own::widen(totals.sizes, kType), merged);
  if (threadIdx.x % Own::kLanes == 0) atomicAdd(&seen, totals.seen);
  merge_rows<kDim, kKeyMax, kNegatedKeyMax>(totals.highest, totals.negated, merged);
  float found[kStatistics];
#pragma unroll
  for (int which = 0; which < kStatistics; ++which)
    found[which] = which == kWeight ? seen : merged[which][threadIdx.x % kDim];
  const float amax = block_max(fmaxf(found[kKeyMax], found[kNegatedKeyMax]));
  const float weight = amax > 0 ? 1 / (bounded(amax) * bounded(amax)) : 0;
  found[kWeightedSum] *= weight, found[kWeight] *= weight;
  write_target(targets, chunk.target, head, found);
}

// A CTA takes one entry of the list in one head, and a thread one channel of one statistic.
__global__ __launch_bounds__(kStatistics* kLargestDim,
                             1) void combine_statistics(const float* parts, const Combine* combines, Targets targets) {
  constexpr int kBatch = 32;  // Loads that a thread has in flight.
  const int head = blockIdx.x % targets.heads, own_statistic = threadIdx.x / targets.dim;
  const Combine own = combines[blockIdx.x / targets.heads];
  const float nothing = own_statistic == kKeyMax || own_statistic == kNegatedKeyMax ? -INFINITY : 0;
  float total = nothing;
  for (int first = own.first; first < own.stop; first += kBatch) {
    float batch[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int64_t part = first + i;
      batch[i] = part < own.stop ? parts[(part * targets.heads + head) * blockDim.x + threadIdx.x] : nothing;
    }
#pragma unroll
    for (const float value : batch) total = merge(own_statistic, total, value);
  }
  __shared__ float merged[kStatistics * kLargestDim];
  merged[threadIdx.x] = total;
  __syncthreads();
  float found[kStatistics];
#pragma unroll
  for (int which = 0; which < kStatistics; ++which)
    found[which] = merged[which * targets.dim + threadIdx.x % targets.dim];
  write_target(targets, own.target, head, found);
}

// The keys that a CTA of quantize_keys takes.
__host__ __device__ constexpr int keys_together(int dim) { return 64 * kThreads / dim; }

template <int kDim, HalfType kType, bool kIntegers>
MAGI_DEVICE void quantize_k(int start, int head, const Keys& keys, HeadScales<kDim> scales, const bool* is_short,
                            const KeyBytes& bytes) {
  using Own = RoundedKey<kDim>::Own;
  const HeadRows k(keys.k, head);
  const int stop = min(start + keys_together(kDim), int(keys.count));
  // The registers hold the keys of one round, so those of the second wait in L2.
  static_assert(keys_together(kDim) == 2 * Own::kRows);
  if (const int row = start + Own::kRows + threadIdx.x / Own::kLanes; row < stop) Own::prefetch(k[row]);
#pragma unroll 1
  for (int first = start; first < stop; first += Own::kRows) {
    const int row = first + threadIdx.x / Own::kLanes, held = min(row, stop - 1),
              document = __ldg(keys.documents + held);
    const typename Own::Packed packed = Own::fetch(k[held]);
    const auto key = round_key<kType, kIntegers>(packed, document, scales, is_short);
    if (row >= stop) continue;
    const int64_t place = row * keys.k.heads + head;
    Own::store(bytes.k + place * kDim, key.bytes);
    if (threadIdx.x % Own::kLanes == 0) bytes.scales[place] = key.scale;
  }
}

template <int kDim, HalfType kType>
MAGI_DEVICE void quantize_v(int start, int head, const Keys& keys, HeadScales<kDim> scales, uint8_t* bytes) {
  using Own = Part<kDim>;
  constexpr int kRounds = keys_together(kDim) / Own::kRows;
  const int first = start + threadIdx.x / Own::kLanes, last = keys.count - 1;
  typename Own::Packed packed[kRounds];
  int documents[kRounds];
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    const int row = min(first + round * Own::kRows, last);
    documents[round] = __ldg(keys.documents + row), packed[round] = Own::fetch(HeadRows(keys.v, head)[row]);
  }
  Own factors;
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    if (round == 0 || documents[round] != documents[round - 1]) {
      factors = Own::load(scales[documents[round]], kValueReach);
#pragma unroll
      for (float& factor : factors.values) factor = value_factor(factor);
    }
    Own part = Own::widen(packed[round], kType);
#pragma unroll
    for (int i = 0; i < kOwn; ++i) part.values[i] = scaled_value(part.values[i], factors.values[i]);
    const int64_t row = first + round * Own::kRows;
    if (row <= last)
      Own::store(bytes + (row * keys.v.heads + head) * kDim,
                 documents[round] ? part.rounded(false, 1) : typename Own::Bytes{});
  }
}

// A CTA takes keys of one head, and of those only k or only v. The two kinds take turns in the grid, since k's
// arithmetic can then run while v's rows are awaited.
template <int kDim, HalfType kType, bool kIntegers>
__global__ __launch_bounds__(kThreads, 3) void quantize_keys(Keys keys, const uint16_t* table, const bool* is_short,
                                                             KeyBytes bytes) {
  const unsigned heads = keys.k.heads, head = blockIdx.x % heads, turn = blockIdx.x / heads;
  const int start = turn / 2 * keys_together(kDim);
  const HeadScales<kDim> scales(table, heads, head);
  if (turn % 2) return quantize_v<kDim, kType>(start, head, keys, scales, bytes.v);
  quantize_k<kDim, kType, kIntegers>(start, head, keys, scales, is_short, bytes);
}

}  // namespace

void launch_measure_keys(Keys keys, std::span<const Chunk> chunks, Targets targets, cudaStream_t stream) {
  const auto kernel = instantiation(keys.k, false, [](auto dim, auto type, auto) { return measure_keys<dim, type>; });
  kernel<<<chunks.size() * targets.heads, kThreads, 0, stream>>>(keys, chunks.data(), targets);
  check(cudaGetLastError(), "launch the statistics of k and v");
}

void launch_combine_statistics(const float* parts, std::span<const Combine> combines, Targets targets,
                               cudaStream_t stream) {
  combine_statistics<<<combines.size() * targets.heads, kStatistics * targets.dim, 0, stream>>>(parts, combines.data(),
                                                                                                targets);
  check(cudaGetLastError(), "launch the combining of statistics");
}

void launch_quantize_keys(Keys keys, const uint16_t* scales, const bool* is_short, KeyBytes bytes,
                          cudaStream_t stream) {
  const auto kernel = instantiation(
      keys.k, bytes.integers, [](auto dim, auto type, auto integers) { return quantize_keys<dim, type, integers>; });
  const int together = keys_together(keys.k.columns);
  const unsigned blocks = (keys.count + together - 1) / together * 2 * keys.k.heads;
  kernel<<<blocks, kThreads, 0, stream>>>(keys, scales, is_short, bytes);
  check(cudaGetLastError(), "launch the quantisation of k and v");
}

}  // namespace magi
