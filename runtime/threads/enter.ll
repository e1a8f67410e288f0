; How a call enters compiled code. The file for the architecture has the functions for the
; floating-point mode.

; `call` holds a function, the top of a stack or null, and then the function's frame. Kernels need
; more stack than some threads have, and the caller's mode may trap or round another way.
define i64 @stepwell_enter(ptr %call) nounwind "frame-pointer"="all" {
  %function = load ptr, ptr %call
  %top.at = getelementptr ptr, ptr %call, i64 1
  %top = load ptr, ptr %top.at
  %frame = getelementptr ptr, ptr %call, i64 2
  %theirs = call i64 @mode()
  %ours = call i64 @mode_for_kernels(i64 %theirs)
  call void @change_mode(i64 %theirs, i64 %ours)
  %old = call ptr @llvm.stacksave()
  %stays = icmp eq ptr %top, null
  %new = select i1 %stays, ptr %old, ptr %top
  call void @llvm.stackrestore(ptr %new)
  %status = notail call i64 %function(ptr %frame)
  call void @llvm.stackrestore(ptr %old)
  %after = call i64 @mode()
  call void @change_mode(i64 %after, i64 %theirs)
  ret i64 %status
}

; Setting the mode stalls the CPU, and is seldom needed.
define internal void @change_mode(i64 %old, i64 %new) nounwind {
entry:
  %same = icmp eq i64 %old, %new
  br i1 %same, label %done, label %change

change:
  call void @set_mode(i64 %new)
  br label %done

done:
  ret void
}
