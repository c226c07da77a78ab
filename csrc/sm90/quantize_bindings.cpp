// What Python calls before Hopper's 8-bit forward: see magi/kernels/hopper/quantizer.py.
#include "sm90/tensors.h"

namespace magi {
namespace {

void tile_keys(Tensor k8, Tensor v8, Tensor key_scales, Tensor edges, Tensor tiled_k, Tensor tiled_v,
               Tensor tile_scales) {
  if (tile_scales.numel() == 0) return;
  const StreamScope scope(tile_scales);
  const bool integers = holds_integers(k8);
  launch_tile_keys({data<uint8_t>(k8), data<uint8_t>(v8), data<float>(key_scales), integers},
                   {data<uint8_t>(tiled_k), data<uint8_t>(tiled_v), data<float>(tile_scales), integers},
                   data<int>(edges), tile_scales.size(0), k8.size(1), k8.size(2), scope.stream);
}

void quantize_tiles(Tensor k, Tensor v, Tensor documents, Tensor scales, Tensor is_short, Tensor edges, Tensor tiled_k,
                    Tensor tiled_v, Tensor tile_scales) {
  if (k.numel() == 0 || tile_scales.numel() == 0) return;
  const StreamScope scope(tile_scales);
  launch_quantize_tiles(
      {rows(k), rows(v), data<int>(documents), k.size(0)}, data<uint16_t>(scales), data<bool>(is_short),
      {data<uint8_t>(tiled_k), data<uint8_t>(tiled_v), data<float>(tile_scales), holds_integers(tiled_k)},
      data<int>(edges), tile_scales.size(0), scope.stream);
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(tile_keys, tile_keys)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(quantize_tiles, quantize_tiles)

}  // namespace magi
