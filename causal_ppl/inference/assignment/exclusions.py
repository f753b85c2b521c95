"""Regions in which a rule, and not chance, set the treatment."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from causal_ppl.frames.anonymity import between
from causal_ppl.frames.features import Names
from causal_ppl.frames.log import Log
from causal_ppl.inference.ensemble.mixture import Mixture
from causal_ppl.models.factors import ABOVE, BELOW, Factor, Rule, make_rule, rule_text
from causal_ppl.models.rules import Rules

JUDGED_ROWS, LEAVES, LEAST_ROWS, MOST_COLUMNS = 50_000, 24, 20, 100
# A region's edge is sharp if this many rows of the missing arm lie just outside it, among a
# quarter as many rows as it holds. Under a smooth logit that takes a slope of about 15 per sd.
EDGE_ROWS, EDGE_SHARE = 12, 0.25
EDGE_RATE = 0.1  # and if they are at least this share of those rows, or half of their usual share


@dataclass(frozen=True)
class Exclusions:
    """Rules on the covariates and, as one more column after them, on the `score` of treatment."""

    never: tuple[Rule, ...]
    always: tuple[Rule, ...]
    score: Mixture | None

    @classmethod
    def learn(cls, log: Log, score: Mixture) -> Exclusions | None:
        """A tree on the columns gives rules in words; one with the score finds slanted ones."""
        log = log[:JUDGED_ROWS]
        if log.cluster is not None:  # rows that were assigned together are one piece of evidence
            keys = (2 * log.cluster + log.treated).cpu().numpy()
            log = log[torch.from_numpy(np.unique(keys, return_index=True)[1])]
        plain, scored = (cls((), (), own)._grown(log) for own in (None, score))
        covered = [int(found.certain(log).isfinite().sum()) for found in (plain, scored)]
        if not any(covered):
            return None
        return scored if covered[1] > 1.1 * covered[0] else plain

    def _columns(self, log: Log) -> Tensor:
        if self.score is None:
            return log.x
        chance = self.score.predict(replace(log, propensity=None).with_public_levels())
        return torch.column_stack([log.x, torch.logit(chance, eps=1e-12).to(log.x)])

    def _grown(self, log: Log) -> Exclusions:
        from sklearn.tree import DecisionTreeClassifier

        x, treated = self._columns(log).cpu().numpy(), log.treated.cpu().numpy()
        if not x.shape[1]:
            return self
        tree = DecisionTreeClassifier(
            criterion="entropy",
            max_leaf_nodes=LEAVES,
            min_samples_leaf=LEAST_ROWS,
            max_features=min(x.shape[1], MOST_COLUMNS),
            random_state=0,
        ).fit(x, treated)
        found: tuple[list[Rule], list[Rule]] = ([], [])
        for rule, arm in _pure_leaves(tree.tree_, x, 0, ()):
            rule = _shortest(rule, x, treated != arm)
            if rule not in found[arm] and _is_sharp(rule, x, treated != arm):
                found[arm].append(rule)
        return replace(self, never=tuple(found[0]), always=tuple(found[1]))

    def certain(self, log: Log) -> Tensor:
        """The chance of treatment where a rule makes it 0 or 1, and NaN elsewhere."""
        chance, x = torch.full_like(log.weight, torch.nan), self._columns(log)
        for arm, rules in enumerate((self.never, self.always)):
            if rules:
                chance[Rules(rules=rules).on_subject(x).any(0)] = arm
        return chance

    def describe(self, names: Names, parents: tuple[int, ...]) -> str:
        """`parents` are the columns that the score rests on."""
        sources = [*dict.fromkeys(repr(names[column].source) for column in parents)]
        if self.score is not None:
            sources += [repr(t.settings["name"]) for t in self.score.best.program.tables.values()]

        def text(rule: Rule) -> str:
            own = tuple(factor for factor in rule if factor.column < len(names.covariates))
            tests = [rule_text(own, names).removeprefix("if ")] if own else []
            for factor in (factor for factor in rule if factor not in own):
                side = "high" if factor.kind == ABOVE else "low"
                tests.append(f"a score of {', '.join(sources[:6])} is {side}")
            return " and ".join(tests)

        arms = (("nobody", self.never), ("everyone", self.always))
        return "; ".join(
            f"{who} was treated where {', or where '.join(dict.fromkeys(map(text, rules[:4])))}"
            for who, rules in arms
            if rules
        )


def _holds(rule: Rule, x: np.ndarray) -> np.ndarray:
    tests = [(x[:, f.column] > f.knot) == (f.kind == ABOVE) for f in rule]
    return np.logical_and.reduce([np.ones(len(x), dtype=bool), *tests])


def _pure_leaves(tree: Any, x: np.ndarray, node: int, path: Rule) -> Iterator[tuple[Rule, int]]:
    if tree.children_left[node] < 0:
        if tree.impurity[node] < 1e-12 and path:
            yield make_rule(path), int(tree.value[node].argmax())
        return
    column, values = int(tree.feature[node]), x[:, tree.feature[node]].astype(float)
    is_low = values <= tree.threshold[node]
    knot = float(between(values[is_low].max(), values[~is_low].min()))
    for child, kind in ((tree.children_left[node], BELOW), (tree.children_right[node], ABOVE)):
        yield from _pure_leaves(tree, x, child, (*path, Factor(column, kind, knot)))


def _shortest(rule: Rule, x: np.ndarray, is_other: np.ndarray) -> Rule:
    """Without the tests that keep out no row of the other arm."""
    for factor in rule:
        rest = tuple(other for other in rule if other != factor)
        rule = rule if is_other[_holds(rest, x)].any() else rest
    return rule


def _is_sharp(rule: Rule, x: np.ndarray, is_other: np.ndarray) -> bool:
    """A smooth propensity also has corners with one arm only, but the other arm fades out first."""
    inside = _holds(rule, x)
    count, rate = int(EDGE_SHARE * inside.sum()), min(EDGE_RATE, is_other.mean() / 2)
    for factor in rule:
        beyond = _holds(tuple(other for other in rule if other != factor), x) & ~inside
        distance = np.abs(x[beyond, factor.column] - factor.knot)
        nearest = is_other[beyond][distance.argsort(kind="stable")[:count]]
        if nearest.sum() >= max(EDGE_ROWS, rate * len(nearest)):
            return True
    return False
