"""Lowers a fused module to a host program: init for what is static, main for the rest."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from anyshape import dims
from anyshape.dims import Guard, Shape
from anyshape.dims.prover import Interval
from anyshape.fusion.fuser import Fused, FusedGraph, FusedModule
from anyshape.graph import Graph, Node, Value
from anyshape.host.control_flow import lower_control
from anyshape.host.in_place import in_place_candidates
from anyshape.host.inputs import InputAxes, bind_inputs, bind_parameters
from anyshape.host.program import Launch, Move, Program, Progress, Reserve, Result
from anyshape.host.scope import Scope
from anyshape.host.sharing import Instance, generalize_similar
from anyshape.loops import Buffer, Kernel, LoopKernel
from anyshape.loops.listing import Listing
from anyshape.primitives.control import Control, If, WrittenKernel
from anyshape.primitives.sources import Constant, Parameter
from anyshape.primitives.views import Broadcast, behind_reshapes
from anyshape.runtime.abi import MOST_ELEMENTS, TOO_MANY_ELEMENTS, Header
from anyshape.runtime.image import FailureReport, Layout, Port, Witness
from anyshape.target import TargetMachine
from anyshape.tiling.threads import THREADS

_MOST_WITNESSES = 16  # a size of more symbols is reported as one number


def lower_to_host(fused: FusedModule, target: TargetMachine) -> Program:
    module, shared = fused.module, _Shared(fused.main, target)
    layout = shared.program.layout
    scope = Scope(layout)
    scope.bind(THREADS, int(Header.THREADS))
    shared.axes_of = bind_inputs(scope, module)
    shared.first_parameter = bind_parameters(scope, module)
    addresses = [port.cell for port in layout.inputs]
    outputs = module.graph.outputs
    slots = [scope.new_cells(2 + output.rank) for output in outputs]
    _GraphLowering(shared, scope, fused.main, addresses, slots).run()
    for output, slot in zip(outputs, slots, strict=True):
        size_cells = tuple(range(slot + 2, slot + 2 + output.rank))
        for cell, size in zip(size_cells, output.shape, strict=True):
            scope.steps.append(Move(cell, scope.cell(size)))
        layout.outputs.append(Port(output.dtype, slot, size_cells))
    shared.program.init, shared.program.main = shared.init.finish(), scope.finish()
    return shared.program


class _Shared:
    """What the lowerings of a graph and of its regions have in common."""

    def __init__(self, fused: FusedGraph, target: TargetMachine) -> None:
        self.target = target
        self.program = Program(Layout(int(Header.END)))
        self.init = Scope(self.program.layout)
        self.init.open_stage([])
        self.axes_of: InputAxes = {}
        self.first_parameter = 0  # the cell with its address; the others' follow
        # By the identity of the kernel. A device's blocks rely on constant sizes.
        self.instances = {} if target.device else generalize_similar(fused)
        self.kernels: dict[str, int] = {}
        self.constants: dict[int, int] = {}
        self.planned: set[int] = set()  # cells for a region's outputs that an outer arena holds


def _is_work(member: Value, step: Fused) -> bool:
    """A constant and its broadcasts are shared, and bear the name of whichever node came first."""
    is_spread = isinstance(member.op, Broadcast) and member.operands[0].is_weight
    return bool(member.operands) and (not is_spread or member in step.roots)


def _fits_an_arena(node: Node) -> bool:
    """Whether `node` is an If whose results have valid sizes before it, and come from kernels."""
    return (
        isinstance(node.op, If)
        and not node.op.learned
        and not any(
            region.facts.guards
            or any(isinstance(behind_reshapes(y).op, Control) for y in region.outputs)
            for region in node.op.regions
        )
    )


class _GraphLowering:
    """Appends the steps of one graph to `scope`. Its outputs end up in `slots`."""

    def __init__(
        self,
        shared: _Shared,
        scope: Scope,
        fused: FusedGraph,
        inputs: Sequence[int],
        slots: Sequence[int],
    ) -> None:
        self.shared, self.scope, self.fused = shared, scope, fused
        self.graph = graph = fused.graph
        self.addresses: dict[Value, int] = dict(zip(graph.inputs, inputs, strict=True))
        self.slots = dict(zip(map(behind_reshapes, graph.outputs), slots, strict=True))
        self.in_place_candidates = {} if shared.target.device else in_place_candidates(self.fused)
        self.unchecked = list(graph.facts.guards)
        kernels = [step for step in self.fused.steps if isinstance(step, Fused)]
        stored = [root for step in kernels for root in step.roots]
        stored += [y for node in graph.nodes if _fits_an_arena(node) for y in node.results]
        self.unplanned = dict.fromkeys(
            x.type.bytes for x in stored if not x.is_static and x not in self.slots
        )
        # The first node with each shape. One that is never stored is indexed all the same.
        self.unbounded: dict[Shape, str] = {}
        for node in graph.nodes:
            for result in node.results:
                self.unbounded.setdefault(result.shape, node.origins[0])
        self.read_by_main = {
            x
            for step in kernels
            if not step.roots[0].is_static
            for member in step.members
            for x in member.operands
        }
        self.read_by_main.update(
            behind_reshapes(x)
            for step in self.fused.steps
            if isinstance(step, Node)
            for x in step.operands
        )

    def run(self) -> None:
        self._enter_stage()
        for step in self.fused.steps:
            node = step.roots[0].producer if isinstance(step, Fused) else step
            self.scope.origin = node.origins[0] if node else ""
            if isinstance(step, Fused):
                self._launch(step)
            else:
                self._control(step)
                if step.op.binds:
                    self._enter_stage()
        assert not self.unchecked, self.unchecked

    def _enter_stage(self) -> None:
        """Checks the guards, then plans the buffers, whose symbols have all been bound."""
        scope = self.scope
        waiting, self.unchecked = self.unchecked, []
        for guard in waiting:
            if all(map(scope.knows, guard.condition.symbols)):
                scope.check(guard.condition.truth, self._report(guard))
            else:
                self.unchecked.append(guard)
        self._bound_counts()
        sizes = [size for size in self.unplanned if all(map(scope.knows, dims.symbols_of(size)))]
        for size in sizes:
            del self.unplanned[size]
        scope.open_stage(sizes)

    def _bound_counts(self) -> None:
        scope, seen = self.scope, set()
        for shape, origin in list(self.unbounded.items()):
            if all(scope.knows(symbol) for size in shape for symbol in dims.symbols_of(size)):
                del self.unbounded[shape]
                count = dims.product(shape)
                if not isinstance(count, int) and count not in seen:
                    seen.add(count)
                    report = FailureReport(origin, TOO_MANY_ELEMENTS)
                    scope.check(dims.le(count, MOST_ELEMENTS).truth, report)

    def _report(self, guard: Guard) -> FailureReport:
        condition, cell = guard.condition, self.scope.cell
        sides = condition.left, condition.right
        long = [side for side in sides if len(dims.symbols_of(side)) > _MOST_WITNESSES]
        symbols = {s for side in sides if side not in long for s in dims.symbols_of(side)}
        witnesses = (
            *(
                Witness(symbol.name, cell(symbol.size), tuple(self.shared.axes_of.get(symbol, ())))
                for symbol in sorted(symbols, key=lambda symbol: symbol.order)
            ),
            *(Witness("", cell(side), ()) for side in long),
        )
        text = guard.reason if long else f"{guard.reason}: expected {condition}"
        return FailureReport(
            guard.origin, text, witnesses, is_assumption=guard.is_assumption, choice=guard.choice
        )

    def address(self, value: Value, scope: Scope) -> int:
        """Returns the cell with a stored value's address, which the next step of `scope` reads."""
        if isinstance(value.op, Parameter):
            return self.shared.first_parameter + value.op.number
        if not isinstance(value.op, Constant):
            scope.keep_alive(self.addresses[value])
            return self.addresses[value]
        array, layout = value.op.array, scope.layout
        if id(array) not in self.shared.constants:
            self.shared.constants[id(array)] = scope.new_cells()
        cell = self.shared.constants[id(array)]
        (layout.init_constants if scope is self.shared.init else layout.constants)[cell] = array
        return cell

    def _allocate(self, root: Value, scope: Scope) -> int:
        size = root.type.bytes
        if donor := self.fused.storage.donor(root):
            return self.addresses[donor]
        if root in self.slots:
            if self.slots[root] not in self.shared.planned:
                scope.steps.append(Reserve(self.slots[root], scope.cell(size)))
            return self.slots[root]
        if root.is_static and root in self.read_by_main:
            assert isinstance(size, int)
            cell = scope.new_cells()
            scope.layout.persistent[cell] = size
            return cell
        for operand in self.in_place_candidates.get(root, ()):
            if operand in self.addresses and scope.is_temporary(self.addresses[operand]):
                return self.addresses[operand]
        return scope.temporary(size)

    def _launch(self, step: Fused) -> None:
        shared = self.shared
        scope = shared.init if step.roots[0].is_static else self.scope
        for root in step.roots:
            self.addresses[root] = self._allocate(root, scope)
        if step.kernel is not None:
            nodes = (m.producer for m in step.members if m.producer and _is_work(m, step))
            origins = tuple(dict.fromkeys(name for node in nodes for name in node.origins if name))
            results = [self._result(x, self.fused.storage.reasons[x]) for x in step.roots]
            kernel = step.kernel
            slots = {buffer: scope.new_slot() for buffer in kernel.workspaces}
            for buffer, size in kernel.workspaces.items():
                scope.steps.append(Reserve(slots[buffer], scope.cell(size)))

            def cell_of(x: Buffer) -> int:
                return slots[x] if x in slots else self.address(step.values[x], scope)

            for part in kernel.launches if isinstance(kernel, LoopKernel) else [kernel]:
                self._launch_kernel(part, scope, cell_of, origins, results)
                origins = origins[-1:]
            if scope is shared.init:
                scope.steps.append(Progress())

    def _result(self, value: Value, reason: str) -> Result:
        return Result(self.addresses[value], value.type, reason)

    def _launch_kernel(
        self,
        kernel: Kernel,
        scope: Scope,
        cell_of: Callable[[Buffer], int],
        origins: tuple[str, ...],
        results: Sequence[Result],
    ) -> None:
        shared = self.shared
        if id(kernel) not in shared.instances:
            shared.instances[id(kernel)] = kernel, Instance.of(kernel)
        _, instance = shared.instances[id(kernel)]
        listing = instance.listing
        if listing.text not in shared.kernels:
            shared.kernels[listing.text] = len(shared.program.kernels)
            shared.program.kernels.append((instance.code, listing))
        if shared.target.device:
            self._widen_ranges(shared.kernels[listing.text], listing)
        sizes = list(map(scope.cell, instance.sizes))
        buffers = map(cell_of, instance.buffers)
        statuses = [
            scope.status_for(FailureReport(f.origin, f.reason, inputs=f.inputs))
            for f in instance.failures
        ]
        arguments = (*buffers, *sizes, *statuses)
        scope.steps.append(Launch(shared.kernels[listing.text], arguments, origins, tuple(results)))

    def _widen_ranges(self, number: int, listing: Listing) -> None:
        here = [self.graph.facts.interval(atom.size) for atom in listing.sizes]
        before = self.shared.program.ranges.get(number, here)
        self.shared.program.ranges[number] = [
            Interval(min(a.low, b.low), max(a.high, b.high))
            for a, b in zip(before, here, strict=True)
        ]

    def _place_for(self, node: Node, result: Value) -> int:
        if not _fits_an_arena(node):
            return self.scope.new_slot()
        self.shared.planned.add(cell := self.scope.temporary(result.type.bytes))
        return cell

    def _control(self, node: Node) -> None:
        op, scope = node.op, self.scope
        assert isinstance(op, Control)
        slots = [self.slots.get(y) or self._place_for(node, y) for y in node.results]
        self.addresses.update(zip(node.results, slots, strict=True))
        operands = [behind_reshapes(operand) for operand in op.native_operands(node.operands)]

        def lower_region(
            graph: Graph, inner: Scope, inputs: Sequence[int], outputs: Sequence[int]
        ) -> None:
            _GraphLowering(self.shared, inner, self.fused.regions[graph], inputs, outputs).run()

        cells = [self.address(operand, scope) for operand in operands]
        if isinstance(op, WrittenKernel):
            slots += [scope.new_slot() for _ in op.workspace_bytes]
            for slot, size in zip(
                slots, (*(t.bytes for t in op.types), *op.workspace_bytes), strict=True
            ):
                scope.steps.append(Reserve(slot, scope.cell(size)))
            places = dict(zip(op.buffers, cells + slots, strict=True))
            results = [self._result(x, "the operator has its own kernel") for x in node.results]
            self._launch_kernel(op.kernel, scope, places.__getitem__, tuple(node.origins), results)
        else:
            lower_control(node, scope, cells, slots, lower_region)
        for value in (*operands, *node.results):  # they live through all the node's steps
            scope.keep_alive(self.address(value, scope))
