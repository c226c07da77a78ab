// Instructions that wait or signal: mbarriers, named barriers, the cluster's barrier, fences and setmaxnreg.
#include "machine.h"

namespace emulator {
namespace {

// It lives in its 8 bytes of shared memory, so a stray store breaks it as on a GPU.
struct Mbarrier {
  static constexpr int kMagic = 0x5a;
  int64_t bytes : 22, pending : 16, expected : 16;
  uint64_t phase : 1, magic : 8, unseen : 1;  // `unseen`: no thread has yet found that the last phase has ended.
};

Mbarrier& mbarrier_at(Cta& cta, uint32_t address, bool initialised = true) {
  if (address % 8) fail("the mbarrier at %#x is not aligned to 8 bytes", address);
  Mbarrier& barrier = *reinterpret_cast<Mbarrier*>(cta.at(address, 8));
  if (initialised && barrier.magic != Mbarrier::kMagic) fail("the mbarrier at %#x is not initialised", address);
  return barrier;
}

Action each_lane(auto act) {
  return [=](Warp& warp, Lanes lanes) {
    for (const int lane : lanes) act(warp, lane);
  };
}

Action mbarrier(Instruction& in) {
  if (in.has("init")) {
    return each_lane([&in](Warp& warp, int lane) {
      const int count = warp.get(in[1], lane);
      if (count < 1 || count > 32767) fail("an mbarrier cannot expect %d arrivals", count);
      mbarrier_at(warp.cta, warp.address(in[0], lane), false) = {0, count, count, 0, Mbarrier::kMagic};
    });
  }
  if (in.has("inval"))
    return each_lane([&in](Warp& warp, int lane) { mbarrier_at(warp.cta, warp.address(in[0], lane)).magic = 0; });
  if (in.has("test_wait") || in.has("try_wait")) {  // An arrival's state is its phase, so that serves as a parity.
    return each_lane([&in](Warp& warp, int lane) {
      Mbarrier& barrier = mbarrier_at(warp.cta, warp.address(in[1], lane));
      const bool ended = barrier.phase != (warp.get(in[2], lane) & 1);
      warp.set(in[0], lane, ended);
      if (ended) barrier.unseen = false;
      if (!ended) warp.outcome = Warp::kPolled;
    });
  }
  if (in.has("arrive")) {
    return each_lane([&in, expects = in.has("expect_tx")](Warp& warp, int lane) {
      const uint32_t address = warp.address(in[1], lane);
      const int number = in.operands.size() > 2 ? warp.get(in[2], lane) : 1;
      warp.set(in[0], lane,
               update_mbarrier(warp.cta.owner(address), address, expects ? -1 : -number, expects * number));
      warp.outcome = Warp::kSignalled;
    });
  }
  if (!in.has("expect_tx") && !in.has("complete_tx")) return {};
  return each_lane([&in, sign = in.has("expect_tx") ? 1 : -1](Warp& warp, int lane) {
    const uint32_t address = warp.address(in[0], lane);
    update_mbarrier(warp.cta.owner(address), address, 0, sign * warp.get(in[1], lane));
  });
}

// bar.sync, bar.arrive and bar.red. A warp counts as 32 threads. Without a count, all warps that have not exited meet.
Action named_barrier(Instruction& in) {
  in.members = Instruction::kWholeWarp;
  const int reduces = in.has("red");
  const bool waits = !in.has("arrive"), counted = std::ssize(in.operands) > 1 + 2 * reduces;
  const bool aligned = in.name() == "bar" || in.has("aligned");
  return [=, &in](Warp& warp, Lanes lanes) {
    const uint32_t number = warp.get(in[reduces], *lanes), expected = counted ? warp.get(in[reduces + 1], *lanes) : 0;
    if (number > 15 || expected % 32) fail("there is no barrier %u for %u threads", number, expected);
    Cta::NamedBarrier& barrier = warp.cta.barriers[number];
    const int everyone = 32 * warp.cta.live_warps;
    if (warp.barrier_phase < 0) {
      if (barrier.arrived && (barrier.expected ?: everyone) != int(expected ?: everyone))
        fail("barrier %u is in use for %d threads", number, barrier.expected ?: everyone);
      if (waits && aligned) {
        const Instruction* const other = std::exchange(barrier.aligned_wait, &in);
        if (other && other != &in)
          fail("barrier %u is aligned, but another warp waits at another instruction: %s", number,
               other->source.c_str());
      }
      warp.barrier_phase = barrier.phase, barrier.expected = expected, barrier.arrived += 32, ++warp.cta.launch.events;
      if (reduces) barrier.votes += std::popcount(warp.where(in.operands.back(), lanes).mask);
      barrier.voters += std::popcount(lanes.mask);
    }
    if (barrier.phase == warp.barrier_phase && barrier.arrived >= (barrier.expected ?: everyone))
      barrier = {.phase = barrier.phase + 1, .last_votes = barrier.votes, .last_voters = barrier.voters};
    if (waits && barrier.phase == warp.barrier_phase) return void(warp.outcome = Warp::kBlocked);
    warp.barrier_phase = -1, warp.outcome = Warp::kSignalled, ++warp.cta.launch.events;
    if (!reduces) return;
    const int votes = barrier.last_votes;
    for (const int lane : lanes)
      warp.set(in[0], lane, in.has("popc") ? votes : in.has("or") ? votes > 0 : votes == barrier.last_voters);
  };
}

// It counts threads, and leaves out those that have exited.
Action cluster_barrier(Instruction& in) {
  return [arrives = in.has("arrive")](Warp& warp, Lanes lanes) {
    if (arrives) warp.cluster_arrived = warp.cluster_arrived | lanes;
    bool complete = true;
    for (Cta& cta : warp.cta.cluster)
      for (const auto& other : cta.warps) complete &= !(other->live & ~other->cluster_arrived);
    for (Cta& cta : warp.cta.cluster)
      for (const auto& other : cta.warps)
        if (complete) other->cluster_released = std::exchange(other->cluster_arrived, 0);
    if (!arrives && lanes & ~warp.cluster_released) return void(warp.outcome = Warp::kBlocked);
    if (!arrives) warp.cluster_released = warp.cluster_released & ~lanes;
    warp.outcome = Warp::kSignalled, ++warp.cta.launch.events;
  };
}

// A warp that asks for registers waits until others have given up enough.
Action set_registers(Instruction& in) {
  in.members = Instruction::kWholeWarp;
  return [&in](Warp& warp, Lanes lanes) {
    const int count = warp.get(in[0], *lanes), more = count - warp.registers;
    if (count < 24 || count > 256 || count % 8 || (in.has("inc") ? more < 0 : more > 0))
      fail("a thread with %d registers cannot do that", warp.registers);
    if (more > warp.cta.free_registers) return void(warp.outcome = Warp::kBlocked);
    warp.cta.free_registers -= more, warp.registers = count, ++warp.cta.launch.events;
  };
}

}  // namespace

uint64_t update_mbarrier(Cta& cta, uint32_t address, int arrivals, int bytes) {
  Mbarrier& barrier = mbarrier_at(cta, address);
  const uint64_t phase = barrier.phase;
  if (barrier.pending + arrivals < 0) fail("the mbarrier at %#x gets more arrivals than its phase expects", address);
  if (arrivals && barrier.unseen) fail("no thread has waited for the last phase of the mbarrier at %#x", address);
  if (std::abs(barrier.bytes + bytes) >= 1 << 20) fail("the mbarrier at %#x counts 2^20 bytes or more", address);
  barrier.pending += arrivals, barrier.bytes += bytes, ++cta.launch.events;
  if (!barrier.pending && !barrier.bytes) barrier.pending = barrier.expected, barrier.phase ^= 1, barrier.unseen = true;
  return phase;
}

std::string describe_mbarrier(Cta& cta, uint32_t address) {
  const Mbarrier& x = mbarrier_at(cta, address);
  char text[200];
  snprintf(text, sizeof(text), "the mbarrier at %#x has parity %d, and lacks %d of %d arrivals and %d bytes", address,
           int(x.phase), int(x.pending), int(x.expected), int(x.bytes));
  return text;
}

Action decode_barrier(Instruction& in) {
  const std::string& name = in.name();
  if (name == "mbarrier") return mbarrier(in);
  if (name == "setmaxnreg") return set_registers(in);
  if (name == "nanosleep") return [](Warp& warp, Lanes) { warp.outcome = Warp::kPolled; };
  if (name == "fence" && in.has("async") && !in.has("global"))
    return [](Warp& warp, Lanes) { ++warp.cta.proxy_fences; };
  // Memory is sequentially consistent here, and kernels run one after another.
  if (name == "fence" || name == "membar" || name == "griddepcontrol") return [](Warp&, Lanes) {};
  if (name != "bar" && name != "barrier") return {};
  if (in.has("warp")) return in.members = Instruction::kMaskOperand, [](Warp&, Lanes) {};
  return in.has("cluster") ? cluster_barrier(in) : named_barrier(in);
}

}  // namespace emulator
