// RUN: stepwell-opt %s --split-input-file --remarks -p lower-to-kernels,fold-views,fuse-elementwise,skip-padding

// CHECK: graph.size ?tokens = {{.*}} at most 27
// CHECK: %h = kernel.map (%i0 < ?tokens, %i1 < 6)
// CHECK: %y = kernel.map (%i0 < 3, %i1 < 9, %i2 < 6)
// CHECK:   kernel.load %row_ends[%i0 * 9 + %i1]
// CHECK: applied: {{.*}}computed for the needed tokens alone
graph.func @main(%x: f32[3, 9, 4], %mask: f32[3, 9, 1], %w: f32[6, 4]) {
  %h = aten.linear %x, %w : f32[3, 9, 6]
  %y = aten.mul %h, %mask : f32[3, 9, 6]
  graph.return %y
}

// -----

// The padded positions are visible in a second output.
// CHECK-NOT: ?tokens
// CHECK:     graph.return
graph.func @main(%x: f32[3, 9, 4], %mask: f32[3, 9, 1], %w: f32[6, 4]) {
  %h = aten.linear %x, %w : f32[3, 9, 6]
  %y = aten.mul %h, %mask : f32[3, 9, 6]
  graph.return %y, %h
}
