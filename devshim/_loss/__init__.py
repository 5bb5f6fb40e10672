"""Reads the means in a loss, so that `backward` can make each one the whole batch's. Nothing here communicates.

Say that a rank has the mean `s / n`, of its own sum and count. The whole batch's is `sum(s) / sum(n)`, so the ranks'
gradients add up to one device's if each is first scaled by its *share*, `n / sum(n)`. A loss may hold several means,
each with a share of its own. Whatever can't be read gets the rank's share of the samples.

1. `terms.py` splits the graph into terms, and finds each one's `n`. `nodes.py` knows the single operators.
2. `MeanLoss.summary` describes the terms for the other ranks.
3. `denominators.py` matches all ranks' terms and adds up their `n`, or refuses a loss for which no shares are right.
4. `MeanLoss.apply` scales each term's gradient.
"""

from .denominators import LossSummary, Match, NeedsValues, Refused, match_terms
from .mean_loss import MeanLoss
from .terms import LossHistory

__all__ = ["LossHistory", "LossSummary", "Match", "MeanLoss", "NeedsValues", "Refused", "match_terms"]
