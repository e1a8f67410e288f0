// PASSES: remove-aliases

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
// A view that changes the shape stays.
// CHECK: aten.view %x
graph.func @main(%x: f32[2, 4]) {
  %y = aten.view %x, size = [4, 2] : f32[4, 2]
  graph.return %y
}
