"""Every private name of PyTorch that Stepwell uses, and every change that it makes to PyTorch.

A new release of PyTorch can break only this file. A patch lasts for a `with` block, and only the
thread that entered the block sees it. Callers hold `COMPILING`, so blocks end in order.
"""

import importlib
import linecache
import logging
import re
import sys
import threading
import traceback
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial, wraps
from typing import Any, cast

import torch

from ...errors import CompileError

OLDEST = 2, 13

if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < OLDEST:
    raise CompileError(
        f"Stepwell needs PyTorch {OLDEST[0]}.{OLDEST[1]} or newer, but {torch.__version__} is "
        "installed.\nUpgrade with: pip install --upgrade torch"
    )

from torch import _decomp, _prims_common
from torch._dispatch.python import enable_python_dispatcher, no_python_dispatcher
from torch._dynamo import eval_frame
from torch._dynamo.exc import UserError, UserErrorType
from torch._export import non_strict_utils
from torch._library.custom_ops import OPDEFS
from torch._ops import HigherOrderOperator as HigherOrderOperator
from torch._ops import OpOverload as OpOverload
from torch._ops import OpOverloadPacket
from torch._subclasses import fake_impls, fake_tensor
from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
from torch._subclasses.fake_tensor import is_fake as is_fake
from torch.amp import autocast_mode
from torch.export import ExportedProgram, _trace, dynamic_shapes
from torch.fx import Graph, Node, _symbolic_trace, graph_module
from torch.fx.experimental import proxy_tensor, symbolic_shapes
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.proxy import TracerBase
from torch.nn.modules import batchnorm, dropout
from torch.nn.modules import module as nn_module
from torch.utils import _python_dispatch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._sympy.numbers import int_oo as int_oo
from torch.utils._sympy.printers import PythonPrinter as PythonPrinter
from torch.utils._sympy.symbol import SymT, symbol_is_type
from torch.utils._sympy.value_ranges import ValueRanges as ValueRanges
from torch.utils._sympy.value_ranges import bound_sympy as bound_sympy

_TORCH: Any = torch
_C: Any = torch._C

# Operators. Their schemas and PyTorch's decompositions have no public interface.


OPERATOR_TYPES = OpOverload, OpOverloadPacket


def schema_of(operator: Any) -> Any:
    """The operator's schema, or None for a target that is no operator, such as `getitem`."""
    return getattr(operator, "_schema", None)


def core_decompositions(more: Sequence[Any]) -> dict[Any, Callable[..., Any]]:
    """PyTorch's decompositions into core ATen, and those of the operators in `more`.

    The public table takes a second to list all operators.
    """
    table: Any = _decomp._core_aten_decompositions_post_autograd()
    return table | _decomp.get_decompositions(more)


def is_composite(operator: OpOverload) -> bool:
    """Whether eager PyTorch runs the operator as calls of others, so it may return an operand."""
    return operator._can_decompose()


def body_of_custom_operator(operator: Any) -> Callable[..., Any] | None:
    """What eager PyTorch runs for a `torch.library.custom_op`. A kernel for the CPU comes first."""
    if (definition := OPDEFS.get(getattr(operator, "_name", ""))) is None:
        return None
    kernels: Any = definition._backend_fns
    return kernels.get("cpu") or kernels.get(None) or definition._init_fn


# Export records these calls as nodes, and Dynamo does too.
SET_GRAD = _C._set_grad_enabled
ENTER_AUTOCAST, EXIT_AUTOCAST = autocast_mode._enter_autocast, autocast_mode._exit_autocast


# What `torch.istft` and the functions of `torch.nn.utils.rnn` come down to.
ISTFT = torch.istft, _TORCH._VF.istft
PACK_SEQUENCES, PAD_SEQUENCES = _TORCH._pack_padded_sequence, _TORCH._pad_packed_sequence
# With this, `torch.distributions` checks its arguments in a Python `if`.
IS_ALL_TRUE = _TORCH._is_all_true


def dynamic_grid(input: torch.Tensor, reduces_range: bool) -> tuple[float, int]:
    """The scale and the zero point that `quantize_dynamic` gives this input."""
    return _TORCH._choose_qparams_per_tensor(input, reduces_range)


def asymmetric_token_grid(input: torch.Tensor, dtype: torch.dtype) -> Any:
    """PT2E's `choose_qparams_per_token_asymmetric`, by its twin that can be decomposed."""
    return torch.ops.quantized_decomposed._choose_qparams_per_token_asymmetric_impl(input, dtype)


def define_pt2e_operators() -> None:
    """Defines `quantized_decomposed`, which a `.pt2` file may need, if this PyTorch has it."""
    with suppress(ImportError):
        importlib.import_module("torch.ao.quantization.fx._decomposed")


def assume(condition: Any) -> None:
    """Asserts a condition: the trace may rely on it, and the compiled function checks it."""
    _TORCH._check(condition)


def nesting_change(target: Any) -> int:
    """1 for the node with which a `vmap` or a `jvp` begins, and -1 for that with which it ends."""
    name = getattr(target, "__name__", "")
    begins = name.endswith(("_increment_nesting", "_enter_dual_level"))
    return begins - name.endswith(("_decrement_nesting", "_exit_dual_level"))


# The dispatcher. To see operators as they are called takes its keys and its modes.


def with_symbolic_kernels() -> AbstractContextManager[object]:
    """Enables the Python dispatcher: many kernels take dynamic sizes only in Python."""
    return enable_python_dispatcher()


def composites_kept_whole() -> AbstractContextManager[object]:
    """Skips the autograd key, which decomposes a composite operator before a mode can see it."""
    return _C._AutoDispatchBelowAutograd()


def without_modes() -> AbstractContextManager[object]:
    """Disables dispatch modes and torch functions, so real tensors compute as if untraced."""
    stack = ExitStack()
    stack.enter_context(_python_dispatch._disable_current_modes())
    stack.enter_context(without_torch_functions())
    return stack


def without_torch_functions() -> AbstractContextManager[object]:
    return _C.DisableTorchFunction()


def without_subclass_functions() -> AbstractContextManager[object]:
    return _C.DisableTorchFunctionSubclass()


def are_subclass_functions_on() -> bool:
    return _C._is_torch_function_enabled()


def new_values(
    operator: OpOverload, arguments: Any, written: Sequence[torch.Tensor]
) -> tuple[list[torch.Tensor], Any]:
    """What an operator would write and return, by its functional form.

    Only the dispatcher knows which operator that is.
    """
    wrappers = {id(x): _TORCH._to_functional_tensor(x) for x in written}
    args, kwargs = pytree.tree_map_only(torch.Tensor, lambda x: wrappers.get(id(x), x), arguments)
    with _C._SetExcludeDispatchKeyGuard(_C.DispatchKey.Functionalize, False):
        result = operator(*args, **kwargs)
    targets = {id(wrappers[id(x)]): x for x in written}

    def unwrapped(x: torch.Tensor) -> torch.Tensor:
        return _TORCH._from_functional_tensor(x) if _TORCH._is_functional_tensor(x) else x

    returned = pytree.tree_map_only(
        torch.Tensor, lambda x: unwrapped(targets.get(id(x), x)), result
    )
    return [unwrapped(wrappers[id(x)]) for x in written], returned


def is_transformed() -> bool:
    """Whether a `vmap` or a `jvp` is running, under which a tensor is more than its layout."""
    is_dual = torch.autograd.forward_ad._current_level >= 0
    return is_dual or _C._functorch.peek_interpreter_stack() is not None


# Tensors and modules


def memory_id(tensor: torch.Tensor) -> int:
    """The id of the tensor's storage. A fake tensor has no address to compare."""
    with without_torch_functions():
        return tensor.untyped_storage()._cdata


def version_of(tensor: torch.Tensor) -> int:
    """The tensor's version counter, which counts in-place writes, or 0 for an inference tensor."""
    return 0 if tensor.is_inference() else tensor._version


def as_instance(kind: Any, data: torch.Tensor, requires_grad: bool = False) -> torch.Tensor:
    """`data` as a tensor of that class. `as_subclass` would run the class's own code."""
    return torch.Tensor._make_subclass(kind, data, requires_grad)


def has_own_dispatch(kind: Any) -> bool:
    """Whether tensors of this class run operators themselves, as a quantised weight's do."""
    return kind.__torch_dispatch__ is not _C._disabled_torch_dispatch_impl


def class_of_script_object(value: object) -> str:
    """The name of an object's class if that is registered in C++, or else an empty one."""
    if type(value) is not torch.ScriptObject:
        return ""
    return cast(Any, value)._type().qualified_name().removeprefix("__torch__.torch.classes.")


def fake_alias(tensor: FakeTensor) -> FakeTensor:
    """Another object for the same fake tensor. A dispatched `detach` takes ten times as long."""
    return fake_impls.fast_detach(tensor.fake_mode, tensor)


def fake_view(like: FakeTensor, base: FakeTensor | None, length: Any) -> FakeTensor:
    """A fake tensor with the layout of `like`, in the memory of `base` or `length` new elements.

    Only meta kernels run, which ask nothing about dynamic sizes.
    """
    mode, layout = like.fake_mode, (like.shape, like.stride(), like.storage_offset())
    with no_python_dispatcher(), fake_tensor.in_kernel_invocation_manager(mode):
        memory = torch.empty((length,), dtype=like.dtype, device="meta") if base is None else base
        view = torch.as_strided(memory, *layout)
    return FakeTensor(mode, view, like.fake_device)


# The classes of all ranks have only these in common.
BatchNorm, Dropout = batchnorm._BatchNorm, dropout._DropoutNd
MODULE_TABLES = "_parameters", "_buffers", "_modules"
HOOK_TABLES = "_forward_pre_hooks", "_forward_hooks"


def tensor_tables(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The module's own dictionaries of parameters and of buffers.

    Export swaps their entries, and the public setters run hooks.
    """
    return module._parameters, module._buffers


def take_over_calls(model: torch.nn.Module, call: Callable[..., Any]) -> Callable[..., Any]:
    """Routes the model's calls to `call`, and returns what they ran until now.

    Unlike a new `forward`, this encloses the hooks.
    """
    before = model._call_impl
    vars(model).update(_call_impl=call, _compiled_call_impl=None)
    return before


def forward_hooks(module: torch.nn.Module) -> dict[int, Callable[..., Any]]:
    """The module's forward pre-hooks and forward hooks, by their unique ids."""
    return {**module._forward_pre_hooks, **module._forward_hooks}


def global_forward_hooks() -> list[Callable[..., Any]]:
    tables = nn_module._global_forward_pre_hooks, nn_module._global_forward_hooks
    return [hook for table in tables for hook in table.values()]


def buffer_registration_hooks() -> dict[int, Callable[..., Any]]:
    """The global table of buffer registration hooks.

    Export adds one, which would record assignments to the buffers of all threads' models.
    """
    return nn_module._global_buffer_registration_hooks


# Dynamic sizes

DerivedDim = dynamic_shapes._DerivedDim


def map_dynamic_shapes(function: Callable[..., Any], inputs: Any, shapes: Any) -> Any:
    """Pairs each leaf of the inputs with its entry, by the rules of export itself."""
    return dynamic_shapes._tree_map_with_path(function, inputs, shapes, tree_name="inputs")


def is_size_of_an_input(symbol: Any) -> bool:
    """Whether a symbol is an input's size, not a stride, an offset or a data-dependent number."""
    return symbol_is_type(symbol, SymT.SIZE)


def is_constraint_violation(error: BaseException) -> bool:
    """Whether export has found that a dynamic axis cannot have all the sizes that were declared."""
    return isinstance(error, UserError) and error.error_type is UserErrorType.CONSTRAINT_VIOLATION


def saved_guards(program: ExportedProgram) -> list[str]:
    """The program's guards as Python source, the only form in which a `.pt2` file holds them."""
    return program._guards_code


# The graph that export is recording


def recorded_autocast_blocks() -> list[Node]:
    """The `with torch.autocast` blocks that are open in the trace. The list stays up to date."""
    modes = torch.overrides._get_current_function_mode_stack()
    recorder = next(x for x in modes if type(x) is proxy_tensor.PreDispatchTorchFunctionMode)
    return recorder.enter_autocast_nodes


def record_result(tracer: Any, tensor: FakeTensor, proxy: Any) -> None:
    """Records `tensor` as the result of `proxy` in the trace.

    PyTorch's own function also derives the strides and the layout anew, which are known already.
    """
    proxy.node.meta["val"] = fake_alias(tensor)
    proxy_tensor.set_proxy_slot(tensor, tracer, proxy_tensor._ProxyTensor(proxy, None))


# Patches


@contextmanager
def _patched(owner: Any, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Patches `owner.name` in this thread. `replacement` gets the original, then the arguments."""
    original, is_own = getattr(owner, name), name in vars(owner)
    setattr(owner, name, _in_this_thread(partial(replacement, original), original))
    try:
        yield
    finally:
        setattr(owner, name, original) if is_own else delattr(owner, name)


def _in_this_thread(ours: Callable[..., Any], theirs: Callable[..., Any]) -> Callable[..., Any]:
    thread = threading.get_ident()

    @wraps(theirs)
    def either(*args: Any, **kwargs: Any) -> Any:
        return (ours if threading.get_ident() == thread else theirs)(*args, **kwargs)

    return either


def other_threads_untraced() -> AbstractContextManager[None]:
    """Confines torch.fx's patches of `Module.__call__` and `__getattr__` to the tracing thread."""

    def patch(original: Any, patcher: Any, kind: type, name: str, traced: Any, **more: Any) -> None:
        original(patcher, kind, name, _in_this_thread(traced, getattr(kind, name)), **more)

    return _patched(_symbolic_trace._Patcher, "patch_method", patch)


def calls_recorded_by(record: Callable[..., Any]) -> AbstractContextManager[None]:
    """Routes the recording of each traced operator call through `record`.

    Export works out the result of each call anew, also where it has seen an equal one. `record`
    gets a function that records the call in that way, then the tracer and the call.
    """

    def call(original: Any, mode: Any, operator: Any, is_pre_dispatch: bool, *rest: Any) -> Any:
        as_usual = partial(original, mode, operator, is_pre_dispatch, *rest)
        return record(as_usual, mode.tracer, operator, *rest) if is_pre_dispatch else as_usual()

    return _patched(proxy_tensor, "proxy_call", call)


def stack_traces_from(describe: Callable[[], str]) -> AbstractContextManager[None]:
    """Takes each node's stack trace from `describe`.

    Export formats the whole stack for each node, and keeps only the frames called `forward`.
    """

    def create_node(original: Any, tracer: TracerBase, *args: Any, **kwargs: Any) -> Node:
        is_wanted, tracer.record_stack_traces = tracer.record_stack_traces, False
        try:
            node = original(tracer, *args, **kwargs)
        finally:
            tracer.record_stack_traces = is_wanted
        if is_wanted and not node.stack_trace and (text := describe()):
            node.stack_trace = text
        return node

    return _patched(TracerBase, "create_node", create_node)


def nodes_observed(observe: Callable[[Node], None]) -> AbstractContextManager[None]:
    """Calls `observe` on each new node: the only way to stop tracing an endless loop."""

    def create_node(original: Any, *args: Any, **kwargs: Any) -> Node:
        observe(node := original(*args, **kwargs))
        return node

    return _patched(Graph, "create_node", create_node)


@contextmanager
def questions_observed(observe: Callable[[ShapeEnv, Any, Any], None]) -> Iterator[None]:
    """Reports each question about sizes, and its answer, to `observe`. Export keeps only some."""

    def evaluate(original: Any, sizes: ShapeEnv, question: Any, *args: Any, **kwargs: Any) -> Any:
        observe(sizes, question, answer := original(sizes, question, *args, **kwargs))
        return answer

    def know(original: Any, question: Any) -> bool | None:
        observe(question.node.shape_env, question.node.expr, answer := original(question))
        return answer

    with (
        _patched(ShapeEnv, "evaluate_expr", evaluate),
        _patched(symbolic_shapes, "_static_eval_sym_bool", know),
    ):
        yield


def ranges_refined_one_by_one() -> AbstractContextManager[None]:
    """Lets export refine a size's range only from guards that have a single symbol.

    From a + b <= n, export concludes a <= n - 2, since it takes b for at least 2.
    """

    def refine(original: Any, sizes: ShapeEnv, guard: Any) -> None:
        if len(guard.free_symbols) == 1:
            original(sizes, guard)

    return _patched(ShapeEnv, "_refine_ranges", refine)


@contextmanager
def layout_tests_replaced(test: Callable[..., bool]) -> Iterator[None]:
    """Routes PyTorch's contiguity tests through `test`.

    Each guards on its answer, even a "no" that the caller could do without.
    """
    with ExitStack() as patches:
        for kind in ("contiguous", "channels_last_contiguous_2d", "channels_last_contiguous_3d"):
            patches.enter_context(_patched(_prims_common, f"is_{kind}", test))
        yield


@contextmanager
def fake_kernel_replaced(operator: OpOverload, kernel: Callable[..., Any]) -> Iterator[None]:
    """Replaces a fake kernel whose result has the wrong shape, or the wrong bounds on a size."""

    def in_mode(mode: FakeTensorMode, _: OpOverload, *args: Any, **kwargs: Any) -> Any:
        with mode:
            return kernel(*args, **kwargs)

    table: Any = fake_impls.op_implementations_dict
    table[operator] = _in_this_thread(in_mode, original := table[operator])
    try:
        yield
    finally:
        table[operator] = original


def convolution_libraries_ignored() -> AbstractContextManager[None]:
    """Makes fake convolutions choose the plain kernels.

    Otherwise one guards on whether oneDNN or NNPACK would take its sizes. Export gets the plain
    kernels too, but by switching the libraries off for all threads.
    """

    def plain(_: Any, input: torch.Tensor, weight: torch.Tensor, **__: Any) -> Any:
        return _C._ConvBackend.Slow3d if weight.ndim == 5 else _C._ConvBackend.Slow2d

    return _patched(_C, "_select_conv_backend", plain)


def sizes_rounded_by(round_size: Callable[..., Any]) -> AbstractContextManager[None]:
    """Routes `round` of a dynamic size to `round_size`, since PyTorch's own ignores the digits."""
    return _patched(torch.SymInt, "__round__", lambda _, *args: round_size(*args))


@contextmanager
def comparisons_answered_by(answer: Callable[[Any, str], Any]) -> Iterator[None]:
    """Passes the result of each comparison of dynamic sizes through `answer`.

    A `bool` parameter, such as `is_causal`, refuses that result. `answer` also gets the file that
    made the comparison.
    """

    def compare(original: Any, *operands: Any) -> Any:
        return answer(original(*operands), sys._getframe(2).f_code.co_filename)

    with ExitStack() as patches:
        for name in ("eq", "ne", "lt", "le", "gt", "ge"):
            patches.enter_context(_patched(torch.SymInt, f"__{name}__", compare))
        yield


def fake_subclasses_made_by(make: Callable[..., Any]) -> AbstractContextManager[None]:
    """Routes `as_subclass` of a fake tensor, which would fail, to `make`."""
    return _patched(FakeTensor, "as_subclass", lambda _, *args: make(*args))


@contextmanager
def script_objects_replaced(tensors_in: Callable[[Any], Any]) -> Iterator[None]:
    """Has export take some C++ objects for the named constants that `tensors_in` finds in them.

    The objects stay in the model as they are. Export would fail to make a fake of each.
    """

    def gather(original: Any, module: torch.nn.Module) -> Any:
        constants = original(module)
        for value, paths in list(constants.items()):
            if (tensors := tensors_in(value)) is not None:
                del constants[value]
                for name, tensor in tensors.items():
                    constants.add(tensor, f"{paths[0].replace('._packed_params', '')}.{name}")
        return constants

    with ExitStack() as patches:
        for user in (non_strict_utils, _trace):
            patches.enter_context(_patched(user, "_gather_constant_attrs", gather))
        yield


@contextmanager
def packed_batches_uncounted() -> Iterator[None]:
    """Keeps a recurrent layer from calling `int` on the number of packed sequences.

    It does so only to check its state.
    """

    def check(original: Any, layer: Any, input: Any, hidden: Any, batch_sizes: Any) -> None:
        if batch_sizes is not None:
            batch = pytree.tree_leaves(hidden)[0].shape[1]
            input = input.new_empty(
                *((batch, 1) if layer.batch_first else (1, batch)), *input.shape[1:]
            )
        original(layer, input, hidden, None)

    with ExitStack() as patches:
        for kind in (torch.nn.RNNBase, torch.nn.LSTM):
            patches.enter_context(_patched(kind, "check_forward_args", check))
        yield


@contextmanager
def seeding_replaced(replacement: Callable[[], None]) -> Iterator[None]:
    """Makes `manual_seed` and `set_rng_state` call `replacement` instead.

    They leave no node in the graph, and would reach the real generator.
    """

    def replace(_: Any, *__: Any) -> torch.Generator:
        replacement()
        return torch.default_generator

    with (
        _patched(torch.random, "_manual_seed_impl", replace),
        _patched(torch, "set_rng_state", replace),
    ):
        yield


def dynamo_switched(is_on: bool) -> AbstractContextManager[None]:
    """Switches Dynamo on or off for this thread only, unlike `set_stance`.

    Export traces branches and loops with Dynamo.
    """
    return _patched(eval_frame, "_callback_from_stance", lambda _, x: x if is_on else None)


def module_under_torch_compile() -> torch.nn.Module | None:
    """The module that `torch.compile` was given, while this thread is inside a call of it.

    A backend is told only of graphs. After `module.compile()` it is the outermost that is called.
    """
    module = None
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_varnames[:1] != ("self",):
            continue
        if isinstance(owner := frame.f_locals.get("self"), eval_frame.OptimizedModule):
            return owner._orig_mod
        module = owner if isinstance(owner, torch.nn.Module) else module
    return module


def sources_die_with_their_code() -> AbstractContextManager[None]:
    """Frees the generated source of each torch.fx graph along with its code object.

    torch.fx keeps those sources for good, so memory would grow with each model.
    """

    def generate(original: Any, *args: Any, **kwargs: Any) -> Callable[..., Any]:
        forward = original(*args, **kwargs)
        if (name := forward.__code__.co_filename).startswith("<eval_with_key>"):
            weakref.finalize(forward.__code__, forget, name)
        return forward

    def forget(name: str) -> None:
        graph_module._loader.eval_cache.pop(name, None)
        linecache.cache.pop(name, None)

    return _patched(graph_module, "_forward_from_src", generate)


_LOGGERS_OF_FAILURES = (
    "torch._export.non_strict_utils",
    "torch._subclasses.fake_tensor",
    "torch.fx.experimental.symbolic_shapes",
    "torch.fx.experimental.recording",
)


@contextmanager
def failing_quietly() -> Iterator[None]:
    """Silences the graph and the tracebacks that a failing export prints. The error holds both."""
    keeps = _in_this_thread(lambda record: record.levelno < logging.WARNING, lambda record: True)
    names: Any = vars(_trace)
    with ExitStack() as undo:
        for logger in map(logging.getLogger, _LOGGERS_OF_FAILURES):
            logger.addFilter(keeps)
            undo.callback(logger.removeFilter, keeps)
        if "print" not in names:
            names["print"] = _in_this_thread(lambda *_, **__: None, print)
            undo.callback(names.pop, "print")
        yield


@contextmanager
def warnings_ignored(pattern: str = "") -> Iterator[None]:
    """Ignores matching warnings in this thread only, unlike `warnings.catch_warnings`."""
    thread, filters = threading.get_ident(), cast(list[Any], warnings.filters)

    class InThisThread(type):
        def __subclasscheck__(cls, _: type) -> bool:
            return threading.get_ident() == thread

    entry = "ignore", re.compile(pattern), InThisThread("AnyWarning", (Warning,), {}), None, 0
    filters.insert(0, entry)
    try:
        yield
    finally:
        filters[:] = [x for x in filters if x is not entry]
