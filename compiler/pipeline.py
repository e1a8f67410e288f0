"""The whole compiler. Before it comes frontend/, and after it, lowering/to_llvm/translation.py."""

from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.transforms.common_subexpression_elimination import CommonSubexpressionElimination

from ..lowering.compilation import Compilation
from ..lowering.kernel.bands.fusion import FuseBands
from ..lowering.kernel.fusion.attention import FuseAttention
from ..lowering.kernel.fusion.elementwise import FuseElementwise
from ..lowering.kernel.fusion.epilogues import FuseEpilogues
from ..lowering.kernel.fusion.rows import FuseRows
from ..lowering.kernel.fusion.views import FoldViews
from ..lowering.kernel.layout.channels_last import ChooseLayouts
from ..lowering.kernel.layout.concatenation import WriteInPlace
from ..lowering.kernel.layout.padding import FoldPadding
from ..lowering.kernel.memory.planning import PlanMemory
from ..lowering.kernel.pack_operands import PackOperands
from ..lowering.kernel.quantised.fusion import FuseDequantise
from ..lowering.kernel.rows.hoist_slices import HoistSlices
from ..lowering.kernel.rows.skip_padding import SkipPadding
from ..lowering.kernel.select_schedules import SelectSchedules
from ..lowering.kernel.updates import UpdateInPlace
from ..lowering.kernel.winograd.choice import UseWinograd
from ..lowering.to_kernel.lower import LowerToKernels
from ..lowering.to_loops.lower import LowerToLoops
from ..lowering.to_loops.math.expansion import ExpandMath
from .precision.attention import RoundAttention
from .precision.passes import QuantiseToInt4, QuantiseToInt8, RoundToBf16
from .rewrites.decompose_softmax import DecomposeSoftmax
from .rewrites.fold_batch_norm import FoldBatchNorm
from .rewrites.fold_constants import FoldConstants
from .rewrites.form_linear import FormLinear
from .rewrites.fuse_gemm_permute import FuseGemmPermute
from .rewrites.merge_linears import MergeLinears
from .rewrites.remove_aliases import RemoveAliases


@dataclass(frozen=True)
class Step:
    run: ModulePass
    summary: str
    optional: bool = True
    verified: bool = False
    """Whether its input is always verified. Verifying takes longer than most passes."""
    precisions: tuple[str, ...] = ()
    """The precisions that it runs for, unless it runs for all."""
    makes_loops: bool = False
    """Whether its result is on level 3, whose text is rebuilt only if somebody reads it."""

    @property
    def name(self) -> str:
        return self.run.name

    def apply(self, compilation: Compilation, module: ModuleOp) -> None:
        self.run.apply(compilation, module)


PIPELINE = (
    # Level 1, aten: PyTorch's operators
    Step(RemoveAliases(), "drop aliases, needless copies and identity views"),
    Step(FormLinear(), "permute + addmm -> linear"),
    Step(FoldBatchNorm(), "fold BatchNorms and constant scales into the weights"),
    Step(FuseGemmPermute(), "product + view + permute -> gemm_permute"),
    Step(CommonSubexpressionElimination(), "compute equal values once"),
    Step(MergeLinears(), "Linears on one input -> one product"),
    Step(DecomposeSoftmax(), "softmax -> max, sub, exp, sum, reciprocal, mul"),
    # Level 2, kernel: a formula for each tensor
    Step(LowerToKernels(), "replace each operator by its formula", optional=False, verified=True),
    Step(FoldConstants(), "compute now what depends only on weights and fixed sizes"),
    Step(FoldViews(), "turn views into the indices of their readers"),
    Step(ChooseLayouts(), "keep the channels last from one convolution to the next"),
    Step(FuseDequantise(), "multiply and look up quantised weights as they are stored"),
    Step(FuseElementwise(), "join chains of element-wise kernels"),
    Step(FuseEpilogues(), "move what follows a product into it"),
    Step(FuseRows(), "join reductions with their users"),
    Step(FuseAttention(), "product + softmax + product -> attention, with its mask"),
    Step(UpdateInPlace(), "write only the part of a cache that changes"),
    Step(HoistSlices(), "compute only the position that is read, as in a last layer"),
    Step(SkipPadding(), "compute only the tokens that can reach an output, packed together"),
    Step(FoldPadding(), "let convolutions pad without a copy"),
    Step(RoundAttention(), "let attention multiply bfloat16", precisions=("bf16", "int8", "int4")),
    Step(RoundToBf16(), "store large weights as bfloat16", False, precisions=("bf16",)),
    Step(QuantiseToInt4(), "store large weights in four bits", False, precisions=("int4",)),
    Step(QuantiseToInt8(), "store large weights as bytes", False, precisions=("int8", "int4")),
    Step(UseWinograd(), "3x3 convolutions -> Winograd's, where that pays"),
    Step(WriteInPlace(), "compute the parts of a concatenation where they belong"),
    Step(FuseBands(), "run chains of kernels on large images band by band"),
    Step(
        SelectSchedules(),
        "choose each kernel's loops, microkernel, tiles and tasks",
        optional=False,
    ),
    Step(PackOperands(), "lay weights out in panels", optional=False),
    Step(
        PlanMemory(),
        "place each tensor in the arena, an output or what it overwrites",
        optional=False,
        verified=True,
    ),
    # Level 3, loops: func, scf, arith, math, vector, memref
    Step(
        LowerToLoops(),
        "emit each kernel's loops as its schedule says",
        optional=False,
        verified=True,
        makes_loops=True,
    ),
    Step(
        ExpandMath(),
        "elementary functions and half conversions -> arithmetic",
        optional=False,
        makes_loops=True,
    ),
)
PRECISIONS = "f32", "bf16", "int8", "int4"
STAGE_NAMES = ["import", *(step.name for step in PIPELINE)]
