// The way between device tensors and the CPU's kernels.
//
// A host view is a CPU tensor on a device tensor's own memory, so a CPU kernel sees the same strides and aliases
// as a CUDA kernel would, and writes in place. In the other direction, a kernel's result becomes device memory.
#pragma once

#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>
#include <ATen/SparseTensorImpl.h>

#include "memory.h"

namespace simcuda {

using at::Tensor;
using c10::DispatchKey;

// Hides the simulator's own tensor operations from autograd, autocast and the caller's dispatch modes.
struct Unobserved {
  c10::impl::ExcludeDispatchKeyGuard guard{
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset | c10::python_ks};
};

inline Block* block_of(const Tensor& tensor) {
  return block_of(tensor.storage().data_ptr());
}

inline void copy_geometry(const Tensor& target, const Tensor& source) {
  target.unsafeGetTensorImpl()->set_sizes_and_strides(source.sizes(), source.strides(), source.storage_offset());
}

// A tensor with the dtype and geometry of `model`, on another storage.
inline Tensor tensor_on(Storage storage, const Tensor& model) {
  const DispatchKey key = storage.device().is_cuda() ? DispatchKey::CUDA : DispatchKey::CPU;
  Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(key), model.dtype());
  copy_geometry(tensor, model);
  tensor._set_conj(model.is_conj());
  tensor._set_neg(model.is_neg());
  return tensor;
}

inline at::SparseTensorImpl& sparse_parts(const Tensor& tensor) {
  return *static_cast<at::SparseTensorImpl*>(tensor.unsafeGetTensorImpl());
}

inline void set_sparse_parts(const Tensor& target, const Tensor& model, const Tensor& indices, const Tensor& values) {
  sparse_parts(target).raw_resize_(model.sparse_dim(), model.dense_dim(), model.sizes());
  sparse_parts(target).set_indices_and_values_unsafe(indices, values);
  sparse_parts(target).set_coalesced(sparse_parts(model).coalesced());
}

inline Tensor sparse_like(const Tensor& model, const Tensor& indices, const Tensor& values) {
  const c10::DeviceGuard guard(values.device());
  Tensor tensor = at::empty({0}, values.options().layout(c10::kSparse));
  set_sparse_parts(tensor, model, indices, values);
  return tensor;
}

// Counts as an access by the current stream.
inline Tensor host_view(const Tensor& tensor, Access access) {
  if (!tensor.is_cuda()) {
    return tensor;
  }
  if (tensor.is_sparse()) {
    const auto& parts = sparse_parts(tensor);
    return sparse_like(tensor, host_view(parts.indices(), access), host_view(parts.values(), access));
  }
  const Storage& storage = tensor.storage();
  const size_t needed =
      at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
  TORCH_CHECK(needed <= storage.nbytes(), "CUDA error: an illegal memory access: the tensor's storage was shrunk");
  Block* block = block_of(tensor);
  if (!block) {
    // torch's older serialization borrows device memory by its address.
    DataPtr borrowed(flip_address(storage.data()), Device(c10::kCPU));
    return tensor_on(Storage(Storage::use_byte_size_t(), storage.nbytes(), std::move(borrowed)), tensor);
  }
  if (tensor.numel() > 0) {
    touch(*block, access);
    land_transfers_into(*block);
  }
  return tensor_on(block->host, tensor);
}

// Makes the result of a CPU kernel a device tensor that the current stream has just written.
inline Tensor adopt(const Tensor& result, DeviceIndex device) {
  if (result.is_sparse()) {
    const auto& parts = sparse_parts(result);
    return sparse_like(result, adopt(parts.indices(), device), adopt(parts.values(), device));
  }
  TORCH_CHECK_NOT_IMPLEMENTED(result.layout() == c10::kStrided, "simcuda lacks the layout ", result.layout());
  const bool is_private = result.storage().unique() && result.storage().resizable();
  const Tensor host = is_private ? result : result.clone();
  DataPtr memory = new_block(host.storage(), device);
  touch(*block_of(memory), Access::kWrite);
  Storage storage(
      Storage::use_byte_size_t(), host.storage().nbytes(), std::move(memory), &device_allocator, /*resizable=*/true);
  return tensor_on(std::move(storage), host);
}

// A kernel may resize what it writes, as with out=, and the device tensor must follow its view.
inline void follow_view(const Tensor& tensor, const Tensor& view) {
  const DeviceIndex device = tensor.get_device();
  if (tensor.is_sparse()) {
    const Tensor result = adopt(view, device);
    set_sparse_parts(tensor, view, sparse_parts(result).indices(), sparse_parts(result).values());
    return;
  }
  const Storage& storage = tensor.storage();
  if (flip_address(view.storage().data()) != storage.data()) {
    storage.set_data_ptr_noswap(new_block(view.storage(), device));
    storage.set_nbytes(view.storage().nbytes());
    touch(*block_of(tensor), Access::kWrite);
  }
  const bool is_unchanged = tensor.sizes() == view.sizes() && tensor.strides() == view.strides() &&
      tensor.storage_offset() == view.storage_offset();
  if (!is_unchanged) {
    copy_geometry(tensor, view);
  }
}

}  // namespace simcuda
