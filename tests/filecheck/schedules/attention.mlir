// RUN: stepwell-opt %s --split-input-file --cpu x86-64-v3 --remarks -p lower-to-kernels,fold-views,choose-layouts,use-winograd,fuse-bands,select-schedules,pack-operands,plan-memory,lower-to-loops

// Each lane is a query, and only one block's scores exist.
// CHECK: func.func private @attention_0
// CHECK: %scores = memref.alloca() {{.*}} : memref<2320xf32>
// CHECK: scf.for %key_block
// CHECK: math.fma {{.*}} : vector<16xf32>
// CHECK: scf.for %pair
graph.func @main(%q: f32[1, 2, 64, 16], %k: f32[1, 2, 300, 16], %v: f32[1, 2, 300, 16]) {
  %y = aten.scaled_dot_product_attention %q, %k, %v : f32[1, 2, 64, 16]
  graph.return %y
}
