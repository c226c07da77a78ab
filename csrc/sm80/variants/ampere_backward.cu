// The backward kernels for 99 KB of shared memory that every GPU from Ampere on runs.
#include "sm80/backward.cuh"

namespace magi::sm80 {

const AddKernels added[] = {
    add_backward<kAmpere, kBf16Scores, 256>(),
    add_backward<kAmpere, kFp16Scores, 256>(),
};

}  // namespace magi::sm80
