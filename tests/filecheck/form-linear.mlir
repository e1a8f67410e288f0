// RUN: stepwell-opt %s --split-input-file --cpu x86-64-v3 --remarks -p form-linear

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
// What export makes of a non-contiguous input, with the weight as an input and the bias first.
// CHECK:      %t = aten.permute %x
// CHECK-NEXT: %p = aten.linear %t, %w, %b : f32[n, 2, 6]
// CHECK-NEXT: graph.return %p
// CHECK:      applied: aten.bmm became aten.linear
// CHECK:      applied: aten.add became the bias of aten.linear
graph.func @main(%x: f32[2, n, 4], %w: f32[6, 4], %b: f32[6]) sizes(n in 1 to 8) {
  %t = aten.permute %x, dims = [1, 0, 2] : f32[n, 2, 4]
  %wt = aten.permute %w, dims = [1, 0] : f32[4, 6]
  %each = aten.expand %wt, size = [n, 4, 6] : f32[n, 4, 6]
  %p = aten.bmm %t, %each : f32[n, 2, 6]
  %y = aten.add %b, %p : f32[n, 2, 6]
  graph.return %y
}

// -----
// CHECK:      %y = aten.linear %x, %w.T, %b.bias :
// CHECK:      aten.linear %x, %w.T_1 :
// CHECK-NEXT: aten.mul %{{.*}}, 2.0
// CHECK-NEXT: graph.return
graph.func @main(%x: f32[3, 4]) {
  %w = graph.weight "w" : f32[4, 6]
  %b = graph.weight "b" : f32[6]
  %y = aten.addmm %b, %x, %w, beta = 0.5 : f32[3, 6]
  %z = aten.addmm %b, %x, %w, beta = 0, alpha = 2.0 : f32[3, 6]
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

// -----
// CHECK:      %y = aten.linear %x, %w.T : f32[6, 6]
// CHECK-NEXT: aten.add %y, %column
// CHECK:      declined: the addend varies by row, so it is no bias
graph.func @main(%x: f32[6, 4], %column: f32[6, 1]) {
  %w = graph.weight "w" : f32[4, 6]
  %y = aten.addmm %column, %x, %w : f32[6, 6]
  graph.return %y
}

// -----
// CHECK: aten.add %p, %b
// CHECK: declined: the addend changes the rank or the dtype, so it is no bias
graph.func @main(%x: f32[3, 4], %w: f32[6, 4], %b: f32[1, 1, 6]) {
  %p = aten.linear %x, %w : f32[3, 6]
  %y = aten.add %p, %b : f32[1, 3, 6]
  graph.return %y
}

// -----
// CHECK: aten.add %p, %b
// CHECK: declined: the product is also used by graph.return
graph.func @main(%x: f32[3, 4], %w: f32[6, 4], %b: f32[6]) {
  %p = aten.linear %x, %w : f32[3, 6]
  %y = aten.add %p, %b : f32[3, 6]
  graph.return %y, %p
}

// -----
// CHECK: aten.bmm
// CHECK: declined: the right factor differs between batches
graph.func @main(%x: f32[2, 3, 4]) {
  %w = graph.weight "w" : f32[2, 4, 6]
  %y = aten.bmm %x, %w : f32[2, 3, 6]
  graph.return %y
}

// -----
// CHECK: aten.mm
// CHECK: declined: the weight is the left factor
graph.func @main(%x: f32[4, 3]) {
  %w = graph.weight "w" : f32[6, 4]
  %h = aten.exp %x : f32[4, 3]
  %y = aten.mm %w, %h : f32[6, 3]
  graph.return %y
}

// -----
// CHECK: aten.addmm
// CHECK: declined: alpha is 0, or a factor is a dynamic size
graph.func @main(%x: f32[3, 4], %w: f32[4, 6], %b: f32[6]) {
  %y = aten.addmm %b, %x, %w, alpha = 0 : f32[3, 6]
  graph.return %y
}

// -----
// CHECK: aten.addmm
// CHECK: declined: its parts would each be rounded to float16
graph.func @main(%x: f16[3, 4], %w: f16[4, 6], %b: f16[6]) {
  %y = aten.addmm %b, %x, %w, alpha = 0.001 : f16[3, 6]
  graph.return %y
}
