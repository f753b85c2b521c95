"""From a log and one outcome to a `Mixture`: search, judge the noise, and average."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
from scipy import optimize
from torch import Tensor
from tqdm.auto import tqdm

from causal_ppl.frames.anonymity import outer_bounds
from causal_ppl.frames.features import DOSE
from causal_ppl.frames.log import Log
from causal_ppl.inference.ensemble.ceilings import with_ceilings
from causal_ppl.inference.ensemble.mixture import Mixture
from causal_ppl.inference.ensemble.model_averaging import MOST_BASE_MODELS, average, single
from causal_ppl.inference.ensemble.pooling import member_program
from causal_ppl.inference.fitting import jacobians
from causal_ppl.inference.fitting.gauss_newton import Fit, Start, fit_program
from causal_ppl.inference.search.expansion import MARGIN, Hole, Node, Tree, opening
from causal_ppl.inference.search.level_fitting import with_levels, with_needed_levels
from causal_ppl.inference.search.level_screening import Term
from causal_ppl.inference.search.outliers import winsorised
from causal_ppl.inference.search.pruning import pruned
from causal_ppl.inference.search.rule_proposals import Proposer
from causal_ppl.inference.search.rule_screening import Screen
from causal_ppl.inference.search.rule_search import RuleSearch
from causal_ppl.inference.search.scoring import BRIEF_STEPS, Scorer, shape_of
from causal_ppl.inference.search.wide_networks import LEAST_ROWS
from causal_ppl.models.families import Amount, Family, Saturating, Spread
from causal_ppl.models.grammar import Grammar, Setting, fixed_program
from causal_ppl.models.likelihood import Likelihood
from causal_ppl.models.operators import Exp
from causal_ppl.models.primitive import Positions, Primitive
from causal_ppl.models.program import Program
from causal_ppl.models.rules import IF_CONTROL, IF_TREATED, Rule
from causal_ppl.runtime import draw_seed

# Every base model is tried on a first sample, and the best go on to a larger one. Wide networks,
# and all final weights, are trained on every row.
FIRST_ROWS, SECOND_ROWS = 10_000, 64_000
# Rules gain more from further rows than networks do, so the opening program goes on from further
# behind, in nats a row.
OPENING_ALLOWANCE = 0.01
# Noise is taken to vary if that gains this many nats a row, as when its scale varies by a seventh.
UNEQUAL_NOISE = 0.02
# An outcome is tried under a saturating link if its range is under this many standard deviations.
# A few hundred Normal draws already span more.
BOUNDED_RANGE = 5.5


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
    is_main: bool = False,
    bar: tqdm | None = None,
) -> Mixture:
    """Find and average the programs for `y`, or continue from those of `like`.

    The main fit also learns how the noise varies, and prunes its best program for a reader.
    """
    everything = Likelihood.of(log, y, family)
    scorer = prepare(everything.sample(SECOND_ROWS), recipe, parents, rng)
    if recipe.program is not None:
        fit = scorer.rules.scored(_fixed(recipe.program, scorer, everything, rng))
        return _finished(single(fit, family), scorer.rules.likelihood)

    def search(scorer: Scorer) -> list[Fit]:
        return _searched(scorer, everything, recipe, parents, rng, bar)

    if like is not None:
        programs, leader = _leading_programs(like), like.fits[0]
        if terms := Term.all_in(leader.program, log):
            scorer = _with_tables(scorer, with_levels(leader, terms, everything, rng))
        found = _continued(programs, scorer, everything, bar)
    else:
        found, scorer = _with_levels(search, scorer, everything, rng, bar)
        sample = scorer.rules.likelihood
        if is_main and (linked := _saturating(found[0], scorer, y, recipe, parents, rng)):
            return synthesise(log, y, linked, recipe, rng, parents=parents, is_main=True, bar=bar)
        if is_main and (judged := _with_own_noise(found[0], sample, rng)):
            family = judged
            everything, sample = (replace(part, family=family) for part in (everything, sample))
            found[0] = fit_program(found[0].program, sample, rng, found[0].start, BRIEF_STEPS)
        sample = winsorised(sample, found[0]) or sample
        if sample is not scorer.rules.likelihood:
            scorer = _with_tables(prepare(sample, recipe, parents, rng), found[0])
            found = search(scorer)
    mixture = average(found, scorer, everything, rng, MOST_BASE_MODELS if is_main else 1)
    if is_main:
        best = pruned(found[0], scorer.rules, rng) if recipe.grammar.has("terms") else found[0]
        best = fit_program(best.program, everything, rng, best.start, steps=2)
        mixture = replace(mixture, best=scorer.rules.scored(best))
    return _finished(mixture, scorer.rules.likelihood)


def _finished(mixture: Mixture, likelihood: Likelihood) -> Mixture:
    """Bound the exponentials and, under a link, average over the clusters' intercepts.

    Those need not be Normal, so their mean is set to reproduce the mean outcome.
    """
    mixture, log = with_ceilings(mixture, likelihood), likelihood.log
    family, fit = mixture.family, mixture.fits[0]
    if log.cluster is None or not family.link:
        return mixture
    value = jacobians.values(fit.program, fit.mean, likelihood)
    sd = 0.0 if family.link == "log" else fit.noise.cluster_variance**0.5  # there, a mere factor

    def excess(shift: float) -> float:
        means = replace(family, intercepts=(shift, sd)).average(value)
        return abs(float(log.weight @ (means - family.decode(likelihood.y))))

    shift = float(optimize.minimize_scalar(excess, bounds=(-8, 8)).x)
    ceiling = family.ceiling + shift * (family.link == "log")
    return replace(mixture, family=replace(family, intercepts=(shift, sd), ceiling=ceiling))


def affine_and_rules(log: Log, y: Tensor, family: Family, rng: np.random.Generator) -> Fit:
    """The opening program alone, with any levels, for a quantity that no action changes."""
    blind = replace(log.given(0), cluster=None, options=log.options[:1, :2], propensity=None)
    everything = Likelihood.of(blind, y, family)
    scorer = prepare(everything.sample(SECOND_ROWS), Recipe(max_depth=3), (), rng)

    def search(scorer: Scorer) -> list[Fit]:
        return Tree((), everything).best_fits([opening(scorer)])

    fit = _with_levels(search, scorer, everything, rng, None)[0][0]
    if everything is scorer.rules.likelihood:
        return fit
    return fit_program(fit.program, everything, rng, fit.start, steps=2)


def _fixed(
    root: Primitive | str, scorer: Scorer, everything: Likelihood, rng: np.random.Generator
) -> Fit:
    """A user's own program as it is, or a named one with the levels that it needs."""
    if isinstance(root, Primitive):
        return fit_program(Program(root), everything, rng, steps=100)
    fit = fit_program(fixed_program(root, scorer.setting), everything, rng, steps=100)
    return with_needed_levels(fit, scorer.rules.likelihood, everything, rng, first=True)


def _with_levels(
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
    scorer = _with_tables(scorer, with_needed_levels(plain, sample, everything, rng, first=True))
    found = search(scorer)
    fit = with_needed_levels(found[0], sample, everything, rng, first=False)
    terms = Term.all_in(fit.program, sample.log)
    if fit is not found[0]:
        # From the plain fit, or the tables would lack what rules had taken in their stead.
        scorer = _with_tables(scorer, with_levels(plain, terms, everything, rng))
        found = search(scorer)
    if not terms:
        return found, scorer
    scorer = _with_tables(scorer, with_levels(found[0], terms, everything, rng))
    likely = [fit for fit in found[:MOST_BASE_MODELS] if fit.score < found[0].score + MARGIN]
    programs = [(fit.program, fit.start) for fit in likely]
    return _continued(programs, scorer, everything, bar, widen=False), scorer


def _with_tables(scorer: Scorer, fit: Fit) -> Scorer:
    return replace(scorer, setting=replace(scorer.setting, tables=tuple(fit.program.tables)))


def _saturating(
    best: Fit,
    scorer: Scorer,
    y: Tensor,
    recipe: Recipe,
    parents: tuple[int, ...],
    rng: np.random.Generator,
) -> Saturating | None:
    """A saturating link, if the opening program under it beats the best program without."""
    sample = scorer.rules.likelihood
    plain = sample.family
    is_bounded = y.max() - y.min() < BOUNDED_RANGE * y.std()
    if not (plain.is_quadratic and is_bounded and recipe.grammar.has("saturation")):
        return None
    family = Saturating.of(y)
    linked = Likelihood.of(sample.log, plain.decode(sample.y), family)
    fit = Tree((), linked).best_fits([opening(prepare(linked, recipe, parents, rng))])[0]
    units = float(sample.log.weight.sum()) * np.log(family.unit / plain.scale)
    return family if fit.score + units + Exp.cost + MARGIN < best.score else None


def _with_own_noise(fit: Fit, likelihood: Likelihood, rng: np.random.Generator) -> Family | None:
    """The family with the noise that this fit leaves, if that is not what the search assumed."""
    family = likelihood.family
    if isinstance(family, Amount):
        judged = family.around(jacobians.values(fit.program, fit.mean, likelihood), likelihood.y)
        return None if 0.8 < judged.dispersion / family.dispersion < 1.25 else judged
    spread = None if family.name in ("bernoulli", "count") else _spread(fit, likelihood, rng)
    return None if spread is None else replace(family, spread=spread)


def _spread(fit: Fit, likelihood: Likelihood, rng: np.random.Generator) -> Spread | None:
    """How the size of the residuals varies between subjects, if it clearly does."""
    likelihood = likelihood.sample(FIRST_ROWS)
    score, information = likelihood.score(
        jacobians.values(fit.program, fit.mean, likelihood), fit.noise
    )
    size = (score / (information * likelihood.log.weight).sqrt()).abs()
    model = affine_and_rules(replace(likelihood.log, groupings=()), size, Amount.of(size), rng)
    log_scale = Spread(model.program, model.mean).log_scale(likelihood.inputs)
    usual = float((2 * log_scale).exp().mean())
    # For Normal noise, the expected gain per row over equal noise.
    gain = np.log(usual) / 2 - float(log_scale.mean())
    clear = gain * len(size) > model.loss - model.training_loss + model.cost
    return Spread(model.program, model.mean, usual) if gain > UNEQUAL_NOISE and clear else None


def _searched(
    scorer: Scorer,
    everything: Likelihood,
    recipe: Recipe,
    parents: tuple[int, ...],
    rng: np.random.Generator,
    bar: tqdm | None,
) -> list[Fit]:
    """Run A*. With many rows, run it on a sample first, and go on from what that cannot rank."""
    if len(scorer.rules.likelihood) <= 1.5 * FIRST_ROWS:
        holes = ("structure", "shape", *_wide(scorer, everything))
        return Tree(holes, everything, bar).best_fits([opening(scorer)])
    sample = scorer.rules.likelihood.sample(FIRST_ROWS)
    small = replace(prepare(sample, recipe, parents, rng), setting=scorer.setting)
    root = opening(small)
    found = Tree(("structure", "shape"), everything, bar).best_fits([root])
    plain = shape_of(root.fit.program)
    allowed = {plain: OPENING_ALLOWANCE * len(sample)}
    kept = [
        fit
        for place, fit in enumerate(found)
        if fit.score
        <= found[0].score + allowed.get(shape_of(fit.program.base_model), MARGIN * (place < 2))
    ]
    # More rows may call for what the sample shrank away, so the prior scales start afresh.
    programs = [(fit.program, replace(fit.start, precision={})) for fit in kept]
    return _continued(programs, scorer, everything, bar)


def _continued(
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
    roots = [Node(scorer.train(*first, steps=15), scorer)]
    scorer = replace(scorer, reference=roots[0].fit)
    roots += [Node(scorer.charged(scorer.train(*other, steps=15)), scorer) for other in others]
    return Tree(_wide(scorer, everything) * widen, everything, bar).best_fits(roots)


def _wide(scorer: Scorer, everything: Likelihood) -> tuple[Hole, ...]:
    allowed = scorer.grammar.has("wide") and scorer.grammar.has("subset")
    useful = len(everything) >= LEAST_ROWS and scorer.setting.covariates and scorer.setting.action
    return ("wide",) if allowed and useful else ()


def _leading_programs(like: Mixture) -> list[tuple[Program, Start]]:
    """Each base model of a mixture, with its best rules."""
    programs: dict[tuple, tuple[Program, Start]] = {}
    for member in like.members:
        fit = like.fits[member.fit]
        if (key := shape_of(fit.program.base_model)) not in programs:
            program, mean = member_program(fit, member)
            programs[key] = program, replace(fit.start, mean=program.unpack(mean))
    return list(programs.values())
