// The other backward kernels for 99 KB. They need every register, and would spill a few on Blackwell.
#include "sm80/backward.cuh"

namespace magi::sm80 {

const AddKernels added[] = {
    add_backward<kAmpere, kBf16Scores, 64, 128, 192>(),
    add_backward<kAmpere, kFp16Scores, 64, 128, 192>(),
};

}  // namespace magi::sm80
