// Device memory and pinned memory.
//
// A block of device memory is a CPU storage behind an address that the host can't read, so code that follows a
// device pointer crashes, as it does on a GPU. Each block remembers which streams have touched it. That shows
// two mistakes: an access that is not ordered after an earlier one, and a block that is freed, and so may be
// handed out again, while another stream is still using it.
#pragma once

#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/Storage.h>

#include <cstring>
#include <optional>

#include "ordering.h"

namespace simcuda {

using c10::DataPtr;
using c10::Storage;

// Turns a host address into a device address, and back. No process can map an address with this bit.
inline void* flip_address(const void* address) {
  constexpr uintptr_t kUnreadable = uintptr_t(1) << 62;
  return address ? reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(address) ^ kUnreadable) : nullptr;
}

// What was never written reads as NaN, or as -1.
inline Storage new_host_storage(size_t bytes) {
  Storage storage(Storage::use_byte_size_t(), bytes, c10::GetCPUAllocator(), /*resizable=*/true);
  std::fill_n(static_cast<unsigned char*>(storage.mutable_data()), bytes, 0xFF);
  return storage;
}

enum class Access { kRead, kWrite };

struct Block {
  Storage host;
  size_t bytes;
  StreamKey owner;  // The caching allocator reuses a block on the stream that allocated it.
  std::optional<Operation> last_write;
  std::map<StreamKey, Tick> last_uses;
  std::set<StreamKey> recorded_streams;
};

struct Usage {
  int64_t bytes = 0;
  int64_t peak_bytes = 0;
};

inline std::array<Usage, kMaxDevices> usage;

// For each stream, the work of other streams on blocks that it has got back.
inline auto& uses_of_freed_blocks = immortal<std::map<StreamKey, std::map<StreamKey, Tick>>>();

// Notes an access by the current stream, and refuses one that could race.
inline Operation touch(Block& block, Access access) {
  check_device(block.owner.device);
  Lock lock;
  const StreamKey stream = current_stream(block.owner.device);
  Clock& clock = clock_of(stream);
  TORCH_CHECK(
      !block.last_write || clock.is_after(*block.last_write),
      "simcuda: a race: stream ", stream.id, " uses a tensor without waiting for stream ",
      block.last_write->stream.id, ", which wrote it. Call wait_event() or wait_stream() first.");
  const Operation operation = clock.advance(stream);
  if (access == Access::kWrite) {
    for (const auto& [reader, tick] : block.last_uses) {
      TORCH_CHECK(
          clock.is_after({reader, tick}),
          "simcuda: a race: stream ", stream.id, " overwrites a tensor without waiting for stream ", reader.id,
          ", which reads it. Call wait_event() or wait_stream() first.");
    }
    block.last_write = operation;
  }
  block.last_uses[stream] = operation.tick;
  return operation;
}

// Freeing can't throw, so the mistake is reported by the next allocation that could get the same memory.
inline void check_reuse(StreamKey stream) {
  const auto uses = std::exchange(uses_of_freed_blocks[stream], {});
  for (const auto& [user, tick] : uses) {
    TORCH_CHECK(
        clock_of(stream).is_after({user, tick}),
        "simcuda: stream ", stream.id, " may reuse the memory of a freed tensor that stream ", user.id,
        " is still using. Call record_stream() on that tensor before it is freed.");
  }
}

inline void free_block(void* context) {
  Lock lock;
  const std::unique_ptr<Block> block(static_cast<Block*>(context));
  for (const auto& [user, tick] : block->last_uses) {
    if (user != block->owner && !block->recorded_streams.contains(user)) {
      Tick& latest = uses_of_freed_blocks[block->owner][user];
      latest = std::max(latest, tick);
    }
  }
  usage[block->owner.device].bytes -= block->bytes;
  transfers.remove_if([&](const Transfer& transfer) { return transfer.target == block->host.unsafeGetStorageImpl(); });
}

// Makes a CPU storage a block of device memory, without a copy.
inline DataPtr new_block(Storage host, DeviceIndex device) {
  open_context(device);
  Lock lock;
  const StreamKey stream = current_stream(device);
  check_reuse(stream);
  usage[device].bytes += host.nbytes();
  usage[device].peak_bytes = std::max(usage[device].peak_bytes, usage[device].bytes);
  auto* block = new Block{.host = host, .bytes = host.nbytes(), .owner = stream};
  return DataPtr(flip_address(host.data()), block, free_block, cuda(device));
}

// Gives null for memory that was only borrowed, with from_blob.
inline Block* block_of(const DataPtr& pointer) {
  return pointer.cast_context<Block>(free_block);
}

inline void land_transfers_into(const Block& block) {
  land_transfers([&](const Transfer& transfer) { return transfer.target == block.host.unsafeGetStorageImpl(); });
}

struct DeviceAllocator final : c10::DeviceAllocator {
  DataPtr allocate(size_t bytes) override {
    return new_block(new_host_storage(bytes), current_device);
  }

  void copy_data(void* target, const void* source, size_t bytes) const override {
    std::memcpy(flip_address(target), flip_address(source), bytes);
  }

  void recordStream(const DataPtr& pointer, c10::Stream stream) override {
    Lock lock;
    if (Block* block = block_of(pointer)) {
      block->recorded_streams.insert(key_of(stream));
    }
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(DeviceIndex device) override {
    Lock lock;
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0].current = usage.at(device).bytes;
    stats.allocated_bytes[0].peak = usage.at(device).peak_bytes;
    stats.reserved_bytes = stats.allocated_bytes;
    return stats;
  }

  void resetPeakStats(DeviceIndex device) override {
    Lock lock;
    usage.at(device).peak_bytes = usage.at(device).bytes;
  }

  bool initialized() override {
    return true;
  }

  void emptyCache(c10::MempoolId_t) override {}
  void resetAccumulatedStats(DeviceIndex) override {}
};

inline auto& device_allocator = immortal<DeviceAllocator>();

// A transfer shares one of these storages, so that the memory outlives a pinned tensor that is dropped early.
inline auto& pinned_storages = immortal<std::map<const char*, Storage>>();

inline std::optional<Storage> pinned_storage_at(const void* pointer) {
  Lock lock;
  const auto* address = static_cast<const char*>(pointer);
  auto after = pinned_storages.upper_bound(address);
  if (after == pinned_storages.begin()) {
    return std::nullopt;
  }
  const auto& [start, storage] = *std::prev(after);
  if (address >= start + storage.nbytes()) {
    return std::nullopt;
  }
  return storage;
}

struct PinnedAllocator final : c10::Allocator {
  DataPtr allocate(size_t bytes) override {
    open_context(current_device);
    Storage storage = new_host_storage(std::max<size_t>(bytes, 1));
    void* address = storage.mutable_data();
    Lock lock;
    pinned_storages.emplace(static_cast<const char*>(address), std::move(storage));
    return DataPtr(address, address, unpin, Device(c10::kCPU));
  }

  void copy_data(void* target, const void* source, size_t bytes) const override {
    default_copy_data(target, source, bytes);
  }

  static void unpin(void* address) {
    Lock lock;
    pinned_storages.erase(static_cast<const char*>(address));
  }
};

inline auto& pinned_allocator = immortal<PinnedAllocator>();

}  // namespace simcuda
