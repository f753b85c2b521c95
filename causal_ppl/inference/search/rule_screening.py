"""Proposing rules: every one-factor extension of many parents, scored against the residual."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from causal_ppl.frames.anonymity import MIN_GROUP, between
from causal_ppl.frames.features import TREATED
from causal_ppl.frames.log import Inputs
from causal_ppl.inference.search.rule_prior import BIT
from causal_ppl.models.factors import ABOVE, BELOW, FALL, LINE, RISE, Factor, Rule, make_rule
from causal_ppl.models.likelihood import Likelihood
from causal_ppl.models.rules import USUAL_SCALE, Rules

KNOTS = 15  # for screening; thresholds are then moved to any gap in the data
RIDGE = USUAL_SCALE**-2

Bags = tuple[Tensor, Tensor]  # each column's rows in the order of their bins, and where bins start


class _Table:
    """Columns of one kind, binned, with the value of every candidate factor in every bin."""

    def __init__(self, columns: list[int], values: list[np.ndarray], knots: list[np.ndarray]):
        self.columns, self.knots = columns, knots
        count = max(map(len, knots))
        self.kinds = (ABOVE, BELOW) if count == 1 else (ABOVE, BELOW, RISE, FALL, LINE)
        self.bins = count + 1
        shapes = np.zeros((len(columns), len(self.kinds), count, self.bins), dtype=np.float32)
        codes = self.codes(values)
        for position, (value, cuts) in enumerate(zip(values, knots, strict=True)):
            size = np.bincount(codes[position], minlength=self.bins)
            middle = np.bincount(codes[position], value, self.bins) / np.maximum(size, 1)
            offset = middle - cuts[:, None]
            forms = [
                offset > 0,
                offset <= 0,
                offset.clip(0),
                (-offset).clip(0),
                middle + 0 * offset,
            ]
            shapes[position, :, : len(cuts)] = np.stack(forms[: len(self.kinds)])
        self.shapes = torch.from_numpy(shapes).flatten(1, 2)
        self.bags = self.bagged(codes)

    def codes(self, values: Sequence[np.ndarray]) -> list[np.ndarray]:
        pairs = zip(self.knots, values, strict=True)
        return [np.searchsorted(cuts, value).astype(np.uint8) for cuts, value in pairs]

    def bagged(self, codes: list[np.ndarray]) -> Bags:
        rows = np.concatenate([own.argsort(kind="stable") for own in codes])
        sizes = np.concatenate([np.bincount(own, minlength=self.bins) for own in codes])
        return torch.from_numpy(rows), torch.from_numpy(sizes.cumsum() - sizes)

    def sums(self, moments: Tensor, inputs: Inputs | None) -> Tensor:
        """The moments' totals in each bin: of these inputs, or of the rows that made the table."""
        bags = self.bags
        if inputs is not None:
            bags = self.bagged(self.codes([_values(inputs, column) for column in self.columns]))
        rows, starts = (part.to(moments.device) for part in bags)
        return torch.nn.functional.embedding_bag(rows, moments, starts, mode="sum")

    def gains(self, sums: Tensor, centred: Tensor) -> tuple[Tensor, Tensor]:
        """The best gain and its knot by (column, kind, parent)."""
        shapes = self.shapes.to(sums.device)
        gradient, mass = sums.view(len(self.columns), self.bins, -1).chunk(2, -1)
        overlap = shapes @ mass
        share = overlap * (centred / (mass[0].sum(0) + RIDGE))
        along = (shapes @ gradient).sub_(share * gradient[0].sum(0))
        norm = (shapes.square() @ mass).sub_(share * overlap).clamp_(min=0).add_(RIDGE)
        gain = along.square_().div_(2 * norm)
        best = gain.view(len(self.columns), len(self.kinds), self.bins - 1, -1).max(2)
        return best.values, best.indices

    def factor(self, position: int, kind: int, knot: int) -> Factor:
        cuts, form = self.knots[position], self.kinds[kind]
        value = 0.0 if form == LINE else float(cuts[min(knot, len(cuts) - 1)])
        return Factor(self.columns[position], form, value)


class Screen:
    """Histograms of the searchable columns, which score all extensions of a parent at once."""

    def __init__(self, likelihood: Likelihood, columns: Sequence[int]) -> None:
        self.likelihood = likelihood
        self.inputs = inputs = next(likelihood.blocks())[1]  # enough to place knots
        treated = (inputs.action[:, 0] > 0).cpu().numpy()
        values = {column: _values(inputs, column) for column in columns if column != TREATED}
        # Controls have no dose and no candidate, so knots on those come from treated rows.
        found = {c: _knots(value if c >= 0 else value[treated]) for c, value in values.items()}
        self.knots = {column: cuts for column, cuts in found.items() if len(cuts)}
        self.tables = [
            _Table(group, [values[c] for c in group], [self.knots[c] for c in group])
            for flags in (True, False)
            if (group := [c for c, cuts in self.knots.items() if (len(cuts) == 1) == flags])
        ]
        self._sorted: dict[int, tuple[Tensor, Tensor]] = {}

    def extensions(
        self,
        parents: Sequence[Rule],
        in_model: Sequence[bool],
        score: Tensor,
        information: Tensor,
        count: int,
        rng: np.random.Generator,
    ) -> list[tuple[Rule, Factor]]:
        """About the `count` most promising extensions, with Gumbel noise on their ranks."""
        features = Rules(rules=parents).features
        depth = np.array([len(parent) for parent in parents])
        found = []
        for table, gain, knot in self._gains(features, in_model, score, information):
            rank = (gain - 2 * BIT * depth + rng.gumbel(size=gain.shape)).ravel()
            for flat in np.argpartition(-rank, min(count, len(rank) - 1))[:count]:
                found.append((rank[flat], table, np.unravel_index(flat, gain.shape), knot))
        found.sort(key=lambda item: -item[0])
        chosen, taken = [], dict.fromkeys(self.knots, 0)
        for _, table, (position, kind, parent), knot in found:
            factor = table.factor(position, kind, int(knot[position, kind, parent]))
            taken[factor.column] += 1
            chosen.append((taken[factor.column] > count // 4, parents[parent], factor))
        # One strong column must not crowd out the others.
        return [item[1:] for item in sorted(chosen, key=lambda item: item[0])[:count]]

    def best_gains(self, parent: Tensor, score: Tensor, information: Tensor) -> dict[int, float]:
        """For each column, the most that one factor on it gains when it multiplies `parent`.

        The rows must be few enough to be cached.
        """
        return {
            column: float(best)
            for table, gain, _ in self._gains(lambda _: parent[None], [True], score, information)
            for column, best in zip(table.columns, gain.max((1, 2)), strict=True)
        }

    def _gains(
        self,
        parents: Callable[[Inputs], Tensor],
        in_model: Sequence[bool],
        score: Tensor,
        information: Tensor,
    ) -> Iterator[tuple[_Table, np.ndarray, np.ndarray]]:
        """Each table with its `gains`. `parents` gives values shaped (parents, rows)."""
        totals = [score.new_zeros((), dtype=torch.float32)] * len(self.tables)
        for rows, inputs in self.likelihood.blocks():
            values = parents(inputs).float().T.contiguous()
            first, second = (part[rows, None].float() for part in (score, information))
            moments = torch.cat([values * first, values**2 * second], 1)
            other = None if self.likelihood.is_cached else inputs
            totals = [s + t.sums(moments, other) for s, t in zip(totals, self.tables, strict=True)]
        for table, sums in zip(self.tables, totals, strict=True):
            gain, knot = table.gains(sums, sums.new_tensor(in_model))
            yield table, gain.cpu().numpy(), knot.cpu().numpy()

    def _ordered(self, column: int) -> tuple[Tensor, Tensor]:
        if column in self._sorted:
            return self._sorted[column]
        parts = [inputs.columns((column,))[:, 0].double() for _, inputs in self.likelihood.blocks()]
        values, order = torch.cat(parts).sort(stable=True)
        if self.likelihood.is_cached:
            self._sorted[column] = values, order
        return values, order

    def move_thresholds(
        self,
        weights: dict[Rule, float],
        score: Tensor,
        information: Tensor,
        rng: np.random.Generator,
    ) -> dict[Rule, float]:
        """Redraw each threshold from its conditional posterior over all gaps in the data."""
        uses = [
            (rule, factor)
            for rule in weights
            for factor in rule
            if factor.is_test and len(self.knots.get(factor.column, ())) > 1
        ]
        if not uses:
            return weights
        cuts = list(dict.fromkeys((factor.column, factor.knot) for _, factor in uses))
        rests = Rules(rules=[tuple(f for f in rule if f != factor) for rule, factor in uses])
        mixing = np.zeros((len(cuts), len(uses)))
        for use, (rule, factor) in enumerate(uses):
            sign = 1 if factor.kind == ABOVE else -1
            mixing[cuts.index((factor.column, factor.knot)), use] = sign * weights[rule]
        # Two cuts on one column must not both move to explain the same rows.
        places = [*{cuts[i][0]: i for i in rng.permutation(len(cuts))}.values()]
        blocks = (rests.features(inputs) for _, inputs in self.likelihood.blocks())
        jumps = [block.new_tensor(mixing[places]) @ block for block in blocks]
        moved = {}
        for turn, place in enumerate(places):
            column, knot = cuts[place]
            values, order = self._ordered(column)
            jump = torch.cat([block[turn] for block in jumps]).double()
            half = (information * jump**2 / 2)[order]
            gain_above = (score * jump)[order] + torch.where(values > knot, half, -half)
            loss = gain_above.cumsum(0)[:-1].masked_fill_(values[1:] == values[:-1], torch.inf)
            loss[: MIN_GROUP - 1] = loss[len(loss) - MIN_GROUP + 1 :] = torch.inf
            if loss.min().isfinite():
                chances = (loss.min() - loss).exp_().cumsum(0)
                gap = int(torch.searchsorted(chances, chances[-1] * rng.random()))
                moved[column, knot] = float(between(*values[gap : gap + 2].tolist()))
        result: dict[Rule, float] = {}
        for rule, weight in weights.items():
            new = make_rule(
                f._replace(knot=moved.get((f.column, f.knot), f.knot)) if f.is_test else f
                for f in rule
            )
            result[new] = result.get(new, 0.0) + weight
        return result


def _values(inputs: Inputs, column: int) -> np.ndarray:
    return inputs.columns((column,))[:, 0].double().cpu().numpy()


def _knots(values: np.ndarray) -> np.ndarray:
    """Midpoints between distinct values, near even quantiles."""
    levels, counts = np.unique(values, return_counts=True)
    common = np.minimum(counts[1:], counts[:-1]) >= MIN_GROUP
    gaps = np.where(common, (levels[1:] + levels[:-1]) / 2, between(levels[:-1], levels[1:]))
    if len(gaps) <= KNOTS:
        return gaps
    shares = (np.arange(KNOTS) + 0.5) / KNOTS
    below = counts.cumsum()[:-1]
    picked = np.unique(np.searchsorted(below, shares * len(values)).clip(max=len(gaps) - 1))
    if len(picked) < KNOTS // 2:  # mostly one value: spread the knots over the others
        picked = np.union1d(picked, np.linspace(0, len(gaps) - 1, KNOTS // 2).astype(int))
    return gaps[picked]
