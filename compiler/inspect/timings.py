"""Gathers the profiles of several calls, which may go to several functions and variants."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from .profile import Profile
from .profiler import MOST_RUNS, Profiler
from .record import Record


class Timings:
    def __init__(self) -> None:
        self._calls: list[tuple[Record, Profile]] = []
        self._titles: dict[Record, str] = {}
        self.excuses: dict[Record, str] = {}
        """Why a function could not be timed."""

    def __bool__(self) -> bool:
        return bool(self._calls)

    def add(
        self, record: Record, profiler: Profiler, inputs: Sequence[np.ndarray], state: np.ndarray
    ) -> None:
        """Times a call. Only a function's first is repeated, since a job may make thousands."""
        profile = profiler.profile(inputs, state, 1 if record in self._titles else MOST_RUNS)
        kernels = [replace(kernel, function=self.title(record)) for kernel in profile.kernels]
        self._calls.append((record, replace(profile, kernels=kernels)))

    def title(self, record: Record) -> str:
        """A function's title, with a number if another has had the same."""
        if record not in self._titles:
            alike = sum(other.title == record.title for other in self._titles)
            self._titles[record] = f"{record.title} ({alike + 1})" if alike else record.title
        return self._titles[record]

    def total(self) -> Profile:
        return Profile.joined([profile for _, profile in self._calls])

    def of(self, record: Record) -> Profile | str:
        """The sum of one function's calls, or else why there is none."""
        if profiles := [profile for own, profile in self._calls if own is record]:
            return Profile.joined(profiles)
        return self.excuses.get(record, "The timed call did not run this code.")
