// What the passes before an 8-bit forward take, and the functions that launch them.
#pragma once

#include <cuda_runtime_api.h>

#include <span>

#include "common/operands.h"

namespace magi {

constexpr float kLargestInt8 = 127, kLargestE4m3 = 448;
// The statistics and the scales of one document and key head: see magi/kernels/quantization.py.
enum { kWeightedSum, kWeight, kKeyMax, kNegatedKeyMax, kValueMax, kStatistics };
__host__ __device__ constexpr int scales_size(int dim) { return 2 * dim + 8; }
enum { kKeyMean, kValueReach, kKeyReach };  // Each starts at that many times dim.

struct Keys {
  RowTensor k, v;
  const int* documents;  // Each key's row in the scales, or 0 if no query sees it.
  int64_t count;
};

// Neighbouring keys of one document, and rows of statistics to combine. A target is a row of the scales or, if it is
// negative, row ~target of the statistics.
struct Chunk {
  int start, stop, target;
};
struct Combine {
  int first, stop, target;
};
struct Targets {
  uint16_t* scales;   // [rows, heads, scales_size]
  float* statistics;  // [rows, heads, kStatistics, dim]
  int heads, dim;
};

// Contiguous, by key with a scale each, or by tile.
struct KeyBytes {
  uint8_t *k, *v;
  float* scales;
  bool integers;  // Whether k is in INT8, or in E4M3 like v.
};

void launch_measure_keys(Keys keys, std::span<const Chunk> chunks, Targets targets, cudaStream_t stream);
void launch_combine_statistics(const float* parts, std::span<const Combine> combines, Targets targets,
                               cudaStream_t stream);
void launch_quantize_keys(Keys keys, const uint16_t* scales, const bool* is_short, KeyBytes bytes, cudaStream_t stream);

}  // namespace magi
