"""Properties of encoding, and fuzzing of the text detectors, on seeded random input."""

import datetime
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from fixtures.tables import assert_same_log, learn, make_log
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from causal_ppl.frames import columns
from causal_ppl.frames.covariates import Covariates
from causal_ppl.frames.fingerprints import Fingerprint, match_rows

pytestmark = pytest.mark.filterwarnings("ignore::causal_ppl.CausalWarning")
quick = settings(max_examples=40, derandomize=True, deadline=None, database=None)

CLEAN = make_log(60)
FLOATS = st.floats(-1e300, 1e300) | st.just(np.nan)
WHOLE = st.lists(st.integers(-100, 100) | st.none(), min_size=2, max_size=60)
LEVELS = st.lists(st.sampled_from(["a", "b", "é", "d e", None]), min_size=30, max_size=60)
CELLS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(2**70), 2**70),
    st.floats(),
    st.decimals(allow_nan=False),
    st.text(max_size=8),
    st.binary(max_size=3),
    st.dates(),
    st.datetimes(),
    st.times(),
    st.timedeltas(datetime.timedelta(-(10**5)), datetime.timedelta(10**5)),
    st.lists(st.integers(), max_size=1),
)


def encoded(values, later=None, dtype=None):
    frame = pd.Series(values, dtype=dtype).to_frame("column")
    encoders = Covariates.learn(frame, ["column"])
    return encoders.encode(frame if later is None else pd.Series(later).to_frame("column"))[0]


@quick
@given(st.lists(FLOATS, min_size=1, max_size=60), st.lists(FLOATS, min_size=1, max_size=9))
def test_any_numbers_encode_centred_and_any_later_numbers_bounded(values, later):
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        assert (encoded(values).mean(0).abs() < 1e-5).all()
        assert (encoded(values, later).abs() < 20).all()


@quick
@given(WHOLE, st.integers(-20, 20), st.integers(-(10**6), 10**6))
def test_units_do_not_change_the_encoding(values, power, shift):
    numbers = np.array(values * 5, dtype=float)
    torch.testing.assert_close(encoded((numbers + shift) * 2.0**power), encoded(numbers))


@quick
@given(WHOLE, st.sampled_from(["Int8", "Int64", "float32", "Float64", "int16[pyarrow]", object]))
def test_the_dtype_of_numbers_does_not_change_the_encoding(values, dtype):
    assert encoded(values, dtype=dtype).equal(encoded(values, dtype=float))


@quick
@given(LEVELS, st.permutations(["a", "b", "é", "d e", "unused"]))
def test_levels_are_matched_by_value(values, order):
    expected = encoded(values, dtype=object)
    for dtype in ("string", "string[pyarrow]", pd.CategoricalDtype(order)):
        assert encoded(values, dtype=dtype).equal(expected)
        assert encoded(values, pd.Series(values, dtype=dtype), object).equal(expected)


@quick
@given(WHOLE | LEVELS, st.data())
def test_a_row_encodes_alike_alone_and_in_a_batch(values, data):
    row = data.draw(st.integers(0, len(values) - 1))
    assert encoded(values, [values[row]]).equal(encoded(values)[[row]])


@quick
@given(st.permutations(range(len(CLEAN))), st.permutations(list(CLEAN)))
def test_the_order_of_rows_and_columns_only_reorders_the_log(rows, names):
    table = CLEAN.assign(shop=CLEAN.index % 25)
    shuffled = learn(table.iloc[rows][["shop", *names]], cluster="shop")[1]
    assert_same_log(shuffled, learn(table, cluster="shop")[1][rows], 1e-6)


@quick
@given(st.lists(st.integers(0, 9), min_size=60, max_size=60), st.floats(1e-9, 1e9))
def test_weights_count_only_relative_to_each_other(weights, factor):
    table = CLEAN.assign(w=np.where(CLEAN.index < 40, np.add(weights, 1), weights))
    scaled = learn(table.assign(w=table.w * factor), weights="w")[1]
    assert_same_log(scaled, learn(table[table.w > 0], weights="w")[1], 1e-9)


@quick
@given(st.integers(-(2**53), 2**53), st.integers(-(2**53), 2**53))
def test_a_whole_number_is_one_level_however_it_is_held(number, other):
    forms = (number, float(number), np.int64(number), str(number), f" {number} ")
    assert set(map(columns.level_key, forms)) == {str(number)}
    assert (columns.level_key(float(other)) == str(number)) == (other == number)


@settings(quick, max_examples=300)
@given(st.lists(CELLS, min_size=1, max_size=3), st.lists(CELLS, min_size=1, max_size=3))
@example([False, True, 2.996155224770527e307], [None])
@example([None, 1.929868153955269e76], [None])
def test_any_cells_are_encoded_or_refused_by_name(cells, later):
    try:
        result = encoded(cells * 6, pd.Series(later, dtype=object), object)
    except (ValueError, TypeError) as error:
        assert "'column'" in str(error)
    else:
        assert result.isfinite().all()


@quick
@given(
    st.lists(st.floats(-1e9, 1e9), min_size=13, max_size=30),
    st.sampled_from(["", "$", "€ ", "CHF ", "'"]),
    st.sampled_from(["", ",", ".", " ", "\u202f", "'"]),
    st.sampled_from([".", ","]),
    st.sampled_from(["", "%", " €", " "]),
)
def test_numbers_in_any_local_style_are_never_categories(values, before, group, mark, after):
    style = str.maketrans({",": group, ".": mark})
    texts = [before + f"{value:,.2f}".translate(style) + after for value in values]
    with pytest.raises(ValueError, match="as text"):
        encoded(texts * 5)


@pytest.mark.parametrize("seed", range(10))
def test_a_fingerprint_tells_fitted_rows_from_new_ones(seed):
    rng = np.random.default_rng(seed)
    fitted, new = rng.integers(0, 2**64, (2, 100_000), dtype=np.uint64)
    live = Fingerprint.of(fitted, 0)
    for fingerprint in (live, Fingerprint(live.bits, live.chance, live.total)):
        assert fingerprint.recognises(fitted[:8], 1)
        assert fingerprint.recognises(np.concatenate([fitted[:100], new[:900]]), 1)
        assert not fingerprint.recognises(new, 1)
        assert not fingerprint.recognises(new[:3].repeat(100), 1)


@quick
@given(st.integers(0, 2**32), st.floats(1, 6), st.integers(20, 2_000))
def test_new_rows_that_equal_fitted_ones_by_chance_count_as_new(seed, digits, rows):
    patterns = np.random.default_rng(seed).geometric(10**-digits, (2, rows))
    fitted, new = (pd.util.hash_array(side) for side in patterns)
    assume(sorted(fitted) != sorted(new))
    assert not Fingerprint.of(fitted, 0).recognises(new, 1)


def test_a_saved_fingerprint_cannot_confirm_a_guessed_row():
    rng = np.random.default_rng(0)
    live = Fingerprint.of(rng.integers(0, 2**64, 1_000, dtype=np.uint64), 0)
    assert np.unpackbits(live.bits.numpy()).mean() > 0.05  # the share of wrong guesses that pass


@quick
@given(st.lists(st.integers(0, 9), min_size=1), st.randoms(use_true_random=False))
def test_copies_of_a_row_pair_off_with_different_fitted_rows(values, random):
    fitted = np.array(values, dtype=np.uint64)
    shuffled = np.array([*random.sample(values, len(values)), 99], dtype=np.uint64)
    *places, stranger = match_rows(shuffled, fitted)
    assert stranger == -1
    assert sorted(places) == list(range(len(values)))
    assert (fitted[places] == shuffled[:-1]).all()
