// RUN: stepwell-opt %s --split-input-file --cpu x86-64-v3 --remarks -p lower-to-kernels,fold-views,use-winograd

// CHECK:      %w.winograd = graph.weight "w.winograd" : f32[6, 6, 32, 32]
// CHECK:      kernel.contract winograd[%i1, %i2] (%k0 < 6, %k1 < 6, %k2 < 32)
// CHECK-NEXT:   kernel.load padded %{{.*}}[0, %k0 + div(%i1, 4) * 4, %k1 + div(%i2, 4) * 4, %k2]
// CHECK-NEXT:   kernel.load %w.winograd[%k0, %k1, %k2, %i3]
// CHECK-NEXT:   kernel.load %w.importance[%k2]
// CHECK:      remark: {{.*}} applied: computed in tiles of 4 x 4
graph.func @main(%x: f32[1, 32, 26, 26]) {
  %w = graph.weight "w" : f32[32, 32, 3, 3]
  %y = aten.convolution %x, %w, none, stride = [1, 1], padding = [0, 0], dilation = [1, 1], transposed = false, output_padding = [0, 0], groups = 1 : f32[1, 32, 24, 24]
  graph.return %y
}

// -----
// Windows that are two apart share too few inputs.
// CHECK-NOT: winograd
graph.func @main(%x: f32[1, 32, 49, 49]) {
  %w = graph.weight "w" : f32[32, 32, 3, 3]
  %y = aten.convolution %x, %w, none, stride = [2, 2], padding = [0, 0], dilation = [1, 1], transposed = false, output_padding = [0, 0], groups = 1 : f32[1, 32, 24, 24]
  graph.return %y
}

// -----
// A long window comes in parts of 4 taps, and with a dilation of 2, two tiles interleave.
// CHECK:      %w.winograd = graph.weight "w.winograd" : f32[7, 2, 32, 32]
// CHECK:      kernel.contract winograd[%i1] taps 7 (%k0 < 7, %k1 < 2, %k2 < 32)
// CHECK-NEXT:   kernel.load padded %{{.*}}[0, %k0 * 2 + %k1 * 8 + div(%i1, 8) * 8 + mod(%i1, 2), %k2]
graph.func @main(%x: f32[1, 32, 412]) {
  %w = graph.weight "w" : f32[32, 32, 7]
  %y = aten.convolution %x, %w, none, stride = [1], padding = [0], dilation = [2], transposed = false, output_padding = [0], groups = 1 : f32[1, 32, 400]
  graph.return %y
}
