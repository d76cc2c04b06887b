/* Each thread starts on its own run of tasks, which keeps its reads sequential, and then takes
 * from the far end of the others'. A job waits for its tasks, never for a thread, so a worker that
 * is asleep or has lost its core to another process is simply not missed. */
#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <time.h>

#define SPIN_NANOSECONDS 200000

static struct {
    _Alignas(128) _Atomic uint64_t range; /* the next task, and in the high half the end */
} runs[MAX_THREADS];

/* The task and job are read only by a thread that holds a task, when they cannot change. */
static Task current_task;
static const void *current_job;
static _Alignas(128) _Atomic i64 unfinished;
static _Alignas(128) _Atomic i64 generation;
static _Atomic int wanted_threads = 1, job_threads, started = 1;

typedef struct {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    _Atomic int sleepers;
} Signal;

static const Signal fresh = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, 0};
static Signal job_posted = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, 0};
static Signal job_done = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, 0};
static atomic_flag busy = ATOMIC_FLAG_INIT;

static i64 now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (i64)time.tv_sec * 1000000000 + time.tv_nsec;
}

static void wake(Signal *signal) {
    if (!signal->sleepers) return;
    pthread_mutex_lock(&signal->lock);
    pthread_mutex_unlock(&signal->lock);
    pthread_cond_broadcast(&signal->changed);
}

/* Spin briefly and then sleep, for as long as `value` is `stale`. An idle worker offers its core
 * as it spins, so that on a crowded machine it tends to lose it while it holds no task. */
static void wait_while(Signal *signal, _Atomic i64 *value, i64 stale, bool idle) {
    for (i64 deadline = now() + SPIN_NANOSECONDS; now() < deadline;) {
        for (int spin = 0; spin < 64; spin++) {
            if (*value != stale) return;
#if defined(__x86_64__)
            __builtin_ia32_pause();
#elif defined(__aarch64__)
            __asm__ volatile("isb");
#endif
        }
        if (idle) sched_yield();
    }
    pthread_mutex_lock(&signal->lock);
    signal->sleepers++;
    while (*value == stale) pthread_cond_wait(&signal->changed, &signal->lock);
    signal->sleepers--;
    pthread_mutex_unlock(&signal->lock);
}

static bool claim(int run, bool from_front, i64 *index) {
    uint64_t range = runs[run].range;
    while ((uint32_t)range < range >> 32) {
        uint64_t rest = from_front ? range + 1 : range - ((uint64_t)1 << 32);
        if (atomic_compare_exchange_weak(&runs[run].range, &range, rest)) {
            *index = from_front ? (uint32_t)range : rest >> 32;
            return true;
        }
    }
    return false;
}

static void take_tasks(int thread) {
    int threads = job_threads;
    i64 finished = 0, index;
    for (int step = 0; step < threads && thread < threads; step++) {
        while (claim((thread + step) % threads, step == 0, &index)) {
            current_task(current_job, index, thread);
            finished++;
        }
    }
    if (finished && atomic_fetch_sub(&unfinished, finished) == finished) wake(&job_done);
}

static void *work(void *thread) {
    for (;;) {
        i64 seen = generation;
        take_tasks((int)(intptr_t)thread);
        wait_while(&job_posted, &generation, seen, true);
    }
    return NULL;
}

/* A worker that cannot be started leaves its tasks to the others. */
static void start_workers(int threads) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (pthread_t worker; started < threads; started++) {
        if (!pthread_create(&worker, NULL, work, (void *)(intptr_t)started)) pthread_detach(worker);
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

static void forget_workers(void) {
    started = 1;
    job_posted = job_done = fresh;
    for (int run = 0; run < MAX_THREADS; run++) runs[run].range = 0;
    atomic_flag_clear(&busy);
}

__attribute__((constructor)) static void survive_fork(void) {
    pthread_atfork(NULL, NULL, forget_workers);
}

void set_threads(int count) { wanted_threads = MAX(1, MIN(count, MAX_THREADS)); }

int thread_count(void) { return wanted_threads; }

void run_tasks(Task task, const void *job, i64 count, int threads) {
    /* A second caller works alone rather than queue for the pool. */
    if (threads == 1 || count < 2 || atomic_flag_test_and_set(&busy)) {
        for (i64 index = 0; index < count; index++) task(job, index, 0);
        return;
    }
    if (started < threads) start_workers(threads);
    current_task = task;
    current_job = job;
    job_threads = threads;
    unfinished = count;
    for (int run = 0; run < threads; run++) {
        uint64_t first = count * run / threads, end = count * (run + 1) / threads;
        runs[run].range = end << 32 | first;
    }
    generation++;
    wake(&job_posted);
    take_tasks(0);
    for (i64 left; (left = unfinished);) wait_while(&job_done, &unfinished, left, false);
    atomic_flag_clear(&busy);
}
