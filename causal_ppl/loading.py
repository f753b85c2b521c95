"""Opening a saved model."""

import os

from causal_ppl import storage
from causal_ppl.ctpm import CTPM
from causal_ppl.frozen import FrozenPolicy
from causal_ppl.nester import NESTER
from causal_ppl.queries.analysis import Analysis
from causal_ppl.runtime import default_modes


@default_modes()
def load(path: str | os.PathLike) -> NESTER | CTPM | FrozenPolicy:
    """Open a file written by `save`. Nothing in it is executed, and no class is imported for it.

    A primitive or policy factor of your own must be defined before the call.
    """
    saved = storage.load(path)
    try:
        if saved.estimator == FrozenPolicy._tag:
            return FrozenPolicy._opened(saved)
        model = {NESTER._tag: NESTER, CTPM._tag: CTPM}[saved.estimator](**saved.settings)
    except (AttributeError, KeyError, TypeError) as error:
        raise storage.damaged(path, error) from error
    model._fit = Analysis(saved.fitted)
    return model
