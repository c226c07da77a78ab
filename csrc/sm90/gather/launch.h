// What the kernels for picks by token take, and the functions that launch them.
#pragma once

#include "sm90/gather/tuning.h"
#include "sm90/wide/launch.h"

namespace magi::gather {

// The key lists of some neighbouring tokens (see schedule/key_lists.cu), and how the heads share them. A *head group*
// is the heads that have one key head and one list. A work tile is up to kHeads of a head group, for one token.
struct KeyLists {
  const int* keys;    // [tokens, mask_heads, columns]: rows of k.
  const int* counts;  // [tokens, mask_heads]
  int tokens, mask_heads, columns;
  int first_token;  // Its row of q.
  // For each row of q: kResume if an earlier stage has left a partial result, and kFinal if this one gives the final
  // result; or -1 if this stage has nothing to do with it. Null means kFinal for all.
  const int* flags;
  int heads, group_heads, tiles_per_group, groups_per_key_head, groups_per_mask_head;
  RowTensor k;
};

// In both kernels' arguments, a tensor map's rows are heads and its heads are tokens. Of the `schedule` only the
// counter is used, with the tokens as its capacity.

struct GatherForward {
  CUtensorMap q;
  TileScheduler schedule;
  KeyLists lists;
  WideConsumerArguments consumers;
  // Of each work tile, by token. Where a work tile has rows for only one or two warps, four or two share one.
  float4* partials;
  int partial_warps;
};

void launch_forward(const GatherForward& arguments, const Launch& launch);

struct GatherBackward {
  CUtensorMap q, out, dout, dq;
  TileScheduler schedule;
  KeyLists lists;
  RowTensor out_rows, dout_rows;
  const float *lse, *dlse;  // [tokens, heads]. dlse may be null.
  SinkArguments sinks;
  float* partial;        // Of dQ times the gain: [tokens, heads, dim].
  float* dk_sums;        // [keys, key heads, dim], with the columns in the order that `launch_finish_dk` undoes.
  unsigned* steps_done;  // By all CTAs. If it is not null, they sweep the keys together: see `first_column`.
  float scale, scale_log2;
  float gain_log2, inverse_gain;  // See backward.cuh.
};

void launch_backward(const GatherBackward& arguments, const Launch& launch);

// Puts the columns of `count` sums in their true order: in place or, if `rounded` is not null, there and in `type`.
void launch_finish_dk(float* sums, int64_t count, void* rounded, HalfType type, cudaStream_t stream);

}  // namespace magi::gather
