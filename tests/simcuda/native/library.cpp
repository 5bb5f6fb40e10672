// Registers the simulator with torch, and exports what its Python half needs.
//
// This is the only translation unit, because each one would spend most of its time on torch's headers.
// The headers build on each other in this order: driver, ordering, memory, host_views, and then the rest.
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "allocation.h"
#include "copies.h"
#include "ddp_timer.h"
#include "kernels.h"
#include "nccl.h"
#include "runtime.h"

namespace at {
C10_REGISTER_TYPED_CLASS(CUDAHooksRegistry, "CUDAHooks", simcuda::Hooks)
}

namespace c10d {
C10_REGISTER_TYPED_CLASS(TimerRegistry, c10::kCUDA, simcuda::DdpTimer)
}

namespace simcuda {

C10_REGISTER_GUARD_IMPL(CUDA, Guard);

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize_);
  library.impl("set_", set_empty);
  library.impl("set_.source_Storage_storage_offset", set_storage);
  library.impl("record_stream", record_stream);
  library.impl("copy_", copy_);
  // These choose their algorithm by device, and would choose ones that only CUDA has.
  for (const char* name : {"convolution", "_convolution", "convolution_backward"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_on_host_views>());
  }
}

// Python can't make a backend, but it can take one from a group. This puts one there, on top of the group's gloo.
void add_nccl(const c10::intrusive_ptr<c10d::ProcessGroup>& group) {
  const auto nccl = c10::make_intrusive<Nccl>(group->getBackend(c10::kCPU));
  group->setBackend(c10::kCUDA, c10d::ProcessGroup::BackendType::NCCL, nccl);
}

// What passes torch's objects, or may throw, is an operator.
TORCH_LIBRARY(simcuda, library) {
  library.def("add_nccl(__torch__.torch.classes.c10d.ProcessGroup group) -> ()", add_nccl);
  library.def("resize_storage(Tensor tensor, int bytes) -> ()", resize_storage);
  library.def("default_generator(int device) -> Generator?", [](int64_t device) { return default_generator(device); });
}

// The rest is called through ctypes, which no dispatch mode or compiler sees.
extern "C" {

void simcuda_load() {
  watch_forks();
  c10::SetAllocator(c10::kCUDA, &device_allocator);
}

void simcuda_borrow_cpu_kernels() {
  borrow_kernels<DispatchKey::CPU>(DispatchKey::CUDA, kDenseBookkeeping);
  borrow_kernels<DispatchKey::SparseCPU>(DispatchKey::SparseCUDA, kSparseBookkeeping);
}

int simcuda_count_with_driver() {
  return device_count();
}

int simcuda_count_without_driver() {
  return visible_gpus().size();
}

int simcuda_gpu_behind(int device) {
  return device < device_count() ? driver.gpus[device] : -1;
}

int simcuda_driver_has_started() {
  return driver.has_started;
}

int simcuda_is_in_bad_fork() {
  return driver.is_in_bad_fork;
}

int simcuda_has_context(int device) {
  return has_context(device);
}

int simcuda_get_sync_debug_mode() {
  return static_cast<int>(sync_debug_mode.load());
}

void simcuda_set_sync_debug_mode(int mode) {
  sync_debug_mode = static_cast<SyncDebugMode>(mode);
}

}  // extern "C"

}  // namespace simcuda
