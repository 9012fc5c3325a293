// A caching allocator with the sizes that torch documents for CUDA's.
//
// Memory is reserved in segments, which are cut into blocks. A request is rounded up, and takes the
// smallest free block that holds it. What it leaves of that block is split off only if it is large
// enough. The counters and the profiler hear of whole blocks, and never of the request.
#pragma once

#include <c10/core/Allocator.h>
#include <sys/mman.h>

#include <cstring>
#include <iomanip>
#include <map>
#include <mutex>
#include <sstream>

#include "devices.h"

namespace simulation {

constexpr size_t kMiB = 1 << 20;
constexpr size_t kRounding = 512;
constexpr size_t kLargestSmallBlock = kMiB;

inline size_t capacity = 8192 * kMiB;  // of each device
inline size_t allowed = 0;             // as set_per_process_memory_fraction caps it, or 0
inline bool is_silent = false;         // as with backend:cudaMallocAsync

inline size_t rounded_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

inline size_t segment_size_for(size_t block) {
  if (block <= kLargestSmallBlock) return 2 * kMiB;
  return block < 10 * kMiB ? 20 * kMiB : rounded_up(block, 2 * kMiB);
}

struct Block {
  size_t size;
  char* segment;
  bool is_small;  // small and large blocks never share a segment
  bool is_free;
};

// The memory of one device.
class Heap {
 public:
  size_t allocated = 0, peak = 0, reserved = 0;

  char* take(size_t asked, c10::Device device) {
    size_t size = rounded_up(asked, kRounding);
    auto found = best_fit(size);
    if (found == blocks_.end()) found = reserve(size, device);
    auto& [address, block] = *found;
    size_t rest = block.size - size;
    if (block.is_small ? rest > 0 : rest > kLargestSmallBlock) {
      blocks_[address + size] = {rest, block.segment, block.is_small, true};
      block.size = size;
    }
    block.is_free = false;
    peak = std::max(peak, allocated += block.size);
    report(address, block.size, device);
    return address;
  }

  // Returns whether the address was this heap's.
  bool give_back(char* address, c10::Device device) {
    auto found = blocks_.find(address);
    if (found == blocks_.end()) return false;
    size_t size = found->second.size;
    found->second.is_free = true;
    merge_with_next(found);
    if (found != blocks_.begin()) merge_with_next(std::prev(found));
    allocated -= size;
    report(address, -static_cast<int64_t>(size), device);
    return true;
  }

  void release_free_segments() {
    for (auto each = blocks_.begin(); each != blocks_.end();) {
      auto next = std::next(each);
      auto [address, block] = *each;
      bool is_last = next == blocks_.end() || next->second.segment != block.segment;
      if (block.is_free && address == block.segment && is_last) {
        munmap(address, block.size);
        reserved -= block.size;
        blocks_.erase(each);
      }
      each = next;
    }
  }

 private:
  using Blocks = std::map<char*, Block>;
  Blocks blocks_;

  Blocks::iterator best_fit(size_t size) {
    auto best = blocks_.end();
    for (auto each = blocks_.begin(); each != blocks_.end(); ++each) {
      const Block& block = each->second;
      bool fits = block.is_free && block.size >= size &&
                  block.is_small == (size <= kLargestSmallBlock);
      if (fits && (best == blocks_.end() || block.size < best->second.size)) best = each;
    }
    return best;
  }

  Blocks::iterator reserve(size_t block, c10::Device device) {
    size_t size = segment_size_for(block);
    size_t most = allowed ? std::min(allowed, capacity) : capacity;
    if (reserved + size > most) release_free_segments();
    if (reserved + size > most) run_out(block, size, device);
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;  // untouched pages cost nothing
    auto* segment = static_cast<char*>(mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, -1, 0));
    reserved += size;
    return blocks_.emplace(segment, Block{size, segment, block <= kLargestSmallBlock, true}).first;
  }

  // As on a GPU, the profiler hears of the block, and the message gives the segment.
  [[noreturn]] void run_out(size_t block, size_t segment, c10::Device device) {
    if (!is_silent) c10::reportOutOfMemoryToProfiler(block, allocated, reserved, device);
    std::ostringstream message;
    if (is_silent) {
      message << "Allocation on device ";
    } else {
      message << "CUDA out of memory. Tried to allocate " << std::fixed << std::setprecision(2)
              << static_cast<double>(segment) / kMiB << " MiB. GPU " << +device.index()
              << " has a total capacity of " << capacity / kMiB << " MiB of which "
              << static_cast<double>(capacity - std::min(reserved, capacity)) / kMiB
              << " MiB is free. ";
      if (allowed) message << static_cast<double>(allowed) / kMiB << " MiB allowed; ";
    }
    C10_THROW_ERROR(OutOfMemoryError, message.str());
  }

  void merge_with_next(Blocks::iterator first) {
    auto second = std::next(first);
    if (second == blocks_.end() || second->second.segment != first->second.segment) return;
    if (!first->second.is_free || !second->second.is_free) return;
    first->second.size += second->second.size;
    blocks_.erase(second);
  }

  void report(char* address, int64_t change, c10::Device device) {
    if (!is_silent) c10::reportMemoryUsageToProfiler(address, change, allocated, reserved, device);
  }
};

// Never destroyed, since tensors are still freed while the process exits.
inline Heap* const heaps = new Heap[kMostDevices];
inline std::mutex& heaps_lock = *new std::mutex;

struct Allocator final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    std::lock_guard held(heaps_lock);
    char* address = size ? heaps[current_index].take(size, current_device()) : nullptr;
    return {address, address, release, current_device()};
  }

  void copy_data(void* target, const void* source, size_t size) const override {
    std::memcpy(target, source, size);
  }

  static void release(void* address) {
    std::lock_guard held(heaps_lock);
    for (c10::DeviceIndex index = 0; index < kMostDevices; ++index) {
      if (heaps[index].give_back(static_cast<char*>(address), {c10::kCUDA, index})) return;
    }
  }
};

inline Allocator allocator;

}  // namespace simulation
