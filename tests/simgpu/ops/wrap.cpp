// Wraps every ATen op that has a CUDA kernel. The real op runs first, for its checks, allocations and launches, and its
// CPU form is then put on the same stream to give the values.
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/library.h>

#include <set>

#include "cpu_form.h"

namespace simgpu {
namespace {

// These allocate, make views or copy to the host. They launch no kernel of their own.
const std::set<std::string> kUnwrapped = {
    "aten::_efficientzerotensor", "aten::_fused_sdp_choice", "aten::_local_scalar_dense", "aten::_reshape_alias",
    "aten::as_strided",           "aten::empty",             "aten::empty_strided",       "aten::is_pinned",
    "aten::is_set_to",            "aten::record_stream",     "aten::resize_",             "aten::set_",
    "aten::unfold",               "aten::view",              "aten::view_as_complex",     "aten::view_as_real",
};

// These wait for their own kernels and read what those wrote, mostly to size a result. So only the CPU form can run.
const std::set<std::string> kReadOnHost = {
    "aten::_unique",       "aten::_unique2", "aten::bincount",           "aten::equal",
    "aten::masked_select", "aten::nonzero",  "aten::unique_consecutive", "aten::unique_dim",
};

std::optional<c10::Device> device_of(const Stack& arguments) {
  for (const c10::IValue& value : arguments) {
    if (value.isTensor() && value.toTensor().is_cuda()) return value.toTensor().device();
    if (value.isTensorList() && value.toListRef().size()) return device_of(value.toListRef().vec());
  }
  return std::nullopt;
}

class Wrapper : public c10::OperatorKernel {
 public:
  explicit Wrapper(const c10::OperatorHandle& op)
      : real_(op.getComputedKernelForDispatchKey(c10::DispatchKey::CUDA)),
        reads_on_host_(kReadOnHost.contains(op.schema().name()) && !op.schema().is_mutable()),
        is_copy_(op.schema().name() == "aten::copy_") {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    size_t first = stack->size() - op.schema().arguments().size();
    Stack arguments(stack->begin() + first, stack->end());
    c10::cuda::OptionalCUDAGuard on_its_device(device_of(arguments));
    if (reads_on_host_) {
      wait_as_a_read_does();
      stack->resize(first);
      for (const c10::IValue& result : run_now(op, arguments)) stack->push_back(result);
      return;
    }

    // The outermost op gives the values of those that it calls. The driver itself copies between devices.
    bool crosses_devices = is_copy_ && arguments[0].toTensor().device() != arguments[1].toTensor().device();
    if (OpScope::active() || crosses_devices) return real_.callBoxed(op, keys, stack);

    RandomState random = random_state(op, arguments);
    {
      OpScope scope;
      real_.callBoxed(op, keys, stack);
      if (!scope.launched()) return;
    }
    Stack results(stack->begin() + first, stack->end());
    C10_CUDA_CHECK(enqueue(c10::cuda::getCurrentCUDAStream(), cpu_form(op, arguments, results, random)));
  }

 private:
  // The real op always has kernels of its own to wait for, so the wait must count even on an idle stream.
  static void wait_as_a_read_does() {
    cudaStream_t stream = c10::cuda::getCurrentCUDAStream();
    C10_CUDA_CHECK(enqueue(stream, nullptr));
    C10_CUDA_CHECK(cudaStreamSynchronize(stream));
  }

  c10::SafeKernelFunction real_;
  bool reads_on_host_;
  bool is_copy_;
};

struct IgnoreWarnings : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

bool needs_wrapper(const c10::OperatorHandle& op) {
  const std::string& name = op.schema().name();
  if (!name.starts_with("aten::") || kUnwrapped.contains(name)) return false;
  // copy_ has one kernel for all devices, which launches without dispatching again.
  return op.hasKernelForDispatchKey(c10::DispatchKey::CUDA) || name == "aten::copy_";
}

}  // namespace

extern "C" void simgpu_wrap_ops() {
  static auto* library = new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  IgnoreWarnings handler;  // torch warns that its kernels are being replaced
  c10::WarningUtils::WarningHandlerGuard guard(&handler);
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findSchema(name);
    if (!op || !needs_wrapper(*op)) continue;
    auto kernel = torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Wrapper>(*op));
    library->impl(c10::toString(name).c_str(), std::move(kernel));
  }
}

}  // namespace simgpu
