"""The Python examples of the README and the manual run, each page in order."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = {
    page.name: re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}


@pytest.mark.parametrize("page", [page for page, examples in PAGES.items() if examples])
def test_the_examples_run(page):
    program, names = "\n".join(PAGES[page]), {}
    for library in "torch", "transformers", "peft":
        if f"import {library}" in program:
            pytest.importorskip(library)
    exec(program, names)
    assert "tq" in names
