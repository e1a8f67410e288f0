// RUN: stepwell-opt %s --split-input-file --cpu x86-64-v3 --remarks -p lower-to-kernels,fold-views,choose-layouts,use-winograd,fuse-bands,select-schedules,pack-operands,plan-memory,lower-to-loops

// Updates at positions from data are one task, however many they are.
// CHECK: func.call @scatter_{{[0-9]+}}(%c0, %c1,
// CHECK: func.func private @scatter_
// CHECK: memref.store
graph.func @main(%x: f32[4], %i: i64[100000]) {
  %y = aten.scatter %x, %i, dim = 0, value = 1 : f32[4]
  graph.return %y
}
