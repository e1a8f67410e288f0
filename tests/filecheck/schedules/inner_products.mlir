// RUN: stepwell-opt %s --split-input-file --cpu x86-64-v3 --remarks -p lower-to-kernels,fold-views,select-schedules,pack-operands,plan-memory,lower-to-loops

// Four rows times three columns, with vectors along the 64 features. Then the lanes are added up.
// CHECK: func.func private @matmul_
// CHECK: scf.for %tile
// CHECK-COUNT-12: math.fma {{.*}} : vector<8xf32>
// CHECK-NOT: math.fma
// CHECK: vector.shuffle
// CHECK: scf.for %column
graph.func @main(%x: f32[100, 64]) {
  %w = graph.weight "w" : f32[3, 64]
  %y = aten.linear %x, %w : f32[100, 3]
  graph.return %y
}
