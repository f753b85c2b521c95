"""The migration from format 1, which named records after the classes of release 0.1.0."""

import math
import re
from typing import Any

from causal_ppl.storage.encoding import Reader, Record

# Each class's tag, then its renamed fields as `old>new`. Fields that format 2 lacks are ignored.
_RECORDS = {
    "Fitted": "effect_fit row_count>rows",
    "Learned": "learned",
    "Learner": "learner",
    "Recipe": "recipe",
    "Fingerprint": "fingerprint",
    "Draws": "estimates positive>multiplicative extra>columns",
    "Schema": "schema",
    "Roles": "roles",
    "Covariates": "covariates rules>encoders",
    "NumberRule": "number_encoder",
    "LevelRule": "level_encoder",
    "Feature": "feature",
    "Actions": "actions describe>features",
    "Arms": "arms",
    "Doses": "doses",
    "Models": "models logging>assignment",
    "LoggingPolicy": "assignment",
    "ChoiceFit": "choice_model",
    "DoseRanges": "dose_ranges",
    "Mixture": "ensemble",
    "Member": "member terms>rules",
    "Chains": "chains",
    "Fit": "posterior precision>prior_precision",
    "Program": "program",
    "Noise": "noise",
    "Family": "normal",
    "Student": "student",
    "Bernoulli": "bernoulli",
    "Count": "count",
    "Grammar": "grammar",
    "Strategy": "trained_policy decider>decision offer>actions",
    "Decider": "format_1_rule forecaster>values usual_worth>gradient",
    "Forecaster": "action_value_model",
    "Offer": "action_set",
    "Constants": "constant_actions totals>effects",
    "Goal": "goal",
    "Effect": "effect",
    "Cost": "cost",
    "Operation": "operation",
}
_FAMILY = {"spread": None, "ceiling": 12.0, "intercepts": (0.0, 0.0)}
# The fields that format 2 added, with the values under which a model answers as it did.
_ADDED: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("normal", "student", "bernoulli", "count"), _FAMILY),
    "effect_fit": {"region": None},
    "roles": {
        "costs": (),
        "subject": None,
        "policy_covariates": None,
        "follow_ups": (),
        "missing_at_random": False,
        "take_up": None,
    },
    "effect": {"event": None, "horizon": None, "measure": "rmst"},
    "estimates": {"denominator": None},
    "assignment": {"exclusions": None, "traits": (), "knots": ()},
    "ensemble": {
        "refits": (),
        "shift": (0.0, 0.0),
        "refit_share": 0.0,
        "zeros": None,
        "loss": None,
    },
    "action_value_model": {"shortlist": 24, "finalists": None},
    "action_set": {"stock": None, "contenders": None},
    "format_1_rule": {"first_gradient": None},
    "choice_model": {"sparsity": 0.0},
    "schema": {"groupings": ()},
    "covariates": {"gaps": ()},
    "feature": {"span": (-math.inf, math.inf), "note": ""},
}


class Format1Reader(Reader):
    """Reads format 1's structure as the records of format 2."""

    shareable = ("tensor", "record", "primitive", "factor")

    def read_object(self, encoded: list) -> Any:
        match encoded:
            case ["primitive", str(name), operands, settings]:
                return _part("user_primitive", name, self(operands), self(settings))
            case ["factor", str(name), settings]:
                return _part("user_factor", name, (), self(settings))
        found = super().read_object(encoded)
        return _upgraded(found) if isinstance(found, Record) else found

    def read_container(self, kind: str, parts: list) -> Any:
        match kind, parts:
            case "Positions", _:
                return Record("positions", {"columns": tuple(parts)})
            case "Factor", [int(column), int(shape), float(knot) | int(knot)]:
                return Record("rule_factor", {"column": column, "kind": shape, "knot": knot})
            case "Policy", [int(inputs), tuple(factors)]:
                fields = {"inputs": inputs, "factors": factors, "hidden": (), "sparsity": 0.0}
                return Record("policy", fields)
        return super().read_container(kind, parts)

    def read_model(self, structure: Any) -> Record:
        estimator, settings, fit, predictions = self(structure)
        fields = {"estimator": estimator, "settings": settings, "fit": fit}
        return Record("model", fields | {"probes": {"outcomes": predictions}})


def _part(users_tag: str, name: str, operands: Any, settings: dict[str, Any]) -> Record:
    if name.startswith("user."):
        tag, kind = users_tag, name.removeprefix("user.")
    elif name == "Terms":
        tag, kind, settings = (
            "part",
            "rules",
            {"rules": settings["terms"], "scale": settings["scale"]},
        )
    else:
        tag, kind = "part", re.sub(r"(?<!^)(?=[A-Z])", "_", name).lower()
    if name == "DoseLikelihood":
        settings = settings | {"on_grid": True}
    return Record(tag, {"kind": kind, "operands": operands, "settings": settings})


def _upgraded(record: Record) -> Record:
    tag, *renamed = _RECORDS[record.tag].split()
    names = dict(pair.split(">") for pair in renamed)
    fields = {names.get(name, name): value for name, value in record.fields.items()}
    fields |= _ADDED.get(tag, {})
    if tag == "level_encoder":  # rare missing values were pooled, so they may have been there
        fields["has_missing"] = "" in fields["common"] or fields["has_rare"]
    if tag == "ensemble":  # it added up to `extra` to a variance, in proportion below the `usual`
        extra, usual = fields["unseen"]
        fields["variance_factor"] = 1 + extra / usual
    if tag == "format_1_rule":
        fields["model_weight"] = fields["reads_gains"] * (0.5 if fields["learned"] else 1.0)
        flat = {"predicted": (1.0,), "sd": (0.0,), "floor": -math.inf, "least": 0.0}
        ratios = fields["calibration"].tolist()
        fields["calibration"] = tuple(Record("spend_curve", flat | {"ratio": (r,)}) for r in ratios)
    for key, summary in fields["summaries"].items() if tag == "effect_fit" else ():
        if key[0] == "sensitivity":
            summary[0][["least", "most"]] = -math.inf, math.inf
    if tag == "effect_fit" and fields["extra"] is not None:
        learned = fields["extra"].fields
        tag, fields["policy"] = "policy_fit", learned["strategy"]
        costs = learned["strategy"].fields["decision"].fields["goal"].fields["costs"]
        fields["schema"].fields["roles"].fields |= {
            "costs": tuple(cost.fields["amount"] for cost in costs),
            "subject": learned["subject"],
            "policy_covariates": learned["policy_covariates"],
        }
    return Record(tag, fields)
