// Merges the results of a query tile's pieces, in their order.
#include "attention/packs.cuh"
#include "common/error.h"

namespace magi {
namespace {

// A block takes 8 columns of a tile, and its threads the same rows as forward's consumers.
__global__ __launch_bounds__(kConsumers) void join(const Joint* joints, int count, Packing packing, Results results,
                                                   Rows out, int value_dim) {
  constexpr int kAhead = 16;
  const Joint joint = joints[blockIdx.x % count];
  const int pack = blockIdx.x / count, chunk = blockIdx.y;
  const Band band = Band::of(packing, Pack::at(packing, pack), joint.start, joint.rows, threadIdx.x / 32);
  if (band.empty()) return;

  float lse[2] = {-INFINITY, -INFINITY};
  float2 sums[2] = {};
  const auto add = [&](int half, float piece_lse, float x, float y) {
    const Merge merge(lse[half], piece_lse);
    lse[half] = merge.lse;
    sums[half] = {sums[half].x * merge.first + x * merge.second, sums[half].y * merge.first + y * merge.second};
  };
  for (int first = joint.first; first < joint.stop; first += kAhead) {
    float4 values[kAhead], lses[kAhead];
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      const float4* const piece = place_at(results, value_dim, pack, min(first + i, joint.stop - 1)) + threadIdx.x;
      values[i] = piece[chunk * kConsumers], lses[i] = piece[value_dim / 8 * kConsumers];
    }
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      if (first + i >= joint.stop) break;
      add(0, lses[i].x, values[i].x, values[i].y), add(1, lses[i].y, values[i].z, values[i].w);
    }
  }

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    add(half, band.sink(results), 0, 0);
    const int64_t at = band.token(half) * out.row_stride + band.span.head * out.head_stride + chunk * 8;
    const uint32_t pair = magi::pack(out.type, sums[half].x, sums[half].y);
    if (band.has(half)) static_cast<uint32_t*>(out.data)[at / 2 + lane() % 4] = pair;
  }
  if (chunk == 0) band.store_lse(packing, results, lse);
}

}  // namespace

void launch_join(const Joint* joints, int count, const Packing& packing, const Results& results, Rows out, int key_dim,
                 cudaStream_t stream) {
  const dim3 grid(count * (packing.heads / packing.group * packing.packs), out.columns / 8);
  join<<<grid, kConsumers, 0, stream>>>(joints, count, packing, results, out, value_dim(key_dim));
  check(cudaGetLastError(), "launch the merging of pieces");
}

}  // namespace magi
