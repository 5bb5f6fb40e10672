"""Notes on models that would not be the same on every rank."""

import libcst as cst

from .. import messages
from ..analysis import models
from ..analysis.batches import DataFlow
from ..analysis.program import Program
from ..analysis.syntax import argument, method_name, receiver
from .note import Notes, quoted

# These families of torchvision and timm have no batch normalisation.


def unreplicated_models(program: Program) -> Notes:
    placed = program.analysis(models.placed_models)
    for call in program.tree.all(cst.Call):
        name = program.callee(call)
        is_optimizer = name.startswith("torch.optim.") and "lr_scheduler" not in name and "swa_utils" not in name
        parameters = argument(call, 0, "params") if is_optimizer else None
        for trained in _trained_by(program, parameters) if parameters else ():
            if not any(models.identities(program, owner) & placed for owner in _owners(trained)):
                yield call, messages.NOT_REPLICATED.format(name=quoted(trained))


def conditional_replication(program: Program) -> Notes:
    """Find `if args.cuda: replicate(model)`, which leaves CPU ranks out."""
    tree = program.tree
    calls = program.calls("devshim.replicate")
    for call in calls:
        branch = tree.parent.get(tree.block_of(call))
        model = models.identities(program, call)
        if not isinstance(branch, cst.If) or branch.orelse or any(tree.contains(branch, made) for made in model):
            continue
        if not any(model & models.identities(program, other) for other in calls if not tree.contains(branch, other)):
            yield call, messages.CONDITIONAL_REPLICATE


def late_initialisation(program: Program) -> Notes:
    tree = program.tree
    changes: list[tuple[cst.CSTNode, cst.BaseExpression]] = [
        (call, receiver(call)) for call in program.method_calls("apply", "reset_parameters", "resize_token_embeddings")
    ]
    for call in tree.all(cst.Call):
        if program.callee(call).startswith("torch.nn.init.") and call.args:
            changes.append((call, call.args[0].value))
    for assign in tree.all(cst.Assign):
        target = assign.targets[0].target
        if isinstance(target, cst.Attribute | cst.Subscript) and program.callee(assign.value).startswith("torch.nn."):
            changes.append((assign, target.value))
    for change, changed in changes:
        for owner in _owners(changed):
            model = models.identities(program, owner)
            placements = [
                tree.end[call]
                for call in program.calls("devshim.replicate")
                if tree.scope[call] is tree.scope[change] and model & models.identities(program, call)
            ]
            if program.callee(owner) == "devshim.replicate" or (placements and max(placements) <= tree.start[change]):
                yield change, messages.CHANGED_AFTER_REPLICATE.format(name=quoted(owner))
                break


def early_calls(program: Program) -> Notes:
    """Find a model that is tried on a batch while it is still on the CPU, as notebooks do."""
    tree = program.tree
    placements = program.calls("devshim.replicate")
    if not placements or not program.calls("devshim.loader"):
        return
    last_start = max(tree.start[placement] for placement in placements)
    for call in tree.all(cst.Call):
        if tree.start[call] > last_start or not isinstance(call.func, cst.Name) or program.callee(call):
            continue
        model = models.identities(program, call.func)
        own = [other for other in placements if model & models.identities(program, other)]
        is_early = own and all(tree.scope[o] is tree.scope[call] and tree.end[call] <= tree.start[o] for o in own)
        if is_early and any(program.analysis(DataFlow).is_per_rank(arg.value) for arg in call.args):
            yield call, messages.CALLED_BEFORE_REPLICATE.format(name=quoted(call.func))


def wrapper_attributes(program: Program) -> Notes:
    for attribute in program.tree.all(cst.Attribute):
        if attribute.attr.value in ("module", "no_sync") and attribute not in program.variables.targets:
            is_own = program.variables.bindings_of(attribute)
            if not is_own and models.identities(program, attribute.value) & program.analysis(models.placed_models):
                yield attribute, messages.WRAPPER_ATTRIBUTE.format(name=attribute.attr.value)


def _trained_by(program: Program, parameters: cst.BaseExpression) -> list[cst.BaseExpression]:
    """Return the models whose parameters an optimizer is given, and the loose parameters in its list."""
    tree = program.tree
    trained = []
    for origin in program.origins(parameters):
        calls = tree.within(origin, cst.Call)
        trained += [receiver(call) for call in calls if method_name(call) in ("parameters", "named_parameters")]
        for element in tree.within(origin, cst.Element):
            if program.comes_from(element.value, "torch.nn.Parameter"):
                trained.append(element.value)
    return trained


def _owners(node: cst.BaseExpression) -> list[cst.BaseExpression]:
    """Return `model.head.weight`, `model.head` and `model` for the first."""
    return [node, *_owners(node.value)] if isinstance(node, cst.Attribute | cst.Subscript) else [node]
