#pragma once

namespace magi {

// Raise it, here and in magi/core.py, whenever Python and the libraries change what they pass each other.
constexpr int kInterface = 16;

}  // namespace magi
