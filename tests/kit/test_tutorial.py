import re
from pathlib import Path


def test_the_examples_run():
    text = (Path(__file__).parents[2] / "docs" / "operator-kit.md").read_text()
    blocks = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    assert len(blocks) == 4
    names = {}
    exec("\n".join(blocks), names)
    assert names["rows"].is_meta
