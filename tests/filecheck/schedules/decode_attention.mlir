// RUN: stepwell-opt %s --split-input-file --cpu x86-64-v3 --remarks -p lower-to-kernels,fold-views,choose-layouts,use-winograd,fuse-bands,select-schedules,pack-operands,plan-memory,lower-to-loops

// The keys of a single query are dealt out in parts, which are joined afterwards.
// CHECK: func.call @attention_0(
// CHECK: native.parallel @attention_0.parts
// CHECK: scf.for %head
// CHECK: func.func private @attention_0.parts
// CHECK: native.prefetch
// CHECK: scf.for %stream
graph.func @main(%q: f32[1, 2, 1, 16], %k: f32[1, 2, 300, 16], %v: f32[1, 2, 300, 16]) {
  %y = aten.scaled_dot_product_attention %q, %k, %v : f32[1, 2, 1, 16]
  graph.return %y
}
