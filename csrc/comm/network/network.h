// All that magi asks of NVSHMEM.
#pragma once

#include <string>

#include "comm/launch.h"

namespace magi {

// Why NVSHMEM cannot be started in this process, or nothing.
std::string network_refusal();

std::string new_network_id();

// Collective. Returns a symmetric arena, or null if it does not fit.
void* start_network(const std::string& id, int pe, int pes, int64_t bytes);

void launch_network_walk(const Transfer& transfer, const Walk& steps);

// Ends when all that this process has put has arrived. Not collective.
void launch_drain(cudaStream_t stream);

}  // namespace magi
