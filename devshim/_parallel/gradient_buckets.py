"""Groups dense gradients into buckets, each of which takes one all-reduce, or a few if it is large."""

from collections.abc import Callable, Mapping, Sequence

import torch

from .._ops.buckets import MAX_BUCKET_BYTES, complex_to_real, restore_dtype
from .._ops.weights import apply_weight
from .._runtime import RankContext

# gloo starts a collective cheaply, and small buckets let the network start early in the backward pass.
_MAX_CPU_BUCKET_BYTES = 4 << 20
_FULL_PRECISION = (torch.float32, torch.float64)

Factor = float | torch.Tensor


class GradientBucket:
    """Parameters of one dtype and device, whose gradients are summed together. A missing gradient counts as zero."""

    def __init__(self, context: RankContext, indices: list[int], parameters: list[torch.Tensor], is_lone: bool) -> None:
        self.indices = indices
        self.parameters = parameters
        self.flat: torch.Tensor
        self._context = context
        self._is_lone = is_lone  # It holds one gradient that is too large to be worth copying.
        self._factor: Factor = 1.0
        self._wait: Callable[[], object] | None = None

    def fill(self, grads: Sequence[torch.Tensor | None], factor: Factor, may_overwrite: bool = False) -> None:
        """Set `flat` to the gradients times `factor`, on the communicator's device. Half precision becomes float32."""
        first = self.parameters[0]
        device = self._context.comm_device
        pieces = [
            torch.zeros(parameter.numel(), dtype=first.dtype, device=device) if grad is None else grad.reshape(-1)
            for grad, parameter in zip(grads, self.parameters)
        ]
        if first.device != device:
            pieces = [piece.to(device) for piece in pieces]
        flat = pieces[0].contiguous() if self._is_lone and may_overwrite else torch.cat(pieces)
        if first.is_complex():
            flat = complex_to_real(flat).view(-1)
        if flat.dtype not in _FULL_PRECISION and not self._is_lone:
            flat = flat.float()
        if flat.dtype in _FULL_PRECISION and (isinstance(factor, torch.Tensor) or factor != 1):
            apply_weight(flat, factor)
        self.flat = flat
        self._factor = factor

    def start(self) -> None:
        """Start summing `flat` over the ranks. All ranks start their buckets in the same order."""
        communicator = self._context.communicator
        if self.flat.numel() == 0:
            return
        if self.flat.dtype not in _FULL_PRECISION:
            # A float32 copy of a large gradient would not fit as easily, so it is summed piece by piece.
            for piece in self.flat.split(MAX_BUCKET_BYTES // 4):
                piece.copy_(communicator.all_reduce(apply_weight(piece.float(), self._factor), "sum"))
        elif self._context.backend.is_lazy and not self.flat.is_cpu:
            self.flat = communicator.all_reduce(self.flat, "sum")
        else:
            self._wait = communicator.start_sum(self.flat)

    @property
    def is_widened(self) -> bool:
        """Whether `flat` takes more memory than the gradients do."""
        return self.flat.element_size() > self.parameters[0].element_size()

    def wait(self) -> None:
        if self._wait is not None:
            self._wait()
            self._wait = None
        first = self.parameters[0]
        if self.flat.dtype is not first.dtype:
            self.flat = restore_dtype(self.flat.view(-1, 2) if first.is_complex() else self.flat, first)

    def results(self) -> list[torch.Tensor]:
        """Return the summed gradients, on the communicator's device. They are views of `flat` where that is safe."""
        self.wait()
        pieces = self.flat.split_with_sizes([parameter.numel() for parameter in self.parameters])
        views = [
            piece if parameter.ndim == 1 else piece.view(parameter.shape)
            for piece, parameter in zip(pieces, self.parameters)
        ]
        if self._context.backend.is_lazy and not self.flat.is_cpu:  # There, writing to a view copies the whole bucket.
            return [view.clone() for view in views]
        return views


def plan_gradient_buckets(context: RankContext, parameters: Mapping[int, torch.Tensor]) -> list[GradientBucket]:
    """`parameters` is keyed by index, in the order in which the gradients are expected. So are the buckets."""
    max_bytes = _MAX_CPU_BUCKET_BYTES if context.comm_device.type == "cpu" else MAX_BUCKET_BYTES
    allows_lone = not context.backend.is_lazy
    buckets = []
    open_buckets: dict[tuple[torch.dtype, bool], tuple[GradientBucket, int]] = {}  # Each has its size so far.
    for index, parameter in parameters.items():
        num_bytes = parameter.numel() * parameter.element_size()
        if allows_lone and num_bytes >= max_bytes // 2:
            buckets.append(GradientBucket(context, [index], [parameter], is_lone=True))
            continue
        kind = (parameter.dtype, parameter.is_cpu)
        if kind not in open_buckets:
            open_buckets[kind] = (GradientBucket(context, [], [], is_lone=False), 0)
        bucket, size = open_buckets.pop(kind)
        bucket.indices.append(index)
        bucket.parameters.append(parameter)
        if size + num_bytes >= max_bytes:
            buckets.append(bucket)
        else:
            open_buckets[kind] = (bucket, size + num_bytes)
    return buckets + [bucket for bucket, _ in open_buckets.values()]
