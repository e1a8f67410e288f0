"""From `aten` ops to machine code: kernels, fusion, memory, schedules and LLVM."""
