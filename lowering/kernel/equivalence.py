"""Finds kernels that are equal, so that each is scheduled and compiled once."""

from collections.abc import Hashable

from xdsl.ir import SSAValue

from ...dialects.kernel import KernelOp


def fingerprint(kernel: KernelOp) -> Hashable:
    """A key that is equal for kernels that differ only in which tensors they read and write."""
    inputs = kernel.inputs()
    numbers: dict[SSAValue, int] = {tensor: number for number, tensor in enumerate(inputs)}
    parts: list[Hashable] = [tensor.type for tensor in inputs]
    for op in kernel.walk():
        properties = [x for x in op.properties.items() if x[0] not in ("allocation", "message")]
        operands = [numbers[operand] for operand in op.operands if op is not kernel]
        parts.append((op.name, *operands, *properties, *op.result_types))
        for value in (*op.results, *(x for region in op.regions for x in region.block.args)):
            numbers[value] = len(numbers)
    return tuple(parts)
