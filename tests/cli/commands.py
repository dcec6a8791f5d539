"""Runs the command in this process."""

import json

from typer.testing import CliRunner

from anyshape.cli import app


def invoke(line, status=0):
    result = CliRunner().invoke(app, line, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def report(line, status=0):
    return json.loads(invoke(f"{line} --json", status).stdout)
