// RUN: stepwell-opt %s --split-input-file --cpu x86-64-v3 --remarks -p lower-to-kernels,fold-views,choose-layouts,quantise-to-int8,select-schedules

// CHECK:      graph.weight "small" : f32[4, 48]
// CHECK:      graph.weight "table.int8" : i8[40, 256]
// CHECK:      graph.weight "w.int8" : i8[48, 256]
// CHECK:      %x.q8h = kernel.map (%i0 < 1, %i1 < 2, %i2 < 2, %i3 < 128) -> q8h
// CHECK: schedule quantise(
// CHECK:      kernel.load %table.int8
// CHECK:      kernel.load %w.spreads
// CHECK:      kernel.dot (%k0 < 2, %k1 < 128)
// CHECK-NEXT:   kernel.load %x.q8h[0, %i0, %k0, %k1]
// CHECK-NEXT:   kernel.load %w.int8[%i1, %k0 * 128 + %k1]
// CHECK:      kernel.contract (%k < 48)
graph.func @main(%ids: i64[2]) {
  %table = graph.weight "table" : f32[40, 256]
  %w = graph.weight "w" : f32[48, 256]
  %small = graph.weight "small" : f32[4, 48]
  %x = aten.embedding %table, %ids : f32[2, 256]
  %y = aten.linear %x, %w : f32[2, 48]
  %z = aten.linear %y, %small : f32[2, 4]
  graph.return %z
}

// -----

// CHECK-NOT: kernel.dot
// CHECK:     declined: its input has no runs of 16 or more to scale
graph.func @main(%x: f32[2, 8]) {
  %w = graph.weight "w" : f32[512, 8]
  %y = aten.linear %x, %w : f32[2, 512]
  graph.return %y
}
