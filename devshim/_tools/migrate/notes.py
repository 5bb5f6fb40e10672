"""The notes: device calls that the edits left, and what neither a run nor `verify` can find.

Each gives the line to write.
"""

import ast
import re
from collections.abc import Iterator

from . import devices
from .edits.models import DDP
from .edits.storage import is_open_file
from .edits.training import DEVICE_SEEDS
from .program import Program
from .ranks import has_rank_test, is_under_rank_test, mentions_rank
from .tree import FUNCTIONS, Positioned, constant, keyword_value, last_name

Notes = Iterator[tuple[Positioned, str]]

_FRAMEWORKS = (
    *("accelerate.Accelerator", "lightning.", "lightning_fabric.", "pytorch_lightning.", "transformers.Trainer"),
    *("transformers.Seq2SeqTrainer", "deepspeed.initialize", "horovod.", "ignite.engine."),
    *(f"torch.distributed.{part}." for part in ("fsdp", "pipelining", "rpc", "tensor")),
    *("torch_xla.distributed.fsdp.", "torch_xla.distributed.spmd."),
)
_DATA_PARALLEL = ("torch.nn.DataParallel", "torch.nn.parallel.DataParallel", "torch.nn.parallel.data_parallel")
_COLLECTIVES = re.compile(r"torch\.distributed\.\w*(reduce|gather|scatter|broadcast|all_to_all|send|recv)")

# The first entry whose text is in the name of what was left gives the cure.
_CURES = {
    ".cuda()": "For a tensor or a module, write `devshim.to_device(x)`.",
    "Tensor": "Write `torch.tensor(values, dtype=..., device=devshim.device())`.",
    "'": "If it means this rank's device, write `str(devshim.device())`.",
    "seed": "Write `devshim.seed(n)` in its place, which gives each rank its own dropout.",
    "rng_state": "Save and load what `devshim.seed(n)` returns in its place.",
    "device_count": "For the number of ranks, write `devshim.world_size()` in code that the ranks run.",
    "current_device": "For the device, write `devshim.device()`.",
    "Event": "To time a step, write `devshim.mark_step(wait=True)` and read the clock.",
    "autocast": "Write `with devshim.autocast():` inside the function.",
    "apex": "For mixed precision, write `with devshim.autocast():` around the forward pass.",
    "DistributedDataParallel": "Write `devshim.replicate(model)`. For no_sync(), write `backward(loss, sync=False)`.",
    "parallel.data_parallel": "Each rank has one device, so write `model(x)`.",
    "DataParallel": "Write `devshim.to_device(model)`, drop each `.module`, and move the inputs yourself.",
    "gather": "Write `whole = devshim.gather(value)`.",
    "optimizer_step": "Write `optimizer.step()`, after `devshim.backward(loss)`.",
    "reduce": 'Write `total = devshim.reduce(value, "sum")`. Gradients need only `devshim.backward(loss)`.',
    "broadcast": "Write `value = devshim.broadcast(value)`.",
    "is_master": "Write `devshim.is_main()`.",
    "save": "Write `devshim.save(state, path)`, on every rank.",
    "MpSerialExecutor": "Write `with devshim.main_first():` around the code that it runs.",
    "spawn": "Write `devshim.spawn(fn, args)`.",
    "torch_xla": 'Put it and its import under `if devshim.world().backend == "xla":`.',
    "torch.distributed": 'Put it under `if devshim.world().backend != "xla":`.',
    "": 'Put it under `if devshim.device().type == "cuda":`.',
}
_OTHER_FRAMEWORK = (
    "nothing was changed, since {name} places the model itself. To do without it, write `devshim.replicate(model)` or "
    "`devshim.shard(model)`, `devshim.loader(batches)` and `devshim.backward(loss)`."
)
_SEVERAL_GPUS = (
    "nothing was changed, since one process may use several GPUs here. Write `devshim.device()` for each of them, and "
    "run this again. For a model that doesn't fit one device, write `devshim.shard(model)`."
)
_NAME_TAKEN = "nothing was changed, since `import devshim` would clash with this variable. Rename it."
_CHOOSE_GPUS = "To choose GPUs, run `CUDA_VISIBLE_DEVICES=1,2 devshim run`."
_TEST_LEFT = (
    "this test keeps the program off other accelerators. It was left since it protects what needs CUDA. Once that is "
    'gone, write `devshim.device().type != "cpu"`.'
)
_SAMPLER = (
    "with this sampler the batch grows with the number of ranks. For one answer on any number, remove it, and write "
    "`DataLoader(data, batch_size=whole_batch, shuffle=True)`."
)


def obstacles(program: Program) -> Notes:
    """Yield the reasons to leave the whole file as it is."""
    for node, name in program.references(*_FRAMEWORKS):
        yield node, _OTHER_FRAMEWORK.format(name=name)
    if second := devices.second_gpu(program):
        yield second, _SEVERAL_GPUS
    for variable in program.all(ast.Name):
        if variable.id == "devshim" and isinstance(variable.ctx, ast.Store):
            yield variable, _NAME_TAKEN
    for parameter in program.all(ast.arg):
        if parameter.arg == "devshim":
            yield program.statement(parameter), _NAME_TAKEN


def lost_choice(original: Program) -> Notes:
    """A launched program's index is its rank. Any other was the user's choice of a GPU."""
    if original.calls("torch.distributed.init_process_group", *DDP):
        return
    for node, index in devices.gpu_indices(original):
        if index != "0" and not re.search("rank|current_device", index, re.IGNORECASE):
            yield node, f"`{index}` no longer chooses the GPU, since each rank has its own. {_CHOOSE_GPUS}"
            return


def calls_left(program: Program) -> Notes:
    uses = devices.cuda_only_uses(program)
    uses += program.references("torch_xla", "torch.multiprocessing.spawn", "torch.cuda.amp.autocast")
    uses += [(node, name) for node, name in program.references("torch.distributed.") if _COLLECTIVES.match(name)]
    uses = [(node, name) for node, name in uses if not _is_under_backend_test(program, node)]
    # These run on CUDA, but do harm there on several ranks.
    harmful = program.calls(*DDP, *_DATA_PARALLEL, *DEVICE_SEEDS, "torch.cuda.device_count")
    for node, name in (*uses, *((call, program.callee(call)) for call in harmful)):
        cure = next(cure for text, cure in _CURES.items() if text in name)
        yield node, f"{name} was left. {cure}"
    for alias in program.imports("torch"):
        if alias.name == "*":
            yield program.statement(alias), "the names from this `import *` were left. Write `from ... import name`."


def device_tests_left(program: Program) -> Notes:
    for call in program.calls(*devices.AVAILABILITY_TESTS):
        guarded = ast.walk(devices.guarded_by(program, call))
        if any(last_name(node) == "devshim" for node in guarded) and not program.is_in_f_string(call):
            yield call, _TEST_LEFT
    for attribute in program.all(ast.Attribute):
        if attribute.attr == "is_cuda":
            yield attribute, 'is_cuda is false on other accelerators. If they count, write `x.device.type != "cpu"`.'


def devices_chosen_too_soon_or_late(program: Program) -> Notes:
    for node in program.all(ast.Subscript):
        if last_name(node) == "CUDA_VISIBLE_DEVICES" and isinstance(node.ctx, ast.Store):
            yield node, f"the ranks get their GPUs before this line, so remove it. {_CHOOSE_GPUS}"
    for call in program.calls("devshim.device") if program.calls("devshim.spawn") else ():
        if not isinstance(program.scope[call], FUNCTIONS):
            yield call, "this runs before the ranks start. Write `devshim.device()` inside the spawned function."


def unseen_by_verify(program: Program) -> Notes:
    """`verify` sees no network, may miss a race, and gives one rank a `DistributedSampler`'s whole batch."""
    for call in program.all(ast.Call):
        name = program.callee(call)
        if name.endswith(".DistributedSampler"):
            yield call, _SAMPLER
        elif name.endswith((".SummaryWriter", "wandb.init")) and not _runs_alone(program, call):
            yield call, "every rank will log here. Put this and each call that logs under `if devshim.is_main():`."
        elif constant(keyword_value(call, "download")) is True and not _runs_alone(program, call):
            yield call, "all ranks would download this at once. Put it under `with devshim.main_first():`."
        elif name == "torch.save" and _is_unguarded_save(program, call) and not _runs_alone(program, call):
            yield (
                call,
                "all ranks would write this at once. Put it, and any open() for it, under `if devshim.is_main():`.",
            )


def _is_unguarded_save(program: Program, save: ast.Call) -> bool:
    """A file that tests the rank may guard the function around the call. One with a buffer may write no file."""
    is_open = any(is_open_file(program, file) for file in save.args[1:2])
    return (is_open or not has_rank_test(program)) and not mentions_rank(save) and not program.references("io.BytesIO")


def _runs_alone(program: Program, node: ast.AST) -> bool:
    blocks = [outer for outer in program.ancestors(node) if isinstance(outer, ast.With)]
    managers = [program.callee(item.context_expr) for block in blocks for item in block.items]
    return "devshim.main_first" in managers or is_under_rank_test(program, node)


def _is_under_backend_test(program: Program, node: ast.AST) -> bool:
    pattern = r"[=!]= '(cuda|xla)'|cuda\.is_available\(\)"
    return any(re.search(pattern, ast.unparse(test)) for test in program.tests_around(node))
