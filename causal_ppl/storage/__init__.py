"""The file format, and its migrations."""

from causal_ppl.storage.container import FORMAT, ModelFileError
from causal_ppl.storage.files import damaged, load, save
from causal_ppl.storage.saved_model import SavedModel

__all__ = ["FORMAT", "ModelFileError", "SavedModel", "damaged", "load", "save"]
