"""Spotting text that is not what it seems: numbers, dates, and one label spelled two ways."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

from causal_ppl.frames.table import folded, listing

# Up to this many labels, codes such as "1" or "36 months" serve well as categories.
FEW_CODES = 12
JUDGED_LABELS = 2_000

# Every repeat is bounded, so that no text can make a match slow.
_DIGITS = r"[.,]?\d[\d.,'’\s]{0,40}"
_CURRENCY = r"[A-Z]{0,3}[$€£¥₹]\s?|[A-Z]{3}\s"
_MONTH = r"[^\W\d]{3,9}\.?"
_DAY = r"\d{1,2}(?:st|nd|rd|th|\.)?"
_CLOCK = r"\d{1,4}:\d\d(?::\d\d(?:[.,]\d{1,9})?)?(?:\s?[AaPp][Mm])?"
_PLAIN = re.compile(r"-?\d{0,40}\.?\d{1,40}(?:e[+-]?\d{1,3})?")
_NUMBER = re.compile(
    rf"['(+\-−–\s]{{0,3}}(?:{_CURRENCY})?[-−]?{_DIGITS}(?:[eE][+-]?\d{{1,3}})?"
    r"[%$€£¥₹)\-\s]{0,3}(?:\s[A-Z]{3})?"
)
_MEASURE = re.compile(
    rf"(?:[<>≤≥~+\-−]\s?|[^\W\d]{{1,3}}\.?\s(?=\d{{1,9}}[.,]\d))?(?:{_CURRENCY})?{_DIGITS}"
    r"(?:[^\W\d]|[°/.]){0,12}"
)
_DATE = re.compile(
    r"(?:\d{4}[-/.]\d{1,2}[-/.]\d{1,2}|\d{1,2}[-/.]\s?\d{1,2}[-/.]\s?\d\d(?:\d\d)?"
    rf"|(?:{_MONTH},?\s)?(?:{_DAY}[-\s]{_MONTH},?[-\s]\d\d(?:\d\d)?|{_MONTH}\s{_DAY},?\s\d{{4}})"
    r"|\d{4}年\d{1,2}月\d{1,2}日)(?:[\s,T].{0,40})?"
)
_TIME = re.compile(
    rf"(?:-?\d{{1,6}}\sdays?,?\s\+?)?{_CLOCK}|(?:19|20)\d\d[-/](?:0\d|1[0-2])"
    r"|(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]{0,6}[-\s]\d\d(?:\d\d)?"
)
_NO_VALUE = {"", "n/a", "n.a.", "na", "nan", "null", "none", "#n/a", "-", "--", "–", "—", "?", "."}


def trimmed(label: Any) -> Any:
    return label.strip() if isinstance(label, str) else label


def are_codes(labels: Sequence[Any]) -> bool:
    """A few labels of bare digits."""
    return len(labels) <= FEW_CODES and all(str(label).isdigit() for label in labels)


def refuse_disguised_text(name: Any, labels: Sequence[Any]) -> None:
    """Numbers or dates held as text must never pass for categories."""
    texts = [str(label).strip() for label in labels[:JUDGED_LABELS]]
    many = len(texts) > FEW_CODES
    dates = [text for text in texts if _DATE.fullmatch(text) or (many and _TIME.fullmatch(text))]
    if _prevail(dates, texts):
        raise ValueError(
            f"Column {name!r} holds dates or times as text, such as {listing(dates, 2)}. Convert "
            "it with pandas.to_datetime, giving the format, or pandas.to_timedelta. If they are "
            "codes, use .astype('category')."
        )
    numbers = [t for t in texts if _NUMBER.fullmatch(t) or (many and _MEASURE.fullmatch(t))]
    if _prevail(numbers, texts):
        odd = list(islice((text for text in map(str, labels) if not _PLAIN.fullmatch(text)), 4))
        raise ValueError(
            f"Column {name!r} holds numbers as text, such as {listing(odd or numbers, 3)}. Read "
            "the file with decimal=, thousands= or na_values=, or strip the symbols and use "
            "pandas.to_numeric. If they are codes, use .astype('category')."
        )


def _prevail(found: list[str], texts: list[str]) -> bool:
    """Whether `found` are at least half of the texts that stand for a value."""
    return bool(found) and 2 * len(found) >= sum(t.casefold() not in _NO_VALUE for t in texts)


def refuse_near_spellings(name: Any, spellings: Iterable[str], what: str) -> None:
    seen: dict[str, str] = {}
    for spelling in (unicodedata.normalize("NFC", spelling) for spelling in spellings):
        first = seen.setdefault(folded(spelling), spelling)
        if first != spelling:
            raise ValueError(
                f"Column {name!r} has the {what} {first!r} and {spelling!r}, which differ only by "
                "case or spaces. Spell them alike, for example with .str.strip().str.lower(), or "
                "rename one if they really differ."
            )
