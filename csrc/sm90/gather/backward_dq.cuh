// Backward's two warpgroups that hold dQ. backward.cuh has the formulas, barriers and shared memory.
#pragma once

#include "sm90/gather/backward.cuh"
#include "sm90/gather/sweep.cuh"

namespace magi::gather {

template <HalfType kType>
MAGI_DEVICE float add_products(float sum, uint4 a, uint4 b) {
  const uint32_t left[] = {a.x, a.y, a.z, a.w}, right[] = {b.x, b.y, b.z, b.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 x = unpack(kType, left[i]), y = unpack(kType, right[i]);
    sum = fmaf(x.y, y.y, fmaf(x.x, y.x, sum));
  }
  return sum;
}

// A thread of the dS warpgroup if kMakesDs, and otherwise of the other one.
template <typename V, bool kMakesDs>
struct DqWarpgroup {
  // K's first part is boxes 0 to 3, and its second the rest. The dS warpgroup has the first two boxes of each.
  static constexpr int kSecondPart = 4, kFirstBox[2] = {kMakesDs ? 0 : 2, kSecondPart + (kMakesDs ? 0 : 2)};
  static constexpr int kBoxes[2] = {2, kMakesDs ? 2 : V::kKeyDim / kBoxColumns - kFirstBox[1]};

  const GatherBackward& arguments;
  GatherBackwardStorage<V>& shared;
  const unsigned warp;  // Within the warpgroup.
  int queries_parity = 0, keys_parity = 0, step_parity = 0;
  float dq_first[32 * kBoxes[0]], dq_second[32 * kBoxes[1]];

  MAGI_DEVICE int own_row(int row) const { return 16 * warp + lane() / 4 + 8 * row; }

  // A row's place in [tokens, heads].
  MAGI_DEVICE int64_t place_of(const TokenTile& tile, int row) const {
    return int64_t{tile.token} * arguments.lists.heads + tile.first_head + own_row(row);
  }

  MAGI_DEVICE int key_of(const RotatedList& list, int column) const {
    return list.key(column + 16 * warp + opaque_lane() % 16);
  }

  // `own_key` is what `keys` were made from.
  template <int kPart>
  MAGI_DEVICE void gather(const RotatedList& list, const WarpKeys& keys, int own_key) {
    constexpr int kBox = kFirstBox[kPart];
    keys.gather<kBoxes[kPart]>(shared.k, 16 * warp, kBox, list.k, arguments.lists.k.row_stride);
    arrive_after_copies(shared.keys_full[kPart]);
    if (const unsigned own_lane = opaque_lane(); kMakesDs && kPart == 1 && own_lane < 16)
      shared.key_rows[step_parity][16 * warp + own_lane] = own_key;
  }

  // Both warpgroups meet twice for each work tile. They come from different instructions, which bar.sync forbids.
  MAGI_DEVICE void meet(int parity) const { shared.tile_edge.arrive_as_warp(), shared.tile_edge.wait(parity); }

  // The second warpgroup does this while it waits for a work tile's last dS.
  MAGI_DEVICE void prepare_tile(unsigned number) const {
    const TokenTile& tile = shared.tile(number);
    if (warp == 0 && uniform(tile.count) > 0 && elect_one()) {
      tma_prefetch(shared.dout, arguments.out, tile.rows());
      tma_prefetch(shared.dout, arguments.dout, tile.rows());
      shared.first_columns[number % 2] = first_column(arguments, tile);
    }
    __syncwarp();
  }

  // Writes lse and D of this warpgroup's half of the rows to shared memory, and their gradients of the sink. Four lanes
  // share a row. Rows past the work tile's end get an lse of +inf, and so P = 0.
  MAGI_DEVICE void write_statistics(const TokenTile& tile, bool with_dsink) const {
    constexpr int kRow = kMakesDs, kChunks = kValueDim / 8 / 4;
    const int row = own_row(kRow), head = tile.first_head + row;
    const int64_t place = place_of(tile, kRow);
    const auto chunks = [&](const RowTensor& tensor) {
      const int64_t offset = tile.token * tensor.row_stride + head * tensor.head_stride;
      return reinterpret_cast<const uint4*>(static_cast<const uint16_t*>(tensor.data) + offset) + lane() % 4;
    };
    float delta = 0, dlse = 0, lse = -INFINITY;
    if (row < tile.heads) {
      const uint4 *const out = chunks(arguments.out_rows), *const dout = chunks(arguments.dout_rows);
      uint4 outs[kChunks], douts[kChunks];
#pragma unroll
      for (int i = 0; i < kChunks; ++i) outs[i] = __ldcs(out + 4 * i), douts[i] = __ldcg(dout + 4 * i);
      lse = __ldcs(arguments.lse + place), dlse = arguments.dlse ? __ldcs(arguments.dlse + place) : 0;
#pragma unroll
      for (int i = 0; i < kChunks; ++i) delta = add_products<V::kType>(delta, outs[i], douts[i]);
    }
    delta += __shfl_xor_sync(kAllLanes, delta, 1);
    delta += __shfl_xor_sync(kAllLanes, delta, 2);

    if (lane() % 4 == 0) {
      shared.lse[row] = lse == -INFINITY ? INFINITY : fmaf(lse, CUDART_L2E_F, -arguments.gain_log2);
      shared.delta[row] = (delta - dlse) * arguments.scale;
      if (with_dsink && row < tile.heads) {
        // Only the sink counts in a row without keys, whose gradients may hold anything.
        const float sink = arguments.sinks.sink[head];
        const auto tidy = [&](float value) { return lse == sink && !isfinite(value) ? 0 : value; };
        arguments.sinks.dsink[place] = lse == -INFINITY ? 0 : expf(sink - lse) * (tidy(dlse) - tidy(delta));
      }
    }
    __syncwarp();
  }

  // Calls `visit` with each pair of neighbouring columns of dQ in a real row, and their place in the partial result.
  MAGI_DEVICE void with_partial(const TokenTile& tile, auto visit) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      if (own_row(row) >= tile.heads) continue;
      float2* const pairs =
          reinterpret_cast<float2*>(arguments.partial + place_of(tile, row) * V::kKeyDim) + lane() % 4;
      const auto part = [&]<int kCount>(float (&dq)[kCount], int box) {
#pragma unroll
        for (int i = 2 * row; i < kCount; i += 4) visit(dq[i], dq[i + 1], pairs + box * kBoxColumns / 2 + i / 4 * 4);
      };
      constexpr int kFirst = kFirstBox[0], kSecond = kFirstBox[1];
      part(dq_first, kFirst), part(dq_second, kSecond);
    }
    __syncwarp();
  }

  MAGI_DEVICE void begin_dq(const TokenTile& tile) {
#pragma unroll
    for (float& value : dq_first) value = 0;
#pragma unroll
    for (float& value : dq_second) value = 0;
    if (!(uniform(tile.flags) & kResume)) return;
    with_partial(tile, [](float& x, float& y, const float2* place) {
      const float2 earlier = __ldcs(place);
      x = earlier.x, y = earlier.y;
    });
  }

  // Rounds a part of dQ, and stores it through this warp's rows of the same boxes of K.
  template <int kPart>
  MAGI_DEVICE void store_rounded(const TokenTile& tile, const float* dq) {
    constexpr int kBox = kFirstBox[kPart], kCount = kBoxes[kPart];
    const auto staging = [&](int box) -> auto& {
      return reinterpret_cast<SmemTile<16, kBoxColumns>*>(shared.k.boxes[kBox + box])[warp];
    };
#pragma unroll
    for (int box = 0; box < kCount; ++box) {
      uint32_t fragment[16];
      pack(V::kType, fragment, dq + 32 * box);
      store_fragment(staging(box), 0, fragment, opaque_lane());
    }
    fence_async();
    __syncwarp();
    if (elect_one()) {
#pragma unroll
      for (int box = 0; box < kCount; ++box) tma_store(arguments.dq, tile.rows(), 16 * warp, kBox + box, staging(box));
    }
  }

  MAGI_DEVICE void end_dq(const TokenTile& tile) {
    if (uniform(tile.flags) & kFinal) {
#pragma unroll
      for (float& value : dq_first) value *= arguments.inverse_gain;
#pragma unroll
      for (float& value : dq_second) value *= arguments.inverse_gain;
      store_rounded<0>(tile, dq_first), store_rounded<1>(tile, dq_second);
      tma_store_wait_read();
    } else {
      with_partial(tile, [](float x, float y, float2* place) { __stcs(place, {x, y}); });
    }
  }

  MAGI_DEVICE void issue_scores(float (&products)[kKeys / 2]) {
    constexpr int kFirstDepth = kSecondPart * kBoxColumns;
    const auto second_part = [](const auto& tile) { return SmemOperand<kKeys * 128, false>(tile.boxes[kSecondPart]); };
    shared.keys_full[0].wait(keys_parity), fence_gathered();
    gemm<V::kType, kAssign, kFirstDepth>(products, rows_of(shared.q), rows_of(shared.k));
    shared.keys_full[1].wait(keys_parity), fence_gathered();
    gemm<V::kType, kAdd, V::kKeyDim - kFirstDepth>(products, second_part(shared.q), second_part(shared.k));
    keys_parity ^= 1;
  }

  // One accumulator serves S and then dP, so P waits in shared memory. The step's first `keys` columns are real.
  MAGI_DEVICE void compute_ds(float (&products)[kKeys / 2], int keys, uint32_t (&ds)[kKeys / 4]) {
    const float lse[2] = {shared.lse[own_row(0)], shared.lse[own_row(1)]};
    gemm_wait<0>(products);

    if (keys < kKeys) apply_mask(products, {columns_below(keys), columns_below(keys)});
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i)
      products[i] = fast_exp2(fmaf(products[i], arguments.scale_log2, -lse[row_of(i)]));
    uint32_t p[kKeys / 4];
    pack(V::kType, p, products);
    shared.step_empty.wait(step_parity ^= 1);
    store_fragment(shared.p, 16 * warp, p, opaque_lane());
    __syncwarp();

    gemm<V::kType, kAssign, kValueDim>(products, rows_of(shared.dout), rows_of(shared.k));
    const float delta[2] = {shared.delta[own_row(0)], shared.delta[own_row(1)]};
    gemm_wait<0>(products);
    const unsigned own_lane = opaque_lane();
#pragma unroll
    for (int block = 0; block < kKeys / 16; ++block) {  // 16 keys at a time, for want of registers.
      load_block<false>(p, block_address(shared.p, 16 * warp, block, own_lane));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const auto centred = [&](int at) { return fmaf(products[8 * block + at], arguments.scale, -delta[i % 2]); };
        const float2 pair = unpack(V::kType, p[i]);
        ds[4 * block + i] = pack(V::kType, pair.x * centred(2 * i), pair.y * centred(2 * i + 1));
      }
    }
    store_fragment(shared.ds, 16 * warp, ds, own_lane);
    fence_async();
    asm volatile("bar.arrive %0, %1;" ::"n"(kDsWritten), "n"(2 * kWarpgroup) : "memory");
    shared.step_full.arrive_as_warp();
  }

  // Takes the list's keys from `column` on.
  MAGI_DEVICE void run_step(const RotatedList& list, int column) {
    constexpr int kFirst = kFirstBox[0] * kBoxColumns, kSecond = kFirstBox[1] * kBoxColumns;
    float products[kKeys / 2];
    if (kMakesDs) issue_scores(products);
    const int next_key = key_of(list, column + kKeys);  // Any sooner, and a fence would wait for this load.
    if constexpr (kMakesDs) {
      uint32_t ds[kKeys / 4];
      compute_ds(products, list.count - column, ds);
      gemm<V::kType, kAdd>(dq_first, ds, columns_of(shared.k, kFirst));
      gemm<V::kType, kAdd>(dq_second, ds, columns_of(shared.k, kSecond));
    } else {
      asm volatile("bar.sync %0, %1;" ::"n"(kDsWritten), "n"(2 * kWarpgroup) : "memory");
      gemm<V::kType, kAdd, kKeys>(dq_first, rows_of(shared.ds), columns_of(shared.k, kFirst));
      gemm<V::kType, kAdd, kKeys>(dq_second, rows_of(shared.ds), columns_of(shared.k, kSecond));
    }

    const bool continues = column + kKeys < list.count;
    const WarpKeys next_keys(next_key);
    gemm_wait<1>(dq_first);
    sync_warpgroup(kOwnWarpgroup + !kMakesDs);
    if (continues) gather<0>(list, next_keys, next_key);
    gemm_wait<0>(dq_second);
    sync_warpgroup(kOwnWarpgroup + !kMakesDs);
    if (continues) gather<1>(list, next_keys, next_key);
  }

  MAGI_DEVICE void run() {
    for (unsigned number = 0;; ++number) {
      const TokenTile& tile = shared.tile(number);
      const RotatedList list(tile, shared.first_columns[number % 2]);
      const int count = list.count;
      if (count < 0) return;
      if (count) {
        const int key = key_of(list, 0);
        const WarpKeys keys(key);
        gather<0>(list, keys, key), gather<1>(list, keys, key);
      }
      if (kMakesDs && warp == 0) fetch_tile(shared.tile(number + 1), arguments.schedule, arguments.lists, false);
      const bool with_dsink = arguments.sinks.sink && uniform(tile.flags) & kFinal;
      if (count || with_dsink) write_statistics(tile, with_dsink);
      begin_dq(tile);
      meet(0);

      if (kMakesDs && count) shared.queries_full.wait(queries_parity), queries_parity ^= 1;
      if (kMakesDs && !count) shared.step_empty.wait(step_parity ^= 1), shared.step_full.arrive_as_warp();
      if (!kMakesDs && !count) prepare_tile(number + 1);
#pragma unroll 1
      for (int column = 0; column < count; column += kKeys) {
        if (!kMakesDs && column + kKeys >= count) prepare_tile(number + 1);
        run_step(list, column);
      }
      end_dq(tile);
      meet(1);
    }
  }
};

}  // namespace magi::gather
