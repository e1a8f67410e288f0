// RUN: stepwell-opt %s --cpu x86-64-v3 --remarks -p lower-to-kernels,fold-views,round-attention

// AVX2 would widen bfloat16 before it multiplies.
// CHECK: kernel.attention safe (%key < 300)
// CHECK: round-attention declined: attention keeps its dtype: x86-64-v3 has no faster dot product
graph.func @main(%q: f32[1, 2, 64, 16], %k: f32[1, 2, 300, 16], %v: f32[1, 2, 300, 16]) {
  %y = aten.scaled_dot_product_attention %q, %k, %v : f32[1, 2, 64, 16]
  graph.return %y
}
