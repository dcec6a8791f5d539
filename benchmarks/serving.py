"""What a long-lived server pays: memory over many calls and models, idle CPU, the time to stop a
call, and how compile time grows with the graph.

    python benchmarks/serving.py [calls rounds huge idle stop growth]
"""

from __future__ import annotations

import gc
import os
import resource
import signal
import sys
import time
from pathlib import Path

import numpy as np
import onnx.parser

import anyshape

HEADER = '<ir_version: 10, opset_import: ["" : 20]> '
NODES = (1_000, 10_000)


def parsed(text: str) -> onnx.ModelProto:
    return onnx.parser.parse_model(HEADER + text)


def tiny(number: int = 0) -> anyshape.Model:
    """Each `number` has its own names of sizes, its own constants and its own code."""
    proto = parsed(f"""g (float[n{number}, w{number}] x) => (float[?, ?] y, int64[?, ?] where)
        <float shift = {{{number}.5}}> {{
        t = Transpose(x)  scores = MatMul(x, t)  weights = Softmax(scores)
        mixed = MatMul(weights, x)  y = Add(mixed, shift)
        above = Greater(x, shift)  where = NonZero(above) }}""")
    return anyshape.compile(proto)


def megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 2**20


def calls() -> None:
    model, random = tiny(), np.random.default_rng(0)
    data, readings = random.standard_normal(200 * 64, np.float32), []
    for _ in range(10):
        for rows, columns in random.integers((200, 64), size=(10_000, 2)):
            model(data[: rows * columns].reshape(rows, columns))
        readings.append(megabytes())
    print(f"MB after 10,000 and 100,000 calls: {readings[0]:.1f}, {readings[-1]:.1f}")


def rounds() -> None:
    readings = []
    for number in range(1, 201):
        tiny(number)(np.ones((9, 5), np.float32))
        if number in (20, 200):
            gc.collect()
            readings.append(megabytes())
    print(f"MB after 20 and 200 compile-and-drop rounds: {readings[0]:.1f}, {readings[1]:.1f}")


def huge() -> None:
    model = anyshape.compile(
        parsed("""g (float[n, 1] a, float[1, n] b) => (float[n, n] y)
        { sum = Add(a, b)  rows = Softmax(sum)  t = Transpose(rows)  y = Add(rows, t) }""")
    )

    def call(n: int) -> float:
        model(np.ones((n, 1), np.float32), np.ones((1, n), np.float32))
        return megabytes()

    print(f"MB before, after a huge call and after a small one: {call(9):.0f}, ", end="")
    print(f"{call(8_000):.0f}, {call(9):.0f}")
    call(5_600)
    time.sleep(1.5)
    print(f"MB after another huge call and 1.5 idle seconds: {megabytes():.0f}")
    faults = []
    for _ in range(6):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        for n in (2_800, 9, 130, 1_000):
            call(n)
        faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
    print(f"page faults in each cycle through large and small shapes: {faults}")


def idle() -> None:
    model = tiny()
    model(np.ones((500, 64), np.float32))
    before = time.process_time()
    time.sleep(2)
    print(f"ms of CPU in the 2 s after a call: {1e3 * (time.process_time() - before):.2f}")


def stop() -> None:
    endless = """g (float[1] x) => (float[1] y) { y = Loop(, , x) <body = again
        (int64 i, bool on, float[1] s) => (bool on, float[1] t) { t = Sin(s) }> }"""
    product = "g (float[n, n] x) => (float[n, n] y) { y = MatMul(x, x) }"
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    for name, text, shape in (("a Loop", endless, 1), ("one product", product, (8_000, 8_000))):
        model, x, delays = anyshape.compile(parsed(text)), np.ones(shape, np.float32), []
        for after in np.linspace(0.3, 0.39, 10):
            signal.setitimer(signal.ITIMER_REAL, after)
            began = time.perf_counter()
            try:
                model(x)
            except KeyboardInterrupt:
                delays.append(time.perf_counter() - began - after)
        print(f"most ms from a signal to the end of {name}: {1e3 * max(delays):.0f}")


def repeated(step: str, count: int) -> str:
    return " ".join(step.format(i=i, j=i + 1, width=8 + i) for i in range(count))


def chain(nodes: int) -> str:
    count, step = nodes // 4, "a{i} = Mul(w{i}, w0) b{i} = Tanh(a{i}) c{i} = Add(b{i}, w{i})"
    steps = repeated(step + " w{j} = Softmax(c{i})", count)
    return f"g (float[n, m] w0) => (float[n, m] w{count}) {{ {steps} }}"


def fan_out(nodes: int) -> str:
    count = nodes // 3
    steps = repeated("k{i} = Constant<value_float = {i}.5>() a{i} = Add(x, k{i})", count)
    steps += " " + repeated("r{i} = ReduceMax(a{i}, axis)", count)
    joined = f"y = Concat<axis = 1>({', '.join(f'r{i}' for i in range(count))})"
    return f"g (float[n, m] x) => (float[n, ?] y) <int64[1] axis = {{1}}> {{ {steps} {joined} }}"


def distinct_layers(nodes: int) -> str:
    """Each layer has a width of its own, so no two share a kernel."""
    count = nodes // 10
    step = """p{i} = Constant<value_ints = [0, 0, 0, 1]>() a{i} = Pad(w{i}, p{i})
        k{i} = Constant<value_float = {i}.5>() b{i} = Mul(a{i}, k{i}) c{i} = Tanh(b{i})
        d{i} = Add(c{i}, a{i}) e{i} = ReduceMean(d{i}, axis) f{i} = Sub(d{i}, e{i})
        g{i} = Relu(f{i}) w{j} = Softmax(g{i})"""
    body = f"<int64[1] axis = {{1}}> {{ {repeated(step, count)} }}"
    return f"g (float[n, 8] w0) => (float[n, ?] w{count}) {body}"


def size_arithmetic(nodes: int) -> str:
    count = nodes // 5
    step = """k{i} = Constant<value_ints = [{width}]>() a{i} = Add(w{i}, k{i})
        b{i} = Mul(a{i}, two) c{i} = Div(b{i}, two) w{j} = Add(c{i}, w0)"""
    steps = f"w0 = Shape(x) {repeated(step, count)} y = ConstantOfShape(w{count})"
    return f"g (float[n] x) => (float[?] y) <int64[1] two = {{2}}> {{ {steps} }}"


def growth() -> None:
    anyshape.compile(parsed(chain(8)))  # the imports
    for graph in (chain, fan_out, distinct_layers, size_arithmetic):
        seconds = []
        for nodes in NODES:
            proto, began = parsed(graph(nodes)), time.process_time()
            anyshape.compile(proto)
            seconds.append(time.process_time() - began)
        few, many = seconds
        print(f"CPU s to compile {graph.__name__}: {few:.2f}, {many:.2f} ({many / few:.1f}x)")


if __name__ == "__main__":
    os.environ["ANYSHAPE_CACHE_MB"] = "0"
    parts = {part.__name__: part for part in (calls, rounds, huge, idle, stop, growth)}
    for name in sys.argv[1:] or parts:
        parts[name]()
