"""From a log and one outcome to a `Mixture`: search skeletons, sample terms, pool."""

from dataclasses import dataclass, field, replace

import numpy as np
from torch import Tensor
from tqdm.auto import tqdm

from causal_ppl.frames.features import DOSE
from causal_ppl.frames.log import Log
from causal_ppl.inference.ensemble.mixture import Mixture
from causal_ppl.inference.ensemble.model_averaging import average, single
from causal_ppl.inference.ensemble.pooling import member_program
from causal_ppl.inference.fitting.gauss_newton import Fit, Start, fit_program
from causal_ppl.inference.search import base_models
from causal_ppl.inference.search.outliers import tamed
from causal_ppl.inference.search.rule_proposals import Proposer
from causal_ppl.inference.search.rule_screening import Screen
from causal_ppl.inference.search.rule_search import TermSearch
from causal_ppl.inference.search.scoring import Pricer, shape_of
from causal_ppl.models.families import Family
from causal_ppl.models.grammar import Grammar, Setting, fixed_program
from causal_ppl.models.likelihood import Likelihood
from causal_ppl.models.primitive import Positions, Primitive
from causal_ppl.models.program import Program
from causal_ppl.models.rules import IF_CONTROL, IF_TREATED, Term

# All skeletons are tried on a first sample, the leaders and their terms on a larger one, and the
# final weights are estimated on every row.
SKELETON_ROWS = 10_000
TERM_ROWS = 64_000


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
) -> Pricer:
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
        dose_range=(float(doses.min()), float(doses.max())) if has_dose else None,
        max_depth=recipe.max_depth,
    )
    gates: tuple[Term, ...] = ((), (IF_TREATED,), (IF_CONTROL,)) if has_control else ((),)
    screen = Screen(likelihood.inputs, (*covariates, *setting.action))
    terms = TermSearch(
        likelihood, Proposer(screen, gates, recipe.max_depth), recipe.structural_cost
    )
    return Pricer(terms, recipe.grammar, setting, rng)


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

    `effort` is "full", "lean" (one short chain of terms for each skeleton) or "quick" (one greedy
    choice of terms). With `like` there is no search of skeletons: a quick fit retrains that
    mixture's leading skeleton from nothing, and the others continue from its fits.
    """
    everything = Likelihood.of(log, y, family)
    pricer = replace(prepare(everything.sample(TERM_ROWS), recipe, parents, rng), bar=bar)
    if recipe.program is not None:
        root = recipe.program
        program = fixed_program(root, pricer.setting) if isinstance(root, str) else Program(root)
        return single(pricer.terms.priced(fit_program(program, everything, rng, steps=100)), family)

    capped = False
    if effort == "quick" and like is not None:
        fits = [pricer.train(like.fits[0].program.skeleton, rounds=6)]
    elif effort == "quick":
        fits = [base_models.opening(pricer, rounds=3)]
    elif like is not None:
        fits = base_models.continued(pricer, _leading_programs(like))
    else:
        fits, capped = _searched(pricer, recipe, parents)
        if clipped := tamed(pricer.terms.likelihood, min(fits, key=lambda fit: fit.score)):
            pricer = replace(prepare(clipped, recipe, parents, rng), bar=bar)
            fits, capped = _searched(pricer, recipe, parents)
    leaders = base_models.leaders(fits, pricer, few=effort != "full")
    return replace(average(leaders, pricer, everything, effort, n_jobs), capped=capped)


def _searched(pricer: Pricer, recipe: Recipe, parents: tuple[int, ...]) -> tuple[list[Fit], bool]:
    """Run A*. With many rows, run it on a sample and carry forward what that cannot rank."""
    if len(pricer.terms.likelihood) <= 1.5 * SKELETON_ROWS:
        return base_models.explore(pricer, base_models.opening(pricer, rounds=12))
    sample = pricer.terms.likelihood.sample(SKELETON_ROWS)
    small = replace(
        prepare(sample, recipe, parents, pricer.rng), bar=pricer.bar, setting=pricer.setting
    )
    fits, capped = base_models.explore(small, base_models.opening(small, rounds=8))
    kept = {id(fit) for fit, _ in base_models.leaders(fits, small, few=True)}
    # Terms gain more from further rows than networks do, so the opening one gets extra room.
    kept |= (
        {id(fits[0])}
        if fits[0].score < min(fit.score for fit in fits) + 0.01 * len(sample)
        else set()
    )
    # More rows may call for what the sample shrank away, so the prior scales start afresh.
    programs = [(fit.program, replace(fit.start, precision={})) for fit in fits if id(fit) in kept]
    return base_models.continued(pricer, programs), capped


def _leading_programs(like: Mixture) -> list[tuple[Program, Start]]:
    """Each skeleton of a mixture, with its best terms."""
    programs: dict[tuple, tuple[Program, Start]] = {}
    for member in like.members:
        fit = like.fits[member.fit]
        if (key := shape_of(fit.program.skeleton)) not in programs:
            program, mean = member_program(fit, member)
            programs[key] = program, replace(fit.start, mean=program.unpack(mean))
    return list(programs.values())
