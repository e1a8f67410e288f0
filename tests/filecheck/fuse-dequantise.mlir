// RUN: stepwell-opt %s --split-input-file --cpu x86-64-v3 --remarks -p lower-to-kernels,fold-constants,fold-views,fuse-dequantise

// The stand-ins for the codes are 0 and 1, and so fit in four bits.
// CHECK:      graph.weight "w.2" : u4[24, 64]
// CHECK:      graph.weight "w.steps" : f32[24, 2]
// CHECK:      kernel.dot (%k < 64)
// CHECK-NEXT:   kernel.load %x[%i0, %k]
// CHECK:        kernel.dequantise
// CHECK:      applied: w is expanded in registers
graph.func @main(%x: f32[2, 64]) {
  %w = graph.weight "w" : i8[24, 2, 32]
  %scales = graph.weight "scales" : f32[24, 2, 1]
  %groups = aten.mul %w, %scales : f32[24, 2, 32]
  %matrix = aten.view %groups, size = [24, 64] : f32[24, 64]
  %y = aten.linear %x, %matrix : f32[2, 24]
  graph.return %y
}

// -----

// CHECK:      kernel.dot (%k < 64)
// CHECK:      kernel.load %w.sums[%i1]
// CHECK:      arith.subi
// CHECK-NEXT: arith.sitofp
// CHECK:      applied: w is multiplied in integers
graph.func @main(%codes: u8[2, 64]) {
  %w = graph.weight "w" : i8[24, 64]
  %floats = aten._to_copy %codes : f32[2, 64]
  %steps = aten.sub %floats, 3 : f32[2, 64]
  %x = aten.mul %steps, 0.5 : f32[2, 64]
  %matrix = aten.mul %w, 0.25 : f32[24, 64]
  %y = aten.linear %x, %matrix : f32[2, 24]
  graph.return %y
}

// -----

// CHECK:     graph.weight "w" : i8[24, 8]
// CHECK-NOT: kernel.dot
// CHECK:     declined: w is dequantised in each call: its product sums over no runs of 16 or more
graph.func @main(%x: f32[2, 8]) {
  %w = graph.weight "w" : i8[24, 8]
  %matrix = aten.mul %w, 0.25 : f32[24, 8]
  %y = aten.linear %x, %matrix : f32[2, 24]
  graph.return %y
}
