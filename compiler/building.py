"""Translates each variant for each target, and joins the results into one program."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..lowering.compilation import InputSizes
from ..lowering.target.cpu import Target, fastest_first
from ..lowering.to_llvm.translation import kernel_calls
from ..runtime.call import seeds
from ..runtime.program import Build, Program, Variant
from .assembly import Block
from .inspect.record import Record
from .pipeline import Step
from .progress import Progress
from .stages.dump import DumpWriter, folder_of_variant
from .translation import Translation


@dataclass(frozen=True)
class Job:
    targets: Sequence[Target]
    """The first target is the one that runs here, and whose stages are shown."""
    steps: Sequence[Step]
    dump: str | os.PathLike[str] | None
    progress: Progress


def build(
    translations: Sequence[Translation], blank: Record, job: Job
) -> tuple[Program, list[Record]]:
    """Builds the program from each variant's translation for the first target.

    Returns it with a record for each variant.
    """
    job.progress.passes = (len(job.steps) + 2) * len(job.targets) * len(translations) - 2
    shared, variants, records = _Shared(job), list[Variant](), list[Record]()
    for n, first in enumerate(translations):
        if job.dump is not None:
            folder = folder_of_variant(Path(job.dump), n)
            writer = DumpWriter(folder, first.signature, first.compilation, first.reached)
            first.recorder.on_stage = writer.write
        if n > 0:
            first.recorder.restart_clock()
        all_targets = [first, *map(first.copy_for, job.targets[1:])]
        built = {
            x.compilation.target: shared.build(x, replace(blank, variant=n)) for x in all_targets
        }
        variants.append(Variant(first.signature, [built[x][0] for x in fastest_first(job.targets)]))
        llvm = {x.name: built[x][1].stages["llvm"].listing.text for x in job.targets[1:]}
        records.append(replace(built[job.targets[0]][1], other_llvm=llvm))
    (own, *others), key_offset = variants, shared.state.offset_of(seeds.KEY)
    blocks = shared.weights.filled(), shared.state.filled()
    return Program(own.signature, own.builds, *blocks, others, key_offset), records


class _Shared:
    def __init__(self, job: Job) -> None:
        self._job, self.weights, self.state = job, Block("weights"), Block("state")
        self._widths: dict[Target, dict[str, int]] = {}
        self._input_sizes = InputSizes()

    def build(self, translation: Translation, blank: Record) -> tuple[Build, Record]:
        module, compilation = translation.module, translation.compilation
        compilation.earlier_widths = earlier = self._widths.get(compilation.target, {})
        compilation.input_sizes = self._input_sizes
        translation.run_passes(self._job.steps, verify_all=self._job.dump is not None)
        self._widths[compilation.target] = compilation.widths | earlier
        offsets = self.weights.take(module, compilation.weights)
        states = self.state.take(module, compilation.weights)
        return translation.generate_code(), replace(
            blank,
            stages=translation.recorder.stages,
            remarks=compilation.remarks,
            kernel_names=[call.callee.string_value() for call in kernel_calls(module)],
            offsets=offsets | states,
            state_names=list(states),
            earlier_widths=earlier,
            input_sizes=self._input_sizes,
            narrowed=compilation.narrowed,
        )
