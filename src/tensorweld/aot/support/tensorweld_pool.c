/* Written by tensorweld. It needs GCC or Clang, and -pthread.
 *
 * Each thread has a seat, and the caller puts a contiguous share of the range in each: the same share each
 * time, so that data stays in one core's cache from kernel to kernel. A thread claims shrinking chunks from
 * the front of its own share, and then from the back of the others'. So the caller can finish a job alone.
 *
 * A share is one word, claimed by compare and swap. A job cannot end while one of its chunks is claimed, so a
 * late worker is safe as long as it reads the job only after claiming. */

#ifndef _POSIX_C_SOURCE
#define _POSIX_C_SOURCE 200809L
#endif

#include "tensorweld_pool.h"

#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum {
    MAX_THREADS = 256,
    SPIN_NS = 300000, /* How long a thread waits awake. */
    YIELD_NS = 50000, /* After this long, it lets any other runnable thread go first. */
    PAUSES_PER_CLOCK_READ = 32,
    CHUNKS_PER_SHARE = 16, /* For the smallest chunk. */
    WAKE_FAN_OUT = 4,
    LINE = 128, /* Processors fetch cache lines in pairs. */
    BOUND_BITS = 24,
    MAX_UNITS = (1 << BOUND_BITS) - 1
};

#define OWN_LINE __attribute__((aligned(LINE)))
#define LOAD(place) __atomic_load_n(&(place), __ATOMIC_SEQ_CST)
#define STORE(place, value) __atomic_store_n(&(place), value, __ATOMIC_SEQ_CST)
#define PUBLISH(place, value) __atomic_store_n(&(place), value, __ATOMIC_RELEASE)

typedef struct {
    OWN_LINE int64_t share; /* (participants, begin, end) in units, or zero once it is empty. */
    int asleep;
    int index;
    tensorweld_pool *pool;
    pthread_t thread;
    pthread_mutex_t lock;
    pthread_cond_t bell;
} seat;

struct tensorweld_pool {
    OWN_LINE int busy;
    OWN_LINE void (*task)(void *, int64_t, int64_t, int64_t);
    void *closure;
    int64_t count, unit; /* A unit is one index, unless the count is too large for a share. */
    int64_t participants, smallest_chunk; /* Hints, which a late worker may read at any time. */
    int threads, stopping;
    seat *seats;
    OWN_LINE int64_t unfinished; /* In units. */
};

static int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

static int64_t pack(int64_t participants, int64_t begin, int64_t end) {
    return begin < end ? (participants << BOUND_BITS | begin) << BOUND_BITS | end : 0;
}

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

static void relax(void) {
#if defined(__x86_64__)
    __asm__ __volatile__("pause");
#elif defined(__aarch64__)
    __asm__ __volatile__("isb");
#endif
}

/* Spins and then sleeps while `word` holds `value`. It may return early. */
static void await_change(seat *own, int64_t *word, int64_t value) {
    int64_t start = 0, waited = 0;
    while (waited < SPIN_NS) {
        for (int pause = 0; pause < PAUSES_PER_CLOCK_READ; pause++) {
            if (LOAD(*word) != value) return;
            relax();
        }
        int64_t now = nanoseconds();
        if (!start) start = now;
        waited = now - start;
        if (waited > YIELD_NS) sched_yield();
    }
    pthread_mutex_lock(&own->lock);
    STORE(own->asleep, 1); /* Either the change is seen below, or its maker sees this. */
    if (LOAD(*word) == value && !LOAD(own->pool->stopping)) pthread_cond_wait(&own->bell, &own->lock);
    STORE(own->asleep, 0);
    pthread_mutex_unlock(&own->lock);
}

static void wake(seat *other) {
    if (!LOAD(other->asleep) || !__atomic_exchange_n(&other->asleep, 0, __ATOMIC_SEQ_CST)) return;
    pthread_mutex_lock(&other->lock); /* Once this is had, the sleeper is waiting for the bell. */
    pthread_mutex_unlock(&other->lock);
    pthread_cond_signal(&other->bell);
}

/* Runs chunks of the owner's share until it is empty, and gives the number of units run. */
static int64_t drain(tensorweld_pool *pool, int worker, seat *owner) {
    int64_t done = 0;
    for (;;) {
        int64_t share = LOAD(owner->share), participants = share >> 2 * BOUND_BITS;
        /* The share is empty, or belongs to a later job whose scratch has no place for this worker. */
        if (worker >= participants) return done;
        int64_t begin = share >> BOUND_BITS & MAX_UNITS, end = share & MAX_UNITS;
        int64_t half = (end - begin + 1) / 2, smallest = LOAD(pool->smallest_chunk);
        int64_t size = least(half > smallest ? half : smallest, end - begin);
        int is_own = owner->index == worker;
        int64_t rest = is_own ? pack(participants, begin + size, end) : pack(participants, begin, end - size);
        if (__atomic_compare_exchange_n(&owner->share, &share, rest, 0, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST)) {
            int64_t first = (is_own ? begin : end - size) * pool->unit;
            pool->task(pool->closure, first, first + least(size * pool->unit, pool->count - first), worker);
            done += size;
        }
    }
}

static void participate(tensorweld_pool *pool, int worker) {
    int64_t participants = LOAD(pool->participants), first = worker * WAKE_FAN_OUT + 1;
    /* Waking a thread is a system call, so the workers wake each other, as a tree. */
    for (int64_t other = first; other < least(first + WAKE_FAN_OUT, participants); other++)
        wake(&pool->seats[other]);
    for (int64_t turn = worker; turn < worker + participants; turn++) {
        int64_t done = drain(pool, worker, &pool->seats[turn < participants ? turn : turn - participants]);
        if (done && __atomic_sub_fetch(&pool->unfinished, done, __ATOMIC_SEQ_CST) == 0) {
            wake(&pool->seats[0]);
            return;
        }
    }
}

static void *work(void *argument) {
    seat *own = (seat *)argument;
    while (!LOAD(own->pool->stopping)) {
        await_change(own, &own->share, 0);
        participate(own->pool, own->index);
    }
    return NULL;
}

void tensorweld_pool_for(void *shared, void (*task)(void *, int64_t, int64_t, int64_t), void *closure,
                         int64_t count, int threads) {
    tensorweld_pool *pool = (tensorweld_pool *)shared;
    int64_t participants = pool ? least(least(threads, pool->threads), count) : 1;
    if (participants <= 1 || __atomic_exchange_n(&pool->busy, 1, __ATOMIC_ACQUIRE)) {
        if (count > 0) task(closure, 0, count, 0);
        return;
    }
    int64_t unit = (count - 1) / MAX_UNITS + 1, units = (count - 1) / unit + 1, unfinished;
    pool->task = task;
    pool->closure = closure;
    pool->count = count;
    pool->unit = unit;
    PUBLISH(pool->participants, participants);
    PUBLISH(pool->smallest_chunk, (units - 1) / (participants * CHUNKS_PER_SHARE) + 1);
    PUBLISH(pool->unfinished, units);
    /* Last seat first: by the time a worker sees its share, those that it must wake have theirs. */
    for (int64_t index = participants - 1; index >= 0; index--) {
        int64_t begin = units * index / participants, end = units * (index + 1) / participants;
        PUBLISH(pool->seats[index].share, pack(participants, begin, end));
    }
    __atomic_thread_fence(__ATOMIC_SEQ_CST); /* A worker sees its share, or is seen to be asleep. */
    participate(pool, 0);
    while ((unfinished = LOAD(pool->unfinished)) != 0)
        await_change(&pool->seats[0], &pool->unfinished, unfinished);
    PUBLISH(pool->busy, 0);
}

static int add_seat(tensorweld_pool *pool) {
    seat *added = &pool->seats[pool->threads];
    added->index = pool->threads;
    added->pool = pool;
    if (pthread_mutex_init(&added->lock, NULL) != 0) return 0;
    if (pthread_cond_init(&added->bell, NULL) == 0) {
        if (added->index == 0 || pthread_create(&added->thread, NULL, work, added) == 0) return 1;
        pthread_cond_destroy(&added->bell);
    }
    pthread_mutex_destroy(&added->lock);
    return 0;
}

tensorweld_pool *tensorweld_pool_create(int threads) {
    void *memory;
    size_t bytes = sizeof(tensorweld_pool) + (size_t)threads * sizeof(seat);
    if (threads < 1 || threads > MAX_THREADS || posix_memalign(&memory, LINE, bytes) != 0) return NULL;
    tensorweld_pool *pool = (tensorweld_pool *)memset(memory, 0, bytes);
    pool->seats = (seat *)(pool + 1);
    for (; pool->threads < threads; pool->threads++) {
        if (!add_seat(pool)) {
            tensorweld_pool_destroy(pool);
            return NULL;
        }
    }
    return pool;
}

void tensorweld_pool_destroy(tensorweld_pool *pool) {
    if (!pool) return;
    STORE(pool->stopping, 1);
    for (int index = 1; index < pool->threads; index++) wake(&pool->seats[index]);
    for (int index = 1; index < pool->threads; index++) pthread_join(pool->seats[index].thread, NULL);
    for (int index = 0; index < pool->threads; index++) {
        pthread_cond_destroy(&pool->seats[index].bell);
        pthread_mutex_destroy(&pool->seats[index].lock);
    }
    free(pool);
}
