// Device memory: host memory that is counted, and that remembers which streams have used it.
//
// torch's allocator hands a freed block straight to the next allocation on the block's own stream, its home. So it is a
// fault to free a block that another stream may still use, unless that stream was named to `record_stream`, or is
// waited for before the memory is used again. FSDP relies on the latter for its gradients. Any later allocation on the
// home stream is taken to get the freed memory, whatever its size.
#pragma once

#include <c10/core/Allocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include <bitset>
#include <cstring>
#include <map>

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
  int home_stream;
  c10::Storage adopted;            // owns `data` if a CPU kernel allocated it
  std::vector<Launch> inherited;   // launches that may still use this memory for its previous owner
  std::bitset<kStreams> recorded;  // the streams named to `record_stream`
  std::vector<Access> accesses;    // those that a later access could still race with
};

// For each home stream: the last launch of each other stream that used memory which has since been freed.
inline auto* users_of_freed_memory = new std::map<int, Launch>[kStreams];

inline bool is_finished_for(int stream, const Launch& launch) {
  return launch.precedes(stream_clocks[stream]) || launch.precedes(host_clock);
}

inline std::string describe_free(int home_stream, int user) {
  return c10::str("memory of stream ", home_stream, " is freed while stream ", user, " uses it");
}

inline void free_block(void* context) {
  std::unique_ptr<Block> block(static_cast<Block*>(context));
  std::vector<int> users;
  {
    Lock lock(mutex);
    state.device_bytes -= block->bytes;
    for (const auto& [extent, launch, writes] : block->accesses) {
      if (block->recorded[launch.stream] || is_finished_for(block->home_stream, launch)) continue;
      Launch& last = users_of_freed_memory[block->home_stream][launch.stream];
      if (launch.number <= last.number) continue;
      last = launch;
      users.push_back(launch.stream);
    }
  }
  for (int user : users) report("free in use", describe_free(block->home_stream, user));  // Python keeps the line
  if (!block->adopted) c10::free_cpu(block->data);
}

// The launches that may still use the memory which the current stream is given next.
inline std::vector<Launch> inherited_launches() {
  auto& users = users_of_freed_memory[current_stream];
  std::erase_if(users, [](const auto& entry) { return is_finished_for(current_stream, entry.second); });
  std::vector<Launch> launches;
  for (const auto& [stream, launch] : users) launches.push_back(launch);
  return launches;
}

// At a block's first use, reports an early free if its previous owner's work may not have finished.
inline void check_reuse(Block& block) {
  std::vector<int> users;
  {
    Lock lock(mutex);
    for (const Launch& launch : std::exchange(block.inherited, {})) {
      if (is_finished_for(current_stream, launch)) continue;
      if (users_of_freed_memory[block.home_stream].erase(launch.stream)) users.push_back(launch.stream);  // only once
    }
  }
  for (int user : users) report("early free", describe_free(block.home_stream, user));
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
  auto* block = new Block{data, bytes, current_stream, std::move(adopted), inherited_launches()};
  return {data, block, free_block, cuda_device()};
}

inline Block* block_of(const c10::DataPtr& pointer) {
  return pointer.get_deleter() == free_block ? static_cast<Block*>(pointer.get_context()) : nullptr;
}

// Notes that the latest launch on the current stream uses `tensor`, and reports a race if nothing orders that.
inline void note_access(const at::Tensor& tensor, bool writes, const std::string& operation) {
  Block* block = block_of(tensor.storage().data_ptr());
  if (!block || !tensor.numel()) return;
  check_reuse(*block);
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
