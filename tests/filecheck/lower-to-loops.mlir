// RUN: stepwell-opt %s --split-input-file --cpu x86-64-v3 --remarks -p lower-to-kernels,select-schedules,pack-operands,plan-memory,lower-to-loops

// Equal kernels share a function, and a tile of 4 x 3 vectors stays in registers.
// CHECK:          func.func @main
// CHECK:            native.parallel @matmul_0
// CHECK:            native.parallel @matmul_0
// CHECK:          func.func private @matmul_0
// CHECK:            scf.for %k = {{.*}} iter_args
// CHECK:              native.prefetch
// CHECK-COUNT-12:     math.fma {{.*}} : vector<8xf32>
// CHECK-NOT:          math.fma
graph.func @main(%x: f32[64, 96]) {
  %v = graph.weight "v" : f32[96, 96]
  %w = graph.weight "w" : f32[96, 96]
  %a = aten.linear %x, %v : f32[64, 96]
  %y = aten.linear %a, %w : f32[64, 96]
  graph.return %y
}

// -----
// A small kernel runs without the workers, and its rest is one masked vector.
// CHECK: func.call @elementwise_0
// CHECK: vector.load
// CHECK: vector.store
// CHECK: vector.create_mask
// CHECK: vector.maskedload
// CHECK: vector.maskedstore
graph.func @main(%x: f32[3, 7]) {
  %y = aten.relu %x : f32[3, 7]
  graph.return %y
}

// -----
// A schedule that is written already is obeyed.
// CHECK: native.weight "w.packed"
// CHECK: %k_block = 
// CHECK-COUNT-10: math.fma
// CHECK-NOT: math.fma
graph.func @main(%x: f32[64, 96]) {
  %w = graph.weight "w" : f32[96, 96]
  %y = kernel.map (%i < 64, %j < 96) -> f32
      schedule contraction(microkernel = "fma.f32", tile = [2, 40], block = [8, 80, 32], streams = 1, tasks_per_thread = 2, grain = 100) {
    %0 = kernel.contract (%k < 96) {
      %1 = kernel.load %x[%i, %k]
      %2 = kernel.load %w[%j, %k]
      kernel.yield %1, %2
    }
    kernel.yield %0
  }
  graph.return %y
}
