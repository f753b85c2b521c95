"""Proposing rules: every one-factor extension of many parents, scored against the residual."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from causal_ppl.frames.anonymity import MIN_GROUP, between
from causal_ppl.frames.features import TREATED
from causal_ppl.frames.log import Inputs
from causal_ppl.models.rules import ABOVE, BELOW, FALL, LINE, RISE, Factor, Rule, Rules, make_rule

KNOTS = 15
EDGE_ROWS = 3
RIDGE = 4.0  # the precision of a rule's usual prior, whose scale is 0.5


class _Table:
    """Columns of one kind, binned, with the value of every candidate factor in every bin."""

    def __init__(self, columns: list[int], values: list[np.ndarray], knots: list[np.ndarray]):
        self.columns, self.knots = columns, knots
        count = max(map(len, knots))
        self.kinds = (ABOVE, BELOW) if count == 1 else (ABOVE, BELOW, RISE, FALL, LINE)
        self.bins = count + 1
        shapes = np.zeros((len(columns), len(self.kinds), count, self.bins), dtype=np.float32)
        orders, sizes = [], []
        for position, (value, cuts) in enumerate(zip(values, knots, strict=True)):
            codes = np.searchsorted(cuts, value).astype(np.uint8)
            size = np.bincount(codes, minlength=self.bins)
            middle = np.bincount(codes, value, self.bins) / np.maximum(size, 1)
            offset = middle - cuts[:, None]
            forms = [
                offset > 0,
                offset <= 0,
                offset.clip(0),
                (-offset).clip(0),
                middle + 0 * offset,
            ]
            shapes[position, :, : len(cuts)] = np.stack(forms[: len(self.kinds)])
            orders.append(np.argsort(codes, kind="stable"))
            sizes.append(size)
        self.shapes = torch.from_numpy(shapes).flatten(1, 2)
        self.rows = torch.from_numpy(np.concatenate(orders))
        self.starts = torch.from_numpy(np.concatenate([[0], np.concatenate(sizes).cumsum()[:-1]]))

    def gains(self, moments: Tensor, centred: Tensor) -> tuple[Tensor, Tensor]:
        """The best gain and its knot by (column, kind, parent)."""
        rows, starts, shapes = (t.to(moments.device) for t in (self.rows, self.starts, self.shapes))
        sums = torch.nn.functional.embedding_bag(rows, moments, starts, mode="sum")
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

    def __init__(self, inputs: Inputs, columns: Sequence[int]) -> None:
        self.inputs = inputs
        treated = (inputs.action[:, 0] > 0).cpu().numpy()
        values = {
            c: inputs.columns((c,))[:, 0].double().cpu().numpy() for c in columns if c != TREATED
        }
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
        features = Rules(rules=parents).features(self.inputs)
        depth = np.array([len(parent) for parent in parents])
        found = []
        for table, gain, knot in self._gains(features, in_model, score, information):
            rank = (gain - 1.5 * depth + rng.gumbel(size=gain.shape)).ravel()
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
        """For each column, the most that one factor on it gains when it multiplies `parent`."""
        return {
            column: float(best)
            for table, gain, _ in self._gains(parent[None], [True], score, information)
            for column, best in zip(table.columns, gain.max((1, 2)), strict=True)
        }

    def _gains(
        self, parents: Tensor, in_model: Sequence[bool], score: Tensor, information: Tensor
    ) -> Iterator[tuple[_Table, np.ndarray, np.ndarray]]:
        """Each table with its `gains`, for the values of parents shaped (parents, rows)."""
        values = parents.float().T.contiguous()
        weighted = [values * score.float()[:, None], values**2 * information.float()[:, None]]
        moments = torch.cat(weighted, 1)
        for table in self.tables:
            gain, knot = table.gains(moments, moments.new_tensor(in_model))
            yield table, gain.cpu().numpy(), knot.cpu().numpy()

    def _ordered(self, column: int) -> tuple[Tensor, Tensor]:
        if column not in self._sorted:
            values, order = self.inputs.columns((column,))[:, 0].double().sort(stable=True)
            self._sorted[column] = values, order
        return self._sorted[column]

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
        features = rests.features(self.inputs)
        jumps = torch.from_numpy(mixing).to(features) @ features
        moved = {}
        # Two cuts on one column must not both move to explain the same rows.
        for place in {cuts[i][0]: i for i in rng.permutation(len(cuts))}.values():
            column, knot = cuts[place]
            values, order = self._ordered(column)
            jump = jumps[place].double()
            half = (information * jump**2 / 2)[order]
            gain_above = (score * jump)[order] + torch.where(values > knot, half, -half)
            loss = gain_above.cumsum(0)[:-1].masked_fill_(values[1:] == values[:-1], torch.inf)
            loss[: EDGE_ROWS - 1] = loss[len(loss) - EDGE_ROWS + 1 :] = torch.inf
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


def _knots(values: np.ndarray) -> np.ndarray:
    """Midpoints between distinct values, near even quantiles and further into the tails."""
    levels, counts = np.unique(values, return_counts=True)
    common = np.minimum(counts[1:], counts[:-1]) >= MIN_GROUP
    gaps = np.where(common, (levels[1:] + levels[:-1]) / 2, between(levels[:-1], levels[1:]))
    if len(gaps) <= KNOTS:
        return gaps
    shares = np.concatenate([[0.02], np.linspace(0.06, 0.94, KNOTS - 2), [0.98]])
    below = counts.cumsum()[:-1]
    picked = np.unique(np.searchsorted(below, shares * len(values)).clip(max=len(gaps) - 1))
    if len(picked) < KNOTS // 2:  # mostly one value: spread the knots over the others
        picked = np.union1d(picked, np.linspace(0, len(gaps) - 1, KNOTS // 2).astype(int))
    return gaps[picked]
