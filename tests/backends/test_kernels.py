"""Each kind of kernel against the interpreter, at sizes around every vector and tile width."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from native import EDGES, RUNNABLE, Native, host_program, module_of, weights

from anyshape import dims
from anyshape.backends.cpu.codegen import build_image, emit_program
from anyshape.backends.llvm.assembler import disassemble
from anyshape.errors import InputError
from anyshape.frontends.layers.fourier import transform
from anyshape.loops import AttentionKernel, MatmulKernel
from anyshape.loops.functions import FUNCTIONS
from anyshape.runtime.abi import Header
from anyshape.target import resolve_target


@pytest.fixture(params=RUNNABLE)
def target(request):
    return request.param


def norm(b, x, axis=-1):
    centred = b.sub(x, b.mean(x, [axis]))
    return b.div(centred, b.apply("sqrt", b.add(b.mean(b.mul(centred, centred), [axis]), 0.1)))


def attention(b, q, k, v, mask):
    scores = b.mul(b.matmul(q, b.transpose(k, (0, 2, 1))), 0.25)
    shares = b.softmax(b.where(mask, scores, -np.inf), [-1])
    return b.matmul(b.where(b.apply("ne", shares, shares), 0, shares), v)


def kinds(native):
    return [type(kernel) for kernel, _ in native.program.kernels]


LOOPS = {
    "pointwise": lambda b, x, y: b.mul(b.apply("tanh", x), y),
    "row reductions": lambda b, x, y: [b.reduce(k, b.add(x, y), [1]) for k in ("sum", "max")],
    "column reductions": lambda b, x, y: [b.reduce(k, b.add(x, y), [0]) for k in ("sum", "min")],
    "softmax of a norm": lambda b, x, y: b.softmax(norm(b, b.add(x, y)), [1]),
    "norm of columns": lambda b, x, y: norm(b, b.mul(x, y), 0),
    "transposed": lambda b, x, y: b.apply("exp", b.transpose(b.add(x, y), (1, 0))),
    "joined rows": lambda b, x, y: b.apply("abs", b.concat([x, b.unsqueeze(y, [0])], 0)),
    "padded columns": lambda b, x, y: b.apply("abs", b.pad(b.flip(b.add(x, y), 1), 1, 3, 18, 7)),
    "running sums": lambda b, x, y: [b.cumulative("sum", b.add(x, y), axis) for axis in (0, 1)],
    "sort": lambda b, x, y: [b.argsort(x, 1), b.argsort(x, 0, descending=True)],
}


@pytest.mark.parametrize("name", LOOPS)
def test_loop_kernels(target, name):
    native = Native(LOOPS[name], ("m", "n"), ("n",), target=target)
    for m, n in [
        *itertools.product((0, 1, 3), EDGES),
        *zip(EDGES, EDGES[::-1], strict=True),
        (301, 257),
    ]:
        native.check(m=m, n=n, tolerance=1e-4)


@pytest.mark.parametrize("n", [1, 3, 8, 15, 16, 17, 48, 64, 65, 130])
def test_rows_of_fixed_length(target, n):
    native = Native(LOOPS["softmax of a norm"], ("m", n), (n,), target=target)
    for m in (0, 1, 5, 1000):
        native.check(m=m)


def test_broadcast_decided_at_run_time(target):
    native = Native(lambda b, x, y: b.sub(x, y), ("a", "b"), ("c", "d"), target=target)
    for n in EDGES:
        for a, b, c, d in ((3, n, 3, n), (1, n, 3, 1), (3, 1, 1, n)):
            native.check(a=a, b=b, c=c, d=d)


def test_a_stride_of_0_or_1_shares_no_code_with_any_stride():
    def build(b, x, y, z):
        spread = b.broadcast_to(x, b.broadcast_shapes(x.shape, y.shape))
        b.facts.require(dims.le(1, z.shape[1]), "the column exists")
        return spread, b.squeeze(b.slice(z, 1, 0, 1), [1])

    Native(build, ("k",), ("m",), ("r", "c")).check(k=1, m=5, r=7, c=3)


def first_columns(b, x, count):
    return b.slice(x, 1, 0, dims.minimum(x.shape[1], count))


def repeated_columns(b, x):
    rows, columns = x.shape
    spread = b.broadcast_to(b.unsqueeze(x, [2]), (rows, columns, 4))
    return first_columns(b, b.reshape(spread, (rows, 4 * columns)), 4)


def over_repeated_columns(b, x):
    numbers = b.broadcast_to(b.iota(4 * x.shape[1], 1, 2), (x.shape[0], 4 * x.shape[1]))
    return b.div(first_columns(b, numbers, 4), repeated_columns(b, x))


def gathered_from_a_reshape(b, x):
    row = b.apply("min", b.reduce("sum", x, [0, 1], keepdims=False), b.constant([1], np.int64))
    return first_columns(b, b.gather(b.reshape(b.transpose(x, (1, 0)), x.shape), row), 1)


@pytest.mark.parametrize(
    "part",
    [
        lambda b, x: first_columns(b, x, 1),
        lambda b, x: b.div(1000, first_columns(b, x, 1)),
        repeated_columns,
        over_repeated_columns,
        gathered_from_a_reshape,
    ],
)
def test_an_empty_sum_reads_nothing_though_all_its_terms_would_be_one_element(part):
    native = Native(lambda b, x: b.reduce("sum", part(b, x), [1]), (np.int64, "m", "n"))
    for n in (0, 3):
        native.check([np.arange(1, 5 * n + 1).reshape(5, n)])


def test_an_empty_sum_reads_nothing_past_a_constant():
    def build(b, x):
        start = dims.minimum(x.shape[0], 10)
        return b.reduce("sum", b.slice(weights(b, 10), 0, start, dims.minimum(10 - start, 1)), [0])

    native = Native(build, ("n",))
    for n in (3, 10):
        native.check(n=n)


@pytest.mark.parametrize("kernel", ["matmul", "attention", "scatter"])
def test_an_empty_sum_reads_nothing_that_an_earlier_nest_would_have_read(kernel):
    def build(b, x, other):
        column = first_columns(b, x, 1)
        sums, row = b.reduce("sum", column, [1]), b.slice(other, 0, 0, column.shape[1])
        if kernel == "scatter":
            places = [b.iota(x.shape[0], 0, 2), b.constant([[0]], np.int64)]
            return b.scatter(column, places, sums)
        if kernel == "attention":
            scores = b.matmul(b.broadcast_to(other, (x.shape[0], 3)), b.transpose(row, (1, 0)))
            return b.add(b.matmul(b.softmax(b.add(scores, column), [1]), row), sums)
        return b.add(b.matmul(column, row), sums)

    native = Native(build, ("m", "n"), (1, 3))
    native.check(m=5, n=2)
    if kernel == "scatter":
        with pytest.raises(InputError, match="out of range"):
            native.check(m=5, n=0)
    else:
        native.check(m=5, n=0)


def test_a_row_is_restored_from_its_own_passes_and_not_from_those_inside_them():
    def build(b, x, w):
        powers = b.apply("exp", x)
        peaks = b.reduce("max", b.mul(powers, b.slice(w, 0, 0, dims.minimum(w.shape[0], 2))), [1])
        floored = b.reduce("sum", b.apply("max", powers, peaks), [1])
        return b.add(b.add(b.reduce("sum", powers, [1]), b.reduce("sum", floored, [0])), powers)

    native = Native(build, (1, "n"), ("k", "n"))
    for k in (0, 2):
        native.check(n=40, k=k)


def test_overlapping_windows_are_scattered_in_order():
    def build(b, x, starts, frames):
        return b.scatter(x, [b.gather(b.window(b.iota(x.shape[0]), 0, 64), starts)], frames)

    native = Native(build, ("n",), (np.int64, "f"), ("f", 64))
    native.check(n=320, f=20_000)


def test_gather_and_scatter(target):
    def build(b, table, rows):
        columns = b.iota(table.shape[1], 1, 2)
        picked = b.gather(table, rows)
        return (
            picked,
            b.gather(b.transpose(table, (1, 0)), rows, 1),
            b.scatter(table, [b.unsqueeze(rows, [1]), columns], picked, "add"),
        )

    native = Native(build, (256, "n"), (np.int64, "m"), target=target)
    for m, n in [*zip(EDGES, EDGES[::-1], strict=True), (2000, 130)]:
        native.check(m=m, n=n)


@pytest.mark.parametrize("n", [2, 16, 17, 33, 48, 64, 65, 130])
def test_matmul_with_packed_weights_and_epilogue(target, n):
    def build(b, x, residual):
        return b.add(b.apply("erf", b.add(b.matmul(x, weights(b, 19, n)), weights(b, n))), residual)

    native = Native(build, ("m", 19), ("m", n), target=target)
    assert kinds(native).count(MatmulKernel) == 1 and native.program.launches == 1
    for m in (*EDGES, 287, 288, 289, 600):
        native.check(m=m)


def test_an_epilogue_may_hold_a_reduction():
    def build(b, x, layers):
        return b.add(b.matmul(x, weights(b, 8, 40)), b.reduce("sum", layers, [0], keepdims=False))

    native = Native(build, ("m", 8), ("k", "m", 40))
    assert native.program.launches == 1
    native.check(m=13, k=3)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32, np.int64])
@pytest.mark.parametrize("staged", [False, True])
def test_matmul_of_any_sizes(target, dtype, staged):
    def build(b, x, y):
        return b.matmul(b.transpose(x, (0, 2, 1)) if staged else x, y)

    left = ("g", "k", "m") if staged else ("g", "m", "k")
    native = Native(build, (dtype, *left), (dtype, "g", "k", "n"), target=target)
    for edge in EDGES:
        for m, k, n in ((edge, 5, 65), (7, edge, 17), (13, 3, edge)):
            native.check(g=2, m=m, k=k, n=n)
    native.check(g=0, m=3, k=3, n=3)
    native.check(g=1, m=100, k=3500, n=70, tolerance=1e-3)  # several blocks of the inner axis


def test_attention(target):
    specs = ("h", "m", "d"), ("h", "t", "d"), ("h", "t", "e"), (bool, "m", "t")
    native = Native(attention, *specs, target=target)
    assert kinds(native) == [AttentionKernel]
    for edge in EDGES:
        for m, t, d, e in ((edge, 9, 8, 8), (7, edge, 5, 33), (13, 33, edge, 4), (1, 3, 17, edge)):
            native.check(h=2, m=m, t=t, d=d, e=e)
    native.check(h=3, m=200, t=130, d=64, e=64)


def test_a_single_task_reserves_scratch_for_one_thread():
    def reserved(threads):
        native = Native(lambda b, x: b.argsort(x, 0), ("n",), threads=threads)
        native.check(n=5000)
        return native.executable._idle[0].frame[Header.SCRATCH + 1]

    assert reserved(5) == reserved(1) > 0


def test_results_do_not_depend_on_the_threads(target):
    def build(b, x, mask):
        y = norm(b, b.matmul(x, weights(b, 40, 72)))
        return attention(b, y, y, y, mask), b.reduce("sum", y, [1])

    natives = [
        Native(build, ("h", "m", 40), (bool, "m", "m"), target=target, threads=n) for n in (1, 2, 5)
    ]
    arrays = natives[0].inputs(h=5, m=333)
    first, *others = (native.run(arrays) for native in natives)
    for results in others:
        assert all(np.array_equal(a, b) for a, b in zip(first, results, strict=True))


@pytest.mark.parametrize(
    "dtype", [np.float32, np.float64, np.float16, ml_dtypes.bfloat16, np.int8, np.uint16, np.int64]
)
def test_every_function_and_conversion(target, dtype):
    dtype = np.dtype(dtype)

    def build(b, x, y):
        names = [name for name, f in FUNCTIONS.items() if f.takes(dtype) and f.arity < 3]
        results = [b.apply(name, *(x, y)[: FUNCTIONS[name].arity]) for name in names]
        return results + [b.cast(x, np.dtype(to)) for to in (bool, np.uint8, np.int64, np.float16)]

    numbers = [0, 1, -1, 2, -3, 7, 64, -128, 127]
    if dtype.kind not in "iu":
        numbers += [-0.0, 0.5, -2.5, 1e-6, np.inf, -np.inf, np.nan]
    x, y = np.meshgrid(np.array(numbers).astype(dtype), np.array(numbers[1:]).astype(dtype))
    native = Native(build, (dtype, "n"), (dtype, "n"), target=target)
    native.check([x.ravel(), y.ravel()], tolerance=8e-3 if dtype.itemsize == 2 else 1e-6)


def test_neon_code_compiles():
    def build(b, x, mask):
        y = norm(b, b.apply("erf", b.matmul(x, weights(b, 40, 72))))
        spectrum = transform(b, b.unsqueeze(y, [-1]), 72, False, True)
        return attention(b, y, y, y, mask), b.argsort(y, -1), b.cumulative("sum", y, 1), spectrum

    neon = resolve_target("cpu:neoverse-n1")
    program = host_program(module_of(build, ("h", "m", 40), (bool, "m", "m")), neon)
    assert "fmla" in disassemble(emit_program(program, neon), neon)
    assert build_image(program, neon).pool_code


@pytest.mark.parametrize(
    ("wide", "narrow"), [(np.int32, np.uint8), (np.int32, np.int16), (np.int64, np.int32)]
)
def test_a_tail_of_one_narrowed_integer_stores_no_more(wide, narrow):
    def build(b, x):
        return b.cast(b.matmul(x, b.constant(np.ones((3, 17), wide))), np.dtype(narrow))

    Native(build, (wide, "m", 3)).check(m=2)


@pytest.mark.parametrize("length", [4, 8, 16, 24, 32, 64, "k"])
def test_sums_of_bytes_that_llvm_has_instructions_for(length):
    def build(b, x, y, z):
        x, y, z = (b.cast(each, np.dtype(np.int32)) for each in (x, y, z))
        sums = b.mul(x, y), b.apply("abs", b.sub(x, z)), x
        return [b.reduce("sum", each, [1]) for each in sums]

    dtypes = np.uint8, np.int8, np.uint8
    graph = Native(build, *((dtype, "n", length) for dtype in dtypes))
    rng = np.random.default_rng(0)
    shape = 9, 75 if length == "k" else length
    graph.check([rng.integers(0, 256, shape).astype(dtype) for dtype in dtypes], 0)
