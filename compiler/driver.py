"""`stepwell.compile`: checks the options, runs the pipeline and loads the result."""

import gc
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from xdsl.passes import ModulePass

from ..errors import CompileError
from ..lowering.compilation import Compilation
from ..lowering.layers import Layers
from ..lowering.target import cpu as targets
from ..lowering.target.cpu import Target
from ..runtime.forks import COMPILING
from ..runtime.program import Program
from ..runtime.threads.pool import check_threads
from .assembly import needs_of
from .building import Job, build
from .cache import transcript
from .cache.folder import Folder
from .cache.lookup import Lookup
from .compiled import CompiledFunction
from .frontend.capture.examples import positional
from .frontend.entry import Exports, Imported, compare_with_the_model, exported, import_best
from .frontend.layers import layers_in, patterns_in
from .frontend.recipes import Recipe
from .frontend.shapes.regions import Wanted
from .inspect.origin import Origin, name_of
from .inspect.record import Record
from .pipeline import PIPELINE, PRECISIONS, Step
from .precision.passes import NarrowingPass
from .precision.samples import example_of
from .progress import Progress
from .stages.dump import Dump
from .stages.recording import Recorder
from .stages.resume import check_fit, is_stage, layers_at, resume
from .translation import Translation
from .user_passes import in_order, is_extended, user_steps

_OBJECTS_BETWEEN_COLLECTIONS = 200_000


def compile(
    model: Any,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    threads: int | None = None,
    precision: str = "f32",
    target: str | Sequence[str | None] | None = None,
    disable: Iterable[str] = (),
    dump: str | os.PathLike[str] | None = None,
    cache: bool = True,
    passes: Iterable[ModulePass] = (),
    keep_float: str | Iterable[str] = (),
) -> CompiledFunction:
    """Compile a PyTorch model to a native function.

    Args:
        model: An `nn.Module`, a function, an `fx.GraphModule`, an `ExportedProgram`, the path
            of a `.pt2` file, or that of a `.mlir` stage in a dump folder.
        args, kwargs: Example inputs. An `ExportedProgram` or a `.pt2` file brings its own.
        dynamic_shapes: As `torch.export.export` takes it. A plain string also names a dimension.
        threads: By default, the cores that this process may use.
        precision: "f32" leaves the weights as they are. "bf16", "int8" and "int4" shrink them.
        target: By default this CPU, or a name such as "x86-64-v3", "x86-64-v4-vnni" or "aarch64".
            With a list, the function holds code for each, and runs the fastest that it can.
        disable: The names of optional passes to skip.
        dump: A folder that gets one numbered file for each stage, and the weights.
        cache: Whether to reuse the result of an equal compilation, and to keep this one.
        passes: xDSL passes. Each runs after the stage that its `after` names, or else first.
        keep_float: Submodules whose weights `precision` leaves as they are, by their names in
            `named_modules()`. A `*` stands for any text.

    Raises:
        CompileError: If the model or an option cannot be compiled.
    """
    _check_options(threads, precision, dump)
    own_steps, kept = user_steps(_listed(passes)), patterns_in(keep_float)
    steps = in_order(own_steps, _enabled_steps(disable, precision))
    is_foreign = bool(own_steps) or is_extended()
    with COMPILING, _rare_collections(), Progress(len(steps)) as progress:
        progress.begin("import")
        job = Job(_in_order(target, precision), steps, dump, progress)
        if is_stage(model):
            _check_resuming(Path(model), dynamic_shapes, dump)
            examples = positional(args), kwargs or {}
            program, records = _from_stage(Path(model), examples, kept, job, target is None)
        else:
            # A dump shows the passes at work, and a user's code is in no key.
            folder = Folder.of_user() if cache and dump is None and not is_foreign else None
            lookup = Lookup(folder, job.targets, steps)
            given = model, args, kwargs, dynamic_shapes
            program, records = _from_model(
                name_of(model),
                given,
                lambda x: layers_in(next(iter(x)), model, kept),
                job,
                lookup,
                is_foreign,
            )
    return CompiledFunction(program, threads, records)


@dataclass(frozen=True)
class Options:
    """The options of `compile` that the integrations pass on, checked long before their use."""

    precision: str = "f32"
    threads: int | None = None
    target: str | Sequence[str | None] | None = None
    cache: bool = True
    layers: Layers = field(default_factory=Layers)
    name: str = ""
    """What a summary or a report calls the function. The traced module is only a wrapper."""

    def __post_init__(self) -> None:
        _check_options(self.threads, self.precision, None)
        targets.several(self.target)


def compile_recipe(
    recipe: Recipe, options: Options, identity: str | None = None, wanted: Wanted | None = None
) -> CompiledFunction:
    """Compiles for examples that the user has not chosen, whose values are no part of the key.

    The cache knows the model by its `identity` if it has one, and then nothing is exported.
    """
    steps = _enabled_steps((), options.precision)
    with COMPILING, _rare_collections(), Progress(len(steps)) as progress:
        progress.begin("import")
        job = Job(_in_order(options.target, options.precision), steps, None, progress)
        folder = Folder.of_user() if options.cache and not is_extended() else None
        lookup = Lookup(folder, job.targets, steps, identity, any_examples=True)
        given = recipe.model, recipe.args, recipe.kwargs, recipe.dynamic_shapes
        program, records = _from_model(
            options.name, given, lambda _: options.layers, job, lookup, is_extended(), wanted
        )
    return CompiledFunction(program, options.threads, records)


def _from_model(
    name: str,
    given: tuple[Any, Any, Any, Any],
    find_layers: Callable[[Exports], Layers],
    job: Job,
    lookup: Lookup,
    is_foreign: bool,
    wanted: Wanted | None = None,
) -> tuple[Program, list[Record]]:
    model, args, kwargs, dynamic_shapes = given
    blank, recorder = Record(name, job.targets, None), Recorder()
    with exported(*given) as exports:
        if hit := lookup.find(exports, layers := find_layers(exports)):
            weights = [hit.program.weights, hit.program.state]
            arguments = hit.captured.arguments if hit.captured else (args, kwargs or {})
            origin = Origin(model, arguments, dynamic_shapes, job.steps, layers, weights)
            records = (
                transcript.unpacked(x, replace(blank, origin=origin, variant=n))
                for n, x in enumerate(hit.transcripts)
            )
            return hit.program, list(records)
        variants = import_best(exports, wanted)
        compare_with_the_model(first := variants.imported[0])
        lookup.witness(exports, variants)
    arguments, weights = first.captured.arguments, first.weights.values()
    origin = Origin(model, arguments, dynamic_shapes, job.steps, layers, weights)
    first.remarks.extend(x for other in variants.imported[1:] for x in other.remarks if x.applied)

    def translation(variant: Imported) -> Translation:
        example = example_of(variant.signature, variant.captured.arguments)
        compilation = Compilation(
            target=blank.target,
            weights=variant.weights,
            remarks=variant.remarks,
            example=example,
            layers=layers,
        )
        return Translation(variant.module, variant.signature, compilation, job.progress, is_foreign)

    translations = list(map(translation, variants.imported))
    translations[0] = replace(translations[0], recorder=recorder)  # which has timed the frontend
    del exports, variants, first  # the exported graphs
    program, records = build(translations, replace(blank, origin=origin), job)
    lookup.keep(program, records)
    return program, records


def _from_stage(
    stage: Path, examples: tuple[Any, Any], kept: Sequence[str], job: Job, keeps_target: bool
) -> tuple[Program, list[Record]]:
    dumped, recorder = Dump.beside(stage), Recorder()
    chosen = [targets.named(dumped.target)] if keeps_target else job.targets
    compilation = Compilation(target=chosen[0])
    module, signature, reached, steps = resume(stage, dumped, job.steps, compilation)
    compilation.layers = layers_at(stage, reached, module, dumped, kept)
    compilation.example = example_of(signature, examples) or dumped.example()
    for other in chosen[1:]:
        check_fit(module, dumped, other)
    translation = Translation(module, signature, compilation, job.progress, True, recorder, reached)
    blank = Record(name_of(stage), chosen, None)
    return build([translation], blank, replace(job, targets=chosen, steps=steps))


@contextmanager
def _rare_collections() -> Iterator[None]:
    """Makes garbage collections rare: compiling creates millions of long-lived objects to visit."""
    usual = gc.get_threshold()
    gc.set_threshold(usual[0] and max(usual[0], _OBJECTS_BETWEEN_COLLECTIONS), *usual[1:])
    try:
        yield
    finally:
        gc.set_threshold(*usual)


def _in_order(names: object, precision: str) -> list[Target]:
    """The named targets, with the one that `Program.build` chooses on this machine first."""
    listed = targets.ranked(targets.several(names), precision)
    first = next((target for target in listed if not needs_of(target).missing()), listed[-1])
    return [first, *(target for target in listed if target != first)]


def _check_options(threads: object, precision: object, dump: object) -> None:
    check_threads(threads, CompileError)
    if precision not in PRECISIONS:
        raise CompileError(f'Unknown precision {precision!r}. Use "f32", "bf16", "int8" or "int4".')
    if not isinstance(dump, str | os.PathLike | None):
        raise CompileError(f"dump must be the path of a folder, but is {dump!r}.")


def _listed(option: object) -> list[object]:
    """An option as a list. One item may be given by itself."""
    if isinstance(option, Iterable) and not isinstance(option, str):
        return list(option)
    return [option]


def _enabled_steps(disable: Iterable[str], precision: str) -> list[Step]:
    names = _listed(disable)
    optional = [step.name for step in PIPELINE if step.optional]
    for name in names:
        if name not in optional:
            raise CompileError(
                f"Cannot disable {name!r}. The optional passes are {', '.join(optional)}."
            )
    steps = [x for x in PIPELINE if precision in (x.precisions or PRECISIONS)]
    if "use-winograd" in names:
        steps = list(map(_without_winograd, steps))
    return [step for step in steps if step.name not in names]


def _without_winograd(step: Step) -> Step:
    is_narrowing = isinstance(step.run, NarrowingPass)
    return replace(step, run=replace(step.run, winograd=False)) if is_narrowing else step


def _check_resuming(
    stage: Path, dynamic_shapes: object, dump: str | os.PathLike[str] | None
) -> None:
    if dynamic_shapes is not None:
        raise CompileError("A stage brings its own dynamic shapes. Leave dynamic_shapes out.")
    if dump is not None and Path(dump).resolve() == stage.parent.resolve():
        raise CompileError(f"A dump into {dump} would replace {stage.name}. Choose another folder.")
