// RUN: stepwell-opt %s --split-input-file --cpu x86-64-v3 --remarks -p lower-to-kernels,fold-views,choose-layouts,fold-padding

// Three planes are padded by a copy, and sixteen channels where they are read.
// CHECK:      kernel.map (%i0 < 1, %i1 < 3, %i2 < 11)
// CHECK-NEXT:   kernel.load padded %x[0, %i1, %i2 - 1]
// CHECK-NOT:  %i1 < 11
// CHECK:      kernel.contract (%k0 < 3, %k1 < 16)
// CHECK-NEXT:   kernel.load padded %a{{.*}}[0, %i1 + %k0 - 1, %k1]
graph.func @main(%x: f32[1, 3, 9]) {
  %v = graph.weight "v" : f32[16, 3, 3]
  %w = graph.weight "w" : f32[16, 16, 3]
  %a = aten.convolution %x, %v, none, stride = [1], padding = [1], dilation = [1], transposed = false, output_padding = [0], groups = 1 : f32[1, 16, 9]
  %b = aten.convolution %a, %w, none, stride = [1], padding = [1], dilation = [1], transposed = false, output_padding = [0], groups = 1 : f32[1, 16, 9]
  graph.return %b
}

// -----
// Channels that come first are moved last by a plain transposition.
// CHECK:      kernel.map (%i0 < 1, %i1 < 9, %i2 < 16)
// CHECK-NEXT:   kernel.load %x[0, %i2, %i1]
// CHECK:      kernel.contract (%k0 < 3, %k1 < 16)
// CHECK-NEXT:   kernel.load padded %{{.*}}[0, %i1 + %k0 - 1, %k1]
graph.func @main(%x: f32[1, 16, 9]) {
  %w = graph.weight "w" : f32[16, 16, 3]
  %y = aten.convolution %x, %w, none, stride = [1], padding = [1], dilation = [1], transposed = false, output_padding = [0], groups = 1 : f32[1, 16, 9]
  graph.return %y
}
