// The state of a launch: its clusters, their CTAs and their warps.
#pragma once

#include <array>
#include <deque>
#include <memory>
#include <random>
#include <span>
#include <utility>

#include "program.h"

namespace emulator {

// The GPU, and how it behaves. __init__.py has the same fields.
struct Device {
  int major, minor, sms, shared_bytes;  // The shared memory that a CTA may have.
  int seed, count_conflicts;
};

struct Shape {
  unsigned x = 1, y = 1, z = 1;

  unsigned size() const { return x * y * z; }
  Shape point(unsigned index) const { return {index % x, index / x % y, index / x / y}; }
};

struct Launch {
  Kernel& kernel;
  Device device;
  Shape grid, block, cluster;
  size_t dynamic_shared_bytes;
  std::vector<char> parameters;
  std::vector<std::span<char>> tensors;  // All the global memory that it may touch.
  std::mt19937 random;

  // Copies that will end by signalling an mbarrier. The scheduler picks when.
  std::vector<std::function<void()>> in_flight;
  uint64_t events = 0;  // Counts what could end another warp's wait. While it stands still, the launch may be stuck.

  char* global(uint64_t address, int bytes);
};

void run(Launch& launch);
int ctas_per_sm(const Device& device, size_t shared_bytes);

// Shared memory is watched in chunks of 16 bytes.
constexpr int kChunk = 16;

struct Cta {
  struct Chunk {
    int readers = 0;                      // Asynchronous ones that no wait has ended.
    const Instruction* reader = nullptr;  // The last of them.
    const Instruction* writer = nullptr;  // The last store, unless a copy came after it.
    int fences = 0;                       // The CTA's count at that store.
  };
  struct NamedBarrier {
    int arrived = 0, expected = 0, phase = 0, votes = 0, voters = 0, last_votes = 0, last_voters = 0;
    const Instruction* aligned_wait = nullptr;  // Where warps wait in this phase, if that is an aligned instruction.
  };

  Launch& launch;
  std::deque<Cta>& cluster;
  Shape index;
  uint32_t rank;
  std::vector<uint32_t> shared;
  uint32_t shared_end;
  std::vector<Chunk> chunks;
  std::vector<std::unique_ptr<Warp>> warps;
  std::array<NamedBarrier, 16> barriers;
  int live_warps = 0, free_registers = 0, proxy_fences = 0;

  // An address in shared memory has the CTA's rank from bit 24 on. This gives that CTA.
  Cta& owner(uint32_t address);
  // These four take an address of this CTA, and check the access.
  char* at(uint32_t address, int bytes);
  char* store(uint32_t address, int bytes, const Instruction* writer);  // A copy passes no writer.
  char* begin_async_read(uint32_t address, const Instruction& reader);
  void end_async_read(uint32_t address) { --chunk(address).readers; }

 private:
  Chunk& chunk(uint32_t address) { return chunks[(address & 0xffffff) / kChunk]; }
};

// Work that a later wait ends, with the number of its commit group.
struct Pending {
  int group;
  std::function<void()> release, finish;  // The first frees the source.
};

struct Groups {
  std::deque<Pending> pending;
  int committed = 0;
  int64_t finished = 0;

  void add(std::function<void()> release, std::function<void()> finish) {
    pending.push_back({committed, std::move(release), std::move(finish)});
  }
  void release_before(int group) {
    for (Pending& x : pending)
      if (x.group < group && x.release) std::exchange(x.release, nullptr)();
  }
  void finish_one() { pending.front().finish(), pending.pop_front(), ++finished; }
  void finish_before(int group) {
    release_before(group);
    while (!pending.empty() && pending.front().group < group) finish_one();
  }
};

struct Warp {
  // Lanes that are at the same instruction.
  struct Path {
    int next;
    Lanes lanes;
    bool stalled = false;
  };
  // An action may set one of these. kPolled lets others run first, and kBlocked also repeats the instruction then.
  // After kSignalled the warp may sleep, so that those who waited for the signal run ahead of it.
  enum Outcome { kDone, kSignalled, kPolled, kBlocked };

  Cta& cta;
  int index;
  Lanes live;
  std::vector<Path> paths;  // In the order of their instructions.
  std::vector<std::array<uint32_t, 32>> rows;
  std::vector<char> locals;
  Outcome outcome = kDone;
  bool asleep = false;
  uint32_t priority = 0;
  int registers = 0, barrier_phase = -1;
  Lanes cluster_arrived, cluster_released;
  std::array<Groups, 32> copies, bulk_copies;  // By lane.
  Groups gemms;
  int gemms_awaited = 0;         // The groups of wgmma that this warp has waited for.
  std::vector<int> ready_after;  // For each row: how many groups that must be before it may be read.

  uint64_t get(Register x, int lane) const {
    return (rows[x.low][lane] ^ x.negated) | uint64_t{rows[x.high][lane]} << 32;
  }
  void set(Register x, int lane, uint64_t value) {
    rows[x.low][lane] = value;
    if (x.high) rows[x.high][lane] = value >> 32;
  }
  uint64_t address(const Operand& x, int lane) const { return get(x, lane) + x.offset; }
  Lanes where(Register predicate, Lanes among) const {
    uint32_t mask = 0;
    for (int lane = 0; lane < 32; ++lane) mask |= (rows[predicate.low][lane] & 1) << lane;
    return (predicate.negated ? ~mask : mask) & among;
  }
};

// memory.cpp. What an atomic or a reducing copy does to one element in memory.
using Reduction = std::function<void(char* memory, uint64_t operand)>;
Reduction reduction(const Instruction& in, Type type);
// Adds to an instruction's counts one access to shared memory, of that many bytes a lane.
void count_conflicts(const Warp& warp, Instruction& in, const Operand& address, Lanes lanes, int bytes);
const char* generic(Warp& warp, uint64_t address, int bytes);

// barriers.cpp. Changes an mbarrier's pending arrivals and bytes, and ends its phase if none are left.
uint64_t update_mbarrier(Cta& cta, uint32_t address, int arrivals, int bytes);
std::string describe_mbarrier(Cta& cta, uint32_t address);

// mma.cpp. Fails if `in` reads an accumulator of a wgmma that the warp has not waited for.
void check_accumulators(Warp& warp, const Instruction& in);

// XORs the index of a 16-byte chunk with that of its 128-byte line, as TMA and wgmma do. A span of 16 changes nothing.
inline uint32_t swizzled(uint32_t address, int span) { return address ^ (address >> 3 & (span - kChunk)); }

// tensor_map.cpp. A bulk copy moves chunks, of which only the first `bytes` may lie inside the tensor.
struct Piece {
  uint32_t shared;
  char* global;
  int bytes;
};
std::vector<Piece> box_pieces(Warp& warp, int lane, const Operand& tensor, uint32_t shared, bool is_store, Type& type);

}  // namespace emulator
