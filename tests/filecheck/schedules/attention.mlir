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

// -----

// In bfloat16, a block's keys are packed into words, and then its values, with two keys in each.
// CHECK: %packed = memref.alloca() {{.*}} : memref<{{.*}}xi32>
// CHECK: scf.for %key_block
// CHECK: native.dot "portable.bf16"
// CHECK: scf.for %pair
// CHECK: vector.shuffle {{.*}} : vector<16xbf16>, vector<16xbf16>
// CHECK: native.dot "portable.bf16"
graph.func @main(%q: f32[64, 16], %k: f32[300, 16], %v: f32[300, 16]) {
  %y = kernel.map (%i < 64, %f < 16) -> f32 {
    %0 = kernel.attention bf16 (%key < 300) {
      %1 = kernel.contract (%d < 16) {
        %2 = kernel.load %q[%i, %d]
        %3 = kernel.load %k[%key, %d]
        kernel.yield %2, %3
      }
      %4 = kernel.load %v[%key, %f]
      kernel.yield %1, %4
    }
    kernel.yield %0
  }
  graph.return %y
}
