"""`stepwell-opt`: xDSL's opt driver, with Stepwell's dialects, passes and weights."""

import argparse
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.metadata import version
from itertools import zip_longest
from pathlib import Path

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.utils.exceptions import ArgSpecParseError
from xdsl.xdsl_opt_main import xDSLOptMain

from ...dialects.graph import StoredOp
from ...errors import CompileError, Error
from ...lowering.compilation import Compilation, Weights
from ...lowering.target import cpu as targets
from ...runtime.artifact.files import check_writable, save_text
from ..analysis.rounding import rounded
from ..inspect.tables import printable, table
from ..pipeline import PIPELINE, STAGE_NAMES
from ..stages.dump import MANIFEST, Dump
from ..stages.labels import labelled
from ..stages.reading import Text, read_file
from ..stages.resume import check_order, load_weights, retarget
from ..stages.wellformed import check_module, check_schedules
from ..user_passes import blaming_the_input
from .running import complain, status_of

PROGRAM, SEPARATOR = "stepwell-opt", "// -----"
_DESCRIPTION = """Reads a stage of a compilation, runs passes on it, and prints the IR.

  stepwell-opt dump/00-import.mlir -p form-linear,fold-batch-norm"""


def main(arguments: Sequence[str] | None = None) -> int:
    return status_of(PROGRAM, lambda: Opt(_DESCRIPTION, arguments).process())


class Opt(xDSLOptMain):
    def register_all_dialects(self) -> None:
        """Registers nothing: each part of the input gets its own `Compilation`, with dialects."""

    def register_all_passes(self) -> None:
        for step in PIPELINE:
            self.register_pass(step.name, partial(type, step.run))

    def register_all_arguments(self, arg_parser: argparse.ArgumentParser) -> None:
        theirs = argparse.ArgumentParser()
        super().register_all_arguments(theirs)
        arg_parser.set_defaults(**vars(theirs.parse_args([])))  # also for those that are left out
        arg_parser.prog, arg_parser.formatter_class = PROGRAM, argparse.RawDescriptionHelpFormatter
        passes = [("", step.name, step.summary) for step in PIPELINE]
        arg_parser.epilog = f"passes, in the order of a compilation:\n{table(passes, '<<<')}"

        add, flag = arg_parser.add_argument, partial(arg_parser.add_argument, action="store_true")
        add("input_file", nargs="?", metavar="FILE", help="default: standard input")
        add("-p", "--passes", help="the passes to run, with commas between")
        add("-o", "--output-file", metavar="FILE", help="in the dump, new weights are saved too")
        add("--dump", type=Path, metavar="FOLDER", help="with the weights; default: that of FILE")
        add("--cpu", choices=list(targets.NAMED_TARGETS), help="default: the dump's, or this one")
        flag("--remarks", help="say what fired and what declined, in comments after the IR")
        flag("--print-between-passes", help="also print the IR after each pass but the last")
        flag("--split-input-file", help=f"take each part between `{SEPARATOR}` lines by itself")
        flag("--print-debuginfo", help="print each op's location")
        flag("--print-op-generic", help="print ops in MLIR's generic form")
        flag("--time-passes", help="print how long each pass takes")
        add("--version", action="version", version=f"{PROGRAM} {version('stepwell')}")

    def setup_pipeline(self) -> None:
        self.args.passes = ",".join(name.strip() for name in self.args.passes.split(","))
        try:
            super().setup_pipeline()
        except (ValueError, ArgSpecParseError) as error:
            raise Error(f"{str(error).rstrip()}\n`{PROGRAM} --help` lists the passes.") from None

    def process(self) -> int:
        """Runs the passes on the input, and returns the exit status.

        It replaces xDSL's `run`, which would empty the output before it has read the input.
        """
        file = None if self.args.input_file in (None, "-") else Path(self.args.input_file)
        is_printed = self.args.output_file in (None, "-")
        output = None if is_printed else check_writable(self.args.output_file)
        if file is not None and file.suffix in (".ll", ".s", ".pt2"):
            raise Error(f"{file} is no xDSL stage. Those are the .mlir files in a dump folder.")
        content = sys.stdin.buffer.read() if file is None else read_file(file)
        is_in_a_dump = file and (file.parent / MANIFEST).exists()
        folder = self.args.dump or (file.parent if file and is_in_a_dump else None)
        dump, results, status = folder and Dump.at(folder), list[str](), 0
        is_kept = output and folder and output.parent.resolve() == folder.resolve()
        for n, text in enumerate(self._parts(content, str(file or "<stdin>"))):
            if n and not output:
                print(SEPARATOR)
            try:
                results.append(self._transform(text(), dump))
            except Error as error:  # the other parts are still worth seeing
                status = complain(PROGRAM, error)
                continue
            if not output:
                print(results[-1], end="")
            elif dump and is_kept:
                dump.weights.add(Compilation.of(self.ctx).weights)
        if output and not status:
            save_text(output, f"{SEPARATOR}\n".join(results))
        return status

    def _parts(self, content: bytes, name: str) -> Iterator[Callable[[], Text]]:
        """Splits the input at separator lines, if asked to.

        A separator counts only at the start of a line, since a model's names may hold anything.
        """
        pattern, lines = rb"(?m)^[ \t]*" + SEPARATOR.encode() + rb".*", 0
        for part in re.split(pattern, content) if self.args.split_input_file else [content]:
            yield partial(Text, part, name, lines)
            lines += part.count(b"\n")

    def _transform(self, text: Text, dump: Dump | None) -> str:
        target = targets.named(self.args.cpu or (dump and dump.target))
        self.ctx = compilation = Compilation(target=target)
        module = text.read(compilation, dump)
        if self.pipeline.passes and dump is not None:
            with text.pointing_at_faults():
                load_weights(module, dump.weights, compilation.weights)
                retarget(module, dump, compilation)
            compilation.example, compilation.layers = dump.example(), dump.layers
        elif self.pipeline.passes:
            with text.pointing_at_faults():
                check_schedules(module, target)
            _invent_weights(module, compilation.weights)
        self.apply_passes(module)
        remarks = compilation.remarks if self.args.remarks else ()
        comments = (f"// remark: {printable(str(remark))}\n" for remark in remarks)
        printed = self.output_resulting_program(module).rstrip() + "\n"
        if stage := _stage_after(text.stage, [x.name for x in self.pipeline.passes]):
            printed = labelled(printed, stage, stage)
        return printed + "".join(comments)

    def apply_passes(self, prog: ModuleOp) -> None:
        between, passes = self.pipeline.callback, self.pipeline.passes
        assert between is not None
        between(None, prog, next(iter(passes), None))
        for this, following in zip_longest(passes, passes[1:]):
            check_order(this.name, prog)
            with blaming_the_input(this.name):
                this.apply(self.ctx, prog)
                check_module(prog)
                between(this, prog, following)


def _stage_after(reached: str | None, passes: Sequence[str]) -> str | None:
    """The stage that the output is, if the input had one and the passes ran in order."""
    if reached is None or reached not in STAGE_NAMES:
        return None
    names = [reached, *passes]
    return names[-1] if names == sorted(names, key=STAGE_NAMES.index) else None


def _invent_weights(module: ModuleOp, weights: Weights) -> None:
    """Fills in missing weights with random numbers, positive so that they can be variances."""
    random = np.random.default_rng(0)
    for op in module.walk():
        if isinstance(op, StoredOp) and op.key.data not in weights:
            type = op.result.type
            try:
                numbers = random.uniform(0.5, 2, [extent.evaluate({}) for extent in type.shape])
            except (MemoryError, ValueError):
                raise CompileError(f"There is no memory for a weight of {type.text}.") from None
            weights[op.key.data] = rounded(numbers, type.dtype)
    if weights:
        note = "no dump folder, so the weights are stand-ins; --dump names the real ones"
        print(f"{PROGRAM}: note: {note}", file=sys.stderr)
