"""`stepwell compile` and `stepwell explain`."""

import re
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...errors import ArtifactError, CompileError, Error
from ...integrations.shipping.published import Published, from_pretrained
from ...lowering.target.cpu import several
from ...runtime.artifact.files import check_writable, save_text
from ..c_export.export import check_c_name, check_one_architecture
from ..compiled import CompiledFunction
from ..driver import compile
from ..frontend.recipes import Recipe, from_python
from ..stages.array_files import read_arrays

_OTHER_FORMATS = ".bin", ".ckpt", ".gguf", ".onnx", ".pt", ".pth", ".safetensors", ".stepwell"


def save(options: Namespace) -> None:
    targets, output = several(options.target), options.output
    if options.c is not None:
        check_c_name(options.name)
        check_one_architecture(x.architecture for x in targets)
    elif output is None:
        last = Path(_file_of(options.model)).resolve().name
        output = Path(re.sub(r"\.(pt2|py|mlir)$", "", last) + ".stepwell")
    if output is not None:
        _check_output(output, options.model)
    function, published = _compiled(options, threads=None)
    print(function)
    try:
        published.check(function, options.precision)
    except ArtifactError:
        print("This CPU cannot run it, so it was not compared with the library on a real input.")
    if output is not None:
        function.save(output)
        print(f"Wrote {output}")
        _save_tokenizer(published, output.with_suffix(".tokenizer.json"))
    if options.c is not None:
        function.export_c(options.c, options.name)
        print(f"Wrote {options.c / options.name}.o, .h and .weights")


def _save_tokenizer(published: Published, file: Path) -> None:
    if published.tokenization is None:
        return
    if (tokenizer := published.tokenization.standalone()) is None:
        print("Its tokenizer is written in Python, so a server needs transformers for that.")
        return
    save_text(file, tokenizer.to_str())
    print(f"Wrote {file}")


def explain(options: Namespace) -> None:
    _check_output(options.output, options.model)
    _compiled(options, options.threads)[0].report(options.output)
    print(f"Wrote {options.output}")


def _file_of(model: str) -> str:
    return re.sub(r"(?<=\.py):[\w.]*$", "", model)


def _check_output(output: Path, model: str) -> None:
    if check_writable(output).resolve() == Path(_file_of(model)).resolve():
        raise Error(f"The output would replace {output}. Give -o another name.")


def _compiled(options: Namespace, threads: int | None) -> tuple[CompiledFunction, Published]:
    args, kwargs = read_arrays(options.input)
    recipe = (published := _loaded(options.model, needs_examples=not options.input)).recipe
    if options.input:
        if not callable(recipe.model) or isinstance(recipe.model, Path):
            raise CompileError(f"{options.model} brings its own examples. Leave --input out.")
        recipe = recipe.with_examples(args, kwargs)
    if options.dynamic:
        recipe = replace(recipe, dynamic_shapes=_dynamic_shapes(options.dynamic))
        published = replace(published, checks=published.checks[:1])  # others have other sizes
    names = "precision", "keep_float", "target", "disable", "dump"
    chosen = {name: getattr(options, name) for name in names}
    given = recipe.model, recipe.args, recipe.kwargs, recipe.dynamic_shapes
    return compile(*given, threads, cache=not options.no_cache, **chosen), published


def _loaded(model: str, needs_examples: bool) -> Published:
    file = Path(_file_of(model))
    if file.suffix == ".py" and not file.is_dir():
        return Published(from_python(file, model.removeprefix(_file_of(model))[1:], needs_examples))
    if file.is_dir() or not (file.exists() or file.suffix in (".pt2", ".mlir", *_OTHER_FORMATS)):
        return from_pretrained(model, needs_examples)
    return Published(Recipe(file))


def _dynamic_shapes(arguments: Sequence[str]) -> dict[str, Any]:
    shapes = {}
    for argument in arguments:
        input, _, axes = argument.partition("=")
        names = [name.strip() for name in axes.split(",")]
        if not input or not all(names):
            raise CompileError(f"Cannot use --dynamic {argument}. Write it like x=batch,_,seq.")
        shapes[input] = {axis: name for axis, name in enumerate(names) if name != "_"}
    return shapes
