"""Programs depend on the lines of surface.txt. Add to them; never change or remove one."""

from pathlib import Path

from surface import MODULES, lines


def test_the_public_api_is_as_pinned():
    pinned = Path(__file__).with_name("surface.txt").read_text().splitlines()
    absent = {"tilequant.torch", "tilequant.transformers"} - {one.__name__ for one in MODULES}
    assert sorted(lines()) == sorted(line for line in pinned if not line.startswith(tuple(absent)))
