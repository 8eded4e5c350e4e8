"""The Python blocks of each page run as they stand, in order, as one script."""

import re
import runpy
import socket
import textwrap

import pytest
import torch.distributed as dist
from backends import ROOT

BLOCK = re.compile(r"^ *```py(?:thon)?\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
# What torchrun sets for a single rank. Port 0 is any free one.
TORCHRUN = {
    "RANK": "0",
    "LOCAL_RANK": "0",
    "WORLD_SIZE": "1",
    "LOCAL_WORLD_SIZE": "1",
    "MASTER_ADDR": "127.0.0.1",
    "MASTER_PORT": "0",
}


def script(page):
    """The page's code, on the lines that it has in the page."""
    text, code = page.read_text(encoding="utf-8"), ""
    for block in BLOCK.finditer(text):
        code += "\n" * (text.count("\n", 0, block.start(1)) - code.count("\n"))
        code += textwrap.dedent(block[1])
    return code


PAGES = [ROOT / "README.md", *filter(script, sorted((ROOT / "docs").rglob("*.md")))]
PAGES.remove(ROOT / "docs/recipes.md")  # tests/tools/test_recipes.py gives its blocks their inputs


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_python_blocks(page, monkeypatch, tmp_path):
    assert script(page)
    # A real file, because convert reads the source of a block's class.
    path = tmp_path / f"{page.name}.py"
    path.write_text(script(page), encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("used the network"))
    for name, value in TORCHRUN.items():
        monkeypatch.setenv(name, value)
    try:
        runpy.run_path(str(path), run_name="__main__")
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()
