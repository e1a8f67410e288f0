/* A model that Stepwell has compiled for ${targets}. For C99 and C++.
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
#include <time.h>
#include <unistd.h>
#ifdef __x86_64__
#include <cpuid.h>
#elif defined __linux__
#include <sys/auxv.h>
#endif
#ifdef _OPENMP
#include <omp.h>
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* The dynamic sizes, and the tensors, which are dense and in row-major order.
 * One that is written in place may overlap no other, which is checked. */
typedef struct {
    @input_members
} ${name}_inputs;

typedef struct {
    @output_members
} ${name}_outputs;

/* For one call at a time. Each session has its own state, and all share the weights. */
typedef struct {
    char error[1024];
    const char *target; /* The fastest that this CPU can run, once the session is open. */
    /* The rest is private. */
    unsigned char *file;
    void *state, *arena, *stack;
    struct ${name}_copy_ *copy;
    int64_t build, threads, arena_bytes, recent_peak, calls_since_peak;
    uint64_t seed, draws;
    pid_t seeded_in;
} ${name}_session;

/* `path` is that of ${name}.weights. With 0 threads, there is one for each core that is online.
 * The file is read and checked, and nothing that happens to it later reaches the session. */
static inline int ${name}_open(${name}_session *session, const char *path, int threads);

/* Maps the file instead, so that processes share the weights, and does not check their checksum.
 * While the session is open, the file must be replaced only by renaming. */
static inline int ${name}_open_mapped(${name}_session *session, const char *path, int threads);

/* Reads all the weights, and checks them against their checksum. */
static inline int ${name}_verify(${name}_session *session);

/* Makes a model's random numbers follow from `seed`. Without it, they differ in each session. */
static inline void ${name}_seed(${name}_session *session, uint64_t seed);

/* The outputs belong to the caller. */
static inline int ${name}_run(${name}_session *session, const ${name}_inputs *in,
    ${name}_outputs *out);

static inline void ${name}_free(${name}_outputs *out);

static inline void ${name}_close(${name}_session *session);

/* ---- All that follows is private. ---- */

@declarations
int64_t ${enter}(int64_t *call);
void ${forget_workers}(void);
void ${unbind}(const uint64_t *bound, const uint64_t *unbound);

/* The file's bytes, as long as any session uses them. The object accepts only one content. */
struct ${name}_copy_ {
    pthread_mutex_t lock;
    void *block;
    unsigned char *file;
    long sessions;
};

static inline struct ${name}_copy_ *${name}_the_copy_(void) {
    static struct ${name}_copy_ copy = {PTHREAD_MUTEX_INITIALIZER, NULL, NULL, 0};
    return &copy;
}

typedef struct {
    void *data;
    int64_t *shape;
    int *rank, element_bytes;
} ${name}_output_;

/* The code for the sizes at which the model takes one of its paths. */
typedef struct {
    int64_t (*measure)(int64_t *), (*main)(int64_t *);
    /* The first letter of a fault says whether an index, a condition or the arena is the cause. */
    const char *const *requirements, *const *faults;
    int outputs_start;
    int64_t least[${size_count} + 1], most[${size_count} + 1];
    int ranks[${output_count} + 1], is_data_dependent[${output_count} + 1];
} ${name}_variant_;

/* The variants for the n-th target. */
static inline const ${name}_variant_ *${name}_variants_(int64_t build) {
    @tables
    static const ${name}_variant_ variants[] = {
        @variants
    };
    return variants + build * ${variant_count};
}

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

/* A feature that the n-th target needs and this CPU lacks, or NULL. */
static inline const char *${name}_missing_feature_(int64_t build) {
    static const struct { int build; const char *name; unsigned leaf, subleaf, word, bit; } needs[] = {
        @features
        {0, NULL, 0, 0, 0, 0},
    };
    for (int n = 0; needs[n].name; n++) {
        unsigned r[4] = {0, 0, 0, 0};
        if (needs[n].build != build) continue;
#ifdef __x86_64__
        __get_cpuid_count(needs[n].leaf, needs[n].subleaf, &r[0], &r[1], &r[2], &r[3]);
        /* The system has to save the wider registers, too. */
        __builtin_cpu_init();
        if (!strcmp(needs[n].name, "avx") && !__builtin_cpu_supports("avx")) return "avx";
        if (!strcmp(needs[n].name, "avx512f") && !__builtin_cpu_supports("avx512f"))
            return "avx512f";
#elif defined __linux__
        r[0] = (unsigned)getauxval(needs[n].leaf);
#endif
        if (!(r[needs[n].word] >> needs[n].bit & 1)) return needs[n].name;
    }
    return NULL;
}

/* The targets are listed with the fastest first. */
static inline int ${name}_choose_target_(${name}_session *session) {
    static const char *const names[] = {
        @target_names
    };
    const char *missing = NULL;
    for (session->build = 0; session->build < ${target_count}; session->build++) {
        session->target = names[session->build];
        if (!(missing = ${name}_missing_feature_(session->build))) return 0;
    }
    return ${name}_fail_(session, "The code for %s needs %s, which this CPU lacks. "
        "Export the model for a target that it can run.", session->target, missing);
}

static inline void ${name}_lock_(void) {
    pthread_mutex_lock(&${name}_the_copy_()->lock);
}

static inline void ${name}_unlock_(void) {
    pthread_mutex_unlock(&${name}_the_copy_()->lock);
}

static inline void ${name}_prepare_for_fork_(void) {
    pthread_atfork(${name}_lock_, ${name}_unlock_, ${name}_unlock_);
    pthread_atfork(NULL, NULL, ${forget_workers});
}

/* OMP_PROC_BIND binds the main thread to the first place, and the workers would inherit that. */
static inline void ${name}_undo_openmp_binding_(void) {
#if defined _OPENMP && _OPENMP >= 201511
    uint64_t first[16] = {0}, all[16] = {0};
    for (int place = 0; place < omp_get_num_places(); place++) {
        int cores[1024], count = omp_get_place_num_procs(place);
        if (count > 1024) return;
        omp_get_place_proc_ids(place, cores);
        for (int n = 0; n < count; n++)
            if (cores[n] < 1024) all[cores[n] / 64] |= (uint64_t)1 << cores[n] % 64;
        if (!place) memcpy(first, all, sizeof all);
    }
    if (omp_get_num_places()) ${unbind}(first, all);
#endif
}

static inline int ${name}_refuse_file_(${name}_session *session, const char *path) {
    return ${name}_fail_(session, "%s is truncated, damaged or from another export. "
        "Use the ${name}.weights that came with ${name}.o.", path);
}

/* Whether the file has so many more bytes. */
static inline bool ${name}_read_(int descriptor, unsigned char *target, size_t bytes) {
    while (bytes) {
        ssize_t count = read(descriptor, target, bytes < 1u << 30 ? bytes : 1u << 30);
        if (count < 0 && errno == EINTR) continue;
        if (count <= 0) return false;
        target += count;
        bytes -= (size_t)count;
    }
    return true;
}

static inline int ${name}_map_(${name}_session *session, int descriptor, const char *path) {
    void *file = mmap(NULL, ${file_bytes}, PROT_READ, MAP_SHARED, descriptor, 0);
    if (file == MAP_FAILED)
        return ${name}_fail_(session, "Cannot map %s: %s.", path, strerror(errno));
#ifdef MADV_HUGEPAGE
    madvise(file, ${file_bytes}, MADV_HUGEPAGE);
#endif
    session->file = (unsigned char *)file;
    return 0;
}

/* Gives the session the copy of the file, and reads that if no other session has it. */
static inline int ${name}_share_copy_(${name}_session *session, int descriptor, const char *path) {
    struct ${name}_copy_ *copy = ${name}_the_copy_();
    if (!copy->sessions) {
        /* It starts on a huge page, as do the weights in a large file. */
        size_t page = ${file_bytes} < ${huge_page} ? 64 : ${huge_page};
        if (!(copy->block = malloc(${file_bytes} + page)))
            return ${name}_fail_(session, "There is no memory to read %s into.", path);
        copy->file = (unsigned char *)copy->block + (0 - (uintptr_t)copy->block) % page;
#ifdef MADV_HUGEPAGE
        if (page > 64) madvise(copy->file, ${file_bytes} / page * page, MADV_HUGEPAGE);
#endif
        session->file = copy->file;
        bool is_whole = !lseek(descriptor, 0, SEEK_SET)
            && ${name}_read_(descriptor, copy->file, ${file_bytes});
        if (is_whole ? ${name}_verify(session) : ${name}_refuse_file_(session, path)) {
            free(copy->block);
            session->file = NULL;
            return 1;
        }
    }
    copy->sessions++;
    session->copy = copy;
    session->file = copy->file;
    return 0;
}

static inline int ${name}_get_file_(${name}_session *session, const char *path, bool maps) {
    static const char prefix[] = ${prefix};
    unsigned char start[sizeof prefix - 1];
    struct stat facts;
    int status, descriptor = open(path, O_RDONLY | O_NONBLOCK);
    if (descriptor < 0) return ${name}_fail_(session, "Cannot read %s: %s.", path, strerror(errno));
    if (fstat(descriptor, &facts) || facts.st_size != ${file_bytes}
        || !${name}_read_(descriptor, start, sizeof start) || memcmp(start, prefix, sizeof start)) {
        status = ${name}_refuse_file_(session, path);
    } else if (maps) {
        status = ${name}_map_(session, descriptor, path);
    } else {
        ${name}_lock_();
        status = ${name}_share_copy_(session, descriptor, path);
        ${name}_unlock_();
    }
    close(descriptor);
    return status;
}

static inline int ${name}_begin_(${name}_session *session, const char *path, int threads,
    bool maps) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    memset(session, 0, sizeof *session);
    if (${name}_choose_target_(session)) return 1;
    if (threads < 0) return ${name}_fail_(session, "threads is %d. Give 0 or more.", threads);
    pthread_once(&once, ${name}_prepare_for_fork_);
    int status = ${name}_get_file_(session, path, maps);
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
    ${name}_undo_openmp_binding_();
    uint64_t when = (uint64_t)time(NULL) << 32 ^ (uint64_t)clock();
    ${name}_seed(session, when ^ (uint64_t)getpid() << 42 ^ (uint64_t)${name}_word_(session->state));
    return 0;
}

static inline void ${name}_seed(${name}_session *session, uint64_t seed) {
    session->seed = seed;
    session->draws = 0;
    session->seeded_in = getpid();
}

/* Gives a call the key for its random numbers: the next of SplitMix64, and another after a fork. */
static inline void ${name}_draw_key_(${name}_session *session, int64_t offset) {
    uint64_t salt = (uint64_t)(getpid() - session->seeded_in) << 32;
    uint64_t x = (session->seed ^ salt) + ++session->draws * UINT64_C(0x9E3779B97F4A7C15);
    x = (x ^ x >> 30) * UINT64_C(0xBF58476D1CE4E5B9);
    x = (x ^ x >> 27) * UINT64_C(0x94D049BB133111EB);
    x = (x ^ x >> 31) | 1;
    memcpy(${name}_aligned_(session->state) + offset, &x, sizeof x);
}

static inline int ${name}_open(${name}_session *session, const char *path, int threads) {
    return ${name}_begin_(session, path, threads, false);
}

static inline int ${name}_open_mapped(${name}_session *session, const char *path, int threads) {
    return ${name}_begin_(session, path, threads, true);
}

/* Eight bytes a step. `table[k][n]` is the remainder of the byte n with k zeros after it. */
static inline uint32_t ${name}_crc32_(const unsigned char *data, size_t bytes) {
    uint32_t table[8][256], crc;
    for (uint32_t n = 0; n < 256; n++) {
        crc = n;
        for (int k = 0; k < 8; k++) {
            for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (crc & 1) * 0xedb88320u;
            table[k][n] = crc;
        }
    }
    for (crc = 0xffffffffu; bytes >= 8; data += 8, bytes -= 8)
        crc = table[7][(crc ^ data[0]) & 255] ^ table[6][(crc >> 8 ^ data[1]) & 255]
            ^ table[5][(crc >> 16 ^ data[2]) & 255] ^ table[4][crc >> 24 ^ data[3]]
            ^ table[3][data[4]] ^ table[2][data[5]] ^ table[1][data[6]] ^ table[0][data[7]];
    for (; bytes; data++, bytes--) crc = table[0][(crc ^ *data) & 255] ^ crc >> 8;
    return ~crc;
}

static inline int ${name}_verify(${name}_session *session) {
    if (!session->file) return ${name}_fail_(session, "The session is not open.");
    if (${name}_crc32_(session->file + ${weights_start}, ${weights_bytes}) != ${weights_crc}u
        || ${name}_crc32_(session->file + ${state_start}, ${state_bytes}) != ${state_crc}u)
        return ${name}_fail_(session, "The weights are damaged. Copy ${name}.weights again.");
    return 0;
}

/* A large arena stays only if a recent call has needed half as much, and while calls go on to. */
static inline void ${name}_trim_(${name}_session *session, int64_t needed) {
    bool frees = false;
    if (needed > ${small_arena_bytes} && needed > session->recent_peak / 2) {
        frees = needed > 2 * session->recent_peak;
        if (needed > session->recent_peak) session->recent_peak = needed;
        session->calls_since_peak = 0;
    } else if (session->recent_peak && ++session->calls_since_peak >= ${recent_calls}) {
        frees = true;
        session->recent_peak = 0;
    }
    if (frees) {
        free(session->arena);
        session->arena = NULL;
        session->arena_bytes = 0;
    }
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
    for (int axis = 0; axis < *output->rank; axis++)
        overflows |= __builtin_mul_overflow(bytes, output->shape[axis] = extents[axis], &bytes);
    if (overflows || !(output->data = malloc(bytes ? bytes : 1)))
        return ${name}_fail_(session, "There is no memory for an output of these sizes.");
    if (source) memcpy(output->data, source, bytes);
    return 0;
}

/* Runs the code until it has had enough memory. A call that fails has written nothing. */
static inline int ${name}_execute_(${name}_session *session, const ${name}_variant_ *variant,
    int64_t *call, int64_t *report) {
    const int64_t key_offset = ${key_offset};
    if (key_offset >= 0) ${name}_draw_key_(session, key_offset);
    int64_t *frame = call + 2;
    call[0] = (int64_t)(intptr_t)variant->main;
    call[1] = ${name}_word_(${name}_aligned_(session->stack) + ${stack_bytes});
    for (;;) {
        frame[${threads_word}] = session->threads;
        frame[${weights_word}] = ${name}_word_(session->file + ${weights_start});
        frame[${state_word}] = ${name}_word_(${name}_aligned_(session->state));
        frame[${arena_word}] = ${name}_word_(${name}_aligned_(session->arena));
        frame[${capacity_word}] = session->arena_bytes;
        frame[${report_word}] = ${name}_word_(report);
        int64_t fault = ${enter}(call) - 1, twice = 2 * session->arena_bytes;
        if (fault < 0) return 0;
        if (*variant->faults[fault] == 'i')
            return ${name}_fail_(session, "%s that is out of range: %lld, where %lld to %lld is "
                "expected.", variant->faults[fault] + 1, (long long)report[0],
                (long long)report[1], (long long)report[2] - 1);
        if (*variant->faults[fault] == 'c')
            return ${name}_fail_(session, "%s.", variant->faults[fault] + 1);
        if (${name}_make_room_(session, report[0] > twice ? report[0] : twice)) return 1;
    }
}

/* The first variant that takes the sizes in `question`, with its `answers`. NULL if none does. */
static inline const ${name}_variant_ *${name}_choose_(${name}_session *session, int64_t *question,
    int64_t *answers) {
    static const char another[] = ${another_variant};
    const char *refusal = NULL;
    question[0] = ${name}_word_(answers);
    const ${name}_variant_ *first = ${name}_variants_(session->build);
    for (const ${name}_variant_ *variant = first; variant != first + ${variant_count}; variant++) {
        int n = 0;
        while (n != ${size_count} && variant->least[n] <= question[1 + n]
            && question[1 + n] <= variant->most[n]) n++;
        if (n != ${size_count}) continue;
        variant->measure(question);
        if (answers[0] >= INT64_C(${overflow})) {
            refusal = "These sizes overflow 64 bits";
            continue;
        }
        for (n = 0; variant->requirements[n] && answers[1 + n] >= 0;) n++;
        if (!variant->requirements[n]) return variant;
        if (!refusal && strncmp(variant->requirements[n], another, sizeof another - 1))
            refusal = variant->requirements[n];
    }
    ${name}_fail_(session, "%s.", refusal ? refusal : "No variant takes these sizes");
    return NULL;
}

static inline int ${name}_call_(${name}_session *session, const ${name}_inputs *in,
    ${name}_output_ *outputs) {
    enum { SIZES_ = ${size_count}, INPUTS_ = ${input_count}, OUTPUTS_ = ${output_count} };
    const struct { int64_t value, least, most; const char *name; } sizes[] = {
        @sizes
        {0, 0, 0, NULL},
    };
    const struct { const void *data; uint64_t bytes; int is_written; const char *name; } inputs[] = {
        @inputs
        {in, 0, 0, NULL},
    };
    int64_t question[1 + SIZES_], answers[1 + ${requirement_count} + ${rank_sum}];
    int64_t call[2 + ${fixed_words} + INPUTS_ + OUTPUTS_ + SIZES_], *frame = call + 2;
    int64_t report[${outputs_start} + OUTPUTS_ + ${rank_sum}] = {0};

    if (!session->file) return ${name}_fail_(session, "The session is not open.");
    for (int n = 0; sizes[n].name; n++) {
        if (sizes[n].value < sizes[n].least || sizes[n].value > sizes[n].most)
            return ${name}_fail_(session, "%s is %lld, but was compiled for %s %lld.",
                sizes[n].name, (long long)sizes[n].value,
                sizes[n].value < sizes[n].least ? "at least" : "at most",
                (long long)(sizes[n].value < sizes[n].least ? sizes[n].least : sizes[n].most));
        question[1 + n] = frame[${fixed_words} + INPUTS_ + OUTPUTS_ + n] = sizes[n].value;
    }
    for (int n = 0; inputs[n].name; n++) {
        if (!inputs[n].data && inputs[n].bytes)
            return ${name}_fail_(session, "%s is not set.", inputs[n].name);
        frame[${fixed_words} + n] = ${name}_word_(inputs[n].data);
    }

    const ${name}_variant_ *variant = ${name}_choose_(session, question, answers);
    if (!variant) return 1;
    for (int n = 0; inputs[n].name; n++)
        for (int other = 0; inputs[n].is_written && inputs[other].name; other++) {
            uint64_t a = (uintptr_t)inputs[n].data, b = (uintptr_t)inputs[other].data;
            if (other != n && inputs[n].bytes && inputs[other].bytes
                && a < b + inputs[other].bytes && b < a + inputs[n].bytes)
                return ${name}_fail_(session, "The model writes to %s, which shares memory with "
                    "%s. Pass a copy of one of them.", inputs[n].name, inputs[other].name);
        }
    const int64_t *next = answers + 1;
    for (int n = 0; variant->requirements[n]; n++) next++;
    for (int n = 0; outputs[n].shape; n++) {
        *outputs[n].rank = variant->ranks[n];
        if (!variant->is_data_dependent[n]) {
            if (${name}_allocate_(session, &outputs[n], next, NULL)) return 1;
            next += variant->ranks[n];
        }
        frame[${fixed_words} + INPUTS_ + n] = ${name}_word_(outputs[n].data);
    }
    int64_t before = session->arena_bytes;
    int status = ${name}_make_room_(session, answers[0]);
    if (!status) status = ${name}_execute_(session, variant, call, report);

    /* An output whose shape depends on data lies in the arena. */
    next = report + variant->outputs_start;
    for (int n = 0; !status && outputs[n].shape; n++) {
        if (!variant->is_data_dependent[n]) continue;
        const unsigned char *source = ${name}_aligned_(session->arena) + next[0];
        status = ${name}_allocate_(session, &outputs[n], next + 1, source);
        next += 1 + variant->ranks[n];
    }
    ${name}_trim_(session, session->arena_bytes == before ? answers[0] : session->arena_bytes);
    return status;
}

static inline int ${name}_run(${name}_session *session, const ${name}_inputs *in,
    ${name}_outputs *out) {
    ${name}_output_ outputs[] = {
        @outputs
        {NULL, NULL, NULL, 0},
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
    if (session->copy) {
        pthread_mutex_lock(&session->copy->lock);
        if (!--session->copy->sessions) free(session->copy->block);
        pthread_mutex_unlock(&session->copy->lock);
    } else if (session->file) {
        munmap(session->file, ${file_bytes});
    }
    free(session->state);
    free(session->arena);
    free(session->stack);
    session->copy = NULL;
    session->file = NULL;
    session->state = session->arena = session->stack = NULL;
}

#ifdef __cplusplus
}
#endif
#endif
