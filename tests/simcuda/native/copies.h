// copy_, which is behind to(), cuda() and cpu().
//
// A blocking copy makes the host wait for the stream. A non-blocking copy of pinned memory is put off for as long
// as the simulator can: until a kernel needs its result, or the host has waited for it. So a program that
// refills a pinned buffer, or reads one, too early gets wrong numbers every time, where a GPU gives them sometimes.
#pragma once

#include "host_views.h"

namespace simcuda {

// A view that keeps the pinned memory alive without holding the caller's tensor.
inline Tensor pinned_view(const Tensor& tensor, const Storage& pinned) {
  Tensor view = tensor_on(pinned, tensor);
  const auto offset = static_cast<const char*>(tensor.const_data_ptr()) - static_cast<const char*>(pinned.data());
  view.unsafeGetTensorImpl()->set_storage_offset(offset / tensor.itemsize());
  return view;
}

inline void copy_later(const Tensor& target, const Tensor& source, Operation operation) {
  const Tensor expanded = source.expand(target.sizes());  // A wrong shape must fail now.
  auto copy = [target, expanded] {
    Unobserved unobserved;
    target.copy_(expanded);
  };
  Lock lock;
  transfers.push_back({
      .operation = operation,
      .source = source.storage().unsafeGetStorageImpl(),
      .target = target.storage().unsafeGetStorageImpl(),
      .copy = std::move(copy),
  });
}

inline void upload(const Tensor& target, const Tensor& source, bool non_blocking) {
  const auto pinned = pinned_storage_at(source.const_data_ptr());
  Block* block = block_of(target);
  if (non_blocking && pinned && block) {
    copy_later(tensor_on(block->host, target), pinned_view(source, *pinned), touch(*block, Access::kWrite));
    return;
  }
  const Tensor view = host_view(target, Access::kWrite);
  if (!non_blocking) {
    host_waits_for_current_stream(target.get_device(), "a blocking copy to the device");
  }
  view.copy_(source);
}

inline void download(const Tensor& target, const Tensor& source, bool non_blocking) {
  const Tensor view = host_view(source, Access::kRead);
  const auto pinned = pinned_storage_at(target.const_data_ptr());
  Block* block = block_of(source);
  if (non_blocking && pinned && block) {
    // The stream's later kernels run before the copy lands, and must not change what it delivers.
    copy_later(pinned_view(target, *pinned), view.clone(), touch(*block, Access::kRead));
    return;
  }
  // CUDA blocks on a copy to pageable memory even if it is asked not to.
  host_waits_for_current_stream(source.get_device(), "a copy to the host");
  target.copy_(view);
}

// Between two devices, torch makes their current streams wait for each other.
inline void copy_on_devices(const Tensor& target, const Tensor& source) {
  const StreamKey reader = current_stream(source.get_device());
  const StreamKey writer = current_stream(target.get_device());
  stream_waits(reader, record(writer));
  const Tensor view = host_view(source, Access::kRead);
  stream_waits(writer, record(reader));
  host_view(target, Access::kWrite).copy_(view);
}

inline Tensor& copy_(Tensor& target, const Tensor& source, bool non_blocking) {
  TORCH_CHECK_NOT_IMPLEMENTED(!source.is_meta(), "Cannot copy out of meta tensor; no data!");
  if (target.numel() == 0 || target.is_same(source)) {
    return target;
  }
  Unobserved unobserved;
  if (source.is_cpu()) {
    upload(target, source, non_blocking);
  } else if (target.is_cpu()) {
    download(target, source, non_blocking);
  } else {
    copy_on_devices(target, source);
  }
  return target;
}

}  // namespace simcuda
