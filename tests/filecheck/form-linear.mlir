// PASSES: form-linear

// CHECK:      graph.weight "b"
// CHECK-NEXT: %p = aten.linear %x, %w, %b : f32[batch, seq, 6]
// CHECK-NEXT: graph.return %p
// CHECK:      applied: aten.addmm became aten.linear
graph.func @main(%x: f32[batch, seq, 4]) sizes(batch in 1 to 8, seq in 1 to inf) {
  %w = graph.weight "w" : f32[6, 4]
  %b = graph.weight "b" : f32[6]
  %rows = aten.view %x, size = [batch * seq, 4] : f32[batch * seq, 4]
  %t = aten.permute %w, dims = [1, 0] : f32[4, 6]
  %p = aten.addmm %b, %rows, %t : f32[batch * seq, 6]
  %y = aten.view %p, size = [batch, seq, 6] : f32[batch, seq, 6]
  graph.return %y
}

// -----
// A weight that is stored untransposed, and no bias.
// CHECK:      %w.T = graph.weight "w.T" : f32[6, 4]
// CHECK-NEXT: %y = aten.linear %x, %w.T : f32[3, 6]
graph.func @main(%x: f32[3, 4]) {
  %w = graph.weight "w" : f32[4, 6]
  %y = aten.mm %x, %w : f32[3, 6]
  graph.return %y
}

// -----
// CHECK-NOT: aten.linear
// CHECK:     declined: the addend is not one value for each column
// CHECK:     declined: alpha or beta is not 1
graph.func @main(%x: f32[6, 4], %column: f32[6, 1], %b: f32[6]) {
  %w = graph.weight "w" : f32[4, 6]
  %y = aten.addmm %column, %x, %w : f32[6, 6]
  %z = aten.addmm %b, %x, %w, alpha = 2.0 : f32[6, 6]
  graph.return %y, %z
}

// -----
// Views that regroup the last axis are not absorbed.
// CHECK: aten.linear %rows, %w : f32[4, 6]
graph.func @main(%x: f32[2, 8], %w: f32[6, 4]) {
  %rows = aten.view %x, size = [4, 4] : f32[4, 4]
  %t = aten.permute %w, dims = [1, 0] : f32[4, 6]
  %p = aten.mm %rows, %t : f32[4, 6]
  %y = aten.view %p, size = [2, 12] : f32[2, 12]
  graph.return %y
}
