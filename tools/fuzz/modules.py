"""Draws modules as people write them: with Python state, memos, hooks and branches on sizes.

Their arithmetic is plain, since `drawing.py` covers the operators. Each part changes `x`, whose
shape is [batch, seq, 3].
"""

import linecache
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from textwrap import indent
from typing import Any

import torch

_CALLS = 5
_PRELUDE = """\
import collections, functools, threading, types, numpy, torch
import torch.nn.functional as F
"""


@dataclass(frozen=True)
class Part:
    """Some lines of Python. The `@` in a name stands for the part's position."""

    forward: str
    init: str = ""
    outside: str = ""
    may_be_refused: bool = False
    """Whether a `CompileError` or an `InputError` will do."""
    is_branch: bool = False


@dataclass(frozen=True)
class Module:
    parts: tuple[Part, ...]
    sizes: tuple[tuple[int, int], ...]
    """Of each call. The first is the example's."""
    example: str
    """`zeros`, `ones` or `randn`."""

    @property
    def source(self) -> str:
        def lines(section: str, depth: int) -> str:
            texts = (getattr(x, section).replace("@", str(n)) for n, x in enumerate(self.parts))
            return indent("".join(f"{text}\n" for text in texts if text), "    " * depth)

        return (
            f"{_PRELUDE}{lines('outside', 0)}class Drawn(torch.nn.Module):\n"
            f"    def __init__(self):\n        super().__init__()\n{lines('init', 2)}"
            f"    def forward(self, x):\n{lines('forward', 2)}        return x * 1\n"
        )

    @property
    def dynamic_shapes(self) -> list[dict[int, str]] | None:
        names = zip(("batch", "seq"), zip(*self.sizes, strict=True), strict=True)
        axes = {n: name for n, (name, extents) in enumerate(names) if len(set(extents)) > 1}
        return [axes] if axes else None

    def build(self) -> tuple[torch.nn.Module, dict[str, Any]]:
        """The same model each time, and its globals."""
        source, file, namespace = self.source, "random_module.py", {"__name__": "random_module"}
        linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
        torch.manual_seed(0)
        exec(compile(source, file, "exec"), namespace)
        return eval("Drawn()", namespace).eval(), namespace

    def __str__(self) -> str:
        return f"# {self.example} as the example, and calls of {self.sizes}\n{self.source}"


# How a value is stored at first, and how it is then named.
_PLACES = [
    ("self.s@ = {}", "self.s@"),
    ("self.s@ = [None, {}]", "self.s@[1]"),
    ("self.s@ = dict(inner=[{}])", "self.s@['inner'][0]"),
    ("self.s@ = collections.deque([{}])", "self.s@[0]"),
    ("self.s@ = types.SimpleNamespace(value={})", "self.s@.value"),
    ("self.s@ = torch.nn.Identity()\nself.s@.value = {}", "self.s@.value"),
]


def _stored(d: random.Random, first: str, forward: str, may_be_refused: bool = False) -> Part:
    """`S` in `forward` is the value, in one of the places."""
    init, name = d.choice(_PLACES)
    return Part(forward.replace("S", name), init.format(first), may_be_refused=may_be_refused)


def _carried_tensor(d: random.Random) -> Part:
    updates = "S = S * 0.5 + x.mean((0, 1))", "S.add_(x[0, 0])", "S[1:] = x[-1, -1, :2]"
    lines = [d.choice([*updates, "S.data.mul_(0.5)", "S = x[0, -1] * 1"]), "x = x + S"]
    return _stored(d, "torch.randn(3)", "\n".join(d.sample(lines, 2)))


def _carried_container(d: random.Random) -> Part:
    return d.choice(
        [
            Part(
                "h, c = self.s@\nself.s@ = (c + x[0, 0], h * 0.5)\nx = x + h",
                d.choice(["self.s@ = tuple(torch.randn(2, 3))", "self.s@ = (torch.ones(3),) * 2"]),
            ),
            Part(
                "old = self.s@[0]\nself.s@.append(x.mean((0, 1)))\nx = x - old",
                f"self.s@ = collections.deque(torch.randn(n := {d.randint(1, 3)}, 3), n)",
            ),
            Part(
                "self.s@ = self.s@ + x[0, 0]\nx = x * self.s@.tanh()",
                "self.register_buffer('s@', torch.randn(3))",
            ),
        ]
    )


def _steering_state(d: random.Random) -> Part:
    n = d.choice([1, 2, 3, 4, 50])
    first, forward = d.choice(
        [
            ("None", "S = x[0, 0] if S is None else S + x[0, 0]\nx = x + S"),
            ("0", f"S += 1\nx = x * (1 + S // {n})"),
            ("0", f"S += 1\nif S > {n}:\n    x = -x"),
            ("0", "S += x.shape[1]\nx = x + S"),
            ("1.0", "S *= 0.9\nx = x * S"),
            ("True", "x = x if S else x + 1\nS = False"),
            ("[]", f"S.append(x[0, 0])\nif len(S) > {n}:\n    x = x + S[-{n} - 1]"),
            ("torch.zeros(0, 3)", "S = torch.cat([S, x[0]])\nx = x + S.sum(0)"),
            ("numpy.ones(3, 'f')", "x = x + torch.from_numpy(S).add_(x[0, 0])"),
            ("None", "S = S or x.shape[1]\nx = x / S"),
            ("None", "if S is None:\n    S = torch.ones(3) * x.shape[1]\nx = x / S"),
        ]
    )
    return _stored(d, first, forward, may_be_refused=True)


def _harmless_state(d: random.Random) -> Part:
    grown = "if S is None or S.shape[0] < x.shape[1]:\n    S = torch.arange(x.shape[1]).cos()\n"
    first, forward = d.choice(
        [
            ("0", "S += 1"),
            ("0", "S += x.shape[0]"),
            ("[]", "S.append(x)"),
            ("None", "S = x.detach()"),
            ("None", "if S is None:\n    S = torch.arange(3.0)\nx = x + S"),
            ("{}", "if 3 not in S:\n    S[3] = torch.ones(3, 3).tril()\nx = x + S[3][1]"),
            ("None", f"{grown}x = x + S[: x.shape[1], None]"),
            ("threading.Lock()", "with S:\n    x = x + 1"),
        ]
    )
    return _stored(d, first, forward)


def _outside_the_model(d: random.Random) -> Part:
    hooked = "self.s@ = torch.nn.Tanh()\nself.s@.register_forward_hook(lambda m, x, y: {})"
    return d.choice(
        [
            Part("x = self.s@(x)", hooked.format("SEEN@.append(y)"), "SEEN@ = []"),
            Part("x = self.s@(x)", "seen = self.t@ = {}\n" + hooked.format("seen.update(y=y)")),
            Part("x = x + ramp@(3)", outside="ramp@ = functools.cache(lambda n: torch.arange(n))"),
            Part("N@[0] += 1", outside="N@ = [0]"),
            Part("N@[0] += 1\nx = x if N@[0] < 4 else -x", "", "N@ = [0]", True),
            Part("x = x + MEMO@.setdefault(3, torch.arange(3))", outside="MEMO@ = {}"),
            Part(
                "SUM@[0] = SUM@[0] + x[0, 0]\nx = x + SUM@[0]", "", "SUM@ = [torch.ones(3)]", True
            ),
        ]
    )


def _rebound_variable(d: random.Random) -> Part:
    """`V` is a global or an attribute of a class, and only a helper assigns to it."""
    name, declared, first = d.choice(
        [("V@", "    global V@\n", "V@ = {}\n"), ("C@.v", "", "class C@:\n    v = {}\n")]
    )
    start, update, forward, may_be_refused = d.choice(
        [
            ("None", "V = torch.arange(3.0) if V is None else V", "update@()\nx = x + V", False),
            ("0", "V += 1", "update@()", False),
            ("0", "V += 1", "update@()\nx = x * V", True),
            ("1", "V = 3", "x = x * V\nupdate@()", True),
            ("1", "V = 3", "x = self.s@(x) * V", False),
        ]
    )
    helper = f"def update@(*_):\n{declared}    {update.replace('V', name)}"
    hooked = "self.s@ = torch.nn.Tanh()\nself.s@.register_forward_hook(update@)"
    return Part(forward.replace("V", name), hooked, first.format(start) + helper, may_be_refused)


def _branch_on_a_size(d: random.Random) -> Part:
    size, n = f"x.shape[{d.randrange(2)}]", d.choice([1, 1, 1, 2, 4])
    conditions = f"{size} > {n}", f"{size} == {n}", f"{size} % 3", "x.shape[0] * x.shape[1] > 2"
    paths = "x - x.mean(0)", "x.cumsum(1)", "x * 2", "x", "x.contiguous()", "x.flip(1)"
    condition = d.choice([*conditions, *conditions[:2]])
    forward = f"x = {d.choice(paths)} if {condition} else {d.choice(paths)}"
    return Part(forward, may_be_refused=not condition.endswith(" 1"), is_branch=True)


def _operator_that_minds_small_sizes(d: random.Random) -> Part:
    refusable = "x.squeeze().sum(0).sum()", "x[:, :2].mean(1, True)", "x.flatten(0, 1)[:3].mean(0)"
    served = "x[:, -1:]", "x[:, 1:].sum(1, True)", "round(x.shape[1] * 7, -1)", "(x.shape[1] & 6)"
    term = d.choice([*refusable, *served])
    return Part(f"x = x + {term}", may_be_refused=term in refusable)


_KINDS: list[Callable[[random.Random], Part]] = [
    *[_carried_tensor, _branch_on_a_size] * 2,
    *(_carried_container, _steering_state, _harmless_state),
    *(_outside_the_model, _rebound_variable, _operator_that_minds_small_sizes),
]


def draw_module(seed: int) -> Module:
    d = random.Random(seed)
    parts = tuple(d.choice(_KINDS)(d) for _ in range(d.choice([1, 2, 2, 3])))

    def extents(is_dynamic: bool) -> list[int]:
        later = d.choices([1, 1, 2, 3, 5, 9], k=_CALLS - 1)
        return [d.choice([1, 3, 6, 8]), *later] if is_dynamic else [d.choice([1, 2, 5])] * _CALLS

    chance = 0.7 if any(x.is_branch or "shape" in x.forward for x in parts) else 0.25
    sizes = zip(extents(d.random() < chance), extents(d.random() < chance), strict=True)
    return Module(parts, tuple(sizes), d.choice(["zeros", "ones", "randn"]))


def shrink_module(module: Module, fails: Callable[[Module], bool]) -> Module:
    for n in reversed(range(len(module.parts))):
        if fails(smaller := replace(module, parts=module.parts[:n] + module.parts[n + 1 :])):
            module = smaller
    return module
