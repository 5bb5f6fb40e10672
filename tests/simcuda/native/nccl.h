// NCCL's rules on top of gloo.
//
// This is a c10d backend like ProcessGroupNCCL, so torch's own ProcessGroup routes tensors to it, and DDP, FSDP and
// the functional collectives reach it the way they reach NCCL. It refuses what NCCL refuses, in torch's words.
#pragma once

#include "collective.h"

namespace simcuda {

using c10d::ReduceOp;
using Tensors = std::vector<Tensor>;
using TensorLists = std::vector<Tensors>;

class Nccl final : public c10d::Backend {
 public:
  explicit Nccl(c10::intrusive_ptr<c10d::Backend> gloo)
      : Backend(gloo->getRank(), gloo->getSize()), gloo_(std::move(gloo)) {}

  ~Nccl() override {
    drop_unfinished();
  }

  const std::string getBackendName() const override {
    return "nccl";
  }

  c10::intrusive_ptr<Options> getBackendOptions() override {
    return gloo_->getBackendOptions();
  }

  void setTimeout(std::chrono::milliseconds timeout) override {
    gloo_->setTimeout(timeout);
  }

  void setSequenceNumberForGroup() override {}

  uint64_t getSequenceNumberForGroup() override {
    return launches_;
  }

  void eagerConnectSingleDevice(Device device) override {
    connect(device.index());
  }

  void shutdown() override {
    drop_unfinished();
  }

  void abort() override {
    drop_unfinished();
  }

  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return launch(tensors, tensors, options.asyncOp, [&](Exchange& exchange) {
      for (const Tensor& tensor : tensors) {
        const Tensor total = start_reduction(exchange, read(tensor), options.reduceOp);
        exchange.deliveries.push_back({tensor, total, divisor_of(options.reduceOp)});
      }
    });
  }

  WorkPtr allreduce_coalesced(Tensors& tensors, const c10d::AllreduceCoalescedOptions& options) override {
    return allreduce(tensors, options);
  }

  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    return launch(tensors, tensors, options.asyncOp, [&](Exchange& exchange) {
      const Tensor total = start_reduction(exchange, read(tensors[0]), options.reduceOp);
      if (rank_ == options.rootRank) {
        exchange.deliveries.push_back({tensors[0], total, divisor_of(options.reduceOp)});
      }
    });
  }

  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    return launch(tensors, tensors, options.asyncOp, [&](Exchange& exchange) {
      const Tensor values = start_broadcast(exchange, read(tensors[0]), options.rootRank);
      exchange.deliveries.push_back({tensors[0], values});
    });
  }

  // Unlike gloo, torch's NCCL backend lets each rank give another size.
  WorkPtr allgather(TensorLists& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) override {
    return launch(inputs, {}, options.asyncOp, [&](Exchange& exchange) {
      start_gather(exchange, outputs[0], inputs[0]);
    });
  }

  WorkPtr gather(TensorLists& outputs, Tensors& inputs, const c10d::GatherOptions& options) override {
    return launch(inputs, {}, options.asyncOp, [&](Exchange& exchange) {
      const Tensor rows = start_allgather(exchange, read(inputs[0])).view({size_, inputs[0].numel()});
      if (rank_ == options.rootRank) {
        check_list(outputs[0], inputs[0]);
        for (int rank = 0; rank < size_; ++rank) {
          exchange.deliveries.push_back({outputs[0][rank], rows[rank]});
        }
      }
    });
  }

  WorkPtr _allgather_base(Tensor& output, Tensor& input, const c10d::AllgatherOptions& options) override {
    Tensors outputs = {output};
    Tensors inputs = {input};
    return allgather_into_tensor_coalesced(outputs, inputs, options);
  }

  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs, const c10d::AllgatherOptions& options)
      override {
    return launch(inputs, outputs, options.asyncOp, [&](Exchange& exchange) {
      for (size_t i = 0; i < inputs.size(); ++i) {
        check_whole_and_part(outputs[i], inputs[i]);
        exchange.deliveries.push_back({outputs[i], start_allgather(exchange, read(inputs[i]))});
      }
    });
  }

  WorkPtr scatter(Tensors& outputs, TensorLists& inputs, const c10d::ScatterOptions& options) override {
    return launch({}, outputs, options.asyncOp, [&](Exchange& exchange) {
      const int64_t length = outputs[0].numel();
      const bool is_root = rank_ == options.rootRank;
      const Tensor whole = is_root ? read_list(inputs[0], outputs[0]) : host_buffer(outputs[0], size_ * length);
      start_broadcast(exchange, whole, options.rootRank);
      exchange.deliveries.push_back({outputs[0], whole.narrow(0, rank_ * length, length)});
    });
  }

  WorkPtr reduce_scatter(Tensors& outputs, TensorLists& inputs, const c10d::ReduceScatterOptions& options) override {
    return launch({}, outputs, options.asyncOp, [&](Exchange& exchange) {
      const Tensor total = start_reduction(exchange, read_list(inputs[0], outputs[0]), options.reduceOp);
      int64_t start = 0;
      for (int rank = 0; rank < rank_; ++rank) {
        start += inputs[0][rank].numel();
      }
      const Tensor share = total.narrow(0, start, outputs[0].numel());
      exchange.deliveries.push_back({outputs[0], share, divisor_of(options.reduceOp)});
    });
  }

  WorkPtr _reduce_scatter_base(Tensor& output, Tensor& input, const c10d::ReduceScatterOptions& options) override {
    Tensors outputs = {output};
    Tensors inputs = {input};
    return reduce_scatter_tensor_coalesced(outputs, inputs, options);
  }

  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs, const c10d::ReduceScatterOptions& options)
      override {
    return launch(inputs, outputs, options.asyncOp, [&](Exchange& exchange) {
      for (size_t i = 0; i < inputs.size(); ++i) {
        check_whole_and_part(inputs[i], outputs[i]);
        const Tensor total = start_reduction(exchange, read(inputs[i]), options.reduceOp);
        const Tensor share = total.narrow(0, rank_ * outputs[i].numel(), outputs[i].numel());
        exchange.deliveries.push_back({outputs[i], share, divisor_of(options.reduceOp)});
      }
    });
  }

  WorkPtr alltoall_base(
      Tensor& output,
      Tensor& input,
      std::vector<int64_t>& output_splits,
      std::vector<int64_t>& input_splits,
      const c10d::AllToAllOptions& options) override {
    return launch({input}, {output}, options.asyncOp, [&](Exchange& exchange) {
      Tensor sent = read(input).view(input.sizes());
      Tensor received = host_buffer(output, output.numel()).view(output.sizes());
      exchange.gloo_works.push_back(gloo_->alltoall_base(received, sent, output_splits, input_splits));
      exchange.deliveries.push_back({output, received.flatten()});
    });
  }

  // NCCL has no tags, so messages match in the order they were sent.
  WorkPtr send(Tensors& tensors, int peer, int /*tag*/) override {
    Unobserved unobserved;
    check_tensor(tensors[0], tensors[0].device());
    Tensors sent = {read(tensors[0])};
    return enqueue(tensors[0].get_device(), {.gloo_works = {gloo_->send(sent, peer, 0)}});
  }

  WorkPtr recv(Tensors& tensors, int peer, int /*tag*/) override {
    Unobserved unobserved;
    check_tensor(tensors[0], tensors[0].device());
    Tensors received = {host_buffer(tensors[0], tensors[0].numel())};
    return enqueue(tensors[0].get_device(), {{gloo_->recv(received, peer, 0)}, {{tensors[0], received[0]}}});
  }

  // NCCL's barrier is an all-reduce that the host waits for, so it needs a device like any other collective.
  WorkPtr barrier(const c10d::BarrierOptions& options) override {
    const DeviceIndex device = barrier_device(options);
    connect(device);
    const WorkPtr work = enqueue(device, {.gloo_works = {gloo_->barrier()}});
    if (!options.asyncOp) {
      work->wait();
      host_waits_for_current_stream(device, "barrier");
    }
    return work;
  }

 private:
  // `inputs` and `outputs` are the tensors whose memory NCCL itself would touch.
  WorkPtr launch(const Tensors& inputs, const Tensors& outputs, bool is_async, std::function<void(Exchange&)> start) {
    Unobserved unobserved;
    const Device device = (inputs.empty() ? outputs : inputs).at(0).device();
    for (const Tensors* tensors : {&inputs, &outputs}) {
      for (const Tensor& tensor : *tensors) {
        check_tensor(tensor, device);
      }
    }
    connect(device.index());
    Exchange exchange;
    start(exchange);
    const WorkPtr work = enqueue(device.index(), std::move(exchange));
    if (!is_async) {
      work->wait();
    }
    return work;
  }

  WorkPtr enqueue(DeviceIndex device, Exchange exchange) {
    const auto collective = c10::make_intrusive<Collective>(this, device, std::move(exchange));
    Lock lock;
    ++launches_;
    unfinished_collectives.push_back(collective);
    return collective;
  }

  void drop_unfinished() {
    for (const CollectivePtr& collective : list_unfinished_collectives()) {
      if (collective->group == this) {
        collective->forget();
      }
    }
  }

  // NCCL makes a communicator when a device is first used, and that is when it notices a shared GPU.
  void connect(DeviceIndex device) {
    if (connected_.contains(device)) {
      return;
    }
    Unobserved unobserved;
    open_context(device);
    Exchange exchange;
    const Tensor gpus = start_allgather(exchange, at::full({1}, driver.gpus[device], c10::kInt));
    exchange.gloo_works[0]->wait();
    std::map<int, int> rank_on_gpu;
    for (int rank = 0; rank < size_; ++rank) {
      const auto [first, is_alone] = rank_on_gpu.emplace(gpus[rank].item<int>(), rank);
      TORCH_CHECK_WITH(
          DistBackendError, is_alone,
          "NCCL error: invalid usage. Duplicate GPU detected : rank ", first->second, " and rank ", rank,
          " both on CUDA device ", first->first);
    }
    connected_.insert(device);
  }

  DeviceIndex barrier_device(const c10d::BarrierOptions& options) const {
    if (!options.device_ids.empty()) {
      return options.device_ids[0];
    }
    if (bound_device_id_) {
      return bound_device_id_->index();
    }
    return connected_.empty() ? rank_ % device_count() : *connected_.begin();
  }

  void check_tensor(const Tensor& tensor, Device device) const {
    TORCH_CHECK_VALUE(tensor.is_cuda() && !tensor.is_sparse(), "Tensors must be CUDA and dense");
    TORCH_CHECK_VALUE(tensor.is_contiguous(tensor.suggest_memory_format()), "Tensors must be contiguous");
    TORCH_CHECK_VALUE(tensor.device() == device, "Expected all tensors to be on the same device");
    TORCH_CHECK_WITH(
        DistBackendError, !bound_device_id_ || *bound_device_id_ == device,
        "Tensor found on device ", device, " but backend constrained to ", *bound_device_id_);
    static const std::set<c10::ScalarType> dtypes = {
        c10::kBool, c10::kByte, c10::kChar, c10::kInt, c10::kLong,
        c10::kHalf, c10::kBFloat16, c10::kFloat, c10::kDouble};
    TORCH_CHECK_TYPE(
        dtypes.contains(c10::toRealValueType(tensor.scalar_type())),
        "Input tensor data type is not supported for NCCL process group: ", tensor.scalar_type());
  }

  void check_whole_and_part(const Tensor& whole, const Tensor& part) const {
    TORCH_CHECK_TYPE(whole.dtype() == part.dtype(), "output tensor must have the same type as input tensor");
    TORCH_CHECK_VALUE(
        whole.numel() == part.numel() * size_, "One tensor's size must be equal to world_size times the other's");
  }

  void check_list(const Tensors& list, const Tensor& own) const {
    TORCH_CHECK_VALUE(list.size() == size_, "The list must have a tensor for each rank");
    TORCH_CHECK_VALUE(list[rank_].numel() == own.numel(), "This rank's tensor in the list has another size");
    for (const Tensor& tensor : list) {
      TORCH_CHECK_VALUE(tensor.device() == own.device(), "Expected all tensors to be on the same device");
      TORCH_CHECK_TYPE(tensor.dtype() == own.dtype(), "All tensors must have the same type");
    }
  }

  // A group runs its collectives in order, so one may read what an earlier one writes with no wait() between.
  Tensor read(const Tensor& tensor) const {
    for (const CollectivePtr& earlier : list_unfinished_collectives()) {
      if (earlier->group == this && earlier->writes(tensor)) {
        earlier->wait();
      }
    }
    const Tensor view = host_view(tensor, Access::kRead);
    return flat_memory(view.contiguous(view.suggest_memory_format())).clone();
  }

  Tensor read_list(const Tensors& list, const Tensor& own) const {
    check_list(list, own);
    Tensors parts;
    for (const Tensor& tensor : list) {
      parts.push_back(read(tensor));
    }
    return at::cat(parts);
  }

  static Tensor host_buffer(const Tensor& like, int64_t length) {
    return at::empty({length}, like.options().device(c10::kCPU));
  }

  int64_t divisor_of(const ReduceOp& op) const {
    return op == ReduceOp::AVG ? size_ : 1;
  }

  // Each of the next three returns the flat tensor that gloo will fill.

  Tensor start_reduction(Exchange& exchange, const Tensor& values, const ReduceOp& op) {
    const bool is_bitwise = op == ReduceOp::BAND || op == ReduceOp::BOR || op == ReduceOp::BXOR;
    const bool is_bool = values.scalar_type() == c10::kBool;
    TORCH_CHECK_VALUE(!is_bitwise, "Cannot use ReduceOp.BAND, BOR or BXOR with NCCL");
    TORCH_CHECK_TYPE(!(is_bool && op == ReduceOp::AVG), "Cannot use ReduceOp.AVG with boolean inputs");
    c10d::AllreduceOptions options;
    options.reduceOp = op;
    if (op == ReduceOp::PREMUL_SUM) {
      const auto& factor = static_cast<const c10d::NCCLPreMulSumSupplement&>(*op.supplement_);
      if (factor.tensor_factor.defined()) {
        values.mul_(host_view(factor.tensor_factor, Access::kRead));
      } else {
        values.mul_(factor.double_factor);
      }
    }
    if (op == ReduceOp::AVG || op == ReduceOp::PREMUL_SUM) {
      options.reduceOp = ReduceOp::SUM;
    } else if (is_bool && op == ReduceOp::SUM) {
      options.reduceOp = ReduceOp::MAX;  // The sum of booleans is their "or".
    }
    Tensors tensors = {is_bool ? values.view(c10::kByte) : values};
    exchange.gloo_works.push_back(gloo_->allreduce(tensors, options));
    return values;
  }

  Tensor start_broadcast(Exchange& exchange, const Tensor& values, int root) {
    Tensors bytes = {values.view(c10::kByte)};
    exchange.gloo_works.push_back(gloo_->broadcast(bytes, {.rootRank = root}));
    return values;
  }

  Tensor start_allgather(Exchange& exchange, const Tensor& values) {
    const Tensor whole = host_buffer(values, size_ * values.numel());
    Tensors bytes = {values.view(c10::kByte)};
    TensorLists rows = {whole.view(c10::kByte).view({size_, bytes[0].numel()}).unbind()};
    exchange.gloo_works.push_back(gloo_->allgather(rows, bytes));
    return whole;
  }

  void start_gather(Exchange& exchange, const Tensors& outputs, const Tensor& input) {
    check_list(outputs, input);
    for (int rank = 0; rank < size_; ++rank) {
      const Tensor values = rank == rank_ ? read(input) : host_buffer(input, outputs[rank].numel());
      start_broadcast(exchange, values, rank);
      exchange.deliveries.push_back({.target = outputs[rank], .received = values, .is_in_memory_order = false});
    }
  }

  const c10::intrusive_ptr<c10d::Backend> gloo_;
  std::set<DeviceIndex> connected_;
  uint64_t launches_ = 0;
};

}  // namespace simcuda
