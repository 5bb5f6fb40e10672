// What the CUDA driver knows about a process: its devices, its contexts and whether a fork has spoiled it.
//
// Like the real driver, this one reads CUDA_VISIBLE_DEVICES once, when it starts, and is useless in a
// process that is forked after that.
#pragma once

#include <c10/core/Device.h>
#include <c10/util/Exception.h>
#include <pthread.h>

#include <algorithm>
#include <mutex>
#include <set>
#include <sstream>
#include <vector>

namespace simcuda {

using c10::Device;
using c10::DeviceIndex;

constexpr int kMaxDevices = 16;

// Tensors are still freed while the process exits, so the simulator's state is never destroyed.
template <typename State>
State& immortal() {
  return *new State();
}

// One mutex guards all state. Whoever holds it must not free a caller's tensor, which may need the GIL.
inline auto& state_mutex = immortal<std::recursive_mutex>();

struct Lock : std::lock_guard<std::recursive_mutex> {
  Lock() : lock_guard(state_mutex) {}
};

struct Driver {
  bool has_started = false;
  bool is_in_bad_fork = false;
  std::vector<int> gpus;  // These are the machine's numbers for cuda:0, cuda:1 and so on.
  std::set<DeviceIndex> contexts;
};

inline auto& driver = immortal<Driver>();
inline thread_local DeviceIndex current_device = 0;

// CUDA reads the list up to its first entry that names no GPU.
inline std::vector<int> visible_gpus() {
  const char* installed_text = std::getenv("SIMCUDA_DEVICES");
  const int installed = installed_text ? std::min(std::atoi(installed_text), kMaxDevices) : 0;
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  std::vector<int> gpus;
  if (!visible) {
    for (int gpu = 0; gpu < installed; ++gpu) {
      gpus.push_back(gpu);
    }
    return gpus;
  }
  std::istringstream entries(visible);
  int gpu = 0;
  while (entries >> gpu && gpu >= 0 && gpu < installed && gpus.size() < kMaxDevices) {
    gpus.push_back(gpu);
    entries.ignore(1, ',');
  }
  return gpus;
}

// Starts the driver, as cudaGetDeviceCount does.
inline DeviceIndex device_count() {
  Lock lock;
  if (!driver.has_started) {
    driver.has_started = true;
    driver.gpus = visible_gpus();
  }
  return static_cast<DeviceIndex>(driver.gpus.size());
}

inline void check_device(DeviceIndex device) {
  TORCH_CHECK(
      !driver.is_in_bad_fork,
      "Cannot re-initialize CUDA in forked subprocess. To use CUDA with multiprocessing, "
      "you must use the 'spawn' start method");
  TORCH_CHECK(device_count() > 0, "No CUDA GPUs are available");
  TORCH_CHECK(device >= 0 && device < device_count(), "CUDA error: invalid device ordinal");
}

inline void open_context(DeviceIndex device) {
  check_device(device);
  Lock lock;
  driver.contexts.insert(device);
}

inline bool has_context(DeviceIndex device) {
  Lock lock;
  return driver.contexts.contains(device);
}

// Plain "cuda" has the index -1, and means the current device.
inline DeviceIndex resolve(DeviceIndex device) {
  return device < 0 ? current_device : device;
}

inline Device cuda(DeviceIndex device) {
  return Device(c10::kCUDA, resolve(device));
}

// The mutex is held across a fork, so that the child never inherits state that another thread was changing.
inline void watch_forks() {
  auto before = [] { state_mutex.lock(); };
  auto in_parent = [] { state_mutex.unlock(); };
  auto in_child = [] {
    new (&state_mutex) std::recursive_mutex();  // The child's thread does not count as the owner.
    driver.is_in_bad_fork = driver.has_started;
  };
  pthread_atfork(before, in_parent, in_child);
}

}  // namespace simcuda
