"""Walks a loss's autograd graph, to learn before the backward pass what it will do."""

import zlib
from typing import Any

import torch
from torch.autograd.graph import GradientEdge

from .._loss.nodes import is_custom_function, operator_of
from .._ops.all_gather import is_collective, is_gather
from .._utils import compat

_EMBEDDINGS = ("Embedding", "EmbeddingBag")
_BATCH_NORMS = ("NativeBatchNorm", "CudnnBatchNorm", "MiopenBatchNorm", "NativeBatchNormLegit", "BatchNormWithUpdate")
_COMPILED = "CompiledFunctionBackward"
_plain_types: set[type] = set()  # The nodes that need no closer look, which is nearly all.


class Graph:
    """What one backward pass will reach.

    Args:
        loss: Where the pass starts.
        inputs: The argument of that name to `Tensor.backward`, which limits the leaves that get a gradient.
    """

    def __init__(self, loss: torch.Tensor, inputs: Any = None) -> None:
        self.root = loss.grad_fn or (torch.autograd.graph.get_gradient_edge(loss).node if loss.requires_grad else None)
        self.nodes: list[Any] = []
        self.leaves: dict[Any, torch.Tensor] = {}  # By the node that adds to each one's `.grad`.
        self.sparse_leaf_ids: set[int] = set()
        self.collectives: dict[Any, str] = {}  # The nodes that communicate, each with its call's name.
        self.batch_norms: list[Any] = []  # Those that are not synchronised, and TorchScript's, which may hide one.
        # Such a function may give no gradient, or run a backward pass of its own, as reentrant checkpointing does.
        self.has_custom_functions = False
        if self.root is not None:
            self._walk()
        if inputs is not None:
            self._keep_only(inputs)
        self.has_gathers = any(map(is_gather, self.collectives))

    def _walk(self) -> None:
        nodes = self.nodes
        seen = {None, self.root}
        nodes.append(self.root)
        for node in nodes:  # The list grows.
            for child, _ in node.next_functions:
                if child not in seen:
                    seen.add(child)
                    nodes.append(child)
        for node in [node for node in nodes if type(node) not in _plain_types]:
            if type(node).__name__ != "AccumulateGrad":
                self._visit(node)
            elif (leaf := node.variable).requires_grad:  # It may have been frozen since the forward pass.
                self.leaves[node] = leaf
                if leaf.layout is not torch.strided:
                    self.sparse_leaf_ids.add(id(leaf))

    def _visit(self, node: Any) -> None:
        operator = operator_of(node)
        if is_custom_function(node):
            if is_collective(node):
                self.collectives[node] = node.call_name
            elif operator != _COMPILED:
                self.has_custom_functions = True
        elif operator in _EMBEDDINGS:
            if compat.saved_argument(node, "sparse"):
                self.sparse_leaf_ids.add(id(getattr(node.next_functions[0][0], "variable", None)))
        elif operator in _BATCH_NORMS or operator == "CppFunction":
            self.batch_norms.append(node)
        else:
            _plain_types.add(type(node))

    def _keep_only(self, inputs: Any) -> None:
        if isinstance(inputs, torch.Tensor | GradientEdge):
            inputs = [inputs]
        listed = inputs.values() if isinstance(inputs, dict) else inputs
        wanted = {id(each.node if isinstance(each, GradientEdge) else each) for each in listed}
        self.leaves = {node: leaf for node, leaf in self.leaves.items() if id(leaf) in wanted or id(node) in wanted}

    def nodes_above_collectives(self) -> set[Any]:
        """Return the nodes that this rank's own loss reaches directly."""
        found = set()
        stack: list[Any] = [self.root]
        while stack:
            node = stack.pop()
            if node is not None and node not in found and node not in self.collectives:
                found.add(node)
                stack += [child for child, _ in node.next_functions]
        return found

    def signature(self) -> int:
        """Return a number that is equal for graphs of the same operators, which autograd runs in the same order."""
        return zlib.crc32(" ".join([type(node).__name__ for node in self.nodes]).encode())
