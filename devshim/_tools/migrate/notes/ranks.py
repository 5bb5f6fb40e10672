"""Notes on calls that are made by too few ranks, or before there are any."""

import libcst as cst

from .. import messages
from ..analysis import batches
from ..analysis.program import Program
from ..analysis.ranks import is_inside_context, runs_on_some_ranks
from .note import Notes

_COLLECTIVE = ("reduce", "gather", "broadcast", "barrier", "replicate", "backward", "save", "load", "main_first")
_NEED_A_RANK = {"device": "device", "replicate": "model", "loader": "loader", "to_device": "device"}


def collectives_on_some_ranks(program: Program) -> Notes:
    needs: list[tuple[cst.CSTNode, str]] = [
        (call, program.callee(call)) for call in program.calls(*(f"devshim.{name}" for name in _COLLECTIVE))
    ]
    for loop in program.tree.all(cst.For):
        if loop in program.analysis(batches.batch_loops) and program.comes_from(loop.iter, "devshim.loader"):
            needs.append((loop.iter, "a pass over a loader"))
    for node, name in needs:
        if runs_on_some_ranks(program, node) and not is_inside_context(program, node, "devshim.solo"):
            yield node, messages.SOME_RANKS.format(name=name)


def calls_before_spawn(program: Program) -> Notes:
    tree = program.tree
    for spawn in program.calls("devshim.spawn"):
        for function, what in _NEED_A_RANK.items():
            for call in program.calls(f"devshim.{function}"):
                if tree.scope[call] in (tree.module, tree.scope[spawn]) and tree.start[call] < tree.start[spawn]:
                    yield call, messages.BEFORE_SPAWN.format(name=what)
