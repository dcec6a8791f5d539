"""The Triton kernel of unpermute: each program sums a piece of one token's rows, in order."""

from __future__ import annotations

from anyshape import kit
from anyshape.backends.triton.values import F32, I64, Variable
from anyshape.kit.device_kernel import DeviceKernel


def write_unpermute(k: DeviceKernel, call: kit.Call) -> None:
    y, index, weights = map(k.reads, (call.y, call.expanded_row_idx, call.weights))
    (tokens, width), (*rows, length) = call.weights.shape, call.y.shape
    lanes = k.lanes(length, 1024, 64)
    for multiple, when in k.alignments(y.dtype.itemsize, length):
        with (
            k.routine("unpermute", 1, when) as p,
            p.grid(tokens, kit.ceildiv(length, lanes)) as (token, piece),
        ):
            hidden, column = p.long(length, multiple), p.line(lanes) + piece * lanes
            total = Variable(p.fn.constant(0, F32, (lanes,)))
            with p.fn.loop(0, p.long(width)) as choice:
                assignment = token * p.long(width) + choice
                row = p.load(index, assignment).to(I64)
                is_named = (row >= 0) & (row < p.long(kit.product(rows)))
                weight = p.load(weights, assignment, is_named).to(F32)
                part = p.load(y, row * hidden + column, is_named & (column < hidden)).to(F32)
                total.set(total.get() + weight * part)
            p.store(k.results[0], token * hidden + column, total.get(), column < hidden)
