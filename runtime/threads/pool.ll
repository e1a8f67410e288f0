; Shares a kernel's tasks among the threads. It serves every compiled function in the process.
;
; A caller posts its job in a free slot, and starts on it. Workers watch the slots, so callers share
; them, and a task may post a job of its own. The tasks are cut into one range for each thread, and
; a thread that runs out takes from the others' ranges. So a job ends even if no worker turns up.
;
; The caller's own work does not grow with the number of threads. It writes one record, and wakes
; one worker, which wakes two more. Each thread works out its own range, and the caller waits on one
; count of finished tasks.
;
; A slot numbers the tasks of all its jobs in one sequence, and its cursors only ever rise. So no
; cursor is reset between jobs, and a worker that comes too late for a job can claim nothing.

; Each part that two threads write is on cache lines of its own.
%Job = type { ptr, ptr, i64, i64, i64, i64, i64 }
; 0: function(begin, end, frame), 1: frame, 2: tasks, 3: grain, 4: ranges,
; 5: the workers below this number may join, 6: the floating-point mode
%Slot = type {
  i64, %Job, [8 x i64],  ; 0: the number after the job's last task, or 0 while it is written
  i64, [15 x i64],       ; 3: the number after the last job's tasks, plus the finished ones of this
  i64, [15 x i64],       ; 5: whether a caller holds the slot
  [64 x [16 x i64]]      ; 7: for each range, the number after the last task that was claimed
}

@slots = internal global [32 x %Slot] zeroinitializer, align 128
@slots.used = internal global i64 0, align 128
@demand = internal global i64 0, align 128  ; the workers that all running jobs together could use

define void @stepwell_parallel(ptr %function, ptr %frame, i64 %tasks, i64 %grain, i64 %wanted) nounwind {
entry:
  %allowed = call i64 @llvm.umin.i64(i64 %wanted, i64 256)
  %chunks = udiv i64 %tasks, %grain
  %threads = call i64 @llvm.umin.i64(i64 %chunks, i64 %allowed)
  %shared = icmp ugt i64 %threads, 1
  br i1 %shared, label %acquire, label %alone

acquire:
  %n = phi i64 [0, %entry], [%n.next, %busy]
  %n.next = add i64 %n, 1
  %slot = getelementptr %Slot, ptr @slots, i64 %n
  %held.at = getelementptr %Slot, ptr %slot, i64 0, i32 5
  %held = atomicrmw xchg ptr %held.at, i64 1 acquire
  %free = icmp eq i64 %held, 0
  br i1 %free, label %count, label %busy

busy:  ; with so many jobs at once, the workers have enough to do
  %more = icmp ult i64 %n.next, 32
  br i1 %more, label %acquire, label %alone

alone:
  call void %function(i64 0, i64 %tasks, ptr %frame)
  ret void

count:
  %used = load atomic i64, ptr @slots.used seq_cst, align 8
  %new = icmp ult i64 %used, %n.next
  br i1 %new, label %announce, label %post

announce:
  atomicrmw umax ptr @slots.used, i64 %n.next seq_cst
  br label %post

post:
  %helpers = sub i64 %threads, 1
  %others = atomicrmw add ptr @demand, i64 %helpers monotonic
  %together = add i64 %others, %threads
  %joining = call i64 @llvm.umin.i64(i64 %together, i64 %allowed)
  call void @start_workers(i64 %joining)
  %ranges = call i64 @llvm.umin.i64(i64 %threads, i64 64)
  %mode = call i64 @mode()
  %job.0 = insertvalue %Job poison, ptr %function, 0
  %job.1 = insertvalue %Job %job.0, ptr %frame, 1
  %job.2 = insertvalue %Job %job.1, i64 %tasks, 2
  %job.3 = insertvalue %Job %job.2, i64 %grain, 3
  %job.4 = insertvalue %Job %job.3, i64 %ranges, 4
  %job.5 = insertvalue %Job %job.4, i64 %joining, 5
  %job = insertvalue %Job %job.5, i64 %mode, 6
  %job.at = getelementptr %Slot, ptr %slot, i64 0, i32 1
  %done.at = getelementptr %Slot, ptr %slot, i64 0, i32 3
  %base = load atomic i64, ptr %done.at monotonic, align 8
  %end = add i64 %base, %tasks
  store atomic i64 0, ptr %slot monotonic, align 8
  fence release
  store volatile %Job %job, ptr %job.at
  store atomic i64 %end, ptr %slot seq_cst, align 8
  call void @wake(i64 1)
  call void @work(ptr %slot, %Job %job, i64 %end, i64 0)
  br label %join

join:
  %spins = phi i64 [0, %post], [%spins.next, %wait]
  %done = load atomic i64, ptr %done.at acquire, align 8
  %finished = icmp eq i64 %done, %end
  br i1 %finished, label %release, label %wait

wait:
  %spins.next = call i64 @spin(i64 %spins)
  br label %join

release:
  atomicrmw sub ptr @demand, i64 %helpers monotonic
  store atomic i64 0, ptr %held.at release, align 8
  ret void
}

; Runs a job's tasks until none is left, from this thread's range first. It claims half of what is
; left in a range: long chunks let a kernel reuse its cache, and short ones even out the load.
define internal void @work(ptr %slot, %Job %job, i64 %end, i64 %self) nounwind {
entry:
  %function = extractvalue %Job %job, 0
  %frame = extractvalue %Job %job, 1
  %tasks = extractvalue %Job %job, 2
  %grain = extractvalue %Job %job, 3
  %ranges = extractvalue %Job %job, 4
  %base = sub i64 %end, %tasks
  %own = urem i64 %self, %ranges
  %done.at = getelementptr %Slot, ptr %slot, i64 0, i32 3
  br label %range

range:
  %r = phi i64 [%own, %entry], [%neighbour, %next]
  %r.next = add i64 %r, 1
  %before = mul i64 %tasks, %r
  %through = add i64 %before, %tasks
  %from = udiv i64 %before, %ranges
  %to = udiv i64 %through, %ranges
  %start = add i64 %base, %from
  %stop = add i64 %base, %to
  %cursor.at = getelementptr %Slot, ptr %slot, i64 0, i32 7, i64 %r
  br label %claim

claim:
  %ran = phi i64 [0, %range], [%ran, %take], [%ran.next, %run]
  %cursor = load atomic i64, ptr %cursor.at monotonic, align 8
  %first = call i64 @llvm.umax.i64(i64 %cursor, i64 %start)
  %any = icmp ult i64 %first, %stop
  br i1 %any, label %take, label %exhausted

take:
  %left = sub i64 %stop, %first
  %half = lshr i64 %left, 1
  %worthwhile = call i64 @llvm.umax.i64(i64 %half, i64 %grain)
  %chunk = call i64 @llvm.umin.i64(i64 %worthwhile, i64 %left)
  %past = add i64 %first, %chunk
  %exchange = cmpxchg ptr %cursor.at, i64 %cursor, i64 %past monotonic monotonic
  %claimed = extractvalue { i64, i1 } %exchange, 1
  br i1 %claimed, label %run, label %claim

run:
  %task = sub i64 %first, %base
  %task.past = add i64 %task, %chunk
  call void %function(i64 %task, i64 %task.past, ptr %frame)
  %ran.next = add i64 %ran, %chunk
  br label %claim

exhausted:
  %idle = icmp eq i64 %ran, 0
  br i1 %idle, label %next, label %report

report:
  atomicrmw add ptr %done.at, i64 %ran release
  br label %next

next:
  %neighbour = urem i64 %r.next, %ranges
  %done = load atomic i64, ptr %done.at monotonic, align 8
  %finished = icmp uge i64 %done, %end
  %around = icmp eq i64 %neighbour, %own
  %leaves = or i1 %finished, %around
  br i1 %leaves, label %leave, label %range

leave:
  ret void
}

; Whether a slot has a job that this worker has not `seen`, which holds a number for each slot.
define internal i1 @has_news(ptr %seen) nounwind {
entry:
  %used = load atomic i64, ptr @slots.used seq_cst, align 8
  br label %loop

loop:
  %n = phi i64 [0, %entry], [%n.next, %look]
  %more = icmp ult i64 %n, %used
  br i1 %more, label %look, label %done

look:
  %n.next = add i64 %n, 1
  %slot = getelementptr %Slot, ptr @slots, i64 %n
  %seen.at = getelementptr i64, ptr %seen, i64 %n
  %end = load atomic i64, ptr %slot seq_cst, align 8
  %last = load i64, ptr %seen.at
  %new = icmp ugt i64 %end, %last
  br i1 %new, label %done, label %loop

done:
  ret i1 %more
}

; A worker joins each new job that it may. Returns whether there was one.
define internal i1 @help(i64 %self, ptr %seen) nounwind {
entry:
  %used = load atomic i64, ptr @slots.used seq_cst, align 8
  br label %loop

loop:
  %n = phi i64 [0, %entry], [%n.next, %next]
  %helped = phi i1 [false, %entry], [%helped.next, %next]
  %more = icmp ult i64 %n, %used
  br i1 %more, label %look, label %done

look:
  %slot = getelementptr %Slot, ptr @slots, i64 %n
  %seen.at = getelementptr i64, ptr %seen, i64 %n
  %end = load atomic i64, ptr %slot seq_cst, align 8
  %last = load i64, ptr %seen.at
  %new = icmp ugt i64 %end, %last
  br i1 %new, label %read, label %next

read:  ; the copy is whole only if no other job was posted meanwhile
  store i64 %end, ptr %seen.at
  %job.at = getelementptr %Slot, ptr %slot, i64 0, i32 1
  %job = load volatile %Job, ptr %job.at
  fence acquire
  %again = load atomic i64, ptr %slot monotonic, align 8
  %whole = icmp eq i64 %again, %end
  %joining = extractvalue %Job %job, 5
  %invited = icmp ult i64 %self, %joining
  %joins = and i1 %whole, %invited
  br i1 %joins, label %work, label %next

work:  ; in the caller's mode, or a result would depend on which thread computes it
  call void @wake_children(i64 %self, i64 %joining)
  %callers = extractvalue %Job %job, 6
  %own = call i64 @mode()
  call void @change_mode(i64 %own, i64 %callers)
  call void @work(ptr %slot, %Job %job, i64 %end, i64 %self)
  br label %next

next:
  %helped.next = phi i1 [%helped, %look], [%helped, %read], [true, %work]
  %n.next = add i64 %n, 1
  br label %loop

done:
  ret i1 %helped
}

; A forked child has none of its parent's threads and jobs. It starts workers when it needs them.
define void @stepwell_forget_workers() nounwind {
  %end = getelementptr [32 x %Slot], ptr null, i64 1
  %bytes = ptrtoint ptr %end to i64
  call void @llvm.memset.p0.i64(ptr @slots, i8 0, i64 %bytes, i1 false)
  store i64 0, ptr @demand
  call void @forget_threads()
  ret void
}
