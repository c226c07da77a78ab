// What the kernels take, and the functions that launch them.
#pragma once

#include <cuda_runtime_api.h>

#include <functional>
#include <span>

#include "quantize/launch.h"
#include "schedule/tile_schedule.h"
#include "sm90/tensor_map.h"
#include "sm90/tuning.h"

namespace magi {

// A TileSchedule, and how a launch shares it out. Each descriptor runs once for each *head group*: a head, or some
// heads that go together. That is one *work tile*. Head groups are taken a *section* at a time, and a section runs
// through the descriptors in order, so that what it reads stays in L2.
struct TileScheduler {
  const TileDescriptor* descriptors;  // [mask heads, capacity]
  const Counts* counts;
  const TileRun* runs;
  const int* inner_edges;
  const BitmaskRows* bitmasks;
  unsigned* counter;  // Counts the calls of next_work_tile. It is 0 between launches.
  int capacity, head_groups, groups_per_mask_head, section;

  // If true, a work tile may wait for earlier ones. None may then be preassigned to a CTA that has yet to start.
  bool ordered = false;

  // Set at launch. The first `preassigned` of the clusters start with the work tile of their own number.
  int clusters = 0, preassigned = 0;
  bool first_from_counter = false;  // If true, CTAs fetch their first work tile from the counter instead.
};

// Split-KV: a query tile whose splits have left partial results in the slots from `first` to `stop`.
struct alignas(16) CombineEntry {
  int start, rows, first, stop;
};

struct KernelKind {
  HalfType type;
  int key_dim;
  bool capped;
};

struct RescaleThreshold {
  float scores;     // kRescaleThreshold in the scores' own units.
  float per_logit;  // The inverse of LogitScales::log2.
  // A row tracks its exact maximum while that is at most this: just below 0 for `max_logits`, and otherwise -inf.
  float exact_up_to;
};

// See pack_gqa.cuh. A head pack is the query heads that share a work tile.
struct PackGqa {
  int heads, group;  // Query heads in all, and of a key head.
  int tokens_log2;   // From 4, so that a warp has one head, to 7.
  int packs;         // Head packs of one key head. The last may be short.
};

// What forward writes beside O. A partial result is one tile in register order: a float4 for each consumer thread and
// each 8 columns, and one more with the lse of the thread's two rows.
struct ForwardOutputs {
  float* lse;         // [tokens, heads]
  const float* sink;  // [heads], or null.
  float4* partials;   // [head packs, partial_slots, a partial result]: of earlier stages, or of split-KV.
  int partial_slots;
};

// In 8 bits, the tensor maps of K and V count pairs of bytes, and V has each key tile transposed:
// [tiles x dim, heads, a tile's keys].
struct Quantization {
  const uint16_t* scales;    // [documents, key heads, scales_size]
  const int* documents;      // Each query's row in those.
  const float* tile_scales;  // [key tiles, key heads]
  int key_heads;
  bool integers;  // Whether k is in INT8, or in E4M3 like v.
  HalfType type;  // Of q and out.
};

struct ForwardArguments {
  CUtensorMap q, k, v, out;
  TileScheduler schedule;
  PackGqa pack_gqa;
  ForwardOutputs outputs;
  float* max_logits;  // [heads], or null.
  int cluster;        // 1 or 2 CTAs, which take neighbouring head packs and share their loads of K and V.
  LogitScales scales;
  RescaleThreshold threshold;
  Quantization quantization;
};

// A query tile's lse, in base 2, and rowsum(dout * out) - dlse. Row 16 * i + 8 * (j / 2) + 2 * lane + j % 2 is
// at [i][lane][j], so that a thread reads four of its own at once.
struct alignas(16) RowStatistics {
  float lse[kBackwardQueries / 16][4][4], delta[kBackwardQueries / 16][4][4];
};

// The states of a tile of the dQ accumulator, which the first CTA to reach it zeroes.
constexpr int kUntouched = 0, kZeroing = 1, kZeroed = 2;

struct BackwardArguments {
  CUtensorMap q, k, v, dout, dk, dv;
  TileScheduler schedule;
  const RowStatistics* statistics;  // [heads, query tiles]
  float* dq_accum;                  // [heads, query tiles, a tile in fragment order]
  int* dq_states;                   // [heads, query tiles]
  // fp32 accumulators, [accum_keys, key heads, dim]. They replace the maps dk and dv for that many keys, from
  // `first_accum_key` on.
  float *dk_accum, *dv_accum;
  int first_accum_key, accum_keys;
  int accumulates;  // Whether several work tiles add to the same keys there.
  // If deterministic: the semaphores that fix the order of the additions. They start at 0.
  int* dq_semaphores;   // [heads, query tiles]: the key tile that has added last, plus 1.
  int* dkv_semaphores;  // [key tiles, key heads, warps]: how many splits have added.
  int key_heads, group, query_tiles, key_dim, value_dim;
  int splits;     // Head groups that share a key head.
  bool in_waves;  // Work tiles walk their query tiles from the last. If set, every second wave walks from the first.
  int heads_per_tile;  // A work tile takes each query tile in this many heads, 1 or all its own, before the next.
  // If not 0, the runs are that many lists of single steps, which work tiles take in that order: see dq_order.h. Head
  // group n has list n, or the last.
  int lists, list_steps;
  LogitScales scales;
  float scale;
};

// What the passes before and after the backward kernel share with it.
struct BackwardScratch {
  const int* edges;
  int tiles, key_dim;
  float* dq_accum;
  RowStatistics* statistics;
  int* dq_states;
};

// A row's gradient of its head's sink is written to `dsink`, [tokens, heads].
struct SinkArguments {
  const float* sink;
  float* dsink;
};

// A persistent kernel starts on `stream` without `sm_margin` of the `sms` SMs, which are left to transfers. They join
// in once `margin_stream` has done what is queued on it, and `stream` waits for them. `launched`, if given, is called
// right behind the first launch, and may queue more on `margin_stream`.
struct Launch {
  KernelKind kind;
  cudaStream_t stream, margin_stream;
  int device, sms, sm_margin;
  std::function<void()> launched;
};

void launch_16bit_forward(const ForwardArguments& arguments, const Launch& launch);
void launch_8bit_forward(const ForwardArguments& arguments, const Launch& launch);
void launch_combine(const CombineEntry* combine_list, int count, const PackGqa& pack_gqa, const ForwardOutputs& outputs,
                    RowTensor out, int key_dim, cudaStream_t stream);

// For key dims up to 128, and above.
void launch_small_dim_backward(const BackwardArguments& arguments, const Launch& launch);
void launch_large_dim_backward(const BackwardArguments& arguments, const Launch& launch);

void launch_preprocess_backward(const BackwardScratch& arguments, RowTensor out, RowTensor dout, const float* lse,
                                const float* dlse, SinkArguments sinks, cudaStream_t stream);
void launch_postprocess_backward(const BackwardScratch& arguments, RowTensor dq, float scale, cudaStream_t stream);
// `count` is a multiple of 4.
void launch_zero(void* words, int64_t count, cudaStream_t stream);
// `accum` holds that many keys of dK and then of dV, from `first` on. All are contiguous.
void launch_round(const float* accum, RowTensor dk, RowTensor dv, int64_t first, int64_t keys, cudaStream_t stream);

// The first `*count` of `capacity` rows are in use.
struct SharedRows {
  const SharedRow* rows;
  const int* count;
  int capacity;
};

struct RedoInputs {
  RowTensor q, k, v;
  const float* sink;  // Forward only: [heads], or null.
  LogitScales scales;
  bool capped;
};

struct RedoGradients {
  RowTensor dout, dk, dv;
  bool fp32;  // Whether dk and dv are.
  BackwardScratch scratch;
  float scale;
};

void launch_redo_forward(const RedoInputs& inputs, SharedRows queries, RowTensor out, const float* lse,
                         cudaStream_t stream);
void launch_redo_backward(const RedoInputs& inputs, SharedRows queries, SharedRows keys, const RedoGradients& gradients,
                          cudaStream_t stream);

void launch_tile_keys(KeyBytes by_key, KeyBytes by_tile, const int* edges, int tiles, int heads, int dim,
                      cudaStream_t stream);
void launch_quantize_tiles(Keys keys, const uint16_t* scales, const bool* is_short, KeyBytes by_tile, const int* edges,
                           int tiles, cudaStream_t stream);

}  // namespace magi
