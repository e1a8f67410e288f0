// RUN: stepwell-opt %s --split-input-file --cpu x86-64-v3 --remarks -p lower-to-kernels,fold-views,choose-layouts,use-winograd,fuse-bands,select-schedules,pack-operands,plan-memory,lower-to-loops

// A tile of 4 x 3 vectors stays in registers, and the rows of a task depend on the threads.
// CHECK: func.func private @matmul_0({{.*}}%threads: index)
// CHECK: native.prefetch
// CHECK-COUNT-12: math.fma {{.*}} : vector<8xf32>
// CHECK-NOT: math.fma
graph.func @main(%x: f32[64, 96]) {
  %w = graph.weight "w" : f32[96, 96]
  %y = aten.linear %x, %w : f32[64, 96]
  graph.return %y
}

// -----
// One row reads a large weight in several streams, and prefetches nothing.
// CHECK: func.func private @matmul_0
// CHECK-NOT: native.prefetch
// CHECK: math.fma
graph.func @main(%x: f32[1, 512]) {
  %w = graph.weight "w" : f32[512, 512]
  %y = aten.linear %x, %w : f32[1, 512]
  graph.return %y
}
