"""Sequences of unequal tensors: split, changed, mapped, collected by a loop, and joined again."""

import re

import numpy as np
import onnx.parser

from fuzz.sketch import onnx_type, require
from fuzz.steps import step
from fuzz.tensors import BOOL, FEEDS, count


def _parts(g, size):
    """Lengths that add up to `size`, some of which may be 0."""
    return np.diff([0, *np.sort(g.numbers.integers(0, size + 1, g.pick(0, 1, 4))), size])


def _changes(g, x, axis):
    """Ways from a sequence `$s`, which has a tensor, to another, `$t`."""
    position, tensor = g.fed(np.int64(g.pick(0, -1)) for _ in range(FEEDS)).name, x.name
    flag, element = g.input((), BOOL).name, onnx_type(x.dtype)
    doubled = f"$d = Concat<axis = {axis}>($e, $e)"
    return [
        f"$t = SequenceInsert($s, {tensor})",
        f"$t = SequenceInsert($s, {tensor}, {position})",
        f"$a = SequenceInsert($s, {tensor})  $t = SequenceErase($a, {position})",
        f"$t = SequenceMap<body = each ($e) => ($d) {{ {doubled} }}>($s)",
        f"""$t = If<then_branch = yes () => ($a) {{ $a = SequenceConstruct({tensor}) }},
            else_branch = no () => ($b) {{ $b = SequenceInsert($s, {tensor}) }}>({flag})""",
        f"""$n = SequenceLength($s)  $none = SequenceEmpty<dtype = {element}>()
            $t = Loop<body = step (int64 $i, bool $go, $list) => (bool $on, $longer) {{
                $on = Identity($go)  $e = SequenceAt($s, $i)  {doubled}
                $longer = SequenceInsert($list, $d) }}>($n, "", {g.pick("$none", "$s")})""",
    ]


@step(4)
def split_and_join(g, x):
    """The oracle runs one node at a time, and only on tensors: so all is inside an If."""
    require(g.opset >= 17 and x.rank and count(x.shape).all() and count(x.shape).max() < 20_000)
    axis = g.random.randrange(x.rank)
    require(max(x.shape[axis]) <= 300)
    lengths = g.fed(_parts(g, size) for size in x.shape[axis])
    split = g.pick(lengths, g.constant(g.pick(1, 2, 5)))

    def branch():
        current = g.name("s")
        lines = [f"{current} = SplitToSequence<axis = {axis}>({x.name}, {split.name})"]
        for change in changes:
            prefix = g.name("s")
            lines.append(re.sub(r"\$s\b", current, change).replace("$", prefix))
            current = f"{prefix}t"
        joined, last = g.name("s"), g.name("s")
        lines.append(f"{joined} = ConcatFromSequence<axis = {axis}>({current})")
        lines.append(f"{last} = SequenceAt({current}, {position.name})")
        return f"branch () => ({joined}, {last}) {{ {' '.join(lines)} }}"

    changes, position = g.random.sample(_changes(g, x, axis), g.pick(0, 1, 2)), g.constant(-1)
    names, always = (g.name("t"), g.name("t")), g.constant(True, BOOL)
    branches = f"then_branch = {branch()}, else_branch = {branch()}"
    results = g.evaluate(
        onnx.parser.parse_node(f"{', '.join(names)} = If<{branches}>({always.name})")
    )
    for y in results:
        y.exact, y.scale = x.exact, x.scale
    return results
