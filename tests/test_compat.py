"""Other libraries' private names: only the compat modules use them, and they are still there.

Most are looked up when those modules are imported, so a failure to collect this file names one.
"""

import ast
import importlib.util
import re
from importlib.metadata import version
from pathlib import Path

import pytest

import tilequant as tq
import tilequant_kernels
from support import run_python
from tilequant_kernels.jit import numba_compat, private_names

COMPAT = {"numba_compat.py", "llvmlite_compat.py", "numba_cuda_compat.py", "torch_compat.py"}
LIBRARIES = {"numba", "llvmlite", "torch"}
PUBLIC_MODULES = {
    "llvmlite", "llvmlite.binding", "llvmlite.ir", "numba", "numba.cuda", "numba.cuda.extending",
    "numba.cuda.types", "numba.extending", "numba.types",
}  # fmt: skip
# Names that are private though nothing in their path shows it, or whose owner no scan can know.
UNDOCUMENTED = {
    "cgutils", "devicearray", "cudadrv", "MDValue", "declare_intrinsic", "make_helper",
    "get_dummy_value", "_getvalue", "magic_tuple", "target_context", "PrimitiveModel", "VarArg",
    "StarArgTuple", "EphemeralPointer", "SimpleIteratorType", "_nrt", "_nvvm_options",
}  # fmt: skip
TORCHS = {
    "_C", "_apply", "_buffers", "_parameters", "_modules", "_non_persistent_buffers_set",
    "_save_to_state_dict", "_load_from_state_dict", "_forward_hooks", "_forward_pre_hooks",
    "_backward_hooks", "_backward_pre_hooks", "_state_dict_hooks", "_load_state_dict_pre_hooks",
}  # fmt: skip
BUILDERS, CONTEXT_METHODS = {"b", "builder"}, {"get_value_type", "get_constant"}


def imported_paths(tree):
    """Each local name that an import binds, and the dotted path that it imports."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((alias.asname or alias.name, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from ((a.asname or a.name, f"{node.module}.{a.name}") for a in node.names)


def is_private(path):
    root, *parts = path.split(".")
    hidden = any(re.fullmatch(r"_(?!_).*", part) for part in parts)
    return root in LIBRARIES and (hidden or "core" in parts or bool(UNDOCUMENTED & {*parts}))


def private_uses(source):
    tree = ast.parse(source)
    paths = dict(imported_paths(tree))
    names = UNDOCUMENTED | TORCHS if "torch" in source else UNDOCUMENTED
    for path in paths.values():
        is_listed = {path, path.rpartition(".")[0]} & PUBLIC_MODULES
        if is_private(path) or (path.startswith(("numba.", "llvmlite.")) and not is_listed):
            yield path
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            root, _, rest = (text := ast.unparse(node)).partition(".")
            is_patch = root in BUILDERS and isinstance(node.ctx, ast.Store) and "numba" in source
            is_foreign = node.attr in names and not root.endswith("_compat")
            if is_patch or is_foreign or is_private(f"{paths.get(root, root)}.{rest}"):
                yield text
        elif isinstance(node, ast.Constant) and node.value in names:
            yield node.value
        elif isinstance(node, ast.FunctionDef):
            if node.name in names:
                yield node.name
            if [argument.arg for argument in node.args.args[:2]] in (
                ["context", b] for b in BUILDERS
            ):
                yield from set(re.findall(r"\bcontext\.(\w+)", ast.unparse(node))) - CONTEXT_METHODS


def test_only_the_compat_modules_use_private_names():
    found = {
        f"{path.name}: {use}"
        for package in (tq, tilequant_kernels)
        for path in Path(package.__file__).parent.rglob("*.py")
        if path.name not in COMPAT
        for use in private_uses(path.read_text())
    }
    assert not found


@pytest.mark.parametrize(
    "source",
    [
        "from numba.core import types",
        "from numba.cuda import cgutils",
        "from numba.cuda.compiler import compile_all",
        "import numba as nb; nb.core.event",
        "from llvmlite import ir; ir.MDValue",
        "import numba; builder.branch = print",
        "def emit(context, builder): context.cast()",
        "import torch; torch._dynamo.reset()",
        "self.torch._C",
        "import torch; layer._forward_hooks",
        "import torch; state['_buffers']",
        "class Layer(torch.nn.Module):\n def _apply(self): pass",
    ],
)
def test_the_scan_sees_each_kind_of_use(source):
    assert list(private_uses(source))


def test_the_names_that_have_a_public_fallback_are_still_there():
    """Users would not notice, except that compiling would be slower."""
    assert all(numba_compat.ir_only_options())
    assert len(numba_compat.numbas_target()) == 3


def test_numba_cudas_names_are_still_there():
    if not importlib.util.find_spec("numba_cuda"):
        pytest.skip("needs numba-cuda")
    from tilequant_kernels.cuda.runtime import build, strided_copy

    assert ".entry kernel" in build.to_ptx(strided_copy.copy_elements(90), 90)


@pytest.mark.parametrize(
    ("library", "name"),
    [("numba", "numba.core.gone.name"), ("llvmlite", "llvmlite.ir.Gone"), ("numba", "numba.gone")],
)
def test_a_missing_name_is_reported_with_its_library_and_version(library, name):
    with pytest.raises(ImportError, match=re.escape(f"{library} {version(library)} has no {name}")):
        private_names.find(library, name)


def test_the_public_way_to_find_the_target_agrees(monkeypatch):
    expected = numba_compat.numbas_target()
    monkeypatch.delattr("numba.core.codegen.CPUCodegen.magic_tuple")
    assert numba_compat.host_target() == expected


WITHOUT_PRIVATE_COMPILER = """
import pkgutil
resolve = pkgutil.resolve_name
gone = "numba.core.codegen", "numba.core.registry"
pkgutil.resolve_name = lambda name: resolve(name + "_gone" * name.startswith(gone))
import tilequant as tq
from tilequant_kernels.jit import numba_compat
print(numba_compat.kernel_options(), *tq.from_parts("int4", [-3, 7], [0.5]).dequantize())
"""


def test_kernels_compile_through_numbas_public_pipeline(tmp_path):
    assert run_python(WITHOUT_PRIVATE_COMPILER, TILEQUANT_CACHE=tmp_path) == "({}, {}) -1.5 3.5"
