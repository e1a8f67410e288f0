"""Lists the names of a model's submodules and tensors, which `keep_float` chooses among."""

import inspect
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import torch

from ...errors import CompileError
from ...lowering.layers import Layers, paths_to
from .capture.captured import Captured
from .fx.locations import module_of

WRAPPED = "model."


class Wrapper(torch.nn.Module):
    """A module of Stepwell's around the user's, which it holds as `model`. Names leave it out."""


def patterns_in(keep_float: object) -> list[str]:
    is_list = isinstance(keep_float, Iterable) and not isinstance(keep_float, str | torch.nn.Module)
    patterns = list(keep_float) if is_list else [keep_float]  # pyright: ignore[reportArgumentType]
    for pattern in (x for x in patterns if not isinstance(x, str)):
        raise CompileError(
            f"keep_float takes names, but has a {type(pattern).__name__}.\n"
            'Give them as named_modules() does, as in keep_float=["lm_head", "layers.0.*"].'
        )
    return list(map(str, patterns))


def layers_of(models: Sequence[torch.nn.Module], keep_float: object) -> Layers:
    """The layers of models that are compiled inside a wrapper, by the names that each has."""
    modules = [name for x in models for name, _ in x.named_modules(remove_duplicate=False)]
    parts = _parts(modules, (pair for model in models for pair in named_tensors(model)))
    return Layers(parts, wrapper=WRAPPED).keeping(patterns_in(keep_float))


def layers_of_submodules(
    modules: Sequence[torch.nn.Module], keep_float: object
) -> dict[torch.nn.Module, Layers]:
    """The layers for compiling each of `modules` by itself. Names start at the outermost ones."""
    inner = {child for module in modules for child in module.children()}
    layers = layers_of(outermost := [x for x in modules if x not in inner], keep_float)
    named = (pair for model in outermost for pair in model.named_modules())
    roots = {module: name and f"{name}." for name, module in named}
    return {module: replace(layers, root=roots.get(module, "")) for module in modules}


def layers_in(captured: Captured, model: object, keep_float: object) -> Layers:
    """The layers of `model`, from its graph. That also names the tensors which no module holds."""
    program, module = captured.program, captured.module
    wrapper = WRAPPED if inspect.ismethod(model) or isinstance(model, Wrapper) else ""
    modules = [module_of(node)[0] for node in program.graph.nodes]
    modules += [name for name, _ in module.named_modules(remove_duplicate=False)] if module else []
    tensors = {**program.state_dict, **program.constants}
    tensors |= dict(named_tensors(module)) if module else {}
    parts = _parts(
        (f"{name}.".removeprefix(wrapper)[:-1] for name in modules),
        ((name.removeprefix(wrapper), tensor) for name, tensor in tensors.items()),
    )
    return Layers(parts, wrapper=wrapper).keeping(patterns_in(keep_float))


def named_tensors(model: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """The parameters, the buffers and the plain tensors of a model, under all their names."""
    yield from model.named_parameters(remove_duplicate=False)
    yield from model.named_buffers(remove_duplicate=False)
    for path, module in model.named_modules(remove_duplicate=False):
        plain = (x for x in vars(module).items() if isinstance(x[1], torch.Tensor))
        yield from ((f"{path}.{name}".removeprefix("."), tensor) for name, tensor in plain)


def _parts(modules: Iterable[str], tensors: Iterable[tuple[str, object]]) -> list[list[str]]:
    named, tied = list(tensors), defaultdict[int, list[str]](list)
    for name, tensor in named:
        tied[id(tensor)].append(name)
    holders = (name.rpartition(".")[0] for name, _ in named)
    paths = {path for name in (*modules, *holders) for path in paths_to(name) if path}
    return [*([path] for path in sorted(paths)), *tied.values()]
