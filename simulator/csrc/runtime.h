// The interfaces through which torch finds a CUDA runtime: devices, streams, events and random generators.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "device_memory.h"
#include "pinned_memory.h"

namespace simulator {

// An event is a copy of its stream's clock at the time when it was recorded.
struct DeviceGuard : c10::impl::DeviceGuardImplInterface {
  using Device = c10::Device;
  using Stream = c10::Stream;

  c10::DeviceType type() const override { return c10::DeviceType::CUDA; }
  c10::DeviceIndex deviceCount() const noexcept override { return state.device_count; }
  Device getDevice() const override { return cuda_device(); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current_device = device.index();
  }
  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < state.device_count, "CUDA error: invalid device ordinal");
    uncheckedSetDevice(device);
  }
  Device exchangeDevice(Device device) const override {
    const Device previous = getDevice();
    setDevice(device);
    return previous;
  }

  Stream getStream(Device device) const override {
    return Stream(Stream::UNSAFE, cuda_device(device.index()), current_stream);
  }
  Stream getDefaultStream(Device device) const override { return Stream(Stream::DEFAULT, cuda_device(device.index())); }
  Stream getNewStream(Device device, int /*priority*/) const override {
    static int64_t handed_out = 0;
    Lock lock(mutex);
    return Stream(Stream::UNSAFE, cuda_device(device.index()), 1 + handed_out++ % (kStreams - 1));
  }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getNewStream(device, 0); }
  Stream exchangeStream(Stream stream) const override {
    const Stream previous = getStream(stream.device());
    current_stream = stream.id();
    return previous;
  }
  void recordDataPtrOnStream(const c10::DataPtr& pointer, const Stream& stream) const override {
    record_stream(pointer, stream);
  }

  void record(void** event, const Stream& stream, const c10::DeviceIndex, const c10::EventFlag) const override {
    Lock lock(mutex);
    if (!*event) *event = new Clock;
    *static_cast<Clock*>(*event) = stream_clocks[stream.id()];
  }
  void block(void* event, const Stream& stream) const override {
    Lock lock(mutex);
    if (event) stream_clocks[stream.id()].join(*static_cast<Clock*>(event));
  }
  void destroyEvent(void* event, const c10::DeviceIndex) const noexcept override { delete static_cast<Clock*>(event); }

  // A query always finds the work finished. That orders what follows, and is no wait.
  bool queryEvent(void* event) const override {
    if (event) host_observes(*static_cast<Clock*>(event));
    return true;
  }
  bool queryStream(const Stream& stream) const override {
    host_observes(stream_clocks[stream.id()]);
    return true;
  }

  void synchronizeEvent(void* event) const override {
    if (event) host_waits_for(*static_cast<Clock*>(event), "event.synchronize");
  }
  void synchronizeStream(const Stream& stream) const override {
    host_waits_for(stream_clocks[stream.id()], "stream.synchronize");
  }
  void synchronizeDevice(const c10::DeviceIndex) const override {
    Clock everything;
    for (const Clock& clock : stream_clocks) everything.join(clock);
    host_waits_for(everything, "synchronize");
  }
};

// A CUDA generator with a CPU generator inside, which the CPU kernels are given.
struct Generator : c10::GeneratorImpl {
  at::Generator on_host = at::detail::createCPUGenerator();

  explicit Generator(int index) : GeneratorImpl(cuda_device(index), c10::DispatchKeySet(c10::DispatchKey::CUDA)) {}
  void set_current_seed(uint64_t seed) override { on_host.set_current_seed(seed); }
  uint64_t current_seed() const override { return on_host.current_seed(); }
  uint64_t seed() override { return on_host.seed(); }
  void set_offset(uint64_t) override {}
  uint64_t get_offset() const override { return 0; }
  void set_state(const c10::TensorImpl& saved) override { on_host.unsafeGetGeneratorImpl()->set_state(saved); }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    return on_host.unsafeGetGeneratorImpl()->get_state();
  }
  GeneratorImpl* clone_impl() const override {
    auto* copy = new Generator(device_.index());
    copy->on_host = on_host.clone();
    return copy;
  }
};

// By device. Each is the first that was made for its device, which cuda.py puts in `torch.cuda.default_generators`.
inline auto& default_generators = *new std::map<int, at::Generator>();

struct Hooks : at::CUDAHooksInterface {
  explicit Hooks(at::CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return state.device_count; }
  int getNumGPUs() const override { return state.device_count; }
  c10::DeviceIndex current_device() const override { return simulator::current_device; }
  c10::DeviceIndex getCurrentDevice() const override { return simulator::current_device; }
  bool isPinnedPtr(const void* data) const override { return is_pinned(data); }
  at::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  at::Allocator* getCUDADeviceAllocator() const override { return &device_allocator; }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex index) const override {
    return default_generators.at(cuda_device(index).index());
  }
  at::Generator getNewGenerator(c10::DeviceIndex index) const override {
    at::Generator generator = at::make_generator<Generator>(index);
    Lock lock(mutex);
    default_generators.try_emplace(cuda_device(index).index(), generator);
    return generator;
  }
};

}  // namespace simulator
