// The timer that DistributedDataParallel looks up by device type. Without one, its second step fails an assertion.
#pragma once

#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

namespace simcuda {

// Kernels run at once, so the host's timestamps are the device's too.
struct DdpTimer final : c10d::Timer {
  explicit DdpTimer(c10::Device) {}

  std::optional<int64_t> measureDifference(Event start, Event end) override {
    const auto start_time = getTimestamp(start);
    const auto end_time = getTimestamp(end);
    if (!start_time || !end_time || *end_time < *start_time) {
      return std::nullopt;
    }
    return *end_time - *start_time;
  }
};

}  // namespace simcuda
