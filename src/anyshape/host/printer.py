"""Host programs as text. `c12` is cell 12 of the frame."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from anyshape.host import program as host
from anyshape.runtime.abi import Status


def step_lines(steps: Sequence[host.Step], program: host.Program) -> list[str]:
    return [line for step in steps for line in _lines(step, program)]


def _cells(cells: Sequence[int]) -> str:
    return ", ".join(f"c{cell}" for cell in cells)


def _lines(step: host.Step, program: host.Program) -> Iterator[str]:
    def nested(steps: Sequence[host.Step]) -> Iterator[str]:
        return (f"  {line}" for line in step_lines(steps, program))

    match step:
        case host.Compute(cell, function, arguments):
            listed = ", ".join(map(str, arguments))
            yield f"c{cell} = {function}({listed})" if function else f"c{cell} = {listed}"
        case host.Check(cell, status):
            report = program.layout.failures[status - Status.FIRST_FAILURE]
            yield f"check c{cell}  # {report.origin}: {report.text}"
        case host.Move(target, source):
            yield f"c{target} = c{source}"
        case host.Read(target, source):
            yield f"c{target} = load c{source}"
        case host.ReadTable(target, source, count):
            yield f"c{target} to c{target + count - 1} = load c{source}"
        case host.Reserve(slot, size):
            yield f"reserve c{size} bytes in c{slot}"
        case host.Append(slot, source, size):
            yield f"append c{size} bytes from c{source} to c{slot}"
        case host.Swap(first, second):
            yield f"swap c{first}, c{second}"
        case host.Plan(slot, places):
            yield f"plan the arena in c{slot}:"
            for number, place in enumerate(places):
                after = f" after {', '.join(map(str, place.above))}" if place.above else ""
                yield f"  place {number}{after}: {place.size} bytes for {_cells(place.cells)}"
        case host.Launch():
            yield f"launch kernel{step.kernel}({_cells(step.arguments)})"
        case host.CallPython(number):
            yield f"call NumPy for {program.layout.fallbacks[number].name}"
        case host.Branch(test, then, otherwise):
            yield from (f"if c{test}:", *nested(then), "else:", *nested(otherwise))
        case host.Repeat(counter, limit, go_on, body):
            yield from (f"for c{counter} < c{limit} while c{go_on}:", *nested(body))
        case host.Progress():
            pass
        case _:
            yield str(step)


def format_program(program: host.Program) -> str:
    return "\n\n".join(
        "\n  ".join([f"{name}:", *step_lines(steps, program)])
        for name, steps in (("init", program.init), ("main", program.main))
    )


def format_kernels(program: host.Program) -> str:
    listings = enumerate(listing for _, listing in program.kernels)
    return "\n\n".join(f"kernel{number}: {listing.text}" for number, listing in listings)
