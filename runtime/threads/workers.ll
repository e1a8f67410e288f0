; The life of the worker threads: they start, spin, sleep and wake. pool.ll gives them their work.
;
; The file for the architecture has @relax, the hint for a spin loop.

; The mutex and the condition are opaque, and larger than on any system.
%Worker = type {
  i64, [15 x i64],  ; 0: asleep
  [16 x i64],       ; 2: mutex
  [16 x i64]        ; 3: condition
}

@workers = internal global [256 x %Worker] zeroinitializer, align 128  ; 0 stands for the caller
@started = internal global i64 1, align 128  ; the workers below this number exist
@starting = internal global i64 0  ; whether a thread is starting some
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

; OpenMP binds the thread that starts the workers to one core, and they would all inherit that.
define void @stepwell_unbind(ptr %bound, ptr %unbound) nounwind {
  call void @llvm.memcpy.p0.p0.i64(ptr @unbound, ptr %unbound, i64 128, i1 false)
  call void @llvm.memcpy.p0.p0.i64(ptr @bound, ptr %bound, i64 128, i1 false)
  ret void
}

define internal void @forget_threads() nounwind {
  %end = getelementptr [256 x %Worker], ptr null, i64 1
  %bytes = ptrtoint ptr %end to i64
  call void @llvm.memset.p0.i64(ptr @workers, i8 0, i64 %bytes, i1 false)
  store i64 0, ptr @starting
  store i64 1, ptr @started
  ret void
}

; Starts the workers below `count` that do not exist yet, unless another thread is doing so.
define internal void @start_workers(i64 %count) nounwind {
entry:
  %started = load atomic i64, ptr @started monotonic, align 8
  %enough = icmp uge i64 %started, %count
  br i1 %enough, label %done, label %lock

lock:
  %held = atomicrmw xchg ptr @starting, i64 1 acquire
  %free = icmp eq i64 %held, 0
  br i1 %free, label %loop, label %done

loop:
  %index = load atomic i64, ptr @started monotonic, align 8
  %missing = icmp ult i64 %index, %count
  br i1 %missing, label %start, label %unlock

start:
  %runs = call i1 @start(i64 %index)
  br i1 %runs, label %next, label %unlock

next:
  atomicrmw add ptr @started, i64 1 monotonic
  br label %loop

unlock:
  store atomic i64 0, ptr @starting release, align 8
  br label %done

done:
  ret void
}

; If the system refuses the thread, the others do its share. Being refused takes as long as a small
; kernel, so the next try waits for the next millisecond.
define internal i1 @start(i64 %index) nounwind {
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
  %mutex = getelementptr %Worker, ptr @workers, i64 %index, i32 2
  %condition = getelementptr %Worker, ptr @workers, i64 %index, i32 3
  call i32 @pthread_mutex_init(ptr %mutex, ptr null)
  call i32 @pthread_cond_init(ptr %condition, ptr null)
  call i32 @pthread_attr_init(ptr %attributes)
  call i32 @pthread_attr_setstacksize(ptr %attributes, i64 8388608)  ; kernels keep up to 3 MB there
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
  %thread = load ptr, ptr %thread.at
  call void @unbind(ptr %thread)
  br label %done

failed:
  store i64 %now, ptr @refused
  br label %done

done:
  %runs = phi i1 [false, %entry], [true, %started], [false, %failed]
  ret i1 %runs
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

; The workers form a binary tree, so that waking all takes as many steps as it is deep.
define internal void @wake_children(i64 %self, i64 %joining) nounwind {
entry:
  %first = shl i64 %self, 1
  %past = add i64 %first, 2
  %stop = call i64 @llvm.umin.i64(i64 %past, i64 %joining)
  br label %loop

loop:
  %child = phi i64 [%first, %entry], [%child.next, %wake]
  %more = icmp ult i64 %child, %stop
  br i1 %more, label %wake, label %done

wake:
  call void @wake(i64 %child)
  %child.next = add i64 %child, 1
  br label %loop

done:
  ret void
}

define internal void @wake(i64 %index) nounwind {
entry:
  %asleep.at = getelementptr %Worker, ptr @workers, i64 %index, i32 0
  %mutex = getelementptr %Worker, ptr @workers, i64 %index, i32 2
  %condition = getelementptr %Worker, ptr @workers, i64 %index, i32 3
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

; A worker's life. It spins for about a millisecond, which bridges the gap between two kernels,
; and then sleeps.
define internal ptr @serve(ptr %argument) nounwind {
entry:
  %seen = alloca [32 x i64]
  store [32 x i64] zeroinitializer, ptr %seen
  %index = ptrtoint ptr %argument to i64
  %asleep = getelementptr %Worker, ptr @workers, i64 %index, i32 0
  %mutex = getelementptr %Worker, ptr @workers, i64 %index, i32 2
  %condition = getelementptr %Worker, ptr @workers, i64 %index, i32 3
  br label %poll

poll:
  %spins = phi i64 [0, %entry], [0, %poll], [%spins.next, %wait], [0, %woken]
  %helped = call i1 @help(i64 %index, ptr %seen)
  br i1 %helped, label %poll, label %wait

wait:
  %spins.next = call i64 @spin(i64 %spins)
  %patient = icmp ult i64 %spins.next, 32768
  br i1 %patient, label %poll, label %doze

doze:  ; whoever posts a job either sees the flag and signals, or has the job seen here
  call i32 @pthread_mutex_lock(ptr %mutex)
  store atomic i64 1, ptr %asleep seq_cst, align 8
  %news = call i1 @has_news(ptr %seen)
  br i1 %news, label %woken, label %sleep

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
