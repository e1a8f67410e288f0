// RUN: stepwell-opt %s --split-input-file --cpu x86-64-v3 --remarks -p lower-to-kernels,fold-views,fuse-elementwise

// A value that is read twice at one index is computed once.
// CHECK:      graph.func
// CHECK-NEXT: %y = kernel.map
// CHECK-NEXT:   %0 = kernel.load %x[%i]
// CHECK-NEXT:   %1 = math.exp %0
// CHECK-NEXT:   %2 = math.tanh %1
// CHECK-NEXT:   %3 = arith.mulf %1, %2
graph.func @main(%x: f32[9]) {
  %a = aten.exp %x : f32[9]
  %b = aten.tanh %a : f32[9]
  %y = aten.mul %a, %b : f32[9]
  graph.return %y
}

// -----
// Fusing under a broadcast would compute each exp seven times.
// CHECK: %a = kernel.map (%i < 9)
// CHECK: kernel.load %a[%i1]
graph.func @main(%x: f32[9], %z: f32[7, 9]) {
  %a = aten.exp %x : f32[9]
  %y = aten.mul %z, %a : f32[7, 9]
  graph.return %y
}

// -----
// A mask that is cheap to compute from a range is never stored, whoever reads it.
// CHECK-NOT: -> bool
// CHECK:     arith.cmpi sle
// CHECK-NOT: -> bool
// CHECK:     arith.cmpi sle
graph.func @main(%x: f32[9, 9], %z: f32[9, 9]) {
  %range = aten.arange start = 0, end = 9 : i64[9]
  %column = aten.unsqueeze %range, dim = 1 : i64[9, 1]
  %mask = aten.le %range, %column : bool[9, 9]
  %a = aten.where %mask, %x, %z : f32[9, 9]
  %b = aten.where %mask, %z, %x : f32[9, 9]
  graph.return %a, %b
}
