// The last pass before Hopper's 8-bit forward: K rounded to each tile's scale, and each tile of V transposed.
//
//   tile_keys        from the bytes of quantize_keys, which may have come from other ranks
//   quantize_tiles   from k and v themselves, in one pass with the bits of those two
//
// A CTA has 2 * dim threads and takes one tile of one head. Of v, a thread has 4 channels of 16 keys. In the result,
// the keys of each 16 are in the order in which the forward kernel's threads hold P: 0, 1, 8, 9, 2, 3, 10, 11, etc.
#include "common/error.h"
#include "quantize/key_bytes.cuh"
#include "sm90/launch.h"

namespace magi {
namespace {

constexpr int kChunks = kQuantizedKeys / 16;

// A CTA's tile, and this thread's place in it.
template <int kDim>
struct Tile {
  int number, head, heads, start, stop;

  // With `lanes` threads to a key, the CTA takes the tile's in several rounds.
  MAGI_DEVICE int key(int round, int lanes) const { return start + (round * 2 * kDim + threadIdx.x) / lanes; }
  MAGI_DEVICE int last() const { return max(stop - 1, 0); }
  MAGI_DEVICE int64_t place(int key) const { return int64_t{key} * heads + head; }

  // Which 4 channels and which 16 keys of v. A warp has 8 of the first by 4 of the second, so that it both reads and
  // writes whole sectors.
  MAGI_DEVICE static int word() { return threadIdx.x / 4 % (kDim / 4); }
  MAGI_DEVICE static int chunk() { return threadIdx.x / kDim * 4 + threadIdx.x % 4; }

  // The whole CTA calls this. It stores and returns the largest scale of the tile's keys.
  MAGI_DEVICE float store_scale(float* scales, float own) const {
    const float largest = block_max(fmaxf(own, kLeastValue));
    if (threadIdx.x == 0) scales[place(number)] = largest;
    return largest;
  }

  MAGI_DEVICE void store_transposed(uint8_t* v, const uint32_t (&rows)[16]) const {
    uint32_t columns[4][4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
#pragma unroll
      for (int pair = 0; pair < 2; ++pair) {
        const uint32_t bytes = pair ? 0x7362 : 0x5140, near = __byte_perm(rows[2 * i], rows[2 * i + 1], bytes),
                       far = __byte_perm(rows[2 * i + 8], rows[2 * i + 9], bytes);
        columns[2 * pair][i] = __byte_perm(near, far, 0x5410),
                    columns[2 * pair + 1][i] = __byte_perm(near, far, 0x7632);
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      reinterpret_cast<uint4*>(v)[((int64_t{number} * kDim + 4 * word() + i) * heads + head) * kChunks + chunk()] = {
          columns[i][0], columns[i][1], columns[i][2], columns[i][3]};
    }
  }
};

MAGI_DEVICE uint32_t rescale(uint32_t word, bool integers, float factor) {
  if (integers) {
    const char4 own = reinterpret_cast<const char4&>(word);
    return pack_bytes(true, {float(own.x), float(own.y), float(own.z), float(own.w)}, factor);
  }
  return pack_bytes(false, reinterpret_cast<const __nv_fp8x4_e4m3&>(word).operator float4(), factor);
}

// The keys may be rounded in place.
template <int kDim>
__global__ void tile_keys(KeyBytes by_key, KeyBytes by_tile, const int* edges, int heads) {
  constexpr int kRounds = 4, kLanes = kDim / 16;
  const int number = blockIdx.x / heads;
  const Tile<kDim> tile{number, int(blockIdx.x % heads), heads, edges[number], edges[number + 1]};
  uint4 keys[kRounds];
  float scales[kRounds], largest = 0;
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    if (tile.key(round, kLanes) >= tile.stop) continue;
    keys[round] =
        reinterpret_cast<const uint4*>(by_key.k)[tile.place(tile.key(round, kLanes)) * kLanes + threadIdx.x % kLanes];
    largest = fmaxf(largest, scales[round] = by_key.scales[tile.place(tile.key(round, kLanes))]);
  }
  uint32_t rows[16];
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const int key = tile.start + tile.chunk() * 16 + i;
    rows[i] =
        key < tile.stop ? __ldg(reinterpret_cast<const uint32_t*>(by_key.v + tile.place(key) * kDim) + tile.word()) : 0;
  }

  largest = tile.store_scale(by_tile.scales, largest);
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    if (tile.key(round, kLanes) >= tile.stop) continue;
    const auto again = [&](uint32_t four) { return rescale(four, by_key.integers, scales[round] / largest); };
    reinterpret_cast<uint4*>(by_tile.k)[tile.place(tile.key(round, kLanes)) * kLanes + threadIdx.x % kLanes] = {
        again(keys[round].x), again(keys[round].y), again(keys[round].z), again(keys[round].w)};
  }
  tile.store_transposed(by_tile.v, rows);
}

// In the next two, a thread whose key is past the tile's end reads the last one instead, as of document 0.
template <HalfType kType, bool kIntegers, int kDim>
MAGI_DEVICE void quantize_tile_of_k(const Tile<kDim>& tile, const Keys& keys, HeadScales<kDim> scales,
                                    const bool* is_short, const KeyBytes& by_tile) {
  using Own = RoundedKey<kDim>::Own;
  constexpr int kRounds = 2;
  static_assert(kRounds * 2 * kDim == kQuantizedKeys * Own::kLanes);
  const HeadRows k(keys.k, tile.head);
  RoundedKey<kDim> rounded[kRounds]{};
  // The registers hold the keys of one round, so those of the second wait in L2.
  if (tile.key(1, Own::kLanes) < tile.stop) Own::prefetch(k[tile.key(1, Own::kLanes)]);
#pragma unroll 1
  for (int round = 0; round < kRounds; ++round) {
    const int key = tile.key(round, Own::kLanes);
    const int document = key < tile.stop ? __ldg(keys.documents + key) : 0;
    const typename Own::Packed packed = Own::fetch(k[min(key, tile.last())]);
    rounded[0] = rounded[1];
    rounded[1] = round_key<kType, kIntegers>(packed, document, scales, is_short);
  }
  const float largest = tile.store_scale(by_tile.scales, fmaxf(rounded[0].scale, rounded[1].scale));
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    const int key = tile.key(round, Own::kLanes);
    if (key >= tile.stop) return;
    const float factor = rounded[round].scale / largest;
#pragma unroll
    for (uint32_t& word : rounded[round].bytes.words) word = rescale(word, kIntegers, factor);
    Own::store(by_tile.k + tile.place(key) * kDim, rounded[round].bytes);
  }
}

template <HalfType kType, int kDim>
MAGI_DEVICE void quantize_tile_of_v(const Tile<kDim>& tile, const Keys& keys, HeadScales<kDim> scales,
                                    uint8_t* by_tile) {
  // Eight lanes have the same 16 keys, and each looks up the documents of two.
  const int first = tile.start + tile.chunk() * 16;
  int two_documents[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int key = first + lane() / 4 * 2 + i;
    two_documents[i] = key < tile.stop ? __ldg(keys.documents + key) : 0;
  }
  const HeadRows v(keys.v, tile.head);
  const uint16_t* row = v[min(first, tile.last())] + 4 * tile.word();
  uint2 packed[16];
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    packed[i] = __ldg(reinterpret_cast<const uint2*>(row));
    if (i < tile.last() - first) row += v.stride;
  }

  uint32_t rows[16];
  float4 factors;
  int previous = -1;
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const int document = __shfl_sync(kAllLanes, two_documents[i % 2], i / 2 * 4 + lane() % 4);
    if (document != previous) {
      const uint2 reaches = __ldg(reinterpret_cast<const uint2*>(scales[document] + kValueReach * kDim) + tile.word());
      const float2 low = unpack(kBf16, reaches.x), high = unpack(kBf16, reaches.y);
      factors = {value_factor(low.x), value_factor(low.y), value_factor(high.x), value_factor(high.y)};
    }
    previous = document;
    const float2 low = unpack(kType, packed[i].x), high = unpack(kType, packed[i].y);
    const uint32_t bytes = pack_e4m3({scaled_value(low.x, factors.x), scaled_value(low.y, factors.y),
                                      scaled_value(high.x, factors.z), scaled_value(high.y, factors.w)});
    rows[i] = document ? bytes : 0;
  }
  tile.store_transposed(by_tile, rows);
}

// A CTA takes only k or only v. The two kinds take turns in the grid, since k's arithmetic can then run while v's rows
// are awaited. The last tiles come first, as measure_keys has left those in L2.
template <int kDim, HalfType kType, bool kIntegers>
__global__ __launch_bounds__(2 * kDim, 384 / kDim) void quantize_tiles(Keys keys, const uint16_t* table,
                                                                       const bool* is_short, KeyBytes by_tile,
                                                                       const int* edges) {
  const int heads = keys.k.heads, turn = (gridDim.x - 1 - blockIdx.x) / heads, number = turn / 2;
  const Tile<kDim> tile{number, int(blockIdx.x % heads), heads, edges[number], edges[number + 1]};
  const HeadScales<kDim> scales(table, heads, tile.head);
  if (turn % 2) return quantize_tile_of_k<kType, kIntegers>(tile, keys, scales, is_short, by_tile);
  quantize_tile_of_v<kType>(tile, keys, scales, by_tile.v);
}

}  // namespace

void launch_tile_keys(KeyBytes by_key, KeyBytes by_tile, const int* edges, int tiles, int heads, int dim,
                      cudaStream_t stream) {
  const auto kernel = dim == 64 ? tile_keys<64> : tile_keys<128>;
  kernel<<<tiles * heads, 2 * dim, 0, stream>>>(by_key, by_tile, edges, heads);
  check(cudaGetLastError(), "launch the tiling of k and v");
}

void launch_quantize_tiles(Keys keys, const uint16_t* scales, const bool* is_short, KeyBytes by_tile, const int* edges,
                           int tiles, cudaStream_t stream) {
  const auto kernel = instantiation(
      keys.k, by_tile.integers, [](auto dim, auto type, auto integers) { return quantize_tiles<dim, type, integers>; });
  kernel<<<2 * tiles * keys.k.heads, 2 * keys.k.columns, 0, stream>>>(keys, scales, is_short, by_tile, edges);
  check(cudaGetLastError(), "launch the quantisation of k and v by tile");
}

}  // namespace magi
