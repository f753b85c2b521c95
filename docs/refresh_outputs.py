"""Run some pages' examples, and rewrite the `text` block under each: `python <this> README.md`."""

import ast
import io
import re
import sys
import tempfile
import warnings
from contextlib import chdir, redirect_stdout
from pathlib import Path

import pandas as pd

import causal_ppl as cp

EXAMPLE = re.compile(r"^(```python\n((?s:.*?))^```\n)(\n```text\n(?s:.*?)^```\n)?", re.M)


def printed(code: str, names: dict) -> str:
    """What each statement prints or, if it is a table or a number, displays."""
    parts = []
    for statement in ast.parse(code).body:
        is_shown = isinstance(statement, ast.Expr)
        with redirect_stdout(io.StringIO()) as stream:
            value = (eval if is_shown else exec)(ast.unparse(statement), names)
            if isinstance(value, pd.DataFrame | pd.Series | float | tuple):
                print(value)
        parts.append("\n".join(map(str.rstrip, stream.getvalue().splitlines())))
    return "\n\n".join(filter(None, parts))


def refreshed(page: str) -> str:
    names = {"__name__": "example"}

    def with_output(example: re.Match) -> str:
        output = printed(example[2], names)
        return example[1] + f"\n```text\n{output}\n```\n" * bool(example[3])

    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        return EXAMPLE.sub(with_output, page)


if __name__ == "__main__":
    warnings.simplefilter("ignore", cp.CausalWarning)
    pd.set_option("display.width", 110, "display.max_columns", 20)
    for path in map(Path, sys.argv[1:]):
        path.write_text(refreshed(path.read_text("utf-8")), "utf-8")
