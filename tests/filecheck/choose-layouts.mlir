// RUN: stepwell-opt %s --split-input-file --cpu x86-64-v3 --remarks -p lower-to-kernels,fold-views,choose-layouts

// The activation takes the convolution's layout, and the next convolution reads it as it is.
// CHECK:      %[[RELU:r(_[0-9]+)?]] = kernel.map (%i0 < 1, %i1 < 5, %i2 < 16)
// CHECK:      kernel.contract (%k0 < 1, %k1 < 16)
// CHECK-NEXT:   kernel.load %[[RELU]][0, %i1, %k1]
graph.func @main(%x: f32[1, 16, 5]) {
  %w = graph.weight "w" : f32[16, 16, 1]
  %a = aten.convolution %x, %w, none, stride = [1], padding = [0], dilation = [1], transposed = false, output_padding = [0], groups = 1 : f32[1, 16, 5]
  %r = aten.relu %a : f32[1, 16, 5]
  %b = aten.convolution %r, %w, none, stride = [1], padding = [0], dilation = [1], transposed = false, output_padding = [0], groups = 1 : f32[1, 16, 5]
  graph.return %b
}

// -----
// What does not come from a convolution keeps its layout.
// CHECK:      kernel.map (%i0 < 5, %i1 < 16)
// CHECK-NEXT:   kernel.load %x[%i1, %i0]
graph.func @main(%x: f32[16, 5]) {
  %t = aten.permute %x, dims = [1, 0] : f32[5, 16]
  %r = aten.relu %t : f32[5, 16]
  %y = aten.neg %r : f32[5, 16]
  graph.return %y
}

// -----
// A sum over channels and pixels takes the channels in its inner loop.
// CHECK:      kernel.reduce sum (%k0 < 5, %k1 < 16)
// CHECK-NEXT:   kernel.load %{{.*}}[%i0, %k0, %k1]
graph.func @main(%x: f32[2, 16, 5]) {
  %w = graph.weight "w" : f32[16, 16, 1]
  %a = aten.convolution %x, %w, none, stride = [1], padding = [0], dilation = [1], transposed = false, output_padding = [0], groups = 1 : f32[2, 16, 5]
  %s = aten.sum %a, dim = [1, 2] : f32[2]
  graph.return %s
}
