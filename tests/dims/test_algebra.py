"""The size algebra against exhaustive evaluation of the same formulas on plain integers."""

import itertools
import math
import operator
import random
from collections import Counter

import pytest

from anyshape import dims
from anyshape.dims import Condition, Facts, Symbol, eq, le, lt, ne
from anyshape.errors import ModelError

A, B, C = (Symbol.named(name) for name in "abc")
a, b, c = A.size, B.size, C.size
# Bounded by another size, like a loop index or the count of a NonZero.
K = Symbol.named("k", 0, a, born=1)
POINTS = [
    dict(zip((A, B, C, K), numbers, strict=True))
    for numbers in itertools.product((0, 1, 2, 3, 5), (0, 1, 2, 4), (0, 1, 3), (0, 1, 3))
    if numbers[3] <= numbers[0]
]


def broadcast(x, y):
    if min(x, y) < 0 or (x != y and 1 not in (x, y)):
        raise ZeroDivisionError
    return y if x == 1 else x


# Each entry: arity, the symbolic constructor, and the meaning on integers.
OPERATIONS = [
    *[(2, function, function) for function in (operator.add, operator.sub, operator.mul) * 2],
    (2, dims.floordiv, operator.floordiv),
    (2, dims.floordiv, operator.floordiv),
    (2, dims.mod, operator.mod),
    (2, dims.remainder, operator.mod),
    (1, dims.without_remainders, operator.pos),
    (2, dims.truncdiv, lambda x, y: math.trunc(x / y)),
    (2, dims.minimum, min),
    (2, dims.maximum, max),
    (3, dims.if_zero, lambda test, x, y: x if test == 0 else y),
    (3, dims.if_nonnegative, lambda test, x, y: x if test >= 0 else y),
]
RELATIONS = {"==": operator.eq, "!=": operator.ne, "<=": operator.le}


def formula(rng, depth):
    """A random size, and its value at each point. That is None where it divides by zero."""
    if depth == 0 or rng.random() < 0.2:
        leaf = rng.choice([A, A, B, B, C, K, -2, -1, 0, 1, 2, 2, 3, 4, 6])
        if isinstance(leaf, int):
            return leaf, [leaf] * len(POINTS)
        return leaf.size, [point[leaf] for point in POINTS]
    arity, symbolic, numeric = rng.choice(OPERATIONS)
    sizes, columns = zip(*(formula(rng, depth - 1) for _ in range(arity)), strict=True)
    return symbolic(*sizes), [defined(numeric, row) for row in zip(*columns, strict=True)]


def defined(function, operands):
    try:
        return None if None in operands else function(*operands)
    except ZeroDivisionError:
        return None


def condition(rng, depth):
    (left, xs), (right, ys) = formula(rng, depth), formula(rng, depth - 1)
    relation = rng.choice(["<=", "<=", "==", "!="])
    truths = [defined(RELATIONS[relation], pair) for pair in zip(xs, ys, strict=True)]
    return Condition(left, relation, right), truths


def passes(facts, point):
    return all(dims.evaluate(guard.condition.truth, point) for guard in facts.guards)


def assert_sound(facts, rng, valid, verdicts):
    """Whatever `facts` says of a random size and condition holds at every valid point."""
    size, values = formula(rng, 3)
    simple, (low, high) = facts.simplify(size), facts.interval(size)
    claim, truths = condition(rng, 2)
    verdict = facts.prove(claim)
    verdicts[verdict] += 1
    context = [str(guard.condition) for guard in facts.guards]
    for index in valid:
        if values[index] is not None:
            assert dims.evaluate(simple, POINTS[index]) == values[index], (size, context)
            assert low <= values[index] <= high, (size, context)
        if verdict is not None and truths[index] is not None:
            assert truths[index] == verdict, (str(claim), context)


@pytest.mark.parametrize("seed", range(4))
def test_normal_form_and_text_keep_the_value(seed):
    rng = random.Random(seed)
    for _ in range(60):
        size, values = formula(rng, 3)
        text = compile(str(size), "<size>", "eval")
        for point, value in zip(POINTS, values, strict=True):
            if value is not None:
                assert dims.evaluate(size, point) == value, size
                assert eval(text, {s.name: n for s, n in point.items()}) == value, size


@pytest.mark.parametrize("seed", range(4))
def test_proofs_without_facts_are_sound(seed):
    rng, verdicts = random.Random(seed), Counter()
    for _ in range(100):
        assert_sound(Facts(), rng, range(len(POINTS)), verdicts)
    assert min(verdicts[True], verdicts[False], verdicts[None]) > 5


@pytest.mark.parametrize("divisor", [2 * B.size, -2 * B.size, 2 * K.size])
def test_a_common_factor_leaves_a_quotient_only_where_the_divisor_is_not_negative(divisor):
    size = 2 * A.size + 1
    parts = Facts().divide(size, divisor)
    for point in POINTS:
        if by := dims.evaluate(divisor, point):
            got = tuple(dims.evaluate(part, point) for part in parts)
            assert got == divmod(dims.evaluate(size, point), by)


@pytest.mark.parametrize("seed", range(8))
def test_guards_admit_exactly_the_calls_that_meet_the_requirements(seed):
    rng, verdicts = random.Random(seed), Counter()
    for _ in range(40):
        facts, valid, judged = Facts(), set(range(len(POINTS))), set(range(len(POINTS)))
        for _ in range(3):
            required, truths = condition(rng, rng.choice([1, 2]))
            judged = {index for index in judged if truths[index] is not None}
            valid = {index for index in valid if truths[index]}
            try:
                facts.require(required, "required")
            except ModelError:
                assert not valid, str(required)
                break
            assert {i for i in judged if passes(facts, POINTS[i])} == valid, str(required)
            assert_sound(facts, rng, valid, verdicts)
    assert verdicts[True] and verdicts[False]


@pytest.mark.parametrize("seed", range(4))
def test_broadcasts_admit_exactly_the_sizes_that_broadcast(seed):
    rng = random.Random(seed)
    choices = [1, 2, 3, a, b, c, K.size, a + 1, 2 * a, a * b, a + b, dims.minimum(a, 2)]
    for _ in range(60):
        facts, size, values = Facts(), 1, [1] * len(POINTS)
        for other in rng.choices(choices, k=3):
            others = [dims.evaluate(other, point) for point in POINTS]
            values = [defined(broadcast, pair) for pair in zip(values, others, strict=True)]
            try:
                size = facts.broadcast(size, other)
            except ModelError:
                assert set(values) == {None}
                break
            got = [dims.evaluate(size, p) if passes(facts, p) else None for p in POINTS]
            assert got == values, (size, other)


def test_a_broadcast_with_a_clamped_size_is_solved():
    facts = Facts()
    assert facts.broadcast(a, dims.minimum(a, 512)) == a
    assert [str(guard.condition) for guard in facts.guards] == ["a <= 512"]


@pytest.mark.parametrize(
    "claim",
    [
        le(a, 7 * dims.ceildiv(a, 7)),
        le(dims.floordiv(a, 2), a),
        le(dims.minimum(a, b), dims.maximum(a, c)),
        lt(dims.mod(a, b + 1), b + 1),
        le(K.size * b, a * b),
        eq(a + dims.remainder(7 - dims.mod(a, 7), 7), 7 * dims.ceildiv(a, 7)),
        ne(2 * a, 4 * b + 1),
        eq(dims.floordiv(dims.floordiv(a + 1, 2) + 1, 2), dims.ceildiv(a, 4)),
    ],
    ids=str,
)
def test_everyday_claims_are_proved(claim):
    assert Facts().proves(claim)


def test_constraints_are_plain_and_not_redundant():
    facts = Facts()
    facts.require(le(0, a - 1), "")
    facts.require(le(0, dims.ceildiv(a, 4) - 8), "")
    facts.require(le(dims.floordiv(2 * b, 3), 10), "")
    assert list(map(str, facts.constraints)) == ["a >= 29", "b <= 16"]


def test_a_branch_learns_from_its_test_and_keeps_it():
    facts = Facts()
    taken, skipped = facts.branch(), facts.branch()
    taken.require(ne(eq(a, 1).truth, 0), "taken")
    skipped.require(eq(eq(a, 1).truth, 0), "skipped")
    assert [scope.prove(eq(a, 1)) for scope in (taken, skipped, facts)] == [True, False, None]


def test_assumptions_need_optimism_and_sizes_known_on_entry():
    assert not Facts(optimistic=False).assume(le(1, a), "")
    facts = Facts()
    assert not facts.assume(le(1, K.size), "")
    assert facts.assume(le(1, a), "")
    assert [guard.is_assumption for guard in facts.guards] == [True]


def test_an_assumed_bound_stays_an_assumption_when_its_symbol_is_replaced():
    facts = Facts()
    assert facts.assume(le(b, 100), "")
    facts.require(eq(a, b), "")
    assert facts.proves(le(a, 100))
    assert facts.constraints == [eq(a, b)]
