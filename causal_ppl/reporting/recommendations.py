"""A policy's per-subject results as labelled tables."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from causal_ppl.diagnostics.contrasts import Contrast
from causal_ppl.frames.actions import Actions
from causal_ppl.frames.doses import Doses
from causal_ppl.frames.log import Log
from causal_ppl.inference.estimation.estimates import Draws
from causal_ppl.inference.policy.action_values import Offer
from causal_ppl.inference.policy.decision_rule import Decider, Plan
from causal_ppl.models.objective import Goal
from causal_ppl.models.policy import MatchingPrior
from causal_ppl.runtime import chunks


class Embeddings(NamedTuple):
    """A larger cosine between a subject and a candidate means a better match."""

    subjects: pd.DataFrame
    candidates: pd.DataFrame | None


def plan_table(
    actions: Actions, offer: Offer, goal: Goal, index: pd.Index, plan: Plan, worth: Tensor
) -> pd.DataFrame:
    possible, option = plan.priority.isfinite().cpu().numpy(), plan.option.cpu().numpy()
    totals = plan.totals.cpu()
    labels = np.empty(len(actions.labels) + 1, dtype=object)
    labels[1:] = actions.labels
    dose = (
        np.nan
        if actions.doses is None
        else np.where(possible, actions.doses.decode(plan.dose), np.nan)
    )
    table = {
        "treat": plan.treat.cpu().numpy(),
        "candidate": pd.Series(labels[option * possible], index=index, dtype=object),
        "dose": dose,
        "score": (totals @ worth).numpy(),
        **{
            f"effect_{name}": (totals @ weights).numpy()
            for name, weights in goal.quantities.items()
        },
        "supported": possible & plan.familiar.cpu().numpy(),
        "model_only": offer.is_new.numpy()[option] & possible,
    }
    return pd.DataFrame(table, index=index)


def dose_response(decider: Decider, subjects: Log, offer: Offer, index: pd.Index) -> Draws:
    forecaster = decider.forecaster
    logging, outcomes = forecaster.models.logging, forecaster.models.outcomes
    assert logging.doses is not None
    subjects = logging.with_features(subjects)
    baseline: Log | None = subjects.given(0)
    shift = subjects.weight.new_zeros(len(outcomes), len(subjects))
    if forecaster.control_dose is not None:
        baseline = subjects.given(1, forecaster.control_dose)
    elif forecaster.treats_everyone:
        baseline = None
        shift = torch.cat(
            [forecaster.logged_level(subjects[rows]) for rows in chunks(len(subjects), 4096)]
        ).T
    moments = torch.stack(
        [
            torch.stack(
                [
                    torch.stack(m.moments(subjects.given(subjects.option, dose), baseline))
                    for m in outcomes
                ]
            )
            for dose in offer.doses
        ]
    )  # (doses, outcomes, mean and variance, rows)
    mean, variance = (
        (moments[:, :, 0] - shift).permute(2, 0, 1),
        moments[:, :, 1].permute(2, 0, 1),
    )
    supported = torch.stack(
        [logging.supports(subjects.given(subjects.option, d)) for d in offer.doses], 1
    )
    supported &= subjects.known["inside"][:, None]
    doses, names = logging.doses.decode(offer.doses), list(decider.goal.outcomes)
    repeated = index.repeat(len(doses) * len(names))
    levels = [repeated.get_level_values(level) for level in range(index.nlevels)]
    levels += [np.tile(doses.repeat(len(names)), len(index)), names * (len(doses) * len(index))]
    return Draws(
        pd.MultiIndex.from_arrays(levels, names=[*index.names, "dose", "outcome"]),
        mean.flatten().cpu().numpy(),
        variance.sqrt().flatten().cpu().numpy(),
        extra={"supported": supported.cpu().numpy().ravel().repeat(len(names))},
    )


def dose_shares(log: Log, plan: Plan, doses: Doses) -> pd.DataFrame:
    """The share of treated rows in each cell of doses, as logged and as planned."""
    shares = {}
    for name, dose, given in (
        ("logged", log.dose, log.treated),
        ("recommended", plan.dose, plan.treat),
    ):
        mass = torch.bincount(doses.cell(dose), log.weight * given, len(doses.values))
        shares[name] = normalize(mass, p=1, dim=0).cpu().numpy()
    return pd.DataFrame(shares, index=pd.Index(doses.values.tolist(), name=doses.feature.source))


def dose_gains(contrast: Contrast, doses: Doses) -> Draws:
    """The mean gain if each row's action came at each dose."""
    gains = [contrast.at_dose(dose).mean() for dose in doses.points.tolist()]
    index = pd.Index(doses.values.tolist(), name=doses.feature.source)
    return Draws.of(gains, index, contrast.log.cluster)


def embeddings(decider: Decider, subjects: Log, index: pd.Index, actions: Actions) -> Embeddings:
    policy, x = decider.policy, subjects.x.cpu()
    params = {key: value.cpu() for key, value in decider.params.items()}

    def table(vectors: Tensor, labels: pd.Index) -> pd.DataFrame:
        return pd.DataFrame(normalize(vectors, dim=1).numpy(), index=labels).rename_axis(
            columns="dimension"
        )

    own = table(policy.embed(params, pad(x, (0, decider.goal.size))), index)
    match = next((factor for factor in policy.factors if isinstance(factor, MatchingPrior)), None)
    if match is None:
        return Embeddings(own, None)
    described, labels = actions.options[1:, 2:].float(), pd.Index(actions.labels, name="candidate")
    if decider.pair_columns:
        described, labels = x[:, list(decider.pair_columns)], index
    return Embeddings(own, table(match.embed(policy.params_of(params, match), described), labels))
