// A collective in flight, whose result arrives as late as NCCL allows.
//
// gloo works on copies, on the host. The caller's tensors keep their old values until it waits for this
// collective or a later one of the same group, or synchronizes the device.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "host_views.h"

namespace simcuda {

using WorkPtr = c10::intrusive_ptr<c10d::Work>;

// Where a part of the result goes.
struct Delivery {
  Tensor target;
  Tensor received;  // gloo fills this with the target's elements, flat.
  int64_t divisor = 1;
  bool is_in_memory_order = true;  // NCCL knows nothing of strides. Only torch's own unpacking does.
};

struct Exchange {
  std::vector<WorkPtr> gloo_works;
  std::vector<Delivery> deliveries;
};

inline Tensor flat_memory(const Tensor& tensor) {
  return tensor.as_strided({tensor.numel()}, {1});
}

class Collective;
using CollectivePtr = c10::intrusive_ptr<Collective>;

inline auto& unfinished_collectives = immortal<std::list<CollectivePtr>>();

inline std::list<CollectivePtr> list_unfinished_collectives() {
  Lock lock;
  return unfinished_collectives;
}

class Collective final : public c10d::Work {
 public:
  Collective(const c10d::Backend* group, DeviceIndex device, Exchange exchange)
      : group(group), device(device), exchange_(std::move(exchange)), done_(record(current_stream(device))) {}

  // As with NCCL, it is the current stream that comes after the collective. The host's clock stays as it is.
  bool wait(std::chrono::milliseconds timeout = kNoTimeout) override {
    if (!is_finished_) {
      for (const CollectivePtr& earlier : list_unfinished_collectives()) {
        if (earlier.get() == this) {
          break;
        }
        if (earlier->group == group) {
          earlier->finish_on_current_stream(timeout);
        }
      }
    }
    finish_on_current_stream(timeout);
    return true;
  }

  void synchronize() override {
    wait();
  }

  bool isCompleted() override {
    auto has_arrived = [](const WorkPtr& work) { return work->isCompleted(); };
    if (!is_finished_ && !std::ranges::all_of(exchange_.gloo_works, has_arrived)) {
      return false;
    }
    wait();
    host_sees(done_);
    return true;
  }

  std::vector<Tensor> result() override {
    std::vector<Tensor> targets;
    for (const Delivery& delivery : exchange_.deliveries) {
      targets.push_back(delivery.target);
    }
    return targets;
  }

  // NCCL's futures are complete from the start too.
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    wait();
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
    future->markCompleted(result());
    return future;
  }

  bool writes(const Tensor& tensor) const {
    auto start = [](const Tensor& of) { return of.storage_offset() * of.element_size(); };
    auto end = [&](const Tensor& of) { return start(of) + of.numel() * of.element_size(); };
    return std::ranges::any_of(exchange_.deliveries, [&](const Delivery& delivery) {
      const Tensor& target = delivery.target;
      return target.is_alias_of(tensor) && start(target) < end(tensor) && start(tensor) < end(target);
    });
  }

  // The caller holds a reference, so nothing is freed under the lock.
  void forget() {
    Lock lock;
    unfinished_collectives.remove_if([&](const CollectivePtr& other) { return other.get() == this; });
  }

  const c10d::Backend* const group;
  const DeviceIndex device;

 private:
  void finish_on_current_stream(std::chrono::milliseconds timeout) {
    const std::lock_guard<std::mutex> lock(mutex_);
    stream_waits(current_stream(device), done_);
    if (is_finished_) {
      return;
    }
    forget();
    for (const WorkPtr& work : exchange_.gloo_works) {
      work->wait(timeout);
    }
    for (const Delivery& delivery : exchange_.deliveries) {
      deliver(delivery);
    }
    done_ = record(current_stream(device));
    is_finished_ = true;
  }

  static void deliver(const Delivery& delivery) {
    Unobserved unobserved;
    const Tensor view = host_view(delivery.target, Access::kWrite);
    const Tensor values = delivery.divisor == 1 ? delivery.received : delivery.received / delivery.divisor;
    if (delivery.is_in_memory_order) {
      flat_memory(view).copy_(values);
    } else {
      view.copy_(values.view(view.sizes()));
    }
  }

  const Exchange exchange_;
  Clock done_;
  std::atomic<bool> is_finished_ = false;
};

inline void finish_collectives_on(DeviceIndex device) {
  for (const CollectivePtr& collective : list_unfinished_collectives()) {
    if (collective->device == device) {
      collective->wait();
    }
  }
}

}  // namespace simcuda
