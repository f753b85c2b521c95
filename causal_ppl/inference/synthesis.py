"""From a log and one outcome to a `Mixture`: search skeletons, sample terms, pool."""

from dataclasses import dataclass, field, replace

import numpy as np
from torch import Tensor
from tqdm.auto import tqdm

from causal_ppl.frames.features import DOSE
from causal_ppl.frames.log import Log
from causal_ppl.inference.mixture import Mixture
from causal_ppl.inference.pooling import Member, member_program, pool
from causal_ppl.inference.pricing import Pricer, row_fits, shape_of
from causal_ppl.inference.screening import Screen
from causal_ppl.inference.search import search
from causal_ppl.inference.term_search import TermSearch, term_weights
from causal_ppl.inference.training import STEPS, Fit, fit_program
from causal_ppl.models.families import Family
from causal_ppl.models.grammar import Grammar, Setting, fixed_program
from causal_ppl.models.likelihood import Likelihood
from causal_ppl.models.primitive import Leaf, Positions, Primitive
from causal_ppl.models.program import Program
from causal_ppl.models.terms import IF_CONTROL, IF_TREATED, Term
from causal_ppl.runtime import draw_seed, run_all

SEARCH_ROWS = 64_000
NETWORK_COLUMNS = 20
MAX_EXPANSIONS = 8
MARGIN = 5.0
CHAINS = 4
ROUNDS = 8
BURN = 3
TEMPER = 0.7
BEST_SHARE = 0.05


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
    setting = Setting(
        covariates=covariates,
        screened=Positions(covariates[:NETWORK_COLUMNS]),
        parents=Positions(parents or covariates),
        propensity=Positions(range(len(covariates), len(covariates) + extra)),
        options=Positions(range(DOSE - 1, -1 - log.options.shape[1], -1)),
        has_control=has_control,
        are_arms=recipe.are_arms,
        dose_range=(float(doses.min()), float(doses.max())) if has_dose else None,
        max_depth=recipe.max_depth,
    )
    gates: tuple[Term, ...] = ((), (IF_TREATED,), (IF_CONTROL,)) if has_control else ((),)
    screen = Screen(likelihood.inputs, (*covariates, *setting.action))
    terms = TermSearch(likelihood, screen, gates, recipe.max_depth, recipe.structural_cost)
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
    quick = effort == "quick"
    everything = likelihood = Likelihood.of(log, y, family)
    if len(log) > SEARCH_ROWS:
        rows = everything.sample_order[:SEARCH_ROWS].sort().values
        likelihood = Likelihood.of(log[rows], y[rows], family)
    pricer = replace(prepare(likelihood, recipe, parents, rng), bar=bar)
    if recipe.program is not None:
        root = recipe.program
        program = fixed_program(root, pricer.setting) if isinstance(root, str) else Program(root)
        return _single(
            pricer.terms.priced(fit_program(program, everything, rng, steps=100)), family
        )

    capped = False
    if like is not None and quick:
        leaders = [pricer.train(like.fits[0].program.skeleton, rounds=ROUNDS)]
    elif like is not None:
        leaders = sorted(_continued(like, pricer), key=lambda fit: fit.score)
    else:
        leaders, capped = _search(pricer, quick)
    weights = _weights(leaders, likelihood)
    return replace(_average(leaders, weights, pricer, everything, effort, n_jobs), capped=capped)


def _continued(like: Mixture, pricer: Pricer) -> list[Fit]:
    """Each skeleton of a mixture, with its best terms, trained further on the pricer's rows."""
    fits: dict[tuple, Fit] = {}
    for member in like.members:
        fit = like.fits[member.fit]
        if (key := shape_of(fit.program.skeleton)) not in fits:
            program, mean = member_program(fit, member)
            start = replace(fit.start, mean=program.unpack(mean))
            fits[key] = pricer.train(program, start, rounds=4)
    return list(fits.values())


def _single(fit: Fit, family: Family) -> Mixture:
    terms = tuple(range(len(fit.program.terms)))
    return Mixture(
        family, (fit,), (1.0,), (Member(0, terms, fit.mean, fit.loss, fit.cost, 1.0),), fit
    )


def _search(pricer: Pricer, quick: bool) -> tuple[list[Fit], bool]:
    """The complete programs that A* meets, best first."""
    plain = Grammar(without=pricer.grammar.without if pricer.grammar.has("terms") else ("terms",))
    opening = plain.start(pricer.setting)[0].skeleton
    first = replace(pricer, grammar=plain).train(opening, rounds=4 if quick else 12)
    if quick:
        return [first], False
    pricer.setting = replace(pricer.setting, screened=_relevant(first, pricer.setting))
    pricer.fits[shape_of(opening)] = first
    start = [
        p for program in pricer.grammar.start(pricer.setting) for p in pricer.price(program, None)
    ]
    found = search(start, pricer.expand, MAX_EXPANSIONS, MARGIN)
    fits = [priced.node[1] for priced in found.complete] + [first] * (
        pricer.grammar.name != "paper"
    )
    return sorted(fits, key=lambda fit: fit.score), found.capped


def _relevant(fit: Fit, setting: Setting) -> Positions:
    """The covariates that matter most to a fit, by its slopes and its terms."""
    size = np.zeros(len(setting.covariates) + len(setting.propensity))
    for site in fit.program.sites:
        if isinstance(site.node, Leaf) and not site.node.reads_action:
            size[list(site.node.columns)] += fit.mean[site.span].abs().cpu().numpy()
    for term, weight in term_weights(fit).items():
        size[[factor.column for factor in term if factor.column >= 0]] += abs(weight)
    ranked = np.argsort(-size[: len(setting.covariates)], kind="stable")[:NETWORK_COLUMNS].tolist()
    return Positions(sorted(ranked) if len(ranked) == len(setting.covariates) else ranked)


def _weights(fits: list[Fit], likelihood: Likelihood) -> np.ndarray:
    """Weights by score, tempered by the sampling error of each gap to the best."""
    rows = [row_fits(fit, likelihood) for fit in fits]
    errors = np.array([float((row - rows[0]).clamp(-2, 2).std()) * len(row) ** 0.5 for row in rows])
    gaps = np.array([fit.score - fits[0].score for fit in fits])
    weights = np.exp(-gaps / np.maximum(1, TEMPER * errors))
    weights[np.argsort(-weights, kind="stable")[CHAINS:]] = 0
    weights[weights < 0.08] = 0
    return weights / weights.sum()


def _chain(
    terms: TermSearch, fit: Fit, restart: bool, rounds: int, seed: int
) -> tuple[Fit, Fit, list]:
    """Sample sets of terms. Returns the best fit met, the last one, and the sets."""
    rng = np.random.default_rng(seed)
    rounds = min(rounds, 3 + len(fit.program.terms) // 2)
    if restart:
        known = fit.program.terms
        start = None if fit.program.has_many_modes else fit.start
        fit = fit_program(fit.program.skeleton, terms.likelihood, rng, start, STEPS if start is None else 2)
        half = [term for term in known if rng.random() < 0.5]
        fit = terms.step(fit, rng, greedy=True, offered=half)[0]
    best, sets = fit, []
    for step in range(rounds):
        fit, sampled = terms.step(fit, rng, greedy=False)
        best = min(best, fit, key=lambda option: option.score)
        sets += sampled if step >= min(BURN, rounds // 2) else []
    return best, fit, sets


def _average(
    leaders: list[Fit],
    weights: np.ndarray,
    pricer: Pricer,
    everything: Likelihood,
    effort: str,
    n_jobs: int | None,
) -> Mixture:
    terms, rng, quick = pricer.terms, pricer.rng, effort == "quick"
    kept = [(fit, weight) for fit, weight in zip(leaders, weights, strict=True) if weight]
    runs = [[(fit, fit, [fit.program.terms])] for fit, _ in kept]
    if pricer.grammar.has("terms") and not quick:
        large = effort == "lean" or len(terms.likelihood) > 10_000
        owners = [
            i
            for i, (_, w) in enumerate(kept)
            for _ in range(1 if large else max(1, round(CHAINS * w)))
        ]
        tasks = [
            (
                terms,
                kept[owner][0],
                owner in owners[:n],
                ROUNDS // (2 if large else 1),
                draw_seed(rng),
            )
            for n, owner in enumerate(owners)
        ]
        chains = run_all(_chain, tasks, n_jobs, pricer.bar)
        runs = [
            [c for c, o in zip(chains, owners, strict=True) if o == i] for i in range(len(kept))
        ]

    fits, shares, members = [], [], []
    for (fit, weight), run in zip(kept, runs, strict=True):
        # Restarted networks lie in different modes, whose parameters cannot be averaged.
        groups = [[chain] for chain in run] if fit.program.has_many_modes else [run]
        for group in groups:
            anchor = group[0][1]
            if everything is not terms.likelihood and not anchor.program.is_linear:
                anchor = fit_program(anchor.program, everything, rng, anchor.start, steps=4)
            pooled, own = pool(anchor, [s for chain in group for s in chain[2]], everything, terms)
            share = float(weight) / len(groups)
            members += [replace(m, fit=len(fits), weight=share * m.weight) for m in own]
            fits.append(pooled)
            shares.append(share)

    best = min((chain[0] for run in runs for chain in run), key=lambda fit: fit.score)
    if pricer.grammar.has("terms") and effort == "full":
        best = pricer.pruned(terms.step(best, rng, greedy=True, offered=best.program.terms)[0])
    if effort == "full":
        best = terms.priced(fit_program(best.program, everything, rng, best.start, steps=2))
    members.sort(key=lambda member: member.loss + member.cost)
    if effort == "full":
        # The best program, which may lack even a constant effect, takes a share of its own.
        own = replace(_single(best, everything.family).members[0], fit=len(fits), weight=BEST_SHARE)
        members = [own, *(replace(m, weight=m.weight * (1 - BEST_SHARE)) for m in members)]
        fits, shares = [*fits, best], [*(share * (1 - BEST_SHARE) for share in shares), BEST_SHARE]
    return Mixture(everything.family, tuple(fits), tuple(shares), tuple(members), best)
