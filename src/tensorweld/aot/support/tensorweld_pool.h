/* Written by tensorweld. An optional pool of POSIX threads, which any number of models can share:
 *
 *     tensorweld_pool *pool = tensorweld_pool_create(4);
 *     net_run_parallel(inputs, outputs, scratch, 4, tensorweld_pool_for, pool);
 *     tensorweld_pool_destroy(pool);
 */

#ifndef TENSORWELD_POOL_H
#define TENSORWELD_POOL_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct tensorweld_pool tensorweld_pool;

/* `threads` counts the one that calls the model. Gives NULL if it is not from 1 to 256, or if the system
 * refuses. A child of fork() needs a pool of its own. */
tensorweld_pool *tensorweld_pool_create(int threads);

/* No call may be using the pool. It may be NULL. */
void tensorweld_pool_destroy(tensorweld_pool *pool);

/* A tensorweld_parallel_for. If the pool is NULL or busy, the calling thread does all the work. */
void tensorweld_pool_for(
    void *pool, void (*task)(void *, int64_t, int64_t, int64_t), void *closure, int64_t count, int threads);

#ifdef __cplusplus
}
#endif

#endif
