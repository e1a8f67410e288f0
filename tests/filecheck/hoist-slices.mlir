// RUN: stepwell-opt %s --split-input-file --remarks -p lower-to-kernels,fold-views,hoist-slices

// CHECK: %h = kernel.map (%i0 < 3, %i1 < 1, %i2 < 6)
// CHECK:   kernel.load %x[%i0, 8, %k]
// CHECK: %t = kernel.map (%i0 < 3, %i1 < 1, %i2 < 6)
// CHECK: applied: {{.*}}computed at one position
graph.func @main(%x: f32[3, 9, 4], %w: f32[6, 4]) {
  %h = aten.linear %x, %w : f32[3, 9, 6]
  %t = aten.tanh %h : f32[3, 9, 6]
  %y = aten.select %t, dim = 1, index = 8 : f32[3, 6]
  graph.return %y
}

// -----

// Two positions are read.
// CHECK: %h = kernel.map (%i0 < 3, %i1 < 9, %i2 < 6)
graph.func @main(%x: f32[3, 9, 4], %w: f32[6, 4]) {
  %h = aten.linear %x, %w : f32[3, 9, 6]
  %y = aten.select %h, dim = 1, index = 8 : f32[3, 6]
  %z = aten.select %h, dim = 1, index = 0 : f32[3, 6]
  graph.return %y, %z
}
