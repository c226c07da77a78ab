// The kernels whose tiles gain from an A100's 163 KB of shared memory.
#include "sm80/backward.cuh"
#include "sm80/forward.cuh"

namespace magi::sm80 {

const AddKernels added[] = {
    add_forward<kA100, kBf16Scores, 256>(),
    add_forward<kA100, kFp16Scores, 256>(),
    add_backward<kA100, kBf16Scores, 128, 256>(),
    add_backward<kA100, kFp16Scores, 128, 256>(),
};

}  // namespace magi::sm80
