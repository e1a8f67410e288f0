"""Imports point one way: integrations -> compiler -> (lowering -> dialects, and runtime)."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SHARED = [f"stepwell.{x}" for x in ("abi", "bfloat16", "errors", "host", "interrupts", "uint4")]
MAY_IMPORT = {
    "dialects": {"xdsl", "numpy", "stepwell.bfloat16", "stepwell.uint4"},
    "lowering": {"xdsl", "numpy", "llvmlite", "stepwell.dialects", *SHARED},
    "runtime": {"numpy", "llvmlite", *SHARED},
    "compiler": {
        "xdsl",
        "numpy",
        "stepwell.dialects",
        "stepwell.lowering",
        "stepwell.runtime",
        *SHARED,
    },
    "integrations": {
        *("numpy", "torch", "transformers", "sentence_transformers", "tokenizers", "PIL"),
        *("stepwell.compiler", "stepwell.runtime", *SHARED),
    },
}


def imports_of(file):
    package = ".".join(["stepwell", *file.relative_to(ROOT).parent.parts])
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_imports_point_one_way(folder):
    files = list((ROOT / folder).rglob("*.py"))
    assert files
    for file in files:
        allowed = MAY_IMPORT[folder] | {f"stepwell.{folder}"} | sys.stdlib_module_names
        if file.is_relative_to(ROOT / "compiler" / "frontend"):
            allowed |= {"torch", "sympy"}
        if file.parent == ROOT / "compiler" / "cli":  # the command line stands on everything
            allowed |= {"stepwell.integrations"}
        parts = (name.split(".") for name in imports_of(file))
        found = {".".join(part[:2]) if part[0] == "stepwell" else part[0] for part in parts}
        assert found <= allowed, file


def test_no_modules_import_each_other_in_a_circle():
    """Also not from inside a function."""
    files = [*ROOT.glob("*.py"), *(x for top in MAY_IMPORT for x in (ROOT / top).rglob("*.py"))]
    paths = (["stepwell", *file.relative_to(ROOT).with_suffix("").parts] for file in files)
    modules = dict(zip((".".join(x).removesuffix(".__init__") for x in paths), files, strict=True))
    graph = {
        module: [x if x in modules else x.rpartition(".")[0] for x in imports_of(file)]
        for module, file in modules.items()
    }
    order = list(TopologicalSorter(graph).static_order())  # which raises CycleError
    assert order.index("stepwell.dialects.index") < order.index("stepwell.compiler.driver")


@pytest.mark.parametrize("folder", ["compiler", "compiler/frontend", "lowering"])
def test_a_level_has_few_loose_files(folder):
    assert 0 < len(list((ROOT / folder).glob("*.py"))) <= 10


def test_the_package_and_the_runtime_load_without_torch_and_xdsl():
    code = "import sys, stepwell.runtime.loading; assert not {'torch', 'xdsl'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
