// The tile shapes and constants that Hopper's kernels for picks by token are compiled with. docs/gather-kernels.md
// gives the reasons, and magi/kernels/hopper/tuning.py has those that choose a launch.
#pragma once

namespace magi::gather {

// The kernels serve a shared latent of this many columns, or of 64 more. The values are those first columns.
constexpr int kValueDim = 512;
constexpr int kHeads = 64, kKeys = 64;  // The rows of a work tile, and the keys of a step.

// Threads gather the keys and wgmma reads them, for which the PTX manual asks for a proxy fence. It costs a MEMBAR.
constexpr bool kFenceGatheredRows = true;

// The registers of a thread in backward's two warpgroups that hold dQ, and in the third. They add up to 504. ptxas
// needs 32 beside the operands of wgmma, so each of the two has room for 160 of those.
constexpr int kDqRegisters = 192, kDkRegisters = 120;

}  // namespace magi::gather
