// What Python calls before an 8-bit forward: see magi/kernels/hopper/quantizer.py.
#include "attention/tensors.h"

namespace magi {
namespace {

Keys keys(Tensor k, Tensor v, Tensor seen) { return {rows(k), rows(v), data<bool>(seen), k.size(0)}; }

void survey(Tensor k, Tensor v, Tensor seen, Tensor found) {
  const Place place(found);
  launch_survey(keys(k, v, seen), data<float>(found), found.size(0), place.stream);
}

void quantize_keys(Tensor k, Tensor v, Tensor seen, Tensor scales, Tensor k8, Tensor v8) {
  if (k.numel() == 0) return;
  const Place place(k);
  launch_quantize_keys(keys(k, v, seen), data<float>(scales), holds_integers(k8), data<uint8_t>(k8), data<uint8_t>(v8),
                       place.stream);
}

void quantize_queries(Tensor q, Tensor scales, double scale, Tensor q8, Tensor terms) {
  if (q.numel() == 0) return;
  const Place place(q);
  launch_quantize_queries(rows(q), q.size(0), data<float>(scales), holds_integers(q8), scale, data<uint8_t>(q8),
                          data<float2>(terms), place.stream);
}

void turn_values(Tensor v8, Tensor edges, Tensor turned) {
  if (turned.numel() == 0) return;
  const Place place(turned);
  launch_turn_values(rows(v8), data<int>(edges), turned.size(0) / v8.size(2), data<void>(turned), place.stream);
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(survey, survey)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(quantize_keys, quantize_keys)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(quantize_queries, quantize_queries)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(turn_values, turn_values)

}  // namespace magi
