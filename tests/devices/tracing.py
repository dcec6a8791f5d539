"""Makes Triton's interpreter several times as fast, by checking each operation's types only once.

A builtin such as `tl.load` spends most of its time on types, and then makes a few calls of the
interpreter's builder. Those depend only on types and constants, so they are traced and replayed.
"""

import functools

import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle, interpreter_builder


class _Trace:
    """Passes for the builder. Handles are numbered: the operands', then each step's result."""

    def __init__(self, operands):
        self.handles, self.steps = [x.handle for x in operands], []

    def __getattr__(self, name):
        member = getattr(interpreter_builder, name)
        return functools.partial(self._step, name) if callable(member) else member

    def _number(self, handle):
        return next(n for n, known in enumerate(self.handles) if known is handle)

    def _step(self, name, *arguments):
        result = getattr(interpreter_builder, name)(*arguments)
        if result is None or isinstance(result, TensorHandle):  # others are types
            holes = {n: self._number(x) for n, x in enumerate(arguments) if type(x) is TensorHandle}
            constants = [None if n in holes else x for n, x in enumerate(arguments)]
            self.steps.append((name, constants, list(holes.items())))
            self.handles.append(result)
        return result

    def replayer(self, result):
        steps, last, fields = self.steps, self._number(result.handle), vars(result)

        def replay(operands):
            handles = [x.handle for x in operands]
            for name, constants, holes in steps:
                arguments = constants.copy()
                for place, number in holes:
                    arguments[place] = handles[number]
                handles.append(getattr(interpreter_builder, name)(*arguments))
            tensor = object.__new__(tl.tensor)
            vars(tensor).update(fields, handle=handles[last])
            return tensor

        return replay


@functools.cache
def _traced(builtin):
    replays = {}

    def call(*given, _semantic=None, **named):
        if _semantic is not None:  # one builtin calls another
            return builtin(*given, **named, _semantic=_semantic)
        arguments = (*given, *named.values())
        # Operands are told apart by identity, so `x * x` needs a trace of its own.
        operands = list({id(x.handle): x for x in arguments if type(x) is tl.tensor}.values())
        numbers = {id(x.handle): n for n, x in enumerate(operands)}
        key = (
            *named,
            *(
                (x.type.name, numbers[id(x.handle)]) if type(x) is tl.tensor else repr(x)
                for x in arguments
            ),
        )
        if key in replays:
            return replays[key](operands)
        trace = _Trace(operands)
        result = builtin(*given, **named, _semantic=TritonSemantic(trace))
        if type(result) is tl.tensor and any(result.handle is x for x in trace.handles):
            replays[key] = trace.replayer(result)
        return result

    return call


def install():
    dtypes, find_dtype = {}, interpreter._get_np_dtype

    def patch_attr(owner, name, builtin, _, scope):
        scope.set_attr(owner, name, _traced(builtin))

    def numpy_dtype(type):  # Triton's builds its table in each call
        if type.name not in dtypes:
            dtypes[type.name] = find_dtype(type)
        return dtypes[type.name]

    interpreter._patch_attr, interpreter._get_np_dtype = patch_attr, numpy_dtype
