"""Writing a model to a file, and opening one of any released format."""

import os
from pathlib import Path

from causal_ppl.storage.container import ModelFileError, read, write
from causal_ppl.storage.encoding import Reader, Writer
from causal_ppl.storage.format_1 import Format1Reader
from causal_ppl.storage.saved_model import SavedModel
from causal_ppl.storage.schema import build, describe


def save(model: SavedModel, path: str | os.PathLike) -> None:
    writer = Writer(describe)
    write(writer(model), writer.tensors, path)


def load(path: str | os.PathLike) -> SavedModel:
    source = Path(path).expanduser()
    source.open("rb").close()  # safetensors reports every failure to open as a missing file
    try:
        number, structure, tensors = read(source)
        reader = Format1Reader(tensors).read_model if number == 1 else Reader(tensors)
        model = build(reader(structure), {})
        is_same = model.computes_as_saved()
    except ModelFileError:
        raise
    except Exception as error:
        raise damaged(path, error) from error
    if not is_same:
        raise ModelFileError(
            f"The model in {path} no longer computes what it did when it was saved. If it uses a "
            "primitive or policy factor of your own, define that class as it was, and no other of "
            "that name."
        )
    return model


def damaged(path: str | os.PathLike, error: Exception) -> ModelFileError:
    return ModelFileError(
        f"{path} is not a causal_ppl model, or is truncated or damaged ({str(error)[:200]}). Save "
        "the model again."
    )
