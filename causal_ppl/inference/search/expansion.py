"""The tree that A* searches: what can fill each kind of hole, and what that could gain.

    program   -> affine + <rules>, and once those are closed, <structure>
    <rules>   -> nothing | the rules of one more round of screening + <rules>
    <structure> -> each of the grammar's base models, with their own holes, + <rules>
    <shape>   -> a link, a slanted threshold or a kernel in place of the effect, + <rules>
    <wide>    -> wide networks for baseline and effect, + <rules>

Any program whose rules are closed has the holes <shape> and <wide>.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
from tqdm.auto import tqdm

from causal_ppl.inference.fitting.gauss_newton import Fit
from causal_ppl.inference.search import column_selection
from causal_ppl.inference.search.astar import MARGIN, Scored, search
from causal_ppl.inference.search.scoring import HOPELESS, Branch, Scorer, shape_of
from causal_ppl.inference.search.wide_networks import widened
from causal_ppl.models.likelihood import Likelihood
from causal_ppl.models.networks import Network
from causal_ppl.models.operators import Add, IfThenElse
from causal_ppl.models.primitive import Linear
from causal_ppl.models.program import Program
from causal_ppl.runtime import note

LEAST_GAIN = 1.0  # nats, below which a round of rules closes their hole
FAR_BEHIND = 10 * MARGIN  # nats; on few rows, a smaller gap may be luck
# Caps on work. The paper's grammar has no rounds of rules, and each of its expansions trains a
# dozen programs of several networks.
MAX_ROUNDS = 24
MAX_EXPANSIONS = {"default": 60, "paper": 5}

Hole = Literal["", "rules", "structure", "grammar", "shape", "wide"]


@dataclass(frozen=True)
class Node:
    """A trained program, and its next hole."""

    fit: Fit
    scorer: Scorer
    hole: Hole = ""
    partial: Program | None = None  # with the grammar's own holes, in which `fit` has networks
    rounds: int = 0
    hope: float = 0.0  # what the next round of rules may gain


@dataclass
class Tree:
    """Expands nodes. A base model that was met before is not trained again."""

    holes: tuple[Hole, ...]  # those that open once rules are closed
    everything: Likelihood  # all rows, for wide networks; programs are scored on a sample
    bar: tqdm | None = None
    skipped: frozenset[Branch] = frozenset()
    trained: dict[tuple, Fit] = field(default_factory=dict)
    best_scores: dict[Branch, float] = field(default_factory=dict)

    def roots(self, nodes: Iterable[Node]) -> list[Scored[Node]]:
        reached = (self._reached(node.fit, node.scorer, np.inf, node.rounds) for node in nodes)
        return [child for children in reached for child in children]

    def best_fits(self, roots: list[Node]) -> list[Fit]:
        """The best program that the search meets for each base model, best first."""
        cap = MAX_EXPANSIONS[roots[0].scorer.grammar.name]
        found = search(self.roots(roots), self.expand, cap, MARGIN)
        if found.capped:
            note("The search stopped at its cap on expansions; a better program may exist.")
        fits = {shape_of(s.node.fit.program.base_model): s.node.fit for s in found.complete[::-1]}
        return sorted(fits.values(), key=lambda fit: fit.score)

    def hopeless(self, rows: int) -> frozenset[Branch]:
        """The branches in which no program came near the best, in a search of this many rows."""
        limit = min(self.best_scores.values()) + max(HOPELESS * rows, FAR_BEHIND)
        return frozenset(own for own, score in self.best_scores.items() if score > limit)

    def expand(self, node: Node) -> Iterator[Scored[Node]]:
        if self.bar is not None:
            self.bar.update(0)  # only the clock moves, since nobody knows how many steps are left
        return getattr(self, f"_fill_{node.hole}")(node)

    def _reached(
        self, fit: Fit, scorer: Scorer, hope: float, rounds: int = 0
    ) -> Iterator[Scored[Node]]:
        """A new program, and its open rules, which may gain as much as `hope`."""
        self.trained.setdefault(shape_of(fit.program.base_model), fit)
        is_opening = scorer.reference is None and "structure" in self.holes
        # The paper's grammar has no opening program: that only chooses the columns.
        if not (is_opening and scorer.grammar.name == "paper"):
            yield Scored(Node(fit, scorer), fit.score, complete=True)
            best = self.best_scores.get(scorer.branch, np.inf)
            self.best_scores[scorer.branch] = min(best, fit.score)
        if scorer.grammar.has("terms") and hope >= LEAST_GAIN and rounds < MAX_ROUNDS:
            yield Scored(Node(fit, scorer, "rules", None, rounds, hope), fit.score - hope, False)
            return
        scorer = replace(scorer, reference=scorer.reference or fit)
        if is_opening:
            yield Scored(Node(fit, scorer, "structure"), -np.inf, False)
        if scorer.grammar.has("terms"):
            if "shape" in self.holes:
                yield Scored(Node(fit, scorer, "shape"), fit.score - scorer.effect_cost(fit), False)
            if "wide" in self.holes:  # costly, so it waits for all else
                yield Scored(
                    Node(fit, scorer, "wide"), np.nextafter(fit.score + MARGIN, -np.inf), False
                )

    def _fill_rules(self, node: Node) -> Iterator[Scored[Node]]:
        fit = node.scorer.with_more_rules(node.fit, node.rounds)
        gain = node.fit.score - fit.score
        # Gains fall from round to round, but unevenly, since each round proposes other rules.
        hope = max(gain, node.hope / 4 if np.isfinite(node.hope) else 0.0)
        return self._reached(fit if gain > 0 else node.fit, node.scorer, hope, node.rounds + 1)

    def _fill_structure(self, node: Node) -> Iterator[Scored[Node]]:
        scorer = node.scorer
        setting = replace(
            scorer.setting,
            screened=column_selection.predictors(node.fit, len(scorer.setting.covariates)),
        )
        for program in scorer.grammar.start(setting):
            branch = tuple(part.key for part in program.with_tables(()).nodes)
            if branch not in self.skipped:
                own = replace(scorer, setting=setting, branch=branch)
                yield from self._partial([program], own, None)

    def _fill_grammar(self, node: Node) -> Iterator[Scored[Node]]:
        assert node.partial is not None
        children = node.scorer.grammar.children(node.partial, node.scorer.setting)
        return self._partial(children, node.scorer, node.fit)

    def _partial(
        self, programs: list[Program], scorer: Scorer, parent: Fit | None
    ) -> Iterator[Scored[Node]]:
        for program in programs:
            if (shape := shape_of(program.base_model)) not in self.trained:
                yield from self._reached(
                    scorer.complete(program.base_model, parent), scorer, LEAST_GAIN
                )
            if program.holes:
                fit = self.trained[shape]
                # A hole's stand-in says nothing of what a user's own primitive could gain there.
                unbounded = scorer.grammar.extra and scorer.grammar.name != "paper"
                bound = -np.inf if unbounded else scorer.bound(program, fit)
                yield Scored(Node(fit, scorer, "grammar", program), bound, False)

    def _fill_shape(self, node: Node) -> Iterator[Scored[Node]]:
        fit, scorer = node.fit, node.scorer
        parts = fit.program.base_model.addends
        if any(isinstance(p, IfThenElse | Network) for p in parts):  # the baseline would go too
            return
        kept = [
            part
            for part in parts
            if not part.reads_action or isinstance(part, Linear) or part in fit.program.tables
        ]
        few = column_selection.modifiers(fit, scorer.rules)
        for shape in scorer.grammar.shapes(scorer.setting, few):
            base_model = Program(Add(*kept, shape))
            if shape_of(base_model) not in self.trained:
                yield from self._reached(scorer.refocus(base_model, fit), scorer, LEAST_GAIN)

    def _fill_wide(self, node: Node) -> Iterator[Scored[Node]]:
        is_first = not any(isinstance(part, Network) for part in node.fit.program.nodes)
        if is_first and (fit := widened(node.fit, node.scorer, self.everything)):
            yield from self._reached(fit, node.scorer, LEAST_GAIN)


def opening(scorer: Scorer) -> Node:
    return Node(scorer.train(scorer.grammar.opening(scorer.setting)), scorer)
