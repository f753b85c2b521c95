"""The file format, and its migrations."""

from causal_ppl.storage.container import FORMAT, ModelFileError, read, write

__all__ = ["FORMAT", "ModelFileError", "read", "write"]
