// Making device tensors, viewing them as host tensors and back, and copying between the two.
#pragma once

#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>

#include "device_memory.h"
#include "pinned_memory.h"

namespace simulator {

using at::Tensor;

// A tensor with the layout of `like`, on `storage`, for the back end `key`.
inline Tensor relabel(const Tensor& like, c10::Storage storage, c10::DispatchKey key) {
  Tensor result = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(key), like.dtype());
  result.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  result._set_conj(like.is_conj());
  result._set_neg(like.is_neg());
  if (like.unsafeGetTensorImpl()->is_wrapped_number()) result.unsafeGetTensorImpl()->set_wrapped_number(true);
  return result;
}

// A CPU tensor on the memory of a device tensor, which it keeps alive.
inline Tensor as_host(const Tensor& tensor) {
  const c10::Storage& storage = tensor.storage();
  TORCH_CHECK(!tensor.numel() || storage.nbytes(),
              "CUDA error: an illegal memory access (the tensor's storage has been freed)");
  auto release = [](void* owner) { delete static_cast<c10::Storage*>(owner); };
  c10::DataPtr pointer(storage.mutable_data(), new c10::Storage(storage), release, c10::Device(at::kCPU));
  c10::Storage borrowed({}, storage.nbytes(), std::move(pointer), c10::GetDefaultCPUAllocator(), /*resizable=*/true);
  return relabel(tensor, std::move(borrowed), c10::DispatchKey::CPU);
}

// A device tensor that the latest launch has written. It adopts a CPU tensor's memory; a meta tensor gets new memory.
inline Tensor as_device(const Tensor& tensor) {
  if (!tensor.defined() || tensor.is_cuda()) return tensor;
  const size_t bytes = tensor.storage().nbytes();
  c10::DataPtr block = allocate_block(bytes, tensor.is_cpu() ? tensor.storage() : c10::Storage());
  c10::Storage storage({}, bytes, std::move(block), &device_allocator, /*resizable=*/true);
  Tensor result = relabel(tensor, std::move(storage), c10::DispatchKey::CUDA);
  note_access(result, true, "a new tensor");
  return result;
}

// Whether `without_values()` leaves this tensor's values out. Indices, bounds and masks keep theirs, since they decide
// shapes and addresses. Bytes do not: they are packed messages.
inline bool is_left_out(const Tensor& tensor) {
  return !state.computes_values && (tensor.is_floating_point() || tensor.scalar_type() == at::kByte);
}

inline Tensor empty(c10::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                    std::optional<c10::Device> device, std::optional<bool> pin_memory,
                    std::optional<c10::MemoryFormat> format) {
  TORCH_CHECK(!pin_memory.value_or(false), "Only dense CPU tensors can be pinned");
  c10::DeviceGuard guard(cuda_device(device ? device->index() : -1));
  const c10::DispatchKeySet keys(c10::DispatchKey::CUDA);
  return at::detail::empty_generic(size, &device_allocator, keys, c10::dtype_or_default(dtype), format);
}

inline Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, std::optional<at::ScalarType> dtype,
                            std::optional<at::Layout>, std::optional<c10::Device> device, std::optional<bool>) {
  c10::DeviceGuard guard(cuda_device(device ? device->index() : -1));
  const c10::DispatchKeySet keys(c10::DispatchKey::CUDA);
  return at::detail::empty_strided_generic(size, stride, &device_allocator, keys, c10::dtype_or_default(dtype));
}

inline void resize_storage(c10::StorageImpl* storage, size_t bytes) {
  c10::DeviceGuard guard(storage->device());
  c10::DataPtr block = allocate_block(bytes);
  const size_t kept = std::min(bytes, storage->nbytes());
  if (kept) std::memcpy(block.get(), storage->data(), kept);
  storage->set_data_ptr_noswap(std::move(block));
  storage->set_nbytes(bytes);
}

inline void start_download(const Tensor& target, const Tensor& source) {
  Download download{relabel(target, target.storage(), c10::DispatchKey::CPU), as_host(source).clone(), latest_launch()};
  download.target.fill_(target.is_floating_point() ? c10::Scalar(NAN) : c10::Scalar(-1));
  Lock lock(mutex);
  downloads.push_back(std::move(download));
}

// The current stream is about to read host memory, so it must have waited for the downloads to that memory.
inline void complete_downloads_to(const Tensor& source) {
  const Extent extent = Extent::of(source);
  int rival = -1;
  complete_downloads([&](const Download& download) {
    if (!extent.overlaps(Extent::of(download.target))) return false;
    if (!download.launch.precedes(stream_clocks[current_stream])) rival = download.launch.stream;
    return true;
  });
  if (rival >= 0) {
    report("race", c10::str("copy_ reads pinned memory on stream ", current_stream, " without waiting for stream ", rival));
  }
}

inline Tensor& copy(Tensor& target, const Tensor& source, bool non_blocking) {
  if (!target.numel() || target.is_same(source)) return target;
  c10::impl::ExcludeDispatchKeyGuard no_autograd(c10::autograd_dispatch_keyset_with_ADInplaceOrView);
  launch();
  if (source.is_cuda()) {
    note_access(source, false, "copy_");
  } else {
    complete_downloads_to(source);
  }
  if (target.is_cuda()) note_access(target, true, "copy_");

  if (target.is_cpu() && non_blocking && is_pinned(target.const_data_ptr())) {
    if (!is_left_out(target)) start_download(target, source);
    return target;
  }
  // A copy to pageable memory waits whatever it is asked. The wait comes first, so that earlier downloads land first.
  if (target.is_cpu()) host_waits_for(stream_clocks[current_stream], "copy to the host");
  if (!is_left_out(target)) {
    (target.is_cuda() ? as_host(target) : target).copy_(source.is_cuda() ? as_host(source) : source);
  }
  if (source.is_cpu() && !non_blocking) host_waits_for(stream_clocks[current_stream], "blocking copy from the host");
  return target;
}

}  // namespace simulator
