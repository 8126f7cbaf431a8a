// Threads and working memory. The threads are torch's, so two pools never spin against each other.
#pragma once

#include "amx.h"

void *malloc(size_t);
void free(void *);
int sched_yield(void);

#define SPINS_BEFORE_YIELDING 2000

static void (*start_threads)(void (*)(void *), void *, unsigned, unsigned);
static int (*thread_number)(void), (*thread_count)(void);

// OpenMP's GOMP_parallel, omp_get_thread_num and omp_get_num_threads.
EXPORT void use_openmp(void *start, void *number, void *count) {
    start_threads = start, thread_number = number, thread_count = count;
}

typedef struct {
    _Alignas(64) int arrived;
    int claimed;
    _Alignas(64) int round;
} Meeting;

typedef struct {
    int member, size;
    Meeting *meeting;
} Team;

static const Team ALONE = {0, 1, 0};

// A member's even part of `count` items.
#define FOR_SHARE(item, team, count)                                            \
    for (int item = (int64_t)(count) * (team).member / (team).size,             \
             item##_end = (int64_t)(count) * ((team).member + 1) / (team).size; \
         item < item##_end; item++)

// Long items go to whoever is free, since another program may hold a core. Once between barriers.
#define FOR_CLAIMED(item, team, count) \
    for (int item;                     \
         (item = __atomic_fetch_add(&(team).meeting->claimed, 1, __ATOMIC_RELAXED)) < (count);)

static void barrier(Team team) {
    if (!team.meeting) return;
    Meeting *meeting = team.meeting;
    int round = __atomic_load_n(&meeting->round, __ATOMIC_RELAXED);
    if (__atomic_add_fetch(&meeting->arrived, 1, __ATOMIC_ACQ_REL) == team.size) {
        meeting->arrived = meeting->claimed = 0;
        __atomic_store_n(&meeting->round, round + 1, __ATOMIC_RELEASE);
    }
    for (int spins = 0; __atomic_load_n(&meeting->round, __ATOMIC_ACQUIRE) == round;) {
        if (spins < SPINS_BEFORE_YIELDING)
            spins++, _mm_pause();
        else
            sched_yield();
    }
}

typedef void Work(Team, const void *arguments, char *shared, char *own);

typedef struct {
    Work *work;
    const void *arguments;
    char *memory;
    size_t shared_bytes, own_bytes;
    Meeting meeting;
} Job;

INLINE size_t whole_lines(size_t bytes) { return (bytes + 63) / 64 * 64; }

// The next `bytes` of some working memory.
INLINE void *take(char **memory, size_t bytes) {
    return (*memory += whole_lines(bytes)) - whole_lines(bytes);
}

static void run_member(void *data) {
    Job *job = data;
    Team team = {thread_number(), thread_count(), &job->meeting};
    claim_tiles();
    job->work(team, job->arguments, job->memory,
              job->memory + job->shared_bytes + team.member * job->own_bytes);
    release_tiles();
}

// Run `work` on every thread. Gives 1 if there is no memory for it.
static int run(Work *work, const void *arguments, int threads, size_t shared_bytes,
               size_t own_bytes) {
    const size_t slack = 1024;  // for what `take` rounds up
    Job job = {
        work, arguments, 0, whole_lines(shared_bytes + slack), whole_lines(own_bytes + slack), {0}};
    char *memory = malloc(64 + job.shared_bytes + threads * job.own_bytes);
    if (!memory) return 1;
    job.memory = (char *)whole_lines((size_t)memory);
    start_threads(run_member, &job, threads, 0);
    free(memory);
    return 0;
}
