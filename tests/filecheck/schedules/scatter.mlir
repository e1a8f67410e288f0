// RUN: stepwell-opt %s --split-input-file --cpu x86-64-v3 --remarks -p lower-to-kernels,fold-views,choose-layouts,use-winograd,fuse-bands,select-schedules,pack-operands,plan-memory,lower-to-loops

// Any two of these updates may meet, so they are one task, however many they are.
// CHECK: func.call @scatter_{{[0-9]+}}(%c0, %c1,
// CHECK: func.func private @scatter_
// CHECK: memref.store
graph.func @main(%x: f32[4], %i: i64[100000]) {
  %y = aten.scatter %x, %i, dim = 0, value = 1 : f32[4]
  graph.return %y
}

// -----
// Each task lists the updates to its own rows, and adds them in vectors.
// CHECK: native.parallel @scatter_
// CHECK: func.func private @scatter_
// CHECK: %owned = memref.alloca
// CHECK: scf.for %update
// CHECK: arith.addf {{.*}} vector<32xf32>
// CHECK: vector.store
graph.func @main(%x: f32[100, 64], %i: i64[5000], %v: f32[5000, 64]) {
  %y = aten.index_put %x, [%i], %v, accumulate = true : f32[100, 64]
  graph.return %y
}
