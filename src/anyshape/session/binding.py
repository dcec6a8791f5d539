"""`IOBinding`: calls that read and write memory which the caller has named beforehand."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from anyshape.errors import Error, InputError
from anyshape.session.errors import catchable
from anyshape.session.values import OrtValue, at_address, is_gpu, plain


class _Device(NamedTuple):
    """Where an output that has no buffer gets a new one in each call."""

    kind: str
    number: int

    def holding(self, result: Any) -> OrtValue:
        if is_gpu(self.kind):
            return OrtValue.ortvalue_from_numpy(result, *self)
        return OrtValue(result)


class IOBinding:
    def __init__(self, session: Any) -> None:
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, Any] = {}  # an `OrtValue` or a `_Device`
        self._results: dict[str, Any] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        self._inputs[name] = ortvalue

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        self._inputs[name] = at_address(device_type, device_id, element_type, shape, buffer_ptr)

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        self._outputs[name] = self._results[name] = ortvalue

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        if buffer_ptr is None:
            self._outputs[name] = _Device(device_type, device_id)
            self._results.pop(name, None)
        elif element_type is None or shape is None:
            raise InputError(f"the buffer for {name!r} needs an element_type and a shape")
        else:
            buffer = at_address(device_type, device_id, element_type, shape, buffer_ptr)
            self.bind_ortvalue_output(name, buffer)

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._results.clear()

    def synchronize_inputs(self) -> None:
        """A call waits for its inputs by itself."""

    def synchronize_outputs(self) -> None:
        """A call has written its outputs when it returns."""

    def get_outputs(self) -> list[OrtValue]:
        """In the order in which they were bound."""
        if missing := [name for name in self._outputs if name not in self._results]:
            raise Error(f"output {missing[0]!r} has no value before run_with_iobinding")
        return [self._results[name] for name in self._outputs]

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [plain(value).copy() for value in self.get_outputs()]

    def _run(self, session: Any, run_options: Any) -> None:
        """Results are copied once all are computed, so an output may share an input's buffer."""
        if not self._outputs:
            raise catchable(InputError("no output is bound"))
        results = session.run(list(self._outputs), self._inputs, run_options)
        for (name, place), result in zip(self._outputs.items(), results, strict=True):
            if isinstance(place, _Device):
                self._results[name] = place.holding(result)
                continue
            bound = f"{place.data_type()}{place.shape()}"
            found = OrtValue(np.asarray(result))
            if bound != (computed := f"{found.data_type()}{found.shape()}"):
                raise catchable(
                    InputError(f"output {name!r} is {computed}, but its buffer is {bound}")
                )
            place.update_inplace(result)
