// Steps that look for no maximum, in the 8-bit forward of the GPUs whose P V is in bf16.
//
// bf16 has the range of fp32, so P may be far above 1 and keep its precision. Once each row has a `row_max` that came
// from one of its own logits, a *stretch* of up to 32 unmasked steps leaves it *frozen*. Such a step has no branch, so
// the compiler runs the exponentials of some keys under the products of others.
//
// The sums then show how far the logits have risen, and `row_max` catches up. If they rose so far that something may
// have overflowed, the CTA starts its work tile again, and takes a maximum in every step.
#pragma once

#include "sm80/softmax.cuh"
#include "sm80/steps.cuh"
#include "sm80/tile.cuh"

namespace magi::sm80 {

// This thread's bytes in row 0 of one head, kept in registers. Their address in another row takes one instruction.
struct KeptColumn {
  const char* origin;
  uint32_t stride;

  MAGI_DEVICE KeptColumn(const Operand& tensor, unsigned head, int row, unsigned byte)
      : origin(kept(GlobalRows::of(tensor, 0, 0, head).at(row, byte))), stride(tensor.row_stride) {}

  MAGI_DEVICE const char* below(unsigned rows) const {
    const char* const address = origin + uint64_t{rows} * stride;
    __builtin_assume(__isGlobal(address));
    return address;
  }
};

// TileCopy for tiles of one head that lack no row and no column.
template <typename V, typename Tile>
struct WholeTileCopy {
  static constexpr int kPassRows = V::kThreads / Tile::kChunks;
  static_assert(kPassRows % 8 == 0 && Tile::kRows % kPassRows == 0);
  KeptColumn source;
  unsigned place;

  MAGI_DEVICE WholeTileCopy(const Operand& tensor, unsigned head, unsigned thread)
      : source(tensor, head, thread / Tile::kChunks, thread % Tile::kChunks * 16),
        place(kept(Tile::swizzled(thread / Tile::kChunks, thread % Tile::kChunks))) {}

  MAGI_DEVICE void start(Tile& tile, int first_row) const {
#pragma unroll
    for (int pass = 0; pass < int(sizeof(Tile)) / 16 / V::kThreads; ++pass) {
      const int row = pass * kPassRows % Tile::kRows, byte = pass * kPassRows / Tile::kRows * Tile::kWidth;
      WordCopy<V::kFamily, uint4>{}.start(tile.bytes + place + pass * 16 * V::kThreads,
                                          source.below(first_row + row) + byte, true);
    }
  }
};

// How many steps from `first` on can keep the max frozen. They must be unmasked, and follow a step without a bitmask,
// which has given every row a max. Each must also have a full tile after it to copy. The whole warp calls this.
template <typename V>
MAGI_DEVICE unsigned stretch_length(const StepRing& steps, unsigned first) {
  const unsigned own = first + fresh_thread() % 32, last_known = (first + 1) | 31;
  const bool fits = first > 0 && own < last_known &&
                    (steps.at(own - 1).bitmask < 0 & steps.at(own).bitmask < 0 & steps.at(own).rows() == V::kKeys &
                     steps.at(own + 1).rows() == V::kKeys);
  return __clz(__brev(~__ballot_sync(kAllLanes, fits)));
}

// Takes the steps from `done` to `stop`, which `stretch_length` has allowed. The first one's barrier has been passed.
template <typename V, typename Storage>
MAGI_DEVICE void attend_frozen(auto& warp, Storage& shared, unsigned done, unsigned stop) {
  const ForwardArguments& arguments = warp.arguments;
  const unsigned head = shared.steps.at(done).head(), thread = fresh_thread();
  const WholeTileCopy<V, typename Storage::Keys> k(arguments.k, head, thread);
  const WholeTileCopy<V, typename Storage::Values> v(arguments.v, head, thread);
  const KeptColumn key_scales(arguments.quantization.key_scales, head, thread, 0);
  const unsigned k_place = kept(Storage::Keys::lane_place(false)), v_place = kept(Storage::Values::lane_place(true));

#pragma unroll 1
  while (true) {
    auto &buffer = shared.buffers[done & 1], &next = shared.buffers[~done & 1];
    const auto start_copies = [&] {
      const int start = shared.steps.at(done + 1).start;
      k.start(next.k, start), v.start(next.v, start);
      if (thread < V::kKeys)
        WordCopy<V::kFamily, float>{}.start(next.key_scales + thread, key_scales.below(start), true);
    };
    float scores[V::kBands][V::kKeys / 2];
    warp.compute_scores(scores, buffer, [] {}, k_place);
    start_copies();
    warp.softmax.add_pv(scores, warp.out,
                        [&](int n, int block) { return buffer.v.right_transposed(16 * block, n, v_place); });
    wait_for_copies<V::kFamily>();
    if (++done == stop) return;
    __syncthreads();
  }
}

// Follows a stretch. It moves the `row_max` of the rows whose sums have grown large, and returns false if a sum is so
// large that it or O may have overflowed. V's largest number is below 2^9.
template <typename V>
MAGI_DEVICE bool catch_up(Softmax<V>& softmax, float (&out)[V::kBands][V::kValueDim / 2]) {
  bool large = false, safe = true;
#pragma unroll
  for (int i = 0; i < 2 * V::kBands; ++i) {
    SoftmaxRow& row = softmax.rows[i / 2][i % 2];
    large |= row.row_sum > kCatchUpSum, safe &= row.row_sum < 0x1p100f;
    row.max_score = -INFINITY;  // It is out of date, and so a stretch needs no register for it.
  }
  if (__builtin_expect(__any_sync(kAllLanes, large), 0)) {
    softmax.rescale(out, [](const SoftmaxRow& row) {
      const float sum = max_of_row(row.row_sum);
      // Rounded down, as in `top_logit`, so that the sum stays at least 1.
      return sum > kCatchUpSum ? __fadd_rd(row.row_max, __log2f(sum)) : row.row_max;
    });
  }
  return safe;
}

}  // namespace magi::sm80
