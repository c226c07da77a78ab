// The kernels that build a TileSchedule on the device, and the functions that launch them.
#pragma once

#include <cuda_runtime_api.h>

#include <span>

#include "schedule/tile_schedule.h"

namespace magi {

// The pairs of a rectangle with lo <= k - q <= hi.
struct Slice {
  int q0, q1, k0, k1, lo, hi;
};

// A tile with both visible and hidden pairs: its outer and inner rows, its slices in `members`, and where its bits go.
struct PartialTile {
  int outer_start, outer_stop, inner_start, inner_stop, first_member, stop_member, bitmask;
};

void launch_expand_bitmasks(std::span<const PartialTile> tiles, const int* members, const Slice* slices, bool by_key,
                            BitmaskRows* bitmasks, cudaStream_t stream);

// The queries or the keys of a Varlen.
struct VarlenSide {
  const int* cu_seqlens;  // [sequences + 1]
  int length;             // Of the tensor. Rows past the last sequence are padding.
  int before, after;      // How far a row reaches into the other side, from its sequence's bottom-right diagonal.
  int tile;               // Rows of a tile.
  int capacity;           // The most tiles that there can be.
  int* edges;             // [capacity + 1]
  SharedRow* shared_rows;
  int* shared_count;
};

// See varlen.cu. The pairs are of the outer and the inner side.
struct Zone {
  int start[2], first_tile[2];
  int bucket, offset;  // Its descriptors start at `offset` in that bucket.
};

constexpr int kBuckets = 256;

struct VarlenScratch {
  int runs, bitmasks;  // Entries handed out so far.
  int bucket_starts[kBuckets];
};

struct VarlenArguments {
  VarlenSide sides[2];  // The outer one, then the inner one.
  int sequences;
  int short_limit;  // Sequences with at most this many queries and keys share tiles. With 0, none do.
  bool by_key;
  Counts* counts;
  TileDescriptor* descriptors;
  TileRun* runs;
  BitmaskRows* bitmasks;
  VarlenScratch* scratch;
  Zone* zones;  // [2 * sequences + 3]
};

void launch_build_varlen(const VarlenArguments& arguments, cudaStream_t stream);

// See picked.cu.
struct PickedArguments {
  const int* indices;                    // [query blocks, mask_heads, picks]
  const int *query_blocks, *key_blocks;  // Of each tile.
  int mask_heads, picks, query_tiles;
  int blocks;  // Of keys.
  bool by_key;
  const TileDescriptor* whole_descriptors;  // [count]: the mask's own schedule.
  const TileRun* whole_runs;
  int count;
  TileDescriptor* descriptors;  // [mask_heads, count]
  TileRun* runs;
  int* runs_in_use;  // Starts as 0.
  unsigned* bits;    // Zeros, [mask_heads, query tiles, key blocks] or, if `by_key`, the last two swapped.
  int row_words;     // Of the last.
};

void launch_build_picked(const PickedArguments& arguments, cudaStream_t stream);

// Sorts each range of each mask head's `count` descriptors, the most steps first. `ranges` has the first and the stop
// of each descriptor's own.
void launch_sort_picked(const TileDescriptor* descriptors, const int2* ranges, int mask_heads, int count,
                        TileDescriptor* sorted, cudaStream_t stream);

// Fails an assert unless each of the `count` picks is -1 or below `blocks`.
void launch_check_picks(const int* indices, int64_t count, int blocks, cudaStream_t stream);

// `indices` is [rows, samples, picks]. Fills `listed`, [samples, blocks], with 1 where a sample picks a block, else 0.
void launch_list_blocks(const int* indices, int64_t rows, int samples, int64_t picks, int blocks, int* listed,
                        cudaStream_t stream);

}  // namespace magi
