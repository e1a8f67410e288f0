// RUN: stepwell-opt %s --split-input-file --cpu x86-64-v3 --remarks -p lower-to-kernels,fold-views,choose-layouts,use-winograd,fuse-bands,select-schedules,pack-operands,plan-memory,lower-to-loops

// A block is turned over in registers, and its rows are then read in order.
// CHECK: func.func private @copy_0
// CHECK: %turned = memref.alloca
// CHECK-NOT: native.gather
// CHECK: vector.shuffle
// CHECK: scf.for %row
// CHECK-NOT: native.gather
// CHECK: vector.store
graph.func @main(%x: f32[128, 200]) {
  %y = aten.permute %x, dims = [1, 0] : f32[200, 128]
  graph.return %y
}
