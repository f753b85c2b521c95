"""Running A* for one outcome: on samples of the rows, and with the tables of levels it needs."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
from torch import Tensor
from tqdm.auto import tqdm

from causal_ppl.frames.anonymity import outer_bounds
from causal_ppl.frames.features import DOSE
from causal_ppl.frames.log import Log
from causal_ppl.inference.ensemble.mixture import Mixture
from causal_ppl.inference.ensemble.model_averaging import MOST_BASE_MODELS, single
from causal_ppl.inference.fitting.gauss_newton import (
    LAST_STEPS,
    WARM_STEPS,
    Fit,
    Start,
)
from causal_ppl.inference.search.astar import MARGIN
from causal_ppl.inference.search.column_selection import predictors
from causal_ppl.inference.search.expansion import MAX_ROUNDS, Hole, Node, Tree, opening
from causal_ppl.inference.search.level_fitting import with_levels, with_needed_levels
from causal_ppl.inference.search.level_screening import Term
from causal_ppl.inference.search.outliers import winsorised
from causal_ppl.inference.search.rule_proposals import Proposer
from causal_ppl.inference.search.rule_screening import Screen
from causal_ppl.inference.search.rule_search import RuleSearch
from causal_ppl.inference.search.scoring import HOPELESS, Branch, Scorer, shape_of
from causal_ppl.inference.search.wide_networks import LEAST_ROWS
from causal_ppl.models.factors import IF_CONTROL, IF_TREATED, Rule
from causal_ppl.models.families import Family
from causal_ppl.models.grammar import Grammar, Setting, single_index
from causal_ppl.models.likelihood import Likelihood
from causal_ppl.models.primitive import Positions, Primitive
from causal_ppl.models.program import Program
from causal_ppl.runtime import draw_seed

# Every base model is tried on a first sample, the best few on a second, and the winner's rules are
# searched on all rows for a few rounds more.
FIRST_ROWS, SECOND_ROWS, LAST_ROUNDS = 10_000, 64_000, 3


@dataclass(frozen=True)
class Recipe:
    """How to find the programs of an outcome. A `program` skips the search."""

    grammar: Grammar = field(default_factory=Grammar)
    program: Primitive | str | None = None
    max_depth: int = 5
    structural_cost: float = 1.0
    are_arms: bool = True
    skipped: frozenset[Branch] = frozenset()  # by refits, since they were hopeless on all rows


def prepare(
    likelihood: Likelihood, recipe: Recipe, parents: tuple[int, ...], rng: np.random.Generator
) -> Scorer:
    """Everything that a search of these rows needs."""
    log = likelihood.log
    doses = log.dose[log.treated]
    has_dose = bool(len(doses) and doses.min() < doses.max())
    has_control = bool(log.treated.any() and not log.treated.all())
    covariates = Positions(range(log.x.shape[1]))
    extra = 0 if log.propensity is None else log.propensity.shape[1]
    options = range(DOSE - 1, -1 - log.options.shape[1], -1)
    setting = Setting(
        covariates=covariates,
        screened=covariates,
        parents=Positions(parents or covariates),
        propensity=Positions(range(len(covariates), len(covariates) + extra)),
        options=Positions(options),
        features=Positions(c for c in options if log.options[:, -1 - c].count_nonzero() > 1),
        has_control=has_control,
        are_arms=recipe.are_arms,
        dose_range=outer_bounds(doses.sort().values.cpu().numpy()) if has_dose else None,
        max_depth=recipe.max_depth,
    )
    gates: tuple[Rule, ...] = ((), (IF_TREATED,), (IF_CONTROL,)) if has_control else ((),)
    screen = Screen(likelihood, (*covariates, *setting.action))
    rules = RuleSearch(
        likelihood, Proposer(screen, gates, recipe.max_depth), recipe.structural_cost
    )
    return Scorer(rules, recipe.grammar, setting, draw_seed(rng))


def affine_and_rules(log: Log, y: Tensor, family: Family, rng: np.random.Generator) -> Fit:
    """The opening program alone, with any levels, for a quantity that no action changes."""
    blind = replace(log.blind(), cluster=None)
    return _opening_with_rules(Likelihood.of(blind, y, family), rng)


def quick_model(
    log: Log, y: Tensor, family: Family, rng: np.random.Generator, curved: bool = False
) -> Mixture:
    """The same for a quantity that the action may change, to serve as a nuisance model.

    A `curved` one may also have a smooth function of one weighted sum of the covariates.
    """
    fit = _opening_with_rules(Likelihood.of(log, y, family), rng, curved)
    return replace(single(fit, family), members=())


def _opening_with_rules(
    everything: Likelihood, rng: np.random.Generator, curved: bool = False
) -> Fit:
    scorer = prepare(everything.sample(SECOND_ROWS), Recipe(max_depth=3), (), rng)

    def search(scorer: Scorer) -> list[Fit]:
        roots = [opening(scorer)]
        if curved and scorer.setting.covariates:
            columns = predictors(roots[0].fit, len(scorer.setting.covariates))
            program = roots[0].fit.program.plus(single_index(columns))
            roots.append(Node(scorer.train(program, roots[0].fit.start), scorer))
        return Tree((), everything).best_fits(roots)

    found, scorer = searched_with_levels(search, scorer, everything, rng, None)
    return on_all_rows(found, scorer, everything, None)[0][0]


def on_all_rows(
    found: list[Fit], scorer: Scorer, everything: Likelihood, bar: tqdm | None
) -> tuple[list[Fit], Scorer]:
    """If the search was on a sample, go on with the best program's rules on every row."""
    if len(everything) == len(scorer.rules.likelihood):
        return found, scorer
    rows, rules = winsorised(everything, found[0]) or everything, scorer.rules
    proposer = replace(rules.proposer, screen=Screen(rows, [*rules.screen.knots]))
    scorer = replace(scorer, rules=replace(rules, likelihood=rows, proposer=proposer))
    fit = scorer.train(found[0].program, found[0].start, LAST_STEPS)
    root = Node(fit, scorer, rounds=MAX_ROUNDS - LAST_ROUNDS)
    return Tree((), everything, bar).best_fits([root]), scorer


def searched_with_levels(
    search: Callable[[Scorer], list[Fit]],
    scorer: Scorer,
    everything: Likelihood,
    rng: np.random.Generator,
    bar: tqdm | None,
) -> tuple[list[Fit], Scorer]:
    """Search programs that share the tables of levels which the rows call for.

    Labels are tried first. Codes, cells and effects by level wait for the best program's
    residuals, since a rule or a curve says the same more briefly where it can.
    """
    sample, groupings = scorer.rules.likelihood, everything.log.groupings
    if not groupings or not scorer.grammar.has("levels"):
        return search(scorer), scorer
    plain = opening(scorer).fit
    scorer = with_tables_of(scorer, with_needed_levels(plain, sample, everything, rng, first=True))
    found = search(scorer)
    fit = with_needed_levels(found[0], sample, everything, rng, first=False)
    terms = Term.all_in(fit.program, sample.log)
    if fit is not found[0]:
        # From the plain fit, or the tables would lack what rules had taken in their stead.
        scorer = with_tables_of(scorer, with_levels(plain, terms, everything, rng))
        found = search(scorer)
    if not terms:
        return found, scorer
    scorer = with_tables_of(scorer, with_levels(found[0], terms, everything, rng))
    likely = [fit for fit in found[:MOST_BASE_MODELS] if fit.score < found[0].score + MARGIN]
    programs = [(fit.program, fit.start) for fit in likely]
    return continued(programs, scorer, everything, bar, widen=False), scorer


def with_tables_of(scorer: Scorer, fit: Fit) -> Scorer:
    return replace(scorer, setting=replace(scorer.setting, tables=tuple(fit.program.tables)))


def searched(
    scorer: Scorer,
    everything: Likelihood,
    recipe: Recipe,
    parents: tuple[int, ...],
    rng: np.random.Generator,
    bar: tqdm | None,
) -> tuple[list[Fit], frozenset[Branch]]:
    """Run A*: the best programs, and the branches that were hopeless.

    With many rows, run it on a sample first, and go on from what that cannot rank.
    """
    sample = scorer.rules.likelihood.sample(FIRST_ROWS)
    if sample is scorer.rules.likelihood:
        holes = ("structure", "shape", *_wide(scorer, everything))
        tree = Tree(holes, everything, bar, recipe.skipped)
        return tree.best_fits([opening(scorer)]), tree.hopeless(len(sample))
    small = replace(prepare(sample, recipe, parents, rng), setting=scorer.setting)
    root, tree = opening(small), Tree(("structure", "shape"), everything, bar, recipe.skipped)
    found = tree.best_fits([root])
    # Rules gain more from further rows than networks do, so they go on from further behind.
    allowed = {shape_of(root.fit.program): HOPELESS * len(sample)}
    kept = [
        fit
        for place, fit in enumerate(found)
        if fit.score
        <= found[0].score + allowed.get(shape_of(fit.program.base_model), MARGIN * (place < 2))
    ]
    # More rows may call for what the sample shrank away, so the prior scales start afresh.
    programs = [(fit.program, replace(fit.start, precision={})) for fit in kept]
    return continued(programs, scorer, everything, bar), tree.hopeless(len(sample))


def continued(
    programs: list[tuple[Program, Start]],
    scorer: Scorer,
    everything: Likelihood,
    bar: tqdm | None,
    widen: bool = True,
) -> list[Fit]:
    """Go on with A* from programs that were found on other rows. The simplest is the reference."""
    if tables := scorer.setting.tables:
        programs = [(program.with_tables(tables), start) for program, start in programs]
    first, *others = sorted(programs, key=lambda pair: not pair[0].is_linear)
    roots = [Node(scorer.train(*first, WARM_STEPS), scorer)]
    scorer = replace(scorer, reference=roots[0].fit)
    roots += [Node(scorer.charged(scorer.train(*other, WARM_STEPS)), scorer) for other in others]
    return Tree(_wide(scorer, everything) * widen, everything, bar).best_fits(roots)


def _wide(scorer: Scorer, everything: Likelihood) -> tuple[Hole, ...]:
    allowed = scorer.grammar.has("wide") and scorer.grammar.has("subset")
    useful = len(everything) >= LEAST_ROWS and scorer.setting.covariates and scorer.setting.action
    return ("wide",) if allowed and useful else ()
