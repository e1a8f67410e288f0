// RUN: stepwell-opt %s --split-input-file --cpu x86-64-v3 --remarks -p lower-to-kernels,fold-views,choose-layouts,use-winograd,fuse-bands,select-schedules,pack-operands,plan-memory,lower-to-loops

// The patches of a block are transformed, multiplied in register tiles, and transformed back.
// CHECK: func.func private @convolution_
// CHECK: %inputs = memref.alloca
// CHECK: %products = memref.alloca
// CHECK: scf.for %point
// CHECK: native.prefetch
// CHECK: math.fma
graph.func @main(%x: f32[1, 32, 26, 26]) {
  %w = graph.weight "w" : f32[32, 32, 3, 3]
  %y = aten.convolution %x, %w, none, stride = [1, 1], padding = [0, 0], dilation = [1, 1], transposed = false, output_padding = [0, 0], groups = 1 : f32[1, 32, 24, 24]
  graph.return %y
}
