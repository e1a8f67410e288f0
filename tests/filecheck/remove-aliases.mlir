// RUN: stepwell-opt %s --split-input-file --cpu x86-64-v3 --remarks -p remove-aliases

// CHECK:      graph.func
// CHECK-NEXT:   %y = aten.relu %x : f32[n, 4]
// CHECK-NEXT:   graph.return %y
// CHECK:      applied: removed aten.alias
graph.func @main(%x: f32[n, 4]) sizes(n in 1 to 8) {
  %a = aten.alias %x : f32[n, 4]
  %b = aten.clone %a : f32[n, 4]
  %c = aten.view %b, size = [-1, 4] : f32[n, 4]
  %d = aten.expand %c, size = [n, 4] : f32[n, 4]
  %y = aten.relu %d : f32[n, 4]
  graph.return %y
}

// -----
// Casts, slices and copies that change nothing, and views that cancel.
// CHECK:      graph.func
// CHECK-NEXT:   %y = aten.relu %x
graph.func @main(%x: f32[3, 3], %other: f32[3, 3]) {
  %a = aten._to_copy %x : f32[3, 3]
  %b = aten.slice %a, dim = 1, start = 0, end = 99 : f32[3, 3]
  %c = aten.copy %other, %b : f32[3, 3]
  %d = aten.permute %c, dims = [1, 0] : f32[3, 3]
  %e = aten.permute %d, dims = [1, 0] : f32[3, 3]
  %y = aten.relu %e : f32[3, 3]
  graph.return %y
}

// -----
// In a branch, and before a write that comes after the last read.
// CHECK-NOT: aten.clone
// CHECK:     graph.yield %x
// CHECK:     graph.write %sum to %x
graph.func @main(%x: f32[4], %flag: bool[]) {
  %y = graph.if %flag : f32[4] {
    %same = aten.clone %x : f32[4]
    graph.yield %same
  } else {
    %exp = aten.exp %x : f32[4]
    graph.yield %exp
  }
  %sum = aten.add %y, 1 : f32[4]
  graph.write %sum to %x
  graph.return
}

// -----
// Views that move elements stay, even where the type does not change.
// CHECK: aten.view %x
// CHECK: aten.permute %x
// CHECK: aten._to_copy %x
graph.func @main(%x: f32[4, 4]) {
  %a = aten.view %x, size = [16] : f32[16]
  %b = aten.permute %x, dims = [1, 0] : f32[4, 4]
  %c = aten._to_copy %x : f64[4, 4]
  graph.return %a, %b, %c
}

// -----
// A swap needs one of its two copies.
// CHECK:      %old = aten.clone %a
// CHECK-NEXT: graph.write %b to %a
// CHECK-NEXT: graph.write %old to %b
// CHECK:      declined: aten.clone keeps a value that a write replaces
graph.func @main(%a: f32[4], %b: f32[4]) {
  %old = aten.clone %a : f32[4]
  %new = aten.clone %b : f32[4]
  graph.write %new to %a
  graph.write %old to %b
  graph.return
}

// -----
// CHECK-COUNT-2: = aten.clone
// CHECK-COUNT-2: declined: aten.clone keeps a result apart from an input or a weight
graph.func @main(%x: f32[2, 2]) {
  %w = graph.weight "w" : f32[4]
  %a = aten.clone %w : f32[4]
  %b = aten.clone %x : f32[2, 2]
  %row = aten.select %b, dim = 0, index = 1 : f32[2]
  graph.return %a, %row
}

// -----
// CHECK: graph.return %y, %b
// CHECK: declined: aten.clone keeps two results apart
graph.func @main(%x: f32[4]) {
  %y = aten.exp %x : f32[4]
  %a = aten.clone %y : f32[4]
  %b = aten.clone %y : f32[4]
  graph.return %a, %b
}
