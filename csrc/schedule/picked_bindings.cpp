// What magi/kernels/picks.py and schedule/picked.py call. They have checked the tensors and allocated the results.
#include <stdexcept>

#include "common/tensors.h"
#include "schedule/launch.h"

namespace magi {
namespace {

// `scratch` is zeros: a word that counts the runs, and then the bits.
void build_picked(Tensor indices, Tensor query_blocks, Tensor key_blocks, int blocks, bool by_key,
                  Tensor whole_descriptors, Tensor whole_runs, Tensor descriptors, Tensor runs, Tensor scratch) {
  const StreamScope scope(scratch);
  const int mask_heads = indices.size(1), query_tiles = query_blocks.numel();
  const int rows = by_key ? blocks : query_tiles, row_words = ((by_key ? query_tiles : blocks) + 31) / 32;
  if (scratch.numel() <= int64_t{mask_heads} * rows * row_words)
    throw std::runtime_error("the builder's scratch is too small");
  launch_build_picked({.indices = data<int>(indices),
                       .query_blocks = data<int>(query_blocks),
                       .key_blocks = data<int>(key_blocks),
                       .mask_heads = mask_heads,
                       .picks = int(indices.size(2)),
                       .query_tiles = query_tiles,
                       .blocks = blocks,
                       .by_key = by_key,
                       .whole_descriptors = data<TileDescriptor>(whole_descriptors),
                       .whole_runs = data<TileRun>(whole_runs),
                       .count = int(whole_descriptors.size(1)),
                       .descriptors = data<TileDescriptor>(descriptors),
                       .runs = data<TileRun>(runs),
                       .runs_in_use = data<int>(scratch),
                       .bits = data<unsigned>(scratch) + 1,
                       .row_words = row_words},
                      scope.stream);
}

void sort_picked(Tensor descriptors, Tensor ranges, Tensor sorted) {
  const StreamScope scope(sorted);
  launch_sort_picked(data<TileDescriptor>(descriptors), data<int2>(ranges), descriptors.size(0), descriptors.size(1),
                     data<TileDescriptor>(sorted), scope.stream);
}

void check_picks(Tensor indices, int blocks) {
  const StreamScope scope(indices);
  launch_check_picks(data<int>(indices), indices.numel(), blocks, scope.stream);
}

void list_blocks(Tensor indices, Tensor listed) {
  const StreamScope scope(listed);
  const int samples = listed.size(0);
  launch_list_blocks(data<int>(indices), indices.size(0), samples, indices.size(1) / samples * indices.size(2),
                     listed.size(1), data<int>(listed), scope.stream);
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(check_picks, check_picks)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(list_blocks, list_blocks)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(build_picked, build_picked)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(sort_picked, sort_picked)

}  // namespace magi
