// The forward kernel for picks by token, on a shared latent. wide/forward_consumers.cuh has the formulas, the
// consumers, and the slots with their barriers. This file fills the slots.
//
// The kernel is persistent. A work tile's rows are up to 64 heads of one token, and a step takes 64 keys of its list.
//
// Warps
//   0-3    Producers. Each gathers 16 of a step's keys with cp.async. The first also fetches the work tiles, and loads
//          their Q by TMA. They meet at a named barrier before each work tile.
//   4-11   The two consumer warpgroups.
#include "sm90/gather/work.cuh"
#include "sm90/wide/forward_consumers.cuh"

namespace magi::gather {
namespace {

static_assert(kHeads == kWideRows && kKeys == kWideRows && kValueDim == kWideValueDim);
constexpr int kProducersBarrier = 3;

// A list has only visible keys, so a step hides only the columns past its end.
struct ListEnd {
  const int keys;

  MAGI_DEVICE ListEnd(const GatherForward&, int keys_left, unsigned) : keys(uniform(keys_left)) { fence_gathered(); }
  MAGI_DEVICE bool partial() const { return keys < kKeys; }
  MAGI_DEVICE uint2 fill() const { return {columns_below(keys), columns_below(keys)}; }
};

template <typename L>
struct GatherVariant : L {
  using Arguments = GatherForward;
  using Tile = int;  // The keys that are left in the list.
  using Mask = ListEnd;
  using Producer = TokenTile[2];  // The current work tile and the next.
};

MAGI_DEVICE WideWork describe(const GatherForward& arguments, const TokenTile& tile) {
  const int64_t first_warp =
      (int64_t{tile.token} * arguments.schedule.head_groups + tile.number) * arguments.partial_warps;
  return {.start = tile.token,
          .rows = 1,
          .first_head = tile.first_head,
          .heads = tile.heads,
          // Without keys it takes one step over none, so the consumers need no special case.
          .steps = tile.count < 0 ? 0 : max(tile.steps(), 1),
          .flags = tile.flags,
          .partial = arguments.partials + first_warp / 4 * kWidePartialVectors + first_warp % 4 * 32};
}

// Every thread arrives at `full` once its copies are done, and the first once more, for what it has written itself.
template <typename V>
MAGI_DEVICE void gather_tiles(const GatherForward& arguments, WideForwardStorage<V>& shared, unsigned warp) {
  WideSlot pipeline;
  const auto free_slot = [&] {
    const auto [slot, parity] = pipeline.advance();
    shared.empty[slot].wait(parity ^ 1);
    return slot;
  };
  const int64_t row_stride = arguments.lists.k.row_stride;

  for (unsigned number = 0;; ++number) {
    sync_warpgroup(kProducersBarrier);
    const TokenTile& tile = shared.producer[number % 2];
    const int count = uniform(tile.count);
    int key = tile.key(16 * warp + opaque_lane() % 16);

    const int q_slot = free_slot();
    if (warp == 0 && elect_one()) {
      shared.works[number % kWideWorks] = describe(arguments, tile);
      shared.full[q_slot].arrive_expecting(count > 0 ? sizeof(shared.keys(0)) : 0);
      const RowRange rows = tile.rows();
#pragma unroll 1
      for (int box = 0; count > 0 && box < V::kKeyDim / kBoxColumns; ++box)
        stream_box(shared.keys(q_slot).boxes[box], arguments.q, rows, box, shared.full[q_slot]);
    }
    __syncwarp();
    arrive_after_copies(shared.full[q_slot]);
    if (count < 0) return wait_for_copies();
    // The next slot is about a step from being free, which hides this chain of slow loads.
    if (warp == 0) fetch_tile(shared.producer[(number + 1) % 2], arguments.schedule, arguments.lists, false);

#pragma unroll 1
    for (int column = 0; column < max(count, 1); column += kKeys) {
      // Loads return in order, so behind the copies this one would keep the next step's from starting.
      const int next_key = tile.key(column + kKeys + 16 * warp + opaque_lane() % 16);
      const WarpKeys keys(key);
      const int slot = free_slot();
      keys.gather<V::kKeyDim / kBoxColumns>(shared.keys(slot), 16 * warp, 0, tile.k, row_stride);
      arrive_after_copies(shared.full[slot]);
      if (warp == 0 && elect_one()) {
        shared.tiles[slot] = count - column;
        shared.full[slot].arrive();
      }
      __syncwarp();
      key = next_key;
    }
  }
}

template <typename V>
__global__ __launch_bounds__(kThreads, 1) void forward(const __grid_constant__ GatherForward arguments) {
  auto& shared = shared_memory<WideForwardStorage<V>>();
  if (threadIdx.x == 32) shared.init(1, kWarpgroup + 1), fence_barrier_init(), prefetch_tensor_maps(arguments.q);
  pdl_wait();
  const unsigned warp = uniform(threadIdx.x / 32);
  if (warp == 0) fetch_tile(shared.producer[0], arguments.schedule, arguments.lists, true);
  __syncthreads();

  run_wide_forward(arguments, shared, warp, [&] { gather_tiles(arguments, shared, warp); });
}

}  // namespace

void launch_forward(const GatherForward& arguments, const Launch& launch) {
  with_latent(launch.kind, [&]<typename L>(L) {
    using V = GatherVariant<L>;
    launch_persistent<WideForwardStorage<V>, forward<V>>(arguments, 1, launch);
  });
}

}  // namespace magi::gather
