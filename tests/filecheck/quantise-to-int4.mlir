// RUN: stepwell-opt %s --cpu x86-64-v3 -p lower-to-kernels,fold-views,quantise-to-int4

// CHECK:      graph.weight "w.int4" : u4[48, 256]
// CHECK-NEXT: graph.weight "w.steps" : u8[48, 8]
// CHECK-NEXT: graph.weight "w.lows" : i8[48, 8]
// CHECK:      kernel.dot (%k0 < 2, %k1 < 128)
// CHECK-NEXT:   kernel.load %x.q8h[0, %i0, %k0, %k1]
// CHECK-NEXT:   kernel.load %w.int4[%i1, %k0 * 128 + %k1]
// CHECK-NEXT:   kernel.load %w.steps[%i1, %k0 * 4 + div(%k1, 32)]
// CHECK-NEXT:   kernel.load %w.lows[%i1, %k0 * 4 + div(%k1, 32)]
// CHECK-NEXT:   kernel.dequantise
graph.func @main(%x: f32[2, 256]) {
  %w = graph.weight "w" : f32[48, 256]
  %y = aten.linear %x, %w : f32[2, 48]
  graph.return %y
}
