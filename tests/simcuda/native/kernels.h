// Serves every operator that has a CPU kernel on the CUDA dispatch keys.
//
// A call is first held to CUDA's rules: its tensors share one device, and the host waits if it needs a value or
// a shape from that device. Then the CPU's kernel runs on host views, and its results become device tensors.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "generators.h"
#include "host_views.h"

namespace simcuda {

using c10::IValue;
using torch::jit::Stack;

// Applies `change` to a tensor, or to each one in a list.
inline IValue map_tensors(const IValue& value, const std::function<Tensor(const Tensor&)>& change) {
  if (value.isTensor() && value.toTensor().defined()) {
    return change(value.toTensor());
  }
  if (!value.isList()) {
    return value;
  }
  c10::impl::GenericList changed(value.toList().elementType());
  for (const IValue& item : value.toListRef()) {
    changed.push_back(map_tensors(item, change));
  }
  return changed;
}

class KernelCall {
 public:
  KernelCall(const c10::OperatorHandle& op, Stack& stack)
      : op_(op), stack_(stack), arguments_(torch::jit::pop(stack, op.schema().arguments().size())) {}

  void run() {
    Unobserved unobserved;
    list_operands();
    const DeviceIndex device = find_device();
    check_devices(device);
    for (size_t i = 0; i < arguments_.size(); ++i) {
      stack_.push_back(host_argument(op_.schema().arguments()[i], arguments_[i], device));
    }
    if (makes_host_wait()) {
      host_waits_for_current_stream(device, op_.schema().name());
    }
    op_.callBoxed(stack_);
    for (const Output& output : outputs_) {
      follow_view(output.tensor, output.view);
    }
    for (size_t i = stack_.size() - op_.schema().returns().size(); i < stack_.size(); ++i) {
      stack_[i] = map_tensors(stack_[i], [&](const Tensor& result) { return device_result(result, device); });
    }
  }

 private:
  struct Operand {
    const c10::Argument& parameter;
    Tensor tensor;
  };

  struct Output {
    Tensor tensor;
    Tensor view;
  };

  static Access access_of(const c10::Argument& parameter) {
    const c10::AliasInfo* alias = parameter.alias_info();
    return alias && alias->isWrite() ? Access::kWrite : Access::kRead;
  }

  void list_operands() {
    for (size_t i = 0; i < arguments_.size(); ++i) {
      const IValue& argument = arguments_[i];
      for (const IValue& item : argument.isList() ? argument.toListRef() : c10::ArrayRef<IValue>(argument)) {
        if (item.isTensor() && item.toTensor().defined()) {
          operands_.push_back({op_.schema().arguments()[i], item.toTensor()});
        }
      }
    }
  }

  DeviceIndex find_device() const {
    for (const Operand& operand : operands_) {
      if (operand.tensor.is_cuda()) {
        return operand.tensor.get_device();
      }
    }
    const IValue device = argument_named("device");
    return device.isDevice() ? resolve(device.toDevice().index()) : current_device;
  }

  IValue argument_named(const char* name) const {
    const auto position = op_.schema().argumentIndexWithName(name);
    return position ? arguments_[*position] : IValue();
  }

  // Tells the indices of tensor[indices] from those of, say, an embedding.
  bool is_subscript(const Operand& operand) const {
    return operand.parameter.name() == "indices" && op_.schema().name().find("index") != std::string::npos;
  }

  void check_devices(DeviceIndex device) const {
    // A device's generator brings a call here even if all its tensors are on the host.
    auto is_on_host = [](const Operand& operand) { return operand.tensor.is_cpu(); };
    const IValue target = argument_named("device");
    const bool is_for_host =
        target.isDevice() ? target.toDevice().is_cpu() : std::ranges::all_of(operands_, is_on_host);
    TORCH_CHECK(
        !is_for_host || !argument_named("generator").isGenerator(),
        "Expected a 'cpu' device type for generator but found 'cuda'");
    for (const Operand& operand : operands_) {
      const Tensor& tensor = operand.tensor;
      const bool is_scalar = tensor.dim() == 0 && access_of(operand.parameter) == Access::kRead;
      const bool may_stay_on_host = tensor.is_cpu() && (is_scalar || is_subscript(operand));
      TORCH_CHECK(
          may_stay_on_host || tensor.device() == cuda(device),
          "Expected all tensors to be on the same device, but found at least two devices, ", cuda(device), " and ",
          tensor.device(), "! (argument ", operand.parameter.name(), " of ", op_.schema().name(), ")");
    }
  }

  // torch turns tensor[mask] = number into masked_fill_, which need not count the mask.
  bool is_masked_fill(const std::vector<Tensor>& subscripts) const {
    const IValue values = argument_named("values");
    return subscripts.size() == 1 && subscripts[0].is_cuda() && values.isTensor() && values.toTensor().is_cpu() &&
        !argument_named("accumulate").toBool();
  }

  bool makes_host_wait() const {
    std::vector<Tensor> subscripts;
    for (const Operand& operand : operands_) {
      if (is_subscript(operand)) {
        subscripts.push_back(operand.tensor);
      }
    }
    if (!subscripts.empty()) {
      // A mask must be counted, and indices on the host must be copied over.
      auto blocks = [](const Tensor& index) { return index.scalar_type() == c10::kBool || index.is_cpu(); };
      return std::ranges::any_of(subscripts, blocks) && !is_masked_fill(subscripts);
    }
    const bool needs_shape = op_.hasTag(at::Tag::dynamic_output_shape) && argument_named("output_size").isNone();
    return needs_shape || op_.hasTag(at::Tag::data_dependent_output);
  }

  IValue host_argument(const c10::Argument& parameter, const IValue& argument, DeviceIndex device) {
    if (parameter.name() == "generator") {
      return host_generator(argument, device);
    }
    if (argument.isDevice()) {
      return Device(c10::kCPU);
    }
    return map_tensors(argument, [&](const Tensor& tensor) { return view_of(tensor, access_of(parameter)); });
  }

  Tensor view_of(const Tensor& tensor, Access access) {
    // A tensor that is passed twice must stay one tensor, since some kernels compare their arguments.
    const Tensor view = views_.try_emplace(tensor.unsafeGetTensorImpl(), host_view(tensor, access)).first->second;
    if (access == Access::kWrite) {
      outputs_.push_back({tensor, view});
    }
    return view;
  }

  Tensor device_result(const Tensor& result, DeviceIndex device) const {
    for (const Output& output : outputs_) {
      if (output.view.is_same(result)) {
        return output.tensor;
      }
    }
    return adopt(result, device);
  }

  const c10::OperatorHandle& op_;
  Stack& stack_;
  const std::vector<IValue> arguments_;
  std::vector<Operand> operands_;
  std::vector<Output> outputs_;
  std::map<const c10::TensorImpl*, Tensor> views_;
};

inline void run_on_host_views(const c10::OperatorHandle& op, Stack* stack) {
  KernelCall(op, *stack).run();
}

template <DispatchKey kHostKey>
void run_on_device_tensors(const c10::OperatorHandle& op, Stack* stack) {
  // A kernel that allocates expects its tensors' device to be the current one.
  c10::OptionalDeviceGuard guard;
  for (const IValue& argument : torch::jit::last(stack, op.schema().arguments().size())) {
    if (argument.isDevice()) {
      guard.reset_device(argument.toDevice());
    } else if (argument.isTensor() && argument.toTensor().is_cuda()) {
      guard.reset_device(argument.toTensor().device());
    }
  }
  op.callBoxedForDispatchKey(kHostKey, *stack);
}

using Names = std::set<std::string>;

// The CPU's kernels for views and for these operators never read memory themselves, so they work on any device.
inline const Names kDenseBookkeeping = {"aten::set_", "aten::is_set_to", "aten::native_dropout"};
inline const Names kSparseBookkeeping = {
    "aten::_coalesced_",
    "aten::_dimI",
    "aten::_dimV",
    "aten::_nnz",
    "aten::_sparse_coo_tensor_with_dims",
    "aten::_sparse_coo_tensor_with_dims_and_tensors",
    "aten::clone",
    "aten::copy_",
    "aten::copy_sparse_to_sparse_",
    "aten::dense_dim",
    "aten::empty",
    "aten::empty_like",
    "aten::is_coalesced",
    "aten::is_pinned",
    "aten::resize_as_sparse_",
    "aten::sparse_dim",
    "aten::sparse_resize_",
    "aten::sparse_resize_and_clear_",
    "aten::zero_",
};

inline bool is_view(const c10::FunctionSchema& schema) {
  const c10::AliasInfo* alias = schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
  return alias && !alias->isWrite();
}

// Gives `device_key` each operator that `kHostKey` has, unless it has a kernel of its own.
template <DispatchKey kHostKey>
void borrow_kernels(DispatchKey device_key, const Names& bookkeeping) {
  auto* library = new torch::Library(torch::Library::IMPL, "aten", device_key, __FILE__, __LINE__);
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findSchema(name);
    const bool is_wanted = op && name.name.starts_with("aten::") && op->hasKernelForDispatchKey(kHostKey);
    if (!is_wanted || op->hasKernelForDispatchKey(device_key)) {
      continue;
    }
    const std::string overload = c10::toString(name);
    if (is_view(op->schema()) || bookkeeping.contains(name.name)) {
      library->impl(overload.c_str(), torch::CppFunction::makeFromBoxedFunction<&run_on_device_tensors<kHostKey>>());
    } else {
      library->impl(overload.c_str(), torch::CppFunction::makeFromBoxedFunction<&run_on_host_views>());
    }
  }
}

}  // namespace simcuda
