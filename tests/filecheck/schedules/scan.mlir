// RUN: stepwell-opt %s --split-input-file --cpu x86-64-v3 --remarks -p lower-to-kernels,fold-views,choose-layouts,use-winograd,fuse-bands,select-schedules,pack-operands,plan-memory,lower-to-loops

// A task carries the running sum of one row.
// CHECK: func.func private @scan_0
// CHECK: scf.for %task
// CHECK: scf.for %k = {{.*}} iter_args
// CHECK: arith.addf
// CHECK: memref.store
graph.func @main(%x: f32[4, 9]) {
  %y = aten.cumsum %x, dim = 1 : f32[4, 9]
  graph.return %y
}
