// RUN: stepwell-opt %s --split-input-file --cpu x86-64-v3 --remarks -p fold-batch-norm

// CHECK:      %p = aten.linear %x, %fc.folded_weight, %fc.folded_bias : f32[3, 6]
// CHECK-NEXT: graph.return %p
// CHECK:      applied: folded BatchNorm into fc
graph.func @main(%x: f32[3, 4]) {
  %w = graph.weight "fc.weight" : f32[6, 4]
  %mean = graph.weight "mean" : f32[6]
  %var = graph.weight "var" : f32[6]
  %p = aten.linear %x, %w : f32[3, 6]
  %y, %u, %v = aten._native_batch_norm_legit_no_training %p, none, none, %mean, %var, momentum = 0.1, eps = 1.0e-05 : f32[3, 6], f32[0], f32[0]
  graph.return %y
}

// -----
// A grouped, transposed convolution, with constants before and after the norm.
// CHECK:      %p = aten.convolution %x, %conv.folded_weight, %conv.folded_bias,
// CHECK-NEXT: graph.return %p
// CHECK:      applied: folded aten.div into conv
// CHECK:      applied: folded BatchNorm into conv
// CHECK:      applied: folded aten.sub into conv
graph.func @main(%x: bf16[2, 4, 5]) {
  %w = graph.weight "conv.weight" : bf16[4, 3, 1]
  %c = graph.weight "c" : bf16[6, 1]
  %mean = graph.weight "mean" : f32[6]
  %var = graph.weight "var" : f32[6]
  %p = aten.convolution %x, %w, none, stride = [1], padding = [0], dilation = [1], transposed = true, output_padding = [0], groups = 2 : bf16[2, 6, 5]
  %q = aten.div %p, %c : bf16[2, 6, 5]
  %y, %u, %v = aten._native_batch_norm_legit_no_training %q, none, none, %mean, %var, momentum = 0.1, eps = 1.0e-05 : bf16[2, 6, 5], bf16[0], bf16[0]
  %z = aten.sub 1, %y : bf16[2, 6, 5]
  graph.return %z
}

// -----
// A transpose between makes the axes coincide.
// CHECK:      aten.linear %x, %w.folded_weight, %w.folded_bias
// CHECK-NEXT: %t = aten.permute
// CHECK-NEXT: graph.return %t
graph.func @main(%x: f32[2, n, 4]) sizes(n in 1 to 8) {
  %w = graph.weight "w" : f32[6, 4]
  %mean = graph.weight "mean" : f32[6]
  %var = graph.weight "var" : f32[6]
  %p = aten.linear %x, %w : f32[2, n, 6]
  %t = aten.permute %p, dims = [0, 2, 1] : f32[2, 6, n]
  %y, %u, %v = aten._native_batch_norm_legit_no_training %t, none, none, %mean, %var, momentum = 0.1, eps = 1.0e-05 : f32[2, 6, n], f32[0], f32[0]
  graph.return %y
}

// -----
// Before a Linear.
// CHECK-NOT: batch_norm
// CHECK:     %p = aten.linear %x, %w.folded_weight, %w.folded_bias
graph.func @main(%x: f32[3, 6]) {
  %w = graph.weight "w" : f32[4, 6]
  %mean = graph.weight "mean" : f32[6]
  %var = graph.weight "var" : f32[6]
  %y, %u, %v = aten._native_batch_norm_legit_no_training %x, none, none, %mean, %var, momentum = 0.1, eps = 1.0e-05 : f32[3, 6], f32[0], f32[0]
  %p = aten.linear %y, %w : f32[3, 4]
  graph.return %p
}

// -----
// The sizes agree, but the axes do not.
// CHECK: aten.linear %x, %w :
// CHECK: %var.scale = graph.weight "var.scale" : f32[6, 1]
// CHECK: aten.mul %p, %var.scale
// CHECK: aten.add %scale, %var.shift
// CHECK: declined: {{BatchNorm|aten.[a-z]+}} stays, since it scales axis 1, which is not the product's channel axis
// CHECK: applied: BatchNorm became a scale and a shift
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
// CHECK: declined: BatchNorm stays, since the product is also used by graph.return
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
// CHECK: declined: {{BatchNorm|aten.[a-z]+}} stays, since a parameter is not constant
graph.func @main(%x: f32[3, 4], %var: f32[6]) {
  %w = graph.weight "fc.weight" : f32[6, 4]
  %mean = graph.weight "mean" : f32[6]
  %p = aten.linear %x, %w : f32[3, 6]
  %y, %u, %v = aten._native_batch_norm_legit_no_training %p, none, none, %mean, %var, momentum = 0.1, eps = 1.0e-05 : f32[3, 6], f32[0], f32[0]
  graph.return %y
}

// -----
// CHECK: batch_norm
// CHECK: declined: {{BatchNorm|aten.[a-z]+}} stays, since the folded weights would not be finite
graph.func @main(%x: f32[3, 4]) {
  %w = graph.weight "fc.weight" : f32[6, 4]
  %mean = graph.weight "mean" : f32[6]
  %var = graph.weight "var" : f32[6]
  %p = aten.linear %x, %w : f32[3, 6]
  %y, %u, %v = aten._native_batch_norm_legit_no_training %p, none, none, %mean, %var, momentum = 0.1, eps = -9.0 : f32[3, 6], f32[0], f32[0]
  graph.return %y
}

// -----
// CHECK: batch_norm
// CHECK: declined: {{BatchNorm|aten.[a-z]+}} stays, since a parameter of the product is not constant
graph.func @main(%x: f32[3, 4], %w: f32[6, 4]) {
  %mean = graph.weight "mean" : f32[6]
  %var = graph.weight "var" : f32[6]
  %p = aten.linear %x, %w : f32[3, 6]
  %y, %u, %v = aten._native_batch_norm_legit_no_training %p, none, none, %mean, %var, momentum = 0.1, eps = 1.0e-05 : f32[3, 6], f32[0], f32[0]
  graph.return %y
}

// -----
// CHECK: batch_norm
// CHECK: declined: {{BatchNorm|aten.[a-z]+}} stays, since it has no running statistics
graph.func @main(%x: f32[3, 4]) {
  %w = graph.weight "w" : f32[6, 4]
  %p = aten.linear %x, %w : f32[3, 6]
  %y, %u, %v = aten._native_batch_norm_legit %p, none, none, training = true, momentum = 0.1, eps = 1.0e-05 : f32[3, 6], f32[6], f32[6]
  graph.return %y
}

// -----
// CHECK: aten.mul %p, %c
// CHECK: declined: {{BatchNorm|aten.[a-z]+}} stays, since it varies along what is not the product's channel axis
graph.func @main(%x: f32[6, 4]) {
  %w = graph.weight "w" : f32[6, 4]
  %c = graph.weight "c" : f32[6, 1]
  %p = aten.linear %x, %w : f32[6, 6]
  %y = aten.mul %p, %c : f32[6, 6]
  graph.return %y
}

// -----
// CHECK: aten.mul %p, %c
// CHECK: declined: {{BatchNorm|aten.[a-z]+}} stays, since it changes the shape or the dtype
graph.func @main(%x: f32[3, 4]) {
  %w = graph.weight "w" : f32[6, 4]
  %c = graph.weight "c" : f64[6]
  %p = aten.linear %x, %w : f32[3, 6]
  %y = aten.mul %p, %c : f64[3, 6]
  graph.return %y
}

// -----
// CHECK: aten.mul %p
// CHECK: declined: {{BatchNorm|aten.[a-z]+}} stays, since the folded weights would underflow in float16
graph.func @main(%x: f16[3, 4]) {
  %w = graph.weight "w" : f16[6, 4]
  %p = aten.linear %x, %w : f16[3, 6]
  %y = aten.mul %p, 1.0e-06 : f16[3, 6]
  graph.return %y
}

// -----
// CHECK: batch_norm
// CHECK: declined: BatchNorm stays, since its result is also used by graph.return
graph.func @main(%x: f32[3, 6]) {
  %w = graph.weight "w" : f32[4, 6]
  %mean = graph.weight "mean" : f32[6]
  %var = graph.weight "var" : f32[6]
  %y, %u, %v = aten._native_batch_norm_legit_no_training %x, none, none, %mean, %var, momentum = 0.1, eps = 1.0e-05 : f32[3, 6], f32[0], f32[0]
  %p = aten.linear %y, %w : f32[3, 4]
  graph.return %p, %y
}

// -----
// CHECK: batch_norm
// CHECK: declined: {{BatchNorm|aten.[a-z]+}} stays, since its mean is so large that the Linear's sums would cancel
graph.func @main(%x: f32[3, 6]) {
  %w = graph.weight "w" : f32[4, 6]
  %mean = graph.weight "mean" : f32[6]
  %var = graph.weight "var" : f32[6]
  %large = aten.mul %mean, 100 : f32[6]
  %y, %u, %v = aten._native_batch_norm_legit_no_training %x, none, none, %large, %var, momentum = 0.1, eps = 1.0e-05 : f32[3, 6], f32[0], f32[0]
  %p = aten.linear %y, %w : f32[3, 4]
  graph.return %p
}

// -----
// CHECK: aten.mul %p, 3
// CHECK: declined: {{BatchNorm|aten.[a-z]+}} stays, since the product is of integers
graph.func @main(%x: i64[3, 4]) {
  %w = graph.weight "w" : i64[6, 4]
  %p = aten.linear %x, %w : i64[3, 6]
  %y = aten.mul %p, 3 : i64[3, 6]
  graph.return %y
}
