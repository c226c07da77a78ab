// Backward's dK warpgroup. backward.cuh has the formulas, barriers and shared memory.
#pragma once

#include "sm90/gather/backward.cuh"
#include "sm90/wide/boxes.cuh"

namespace magi::gather {

// This also forces ptxas to make a real copy. It would leave a plain one in the accumulator's order, as if a GEMM could
// write it, and then has too few of the registers that wgmma can use.
MAGI_DEVICE float4 times(float4 four, float factor) {
  return {four.x * factor, four.y * factor, four.z * factor, four.w * factor};
}

MAGI_DEVICE float4 from_other_quad(float4 four) {
  const auto trade = [](float value) { return __shfl_xor_sync(kAllLanes, value, 4); };
  return {trade(four.x), trade(four.y), trade(four.z), trade(four.w)};
}

template <typename V>
struct DkWarpgroup {
  static constexpr int kBoxes = V::kKeyDim / kBoxColumns, kValueBoxes = kValueDim / kBoxColumns;
  static constexpr int kLanesAKey = 8;  // Their atomics add to one whole line of a key's dK.
  // A thread adds to this many keys, with this many atomics for each in a box.
  static constexpr int kOwnKeys = kLanesAKey / 2, kAtomics = kBoxColumns / 4 / kLanesAKey;

  const GatherBackward& arguments;
  GatherBackwardStorage<V>& shared;
  const unsigned warp;  // Within the warpgroup.
  // Kept in a predicate. To compute it for each box, ptxas takes a register that a queued atomic has yet to read.
  const bool second_quad = opaque_lane() & 4;
  int queries_parity = 0, step_parity = 0;
  uint32_t p[kHeads / 4], ds[kHeads / 4];
  // A copy of the last GEMM's result, whose atomics can wait in their queue while the next GEMM runs: this thread's
  // share of some keys' rows, where those go, and how many of the keys are real. An atomic takes four neighbouring
  // floats, but a thread holds pairs. So the sums have each 16 columns in the order of `word_at`.
  float4 pending[kOwnKeys][kAtomics];
  float* targets[kOwnKeys] = {};
  int real_keys = 0;

  // Loads one box of Q and of dO. A work tile's boxes must come in order, from one thread.
  MAGI_DEVICE void load_queries(RowRange range, int box) const {
    if (box == 0) shared.queries_full.arrive_expecting(shared.q.kBytes + shared.dout.kBytes);
    stream_box(shared.q.boxes[box], arguments.q, range, box, shared.queries_full);
    if (box < kValueBoxes) stream_box(shared.dout.boxes[box], arguments.dout, range, box, shared.queries_full);
  }

  MAGI_DEVICE void load_all_queries(const TokenTile& tile) const {
    if (warp == 0 && uniform(tile.count) > 0 && elect_one()) {
#pragma unroll 1
      for (int box = 0; box < kBoxes; ++box) load_queries(tile.rows(), box);
    }
    __syncwarp();
  }

  // This warp's 16 keys of P or dS, transposed: as the left operand of a GEMM over the heads.
  MAGI_DEVICE void load_transposed(uint32_t (&fragment)[kHeads / 4], const SmemTile<kHeads, kKeys>& tile) const {
    // Transposing a block of 16 x 16 also swaps its second and third matrices, and so bits 3 and 4 of the lane.
    const unsigned own_lane = opaque_lane(), swapped = own_lane % 8 + own_lane / 16 * 8 + own_lane / 8 % 2 * 16;
    const uint32_t first = block_address(tile, 0, warp, swapped);
#pragma unroll
    for (int block = 0; block < kHeads / 16; ++block) load_block<true>(fragment + 4 * block, first + block * 16 * 128);
  }

  // In the accumulator a quad of lanes shares a key, so their atomic would cover half a line. L2 takes a cycle for each
  // request and one for each 32 bytes, and that bounds the kernel. So two quads trade half their words, and eight lanes
  // then have whole lines of both their keys.
  MAGI_DEVICE void make_pending(const float (&dk)[kBoxColumns / 2]) {
    const auto word = [&](int row, int block) { return times(word_at(dk, 2 * block + row), arguments.inverse_gain); };
#pragma unroll
    for (int row = 0; row < 2; ++row) {
#pragma unroll
      for (int i = 0; i < kAtomics; ++i) {
        const float4 even = word(row, 2 * i), odd = word(row, 2 * i + 1);
        const float4 theirs = from_other_quad(second_quad ? even : odd);
        pending[2 * row][i] = second_quad ? theirs : even, pending[2 * row + 1][i] = second_quad ? odd : theirs;
      }
    }
  }

  MAGI_DEVICE void add_pending() const {
#pragma unroll
    for (int key = 0; key < kOwnKeys; ++key) {
      if (key >= real_keys) break;
#pragma unroll
      for (int i = 0; i < kAtomics; ++i) {
        const float4 four = pending[key][i];
        asm volatile(
            "red.relaxed.gpu.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(targets[key] + 4 * kLanesAKey * i),
            "f"(four.x), "f"(four.y), "f"(four.z), "f"(four.w));
      }
    }
    __syncwarp();
  }

  // Computes a box of dK, with dV if kValues. With `loads`, the same box of Q and dO then gets the next token's.
  template <bool kValues>
  MAGI_DEVICE void multiply(unsigned box, bool loads, RowRange next) {
    float dk[kBoxColumns / 2];
    const auto q = columns_of(shared.q, box * kBoxColumns), dout = columns_of(shared.dout, kValues * box * kBoxColumns);
    gemm_begin<kAssign>(dk);
    issue<V::kType, kBoxColumns, true>(dk, ds, q.at(0), 0);
    gemm_commit();
    add_pending();  // Any sooner, and ptxas would keep `pending` in the accumulator's registers.
    gemm_begin<kAdd>(dk);
#pragma unroll
    for (int i = 1; i < kHeads / 16; ++i) issue<V::kType, kBoxColumns, true>(dk, ds + 4 * i, q.at(i), 1);
#pragma unroll
    for (int i = 0; kValues && i < kHeads / 16; ++i) issue<V::kType, kBoxColumns, true>(dk, p + 4 * i, dout.at(i), 1);
    gemm_commit();
    gemm_wait<0>(dk);
    make_pending(dk);
#pragma unroll
    for (float*& target : targets) target += kBoxColumns;

    if (loads) {
      sync_warpgroup(kOwnWarpgroup + 2);
      if (warp == 0 && elect_one()) load_queries(next, box);
      __syncwarp();
    }
  }

  MAGI_DEVICE void run_step(unsigned number, bool last) {
    shared.step_full.wait(step_parity);
    load_transposed(ds, shared.ds), load_transposed(p, shared.p);
    constexpr int kQuads = kLanesAKey / 4;  // That share their keys.
    const int* const key_rows = shared.key_rows[step_parity] + 16 * warp + opaque_lane() / kLanesAKey * kQuads;
    int keys[kOwnKeys];
#pragma unroll
    for (int i = 0; i < kOwnKeys; ++i) keys[i] = key_rows[i / kQuads * 8 + i % kQuads];
    const RowRange next = uniform(shared.tile(number + 1).rows());
    const bool loads = last & uniform(shared.tile(number + 1).count) > 0;
    const int key_head = uniform(shared.tile(number).key_head);
    shared.step_empty.arrive_as_warp();
    step_parity ^= 1;
    fence_operand(p), fence_operand(ds);

#pragma unroll 1
    for (unsigned box = 0; box < kValueBoxes; ++box) {
      multiply<true>(box, loads, next);
      if (box > 0) continue;
      // The atomics of the step before have now all been issued.
      real_keys = 0;
#pragma unroll
      for (int i = 0; i < kOwnKeys; ++i) {
        const uint64_t place = uint64_t{unsigned(keys[i])} * unsigned(arguments.lists.k.heads) + key_head;
        targets[i] = arguments.dk_sums + place * V::kKeyDim + opaque_lane() % kLanesAKey * 4;
        real_keys += keys[i] >= 0;
      }
    }
    if constexpr (kBoxes > kValueBoxes) multiply<false>(kValueBoxes, loads, next);
    if (arguments.steps_done && warp == 0 && elect_one()) atomicAdd(arguments.steps_done, 1);
    __syncwarp();
  }

  MAGI_DEVICE void run() {
    load_all_queries(shared.tile(0));
    for (unsigned number = 0;; ++number) {
      const int count = uniform(shared.tile(number).count);
      if (count < 0) return add_pending();
      if (count) {
        shared.queries_full.wait(queries_parity), queries_parity ^= 1;
#pragma unroll 1
        for (int left = count; left > 0; left -= kKeys) run_step(number, left <= kKeys);
      } else {
        shared.step_full.wait(step_parity), step_parity ^= 1;
        shared.step_empty.arrive_as_warp();
        sync_warpgroup(kOwnWarpgroup + 2);  // Another warp's GEMMs for an earlier token may still read Q.
        load_all_queries(shared.tile(number + 1));
      }
    }
  }
};

}  // namespace magi::gather
