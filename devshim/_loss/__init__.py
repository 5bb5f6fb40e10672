"""Reads the means in a loss, so that `backward` can make each one the whole batch's. Nothing here communicates."""

from .denominators import LossSummary, Match, NeedsValues, Refused, match_terms
from .mean_loss import MeanLoss
from .terms import LossHistory

__all__ = ["LossHistory", "LossSummary", "Match", "MeanLoss", "NeedsValues", "Refused", "match_terms"]
