// RUN: stepwell-opt %s --split-input-file --cpu x86-64-v3 --remarks -p decompose-softmax,lower-to-kernels,fold-views,fuse-elementwise,fuse-rows

// CHECK:      graph.func
// CHECK-NEXT: %y = kernel.map (%i0 < n, %i1 < 50) -> f32 {
// CHECK:        kernel.reduce max (%k < 50)
// CHECK:        kernel.reduce sum
// CHECK-NOT:  kernel.map
graph.func @main(%x: f32[n, 50]) sizes(n in 1 to 8) {
  %y = aten._softmax %x, dim = 1 : f32[n, 50]
  graph.return %y
}

// -----
// Reductions along different axes have no row in common, so one stays outside.
// CHECK: %rows = kernel.map
// CHECK: %y = kernel.map
// CHECK: kernel.load %rows[
graph.func @main(%x: f32[5, 7]) {
  %rows = aten.sum %x, dim = [1], keepdim = true : f32[5, 1]
  %columns = aten.sum %x, dim = [0], keepdim = true : f32[1, 7]
  %y = aten.add %rows, %columns : f32[5, 7]
  graph.return %y
}
