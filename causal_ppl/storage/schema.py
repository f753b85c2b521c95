"""Format 2: every kind of saved record, with its tag and its fields.

Tags and saved names are the format. Classes and attributes are free to change: where a saved name
is not the attribute's, the table says `saved=attribute`.
"""

from typing import Any

import numpy as np
from torch import Tensor

from causal_ppl import models
from causal_ppl.frames.actions import Actions, Arms
from causal_ppl.frames.bins import LevelBins, NumberBins
from causal_ppl.frames.covariates import Covariates, LevelEncoder, NumberEncoder
from causal_ppl.frames.doses import Doses
from causal_ppl.frames.features import Feature
from causal_ppl.frames.fingerprints import Fingerprint
from causal_ppl.frames.follow_up import FollowUp
from causal_ppl.frames.gaps import Gap
from causal_ppl.frames.groupings import Grouping
from causal_ppl.frames.restrictions import Quota
from causal_ppl.frames.schema import Roles, Schema
from causal_ppl.frames.shapes import Slope, Step
from causal_ppl.inference.assignment.choice_model import ChoiceFit
from causal_ppl.inference.assignment.dose_ranges import DoseRanges
from causal_ppl.inference.assignment.exclusions import Exclusions
from causal_ppl.inference.assignment.propensities import LoggingPolicy
from causal_ppl.inference.assignment.region import Region
from causal_ppl.inference.ensemble.mixture import Mixture, Refit
from causal_ppl.inference.ensemble.pooling import Member
from causal_ppl.inference.ensemble.projection import Summary
from causal_ppl.inference.estimation.complier_models import ComplierModels
from causal_ppl.inference.estimation.estimates import Estimates
from causal_ppl.inference.estimation.learner import Models
from causal_ppl.inference.fitted import Fitted, FittedPolicy
from causal_ppl.inference.fitting.gauss_newton import Fit
from causal_ppl.inference.fitting.nuts import Chains
from causal_ppl.inference.policy.action_values import ActionSet, ActionValueModel
from causal_ppl.inference.policy.allocation.limits import Limits
from causal_ppl.inference.policy.allocation.posted_prices import PostedPrices
from causal_ppl.inference.policy.constant_actions import ConstantActions
from causal_ppl.inference.policy.decision_rule import DecisionRule
from causal_ppl.inference.policy.spend_curves import SpendCurve
from causal_ppl.inference.policy.trained_policy import TrainedPolicy
from causal_ppl.models import families
from causal_ppl.models.factors import Factor
from causal_ppl.models.objective import Operation
from causal_ppl.models.primitive import Positions
from causal_ppl.models.rules import Rules
from causal_ppl.models.zeros import Zeros
from causal_ppl.storage.container import ModelFileError
from causal_ppl.storage.encoding import Record
from causal_ppl.storage.format_1_policy import Format1Rule
from causal_ppl.storage.saved_model import SavedModel

MAX_FACTORS = 32  # in a rule; a damaged file could otherwise ask for a huge table

_FIT = "schema models region fingerprint seed rows=row_count notes summaries"
_FAMILY = "center scale spread ceiling intercepts"
_RULE = (
    "values=value_model goal policy params gradient=usual_gradient units calibration pair_columns "
    "model_weight first_gradient"
)
RECORDS: dict[str, tuple[type, str]] = {
    "model": (SavedModel, "estimator settings fit=fitted probes"),
    "effect_fit": (Fitted, _FIT),
    "policy_fit": (FittedPolicy, f"{_FIT} policy"),
    "fingerprint": (Fingerprint, "bits chance total"),
    "estimates": (
        Estimates,
        "index estimate sd df bounds multiplicative=positive columns=extra denominator",
    ),
    "explanation": (Summary, "parts estimate sd stability fidelity spread"),
    "step": (Step, "bins inside"),
    "slope": (Slope, "source side origin fill limits note"),
    "number_bins": (NumberBins, "source cuts kind missing is_flag"),
    "level_bins": (LevelBins, "source keys spellings"),
    # Reading a table
    "schema": (Schema, "roles covariates actions groupings"),
    "roles": (
        Roles,
        "covariates outcomes treatment control dose candidate candidate_features weights cluster "
        "propensity candidate_propensity dose_propensity costs subject policy_covariates "
        "follow_ups missing_at_random take_up",
    ),
    "follow_up": (FollowUp, "outcome event horizon measure"),
    "covariates": (Covariates, "encoders left_out gaps"),
    "gap": (Gap, "left right slope kinds"),
    "grouping": (Grouping, "source part zone common size hidden"),
    "number_encoder": (NumberEncoder, "source kind fill low high features"),
    "level_encoder": (LevelEncoder, "source flagged common has_rare has_missing features"),
    "feature": (Feature, "name source center scale kind negation span note"),
    "actions": (Actions, "arms candidate labels flagged features=describe options doses"),
    "arms": (Arms, "source labels"),
    "doses": (Doses, "feature values lower upper nodes shares median"),
    # Predicting
    "models": (Models, "assignment=logging outcomes"),
    "complier_models": (ComplierModels, "assignment=logging outcomes complier share pilot is_weak"),
    "assignment": (
        LoggingPolicy,
        "treated_share arm option dose doses ranges uniform_dose exclusions traits knots",
    ),
    "exclusions": (Exclusions, "never always score"),
    "choice_model": (ChoiceFit, "features shares params sparsity"),
    "dose_ranges": (DoseRanges, "column level low high"),
    "ensemble": (
        Mixture,
        "family fits weights members best chains refits variance_factor shift refit_share zeros "
        "loss",
    ),
    "zeros": (Zeros, "options dose"),
    "refit": (Refit, "program mean weight rules"),
    "region": (Region, "columns blends low high edges gaps"),
    "spread": (families.Spread, "program mean usual"),
    "member": (Member, "fit rules mean loss cost weight"),
    "chains": (Chains, "draws stats"),
    "posterior": (
        Fit,
        "program mean covariance prior_precision=precision noise loss training_loss cost anchor",
    ),
    "program": (models.Program, "root"),
    "rule_factor": (Factor, "column kind knot"),
    "noise": (families.Noise, "scale shape cluster_variance"),
    "normal": (families.Family, _FAMILY),
    "saturating": (families.Saturating, f"{_FAMILY} low high"),
    "student": (families.Student, _FAMILY),
    "bernoulli": (families.Bernoulli, _FAMILY),
    "count": (families.Count, _FAMILY),
    "amount": (families.Amount, f"{_FAMILY} dispersion"),
    "hazard": (models.Hazard, f"{_FAMILY} knots cumulative measure"),
    "grammar": (models.Grammar, "name extra without"),
    # Deciding
    "trained_policy": (TrainedPolicy, "models decision actions=action_set constants columns"),
    "decision_rule": (DecisionRule, _RULE),
    "format_1_rule": (Format1Rule, _RULE),
    "spend_curve": (SpendCurve, "predicted ratio sd floor least"),
    "action_value_model": (ActionValueModel, "models control_dose shortlist finalists"),
    "action_set": (ActionSet, "options logged is_new familiar charges doses stock contenders"),
    "constant_actions": (ConstantActions, "option dose effects level"),
    "limits": (Limits, "share weights amounts stock quotas"),
    "quota": (Quota, "setting source labels rows"),
    "posted_prices": (PostedPrices, "gradient net prices has_twins"),
    "policy": (models.Policy, "inputs factors hidden sparsity"),
    "goal": (models.Goal, "objective sign outcomes costs"),
    "effect": (models.Effect, "outcome per event horizon measure"),
    "cost": (models.Cost, "amount"),
    "operation": (Operation, "symbol left right"),
}
# The built-in kinds of the record "part", which has `kind`, `operands` and `settings`.
PARTS: dict[str, type] = {
    "add": models.Add,
    "subtract": models.Subtract,
    "multiply": models.Multiply,
    "divide": models.Divide,
    "if_then_else": models.IfThenElse,
    "exp": models.Exp,
    "constant": models.Constant,
    "treated": models.Treated,
    "affine": models.Affine,
    "curve": models.Curve,
    "shifted_curve": models.ShiftedCurve,
    "rules": Rules,
    "levels": models.Levels,
    "subset": models.Subset,
    "transform": models.Transform,
    "network": models.Network,
    "two_towers": models.TwoTowers,
    "kernel": models.Kernel,
    "match": models.Match,
    "subject_prior": models.SubjectPrior,
    "matching_prior": models.MatchingPrior,
    "dose_likelihood": models.DoseLikelihood,
}
_USERS_OWN: dict[str, Any] = {
    "user_primitive": models.Primitive,
    "user_factor": models.PolicyFactor,
}
_TAGS = {kind: tag for tag, (kind, _) in RECORDS.items()}
_KINDS = {kind: name for name, kind in PARTS.items()}


def _attributes(tag: str) -> dict[str, str]:
    names = (name.split("=") for name in RECORDS[tag][1].split())
    return {pair[0]: pair[-1] for pair in names}


def describe(value: Any) -> Record | None:
    """The record of one of the library's objects, with its fields as they are."""
    if tag := _TAGS.get(type(value)):
        return Record(
            tag, {saved: getattr(value, name) for saved, name in _attributes(tag).items()}
        )
    if isinstance(value, Positions):
        return Record("positions", {"columns": tuple(value)})
    if not isinstance(value, models.Primitive | models.PolicyFactor):
        return None
    fields = {"operands": getattr(value, "operands", ()), "settings": value.settings}
    if type(value) in _KINDS:
        return Record("part", {"kind": _KINDS[type(value)], **fields})
    _require_rebuildable(value, fields["operands"])
    tag = "user_primitive" if isinstance(value, models.Primitive) else "user_factor"
    return Record(tag, {"kind": type(value).__name__, **fields})


def build(value: Any, built: dict[int, Any]) -> Any:
    """Objects in place of records. It constructs only listed classes, and imports nothing."""
    if isinstance(value, Record):
        if id(value) not in built:
            built[id(value)] = _construct(value, built)
        return built[id(value)]
    if isinstance(value, dict):
        return {key: build(part, built) for key, part in value.items()}
    if isinstance(value, tuple | list):
        return type(value)(build(part, built) for part in value)
    return value


def _construct(record: Record, built: dict[int, Any]) -> Any:
    if (tag := record.tag) in RECORDS:
        fields = {name: record.fields[saved] for saved, name in _attributes(tag).items()}
        return RECORDS[tag][0](**build(fields, built))
    fields = build(record.fields, built)
    if tag == "positions":
        return Positions(fields["columns"])
    if tag == "part":
        kind = PARTS[fields["kind"]]
    elif (kind := _USERS_OWN[tag].registry.get(f"user.{fields['kind']}")) is None:
        raise ModelFileError(
            f"The model uses the part {str(fields['kind'])[:80]!r}, which is not defined here. "
            "Import or define that class, then load again."
        )
    if kind is Rules and any(len(rule) > MAX_FACTORS for rule in fields["settings"]["rules"]):
        raise ValueError("a rule is too long")
    return kind(*fields["operands"], **fields["settings"])


def _require_rebuildable(part: models.Primitive | models.PolicyFactor, operands: Any) -> None:
    """Only the settings are saved, so a user's class must be the same when built from them."""
    problem = TypeError(
        f"{type(part).__name__} cannot be saved, because its `settings` do not rebuild it. Pass "
        "every argument of its constructor on to super().__init__, by keyword."
    )
    try:
        twin = type(part)(*operands, **part.settings)
    except TypeError as error:
        raise problem from error
    for name, value in vars(part).items():
        comparable = isinstance(
            value, int | float | str | list | tuple | dict | np.ndarray | Tensor
        )
        if comparable and repr(value) != repr(vars(twin).get(name)):
            raise problem
