"""Training the policy's factors by SVI on the doubly robust, or inverse-propensity, objective."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.infer import Trace_ELBO
from torch import Tensor
from tqdm.auto import tqdm

from causal_ppl.inference.estimation.nuisance import Nuisance
from causal_ppl.inference.fitting.gradient_descent import Adam, clearly_positive, first_values
from causal_ppl.inference.policy.action_values import Menu, Offer
from causal_ppl.inference.policy.decision_rule import Decider
from causal_ppl.models.policy import Choice

BATCH_CELLS = 40_000
IMITATION_STEPS, STEPS, CHECK_EVERY, PATIENCE = 60, 300, 20, 2
SOFTNESS = 0.3  # of the targets that the factors first imitate, in typical gains
VALIDATION_SHARE = 0.25

Reward = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Experience:
    """Training rows: their menus, and the logged corrections to what the menus expect."""

    menu: Menu
    logged: Tensor  # (rows, options, doses): 1 / probability at the logged action, else 0
    chance: Tensor  # (rows, options, doses): the logging policy's probabilities
    control: Tensor  # 1 / probability on baseline rows, else 0
    residual: Tensor  # (rows, totals)
    weight: Tensor

    @classmethod
    def of(cls, decider: Decider, menu: Menu, offer: Offer, nuisance: Nuisance) -> "Experience":
        log, forecaster = nuisance.log, decider.forecaster
        full, acting = nuisance.models[0].logging, forecaster.models.logging
        inverse = 1 / nuisance.probability(log.option)[1]
        option = menu.option.expand(len(log), -1)
        hit = (option == log.option[:, None])[..., None]
        chance = (
            acting.treated(menu.subjects)[:, None]
            * acting.options(menu.subjects).gather(1, option - 1)
        )[..., None]
        control = inverse * ~log.treated
        if full.doses is not None:
            cell = full.doses.cell(log.dose)
            cells = full.cells(log.x, log.options[log.option]).gather(1, cell[:, None])[:, 0]
            inverse = inverse / cells.clamp(min=1e-3)
            hit = hit & (cell[:, None] == torch.arange(len(offer.doses)).to(cell))[:, None]
            chance = chance * acting.cells(menu.subjects.x[:, None], log.options[menu.option])
            if forecaster.control_dose is not None:
                control = inverse * (
                    cell == full.doses.cell(log.dose.new_tensor([forecaster.control_dose]))
                )
        residual = nuisance.residual
        if not decider.reads_gains:
            menu, residual = _without_outcome_model(menu, log.y, log.treated, inverse, control)
        padded = torch.nn.functional.pad(residual, (0, decider.goal.size - residual.shape[1]))
        parts = (
            hit * inverse[:, None, None],
            chance,
            control,
            padded,
            log.weight / log.weight.mean(),
        )
        return cls(menu, *(part.float() for part in parts))

    def __getitem__(self, rows: Tensor) -> "Experience":
        parts = (self.logged, self.chance, self.control, self.residual, self.weight)
        return Experience(self.menu[rows], *(part[rows] for part in parts))

    def values(
        self, decider: Decider, worth: Tensor, treat: Tensor, action: Tensor, shrink: bool
    ) -> Tensor:
        """Each row's score of a stochastic plan, in typical gains."""
        ratio, mass = (action * self.logged).sum((1, 2)), torch.ones_like(treat)
        if shrink:
            # Shrinking the control's residual alike lets errors in the baseline cancel.
            ratio = _shrunk(ratio)
            mass = (self.chance * _shrunk(action / self.chance.clamp(min=1e-6))).sum((1, 2))
        residual = (self.residual * (decider.relative(worth) / decider.units).to(action)).sum(1)
        expected = (action * decider.gains(self.menu, worth)).sum((1, 2))
        possible = self.menu.allowed.flatten(1).any(1)
        return (
            self.weight * possible * treat * (expected + (ratio - mass * self.control) * residual)
        )


def _shrunk(weight: Tensor) -> Tensor:
    return 16 * weight / (weight**2 + 16)


def _without_outcome_model(
    menu: Menu, y: Tensor, treated: Tensor, inverse: Tensor, control: Tensor
) -> tuple[Menu, Tensor]:
    """Each arm's weighted mean in place of the outcome model: self-normalised weighting."""
    acted = (inverse * treated) @ y / (inverse * treated).sum()
    baseline = control @ y / control.sum() if not treated.all() else acted
    totals = menu.totals.clone()
    totals[: y.shape[1]] = (acted - baseline).to(totals)[:, None, None, None]
    return replace(menu, totals=totals), y - acted.where(treated[:, None], baseline)


def _worths(decider: Decider, rows: int, rng: np.random.Generator) -> Tensor:
    """A net worth per row: half unpriced, the rest with a price on one total that can be spent."""
    worth = decider.relative(decider.usual_worth)
    spendable = np.flatnonzero(worth.numpy() <= 0)
    prices = np.zeros((rows, len(worth)))
    drawn = rng.exponential(0.5, rows) * (rng.random(rows) < 0.5)
    if len(spendable):
        prices[np.arange(rows), rng.choice(spendable, rows)] = drawn
    return (worth - torch.from_numpy(prices)) / decider.units


def objective_of(decider: Decider, batch: Experience, worth: Tensor, rows: float) -> Reward:
    """The policy's Pyro factor: effective rows times a unit-free objective."""

    def reward(whom: Tensor, log_probs: Tensor) -> Tensor:
        treat = torch.ones_like(whom) if decider.forecaster.treats_everyone else whom.sigmoid()
        return rows * batch.values(decider, worth, treat, log_probs.exp(), shrink=True).mean()

    return reward


def _imitation_of(gain: Tensor, allowed: Tensor, rows: float) -> Reward:
    target = (gain / SOFTNESS).masked_fill(~allowed, -1e9).flatten(1).softmax(1).view_as(
        gain
    ) * allowed
    treat = ((target * gain).sum((1, 2)) / SOFTNESS).sigmoid()

    def reward(whom: Tensor, log_probs: Tensor) -> Tensor:
        whom_fit = -torch.nn.functional.binary_cross_entropy_with_logits(whom, treat)
        return rows * (whom_fit + (target * log_probs).sum((1, 2)).mean())

    return reward


def train_policy(
    decider: Decider,
    experience: Experience,
    offer: Offer,
    restarts: int,
    rng: np.random.Generator,
    bar: tqdm | None,
) -> Decider:
    """Choose among restarts, and the gains alone, on the first rows; the order must be random."""
    count = len(experience.weight)
    held = max(1, int(VALIDATION_SHARE * count))
    check, check_worth = experience[torch.arange(held)], _worths(decider, held, rng)
    size = int(np.clip(BATCH_CELLS // experience.logged[0].numel(), 96, 256))
    elbo = Trace_ELBO(max_plate_nesting=0)

    def held_out(candidate: Decider) -> Tensor:
        with torch.no_grad():
            choice = candidate.choice(check.menu, offer, check_worth)
            whom, action = candidate.policy.logits(candidate.params, choice, candidate.learned)
            chosen = (
                torch.zeros_like(action)
                .flatten(1)
                .scatter_(1, action.flatten(1).argmax(1, True), 1.0)
                .view_as(action)
            )
            treat = ((chosen * whom).sum((1, 2)) > 0) | candidate.forecaster.treats_everyone
            return check.values(
                candidate, check_worth, treat.float(), chosen, shrink=not candidate.reads_gains
            )

    def run() -> tuple[Tensor, Decider]:
        params = first_values(decider.policy.priors(), experience.weight, rng)
        adam, results = Adam(params.values()), []

        def guide(choice: Choice, reward: Reward) -> None:
            for key, value in params.items():
                pyro.sample(f"policy_{key}", dist.Delta(value, event_dim=value.dim()))

        for step in range(1 - IMITATION_STEPS * decider.reads_gains, STEPS + 1):
            batch, worth = (
                experience[torch.from_numpy(rng.integers(held, count, size))],
                _worths(decider, size, rng),
            )
            choice = decider.choice(batch.menu, offer, worth)
            reward = objective_of(decider, batch, worth, count - held)
            if step <= 0:
                reward = _imitation_of(choice.gain, choice.allowed, count - held)
                choice = choice._replace(gain=torch.zeros_like(choice.gain))
            with torch.enable_grad(), pyro.poutine.block():
                adam.step(
                    elbo.differentiable_loss(decider.policy, guide, choice, reward) / count, 0.05
                )
            if step >= 0 and step % CHECK_EVERY == 0:
                trained = replace(
                    decider, params={key: value.detach().clone() for key, value in params.items()}
                )
                results.append((held_out(trained), trained))
                best = int(np.argmax([float(values.mean()) for values, _ in results]))
                if len(results) - 1 - best >= PATIENCE + 2 * (not decider.reads_gains):
                    break
        if bar is not None:
            bar.update()
        return results[best]

    values, trained = run()
    plain = held_out(replace(trained, learned=False)) if decider.reads_gains else None
    # Restarts are for choosing among corrections, so they wait for a sign that any is needed.
    if plain is None or clearly_positive(values - plain, 1.0):
        runs = [(values, trained), *(run() for _ in range(restarts - 1))]
        values, trained = max(runs, key=lambda result: float(result[0].mean()))
    return replace(trained, learned=plain is None or clearly_positive(values - plain, 2.5))
