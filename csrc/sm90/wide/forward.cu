// The forward kernel for head dims above 256, on a TileSchedule. forward_consumers.cuh has the formulas, the consumers,
// and the slots with their barriers. This file fills the slots.
//
// The kernel is persistent. The two CTAs of a cluster take the same tokens in neighbouring head packs of one key head.
//
// Warps
//   0      Producer. Loads Q, K and V by TMA. In a cluster each CTA loads half of K and V and multicasts it.
//   1      Scheduler. One thread fetches the next work tile, describes it, and brings its Q into L2.
//   2, 3   Idle.
//   4-11   The two consumer warpgroups.
//
// Barriers in WideSchedulerStorage   means                                       arrives             waits
//   work_written                     `works` and `keys` have a new entry         scheduler           producer
//   work_ending                      the work tile's last keys are next to load  producer            scheduler
//   next_work_tile_full              the cluster's next work tile is known       CTA 0's scheduler   CTA 1's scheduler
#include "sm90/persistent.cuh"
#include "sm90/wide/boxes.cuh"
#include "sm90/wide/forward_consumers.cuh"

namespace magi {
namespace {

// Entries in the ring of messages between a cluster's schedulers. Neither is ever that far ahead of the other.
constexpr int kMessages = 8;

struct WideSchedulerStorage {
  // A work tile's key tiles are those of the schedule's runs from `first_run` on, less the first `skip`.
  struct {
    int first_run, skip, head;
  } keys[kWideWorks];
  int next_work_tiles[kMessages];
  int handshake;  // The other CTA's producer writes it, and nobody reads it: see `load_queries`.
  Mbarrier work_written, work_ending, next_work_tile_full[kMessages];
};

// The index of a key tile's bitmask, or a negative number if it has none, and its number of keys.
struct alignas(8) ScheduledTile {
  int bitmask, keys;
};

// A bitmask has an entry for each 16 tokens, which all heads of a head pack share. Rows past the query tile's end read
// other bits, but their results are never stored.
struct ScheduledMask {
  const int tokens_log2, bitmask, keys;
  uint2 bits;

  MAGI_DEVICE ScheduledMask(const WideForwardArguments& arguments, ScheduledTile tile, unsigned thread)
      : tokens_log2(arguments.consumers.tokens_log2), bitmask(uniform(tile.bitmask)), keys(uniform(tile.keys)) {
    const unsigned place = thread & ((tokens_log2 < 4 ? 4 : 2) << tokens_log2) - 1;
    if (bitmask >= 0) bits = __ldg(&arguments.schedule.bitmasks[bitmask + place / 32].lanes[place % 32]);
  }

  MAGI_DEVICE bool partial() const { return bitmask >= 0 || keys < kWideRows; }

  MAGI_DEVICE uint2 fill() {
    if (bitmask < 0) bits.x = bits.y = columns_below(keys);
    if (tokens_log2 < 4) bits.y = bits.x;  // A thread's two rows are then one token.
    return bits;
  }
};

template <HalfType kOwnType, int kOwnKeyDim>
struct WideVariant {
  static constexpr HalfType kType = kOwnType;
  static constexpr int kKeyDim = kOwnKeyDim;
  using Arguments = WideForwardArguments;
  using Tile = ScheduledTile;
  using Mask = ScheduledMask;
  using Producer = WideSchedulerStorage;
};

// CTA 0 of a cluster fetches each work tile, and sends its index to CTA 1.
template <typename V>
MAGI_DEVICE void schedule_work(const WideForwardArguments& arguments, WideForwardStorage<V>& shared) {
  const TileScheduler& schedule = arguments.schedule;
  WideSchedulerStorage& own = shared.producer;
  const bool paired = arguments.consumers.cluster > 1;
  const auto fetch_work_tile = [&](unsigned count) {
    const unsigned asked = count - !schedule.first_from_counter, message = asked % kMessages;
    Mbarrier& received = own.next_work_tile_full[message];
    if (cluster_rank() == 0) {
      const int index = next_work_tile(schedule);
      if (paired) send_word(1, &own.next_work_tiles[message], index, received);
      return index;
    }
    received.arrive_expecting(sizeof(int));
    received.wait(asked / kMessages & 1);
    return own.next_work_tiles[message];
  };

  unsigned count = 0;
  for (int index = schedule.first_from_counter ? fetch_work_tile(0) : blockIdx.x >> paired;
       index < work_tile_count(schedule); index = fetch_work_tile(++count)) {
    const auto [descriptor, head_group, _] = work_tile_at(schedule, index);
    const unsigned pack = (head_group << paired) + cluster_rank();
    WideWork& work = shared.works[count % kWideWorks];
    work = WideWork::of(arguments.packs, arguments.consumers.tokens_log2, pack, descriptor.start, descriptor.rows,
                        descriptor.tile);
    // Rows that see nothing take one step over zero keys, so the consumers need no special case.
    work.steps = max(descriptor.steps, 1), work.flags = descriptor.flags;
    own.keys[count % kWideWorks] = {descriptor.steps ? descriptor.first_run : -1,
                                    descriptor.steps ? descriptor.skip : 0, int(pack / arguments.packs.packs)};
    own.work_written.arrive();

    if (descriptor.steps) prefetch_line(schedule.runs + descriptor.first_run);
    tma_prefetch(shared.keys(0), arguments.q, {work.start, work.rows, work.first_head});
    own.work_ending.wait(count & 1);
    if (work.flags & kResume) bulk_prefetch(work.partial, kWidePartialVectors * sizeof(float4));
  }
  shared.works[count % kWideWorks].steps = 0;
  own.work_written.arrive();
}

// Fills each slot with Q or K. Behind that it loads a separate V into the slot before, whose keys are `pending`. The
// whole warp runs this, so that its state fits the uniform registers.
template <typename V>
MAGI_DEVICE void load_tiles(const WideForwardArguments& arguments, WideForwardStorage<V>& shared) {
  const TileScheduler& schedule = arguments.schedule;
  WideSlot pipeline;
  constexpr int kKeyBoxes = V::kKeyDim / kBoxColumns;
  // If `paired`, the CTAs of the cluster each load every second box for both.
  const auto load = [&](int slot, int boxes, const CUtensorMap& map, RowRange range, Mbarrier& full, bool paired,
                        int more_bytes = 0) {
    if (!elect_one()) return;
    full.arrive_expecting(boxes * sizeof(Box) + more_bytes);
#pragma unroll 1
    for (int box = paired ? cluster_rank() : 0; box < boxes; box += 1 + paired) {
      Box& tile = shared.slots[slot][box];
      paired ? multicast_box(tile, map, range, box, full) : load_box(tile, map, range, 0, box, full);
    }
  };
  const bool paired = arguments.consumers.cluster > 1;
  const auto free_slot = [&] {
    shared.empty[pipeline.slot].wait(pipeline.parity ^ 1);
    return pipeline.slot;
  };
  // Consumers free a slot in both CTAs, and PTX allows that arrival only once both producers have waited for the phase
  // before. Multicast keys prove that, but each CTA loads its own Q. So Q's `full` also counts a word from the other
  // producer. A separate V needs none, since the other's half of the last V follows that wait.
  const auto load_queries = [&](int slot, int boxes, RowRange queries) {
    Mbarrier& full = shared.full[slot];
    const bool handshakes = paired && !arguments.consumers.separate_values;
    if (handshakes && elect_one()) send_word(cluster_rank() ^ 1, &shared.producer.handshake, 0, full);
    load(slot, boxes, arguments.q, queries, full, false, handshakes ? sizeof(int) : 0);
  };
  RowRange pending{};  // Its head is negative if that slot had Q.
  const auto load_values = [&] {
    if (!arguments.consumers.separate_values) return;
    const int slot = (pipeline.slot ? pipeline.slot : kWideSlots) - 1, parity = pipeline.parity ^ !pipeline.slot;
    Mbarrier& full = shared.values_full[slot];
    shared.keys_read[slot].wait(parity);
    if (pending.head >= 0) return load(slot, kWideValueDim / kBoxColumns, arguments.v, pending, full, paired);
    // No consumer waits for this phase, but PTX allows no arrival in the next until some thread has.
    full.arrive_as_warp(), full.wait(parity);
  };

  for (unsigned count = 0;; ++count) {
    shared.producer.work_written.wait(count & 1);
    const WideWork& work = shared.works[count % kWideWorks];
    int left = uniform(work.steps);
    const RowRange queries = uniform(RowRange{work.start, work.rows, work.first_head});
    load_queries(free_slot(), left ? kKeyBoxes : 0, queries);
    if (count) load_values();
    if (left == 0) return;
    pipeline.advance(), pending.head = -1;

    const auto& listed = shared.producer.keys[count % kWideWorks];
    const int lookahead = min(left, kLookaheadSteps), head = uniform(listed.head);
#pragma unroll 1
    for (int at = uniform(listed.first_run), skip = uniform(listed.skip); left; ++at) {
      const TileRun run = at < 0 ? TileRun{{}, 0, 1, -1} : schedule.runs[at];
      const int first = uniform(run.first) + skip, stop = uniform(run.stop);
      skip = max(first - stop, 0);
#pragma unroll 1
      for (int tile = first; tile < stop && left; ++tile, --left) {
        if (left == lookahead) shared.producer.work_ending.arrive_as_warp();
        const RowRange keys = uniform(at < 0 ? RowRange{} : inner_tile(schedule, tile << arguments.own_edges, head));
        const int slot = free_slot();
        if (elect_one()) shared.tiles[slot] = {run.bitmask, keys.rows};
        load(slot, kKeyBoxes, arguments.k, keys, shared.full[slot], paired);
        load_values();
        pipeline.advance(), pending = keys;
      }
    }
  }
}

template <typename V>
__global__ __launch_bounds__(kThreads, 1) void wide_forward(const __grid_constant__ WideForwardArguments arguments) {
  auto& shared = shared_memory<WideForwardStorage<V>>();
  if (threadIdx.x == 0) {
    shared.init(arguments.consumers.cluster, 1);
    shared.producer.work_written.init(1), shared.producer.work_ending.init(1);
    for (Mbarrier& barrier : shared.producer.next_work_tile_full) barrier.init(1);
    fence_barrier_init();
  }
  if (threadIdx.x == 32) prefetch_tensor_maps(arguments.q, arguments.k, arguments.v);
  arguments.consumers.cluster > 1 ? cluster_sync() : __syncthreads();
  pdl_wait();

  const unsigned warp = uniform(threadIdx.x / 32);
  run_wide_forward(arguments, shared, warp, [&] {
    if (warp == 0) {
      load_tiles(arguments, shared);
    } else if (warp == 1) {
      if (elect_one()) schedule_work(arguments, shared);
    }
  });
}

template <HalfType kType, int kKeyDim>
void launch_variant(const WideForwardArguments& arguments, const Launch& launch) {
  using V = WideVariant<kType, kKeyDim>;
  if (launch.kind.type == kType && launch.kind.key_dim == kKeyDim)
    launch_persistent<WideForwardStorage<V>, wide_forward<V>>(arguments, arguments.consumers.cluster, launch);
}

}  // namespace

void launch_wide_forward(const WideForwardArguments& arguments, const Launch& launch) {
  launch_variant<kBf16, 512>(arguments, launch), launch_variant<kBf16, 576>(arguments, launch);
  launch_variant<kFp16, 512>(arguments, launch), launch_variant<kFp16, 576>(arguments, launch);
}

}  // namespace magi
