// The backward kernels' first warpgroup: it loads tiles, and sees to it that dq reaches its fp32 sums.
#pragma once

#include <cuda/atomic>

#include "attention/launch.h"
#include "attention/walk.cuh"

namespace magi {

constexpr int kStepsKept = 8;  // More than the producer can be ahead of the threads that add dq.

using Flag = cuda::atomic_ref<int, cuda::thread_scope_device>;

struct alignas(16) KeyTask {
  Span span;
  int steps;  // Negative ends the block's work.
  int tile, split;
};

struct alignas(16) Visit {
  int pattern;
  int query_tile;  // Counted over all heads. Negative after the last step.
  int after, own;  // Key tiles, in an ordered schedule: see Run.
};

// The shared memory that both backward kernels have.
template <typename V, int kSlotCount>
struct Feed {
  static constexpr int kSlots = kSlotCount, kTileFloats = kBackwardQueries * V::kKeyDim;

  Tile<V::kKeys, V::kKeyDim> k;
  Tile<V::kKeys, V::kValueDim> v;
  Tile<kBackwardQueries, V::kKeyDim> q[kSlots];
  Tile<kBackwardQueries, V::kValueDim> dout[kSlots];
  Tile<V::kKeys, kBackwardQueries> dscores[2];
  Statistics statistics[kSlots];
  KeyTask tasks[2];
  Visit steps[kStepsKept];
  Visit ended;  // In an ordered schedule: the last step whose dq has been added.
  Barrier keys_full, keys_free, full[kSlots], free[kSlots], dq_full[2], dq_free[2];
  Barrier listed[kStepsKept], claimed[kStepsKept], ended_full, ended_free;
  Barrier stepped;  // Phase n: all warps have written step n's dscores, and have finished reading step n - 1's.
  Barrier weighed;  // Where the warpgroups share their keys: the first has left a step's weights for the second.

  MAGI_DEVICE void init() {
    keys_full.init(1), keys_free.init(kConsumerWarps), stepped.init(kConsumerWarps), weighed.init(4);
    for (int slot = 0; slot < kSlots; ++slot) full[slot].init(1), free[slot].init(2);
    for (int half = 0; half < 2; ++half) dq_full[half].init(4), dq_free[half].init(1);
    for (int step = 0; step < kStepsKept; ++step) listed[step].init(1), claimed[step].init(1);
    ended_full.init(2), ended_free.init(1);
    fence_barrier_init();
  }

  // Each consumer warpgroup's dq is one half of a tile of the fp32 sums, in fragment order.
  MAGI_DEVICE static float* sums(const BackwardArguments& arguments, int query_tile, int half = 0) {
    return arguments.dq_sums + (int64_t{query_tile} * 2 + half) * (kTileFloats / 2);
  }
};

// One thread.
template <typename Shared>
MAGI_DEVICE void produce(const BackwardArguments& arguments, Shared& shared) {
  const Schedule& schedule = arguments.schedule;
  const int heads = arguments.group / arguments.splits;
  Cursor<Shared::kSlots> ring;
  unsigned count = 0, step = 0;
  const auto list = [&](Visit next) {
    shared.steps[step % kStepsKept] = next;
    shared.listed[step++ % kStepsKept].arrive();
  };
  for (int index = schedule.asks ? next_job(schedule) : blockIdx.x; index < job_count(schedule); ++count) {
    const auto [item, unit, place] = job_at(schedule, index);
    // The job before the last has ended, so its task is free. Reading it back spares this thread's few registers.
    KeyTask& task = shared.tasks[count % 2];
    const int key_head = unit / arguments.splits;
    task = {{item.start, item.rows, key_head}, item.steps * heads, item.tile, unit - key_head * arguments.splits};
    prefetch_tile(shared.k, arguments.k, task.span);
    prefetch_tile(shared.v, arguments.v, task.span);

    // K and V must wait for the last job's end, so the first query tile goes ahead of them.
    bool begun = false;
    const auto begin = [&] {
      shared.keys_free.wait(~count & 1);
      const Span keys = task.span;
      shared.keys_full.arrive_expecting(sizeof(shared.k) + sizeof(shared.v));
      load_tile(shared.k, arguments.k, keys, shared.keys_full);
      load_tile(shared.v, arguments.v, keys, shared.keys_full);
      begun = true;
    };
    const auto load = [&](const Run& run, int tile, Span queries) {
      const auto [slot, parity] = ring.advance();
      const int query_tile = queries.head * arguments.query_tiles + tile;
      Barrier& full = shared.full[slot];
      shared.free[slot].wait(parity ^ 1);
      list({run.pattern, query_tile, schedule.ordered ? run.after : -1, task.tile});
      full.arrive_expecting(sizeof(shared.q[0]) + sizeof(shared.dout[0]) + sizeof(Statistics));
      load_tile(shared.q[slot], arguments.q, queries, full);
      load_tile(shared.dout[slot], arguments.dout, queries, full);
      load_bytes(&shared.statistics[slot], arguments.statistics + query_tile, sizeof(Statistics), full);
      if (!begun) begin();
    };

    if (arguments.lists) {
      const Run* const list = schedule.runs + min(unit, arguments.lists - 1) * arguments.list_steps;
#pragma unroll 1
      for (int i = item.first_run; i < item.stop_run; ++i) {
        const Run run = list[i];
        load(run, run.first, inner_tile(schedule, run.first, unit * heads + run.head));
      }
    } else {
      const bool downwards = !arguments.in_waves || place / schedule.takers % 2 == 0;
#pragma unroll 1
      for (int first = unit * heads; first < (unit + 1) * heads; first += arguments.together) {
#pragma unroll 1
        for (int i = item.first_run; i < item.stop_run; ++i) {
          const Run run = schedule.runs[downwards ? item.stop_run - 1 + item.first_run - i : i];
#pragma unroll 1
          for (int j = run.first; j < run.stop; ++j) {
            const int tile = downwards ? run.stop - 1 + run.first - j : j;
#pragma unroll 1
            for (Span queries = inner_tile(schedule, tile, first); queries.head < first + arguments.together;
                 ++queries.head)
              load(run, tile, queries);
          }
        }
      }
    }
    if (!begun) begin();
    index = next_job(schedule);
  }

  shared.keys_free.wait(~count & 1);
  shared.tasks[count % 2].steps = -1;
  shared.keys_full.arrive();
  list({-1, -1});
}

// One warp, a few steps ahead of dq. The first block to reach a tile of the fp32 sums zeroes it, which so happens
// in L2 and spares a pass over memory. Between its claim and its end nothing waits, so waiting for it is safe, and
// blocks that run in step share the zeroing, which takes longer than a step.
template <typename Shared>
MAGI_DEVICE void claim_dq(const BackwardArguments& arguments, Shared& shared) {
  for (Cursor<kStepsKept> steps;;) {
    const auto [at, parity] = steps.advance();
    shared.listed[at].wait(parity);
    const Visit step = shared.steps[at];
    if (step.query_tile < 0) return;
    Flag claim(arguments.claims[step.query_tile]);
    if (uniform(lane() == 0 ? claim.fetch_max(int{kClaimed}, cuda::memory_order_relaxed) : 0) == kUnclaimed) {
      float4* const sums = reinterpret_cast<float4*>(shared.sums(arguments, step.query_tile));
#pragma unroll 8
      for (int i = 0; i < Shared::kTileFloats / 4; i += 32) sums[i + lane()] = {};
      __syncwarp();
      if (lane() == 0) claim.store(kCleared, cuda::memory_order_release);
    }
    if (lane() == 0) shared.claimed[at].arrive();
    __syncwarp();
  }
}

// One thread for each consumer warpgroup. `Shared::add_dq` has its dq added to the sums, or stored if they are fresh.
template <typename Shared>
MAGI_DEVICE void pass_dq(const BackwardArguments& arguments, Shared& shared, int half) {
  for (Cursor<kStepsKept> steps;;) {
    const auto [at, parity] = steps.advance();
    shared.listed[at].wait(parity);
    const int query_tile = shared.steps[at].query_tile;
    if (query_tile < 0) return;
    shared.claimed[at].wait(parity);
    while (Flag(arguments.claims[query_tile]).load(cuda::memory_order_acquire) != kCleared) continue;
    shared.add_dq(shared.sums(arguments, query_tile, half), half, at % 2, false);
  }
}

// The same in an ordered schedule, where a job adds to a tile once the one before it has. The first stores, as zeroing
// would hold up all that follow.
template <typename Shared>
MAGI_DEVICE void pass_dq_in_turn(const BackwardArguments& arguments, Shared& shared, int half) {
  for (Cursor<kStepsKept> steps;;) {
    const auto [at, parity] = steps.advance();
    shared.listed[at].wait(parity);
    const Visit step = shared.steps[at];
    if (step.query_tile >= 0) {
      const bool fresh = step.after < 0 && arguments.claims[step.query_tile] == kUnclaimed;
      Flag turn(arguments.dq_turns[step.query_tile]);
      while (step.after >= 0 && turn.load(cuda::memory_order_acquire) != step.after + 1) continue;
      shared.add_dq(shared.sums(arguments, step.query_tile, half), half, at % 2, fresh);
      wait_for_stores();
      fence_async_global();
    }
    shared.ended_free.wait(~at & 1);
    if (half == 0) shared.ended = step;
    shared.ended_full.arrive();
    if (step.query_tile < 0) return;
  }
}

// One thread. Adds that have ended are visible only in their block, and releasing them takes much of a step.
template <typename Shared>
MAGI_DEVICE void pass_turns(const BackwardArguments& arguments, Shared& shared) {
  for (int parity = 0;; parity ^= 1) {
    shared.ended_full.wait(parity);
    const Visit step = shared.ended;
    shared.ended_free.arrive();
    if (step.query_tile < 0) return;
    Flag(arguments.dq_turns[step.query_tile]).store(step.own + 1, cuda::memory_order_release);
    if (step.after < 0) arguments.claims[step.query_tile] = kCleared;  // For later stages.
  }
}

}  // namespace magi
