"""Converters for the operators of `ai.onnx.ml` that look up categories, or make or read maps."""

from __future__ import annotations

import numpy as np

from anyshape.dims import eq, le
from anyshape.frontends.layers.formula import Formula
from anyshape.frontends.onnx.context import NodeContext
from anyshape.frontends.onnx.registry import ML, Entry, Maps, Strings, converter
from anyshape.frontends.onnx.scores import class_labels, picked, rows_of
from anyshape.frontends.onnx.strings import UNUSED
from anyshape.graph import Array, Value
from anyshape.graph.dtypes import FLOAT32, INT32, INT64, is_float

_MOST_SLOTS_PER_KEY = 16  # for a table that keys index directly; sparser ones are searched


def _comparable(n: NodeContext, x: Entry | None, keys: Array) -> tuple[Formula, Array]:
    """Returns the elements of `x` and the `keys` as numbers that are equal where those are."""
    n.expect(isinstance(x, Value | Strings), "the input must be a tensor")
    has_strings = keys.dtype == object
    n.expect(isinstance(x, Strings) == has_strings, "it looks up strings among numbers, or back")
    if isinstance(x, Strings):
        return Formula(n.b, x.codes), n.scope.model.codes(keys)
    assert isinstance(x, Value)
    return Formula(n.b, x), keys


def _positions(n: NodeContext, given: Entry | None, keys: Array) -> Value:
    """The last position of each element among the `keys`, or their count. NaN finds NaN."""
    b, (x, keys) = n.b, _comparable(n, given, keys)
    if is_float(x.value.dtype):
        keys = b.evaluate(b.sort_keys(b.constant(keys, x.value.dtype)))
        x = Formula(b, b.sort_keys(x.value))
    x, count = x.to(INT64), len(keys)
    if not count:
        return b.full(x.value.shape, 0, INT64)
    distinct, from_end = np.unique(keys[::-1].astype(INT64), return_index=True)
    places, low, high = count - 1 - from_end, int(distinct[0]), int(distinct[-1])
    if high - low < _MOST_SLOTS_PER_KEY * count:
        table = np.full(high - low + 2, count)
        table[distinct - low] = places
        slots = ((x >= low) & (x <= high)).choose(x - low, high - low + 1)
        return b.gather(b.constant(table), slots.value)
    ordered, left = b.constant(distinct), len(distinct)
    below = Formula(b, b.full(x.value.shape, 0, INT64))
    while left > 1:
        probe, left = below + left // 2, left - left // 2
        below = (x >= b.gather(ordered, probe.value)).choose(probe, below)
    is_found = x.apply("eq", b.gather(ordered, below.value))
    return is_found.choose(b.gather(b.constant(places), below.value), count).value


def _mapped(n: NodeContext, keys: Array, values: Array, unknown: object) -> Value | Strings:
    n.expect(keys.ndim == values.ndim == 1, "keys and values must be vectors")
    n.expect(len(keys) == len(values), f"it has {len(keys)} keys but {len(values)} values")
    table = np.concatenate([values, np.array([unknown], values.dtype)])
    return picked(n, table, _positions(n, n.inputs[0], keys))


def _listed(n: NodeContext, stem: str) -> Array:
    """The attribute that starts with `stem`, and ends in its type."""
    if n.has(f"{stem}_tensor"):
        return n.tensor(f"{stem}_tensor")
    if n.has(f"{stem}_strings"):
        return np.array(n.texts(f"{stem}_strings"), object)
    if n.has(f"{stem}_floats"):
        return np.array(n.reals(f"{stem}_floats"), FLOAT32)
    return np.array(n.integers(f"{stem}_int64s"), INT64)


def _unknown(n: NodeContext, values: Array) -> object:
    if n.has("default_tensor"):
        return n.tensor("default_tensor").item()
    if values.dtype == object:
        return n.text("default_string", UNUSED)
    if is_float(values.dtype):
        return n.real("default_float", -0.0)
    return n.integer("default_int64", -1)


@converter(
    "LabelEncoder",
    domain=ML,
    since=2,
    limits="the last of equal keys counts, as specified; onnxruntime takes the first",
)
def label_encoder(n: NodeContext) -> Value | Strings:
    values = _listed(n, "values")
    return _mapped(n, _listed(n, "keys"), values, _unknown(n, values))


@converter("LabelEncoder", "CategoryMapper", domain=ML)
def category_mapper(n: NodeContext) -> Value | Strings:
    """From strings to numbers or back, as the input's type says."""
    if n.op_type == "LabelEncoder":
        strings = np.array(n.texts("classes_strings"), object)
        numbers = np.arange(len(strings), dtype=INT64)
    else:
        strings, numbers = _listed(n, "cats"), np.array(n.integers("cats_int64s"), INT64)
    keys, values = (strings, numbers) if isinstance(n.inputs[0], Strings) else (numbers, strings)
    return _mapped(n, keys, values, _unknown(n, values))


@converter("OneHotEncoder", domain=ML)
def one_hot_encoder(n: NodeContext) -> Value:
    b, (x, categories) = n.b, _comparable(n, n.inputs[0], _listed(n, "cats"))
    rank = x.value.rank
    given = x.reshape(*x.value.shape, 1)
    x = given.to(INT64)
    if (beyond := max(map(abs, categories.tolist()), default=0) + 1) < 2**31:  # twice the lanes
        x = x.clip(-beyond, beyond).to(INT32)
    matches = x.apply("eq", b.constant(categories, x.value.dtype))
    if is_float(given.value.dtype):  # NaN casts to 0
        matches &= given.apply("eq", given)
    if not n.flag("zeros", True):
        are_known = matches.reduce("max", -1).reduce("min", *range(rank))
        n.facts.require(
            le(1, b.item(are_known.value)), "each element must be one of the categories"
        )
    return matches.to(FLOAT32).value


@converter("ZipMap", domain=ML)
def zip_map(n: NodeContext) -> Maps:
    """The keys are sorted, since the dicts that onnxruntime gives have that order."""
    labels, scores = class_labels(n), rows_of(n, n[0], FLOAT32)
    n.facts.require(eq(scores.shape[1], len(labels)), "there must be a score for each label")
    order = np.argsort(labels, kind="stable")
    if (order != np.arange(len(labels))).any():
        scores = n.b.gather(scores, n.b.constant(order), 1)
    return Maps(n.constant(labels[order]), scores)


def _map(n: NodeContext) -> tuple[Value | Strings, Value]:
    """The keys of the input, and its values or their codes."""
    given = n.inputs[0]
    n.expect(isinstance(given, Maps), "the input must be a map")
    assert isinstance(given, Maps)
    values = given.values.codes if isinstance(given.values, Strings) else given.values
    n.expect(values.rank == 1, "the input must be one map")
    return given.keys, values


def _has_strings(n: NodeContext) -> bool:
    return isinstance(n.inputs[0], Maps) and isinstance(n.inputs[0].values, Strings)


def _placed(n: NodeContext, values: Value, places: Value, count: int) -> Value:
    """A row of `count` zeros, which is the code of "", with `values`; place `count` drops one."""
    row = n.b.scatter(n.b.full((count + 1,), 0, values.dtype), [places], values)
    return n.b.unsqueeze(n.b.slice(row, 0, 0, count), [0])


@converter("DictVectorizer", domain=ML)
def dict_vectorizer(n: NodeContext) -> Value | Strings:
    keys, values = _map(n)
    if isinstance(keys, Strings):
        vocabulary = np.array(n.texts("string_vocabulary"), object)
    else:
        vocabulary = np.array(n.integers("int64_vocabulary"), INT64)
    distinct, columns = np.unique(vocabulary, return_inverse=True)
    row = _placed(n, values, _positions(n, keys, distinct), len(distinct))
    row = n.b.gather(row, n.b.constant(columns), 1)
    return Strings(row) if _has_strings(n) else row


@converter("CastMap", domain=ML, limits="not between strings and numbers")
def cast_map(n: NodeContext) -> Value | Strings:
    b, (keys, values) = n.b, _map(n)
    wanted = n.choice("cast_to", "TO_FLOAT", "TO_INT64", "TO_STRING")
    if _has_strings(n) != (wanted == "TO_STRING"):
        n.unsupported("a cast between strings and numbers")
    n.expect(isinstance(keys, Value), "the keys must be integers")
    assert isinstance(keys, Value)
    values = b.cast(values, FLOAT32 if wanted == "TO_FLOAT" else INT64)
    if n.choice("map_form", "DENSE", "SPARSE") == "DENSE":
        row = b.unsqueeze(b.gather(values, b.argsort(keys, 0)), [0])
    else:
        count, places = n.integer("max_map", 1), Formula(b, keys)
        n.expect(count > 0, "max_map must be positive")
        lowest = b.item(places.reduce("min", 0).min(0).value)
        n.facts.require(le(0, lowest), "a key cannot be negative")
        row = _placed(n, values, places.min(count).value, count)
    return Strings(row) if wanted == "TO_STRING" else row
