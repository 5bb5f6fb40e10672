// The kernels that allocate, resize or replace a tensor's device memory, which no CPU kernel can stand in for.
#pragma once

#include "host_views.h"

namespace simcuda {

inline Device device_to_allocate_on(std::optional<Device> device, std::optional<bool> pin_memory) {
  TORCH_CHECK(!pin_memory.value_or(false), "Only dense CPU tensors can be pinned");
  at::globalContext().lazyInitDevice(c10::kCUDA);
  return cuda(device ? device->index() : -1);
}

inline Tensor empty(
    c10::IntArrayRef sizes,
    std::optional<c10::ScalarType> dtype,
    std::optional<c10::Layout>,
    std::optional<Device> device,
    std::optional<bool> pin_memory,
    std::optional<c10::MemoryFormat> format) {
  const c10::DeviceGuard guard(device_to_allocate_on(device, pin_memory));
  const c10::DispatchKeySet keys(DispatchKey::CUDA);
  return at::detail::empty_generic(sizes, &device_allocator, keys, c10::dtype_or_default(dtype), format);
}

inline Tensor empty_strided(
    c10::IntArrayRef sizes,
    c10::IntArrayRef strides,
    std::optional<c10::ScalarType> dtype,
    std::optional<c10::Layout>,
    std::optional<Device> device,
    std::optional<bool> pin_memory) {
  const c10::DeviceGuard guard(device_to_allocate_on(device, pin_memory));
  const c10::DispatchKeySet keys(DispatchKey::CUDA);
  return at::detail::empty_strided_generic(sizes, strides, &device_allocator, keys, c10::dtype_or_default(dtype));
}

inline void resize_storage(const Tensor& tensor, int64_t bytes) {
  const Storage& storage = tensor.storage();
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  Storage host = new_host_storage(bytes);
  DataPtr memory = new_block(host, storage.device().index());
  if (const size_t kept = std::min<size_t>(bytes, storage.nbytes())) {
    Block& old = *block_of(tensor);
    touch(old, Access::kRead);
    touch(*block_of(memory), Access::kWrite);
    land_transfers_into(old);
    std::memcpy(host.mutable_data(), old.host.data(), kept);
  }
  storage.set_data_ptr_noswap(std::move(memory));
  storage.set_nbytes(bytes);
}

inline void grow_storage_to_fit(const Tensor& tensor) {
  const size_t needed =
      at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
  if (needed > tensor.storage().nbytes()) {
    resize_storage(tensor, needed);
  }
}

inline const Tensor& resize_(const Tensor& tensor, c10::IntArrayRef sizes, std::optional<c10::MemoryFormat> format) {
  if (tensor.sizes() != sizes) {
    tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  }
  if (format) {
    tensor.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  }
  grow_storage_to_fit(tensor);
  return tensor;
}

inline Tensor& set_storage(
    Tensor& tensor,
    Storage storage,
    int64_t offset,
    c10::IntArrayRef sizes,
    c10::IntArrayRef strides) {
  TORCH_CHECK(
      tensor.device() == storage.device(),
      "Attempted to set the storage of a tensor on device \"", tensor.device(),
      "\" to a storage on different device \"", storage.device(), "\".");
  c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  impl.set_storage_keep_dtype(std::move(storage));
  impl.set_storage_offset(offset);
  if (strides.empty()) {
    impl.set_sizes_contiguous(sizes);
  } else {
    impl.set_sizes_and_strides(sizes, strides);
  }
  grow_storage_to_fit(tensor);
  return tensor;
}

inline Tensor& set_empty(Tensor& tensor) {
  return set_storage(tensor, at::empty({0}, tensor.options()).storage(), 0, {0}, {});
}

inline void record_stream(Tensor& tensor, c10::Stream stream) {
  device_allocator.recordStream(tensor.storage().data_ptr(), stream);
}

}  // namespace simcuda
