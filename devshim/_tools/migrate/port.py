"""Ports one module: applies the edits until none is left, and then collects the notes on what remains."""

import dataclasses
from collections.abc import Callable

import libcst as cst

from . import messages
from .analysis.program import Program
from .edits import checkpoints, data, devices, distributed, imports, moves, training, xla
from .line_numbers import line_numbers
from .notes import data as data_notes
from .notes import files, leftovers, losses, metrics, models, ranks
from .notes.note import Notes
from .rewriter import Rewriter

Edit = Callable[[Program, Rewriter], None]

# The first group settles which values are this rank's device, and the second relies on that.
_EDITS: tuple[tuple[Edit, ...], ...] = (
    (
        devices.edit_choices,
        devices.edit_names,
        devices.edit_guards,
        training.edit_backward,
        training.edit_mixed_precision,
    ),
    (
        moves.edit_wrappers,
        moves.edit_moves,
        devices.edit_waits,
        training.edit_seeds,
        data.edit_loaders,
        data.edit_batches_read_by_numpy,
        data.edit_samplers,
        data.edit_xla_loaders,
        checkpoints.edit_saves,
        checkpoints.edit_loads,
        distributed.edit_setup,
        distributed.edit_collectives,
        distributed.edit_launches,
        xla.edit_runtime_calls,
        xla.edit_helpers,
        xla.edit_steps,
        xla.edit_collectives,
    ),
)
_NOTES: tuple[Callable[[Program], Notes], ...] = (
    metrics.collected_metrics,
    metrics.reported_metrics,
    metrics.decisions,
    losses.summed_losses,
    losses.whole_batch_terms,
    losses.plain_backward_passes,
    data_notes.random_data,
    data_notes.hand_made_batches,
    data_notes.loaders,
    data_notes.batches_on_the_cpu,
    data_notes.fixed_batch_sizes,
    data_notes.hidden_states,
    data_notes.scaling_by_world_size,
    models.unreplicated_models,
    models.conditional_replication,
    models.late_initialisation,
    models.early_calls,
    models.wrapper_attributes,
    files.written_files,
    files.checkpoints,
    files.downloads,
    ranks.collectives_on_some_ranks,
    ranks.calls_before_spawn,
    leftovers.unportable_calls,
    leftovers.devices_and_tests,
    leftovers.environment_variables,
    leftovers.seeds_and_precision,
)
_FRAMEWORKS = (
    "accelerate.Accelerator",
    "lightning.",
    "lightning_fabric.",
    "pytorch_lightning.",
    "transformers.Trainer",
    "deepspeed.initialize",
    "horovod.",
    "ignite.engine.",
    "torch.distributed.fsdp.",
    "torch.distributed.pipelining.",
    "torch.distributed.rpc.",
    "torch.distributed.tensor.",
    "torch_xla.distributed.fsdp.",
    "torch_xla.distributed.spmd.",
)


@dataclasses.dataclass(frozen=True, order=True)
class Note:
    line: int
    message: str


def port(module: cst.Module, *, new_line_numbers: bool) -> tuple[cst.Module, list[Note]]:
    """Return the ported module and the notes on it, with the line numbers of the new text or of the old."""
    history = _History(module)
    if obstacle := _find_obstacle(history.program):
        return module, history.locate([obstacle], new_line_numbers=False)
    used_before = imports.used_imports(history.program)
    # An edit can make another one certain, and none undoes another. So a second run finds nothing to do.
    while any([history.apply(*group) for group in _EDITS]):  # noqa: C419
        pass
    if history.program.tree.module is not module:
        history.apply(lambda program, rewriter: imports.remove_unused(program, rewriter, used_before))
    program = history.program
    notes = [note for rule in _NOTES for note in rule(program)]
    return program.tree.module, history.locate([*history.notes, *notes], new_line_numbers=new_line_numbers)


def _find_obstacle(program: Program) -> tuple[cst.CSTNode, str] | None:
    for node, name in program.references.items():
        if name.startswith(_FRAMEWORKS):
            return node, messages.OTHER_FRAMEWORK.format(name=name)
    for variable, bindings in program.variables.bindings.items():
        if variable.name in ("devshim", "torch") and bindings[0].imported != variable.name:
            return bindings[0].target, messages.NAME_TAKEN.format(name=variable.name)
    return None


class _History:
    """The versions of a module, and which node took the place of which."""

    def __init__(self, module: cst.Module) -> None:
        self.program = Program(module)
        self.notes: list[tuple[cst.CSTNode, str]] = []
        self._trees = [self.program.tree]
        self._predecessors: dict[cst.CSTNode, cst.CSTNode] = {}

    def apply(self, *edits: Edit) -> bool:
        """Apply the edits, with the imports that they need. Return whether anything changed."""
        if not self._rewrite(*edits):
            return False
        self._rewrite(imports.add_missing)
        return True

    def locate(self, notes: list[tuple[cst.CSTNode, str]], *, new_line_numbers: bool) -> list[Note]:
        if not notes:
            return []
        tree = self._trees[-1 if new_line_numbers else 0]
        steps = self._predecessors
        if new_line_numbers:
            steps = {old: new for new, old in reversed(steps.items())}
        nodes = []
        for node, _ in notes:
            while node not in tree.start:
                node = steps.get(node) or next(other.parent[node] for other in self._trees if node in other.parent)
            nodes.append(node)
        return sorted({Note(line, message) for line, (_, message) in zip(line_numbers(tree, nodes), notes)})

    def _rewrite(self, *edits: Edit) -> bool:
        rewriter = Rewriter(self.program.tree)
        for edit in edits:
            edit(self.program, rewriter)
        if not rewriter.has_edits:
            return False
        self.program = Program(rewriter.apply())
        self.notes += rewriter.notes
        self._trees.append(self.program.tree)
        self._predecessors |= rewriter.predecessors
        return True
