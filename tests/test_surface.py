"""Programs depend on the lines of surface.txt. Add to them; never change or remove one."""

import ast
from pathlib import Path

import tilequant_kernels
from surface import MODULES, lines


def test_the_public_api_is_as_pinned():
    pinned = Path(__file__).with_name("surface.txt").read_text().splitlines()
    has_torch = any(module.__name__ == "tilequant.torch" for module in MODULES)
    assert sorted(lines()) == sorted(line for line in pinned if has_torch or ".torch." not in line)


def test_the_kernels_never_import_the_public_package():
    imported = set()
    for path in Path(tilequant_kernels.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module)
    roots = {name.partition(".")[0] for name in imported}
    assert "numba" in roots
    assert not roots & {"tilequant", "torch", "cupy"}
