// RUN: stepwell-opt %s --split-input-file --cpu x86-64-v3 --remarks -p lower-to-kernels,fold-views,choose-layouts,use-winograd,fuse-bands,select-schedules,pack-operands,plan-memory,lower-to-loops

// Each map of a band is a function with its own schedule, which idle threads can join.
// CHECK: native.parallel @bands_
// CHECK: func.func private @bands_
// CHECK: %band = memref.alloca
// CHECK: native.parallel @bands_{{[0-9]+}}.convolution_0
// CHECK: native.parallel @bands_{{[0-9]+}}.depthwise_1
graph.func @main(%x: f32[1, 800, 8], %w: f32[64, 8], %v: f32[3, 64]) {
  %t = kernel.map (%n < 1, %i < 800, %c < 64) -> f32 {
    %0 = kernel.contract (%tap < 1, %k < 8) {
      %1 = kernel.load %x[0, %i, %k]
      %2 = kernel.load %w[%c, %k]
      kernel.yield %1, %2
    }
    kernel.yield %0
  }
  %y = kernel.map (%n < 1, %i < 400, %c < 64) -> f32 {
    %0 = kernel.contract (%tap < 3, %k < 1) {
      %1 = kernel.load padded %t[0, %i * 2 + %tap - 1, %c]
      %2 = kernel.load %v[%tap, %c]
      kernel.yield %1, %2
    }
    kernel.yield %0
  }
  graph.return %y
}
