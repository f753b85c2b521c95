"""Turning doses on a grid into ones that have a density."""

from typing import NamedTuple

import torch
from torch import Tensor

from causal_ppl.frames.doses import Doses


class Spans(NamedTuple):
    """What each dose on offer stands for. A continuous one is drawn evenly from its bin."""

    place: Tensor  # of the dose whose span each one takes
    lower: Tensor
    width: Tensor
    size: Tensor  # in the data's units, or one for a level
    whole: Doses | None  # if only whole numbers were logged

    @classmethod
    def of(cls, doses: Doses | None, offered: Tensor) -> Spans:
        place = torch.arange(len(offered))
        if doses is None or doses.discrete:
            return cls(place, offered, 0 * offered, torch.ones_like(offered), None)
        # A later log could not tell a rare point mass from a density, so its neighbour serves.
        inner = (doses.upper > doses.lower).nonzero()[:, 0]
        center, scale = doses.feature.center, doses.feature.scale
        edges = torch.cat([doses.lower[inner], doses.upper[inner[-1:]]]) * scale + center
        if is_whole := bool((doses.values % 1 == 0).all()):
            edges = torch.cat([edges[:-1].round(decimals=6).ceil(), edges[-1:].floor() + 1]) - 0.5
            inner, edges = inner[edges.diff() > 0], edges.unique()
        nearest = (place[:, None] - inner).abs().argmin(1)
        lower, size = doses.encode(edges[nearest]), edges.diff()[nearest]
        return cls(inner[nearest], lower, size / scale, size, doses if is_whole else None)

    def dose(self, place: Tensor, lot: Tensor) -> Tensor:
        dose = self.lower.to(lot)[place] + lot * self.width.to(lot)[place]
        if self.whole is None:
            return dose
        return self.whole.encode(self.whole.decode(dose).round()).to(lot)
