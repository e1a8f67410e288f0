// RUN: stepwell-opt %s --split-input-file --cpu x86-64-v3 --remarks -p lower-to-kernels,select-schedules,pack-operands

// A weight is packed once, however many products read it, and its first layout is dropped.
// CHECK-NOT: graph.weight "w" :
// CHECK:     %w.packed = graph.weight "w.packed" : f32[1, 2, 4, 24]
// CHECK:     kernel.contract packed
// CHECK:     kernel.load %w.packed[0, div(%i1, 24), %k, mod(%i1, 24)]
// CHECK:     graph.weight "w.packed" :
// CHECK:     kernel.load %w.packed
graph.func @main(%x: f32[64, 4], %z: f32[64, 4]) {
  %w = graph.weight "w" : f32[48, 4]
  %a = aten.linear %x, %w : f32[64, 48]
  %b = aten.linear %z, %w : f32[64, 48]
  graph.return %a, %b
}

// -----
// Anything else is packed by a kernel.
// CHECK:      %packed = kernel.map (%i0 < 1, %i1 < 2, %i2 < 4, %i3 < 24)
// CHECK-NEXT:   kernel.load %w[min(%i1 * 24 + %i3, 46), %i2]
graph.func @main(%x: f32[64, 4], %w: f32[47, 4]) {
  %y = aten.linear %x, %w : f32[64, 47]
  graph.return %y
}
