// RUN: stepwell-opt %s --split-input-file --cpu x86-64-v3 --remarks -p lower-to-kernels,fold-views,choose-layouts,use-winograd,fuse-bands,select-schedules

// CHECK: schedule contraction(microkernel = "fma.f32", tile = [4, 24], block = [64, 24, 96], streams = 1, tasks_per_thread = 4, grain = 8000)
// CHECK: remark: {{.*}} applied: {{.*}}4 x 24 takes the fewest cycles{{.*}}; tasks: 4 for 2 threads
graph.func @main(%x: f32[64, 96]) {
  %w = graph.weight "w" : f32[96, 96]
  %y = aten.linear %x, %w : f32[64, 96]
  graph.return %y
}

// -----
// CHECK: schedule contraction(microkernel = "fma.f32", tile = [1, {{.*}}streams = 8,
// CHECK: remark: {{.*}} applied: contraction: of
graph.func @main(%x: f32[1, 512]) {
  %w = graph.weight "w" : f32[512, 512]
  %y = aten.linear %x, %w : f32[1, 512]
  graph.return %y
}

// -----
// CHECK: schedule winograd(microkernel = "fma.f32", tile = [
// CHECK: remark: {{.*}} applied: winograd: {{[0-9]+}} transformed patches stay in the cache
graph.func @main(%x: f32[1, 32, 26, 26]) {
  %w = graph.weight "w" : f32[32, 32, 3, 3]
  %y = aten.convolution %x, %w, none, stride = [1, 1], padding = [0, 0], dilation = [1, 1], transposed = false, output_padding = [0, 0], groups = 1 : f32[1, 32, 24, 24]
  graph.return %y
}

// -----
// CHECK: schedule depthwise(strip = 7,
// CHECK: remark: {{.*}} applied: depthwise: each channel has its own window
graph.func @main(%x: f32[1, 16, 16, 16]) {
  %w = graph.weight "w" : f32[16, 1, 3, 3]
  %y = aten.convolution %x, %w, none, stride = [1, 1], padding = [0, 0], dilation = [1, 1], transposed = false, output_padding = [0, 0], groups = 16 : f32[1, 16, 14, 14]
  graph.return %y
}

// -----
// CHECK: schedule bands(tasks_per_thread = 4,
// CHECK: remark: {{.*}} applied: bands: each band's tensors stay on one thread's stack
graph.func @main(%x: f32[1, 800, 8], %w: f32[64, 8], %v: f32[3, 64]) {
  %t = kernel.map (%n < 1, %i < 800, %c < 64) -> f32 {
    %0 = kernel.contract (%tap < 1, %k < 8) {
      %1 = kernel.load %x[0, %i, %k]
      %2 = kernel.load %w[%c, %k]
      kernel.yield %1, %2
    }
    kernel.yield %0
  }
  %y = kernel.map (%n < 1, %i < 400, %c < 64) -> f32 {
    %0 = kernel.contract (%tap < 3, %k < 1) {
      %1 = kernel.load padded %t[0, %i * 2 + %tap - 1, %c]
      %2 = kernel.load %v[%tap, %c]
      kernel.yield %1, %2
    }
    kernel.yield %0
  }
  graph.return %y
}

// -----
// CHECK: schedule attention(microkernel = "fma.f32", tile = [6, 16], block = 144,
// CHECK: remark: {{.*}} applied: attention: each lane is a query{{.*}}; 8 tasks
graph.func @main(%q: f32[1, 2, 64, 16], %k: f32[1, 2, 300, 16], %v: f32[1, 2, 300, 16]) {
  %y = aten.scaled_dot_product_attention %q, %k, %v : f32[1, 2, 64, 16]
  graph.return %y
}

// -----
// CHECK: schedule decode_attention({{.*}}group = 1, parts = 16,
// CHECK: remark: {{.*}} applied: decode_attention: it has one query; 6 tasks
graph.func @main(%q: f32[1, 2, 1, 16], %k: f32[1, 2, 300, 16], %v: f32[1, 2, 300, 16]) {
  %y = aten.scaled_dot_product_attention %q, %k, %v : f32[1, 2, 1, 16]
  graph.return %y
}

// -----
// CHECK: schedule along_rows(
// CHECK: remark: {{.*}} applied: along_rows: its reductions read contiguous rows
graph.func @main(%x: f32[64, 32]) {
  %y = aten.sum %x, dim = [1] : f32[64]
  graph.return %y
}

// -----
// CHECK: schedule across_rows(block = 32,
// CHECK: remark: {{.*}} applied: across_rows: its reductions are contiguous from row to row
graph.func @main(%x: f32[16, 64]) {
  %y = aten.sum %x, dim = [0] : f32[64]
  graph.return %y
}

// -----
// CHECK: schedule across_rows(block = 2048,
// CHECK: remark: {{.*}} applied: across_rows: it is element-wise
graph.func @main(%x: f32[1000, 1024]) {
  %y = aten.relu %x : f32[1000, 1024]
  graph.return %y
}

// -----
// CHECK: schedule scan(
// CHECK: remark: {{.*}} applied: scan: each element needs the one before
graph.func @main(%x: f32[4, 9]) {
  %y = aten.cumsum %x, dim = 1 : f32[4, 9]
  graph.return %y
}

// -----
// CHECK: schedule scatter(
// CHECK: remark: {{.*}} applied: scatter: {{.*}}; 1 task
graph.func @main(%x: f32[4], %i: i64[100000]) {
  %y = aten.scatter %x, %i, dim = 0, value = 1 : f32[4]
  graph.return %y
}

// -----
// CHECK: schedule sort(
// CHECK: remark: {{.*}} applied: sort: {{.*}}; 4 tasks
graph.func @main(%x: f32[4, 900]) {
  %values, %y = aten.sort %x, dim = 1 : f32[4, 900], i64[4, 900]
  graph.return %y
}

// -----
// CHECK: schedule fourier(
// CHECK: remark: {{.*}} applied: fourier: an FFT runs on one signal in each lane
graph.func @main(%x: f32[200, 400]) {
  %real, %imag = aten._fft_r2c %x, dim = [1], normalization = 0, onesided = true : f32[200, 201], f32[200, 201]
  graph.return %real
}

// -----
// CHECK: schedule elimination(
// CHECK: remark: {{.*}} applied: elimination: {{.*}}; 24 tasks
graph.func @main(%x: f64[400, 400]) {
  %lu, %pivots, %info = aten.linalg_lu_factor_ex %x : f64[400, 400], i32[400], i32[]
  graph.return %lu
}

// -----
// CHECK: schedule transpose(block = [64, 64],
// CHECK: remark: {{.*}} applied: transpose: it reads across the rows that it writes
graph.func @main(%x: f32[128, 200]) {
  %y = aten.permute %x, dims = [1, 0] : f32[200, 128]
  graph.return %y
}

// -----
// CHECK: schedule inner_products(height = 4,
// CHECK: remark: {{.*}} 3 of a vector's 8 lanes would hold a column
graph.func @main(%x: f32[100, 64]) {
  %w = graph.weight "w" : f32[3, 64]
  %y = aten.linear %x, %w : f32[100, 3]
  graph.return %y
}
