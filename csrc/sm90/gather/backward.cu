// Starts the warpgroups of backward.cuh, and finishes dK's sums after them.
#include "sm90/gather/backward_dk.cuh"
#include "sm90/gather/backward_dq.cuh"

namespace magi::gather {
namespace {

template <typename V>
__global__ __launch_bounds__(kThreads, 1) void backward(const __grid_constant__ GatherBackward arguments) {
  auto& shared = shared_memory<GatherBackwardStorage<V>>();
  if (threadIdx.x == 32) shared.init(), prefetch_tensor_maps(arguments.q, arguments.out, arguments.dout, arguments.dq);
  pdl_wait();
  const unsigned warp = uniform(threadIdx.x / 32);
  if (warp == 0) fetch_tile(shared.tiles[0], arguments.schedule, arguments.lists, true);
  if (threadIdx.x == 0) shared.first_columns[0] = first_column(arguments, shared.tiles[0]);
  __syncthreads();

  if (warp < 4) {
    alloc_registers<kDqRegisters>();
    DqWarpgroup<V, true>{arguments, shared, warp}.run();
  } else if (warp < 8) {
    alloc_registers<kDqRegisters>();
    DqWarpgroup<V, false>{arguments, shared, warp - 4}.run();
  } else {
    dealloc_registers<kDkRegisters>();
    DkWarpgroup<V>{arguments, shared, warp - 8}.run();
  }
}

constexpr int kFinishThreads = 256;

// A thread takes 16 columns. Word i of them has columns 2 * i and 2 * i + 1, and those 8 further on.
__global__ __launch_bounds__(kFinishThreads) void finish_dk(float4* sums, int64_t blocks, uint4* rounded,
                                                            HalfType type) {
  pdl_wait_and_launch_dependents();
  const int64_t block = int64_t{blockIdx.x} * kFinishThreads + threadIdx.x;
  if (block >= blocks) return;
  float4* const words = sums + 4 * block;
  const float4 a = words[0], b = words[1], c = words[2], d = words[3];
  if (rounded) {
    rounded[2 * block] = {pack(type, a.x, a.y), pack(type, b.x, b.y), pack(type, c.x, c.y), pack(type, d.x, d.y)};
    rounded[2 * block + 1] = {pack(type, a.z, a.w), pack(type, b.z, b.w), pack(type, c.z, c.w), pack(type, d.z, d.w)};
  } else {
    words[0] = {a.x, a.y, b.x, b.y}, words[1] = {c.x, c.y, d.x, d.y};
    words[2] = {a.z, a.w, b.z, b.w}, words[3] = {c.z, c.w, d.z, d.w};
  }
}

}  // namespace

void launch_backward(const GatherBackward& arguments, const Launch& launch) {
  with_latent(launch.kind,
              [&]<typename V>(V) { launch_persistent<GatherBackwardStorage<V>, backward<V>>(arguments, 1, launch); });
}

void launch_finish_dk(float* sums, int64_t count, void* rounded, HalfType type, cudaStream_t stream) {
  const int64_t blocks = count / 16;
  launch_pdl(finish_dk, {unsigned((blocks + kFinishThreads - 1) / kFinishThreads), kFinishThreads}, stream,
             "launch the pass that finishes dK", reinterpret_cast<float4*>(sums), blocks, static_cast<uint4*>(rounded),
             type);
}

}  // namespace magi::gather
