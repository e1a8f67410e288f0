"""The `stepwell` command. Its work is imported late, so that `--help` and `run` need no PyTorch."""

import argparse
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

from ...errors import Error
from ..installed import require_compiler
from .running import status_of

_MODEL = """\
MODEL is one of:
  model.pt2          a program from torch.export.save
  file.py:function   a function that returns (model, args), perhaps followed by kwargs and
                     dynamic_shapes; with --input, it may also be or return the model alone
  name, or folder    a Hugging Face model, with the inputs that its tokenizer or processor gives;
                     its tokenizer is written beside the file
  stage.mlir         a stage in a dump folder"""
_TARGETS = """\
TARGETS are:
  x86-64-v2, x86-64-v3, x86-64-v4, aarch64          for any precision
  x86-64-v3-vnni, x86-64-v4-vnni, aarch64-dotprod   with dot products for integers
  x86-64-v4-bf16, aarch64-bf16                      with those for bf16 too"""
_LISTED: dict[str, Any] = {"type": lambda x: x.split(","), "action": "extend"}
_INPUT = "FILE.npy for the next input, NAME=FILE.npy, or FILE.npz with several by name"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {_one_line(message)}. See `{self.prog} --help`.\n")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _Parser("stepwell", description="Compiles PyTorch models for the CPU, and runs them.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for declare in (
        _declare_compile,
        _declare_run,
        _declare_bench,
        _declare_explain,
        _declare_generate,
        _declare_chat,
    ):
        declare(commands)
    # argparse takes no inputs after an option, unless it is asked in two steps.
    options, rest = parser.parse_known_args(arguments)
    if rest and ("inputs" not in options or any(x.startswith("-") for x in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:
        options.inputs += rest
    return status_of(parser.prog, lambda: _work(options))


def _work(options: argparse.Namespace) -> None:
    module, function = options.work
    try:
        if module != "calling":
            require_compiler()
        getattr(import_module(f".{module}", __package__), function)(options)
    except Error as error:
        raise Error(_one_line(str(error))) from error
    except MemoryError as error:
        raise Error(f"Out of memory: {error}. Use smaller sizes.") from error


def _one_line(text: str) -> str:
    return " ".join(line.strip() for line in text.splitlines())


def _command(commands: Any, name: str, summary: str, *epilog: str) -> argparse.ArgumentParser:
    return commands.add_parser(
        name,
        help=summary,
        description=f"{summary[0].upper()}{summary[1:]}.",
        epilog="\n\n".join(epilog),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )


def _declare_compile(commands: Any) -> None:
    examples = """\
examples:
  stepwell compile sentence-transformers/all-MiniLM-L6-v2 -o minilm.stepwell
  stepwell compile model.pt2 --target x86-64-v3,x86-64-v4
  stepwell compile model.pt2 --precision int8 --target x86-64-v3,x86-64-v4-vnni
  stepwell compile net.py:build --input x.npy --dynamic x=batch --c out"""
    summary = "compile a model to a .stepwell file, or for C"
    command = _command(commands, "compile", summary, _MODEL, _TARGETS, examples)
    add = command.add_argument
    add("-o", "--output", type=Path, metavar="FILE", help="default: named after the model")
    add("--c", type=Path, metavar="FOLDER", help="write an object, a header and the weights there")
    add("--name", default="model", help="of those files, and the prefix in C; default: model")
    _add_compiler_options(command)
    command.set_defaults(work=("compiling", "save"))


def _declare_explain(commands: Any) -> None:
    summary = "write a page that shows what the compiler does to a model, and why"
    command = _command(commands, "explain", summary, _MODEL, _TARGETS)
    add = command.add_argument
    add(
        "-o",
        "--output",
        type=Path,
        default="report.html",
        metavar="FILE",
        help="default: report.html",
    )
    _add_threads(command)
    _add_compiler_options(command)
    command.set_defaults(work=("compiling", "explain"))


def _add_compiler_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("model", metavar="MODEL", help="see below")
    add("--input", action="append", default=[], metavar="FILE", help=f"an example: {_INPUT}")
    dynamic = "names for an input's first axes, with _ for a static one, as in x=batch,_,seq"
    add("--dynamic", action="append", default=[], metavar="INPUT=AXES", help=dynamic)
    targets = "default: this CPU; or some of those below, with commas between"
    add("--target", **_LISTED, metavar="TARGETS", help=targets)
    add(
        "--disable",
        **_LISTED,
        default=[],
        metavar="PASSES",
        help="optional passes to skip, with commas between",
    )
    add("--dump", type=Path, metavar="FOLDER", help="also write each stage there")
    _add_precision_and_cache(command)


def _add_precision_and_cache(command: argparse.ArgumentParser) -> None:
    add, precisions = command.add_argument, ("f32", "bf16", "int8", "int4")
    add("--precision", choices=precisions, default="f32", help="of large weights; default: f32")
    kept = "submodules that keep their weights, with commas between, as in lm_head,'*.layers.0'"
    add("--keep-float", **_LISTED, default=[], metavar="NAMES", help=kept)
    add("--no-cache", action="store_true", help="neither use nor fill the cache")


def _declare_generate(commands: Any) -> None:
    examples = """\
Without --temperature, --top-p and --top-k it takes the likeliest token.

examples:
  stepwell generate HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?"
  stepwell generate openai-community/gpt2 "Once upon a time" --top-p 0.9 --seed 1"""
    command = _command(commands, "generate", "stream text from a causal language model", examples)
    _add_generation_options(command, most_tokens=128)
    command.add_argument("prompt", metavar="PROMPT")
    command.set_defaults(work=("generating", "stream"))


def _declare_chat(commands: Any) -> None:
    notes = """\
Each line is a turn. /reset forgets the conversation, Ctrl-C ends an answer, and Ctrl-D or /exit
ends the chat.

example:
  stepwell chat HuggingFaceTB/SmolLM2-135M-Instruct --precision int8"""
    command = _command(commands, "chat", "talk to a causal language model", notes)
    _add_generation_options(command, most_tokens=1024)
    command.set_defaults(work=("generating", "chat"))


def _add_generation_options(command: argparse.ArgumentParser, most_tokens: int) -> None:
    add, most = command.add_argument, f"default: {most_tokens}"
    add("model", metavar="MODEL", help="a Hugging Face model, by name or folder")
    add("-n", "--max-new-tokens", type=int, default=most_tokens, metavar="N", help=most)
    add("--temperature", type=float, metavar="T", help="sample, from logits divided by this")
    add(
        "--top-p",
        type=float,
        metavar="P",
        help="sample, from the likeliest tokens that add up to P",
    )
    add("--top-k", type=int, metavar="K", help="sample, from the K likeliest tokens")
    add("--repetition-penalty", type=float, metavar="R", help="above 1, it discourages repeats")
    add("--stop", action="append", metavar="TEXT", help="end before this; may be given again")
    add("--seed", type=int, metavar="N", help="makes sampling repeatable")
    add("--raw", action="store_true", help="go on with the text, without the chat template")
    _add_threads(command)
    _add_precision_and_cache(command)


def _declare_run(commands: Any) -> None:
    examples = """\
examples:
  stepwell run net.stepwell x.npy -o y.npy
  stepwell run minilm.stepwell tokens.npz -o outputs.npz"""
    command = _command(commands, "run", "run a .stepwell file on arrays from files", examples)
    _add_runtime_options(command)
    output = "a .npy file for a single output, or a .npz; default: print them"
    command.add_argument("-o", "--output", type=Path, metavar="FILE", help=output)
    command.set_defaults(work=("calling", "run"))


def _declare_bench(commands: Any) -> None:
    notes = """\
Without inputs it makes some up: random floats, and ones for integers.

example:
  stepwell bench minilm.stepwell --size batch=1 --size seq=128 --threads 2"""
    command = _command(commands, "bench", "time the calls of a .stepwell file", notes)
    _add_runtime_options(command)
    add, sizes = command.add_argument, "a dynamic size; default: 1 for a first axis, otherwise 64"
    add("--size", action="append", default=[], metavar="NAME=N", help=sizes)
    add("--seconds", type=float, default=2.0, help="how long to go on; default: 2")
    command.set_defaults(work=("calling", "bench"))


def _add_runtime_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("file", type=Path, metavar="FILE", help="it holds native code, so it must be trusted")
    add("inputs", nargs="*", default=[], metavar="INPUT", help=_INPUT)
    _add_threads(command)
    add("--no-verify", action="store_true", help="skip the checksum of the weights")


def _add_threads(command: argparse.ArgumentParser) -> None:
    command.add_argument("--threads", type=int, metavar="N", help="default: all that may be used")
