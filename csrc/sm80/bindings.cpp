// What Python calls. magi/kernels/ampere has checked the tensors, picked the kernel and allocated the results.
#include <tvm/ffi/container/shape.h>

#include <bit>
#include <limits>

#include "common/architectures.h"
#include "common/tensors.h"
#include "common/version.h"
#include "sm80/launch.h"

namespace magi::sm80 {

std::vector<Kernel>& kernels() {
  static std::vector<Kernel> all;
  return all;
}

namespace {

int kernel_count() { return kernels().size(); }

tvm::ffi::Shape describe(int number) {
  const Kernel& own = kernels().at(number);
  return {own.family,     own.backward,    own.softcap,
          own.type,       own.key_dim,     own.value_dim,
          own.queries,    own.keys,        kWarpsPerSm / own.warps,
          own.value_bits, own.shared_bytes};
}

bool has_code(int number, int device) {
  const DeviceScope scope(device);
  return can_run(kernels().at(number).function);
}

Operand operand(Tensor tensor) {
  const int size = tensor.dtype().bits / 8;
  const int64_t row_stride = tensor.size(0) > 1 ? tensor.stride(0) * size : 0;
  if (row_stride > std::numeric_limits<uint32_t>::max())
    throw std::runtime_error("rows must lie less than 4 GiB apart");
  if (tensor.size(1) >> kHeadBits) throw std::runtime_error("batch x heads must stay below 2^24");
  return {data<char>(tensor), tensor.stride(1) * size, uint32_t(row_stride), int(tensor.size(2) * size)};
}

Schedule schedule_of(Tensor descriptors, Tensor runs, Tensor edges, Tensor bitmasks, int head_groups, int section,
                     int splits) {
  const int mask_heads = descriptors.size(0), capacity = descriptors.size(1);
  if (int64_t{capacity} * head_groups * splits > std::numeric_limits<int>::max())
    throw std::runtime_error("tiles x heads must stay below 2^31");
  if (head_groups % mask_heads) throw std::runtime_error("a head group must lie within one mask head");
  return {data<TileDescriptor>(descriptors),
          data<TileRun>(runs),
          data<int>(edges),
          data<BitmaskRows>(bitmasks),
          capacity,
          head_groups,
          head_groups / mask_heads,
          std::min(section, head_groups),
          splits};
}

// `shared_bytes` may be more than the kernel needs.
void launch(const Kernel& kernel, int shared_bytes, auto& arguments, cudaStream_t stream) {
  const Schedule& schedule = arguments.schedule;
  void* parameters[] = {&arguments};
  check(cudaFuncSetAttribute(kernel.function, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
        "size shared memory");
  check(cudaLaunchKernel(kernel.function, schedule.capacity * schedule.head_groups * schedule.splits, 32 * kernel.warps,
                         parameters, shared_bytes, stream),
        "launch attention");
}

// `pack` is a power of 2. With several `splits`, the combine pass follows. The last four tensors are for 8 bits.
void forward(int number, int shared_bytes, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse,
             MaybeTensor partial_out, MaybeTensor partial_lse, MaybeTensor sink, MaybeTensor max_logits,
             Tensor descriptors, Tensor runs, Tensor edges, Tensor bitmasks, double scale, double softcap, int pack,
             int section, int splits, MaybeTensor document_scales, MaybeTensor documents, MaybeTensor terms,
             MaybeTensor key_scales) {
  if (descriptors.numel() == 0 || out.numel() == 0) return;
  const StreamScope scope(q);
  const Kernel& kernel = kernels().at(number);
  const int heads = q.size(1), key_heads = k.size(1), group = heads / key_heads, packs = (group + pack - 1) / pack;
  ForwardArguments arguments{
      .q = operand(q),
      .k = operand(k),
      .v = operand(v),
      .out = operand(out),
      .type = rows(out).type,
      .heads = heads,
      .key_heads = key_heads,
      .lse = data<float>(lse),
      .sink = data<float>(sink),
      .max_logits = data<float>(max_logits),
      .partials = {data<float>(partial_out), data<float>(partial_lse), lse.numel()},
      .schedule = schedule_of(descriptors, runs, edges, bitmasks, key_heads * packs, section, splits),
      .tokens_log2 = std::countr_zero(unsigned(kForwardQueries / pack)),
      .group = group,
      .packs = packs,
      .scales = scales(scale, softcap),
      .capped = softcap > 0,
      .quantization = {data<uint16_t>(document_scales), data<int>(documents), data<RowTerms>(terms),
                       key_scales.has_value() ? operand(key_scales.value()) : Operand{}},
  };
  if (kernel.max_logits_apart && arguments.max_logits) {
    launch(kernel, shared_bytes, arguments, scope.stream);
    arguments.max_logits = nullptr;
  }
  launch(kernel, shared_bytes, arguments, scope.stream);
  if (splits > 1)
    launch_combine(arguments.partials, splits, kernel.value_dim, arguments.sink, rows(out), arguments.lse,
                   scope.stream);
}

DqAccumulator accumulator(Tensor sums) { return {data<float>(sums), sums.size(1), int(sums.size(2) / 8)}; }

// dK and dV have 16 bits or 32. If several CTAs share keys, they must have 32 and hold zeros.
void backward(int number, int shared_bytes, Tensor q, Tensor k, Tensor v, Tensor dout, Tensor statistics,
              Tensor dq_sums, Tensor dk, Tensor dv, Tensor descriptors, Tensor runs, Tensor edges, Tensor bitmasks,
              double scale, double softcap, int own_heads, int splits, int section, bool interleaved, int wave) {
  if (descriptors.numel() == 0 || dk.numel() == 0) return;
  const StreamScope scope(k);
  const int heads = q.size(1), group = heads / k.size(1);
  BackwardArguments arguments{
      .q = operand(q),
      .k = operand(k),
      .v = operand(v),
      .dout = operand(dout),
      .dk = operand(dk),
      .dv = operand(dv),
      .mode = dk.dtype().bits == 16             ? kRound
              : splits > 1 || own_heads < group ? kAddFp32
                                                : kStoreFp32,
      .statistics = data<RowStatistics>(statistics),
      .tokens = q.size(0),
      .dq = accumulator(dq_sums),
      .schedule = schedule_of(descriptors, runs, edges, bitmasks, heads / own_heads, section, splits),
      .walk = {own_heads, interleaved, unsigned(wave)},
      .group = group,
      .scales = scales(scale, softcap),
      .scale = float(scale),
  };
  launch(kernels().at(number), shared_bytes, arguments, scope.stream);
}

void preprocess_backward(Tensor out, Tensor dout, Tensor lse, MaybeTensor dlse, Tensor statistics) {
  if (out.numel() == 0) return;
  const StreamScope scope(out);
  launch_preprocess_backward(rows(out), rows(dout), data<float>(lse), data<float>(dlse), out.size(0),
                             data<RowStatistics>(statistics), scope.stream);
}

void postprocess_backward(Tensor dq_sums, Tensor dq, double scale) {
  if (dq.numel() == 0) return;
  const StreamScope scope(dq);
  launch_postprocess_backward(accumulator(dq_sums), rows(dq), dq.size(0), scale, scope.stream);
}

void quantize_queries(Tensor q, Tensor document_scales, Tensor documents, Tensor bytes, Tensor terms) {
  if (q.numel() == 0) return;
  const StreamScope scope(q);
  launch_quantize_queries(rows(q), q.size(0), data<uint16_t>(document_scales), data<int>(documents),
                          document_scales.size(1), holds_integers(bytes), data<uint8_t>(bytes), data<RowTerms>(terms),
                          scope.stream);
}

int interface() { return kInterface; }

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(kernel_count, kernel_count)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(describe, describe)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(has_code, has_code)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(forward, forward)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(backward, backward)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(preprocess_backward, preprocess_backward)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(postprocess_backward, postprocess_backward)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(quantize_queries, quantize_queries)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(interface, interface)

}  // namespace magi::sm80
