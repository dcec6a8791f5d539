"""Arrays as users have them, through every way in."""

import contextlib
import itertools

import ml_dtypes
import numpy as np
import pytest
import torch
from serving.models import DECODER, compiled, parse

import anyshape
from anyshape.runtime.arguments import as_input
from anyshape.runtime.system import available_memory

X = np.arange(24, dtype=np.float32).reshape(2, 3, 4) - 7


def frozen(x, offset=0):
    return np.frombuffer(bytes(offset) + x.tobytes(), x.dtype, offset=offset).reshape(x.shape)


FORMS = {
    "strided": lambda x: np.repeat(x, 2, -1)[..., ::2],
    "transposed": lambda x: x.T.copy().T,
    "reversed": lambda x: x[::-1].copy()[::-1],
    "read-only": frozen,
    "unaligned": lambda x: frozen(x, 1),
    "byte-swapped": lambda x: x.astype(x.dtype.newbyteorder()),
    "narrower": lambda x: x.astype(np.float16),
    "unmasked": np.ma.asarray,
    "buffer": memoryview,
    "list": lambda x: x.tolist(),
    "tensor": torch.tensor,
    "transposed tensor": lambda x: torch.tensor(x.T.copy()).permute(2, 1, 0),
    "bfloat16 tensor": lambda x: torch.tensor(x.T.copy()).bfloat16().permute(2, 1, 0),
    "tensor with a gradient": lambda x: torch.tensor(x, requires_grad=True),
    "negated view": lambda x: torch.complex(torch.tensor(x), -torch.tensor(x)).conj().imag,
}


@pytest.fixture(scope="module")
def ways(tmp_path_factory):
    """Each sums axis 1."""
    model, path = compiled(DECODER), tmp_path_factory.mktemp("saved") / "m.anyshape"
    model.save(path)
    loaded, session = anyshape.load(path), anyshape.InferenceSession(path)
    decoder, cache = anyshape.Decoder(parse(DECODER)), np.empty((2, 0, 4), np.float32)
    return [
        lambda x: model(x, cache)["y"],
        lambda x: loaded(x=x, cache=cache)["y"],
        lambda x: session.run(["y"], {"x": x, "cache": cache})[0],
        lambda x: decoder.start().step(x)["y"],
    ]


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_every_form_gives_the_clean_result(ways, form):
    for way in ways:
        np.testing.assert_array_equal(way(form(X)), X.sum(1, keepdims=True), strict=True)
    np.testing.assert_array_equal(anyshape.ops.gather(form(X), [1, 0]).astype(float), X[::-1])


@pytest.mark.parametrize("form", [name for name in FORMS if name not in ("list", "narrower")])
def test_an_operator_takes_every_form(form):
    mean = anyshape.ops.scatter_mean(FORMS[form](X), np.int32([0, 0]), dim=0)
    mean = mean[0] if isinstance(mean, tuple) else mean
    numbers = mean.detach().float().numpy() if isinstance(mean, torch.Tensor) else mean
    np.testing.assert_array_equal(numbers, X.mean(0, keepdims=True))


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (X.astype(np.float64), "float32.*float64"),
        (torch.tensor(X).double(), "float32.*float64"),
        (X.astype(np.int32), "float32.*int32"),
        (torch.tensor(X).cfloat().conj(), "complex64"),
        (np.ma.masked_less(X, 0), "masked"),
        (torch.empty(2, 3, 4, device="meta"), "meta"),
        (torch.tensor(X).to_sparse(), "Sparse"),
        (None, "rank"),
    ],
)
def test_what_would_lose_data_is_refused_by_name(ways, given, words):
    for way in ways:
        with pytest.raises(anyshape.InputError, match=f"input 'x'.*{words}"):
            way(given)


def test_no_value_of_a_small_type_changes_when_it_is_accepted():
    names = "bool int8 uint8 int16 uint16 float16 bfloat16 int4 uint4 float4_e2m1fn float8_e4m3fn"
    names += " float8_e5m2 float8_e8m0fnu"
    types, converted = [np.dtype(getattr(ml_dtypes, n, n)) for n in names.split()], 0
    for given, declared in itertools.permutations(types, 2):
        x = np.arange(2 if given.kind == "b" else 256**given.itemsize)
        x = x.astype(f"u{given.itemsize}").view(given)
        with contextlib.suppress(anyshape.InputError), np.errstate(invalid="ignore"):
            y = as_input("x", x, declared, ("n",))
            np.testing.assert_array_equal(y.astype(float), x.astype(float), f"{given}, {declared}")
            converted += 1
    assert converted > 15


def test_scalars_empty_arrays_and_token_ids():
    model = compiled("""g (int64[n] ids, int32 shift) => (int64[n] y)
        { wide = Cast<to = 7>(shift)  y = Add(ids, wide) }""")
    for shift in (2, np.int32(2), np.int8(2), np.array(2, ">i4"), torch.tensor(2).int()):
        for ids in (np.int32([5]), torch.tensor([5]).int(), [5], (5,), [np.int64(5)]):
            assert model(ids, shift)["y"].tolist() == [7]
    for ids in ([], np.int32([]), torch.empty(0).long()):
        assert model(ids, 2)["y"].shape == (0,)
    for shift in (np.int64(2), torch.tensor(2), 2**31, 2**70, 0.5):
        with pytest.raises(anyshape.InputError, match=r"'shift' must be int32.*lose"):
            model([5], shift)


def test_more_than_two_to_the_31_elements():
    """The input is untouched pages, which are free to read. One result at a time is real."""
    rows, width = 2**19 + 3, 4096
    if available_memory._available() < 3 * rows * width:
        pytest.skip("needs 6 GiB")
    x, marks = np.zeros((rows, width), np.uint8), ([1, 2**19, rows - 1], [5, 0, width - 1])
    x[marks] = 3, 5, 7
    head = f"g (uint8[n, {width}] x, int64[k] at) => (uint8[?, ?] y)"
    constants = "<uint8 one = {1}, int64[1] axis = {1}, int64[1] flat = {-1}>"

    def run(nodes, at=(0,)):
        return compiled(f"{head} {constants} {{ {nodes} }}")(x, at)["y"]

    assert run("y = Gather(x, at)", marks[0])[range(3), marks[1]].tolist() == [3, 5, 7]
    places = np.ravel_multi_index(marks, x.shape)
    assert run("all = Reshape(x, flat)  y = Gather(all, at)", places).tolist() == [3, 5, 7]
    assert run("y = ReduceMax(x, axis)").nonzero()[0].tolist() == marks[0]
    ones = f"s = Constant<value_ints = [{width}, 1]>()  w = Expand(one, s)"
    assert run(f"{ones}  y = MatMulInteger(x, w)").nonzero()[0].tolist() == marks[0]
    assert run("y = Add(x, one)")[marks].tolist() == [4, 6, 8]
    assert run("y = Transpose(x)")[marks[::-1]].tolist() == [3, 5, 7]
    last = run("row = Gather(x, at)  y = Concat<axis = 0>(x, row)", [2**19])[-4:]
    np.testing.assert_array_equal(last, x[[-3, -2, -1, -3]])
