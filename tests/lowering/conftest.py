from dataclasses import replace

import pytest

from stepwell.compiler.assembly import needs_of
from stepwell.lowering.target import cpu as targets


@pytest.fixture(params=[name for name, x in targets.NAMED_TARGETS.items() if not x.extension])
def target(request, monkeypatch):
    """A target that this CPU lacks still gets its own tiles and vector width, which LLVM splits."""
    wanted = targets.NAMED_TARGETS[request.param]
    if needs_of(wanted).missing():
        stand_in = replace(
            targets.host(),
            vector_bytes=wanted.vector_bytes,
            vector_registers=wanted.vector_registers,
        )
        monkeypatch.setitem(targets.NAMED_TARGETS, request.param, stand_in)
    return request.param
