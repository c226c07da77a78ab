// Combines each row's copies, in their order, and then the owner's own. One pass reads each once and rounds once.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cmath>
#include <cstring>
#include <type_traits>

#include "comm/launch.h"
#include "comm/rows.cuh"

namespace magi {
namespace {

template <typename T>
using WideOf = std::conditional_t<sizeof(T) == 2, float, T>;

// Held as whole words. Halves would be unpacked right behind their load, and the next load would wait for that.
template <typename T, int kCount>
struct alignas(sizeof(T) * kCount) Vector {
  using Word = std::conditional_t<sizeof(T) == 2 && kCount % 2 == 0, uint32_t, T>;
  Word words[sizeof(T) * kCount / sizeof(Word)];
};

template <typename T, int kCount>
struct Part {
  Vector<T, kCount> vector;
  WideOf<T> lse;
};

// Under kMerges, a running softmax: `sums` and `weight` are relative to the largest lse so far.
template <typename Wide, int kCount, bool kMerges>
struct Total {
  Wide sums[kCount] = {}, weight = 0, peak = kMerges ? -INFINITY : 0;

  template <typename T>
  __device__ void add(const Part<T, kCount>& part) {
    Wide old = 1, share = 1;
    if constexpr (kMerges) {
      if (part.lse == -INFINITY) return;  // An empty part may hold anything.
      const bool higher = part.lse > peak;
      (higher ? old : share) = exp(-fabs(part.lse - peak));
      if (higher) peak = part.lse;
    }
    weight = weight * old + share;
    T values[kCount];
    memcpy(values, &part.vector, sizeof(values));
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums[i] = sums[i] * old + share * Wide(values[i]);
  }

  template <typename T>
  __device__ Vector<T, kCount> rounded(bool averaged) {
    if (kMerges && weight != 0) scale([share = 1 / weight](Wide sum) { return sum * share; });
    if (averaged && weight != 0) scale([&](Wide sum) { return sum / weight; });
    T values[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = T(sums[i]);
    Vector<T, kCount> result;
    memcpy(&result, values, sizeof(values));
    return result;
  }

  __device__ void scale(auto function) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums[i] = function(sums[i]);
  }
};

template <typename T, int kCount, bool kMerges>
__device__ Part<T, kCount> load(const void* vectors, int64_t at, const void* lses, int64_t head) {
  return {static_cast<const Vector<T, kCount>*>(vectors)[at], kMerges ? static_cast<const WideOf<T>*>(lses)[head] : 0};
}

template <typename In, typename Out, int kCount, bool kMerges>
__global__ void __launch_bounds__(kThreads) combine(Combination job) {
  using Wide = WideOf<Out>;
  constexpr int kUnroll = kMerges || kCount == 8 ? 3 : 4;  // What the registers hold.
  const int64_t head_width = job.dim / kCount, width = job.heads * head_width;
  const int64_t *firsts = job.stretches.table(), *shifts = firsts + job.stretches.count + 2;
  const Share share(job.rows * width, kGrid);
  if (share.first >= share.end) return;
  Cursor stretch(job.stretches, width, share.first);

  for (int64_t base = share.first; base < share.end; base += kUnroll * warpSize) {
    // Find the copies of a few vectors. What has none stays untouched where the result is `own`.
    int first[kUnroll], count[kUnroll], most = 0;
    int64_t head[kUnroll];
    Part<Out, kCount> own[kUnroll];
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) {
      const int64_t at = base + i * warpSize;
      count[i] = -1;
      if (at >= share.end) continue;
      stretch.advance(at);
      first[i] = firsts[stretch.index];
      const int found = firsts[stretch.index + 1] - first[i];
      if (!found && job.own == job.result) continue;
      most = max(most, count[i] = found);
      head[i] = kMerges ? at / head_width : 0;
      if (job.own) own[i] = load<Out, kCount, kMerges>(job.own, at, job.own_lse, head[i]);
    }

    // All loads of a layer start before the first is needed.
    Total<Wide, kCount, kMerges> totals[kUnroll];
    for (int layer = 0; layer < most; ++layer) {
      Part<In, kCount> parts[kUnroll];
#pragma unroll
      for (int i = 0; i < kUnroll; ++i) {
        if (layer >= count[i]) continue;
        const int64_t shift = shifts[first[i] + layer], at = base + i * warpSize + shift * width;
        parts[i] = load<In, kCount, kMerges>(job.copies, at, job.copies_lse, head[i] + shift * job.heads);
      }
#pragma unroll
      for (int i = 0; i < kUnroll; ++i) {
        if (layer < count[i]) totals[i].add(parts[i]);
      }
    }

#pragma unroll
    for (int i = 0; i < kUnroll; ++i) {
      const int64_t at = base + i * warpSize;
      if (count[i] < 0) continue;
      if (job.own) totals[i].add(own[i]);
      static_cast<Vector<Out, kCount>*>(job.result)[at] = totals[i].template rounded<Out>(job.op == kAverage);
      if constexpr (kMerges) {
        const bool leads = at == head[i] * head_width;
        if (leads) static_cast<Wide*>(job.result_lse)[head[i]] = totals[i].peak + log(totals[i].weight);
      }
    }
  }
}

template <typename In, typename Out, bool kMerges = false>
void launch_as(const Combination& job) {
  if constexpr (!kMerges && std::is_same_v<In, Out> && !std::is_integral_v<In>) {
    if (job.op == kMerge) return launch_as<In, Out, true>(job);
  }
  constexpr int kCount = 16 / sizeof(Out);
  const auto bits = reinterpret_cast<uintptr_t>(job.copies) | reinterpret_cast<uintptr_t>(job.own) |
                    reinterpret_cast<uintptr_t>(job.result) | job.dim * sizeof(Out);
  const Grid grid(job.rows * job.heads * job.dim * sizeof(Out), job.sms);
  const auto kernel = bits % 16 ? combine<In, Out, 1, kMerges> : combine<In, Out, kCount, kMerges>;
  launch(kernel, grid.blocks, grid.threads, job.stream, job);
}

template <typename Narrow>
void launch_narrow(const Combination& job) {
  job.result_type == kFloat32 ? launch_as<Narrow, float>(job) : launch_as<Narrow, Narrow>(job);
}

}  // namespace

void launch_combine(const Combination& job) {
  switch (job.copies_type) {
    case kFloat16:
      return launch_narrow<__half>(job);
    case kBFloat16:
      return launch_narrow<__nv_bfloat16>(job);
    case kFloat32:
      return launch_as<float, float>(job);
    case kFloat64:
      return launch_as<double, double>(job);
    case kInt64:
      return launch_as<int64_t, int64_t>(job);
  }
}

}  // namespace magi
