"""From a log and one outcome to a `Mixture`: search, judge the noise, and average."""

from dataclasses import replace

import numpy as np
from torch import Tensor
from tqdm.auto import tqdm

from causal_ppl.frames.log import Log
from causal_ppl.inference.ensemble.family_choice import finished, saturating, with_own_noise
from causal_ppl.inference.ensemble.losses import fit_loss
from causal_ppl.inference.ensemble.mixture import Mixture
from causal_ppl.inference.ensemble.model_averaging import MOST_BASE_MODELS, average, single
from causal_ppl.inference.ensemble.pooling import member_program
from causal_ppl.inference.ensemble.searches import (
    SECOND_ROWS,
    Recipe,
    continued,
    on_all_rows,
    prepare,
    searched,
    searched_with_levels,
    with_tables_of,
)
from causal_ppl.inference.fitting.gauss_newton import (
    BRIEF_STEPS,
    LAST_STEPS,
    Fit,
    Start,
    fit_program,
)
from causal_ppl.inference.search.level_fitting import with_levels, with_needed_levels
from causal_ppl.inference.search.level_screening import Term
from causal_ppl.inference.search.outliers import winsorised
from causal_ppl.inference.search.pruning import pruned
from causal_ppl.inference.search.scoring import Branch, Scorer, shape_of
from causal_ppl.models.families import Family
from causal_ppl.models.grammar import fixed_program
from causal_ppl.models.likelihood import Likelihood
from causal_ppl.models.primitive import Primitive
from causal_ppl.models.program import Program

FIXED_STEPS = 100  # a program that has no rivals can be trained to the end


def synthesise(
    log: Log,
    y: Tensor,
    family: Family,
    recipe: Recipe,
    rng: np.random.Generator,
    *,
    parents: tuple[int, ...] = (),
    like: Mixture | None = None,
    is_main: bool = False,
    bar: tqdm | None = None,
) -> Mixture:
    """Find and average the programs for `y`, or continue from those of `like`.

    The main fit also learns how the noise varies, and prunes its best program for a reader.
    """
    everything = Likelihood.of(log, y, family)
    mixture = _searched(everything, y[~y.isnan()], recipe, rng, parents, like, is_main, bar)
    if bar is not None:
        bar.update()
    return replace(mixture, loss=fit_loss(log, y, family, rng))


def _searched(
    everything: Likelihood,
    y: Tensor,
    recipe: Recipe,
    rng: np.random.Generator,
    parents: tuple[int, ...],
    like: Mixture | None,
    is_main: bool,
    bar: tqdm | None,
) -> Mixture:
    log, family = everything.log, everything.family
    scorer = prepare(everything.sample(SECOND_ROWS), recipe, parents, rng)
    if recipe.program is not None:
        fit = scorer.rules.scored(_fixed(recipe.program, scorer, everything, rng))
        return finished(single(fit, family), scorer.rules.likelihood)

    hopeless = frozenset[Branch]()

    def search(scorer: Scorer) -> list[Fit]:
        nonlocal hopeless
        found, hopeless = searched(scorer, everything, recipe, parents, rng, bar)
        return found

    if like is not None:
        programs, earlier = _leading_programs(like), like.fits[0]
        if terms := Term.all_in(earlier.program, log):
            scorer = with_tables_of(scorer, with_levels(earlier, terms, everything, rng))
        found = continued(programs, scorer, everything, bar)
    else:
        found, scorer = searched_with_levels(search, scorer, everything, rng, bar)
        sample = scorer.rules.likelihood
        if is_main and (linked := saturating(found[0], scorer, y, recipe, parents, rng)):
            everything = Likelihood.of(log, y, linked)
            return _searched(everything, y, recipe, rng, parents, None, True, bar)
        if is_main and (judged := with_own_noise(found[0], sample, rng)):
            family = judged
            everything, sample = (replace(part, family=family) for part in (everything, sample))
            found[0] = fit_program(found[0].program, sample, rng, found[0].start, BRIEF_STEPS)
        sample = winsorised(sample, found[0]) or sample
        if sample is not scorer.rules.likelihood:
            scorer = with_tables_of(prepare(sample, recipe, parents, rng), found[0])
            found = search(scorer)
    on_sample = scorer.rules
    found, scorer = on_all_rows(found, scorer, everything, bar)
    mixture = average(found, scorer, everything, rng, MOST_BASE_MODELS if is_main else 1)
    if is_main:
        best = found[0]
        if scorer.rules is not on_sample:  # pruning retrains often, and the sample serves for it
            best = fit_program(best.program, on_sample.likelihood, rng, best.start, BRIEF_STEPS)
            best = on_sample.scored(best)
        best = pruned(best, on_sample, rng) if recipe.grammar.has("terms") else best
        best = fit_program(best.program, everything, rng, best.start, LAST_STEPS)
        mixture = replace(mixture, best=scorer.rules.scored(best), hopeless=hopeless)
    return finished(mixture, on_sample.likelihood)


def _fixed(
    root: Primitive | str, scorer: Scorer, everything: Likelihood, rng: np.random.Generator
) -> Fit:
    """A user's own program as it is, or a named one with the levels that it needs."""
    if isinstance(root, Primitive):
        return fit_program(Program(root), everything, rng, steps=FIXED_STEPS)
    fit = fit_program(fixed_program(root, scorer.setting), everything, rng, steps=FIXED_STEPS)
    return with_needed_levels(fit, scorer.rules.likelihood, everything, rng, first=True)


def _leading_programs(like: Mixture) -> list[tuple[Program, Start]]:
    """Each base model of a mixture, with its best rules."""
    programs: dict[tuple, tuple[Program, Start]] = {}
    for member in like.members:
        fit = like.fits[member.fit]
        if (key := shape_of(fit.program.base_model)) not in programs:
            program, mean = member_program(fit, member)
            programs[key] = program, replace(fit.start, mean=program.unpack(mean))
    return list(programs.values())
