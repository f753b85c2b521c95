"""Files as people save them, read with plain pandas: the clean log, or a message with the cause."""

import io

import openpyxl
import pandas as pd
import pytest
from fixtures.tables import assert_same_log, learn, make_log, nester
from pandas.testing import assert_frame_equal

import causal_ppl as cp

CLEAN = make_log().assign(mailed=lambda t: t.mailed.map({0: "holdout", 1: "email"}))
CSV = CLEAN.to_csv(index=False, lineterminator="\n")
HEADER, *LINES = CSV.splitlines()
COMMAS = "," * HEADER.count(",")


def log_of(table):
    return learn(table, control="holdout")[1]


def joined(*lines):
    return "\n".join(lines) + "\n"


def read(text, **options):
    return pd.read_csv(io.BytesIO(text.encode()), **options)


def written(table, **options):
    return table.to_csv(index=False, **options)


def with_cell(name, value):
    return CLEAN.assign(**{name: CLEAN[name].astype(object).mask(CLEAN.index == 200, value)})


READABLE = {
    "windows": "\ufeff" + CSV.replace("\n", "\r\n"),
    "with its index": CLEAN.to_csv(),
    "all quoted": written(CLEAN, quoting=1),
    "blank lines": joined("", HEADER, "", *LINES[:9], "", *LINES[9:], "", ""),
    "empty rows": joined(HEADER, COMMAS, *LINES[:9], COMMAS, *LINES[9:], COMMAS),
    "empty columns": CSV.replace("\n", ",,\n"),
    "spaces around values": joined(HEADER, *(line.replace(",", " , ") for line in LINES)),
    "true and false": written(CLEAN.assign(member=CLEAN.member.map({0: "FALSE", 1: "TRUE"}))),
}
# The text, what the message must say, and the options that the message leads to.
MISREAD = {
    "semicolons": (written(CLEAN, sep=";"), "sep=';'", {"sep": ";"}),
    "tabs": (written(CLEAN, sep="\t"), r"sep='\\t'", {"sep": "\t"}),
    "quoted semicolons": (written(CLEAN, sep=";", quoting=1), "sep=';'", {"sep": ";"}),
    "semicolons and decimal commas": (
        written(CLEAN, sep=";", decimal=","),
        "sep=';'",
        {"sep": ";", "decimal": ","},
    ),
    "decimal commas": (written(CLEAN, decimal=","), "numbers as text.*decimal=", {"decimal": ","}),
    "thousands": (
        written(CLEAN.assign(spend=CLEAN.spend.map("{:,}".format))),
        "'spend' holds numbers as text.*thousands=",
        {"thousands": ","},
    ),
    "title row": (joined("Spring mailing" + COMMAS, COMMAS, CSV), "skiprows=", {"skiprows": 2}),
    "bare title": (joined("Spring mailing", CSV), "skiprows=", {"skiprows": 1}),
    "spaces after commas": (
        CSV.replace(",", ", "),
        "' spend'.*skipinitialspace",
        {"skipinitialspace": True},
    ),
    "note below": (joined(CSV, "Source: CRM"), "in 1 of 241 rows.*notes", {"nrows": 240}),
    "header repeated": (joined(CSV, HEADER), r"'mailed' \(1 rows\)", {"nrows": 240}),
}


@pytest.mark.parametrize("form", READABLE)
def test_a_csv_file_gives_the_clean_log(form):
    assert_same_log(log_of(read(READABLE[form])), log_of(CLEAN))


@pytest.mark.parametrize("form", MISREAD)
def test_a_misread_csv_file_gets_a_message_that_leads_to_the_clean_log(form):
    text, message, options = MISREAD[form]
    with pytest.raises(ValueError, match=message):
        log_of(read(text))
    assert_same_log(log_of(read(text, **options)), log_of(CLEAN))


@pytest.mark.parametrize("cell", ["-", " ", "?", "#DIV/0!", "12 (est.)", "1\u00a0"])
@pytest.mark.parametrize("name", ["member", "spend", "sales"])
def test_one_stray_cell_is_shown(name, cell):
    with pytest.raises(ValueError, match=f"'{name}' holds numbers as text") as caught:
        log_of(read(written(with_cell(name, cell))))
    assert repr(cell) in str(caught.value)


def test_columns_that_pandas_shifted_get_a_warning():
    table = CLEAN[["sales", "spend", "age"]].assign(a=CLEAN.member, b=CLEAN.index % 2, c=1)
    header, *lines = written(table).splitlines()
    shifted = read(joined(header, *(line + "," for line in lines)))
    with pytest.warns(cp.CausalWarning, match=r"'c', is empty.*index_col=False"):
        learn(shifted, covariates=("spend",), treatment="a")


def test_an_arm_that_pandas_reads_as_missing_is_explained():
    with pytest.raises(ValueError, match=r"'mailed'.*'None'.*keep_default_na=False"):
        log_of(read(CSV.replace("holdout", "None")))


def workbook(table, above=(), below=()):
    book, file = openpyxl.Workbook(), io.BytesIO()
    for row in (*above, list(table), *table.itertuples(index=False), *below):
        book.active.append(list(row))
    book.save(file)
    return pd.read_excel(file)


def test_a_workbook_gives_the_clean_fit():
    table = workbook(CLEAN.astype({"age": str}), below=[[], [None, None, " "], [None] * 8])
    fitted, clean = (nester(control="holdout").fit(data) for data in (table, CLEAN))
    assert_frame_equal(fitted.average_effect(), clean.average_effect())


@pytest.mark.parametrize(
    ("table", "rows", "message"),
    [
        (CLEAN, {"above": [["Spring mailing"], []]}, "title rows.*skiprows="),
        (CLEAN, {"below": [[], [None, None, "Total", *[None] * 4, 731.5]]}, "1 of 241.*totals"),
        (with_cell("spend", "1,5"), {}, "'spend' holds numbers as text, such as '1,5'"),
        (CLEAN.rename(columns={"age": "age\n"}), {}, r"'age\\n'.*spaces"),
    ],
)
def test_a_misread_workbook_gets_a_message_with_the_cause(table, rows, message):
    with pytest.raises(ValueError, match=message):
        log_of(workbook(table, **rows))
