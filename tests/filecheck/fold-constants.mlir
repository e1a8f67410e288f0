// RUN: stepwell-opt %s --split-input-file --remarks -p lower-to-kernels,fold-constants

// CHECK:      %table.folded = graph.weight "table.folded" : f32[9, 6]
// CHECK-NEXT: %y = kernel.map
// CHECK-NOT:  kernel.contract
// CHECK:      applied: {{.*}}f32[9, 6] is a constant
graph.func @main(%x: f32[9, 6]) {
  %table = graph.weight "table" : f32[9, 4]
  %w = graph.weight "w" : f32[6, 4]
  %keys = aten.linear %table, %w : f32[9, 6]
  %y = aten.add %x, %keys : f32[9, 6]
  graph.return %y
}

// -----

// A view of a weight costs nothing, and nor does a range.
// CHECK-NOT: folded
// CHECK:     graph.return
graph.func @main(%x: f32[4, 6]) {
  %w = graph.weight "w" : f32[6, 4]
  %t = aten.permute %w, dims = [1, 0] : f32[4, 6]
  %steps = aten.arange start = 0, end = 6 : i64[6]
  %y = aten.add %x, %t : f32[4, 6]
  %z = aten.add %y, %steps : f32[4, 6]
  graph.return %z
}

// -----

// A product of low rank stays one, and only its factor is folded.
// CHECK: graph.weight "a.folded" : f32[4000, 2]
// CHECK: kernel.contract
// CHECK: declined: {{.*}}f32[4000, 4000] would make the weights too large
graph.func @main(%x: f32[4000, 4000]) {
  %a = graph.weight "a" : f32[4000, 2]
  %b = graph.weight "b" : f32[4000, 2]
  %t = aten.tanh %a : f32[4000, 2]
  %p = aten.linear %t, %b : f32[4000, 4000]
  %y = aten.add %x, %p : f32[4000, 4000]
  graph.return %y
}

// -----

// CHECK-NOT: folded
// CHECK:     math.tanh
graph.func @main(%x: f32[n, 4]) sizes(n in 1 to 9) {
  %w = graph.weight "w" : f32[9, 4]
  %part = aten.slice %w, dim = 0, start = 0, end = n : f32[n, 4]
  %t = aten.tanh %part : f32[n, 4]
  %y = aten.add %x, %t : f32[n, 4]
  graph.return %y
}
