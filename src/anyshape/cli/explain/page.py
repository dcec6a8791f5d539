"""An explanation as one page that needs nothing else."""

from __future__ import annotations

import base64
import hashlib
import json
from collections.abc import Mapping
from importlib import resources
from string import Template
from typing import Any


def page_of(report: Mapping[str, Any]) -> str:
    """Names from the model reach the page only as JSON, and its script sets them only as text."""
    folder = resources.files(__package__)
    page, style, script = (
        folder.joinpath(f"page.{suffix}").read_text("utf-8") for suffix in ("html", "css", "js")
    )
    return Template(page).substitute(
        style=style,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        report=json.dumps(report, separators=(",", ":")).replace("<", "\\u003c"),
    )
