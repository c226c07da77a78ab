// The 8-bit kernels for Ampere, which has no E4M3: INT8 scores, and P V in bf16.
#include "sm80/forward.cuh"

namespace magi::sm80 {

const AddKernels added[] = {
    add_forward<kAmpere, kInt8Scores, 64, 128>(),
};

}  // namespace magi::sm80
