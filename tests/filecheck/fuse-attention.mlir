// RUN: stepwell-opt %s --split-input-file --cpu x86-64-v3 --remarks -p decompose-softmax,lower-to-kernels,fold-views,fuse-elementwise,fuse-epilogues,fuse-rows,fuse-attention

// Whatever lies between the first product and the softmax becomes the score.
// CHECK:      graph.func
// CHECK-NEXT: %y = kernel.map (%i0 < n, %i1 < 6) -> f32 {
// CHECK-NEXT:   kernel.attention (%k < n)
// CHECK-NEXT:     kernel.contract (%k_1 < 8)
// CHECK:          math.tanh
// CHECK:          kernel.load %v[%k, %i1]
// CHECK-NOT:  kernel.map
// CHECK:      fuse-attention applied
graph.func @main(%q: f32[n, 8], %keys: f32[8, n], %v: f32[n, 6]) sizes(n in 1 to 99) {
  %products = aten.mm %q, %keys : f32[n, n]
  %scores = aten.tanh %products : f32[n, n]
  %weights = aten._softmax %scores, dim = 1 : f32[n, n]
  %y = aten.mm %weights, %v : f32[n, 6]
  graph.return %y
}

// -----
// CHECK-NOT: kernel.attention
// CHECK:     fuse-attention declined: the scores or the weights are also used by
graph.func @main(%q: f32[5, 8], %keys: f32[8, 5], %v: f32[5, 6]) {
  %scores = aten.mm %q, %keys : f32[5, 5]
  %weights = aten._softmax %scores, dim = 1 : f32[5, 5]
  %y = aten.mm %weights, %v : f32[5, 6]
  graph.return %y, %weights
}
