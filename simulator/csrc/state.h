// What the library shares with Python: its settings, its counters, and the callback that reports events.
#pragma once

#include <c10/core/Device.h>

#include <cstdint>
#include <mutex>
#include <string>

namespace simulator {

// `State` in native.py has the same fields in the same order.
struct State {
  int64_t device_count = 1;
  int64_t capacity = 0;         // bytes of one card
  int64_t computes_values = 1;  // 0 inside `without_values()`
  int64_t launches = 0;
  int64_t device_bytes = 0;
  int64_t peak_device_bytes = 0;         // torch.cuda's figure, which scripts may reset
  int64_t recent_peak_device_bytes = 0;  // the measurements' figure
  int64_t pinned_bytes = 0;              // as asked for
  int64_t recent_peak_pinned_bytes = 0;
  int64_t held_pinned_bytes = 0;  // as torch's caching host allocator would hold them
  int64_t recent_peak_held_pinned_bytes = 0;
};
inline State state;

// Guards all bookkeeping, since autograd runs backward on a thread of its own. Nothing that may take Python's GIL
// (reporting, running an operator, dropping a tensor) happens while it is held.
inline std::recursive_mutex mutex;
using Lock = std::lock_guard<std::recursive_mutex>;

using Listener = void (*)(const char* kind, const char* what);
inline Listener listener = nullptr;

inline void report(const char* kind, const std::string& what) {
  if (listener) listener(kind, what.c_str());
}

inline thread_local c10::DeviceIndex current_device = 0;

// A negative index means the current device.
inline c10::Device cuda_device(int index = -1) {
  return c10::Device(c10::DeviceType::CUDA, index < 0 ? current_device : index);
}

}  // namespace simulator
