"""The kernels that torch calls for CUDA tensors only, so that there is none to borrow from the CPU.

Each is written with ordinary operators on device tensors, which keeps it under the simulator's checks.
"""

import functools

import torch

from . import _library

aten = torch.ops.aten
_registrations = torch.library.Library("aten", "IMPL")


def install():
    """Fills in every other operator. It comes last, because it leaves alone those that have a kernel."""
    _library.load().simcuda_borrow_cpu_kernels()


def _kernel(name):
    def register(function):
        _registrations.impl(name, function, "CUDA")
        return function

    return register


# torch asks these before it takes a path that the simulator lacks: a vendor's CTC loss, or the nested tensors
# with which nn.TransformerEncoder skips padding.
for _question in (
    "_use_cudnn_ctc_loss",
    "_use_cudnn_ctc_loss.Tensor",
    "_use_miopen_ctc_loss",
    "_use_miopen_ctc_loss.Tensor",
    "_nested_tensor_from_mask_left_aligned",
):
    _kernel(_question)(lambda *arguments: False)


def _plus_bias(gates, bias):
    return gates if bias is None else gates + bias


# The cells of nn.LSTM and nn.GRU. A cell's workspace is whatever its backward pass needs.


@_kernel("_thnn_fused_lstm_cell")
def _lstm_cell(input_gates, hidden_gates, cell, input_bias=None, hidden_bias=None):
    gates = _plus_bias(input_gates, input_bias) + _plus_bias(hidden_gates, hidden_bias)
    admit, forget, candidate, emit = gates.chunk(4, dim=1)
    activations = [admit.sigmoid(), forget.sigmoid(), candidate.tanh(), emit.sigmoid()]
    admit, forget, candidate, emit = activations
    new_cell = forget * cell + admit * candidate
    return emit * new_cell.tanh(), new_cell, torch.cat(activations, dim=1)


@_kernel("_thnn_fused_lstm_cell_backward_impl")
def _lstm_cell_backward(grad_hidden, grad_cell, cell, new_cell, workspace, has_bias):
    if grad_hidden is None:
        grad_hidden = torch.zeros_like(cell)
    if grad_cell is None:
        grad_cell = torch.zeros_like(cell)
    admit, forget, candidate, emit = workspace.chunk(4, dim=1)
    squashed = new_cell.tanh()
    grad_cell = grad_cell + aten.tanh_backward(grad_hidden * emit, squashed)
    parts = [
        aten.sigmoid_backward(grad_cell * candidate, admit),
        aten.sigmoid_backward(grad_cell * cell, forget),
        aten.tanh_backward(grad_cell * admit, candidate),
        aten.sigmoid_backward(grad_hidden * squashed, emit),
    ]
    grad_gates = torch.cat(parts, dim=1)
    grad_bias = grad_gates.sum(0) if has_bias else None
    return grad_gates, grad_cell * forget, grad_bias


@_kernel("_thnn_fused_gru_cell")
def _gru_cell(input_gates, hidden_gates, hidden, input_bias=None, hidden_bias=None):
    input_reset, input_update, input_new = _plus_bias(input_gates, input_bias).chunk(3, dim=1)
    hidden_reset, hidden_update, hidden_new = _plus_bias(hidden_gates, hidden_bias).chunk(3, dim=1)
    reset = (input_reset + hidden_reset).sigmoid()
    update = (input_update + hidden_update).sigmoid()
    new = (input_new + reset * hidden_new).tanh()
    return new + update * (hidden - new), torch.cat([reset, update, new, hidden, hidden_new], dim=1)


@_kernel("_thnn_fused_gru_cell_backward")
def _gru_cell_backward(grad, workspace, has_bias):
    reset, update, new, hidden, hidden_new = workspace.chunk(5, dim=1)
    grad_update = aten.sigmoid_backward(grad * (hidden - new), update)
    grad_new = aten.tanh_backward(grad * (1 - update), new)
    grad_reset = aten.sigmoid_backward(grad_new * hidden_new, reset)
    grad_input_gates = torch.cat([grad_reset, grad_update, grad_new], dim=1)
    grad_hidden_gates = torch.cat([grad_reset, grad_update, grad_new * reset], dim=1)
    grad_input_bias = grad_input_gates.sum(0) if has_bias else None
    grad_hidden_bias = grad_hidden_gates.sum(0) if has_bias else None
    return grad_input_gates, grad_hidden_gates, grad * update, grad_input_bias, grad_hidden_bias


# On CUDA, softmax takes float16 to float32 in one kernel, which autocast relies on.
# The out= overloads are the CPU's, so calling them does not come back here.


def _softmax(operator, values, dim, half_to_float):
    if half_to_float:
        values = values.float()
    return operator.out(values, dim, False, out=values.new_empty(values.shape))


def _softmax_backward(operator, out_name, grad, output, dim, input_dtype):
    result = grad.new_empty(grad.shape)
    return operator.out(grad, output, dim, grad.dtype, **{out_name: result}).to(input_dtype)


_kernel("_softmax")(functools.partial(_softmax, aten._softmax))
_kernel("_log_softmax")(functools.partial(_softmax, aten._log_softmax))
_kernel("_softmax_backward_data")(functools.partial(_softmax_backward, aten._softmax_backward_data, "grad_input"))
_kernel("_log_softmax_backward_data")(functools.partial(_softmax_backward, aten._log_softmax_backward_data, "out"))


# The steps of nn.SyncBatchNorm.


def _widened(values):
    return values.to(torch.promote_types(values.dtype, torch.float32))


def _all_but_channels(values):
    return [0, *range(2, values.dim())]


def _per_channel(statistic, values):
    return statistic.view(-1, *[1] * (values.dim() - 2))


@_kernel("batch_norm_stats")
def _batch_norm_stats(values, eps):
    variance, mean = torch.var_mean(_widened(values), _all_but_channels(values), correction=0)
    return mean, (variance + eps).rsqrt()


@_kernel("batch_norm_gather_stats_with_counts")
def _batch_norm_gather_stats(values, means, inverse_stds, running_mean, running_var, momentum, eps, counts):
    total = counts.sum()
    shares = (counts / total).unsqueeze(1)
    mean = (shares * means).sum(0)
    variances = inverse_stds.pow(-2) - eps
    variance = (shares * (variances + (means - mean).square())).sum(0)
    if running_mean is not None:
        running_mean.lerp_(mean.to(running_mean.dtype), momentum)
    if running_var is not None:
        running_var.lerp_((variance * total / (total - 1)).to(running_var.dtype), momentum)
    return mean, (variance + eps).rsqrt()


@_kernel("batch_norm_elemt")
def _batch_norm_apply(values, weight, bias, mean, inverse_std, eps):
    scale = inverse_std if weight is None else inverse_std * weight
    result = (values - _per_channel(mean, values)) * _per_channel(scale, values)
    if bias is not None:
        result = result + _per_channel(bias, values)
    return result.to(values.dtype)


@_kernel("batch_norm_backward_reduce")
def _batch_norm_backward_reduce(grad, values, mean, inverse_std, weight, for_input, for_weight, for_bias):
    dims = _all_but_channels(values)
    grad_sum = _widened(grad).sum(dims)
    centered_sum = (grad * (values - _per_channel(mean, values))).sum(dims)
    grad_weight = (centered_sum * inverse_std).to(weight.dtype) if for_weight else None
    grad_bias = grad_sum.to(weight.dtype, copy=True) if for_bias else None
    return grad_sum, centered_sum, grad_weight, grad_bias


@_kernel("batch_norm_backward_elemt")
def _batch_norm_backward_apply(grad, values, mean, inverse_std, weight, grad_sum, centered_sum, counts):
    total = counts.sum()
    scale = inverse_std if weight is None else inverse_std * weight
    slope = _per_channel(inverse_std.square() * centered_sum / total, values)
    centered_grad = grad - _per_channel(grad_sum / total, values) - (values - _per_channel(mean, values)) * slope
    return (centered_grad * _per_channel(scale, values)).to(values.dtype)
