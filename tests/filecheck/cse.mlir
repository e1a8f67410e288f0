// RUN: stepwell-opt %s --split-input-file --cpu x86-64-v3 --remarks -p cse

// Python holds 0.0 and -0.0 equal. They are different arguments.
// CHECK: graph.return %a, %a, %c
graph.func @main(%x: f32[4]) {
  %a = aten.mul %x, 0.0 : f32[4]
  %b = aten.mul %x, 0.0 : f32[4]
  %c = aten.mul %x, -0.0 : f32[4]
  graph.return %a, %b, %c
}
