"""How much weight the outcome models' gains get, beside the policy's own factors."""

import torch
from torch import Tensor

from causal_ppl.inference.policy.action_values import ActionSet
from causal_ppl.inference.policy.decision_rule import DecisionRule
from causal_ppl.inference.policy.experience import Experience
from causal_ppl.models.policy import softened

# The mean of an exponential prior on the factors' weight: they learn from noisier scores. With a
# small chance the models miss most of the effect, and the slope may then be of any size.
FACTOR_SHARE, FAR_OFF = 0.15, 0.05
MOST = 0.99  # a model weight of zero is the weighting estimator's
QUANTILES = (torch.arange(1_000, dtype=torch.float64) + 0.5) / 1_000


def model_weight(decision: DecisionRule, action_set: ActionSet, unseen: Experience) -> float:
    """A posterior mean, from rows that neither half has seen.

    The factors' weight is the slope of the residuals on how the factors differ from the models,
    among the actions that an even blend of the two would take.
    """
    parts = [_moments(decision, action_set, part) for part in unseen.parts()]
    moments = torch.cat(parts, 1).double().cpu()
    (covariance, variance), noise = moments.sum(1), moments[0].square().sum()
    error = noise.sqrt() / variance.clamp(min=1e-30)
    usual, far = -FACTOR_SHARE * (-QUANTILES).log1p(), (1 + 6 * error) * QUANTILES
    slopes, prior = torch.stack([usual, far]), usual.new_tensor([[1 - FAR_OFF], [FAR_OFF]])
    misfit = (covariance - slopes * variance) ** 2 / (2 * noise + 1e-30)
    return 1 - float((prior.log() - misfit).flatten().softmax(0) @ slopes.clamp(max=MOST).flatten())


def _moments(decision: DecisionRule, action_set: ActionSet, rows: Experience) -> Tensor:
    """Each row's part in the slope's numerator and in its denominator."""
    policy, params, choice = decision.policy, decision.params, rows.choice(decision, action_set)
    embedding = policy.embed(params, choice.subject)
    gap = policy.utilities(params, embedding, choice) - rows.gain
    whom, log_probs = softened(*policy.with_users(params, embedding, choice, rows.gain + gap / 2))
    treat = whom.sigmoid().clamp(min=float(decision.value_model.treats_everyone))
    probs = treat[:, None, None] * log_probs.exp()
    mean = (probs * gap).sum((1, 2))
    weight = rows.at_logged(probs) * rows.inverse * (rows.at_logged(gap) - mean)
    weight -= (1 - treat) * rows.control * mean
    variance = (probs * gap**2).sum((1, 2)) - mean**2
    return rows.weight * torch.stack([weight * rows.residual, variance])
