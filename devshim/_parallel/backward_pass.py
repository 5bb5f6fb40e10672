"""One call of `backward` on several ranks.

1. The rank walks the loss's graph, and reads its terms.
2. The ranks *agree*: one exchange of *offers* gives each total denominator, and which parameters get a gradient.
3. Autograd runs, with each term scaled by this rank's share. So the sum of the ranks' gradients is the whole batch's.
4. The gradients are summed, in buckets that start while autograd goes on.

Between passes, a `.grad` is the same on every rank, or it is *deferred*: after `sync=False`, the gradient is the sum of
the ranks' `.grad`. Any other is set aside during the pass, and the new sum is added to it.
"""

import contextlib
import zlib
from typing import Any

import torch

from .._loss import MeanLoss
from .._ops.all_gather import sum_with_gradient
from .._ops.scaling import Factor, drop_nans_if, scale_leaves
from .._ops.weights import Weight
from .._runtime import Call, RankContext
from .._runtime.control.messages import AFTER_FAILED_BACKWARD
from .._runtime.current_batch import current_batches
from .agreement import Agreement, Offer, agree
from .batch_norm import find_unsynchronized_layer
from .buffers import BufferSync
from .graph import Graph, Leaves
from .reducer import GradientReducer
from .registry import Registry, indices_in, mask_of, union_of
from .replicas import Replicas, compare_gradients
from .shares import Contribution, choose_weight, contribution_of, shares_of_totals, take_latest_batch
from .sparse import add_gradients, sum_sparse

Tensors = dict[int, torch.Tensor]  # By the index of a replicated parameter.

_NAME = "backward()"
_GATHERED_SUM = (
    'With "sum", every rank would add its gradient of a term over gathered values, which covers the whole batch '
    'already. Leave out "sum". If each rank does sum other rows, call '
    "devshim.backward(loss * devshim.world_size(), weight=1)."
)


class BackwardPass:
    """The arguments are those of `backward`, checked. The caller holds the channel's lock."""

    def __init__(
        self, context: RankContext, loss: torch.Tensor, op: str | None, weight: Weight, sync: bool, kwargs: Any
    ) -> None:
        self._context = context
        self._registry = context.state(Registry)
        self._replicas = context.state(Replicas)
        # The garbage collector may drop a model from the registry after this rank has offered it.
        self._sharded_models = sorted(self._registry.sharded.values())
        self._loss = loss
        self._op = op or "mean"
        self._sync = sync
        self._kwargs = kwargs
        self._creates_graph = bool(kwargs.get("create_graph"))
        self._graph = graph = Graph(loss, kwargs.get("inputs"))
        self._leaves = Leaves(graph, self._registry)
        self._batch = take_latest_batch(context)
        self._weight = choose_weight(context, self._op, weight, self._batch)
        can_read = op is None and weight is None and loss.numel() == 1
        self._means = self._read_loss() if can_read and graph.root is not None else None
        self._is_check_step = sync and self._replicas.is_next_a_check()
        self._buffers = BufferSync(context, self._registry.modules_with_buffers())
        self._whole: Tensors = {}  # The old gradients that are set aside.
        self._deferred = {index for index, each in self._registry.deferred.items() if each.grad is not None}

        self._refusal = find_unsynchronized_layer(graph, self._registry)
        if self._op == "sum":
            if graph.has_gathers and self._read_loss().counts_a_gathered_term():
                self._refusal = _GATHERED_SUM
        elif weight is None and self._batch.doubt and (self._means is None or self._means.needs_num_samples()):
            self._refusal = self._batch.doubt

    def _read_loss(self) -> MeanLoss:
        graph = self._graph
        return MeanLoss(self._context, graph.root, len(graph.nodes), graph.has_gathers, self._batch.info)

    def _agree(self) -> Agreement:
        context, graph, leaves, registry = self._context, self._graph, self._leaves, self._registry
        details = [f"op={self._op!r}, sync={self._sync}, create_graph={self._creates_graph}", *self._batch.details]
        if graph.collectives:
            names = zlib.crc32(" ".join(sorted(graph.collectives.values())).encode())
            details.append(f"the loss depends on {len(graph.collectives)} gathers or synchronised layers ({names:x})")
        deferred: dict[int, Any] = {index: registry.deferred[index].grad for index in self._deferred}
        dense = {index: leaves.replicated[index] for index in leaves.nodes}
        dense |= {index: grad for index, grad in deferred.items() if not grad.is_sparse}
        unreduced = registry.unreduced & leaves.replicated.keys()
        is_idle = isinstance(self._weight, float) and self._weight == 0
        offer = Offer(
            weight=self._weight if isinstance(self._weight, float) else None,
            num_samples=self._batch.num_samples,
            loss=self._means.summary() if self._means else None,
            is_weighted_whole=self._means is None and graph.root is not None and not is_idle,
            reached=mask_of(leaves.replicated.keys() | deferred.keys()),
            dense=0 if self._creates_graph else mask_of(dense),
            dense_bytes=sum([each.nbytes for each in dense.values()]) * (not self._creates_graph),
            unreduced=mask_of([index for index in unreduced if leaves.replicated[index].grad is not None]),
            is_predictable=leaves.is_predictable and not self._creates_graph and deferred.keys() <= dense.keys(),
            can_overlap=not leaves.has_ddp_or_fsdp,
            graph_signature=graph.signature() if graph.has_custom_functions else None,
            sharded_models=frozenset([model.number for model in self._sharded_models]),
            buffers_signature=self._buffers.signature(),
            learning_rates=self._replicas.learning_rates(read_devices=self._is_check_step),
            refusal=self._refusal,
        )
        call = Call(_NAME, tuple(details))
        agreement = agree(context, call, offer)
        if agreement.match is None:
            if self._means:
                self._means.read_divisors()
                offer = offer._replace(loss=self._means.summary())
            agreement = agree(context, call, offer, has_values=True)
        return agreement

    def run(self) -> None:
        context, registry = self._context, self._registry
        agreement = self._agree()
        own = self._leaves.replicated
        parameters = {i: own[i] if i in own else registry.require(i) for i in indices_in(agreement.reached)}
        registry.refuse_renormalized(parameters)
        if agreement.unreduced:
            compare_gradients(context, _NAME, {index: parameters[index] for index in indices_in(agreement.unreduced)})
        self._replicas.note_unreplicated(self._leaves.local)
        contribution = contribution_of(context, self._op, self._weight, agreement)
        dense = parameters if agreement.dense == agreement.reached else _select(parameters, agreement.dense)
        reducer = GradientReducer(
            context,
            dense if self._sync else {},
            takes_gradients=not agreement.is_predictable,
            keeps_gradients_whole=bool(self._deferred),
        )

        parameters = parameters | self._leaves.hidden
        self._set_aside(parameters)
        try:
            with contextlib.ExitStack() as hooks:
                scale = self._scale_gradients(hooks, agreement, contribution)
                if agreement.can_overlap and reducer.can_start_early:
                    self._start_buckets_early(hooks, reducer)
                self._run_autograd(scale, agreement)
        except BaseException:
            self._recover(parameters, reducer)
            raise

        reducer.start_while()
        # A rank with weight 0 may have NaN in its buffers by now, so that doesn't wait for `sync`.
        may_have_idle_ranks = agreement.contributors is not None or agreement.total_weight is None
        buffers_are_due = self._is_check_step or (agreement.have_buffers and (self._sync or may_have_idle_ranks))
        buffers = self._buffers.pack(_NAME, agreement, contribution, self._is_check_step) if buffers_are_due else []
        buffer_sums = reducer.finish(buffers)
        if buffers_are_due:
            self._buffers.unpack(buffer_sums)
        sums = reducer.results
        if not agreement.is_predictable:
            parameters, sums = self._find_the_rest(parameters, sums)
        registry.unreduced.difference_update(parameters)
        if self._sync:
            self._store(parameters, sums)
        else:
            self._defer(parameters)

    def _set_aside(self, parameters: Tensors) -> None:
        deferred = self._registry.deferred
        for index, parameter in parameters.items():
            if parameter.grad is not None and index not in deferred:
                self._whole[index] = parameter.grad
                parameter.grad = None
        self._registry.watch(parameters)

    def _scale_gradients(self, hooks: contextlib.ExitStack, agreement: Agreement, contribution: Contribution) -> Factor:
        """Set the hooks that give this rank's gradients their weight. Return what to multiply the loss by."""
        context, graph, leaves = self._context, self._graph, self._leaves
        scale = contribution.share
        if agreement.match and (self._means or agreement.match.totals):
            means = self._means
            parts = [means.denominator(total) if means else 0.0 for total in agreement.match.totals]
            shares = shares_of_totals(context, parts, agreement)
            if means:
                scale = means.apply(hooks, agreement.match, shares, float(scale))
        sharded = []
        for model in self._sharded_models:
            if model.number in agreement.sharded_models:
                sharded += hooks.enter_context(model.around_backward(self._loss))
        counts = contribution.counts
        if counts is not True and graph.collectives:  # Through these, the others' gradients reach this rank's leaves.
            drop_nans_if(hooks, counts is False or ~counts, graph.nodes_above_collectives())
        elif counts is not True:
            factor = counts if isinstance(counts, torch.Tensor) else 0.0
            scale_leaves(hooks, factor, (*graph.leaves.values(), *leaves.hidden.values(), *sharded))
        if not leaves.has_ddp_or_fsdp:
            return scale
        # DDP and FSDP divide by the number of ranks. Every other gradient has to be divided here.
        scale_leaves(
            hooks, 1 / context.world_size, (*leaves.local, *leaves.replicated.values(), *leaves.hidden.values())
        )
        return scale * context.world_size

    def _start_buckets_early(self, hooks: contextlib.ExitStack, reducer: GradientReducer) -> None:
        """A bucket waits for the graph's own collectives, so that all ranks start everything in one order."""
        nodes, computed = self._leaves.nodes, self._registry.unreduced
        collectives = set(self._graph.collectives)

        def is_ready(indices: list[int]) -> bool:
            return not collectives and all(index in computed for index in indices if index in nodes)

        for node in collectives:
            hooks.enter_context(node.register_hook(lambda *_, node=node: collectives.discard(node)))
        # A few looks for each bucket are enough. Between nodes, autograd has let go of the finished gradients.
        for node in self._graph.nodes[:: max(len(self._graph.nodes) // (8 * len(reducer.waiting)), 1)]:
            hooks.enter_context(node.register_prehook(lambda _: reducer.start_while(is_ready)))

    def _run_autograd(self, scale: Factor, agreement: Agreement) -> None:
        loss, kwargs = self._loss, self._kwargs
        if not loss.requires_grad:
            # A rank with no samples of some kind may have a constant for its loss, as long as another has a graph.
            if not agreement.reached and agreement.is_predictable and agreement.contributors != []:
                raise RuntimeError(
                    "The loss does not require grad. Compute it outside torch.no_grad(), from trainable parameters."
                )
            return
        if isinstance(scale, float) and not kwargs and _is_real_cpu_scalar(loss):
            # This saves two operators, which show in a small step.
            kwargs = {"gradient": torch.full_like(loss, scale)}
        else:
            with torch.enable_grad():  # `loss.backward()` works under `no_grad` too.
                loss = loss * (scale.to(loss.device, loss.dtype) if isinstance(scale, torch.Tensor) else scale)
        lock = self._context.channel.lock
        lock.is_held_for_backward = True
        try:
            loss.backward(**kwargs)
        finally:
            lock.is_held_for_backward = False
            current_batches(self._context).forget_mixing()

    def _recover(self, parameters: Tensors, reducer: GradientReducer) -> None:
        """If the user catches the error, the ranks must not carry on as if the step had been whole."""
        reducer.give_up()
        self._registry.unreduced.difference_update(parameters)
        for index, parameter in parameters.items():
            if index not in self._registry.deferred:
                parameter.grad = self._whole.get(index)
            elif index in reducer.results:
                parameter.grad = reducer.results[index] if self._context.rank == 0 else None
        self._context.channel.details_for_next_call += (AFTER_FAILED_BACKWARD,)
        self._context.channel.before_next_call.append(reducer.release_other_ranks)

    def _find_the_rest(self, parameters: Tensors, sums: Tensors) -> tuple[Tensors, Tensors]:
        """Learn which parameters did get a gradient. Sum what the graph didn't show, or what isn't plain and dense."""
        context, registry = self._context, self._registry
        grads = {index: parameter.grad for index, parameter in parameters.items() if parameter.grad is not None}
        masks = (
            mask_of((registry.unreduced & parameters.keys()) | self._deferred),
            mask_of(grads),
            mask_of([index for index, grad in grads.items() if not grad.is_sparse]),
        )
        given, left, dense = context.channel.all_reduce(Call(_NAME), masks, lambda all_: [*map(union_of, zip(*all_))])
        reached = {index: registry.require(index) for index in indices_in(given | left)}
        self._set_aside({index: reached[index] for index in reached.keys() - parameters.keys()})
        for index in parameters.keys() - reached.keys():  # A custom function may have given no gradient after all.
            parameters[index].grad = self._whole.pop(index, None)
        if not self._sync:
            return reached, {}
        if self._creates_graph and left:
            own = [grads[i].to_dense() if i in grads else torch.zeros_like(reached[i]) for i in reached]
            rest = dict(zip(reached, sum_with_gradient(context, "backward(create_graph=True)", own)))
        else:
            reducer = GradientReducer(context, _select(reached, dense))
            reducer.finish()
            rest = reducer.results
            rest |= {i: sum_sparse(context, _NAME, reached[i], grads.get(i)) for i in indices_in(left & ~dense)}
        sums = sums | {index: add_gradients(sums.get(index), grad) for index, grad in rest.items()}
        for index, parameter in reached.items():
            parameter.grad = sums.get(index)
        return reached, sums

    def _store(self, parameters: Tensors, sums: Tensors) -> None:
        for index, old in self._whole.items():
            parameters[index].grad = add_gradients(old, sums[index]) if index in sums else old
        self._registry.deferred.clear()
        self._replicas.note_reduction(self._context, _NAME, parameters)

    def _defer(self, parameters: Tensors) -> None:
        if self._context.rank == 0:  # The old gradient counts once in the sum to come.
            for index, old in self._whole.items():
                new = parameters[index].grad
                parameters[index].grad = old if new is None else add_gradients(old, new)
        self._registry.deferred |= parameters


def _select(parameters: Tensors, mask: int) -> Tensors:
    return {index: parameters[index] for index in indices_in(mask)}


def _is_real_cpu_scalar(loss: torch.Tensor) -> bool:
    return type(loss) is torch.Tensor and loss.is_cpu and loss.ndim == 0 and loss.is_floating_point()
