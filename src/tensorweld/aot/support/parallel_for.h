#ifndef TENSORWELD_PARALLEL_FOR_DEFINED
#define TENSORWELD_PARALLEL_FOR_DEFINED
/* A parallel-for calls `task` on ranges that together hold each of 0 to count - 1 once, and returns when all
 * are done. `worker` must be below `threads`, and differ among the tasks that are running at one time. */
typedef void (*tensorweld_task)(void *closure, int64_t begin, int64_t end, int64_t worker);
typedef void (*tensorweld_parallel_for)(
    void *pool, tensorweld_task task, void *closure, int64_t count, int threads);
#endif
