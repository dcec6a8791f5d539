"""Builds a module and its calls from a seed. Each new statement is tried on every call."""

import linecache
import random
import re
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from torch_fuzz import statements

SCOPE = {"torch": torch, "F": F}
MOST_ELEMENTS = 2000


@dataclass(frozen=True)
class Call:
    """The shape and layout of each tensor, and an integer."""

    shapes: tuple
    layouts: tuple
    count: int

    def arguments(self, leaves=None):
        """Given a list, they need gradients, and it gets the leaves that they are copies of."""
        generator = torch.Generator().manual_seed(self.count)
        pairs = zip(self.shapes, self.layouts, strict=True)
        return [*(tensor(shape, layout, generator, leaves) for shape, layout in pairs), self.count]


def tensor(shape, layout, generator, leaves):
    def draw(*sizes):
        x = torch.randint(-8, 9, sizes, generator=generator).float()
        if leaves is None:
            return x
        leaves.append(x.requires_grad_())
        return x.clone()

    if layout == "transposed":
        return draw(*shape[::-1]).permute(*reversed(range(len(shape))))
    if layout == "offset":
        return draw(shape[0] + 1, *shape[1:])[1:]
    if layout == "gaps":
        return draw(*shape[:-1], 2 * shape[-1])[..., ::2]
    return draw(*shape)


class Base(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor([1.0, -2.0, 3.0]), requires_grad=False)
        self.register_buffer("state", torch.zeros(3))


@dataclass(frozen=True)
class Program:
    seed: int
    lines: tuple
    results: tuple
    calls: tuple

    @property
    def source(self):
        body = [*self.lines, f"return {', '.join(self.results)},"]
        return "def forward(self, a, b, count):\n" + "".join(f"    {line}\n" for line in body)

    def module(self):
        name, scope = f"program_{self.seed}.py", dict(SCOPE)
        linecache.cache[name] = (0, None, self.source.splitlines(True), name)
        exec(compile(self.source, name, "exec"), scope)
        return type("Program", (Base,), {"forward": scope["forward"]})()


def generate(seed):
    rng = random.Random(seed)
    lines, names, calls = [], ["a", "b"], draw_calls(rng)
    scopes, length = run(lines, calls), rng.randint(3, 7)
    while len(lines) < length:
        templates, weights = zip(*statements.KINDS.values(), strict=True)
        (chosen,) = rng.choices(templates, weights)
        x = rng.choice(names + names[-1:] * 2)
        if chosen is statements.WRITES and any(0 in scope[x].stride() for scope in scopes):
            continue  # what a write does to a tensor that overlaps itself is not defined
        line = filled(rng, rng.choice(chosen), x, rng.choice(names), scopes)
        defines = chosen not in (statements.WRITES, statements.BREAKS)
        line = f"t{len(lines)} = {line}" if defines else line
        tried = run([*lines, line], calls)
        # A statement that eager mode refuses for one of the later calls may cost that call.
        if None in tried[:2] or (None in tried and (len(calls) < 3 or rng.random() < 0.8)):
            continue
        calls = [call for call, scope in zip(calls, tried, strict=True) if scope]
        scopes, names = list(filter(None, tried)), names + [f"t{len(lines)}"] * defines
        lines.append(line)
    results = {names[-1], *rng.sample(names, rng.randint(0, 2))}
    return Program(seed, tuple(lines), tuple(sorted(results)), tuple(calls))


def draw_calls(rng):
    rank = rng.choice([1, 2, 2, 2, 3])
    axes = [range(rank), rng.choice([range(rank), range(rank - 1, rank), range(rank)[::-1]])]
    usual = rng.choices(["dense", "transposed", "offset", "gaps"], [6, 2, 1, 1], k=2)
    counts = rng.choices(range(4), k=4) if rng.random() < 0.3 else [rng.randint(1, 3)] * 4
    small = [[], [], *(rng.choices([0, 1, 1], k=rng.choice([1, 1, 2])) for _ in range(2))]
    small = small if rng.random() < 0.2 else small[:3]
    if rng.random() < 0.15:
        rng.shuffle(small)
    calls = []
    for count, few in zip(counts, small, strict=False):
        sizes = [*few, *rng.choices([2, 2, 3, 4, 5, 6, 9], k=rank)][:rank]
        rng.shuffle(sizes)
        layouts = usual if rng.random() < 0.9 else [rng.choice(["dense", "transposed"]), "offset"]
        calls.append(
            Call(tuple(tuple(sizes[a] for a in each) for each in axes), tuple(layouts), count)
        )
    return calls


def run(lines, calls):
    """The variables after these lines in each call, or None where they fail."""
    code, scopes = compile("\n".join(lines), "<lines>", "exec"), []
    for call in calls:
        scope = dict(zip(("a", "b", "count"), call.arguments(), strict=True), self=Base())
        try:
            exec(code, SCOPE, scope)
        except (RuntimeError, IndexError, TypeError, ValueError, ZeroDivisionError):
            scope = None
        is_small = scope and all(
            x.numel() <= MOST_ELEMENTS for x in scope.values() if torch.is_tensor(x)
        )
        scopes.append(scope if is_small else None)
    return scopes


def filled(rng, template, x, y, scopes):
    rank = max(scopes[0][x].ndim, 1)
    shares = any(s[x].untyped_storage()._cdata == s[y].untyped_storage()._cdata for s in scopes)
    words = {"X": x, "Y": y, "R": f"{y}.clone()" if shares else y, "K": rng.randint(-2, 3)}
    words |= {axis: rng.randrange(-rank, rank) for axis in "AB"}
    for word, choices in (("N", statements.INTEGERS), ("T", statements.TESTS)):
        template = re.sub(rf"\b{word}\b", f"({rng.choice(choices)})", template)
    return re.sub(r"\b[XYRKAB]\b", lambda word: str(words[word[0]]), template)
