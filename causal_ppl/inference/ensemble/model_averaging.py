"""Structural uncertainty: sample the rules of each leading base model, and pool the samples."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from tqdm.auto import tqdm

from causal_ppl.inference.ensemble.mixture import Mixture
from causal_ppl.inference.ensemble.pooling import Member, pool
from causal_ppl.inference.fitting.gauss_newton import STEPS, Fit, fit_program
from causal_ppl.inference.search.pruning import pruned
from causal_ppl.inference.search.rule_search import RuleSearch
from causal_ppl.inference.search.scoring import Scorer
from causal_ppl.models.families import Family
from causal_ppl.models.likelihood import Likelihood
from causal_ppl.models.rules import Rule
from causal_ppl.runtime import draw_seed, run_all

CHAINS, ROUNDS, FEW_ROUNDS, BURN_IN = 4, 5, 3, 1
# Past these rows, a base model below this weight gets less time.
SLOW_ROWS, MINOR_WEIGHT = 3_000, 0.3
MANY_ROWS = 10_000  # from here on, one short chain for each base model
BEST_SHARE = 0.05


class Chain(NamedTuple):
    best: Fit
    last: Fit
    sets: list[tuple[Rule, ...]]


def single(fit: Fit, family: Family) -> Mixture:
    member = Member(0, tuple(range(len(fit.program.rules))), fit.mean, fit.loss, fit.cost, 1.0)
    return Mixture(family, (fit,), (1.0,), (member,), fit)


def run_chain(rules: RuleSearch, fit: Fit, restart: bool, rounds: int, seed: int) -> Chain:
    """Sample sets of rules; on a restart, from half of the rules and from new networks."""
    rng, known = np.random.default_rng(seed), fit.program.rules
    rounds = min(rounds, 2 + len(known) // 2)
    if restart:
        half = [rule for rule in known if rng.random() < 0.5]
        start, steps = (None, STEPS) if fit.program.has_many_modes else (fit.start, 2)
        fit = fit_program(fit.program.base_model, rules.likelihood, rng, start, steps)
        fit = rules.step(fit, rng, greedy=True, offered=half)[0] if half else rules.scored(fit)
    best, sets = fit, []
    for step in range(rounds):
        # Once other rules have had their chance, the lost ones may come back, if still needed.
        fit, sampled = rules.step(fit, rng, False, also=known if restart and step == 1 else ())
        best = min(best, fit, key=lambda option: option.score)
        sets += sampled if step >= min(BURN_IN, rounds // 3) else []
    return Chain(best, fit, sets)


def _chains(
    best_models: list[tuple[Fit, float]],
    scorer: Scorer,
    effort: str,
    rng: np.random.Generator,
    n_jobs: int | None,
    bar: tqdm | None,
) -> list[list[Chain]]:
    many = len(scorer.rules.likelihood) > MANY_ROWS
    if effort == "quick" or (effort == "lean" and many) or not scorer.grammar.has("terms"):
        return [[Chain(fit, fit, [fit.program.rules])] for fit, _ in best_models]
    short = effort == "lean" or many
    slow = len(scorer.rules.likelihood) > SLOW_ROWS

    def plan(fit: Fit, weight: float) -> list[int]:
        """The rounds of each of a base model's chains."""
        if short:
            return [FEW_ROUNDS if fit.program.is_linear else 1]
        if slow and weight < MINOR_WEIGHT:
            return [FEW_ROUNDS - 1]
        most = CHAINS - slow - (slow and fit.program.has_many_modes)
        return [ROUNDS] * max(1, round(most * weight))

    plans = [plan(*model) for model in best_models]
    tasks = [
        (scorer.rules, fit, chain > 0, rounds, draw_seed(rng))
        for (fit, _), own in zip(best_models, plans, strict=True)
        for chain, rounds in enumerate(own)
    ]
    chains = iter(run_all(run_chain, tasks, n_jobs, bar))
    return [[next(chains) for _ in own] for own in plans]


def average(
    best_models: list[tuple[Fit, float]],
    scorer: Scorer,
    everything: Likelihood,
    effort: str,
    rng: np.random.Generator,
    n_jobs: int | None,
    bar: tqdm | None,
) -> Mixture:
    """The mixture of the best models, with its weights estimated on `everything`."""
    rules = scorer.rules
    runs = _chains(best_models, scorer, effort, rng, n_jobs, bar)
    fits: list[Fit] = []
    shares, members = [], []
    for (fit, weight), run in zip(best_models, runs, strict=True):
        # Restarted networks lie in different modes, whose parameters cannot be averaged.
        groups = [[chain] for chain in run] if fit.program.has_many_modes else [run]
        for group in groups:
            sets, share = [rules for chain in group for rules in chain.sets], weight / len(groups)
            anchor = _common_anchor([chain.last for chain in group])
            if everything is not rules.likelihood:
                anchor = fit_program(anchor.program, everything, rng, anchor.start, steps=2)
            pooled, own = pool(anchor, sets, everything, rules)
            members += [replace(m, fit=len(fits), weight=share * m.weight) for m in own]
            fits.append(pooled)
            shares.append(share)
    members.sort(key=lambda member: member.score)
    best = min((chain.best for run in runs for chain in run), key=lambda fit: fit.score)
    mixture = Mixture(everything.family, tuple(fits), tuple(shares), tuple(members), best)
    if effort != "full":
        return mixture
    if best.program.rules:
        best = rules.step(best, rng, greedy=True, offered=best.program.rules)[0]
    best = pruned(best, rules, rng) if scorer.grammar.has("terms") else best
    best = rules.scored(fit_program(best.program, everything, rng, best.start, steps=2))
    sample = everything.sample(4_000).log
    treated = sample[sample.treated] if sample.treated.sum() > 1 else sample
    # With no control arm, contrasts are against the mean dose.
    return _led_by(best, mixture).widened(
        treated, treated.given(int(not scorer.setting.has_control))
    )


def _common_anchor(fits: list[Fit]) -> Fit:
    """The best fit, with each base model weight as free as any of the chains needed it to be."""
    best = min(fits, key=lambda fit: fit.score)
    kept = best.program.base_model.size
    loosest = torch.stack([fit.precision[:kept] for fit in fits]).amin(0)
    return replace(best, precision=torch.cat([loosest, best.precision[kept:]]))


def _led_by(best: Fit, mixture: Mixture) -> Mixture:
    """Give the best program, which may lack even a constant effect, a share of its own."""
    rest = 1 - BEST_SHARE
    own = replace(single(best, mixture.family).members[0], fit=len(mixture.fits), weight=BEST_SHARE)
    return replace(
        mixture,
        fits=(*mixture.fits, best),
        weights=(*(weight * rest for weight in mixture.weights), BEST_SHARE),
        members=(own, *(replace(m, weight=m.weight * rest) for m in mixture.members)),
        best=best,
    )
