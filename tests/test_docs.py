"""The examples in the README, the manual and the docstrings run, and links lead somewhere."""

import ast
import doctest
import pydoc
import re
from pathlib import Path

import pandas as pd
import pytest

import causal_ppl as cp

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


@pytest.mark.filterwarnings("ignore::causal_ppl.CausalWarning")
@pytest.mark.parametrize(
    "page",
    [PAGES[0], *(pytest.param(p, marks=pytest.mark.slow) for p in PAGES[1:] if examples(p))],
    ids=lambda page: page.stem,
)
def test_a_pages_examples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    names = {"__name__": "example"}
    for code in examples(page):
        for statement in ast.parse(code).body:
            if isinstance(statement, ast.Expr):
                shown = eval(compile(ast.Expression(statement.value), page.name, "eval"), names)
                assert_says_something(shown, ast.unparse(statement))
            else:
                exec(compile(ast.Module([statement], []), page.name, "exec"), names)


def assert_says_something(shown, source):
    """A table that the manual shows has rows, and estimates that lie inside their intervals."""
    if isinstance(shown, pd.DataFrame):
        assert len(shown), source
        if {"estimate", "lower", "upper"} <= set(shown):
            given = shown.dropna(subset="estimate")
            assert len(given) and given.estimate.between(given.lower, given.upper).all(), source


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_name_that_a_page_mentions_exists(page):
    for name in re.findall(r"`(?:cp|causal_ppl)\.([\w.]*\w)", page.read_text(encoding="utf-8")):
        assert pydoc.locate(f"causal_ppl.{name}") is not None, name


@pytest.mark.slow
@pytest.mark.parametrize("estimator", [cp.NESTER, cp.CTPM])
def test_docstring_examples_print_what_they_show(estimator):
    example = doctest.DocTestParser().get_doctest(
        estimator.__doc__, {}, estimator.__name__, None, 0
    )
    result = doctest.DocTestRunner().run(example)
    assert result.attempted
    assert not result.failed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_to_files(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []
