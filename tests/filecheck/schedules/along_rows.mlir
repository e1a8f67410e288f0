// RUN: stepwell-opt %s --split-input-file --cpu x86-64-v3 --remarks -p lower-to-kernels,fold-views,choose-layouts,use-winograd,fuse-bands,select-schedules,pack-operands,plan-memory,lower-to-loops

// A task sums one row in vectors, and then across the lanes.
// CHECK: func.func private @reduce_0
// CHECK: scf.for %task
// CHECK: vector.load
// CHECK: vector.reduction <add>
// CHECK: memref.store
graph.func @main(%x: f32[64, 32]) {
  %y = aten.sum %x, dim = [1] : f32[64]
  graph.return %y
}
