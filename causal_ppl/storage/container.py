"""The file: safetensors, whose header holds a format number, a JSON structure and a checksum."""

import hashlib
import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

FORMAT = 2


class ModelFileError(ValueError):
    """A file that cannot be opened as a model."""


def checksum(structure: str, tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(structure.encode())
    for name in sorted(tensors):
        digest.update(f"{name}{tensors[name].dtype}{list(tensors[name].shape)}".encode())
        digest.update(tensors[name].numpy().tobytes())
    return digest.hexdigest()


def write(tree: Any, tensors: dict[str, Tensor], path: str | os.PathLike) -> None:
    """Write beside the target and then rename, so that a failure leaves an earlier file whole."""
    target = Path(path).expanduser().resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {target.parent}. Create it first.")
    structure = json.dumps(tree, separators=(",", ":"), allow_nan=False)
    header = {
        "causal_ppl": str(FORMAT),
        "structure": structure,
        "sha256": checksum(structure, tensors),
    }
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        draft = Path(folder, "model")
        with draft.open("wb") as file:
            file.write(safetensors.torch.save(tensors, header))
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)


def read(path: Path) -> tuple[int, Any, dict[str, Tensor]]:
    """The format number, the structure and the tensors."""
    with safetensors.safe_open(path, "pt") as file:
        header = file.metadata() or {}
        if "causal_ppl" not in header:
            raise ValueError("it has no format number")
        if int(header["causal_ppl"]) > FORMAT:
            raise ModelFileError(
                f"{path} is in format {header['causal_ppl']}, newer than this version reads "
                f"({FORMAT}). Upgrade causal-ppl."
            )
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    if header["sha256"] != checksum(header["structure"], tensors):
        raise ValueError("its checksum does not match")
    return int(header["causal_ppl"]), json.loads(header["structure"]), tensors
