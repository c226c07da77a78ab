// The backward kernel for picks by token, on a shared latent: V is K's first 512 columns.
//
//   P = exp2(Q K^T * scale * log2(e) - lse * log2(e))        dS = P * (dO V^T - D) * scale
//   dQ += dS K        dK += dS^T Q + P^T dO                  D = rowsum(dO * O) - dlse
//
// dK's two products share an accumulator, so dS includes the scale. In fp16 that would cost a small dS its digits. So P
// and dS are both multiplied by the *gain*, a power of 2 near 1 / scale, and dQ and dK are divided by it.
//
// The kernel is persistent. A work tile's rows are up to 64 heads of one token, and a step takes 64 keys of its list.
// dQ stays in registers. Each step's dK goes to fp32 sums by atomics, 144 KB of them, which cost more than its GEMMs.
// So one warpgroup does nothing else, and its atomics flow while the others load and compute the next step.
//
// Warpgroups
//   0   The dS warpgroup. Computes S, P, dP and dS, and holds 256 columns of dQ. Its first warp fetches the work tiles.
//   1   Holds the other columns of dQ, and reads dS from shared memory. Its first warp prepares the next work tile.
//   2   The dK warpgroup. Takes P and dS into registers, and then computes dK and adds it, 64 columns at a time. As a
//       token's last step frees the boxes of Q and dO, it loads the next token's by TMA.
//
// K has room for only one step, so there is no producer. The first two warpgroups each gather the columns of K that
// their dQ reads, in two *parts*, as soon as that GEMM is through with a part. They run up to two steps ahead of the
// third, and use that time between tokens to store dQ and to compute the next D.
//
// Barriers in GatherBackwardStorage   means                               arrives              waits
//   queries_full                      Q and dO have arrived               TMA                  warpgroups 0 and 2
//   keys_full[part]                   that part of K has arrived          warpgroups 0 and 1   warpgroup 0
//   step_full                         P, dS and `key_rows` are written    warpgroup 0          warpgroup 2
//   step_empty                        they have been read                 warpgroup 2          warpgroup 0
//   tile_edge                         lse and D are written; dQ has left  warpgroups 0 and 1   warpgroups 0 and 1
//
// A work tile without keys counts as one empty step, so the ring of work tiles never overruns the dK warpgroup.
//
// Shared memory at dim 576: Q 72 KB, dO 64 KB, K 72 KB, P and dS 8 KB each. dQ leaves through K's buffer.
#pragma once

#include "sm90/gather/work.cuh"
#include "sm90/tile_scheduler.cuh"
#include "sm90/wgmma.cuh"

namespace magi::gather {

// Named barriers: one between the first two warpgroups, and one within each of the three.
constexpr int kDsWritten = 1, kOwnWarpgroup = 2;

template <typename V>
struct GatherBackwardStorage {
  // The dS warpgroup can be two work tiles ahead of the dK warpgroup, and has then fetched a third.
  static constexpr int kTileSlots = 4;

  SmemTile<kHeads, V::kKeyDim> q;
  SmemTile<kHeads, kValueDim> dout;
  SmemTile<kKeys, V::kKeyDim> k;
  SmemTile<kHeads, kKeys> p, ds;
  int key_rows[2][kKeys];            // Of two steps in turn, since they are written when their gather starts.
  float lse[kHeads], delta[kHeads];  // In base 2 and over the gain; and times the scale.
  TokenTile tiles[kTileSlots];
  int first_columns[2];  // Of two work tiles in turn: see `first_column`.
  Mbarrier queries_full, keys_full[2], step_full, step_empty, tile_edge;

  MAGI_DEVICE void init() {
    queries_full.init(1), keys_full[0].init(2 * kWarpgroup), keys_full[1].init(2 * kWarpgroup);
    step_full.init(4), step_empty.init(4), tile_edge.init(8);
    fence_barrier_init();
  }

  MAGI_DEVICE TokenTile& tile(unsigned number) { return tiles[number % kTileSlots]; }
};

// Four 8 x 8 matrices, each as it is or transposed. Lane i gives the address of row i % 8 of matrix i / 8.
template <bool kTransposed>
MAGI_DEVICE void load_block(uint32_t* words, uint32_t address) {
#define MAGI_LOAD_BLOCK(how)                                                             \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])          \
               : "r"(address)                                                            \
               : "memory")
  if constexpr (kTransposed) {
    MAGI_LOAD_BLOCK(".trans");
  } else {
    MAGI_LOAD_BLOCK("");
  }
#undef MAGI_LOAD_BLOCK
}

}  // namespace magi::gather
