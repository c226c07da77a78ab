// What Python calls before an 8-bit forward: see magi/kernels/hopper/quantizer.py.
#include "attention/tensors.h"

namespace magi {
namespace {

Keys keys(Tensor k, Tensor v, Tensor seen) { return {rows(k), rows(v), data<bool>(seen), k.size(0)}; }

void survey(Tensor k, Tensor v, Tensor seen, Tensor found) {
  const Place place(found);
  launch_survey(keys(k, v, seen), data<float>(found), found.size(0), place.stream);
}

void settle(Tensor found, int64_t count, Tensor scales) {
  const Place place(found);
  launch_settle(data<float>(found), found.size(0), scales.size(0), scales.size(0) / found.size(1), found.size(3), count,
                data<float>(scales), place.stream);
}

void quantize_keys(Tensor k, Tensor v, Tensor seen, Tensor scales, Tensor k8, Tensor v8) {
  if (k.numel() == 0) return;
  const Place place(k);
  launch_quantize_keys(keys(k, v, seen), data<float>(scales), scales.size(0) / k.size(1), holds_integers(k8),
                       data<uint8_t>(k8), data<uint8_t>(v8), place.stream);
}

void turn_values(Tensor v8, Tensor edges, Tensor turned) {
  if (turned.numel() == 0) return;
  const Place place(turned);
  launch_turn_values(rows(v8), data<int>(edges), turned.size(0) / v8.size(2), data<void>(turned), place.stream);
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(survey, survey)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(settle, settle)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(quantize_keys, quantize_keys)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(turn_values, turn_values)

}  // namespace magi
