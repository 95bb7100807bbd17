// A device that is "cuda" to a CPU build of torch. This file registers it, and holds what native.py calls.
//
// The parts are headers of one translation unit, since nearly all of the build's time goes into torch's own headers.
#include <ATen/Context.h>
#include <torch/library.h>

#include "operators.h"

// These two take effect when the library is loaded. torch looks for them once, while it is imported.
C10_REGISTER_GUARD_IMPL(CUDA, simulator::DeviceGuard);
namespace at {
using CUDAHooks = simulator::Hooks;
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

namespace simulator {
namespace {

// operators.py has these, since their CPU kernels cannot stand in for their CUDA kernels.
const std::set<std::string> kWrittenInPython = {"native_dropout", "histc"};
// These choose a back end by the device, and would look for cuDNN, so they go to the host whole.
const std::set<std::string> kRunWhole = {"convolution", "convolution_backward"};

bool changes_only_layout(const c10::OperatorHandle& op) {
  const std::string& name = op.schema().name();
  auto is_view = [](const c10::Argument& result) { return result.alias_info() && !result.alias_info()->isWrite(); };
  return name == "aten::resize_" || name == "aten::set_" || name == "aten::is_set_to" ||
         std::ranges::any_of(op.schema().returns(), is_view);
}

void record_tensor_on_stream(Tensor& tensor, c10::Stream stream) { record_stream(tensor.storage().data_ptr(), stream); }

// Gives CUDA every operator that has a CPU kernel. The composite ones then work as they are.
void register_aten_operators() {
  auto& aten = *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  aten.impl("empty.memory_format", TORCH_FN(empty));
  aten.impl("empty_strided", TORCH_FN(empty_strided));
  aten.impl("copy_", TORCH_FN(copy));
  aten.impl("record_stream", TORCH_FN(record_tensor_on_stream));
  for (const c10::OperatorName& qualified : c10::Dispatcher::singleton().getAllOpNames()) {
    const auto op = c10::Dispatcher::singleton().findSchema(qualified);
    if (!op || !qualified.name.starts_with("aten::") || op->hasKernelForDispatchKey(c10::DispatchKey::CUDA)) continue;
    std::string name = qualified.name.substr(std::strlen("aten::"));
    if (!qualified.overload_name.empty()) name += "." + qualified.overload_name;
    const bool runs_on_host = op->hasKernelForDispatchKey(c10::DispatchKey::CPU) || kRunWhole.count(name);
    if (!runs_on_host || kWrittenInPython.count(name)) continue;
    if (changes_only_layout(*op)) {
      aten.impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<&run_as_it_is>());
    } else {
      aten.impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
    }
  }
}

// One launch of a kernel that Python stands in for. Gives the host's views of `written`, then those of `read`.
std::vector<Tensor> launch_stand_in(std::string name, at::TensorList written, at::TensorList read) {
  launch();
  std::vector<Tensor> views;
  for (const auto& [tensors, writes] : {std::pair(written, true), std::pair(read, false)}) {
    for (const Tensor& tensor : tensors) {
      TORCH_CHECK(tensor.is_cuda(), "Expected all tensors to be on the same device, but found at least two devices, ",
                  cuda_device(), " and ", tensor.device(), "! (in ", name, ")");
      note_access(tensor, writes, name);
      views.push_back(as_host(tensor));
    }
  }
  return views;
}

}  // namespace
}  // namespace simulator

extern "C" {

simulator::State* simulator_state() { return &simulator::state; }

void simulator_listen(simulator::Listener listener) { simulator::listener = listener; }

// To be called once torch is imported.
void simulator_register() {
  c10::SetAllocator(c10::DeviceType::CUDA, &simulator::device_allocator);
  at::setHostAllocator(c10::DeviceType::CUDA, &simulator::pinned_allocator);
  at::globalContext().lazyInitDevice(c10::DeviceType::CUDA);  // until then torch takes no memory to be pinned
  simulator::register_aten_operators();
  auto& own = *new torch::Library(torch::Library::DEF, "simulator", std::nullopt, __FILE__, __LINE__);
  own.def("launch(str name, Tensor[] written, Tensor[] read) -> Tensor[]",
          torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, TORCH_FN(simulator::launch_stand_in)));
}

// False if the card is full, since an exception cannot pass through ctypes.
bool simulator_resize_storage(c10::StorageImpl* storage, size_t bytes) {
  try {
    simulator::resize_storage(storage, bytes);
    return true;
  } catch (const c10::OutOfMemoryError&) {
    return false;
  }
}

int simulator_host_register(const char* data, size_t bytes) { return simulator::register_host_memory(data, bytes); }

int simulator_host_unregister(const char* data) { return simulator::unregister_host_memory(data); }

void simulator_empty_host_cache() { simulator::pinned_allocator.empty_cache(); }
}
