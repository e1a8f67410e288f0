"""Runs a function on its example in the reference evaluator, to look at the values inside."""

from contextlib import suppress

from ...dialects.graph import FuncOp
from ...lowering.compilation import Compilation
from ..inspect.reference.bodies import Watcher
from ..inspect.reference.graph import Evaluator, Stopped
from .samples import candidates


def watch_example(function: FuncOp, compilation: Compilation, watcher: Watcher) -> None:
    for sample in candidates(function, compilation.example):
        evaluator = Evaluator(compilation.weights, sample.sizes)
        with suppress(Stopped):
            evaluator.estimate(function, sample.inputs, [], watcher)
            break
