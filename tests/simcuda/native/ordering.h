// Which work is sure to be done before which, across streams and the host.
//
// Kernels run at once, on the thread that launches them, so nothing ever races. Instead each stream has a
// vector clock: for every stream, the last operation that it is sure to come after. Waiting for an event merges
// clocks, and two accesses that no clock orders would be a race on a GPU. The host has a clock too, and all that
// it has waited for comes before whatever it launches next.
#pragma once

#include <c10/core/Stream.h>

#include <array>
#include <atomic>
#include <functional>
#include <list>
#include <map>

#include "driver.h"

namespace simcuda {

struct StreamKey {
  DeviceIndex device;
  c10::StreamId id;

  auto operator<=>(const StreamKey&) const = default;
};

// The operations of a stream are numbered from 1.
using Tick = int64_t;

struct Operation {
  StreamKey stream;
  Tick tick;
};

class Clock {
 public:
  bool is_after(const Operation& operation) const {
    auto found = ticks_.find(operation.stream);
    return found != ticks_.end() && found->second >= operation.tick;
  }

  void merge(const Clock& other) {
    for (const auto& [stream, tick] : other.ticks_) {
      ticks_[stream] = std::max(ticks_[stream], tick);
    }
  }

  Operation advance(StreamKey stream) {
    return {stream, ++ticks_[stream]};
  }

 private:
  std::map<StreamKey, Tick> ticks_;
};

inline auto& stream_clocks = immortal<std::map<StreamKey, Clock>>();
inline auto& host_clock = immortal<Clock>();
inline thread_local std::array<c10::StreamId, kMaxDevices> current_stream_ids{};

inline StreamKey key_of(const c10::Stream& stream) {
  return {stream.device_index(), stream.id()};
}

inline StreamKey current_stream(DeviceIndex device) {
  return {device, current_stream_ids.at(device)};
}

// The caller holds the lock.
inline Clock& clock_of(StreamKey stream) {
  Clock& clock = stream_clocks[stream];
  clock.merge(host_clock);
  return clock;
}

inline Clock record(StreamKey stream) {
  Lock lock;
  return clock_of(stream);
}

inline void stream_waits(StreamKey stream, const Clock& event) {
  Lock lock;
  clock_of(stream).merge(event);
}

// A copy to or from pinned memory that has been launched, and has not happened yet.
struct Transfer {
  Operation operation;
  const void* source;  // The two ends are known by their host storages.
  const void* target;
  std::function<void()> copy;
};

inline auto& transfers = immortal<std::list<Transfer>>();

// Carries out the chosen transfers, and the earlier ones that fill what those read or overwrite.
inline void land_transfers(const std::function<bool(const Transfer&)>& is_chosen) {
  Lock lock;
  std::set<const void*> needed;
  std::list<Transfer> due;
  for (auto next = transfers.end(); next != transfers.begin();) {
    auto transfer = std::prev(next);
    if (is_chosen(*transfer) || needed.contains(transfer->target)) {
      needed.insert({transfer->source, transfer->target});
      due.splice(due.begin(), transfers, transfer);
    } else {
      next = transfer;
    }
  }
  for (const Transfer& transfer : due) {
    transfer.copy();
  }
}

// The host has learnt that the work before `event` is done, by waiting or by asking.
inline void host_sees(const Clock& event) {
  Lock lock;
  host_clock.merge(event);
  land_transfers([](const Transfer& transfer) { return host_clock.is_after(transfer.operation); });
}

// These are the numbers of torch.cuda.set_sync_debug_mode.
enum class SyncDebugMode { kDefault = 0, kWarn = 1, kError = 2 };

inline std::atomic<SyncDebugMode> sync_debug_mode = SyncDebugMode::kDefault;

inline void host_waits(const Clock& event, const std::string& cause) {
  TORCH_CHECK(sync_debug_mode != SyncDebugMode::kError, "called a synchronizing CUDA operation: ", cause);
  if (sync_debug_mode == SyncDebugMode::kWarn) {
    TORCH_WARN("called a synchronizing CUDA operation: ", cause);
  }
  host_sees(event);
}

inline void host_waits_for_current_stream(DeviceIndex device, const std::string& cause) {
  host_waits(record(current_stream(device)), cause);
}

}  // namespace simcuda
