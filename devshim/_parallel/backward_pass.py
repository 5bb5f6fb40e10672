"""One call of `backward` on several ranks. `BackwardPass.run` takes these steps:

1. Walk the loss's graph (`graph.py`), and read its terms (`_loss/`).
2. Agree with the other ranks, in one exchange, on the total denominators and the parameters (`agreement.py`).
3. Run autograd, with each term scaled by this rank's share (`shares.py`). The ranks' gradients then add up to the whole
   batch's.
4. Sum them, in buckets that start while autograd goes on (`reducer.py`). The buffers go along (`buffers.py`).
5. If a graph had custom functions or sparse gradients, sum what the walk could not foresee.
6. On a few steps, compare the weights (`replicas.py`).

Between passes, a `.grad` is the same on every rank, or it is *deferred*: after `sync=False`, the gradient is the sum of
the ranks' `.grad`. One that isn't deferred is set aside during the pass, and the new sum is added to it.
"""

import contextlib
import zlib
from typing import Any

import torch

from .._loss import MeanLoss
from .._ops.all_gather import sum_with_gradient
from .._ops.weights import Factor, Weight, drop_nans_if, scale_leaves
from .._runtime import Call, RankContext
from .._runtime.control.messages import AFTER_FAILED_BACKWARD
from .._runtime.current_batch import current_batches
from .._utils.step_hooks import call_before_steps
from .agreement import Agreement, RankSummary, agree
from .batch_norm import find_unsynchronized_layer
from .buffers import BufferSync
from .graph import Graph
from .reducer import GradientReducer, sum_sparse
from .registry import Leaves, Registry, Tensors, indices_in, mask_of, union_of
from .replicas import Replicas, check_before_step, compare_gradients
from .shares import Contribution, choose_weight, contribution_of, shares_of_totals, take_latest_batch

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
        # The garbage collector may drop a model from the registry after this rank has named it to the others.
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

    def run(self) -> None:
        context, registry = self._context, self._registry
        agreement = self._agree()
        reached = self._parameters_in(agreement.reached)
        # A custom function may run a backward pass of its own, and so reach any parameter.
        candidates = reached if agreement.is_predictable else self._leaves.all_replicated() | reached
        self._check_parameters(agreement, reached, candidates)
        contribution = contribution_of(context, self._op, self._weight, agreement)
        dense = reached if agreement.dense == agreement.reached else self._parameters_in(agreement.dense)
        reducer = GradientReducer(context, dense if self._sync else {}, in_place=not self._deferred)

        old_grads = self._set_aside(candidates)
        try:
            with contextlib.ExitStack() as hooks:
                scale = self._scale_gradients(hooks, agreement, contribution, candidates)
                if agreement.can_overlap and reducer.can_start_early:
                    self._start_buckets_early(hooks, reducer)
                self._run_autograd(scale, agreement)
        except BaseException:
            self._recover(candidates, old_grads, reducer)
            raise

        self._finish_sums(reducer, agreement, contribution)
        if not agreement.is_predictable:
            reached = self._sum_the_rest(candidates, reducer.sums)
        registry.unreduced.difference_update(reached)
        for index, grad in reducer.sums.items():
            if index in reached:
                reached[index].grad = grad
        for index, old in old_grads.items():
            if self._sync or context.rank == 0 or index not in reached:  # In a sum to come, it must count once.
                candidates[index].grad = _add_gradients(old, candidates[index].grad)
        if self._sync:
            registry.deferred.clear()
            self._replicas.note_reduction(context, _NAME, reached)
        else:
            registry.deferred |= reached

    def _agree(self) -> Agreement:
        graph = self._graph
        details = [f"op={self._op!r}, sync={self._sync}, create_graph={self._creates_graph}", *self._batch.details]
        if graph.collectives:
            names = zlib.crc32(" ".join(sorted(graph.collectives.values())).encode())
            details.append(f"the loss depends on {len(graph.collectives)} gathers or synchronised layers ({names:x})")
        call = Call(_NAME, tuple(details))
        agreement = agree(self._context, call, self._summarize())
        if agreement.match is None:
            if self._means:
                self._means.read_divisors()
            agreement = agree(self._context, call, self._summarize(), has_values=True)
        return agreement

    def _summarize(self) -> RankSummary:
        graph, leaves = self._graph, self._leaves
        deferred = _gradients_of(self._registry.deferred)
        # Gradients with a graph are summed by a differentiable collective, with whatever else wasn't foreseen.
        dense = {} if self._creates_graph else leaves.dense | _dense_among(deferred)
        is_all_dense = len(leaves.dense) == len(leaves.replicated) and deferred.keys() <= dense.keys()
        unreduced = self._registry.unreduced & leaves.replicated.keys()
        reached = mask_of(leaves.replicated.keys() | self._deferred)
        is_idle = isinstance(self._weight, float) and self._weight == 0
        return RankSummary(
            weight=self._weight if isinstance(self._weight, float) else None,
            num_samples=self._batch.num_samples,
            loss=self._means.summary() if self._means else None,
            is_weighted_whole=self._means is None and graph.root is not None and not is_idle,
            reached=reached,
            dense=reached if len(dense) == reached.bit_count() else mask_of(dense),
            dense_bytes=sum([each.nbytes for each in dense.values()]),
            unreduced=mask_of([index for index in unreduced if leaves.replicated[index].grad is not None]),
            is_predictable=is_all_dense and not (self._creates_graph or graph.has_custom_functions),
            has_ddp_or_fsdp=leaves.has_ddp_or_fsdp,
            # An unseen DDP wrapper does no harm if it finishes first: the ranks' averages add up to the same sum.
            can_overlap=self._registry.maybe_in_ddp.isdisjoint(leaves.replicated),
            graph_signature=graph.signature() if graph.has_custom_functions else None,
            sharded_models=frozenset([model.number for model in self._sharded_models]),
            buffers_signature=self._buffers.signature(),
            learning_rates=self._replicas.learning_rates(read_devices=self._is_check_step),
            refusal=self._refusal,
        )

    def _parameters_in(self, mask: int) -> Tensors:
        own = self._leaves.replicated
        return {index: own[index] if index in own else self._registry.require(index) for index in indices_in(mask)}

    def _check_parameters(self, agreement: Agreement, reached: Tensors, candidates: Tensors) -> None:
        call_before_steps(check_before_step)  # The program may never have called `replicate`.
        self._registry.refuse_renormalized(reached)
        if agreement.unreduced:
            compare_gradients(self._context, _NAME, self._parameters_in(agreement.unreduced))
        self._registry.unreplicated.update({id(leaf): leaf for leaf in self._leaves.local})
        if not candidates and not self._leaves.has_ddp_or_fsdp:
            self._replicas.watch_for_updates_by_hand(self._leaves.local)

    def _set_aside(self, parameters: Tensors) -> Tensors:
        """Take and return the gradients that are the same on every rank already."""
        old_grads = {}
        for index, parameter in parameters.items():
            if parameter.grad is not None and index not in self._registry.deferred:
                may_be_overwritten = index in self._registry.maybe_in_ddp  # It may be a view of DDP's own bucket.
                old_grads[index] = parameter.grad.clone() if may_be_overwritten else parameter.grad
                parameter.grad = None
        self._registry.watch(parameters)
        return old_grads

    def _scale_gradients(
        self, hooks: contextlib.ExitStack, agreement: Agreement, contribution: Contribution, candidates: Tensors
    ) -> Factor:
        """Set the hooks that give this rank's gradients their weight. Return what to multiply the loss by."""
        context, graph, means = self._context, self._graph, self._means
        scale = contribution.share
        if agreement.match and (means or agreement.match.totals):
            parts = [means.denominator(total) if means else 0.0 for total in agreement.match.totals]
            shares = shares_of_totals(context, parts, agreement)
            if means:
                scale = means.apply(hooks, agreement.match, shares, float(scale))
        sharded = []
        for model in self._sharded_models:
            if model.number in agreement.sharded_models:
                sharded += hooks.enter_context(model.around_backward(graph))
        counts = contribution.counts
        if counts is not True and graph.collectives:  # Through these, the others' gradients reach this rank's leaves.
            drop_nans_if(hooks, counts is False or ~counts, graph.nodes_above_collectives())
        elif counts is not True:
            factor = counts if isinstance(counts, torch.Tensor) else 0.0
            scale_leaves(hooks, factor, (*graph.leaves.values(), *candidates.values(), *sharded))
        if not agreement.has_ddp_or_fsdp:
            return scale
        # DDP and FSDP divide by the number of ranks. Every other gradient has to be divided here.
        scale_leaves(hooks, 1 / context.world_size, (*self._leaves.local, *candidates.values()))
        return scale * context.world_size

    def _start_buckets_early(self, hooks: contextlib.ExitStack, reducer: GradientReducer) -> None:
        """A bucket waits for the graph's own collectives, so that all ranks start everything in one order."""
        expected, computed = self._leaves.dense, self._registry.unreduced
        collectives = set(self._graph.collectives)

        def is_ready(indices: list[int]) -> bool:
            return not collectives and all(index in computed for index in indices if index in expected)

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

    def _recover(self, parameters: Tensors, old_grads: Tensors, reducer: GradientReducer) -> None:
        """If the user catches the error, the ranks must not carry on as if the step had been whole."""
        reducer.give_up()
        self._registry.unreduced.difference_update(parameters)
        for index, parameter in parameters.items():
            if index not in self._registry.deferred:
                parameter.grad = old_grads.get(index)
            elif index in reducer.sums:
                parameter.grad = reducer.sums[index] if self._context.rank == 0 else None
        self._context.channel.details_for_next_call += (AFTER_FAILED_BACKWARD,)
        self._context.channel.before_next_call.append(reducer.release_other_ranks)

    def _finish_sums(self, reducer: GradientReducer, agreement: Agreement, contribution: Contribution) -> None:
        reducer.start_while()
        # A rank with weight 0 may have NaN in its buffers by now, so that doesn't wait for `sync`.
        may_have_idle_ranks = agreement.contributors is not None or agreement.total_weight is None
        if self._is_check_step or (agreement.have_buffers and (self._sync or may_have_idle_ranks)):
            flats = self._buffers.pack(_NAME, agreement, contribution, self._is_check_step)
            self._buffers.unpack(reducer.finish(flats))
        else:
            reducer.finish()

    def _sum_the_rest(self, candidates: Tensors, sums: Tensors) -> Tensors:
        """Add to `sums` what is still in a `.grad`. Return the parameters that did get a gradient on some rank."""
        context = self._context
        grads = _gradients_of(candidates)
        computed = (self._registry.unreduced & candidates.keys()) | self._deferred
        masks = (mask_of(computed), mask_of(grads), mask_of(_dense_among(grads)))
        given, left, dense = context.channel.all_reduce(Call(_NAME), masks, lambda all_: [*map(union_of, zip(*all_))])
        reached = self._parameters_in(given | left)
        if not self._sync:
            return reached
        if self._creates_graph and left:
            own = [grads[i].to_dense() if i in grads else torch.zeros_like(reached[i]) for i in reached]
            rest = dict(zip(reached, sum_with_gradient(context, "backward(create_graph=True)", own)))
        else:
            reducer = GradientReducer(context, self._parameters_in(dense))
            reducer.finish()
            rest = reducer.sums
            rest |= {i: sum_sparse(context, _NAME, reached[i], grads.get(i)) for i in indices_in(left & ~dense)}
        sums |= {index: _add_gradients(sums[index], grad) if index in sums else grad for index, grad in rest.items()}
        return reached


def _gradients_of(parameters: Tensors) -> Tensors:
    return {index: parameter.grad for index, parameter in parameters.items() if parameter.grad is not None}


def _dense_among(grads: Tensors) -> Tensors:
    return {index: grad for index, grad in grads.items() if not grad.is_sparse}


def _add_gradients(first: torch.Tensor, second: torch.Tensor | None) -> torch.Tensor:
    """Add as autograd adds to `.grad`: in place into `first` where possible."""
    if second is None:
        return first
    if first.is_sparse and not second.is_sparse:
        return second + first
    if first.requires_grad or second.requires_grad:
        return first + second
    return first.add_(second)


def _is_real_cpu_scalar(loss: torch.Tensor) -> bool:
    return type(loss) is torch.Tensor and loss.is_cpu and loss.ndim == 0 and loss.is_floating_point()
