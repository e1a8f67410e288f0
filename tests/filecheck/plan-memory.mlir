// PASSES: lower-to-kernels plan-memory

// The third tensor takes the place of the first.
// CHECK: arena(n * 128)
// CHECK: %a = kernel.map {{.*}} in arena[0]
// CHECK: %b = kernel.map {{.*}} in arena[n * 64]
// CHECK: %c = kernel.map {{.*}} in arena[0]
// CHECK: %y = kernel.map {{.*}} in output[0]
graph.func @main(%x: f32[n, 16]) sizes(n in 1 to 8) {
  %a = aten.exp %x : f32[n, 16]
  %b = aten.exp %a : f32[n, 16]
  %c = aten.exp %b : f32[n, 16]
  %y = aten.exp %c : f32[n, 16]
  graph.return %y
}

// -----
// A returned input, and a value that is returned twice, are copied.
// CHECK:      %y = kernel.map {{.*}} in output[1]
// CHECK:      in output[0]
// CHECK-NEXT: kernel.load %x
// CHECK:      in output[2]
// CHECK-NEXT: kernel.load %y
graph.func @main(%x: f32[4]) {
  %y = aten.exp %x : f32[4]
  graph.return %x, %y, %y
}
