// The two interfaces through which torch's core finds an accelerator.
//
// The guard switches devices and streams, and records events. The hooks tell torch that CUDA is there, and give
// it allocators and generators. With these, torch.accelerator, torch.Stream and autograd need no patch.
#pragma once

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <chrono>

#include "collective.h"
#include "generators.h"

namespace simcuda {

struct Event {
  Clock clock;
  std::chrono::steady_clock::time_point time;
};

struct Guard final : c10::impl::DeviceGuardImplInterface {
  using Stream = c10::Stream;

  c10::DeviceType type() const override {
    return c10::kCUDA;
  }

  DeviceIndex deviceCount() const noexcept override {
    return device_count();
  }

  Device getDevice() const override {
    return cuda(current_device);
  }

  void setDevice(Device device) const override {
    check_device(resolve(device.index()));
    uncheckedSetDevice(device);
  }

  void uncheckedSetDevice(Device device) const noexcept override {
    current_device = resolve(device.index());
  }

  Device exchangeDevice(Device device) const override {
    const Device previous = getDevice();
    setDevice(device);
    return previous;
  }

  Stream getStream(Device device) const override {
    return stream_on(device, current_stream(resolve(device.index())).id);
  }

  Stream getDefaultStream(Device device) const override {
    return stream_on(device, 0);
  }

  Stream getNewStream(Device device, int /*priority*/) const override {
    static std::atomic<c10::StreamId> last_id = 0;
    open_context(resolve(device.index()));
    return stream_on(device, ++last_id);
  }

  Stream getStreamFromGlobalPool(Device device, bool /*is_high_priority*/) const override {
    return getNewStream(device, 0);
  }

  Stream exchangeStream(Stream stream) const override {
    const Stream previous = getStream(stream.device());
    current_stream_ids.at(stream.device_index()) = stream.id();
    return previous;
  }

  void record(void** handle, const Stream& stream, DeviceIndex, c10::EventFlag) const override {
    open_context(stream.device_index());
    Lock lock;
    delete static_cast<Event*>(*handle);
    *handle = new Event{simcuda::record(key_of(stream)), std::chrono::steady_clock::now()};
  }

  void block(void* handle, const Stream& stream) const override {
    stream_waits(key_of(stream), clock_at(handle));
  }

  void destroyEvent(void* handle, DeviceIndex) const noexcept override {
    delete static_cast<Event*>(handle);
  }

  double elapsedTime(void* start, void* end, DeviceIndex) const override {
    const auto elapsed = static_cast<Event*>(end)->time - static_cast<Event*>(start)->time;
    return std::chrono::duration<double, std::milli>(elapsed).count();
  }

  // A query always answers "done", and the host may then rely on it.
  bool queryEvent(void* handle) const override {
    host_sees(clock_at(handle));
    return true;
  }

  bool queryStream(const Stream& stream) const override {
    host_sees(simcuda::record(key_of(stream)));
    return true;
  }

  void synchronizeEvent(void* handle) const override {
    host_waits(clock_at(handle), "Event.synchronize");
  }

  void synchronizeStream(const Stream& stream) const override {
    host_waits(simcuda::record(key_of(stream)), "Stream.synchronize");
  }

  void synchronizeDevice(DeviceIndex index) const override {
    const DeviceIndex device = resolve(index);
    open_context(device);
    finish_collectives_on(device);
    host_waits(all_work_on(device), "synchronize");
  }

  void recordDataPtrOnStream(const DataPtr& pointer, const Stream& stream) const override {
    device_allocator.recordStream(pointer, stream);
  }

 private:
  static Stream stream_on(Device device, c10::StreamId id) {
    return Stream(Stream::UNSAFE, cuda(device.index()), id);
  }

  // An event that was never recorded holds nothing up.
  static Clock clock_at(void* handle) {
    Lock lock;
    return handle ? static_cast<Event*>(handle)->clock : Clock();
  }

  static Clock all_work_on(DeviceIndex device) {
    Lock lock;
    Clock all;
    for (const auto& [stream, clock] : stream_clocks) {
      if (stream.device == device) {
        all.merge(clock);
      }
    }
    return all;
  }
};

struct Hooks final : at::CUDAHooksInterface {
  explicit Hooks(at::CUDAHooksArgs) {}

  void init() const override {
    check_device(0);
  }

  bool isBuilt() const override {
    return true;
  }

  bool isAvailable() const override {
    return device_count() > 0;
  }

  bool hasCUDA() const override {
    return isAvailable();
  }

  DeviceIndex deviceCount() const override {
    return device_count();
  }

  int getNumGPUs() const override {
    return device_count();
  }

  DeviceIndex getCurrentDevice() const override {
    return simcuda::current_device;
  }

  bool hasPrimaryContext(DeviceIndex device) const override {
    return has_context(device);
  }

  c10::Allocator* getCUDADeviceAllocator() const override {
    return &device_allocator;
  }

  c10::Allocator* getPinnedMemoryAllocator() const override {
    return &pinned_allocator;
  }

  bool isPinnedPtr(const void* address) const override {
    return pinned_storage_at(address).has_value();
  }

  const at::Generator& getDefaultGenerator(DeviceIndex device) const override {
    return default_generator(resolve(device));
  }

  at::Generator getNewGenerator(DeviceIndex device) const override {
    return at::make_generator<DeviceGenerator>(device);
  }
};

}  // namespace simcuda
