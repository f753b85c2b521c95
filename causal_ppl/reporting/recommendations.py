"""A policy's per-subject results as labelled tables."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from causal_ppl.diagnostics.contrasts import Contrast
from causal_ppl.frames.actions import Actions
from causal_ppl.frames.doses import Doses
from causal_ppl.frames.log import Log
from causal_ppl.inference.estimation.estimates import Estimates, bounds_of_sum
from causal_ppl.inference.policy.action_values import ActionSet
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


def plan_table(
    actions: Actions,
    action_set: ActionSet,
    goal: Goal,
    index: pd.Index,
    plan: Plan,
    gradient: Tensor,
) -> pd.DataFrame:
    possible, option = plan.priority.isfinite().cpu().numpy(), plan.option.cpu().numpy()
    effects = plan.effects.cpu()
    dose = (
        np.nan
        if actions.doses is None
        else np.where(possible, actions.doses.decode(plan.dose), np.nan)
    )
    table = {
        "treat": plan.treat.cpu().numpy(),
        "candidate": _typed(actions.labels).take(option * possible - 1, allow_fill=True),
        "dose": dose,
        "score": (effects @ gradient).numpy(),
        **{
            f"effect_{name}": (effects @ weights).numpy()
            for name, weights in goal.quantities.items()
        },
        "supported": possible & plan.familiar.cpu().numpy(),
        "model_only": action_set.is_new.numpy()[option] & possible,
    }
    return pd.DataFrame(table, index=index)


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
    return Estimates(index, estimate, spread, extra={"predicted": predicted})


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
