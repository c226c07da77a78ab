// Tiles in shared memory: how they are filled from global memory, read as operands, and used to store results.
#pragma once

#include <numeric>

#include "common/fragment.cuh"
#include "sm80/launch.h"

namespace magi::sm80 {

// threadIdx.x, read anew. Otherwise the compiler keeps what is made from it in registers across a main loop.
MAGI_DEVICE unsigned fresh_thread() {
  unsigned thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread;
}

// The opposite: a value that the compiler must keep across a loop, where it would compute it again in each step.
template <typename T>
MAGI_DEVICE T kept(T value) {
  if constexpr (sizeof(T) == 8) {
    asm volatile("" : "+l"(value));
  } else {
    asm volatile("" : "+r"(value));
  }
  return value;
}

// Rows of one head of a tensor, in global memory.
struct GlobalRows {
  char* origin;  // Of the tensor's row 0.
  uint32_t stride;
  int start;
  int rows, bytes;  // Past these, a copy reads zeros and a store is dropped.

  MAGI_DEVICE static GlobalRows of(const Operand& tensor, int start, int rows, unsigned head, int first_byte = 0) {
    return {tensor.data + head * tensor.head_stride + first_byte, tensor.row_stride, start, rows,
            tensor.row_bytes - first_byte};
  }

  MAGI_DEVICE char* at(int row, unsigned byte) const { return below(origin, start + row) + byte; }

  // In PTX, or the compiler regroups the sums into many instructions of 64 bits, and keeps their parts in registers.
  MAGI_DEVICE char* below(char* address, int count) const {
    asm("mad.wide.u32 %0, %1, %2, %0;" : "+l"(address) : "r"(count), "r"(stride));
    __builtin_assume(__isGlobal(address));
    return address;
  }
};

// Stored as boxes of up to kBoxBytes a row. The 16-byte chunks of a box's row are swizzled, so that the same chunk of 8
// neighbouring rows lies in all 32 banks. `row` is a multiple of 16 below, and a `block` is 32 bytes of those rows.
template <int kOwnRows, int kRowBytes, int kBoxBytes = 128>
struct alignas(128) SmemTile {
  static constexpr int kRows = kOwnRows, kWidth = std::gcd(kRowBytes, kBoxBytes), kChunks = kWidth / 16;
  static_assert(kChunks > 1 && kRows % 16 == 0);
  uint8_t bytes[kRows * kRowBytes];

  // Where a chunk lies in the first box.
  MAGI_DEVICE static unsigned swizzled(unsigned own_row, unsigned chunk) {
    return own_row * kWidth + (chunk ^ own_row / (8 / kChunks) % kChunks) * 16;
  }

  // Moves a place in the first 16 rows' first block to other rows and another block.
  MAGI_DEVICE static unsigned moved(unsigned place, unsigned row, unsigned block) {
    place ^= block % (kChunks / 2) * 32;
    // In a NarrowTile the compiler would make the sum an OR, which takes a register where an offset takes none.
    if constexpr (kBoxBytes == 32) asm("" : "+r"(place));
    return place + row * kWidth + block / (kChunks / 2) * (kRows * kWidth);
  }

  // Where this lane points ldmatrix in a block's four 8 x 8 matrices, if the second lies below the first or beside it.
  MAGI_DEVICE static unsigned lane_place(bool below) {
    const unsigned own = lane();
    return below ? swizzled(own % 16, own / 16) : swizzled(own % 8 + own / 16 * 8, own / 8 % 2);
  }

  // Operands for `gemm`. In the first two the product sums along the tile's rows, and in the others down its columns.
  MAGI_DEVICE uint4 left(int row, int block) const { return load<false>(row, block, lane_place(true)); }
  MAGI_DEVICE uint4 right(int row, int block, unsigned place = lane_place(false)) const {
    return load<false>(row, block, place);
  }
  MAGI_DEVICE uint4 left_transposed(int row, int block) const { return load<true>(row, block, lane_place(false)); }
  MAGI_DEVICE uint4 right_transposed(int row, int block, unsigned place = lane_place(true)) const {
    return load<true>(row, block, place);
  }

  // The inverse of `left`.
  MAGI_DEVICE void store(int row, int block, uint4 operand) {
    const unsigned own = lane(), place = swizzled(own / 4, 0) + own % 4 * 4;
    const auto word = [&](int half, int chunk) -> uint32_t& {
      return *reinterpret_cast<uint32_t*>(bytes + moved(place ^ chunk * 16, row, block) + half * 8 * kWidth);
    };
    word(0, 0) = operand.x, word(1, 0) = operand.y, word(0, 1) = operand.z, word(1, 1) = operand.w;
  }

 private:
  template <bool kTransposed>
  MAGI_DEVICE uint4 load(int row, int block, unsigned place) const {
    const uint32_t address = shared_address(bytes) + moved(place, row, block);
    uint4 words;
#define MAGI_LDMATRIX(how)                                                               \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)              \
               : "r"(address)                                                            \
               : "memory")
    if constexpr (kTransposed) {
      MAGI_LDMATRIX(".trans");
    } else {
      MAGI_LDMATRIX("");
    }
#undef MAGI_LDMATRIX
    return words;
  }
};

// Each block is a box, so one register addresses them all, where a wide tile takes four. Copies into it are slower.
template <int kRows, int kRowBytes>
using NarrowTile = SmemTile<kRows, kRowBytes, 32>;

// Copies a word of 4, 8 or 16 bytes, or zeros, from global to shared memory while the thread does other work: by
// cp.async, or on Turing through registers. Other threads see it after `finish`, `wait_for_copies` and a barrier.
template <Family kFamily, typename Word>
struct WordCopy {
  MAGI_DEVICE void start(void* target, const void* source, bool wanted) {
    const int size = wanted ? sizeof(Word) : 0;
    if constexpr (sizeof(Word) == 16) {
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(target)), "l"(source), "r"(size)
                   : "memory");
    } else {
      asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(shared_address(target)), "l"(source),
                   "r"(size), "n"(sizeof(Word))
                   : "memory");
    }
  }
  MAGI_DEVICE void finish(void*) const {}
};

template <typename Word>
struct WordCopy<kTuring, Word> {
  Word word;
  MAGI_DEVICE void start(void*, const void* source, bool wanted) {
    word = wanted ? __ldg(static_cast<const Word*>(source)) : Word{};
  }
  MAGI_DEVICE void finish(void* target) const { *static_cast<Word*>(target) = word; }
};

template <Family kFamily>
MAGI_DEVICE void wait_for_copies() {
  if constexpr (kFamily != kTuring) asm volatile("cp.async.wait_all;" ::: "memory");
}

// Calls `visit(pass, place in the tile, address, whether it is within the rows)` with this thread's chunks, where
// kThreads neighbours share a tile. Neighbouring threads take the chunks of one row of a box.
template <typename Tile, int kThreads>
MAGI_DEVICE void for_each_chunk(unsigned thread, const GlobalRows& rows, auto visit) {
  constexpr int kPassRows = kThreads / Tile::kChunks;
  static_assert(sizeof(Tile) % (16 * kThreads) == 0);
  const unsigned line = thread % kThreads / Tile::kChunks, chunk = thread % Tile::kChunks;
  const int first_row = line % Tile::kRows, first_byte = line / Tile::kRows * Tile::kWidth + chunk * 16;
  char* const first = rows.at(first_row, first_byte);
#pragma unroll
  for (int pass = 0; pass < int(sizeof(Tile)) / 16 / kThreads; ++pass) {
    const int lines = pass * kPassRows, row = lines % Tile::kRows, byte = lines / Tile::kRows * Tile::kWidth;
    visit(pass, Tile::swizzled(line + lines % 8, chunk) + lines / 8 * 8 * Tile::kWidth,
          (row ? rows.below(first, row) : first) + byte, first_row + row < rows.rows & first_byte < rows.bytes - byte);
  }
}

// WordCopy for a whole tile.
template <Family kFamily, typename Tile, int kThreads>
struct TileCopy {
  WordCopy<kFamily, uint4> chunks[sizeof(Tile) / 16 / kThreads];

  MAGI_DEVICE void start(Tile& tile, const GlobalRows& source, unsigned thread = threadIdx.x) {
    for_each_chunk<Tile, kThreads>(thread, source, [&](int pass, unsigned place, const char* address, bool wanted) {
      chunks[pass].start(tile.bytes + place, address, wanted);
    });
  }

  MAGI_DEVICE void finish(Tile& tile) const {
    for_each_chunk<Tile, kThreads>(threadIdx.x, {},
                                   [&](int pass, unsigned place, auto...) { chunks[pass].finish(tile.bytes + place); });
  }
};

// For a copy that is waited for at once.
template <Family kFamily, int kThreads, typename Tile>
MAGI_DEVICE void copy_tile(Tile& tile, const GlobalRows& source) {
  TileCopy<kFamily, Tile, kThreads> copy;
  copy.start(tile, source, fresh_thread()), copy.finish(tile);
}

// The first of the two columns that elements 4 * n and 4 * n + 1 of an accumulator have. P V in E4M3 leaves them in
// another order, kByFours: see forward_8bit.cuh.
template <bool kByFours>
MAGI_DEVICE int column_of(int n) {
  return kByFours ? n / 2 * 16 + lane() % 4 * 4 + n % 2 * 2 : n * 8 + lane() % 4 * 2;
}

// Rounds a band of an accumulator, and stores it in whole 128 bytes by way of the warp's own `staging`.
template <bool kByFours = false, int kCount>
MAGI_DEVICE void store_rounded(HalfType type, const GlobalRows& target, const float (&values)[kCount],
                               SmemTile<16, 4 * kCount>& staging) {
  using Tile = SmemTile<16, 4 * kCount>;
#pragma unroll
  for (int i = 0; i < kCount; i += 2) {
    const unsigned column = column_of<kByFours>(i / 4 % 2);
    const unsigned place = Tile::swizzled(lane() / 4, column / 8) + column % 8 * 2;
    *reinterpret_cast<uint32_t*>(staging.bytes + Tile::moved(place, 8 * row_of(i), i / 8)) =
        pack(type, values[i], values[i + 1]);
  }
  __syncwarp();
  for_each_chunk<Tile, 32>(fresh_thread(), target, [&](int, unsigned place, char* address, bool wanted) {
    if (wanted) *reinterpret_cast<uint4*>(address) = *reinterpret_cast<const uint4*>(staging.bytes + place);
  });
  __syncwarp();
}

template <typename V, typename Storage>
MAGI_DEVICE Storage& shared_memory() {
  static_assert(sizeof(Storage) <= kSharedBudget<V::kFamily, V::kCtasPerSm>);
  extern __shared__ __align__(128) uint8_t bytes[];
  return *reinterpret_cast<Storage*>(bytes);
}

}  // namespace magi::sm80
