"""The calling convention between compiled code and its callers. docs/format.md describes it.

Saved files hold code that follows it, so a change here needs a new format version.
"""

# The entry points of an object file, and the one function that it imports from the runtime.
MAIN, MEASURE, PARALLEL = "stepwell_main", "stepwell_measure", "stepwell_parallel"
# A frame is an array of 64-bit words. That of MAIN starts with these, and goes on with the inputs,
# the outputs and the sizes.
FIXED_PARAMETERS = "threads", "weights", "state", "arena", "capacity", "report"
FIXED_WORDS = len(FIXED_PARAMETERS)
THREADS, WEIGHTS, STATE, ARENA, CAPACITY, REPORT = range(FIXED_WORDS)
# The report starts with a bad index and its two bounds, or with the bytes that the arena needs.
FAULT_WORDS = 3
# The code asks for an arena of this size if its sizes overflow. None can be so large.
OVERFLOW = 1 << 62
# The weights, the state, the arena and each tensor in them are aligned to this many bytes.
CACHE_LINE = 64
