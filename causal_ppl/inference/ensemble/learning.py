"""From a log and one outcome to a `Mixture`: search base models, sample rules, pool."""

from dataclasses import dataclass, field, replace

import numpy as np
from torch import Tensor
from tqdm.auto import tqdm

from causal_ppl.frames.anonymity import outer_bounds
from causal_ppl.frames.features import DOSE
from causal_ppl.frames.log import Log
from causal_ppl.inference.ensemble.mixture import Mixture
from causal_ppl.inference.ensemble.model_averaging import average, single
from causal_ppl.inference.ensemble.pooling import member_program
from causal_ppl.inference.fitting.gauss_newton import Fit, Start, fit_program
from causal_ppl.inference.search import base_models
from causal_ppl.inference.search.outliers import winsorised
from causal_ppl.inference.search.rule_proposals import Proposer
from causal_ppl.inference.search.rule_screening import Screen
from causal_ppl.inference.search.rule_search import RuleSearch
from causal_ppl.inference.search.scoring import Scorer, shape_of
from causal_ppl.models.families import Family
from causal_ppl.models.grammar import Grammar, Setting, fixed_program
from causal_ppl.models.likelihood import Likelihood
from causal_ppl.models.primitive import Positions, Primitive
from causal_ppl.models.program import Program
from causal_ppl.models.rules import IF_CONTROL, IF_TREATED, Rule
from causal_ppl.runtime import draw_seed, note

# All base models are tried on a first sample, the best ones and their rules on a larger one, and
# the final weights are estimated on every row.
BASE_MODEL_ROWS = 10_000
RULE_ROWS = 64_000


@dataclass(frozen=True)
class Recipe:
    """How to find the programs of an outcome. A `program` skips the search."""

    grammar: Grammar = field(default_factory=Grammar)
    program: Primitive | str | None = None
    max_depth: int = 5
    structural_cost: float = 1.0
    are_arms: bool = True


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
    screen = Screen(likelihood.inputs, (*covariates, *setting.action))
    rules = RuleSearch(
        likelihood, Proposer(screen, gates, recipe.max_depth), recipe.structural_cost
    )
    return Scorer(rules, recipe.grammar, setting, draw_seed(rng))


def synthesise(
    log: Log,
    y: Tensor,
    family: Family,
    recipe: Recipe,
    rng: np.random.Generator,
    *,
    parents: tuple[int, ...] = (),
    like: Mixture | None = None,
    effort: str = "full",
    n_jobs: int | None = None,
    bar: tqdm | None = None,
) -> Mixture:
    """Find and average the programs for `y`.

    `effort` is "full", "lean" (one short chain of rules for each base model) or "quick" (one greedy
    choice of rules). With `like` there is no search of base models: a quick fit retrains that
    mixture's leading base model from nothing, and the others continue from its fits.
    """
    everything = Likelihood.of(log, y, family)
    scorer = prepare(everything.sample(RULE_ROWS), recipe, parents, rng)
    if recipe.program is not None:
        root = recipe.program
        program = fixed_program(root, scorer.setting) if isinstance(root, str) else Program(root)
        return single(scorer.rules.scored(fit_program(program, everything, rng, steps=100)), family)

    if effort == "quick" and like is not None:
        fits = [scorer.train(like.fits[0].program.base_model, rounds=6)]
    elif effort == "quick":
        fits = [base_models.opening(scorer, rounds=3)]
    elif like is not None:
        fits = base_models.continued(scorer, _leading_programs(like))
    else:
        fits = _searched(scorer, recipe, parents, rng, bar)
        if clipped := winsorised(scorer.rules.likelihood, min(fits, key=lambda fit: fit.score)):
            scorer = prepare(clipped, recipe, parents, rng)
            fits = _searched(scorer, recipe, parents, rng, bar)
    best_models = base_models.best_models(fits, scorer, few=effort != "full")
    mixture = average(best_models, scorer, everything, effort, rng, n_jobs, bar)
    if len(everything) > RULE_ROWS:
        note(f"Structure was searched for on {RULE_ROWS:,} of the rows; finer structure is missed.")
    return mixture


def _searched(
    scorer: Scorer,
    recipe: Recipe,
    parents: tuple[int, ...],
    rng: np.random.Generator,
    bar: tqdm | None,
) -> list[Fit]:
    """Run A*. With many rows, run it on a sample and carry forward what that cannot rank."""
    if len(scorer.rules.likelihood) <= 1.5 * BASE_MODEL_ROWS:
        return base_models.explore(scorer, base_models.opening(scorer, rounds=12), bar)
    sample = scorer.rules.likelihood.sample(BASE_MODEL_ROWS)
    small = replace(prepare(sample, recipe, parents, rng), setting=scorer.setting)
    fits = base_models.explore(small, base_models.opening(small, rounds=8), bar)
    kept = {id(fit) for fit, _ in base_models.best_models(fits, small, few=True)}
    # Rules gain more from further rows than networks do, so the opening one gets extra room.
    kept |= (
        {id(fits[0])}
        if fits[0].score < min(fit.score for fit in fits) + 0.01 * len(sample)
        else set()
    )
    # More rows may call for what the sample shrank away, so the prior scales start afresh.
    programs = [(fit.program, replace(fit.start, precision={})) for fit in fits if id(fit) in kept]
    return base_models.continued(scorer, programs)


def _leading_programs(like: Mixture) -> list[tuple[Program, Start]]:
    """Each base model of a mixture, with its best rules."""
    programs: dict[tuple, tuple[Program, Start]] = {}
    for member in like.members:
        fit = like.fits[member.fit]
        if (key := shape_of(fit.program.base_model)) not in programs:
            program, mean = member_program(fit, member)
            programs[key] = program, replace(fit.start, mean=program.unpack(mean))
    return list(programs.values())
