// RUN: stepwell-opt %s --split-input-file --cpu x86-64-v3 --remarks -p lower-to-kernels,fold-views,choose-layouts,use-winograd,fuse-bands,select-schedules,pack-operands,plan-memory,lower-to-loops

// The strips to the right of each panel are tasks, and their tiles are four vectors wide.
// CHECK: func.func private @eliminate_[[N:[0-9]+]](
// CHECK: native.parallel @eliminate_[[N]].strips
// CHECK: func.func private @eliminate_[[N]].strips
// CHECK: math.fma {{.*}} : vector<16xf64>
graph.func @main(%x: f64[400, 400]) {
  %lu, %pivots, %info = aten.linalg_lu_factor_ex %x : f64[400, 400], i32[400], i32[]
  graph.return %lu
}
