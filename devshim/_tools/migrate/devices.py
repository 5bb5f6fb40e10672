"""Recognises the ways in which a program names its device."""

import ast
import re

from .program import XM, Program
from .tree import arguments, constant, last_name, receiver

AVAILABILITY_TESTS = ("torch.cuda.is_available", "torch.accelerator.is_available")
CURRENT_DEVICE = ("torch.accelerator.current_accelerator", f"{XM}.xla_device", "torch_xla.device")
SET_DEVICE = ("torch.cuda.set_device", "torch.accelerator.set_device_index", "torch.accelerator.set_device_idx")

_OWN_DEVICE = re.compile(r"(str\(|torch\.device\()?devshim\.device\(\)(\.type)?\)?")
_NAME_OF_AN_INDEX = re.compile(r"(local_|global_)?rank|gpu(_?id)?|device_id", re.IGNORECASE)
# These parts of `torch.cuda` work, or do nothing, on a machine without a GPU.
_WORK_ANYWHERE = re.compile(r"is_available|empty_cache|device_count|manual_seed|OutOfMemoryError|\.amp\b")


def names_accelerator(node: ast.AST) -> bool:
    """Tell whether an expression is a string such as "cuda", "xla:0" or f"cuda:{index}"."""
    return constant(node) in ("cuda", "xla") or index_in_name(node) is not None


def index_in_name(node: ast.AST) -> ast.expr | None:
    """Return the index in "cuda:0" or f"cuda:{index}", however the string is put together."""
    match node:
        case ast.Constant(value=str(text)) if re.fullmatch(r"(cuda|xla):\d+", text):
            return ast.Constant(int(text.partition(":")[2]))
        case (
            ast.JoinedStr(values=[ast.Constant("cuda:"), ast.FormattedValue(value=index)])
            | ast.BinOp(left=ast.Constant("cuda:"), right=ast.Call(func=ast.Name("str"), args=[index]))
            | ast.BinOp(left=ast.Constant("cuda:" | "cuda:%d" | "cuda:%s" | "cuda:%i"), right=index)
            | ast.Call(func=ast.Attribute(ast.Constant("cuda:{}" | "cuda:{0}"), "format"), args=[index])
        ):
            return index
    return None


def accelerator_names(program: Program) -> list[ast.expr]:
    found = []
    for text in program.all(ast.Constant):
        if str(text.value).startswith(("cuda", "xla")):
            outer = program.parent[text]
            wholes = (text, outer, program.parent[outer]) if isinstance(outer, ast.Attribute) else (text, outer)
            found += [node for node in wholes if isinstance(node, ast.expr) and names_accelerator(node)]
    return found


def is_own_device(program: Program, node: ast.expr) -> bool:
    """Tell whether a value is surely the device that devshim gives this rank."""
    return all(_OWN_DEVICE.fullmatch(ast.unparse(value)) for value in program.values(node))


def bare_indices(program: Program) -> list[ast.expr]:
    """Return the numbers that torch reads as devices, as in `x.to(rank)` and `device=0`."""
    calls = [*program.calls("torch.device"), *(call for call, _ in program.method_calls("to"))]
    found = [value for call in calls for value in call.args[:1]]
    for keyword in program.all(ast.keyword):
        call = program.parent[keyword]
        if keyword.arg == "device" and (receiver(call, "to") or program.callee(call).startswith("torch.")):
            found.append(keyword.value)
    return [node for node in found if _is_index(program, node)]


def _is_index(program: Program, node: ast.expr) -> bool:
    if type(constant(node)) is int or _NAME_OF_AN_INDEX.fullmatch(last_name(node)):
        return True
    return all(program.callee(value) == "torch.cuda.current_device" for value in program.values(node))


def gpu_indices(program: Program) -> list[tuple[ast.expr, str]]:
    """Return each place that picks a GPU by its index, and the code of that index."""
    found = [(node, index_in_name(node)) for node in accelerator_names(program)]
    found += [(node, node) for node in bare_indices(program)]
    found += [(call, (arguments(call, "type", "index") or {}).get("index")) for call in program.calls("torch.device")]
    for call in (*program.calls(*SET_DEVICE), *(call for call, _ in program.method_calls("cuda"))):
        found.append((call, (arguments(call, "device", "non_blocking") or {}).get("device")))
    return [
        (node, ast.unparse(index))
        for node, index in found
        if index and not isinstance(program.parent[node], ast.Compare)
        if last_name(index).lower() != "device" and not is_own_device(program, index)
    ]


def second_gpu(program: Program) -> ast.expr | None:
    """Return a place which shows that one process may use more than one GPU."""
    uses_first = any(not call.args and not call.keywords for call, _ in program.method_calls("cuda"))
    uses_first |= any(call.args and constant(call.args[0]) == "cuda" for call, _ in program.method_calls("to"))
    numbers = {"0"} if uses_first else set()
    numbers_in_names = set()  # `gpu1` and `gpu2` are different GPUs, and so are `gpus[0]` and `gpus[1]`.
    for node, index in sorted(gpu_indices(program), key=lambda found: found[0].lineno):
        if index.isdecimal():
            numbers.add(index)
        elif _is_one_setting(program, index):
            numbers_in_names.add(re.sub("[^1-9]", "", index))
        else:
            return node
        if len(numbers) > 1 or len(numbers_in_names) > 1:
            return node
    return next((node.value for node in program.all(ast.keyword) if node.arg == "device_map"), None)


def _is_one_setting(program: Program, index: str) -> bool:
    """Tell an option such as `args.gpu`, or a rank, from an index that may change as the program runs."""
    loops: list[ast.For | ast.comprehension] = [*program.all(ast.For), *program.all(ast.comprehension)]
    counters = {last_name(node) for loop in loops for node in ast.walk(loop.target)}
    is_named_so = re.search("gpu|rank|dev|cuda", index, re.IGNORECASE) is not None
    return is_named_so and counters.isdisjoint(re.findall(r"\w+", index))


def cuda_only_uses(program: Program) -> list[tuple[ast.expr, str]]:
    """Return what fails on a machine without a GPU, with a name for each."""
    uses = program.references("torch.cuda.", "torch.accelerator.", "apex.")
    uses = [(node, name) for node, name in uses if not _WORK_ANYWHERE.search(name) or name.startswith("apex.")]
    uses += [(call, ".cuda()") for call, owner in program.method_calls("cuda") if program.callee(owner) != "super"]
    strings = [node for node in accelerator_names(program) if not _is_only_a_label(program, node)]
    strings += [node for node in program.all(ast.Constant) if str(node.value).startswith("torch.cuda.")]
    return uses + [(node, ast.unparse(node)) for node in strings]


def _is_only_a_label(program: Program, name: ast.expr) -> bool:
    """Recognise `kind == "cuda"`, `choices=["cuda", "cpu"]` and the like, which place nothing."""
    outer = program.parent[name]
    if isinstance(outer, ast.keyword):
        return outer.arg == "dest" or last_name(getattr(program.parent[outer], "func", None)) == "GradScaler"
    if isinstance(outer, ast.Call):
        is_compared = isinstance(program.parent[outer], ast.Compare)
        return is_compared or last_name(outer.func) in ("startswith", "get", "hasattr", "print", "GradScaler")
    if isinstance(outer, ast.Dict):
        return name in outer.keys
    return isinstance(outer, ast.Compare | ast.List | ast.Tuple | ast.Set | ast.Subscript | ast.MatchValue)


def guarded_by(program: Program, test: ast.Call) -> ast.AST:
    """Return the code that may depend on a test: its `if`, or the whole file if that is not plain to see."""
    outer = next(node for node in program.ancestors(test) if isinstance(node, ast.IfExp | ast.stmt))
    is_plain = isinstance(outer, ast.If | ast.IfExp) and not any(map(_passes_the_answer_on, ast.walk(outer)))
    return outer if is_plain else program.module


def _passes_the_answer_on(node: ast.AST) -> bool:
    """Recognise an early `return`, and a flag such as `use_gpu = True`."""
    match node:
        case ast.Return() | ast.Assign(targets=[ast.Name()], value=ast.Constant(bool())):
            return True
    return False
