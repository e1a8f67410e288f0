// RUN: stepwell-opt %s --split-input-file --cpu x86-64-v3 --remarks -p lower-to-kernels,fold-views,choose-layouts,use-winograd,fuse-bands,select-schedules,pack-operands,plan-memory,lower-to-loops

// A row of 14 pixels is two strips of 7, whose three taps are unrolled.
// CHECK: func.func private @depthwise_
// CHECK: scf.for %tap
// CHECK-COUNT-21: math.fma {{.*}} : vector<8xf32>
// CHECK-NOT: math.fma
graph.func @main(%x: f32[1, 16, 16, 16]) {
  %w = graph.weight "w" : f32[16, 1, 3, 3]
  %y = aten.convolution %x, %w, none, stride = [1, 1], padding = [0, 0], dilation = [1, 1], transposed = false, output_padding = [0, 0], groups = 16 : f32[1, 16, 14, 14]
  graph.return %y
}
