// The order of work on streams, kept with vector clocks.
//
// Every operator really runs at once, on the host. To know what a card would guarantee, each stream numbers its
// launches, and its clock holds the last launch of every stream that it has waited for. The host has a clock too.
// Two accesses are ordered only if the later one's clock has reached the earlier one's number.
#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <array>
#include <vector>

#include "state.h"

namespace simulator {

constexpr int kStreams = 64;  // the default stream, and a pool that is handed out in turn, as torch's is

struct Clock {
  std::array<int64_t, kStreams> reached{};

  void join(const Clock& other) {
    for (int stream = 0; stream < kStreams; stream++) {
      reached[stream] = std::max(reached[stream], other.reached[stream]);
    }
  }
};

// One launch: its stream, and its number there.
struct Launch {
  int stream;
  int64_t number;

  bool precedes(const Clock& clock) const { return number <= clock.reached[stream]; }
};

// The addresses from a tensor's first element to its last. Views that interleave are taken to overlap.
struct Extent {
  const char* begin;
  const char* end;

  static Extent of(const at::Tensor& tensor) {
    int64_t elements = 1;
    for (int64_t dim = 0; dim < tensor.dim(); dim++) elements += (tensor.size(dim) - 1) * tensor.stride(dim);
    const char* begin = static_cast<const char*>(tensor.storage().data()) + tensor.storage_offset() * tensor.itemsize();
    return {begin, begin + elements * tensor.itemsize()};
  }
  bool overlaps(const Extent& other) const { return begin < other.end && other.begin < end; }
  bool contains(const Extent& other) const { return begin <= other.begin && other.end <= end; }
};

inline Clock stream_clocks[kStreams];
inline Clock host_clock;
inline thread_local int current_stream = 0;

inline Launch latest_launch() {
  return {current_stream, stream_clocks[current_stream].reached[current_stream]};
}

inline void launch() {
  Lock lock(mutex);
  Clock& clock = stream_clocks[current_stream];
  clock.join(host_clock);  // whatever the host has seen finish is finished for new work too
  clock.reached[current_stream]++;
  state.launches++;
}

// A non-blocking copy to pinned memory. Its target holds NaN until something has waited for it.
struct Download {
  at::Tensor target;
  at::Tensor values;
  Launch launch;
};
inline auto& downloads = *new std::vector<Download>();  // never destroyed: tensors must not be dropped after Python

// Completes the downloads that `is_due` selects, in the order in which they were launched.
template <typename Predicate>
void complete_downloads(Predicate is_due) {
  std::vector<Download> due, pending;
  {
    Lock lock(mutex);
    for (Download& download : downloads) (is_due(download) ? due : pending).push_back(std::move(download));
    downloads.swap(pending);
  }
  c10::impl::ExcludeDispatchKeyGuard no_autograd(c10::autograd_dispatch_keyset_with_ADInplaceOrView);
  for (Download& download : due) download.target.copy_(download.values);
}

// The host learns that all work up to `clock` is finished.
inline void host_observes(const Clock& clock) {
  {
    Lock lock(mutex);
    host_clock.join(clock);
  }
  complete_downloads([](const Download& download) { return download.launch.precedes(host_clock); });
}

inline void host_waits_for(const Clock& clock, const std::string& cause) {
  host_observes(clock);
  report("sync", cause);
}

}  // namespace simulator
