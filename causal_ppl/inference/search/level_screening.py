"""Which groupings of the rows, or cells of several, a residual still depends on."""

import math
from collections.abc import Iterator, Sequence
from itertools import combinations, islice
from typing import NamedTuple

import numpy as np
import torch
from scipy import special
from torch import Tensor

from causal_ppl.frames.covariates import FLAGGED_LEVELS
from causal_ppl.frames.log import MOST_TRAITS, Log, action_columns
from causal_ppl.models.levels import Levels, cell_of
from causal_ppl.models.program import Program

FALSE_ALARMS = 0.01  # for each kind of term; one costs time, but a shrunk table costs no accuracy
MOST_CELL_TERMS, MOST_CELLS = 300, 1_000_000
SHORT_CODE = 32  # the most values of a whole number that forms cells
# Of the variation in treatment, the share inside clusters from which they are compared within.
VARIES_INSIDE = 0.15


class Term(NamedTuple):
    """Intercepts for the cells of some groupings; if `gated`, for treated rows alone.

    With no groupings they are for the log's own clusters, whether or not a fit saw them.
    """

    groupings: tuple[int, ...]
    gated: bool = False

    @classmethod
    def all_in(cls, program: Program, log: Log) -> list[Term]:
        def groupings(table: Levels) -> tuple[int, ...]:
            return tuple(len(log.groupings) + place for place in table.settings["places"])

        return [cls(groupings(t), node.reads_action) for node, t in program.tables.items()]

    def sizes(self, log: Log) -> tuple[int, ...]:
        if not self.groupings:
            return (int(self.codes(log).max()) + 1,)
        return tuple(log.level_counts[place] for place in self.groupings)

    def name(self, log: Log) -> str:
        places = self.groupings or cluster_terms(log)[0].groupings
        return " and ".join(log.groupings[place].name for place in places)

    def is_flagged(self, log: Log) -> bool:
        """Whether each of its levels has a flag among the covariates."""
        grouping = log.groupings[self.groupings[0]]
        is_short = grouping.size - 1 <= min(len(grouping.common), FLAGGED_LEVELS)
        return grouping.part == "label" and is_short

    def codes(self, log: Log) -> np.ndarray:
        if not self.groupings and log.cluster is not None:
            return log.cluster.cpu().numpy() + 1
        return cell_of([log.level_codes[place] for place in self.groupings], self.sizes(log))


class Between(NamedTuple):
    """The share of a quantity's variance that lies between levels, beyond chance."""

    share: float
    sd: float
    p_value: float

    @classmethod
    def of(cls, codes: np.ndarray, values: np.ndarray) -> Between:
        """From products of different rows in a level, which unequal noise does not inflate."""
        values = values - values.mean()
        squares = values * values
        counts, sums, second, fourth = (
            np.bincount(codes, part)[1:] for part in (None, values, squares, squares * squares)
        )
        weight = (counts > 1) / counts.clip(1)
        variance = 2 * weight**2 @ (second**2 - fourth)
        if not variance > 1e-20 * squares.sum() ** 2:
            return cls(0.0, 0.0, 1.0)
        excess, scale = weight @ (sums**2 - second), squares.mean() * (counts - 1).clip(0).sum()
        df = max(2 * (weight @ (second * (1 - weight))) ** 2 / variance, 1.0)
        p_value = special.chdtrc(df, max(df + excess * (2 * df / variance) ** 0.5, 0))
        return cls(excess / scale, variance**0.5 / scale, float(p_value))


def single_terms(log: Log, declared_only: bool = False) -> list[Term]:
    return [
        Term((place,))
        for place, grouping in enumerate(log.groupings)
        if grouping.part != "cluster" and (grouping.is_declared or not declared_only)
    ]


def cluster_terms(log: Log) -> list[Term]:
    """The fitted clusters, as a grouping that a program can read."""
    return [Term((place,)) for place, g in enumerate(log.groupings) if g.part == "cluster"]


def _cell_terms(log: Log) -> Iterator[Term]:
    short = [
        place
        for place, g in enumerate(log.groupings)
        if g.is_declared or (g.part == "number" and g.size <= SHORT_CODE)
    ]
    short.sort(key=lambda place: not log.groupings[place].is_declared)
    for order in (2, 3):
        # By their last member, so that a cut keeps all cells of the first groupings.
        for last, place in enumerate(short):
            for others in combinations(short[:last], order - 1):
                term = Term((*others, place))
                if math.prod(term.sizes(log)) <= min(4 * len(log), MOST_CELLS):
                    yield term


def clustered(terms: Sequence[Term], log: Log, values: Tensor) -> list[Term]:
    """The terms by which the values clearly differ, the clearest first."""
    array = values.cpu().numpy()
    chances = {term: Between.of(term.codes(log), array).p_value for term in terms}
    found = [term for term in terms if chances[term] < FALSE_ALARMS / len(terms)]
    # Many labels may each be too weak to stand out, and still matter together (Stouffer's test).
    labels = set(single_terms(log, declared_only=True))
    rest = [term for term in terms if term in labels and term not in found]
    total = -special.ndtri(np.clip([chances[term] for term in rest], 1e-9, 0.999)).sum()
    if rest and special.ndtr(-total / len(rest) ** 0.5) < FALSE_ALARMS / len(rest):
        found += rest
    return sorted(found, key=chances.__getitem__)


def called_for(log: Log, score: Tensor, known: Sequence[Term], first: bool) -> list[Term]:
    """The simplest kind of new term that the scores call for; at `first`, only declared labels."""

    def new(terms: Sequence[Term], values: Tensor = score) -> list[Term]:
        return clustered([term for term in terms if term not in known], log, values)

    singles = single_terms(log, declared_only=first)
    if (found := new(singles)) or first:
        return found
    # Cells that share a grouping would all answer to one of them, so they come one at a time.
    found = new([*islice(_cell_terms(log), MOST_CELL_TERMS)])[:1]
    if found or log.treated.all() or not log.treated.any():
        return found
    contrast = log.treated.double() - log.treated.double().mean()
    found = new([term._replace(gated=True) for term in singles], score * contrast)
    return [*found, *(t for term in found if (t := term._replace(gated=False)) not in known)]


def action_summaries(log: Log) -> Tensor:
    """The parts of the action that a level may push; shaped (parts, rows)."""
    options = torch.cat([log.options[:, :2], log.options[:, 2:][:, -MOST_TRAITS:]], 1).double()
    parts = action_columns(options, log.option, log.dose).T
    return parts[parts.amax(1) > parts.amin(1)]


def confounds_within(log: Log) -> bool:
    """Whether the action differs between clusters beyond chance, and also varies inside them."""
    if log.cluster is None:
        return False
    codes = log.cluster.cpu().numpy() + 1
    tests = (Between.of(codes, part.cpu().numpy()) for part in action_summaries(log))
    return any(test.p_value < 0.05 and test.share < 1 - VARIES_INSIDE for test in tests)
