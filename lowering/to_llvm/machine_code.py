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
    # A virtual machine may hide what the CPU's name implies, so the host also says what it lacks.
    flags = host_features() if target == host() else dict.fromkeys(sorted(target.features), True)
    features = ",".join(f"{'+' if present else '-'}{name}" for name, present in flags.items())
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, features, opt=2, reloc="pic", codemodel="small"
    )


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


def linked_object_file(
    modules: Sequence[tuple[str, Mapping[str, str]]],
    shared: tuple[str, Mapping[str, str]],
    target: Target,
) -> bytes:
    """Links modules into one object file. Each LLVM IR text comes with new names for its symbols.

    Of `shared` the linker keeps one copy for all objects, so that is compiled for any CPU.
    """
    with _context() as context, _portable(shared[0], target, context) as whole:
        for text, names in modules:
            module = llvm.parse_assembly(text, context)
            for old, new in names.items():
                module.get_function(old).name = new
            whole.link_in(module)
        for old, new in shared[1].items():
            whole.get_function(old).linkage = "weak_any"
            whole.get_function(old).name = new
        return _machine(target).emit_object(whole)


def _portable(llvm_ir: str, target: Target, context: llvm.ContextRef) -> llvm.ModuleRef:
    oldest = "x86-64" if target.architecture == "x86_64" else "generic"
    attributes = f'"target-cpu"="{oldest}" "target-features"=""'
    text = re.sub(r"^(define [^{\n]*){", rf"\1{attributes} {{", llvm_ir, flags=re.M)
    module = llvm.parse_assembly(text, context)
    module.triple, module.data_layout = target.triple, str(_machine(target).target_data)
    return module
