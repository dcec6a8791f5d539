"""The loop builder: an operator's kernel, written as Python that runs once, while compiling."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from anyshape import dims
from anyshape.dims import Condition, Facts, Size
from anyshape.errors import Error
from anyshape.graph import Array, TensorType, Value
from anyshape.graph.dtypes import INT64
from anyshape.kit.scalars import Memory, Number, Scalar
from anyshape.loops import Axis, Buffer, Failure, Nest, Store, TermBuilder
from anyshape.loops.broadcasts import broadcast_scalars
from anyshape.loops.functions import REDUCTIONS, identity_of
from anyshape.loops.listing import listing_of
from anyshape.loops.statements import Bind, For, OnlyIf, Phase, Prefetch, Statement, TaskKernel
from anyshape.loops.verifier import verify_terms
from anyshape.primitives import GraphBuilder
from anyshape.primitives.control import WrittenKernel
from anyshape.tiling.targets import Target

_MUCH_WORK = 1 << 40


class Kernel:
    """Loop counters are sizes, so they take part in size arithmetic and index memory.

    Offsets are trusted, unless the kernel is built `checked`, as the kit's checker builds it.
    """

    def __init__(
        self, facts: Facts, target: Target, results: Sequence[TensorType], checked: bool = False
    ) -> None:
        self._facts, self._target, self._is_checked = facts, target, checked
        self._zeroes = True  # whether memory starts as zeros, and not as an earlier call left it
        self._terms = TermBuilder(facts)
        self._numbers = itertools.count()
        self._phases: list[Phase] = []
        self._blocks: list[list[Statement]] = []
        self._locals: list[tuple[Buffer, Size]] = []
        self._stores: list[Store] | None = None  # those of the vector loop being built
        self._vector_axes: tuple[Axis, ...] = ()
        self._operands: dict[Value, Memory] = {}
        self._workspaces: list[Memory] = []
        self.results = tuple(
            self._memory(r.dtype, r.shape, f"result {n}") for n, r in enumerate(results)
        )

    # Memory

    def reads(self, tensor: Value) -> Memory:
        """An input of the call, or any tensor that the call's builder has made."""
        if tensor not in self._operands:
            self._operands[tensor] = self._memory(
                tensor.dtype, tensor.shape, tensor.name or "an operand"
            )
        return self._operands[tensor]

    def workspace(self, dtype: Any, *shape: Size) -> Memory:
        """Memory that all tasks share, from phase to phase."""
        self._workspaces.append(self._memory(dtype, shape, f"workspace {len(self._workspaces)}"))
        return self._workspaces[-1]

    def local(self, dtype: Any, *shape: Size) -> Memory:
        """A buffer of the task, which counts against the target's budget.

        Without a shape it is a variable, which costs nothing: use it as `variable[()]`.
        """
        if not self._blocks or any(map(_depends_on_the_task, shape)):
            raise Error("a local buffer belongs inside `tasks`, and has one size for all of them")
        memory = self._memory(dtype, shape, f"local {next(self._numbers)}")
        self._locals.append((memory._buffer, dims.product(shape)))
        return memory

    def prefetch(self, memory: Memory, offset: Size, count: Size = 1) -> None:
        """A hint that these elements will be needed soon. It is harmless at any offset."""
        self._append(Prefetch(memory._buffer, offset, count))

    def _memory(self, dtype: Any, shape: Sequence[Size], name: str) -> Memory:
        return Memory(Buffer(np.dtype(dtype), name), tuple(shape), self._load, self._store)

    def _place(self, memory: Memory, offset: Size) -> tuple[Size, tuple[Size, ...]]:
        if not self._is_checked or not memory.shape:
            return offset, ()
        terms, count = self._terms, dims.product(memory.shape)
        given = self.number(offset)
        ok = ((given >= 0) & (given < count))._term
        reason = (
            f"the kernel touches element {{value}} of {memory._buffer.name}, which has {{limit}}"
        )
        checked = terms.checked(given._term, ok, Failure(self._facts.origin, reason, ()), count, ())
        safe = terms.apply("select", ok, checked, terms.index(0))
        return terms.indirect(safe, count), (count - 1,)

    def _load(self, memory: Memory, offset: Size) -> Scalar:
        return Scalar(self._terms, self._terms.load(memory._buffer, *self._place(memory, offset)))

    def _store(self, memory: Memory, offset: Size, number: Number, where: Scalar | None) -> None:
        value = self.number(number, memory.dtype)
        if memory in self._operands.values():
            raise Error(f"a kernel cannot write to {memory._buffer.name}, which it only reads")
        if value.dtype != memory.dtype:
            raise Error(
                f"{memory._buffer.name} holds {memory.dtype}: convert the {value.dtype} with `to`"
            )
        offset, when = self._place(memory, offset)
        if where is not None:
            when = (*when, self.offset(where) - 1)
        store = self._terms.store(memory._buffer, offset, value._term, self._vector_axes, when)
        if self._stores is None:
            self._append(Nest((), (store,)))
        else:
            self._stores.append(store)

    # Numbers

    def number(self, number: Number, dtype: Any = INT64) -> Scalar:
        """A size or a Python number as a `Scalar`."""
        return Scalar._of(self._terms, number, np.dtype(dtype))

    def keep(self, number: Scalar) -> Scalar:
        """Evaluates `number` here and now."""
        variable = self.local(number.dtype)
        variable[()] = number
        return variable[()]

    def size(self, number: Scalar | Size) -> Size:
        """Evaluates an integer or a boolean here and now, for use as a size or an offset."""
        cell, variable = self.local(INT64), self._variable()
        cell[()] = self.number(number).to(INT64)
        self._append(Bind(variable, cell._buffer))
        return variable.size

    def offset(self, number: Scalar) -> Size:
        """An integer as part of an offset, read anew at each use. In a vector loop it gathers."""
        return self._terms.indirect(number.to(INT64)._term, None)

    def checked(self, value: Scalar, ok: Scalar, reason: str, limit: Size = 0) -> Scalar:
        """`value` where `ok`. Elsewhere it is 0, and the call fails when this phase ends.

        `reason` may mention `{value}` and `{limit}`.
        """
        failure = Failure(self._facts.origin, reason, ())
        term = self._terms.checked(value._term, ok._term, failure, limit, ())
        return ok.choose(Scalar(self._terms, term), 0)

    def reduce(self, kind: str, count: Size, element: Callable[[Size], Scalar]) -> Scalar:
        """The `sum`, `prod`, `max` or `min` of `element(i)` over `count`, here and now."""
        if kind not in REDUCTIONS:
            raise Error(f"there is no reduction {kind!r}: use one of {', '.join(REDUCTIONS)}")
        axis = self._terms.axis(count, set())
        body = element(axis.size)
        result = self.local(body.dtype)
        result[()] = identity_of(kind, body.dtype)
        with self.when(dims.le(1, count)):
            result[()] = Scalar(self._terms, self._terms.reduce(kind, axis, body._term))
        return result[()]

    # Control

    def _variable(self) -> Axis:
        return self._terms.variable(next(self._numbers))

    def _append(self, statement: Statement) -> None:
        if not self._blocks or self._stores is not None:
            raise Error("statements belong inside `tasks`, and only stores inside `vector`")
        self._blocks[-1].append(statement)

    @contextmanager
    def _block(self) -> Iterator[list[Statement]]:
        self._blocks.append([])
        yield self._blocks[-1]
        self._blocks.pop()

    @contextmanager
    def tasks(self, count: Size, work: Size = _MUCH_WORK) -> Iterator[Size]:
        """A phase of `count` parallel tasks, one for each core of a plan. Gives the task's number.

        `work` estimates the vector instructions of them all; a small phase wakes no threads.
        """
        if self._blocks:
            raise Error("phases cannot be nested")
        task, self._locals = self._terms.axis(count, {Axis.over(count, 0)}), []
        with self._block() as body:
            yield task.size
        if self._zeroes:
            with self._block() as zeroing:
                for buffer, length in self._locals:
                    self._zero(buffer, 0, length)
            body = zeroing + body
        sizes = [length * buffer.dtype.itemsize for buffer, length in self._locals if length != 1]
        fits = dims.le(dims.minimum(count, 1) * self._target.allocated(*sizes), self._target.budget)
        self._facts.require(fits, f"a task's buffers must fit the budget of {self._target.name}")
        self._phases.append(Phase(task, work, tuple(self._locals), tuple(body)))

    @contextmanager
    def loop(self, start: Size, stop: Size, step: Size = 1) -> Iterator[Size]:
        """`for i in range(start, stop, step)`, one step at a time. The step is positive."""
        if stop - start == 1:
            yield start
            return
        variable = self._variable()
        with self._block() as body:
            yield variable.size
        self._append(For(variable, start, stop, step, tuple(body)))

    @contextmanager
    def when(self, *conditions: Condition | Scalar) -> Iterator[None]:
        """Runs the block if all the conditions hold."""
        when = [self.size(c) - 1 if isinstance(c, Scalar) else _margin(c) for c in conditions]
        with self._block() as body:
            yield
        self._append(OnlyIf(self._terms.unproved(when), tuple(body)))

    @contextmanager
    def vector(self, count: Size) -> Iterator[Size]:
        """`for i in range(count)` in vectors. It holds only stores; its steps are independent."""
        if self._stores is not None:
            raise Error("vector loops cannot be nested")
        axes, (position,) = self._terms.domain([count])
        self._stores, self._vector_axes = (stores := list[Store]()), axes
        yield position
        self._stores, self._vector_axes = None, ()
        if stores:
            self._append(OnlyIf(self._terms.unproved([count - 1]), (Nest(axes, tuple(stores)),)))

    def _zero(self, buffer: Buffer, first: Size, count: Size) -> None:
        axes, (position,) = self._terms.domain([count])
        zero = self._terms.literal(0, buffer.dtype)
        nest = Nest(axes, (self._terms.store(buffer, first + position, zero, axes),))
        self._append(OnlyIf(self._terms.unproved([count - 1]), (nest,)))

    def _zero_shared_memory(self) -> None:
        """Puts a phase before all others, in which each core zeroes its share of each buffer."""
        counts = {m._buffer: dims.product(m.shape) for m in (*self.results, *self._workspaces)}
        cores = self._target.cores
        with self.tasks(cores, dims.floordiv(dims.total(counts.values()), 4)) as core:
            for buffer, count in counts.items():
                each = dims.ceildiv(count, cores)
                self._zero(buffer, core * each, dims.minimum(each, count - core * each))
        self._phases.insert(0, self._phases.pop())

    def _emit(
        self,
        b: GraphBuilder,
        reference: Callable[..., Sequence[Array]],
        reference_operands: Sequence[Value],
    ) -> Sequence[Value]:
        if self._zeroes:
            self._zero_shared_memory()
        kernel = TaskKernel(tuple(self._phases))
        broadcast_scalars(kernel.stores, self._facts)
        verify_terms(kernel.stores, self._facts)
        memories = (*self._operands.values(), *self.results, *self._workspaces)
        op = WrittenKernel(
            types=tuple(TensorType(result.dtype, result.shape) for result in self.results),
            learned=(),
            kernel=kernel,
            buffers=tuple(memory._buffer for memory in memories),
            workspace_bytes=tuple(TensorType(w.dtype, w.shape).bytes for w in self._workspaces),
            sizes=tuple(atom.size for atom in listing_of(kernel).sizes),
            reads=len(self._operands),
            reference=reference,
        )
        return b.emit_control(op, *self._operands, *reference_operands)


def _margin(condition: Condition) -> Size:
    """A size that is >= 0 where `condition` holds."""
    return condition.right - condition.left if condition.relation == "<=" else condition.truth - 1


def _depends_on_the_task(size: Size) -> bool:
    return any(isinstance(symbol, Axis) for symbol in dims.symbols_of(size))
