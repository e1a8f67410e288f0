
define internal void @relax() nounwind {
  call void @llvm.x86.sse2.pause()
  ret void
}

define internal i64 @mode() nounwind {
  %slot = alloca i32
  call void @llvm.x86.sse.stmxcsr(ptr %slot)
  %mxcsr = load i32, ptr %slot
  %mode = zext i32 %mxcsr to i64
  ret i64 %mode
}

define internal void @set_mode(i64 %mode) nounwind {
  %slot = alloca i32
  %mxcsr = trunc i64 %mode to i32
  store i32 %mxcsr, ptr %slot
  call void @llvm.x86.sse.ldmxcsr(ptr %slot)
  ret void
}

; It rounds to the nearest and masks every trap. The flags and the flushing of subnormals stay.
define internal i64 @mode_for_kernels(i64 %callers) nounwind {
  %kept = and i64 %callers, u0x807F
  %mode = or i64 %kept, u0x1F80
  ret i64 %mode
}
