// The tile shapes and tuning constants that the mma.sync kernels are compiled with. docs/ampere.md gives the reasons.
// Python reads the shapes from the library, so they stand only here.
#pragma once

namespace magi::sm80 {

// A family is a set of instructions and a budget of shared memory. magi/kernels/ampere/library.py says which GPU takes
// which. kA100 and kAda have only the kernels that differ from kAmpere's. Consumer Blackwell counts as kAda.
enum Family { kTuring, kAmpere, kA100, kAda };

// The most shared memory that each of an SM's kCtas may have. From Ampere on, the SM keeps back 1 KB for each.
template <Family kFamily, int kCtas>
constexpr int kSharedBudget = (kFamily == kTuring ? 64 / kCtas : (kFamily == kA100 ? 164 : 100) / kCtas - 1) << 10;

// Every kernel runs this many warps on an SM, in one CTA or two, so that a thread may have 255 registers.
constexpr int kWarpsPerSm = 8;

// There are kernels for the key dims 64, 128, 192 and 256. Each has one value dim.
constexpr int value_dim(int key_dim) { return key_dim == 192 ? 128 : key_dim; }

constexpr int kForwardQueries = 128;

struct ForwardTiles {
  int warps;
  int keys;                    // Of a step.
  int q_columns_in_registers;  // The rest of Q stays in shared memory.
};

constexpr ForwardTiles forward_tiles(Family family, int key_dim, bool quantized) {
  if (family == kTuring) return {key_dim == 64 ? 4 : 8, quantized ? 64 : 32, key_dim};
  if (key_dim == 64) return {4, 64, family == kAda ? 32 : 64};
  if (key_dim == 128 && family != kAda) return {4, 32, quantized ? 96 : 64};
  if (key_dim <= 192) return {8, 64, 128};
  return {8, family == kA100 ? 64 : 32, 128};
}

struct BackwardTiles {
  bool paired = false;  // Whether two warps have the same keys, one for dV and one for dK.
  int warps = 8;
  int keys = 128;              // Of a work tile.
  int queries;                 // Of a step.
  int span, chunk;             // The queries whose S a warp holds at once, and those whose dP it does.
  int dq_rows = 32;            // The height of a warp's part of a step's dQ.
  int column_splits = 1;       // Warps that have the same keys, and each some of the columns of dK and dV.
  int v_columns_in_registers;  // The rest of V stays in shared memory.
  int q_buffers = 2;           // 1 needs a third barrier, and copies that pass through registers.
};

// A pair holds all of its K and V in registers.
constexpr BackwardTiles paired_tiles(int keys, int queries, int chunk, int dim) {
  return {.paired = true,
          .keys = keys,
          .queries = queries,
          .span = chunk,
          .chunk = chunk,
          .dq_rows = queries < 32 ? 16 : 32,
          .v_columns_in_registers = dim};
}

constexpr BackwardTiles backward_tiles(Family family, int key_dim) {
  if (family == kTuring && key_dim == 64) return {.queries = 64, .span = 64, .chunk = 32, .v_columns_in_registers = 64};
  if (family == kTuring) return {.queries = 32, .span = 16, .chunk = 16, .v_columns_in_registers = 128, .q_buffers = 1};
  if (key_dim == 64)
    return {.warps = 4, .queries = 32, .span = 16, .chunk = 16, .v_columns_in_registers = family == kAda ? 32 : 64};
  if (key_dim == 128 && family == kAda) return {.queries = 64, .span = 32, .chunk = 16, .v_columns_in_registers = 128};
  if (key_dim == 128) return paired_tiles(128, family == kA100 ? 64 : 32, 16, 128);
  if (key_dim == 192 && family == kAda)
    return {.keys = 64, .queries = 64, .span = 32, .chunk = 32, .column_splits = 2, .v_columns_in_registers = 128};
  if (key_dim == 192) return {.queries = 32, .span = 16, .chunk = 16, .dq_rows = 16, .v_columns_in_registers = 96};
  return family == kA100 ? paired_tiles(64, 32, 32, 256) : paired_tiles(64, 16, 16, 256);
}

// How far a logit may exceed its row's running max before that is updated, in base 2.
constexpr float kRescaleThreshold = 6;
// How large a row's sum may be after steps with a frozen max, before that is updated.
constexpr float kCatchUpSum = 0x1p24f;

}  // namespace magi::sm80
