// What magi/kernels/hopper/gather.py calls. It has checked the tensors and allocated the results.
#include "sm90/gather/launch.h"
#include "sm90/tensors.h"

namespace magi::gather {
namespace {

// A work tile's rows are the heads of one token, so those two change places.
CUtensorMap map_by_token(Tensor tensor, int box_heads) {
  RowTensor swapped = rows(tensor);
  std::swap(swapped.row_stride, swapped.head_stride);
  swapped.heads = tensor.size(0);
  return make_tensor_map(swapped, box_heads);
}

KeyLists key_lists(Tensor q, Tensor k, Tensor keys, Tensor counts, int first_token, MaybeTensor flags) {
  const int heads = q.size(1), key_heads = k.size(1), mask_heads = keys.size(1);
  const int groups = std::max(key_heads, mask_heads), group_heads = heads / groups;
  return {.keys = data<int>(keys),
          .counts = data<int>(counts),
          .tokens = int(keys.size(0)),
          .mask_heads = mask_heads,
          .columns = int(keys.size(2)),
          .first_token = first_token,
          .flags = data<int>(flags),
          .heads = heads,
          .group_heads = group_heads,
          .tiles_per_group = (group_heads + kHeads - 1) / kHeads,
          .groups_per_key_head = groups / key_heads,
          .groups_per_mask_head = groups / mask_heads,
          .k = rows(k)};
}

TileScheduler token_scheduler(const KeyLists& lists, Tensor counter) {
  TileScheduler schedule{};
  schedule.counter = data<unsigned>(counter), schedule.capacity = lists.tokens;
  schedule.head_groups = lists.heads / lists.group_heads * lists.tiles_per_group;
  if (int64_t{schedule.capacity} * schedule.head_groups > std::numeric_limits<int>::max() / 2)
    throw std::runtime_error("tokens x head groups must stay below 2^30");
  return schedule;
}

KernelKind kind_of(Tensor q) { return {rows(q).type, int(q.size(2)), false}; }

// `partials` has room for `partial_warps` of each work tile: see GatherForward.
void gather_forward(Tensor q, Tensor k, Tensor keys, Tensor counts, int first_token, MaybeTensor flags, Tensor counter,
                    Tensor out, Tensor lse, MaybeTensor sink, MaybeTensor max_logits, MaybeTensor partials,
                    int partial_warps, double scale, int sm_margin, int64_t margin_stream, Callback launched) {
  const StreamScope scope(q);
  const KeyLists lists = key_lists(q, k, keys, counts, first_token, flags);
  const LogitScales factors = scales(scale, 0);
  launch_forward({.q = map_by_token(q, kHeads),
                  .schedule = token_scheduler(lists, counter),
                  .lists = lists,
                  .consumers = {.out = rows(out),
                                .lse = data<float>(lse),
                                .sink = data<float>(sink),
                                .max_logits = data<float>(max_logits),
                                .scales = factors,
                                .threshold = rescale_threshold(factors, max_logits.has_value()),
                                .tokens_log2 = 0,
                                .cluster = 1,
                                .capped = false,
                                .separate_values = false},
                  .partials = data<float4>(partials),
                  .partial_warps = partial_warps},
                 launch_in(scope, kind_of(q), sm_margin, margin_stream, launched));
}

// It adds to `dk_sums`, and counts in `steps_done`.
void gather_backward(Tensor q, Tensor k, Tensor keys, Tensor counts, int first_token, MaybeTensor flags, Tensor counter,
                     Tensor out, Tensor dout, Tensor lse, MaybeTensor dlse, MaybeTensor sink, MaybeTensor dsink,
                     Tensor dq, MaybeTensor partial, Tensor dk_sums, MaybeTensor steps_done, double scale,
                     int sm_margin, int64_t margin_stream, Callback launched) {
  const StreamScope scope(q);
  const KeyLists lists = key_lists(q, k, keys, counts, first_token, flags);
  const int gain_log2 = std::clamp(std::floor(-std::log2(scale)), 0.0, 14.0);  // P times the gain must fit fp16.
  launch_backward({.q = map_by_token(q, kHeads),
                   .out = map_by_token(out, kHeads),
                   .dout = map_by_token(dout, kHeads),
                   .dq = map_by_token(dq, 16),
                   .schedule = token_scheduler(lists, counter),
                   .lists = lists,
                   .out_rows = rows(out),
                   .dout_rows = rows(dout),
                   .lse = data<float>(lse),
                   .dlse = data<float>(dlse),
                   .sinks = {data<float>(sink), data<float>(dsink)},
                   .partial = data<float>(partial),
                   .dk_sums = data<float>(dk_sums),
                   .steps_done = data<unsigned>(steps_done),
                   .scale = float(scale),
                   .scale_log2 = scales(scale, 0).log2,
                   .gain_log2 = float(gain_log2),
                   .inverse_gain = std::ldexp(1.0f, -gain_log2)},
                  launch_in(scope, kind_of(q), sm_margin, margin_stream, launched));
}

// `dk` is contiguous, and either the sums themselves or has 16 bits.
void finish_gathered_dk(Tensor sums, Tensor dk) {
  if (sums.numel() == 0) return;
  const StreamScope scope(sums);
  void* const rounded = dk.dtype().bits == 16 ? data<void>(dk) : nullptr;
  launch_finish_dk(data<float>(sums), sums.numel(), rounded, rows(dk).type, scope.stream);
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(gather_forward, gather_forward)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(gather_backward, gather_backward)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(finish_gathered_dk, finish_gathered_dk)

}  // namespace magi::gather
