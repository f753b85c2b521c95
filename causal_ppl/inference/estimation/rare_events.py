"""The error that a sample hides when an outcome nearly always has one value."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from causal_ppl.models.families import Family

# The rule of three: rows with no event rule out, at 95%, only rates that would have given three.
UNSEEN_EVENTS = 3.0


@dataclass(frozen=True)
class RareEvents:
    """An event is a departure from a value that at least half of the rows have."""

    occurred: Tensor  # (rows, outcomes)
    size: Tensor  # of a typical event; zero for an outcome with no such value

    @classmethod
    def of(cls, y: Tensor, families: Sequence[Family]) -> RareEvents:
        y = torch.stack([f.known_part(own) for f, own in zip(families, y.T, strict=False)], 1)
        departure = y - y.median(0).values
        occurred = departure != 0
        size = (departure.square().sum(0) / occurred.sum(0)).sqrt()
        # With no event at all, only the outcome's range says how large one could be.
        unknown = size.new_tensor([family.bounds[1] - family.bounds[0] for family in families])
        size = size.where(occurred.any(0), unknown)
        return cls(occurred.double(), size.where(2 * occurred.sum(0) <= len(y), 0.0))

    def error(self, weight: Tensor) -> Tensor:
        """For each outcome, the error to add to a sum of residuals with these weights.

        It is that of a few more events, and fades as the weighted rate nears one half, where the
        sample's own variance can be trusted.
        """
        weight = weight.abs()
        if not weight.any():
            return torch.zeros_like(self.size)
        skew = (1 - 2 * weight @ self.occurred / weight.sum()).abs()
        return UNSEEN_EVENTS**0.5 * skew * self.size * (weight @ weight) / weight.sum()
