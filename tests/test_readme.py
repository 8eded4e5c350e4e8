"""The README's Python blocks run as they stand, in order, as one script."""

import re

from backends import ROOT


def test_python_blocks(monkeypatch, tmp_path):
    path = ROOT / "README.md"
    text = path.read_text(encoding="utf-8")
    blocks = list(re.finditer(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL))
    assert blocks
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "readme"}
    for block in blocks:
        # The blank lines make a traceback show the README's own lines.
        source = "\n" * text.count("\n", 0, block.start(1)) + block[1]
        exec(compile(source, path, "exec"), namespace)
