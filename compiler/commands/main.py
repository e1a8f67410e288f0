"""The `stepwell` command."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from ...errors import Error
from .running import status_of


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("stepwell", description="Compiles PyTorch models for the CPU.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    summary = "write a page that shows what the compiler does to a model, and why"
    explain = commands.add_parser("explain", help=summary, description=summary.capitalize() + ".")
    explain.add_argument("model", type=Path, help="a .pt2 file, or a .mlir stage in a dump folder")
    explain.add_argument(
        "-o",
        "--output",
        type=Path,
        default="report.html",
        metavar="FILE",
        help="default: report.html",
    )
    explain.add_argument("--threads", type=int, metavar="N", help="default: all that may be used")
    explain.add_argument("--target", help="default: this CPU; or x86-64-v2, -v3, -v4 or aarch64")
    explain.add_argument(
        "--disable",
        type=lambda names: names.split(","),
        action="extend",
        default=[],
        metavar="PASSES",
        help="optional passes to skip, with commas between",
    )
    explain.add_argument("--dump", type=Path, metavar="FOLDER", help="also write each stage there")
    explain.set_defaults(run=_explain)

    options = parser.parse_args(arguments)
    return status_of(parser.prog, lambda: options.run(options))


def _explain(options: argparse.Namespace) -> None:
    # These take seconds to import, which --help should not.
    from ..driver import compile
    from ...runtime.files import check_writable

    if check_writable(options.output).resolve() == options.model.resolve():
        raise Error(f"The page would replace {options.model}. Give -o another name.")
    chosen = {name: getattr(options, name) for name in ("threads", "target", "disable", "dump")}
    compile(options.model, **chosen).report(options.output)
    print(f"Wrote {options.output}")
