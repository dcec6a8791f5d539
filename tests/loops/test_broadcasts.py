"""The rules of the pass that broadcasts scalars."""

import pytest
from native import program_of

from anyshape.dims import Facts, eq, symbol
from anyshape.graph.dtypes import BOOL, FLOAT32
from anyshape.loops import Axis, Buffer, View
from anyshape.loops.broadcasts import broadcast_scalars
from anyshape.loops.terms import Apply, Broadcast, Literal, Store, walk
from anyshape.loops.verifier import verify_terms
from anyshape.loops.views import SCALAR

M, N = symbol("m"), symbol("n")
ROW, COLUMN = Axis.over(M, 0), Axis.over(N, 0)
A = View((ROW, COLUMN), (M, N), (N, 1))
OTHER_VIEWS = {
    "loop order": View((COLUMN, ROW), (M, N), (N, 1)),
    "axes": View((ROW, Axis.over(N, 1)), (M, N), (N, 1)),
    "number of axes": View((ROW,), (M,), (1,)),
    "repeats": View((ROW, COLUMN), (M, 1), (N, 1)),
    "strides": View((ROW, COLUMN), (M, N), (1, M)),
    "sizes that may or may not be equal": View((ROW, COLUMN), (M, symbol("k")), (N, 1)),
}


def scalar(dtype=FLOAT32):
    return Literal(dtype, SCALAR, (), 1)


def consumers(source, *views):
    return [Apply(FLOAT32, view, (source,), "neg") for view in views]


def test_views_a_b_c_a_get_three_broadcasts():
    source = scalar()
    views = A, OTHER_VIEWS["strides"], OTHER_VIEWS["axes"], View(A.axes, A.repeats, A.strides)
    users = consumers(source, *views)
    assert broadcast_scalars(users, Facts()) == 3
    spread = [user.operands[0] for user in users]
    assert spread[0] is spread[3] and len(set(spread)) == 3
    assert all(isinstance(x, Broadcast) and x.operands == (source,) for x in spread)
    assert tuple(x.view for x in spread) == views
    verify_terms(users, Facts())


@pytest.mark.parametrize("difference", OTHER_VIEWS)
def test_any_difference_separates_consumers(difference):
    assert broadcast_scalars(consumers(scalar(), A, OTHER_VIEWS[difference]), Facts()) == 2


def test_provably_equal_sizes_share_a_broadcast():
    facts = Facts()
    facts.require(eq(symbol("k"), N), "")
    users = consumers(scalar(), A, OTHER_VIEWS["sizes that may or may not be equal"])
    assert broadcast_scalars(users, facts) == 1
    verify_terms(users, facts)


def test_each_scalar_keeps_its_dtype():
    number = scalar()
    user = Apply(FLOAT32, A, (scalar(BOOL), number, number), "select")
    assert broadcast_scalars([user], Facts()) == 2
    assert [x.dtype for x in user.operands] == [BOOL, FLOAT32, FLOAT32]
    assert user.operands[1] is user.operands[2]


def test_broadcasts_outputs_scalars_and_consumers_without_a_view_are_left_alone():
    source = scalar()
    users = [
        Broadcast(FLOAT32, A, (source,)),
        Store(FLOAT32, A, (source,), Buffer(FLOAT32), 0, ()),
        *consumers(source, None, SCALAR),
    ]
    assert broadcast_scalars(users, Facts()) == 0
    assert all(user.operands == (source,) for user in users)
    assert users[2].view is None


def test_a_second_run_changes_nothing():
    users = consumers(scalar(), A, OTHER_VIEWS["repeats"])
    broadcast_scalars(users, Facts())
    before = [user.operands for user in users]
    assert broadcast_scalars(users, Facts()) == 0
    assert [user.operands for user in users] == before


def test_the_verifier_refuses_a_bare_scalar():
    with pytest.raises(AssertionError, match="has an operand over"):
        verify_terms(consumers(scalar(), A), Facts())


def test_compiled_kernels_have_been_through_the_pass():
    def build(b, x, gain):
        return b.add(b.mul(x, gain), b.mul(b.reduce("sum", x, [1]), gain))

    ((kernel, _),) = program_of(build, ("m", "n"), ()).kernels
    spread = [t for t in walk(kernel.stores) if isinstance(t, Broadcast) and not t.operands[0].axes]
    assert sorted(len(term.axes) for term in spread) == [1, 2]
    assert spread[0].operands == spread[1].operands
