// RUN: stepwell-opt %s --split-input-file --cpu x86-64-v3 --remarks -p lower-to-kernels,fold-views,choose-layouts,use-winograd,fuse-bands,select-schedules,pack-operands,plan-memory,lower-to-loops

// A task takes 8 signals, one in each lane. They are rows, and so are transposed on the way in.
// CHECK: native.parallel @fourier_{{[0-9]+}}({{.*}}) tasks %c25 
// CHECK: func.func private @fourier_
// CHECK: math.cos
// CHECK: vector.shuffle
// CHECK: math.fma {{.*}} : vector<8xf32>
graph.func @main(%x: f32[200, 400]) {
  %real, %imag = aten._fft_r2c %x, dim = [1], normalization = 0, onesided = true : f32[200, 201], f32[200, 201]
  graph.return %real
}
