"""Sorts the leaves of a loss's graph by who reduces their gradients."""

from typing import Any

import torch
from torch import nn

from .._runtime import RankContext
from .._utils import compat
from .._utils.tensors import is_sharded
from .graph import Graph
from .names import describe_parameter
from .registry import Registry
from .torch_wrappers import ddp_parameter_ids


class Leaves:
    """The tensors that one backward pass may give a gradient."""

    def __init__(self, graph: Graph, registry: Registry) -> None:
        self.replicated: dict[int, torch.Tensor] = {}  # The parameters whose gradients devshim reduces, by index.
        self.nodes: dict[int, Any] = {}  # For those that are known to get a dense one, the node that sets it.
        self.local: list[torch.Tensor] = []  # Nobody reduces these, such as an input that needs a gradient.
        self.has_ddp_or_fsdp = False  # Whether DDP or FSDP may average some gradients of this pass.

        wrapped_ids = ddp_parameter_ids() | compat.fsdp2_parameter_ids()
        for leaf, node, index in zip(graph.leaves, graph.leaf_nodes, registry.indices_of(graph.leaves)):
            if id(leaf) in wrapped_ids:
                self.has_ddp_or_fsdp = True
            elif index is not None:
                self.replicated[index] = leaf
                if id(leaf) not in graph.sparse_leaf_ids:
                    self.nodes[index] = node
            elif isinstance(leaf, nn.Parameter) and is_sharded(leaf):
                self.has_ddp_or_fsdp = True
            else:
                self.local.append(leaf)
        if graph.has_custom_functions:  # One of them may reach parameters that the graph doesn't show.
            self.has_ddp_or_fsdp = self.has_ddp_or_fsdp or bool(wrapped_ids)
            for index, parameter in registry.parameters().items():
                if parameter.requires_grad and id(parameter) not in wrapped_ids:
                    self.replicated.setdefault(index, parameter)
        # Whether `nodes` holds exactly the replicated parameters that will get a gradient.
        self.is_predictable = len(self.nodes) == len(self.replicated) and not graph.has_custom_functions

    def warn_about_unreplicated(self, context: RankContext) -> None:
        parameters = [leaf for leaf in self.local if isinstance(leaf, nn.Parameter)]
        if parameters and context.will_warn("drift"):
            others = f" and {len(parameters) - 1} more" if len(parameters) > 1 else ""
            context.warn_once(
                "drift",
                f"The loss depends on {describe_parameter(parameters[0])}{others}, which never went through "
                "devshim.replicate(). Such a gradient is not reduced, so training it would make the ranks drift apart. "
                "Pass the module or the parameter to replicate(), or freeze it with requires_grad_(False).",
            )
