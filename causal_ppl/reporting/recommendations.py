"""A policy's per-subject results as labelled tables."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from pandas.api.extensions import take
from pandas.api.internals import create_dataframe_from_blocks
from torch import Tensor
from torch.nn.functional import normalize, pad

from causal_ppl.diagnostics.contrasts import Contrast
from causal_ppl.frames.actions import Actions
from causal_ppl.frames.doses import Doses
from causal_ppl.frames.log import Log
from causal_ppl.inference.estimation.estimates import Estimates, bounds_of_sum
from causal_ppl.inference.policy.action_values import ActionSet
from causal_ppl.inference.policy.allocation.exploration import Chances
from causal_ppl.inference.policy.decision_rule import DecisionRule
from causal_ppl.inference.policy.plans import Plan
from causal_ppl.models.objective import Goal
from causal_ppl.models.policy import MatchingPrior
from causal_ppl.runtime import chunks


class Embeddings(NamedTuple):
    """A larger cosine between a subject and a candidate means a better match."""

    subjects: pd.DataFrame
    candidates: pd.DataFrame | None


def _typed(labels: Sequence[Any]) -> Any:
    """Labels as an array that can hold missing values, in a dtype that Parquet can store."""
    if labels == (None,):
        return pd.Series([np.nan]).array
    array = pd.Series(labels).array
    return pd.array(labels) if array.dtype.kind in "iub" or array.dtype.name == "object" else array


@dataclass(frozen=True)
class PlanTables:
    """Turns plans into the frames that `recommend` returns."""

    actions: Actions
    action_set: ActionSet
    goal: Goal

    @cached_property
    def _labels(self) -> Any:
        labels = _typed(self.actions.labels)
        return np.asarray(labels) if type(labels) is pd.arrays.NumpyExtensionArray else labels

    @cached_property
    def _weights(self) -> np.ndarray:
        return torch.stack([*self.goal.quantities.values()]).numpy()

    @cached_property
    def _names(self) -> pd.Index:
        effects = (f"effect_{name}" for name in self.goal.quantities)
        return pd.Index(
            ["treat", "candidate", "dose", "score", *effects, "supported", "model_only"]
        )

    def decoded(self, doses: Tensor) -> np.ndarray:
        own = self.actions.doses
        return np.full(len(doses), np.nan) if own is None else own.decode(doses)

    def actions_alone(self, option: Tensor, dose: Tensor) -> pd.DataFrame:
        """With no candidate or dose where the option is the control."""
        treat, labels = option.numpy() > 0, take(self._labels, option.numpy() - 1, allow_fill=True)
        doses = np.where(treat, self.decoded(dose), np.nan)
        return pd.DataFrame({"treat": treat, "candidate": labels, "dose": doses})

    def of(self, index: pd.Index, plan: Plan, gradient: Tensor) -> pd.DataFrame:
        parts = plan.treat, plan.priority.isfinite(), plan.option, plan.effects, plan.familiar
        arrays = (part.cpu().numpy() for part in parts)
        return self.of_arrays(index, gradient.numpy(), self.decoded(plan.dose), *arrays)

    def of_arrays(
        self, index: pd.Index, gradient: np.ndarray, dose: np.ndarray, *plan: np.ndarray
    ) -> pd.DataFrame:
        """From whole blocks, since the constructor takes longer than deciding one row does."""
        treat, possible, option, effects, familiar = plan
        count, is_new = len(self._weights), self.action_set.is_new.numpy()[option]
        numbers = [np.where(possible, dose, np.nan), effects @ gradient, self._weights @ effects.T]
        flags = np.array([treat, possible & familiar, possible & is_new])
        labels = take(self._labels, option * possible - 1, allow_fill=True)
        blocks = [
            (flags, np.array([0, count + 4, count + 5])),
            (
                labels[None] if labels.dtype.kind in "mM" or type(labels) is np.ndarray else labels,
                np.array([1]),
            ),
            (np.vstack(numbers), np.arange(2, count + 4)),
        ]
        return create_dataframe_from_blocks(blocks, index, self._names.view())


def with_chances(
    table: pd.DataFrame, chances: Chances, control: Any, is_a_dose: bool
) -> pd.DataFrame:
    """As a log holds them. Where the control is a dose, the dose's chance covers both."""
    treated, option, dose = (
        c.cpu().numpy() for c in (chances.treated, chances.option, chances.dose)
    )
    option, dose = (np.where(table["treat"], part, np.nan) for part in (option, dose))
    if is_a_dose:
        dose = np.where(table["treat"], treated * dose, 1 - treated)
        table = table.assign(dose=table["dose"].where(table["treat"], float(control)))
    return table.assign(propensity=treated, candidate_propensity=option, dose_propensity=dose)


def spend(decision: DecisionRule, plan: pd.DataFrame) -> Estimates:
    """Of every quantity that the objective does not reward."""
    rows = {}
    for name, weights in decision.goal.quantities.items():
        if weights @ decision.usual_gradient <= 0:
            total = float(plan[f"effect_{name}"][plan["treat"]].sum())
            ratio, sd = decision.calibration[int(weights.argmax())].at(total / max(len(plan), 1))
            # Only spends were held against the rows, so a modelled saving has no interval.
            rows[name] = total, total * ratio, np.inf if total < 0 < sd else abs(total) * sd
    predicted, estimate, spread = np.reshape([*rows.values()], (-1, 3)).T
    index = pd.Index([*rows], name="quantity", tupleize_cols=False)
    return Estimates(index, estimate, spread, positive=True, extra={"predicted": predicted})


def dose_response(
    decision: DecisionRule, subjects: Log, action_set: ActionSet, index: pd.Index
) -> Estimates:
    value_model = decision.value_model
    logging, outcomes = value_model.models.logging, value_model.models.outcomes
    assert logging.doses is not None
    subjects = logging.with_features(subjects)
    baseline = None if value_model.baseline is None else subjects.given(*value_model.baseline)
    shift = subjects.weight.new_zeros(len(outcomes), len(subjects))
    if baseline is None:
        shift = torch.cat(
            [value_model.logged_level(subjects[rows]) for rows in chunks(len(subjects), 4096)]
        ).T
    moments = torch.stack(
        [
            torch.stack(
                [
                    torch.stack(m.moments(subjects.given(subjects.option, dose), baseline))
                    for m in outcomes
                ]
            )
            for dose in action_set.doses
        ]
    )  # (doses, outcomes, mean and variance, rows)
    mean, variance = (
        (moments[:, :, 0] - shift).permute(2, 0, 1),
        moments[:, :, 1].permute(2, 0, 1),
    )
    supported = torch.stack(
        [logging.supports(subjects.given(subjects.option, d)) for d in action_set.doses], 1
    )
    assert subjects.in_range is not None
    supported &= subjects.in_range[:, None]
    doses, names = logging.doses.decode(action_set.doses), list(decision.goal.outcomes)
    repeated = index.repeat(len(doses) * len(names))
    unnamed = repeated.set_names([None] * index.nlevels)  # a level may be named by a number
    levels = [unnamed.get_level_values(level) for level in range(index.nlevels)]
    levels += [np.tile(doses.repeat(len(names)), len(index)), names * (len(doses) * len(index))]
    bounds = [bounds_of_sum((1, -1), [mixture.family.bounds] * 2) for mixture in outcomes]
    return Estimates(
        pd.MultiIndex.from_arrays(levels, names=[*index.names, "dose", "outcome"]),
        mean.flatten().cpu().numpy(),
        variance.sqrt().flatten().cpu().numpy(),
        bounds=tuple(np.tile(np.transpose(bounds), len(doses) * len(index))),
        extra={"supported": supported.cpu().numpy().ravel().repeat(len(names))},
    )


def dose_shares(log: Log, plan: Plan, doses: Doses) -> pd.DataFrame:
    """The share of treated rows in each bin of doses, as logged and as planned."""
    shares = {}
    for name, dose, given in (
        ("logged", log.dose, log.treated),
        ("recommended", plan.dose, plan.treat),
    ):
        mass = torch.bincount(doses.bin_of(dose), log.weight * given, len(doses.values))
        shares[name] = normalize(mass, p=1, dim=0).cpu().numpy()
    return pd.DataFrame(shares, index=pd.Index(doses.values.tolist(), name=doses.feature.source))


def dose_gains(contrast: Contrast, doses: Doses) -> Estimates:
    """The mean gain if each row's action came at each dose."""
    gains = [contrast.at_dose(dose).mean() for dose in doses.points.tolist()]
    index = pd.Index(doses.values.tolist(), name=doses.feature.source)
    return Estimates.of(gains, index)


def embeddings(
    decision: DecisionRule, subjects: Log, index: pd.Index, actions: Actions
) -> Embeddings:
    policy, x = decision.policy, subjects.x.cpu()
    params = {key: value.cpu() for key, value in decision.params.items()}

    def table(vectors: Tensor, labels: pd.Index) -> pd.DataFrame:
        return pd.DataFrame(normalize(vectors, dim=1).numpy(), index=labels).rename_axis(
            columns="dimension"
        )

    own = table(policy.embed(params, pad(x, (0, decision.goal.size))), index)
    match = next((factor for factor in policy.factors if isinstance(factor, MatchingPrior)), None)
    if match is None:
        return Embeddings(own, None)
    described, labels = actions.options[1:, 2:].float(), pd.Index(actions.labels, name="candidate")
    if decision.pair_columns:
        described, labels = x[:, list(decision.pair_columns)], index
    return Embeddings(own, table(match.embed(policy.params_of(params, match), described), labels))
