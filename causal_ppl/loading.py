"""Opening a saved model."""

import os

import torch

from causal_ppl import storage
from causal_ppl.base import Fitted, State
from causal_ppl.ctpm import CTPM
from causal_ppl.frames.actions import Actions, Arms
from causal_ppl.frames.covariates import Covariates, LevelRule, NumberRule
from causal_ppl.frames.doses import Doses
from causal_ppl.frames.features import Feature
from causal_ppl.frames.fingerprints import Fingerprint
from causal_ppl.frames.schema import Roles, Schema
from causal_ppl.inference.assignment.choice_model import ChoiceFit
from causal_ppl.inference.assignment.propensities import DoseRanges, LoggingPolicy
from causal_ppl.inference.ensemble.learning import Recipe
from causal_ppl.inference.ensemble.mixture import Chains, Mixture
from causal_ppl.inference.ensemble.pooling import Member
from causal_ppl.inference.estimation.estimates import Draws
from causal_ppl.inference.estimation.nuisance import Learner, Models
from causal_ppl.inference.fitting.gauss_newton import Fit
from causal_ppl.inference.policy.action_values import Forecaster, Offer
from causal_ppl.inference.policy.decision_rule import Decider
from causal_ppl.inference.policy.trained_policy import Constants, Strategy
from causal_ppl.models.families import FAMILIES, Noise
from causal_ppl.models.grammar import Grammar
from causal_ppl.models.objective import Cost, Effect, Goal, Operation
from causal_ppl.models.program import Program
from causal_ppl.nester import NESTER
from causal_ppl.queries.decisions import Learned

# These names and their fields are format 1. Changing one needs a new format and a migration.
RECORDS: list[type] = [
    *(Fitted, Learned, Schema, Roles, Covariates, NumberRule, LevelRule, Feature, Fingerprint),
    *(Actions, Arms, Doses, Learner, Recipe, Grammar, Models, LoggingPolicy, DoseRanges, ChoiceFit),
    *(Mixture, Member, Chains, Fit, Program, Noise, *FAMILIES.values(), Draws),
    *(Strategy, Decider, Forecaster, Offer, Constants, Goal, Effect, Cost, Operation),
]


def load(path: str | os.PathLike) -> NESTER | CTPM:
    """Open a file written by `save`. Nothing in it is executed, and no class is imported for it.

    A primitive or policy factor of your own must be defined before the call.
    """

    def build(content: tuple) -> NESTER | CTPM:
        name, settings, fitted, probe = content
        model = {"NESTER": NESTER, "CTPM": CTPM}[name](**settings)
        fits = [fit for mixture in fitted.models.outcomes for fit in (*mixture.fits, mixture.best)]
        sized = all(
            fit.covariance.shape == (fit.program.size, len(fit.mean)) == fit.covariance.T.shape
            for fit in fits
        )
        if not sized or not torch.allclose(fitted.probe(), probe, rtol=1e-5):
            raise storage.ModelFileError(
                f"The model in {path} no longer computes what it did when it was saved. If it uses "
                "a primitive of your own, define that class as it was, and no other of that name."
            )
        model._state = State(fitted)
        return model

    return storage.read(path, RECORDS, build)
