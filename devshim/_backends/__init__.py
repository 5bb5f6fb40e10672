"""All that differs between devices. Nothing outside this package asks which backend it is on."""

from .eager import narrow_for_device
from .process_groups import has_default_group
from .protocol import (
    LOOPBACK_ADDRESS,
    REDUCE_FUNCTIONS,
    Backend,
    Communicator,
    GraphCounts,
    LaunchPlan,
    RankInfo,
    RendezvousInfo,
)
from .selection import (
    Selection,
    available_backends,
    describe_backends,
    external_xla_rank,
    get_backend,
    select_backend,
)
from .sharders import Sharder, make_sharder
from .torch_settings import TorchSettings, full_precision

__all__ = [
    "LOOPBACK_ADDRESS",
    "REDUCE_FUNCTIONS",
    "Backend",
    "Communicator",
    "GraphCounts",
    "LaunchPlan",
    "RankInfo",
    "RendezvousInfo",
    "Selection",
    "Sharder",
    "TorchSettings",
    "available_backends",
    "describe_backends",
    "external_xla_rank",
    "full_precision",
    "get_backend",
    "has_default_group",
    "make_sharder",
    "narrow_for_device",
    "select_backend",
]
