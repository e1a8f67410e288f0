"""LLVM's part: optimisation, instruction selection and the object file."""

import ctypes
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir

from ...host import host_features
from ...interrupts import uninterrupted
from ..target.cpu import Target, host
from .translation import TASK


def _machine(target: Target) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, _features(target), opt=2, reloc="pic", codemodel="small"
    )


def _features(target: Target) -> str:
    # A virtual machine may hide what the CPU's name implies, so the host also says what it lacks.
    flags = host_features() if target == host() else dict.fromkeys(sorted(target.features), True)
    return ",".join(f"{'+' if present else '-'}{name}" for name, present in flags.items())


@contextmanager
def _context() -> Iterator[llvm.ContextRef]:
    """A new LLVM context, with Ctrl-C deferred: a module freed after its context would crash."""
    with uninterrupted(), llvm.create_context() as context:
        yield context


@dataclass(frozen=True)
class Compiled:
    bitcode: bytes
    """The optimised module."""
    object_file: bytes


def compile_modules(modules: Iterable[ir.Module], target: Target, threads: int) -> list[Compiled]:
    """Optimises and compiles modules in parallel, each as soon as it has been translated."""
    workers = ThreadPoolExecutor(threads)
    try:
        jobs = [workers.submit(_compile, str(x), _machine(target)) for x in modules]
        return [job.result() for job in jobs]
    finally:
        workers.shutdown(cancel_futures=True)


def _compile(text: str, machine: llvm.TargetMachine) -> Compiled:
    text = text.replace('target datalayout = ""', f'target datalayout = "{machine.target_data}"', 1)
    with _context() as context, llvm.parse_assembly(text, context) as parsed:
        parsed.verify()
        options = llvm.create_pipeline_tuning_options(speed_level=2)
        # The schedules have chosen the vectors and the unrolling already.
        options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
        passes = llvm.create_pass_builder(machine, options)
        with _freed(passes.getModulePassManager()) as manager:
            _unlocked("RunNewModulePassManager")(manager, parsed, passes)
        return Compiled(parsed.as_bitcode(), _emit_object(machine, parsed))


def _unlocked(name: str) -> Any:
    """An llvmlite C function without its global lock, which separate contexts do not need."""
    return getattr(llvm.ffi.lib, f"LLVMPY_{name}")._cfn


def _emit_object(machine: llvm.TargetMachine, module: llvm.ModuleRef) -> bytes:
    with llvm.ffi.OutputString() as error:
        if not (buffer := _unlocked("TargetMachineEmitToMemory")(machine, module, 1, error)):
            raise RuntimeError(str(error))
    try:
        start, size = (_unlocked(f"GetBuffer{x}")(buffer) for x in ("Start", "Size"))
        return ctypes.string_at(start, size)
    finally:
        _unlocked("DisposeMemoryBuffer")(buffer)


def joined(modules: Sequence[bytes]) -> str:
    """Links the modules' bitcode into one module, and returns its text."""
    with _context() as context, llvm.parse_bitcode(modules[0], context) as whole:
        for bitcode in modules[1:]:
            whole.link_in(llvm.parse_bitcode(bitcode, context))
        for function in (x for x in whole.functions if x.name.endswith(TASK)):
            function.linkage = "internal"
        whole.name = "stepwell"
        return str(whole)


@contextmanager
def _freed(manager: llvm.ModulePassManager) -> Iterator[llvm.ModulePassManager]:
    """Frees a pass manager on exit.

    llvmlite never does: of its two base classes, the one that would free it comes second.
    """
    try:
        yield manager
    finally:
        llvm.NewPassManager._dispose(manager)
        manager.detach()


def object_file(llvm_ir: str, target: Target) -> bytes:
    with _context() as context, llvm.parse_assembly(llvm_ir, context) as parsed:
        return _machine(target).emit_object(parsed)


def assembly(llvm_ir: str, target: Target) -> str:
    with _context() as context, llvm.parse_assembly(llvm_ir, context) as parsed:
        return _machine(target).emit_assembly(parsed)


@cache
def portable_object_file(llvm_ir: str, target: Target) -> bytes:
    """Compiles LLVM IR to an object file that runs on any CPU of the target's architecture."""
    with _context() as context, _portable(llvm_ir, target, context) as parsed:
        return _machine(target).emit_object(parsed)


@dataclass(frozen=True)
class Module:
    llvm_ir: str
    target: Target
    symbols: Mapping[str, str]
    """The new name of each function that it exports."""


def linked_object_file(modules: Sequence[Module], shared: str, symbols: Mapping[str, str]) -> bytes:
    """Links modules for one architecture, each compiled for its own target, into one object file.

    Of `shared`, with its renamed `symbols`, the linker keeps one copy for all objects. So that is
    compiled for any CPU.
    """
    target = modules[-1].target
    with _context() as context, _portable(shared, target, context) as whole:
        for module in modules:
            text = _for_cpu(module.llvm_ir, module.target.cpu, _features(module.target))
            parsed = llvm.parse_assembly(text, context)
            for old, new in module.symbols.items():
                parsed.get_function(old).name = new
            whole.link_in(parsed)
        for old, new in symbols.items():
            whole.get_function(old).linkage = "weak_any"
            whole.get_function(old).name = new
        return _machine(target).emit_object(whole)


def _portable(llvm_ir: str, target: Target, context: llvm.ContextRef) -> llvm.ModuleRef:
    oldest = "x86-64" if target.architecture == "x86_64" else "generic"
    module = llvm.parse_assembly(_for_cpu(llvm_ir, oldest, ""), context)
    module.triple, module.data_layout = target.triple, str(_machine(target).target_data)
    return module


def _for_cpu(llvm_ir: str, cpu: str, features: str) -> str:
    """`llvm_ir` with a CPU written on each function, which overrides that of the target machine."""
    attributes = f'"target-cpu"="{cpu}" "target-features"="{features}"'
    return re.sub(r"^(define [^{\n]*){", rf"\1{attributes} {{", llvm_ir, flags=re.M)
