// RUN: stepwell-opt %s --split-input-file --cpu x86-64-v3 --remarks -p merge-linears

// CHECK:      %merged = aten.linear %x, %gate.merged_weight, %gate.merged_bias : f32[n, 11]
// CHECK-NEXT: %gate, %up = aten.split_with_sizes %merged, split_sizes = [6, 5], dim = 1
// CHECK-NOT:  = aten.linear
// CHECK-COUNT-2: applied: merged with 1 more on the same input
graph.func @main(%x: f32[n, 4]) sizes(n in 1 to 8) {
  %a = graph.weight "gate.weight" : f32[6, 4]
  %gate = aten.linear %x, %a : f32[n, 6]
  %b = graph.weight "up.weight" : f32[5, 4]
  %bias = graph.weight "up.bias" : f32[5]
  %up = aten.linear %x, %b, %bias : f32[n, 5]
  graph.return %gate, %up
}

// -----
// Heads are stacked, and a layout that differs becomes a view.
// CHECK:      size = [2, 5, 4, 7], dims = [0, 2, 1, 3] : f32[2, 4, 5, 7]
// CHECK-NEXT: aten.split_with_sizes %merged, split_sizes = [3, 1], dim = 1
// CHECK-NEXT: %k = aten.permute %{{.*}}, dims = [0, 1, 3, 2] : f32[2, 1, 7, 5]
graph.func @main(%x: f32[2, 5, 4]) {
  %a = graph.weight "q" : f32[21, 4]
  %b = graph.weight "k" : f32[7, 4]
  %q = aten.gemm_permute %x, %a, transposed = true, size = [2, 5, 3, 7], dims = [0, 2, 1, 3] : f32[2, 3, 5, 7]
  %k = aten.gemm_permute %x, %b, transposed = true, size = [2, 5, 1, 7], dims = [0, 2, 3, 1] : f32[2, 1, 7, 5]
  graph.return %q, %k
}

// -----
// CHECK-COUNT-2: aten.linear %x
// CHECK:         declined: its weight or its bias is not constant
graph.func @main(%x: f32[3, 4], %a: f32[6, 4]) {
  %b = graph.weight "b" : f32[6, 4]
  %y = aten.linear %x, %a : f32[3, 6]
  %z = aten.linear %x, %b : f32[3, 6]
  graph.return %y, %z
}
