// RUN: stepwell-opt %s --split-input-file --cpu x86-64-v3 --remarks -p fuse-bands

// CHECK:      %y = kernel.bands (%sample < 1, %band < 8) -> f32[1, 400, 64]
// CHECK-NEXT:   kernel.map (%n < 1, %i < 101, %c < 64)
// CHECK:          kernel.load %x[0, %i + max(%band * 100 - 1, 0), %k]
// CHECK:        kernel.map (%n < 1, %i < 50, %c < 64)
// CHECK:          kernel.load padded %t[0,
// CHECK:        kernel.index [%band * 3200]
// CHECK:      remark: {{.*}} applied: 2 kernels run in 8 bands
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

// -----
// An image that fits the cache is left whole.
// CHECK-NOT: kernel.bands
graph.func @main(%x: f32[1, 80, 8], %w: f32[64, 8], %v: f32[3, 64]) {
  %t = kernel.map (%n < 1, %i < 80, %c < 64) -> f32 {
    %0 = kernel.contract (%tap < 1, %k < 8) {
      %1 = kernel.load %x[0, %i, %k]
      %2 = kernel.load %w[%c, %k]
      kernel.yield %1, %2
    }
    kernel.yield %0
  }
  %y = kernel.map (%n < 1, %i < 40, %c < 64) -> f32 {
    %0 = kernel.contract (%tap < 3, %k < 1) {
      %1 = kernel.load padded %t[0, %i * 2 + %tap - 1, %c]
      %2 = kernel.load %v[%tap, %c]
      kernel.yield %1, %2
    }
    kernel.yield %0
  }
  graph.return %y
}
