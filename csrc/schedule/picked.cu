// Builds a TileSchedule from `indices`: the steps of the mask's own schedule whose key block is listed for their query
// tile, for each mask head. magi/kernels/schedule/picked.py has the whole, and picked_torch.py the reference.
//
//   check_picks    A thread takes one pick, and asserts that it is in range.
//   list_blocks    A thread takes one pick, and notes that its block is in use. The 8-bit scales need that.
//   mark_picks     A thread takes one pick of one query tile, and sets its bit. A repeat sets the same bit.
//   keep_picked    A warp takes one descriptor in one mask head. It walks the mask's runs twice, a lane a tile: to
//                  count the steps whose bit is set, and after reserving that many runs, to write them.
//   sort_picked    A warp takes one descriptor in one mask head. It counts those of its range that have more steps,
//                  which gives its place. Only Hopper's backward asks for that.
//
// A row of bits belongs to the outer side, so the lanes read neighbouring bits, and inverting the lists costs nothing
// more. Where a descriptor's runs lie varies between calls. Their order does not, so neither do the results.
#undef NDEBUG  // Bad picks must fail in a release build too.
#include <cuda_runtime.h>

#include <algorithm>
#include <cassert>

#include "common/error.h"
#include "schedule/launch.h"

namespace magi {
namespace {

constexpr unsigned kAllLanes = 0xffffffff;
constexpr int kThreads = 256, kMostCtas = 1 << 16;

struct Bit {
  unsigned* word;
  unsigned mask;
};

__device__ Bit bit_of(const PickedArguments& arguments, int mask_head, int query_tile, int key_block) {
  const int rows = arguments.by_key ? arguments.blocks : arguments.query_tiles;
  const int row = arguments.by_key ? key_block : query_tile, column = arguments.by_key ? query_tile : key_block;
  return {arguments.bits + (int64_t{mask_head} * rows + row) * arguments.row_words + column / 32, 1u << column % 32};
}

__device__ int64_t thread_in_grid() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }
__device__ int64_t threads_in_grid() { return int64_t{gridDim.x} * blockDim.x; }

__global__ void check_picks(const int* indices, int64_t count, int blocks) {
  bool valid = true;
  for (int64_t index = thread_in_grid(); index < count; index += threads_in_grid())
    valid &= -1 <= indices[index] && indices[index] < blocks;
  // One thread of the CTA reports for all, since each would print a line.
  if (__syncthreads_or(!valid) && threadIdx.x == 0)
    assert(!"magi: each entry of indices must be -1, or the number of a key block");
}

__global__ void list_blocks(const int* indices, int64_t count, int samples, int64_t picks, int blocks, int* listed) {
  for (int64_t index = thread_in_grid(); index < count; index += threads_in_grid()) {
    const int block = indices[index];
    if (block < 0 || block >= blocks) continue;
    // Many threads have the same block, and reading it first spares most of them the store.
    int& own = listed[(samples > 1 ? index / picks % samples : 0) * blocks + block];
    if (!own) own = 1;
  }
}

__global__ void mark_picks(const PickedArguments arguments) {
  const int64_t row_size = int64_t{arguments.mask_heads} * arguments.picks;
  for (int64_t index = thread_in_grid(); index < arguments.query_tiles * row_size; index += threads_in_grid()) {
    const int query_tile = index / row_size;
    const int64_t place = index - query_tile * row_size;
    const int block = arguments.indices[arguments.query_blocks[query_tile] * row_size + place];
    if (block < 0 || block >= arguments.blocks) continue;  // The caller asserts that only -1 gets here.
    const Bit bit = bit_of(arguments, place / arguments.picks, query_tile, block);
    atomicOr(bit.word, bit.mask);
  }
}

// Returns the number of the descriptor's steps that are picked, and writes them to `runs` unless that is null.
__device__ int walk(const PickedArguments& arguments, const TileDescriptor& whole, int mask_head, TileRun* runs) {
  const int lane = threadIdx.x % warpSize;
  int count = 0;
  for (int at = whole.first_run; at < whole.stop_run; ++at) {
    const TileRun run = arguments.whole_runs[at];
    for (int first = run.first; first < run.stop; first += warpSize) {
      const int inner = first + lane;
      bool picked = false;
      if (inner < run.stop) {
        const int query_tile = arguments.by_key ? inner : whole.tile, key_tile = arguments.by_key ? whole.tile : inner;
        const Bit bit = bit_of(arguments, mask_head, query_tile, arguments.key_blocks[key_tile]);
        picked = *bit.word & bit.mask;
      }
      const unsigned lanes = __ballot_sync(kAllLanes, picked);
      if (runs && picked)
        runs[count + __popc(lanes & ((1u << lane) - 1))] = {{whole.tile}, inner, {inner + 1}, run.bitmask};
      count += __popc(lanes);
    }
  }
  return count;
}

__global__ void keep_picked(const PickedArguments arguments) {
  const bool leads = threadIdx.x % warpSize == 0;
  const int64_t total = int64_t{arguments.mask_heads} * arguments.count;
  for (int64_t index = thread_in_grid() / warpSize; index < total; index += threads_in_grid() / warpSize) {
    const int mask_head = index / arguments.count;
    const TileDescriptor whole = arguments.whole_descriptors[index % arguments.count];
    TileDescriptor own = whole;
    own.steps = walk(arguments, whole, mask_head, nullptr);
    own.first_run = __shfl_sync(kAllLanes, leads ? atomicAdd(arguments.runs_in_use, own.steps) : 0, 0);
    own.stop_run = own.first_run + own.steps;
    if (own.steps) walk(arguments, whole, mask_head, arguments.runs + own.first_run);
    if (leads) arguments.descriptors[index] = own;
  }
}

__global__ void sort_picked(const TileDescriptor* descriptors, const int2* ranges, int count, int64_t total,
                            TileDescriptor* sorted) {
  const int lane = threadIdx.x % warpSize;
  for (int64_t index = thread_in_grid() / warpSize; index < total; index += threads_in_grid() / warpSize) {
    const int own = index % count, steps = descriptors[index].steps;
    const auto [first, stop] = ranges[own];
    int before = 0;
#pragma unroll 4
    for (int other = first + lane; other < stop; other += 32)
      before += descriptors[index - own + other].steps + (other < own) > steps;  // Ties keep their order.
    for (int distance = 1; distance < 32; distance *= 2) before += __shfl_xor_sync(kAllLanes, before, distance);
    if (lane == 0) sorted[index - own + first + before] = descriptors[index];
  }
}

void launch(auto kernel, int64_t threads, cudaStream_t stream, const auto&... arguments) {
  if (threads == 0) return;
  cudaLaunchConfig_t config{};
  config.gridDim = unsigned(std::min<int64_t>((threads + kThreads - 1) / kThreads, kMostCtas));
  config.blockDim = kThreads, config.stream = stream;
  check(cudaLaunchKernelEx(&config, kernel, arguments...), "launch a pass over the picks");
}

}  // namespace

void launch_build_picked(const PickedArguments& arguments, cudaStream_t stream) {
  launch(mark_picks, int64_t{arguments.query_tiles} * arguments.mask_heads * arguments.picks, stream, arguments);
  launch(keep_picked, int64_t{arguments.count} * arguments.mask_heads * 32, stream, arguments);
}

void launch_sort_picked(const TileDescriptor* descriptors, const int2* ranges, int mask_heads, int count,
                        TileDescriptor* sorted, cudaStream_t stream) {
  const int64_t total = int64_t{mask_heads} * count;
  launch(sort_picked, total * 32, stream, descriptors, ranges, count, total, sorted);
}

void launch_check_picks(const int* indices, int64_t count, int blocks, cudaStream_t stream) {
  launch(check_picks, count, stream, indices, count, blocks);
}

void launch_list_blocks(const int* indices, int64_t rows, int samples, int64_t picks, int blocks, int* listed,
                        cudaStream_t stream) {
  const int64_t count = rows * samples * picks;
  if (blocks) check(cudaMemsetAsync(listed, 0, sizeof(int) * samples * blocks, stream), "clear the list of blocks");
  launch(list_blocks, count, stream, indices, count, samples, picks, blocks, listed);
}

}  // namespace magi
