// Pinned host memory, counted both as asked for and as torch's caching host allocator would hold it.
//
// That allocator rounds each block up to a power of two, and keeps a freed block for the next request of that size.
// Memory that is pinned in place with cudaHostRegister is neither rounded nor kept.
#pragma once

#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include <bit>
#include <map>

#include "streams.h"

namespace simulator {

struct PinnedRange {
  size_t bytes;
  bool is_registered;
};
inline auto& pinned_ranges = *new std::map<const char*, PinnedRange>();  // by their first address
inline auto& cached_blocks = *new std::map<size_t, int64_t>();           // how many are free, by their rounded size

inline void count_pinned(int64_t asked, int64_t held) {
  state.pinned_bytes += asked;
  state.held_pinned_bytes += held;
  state.recent_peak_pinned_bytes = std::max(state.recent_peak_pinned_bytes, state.pinned_bytes);
  state.recent_peak_held_pinned_bytes = std::max(state.recent_peak_held_pinned_bytes, state.held_pinned_bytes);
}

inline bool overlaps_pinned(const void* data, size_t bytes) {
  Lock lock(mutex);
  const char* begin = static_cast<const char*>(data);
  auto range = pinned_ranges.lower_bound(begin + bytes);
  if (range == pinned_ranges.begin()) return false;
  --range;
  return begin < range->first + range->second.bytes;
}

inline bool is_pinned(const void* data) { return overlaps_pinned(data, 1); }

inline void free_pinned(void* data) {
  if (!data) return;
  {
    Lock lock(mutex);
    const size_t bytes = pinned_ranges.extract(static_cast<char*>(data)).mapped().bytes;
    cached_blocks[std::bit_ceil(bytes)]++;
    count_pinned(-static_cast<int64_t>(bytes), 0);
  }
  c10::free_cpu(data);
}

struct PinnedAllocator : at::HostAllocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* data = c10::alloc_cpu(bytes);
    if (bytes) {
      Lock lock(mutex);
      pinned_ranges[static_cast<char*>(data)] = {bytes, false};
      const size_t rounded = std::bit_ceil(bytes);
      const bool is_reused = cached_blocks[rounded] > 0;
      cached_blocks[rounded] -= is_reused;
      count_pinned(bytes, is_reused ? 0 : rounded);
    }
    return {data, data, free_pinned, c10::Device(at::kCPU)};
  }
  void empty_cache() override {
    Lock lock(mutex);
    for (const auto& [rounded, count] : cached_blocks) count_pinned(0, -static_cast<int64_t>(rounded) * count);
    cached_blocks.clear();
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
  bool record_event(void*, void*, c10::Stream) override { return true; }
  at::HostStats get_stats() override { return {}; }
  void reset_accumulated_stats() override {}
  void reset_peak_stats() override {}
};
inline PinnedAllocator pinned_allocator;

enum CudaError { kSuccess = 0, kInvalidValue = 1, kAlreadyRegistered = 712, kNotRegistered = 713 };

inline CudaError register_host_memory(const char* data, size_t bytes) {
  Lock lock(mutex);
  if (!data || !bytes) return kInvalidValue;
  if (overlaps_pinned(data, bytes)) return kAlreadyRegistered;
  pinned_ranges[data] = {bytes, true};
  count_pinned(bytes, bytes);
  return kSuccess;
}

inline CudaError unregister_host_memory(const char* data) {
  int64_t bytes;
  {
    Lock lock(mutex);
    auto range = pinned_ranges.find(data);
    if (range == pinned_ranges.end() || !range->second.is_registered) return kNotRegistered;
    bytes = range->second.bytes;
    pinned_ranges.erase(range);
    count_pinned(-bytes, -bytes);
  }
  // The caller may unmap the memory next, so nothing may be written to it later.
  const Extent extent{data, data + bytes};
  complete_downloads([&](const Download& download) { return extent.overlaps(Extent::of(download.target)); });
  return kSuccess;
}

}  // namespace simulator
