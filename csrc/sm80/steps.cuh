// How a CTA finds its work tile in the schedule, and walks that tile's steps.
#pragma once

#include "common/warp.cuh"
#include "sm80/launch.h"

namespace magi::sm80 {

// The GPU starts CTAs in the order of their numbers, so the longest descriptors go first.
struct WorkTile {
  TileDescriptor descriptor;  // It has no rows if it is spare capacity.
  int head_group, split;
  int skip, steps;  // This split's share of the descriptor's steps.
  unsigned rank;    // The descriptor's place in the schedule's order.

  // A kernel calls this wherever it needs the result, since its main loop has no registers to keep that in.
  MAGI_DEVICE explicit WorkTile(const Schedule& schedule) {
    unsigned cta;
    asm volatile("mov.u32 %0, %%ctaid.x;" : "=r"(cta));
    const unsigned splits = schedule.splits, per_group = schedule.capacity * splits;
    const unsigned first = cta / (schedule.section * per_group) * schedule.section;
    const unsigned size = min(schedule.section, schedule.head_groups - first);
    const unsigned place = cta - first * per_group;
    head_group = first + place % size, split = place / size % splits, rank = place / size / splits;
    const unsigned mask_head = unsigned(head_group) / schedule.groups_per_mask_head;
    descriptor = schedule.descriptors[mask_head * schedule.capacity + rank];
    const int most = (descriptor.steps + splits - 1) / splits;
    skip = split * most, steps = max(min(most, descriptor.steps - skip), 0);
  }
};

// An inner tile, for one head: of k in forward, and of q in backward. Past a work tile's last step it has no rows.
struct Step {
  int start, bitmask;
  unsigned head_and_rows;  // Not bit fields, which the compiler takes apart byte by byte.

  MAGI_DEVICE unsigned head() const { return head_and_rows % (1u << kHeadBits); }
  MAGI_DEVICE int rows() const { return head_and_rows >> kHeadBits; }
};

// Looks up a work tile's steps 32 at a time, one in each lane of a warp. So most steps load nothing from the schedule.
struct alignas(8) StepFinder {
  int runs, passed;  // How many runs lie before this lane's last step, and how many tiles they have. Both start at 0.

  // The whole warp calls this. A lane gets the step `first` + its own number.
  MAGI_DEVICE Step find(const Schedule& schedule, const Walk& walk, unsigned first) {
    const unsigned number = first + lane();
    const WorkTile work(schedule);
    const bool wanted = number < work.steps * walk.heads, from_last = walk.wave && work.rank / walk.wave % 2 == 0;
    const unsigned period = walk.interleaved ? walk.heads : max(work.steps, 1);
    const unsigned slow = number / period, fast = number % period;
    const int place = work.skip + (walk.interleaved ? slow : fast);
    if (place < passed) runs = passed = 0;  // The next head starts again.

    int4 run{};  // A TileRun: y is its first tile, z its stop, and w its bitmask.
    bool beyond;
    do {
      const int index = from_last ? work.descriptor.stop_run - 1 - runs : work.descriptor.first_run + runs;
      if (wanted) run = __ldg(reinterpret_cast<const int4*>(schedule.runs + index));
      beyond = wanted && place - passed >= run.z - run.y;
      if (beyond) passed += run.z - run.y, ++runs;
    } while (__any_sync(kAllLanes, beyond));

    const int* const edge = schedule.inner_edges + (from_last ? run.z - 1 - place + passed : run.y + place - passed);
    const int start = wanted ? __ldg(edge) : 0, stop = wanted ? __ldg(edge + 1) : 0;
    const int member = !wanted ? 0 : walk.interleaved ? fast : slow;
    const unsigned head = unsigned(work.head_group) / walk.groups_per_head * walk.heads + member;
    return {start, wanted ? run.w : -1, head | unsigned(stop - start) << kHeadBits};
  }
};

// The first warp keeps the steps in shared memory, since the main loops have no registers to spare.
struct StepRing {
  StepFinder finders[32];
  Step steps[64];

  // That warp calls this with each of 0, 1, 2 and so on. After the next barrier, all can read that step.
  MAGI_DEVICE void prepare(const Schedule& schedule, const Walk& walk, unsigned number) {
    if (__builtin_expect(number % 32 != 0, 1)) return;
    StepFinder finder = number ? finders[lane()] : StepFinder{};
    steps[number % 64 + lane()] = finder.find(schedule, walk, number);
    finders[lane()] = finder;
  }

  MAGI_DEVICE const Step& at(unsigned number) const { return steps[number % 64]; }
};

// The visible pairs of a partial tile's outer rows from 16 * `group` on.
MAGI_DEVICE uint2 load_bitmask(const Schedule& schedule, const Step& step, int group) {
  return step.bitmask < 0 ? uint2{~0u, ~0u} : __ldg(&schedule.bitmasks[step.bitmask + group].lanes[lane()]);
}

}  // namespace magi::sm80
