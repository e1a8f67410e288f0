// RUN: stepwell-opt %s --split-input-file --cpu x86-64-v3 --remarks -p decompose-softmax

// CHECK:      %max = aten.amax %x, dim = [1], keepdim = true : f32[n, 1]
// CHECK-NEXT: %shifted = aten.sub %x, %max
// CHECK-NEXT: %exp = aten.exp %shifted
// CHECK-NEXT: %total = aten.sum %exp, dim = [1], keepdim = true : f32[n, 1]
// CHECK-NEXT: %scale = aten.reciprocal %total
// CHECK-NEXT: %y = aten.mul %exp, %scale : f32[n, 5]
graph.func @main(%x: f32[n, 5]) sizes(n in 1 to 8) {
  %y = aten._softmax %x, dim = -1 : f32[n, 5]
  graph.return %y
}

// -----
// CHECK:      %total = aten.sum %exp, dim = [0], keepdim = true : f32[1, 5]
// CHECK-NEXT: %log = aten.log %total
// CHECK-NEXT: %y = aten.sub %shifted, %log
graph.func @main(%x: f32[3, 5]) {
  %y = aten._log_softmax %x, dim = 0 : f32[3, 5]
  graph.return %y
}

// -----
// Halves are rounded once, at the end.
// CHECK: %wide = aten._to_copy %x : f32[5]
// CHECK: aten.mul %exp, %scale : f32[5]
// CHECK: %y = aten._to_copy %{{.*}} : bf16[5]
graph.func @main(%x: bf16[5]) {
  %y = aten._softmax %x, dim = 0 : bf16[5]
  graph.return %y
}

// -----
// CHECK: aten._softmax
graph.func @main(%x: f32[n - 1]) sizes(n in 1 to 8) {
  %y = aten._softmax %x, dim = 0 : f32[n - 1]
  graph.return %y
}
