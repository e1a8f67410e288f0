// RUN: stepwell-opt %s --cpu x86-64-v3 -p lower-to-kernels,fold-views,round-to-bf16

// CHECK-DAG: graph.weight "table.bf16" : bf16[40, 256]
// CHECK-DAG: graph.weight "w.bf16" : bf16[48, 256]
// CHECK-DAG: graph.weight "small" : f32[4, 48]
// CHECK:     kernel.load %small
graph.func @main(%ids: i64[2]) {
  %table = graph.weight "table" : f32[40, 256]
  %w = graph.weight "w" : f32[48, 256]
  %small = graph.weight "small" : f32[4, 48]
  %x = aten.embedding %table, %ids : f32[2, 256]
  %y = aten.linear %x, %w : f32[2, 48]
  %z = aten.linear %y, %small : f32[2, 4]
  graph.return %z
}
