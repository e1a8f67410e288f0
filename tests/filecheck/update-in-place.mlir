// RUN: stepwell-opt %s --split-input-file --remarks -p lower-to-kernels,fold-views,fuse-elementwise,fuse-epilogues,fuse-rows,fuse-attention,update-in-place

// A write through a view is one scatter, and comes after all that could refuse the call.
// CHECK:      kernel.check
// CHECK:      kernel.scatter distinct (%i0 < 3, %i1 < 4) over %cache
// CHECK:        kernel.index [%i0 * 4 + %i1 + 44]
// CHECK-NOT:  kernel.scatter
graph.func @main(%cache: f32[2, 9, 4], %new: f32[3, 4], %table: f32[5], %ids: i64[1]) {
  %layer = aten.select %cache, dim = 0, index = 1 : f32[9, 4]
  %updated = aten.slice_scatter %layer, %new, start = 2, end = 5 : f32[9, 4]
  %part = aten.unsqueeze %updated, dim = 0 : f32[1, 9, 4]
  %whole = aten.slice_scatter %cache, %part, start = 1, end = 2 : f32[2, 9, 4]
  %y = aten.index %table, [%ids] : f32[1]
  graph.write %whole to %cache
  graph.return %y
}

// -----

// CHECK: declined: the updated part does not go back where it came from
graph.func @main(%cache: f32[2, 9, 4], %new: f32[3, 4]) {
  %layer = aten.select %cache, dim = 0, index = 0 : f32[9, 4]
  %updated = aten.slice_scatter %layer, %new, start = 2, end = 5 : f32[9, 4]
  %part = aten.unsqueeze %updated, dim = 0 : f32[1, 9, 4]
  %whole = aten.slice_scatter %cache, %part, start = 1, end = 2 : f32[2, 9, 4]
  graph.write %whole to %cache
  graph.return %new
}

// -----

// CHECK: declined: the updated part is also used by itself
graph.func @main(%cache: f32[2, 9, 4], %new: f32[3, 4]) {
  %layer = aten.select %cache, dim = 0, index = 1 : f32[9, 4]
  %updated = aten.slice_scatter %layer, %new, start = 2, end = 5 : f32[9, 4]
  %part = aten.unsqueeze %updated, dim = 0 : f32[1, 9, 4]
  %whole = aten.slice_scatter %cache, %part, start = 1, end = 2 : f32[2, 9, 4]
  graph.write %whole to %cache
  graph.return %updated
}

// -----

// CHECK: kernel.attention safe cached
graph.func @main(%k: f32[2, 9, 4], %v: f32[2, 9, 4], %q: f32[2, 1, 4], %new: f32[2, 1, 4]) {
  %keys = aten.slice_scatter %k, %new, dim = 1, start = 2, end = 3 : f32[2, 9, 4]
  %values = aten.slice_scatter %v, %new, dim = 1, start = 2, end = 3 : f32[2, 9, 4]
  %y = aten.scaled_dot_product_attention %q, %keys, %values : f32[2, 1, 4]
  graph.write %keys to %k
  graph.write %values to %v
  graph.return %y
}
