"""Models whose structure came from a sample, with their weights brought up to all the rows."""

from collections.abc import Sequence
from dataclasses import replace

from causal_ppl.frames.log import Log
from causal_ppl.inference.ensemble.mixture import Mixture
from causal_ppl.inference.estimation.complier_models import ComplierModels
from causal_ppl.inference.estimation.learner import Models
from causal_ppl.inference.fitting.updating import Equations, equations, updated
from causal_ppl.models.likelihood import Likelihood

Sums = list[list[Equations]]  # of one block: for each ensemble, and each of its fits


def _searched(models: Models) -> tuple[Mixture, ...]:
    return (models.main,) if isinstance(models, ComplierModels) else models.outcomes


def has_tables(models: Models) -> bool:
    """What a sample's tables of levels leave unadjusted, further rows would take for an effect."""
    return any(fit.program.tables for own in _searched(models) for fit in own.fits)


def sums_of(models: Models, log: Log) -> Sums:
    log, found = models.modelled(models.logging.with_features(log)), []
    for column, mixture in enumerate(_searched(models)):
        rows = log if mixture.zeros is None else log[~mixture.zeros.hold(log.inputs().action)]
        likelihood = Likelihood.of(rows, rows.y[:, column].contiguous(), mixture.family)
        found.append([equations(fit, likelihood) for fit in (mixture.best, *mixture.fits)])
    return found


def with_sums(models: Models, blocks: Sequence[Sums], narrows: bool) -> Models:
    mixtures = []
    for column, mixture in enumerate(_searched(models)):
        best, *fits = (
            updated(fit, [block[column][place] for block in blocks], narrows)
            for place, fit in enumerate((mixture.best, *mixture.fits))
        )
        mixtures.append(replace(mixture, best=best, fits=tuple(fits)))
    if isinstance(models, ComplierModels):
        return models.with_main(mixtures[0])
    return replace(models, outcomes=tuple(mixtures))
