// RUN: stepwell-opt %s --split-input-file --cpu x86-64-v3 --remarks -p lower-to-kernels,fold-views,choose-layouts,use-winograd,fuse-bands,select-schedules,pack-operands,plan-memory,lower-to-loops

// Each lane sums one column, so nothing is summed across lanes.
// CHECK: func.func private @reduce_0
// CHECK: vector.load {{.*}} vector<32xf32>
// CHECK-NOT: vector.reduction
// CHECK: vector.store
graph.func @main(%x: f32[16, 64]) {
  %y = aten.sum %x, dim = [0] : f32[64]
  graph.return %y
}

// -----
// A long element-wise kernel is cut into blocks.
// CHECK: native.parallel @elementwise_0({{.*}}) tasks %c500 
// CHECK: vector.load
// CHECK: vector.store
graph.func @main(%x: f32[1000, 1024]) {
  %y = aten.relu %x : f32[1000, 1024]
  graph.return %y
}

// -----
// A reflection is cut into its borders and its middle, which is read in order.
// CHECK: func.func private @copy_0
// CHECK-NOT: native.gather
// CHECK: vector.load
// CHECK-NOT: native.gather
graph.func @main(%x: f32[4, 64]) {
  %y = aten.reflection_pad1d %x, padding = [3, 3] : f32[4, 70]
  graph.return %y
}
