// Kernels that start while the one before them in their stream ends, which saves about 2 µs each.
#pragma once

#include <cuda_runtime.h>

#include "common/error.h"
#include "common/sync.cuh"

namespace magi {

// Must come before a chained kernel's first use of global memory. The compiler may move a read-only load (`__ldg`)
// above it, unless that load's address comes from a later one.
MAGI_DEVICE void await_kernel_before() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// The same for a short kernel, which lets the next one's blocks in at once. Behind a long kernel they would sit on the
// multiprocessors that it has left to transfers.
MAGI_DEVICE void join_chain() {
  await_kernel_before();
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
}

struct Grid {
  unsigned blocks;
  dim3 threads;
  size_t shared_bytes = 0;
  unsigned cluster = 1;
};

void launch_chained(auto kernel, Grid grid, cudaStream_t stream, const char* what, const auto&... arguments) {
  cudaLaunchAttribute attributes[] = {
      {.id = cudaLaunchAttributeProgrammaticStreamSerialization, .val = {.programmaticStreamSerializationAllowed = 1}},
      {.id = cudaLaunchAttributeClusterDimension, .val = {.clusterDim = {grid.cluster, 1, 1}}}};
  const cudaLaunchConfig_t config{grid.blocks, grid.threads, grid.shared_bytes,
                                  stream,      attributes,   grid.cluster > 1 ? 2u : 1u};
  check(cudaLaunchKernelEx(&config, kernel, arguments...), what);
}

}  // namespace magi
