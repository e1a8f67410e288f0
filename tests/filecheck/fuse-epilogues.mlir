// RUN: stepwell-opt %s --split-input-file --cpu x86-64-v3 --remarks -p lower-to-kernels,fold-views,fuse-elementwise,fuse-epilogues

// Bias, activation, residual and a permutation, all in the product's kernel.
// CHECK:      graph.func
// CHECK-NEXT: %y = kernel.map (%i0 < 2, %i1 < 5, %i2 < 3) -> f32 {
// CHECK-NEXT:   kernel.contract
// CHECK:        kernel.load %b[%i0 * 3 + %i2]
// CHECK:        math.tanh
// CHECK:        kernel.load %residual[%i1, %i0 * 3 + %i2]
// CHECK-NOT:  kernel.map
graph.func @main(%x: f32[5, 4], %w: f32[6, 4], %b: f32[6], %residual: f32[5, 6]) {
  %p = aten.linear %x, %w, %b : f32[5, 6]
  %a = aten.tanh %p : f32[5, 6]
  %s = aten.add %a, %residual : f32[5, 6]
  %v = aten.view %s, size = [5, 2, 3] : f32[5, 2, 3]
  %y = aten.permute %v, dims = [1, 0, 2] : f32[2, 5, 3]
  graph.return %y
}

// -----
// A product that is also returned is not computed twice.
// CHECK:     kernel.contract
// CHECK-NOT: kernel.contract
// CHECK:     kernel.load %p[
graph.func @main(%x: f32[5, 4], %w: f32[6, 4]) {
  %p = aten.linear %x, %w : f32[5, 6]
  %y = aten.tanh %p : f32[5, 6]
  graph.return %y, %p
}

// -----
// One axis over both rows and columns would leave no tile.
// CHECK: %p = kernel.map (%i0 < 5, %i1 < 6)
// CHECK: kernel.load %p[div(%i, 6), mod(%i, 6)]
graph.func @main(%x: f32[5, 4], %w: f32[6, 4]) {
  %p = aten.linear %x, %w : f32[5, 6]
  %y = aten.view %p, size = [30] : f32[30]
  graph.return %y
}
