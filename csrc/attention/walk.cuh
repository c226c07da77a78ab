// How a block walks the schedule.
#pragma once

#include <math_constants.h>

#include <cmath>

#include "attention/schedule.h"
#include "common/tile.cuh"

namespace magi {

struct Job {
  Item item;
  int unit;
  unsigned place;  // In its section.
};

MAGI_DEVICE int job_count(const Schedule& schedule) { return schedule.item_count * schedule.units; }

MAGI_DEVICE Job job_at(const Schedule& schedule, unsigned index) {
  const unsigned first = index / (schedule.section * schedule.item_count) * schedule.section;
  const unsigned size = min(schedule.section, schedule.units - first), rest = index - first * schedule.item_count;
  return {schedule.items[rest / size], int(first + rest % size), rest};
}

// Every job is followed by one call, and every taker that asks starts with one. The last turns the counter back to 0.
MAGI_DEVICE int next_job(const Schedule& schedule) {
  return schedule.given + atomicInc(schedule.counter, job_count(schedule) + schedule.takers - schedule.given - 1);
}

MAGI_DEVICE Span inner_tile(const Schedule& schedule, int tile, int head) {
  const int start = __ldg(schedule.inner_edges + tile);
  return {start, __ldg(schedule.inner_edges + tile + 1) - start, head};
}

// Of the columns that this thread holds in a row, those below `column`, as bits. `column` is from 0 to 128.
MAGI_DEVICE uint32_t columns_below(int column) {
  const int count = column / 8 * 2 + min(max(column % 8 - 2 * (lane() % 4), 0), 2);
  return __funnelshift_lc(0xffffffff, 0, count);
}

// Replaces the scores whose bit is clear, whatever they held.
template <typename Score, int kCount>
MAGI_DEVICE void hide(Score (&scores)[kCount], uint2 visible, Score hidden = -INFINITY) {
#pragma unroll
  for (int row = 0; row < 2; ++row) {
#pragma unroll
    for (int bit = 0; bit < kCount / 2; ++bit) {
      Score& score = scores[bit / 2 * 4 + row * 2 + bit % 2];
      score = (row ? visible.y : visible.x) & 1u << bit ? score : hidden;
    }
  }
}

MAGI_DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

MAGI_DEVICE float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// The first half of a softcap: its factor, the cap, is then part of the scale.
template <int kCount>
MAGI_DEVICE void cap(float (&scores)[kCount], float scale_over_cap) {
#pragma unroll
  for (float& score : scores) score = fast_tanh(score * scale_over_cap);
}

}  // namespace magi
