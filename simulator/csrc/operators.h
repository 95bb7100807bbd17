// Runs an operator on device tensors with its CPU kernel, under CUDA's rules about devices and synchronisation.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <set>

#include "runtime.h"
#include "tensors.h"

namespace simulator {

// The host needs their result, or its size.
inline const std::set<std::string> kWaitingOperators = {
    "_local_scalar_dense", "nonzero", "masked_select", "_unique", "_unique2", "unique_dim", "unique_consecutive",
    "equal", "bincount"};
// Their second argument is a list of indices, which may be on the host.
inline const std::set<std::string> kIndexingOperators = {"index", "_index_put_impl_"};
// Without values, an operator on fewer elements than this still runs: that is quicker than its meta kernel.
constexpr int64_t kFewElements = 1 << 15;

// Applies `change` to each tensor in a value: a tensor, a list of them, or a list of optional ones.
template <typename Change>
void map_tensors(c10::IValue& value, Change change) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) value = change(value.toTensor());
  } else if (value.isTensorList()) {
    c10::List<Tensor> changed;
    for (const Tensor& tensor : value.toTensorVector()) changed.push_back(tensor.defined() ? change(tensor) : tensor);
    value = changed;
  } else if (value.isOptionalTensorList()) {
    c10::List<std::optional<Tensor>> changed;
    for (const auto& tensor : value.toOptionalTensorVector()) {
      changed.push_back(tensor && tensor->defined() ? std::optional(change(*tensor)) : tensor);
    }
    value = changed;
  }
}

// One call of an operator. Its arguments are on top of the stack, and `run` replaces them by its results.
class Call {
 public:
  Call(const c10::OperatorHandle& op, torch::jit::Stack& stack)
      : op_(op),
        schema_(op.schema()),
        name_(schema_.name().substr(std::strlen("aten::"))),
        stack_(stack),
        first_(stack.size() - schema_.arguments().size()),
        given_(stack.begin() + first_, stack.end()),
        waits_(kWaitingOperators.count(name_)) {}

  void run() {
    launch();
    for (size_t index = 0; index < given_.size(); index++) move_to_host(index);
    const c10::Device device = device_.value_or(cuda_device());
    TORCH_CHECK(!has_host_tensor_, "Expected all tensors to be on the same device, but found at least two devices, ",
                device, " and cpu! (in ", name_, ")");
    c10::DeviceGuard guard(device);
    compute();
    for (const auto& [tensor, view] : written_) follow_resize(tensor, view);
    for (size_t index = 0; index < schema_.returns().size(); index++) move_to_device(index);
    if (waits_) host_waits_for(stream_clocks[current_stream], name_);
  }

 private:
  void move_to_host(size_t index) {
    const c10::Argument& argument = schema_.arguments()[index];
    c10::IValue& value = stack_[first_ + index];
    const bool writes = argument.alias_info() && argument.alias_info()->isWrite();
    const bool is_index = index == 1 && kIndexingOperators.count(name_);
    map_tensors(value, [&](const Tensor& tensor) { return host_argument(tensor, writes, is_index); });
    if (value.isDevice()) {
      device_ = cuda_device(value.toDevice().index());
      value = c10::Device(at::kCPU);
    } else if (argument.name() == "generator") {
      value = host_generator(value);
    } else if (argument.name() == "output_size" && name_ == "repeat_interleave") {
      waits_ = value.isNone();
    }
  }

  Tensor host_argument(const Tensor& tensor, bool writes, bool is_index) {
    // Indices on the host are uploaded with a blocking copy, and a mask becomes indices through `nonzero`.
    if (is_index && tensor.dim() && (tensor.is_cpu() || tensor.scalar_type() == at::kBool)) waits_ = true;
    if (!tensor.is_cuda()) {
      const bool is_scalar = !tensor.dim() && !writes;
      const bool is_ignored = name_ == "cat" && !tensor.numel();
      has_host_tensor_ |= !(is_index || is_scalar || is_ignored);
      return tensor;
    }
    TORCH_CHECK(!device_ || *device_ == tensor.device(), "Expected all tensors to be on the same device, but found ",
                *device_, " and ", tensor.device(), " (in ", name_, ")");
    device_ = tensor.device();
    note_access(tensor, writes, name_);
    if (is_left_out(tensor)) elements_left_out_ += tensor.numel();
    Tensor view = as_host(tensor);
    if (writes) written_.emplace_back(tensor, view);
    return view;
  }

  at::Generator host_generator(const c10::IValue& given) const {
    const int index = device_.value_or(cuda_device()).index();
    const at::Generator generator = given.isNone() ? default_generators.at(index) : given.toGenerator();
    TORCH_CHECK(generator.device().is_cuda(), "Expected a 'cuda' device type for generator but found 'cpu'");
    return static_cast<Generator*>(generator.unsafeGetGeneratorImpl())->on_host;
  }

  void compute() {
    c10::impl::ExcludeDispatchKeyGuard plain(c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                             c10::autocast_dispatch_keyset);
    if (only_writes_what_is_left_out()) {
      stack_.resize(first_ + schema_.returns().size());  // `move_to_device` fills in the arguments that are returned
    } else if (needs_only_shapes()) {
      for (size_t index = first_; index < stack_.size(); index++) map_tensors(stack_[index], as_meta);
      op_.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::Meta), &stack_);
    } else {
      op_.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack_);
    }
  }

  bool only_writes_what_is_left_out() const {
    // An empty out= argument has yet to be given its shape.
    auto needs_no_work = [](const auto& pair) { return is_left_out(pair.first) && pair.first.numel(); };
    auto is_an_argument = [](const c10::Argument& result) { return result.alias_info() != nullptr; };
    return !written_.empty() && std::ranges::all_of(written_, needs_no_work) &&
           std::ranges::all_of(schema_.returns(), is_an_argument);
  }

  bool needs_only_shapes() const {
    return elements_left_out_ >= kFewElements && written_.empty() && !waits_ &&
           op_.hasKernelForDispatchKey(c10::DispatchKey::Meta);
  }

  static Tensor as_meta(const Tensor& tensor) {
    if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) return tensor;
    return at::detail::empty_strided_meta(tensor.sizes(), tensor.strides(), tensor.scalar_type());
  }

  // The kernel may have resized the host's view of an out= argument.
  static void follow_resize(const Tensor& tensor, const Tensor& view) {
    if (view.storage().data() != tensor.storage().data()) {
      resize_storage(tensor.storage().unsafeGetStorageImpl(), view.storage().nbytes());
      std::memcpy(tensor.storage().mutable_data(), view.storage().data(), view.storage().nbytes());
    }
    if (tensor.sizes() != view.sizes() || tensor.strides() != view.strides()) {
      tensor.unsafeGetTensorImpl()->set_sizes_and_strides(view.sizes(), view.strides());
      note_access(tensor, true, "an out= argument");
    }
  }

  void move_to_device(size_t index) {
    c10::IValue& result = stack_[first_ + index];
    const c10::AliasInfo* alias = schema_.returns()[index].alias_info();
    if (!alias) return map_tensors(result, as_device);
    for (size_t argument = 0; argument < given_.size(); argument++) {
      const c10::AliasInfo* candidate = schema_.arguments()[argument].alias_info();
      if (candidate && *candidate == *alias) result = given_[argument];
    }
  }

  const c10::OperatorHandle& op_;
  const c10::FunctionSchema& schema_;
  const std::string name_;
  torch::jit::Stack& stack_;
  const size_t first_;                    // where the arguments start on the stack
  const std::vector<c10::IValue> given_;  // the arguments as the caller gave them
  bool waits_;                            // whether the host waits for the result
  bool has_host_tensor_ = false;          // one that CUDA would refuse
  int64_t elements_left_out_ = 0;
  std::optional<c10::Device> device_;
  std::vector<std::pair<Tensor, Tensor>> written_;  // each with the host's view of it
};

inline void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) { Call(op, *stack).run(); }

// For operators that only change a tensor's layout: their CPU kernels work on any device, and launch nothing.
inline void run_as_it_is(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

}  // namespace simulator
