// The memory-bound passes around the attention kernels.
//
//   combine            split-KV: merges the splits' partial results and the sink, by lse and in a fixed order
//   preprocess         each row's lse in base 2, and D = rowsum(dO * O) - dlse
//   postprocess        dQ = scale * the fp32 accumulator, rounded
//   quantize_queries   Q rotated and rounded to bytes, and each row's terms
#include "common/error.h"
#include "common/scores.cuh"
#include "quantize/row_part.cuh"
#include "sm80/launch.h"

namespace magi::sm80 {
namespace {

constexpr int kThreads = kPassThreads;

unsigned blocks_for(int64_t threads) { return (threads + kThreads - 1) / kThreads; }
MAGI_DEVICE int64_t thread_number() { return int64_t{blockIdx.x} * kThreads + threadIdx.x; }

// A row's 8 columns from 8 * `chunk` on.
MAGI_DEVICE uint4& chunk_of(const RowTensor& tensor, int64_t token, int head, int chunk) {
  uint16_t* const row = static_cast<uint16_t*>(tensor.data) + token * tensor.row_stride + head * tensor.head_stride;
  return reinterpret_cast<uint4*>(row)[chunk];
}

// A thread takes 4 columns of a row. `out` is contiguous.
__global__ __launch_bounds__(kThreads, 1) void combine(Partials partials, int splits, int value_dim, const float* sink,
                                                       RowTensor out, float* lse) {
  const int64_t number = thread_number(), row = number / (out.columns / 4), column = number % (out.columns / 4) * 4;
  if (row >= partials.rows) return;
  float own_lse = sink ? sink[row % out.heads] : -INFINITY;
  float4 sums{};
#pragma unroll 4
  for (int split = 0; split < splits; ++split) {
    const int64_t slot = split * partials.rows + row;
    const float4 part = *reinterpret_cast<const float4*>(partials.out + slot * value_dim + column);
    const LseMerge merge(own_lse, partials.lse[slot]);
    const auto mixed = [&](float so_far, float more) { return so_far * merge.first + more * merge.second; };
    sums = {mixed(sums.x, part.x), mixed(sums.y, part.y), mixed(sums.z, part.z), mixed(sums.w, part.w)};
    own_lse = merge.lse;
  }
  static_cast<uint2*>(out.data)[number] = {pack(out.type, sums.x, sums.y), pack(out.type, sums.z, sums.w)};
  if (column == 0) lse[row] = own_lse;
}

// Eight threads take a row.
__global__ __launch_bounds__(kThreads) void preprocess(RowTensor out, RowTensor dout, const float* lse,
                                                       const float* dlse, int64_t tokens, RowStatistics* statistics) {
  const int64_t row = thread_number() / 8, token = row / out.heads;
  const int head = row % out.heads, chunks = token < tokens ? out.columns / 8 : 0;
  float delta = 0;
#pragma unroll 2
  for (int chunk = threadIdx.x % 8; chunk < chunks; chunk += 8) {
    const uint4 a = chunk_of(out, token, head, chunk), b = chunk_of(dout, token, head, chunk);
    const auto add = [&](uint32_t left, uint32_t right) {
      const float2 x = unpack(out.type, left), y = unpack(out.type, right);
      delta = fmaf(x.x, y.x, fmaf(x.y, y.y, delta));
    };
    add(a.x, b.x), add(a.y, b.y), add(a.z, b.z), add(a.w, b.w);
  }
#pragma unroll
  for (int distance = 1; distance < 8; distance *= 2) delta += __shfl_xor_sync(kAllLanes, delta, distance);
  if (threadIdx.x % 8 || token >= tokens) return;

  // A row that sees no key gets an lse of +inf, and so P = 0.
  const bool no_keys = lse[row] == -INFINITY;
  statistics[head * tokens + token] = {no_keys ? INFINITY : lse[row] * CUDART_L2E_F,
                                       no_keys ? 0 : (dlse ? dlse[row] : 0) - delta};
}

// A thread takes 8 columns of a row. Neighbouring threads take the 8 tokens of a group, as the accumulator has them.
__global__ __launch_bounds__(kThreads) void postprocess(DqAccumulator sums, RowTensor dq, int64_t tokens, float scale) {
  const int64_t number = thread_number() / 8, rows = number / (dq.columns / 8);
  const int64_t token = rows / dq.heads * 8 + threadIdx.x % 8;
  const int chunk = number % (dq.columns / 8), head = rows % dq.heads;
  if (token >= tokens) return;
  const float* const first = sums.at(head, token) + 64 * chunk;
  const float4 even = *reinterpret_cast<const float4*>(first), odd = *reinterpret_cast<const float4*>(first + 32);
  const auto pair = [&](float low, float high) { return pack(dq.type, low * scale, high * scale); };
  chunk_of(dq, token, head, chunk) = {pair(even.x, odd.x), pair(even.y, odd.y), pair(even.z, odd.z),
                                      pair(even.w, odd.w)};
}

// The rotation multiplies every product by kDim, which the terms undo.
template <int kDim>
__global__ __launch_bounds__(kThreads) void quantize_queries(RowTensor q, int64_t tokens, const uint16_t* scales,
                                                             const int* documents, int key_heads, bool integers,
                                                             uint8_t* bytes, RowTerms* terms) {
  using Own = Part<kDim>;
  const int64_t row = thread_number() / Own::kLanes, token = row / q.heads;
  const int head = row % q.heads, document = token < tokens ? documents[token] : 0;
  const uint16_t* const own =
      scales + (int64_t{document} * key_heads + head / (q.heads / key_heads)) * scales_size(kDim);
  Own part = Own::widen(document ? Own::fetch(HeadRows(q, head)[token]) : typename Own::Packed{}, q.type);
  part.rotate();

  const Own mean = Own::load(own, kKeyMean);
  float offset = 0;
#pragma unroll
  for (int i = 0; i < Own::kOwn; ++i) offset = fmaf(part.values[i], mean.values[i], offset);
#pragma unroll
  for (int distance = 1; distance < Own::kLanes; distance *= 2) offset += __shfl_xor_sync(kAllLanes, offset, distance);
  const float own_unit = unit(part.amax(), integers);
  if (token >= tokens) return;
  Own::store(bytes + row * kDim, part.rounded(integers, 1 / own_unit));
  if (threadIdx.x % Own::kLanes == 0)
    terms[row] = {own_unit * unit(key_reach(own, kDim), integers) / kDim, offset / kDim};
}

}  // namespace

void launch_combine(Partials partials, int splits, int value_dim, const float* sink, RowTensor out, float* lse,
                    cudaStream_t stream) {
  combine<<<blocks_for(partials.rows * out.columns / 4), kThreads, 0, stream>>>(partials, splits, value_dim, sink, out,
                                                                                lse);
  check(cudaGetLastError(), "launch the combine pass");
}

void launch_preprocess_backward(RowTensor out, RowTensor dout, const float* lse, const float* dlse, int64_t tokens,
                                RowStatistics* statistics, cudaStream_t stream) {
  preprocess<<<blocks_for(8 * tokens * out.heads), kThreads, 0, stream>>>(out, dout, lse, dlse, tokens, statistics);
  check(cudaGetLastError(), "launch the pass before backward");
}

void launch_postprocess_backward(DqAccumulator sums, RowTensor dq, int64_t tokens, float scale, cudaStream_t stream) {
  postprocess<<<blocks_for(sums.token_groups * dq.heads * dq.columns), kThreads, 0, stream>>>(sums, dq, tokens, scale);
  check(cudaGetLastError(), "launch the pass after backward");
}

void launch_quantize_queries(RowTensor q, int64_t tokens, const uint16_t* scales, const int* documents, int key_heads,
                             bool integers, uint8_t* bytes, RowTerms* terms, cudaStream_t stream) {
  const auto kernel = q.columns == 64 ? quantize_queries<64> : quantize_queries<128>;
  kernel<<<blocks_for(tokens * q.heads * q.columns / Part<64>::kOwn), kThreads, 0, stream>>>(
      q, tokens, scales, documents, key_heads, integers, bytes, terms);
  check(cudaGetLastError(), "launch the quantisation of q");
}

}  // namespace magi::sm80
