"""A user's scikit-learn models of the outcomes and of treatment, stacked with ours."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from sklearn.base import clone
from sklearn.utils.validation import has_fit_parameter
from torch import Tensor

from causal_ppl.frames.features import Feature
from causal_ppl.frames.log import Log
from causal_ppl.frames.schema import Schema
from causal_ppl.runtime import note

SHARES = torch.linspace(0, 1, 41, dtype=torch.float64)


@dataclass(frozen=True)
class UserModels:
    """They read the encoded covariates in their own units; an outcome model, then the action."""

    outcome: Any
    propensity: Any
    covariates: tuple[Feature, ...]
    action: tuple[Feature, ...]
    acting: tuple[int, ...]  # the action's columns that vary

    @classmethod
    def of(cls, outcome: Any, propensity: Any, schema: Schema) -> UserModels | None:
        if outcome is None and propensity is None:
            return None
        for name, model, method in (
            ("outcome_model", outcome, "predict"),
            ("propensity_model", propensity, "predict_proba"),
        ):
            is_model = hasattr(model, "get_params") and not isinstance(model, type)
            if model is not None and not (is_model and hasattr(model, method)):
                raise TypeError(
                    f"`{name}` takes an instance of a scikit-learn model with `{method}`, not "
                    f"{repr(model)[:60]}."
                )
        actions = schema.actions
        if propensity is not None and (not actions.arms or schema.roles.propensity is not None):
            raise ValueError(
                "`propensity_model` learns the chance of not being a control, so it needs "
                "treatment arms and no known `propensity`."
            )
        varies = [bool(actions.arms), bool(actions.doses), *[True] * len(actions.features[2:])]
        acting = tuple(np.flatnonzero(varies).tolist())
        return cls(outcome, propensity, schema.covariates.features, actions.features, acting)

    def table(self, log: Log, with_action: bool) -> np.ndarray:
        parts = [_decoded(log.x, self.covariates)]
        if with_action:
            action = _decoded(log.inputs().action, self.action) * log.treated.cpu().numpy()[:, None]
            parts.append(action[:, self.acting])
        return np.column_stack(parts)

    def fit(self, log: Log, y: Tensor, seed: int) -> UserFits:
        def fitted(model: Any, target: Tensor, with_action: bool) -> Any:
            if model is None:
                return None
            model = clone(model)
            settings = model.get_params()
            unseeded = [k for k in settings if k.endswith("random_state") and settings[k] is None]
            model.set_params(**dict.fromkeys(unseeded, seed % 2**31))
            rows, target = log[~target.isnan()], target[~target.isnan()]
            weight = (rows.weight / rows.weight.mean()).cpu().numpy()
            weighs = weight.min() < weight.max() and has_fit_parameter(model, "sample_weight")
            extras = {"sample_weight": weight} if weighs else {}
            return model.fit(self.table(rows, with_action), target.cpu().numpy(), **extras)

        return UserFits(
            self,
            tuple(fitted(self.outcome, own, True) for own in y.T),
            fitted(self.propensity, log.treated.long(), False),
            (log.y.new_zeros(y.shape[1]), 0.0),
        )


def _decoded(values: Tensor, features: tuple[Feature, ...]) -> np.ndarray:
    centres, scales = np.array([(f.center, f.scale) for f in features]).reshape(-1, 2).T
    decoded = values.double().cpu().numpy() * scales + centres
    is_whole = [feature.kind in ("flag", "whole") for feature in features]
    return np.where(is_whole, decoded.round(), decoded)


@dataclass(frozen=True)
class UserFits:
    models: UserModels
    outcome: tuple[Any, ...]
    propensity: Any
    shares: tuple[Tensor, float]  # theirs: in each outcome, and in the propensity

    def alone(self) -> UserFits:
        return replace(self, shares=(torch.ones_like(self.shares[0]), 1.0))

    def outcomes(self, log: Log, ours: Tensor) -> Tensor:
        if self.models.outcome is None or not self.shares[0].any() or not len(log):
            return ours
        table = self.models.table(log, with_action=True)
        theirs = ours.new_tensor(np.stack([_mean(model, table) for model in self.outcome], 1))
        return ours.lerp(theirs, self.shares[0].to(ours))

    def treated(self, log: Log, ours: Tensor) -> Tensor:
        if self.propensity is None or not self.shares[1] or not len(log):
            return ours
        theirs = _mean(self.propensity, self.models.table(log, with_action=False))
        return ours.lerp(ours.new_tensor(theirs), self.shares[1])


def _mean(model: Any, table: np.ndarray) -> np.ndarray:
    if hasattr(model, "predict_proba"):
        return model.predict_proba(table) @ model.classes_.astype(float)
    return np.ravel(model.predict(table))


def best_shares(
    log: Log, ours: Tensor, theirs: Tensor, our_chance: Tensor, their_chance: Tensor
) -> tuple[Tensor, float]:
    """Theirs, by squared error in each outcome and by log loss in the propensity."""
    gap, error = theirs - ours, log.y[:, : ours.shape[1]] - ours
    outcomes = log.weight @ (gap * error) / (log.weight @ gap**2).clamp(min=1e-300)

    def height(share: float) -> float:
        chance = our_chance.lerp(their_chance, share)
        return float(log.weight @ chance.where(log.treated, 1 - chance).clamp(min=1e-12).log())

    return outcomes.clamp(0, 1), max(SHARES.tolist(), key=height)


def note_shares(fits: UserFits | None, schema: Schema) -> None:
    if fits is None:
        return
    shares = [
        f"{share:.0%} in {name!r}"
        for model, names, own in (
            (fits.models.outcome, schema.roles.outcomes, fits.shares[0].tolist()),
            (fits.propensity, [schema.roles.treatment], [fits.shares[1]]),
        )
        for name, share in zip(names, own, strict=True)
        if model is not None
    ]
    note(
        f"In doubly robust estimates, your own models have a weight of {', '.join(shares)}. A "
        "saved file keeps their part in the stored summaries, but scores new rows without them."
    )
