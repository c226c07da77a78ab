// Messages between nodes, by NVSHMEM's put-with-signal. Its own waits have no limit, so flags are polled.
#include "comm/network/network.h"

#include <nvshmem.h>
#include <nvshmemx.h>

#include "comm/protocol.cuh"

namespace magi {
namespace {

// Also serves the small messages within the node, so that an exchange needs one launch.
struct NetworkWire {
  __device__ static bool reached(const Step& step, uint64_t* flag, uint64_t least) {
    return (step.pe < 0 || nvshmem_uint64_test(flag, NVSHMEM_CMP_GE, least)) && NodeWire::reached(step, flag, least);
  }

  __device__ static void signal(const Step& step, uint64_t* flag, uint64_t value) {
    step.pe < 0 ? NodeWire::signal(step, flag, value) : nvshmemx_signal_op(flag, value, NVSHMEM_SIGNAL_SET, step.pe);
  }

  __device__ static void deliver(const Step& step) {
    if (step.pe < 0) return NodeWire::deliver(step);
    __threadfence_system();  // The network card reads the outbox.
    __syncthreads();
    nvshmemx_putmem_signal_nbi_block(step.slot(), step.outbox, step.bytes, &step.mirror->filled, filled_epoch(step),
                                     NVSHMEM_SIGNAL_SET, step.pe);
  }
};

// A put returns before its data has left.
__global__ void drain() { nvshmem_quiet(); }

std::string release_name(int major, int minor) { return std::to_string(major) + "." + std::to_string(minor); }

}  // namespace

std::string network_refusal() {
  int major, minor, patch;
  nvshmemx_vendor_get_version_info(&major, &minor, &patch);
  const auto loaded = release_name(major, minor);
  const auto linked = release_name(NVSHMEM_VENDOR_MAJOR_VERSION, NVSHMEM_VENDOR_MINOR_VERSION);
  if (loaded != linked) return "this process has loaded NVSHMEM " + loaded + ", but magi was built with " + linked;
  if (nvshmemx_init_status() != NVSHMEM_STATUS_NOT_INITIALIZED) return "another library or job has started NVSHMEM";
  return "";
}

std::string new_network_id() {
  nvshmemx_uniqueid_t id = NVSHMEMX_UNIQUEID_INITIALIZER;
  if (nvshmemx_get_uniqueid(&id)) throw std::runtime_error("NVSHMEM could not make an id: its messages say why");
  return {reinterpret_cast<const char*>(&id), sizeof(id)};
}

void* start_network(const std::string& packed_id, int pe, int pes, int64_t bytes) {
  const auto id = unpack<nvshmemx_uniqueid_t>(packed_id);
  nvshmemx_init_attr_t attributes = NVSHMEMX_INIT_ATTR_INITIALIZER;
  if (nvshmemx_set_attr_uniqueid_args(pe, pes, &id, &attributes) ||
      nvshmemx_init_attr(NVSHMEMX_INIT_WITH_UNIQUEID, &attributes)) {
    throw std::runtime_error("NVSHMEM could not start: its messages say why");
  }
  return nvshmem_malloc(bytes);
}

void launch_network_walk(const Transfer& transfer, const Walk& steps) {
  launch(walk<NetworkWire>, steps.blocks, kThreads, transfer.stream, transfer, steps.steps, steps.starts);
}

void launch_drain(cudaStream_t stream) { launch(drain, 1, 1, stream); }

}  // namespace magi
