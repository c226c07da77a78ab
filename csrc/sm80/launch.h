// What the mma.sync kernels take, and the list of those that this library was built with.
#pragma once

#include <cuda_runtime_api.h>

#include <vector>

#include "common/operands.h"
#include "quantize/launch.h"
#include "schedule/tile_schedule.h"
#include "sm80/tuning.h"

namespace magi::sm80 {

// The type of Q and K as the tensor cores get them.
enum ScoreType { kBf16Scores = kBf16, kFp16Scores = kFp16, kInt8Scores, kE4m3Scores };

// A compiled forward or backward kernel. magi/kernels/ampere/library.py has the same fields.
struct Kernel {
  Family family;
  bool backward;
  bool softcap;  // Whether it can apply one. A backward kernel that can, must.
  ScoreType type;
  int key_dim, value_dim;
  int queries, keys;  // Rows of a tile.
  int warps;
  int value_bits;                 // 16, or 8 for E4M3.
  bool max_logits_apart = false;  // Whether a launch that gets `max_logits` writes nothing else.
  int shared_bytes;
  const void* function;
};

// Each file of variants/ adds its kernels when the library is loaded. CMake picks those files by architecture.
std::vector<Kernel>& kernels();

struct AddKernels {
  explicit AddKernels(auto... own) { (kernels().push_back(own), ...); }
};

// A tensor of [rows, heads, columns] with dense columns, counted in bytes. With a row stride of 32 bits, a row's
// address takes one instruction.
struct Operand {
  char* data;
  int64_t head_stride;
  uint32_t row_stride;
  int row_bytes;
};

// A TileSchedule, and how a grid shares it out. Each descriptor runs once for each *head group*: a head, or some heads
// that go together. That is one *work tile*, and `splits` CTAs share its steps. Head groups are taken a *section* at a
// time, and a section runs through the descriptors in order, so that what it reads stays in L2.
struct Schedule {
  const TileDescriptor* descriptors;  // [mask heads, capacity]
  const TileRun* runs;
  const int* inner_edges;
  const BitmaskRows* bitmasks;
  int capacity, head_groups, groups_per_mask_head, section, splits;
};

// A step keeps the number of its head in this many bits.
constexpr int kHeadBits = 24;

// The order of a work tile's steps.
struct Walk {
  int heads;         // It takes each inner tile once for each of this many heads.
  bool interleaved;  // Whether it does so before the next tile, or takes all tiles in one head before the next head.
  // If not 0, the descriptors count in waves of this many. The first wave walks from the last inner tile, the second
  // from the first, and so on.
  unsigned wave;
  int groups_per_head = 1;  // Forward's steps name a key head, which this many head groups share.
};

// Normalised results in fp32, of the stages so far or of each split.
struct Partials {
  float* out;    // [splits, tokens, heads, the kernel's value dim]
  float* lse;    // [splits, tokens, heads]
  int64_t rows;  // Tokens x heads.
};

// In 8 bits, a logit is scale * (Q8 . K8 * its key's scale * its row's `unit` + its row's `offset`).
struct alignas(8) RowTerms {
  float unit, offset;
};

struct Quantization {
  const uint16_t* scales;  // [documents, key heads, scales_size]
  const int* documents;    // Each query's row in those.
  const RowTerms* terms;   // [tokens, heads]
  Operand key_scales;      // [keys, key heads, 1], in fp32.
};

struct ForwardArguments {
  Operand q, k, v, out;
  HalfType type;  // Of out.
  int heads, key_heads;
  float* lse;         // [tokens, heads]
  const float* sink;  // [heads], or null.
  float* max_logits;  // [heads], or null.
  Partials partials;
  Schedule schedule;
  // PackGQA: a work tile's rows are 2^`tokens_log2` tokens, at least 16, in each head of a *head pack*.
  int tokens_log2;
  int group, packs;  // The query heads and the head packs of a key head. The last pack may be short.
  LogitScales scales;
  bool capped;
  Quantization quantization;
};

// A query's lse, in base 2, and dlse - rowsum(dout * out).
struct alignas(8) RowStatistics {
  float lse, negated_delta;
};

// The fp32 accumulator of dQ. For each head and each 8 tokens it is [dim / 8, 2, 8 tokens, 4]: column 8 * a + 2 * c + b
// is at [a][b][token][c]. So the 32 floats that a warp adds in one instruction are neighbours.
struct DqAccumulator {
  float* sums;
  int64_t token_groups;
  int dim;

  __host__ __device__ float* at(int head, int token) const {
    return sums + (head * token_groups + unsigned(token) / 8) * (8 * dim) + unsigned(token) % 8 * 4;
  }
};

enum GradientMode { kRound, kStoreFp32, kAddFp32 };

struct BackwardArguments {
  Operand q, k, v, dout;
  Operand dk, dv;  // In fp32, unless `mode` is kRound.
  GradientMode mode;
  const RowStatistics* statistics;  // [heads, tokens]
  int64_t tokens;
  DqAccumulator dq;
  Schedule schedule;
  Walk walk;
  int group;  // The query heads of a key head.
  LogitScales scales;
  float scale;
};

void launch_combine(Partials partials, int splits, int value_dim, const float* sink, RowTensor out, float* lse,
                    cudaStream_t stream);
void launch_preprocess_backward(RowTensor out, RowTensor dout, const float* lse, const float* dlse, int64_t tokens,
                                RowStatistics* statistics, cudaStream_t stream);
void launch_postprocess_backward(DqAccumulator sums, RowTensor dq, int64_t tokens, float scale, cudaStream_t stream);
// `bytes` is contiguous, and INT8 or E4M3.
void launch_quantize_queries(RowTensor q, int64_t tokens, const uint16_t* scales, const int* documents, int key_heads,
                             bool integers, uint8_t* bytes, RowTerms* terms, cudaStream_t stream);

}  // namespace magi::sm80
