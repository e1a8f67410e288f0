
define internal void @relax() nounwind {
  call void @llvm.aarch64.isb(i32 15)
  ret void
}

define internal i64 @mode() nounwind {
  %fpcr = call i64 @llvm.aarch64.get.fpcr()
  ret i64 %fpcr
}

define internal void @set_mode(i64 %mode) nounwind {
  call void @llvm.aarch64.set.fpcr(i64 %mode)
  ret void
}

; It rounds to the nearest and traps nothing. The flushing of subnormals stays.
define internal i64 @mode_for_kernels(i64 %callers) nounwind {
  %mode = and i64 %callers, u0x1000000
  ret i64 %mode
}
