// PASSES: fold-batch-norm

// CHECK:      %p = aten.linear %x, %fc.folded_weight, %fc.folded_bias : f32[3, 6]
// CHECK-NEXT: graph.return %p
// CHECK:      applied: folded into fc.weight
graph.func @main(%x: f32[3, 4]) {
  %w = graph.weight "fc.weight" : f32[6, 4]
  %mean = graph.weight "mean" : f32[6]
  %var = graph.weight "var" : f32[6]
  %p = aten.linear %x, %w : f32[3, 6]
  %y, %u, %v = aten._native_batch_norm_legit_no_training %p, none, none, %mean, %var, momentum = 0.1, eps = 1.0e-05 : f32[3, 6], f32[0], f32[0]
  graph.return %y
}

// -----
// The sizes agree, but the axes do not.
// CHECK: batch_norm
// CHECK: declined: it scales axis 1, but the Linear writes the last axis
graph.func @main(%x: f32[3, 6, 4]) {
  %w = graph.weight "fc.weight" : f32[6, 4]
  %mean = graph.weight "mean" : f32[6]
  %var = graph.weight "var" : f32[6]
  %p = aten.linear %x, %w : f32[3, 6, 6]
  %y, %u, %v = aten._native_batch_norm_legit_no_training %p, none, none, %mean, %var, momentum = 0.1, eps = 1.0e-05 : f32[3, 6, 6], f32[0], f32[0]
  graph.return %y
}

// -----
// CHECK: batch_norm
// CHECK: declined: the Linear's result is also used unnormalised
graph.func @main(%x: f32[3, 4]) {
  %w = graph.weight "fc.weight" : f32[6, 4]
  %mean = graph.weight "mean" : f32[6]
  %var = graph.weight "var" : f32[6]
  %p = aten.linear %x, %w : f32[3, 6]
  %y, %u, %v = aten._native_batch_norm_legit_no_training %p, none, none, %mean, %var, momentum = 0.1, eps = 1.0e-05 : f32[3, 6], f32[0], f32[0]
  graph.return %y, %p
}

// -----
// CHECK: batch_norm
// CHECK: declined: a parameter is not constant
graph.func @main(%x: f32[3, 4], %var: f32[6]) {
  %w = graph.weight "fc.weight" : f32[6, 4]
  %mean = graph.weight "mean" : f32[6]
  %p = aten.linear %x, %w : f32[3, 6]
  %y, %u, %v = aten._native_batch_norm_legit_no_training %p, none, none, %mean, %var, momentum = 0.1, eps = 1.0e-05 : f32[3, 6], f32[0], f32[0]
  graph.return %y
}

// -----
// CHECK: batch_norm
// CHECK: declined: the folded weights would not be finite
graph.func @main(%x: f32[3, 4]) {
  %w = graph.weight "fc.weight" : f32[6, 4]
  %mean = graph.weight "mean" : f32[6]
  %var = graph.weight "var" : f32[6]
  %p = aten.linear %x, %w : f32[3, 6]
  %y, %u, %v = aten._native_batch_norm_legit_no_training %p, none, none, %mean, %var, momentum = 0.1, eps = -9.0 : f32[3, 6], f32[0], f32[0]
  graph.return %y
}
