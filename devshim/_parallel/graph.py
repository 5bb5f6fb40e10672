"""Reads a loss's autograd graph, to learn before the backward pass what it will do."""

import zlib
from typing import Any

import torch
from torch.autograd.graph import GradientEdge

from .._ops.all_gather import collective_name
from .._utils import compat

# These nodes compute a weight's gradient into new memory, which no other gradient shares.
_ALLOCATING_NODES = {"AddmmBackward0", "MmBackward0", "ConvolutionBackward0", "EmbeddingBackward0", "LinearBackward0"}
# These pass on a view or a copy of the gradient that they get.
_FORWARDING_NODES = {"TBackward0", "ToCopyBackward0"}
_EMBEDDING_NODES = {"EmbeddingBackward0", "EmbeddingBagBackward0"}
_COMPILED_NODE = "CompiledFunctionBackward"


class Graph:
    """What one backward pass will reach.

    Args:
        loss: Where the pass starts.
        inputs: The argument of that name to `Tensor.backward`, which limits the leaves that get a gradient.
    """

    def __init__(self, loss: torch.Tensor, inputs: Any = None) -> None:
        self.leaves: list[torch.Tensor] = []
        self.leaf_nodes: list[Any] = []  # For each leaf, the node that adds to its `.grad`.
        self.sparse_leaf_ids: set[int] = set()
        self.collectives: list[str] = []  # The calls whose backward pass communicates.
        # Such a function may give no gradient, or run a backward pass of its own, as reentrant checkpointing does.
        self.has_custom_functions = False
        self._parents: dict[Any, Any] = {}  # For each node, the one from which it was first reached.
        if loss.requires_grad:
            self._walk(loss.grad_fn or torch.autograd.graph.get_gradient_edge(loss).node)
        if inputs is not None:
            self._keep_only(inputs)

    @property
    def nodes(self) -> list[Any]:
        return list(self._parents)

    def _walk(self, root: Any) -> None:
        parents = self._parents
        parents[root] = None
        stack = [root]
        while stack:
            node = stack.pop()
            kind = type(node).__name__
            if kind == "AccumulateGrad":
                self._visit_leaf(node)
                continue
            if isinstance(node, torch.autograd.function.BackwardCFunction):
                self._visit_custom_function(node, kind)
            elif kind in _EMBEDDING_NODES and compat.saved_argument(node, "sparse"):
                self.sparse_leaf_ids.add(id(getattr(node.next_functions[0][0], "variable", None)))
            for child, _ in node.next_functions:
                if child is not None and child not in parents:
                    parents[child] = node
                    stack.append(child)

    def _visit_leaf(self, node: Any) -> None:
        leaf = node.variable
        if leaf.requires_grad:  # It may have been frozen since the forward pass.
            self.leaves.append(leaf)
            self.leaf_nodes.append(node)
            if leaf.layout is not torch.strided:
                self.sparse_leaf_ids.add(id(leaf))

    def _visit_custom_function(self, node: Any, kind: str) -> None:
        if name := collective_name(node):
            self.collectives.append(name)
        elif kind != _COMPILED_NODE:
            self.has_custom_functions = True

    def _keep_only(self, inputs: Any) -> None:
        if isinstance(inputs, torch.Tensor | GradientEdge):
            inputs = [inputs]
        listed = inputs.values() if isinstance(inputs, dict) else inputs
        wanted_ids = {id(each.node if isinstance(each, GradientEdge) else each) for each in listed}
        kept = [
            (leaf, node)
            for leaf, node in zip(self.leaves, self.leaf_nodes)
            if id(leaf) in wanted_ids or id(node) in wanted_ids
        ]
        self.leaves = [leaf for leaf, _ in kept]
        self.leaf_nodes = [node for _, node in kept]

    def owns_its_memory(self, leaf_node: Any) -> bool:
        """Whether this leaf's new gradient may be overwritten. Others can be views of one that is still needed."""
        node, parent = leaf_node, self._parents[leaf_node]
        while type(parent).__name__ in _FORWARDING_NODES:
            node, parent = parent, self._parents[parent]
        kind = type(parent).__name__
        is_added_term = kind == "AddmmBackward0" and parent.next_functions[0][0] is node
        return kind in _ALLOCATING_NODES and not is_added_term

    def signature(self) -> int:
        """Return a number that is equal for graphs of the same operators, which autograd runs in the same order."""
        return zlib.crc32(" ".join([type(node).__name__ for node in self._parents]).encode())
