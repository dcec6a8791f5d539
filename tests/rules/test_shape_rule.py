import json
import math
import random
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

import anyshape
from anyshape import ShapeRule, dims
from anyshape.graph import TensorType
from anyshape.primitives import GraphBuilder
from anyshape.rules.graphs import rule_types


def text_of(inputs, outputs, **more):
    return json.dumps({"shape": {"inputs": inputs, "outputs": outputs}, **more})


def size_of(item, *sizes):
    inputs = [[f"s{axis}" for axis in range(len(sizes))]]
    return ShapeRule(text_of(inputs, [[item]])).shapes([sizes])[0][0]


def symbolic(item, count):
    """The size over the symbols d0, d1, ..., and the conditions of its guards."""
    b = GraphBuilder(dims.Facts(optimistic=False))
    shape = tuple(dims.symbol(f"d{axis}") for axis in range(count))
    text = text_of([[f"s{axis}" for axis in range(count)]], [[item]])
    (result,) = rule_types(text, b, [b.input(TensorType(np.dtype("float32"), shape))])
    return result.shape[0], [guard.condition for guard in b.facts.guards]


@pytest.mark.parametrize(
    ("inputs", "outputs", "given", "expected"),
    [
        ([["s0", "s1"], ["s1", "s2"]], [["s0", "s2"]], [(5, 7), (7, 3)], [(5, 3)]),
        ([["s0"]], [["Div(s0,4)", "Ceil(Div(s0,4))"]], [(10,)], [(2, 3)]),
        ([["s0"]], [["Div(s0,4)*4"], ["Floor(Div(s0,4))*4"]], [(10,)], [(10,), (8,)]),
        ([["s0"]], [["Mod(3-s0,4)", "Pow(2,s0)"]], [(10,)], [(1, 1024)]),
        ([None, [8, None, "s0"]], [["s0", 6, "2*5"], []], [None, (8, 2, 9)], [(9, 6, 10), ()]),
        ([["", "-1", "s7"]], [None, [" - -s7 * +2 - 1 - 1"]], [(1, 2, 3, 4)], [(), (4,)]),
        ([["s0"]], [["Div(-1,s0)", "-Mod(s0,-4)", "Pow(s0,-1)*20"]], [(10,)], [(0, 2, 2)]),
        ([["s0"]], [["Pow(s0,Div(3,2))", "Pow(-1,Pow(10,40))"]], [(16,)], [(64, 1)]),
        ([["s0"]], [["Div(s0,49)*49"]], [(2**60 + 1,)], [(2**60 + 1,)]),
    ],
)
def test_shapes(inputs, outputs, given, expected):
    assert ShapeRule(text_of(inputs, outputs)).shapes(given) == expected


def test_contents_bind_in_flat_order():
    rule = ShapeRule(text_of([["s0"], [None, "v0"]], [["s0*v0"]]))
    assert rule.shapes([(6,), (2,)], values={1: np.array([7, 3])}) == [(18,)]
    assert rule.shapes([(6,), (2, 2)], values={1: np.array([[7, 1], [3, 9]], "u1").T}) == [(18,)]
    refusals = {"too short": np.array([7]), "integers": np.array([7.0, 3.0]), "absent": None}
    for reason, values in refusals.items():
        with pytest.raises(ValueError, match=f"'v0'.*{reason}"):
            rule.shapes([(6,), (2,)], values={1: values})


def test_dtypes():
    codes = [0, 1, 2, 3, 4, 6, 7, 8, 9, 10, 11, 12, 27]
    expected = [*"f4 f2 i1 i4 u1 i2 u2 u4 i8 u8 f8 ?".split(), ml_dtypes.bfloat16]
    rule = ShapeRule(text_of([], [[]] * len(codes), dtype=codes, note="ignored"))
    assert rule.dtypes == list(map(np.dtype, expected))
    assert ShapeRule(text_of([], [[1]])).dtypes is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "'{' is not valid JSON"),
        pytest.param("[" * 100_000, "not valid JSON", id="deep JSON"),
        ("[]", '"shape"'),
        (text_of(["s0"], []), "'s0'.*list"),
        (text_of([["s0"]], [[["s0"]]]), "s0.*an integer or an expression"),
        (text_of([["s0+1"]], []), r"'s0\+1'"),
        (text_of([[True]], []), "'true'"),
        (text_of([], [[1.5]]), "'1.5'"),
        (text_of([], [[""]]), "found the end"),
        (text_of([["s0"]], [["s4"]]), "'s4'.*no input binds"),
        (text_of([["s0"]], [["s0/2"]]), "'s0/2'.*'/'"),
        (text_of([["s0"]], [["s0**2"]]), r"found '\*'"),
        (text_of([["s0"]], [["Max(s0,1)"]]), "unknown function 'Max'"),
        (text_of([["s0"]], [["floor(s0)"]]), "unknown function 'floor'"),
        (text_of([["s0"]], [["Div(s0)"]]), "expected ','"),
        (text_of([["s0"]], [["(s0"]]), r"expected '\)'"),
        (text_of([], [["__import__('os')"]]), "unknown function"),
        pytest.param(text_of([], [["(" * 99 + "1" + ")" * 99]]), "nesting", id="deep"),
        pytest.param(text_of([], [["1+" * 9999 + "1"]]), "longer", id="long"),
        (text_of([], [[1]], dtype=[5]), "'5'.*dtype"),
        (text_of([], [[1]], dtype=[0, 0]), "each of 1 outputs"),
    ],
)
def test_refused_on_load(text, message):
    with pytest.raises(anyshape.ModelError, match=message):
        ShapeRule(text)


@pytest.mark.parametrize(
    ("item", "given", "message"),
    [
        ("s0", [(4,), None], "'s0': input 1 is absent"),
        ("s0", [(4,)], "input 1 is absent"),
        ("s0", [(), (4,)], "input 0 is too short"),
        ("s0", [(4,), (5,)], "4 and 5 are unequal"),
        ("s0", [(4.0,), (4,)], "integers"),
        ("Div(1,s0)", [(0,), (0,)], r"'Div\(1,s0\)': division by zero"),
        ("Mod(1,s0)", [(0,), (0,)], "division by zero"),
        ("Pow(s0,-1)", [(0,), (0,)], "division by zero"),
        ("3-s0", [(4,), (4,)], "'3-s0': the size is negative"),
        ("Pow(s0,Div(1,2))", [(5,), (5,)], "not a rational"),
        ("Pow(s0,Div(1,Pow(9,99)))", [(5,), (5,)], "not a rational"),
        ("Pow(9,Pow(9,Pow(9,s0)))", [(9,), (9,)], "too large"),
        ("Pow(Pow(s0,999),999)", [(9,), (9,)], "too large"),
    ],
)
def test_refused_when_applied(item, given, message):
    rule = ShapeRule(text_of([["s0"], ["s0"]], [[item]]))
    with pytest.raises(anyshape.InputError, match=message):
        rule.shapes(given)


@pytest.mark.parametrize(
    "item",
    ["Pow(s0+s1+s2+1,999)", "Pow(Pow(s0,999),999)", "Pow(s0,Pow(s1,Pow(s2,s0)))", "s0*Pow(2,70)"],
)
def test_symbolic_sizes_cannot_grow_without_bound(item):
    with pytest.raises(anyshape.ModelError, match="too large"):
        symbolic(item, 3)


def test_symbolic_sizes_are_plain():
    items = ["Div(s0,4)*4", "Ceil(Div(s0,4))", "Pow(s0,2)", "Div(s0*s1,s1)", "Mod(s0,3)"]
    expected = ["d0", "(d0 + 3) // 4", "d0*d0", "d0", "d0 % 3"]
    assert [str(symbolic(item, 2)[0]) for item in items] == expected


BINARY = {
    "({}+{})": lambda a, b: a + b,
    "({}-{})": lambda a, b: a - b,
    "({}*{})": lambda a, b: a * b,
    "Div({},{})": lambda a, b: a / b,
    "Mod({},{})": lambda a, b: a % b,
}
UNARY = {
    "Floor({})": math.floor,
    "Ceil({})": math.ceil,
    "-{}": lambda a: -a,
    "Pow({},2)": lambda a: a**2,
    "Pow({},-1)": lambda a: a**-1,
}


def random_item(rng, depth):
    """Its text, and its value as a function of the sizes."""
    if depth == 0:
        axis, number = rng.randrange(2), rng.randrange(1, 6)
        return rng.choice(
            [
                *[(f"s{axis}", lambda sizes: Fraction(sizes[axis]))] * 6,
                *[(str(number), lambda sizes: Fraction(number))] * 5,
                (f"Pow(-2,s{axis}-1)", lambda sizes: Fraction(-2) ** (sizes[axis] - 1)),
            ]
        )
    form = rng.choice([*BINARY, *BINARY, *UNARY])
    parts = [random_item(rng, rng.randrange(depth)) for _ in range(form.count("{}"))]
    function = (BINARY | UNARY)[form]
    return (
        form.format(*(text for text, _ in parts)),
        lambda sizes: Fraction(function(*(value(sizes) for _, value in parts))),
    )


def exact_size(value, sizes):
    try:
        size = math.trunc(value(sizes))
    except ZeroDivisionError:
        return None
    return size if size >= 0 else None


def test_numbers_and_symbols_agree_with_fractions():
    rng, too_large = random.Random(0), 0
    for _ in range(200):
        item, value = random_item(rng, 4)
        try:
            size, conditions = symbolic(item, 2)
        except anyshape.ModelError as error:
            size, conditions = None, []
            too_large += (is_too_large := "too large" in str(error))
        for sizes in ([0, 1], [rng.randrange(9), 0], *(rng.sample(range(9), 2) for _ in "abc")):
            expected = exact_size(value, sizes)
            if expected is None:
                with pytest.raises(ValueError, match=r"zero|negative"):
                    size_of(item, *sizes)
            else:
                assert size_of(item, *sizes) == expected, (item, sizes)
            if size is None:
                assert is_too_large or expected is None, (item, sizes)
                continue
            values = {dims.Symbol.named(f"d{axis}"): n for axis, n in enumerate(sizes)}
            admitted = all(dims.evaluate(condition.truth, values) for condition in conditions)
            assert (dims.evaluate(size, values) if admitted else None) == expected, (item, sizes)
    assert too_large < 10
