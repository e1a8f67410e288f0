// RUN: stepwell-opt %s --split-input-file --cpu x86-64-v3 --remarks -p fuse-gemm-permute

// A key: two permutes, an odd head size, a bias and an activation, at dynamic sizes.
// CHECK:      graph.func
// CHECK-NEXT: %p = aten.gemm_permute %x, %w, %b, transposed = true, activation = ["gelu", "tanh"], size = [batch, seq, 3, 7], dims = [0, 2, 3, 1] : f32[batch, 3, 7, seq]
// CHECK-NEXT: graph.return %p
// CHECK:      applied: aten.linear stores its result permuted by (0, 2, 3, 1)
graph.func @main(%x: f32[batch, seq, 4], %w: f32[21, 4], %b: f32[21]) sizes(batch in 1 to 8, seq in 1 to inf) {
  %p = aten.linear %x, %w, %b : f32[batch, seq, 21]
  %a = aten.gelu %p, approximate = "tanh" : f32[batch, seq, 21]
  %v = aten.view %a, size = [batch, seq, 3, 7] : f32[batch, seq, 3, 7]
  %t = aten.permute %v, dims = [0, 2, 1, 3] : f32[batch, 3, seq, 7]
  %y = aten.permute %t, dims = [0, 1, 3, 2] : f32[batch, 3, 7, seq]
  graph.return %y
}

// -----
// The merge of heads.
// CHECK: aten.gemm_permute %weights, %values, size = [2, 3, 5, 7], dims = [0, 2, 1, 3]
graph.func @main(%weights: f32[6, 5, 5], %values: f32[6, 5, 7]) {
  %p = aten.bmm %weights, %values : f32[6, 5, 7]
  %v = aten.view %p, size = [2, 3, 5, 7] : f32[2, 3, 5, 7]
  %y = aten.permute %v, dims = [0, 2, 1, 3] : f32[2, 5, 3, 7]
  graph.return %y
}

// -----
// One product, split before its parts are permuted.
// CHECK: %w.part = graph.weight "w.part" : f32[6, 4]
// CHECK: %w.part.2 = graph.weight "w.part.2" : f32[6, 4]
// CHECK: aten.gemm_permute %x, %w.part,
// CHECK: aten.gemm_permute %x, %w.part.2,
graph.func @main(%x: f32[5, 4]) {
  %w = graph.weight "w" : f32[12, 4]
  %p = aten.linear %x, %w : f32[5, 12]
  %a, %b = aten.split_with_sizes %p, split_sizes = [6, 6], dim = 1 : f32[5, 6], f32[5, 6]
  %v = aten.view %a, size = [5, 2, 3] : f32[5, 2, 3]
  %q = aten.permute %v, dims = [1, 0, 2] : f32[2, 5, 3]
  %k = aten.permute %b, dims = [1, 0] : f32[6, 5]
  graph.return %q, %k
}

// -----
// CHECK: aten.permute %v
// CHECK: declined: an intermediate is also used by graph.return
graph.func @main(%x: f32[5, 4], %w: f32[6, 4]) {
  %p = aten.linear %x, %w : f32[5, 6]
  %v = aten.view %p, size = [5, 2, 3] : f32[5, 2, 3]
  %y = aten.permute %v, dims = [1, 0, 2] : f32[2, 5, 3]
  graph.return %y, %p
}

// -----
// CHECK: aten.split_with_sizes %p
// CHECK: declined: the product is also used by graph.return
graph.func @main(%x: f32[5, 4], %w: f32[6, 4]) {
  %p = aten.linear %x, %w : f32[5, 6]
  %a, %b = aten.split_with_sizes %p, split_sizes = [3, 3], dim = 1 : f32[5, 3], f32[5, 3]
  %q = aten.permute %a, dims = [1, 0] : f32[3, 5]
  %k = aten.permute %b, dims = [1, 0] : f32[3, 5]
  graph.return %q, %k, %p
}

// -----
// CHECK: aten.permute %v
// CHECK: declined: the reshape mixes the product's rows with another axis
graph.func @main(%x: f32[4, 4], %w: f32[6, 4]) {
  %p = aten.linear %x, %w : f32[4, 6]
  %v = aten.view %p, size = [3, 8] : f32[3, 8]
  %y = aten.permute %v, dims = [1, 0] : f32[8, 3]
  graph.return %y
}

// -----
// CHECK: aten.permute %p
// CHECK: declined: the product is scaled by alpha or beta
graph.func @main(%x: f32[5, 4], %w: f32[4, 6], %b: f32[6]) {
  %p = aten.addmm %b, %x, %w, beta = 2 : f32[5, 6]
  %y = aten.permute %p, dims = [1, 0] : f32[6, 5]
  graph.return %y
}
