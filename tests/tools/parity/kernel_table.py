"""The kernels that every backend shares, one a line. With no operands given, a kernel takes one matrix."""

import functools
import operator

import torch
import torch.nn.functional as F
from torch import optim

from .kernel_inputs import (
    EVERY_KIND,
    INTEGERS,
    NUMBERS,
    WITH_BOOL,
    Kernel,
    Operand,
    divisor,
    index,
    mask,
    not_negative,
    probability,
)


def two_steps(optimizer_class, **options):
    def run(weight, *gradients):
        weight = weight.detach().clone()
        optimizer = optimizer_class([weight], lr=0.1, **options)
        for gradient in gradients:
            weight.grad = gradient.detach().clone()
            optimizer.step()
        return weight

    return Kernel(run, "a a a")


def with_options(fn, shapes, **options):
    """An option is lowered in the same way for every dtype, so one is enough."""
    return Kernel(functools.partial(fn, **options), shapes, dtypes=[torch.float32])


def batch_norm(training):
    return lambda x, mean, var, *affine: F.batch_norm(x, mean.detach(), var.detach(), *affine, training=training)


def attention(**options):
    return lambda *operands: F.scaled_dot_product_attention(*operands, **options)


def lstm(x, h, c, *weights):
    return torch.lstm(x, (h, c), weights, False, 1, 0.0, True, False, False)


ELEMENT_WISE = {
    "abs": Kernel(torch.abs, dtypes=(*NUMBERS, torch.complex64)),
    "neg": Kernel(torch.neg, dtypes=NUMBERS),
    "sign": Kernel(torch.sign, dtypes=NUMBERS),
    "exp": Kernel(torch.exp),
    "expm1": Kernel(torch.expm1),
    "log": Kernel(torch.log),
    "log1p": Kernel(torch.log1p),
    "log2": Kernel(torch.log2),
    "sqrt": Kernel(torch.sqrt),
    "rsqrt": Kernel(torch.rsqrt),
    "reciprocal": Kernel(torch.reciprocal),
    "square": Kernel(torch.square, dtypes=NUMBERS),
    "sin": Kernel(torch.sin),
    "cos": Kernel(torch.cos),
    "atan": Kernel(torch.atan),
    "erf": Kernel(torch.erf),
    "floor": Kernel(torch.floor),
    "ceil": Kernel(torch.ceil),
    "round": Kernel(torch.round),
    "trunc": Kernel(torch.trunc),
    "nan_to_num": Kernel(lambda x: x.nan_to_num(0.0, 9.0, -9.0)),
    "isfinite": Kernel(torch.isfinite),
    "clamp": Kernel(lambda x: x.clamp(-1, 2), dtypes=NUMBERS),
    "clamp_min": Kernel(lambda x: x.clamp(min=0.5)),
    "add": Kernel(torch.add, "na a", dtypes=WITH_BOOL),
    "sub": Kernel(torch.sub, "n1 1a", dtypes=NUMBERS),
    "mul": Kernel(torch.mul, "na a", dtypes=EVERY_KIND),
    "div": Kernel(torch.div, "na a", dtypes=NUMBERS),
    "pow": Kernel(torch.pow, "na a"),
    "atan2": Kernel(torch.atan2, "na na"),
    "maximum": Kernel(torch.maximum, "na a", dtypes=NUMBERS),
    "minimum": Kernel(torch.minimum, "na a", dtypes=NUMBERS),
    "logaddexp": Kernel(torch.logaddexp, "na a"),
    "lerp": Kernel(lambda x, y: x.lerp(y, 0.25), "na a"),
    "addcmul": Kernel(torch.addcmul, "na a n1"),
    "less": Kernel(torch.lt, "na a", dtypes=NUMBERS),
    "equal": Kernel(torch.eq, "na a", dtypes=NUMBERS),
    "where": Kernel(torch.where, mask("na"), "na a", dtypes=NUMBERS),
}

ACTIVATIONS = {
    "relu": Kernel(F.relu),
    "relu6": Kernel(F.relu6),
    "leaky_relu": Kernel(F.leaky_relu),
    "prelu": Kernel(F.prelu, "na a"),
    "elu": Kernel(F.elu),
    "selu": Kernel(F.selu),
    "celu": Kernel(F.celu),
    "gelu": Kernel(F.gelu),
    "gelu_tanh": Kernel(lambda x: F.gelu(x, approximate="tanh")),
    "silu": Kernel(F.silu),
    "mish": Kernel(F.mish),
    "sigmoid": Kernel(torch.sigmoid),
    "logsigmoid": Kernel(F.logsigmoid),
    "tanh": Kernel(torch.tanh),
    "softplus": Kernel(F.softplus),
    "hardtanh": Kernel(F.hardtanh),
    "hardsigmoid": Kernel(F.hardsigmoid),
    "hardswish": Kernel(F.hardswish),
    "glu": Kernel(F.glu, "n4"),
}

REDUCTIONS = {
    "sum": Kernel(torch.sum, dtypes=NUMBERS),
    "sum_dim": Kernel(lambda x: x.sum(0), dtypes=WITH_BOOL),
    "mean": Kernel(lambda x: x.mean(0)),
    "prod": Kernel(lambda x: x.prod(1), dtypes=WITH_BOOL),
    "max": Kernel(torch.max, "ca", dtypes=NUMBERS),
    "max_dim": Kernel(lambda x: x.max(1), dtypes=WITH_BOOL),
    "amin": Kernel(lambda x: x.amin(1), dtypes=NUMBERS),
    "argmax": Kernel(lambda x: x.argmax(1), dtypes=NUMBERS),
    "var": Kernel(lambda x: x.var(1), "n4"),
    "std": Kernel(lambda x: x.std(1), "n4"),
    "vector_norm": Kernel(lambda x: torch.linalg.vector_norm(x, dim=1)),
    "logsumexp": Kernel(lambda x: x.logsumexp(1)),
    "any": Kernel(lambda x: x.any(0), dtypes=NUMBERS),
    "count_nonzero": Kernel(torch.count_nonzero, dtypes=NUMBERS),
}

PRODUCTS = {
    "matmul": Kernel(torch.matmul, "na ab", dtypes=(*NUMBERS, torch.complex64)),
    "matmul_broadcast": Kernel(torch.matmul, "cna 1ab"),
    "mv": Kernel(torch.mv, "na a"),
    "dot": Kernel(torch.dot, "a a", dtypes=NUMBERS),
    "outer": Kernel(torch.outer, "n a"),
    "linear": Kernel(F.linear, "na ba b"),
    "baddbmm": Kernel(torch.baddbmm, "b nca nab"),
    "einsum": Kernel(lambda x, y: torch.einsum("nqd,nkd->nqk", x, y), "nca nba"),
    "einsum_trace": Kernel(lambda x: torch.einsum("nii->n", x), "naa"),
}

CONVOLUTION_AND_POOLING = {
    "conv1d": Kernel(lambda *xs: F.conv1d(*xs, dilation=2), "nc5 ac2 a"),
    "conv2d": Kernel(lambda *xs: F.conv2d(*xs, stride=2), "nc44 cc22 c"),
    "conv2d_depthwise": Kernel(lambda *xs: F.conv2d(*xs, padding=1, groups=2), "n2aa 2133"),
    "conv_transpose2d": Kernel(lambda *xs: F.conv_transpose2d(*xs, stride=2), "nccc c122"),
    "max_pool2d": Kernel(lambda x: F.max_pool2d(x, 2), "n144"),
    "max_pool2d_dilated": with_options(F.max_pool2d, "1144", kernel_size=2, stride=1, dilation=2),
    "max_pool2d_ceil": with_options(F.max_pool2d, "1144", kernel_size=3, stride=2, padding=1, ceil_mode=True),
    "max_pool1d_dilated": with_options(F.max_pool1d, "115", kernel_size=2, dilation=2),
    "max_pool3d_dilated": with_options(F.max_pool3d, "11333", kernel_size=2, dilation=2),
    "avg_pool2d_unpadded_count": with_options(F.avg_pool2d, "11ab", kernel_size=2, padding=1, count_include_pad=False),
    "avg_pool2d_ceil": with_options(F.avg_pool2d, "11ab", kernel_size=2, ceil_mode=True),
    "avg_pool2d_divisor": with_options(F.avg_pool2d, "11ab", kernel_size=2, divisor_override=3),
    "interpolate_corners": with_options(F.interpolate, "11ca", size=(3, 4), mode="bilinear", align_corners=True),
    "conv_transpose2d_options": with_options(
        F.conv_transpose2d, "12cc 2122", stride=2, output_padding=1, groups=2, dilation=2
    ),
    "avg_pool2d": Kernel(lambda x: F.avg_pool2d(x, 2, padding=1), "n1ab"),
    "adaptive_avg_pool2d": Kernel(lambda x: F.adaptive_avg_pool2d(x, 1), "ncac"),
    "interpolate_nearest": Kernel(lambda x: F.interpolate(x, scale_factor=2), "n1ca"),
    "interpolate_bilinear": Kernel(lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"), "n1ca"),
    "pad_reflect": Kernel(lambda x: F.pad(x, (1, 2), mode="reflect"), "nc3"),
}

NORMALISATION = {
    "layer_norm": Kernel(lambda x, *affine: F.layer_norm(x, [4], *affine), "n4 4 4"),
    "group_norm": Kernel(lambda x: F.group_norm(x, 2), "n4a"),
    "rms_norm": Kernel(lambda x, weight: F.rms_norm(x, x.shape[1:], weight, 1e-5), "na a"),
    "batch_norm": Kernel(lambda x, *affine: F.batch_norm(x, None, None, *affine, training=True), "4c c c"),
    "batch_norm_running": Kernel(batch_norm(training=True), "4c c", not_negative("c"), "c c"),
    "batch_norm_eval": Kernel(batch_norm(training=False), "4c c", not_negative("c"), "c c"),
    "instance_norm": Kernel(F.instance_norm, "cc3"),
    "normalize": Kernel(F.normalize),
    "cosine_similarity": Kernel(F.cosine_similarity, "na 1a"),
}

SOFTMAX_AND_LOSSES = {
    "softmax": Kernel(lambda x: x.softmax(1)),
    "log_softmax": Kernel(lambda x: x.log_softmax(1)),
    "cross_entropy": Kernel(F.cross_entropy, "na", index("n", "a")),
    "cross_entropy_ignore": Kernel(lambda *xs: F.cross_entropy(*xs, ignore_index=0), "ba", index("b", "a")),
    "cross_entropy_smooth": Kernel(lambda *xs: F.cross_entropy(*xs, label_smoothing=0.1), "ba", index("b", "a")),
    "nll_loss": Kernel(lambda *xs: F.nll_loss(*xs, reduction="none"), "na", index("n", "a")),
    "mse_loss": Kernel(F.mse_loss, "na na"),
    "l1_loss": Kernel(F.l1_loss, "na na"),
    "smooth_l1_loss": Kernel(F.smooth_l1_loss, "na na"),
    "huber_loss": Kernel(F.huber_loss, "na na"),
    "bce": Kernel(lambda x, y: F.binary_cross_entropy(x, y.detach()), probability("na"), probability("na")),
    "bce_with_logits": Kernel(F.binary_cross_entropy_with_logits, "na", probability("na")),
    "kl_div": Kernel(lambda *xs: F.kl_div(*xs, reduction="sum"), "na", probability("na")),
}

ATTENTION_AND_RECURRENCE = {
    "attention": Kernel(attention(), "n1ac n1bc n1bc"),
    "attention_causal": Kernel(attention(is_causal=True), "11ac 11ac 11ac"),
    "attention_masked": Kernel(attention(), "11ac 11bc 11bc", mask("ab")),
    "rnn_cell": Kernel(torch.rnn_tanh_cell, "na nc ca cc c c"),
    "gru_cell": Kernel(torch.gru_cell, "na n2 6a 62"),
    "lstm_cell": Kernel(lambda x, h, c, *weights: torch.lstm_cell(x, (h, c), *weights), "na n2 n2 8a 82"),
    "lstm": Kernel(lstm, "2ca 1c1 1c1 4a 41", dtypes=[torch.float32]),
}

INDEXING_AND_SCATTER = {
    "embedding": Kernel(lambda *xs: F.embedding(*xs, padding_idx=0), index("nb", "a"), "ac"),
    "index": Kernel(operator.getitem, "ac", index("nb", "a"), dtypes=NUMBERS),
    "index_select": Kernel(lambda x, at: x.index_select(1, at), "na", index("b", "a")),
    "gather": Kernel(lambda x, at: x.gather(1, at), "na", index("nb", "a"), dtypes=NUMBERS),
    "scatter": Kernel(lambda x, at, y: x.scatter(1, at, y), "na", index("n1", "a"), "n1", dtypes=NUMBERS),
    "scatter_add": Kernel(lambda x, at, y: x.scatter_add(1, at, y), "na", index("nb", "a"), "nb", dtypes=NUMBERS),
    "scatter_amax": Kernel(lambda x, at, y: x.scatter_reduce(0, at, y, "amax"), "a", index("b", "a"), "b"),
    "index_add": Kernel(lambda x, at, y: x.index_add(0, at, y), "ac", index("b", "a"), "bc", dtypes=NUMBERS),
    "index_put": Kernel(lambda x, at, y: x.index_put((at,), y, accumulate=True), "a", index("b", "a"), "b"),
    "masked_fill": Kernel(lambda x, hidden: x.masked_fill(hidden, -1), "na", mask("a"), dtypes=NUMBERS),
    "masked_select": Kernel(torch.masked_select, "c", mask("c")),
    "one_hot": Kernel(lambda at: F.one_hot(at, 17), index("nb", "a"), dtypes=[torch.int64]),
    "strided_view": Kernel(lambda x: x.mT[::2].flip(0).reshape(-1), dtypes=NUMBERS),
    "cat": Kernel(lambda *xs: torch.cat(xs), "na ca"),
    "roll": Kernel(lambda x: x.roll(1, 1)),
    "tril": Kernel(torch.tril, "nab"),
}

SORTING_AND_CUMULATIVE = {
    "sort": Kernel(lambda x: x.sort(stable=True), "nb", dtypes=WITH_BOOL),
    "argsort_descending": Kernel(lambda x: x.argsort(descending=True, stable=True), "nb", dtypes=NUMBERS),
    # torch leaves open which of two equal elements these choose, and so where the gradient goes.
    "topk": Kernel(lambda x: x.detach().topk(2).values, "n4", dtypes=NUMBERS),
    "kthvalue": Kernel(lambda x: x.detach().kthvalue(2).values, "c4"),
    "median": Kernel(torch.median, "b"),
    "cumsum": Kernel(lambda x: x.cumsum(1), dtypes=WITH_BOOL),
    "cumprod": Kernel(lambda x: x.cumprod(1), dtypes=WITH_BOOL),
    "cummax": Kernel(lambda x: x.cummax(1), dtypes=NUMBERS),
    "logcumsumexp": Kernel(lambda x: x.logcumsumexp(1)),
}

INTEGER_ARITHMETIC = {
    # torch has no derivative for it, on any device.
    "floor_divide": Kernel(lambda a, b: (a // b).detach(), "na", divisor("a"), dtypes=(torch.float32, *INTEGERS)),
    "trunc_divide": Kernel(lambda x, y: x.div(y, rounding_mode="trunc"), "na", divisor("a"), dtypes=INTEGERS),
    "remainder": Kernel(torch.remainder, "na", divisor("a"), dtypes=(torch.float32, *INTEGERS)),
    "fmod": Kernel(torch.fmod, "na", divisor("a"), dtypes=(torch.float32, *INTEGERS)),
    "cube": Kernel(lambda x: x**3, dtypes=NUMBERS),
    "bitwise_and": Kernel(torch.bitwise_and, "na a", dtypes=(*INTEGERS, torch.bool)),
    "bitwise_xor": Kernel(torch.bitwise_xor, "na a", dtypes=(*INTEGERS, torch.bool)),
    "bitwise_not": Kernel(torch.bitwise_not, dtypes=(*INTEGERS, torch.bool)),
    "left_shift": Kernel(operator.lshift, "na", Operand("a", low=0, high=31), dtypes=INTEGERS),
    "bitwise_right_shift": Kernel(torch.bitwise_right_shift, "na", Operand("a", low=0, high=31), dtypes=INTEGERS),
    "right_shift": Kernel(operator.rshift, "na", Operand("a", low=0, high=31), dtypes=INTEGERS),
}

CASTS = {
    "to_float32": Kernel(torch.Tensor.float, dtypes=(torch.bfloat16, torch.int64, torch.bool)),
    "to_bfloat16": Kernel(torch.Tensor.bfloat16, dtypes=(torch.float32, torch.int64)),
    "to_float16": Kernel(torch.Tensor.half),
    "to_int64": Kernel(torch.Tensor.long, Operand("na", low=-1e18, high=1e18)),  # beyond that, C++ leaves it open
    "to_uint8": Kernel(torch.Tensor.byte, dtypes=INTEGERS),
    "to_bool": Kernel(torch.Tensor.bool, dtypes=NUMBERS),
    "promote": Kernel(torch.add, "na", Operand("a", torch.int64)),
}

OPTIMIZER_STEPS = {
    "sgd": two_steps(optim.SGD, momentum=0.9, nesterov=True, weight_decay=0.1),
    "adam": two_steps(optim.Adam),
    "adamw": two_steps(optim.AdamW, amsgrad=True),
    "rmsprop": two_steps(optim.RMSprop),
    "adagrad": two_steps(optim.Adagrad),
}

KERNELS = {
    **ELEMENT_WISE,
    **ACTIVATIONS,
    **REDUCTIONS,
    **PRODUCTS,
    **CONVOLUTION_AND_POOLING,
    **NORMALISATION,
    **SOFTMAX_AND_LOSSES,
    **ATTENTION_AND_RECURRENCE,
    **INDEXING_AND_SCATTER,
    **SORTING_AND_CUMULATIVE,
    **INTEGER_ARITHMETIC,
    **CASTS,
    **OPTIMIZER_STEPS,
}
