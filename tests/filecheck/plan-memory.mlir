// RUN: stepwell-opt %s --split-input-file --cpu x86-64-v3 --remarks -p lower-to-kernels,plan-memory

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
// CHECK-NEXT: schedule
// CHECK-NEXT: kernel.load %x
// CHECK:      in output[2]
// CHECK-NEXT: schedule
// CHECK-NEXT: kernel.load %y
graph.func @main(%x: f32[4]) {
  %y = aten.exp %x : f32[4]
  graph.return %x, %y, %y
}

// -----
// A value goes straight to its target, unless that is read later.
// CHECK:      %a = kernel.map {{.*}} in arena[0]
// CHECK:      %b = kernel.map {{.*}} in state[0]
// CHECK:      in input[0]
// CHECK-NEXT: schedule
// CHECK-NEXT: kernel.load %a
graph.func @main(%x: f32[4]) {
  %total = graph.state "total" : f32[4]
  %a = aten.exp %total : f32[4]
  %b = aten.exp %x : f32[4]
  graph.write %a to %x
  graph.write %b to %total
  graph.return
}

// -----
// A scatter works in its base if that is not read again, and otherwise in a copy.
// CHECK:      %a = kernel.map {{.*}} in output[1]
// CHECK:      %[[COPY:.*]] = kernel.map {{.*}} in output[0]
// CHECK-NEXT: schedule
// CHECK-NEXT: kernel.load %a
// CHECK:      kernel.scatter {{.*}} over %[[COPY]] in output[0]
// CHECK:      kernel.scatter {{.*}} over %a in output[1]
graph.func @main(%x: f32[4], %i: i64[2]) {
  %a = aten.exp %x : f32[4]
  %b = aten.scatter %a, %i, dim = 0, value = 1 : f32[4]
  %c = aten.scatter %a, %i, dim = 0, value = 2 : f32[4]
  graph.return %b, %c
}

// -----
// Both branches compute into the result's allocation.
// CHECK:      %exp = kernel.map {{.*}} in output[0]
// CHECK:      } else {
// CHECK-NEXT: kernel.map {{.*}} in output[0]
// CHECK-NEXT: schedule
// CHECK-NEXT: kernel.load %x
graph.func @main(%x: f32[4], %flag: bool[]) {
  %y = graph.if %flag : f32[4] {
    %exp = aten.exp %x : f32[4]
    graph.yield %exp
  } else {
    graph.yield %x
  }
  graph.return %y
}

// -----
// What exists before a size is found lies below what follows, however small it is.
// CHECK: arena(64)
// CHECK: %total = kernel.map {{.*}} in arena[0]
// CHECK: %range = kernel.map (%i < ?n) {{.*}} in arena[64]
// CHECK: %y = kernel.map (%i < ?n) {{.*}} in arena[{{.*}}?n
graph.func @main(%x: i64[]) {
  %total = aten.neg %x : i64[]
  graph.size ?n = %total
  %range = aten.arange start = 0, end = ?n : i64[?n]
  %y = aten.mul %range, %total : i64[?n]
  graph.return %y
}
