// RUN: stepwell-opt %s --split-input-file --cpu x86-64-v3 --remarks -p lower-to-kernels,fold-views,choose-layouts,use-winograd,fuse-bands,select-schedules,pack-operands,plan-memory,lower-to-loops

// Each row is sorted as a task.
// CHECK: native.parallel @sort_{{[0-9]+}}({{.*}}) tasks %c4 
// CHECK: func.func private @sort_
// CHECK: scf.while
graph.func @main(%x: f32[4, 900]) {
  %values, %y = aten.sort %x, dim = 1 : f32[4, 900], i64[4, 900]
  graph.return %y
}

// -----

// A long stable sort goes by radix, and threads share each of its passes.
// CHECK: func.func private @sort_[[N:[0-9]+]](
// CHECK: native.parallel @sort_[[N]].count_digits
// CHECK: native.parallel @sort_[[N]].move
// CHECK-NOT: .partition
graph.func @main(%x: i64[100000]) {
  %values, %y = aten.sort %x, stable = true : i64[100000], i64[100000]
  graph.return %y
}
