"""Emits vector loads and stores: contiguous, repeated or gathered, under masks and conditions."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from anyshape.backends.llvm.ir import BIT, I32, I64, Type, Value
from anyshape.backends.llvm.sizes import Sizes
from anyshape.dims import Size, terms_of
from anyshape.graph import DType
from anyshape.loops import Axis, When
from anyshape.loops.access import LONGEST_STRIDE, is_flag, linear_in, local_part
from anyshape.loops.terms import Address, axes_of

MOST_LANES = 64
_LONGEST_ZEROS = 8192  # bytes


@dataclass(frozen=True)
class Lanes:
    """One step of a vector loop: `count` values of `axis` from `first`."""

    axis: Axis
    count: int
    first: Value
    left: Value | None  # in a loop's tail: only so many exist

    @property
    def mask(self) -> Value | None:
        return None if self.left is None else lanes_below(self.left, self.count)


def all_of(*tests: Value | None) -> Value | None:
    present = [test for test in tests if test is not None]
    return functools.reduce(operator.and_, present) if present else None


def lanes_below(limit: Value, count: int) -> Value:
    """Returns the mask of the lanes whose number is less than `limit`."""
    fn = limit.fn
    narrow = fn.min(fn.max(limit, 0), count).to(I32)
    return fn.vector(range(count), I32) < fn.splat(narrow, count)


def _deinterleaved(first: Value, stride: int, vector: Type, mask: Value | None) -> Value:
    """Loads every `stride`-th element from `first` on, and touches nothing past the last."""
    fn, lanes = first.fn, vector.lanes
    last = (lanes - 1) * stride

    def load(start: int) -> Value:
        owners = [n // stride if n % stride == 0 else lanes for n in range(start, start + lanes)]
        wanted = None if mask is None else fn.shuffle(mask, fn.constant(0, mask.type), owners)
        return fn.load(fn.at(first, start, vector), vector, wanted)

    result = load(0)
    picks = [min(n * stride, lanes - 1) for n in range(lanes)]
    for start in range(lanes, last + 1, lanes):
        start = min(start, last + 1 - lanes)
        for n in range(lanes):
            if start <= n * stride < start + lanes:
                picks[n] = lanes + n * stride - start
        result = fn.shuffle(result, load(start), picks)
        picks = list(range(lanes))
    return result


def _reversed(vector: Value) -> Value:
    return vector.fn.shuffle(vector, vector, range(vector.type.lanes)[::-1])


class Accesses:
    """Emits the loads and stores at one point of a loop body. `lanes` is None for scalars."""

    def __init__(self, sizes: Sizes, lanes: Lanes | None) -> None:
        self.fn, self.sizes, self.lanes = sizes.fn, sizes, lanes

    def conditions(self, when: When) -> tuple[Value | None, Value | None]:
        """Splits `when` into a test that is the same in all lanes, and a mask from the rest."""
        lanes, uniform, masks = self.lanes, [], []
        for size in when:
            if lanes is None or lanes.axis not in axes_of([size]):
                uniform.append(self.sizes(size) >= 0)
            elif (parts := linear_in(size, lanes.axis)) and parts[0] in (1, -1):
                start = self._at_first_lane(*parts)
                rising = parts[0] == 1
                masks.append(
                    ~lanes_below(-start, lanes.count)
                    if rising
                    else lanes_below(start + 1, lanes.count)
                )
            else:
                masks.append(self.sizes(size) >= 0)
        return all_of(*uniform), all_of(*masks)

    def holds(self, when: When) -> Value:
        count = self.lanes.count if self.lanes else 0
        uniform, mask = self.conditions(when)
        result = all_of(None if uniform is None else self.fn.splat(uniform, count), mask)
        return self.fn.constant(1, BIT.times(count)) if result is None else result

    def _at_first_lane(self, stride: Size, base: Size) -> Value:
        assert self.lanes
        return self.sizes(base) + self.sizes(stride) * self.lanes.first

    def _row(self, pointer: Value, base: Size, element: Type) -> Value:
        """Adds the loop-invariant offset last, so that neighbouring accesses share the rest."""
        moving = local_part(base)
        start = self.fn.at(pointer, self.sizes(moving), element)
        return self.fn.at(start, self.sizes(base - moving), element)

    def _first_address(
        self, pointer: Value, base: Size, element: Type, test: Value | None = None
    ) -> Value:
        """Returns where contiguous lanes start. A short row of zeros is chosen before its loop."""
        assert self.lanes
        fn, first, extent = self.fn, self.lanes.first, self.lanes.axis.extent
        # Neighbours differ in a small constant, which is added last so that they share the choice.
        reach = _LONGEST_ZEROS // element.bytes
        shift = dict(terms_of(base)).get((), 0) % reach
        row = self._row(pointer, base - shift, element)
        if isinstance(extent, int) and extent <= reach:
            start = fn.at(self._or_zeros(row, test, 2 * _LONGEST_ZEROS), first, element)
        else:
            start = self._or_zeros(fn.at(row, first, element), test, 2 * _LONGEST_ZEROS)
        return fn.at(start, shift, element)

    def _or_zeros(self, address: Value, test: Value | None, size: int = 0) -> Value:
        """Returns `address` or, if `test` fails, that of `size` bytes and a vector of zeros."""
        if test is None:
            return address
        zeros = self.fn.module.table([0] * (size // I64.bytes + 1 + MOST_LANES))
        return self.fn.select(test, address, self.fn.address_of(zeros))

    def address(self, pointer: Value, run: Address) -> Value:
        fn, count, dtype = self.fn, self.lanes.count if self.lanes else 0, run.buffer.dtype
        offset = fn.splat(self.sizes(run.offset), count) * dtype.itemsize
        start, zeros = fn.splat(pointer.to(I64), count), self.padding(dtype, run.length, 0)
        return fn.select(self.holds(run.when), start + offset, fn.splat(zeros, count))

    def padding(self, dtype: DType, length: int, fill: int | float) -> Value:
        words = np.full(-(-length // 8) * 8, fill, dtype).view(np.int64)
        return self.fn.address_of(self.fn.module.table(words.tolist())).to(I64)

    def load(self, pointer: Value, offset: Size, when: When, element: Type) -> Value:
        fn, lanes = self.fn, self.lanes
        uniform, wanted = self.conditions(when)
        if lanes is None:
            return fn.load(
                self._or_zeros(fn.at(pointer, self.sizes(offset), element), uniform), element
            )
        vector, mask = element.times(lanes.count), all_of(lanes.mask, wanted)

        def gathered(offsets: Value) -> Value:
            every = all_of(mask, None if uniform is None else fn.splat(uniform, lanes.count))
            return fn.load(fn.at(pointer, offsets, element), vector, every)

        parts = linear_in(offset, lanes.axis)
        if parts is None:
            return gathered(self.sizes(offset))
        stride, base = parts

        def loaded(known_stride: Size) -> Value:
            if known_stride in range(2, LONGEST_STRIDE + 1):
                assert isinstance(known_stride, int)
                first = fn.at(pointer, self._at_first_lane(stride, base), element)
                span = known_stride * lanes.count * element.bytes
                return _deinterleaved(
                    self._or_zeros(first, uniform, span), known_stride, vector, mask
                )
            if known_stride == -1:
                last = fn.at(
                    pointer, self._at_first_lane(stride, base) - (lanes.count - 1), element
                )
                flipped = None if mask is None else _reversed(mask)
                return _reversed(fn.load(self._or_zeros(last, uniform), vector, flipped))
            if known_stride not in (0, 1):
                steps = fn.vector(range(lanes.count), I64) * fn.splat(
                    self.sizes(stride), lanes.count
                )
                return gathered(fn.splat(self._at_first_lane(stride, base), lanes.count) + steps)
            if known_stride == 1:
                return fn.load(self._first_address(pointer, base, element, uniform), vector, mask)
            needed = all_of(uniform, None if wanted is None or mask is None else fn.any(mask))
            address = self._or_zeros(self._row(pointer, base, element), needed)
            repeated = fn.splat(fn.load(address, element), lanes.count)
            return repeated if wanted is None else fn.select(wanted, repeated, 0)

        if isinstance(stride, int):
            return loaded(stride)
        result = fn.variable(0, vector)
        for is_unit in fn.either(self.sizes(stride).eq(1)):
            result.set(loaded(1 if is_unit else 0 if is_flag(stride) else stride))
        return result.get()

    def store(self, pointer: Value, offset: Size, when: When, value: Value) -> None:
        fn, lanes, element = self.fn, self.lanes, value.type.scalar
        uniform, mask = self.conditions(when)
        parts = linear_in(offset, lanes.axis) if lanes else None
        address = (
            self._first_address(pointer, parts[1], element)
            if parts and parts[0] == 1
            else fn.at(pointer, fn.splat(self.sizes(offset), value.type.lanes), element)
        )
        mask = all_of(mask, lanes.mask if lanes else None)
        if uniform is None:
            fn.store(address, value, mask)
            return
        with fn.when(uniform):
            fn.store(address, value, mask)

    def interleave(self, pointer: Value, offset: Size, values: Sequence[Value]) -> None:
        """Stores the first lane of each of `values` from `offset` on, then the second, etc."""
        fn, lanes, ways = self.fn, self.lanes, len(values)
        parts = linear_in(offset, lanes.axis) if lanes else None
        assert lanes and parts
        count, vectors = lanes.count, [fn.splat(value, lanes.count) for value in values]
        first = fn.at(pointer, self._at_first_lane(*parts), values[0].type)
        for start in range(0, ways * count, count):
            places = [divmod(n, ways) for n in range(start, start + count)]
            result, picks = vectors[0], [lane for lane, _ in places]
            for way in range(1, ways):
                picks = [
                    count + lane if own == way else n
                    for n, (lane, own) in zip(picks, places, strict=True)
                ]
                result, picks = fn.shuffle(result, vectors[way], picks), list(range(count))
            mask = None if lanes.left is None else lanes_below(lanes.left * ways - start, count)
            fn.store(fn.at(first, start, result.type), result, mask)
