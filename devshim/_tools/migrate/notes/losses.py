"""Notes on losses that are not a plain mean over independent samples."""

import libcst as cst

from .. import messages
from ..analysis.batches import DataFlow
from ..analysis.program import Program
from ..analysis.syntax import argument, code_of, is_constant, is_integer, method_name, receiver, string_value
from ..edits.training import is_tensors_backward
from .note import Notes

_MEANS = ("mean", "nanmean")
_PRODUCTS = ("matmul", "mm")


def summed_losses(program: Program) -> Notes:
    for call in program.calls("devshim.backward"):
        loss = argument(call, 0, "loss")
        if loss is None or argument(call, 1, "op") or argument(call, None, "weight"):
            continue
        if _is_sum(program, loss):
            yield call, messages.SUMMED_LOSS


def whole_batch_terms(program: Program) -> Notes:
    flow = program.analysis(DataFlow)
    losses = [argument(call, 0, "loss") for call in program.calls("devshim.backward")]
    for source in {source for loss in losses if loss for source in flow.sources(loss)}:
        if _compares_samples(program, source):
            if not any(program.callee(node) == "devshim.gather" for node in flow.sources(source)):
                yield source, messages.PAIRWISE_LOSS
        elif _is_batch_statistic(source) and flow.is_per_rank(source):
            yield source, messages.BATCH_STATISTIC


def plain_backward_passes(program: Program) -> Notes:
    if program.calls("devshim.reduce_gradients"):
        return
    calls = [call for call in program.method_calls("backward") if is_tensors_backward(program, call) or not call.args]
    for call in (*calls, *program.calls("torch.autograd.backward")):
        if not program.definition(call.func) and not program.tree.enclosing(call, cst.Lambda):
            yield call, messages.PLAIN_BACKWARD


def _is_sum(program: Program, loss: cst.CSTNode) -> bool:
    """Walk back from a loss to its last reductions, and tell whether one of them is a sum that nothing averages."""
    flow = program.analysis(DataFlow)
    seen = {loss}
    pending = [loss]
    while pending:
        node = pending.pop()
        reduction = _reduction_of(program, node)
        if reduction == "sum" and not _is_over_parameters(program, node):
            return True
        if reduction is None:
            fresh = set(flow.inputs(node)) - seen
            seen |= fresh
            pending += fresh
    return False


def _reduction_of(program: Program, node: cst.CSTNode) -> str | None:
    if isinstance(node, cst.BinaryOperation) and isinstance(node.operator, cst.Divide):
        # Dividing by the batch's length, or by a count in it, makes a mean.
        return "mean" if program.analysis(DataFlow).is_per_rank(node.right) else None
    if not isinstance(node, cst.Call):
        return None
    for criterion in _loss_calls(program, node):
        is_old_sum = is_constant(argument(criterion, None, "size_average"), "False")
        return "sum" if is_old_sum else string_value(argument(criterion, None, "reduction")) or "mean"
    name = program.callee(node)
    operation = name.removeprefix("torch.") if name.startswith("torch.") else "" if name else method_name(node)
    if operation in _MEANS:
        return "mean"
    has_dimension = len(node.args) > bool(name)
    return "sum" if operation == "sum" and not has_dimension else None


def _loss_calls(program: Program, call: cst.Call) -> list[cst.Call]:
    """Return the calls that hold a built-in loss's options: the call itself, or those that made the criterion."""
    name = program.callee(call)
    if name.startswith("torch.nn.functional.") and name.endswith(("loss", "entropy", "with_logits", "kl_div")):
        found = [call]
    else:
        made = program.origins(call.func, _unwrap_move)
        found = [node for node in made if isinstance(node, cst.Call) and _is_criterion(program.callee(node))]
    return [node for node in found if string_value(argument(node, None, "reduction")) != "none"]


def _is_criterion(name: str) -> bool:
    return name.startswith("torch.nn.") and name.endswith("Loss")


def _is_over_parameters(program: Program, node: cst.CSTNode) -> bool:
    """A penalty on the weights is the same on every rank, so its mean over the ranks is right."""
    flow = program.analysis(DataFlow)
    return not flow.is_per_rank(node) and any(method_name(source) == "parameters" for source in flow.sources(node))


def _compares_samples(program: Program, node: cst.CSTNode) -> bool:
    """Recognise `a @ b.T` on two results of the batch. With a weight matrix on the right, it is a linear layer."""
    if isinstance(node, cst.BinaryOperation) and isinstance(node.operator, cst.MatrixMultiply):
        operands = [node.left, node.right]
    elif isinstance(node, cst.Call) and program.callee(node) in ("torch.matmul", "torch.mm", "torch.cdist"):
        operands = [arg.value for arg in node.args[:2]]
    elif isinstance(node, cst.Call) and method_name(node) in _PRODUCTS and node.args:
        operands = [receiver(node), node.args[0].value]
    else:
        return False
    if len(operands) != 2:
        return False
    left, right = operands
    if isinstance(right, cst.Attribute) and right.attr.value == "T":
        right = right.value
    elif method_name(right) == "t":
        right = receiver(right)
    elif program.callee(node) != "torch.cdist":
        return False
    return code_of(left) == code_of(right) or program.analysis(DataFlow).is_per_rank(right)


def _is_batch_statistic(node: cst.CSTNode) -> bool:
    if not isinstance(node, cst.Call) or method_name(node) not in ("std", "var", "mean"):
        return False
    dimension = argument(node, 0, "dim")
    return is_integer(dimension, 0) or (method_name(node) != "mean" and not node.args)


def _unwrap_move(program: Program, call: cst.Call) -> cst.BaseExpression | None:
    if program.callee(call) == "devshim.to_device":
        return argument(call, 0, "obj")
    return receiver(call) if method_name(call) == "to" and not program.callee(call) else None
