import re
from io import StringIO

import pytest
from support import parse
from xdsl.printer import Printer
from xdsl.utils.exceptions import ParseError, VerifyException

import stepwell.lowering.to_kernel.operators  # noqa: F401  (declares the operators without a class)
from stepwell.compiler.stages.listing import print_module


def function(line):
    return f"graph.func @main(%x: f32[3, 4], %w: f32[6, 5]) {{\n{line}\ngraph.return %x\n}}"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("%y = aten.linear %x, %w : f32[3, 6]", r"expected the shape \[3, 5\]"),
        ("%y = aten.mm %x, %w : f32[3, 5]", r"expected the shape \[4, 5\]"),
        ("%y = aten.permute %x, dims = [0, 0] : f32[3, 3]", "no permutation"),
        ("%y = aten.view %x, size = [13] : f32[13]", "12 elements cannot become 13"),
        ("%y = aten.add %x, %w : f32[3, 4]", "does not broadcast"),
        ("%y = aten.sum %x, dim = [2] : f32[3]", "no such axis"),
        ("%y = aten.sum %x, dim = [1] : f32[4]", r"expected the shape \[3\]"),
        ("%y = aten.exp 1.0 : f32[3, 4]", "must be a tensor"),
        ("%y = aten.exp %x, %x : f32[3, 4]", "no further operand"),
        ("%y = aten._softmax %x : f32[3, 4]", "dim of aten._softmax"),
        ("%y = aten.exp %x : f32[3, 4]\ngraph.write %y to %x", "read after it was written"),
        ("%y = aten.exp %x : f32[3, 4]\ngraph.write %x to %y", "only an input or a state"),
        ("%y = aten.alias %w : f32[6, 5]\ngraph.write %y to %w", "read after it was written"),
        ("graph.write %x to %w", "cannot change a shape"),
        ("graph.size ?n = %x", "a single i64"),
        ("%y = aten.nonzero %x : i64[?n, 2]", "undeclared size"),
        ("%y = graph.repeat ?t < 3 (%h = %x) { graph.yield %w }", "take and yield"),
        ("%y = graph.repeat ?t while (%h = %x) { graph.yield %h }", "single bool"),
        (
            "%y = aten.exp %w : f32[6, 5]\ngraph.write %y to %w\n%z = aten.exp %y : f32[6, 5]",
            "just before",
        ),
        (
            "%y = aten.exp %w : f32[6, 5]\ngraph.write %y to %w\ngraph.write %y to %w",
            "at most once",
        ),
        ("%y = graph.if %x : f32[3, 4] { graph.yield %x } else { graph.yield %x }", "single bool"),
        (
            "%c = aten.any %x : bool[]\n%y = graph.if %c : f32[3, 4] "
            "{ graph.yield %x } else { graph.yield %w }",
            "yielding the types",
        ),
        (
            "%y = aten.gemm_permute %x, %x, transposed = true, size = [9], dims = [0] : f32[9]",
            "mixes",
        ),
        ("%y = aten.exp %x : f32[n, 4]", "undeclared size n"),
        (
            "%y = kernel.map (%i < 3) -> f32 { %a = kernel.load %x[%i] kernel.yield %a }",
            "does not fit",
        ),
        (
            "%y = kernel.map (%i < 3) -> i64 { %a = kernel.load %x[%i, 0] kernel.yield %a }",
            r"do not make a i64\[3\]",
        ),
        (
            "%y = kernel.map () -> f32 { %d = kernel.contract (%k < 4) { "
            "%a = kernel.load %x[0, %k] %b = math.exp %a : f32 "
            "kernel.yield %a, %b } kernel.yield %d }",
            "must be a plain load",
        ),
    ],
)
def test_malformed_ir_is_rejected(line, message):
    with pytest.raises((VerifyException, ParseError)) as caught:
        parse(function(line))
    assert re.search(message, str(caught.value))


def test_aten_ops_survive_the_generic_syntax():
    module = parse(
        function(
            "%y = aten.cat [%x, %x], dim = -1 : f32[3, 8]\n%z = aten.mul %y, -1.0e-12 : f32[3, 8]"
        )
    )
    generic = StringIO()
    Printer(generic, print_generic_format=True).print_op(module)
    assert print_module(parse(generic.getvalue())) == print_module(module)
