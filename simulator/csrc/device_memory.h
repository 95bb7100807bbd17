// Device memory: host memory that is counted, and that remembers which streams have used it.
#pragma once

#include <c10/core/Allocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include <bitset>
#include <cstring>

#include "streams.h"

namespace simulator {

struct Access {
  Extent extent;
  Launch launch;
  bool writes;
};

struct Block {
  void* data;
  size_t bytes;
  int home_stream;                 // torch's allocator hands a freed block straight to new work on this stream
  c10::Storage adopted;            // owns `data` if a CPU kernel allocated it
  std::bitset<kStreams> recorded;  // the streams named to `record_stream`
  std::vector<Access> accesses;    // those that a later access could still race with
};

// A stream that may still use the block when its home stream reuses it, or -1.
inline int unfinished_user(const Block& block) {
  for (const Access& access : block.accesses) {
    const bool is_finished =
        access.launch.precedes(stream_clocks[block.home_stream]) || access.launch.precedes(host_clock);
    if (!is_finished && !block.recorded[access.launch.stream]) return access.launch.stream;
  }
  return -1;
}

inline void free_block(void* context) {
  std::unique_ptr<Block> block(static_cast<Block*>(context));
  int user;
  {
    Lock lock(mutex);
    state.device_bytes -= block->bytes;
    user = unfinished_user(*block);
  }
  if (user >= 0) {
    report("early free", c10::str("memory of stream ", block->home_stream, " is freed while stream ", user, " uses it"));
  }
  if (!block->adopted) c10::free_cpu(block->data);
}

// Allocates a block on the current device and stream, or makes one of the host storage `adopted`.
inline c10::DataPtr allocate_block(size_t bytes, c10::Storage adopted = {}) {
  {
    Lock lock(mutex);
    TORCH_CHECK_WITH(OutOfMemoryError, state.device_bytes + static_cast<int64_t>(bytes) <= state.capacity,
                     "CUDA out of memory. Tried to allocate ", bytes, " bytes. The simulated card has ",
                     state.capacity, " bytes, of which ", state.device_bytes, " are in use.");
  }
  void* data = adopted ? adopted.mutable_data() : c10::alloc_cpu(bytes);
  if (!adopted && bytes && state.computes_values) {
    std::memset(data, 0xFF, bytes);  // NaN in every float type, so that reading new memory shows
  }
  Lock lock(mutex);
  state.device_bytes += bytes;
  state.peak_device_bytes = std::max(state.peak_device_bytes, state.device_bytes);
  state.recent_peak_device_bytes = std::max(state.recent_peak_device_bytes, state.device_bytes);
  return {data, new Block{data, bytes, current_stream, std::move(adopted)}, free_block, cuda_device()};
}

inline Block* block_of(const c10::DataPtr& pointer) {
  return pointer.get_deleter() == free_block ? static_cast<Block*>(pointer.get_context()) : nullptr;
}

// Notes that the latest launch on the current stream uses `tensor`, and reports a race if nothing orders that.
inline void note_access(const at::Tensor& tensor, bool writes, const std::string& operation) {
  Block* block = block_of(tensor.storage().data_ptr());
  if (!block || !tensor.numel()) return;
  const Extent extent = Extent::of(tensor);
  int rival = -1;
  {
    Lock lock(mutex);
    const Clock& clock = stream_clocks[current_stream];
    for (const Access& earlier : block->accesses) {
      const bool conflicts = (writes || earlier.writes) && extent.overlaps(earlier.extent);
      if (conflicts && !earlier.launch.precedes(clock)) rival = earlier.launch.stream;
    }
    std::erase_if(block->accesses, [&](const Access& earlier) {
      // Whatever would race with such an access races with the new one too.
      const bool is_superseded =
          earlier.launch.stream == current_stream && extent.contains(earlier.extent) && (writes || !earlier.writes);
      return is_superseded || earlier.launch.precedes(host_clock);
    });
    block->accesses.push_back({extent, latest_launch(), writes});
  }
  if (rival >= 0) {
    report("race", c10::str(operation, writes ? " writes" : " reads", " on stream ", current_stream,
                            " without waiting for stream ", rival));
  }
}

inline void record_stream(const c10::DataPtr& pointer, c10::Stream stream) {
  Lock lock(mutex);
  if (Block* block = block_of(pointer)) block->recorded.set(stream.id());
}

struct DeviceAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override { return allocate_block(bytes); }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
};
inline DeviceAllocator device_allocator;

}  // namespace simulator
