// How a CTA fetches a token's work tile, and gathers the rows of k that its list names.
#pragma once

#include "sm90/gather/launch.h"
#include "sm90/persistent.cuh"
#include "sm90/tma.cuh"

namespace magi::gather {

template <HalfType kOwnType, int kOwnKeyDim>
struct Latent {
  static constexpr HalfType kType = kOwnType;
  static constexpr int kKeyDim = kOwnKeyDim;
};

// Calls `start` with the variant of this kind.
template <typename Start>
void with_latent(const KernelKind& kind, Start start) {
  const auto typed = [&]<HalfType kType> {
    kind.key_dim == kValueDim ? start(Latent<kType, kValueDim>{}) : start(Latent<kType, kValueDim + kBoxColumns>{});
  };
  kind.type == kBf16 ? typed.template operator()<kBf16>() : typed.template operator()<kFp16>();
}

// A work tile. One warp fetches it, and writes it to shared memory for the others.
struct alignas(16) TokenTile {
  const int* list;
  const uint16_t* k;  // Row 0 of its key head.
  int count;          // Of keys in the list, or -1 if the CTA has no more work.
  int flags;          // kResume and kFinal.
  int token, first_head, heads, key_head;
  int number;  // Among the work tiles of its token.

  MAGI_DEVICE int steps() const { return (count + kKeys - 1) / kKeys; }
  MAGI_DEVICE RowRange rows() const { return {first_head, heads, token}; }

  // The row of k at this place in the list, or -1 past its end.
  MAGI_DEVICE int key(int column) const { return column < count ? __ldcs(list + column) : -1; }
};

// One warp fetches the next work tile that has something to do. Like `next_work_tile`, that counts once for each work
// tile and once more for each CTA, and so leaves the counter at 0. The counter goes through all tokens of one head
// group before the next, so that CTAs share keys in L2.
MAGI_DEVICE void fetch_tile(TokenTile& tile, const TileScheduler& schedule, const KeyLists& lists, bool first) {
  const unsigned total = schedule.capacity * schedule.head_groups;
  for (bool from_counter = !first || schedule.first_from_counter;; from_counter = true) {
    unsigned index = blockIdx.x;
    if (from_counter && lane() == 0)
      index = schedule.preassigned + atomicInc(schedule.counter, total + schedule.clusters - schedule.preassigned - 1);
    index = uniform(index);
    if (index >= total) {
      if (elect_one()) tile.count = -1;
      break;
    }

    const unsigned part = index % lists.tiles_per_group, rest = index / lists.tiles_per_group;
    const unsigned token = rest % lists.tokens, group = rest / lists.tokens;
    const unsigned list = token * lists.mask_heads + group / lists.groups_per_mask_head;
    const int flags = lists.flags ? __ldcg(lists.flags + lists.first_token + token) : kFinal;
    const int count = __ldcg(lists.counts + list);
    if (uniform(flags < 0 || (flags == kResume && count == 0))) continue;

    const unsigned key_head = group / lists.groups_per_key_head;
    if (elect_one()) {
      tile = {.list = lists.keys + int64_t{list} * lists.columns,
              .k = static_cast<const uint16_t*>(lists.k.data) + key_head * lists.k.head_stride,
              .count = count,
              .flags = flags,
              .token = int(lists.first_token + token),
              .first_head = int(group * lists.group_heads + part * kHeads),
              .heads = min(kHeads, int(lists.group_heads - part * kHeads)),
              .key_head = int(key_head),
              .number = int(group * lists.tiles_per_group + part)};
    }
    break;
  }
  __syncwarp();
}

// Loads one box of a work tile's Q or dO. Nothing reads it again, so it should leave L2 before any key does.
MAGI_DEVICE void stream_box(void* box, const CUtensorMap& map, RowRange range, int number, Mbarrier& barrier) {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%3, %4, %5, %6, %7}], [%2], %8;" ::"r"(shared_address(box)),
      "l"(&map), "r"(shared_address(&barrier)), MAGI_TILE_COORDINATES(range, 0, number), "l"(policy)
      : "memory");
}

// The 16 keys that a warp gathers. Eight lanes copy one key's 128 bytes of a box, so a lane has four of the keys.
struct WarpKeys {
  int keys[4];

  // Lane i names the key of row i % 16, and -1 gives zeros.
  MAGI_DEVICE explicit WarpKeys(int own_key) {
    const unsigned own_lane = opaque_lane();
#pragma unroll
    for (int pass = 0; pass < 4; ++pass) keys[pass] = __shfl_sync(kAllLanes, own_key, 4 * pass + own_lane / 8);
  }

  // Starts to copy them into the tile's rows from `row` on: `kBoxes` of their boxes, from `first_box` on.
  template <int kBoxes, int kColumns>
  MAGI_DEVICE void gather(SmemTile<kKeys, kColumns>& tile, int row, int first_box, const uint16_t* k,
                          int64_t row_stride) const {
    const unsigned own_lane = opaque_lane(), chunk = own_lane % 8;
#pragma unroll
    for (int pass = 0; pass < 4; ++pass) {
      const unsigned within = 4 * pass + own_lane / 8;
      const int key = keys[pass];
      const uint16_t* const source = k + unsigned(max(key, 0)) * row_stride + first_box * kBoxColumns + 8 * chunk;
      const uint32_t target = shared_address(tile.boxes[first_box]) + (row + within) * 128 + (chunk ^ within % 8) * 16;
#pragma unroll
      for (int box = 0; box < kBoxes; ++box) {
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target + box * tile.kBoxBytes),
                     "l"(source + box * kBoxColumns), "r"(key < 0 ? 0 : 16)
                     : "memory");
      }
    }
  }
};

// This thread's arrival, once the copies that it has started are done.
MAGI_DEVICE void arrive_after_copies(Mbarrier& barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(&barrier)) : "memory");
}

MAGI_DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Comes between the wait for gathered rows and the GEMM that reads them.
MAGI_DEVICE void fence_gathered() {
  if (kFenceGatheredRows) fence_async();
}

}  // namespace magi::gather
