"""Imports point one way: integrations -> compiler -> (lowering -> dialects, and runtime)."""

import ast
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SHARED = "stepwell.errors", "stepwell.host", "stepwell.interrupts"
MAY_IMPORT = {
    "dialects": {"xdsl", "numpy"},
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
        if file.parent == ROOT / "compiler" / "commands":  # the command line stands on everything
            allowed |= {"stepwell.integrations"}
        parts = (name.split(".") for name in imports_of(file))
        found = {".".join(part[:2]) if part[0] == "stepwell" else part[0] for part in parts}
        assert found <= allowed, file


def test_the_package_and_the_runtime_load_without_torch_and_xdsl():
    code = "import sys, stepwell.runtime.loading; assert not {'torch', 'xdsl'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
