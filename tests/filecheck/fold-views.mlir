// RUN: stepwell-opt %s --split-input-file --cpu x86-64-v3 --remarks -p lower-to-kernels,fold-views

// CHECK:      graph.func
// CHECK-NEXT: %y = kernel.map (%i0 < 4, %i1 < 3, %i2 < n) -> f32 {
// CHECK-NEXT:   kernel.load %x[%i2, %i0 + %i1 * 4 + 2]
// CHECK-NEXT:   math.exp
graph.func @main(%x: f32[n, 14]) sizes(n in 1 to 8) {
  %a = aten.slice %x, dim = 1, start = -12 : f32[n, 12]
  %b = aten.view %a, size = [n, 3, 4] : f32[n, 3, 4]
  %c = aten.permute %b, dims = [2, 1, 0] : f32[4, 3, n]
  %y = aten.exp %c : f32[4, 3, n]
  graph.return %y
}

// -----
// Merging heads: folding the permute too would break the product's stride, so it stays.
// CHECK: %tokens = kernel.map
// CHECK: kernel.contract
// CHECK-NEXT: kernel.load %tokens[%i0, div(%k, 4), mod(%k, 4)]
graph.func @main(%heads: f32[3, 5, 4], %w: f32[6, 12]) {
  %tokens = aten.permute %heads, dims = [1, 0, 2] : f32[5, 3, 4]
  %merged = aten.view %tokens, size = [5, 12] : f32[5, 12]
  %y = aten.linear %merged, %w : f32[5, 6]
  graph.return %y
}

// -----
// A padding of nothing is a view.
// CHECK-NOT: padded
// CHECK: kernel.load %x[%i0, %i1]
// CHECK-NOT: kernel.map
graph.func @main(%x: f32[4, 6]) {
  %p = aten.constant_pad_nd %x, pad = [0, 0] : f32[4, 6]
  %y = aten.neg %p : f32[4, 6]
  graph.return %y
}
