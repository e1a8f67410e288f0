// RUN: stepwell-opt %s --split-input-file --cpu x86-64-v3 --remarks -p lower-to-kernels,fold-views,choose-layouts,write-in-place

// The convolution writes its part, and the input is copied beside it.
// CHECK:      kernel.scatter distinct (%i0 < 1, %i1 < 9, %i2 < 8) over empty f32[1, 9, 16]
// CHECK-NEXT:   kernel.contract
// CHECK:        kernel.index [%i1 * 16 + %i2 + 8]
// CHECK:      kernel.scatter distinct (%i0 < 1, %i1 < 9, %i2 < 8) over %
// CHECK-NEXT:   kernel.load %x[0, %i2, %i1]
graph.func @main(%x: f32[1, 8, 9]) {
  %w = graph.weight "w" : f32[8, 8, 1]
  %v = graph.weight "v" : f32[8, 16, 1]
  %a = aten.convolution %x, %w, none, stride = [1], padding = [0], dilation = [1], transposed = false, output_padding = [0], groups = 1 : f32[1, 8, 9]
  %c = aten.cat [%x, %a], dim = 1 : f32[1, 16, 9]
  %y = aten.convolution %c, %v, none, stride = [1], padding = [0], dilation = [1], transposed = false, output_padding = [0], groups = 1 : f32[1, 8, 9]
  graph.return %y
}
