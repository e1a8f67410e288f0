; The worker threads, shared by every compiled function in the process.
;
; The caller cuts a job's tasks into one range for each thread, offers the job to the workers, and
; starts on its own range. A thread that runs out takes from the others' ranges. So the job ends
; even if no worker ever turns up, and the caller waits only for those that did.
;
; The file for the architecture is appended. It has @relax, the hint for a spin loop, and the
; functions for the floating-point mode.

; Each part that two threads write is on cache lines of its own. The mutex and the condition are
; opaque, and larger than on any system.
%Worker = type {
  i64, [15 x i64],  ; 0: state, one of idle (0), offered (1) and working (2)
  i64,              ; 2: the next task in this thread's range
  i64, [14 x i64],  ; 3: the end of that range
  i64,              ; 5: asleep
  i64, [14 x i64],  ; 6: started
  [16 x i64],       ; 8: mutex
  [16 x i64]        ; 9: condition
}
%Job = type { ptr, ptr, i64, i64, i64 }  ; function(begin, end, frame), frame, grain, threads, mode

@workers = internal global [256 x %Worker] zeroinitializer, align 128  ; 0 is the caller
@job = internal global %Job zeroinitializer, align 128
@busy = internal global i64 0, align 128
@refused = internal global i64 0  ; the millisecond in which the system last refused a thread
; Two sets of cores. A worker that would inherit the first gets the second.
@bound = internal global [16 x i64] zeroinitializer
@unbound = internal global [16 x i64] zeroinitializer

declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_attr_init(ptr)
declare i32 @pthread_attr_setstacksize(ptr, i64)
declare i32 @pthread_attr_destroy(ptr)
declare i32 @pthread_mutex_init(ptr, ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_cond_init(ptr, ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_cond_signal(ptr)
declare i32 @pthread_sigmask(i32, ptr, ptr)
declare i32 @sigfillset(ptr)
declare i32 @sigdelset(ptr, i32)
declare i32 @sched_yield()
declare i32 @gettimeofday(ptr, ptr)
declare i32 @memcmp(ptr, ptr, i64)
; Only Linux has these.
declare extern_weak i32 @pthread_getaffinity_np(ptr, i64, ptr)
declare extern_weak i32 @pthread_setaffinity_np(ptr, i64, ptr)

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

define void @stepwell_parallel(ptr %function, ptr %frame, i64 %tasks, i64 %grain, i64 %wanted) nounwind {
entry:
  %lots = udiv i64 %tasks, %grain
  %useful = call i64 @llvm.umin.i64(i64 %lots, i64 %wanted)
  %threads = call i64 @llvm.umin.i64(i64 %useful, i64 256)
  %shared = icmp ugt i64 %threads, 1
  br i1 %shared, label %acquire, label %alone

acquire:  ; while another call has the workers, the cores are in use anyway
  %taken = atomicrmw xchg ptr @busy, i64 1 acquire
  %free = icmp eq i64 %taken, 0
  br i1 %free, label %publish, label %alone

alone:
  call void %function(i64 0, i64 %tasks, ptr %frame)
  ret void

publish:
  %job.0 = insertvalue %Job poison, ptr %function, 0
  %job.1 = insertvalue %Job %job.0, ptr %frame, 1
  %job.2 = insertvalue %Job %job.1, i64 %grain, 2
  %job.3 = insertvalue %Job %job.2, i64 %threads, 3
  %mode = call i64 @mode()
  %job.4 = insertvalue %Job %job.3, i64 %mode, 4
  store %Job %job.4, ptr @job
  br label %deal

deal:
  %d = phi i64 [0, %publish], [%d.next, %deal]
  %begin = phi i64 [0, %publish], [%end, %deal]
  %d.next = add i64 %d, 1
  %scaled = mul i64 %tasks, %d.next
  %end = udiv i64 %scaled, %threads
  %next.at = getelementptr %Worker, ptr @workers, i64 %d, i32 2
  %end.at = getelementptr %Worker, ptr @workers, i64 %d, i32 3
  store i64 %begin, ptr %next.at
  store i64 %end, ptr %end.at
  %dealt = icmp eq i64 %d.next, %threads
  br i1 %dealt, label %invite, label %deal

invite:
  %i = phi i64 [1, %deal], [%i.next, %invite]
  call void @offer(i64 %i)
  %i.next = add i64 %i, 1
  %invited = icmp eq i64 %i.next, %threads
  br i1 %invited, label %work, label %invite

work:
  call void @work(i64 0)
  br label %collect

collect:
  %c = phi i64 [1, %work], [%c.next, %collect]
  call void @withdraw(i64 %c)
  %c.next = add i64 %c, 1
  %collected = icmp eq i64 %c.next, %threads
  br i1 %collected, label %release, label %collect

release:
  store atomic i64 0, ptr @busy release, align 8
  ret void
}

; A forked child has none of its parent's threads. It starts its own when it needs them.
define void @stepwell_forget_workers() nounwind {
  %end = getelementptr [256 x %Worker], ptr null, i64 1
  %bytes = ptrtoint ptr %end to i64
  call void @llvm.memset.p0.i64(ptr @workers, i8 0, i64 %bytes, i1 false)
  store i64 0, ptr @busy
  ret void
}

; OpenMP binds the thread that starts the workers to one core, and they would all inherit that.
define void @stepwell_unbind(ptr %bound, ptr %unbound) nounwind {
  call void @llvm.memcpy.p0.p0.i64(ptr @unbound, ptr %unbound, i64 128, i1 false)
  call void @llvm.memcpy.p0.p0.i64(ptr @bound, ptr %bound, i64 128, i1 false)
  ret void
}

; Runs tasks until none is left, from this thread's range first. It claims half of what is left in
; a range: long lots let a kernel reuse its cache, and the short ones at the end even out the load.
define internal void @work(i64 %self) nounwind {
entry:
  %job = load %Job, ptr @job
  %function = extractvalue %Job %job, 0
  %frame = extractvalue %Job %job, 1
  %grain = extractvalue %Job %job, 2
  %threads = extractvalue %Job %job, 3
  br label %range

range:
  %owner = phi i64 [%self, %entry], [%neighbour, %exhausted]
  %next.at = getelementptr %Worker, ptr @workers, i64 %owner, i32 2
  %end.at = getelementptr %Worker, ptr @workers, i64 %owner, i32 3
  %end = load i64, ptr %end.at
  br label %claim

claim:
  %seen = load atomic i64, ptr %next.at monotonic, align 8
  %left = sub i64 %end, %seen
  %any = icmp sgt i64 %left, 0
  br i1 %any, label %take, label %exhausted

take:
  %half = lshr i64 %left, 1
  %lot = call i64 @llvm.umax.i64(i64 %half, i64 %grain)
  %first = atomicrmw add ptr %next.at, i64 %lot monotonic
  %claimed = icmp ult i64 %first, %end
  br i1 %claimed, label %run, label %exhausted

run:
  %past = add i64 %first, %lot
  %last = call i64 @llvm.umin.i64(i64 %past, i64 %end)
  call void %function(i64 %first, i64 %last, ptr %frame)
  br label %claim

exhausted:
  %following = add i64 %owner, 1
  %neighbour = urem i64 %following, %threads
  %around = icmp eq i64 %neighbour, %self
  br i1 %around, label %done, label %range

done:
  ret void
}

; Offers the job to a worker, which is started or woken if need be.
define internal void @offer(i64 %index) nounwind {
entry:
  %state = getelementptr %Worker, ptr @workers, i64 %index, i32 0
  %asleep.at = getelementptr %Worker, ptr @workers, i64 %index, i32 5
  %started.at = getelementptr %Worker, ptr @workers, i64 %index, i32 6
  %mutex = getelementptr %Worker, ptr @workers, i64 %index, i32 8
  %condition = getelementptr %Worker, ptr @workers, i64 %index, i32 9
  store atomic i64 1, ptr %state seq_cst, align 8
  %started = load i64, ptr %started.at
  %new = icmp eq i64 %started, 0
  br i1 %new, label %start, label %look

start:
  call void @start(i64 %index)
  ret void

look:
  %asleep = load atomic i64, ptr %asleep.at seq_cst, align 8
  %awake = icmp eq i64 %asleep, 0
  br i1 %awake, label %done, label %wake

wake:
  call i32 @pthread_mutex_lock(ptr %mutex)
  call i32 @pthread_cond_signal(ptr %condition)
  call i32 @pthread_mutex_unlock(ptr %mutex)
  br label %done

done:
  ret void
}

; If the system refuses the thread, the others do its share. Being refused takes as long as a small
; kernel, so the next try waits for the next millisecond.
define internal void @start(i64 %index) nounwind {
entry:
  %time = alloca { i64, i32 }
  %attributes = alloca [32 x i64]
  %blocked = alloca [16 x i64]
  %callers = alloca [16 x i64]
  %thread.at = alloca ptr
  call i32 @gettimeofday(ptr %time, ptr null)
  %clock = load { i64, i32 }, ptr %time
  %seconds = extractvalue { i64, i32 } %clock, 0
  %micros = extractvalue { i64, i32 } %clock, 1
  %millis = udiv i32 %micros, 1000
  %part = zext i32 %millis to i64
  %whole = mul i64 %seconds, 1000
  %now = add i64 %whole, %part
  %refused = load i64, ptr @refused
  %early = icmp eq i64 %now, %refused
  br i1 %early, label %done, label %create

create:
  %mutex = getelementptr %Worker, ptr @workers, i64 %index, i32 8
  %condition = getelementptr %Worker, ptr @workers, i64 %index, i32 9
  call i32 @pthread_mutex_init(ptr %mutex, ptr null)
  call i32 @pthread_cond_init(ptr %condition, ptr null)
  call i32 @pthread_attr_init(ptr %attributes)
  call i32 @pthread_attr_setstacksize(ptr %attributes, i64 8388608)  ; kernels keep up to 2 MB there
  ; The worker inherits this mask, so signals go to the program's own threads. Those for a fault
  ; stay open, or a crash would bypass the handler that reports it.
  call i32 @sigfillset(ptr %blocked)
  call i32 @sigdelset(ptr %blocked, i32 4)  ; SIGILL
  call i32 @sigdelset(ptr %blocked, i32 7)  ; SIGBUS
  call i32 @sigdelset(ptr %blocked, i32 8)  ; SIGFPE
  call i32 @sigdelset(ptr %blocked, i32 11)  ; SIGSEGV
  call void @set_signal_mask(ptr %blocked, ptr %callers)
  %argument = inttoptr i64 %index to ptr
  %error = call i32 @pthread_create(ptr %thread.at, ptr %attributes, ptr @serve, ptr %argument)
  call void @set_signal_mask(ptr %callers, ptr null)
  call i32 @pthread_attr_destroy(ptr %attributes)
  %created = icmp eq i32 %error, 0
  br i1 %created, label %started, label %failed

started:
  %started.at = getelementptr %Worker, ptr @workers, i64 %index, i32 6
  store i64 1, ptr %started.at
  %thread = load ptr, ptr %thread.at
  call void @unbind(ptr %thread)
  br label %done

failed:
  store i64 %now, ptr @refused
  br label %done

done:
  ret void
}

; SIG_SETMASK is 3 on macOS. Linux refuses that number, and has it as 2.
define internal void @set_signal_mask(ptr %new, ptr %old) nounwind {
entry:
  %error = call i32 @pthread_sigmask(i32 3, ptr %new, ptr %old)
  %set = icmp eq i32 %error, 0
  br i1 %set, label %done, label %linux

linux:
  call i32 @pthread_sigmask(i32 2, ptr %new, ptr %old)
  br label %done

done:
  ret void
}

define internal void @unbind(ptr %thread) nounwind {
entry:
  %inherited = alloca [16 x i64]
  %can.get = icmp ne ptr @pthread_getaffinity_np, null
  %can.set = icmp ne ptr @pthread_setaffinity_np, null
  %can = and i1 %can.get, %can.set
  br i1 %can, label %compare, label %done

compare:
  %error = call i32 @pthread_getaffinity_np(ptr %thread, i64 128, ptr %inherited)
  %difference = call i32 @memcmp(ptr %inherited, ptr @bound, i64 128)
  %either = or i32 %error, %difference
  %is.bound = icmp eq i32 %either, 0
  br i1 %is.bound, label %widen, label %done

widen:
  call i32 @pthread_setaffinity_np(ptr %thread, i64 128, ptr @unbound)
  br label %done

done:
  ret void
}

; Takes the offer back, or if the worker has accepted it, waits for it to finish.
define internal void @withdraw(i64 %index) nounwind {
entry:
  %state = getelementptr %Worker, ptr @workers, i64 %index, i32 0
  cmpxchg ptr %state, i64 1, i64 0 seq_cst seq_cst
  br label %poll

poll:
  %spins = phi i64 [0, %entry], [%spins.next, %wait]
  %now = load atomic i64, ptr %state acquire, align 8
  %idle = icmp eq i64 %now, 0
  br i1 %idle, label %done, label %wait

wait:
  %spins.next = call i64 @spin(i64 %spins)
  br label %poll

done:
  ret void
}

; A worker's life. It spins for about a millisecond, which bridges the gap between two kernels,
; and then sleeps.
define internal ptr @serve(ptr %argument) nounwind {
entry:
  %index = ptrtoint ptr %argument to i64
  %state = getelementptr %Worker, ptr @workers, i64 %index, i32 0
  %asleep = getelementptr %Worker, ptr @workers, i64 %index, i32 5
  %mutex = getelementptr %Worker, ptr @workers, i64 %index, i32 8
  %condition = getelementptr %Worker, ptr @workers, i64 %index, i32 9
  br label %poll

poll:
  %spins = phi i64 [0, %entry], [0, %accept], [0, %work], [%spins.next, %wait], [0, %woken]
  %now = load atomic i64, ptr %state monotonic, align 8
  %offered = icmp eq i64 %now, 1
  br i1 %offered, label %accept, label %wait

accept:
  %exchange = cmpxchg ptr %state, i64 1, i64 2 seq_cst seq_cst
  %accepted = extractvalue { i64, i1 } %exchange, 1
  br i1 %accepted, label %work, label %poll

work:  ; in the caller's mode, or a result would depend on which thread computes it
  %mode.at = getelementptr %Job, ptr @job, i64 0, i32 4
  %callers = load i64, ptr %mode.at
  %own = call i64 @mode()
  call void @change_mode(i64 %own, i64 %callers)
  call void @work(i64 %index)
  store atomic i64 0, ptr %state release, align 8
  br label %poll

wait:
  %spins.next = call i64 @spin(i64 %spins)
  %patient = icmp ult i64 %spins.next, 32768
  br i1 %patient, label %poll, label %doze

doze:  ; an offer either sees the flag and signals, or is seen here
  call i32 @pthread_mutex_lock(ptr %mutex)
  store atomic i64 1, ptr %asleep seq_cst, align 8
  %last = load atomic i64, ptr %state seq_cst, align 8
  %idle = icmp eq i64 %last, 0
  br i1 %idle, label %sleep, label %woken

sleep:
  call i32 @pthread_cond_wait(ptr %condition, ptr %mutex)
  br label %woken

woken:
  store atomic i64 0, ptr %asleep seq_cst, align 8
  call i32 @pthread_mutex_unlock(ptr %mutex)
  br label %poll
}

; One turn of a spin loop. Now and then it yields, in case the awaited thread needs this core.
define internal i64 @spin(i64 %spins) nounwind {
entry:
  call void @relax()
  %next = add i64 %spins, 1
  %phase = and i64 %next, 255
  %due = icmp eq i64 %phase, 0
  br i1 %due, label %yield, label %done

yield:
  call i32 @sched_yield()
  br label %done

done:
  ret i64 %next
}
