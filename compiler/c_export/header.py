"""Fills in template.h. A name from the model becomes an identifier or a string, never code."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from string import Template

import numpy as np

from ...abi import FAULT_WORDS, FIXED_PARAMETERS, FIXED_WORDS, OVERFLOW
from ...runtime.artifact.container import Placement
from ...runtime.call.arrays import dtype_name
from ...runtime.call.signature import DynamicAxis, Input, Size
from ...runtime.call.workspace import RECENT_CALLS, SMALL_ARENA_BYTES, STACK_BYTES
from ...runtime.memory import HUGE_PAGE
from ...runtime.program import ANOTHER_VARIANT, Build, Program
from .cpuid import places_of

_TYPES = {"float32": "float", "float64": "double", "bool": "bool"}
_TYPES |= dict.fromkeys(("float16", "bfloat16"), "uint16_t")


@dataclass(frozen=True)
class Symbols:
    """The symbol names of the thread pool's entry points."""

    enter: str
    forget_workers: str
    unbind: str


def header_of(
    program: Program,
    name: str,
    symbols: Symbols,
    functions: Sequence[Sequence[str]],
    placement: Placement,
) -> str:
    """The text of the C header.

    `functions` names the two entry points of each variant, first for one target and then the next.
    """
    signature = program.widest_signature
    variants = [
        replace(variant, builds=[variant.builds[target]])
        for target in range(len(program.builds))
        for variant in map(program.variant, range(len(program.signatures)))
    ]
    sizes = dict(
        zip(signature.sizes, _members("n", (x.name for x in signature.sizes)), strict=True)
    )
    inputs = list(
        zip(signature.inputs, _members("in", (x.name for x in signature.inputs)), strict=True)
    )
    alike = zip(*(x.outputs for x in program.signatures), strict=True)
    highest = [max(each, key=lambda output: output.rank) for each in alike]
    outputs = list(zip(highest, _members("out", signature.output_names), strict=True))
    ranks = sum(output.rank for output in highest)
    or_less = " or less" * bool(program.variants)
    lists = {
        "input_members": [
            *(f"int64_t {member}; /* {_range_of(size)} */" for size, member in sizes.items()),
            *(_input_member(input, member, sizes) for input, member in inputs),
        ]
        or ["char unused;"],
        "output_members": [
            f"struct {{ {_type_of(x.dtype)} *data; int64_t shape[{x.rank or 1}]; int rank; }}"
            f" {member}; /* {dtype_name(x.dtype)} of rank {x.rank}{or_less} */"
            for x, member in outputs
        ]
        or ["char unused;"],
        "sizes": [
            f'{{in->{member}, {size.least}, {_most(size)}, "{member}"}},'
            for size, member in sizes.items()
        ],
        "inputs": [
            f'{{in->{member}, {_bytes_of(x, sizes)}, {int(x.written)}, "{member}"}},'
            for x, member in inputs
        ],
        "outputs": [
            f"{{NULL, out->{member}.shape, &out->{member}.rank, {x.dtype.itemsize}}},"
            for x, member in outputs
        ],
        "hand_over": [
            f"out->{member}.data = ({_type_of(x.dtype)} *)outputs[{n}].data;"
            for n, (x, member) in enumerate(outputs)
        ],
        "release": [f"free(out->{member}.data);" for _, member in outputs],
        "declarations": [f"int64_t {x}(int64_t *frame);" for each in functions for x in each],
        "tables": [line for n, x in enumerate(variants) for line in _tables(n, x.build)],
        "variants": list(map(_variant, range(len(variants)), variants, functions)),
        "features": [
            f'{{{n}, "{feature}", {leaf}u, {subleaf}, {register}, {bit}}},'
            for n, build in enumerate(program.builds)
            for feature, (leaf, subleaf, register, bit) in places_of(build.needs.features).items()
        ],
        "target_names": [f"{_string(build.target)}," for build in program.builds],
    }
    facts = {
        "name": name,
        "targets": ", ".join(build.target for build in program.builds),
        "target_count": len(program.builds),
        "variant_count": len(program.signatures),
        "prefix": _string(placement.prefix),
        "file_bytes": placement.file_bytes,
        "weights_start": placement.starts["weights"],
        "weights_bytes": len(program.weights),
        "weights_crc": placement.checksums["weights"],
        "state_start": placement.starts["state"],
        "state_bytes": len(program.state),
        "state_crc": placement.checksums["state"],
        "stack_bytes": STACK_BYTES,
        "huge_page": HUGE_PAGE,
        "small_arena_bytes": SMALL_ARENA_BYTES,
        "recent_calls": RECENT_CALLS,
        "size_count": len(sizes),
        "input_count": len(inputs),
        "output_count": len(outputs),
        "requirement_count": max(len(x.build.requirements) for x in variants),
        "rank_sum": ranks,
        **{f"{name}_word": n for n, name in enumerate(FIXED_PARAMETERS)},
        "fixed_words": FIXED_WORDS,
        "overflow": OVERFLOW,
        "outputs_start": FAULT_WORDS + max(len(x.build.data_sizes) for x in variants),
        "key_offset": -1 if program.key_offset is None else program.key_offset,
        "another_variant": _string(ANOTHER_VARIANT),
    }
    text = Template(Path(__file__).with_name("template.h").read_text()).safe_substitute(
        facts | asdict(symbols)
    )
    # A line with only `@list` becomes one for each item. Last, since it adds users' text.
    return re.sub(
        r"^( *)@(\w+)\n",
        lambda x: "".join(f"{x[1]}{item}\n" for item in lists[x[2]]),
        text,
        flags=re.M,
    )


def _tables(n: int, build: Build) -> list[str]:
    return [
        f"static const char *const requirements_{n}[] = {{",
        *(f"    {_string(text)}," for text in build.requirements),
        "    NULL};",
        f"static const char *const faults_{n}[] = {{",
        *(f"    {_string(x.cause[0] + x.message)}," for x in build.faults),
        "    NULL};",
    ]


def _variant(n: int, variant: Program, functions: Sequence[str]) -> str:
    sizes, outputs = variant.signature.sizes, variant.signature.outputs
    columns = [
        *([x.least for x in sizes], list(map(_most, sizes))),
        *([x.rank for x in outputs], [int(x.is_data_dependent) for x in outputs]),
    ]
    arrays = (f"{{{', '.join(map(str, [*column, 0]))}}}" for column in columns)
    outputs_start = FAULT_WORDS + len(variant.build.data_sizes)
    members = *functions, f"requirements_{n}", f"faults_{n}", str(outputs_start), *arrays
    return f"{{{', '.join(members)}}},"


def _most(size: Size) -> int | str:
    return "INT64_MAX" if size.most is None else size.most


def _members(prefix: str, names: Iterable[str]) -> list[str]:
    """Unique C struct member names for `names`. The prefix avoids keywords and macros."""
    members: list[str] = []
    for name in names:
        member = "_".join([prefix, *re.findall(r"[A-Za-z0-9]+", name)])
        while member in members:
            member += "_"
        members.append(member)
    return members


def _input_member(input: Input, member: str, sizes: Mapping[Size, str]) -> str:
    shape = ", ".join(_extent(axis, sizes) for axis in input.shape)
    qualifier, note = ("", ", written in place") if input.written else ("const ", "")
    comment = f"/* {dtype_name(input.dtype)}[{shape}]{note} */"
    return f"{qualifier}{_type_of(input.dtype)} *{member}; {comment}"


def _extent(axis: int | DynamicAxis, sizes: Mapping[Size, str]) -> str:
    if isinstance(axis, int):
        return str(axis)
    return str(replace(axis, size=replace(axis.size, name=sizes[axis.size])))


def _bytes_of(input: Input, sizes: Mapping[Size, str]) -> str:
    """A C expression for the size of `input` in bytes.

    It is unsigned, since it is computed before the sizes are checked, and may overflow.
    """
    extents = (
        f"(uint64_t){x}"
        if isinstance(x, int)
        else f"({x.scale} * (uint64_t)in->{sizes[x.size]} + (uint64_t){x.offset})"
        for x in input.shape
    )
    return " * ".join([str(input.dtype.itemsize), *extents])


def _range_of(size: Size) -> str:
    return f"{size.least} or more" if size.most is None else f"{size.least} to {size.most}"


def _type_of(dtype: np.dtype) -> str:
    return _TYPES.get(name := dtype_name(dtype), f"{name}_t")


def _string(text: str | bytes) -> str:
    """`text` as a C string literal. Question marks are escaped, as two could begin a trigraph."""
    data = text.encode(errors="backslashreplace") if isinstance(text, str) else text
    plain = (chr(x) if 32 <= x < 127 and chr(x) not in '"\\?' else f"\\{x:03o}" for x in data)
    return f'"{"".join(plain)}"'
