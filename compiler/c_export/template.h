/* A model that Stepwell has compiled for ${target}. For C99 and C++.
 *
 *     cc program.c ${name}.o -lm -lpthread
 *
 * A function that returns an int gives 0 on success. Otherwise the session's `error` says why.
 */
#ifndef STEPWELL_${name}_H
#define STEPWELL_${name}_H

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#ifdef __x86_64__
#include <cpuid.h>
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* The dynamic sizes, and the tensors, which are dense and in row-major order.
 * One that is written in place must overlap no other. */
typedef struct {
    @input_members
} ${name}_inputs;

typedef struct {
    @output_members
} ${name}_outputs;

/* For one call at a time. Each session has its own state, and all share the mapped weights. */
typedef struct {
    char error[1024];
    /* The rest is private. */
    unsigned char *file;
    void *state, *arena, *stack;
    int64_t threads, arena_bytes;
} ${name}_session;

/* `path` is that of ${name}.weights. With 0 threads, there is one for each core that is online. */
static inline int ${name}_open(${name}_session *session, const char *path, int threads);

/* Reads all the weights, and checks them against their checksum. */
static inline int ${name}_verify(${name}_session *session);

/* The outputs belong to the caller. */
static inline int ${name}_run(${name}_session *session, const ${name}_inputs *in,
    ${name}_outputs *out);

static inline void ${name}_free(${name}_outputs *out);

static inline void ${name}_close(${name}_session *session);

/* ---- All that follows is private. ---- */

int64_t ${measure}(int64_t *frame);
int64_t ${main}(int64_t *frame);
int64_t ${enter}(int64_t *call);
void ${forget_workers}(void);

typedef struct {
    void *data;
    int64_t *shape;
    int rank, element_bytes, is_found;
} ${name}_output_;

static inline int ${name}_fail_(${name}_session *session, const char *format, ...) {
    va_list values;
    va_start(values, format);
    vsnprintf(session->error, sizeof session->error, format, values);
    va_end(values);
    return 1;
}

static inline int64_t ${name}_word_(const void *pointer) {
    return (int64_t)(intptr_t)pointer;
}

/* The first address in a block that starts a cache line. */
static inline unsigned char *${name}_aligned_(void *block) {
    return (unsigned char *)block + (0 - (uintptr_t)block) % 64;
}

static inline const char *${name}_missing_feature_(void) {
#ifdef __x86_64__
    static const struct { const char *name; unsigned leaf, subleaf, word, bit; } needs[] = {
        @features
        {NULL, 0, 0, 0, 0},
    };
    __builtin_cpu_init();
    for (int n = 0; needs[n].name; n++) {
        unsigned r[4] = {0, 0, 0, 0};
        __get_cpuid_count(needs[n].leaf, needs[n].subleaf, &r[0], &r[1], &r[2], &r[3]);
        if (!(r[needs[n].word] >> needs[n].bit & 1)) return needs[n].name;
        /* The system has to save the wider registers, too. */
        if (!strcmp(needs[n].name, "avx") && !__builtin_cpu_supports("avx")) return "avx";
        if (!strcmp(needs[n].name, "avx512f") && !__builtin_cpu_supports("avx512f"))
            return "avx512f";
    }
#endif
    return NULL;
}

static inline void ${name}_prepare_for_fork_(void) {
    pthread_atfork(NULL, NULL, ${forget_workers});
}

static inline int ${name}_map_(${name}_session *session, const char *path) {
    static const char prefix[] = ${prefix};
    struct stat facts;
    int descriptor = open(path, O_RDONLY | O_NONBLOCK);
    if (descriptor < 0) return ${name}_fail_(session, "Cannot read %s: %s.", path, strerror(errno));
    bool fits = !fstat(descriptor, &facts) && facts.st_size == ${file_bytes};
    void *file = fits ? mmap(NULL, ${file_bytes}, PROT_READ, MAP_SHARED, descriptor, 0) : NULL;
    int why = errno;
    close(descriptor);
    if (file == MAP_FAILED)
        return ${name}_fail_(session, "Cannot map %s: %s.", path, strerror(why));
    session->file = (unsigned char *)file;
    if (!file || memcmp(file, prefix, sizeof prefix - 1))
        return ${name}_fail_(session, "%s is truncated, damaged or from another export. "
            "Use the ${name}.weights that came with ${name}.o.", path);
#ifdef MADV_HUGEPAGE
    madvise(file, ${file_bytes}, MADV_HUGEPAGE);
#endif
    return 0;
}

static inline int ${name}_open(${name}_session *session, const char *path, int threads) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    const char *missing = ${name}_missing_feature_();
    memset(session, 0, sizeof *session);
    if (missing)
        return ${name}_fail_(session, "The code for ${target} needs %s, which this CPU lacks. "
            "Export the model for a target that it can run.", missing);
    if (threads < 0) return ${name}_fail_(session, "threads is %d. Give 0 or more.", threads);
    int status = ${name}_map_(session, path);
    if (!status && !(session->state = malloc(${state_bytes} + 64)))
        status = ${name}_fail_(session, "There is no memory for the model's state.");
    if (!status && !(session->stack = malloc(${stack_bytes} + 64)))
        status = ${name}_fail_(session, "There is no memory for the kernels' stack.");
    if (status) {
        ${name}_close(session);
        return status;
    }
    memcpy(${name}_aligned_(session->state), session->file + ${state_start}, ${state_bytes});
    long cores = threads ? threads : sysconf(_SC_NPROCESSORS_ONLN);
    session->threads = cores > 0 ? cores : 1;
    pthread_once(&once, ${name}_prepare_for_fork_);
    return 0;
}

static inline uint32_t ${name}_crc32_(const unsigned char *data, size_t bytes) {
    uint32_t table[256], crc = 0xffffffffu;
    for (uint32_t n = 0; n < 256; n++) {
        table[n] = n;
        for (int bit = 0; bit < 8; bit++) table[n] = table[n] >> 1 ^ (table[n] & 1) * 0xedb88320u;
    }
    for (size_t n = 0; n < bytes; n++) crc = table[(crc ^ data[n]) & 255] ^ crc >> 8;
    return ~crc;
}

static inline int ${name}_verify(${name}_session *session) {
    if (!session->file) return ${name}_fail_(session, "The session is not open.");
    if (${name}_crc32_(session->file + ${weights_start}, ${weights_bytes}) != ${weights_crc}u
        || ${name}_crc32_(session->file + ${state_start}, ${state_bytes}) != ${state_crc}u)
        return ${name}_fail_(session, "The weights are damaged. Copy ${name}.weights again.");
    return 0;
}

static inline int ${name}_make_room_(${name}_session *session, int64_t bytes) {
    if (session->arena && bytes >= 0 && bytes <= session->arena_bytes) return 0;
    free(session->arena);
    session->arena = bytes >= 0 ? malloc((size_t)bytes + 64) : NULL;
    session->arena_bytes = session->arena ? bytes : 0;
    if (session->arena) return 0;
    return ${name}_fail_(session, "These sizes need %lld bytes, which cannot be allocated.",
        (long long)bytes);
}

/* Takes the output's shape from `extents`, and copies its elements from `source` if there is one. */
static inline int ${name}_allocate_(${name}_session *session, ${name}_output_ *output,
    const int64_t *extents, const void *source) {
    size_t bytes = (size_t)output->element_bytes;
    bool overflows = false;
    for (int axis = 0; axis < output->rank; axis++)
        overflows |= __builtin_mul_overflow(bytes, output->shape[axis] = extents[axis], &bytes);
    if (overflows || !(output->data = malloc(bytes ? bytes : 1)))
        return ${name}_fail_(session, "There is no memory for an output of these sizes.");
    if (source) memcpy(output->data, source, bytes);
    return 0;
}

/* Runs the code until it has had enough memory. A call that fails has written nothing. */
static inline int ${name}_execute_(${name}_session *session, int64_t *call, int64_t *report) {
    /* The cause is an index, a condition or the arena. */
    static const struct { char cause; const char *message; } faults[] = {
        @faults
        {0, NULL},
    };
    int64_t *frame = call + 2;
    call[0] = (int64_t)(intptr_t)${main};
    call[1] = ${name}_word_(${name}_aligned_(session->stack) + ${stack_bytes});
    for (;;) {
        frame[0] = session->threads;
        frame[1] = ${name}_word_(session->file + ${weights_start});
        frame[2] = ${name}_word_(${name}_aligned_(session->state));
        frame[3] = ${name}_word_(${name}_aligned_(session->arena));
        frame[4] = session->arena_bytes;
        frame[5] = ${name}_word_(report);
        int64_t fault = ${enter}(call) - 1, twice = 2 * session->arena_bytes;
        if (fault < 0) return 0;
        if (faults[fault].cause == 'i')
            return ${name}_fail_(session, "%s that is out of range: %lld, where %lld to %lld is "
                "expected.", faults[fault].message, (long long)report[0], (long long)report[1],
                (long long)report[2] - 1);
        if (faults[fault].cause == 'c')
            return ${name}_fail_(session, "%s.", faults[fault].message);
        if (${name}_make_room_(session, report[0] > twice ? report[0] : twice)) return 1;
    }
}

static inline int ${name}_call_(${name}_session *session, const ${name}_inputs *in,
    ${name}_output_ *outputs) {
    enum { SIZES_ = ${size_count}, INPUTS_ = ${input_count}, OUTPUTS_ = ${output_count} };
    static const char *const requirements[] = {
        @requirements
        NULL,
    };
    const struct { int64_t value, least, most; const char *name; } sizes[] = {
        @sizes
        {0, 0, 0, NULL},
    };
    const struct { const void *data; int is_empty; const char *name; } inputs[] = {
        @inputs
        {in, 0, NULL},
    };
    int64_t question[1 + SIZES_], answers[1 + ${requirement_count} + ${rank_sum}];
    int64_t call[2 + 6 + INPUTS_ + OUTPUTS_ + SIZES_], *frame = call + 2;
    int64_t report[${found_start} + OUTPUTS_ + ${rank_sum}] = {0};

    if (!session->file) return ${name}_fail_(session, "The session is not open.");
    for (int n = 0; sizes[n].name; n++) {
        if (sizes[n].value < sizes[n].least || sizes[n].value > sizes[n].most)
            return ${name}_fail_(session, "%s is %lld, but was compiled for %s %lld.",
                sizes[n].name, (long long)sizes[n].value,
                sizes[n].value < sizes[n].least ? "at least" : "at most",
                (long long)(sizes[n].value < sizes[n].least ? sizes[n].least : sizes[n].most));
        question[1 + n] = frame[6 + INPUTS_ + OUTPUTS_ + n] = sizes[n].value;
    }
    for (int n = 0; inputs[n].name; n++) {
        if (!inputs[n].data && !inputs[n].is_empty)
            return ${name}_fail_(session, "%s is not set.", inputs[n].name);
        frame[6 + n] = ${name}_word_(inputs[n].data);
    }

    question[0] = ${name}_word_(answers);
    ${measure}(question);
    if (answers[0] >= (int64_t)1 << 62)
        return ${name}_fail_(session, "These sizes overflow 64 bits.");
    const int64_t *next = answers + 1;
    for (int n = 0; requirements[n]; n++)
        if (*next++ < 0) return ${name}_fail_(session, "%s.", requirements[n]);
    for (int n = 0; outputs[n].shape; n++) {
        if (!outputs[n].is_found) {
            if (${name}_allocate_(session, &outputs[n], next, NULL)) return 1;
            next += outputs[n].rank;
        }
        frame[6 + INPUTS_ + n] = ${name}_word_(outputs[n].data);
    }
    if (${name}_make_room_(session, answers[0]) || ${name}_execute_(session, call, report))
        return 1;

    /* An output whose shape depends on data lies in the arena. */
    next = report + ${found_start};
    for (int n = 0; outputs[n].shape; n++) {
        if (!outputs[n].is_found) continue;
        const unsigned char *source = ${name}_aligned_(session->arena) + next[0];
        if (${name}_allocate_(session, &outputs[n], next + 1, source)) return 1;
        next += 1 + outputs[n].rank;
    }
    return 0;
}

static inline int ${name}_run(${name}_session *session, const ${name}_inputs *in,
    ${name}_outputs *out) {
    ${name}_output_ outputs[] = {
        @outputs
        {NULL, NULL, 0, 0, 0},
    };
    memset(out, 0, sizeof *out);
    int status = ${name}_call_(session, in, outputs);
    @hand_over
    if (status) ${name}_free(out);
    return status;
}

static inline void ${name}_free(${name}_outputs *out) {
    @release
    memset(out, 0, sizeof *out);
}

static inline void ${name}_close(${name}_session *session) {
    if (session->file) munmap(session->file, ${file_bytes});
    free(session->state);
    free(session->arena);
    free(session->stack);
    session->file = NULL;
    session->state = session->arena = session->stack = NULL;
}

#ifdef __cplusplus
}
#endif
#endif
