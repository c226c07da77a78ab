// What consumer Blackwell runs in place of ampere_backward_tight.cu: tiles that need fewer registers.
#include "sm80/backward.cuh"

namespace magi::sm80 {

const AddKernels added[] = {
    add_backward<kAda, kBf16Scores, 64, 128, 192>(),
    add_backward<kAda, kFp16Scores, 64, 128, 192>(),
};

}  // namespace magi::sm80
