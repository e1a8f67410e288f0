// RUN: stepwell-opt %s --split-input-file --cpu x86-64-v3 --remarks -p lower-to-kernels

// CHECK:      %y = kernel.map (%i0 < n, %i1 < 6) -> f32 {
// CHECK-NEXT:   %0 = kernel.contract (%k < 4) {
// CHECK-NEXT:     %1 = kernel.load %x[%i0, %k]
// CHECK-NEXT:     %2 = kernel.load %w[%i1, %k]
// CHECK-NEXT:     kernel.yield %1, %2
// CHECK:        %3 = kernel.load %b[%i1]
// CHECK-NEXT:   %4 = arith.addf %0, %3 : f32
graph.func @main(%x: f32[n, 4], %w: f32[6, 4], %b: f32[6]) sizes(n in 1 to 8) {
  %y = aten.linear %x, %w, %b : f32[n, 6]
  graph.return %y
}

// -----
// A gather checks its indices first.
// CHECK:      kernel.check (%i < 3) within [0, 50) for "aten.embedding at
// CHECK:      %1 = kernel.position %0 < 50
// CHECK-NEXT: kernel.load %table[%1, %i1]
graph.func @main(%table: f32[50, 8], %ids: i64[3]) {
  %y = aten.embedding %table, %ids : f32[3, 8]
  graph.return %y
}
