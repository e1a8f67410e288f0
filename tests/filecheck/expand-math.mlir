// RUN: stepwell-opt %s --split-input-file --cpu x86-64-v3 --remarks -p expand-math

// CHECK:     func.call @exp_8xf32(%x)
// CHECK:     func.call @exp_8xf32
// CHECK:     func.call @erf_8xf32
// CHECK:     func.call @tanh_1xf32(%one)
// CHECK:     func.call @exp_1xf64(%wide)
// CHECK:     func.func private @exp_8xf32
// CHECK:       math.fma
// CHECK-NOT: func.func private @exp_8xf32
// CHECK-NOT: math.exp
func.func @f(%x: vector<8xf32>, %one: f32, %wide: f64) -> (vector<8xf32>, f32, f64) {
  %a = math.exp %x : vector<8xf32>
  %b = math.exp %a : vector<8xf32>
  %c = math.erf %b : vector<8xf32>
  %d = math.tanh %one : f32
  %e = math.exp %wide : f64
  func.return %c, %d, %e : vector<8xf32>, f32, f64
}

// -----

// Other functions of float32 are computed in float64 lanes. A huge angle goes to the C library.
// CHECK:     func.call @sin_8xf32(%x)
// CHECK:     func.call @atan2_8xf32(%a, %x)
// CHECK:     func.func private @sin_8xf32
// CHECK:       arith.extf %x : vector<8xf32> to vector<8xf64>
// CHECK:       scf.if
// CHECK-NEXT:    native.libm sin
// CHECK:       arith.truncf
func.func @f(%x: vector<8xf32>) -> vector<8xf32> {
  %a = math.sin %x : vector<8xf32>
  %b = math.atan2 %a, %x : vector<8xf32>
  func.return %b : vector<8xf32>
}
