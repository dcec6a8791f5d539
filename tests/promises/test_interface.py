"""A released line of interface.txt may gain optional parameters at its end, and never goes."""

import inspect
import re
from pathlib import Path

from promises.interface import command_lines, python_lines

from anyshape.primitives import GraphBuilder

HERE = Path(__file__).parent
DOCS = HERE.parents[1] / "docs"


def test_the_interface_is_as_pinned():
    assert [*python_lines(), *command_lines()] == (HERE / "interface.txt").read_text().splitlines()


def test_the_reference_lists_every_name_and_option():
    text = (DOCS / "reference.md").read_text()
    names = [line.partition("(")[0].split(".") for line in python_lines()]
    packages = ("backend", "kit", "moe", "ops")
    wanted = {parts[2] if parts[1] in packages and parts[2:] else parts[1] for parts in names}
    wanted |= {word for line in command_lines() for word in line.split()[1:] if word[0] == "-"}
    wanted |= {f"anyshape {line.split()[1]}" for line in command_lines()}
    assert not {name for name in wanted if not re.search(rf"(?<![\w-]){name}\b", text)}


def test_some_page_names_each_member():
    pages = "".join(page.read_text() for page in DOCS.glob("*.md"))
    code = set(re.findall(r"\w+", " ".join(re.findall(r"`+([^`]+)`+", pages))))
    members = [line.partition("(")[0] for line in python_lines()]
    assert [member for member in members if member.rpartition(".")[2] not in code] == []


def test_the_graph_builder_has_its_documented_signatures():
    def signature(name):
        _, *parameters = inspect.signature(getattr(GraphBuilder, name)).parameters.values()
        untyped = [parameter.replace(annotation=parameter.empty) for parameter in parameters]
        return f"{name}{inspect.Signature(untyped)}"

    page = (DOCS / "operator-kit.md").read_text()
    section = page.partition("## The graph builder")[2].partition("\n## ")[0]
    methods = " ".join(re.findall(r"^\| (`.*?) \|", section, re.MULTILINE))
    documented = re.findall(r"`(.*?)`", methods)
    assert documented
    assert documented == [signature(text.partition("(")[0]) for text in documented]
