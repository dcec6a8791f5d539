"""Turns the status code that native code returns into an exception with a message."""

from __future__ import annotations

from collections.abc import Sequence

from anyshape.errors import InputError
from anyshape.runtime.abi import Header, Status
from anyshape.runtime.image import FailureReport, Witness

_MOST_NAMES = 4


class AssumptionError(Exception):
    """The call is valid, but not for this program: it needs one with other assumptions."""

    def __init__(self, message: str, is_about_names: bool, choice: str) -> None:
        super().__init__(message)
        self.is_about_names, self.choice = is_about_names, choice


def error_for(frame: Sequence[int], reports: Sequence[FailureReport]) -> Exception:
    status = frame[Header.STATUS]
    if status == Status.OVERFLOW:
        return InputError("the inputs lead to a size that does not fit in 64 bits")
    if status == Status.TOO_MANY_PROGRAMS:
        return InputError("the inputs lead to a kernel with more blocks than a GPU can launch")
    report = reports[status - Status.FIRST_FAILURE]
    text = report.text.replace("{value}", str(frame[Header.VALUE]))
    message = f"{report.origin}: {text.replace('{limit}', str(frame[Header.LIMIT]))}"
    if report.witnesses:
        message += ", but " + " and ".join(_describe(w, frame[w.cell]) for w in report.witnesses)
    if report.inputs:
        message += (
            f"; the value comes from {_listed([f'input {name!r}' for name in report.inputs])}"
        )
    return (
        AssumptionError(message, report.is_about_names, report.choice)
        if report.is_assumption
        else InputError(message)
    )


def _describe(witness: Witness, value: int) -> str:
    axes = _listed([f"axis {axis} of input {name!r}" for name, axis in witness.axes])
    if not witness.symbol:
        return f"{axes or 'a computed size'} is {value}"
    return f"{witness.symbol} is {value} ({axes or 'computed from the data'})"


def _listed(names: Sequence[str]) -> str:
    rest = [f"{len(names) - _MOST_NAMES} more"] if len(names) > _MOST_NAMES else []
    return ", ".join([*names[:_MOST_NAMES], *rest])
