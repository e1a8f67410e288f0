"""Runs a model on the same inputs in PyTorch, in Stepwell's precisions and in OpenVINO's."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import openvino_peer
import torch

import stepwell


@dataclass(frozen=True)
class Task:
    """A model of one input and one output, each with a batch of one."""

    model: torch.nn.Module
    scored: Sequence[np.ndarray]
    calibration: Sequence[np.ndarray]
    """NNCF calibrates on all of these, and Stepwell takes the first as its example."""
    axes: Any = None

    def in_float32(self) -> np.ndarray:
        return self._outputs(lambda x: self.model(torch.from_numpy(x)))

    def in_each_engine(
        self, precisions: Sequence[str], threads: int
    ) -> Iterator[tuple[str, np.ndarray]]:
        example = (torch.from_numpy(self.calibration[0]),)
        for precision in precisions:
            options = {"dynamic_shapes": self.axes, "precision": precision, "threads": threads}
            yield precision, self._outputs(stepwell.compile(self.model, example, **options))
        network = openvino_peer.exported(self.model, example, self.axes)
        yield openvino_peer.DEFAULT, self._outputs(openvino_peer.compiled(network, threads))
        network = openvino_peer.quantised(network, [[x] for x in self.calibration])
        yield openvino_peer.INT8, self._outputs(openvino_peer.compiled(network, threads))

    def _outputs(self, function: Callable[[np.ndarray], Any]) -> np.ndarray:
        return np.array([np.asarray(function(x))[0] for x in self.scored], np.float64)
