// RUN: stepwell-opt %s --cpu x86-64-v3 -p lower-to-kernels,fold-views,quantise-to-int8,select-schedules,pack-operands,plan-memory,lower-to-loops

// A group is rotated by shuffles, and then stored as bytes, with its scale and its offset.
// CHECK: func.func private @quantise_0
// CHECK: vector.shuffle
// CHECK: vector.reduction <maxsi>
// CHECK: arith.trunci {{.*}} : vector<16xi8>
// CHECK: vector.reduction <add>
// CHECK-COUNT-2: memref.store
graph.func @main(%x: f32[4, 64]) {
  %w = graph.weight "w" : f32[48, 64]
  %y = aten.linear %x, %w : f32[4, 48]
  graph.return %y
}
