"""Generated calls of the CUDA driver: launches and CUDA graphs. See `runtime.cuda.abi`."""

from __future__ import annotations

from anyshape.backends.llvm.cells import Cells
from anyshape.backends.llvm.ir import BIT, I32, I64, PTR, VOID, Function, Module, Value
from anyshape.runtime.abi import Header, Status
from anyshape.runtime.cuda.abi import NATIVE_CALLS, QUEUE, GraphCell, Queue, Record

_NODE_CELLS = 9  # of CUDA_KERNEL_NODE_PARAMS_v2


class Driver:
    def __init__(self, frame: Cells) -> None:
        self.frame, self.fn, self.queue = frame, frame.fn, Cells(frame.pointer_in(QUEUE))

    @property
    def stream(self) -> Value:
        return self.queue[Queue.STREAM]

    def attempt(self, name: str, *arguments: Value | int) -> Value:
        """Calls the driver; notes and returns whether that failed. Integers pass as 64 bits."""
        function = self.queue.pointer_in(Queue.DRIVER + NATIVE_CALLS.index(name))
        code = self.fn.call(function, I32, arguments)
        with self.fn.when(code.ne(0)):
            self.queue[Queue.ERROR] = code.to(I64)
            self.frame[Header.STATUS] = Status.PYTHON_ERROR
        return code.ne(0)

    def call(self, name: str, *arguments: Value | int) -> None:
        """Calls the driver. The generated function returns if the call fails."""
        with self.fn.when(self.attempt(name, *arguments)):
            self.fn.ret(None if self.fn.result == VOID else self.frame[Header.STATUS])


def emit_queue(module: Module, record_cells: int, statuses: int) -> None:
    _emit_launch(module.function("launch_record", VOID, [PTR, PTR]), record_cells)
    _emit_collect(module.function("collect_failures", VOID, [PTR]), statuses)
    _emit_wait(module.function("wait_for_kernels", VOID, [PTR]))
    _emit_replay(module.function("replay_graph", VOID, [PTR, PTR]), record_cells)
    _emit_add_nodes(module.function("add_nodes", I64, [PTR, PTR], exported=True), record_cells)
    for name, steps in (("start", "init"), ("run", "main")):
        _emit_entry(module.function(name, I64, [PTR, PTR], exported=True), steps)


def _parameters(record: Cells, record_cells: int) -> Value:
    """A pointer to each argument. The driver reads as many as the cubin has parameters."""
    fn, count = record.fn, record_cells - Record.ARGUMENTS
    pointers = fn.stack(PTR, count)
    with fn.loop(0, count) as n:
        fn.store(fn.at(pointers, n, PTR), record.address(n + Record.ARGUMENTS))
    return pointers


def _dimensions(record: Cells) -> list[Value]:
    """The grid's dimensions, a block's, and the shared memory size: seven unsigned ints."""
    one = record.fn.constant(1, I32)
    programs, threads, shared_bytes = (
        record[cell].to(I32) for cell in (Record.PROGRAMS, Record.THREADS, Record.SHARED_BYTES)
    )
    return [programs, one, one, threads, one, one, shared_bytes]


def _node_parameters(record: Cells, record_cells: int) -> Value:
    """A kernel node's parameters: function, dimensions, padding, arguments, three null pointers."""
    fn = record.fn
    node = Cells(fn.stack(I64, _NODE_CELLS))
    fn.zero(node.pointer, fn.constant(8 * _NODE_CELLS, I64))
    node[0] = record[Record.FUNCTION]
    for n, dimension in enumerate(_dimensions(record)):
        fn.store(fn.at(node.address(1), n, I32), dimension)
    fn.store(node.address(5), _parameters(record, record_cells))
    return node.pointer


def _emit_launch(fn: Function, record_cells: int) -> None:
    frame, record = map(Cells, fn.parameters)
    driver, parameters = Driver(frame), _parameters(record, record_cells)
    function, dimensions = record[Record.FUNCTION], _dimensions(record)
    driver.call("cuLaunchKernel", function, *dimensions, driver.stream, parameters, 0)


def _emit_wait(fn: Function) -> None:
    driver = Driver(Cells(fn.parameters[0]))
    driver.call("cuStreamSynchronize", driver.stream)
    fn.call("collect_failures", VOID, fn.parameters)


def _emit_collect(fn: Function, statuses: int) -> None:
    """Sets the status from the earliest failed kernel, unless Python has an error to raise."""
    frame = Cells(fn.parameters[0])
    failures = Cells(Driver(frame).queue.pointer_in(Queue.FAILURES))
    with fn.loop(0, statuses) as n:
        status = statuses - 1 - n
        with fn.when(failures[status * 2].ne(0)):
            with fn.when(frame[Header.STATUS].ne(Status.PYTHON_ERROR)):
                frame[Header.STATUS] = status
            frame[Header.LIMIT] = failures[status * 2] - 1
            frame[Header.VALUE] = failures[status * 2 + 1]
            failures[status * 2] = 0


def _keep_records(frame: Cells, steps: str, is_keeping: Value | int) -> Value:
    """Runs `steps`, and gives the status."""
    queue = Driver(frame).queue
    queue[Queue.COUNT], queue[Queue.IS_KEEPING] = 0, is_keeping
    return frame.fn.call(steps, I64, [frame.pointer])


def _record(first: Value, number: Value, record_cells: int) -> Cells:
    return Cells(first.fn.at(first, number * record_cells, I64))


def _emit_add_nodes(fn: Function, record_cells: int) -> None:
    """Runs main without launching, and chains a node for each of its records."""
    frame, graph = map(Cells, fn.parameters)
    driver, nodes = Driver(frame), Cells(graph.pointer_in(GraphCell.NODES))
    queue, status = driver.queue, _keep_records(frame, "main", 1)
    with fn.when(status.ne(0)):
        fn.ret(status)
    held, count = graph.pointer_in(GraphCell.RECORDS), queue[Queue.COUNT]
    fn.copy(held, queue.pointer_in(Queue.RECORDS), count * (8 * record_cells))
    with fn.loop(0, count) as n:
        parameters = _node_parameters(_record(held, n, record_cells), record_cells)
        before = fn.select(n > 0, nodes.address(n - 1), 0), (n > 0).to(I64)
        handles = nodes.address(n), graph[GraphCell.GRAPH]
        driver.call("cuGraphAddKernelNode_v2", *handles, *before, parameters)
    fn.ret(0)


def _emit_replay(fn: Function, record_cells: int) -> None:
    frame, graph = map(Cells, fn.parameters)
    driver, nodes = Driver(frame), Cells(graph.pointer_in(GraphCell.NODES))
    executable = graph[GraphCell.EXECUTABLE]
    with fn.loop(0, driver.queue[Queue.COUNT]) as n:
        new = _record(driver.queue.pointer_in(Queue.RECORDS), n, record_cells)
        old = _record(graph.pointer_in(GraphCell.RECORDS), n, record_cells)
        differs = fn.variable(0, BIT)
        with fn.loop(0, record_cells) as cell:
            differs.set(differs.get() | new[cell].ne(old[cell]))
        with fn.when(differs.get()):
            parameters = _node_parameters(new, record_cells)
            driver.call("cuGraphExecKernelNodeSetParams_v2", executable, nodes[n], parameters)
            fn.copy(old.pointer, new.pointer, fn.constant(8 * record_cells, I64))
    driver.call("cuGraphLaunch", executable, driver.stream)


def _emit_entry(fn: Function, steps: str) -> None:
    """Runs `steps` in the GPU's context: through the graph, unless that is null."""
    frame, graph = Cells(fn.parameters[0]), fn.parameters[1]
    driver, has_graph = Driver(frame), graph.to(I64).ne(0)
    driver.call("cuCtxPushCurrent_v2", driver.queue[Queue.CONTEXT])
    status = _keep_records(frame, steps, has_graph.to(I64))
    with fn.when(status.eq(0) & has_graph):
        fn.call("replay_graph", VOID, [frame.pointer, graph])
    with fn.when(driver.queue[Queue.WAITS].ne(0)):  # also after a failure, to leave none behind
        fn.call("wait_for_kernels", VOID, [frame.pointer])
    with fn.when(driver.queue[Queue.FAILURES].ne(0) & frame[Header.STATUS].eq(0)):
        fn.call("collect_failures", VOID, [frame.pointer])  # of earlier calls, which did not wait
    driver.attempt("cuCtxPopCurrent_v2", fn.stack(PTR, 1))
    fn.ret(frame[Header.STATUS])
