/* One pool of threads for the process. */
#pragma once

#include "kernels.h"

#define MAX_THREADS 256

/* `thread` is below MAX_THREADS, and no two tasks run with the same one at once. */
typedef void (*Task)(const void *job, i64 index, int thread);

EXPORT void set_threads(int count);
int thread_count(void);

/* Run tasks 0 to count - 1 on at most `threads` threads, the caller's among them. */
void run_tasks(Task task, const void *job, i64 count, int threads);

/* Sharing a job costs about as much as this many cheap operations. */
static inline int threads_for(i64 operations) { return operations < 32768 ? 1 : thread_count(); }
