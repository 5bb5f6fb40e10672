"""Edits the choice of a device: `"cuda"`, `torch.device(...)`, and the tests of `torch.cuda.is_available()`."""

import itertools

import libcst as cst

from .. import messages
from ..analysis import devices
from ..analysis.program import Program
from ..analysis.ranks import SET_DEVICE, XM, is_rank
from ..analysis.syntax import argument, code_of, method_name, receiver, statements_of, string_value
from ..rewriter import Rewriter, comments_in

_PORTABLE_UNDER_A_GUARD = {
    *("torch.cuda.synchronize", "torch.accelerator.synchronize", "torch.cuda.empty_cache"),
    *("devshim.mark_step", "devshim.replicate", "devshim.to_device", "devshim.seed", "torch.manual_seed"),
    *("torch.cuda.manual_seed", "torch.cuda.manual_seed_all"),
}


def edit_choices(program: Program, rewriter: Rewriter) -> None:
    """`"cuda" if available else "cpu"` becomes `devshim.device()`, and so does the same as an `if` statement."""
    for choice in program.tree.all(cst.IfExp):
        tests, values = _expression_branches(choice)
        if not isinstance(program.tree.parent[choice], cst.IfExp) and _chooses_best_device(program, tests, values):
            outer = program.tree.parent[program.tree.parent[choice]]
            is_wrapped = (
                isinstance(outer, cst.Call) and program.callee(outer) == "torch.device" and len(outer.args) == 1
            )
            if isinstance(outer, cst.Call) and is_wrapped:
                _replace_device(program, rewriter, outer, [outer])
            else:
                _replace_device(program, rewriter, choice, values)
            _note_lost_options(program, rewriter, tests, choice)
    for branch in program.tree.all(cst.If):
        if not isinstance(program.tree.parent[branch], cst.If):
            _edit_choosing_statement(program, rewriter, branch)


def edit_names(program: Program, rewriter: Rewriter) -> None:
    """An accelerator's name becomes `devshim.device()`, where torch will read it as a device."""
    for call in program.calls("torch.device", *devices.CURRENT_DEVICE[1:]):
        if devices.names_accelerator(program, call) and not _is_alternative(program, call):
            _replace_device(program, rewriter, call, [call])
    for value in devices.device_arguments(program):
        if is_rank(program, value) or program.comes_from(value, "torch.cuda.current_device"):
            _replace_device(program, rewriter, value, [])
            continue
        for origin in program.origins(value):
            is_named = devices.names_accelerator(program, origin)
            if isinstance(origin, cst.BaseString) and is_named and not _is_alternative(program, origin):
                _replace_device(program, rewriter, origin, [origin])
    for call in program.calls(*SET_DEVICE):
        device = argument(call, 0, "device")
        if device and (devices.is_own_index(program, device) or devices.is_own_device(program, device)):
            rewriter.remove_call(call)


def edit_guards(program: Program, rewriter: Rewriter) -> None:
    """`if torch.cuda.is_available():` goes, where it guards only what now works on every device."""
    for branch in program.tree.all(cst.If):
        if branch.orelse or isinstance(program.tree.parent[branch], cst.If) or not _tests_for_gpu(program, branch.test):
            continue
        statements = statements_of(branch.body)
        if all(isinstance(statement, cst.Pass) for statement in statements):
            continue
        if all(_is_portable(program, statement) for statement in statements):
            rewriter.unwrap(branch)
            _note_lost_options(program, rewriter, [branch.test], branch)
    for choice in program.tree.all(cst.IfExp):
        moved = choice.body
        is_optional_move = _is_move(program, moved) and code_of(receiver(moved)) == code_of(choice.orelse)
        if is_optional_move and _tests_for_gpu(program, choice.test):
            rewriter.replace(choice, moved)
            _note_lost_options(program, rewriter, [choice.test], choice)


def edit_waits(program: Program, rewriter: Rewriter) -> None:
    for call in program.calls("torch.cuda.synchronize", "torch.accelerator.synchronize", f"{XM}.wait_device_ops"):
        if not call.args or devices.is_own_device(program, argument(call, 0, "device")):
            rewriter.replace(call, "devshim.mark_step(wait=True)")


def _edit_choosing_statement(program: Program, rewriter: Rewriter, branch: cst.If) -> None:
    tests = []
    blocks = []
    current: cst.If | cst.Else | None = branch
    while isinstance(current, cst.If):
        tests.append(current.test)
        blocks.append(current.body)
        current = current.orelse
    if current is None:
        return
    statements = [statements_of(block) for block in (*blocks, current.body)]
    assignments = [node for block in statements for node in block if isinstance(node, cst.Assign)]
    choices = [node for node in assignments if devices.spelled_device(program, node.value)]
    targets = {"=".join(code_of(target) for target in node.targets) for node in choices}
    is_one_for_each = [sum(node in choices for node in block) for block in statements] == [1] * len(statements)
    values = [node.value for node in choices]
    if not is_one_for_each or len(targets) != 1 or not _chooses_best_device(program, tests, values):
        return
    _note_lost_options(program, rewriter, tests, branch)
    device = cst.parse_expression(_spelling(program, values))
    if all(len(block) == 1 for block in statements):
        above = [line.comment for line in branch.leading_lines]
        lines = [cst.EmptyLine(comment=comment) for comment in comments_in(branch) if comment not in above]
        assignment = choices[0].with_changes(value=device, semicolon=cst.MaybeSentinel.DEFAULT)
        rewriter.replace_node(branch, cst.SimpleStatementLine([assignment], [*branch.leading_lines, *lines]))
    else:  # The branches do more than choose, so they stay.
        for value in values:
            rewriter.replace(value, device.deep_clone())


def _expression_branches(choice: cst.BaseExpression) -> tuple[list[cst.BaseExpression], list[cst.BaseExpression]]:
    tests = []
    values = []
    while isinstance(choice, cst.IfExp):
        tests.append(choice.test)
        values.append(choice.body)
        choice = choice.orelse
    return tests, [*values, choice]


def _chooses_best_device(program: Program, tests: list[cst.BaseExpression], values: list[cst.BaseExpression]) -> bool:
    kinds = [devices.spelled_device(program, value) for value in values]
    return (
        kinds[-1] == "cpu"
        and "accelerator" in kinds
        and all(kind in ("accelerator", "mps") for kind in kinds[:-1])
        and all(_tests_for_gpu(program, test, *devices.MPS_TESTS) for test in tests)
    )


def _tests_for_gpu(program: Program, test: cst.CSTNode, *other_tests: str) -> bool:
    names = (*devices.AVAILABILITY_TESTS, *other_tests)
    return any(program.callee(condition) in names for condition in devices.conditions_of(program, test))


def _note_lost_options(
    program: Program, rewriter: Rewriter, tests: list[cst.BaseExpression], node: cst.CSTNode
) -> None:
    conditions = [condition for test in tests for condition in devices.conditions_of(program, test)]
    if any(program.callee(part) not in (*devices.AVAILABILITY_TESTS, *devices.MPS_TESTS) for part in conditions):
        rewriter.notes.append((node, messages.DEVICE_OPTION))


def _is_alternative(program: Program, device: cst.CSTNode) -> bool:
    """Tell whether the same variable may be another device, so that the program makes a choice of its own."""
    parent = program.tree.parent[device]
    if isinstance(parent, cst.IfExp):
        return True
    if not isinstance(parent, cst.Assign):
        return False
    values = [binding.value for binding in program.variables.bindings_of(parent.targets[0].target)]
    return any(value and devices.spelled_device(program, value) in ("cpu", "mps") for value in values)


def _is_portable(program: Program, statement: cst.CSTNode) -> bool:
    if not isinstance(statement, cst.Assign | cst.Expr):
        return False
    value = statement.value
    parts = [element.value for element in value.elements] if isinstance(value, cst.Tuple) else [value]
    return all(program.callee(part) in _PORTABLE_UNDER_A_GUARD or _is_move(program, part) for part in parts)


def _is_move(program: Program, node: cst.CSTNode) -> bool:
    if not isinstance(node, cst.Call) or program.callee(node):
        return False
    device = argument(node, 0, "device")
    if method_name(node) == "cuda":
        return device is None
    return method_name(node) == "to" and devices.is_own_device(program, device)


def _replace_device(
    program: Program, rewriter: Rewriter, node: cst.BaseExpression, values: list[cst.BaseExpression]
) -> None:
    # A parameter's default is computed when its function is defined, which may be before the ranks start.
    if not program.tree.enclosing(node, cst.Param):
        rewriter.replace(node, _spelling(program, values))


def _spelling(program: Program, values: list[cst.BaseExpression]) -> str:
    """Keep a device's name a string if the program treats it as one: a `torch.device` never equals "cuda"."""
    if not program.analysis(_given_an_index).isdisjoint(values):
        is_string = all(isinstance(value, cst.BaseString) for value in values)
        return "devshim.device().type" if is_string else "torch.device(devshim.device().type)"
    strings = [value for value in values if isinstance(value, cst.BaseString)]
    # A name that this file never uses as a device is for other files, and nobody knows what they do with it.
    as_devices = program.analysis(_used_as_devices)
    if any(value in program.analysis(_used_as_strings) or value not in as_devices for value in strings):
        is_indexed = any(string_value(value) not in ("cuda", "xla", "mps", "cpu") for value in values)
        return "str(devshim.device())" if is_indexed else "devshim.device().type"
    return "devshim.device()"


def _given_an_index(program: Program) -> set[cst.CSTNode]:
    """Find the devices in `f"{device}:{index}"`, which must not have an index already."""
    return {
        origin
        for text in program.tree.all(cst.FormattedString)
        for part, following in itertools.pairwise(text.parts)
        if isinstance(part, cst.FormattedStringExpression)
        and isinstance(following, cst.FormattedStringText)
        and following.value == ":"
        for origin in program.origins(part.expression)
    }


def _used_as_devices(program: Program) -> set[cst.CSTNode]:
    return {origin for value in devices.device_arguments(program) for origin in program.origins(value)}


def _used_as_strings(program: Program) -> set[cst.CSTNode]:
    tree = program.tree
    uses: list[cst.CSTNode | None] = []
    for comparison in tree.all(cst.Comparison):
        uses += [comparison.left, *(target.comparator for target in comparison.comparisons)]
    for operation in tree.all(cst.BinaryOperation):
        uses += [operation.left, operation.right]
    uses += [attribute.value for attribute in tree.all(cst.Attribute)]
    uses += [element.value for element in tree.all(cst.DictElement)]
    uses += [index.value for index in tree.all(cst.Index)]
    uses += [arg.value for arg in tree.all(cst.Arg) if not _accepts_device_object(program, arg)]
    return {
        origin
        for use in uses
        if isinstance(use, cst.Name | cst.Attribute | cst.IfExp)
        for origin in program.origins(use)
    }


def _accepts_device_object(program: Program, arg: cst.Arg) -> bool:
    call = program.tree.parent[arg]
    if not isinstance(call, cst.Call):
        return False
    name = program.callee(call)
    if name in (*devices.AUTOCASTS, *devices.GRAD_SCALERS):
        return False
    # A function of this file is judged by what it does with its parameter.
    return (
        name.startswith("torch.")
        or name == "print"
        or method_name(call) in ("to", "format")
        or bool(program.definition(call.func))
    )
