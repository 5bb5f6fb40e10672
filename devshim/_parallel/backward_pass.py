"""One call of `backward` on several ranks.

Each rank scales its loss by its share of the total weight, so the sum of the ranks' gradients is the whole batch's.
The old gradients are set aside for the pass, and the reduced new ones are added to them afterwards.

The ranks *agree* by exchanging *offers*, which hold each one's weight and the parameters that it has gradients for.
They do so at one of three moments:

- **Before the pass**, if this rank can't know its share without asking, or if the pass itself communicates.
- **After it**, for a small model on the CPU, whose gradients then travel with the agreement.
- **During it** otherwise: the offer is sent first, and the all-reduces start once the answer has come.
"""

import contextlib
import functools
from typing import Any

import torch

from .._ops import staging
from .._ops.weights import Weight, check_weight
from .._runtime import Call, RankContext
from .._runtime.control.messages import AFTER_FAILED_BACKWARD
from .._runtime.current_batch import current_batches
from .._utils.errors import DevshimError
from .agreement import Offer
from .batch_weights import batch_details, default_weight
from .buffers import BufferSync
from .drift import DriftSchedule, check_for_drift, warn_about_learning_rates
from .gradient_buckets import Factor
from .gradient_store import GradientStore
from .graph import Graph
from .leaves import Leaves
from .optimizers import Optimizers
from .reducer import GradientReducer
from .registry import Registry, mask_of, union_of
from .sparse import scaled
from .summed_loss import GatheredSums
from .zero_weight import drop_nans, keep_only_if

_NAME = "backward()"


class BackwardPass:
    """The arguments are those of `backward`, checked. The caller holds the channel's lock."""

    def __init__(
        self, context: RankContext, loss: torch.Tensor, op: str, weight: Weight, sync: bool, kwargs: dict[str, Any]
    ) -> None:
        self._context = context
        self._registry = context.state(Registry)
        # The garbage collector may drop a model from the registry after this rank has offered it.
        self._sharded_models = sorted(self._registry.sharded.values())
        self._loss = loss
        self._op = op
        self._sync = sync
        self._kwargs = kwargs
        self._creates_graph = bool(kwargs.get("create_graph"))
        self._graph = Graph(loss, kwargs.get("inputs"))
        self._leaves = Leaves(self._graph, self._registry)
        self._leaves.warn_about_unreplicated(context)
        self._may_communicate = bool(self._graph.collectives) or self._graph.has_custom_functions

        self._weight, self._known_share = self._choose_weight(weight)
        self._store = GradientStore(context, self._registry)
        self._is_check_step = sync and context.state(DriftSchedule).is_next_a_check()
        self._buffers = BufferSync(context, self._registry.modules())
        self._reducer = GradientReducer(context, self._describe_call(), op, self._weight, self._offer(), self._find)
        self._reducer.take_deferred = self._store.take_deferred
        self._awaited = set(self._leaves.nodes)  # The parameters whose turn with the reducer is still to come.
        self._given: set[int] = set()  # Those that had a gradient when it came.
        self._reduced: dict[int, torch.Tensor] = {}  # Those that had one on any rank.

    def _choose_weight(self, weight: Weight) -> tuple[Factor, float | None]:
        """Return this rank's weight, and its share if that is known without asking the other ranks."""
        context = self._context
        fresh_sizes = current_batches(context).take_fresh_sizes()
        if isinstance(weight, torch.Tensor):
            must_know_if_zero = self._graph.collectives or self._leaves.has_ddp_or_fsdp or self._registry.sharded
            if must_know_if_zero or not staging.stays_on_device(context, weight):
                weight = check_weight(context.backend.download([weight])[0], self._op)
        if weight is not None:
            return weight, None
        if self._op == "sum":
            return 1.0, 1.0
        own, total = default_weight(context, fresh_sizes)
        return own, (own / total if own and total else None)

    def _describe_call(self) -> Call:
        details = [f"op={self._op!r}, sync={self._sync}, create_graph={self._creates_graph}"]
        if self._graph.collectives:
            details.append(f"the loss depends on {len(self._graph.collectives)} gathers or synchronised layers")
        return Call(_NAME, (*details, *batch_details(self._context)))

    def _offer(self) -> Offer:
        dense = {index: self._leaves.replicated[index] for index in self._leaves.nodes}
        deferred = self._store.deferred_gradients() if self._sync else {}
        dense |= {index: self._find(index) for index, grad in deferred.items() if not grad.is_sparse}
        is_gathered_sum = self._op == "sum" and "gather()" in self._graph.collectives
        return Offer(
            weight=self._weight if isinstance(self._weight, float) else None,
            applied_scale=self._known_share or 1.0,
            dense=mask_of(dense),
            dense_bytes=sum([parameter.nbytes for parameter in dense.values()]),
            sparse=mask_of([index for index, grad in deferred.items() if grad.is_sparse]),
            deferred=mask_of(deferred),
            needs_second_round=not self._leaves.is_predictable,
            forbids_overlap=self._leaves.has_ddp_or_fsdp or self._creates_graph,
            graph_signature=self._graph.signature() if self._may_communicate else None,
            sharded_models=frozenset([model.number for model in self._sharded_models]),
            buffers_signature=self._buffers.signature(),
            learning_rates=self._context.state(Optimizers).learning_rates(read_devices=self._is_check_step),
            summed_loss=float(self._loss.detach().sum()) if is_gathered_sum else None,
        )

    def _find(self, index: int) -> torch.Tensor:
        parameter = self._leaves.replicated[index] if index in self._leaves.replicated else self._registry.find(index)
        if parameter is None:
            raise DevshimError(
                "Another rank has a gradient for a replicated parameter that this rank has deleted. Keep the same "
                "models on every rank."
            )
        return parameter

    def run(self) -> None:
        try:
            self._run()
        finally:
            del self._reducer  # It refers back to this object, and the cycle would keep the gradients alive.

    def _run(self) -> None:
        self._store.set_aside(self._leaves.replicated)
        try:
            with contextlib.ExitStack() as hooks:
                scale = self._prepare(hooks)
                self._run_autograd(scale)
        except BaseException:
            self._store.restore(self._leaves.replicated)
            raise
        if self._sync:
            self._reduce()
        else:
            self._defer()

        context, agreement = self._context, self._reducer.agreement()
        # A rank with weight 0 may have NaN in its buffers by now, so that doesn't wait for `sync`.
        if self._is_check_step or (agreement.have_buffers and (self._sync or agreement.may_have_idle_ranks)):
            self._buffers.run(_NAME, agreement, self._weight, compare_checksums=self._is_check_step)
        warn_about_learning_rates(context, agreement)
        if agreement.is_one_sum is not None:
            context.state(GatheredSums).note(context, agreement.is_one_sum)
        if self._sync:
            context.state(DriftSchedule).num_reductions += 1
        if self._is_check_step:
            check_for_drift(context, _NAME, list(self._reduced.values()))

    def _prepare(self, hooks: contextlib.ExitStack) -> Factor:
        """Agree or start to, and set the hooks for the pass. Return what to multiply the loss by."""
        reducer = self._reducer
        if self._known_share is None or self._must_agree_first():
            scale = self._agree_first(hooks)
        else:
            scale = self._known_share
            if not (reducer.is_small and self._leaves.is_predictable and self._sync):
                reducer.send_offer()
        if self._sync and not (reducer.is_small or self._context.backend.is_lazy or self._creates_graph):
            reducer.expect(set(self._leaves.nodes))
            for index, node in self._leaves.nodes.items():
                hooks.callback(node.register_hook(functools.partial(self._give_gradient, index)).remove)
        return scale

    def _must_agree_first(self) -> bool:
        """Whether the pass may communicate, or gives gradients that the reducer couldn't correct afterwards."""
        # A custom function may run collectives. The buckets must then start at the same moments on every rank.
        communicates = self._may_communicate or self._leaves.has_ddp_or_fsdp or self._sharded_models
        return bool(communicates or self._leaves.local or self._creates_graph)

    def _agree_first(self, hooks: contextlib.ExitStack) -> Factor:
        reducer, graph = self._reducer, self._graph
        share = reducer.share()
        reducer.applied_scale = None
        is_idle = isinstance(self._weight, float) and self._weight == 0
        for model in self._sharded_models:
            if model.number in reducer.agreement().sharded_models:
                hooks.enter_context(model.around_backward(self._loss, is_idle and not graph.collectives))
        if is_idle and graph.collectives:
            hooks.enter_context(drop_nans(graph.nodes))
        elif is_idle or isinstance(self._weight, torch.Tensor):
            leaves = {id(leaf): leaf for leaf in (*graph.leaves, *self._leaves.replicated.values())}
            hooks.enter_context(keep_only_if(self._weight != 0, leaves.values()))
        if not self._leaves.has_ddp_or_fsdp:
            return share
        # DDP and FSDP divide by the number of ranks. Every other gradient has to be divided here.
        reducer.extra_factor = 1 / self._context.world_size
        for leaf in self._leaves.local:
            hooks.enter_context(leaf.register_hook(functools.partial(scaled, factor=reducer.extra_factor)))
        return share * self._context.world_size

    def _run_autograd(self, scale: Factor) -> None:
        loss = self._loss
        if not loss.requires_grad:
            self._accept_loss_without_graph()
            return
        kwargs = self._kwargs
        if isinstance(scale, float) and not kwargs and _is_real_cpu_scalar(loss):
            # This saves two operators, which show in a small step.
            kwargs = {"gradient": torch.full_like(loss, scale)}
        else:
            with torch.enable_grad():  # `loss.backward()` works under `no_grad` too.
                loss = loss * (scale.to(loss.device) if isinstance(scale, torch.Tensor) else scale)
        channel = self._context.channel
        channel.lock.is_held_for_backward = True
        try:
            loss.backward(**kwargs)
        except BaseException:
            # If the user catches this, the ranks must not carry on as if the step had been whole.
            channel.details_for_next_call = (AFTER_FAILED_BACKWARD,)
            if self._reducer.has_sent_offer and self._sync:
                channel.finish_earlier_call = self._reducer.abandon
            raise
        finally:
            channel.lock.is_held_for_backward = False

    def _accept_loss_without_graph(self) -> None:
        """A rank with no samples of some kind may have a constant for its loss, as long as another has a graph."""
        agreement = self._reducer.agreement()
        if not (agreement.dense or agreement.needs_second_round or agreement.first_contributor is None):
            raise RuntimeError(
                "The loss does not require grad. Compute it outside torch.no_grad(), from trainable parameters."
            )

    def _give_gradient(self, index: int, *_: object) -> None:
        """Hand a new dense gradient to the reducer. In autograd's hook, this may start an all-reduce."""
        if index not in self._awaited:  # A nested backward pass has been here. The second round takes the rest.
            return
        self._awaited.remove(index)
        parameter = self._leaves.replicated[index]
        grad = parameter.grad
        if grad is not None and grad.is_sparse:  # With a second round to come, it can stay sparse.
            grad = grad.to_dense() if self._leaves.is_predictable else None
        if grad is not None:
            parameter.grad = None
            self._given.add(index)
        self._reducer.add(index, grad, may_overwrite=self._graph.owns_its_memory(self._leaves.nodes[index]))

    def _reduce(self) -> None:
        reducer = self._reducer
        reducer.expect(set())
        for index in list(self._awaited):
            self._give_gradient(index)
        leftovers = self._store.take_new(self._leaves.replicated)
        results = reducer.finish_with_graph() if self._creates_graph else reducer.finish()
        agreement = reducer.agreement()
        more: dict[int, torch.Tensor] = {}
        if agreement.needs_second_round:
            given = self._context.channel.all_reduce(Call(_NAME), mask_of(self._given), union_of) | agreement.deferred
            # A custom function may have given no gradient after all, and `.grad` then stays None.
            results = {index: grad for index, grad in results.items() if given >> index & 1}
            more = self._reduce_leftovers(leftovers)
        self._store.restore(self._leaves.replicated)
        self._store.drop_taken()
        for index, grad in (*results.items(), *more.items()):
            self._reduced[index] = self._find(index)
            self._store.accumulate(self._reduced[index], grad)
        self._registry.deferred.clear()
        self._context.state(Optimizers).reduced_ids.update(map(id, self._reduced.values()))

    def _reduce_leftovers(self, grads: dict[int, torch.Tensor]) -> dict[int, torch.Tensor]:
        """Reduce the gradients that the graph didn't show, and the sparse ones."""
        factor = self._reducer.factor()
        offer = Offer.of_gradients(grads)
        reducer = GradientReducer(self._context, Call(_NAME), "sum", 1.0, offer, self._find)
        for index in list(grads):
            reducer.add(index, scaled(grads.pop(index), factor))
        return reducer.finish_with_graph() if self._creates_graph else reducer.finish()

    def _defer(self) -> None:
        grads = self._store.take_new(self._leaves.replicated)
        self._store.restore(self._leaves.replicated)
        factor = self._reducer.factor()
        for index in list(grads):
            self._store.defer(index, self._leaves.replicated[index], scaled(grads.pop(index), factor))


def _is_real_cpu_scalar(loss: torch.Tensor) -> bool:
    return type(loss) is torch.Tensor and loss.is_cpu and loss.ndim == 0 and loss.is_floating_point()
