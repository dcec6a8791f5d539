"""Lists the public interface: python tests/promises/interface.py > tests/promises/interface.txt"""

import dataclasses
import enum
import importlib
import inspect

import typer

from anyshape import cli

_SIMPLE = bool | int | float | str | tuple | None
MODULES = ["anyshape", "anyshape.backend", "anyshape.kit", "anyshape.moe", "anyshape.ops"]


def parameters(function):
    def plain(parameter):
        default = parameter.default
        is_simple = isinstance(default, _SIMPLE)
        shown = default if is_simple or default is parameter.empty else ...
        return parameter.replace(annotation=parameter.empty, default=shown)

    if definition := getattr(function, "definition", None):  # an operator of the kit
        defaults = zip(definition.parameters(), definition.defaults(), strict=True)
        listed = (p.name + f"={d!r}" * isinstance(d, _SIMPLE) for p, d in defaults)
        return f"({', '.join(listed)})"
    try:
        found = inspect.signature(function).parameters.values()
    except ValueError:  # an exception's are those of a built-in
        return ""
    return str(inspect.Signature(list(map(plain, found)))).replace("Ellipsis", "...")


def members(name, kind):
    own = [base for base in kind.__mro__ if base.__module__.startswith("anyshape")]
    names = {member for base in own for member in vars(base)}
    names |= (
        {field.name for field in dataclasses.fields(kind)}
        if dataclasses.is_dataclass(kind)
        else set()
    )
    for member in sorted(each for each in names if not each.startswith("_")):
        value = getattr(kind, member, None)
        yield f"{name}.{member}{parameters(value) if inspect.isroutine(value) else ''}"


def python_lines():
    for module in map(importlib.import_module, MODULES):
        for member in sorted(module.__all__):
            name, value = f"{module.__name__}.{member}", getattr(module, member)
            has_signature = callable(value) and not isinstance(value, enum.EnumType)
            yield name + (parameters(value) if has_signature else "")
            if inspect.isclass(value):
                yield from members(name, value)


def command_lines():
    for name, command in sorted(typer.main.get_command(cli.app).commands.items()):
        for parameter in command.params:
            yield f"anyshape {name} {' '.join([*parameter.opts, *parameter.secondary_opts])}"


if __name__ == "__main__":
    print(*python_lines(), *command_lines(), sep="\n")
