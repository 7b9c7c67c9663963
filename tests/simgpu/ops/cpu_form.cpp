#include "cpu_form.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <ATen/ops/_scaled_dot_product_attention_math.h>
#include <ATen/ops/convolution.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/InferenceMode.h>

#include <cstring>

using at::Tensor;
using c10::IValue;
using c10::OperatorHandle;

namespace simgpu {
namespace {

// A kernel knows nothing of the autograd, autocast or Python modes of the thread that happens to run it.
struct NoModes {
  c10::InferenceMode inference{false};
  c10::AutoGradMode grad{false};
  c10::impl::ForceDispatchKeyGuard keys{
      c10::default_included_set,
      c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::python_ks};
};

// Turns the values of a call into their CPU counterparts, and notes the device addresses among them.
struct HostView {
  std::vector<void*> addresses;

  Tensor of(const Tensor& tensor) {
    if (!tensor.defined() || tensor.unsafeGetTensorImpl()->is_wrapped_number()) return tensor;
    if (!tensor.is_cuda()) return tensor.clone();  // a launch takes a CPU tensor by value, so a graph freezes it
    auto options = at::TensorOptions().dtype(tensor.scalar_type());
    if (tensor.numel() == 0) return at::empty(tensor.sizes(), options);
    addresses.push_back(const_cast<void*>(tensor.const_data_ptr()));
    Tensor view = at::from_blob(addresses.back(), tensor.sizes(), tensor.strides(), options);
    view._set_conj(tensor.is_conj());
    view._set_neg(tensor.is_neg());
    return view;
  }

  IValue of(const IValue& value) {
    if (value.isTensor()) return of(value.toTensor());
    if (value.isDevice()) return c10::Device(c10::kCPU);
    if (value.isGenerator()) return IValue();
    if (!value.isList()) return value;
    c10::impl::GenericList list(value.toList().elementType());
    for (const IValue& item : value.toListRef()) list.push_back(of(item));
    return list;
  }

  Stack of(const Stack& values) {
    NoModes no_modes;
    Stack views;
    for (const IValue& value : values) views.push_back(of(value));
    return views;
  }
};

IValue argument(const OperatorHandle& op, const Stack& arguments, const char* name) {
  auto index = op.schema().argumentIndexWithName(name);
  return index ? arguments[*index] : IValue();
}

// The numbers are not a GPU's. As on a GPU, they depend only on the seed and the offset.
at::Generator generator_for(const at::PhiloxCudaState& state) {
  uint64_t seed = state.seed_.val, offset = state.offset_.val;
  if (state.captured_) {
    seed = *state.seed_.ptr;
    offset = *state.offset_.ptr + state.offset_intragraph_;
  }
  return at::detail::createCPUGenerator(seed * 1000003 + offset);
}

// The fused kernels exist only for CUDA. Their other results serve the backward pass, and are left unwritten.
Stack attention(const OperatorHandle& op, const Stack& arguments) {
  Tensor query = arguments[0].toTensor(), key = arguments[1].toTensor(), value = arguments[2].toTensor();
  auto bias = argument(op, arguments, "attn_bias").toOptional<Tensor>();
  double dropout = argument(op, arguments, "dropout_p").toDouble();
  bool is_causal = argument(op, arguments, "is_causal").toBool();
  auto scale = argument(op, arguments, "scale").toOptional<double>();
  bool grouped = query.size(1) != key.size(1);
  auto [out, weights] =
      at::_scaled_dot_product_attention_math(query, key, value, bias, dropout, is_causal, {}, scale, grouped);
  return {out};
}

// Only CUDA has a kernel of its own for a convolution with one group for each channel.
Stack depthwise_convolution(const OperatorHandle& op, const Stack& arguments) {
  Tensor input = arguments[0].toTensor(), weight = arguments[1].toTensor();
  auto bias = argument(op, arguments, "bias").toOptional<Tensor>();
  auto sizes = [&](const char* name) { return argument(op, arguments, name).toIntVector(); };
  return {at::convolution(input, weight, bias, sizes("stride"), sizes("padding"), sizes("dilation"),
                          /*transposed=*/false, /*output_padding=*/{0}, /*groups=*/input.size(1))};
}

// The CPU's own form cannot be given a generator.
Stack dropout(const Stack& arguments, at::Generator generator) {
  Tensor input = arguments[0].toTensor();
  double keep = 1 - arguments[1].toDouble();
  Tensor mask = at::empty(input.sizes(), input.options()).bernoulli_(keep, generator);
  return {input.mul(mask).div(keep), mask};
}

Stack compute(const OperatorHandle& op, Stack stack, const RandomState& random) {
  const std::string& name = op.schema().name();
  if (name.starts_with("aten::_scaled_dot_product_")) return attention(op, stack);
  if (name == "aten::_conv_depthwise2d") return depthwise_convolution(op, stack);
  if (name == "aten::native_dropout" && random) return dropout(stack, generator_for(*random));

  // Arguments that only the CUDA forms accept.
  if ((name == "aten::_softmax" || name == "aten::_log_softmax") && stack[2].toBool()) {
    stack[0] = stack[0].toTensor().to(c10::kFloat);
    stack[2] = false;  // half_to_float
  }
  if (name == "aten::histc" && !stack[0].toTensor().is_floating_point()) {
    stack[0] = stack[0].toTensor().to(c10::kDouble);
  }

  // CUDA's sort is stable for more than 32 elements, asked or not. Top-p sampling shows that among equal logits.
  if (auto stable = op.schema().argumentIndexWithName("stable"); stable && name == "aten::sort") {
    Tensor values = stack[0].toTensor();
    if (values.dim() && values.size(argument(op, stack, "dim").toInt()) > 32) stack[*stable] = true;
  }

  if (random) stack[*op.schema().argumentIndexWithName("generator")] = generator_for(*random);
  op.callBoxed(&stack);
  return stack;
}

void store(const IValue& place, const IValue& computed) {
  if (place.isList()) {
    for (size_t i = 0; i < place.toListRef().size(); i++) store(place.toListRef()[i], computed.toListRef()[i]);
  }
  if (!place.isTensor() || !computed.isTensor()) return;
  Tensor to = place.toTensor(), from = computed.toTensor();
  // A result that serves only the backward pass may be absent or empty on one of the two devices.
  if (!to.defined() || !from.defined() || to.numel() == 0 || from.numel() == 0) return;
  if (to.const_data_ptr() != from.const_data_ptr()) to.copy_(from.reshape(to.sizes()));
}

}  // namespace

RandomState random_state(const OperatorHandle& op, const Stack& arguments) {
  bool drops = op.schema().name() == "aten::native_dropout" && arguments[2].toOptional<bool>().value_or(true) &&
               arguments[1].toDouble() < 1;
  if (!drops && !op.schema().argumentIndexWithName("generator")) return std::nullopt;
  auto given = argument(op, arguments, "generator").toOptional<at::Generator>();
  const at::Generator& standard = at::cuda::detail::getDefaultCUDAGenerator();
  auto* generator = at::get_generator_or_default<at::CUDAGeneratorImpl>(given, standard);
  std::lock_guard lock(generator->mutex_);
  return generator->philox_cuda_state(0);
}

Work cpu_form(const OperatorHandle& op, const Stack& arguments, const Stack& results, RandomState random) {
  HostView view;
  Stack inputs = view.of(arguments), outputs = view.of(results);
  return [op, inputs, outputs, random, addresses = view.addresses] {
    const char* name = op.schema().name().c_str();
    for (void* address : addresses) {
      if (device_can_access(address, 1)) continue;
      fprintf(stderr, "[simgpu] %s touches freed memory\n", name);
      return cudaErrorIllegalAddress;
    }
    try {
      NoModes no_modes;
      Stack computed = compute(op, inputs, random);
      for (size_t i = 0; i < computed.size(); i++) store(outputs[i], computed[i]);
    } catch (const c10::NotImplementedError& error) {
      fprintf(stderr, "[simgpu] cannot run %s: %.200s\n", name, error.what());
      return cudaErrorNotSupported;
    } catch (const std::exception& error) {
      // The CUDA form has accepted the shapes, so this is about values, such as an index that is out of range.
      fprintf(stderr, "[simgpu] device-side assert in %s: %.200s\n", name, error.what());
      return cudaErrorAssert;
    }
    return cudaSuccess;
  };
}

Stack run_now(const OperatorHandle& op, const Stack& arguments) {
  Stack stack = HostView().of(arguments);
  {
    NoModes no_modes;
    op.callBoxed(&stack);
  }
  c10::impl::ExcludeDispatchKeyGuard no_python(c10::python_ks);
  for (IValue& result : stack) {
    if (!result.isTensor()) continue;
    Tensor on_host = result.toTensor().contiguous();
    Tensor on_device = at::empty(on_host.sizes(), on_host.options().device(c10::kCUDA));
    if (on_host.numel()) memcpy(on_device.data_ptr(), on_host.const_data_ptr(), on_host.nbytes());
    result = on_device;
  }
  return stack;
}

}  // namespace simgpu
