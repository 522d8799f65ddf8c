/* Written by tensorweld. Checks the object on the machine that it runs on, and times it. The exit status is 0
 * if all is well.
 *
 *     cc NAME_test.c NAME.o && ./a.out [--seconds S] [--weights FILE]
 *     cc -DTENSORWELD_POOL NAME_test.c NAME.o tensorweld_pool.c -pthread && ./a.out --threads 4
 *
 * It checks the weights' checksum, and compares values from all over each output with those that tensorweld's
 * just-in-time compiler gave on the machine that made the build. Integers, NaNs and infinities must be equal.
 * Each target sums in its own order, so any other float may differ from the expected r by
 * TOLERANCE * (|r| + m), where m is the median size of that output's values. TOLERANCE is the square root of
 * the epsilon of the coarsest type that the program computes in: half the digits must agree. */

#if defined(__linux__) && !defined(_DEFAULT_SOURCE)
#define _DEFAULT_SOURCE
#endif

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#if defined(__linux__) || defined(__APPLE__)
#define HAS_SYSTEM
#include <sys/mman.h>
#endif

#ifdef TENSORWELD_POOL
#include "tensorweld_pool.h"
#endif

#ifndef SECONDS
#define SECONDS 0.5 /* To spend on timing. */
#endif

typedef struct {
    const char *name;
    size_t length, item_bytes;
    const unsigned char *values; /* An input's, or what they are picked from. Or some of an output's. */
    size_t value_count;
    int fraction_bits, least_exponent; /* Zero for integers. */
    uint64_t largest, infinity; /* As bits. For an integer, `largest` has those that count. */
    double typical;
    size_t reserved; /* The length of an output's memory. It is the most that the output can have. */
} tensor;

typedef void (*task)(void *, int64_t, int64_t, int64_t);
typedef void (*parallel_for)(void *, task, void *, int64_t, int);

typedef struct {
    const char *name;
    int (*run)(const void *const *, void *const *, void *);
    int (*run_parallel)(const void *const *, void *const *, void *, int, parallel_for, void *);
    size_t (*scratch_bytes)(int);
    const tensor *tensors; /* The inputs, and then the outputs. */
    size_t inputs, outputs;
    int is_picked, fails_a_check;
} program;

/* TABLES */

static int threads = 1;
static parallel_for share;
static void *pool, *weights;
static double seconds = SECONDS;

static void give_up(const char *problem, const char *detail) {
    printf("FAILED: %s%s\n", problem, detail);
    exit(1);
}

/* Memory that is full of rubbish. On Linux, large blocks get huge pages, as they do in Python. */
static void *allocate(size_t bytes) {
    size_t alignment = 64;
#ifdef MADV_HUGEPAGE
    if (bytes >= 2 << 20) alignment = 2 << 20;
#endif
    char *block = (char *)malloc(bytes + alignment + sizeof block), *start;
    if (!block) give_up("there is not enough memory", "");
    start = block + sizeof block;
    start += -(uintptr_t)start % alignment;
    memcpy(start - sizeof block, &block, sizeof block);
#ifdef MADV_HUGEPAGE
    if (alignment > 64) madvise(start, bytes, MADV_HUGEPAGE);
#endif
    return memset(start, 0xC7, bytes);
}

static void release(void *start) {
    void *block;
    memcpy(&block, (char *)start - sizeof block, sizeof block);
    free(block);
}

static size_t pick(size_t index, size_t position, size_t choices) {
    uint32_t hash = (uint32_t)(index + (position + 1) * 0x9E3779B9u);
    hash = (hash ^ hash >> 16) * 0x85EBCA6Bu;
    hash = (hash ^ hash >> 16) * 0xC2B2AE35u;
    return (hash >> 8) % choices;
}

static void fill(const tensor *t, size_t position, int is_picked, char *data) {
    for (size_t index = 0; index < t->length; index++) {
        size_t chosen = is_picked ? pick(index, position, t->value_count) : index;
        memcpy(data + index * t->item_bytes, t->values + chosen * t->item_bytes, t->item_bytes);
    }
}

static uint64_t bits_at(const tensor *t, const void *data, size_t index) {
    uint64_t bits = 0;
    memcpy(&bits, (const char *)data + index * t->item_bytes, t->item_bytes);
    return bits;
}

/* A float's sign is the bit above those of its largest value, and need not be the top one of a byte. */
static uint64_t magnitude(const tensor *t, uint64_t bits) {
    uint64_t mask = t->largest;
    while (mask & (mask + 1)) mask |= mask >> 1;
    return bits & mask;
}

/* A finite float of any width. */
static double decode(const tensor *t, uint64_t bits) {
    uint64_t one = (uint64_t)1 << t->fraction_bits, field = magnitude(t, bits) >> t->fraction_bits;
    int exponent = t->least_exponent - t->fraction_bits + (field ? (int)field - 1 : 0);
    double value = (double)((bits & (one - 1)) | (field ? one : 0));
    for (; exponent > 0; exponent--) value *= 2;
    for (; exponent < 0; exponent++) value /= 2;
    return magnitude(t, bits) == bits ? value : -value;
}

static int is_finite(const tensor *t, uint64_t bits) { return magnitude(t, bits) <= t->largest; }

static int is_nan(const tensor *t, uint64_t bits) {
    return !is_finite(t, bits) && magnitude(t, bits) != t->infinity;
}

static double absolute(double x) { return x < 0 ? -x : x; }

static int agrees(const tensor *t, uint64_t got, uint64_t wanted) {
    if (!t->fraction_bits) return ((got ^ wanted) & t->largest) == 0;
    if (!is_finite(t, got) || !is_finite(t, wanted))
        return got == wanted || (is_nan(t, got) && is_nan(t, wanted));
    double expected = decode(t, wanted);
    return absolute(decode(t, got) - expected) <= TOLERANCE * absolute(expected) + TOLERANCE * t->typical;
}

static void show(const tensor *t, uint64_t bits) {
    if (t->fraction_bits && is_finite(t, bits)) printf("%.9g", decode(t, bits));
    else printf("0x%08lx%08lx", (unsigned long)(bits >> 32), (unsigned long)(bits & 0xFFFFFFFFu));
}

static int compare(const tensor *t, const void *data) {
    for (size_t at = 0; at < t->value_count; at++) {
        size_t index = at ? (size_t)((uint64_t)at * (t->length - 1) / (t->value_count - 1)) : 0;
        uint64_t got = bits_at(t, data, index), wanted = bits_at(t, t->values, at);
        if (agrees(t, got, wanted)) continue;
        printf("FAILED: %s[%lu] is ", t->name, (unsigned long)index);
        show(t, got);
        printf(", not ");
        show(t, wanted);
        printf("\n");
        return 0;
    }
    return 1;
}

/* In seconds, or below zero if there is no clock. */
static double now(void) {
#ifdef HAS_SYSTEM
    struct timespec moment;
    clock_gettime(CLOCK_MONOTONIC, &moment);
    return (double)moment.tv_sec + (double)moment.tv_nsec / 1e9;
#elif defined(__wasm__)
    return -1;
#else
    clock_t ticks = clock();
    return ticks == (clock_t)-1 ? -1 : (double)ticks / CLOCKS_PER_SEC;
#endif
}

static int call(const program *p, void **inputs, void **outputs, void *scratch) {
    if (threads == 1) return p->run((const void *const *)inputs, outputs, scratch);
    return p->run_parallel((const void *const *)inputs, outputs, scratch, threads, share, pool);
}

/* Calls are timed in batches that are long enough for any clock, and the fastest batch counts. */
static void benchmark(const program *p, void **inputs, void **outputs, void *scratch) {
    double first = seconds > 0 ? now() : -1, start = first, fastest = 0;
    long batch = 1;
    while (first >= 0 && batch < 1L << 24 && (start - first < seconds || fastest == 0)) {
        for (long count = 0; count < batch; count++) call(p, inputs, outputs, scratch);
        double end = now(), each = (end - start) / (double)batch;
        if (end - start < 0.02) batch *= 2;
        else if (fastest == 0 || each < fastest) fastest = each;
        start = end;
    }
    if (fastest == 0) return;
    unsigned long whole = (unsigned long)(fastest * 1e6); /* A small printf has no floats. */
    unsigned long hundredths = (unsigned long)((fastest * 1e6 - (double)whole) * 100);
    const char *plural = threads > 1 ? "s" : "";
    printf("%s: %lu.%02lu us a call on %d thread%s\n", p->name, whole, hundredths, threads, plural);
}

static int test(const program *p) {
    void **inputs = (void **)allocate((p->inputs + 1 + p->outputs) * sizeof(void *));
    void **outputs = inputs + p->inputs + 1, *scratch = allocate(p->scratch_bytes(threads));
    const tensor *results = p->tensors + p->inputs;
    for (size_t at = 0; at < p->inputs; at++) {
        inputs[at] = allocate(p->tensors[at].length * p->tensors[at].item_bytes);
        fill(&p->tensors[at], at, p->is_picked, (char *)inputs[at]);
    }
    inputs[p->inputs] = weights;
    for (size_t at = 0; at < p->outputs; at++)
        outputs[at] = allocate(results[at].reserved * results[at].item_bytes);
    int status = call(p, inputs, outputs, scratch), passed = p->fails_a_check ? status > 0 : status == 0;
    if (!passed) printf("FAILED: the status is %d: %s\n", status, MESSAGE(status));
    for (size_t at = 0; status == 0 && at < p->outputs; at++) passed &= compare(&results[at], outputs[at]);
    printf("%s: %s\n", p->name, passed ? "passed" : "FAILED");
    if (passed) benchmark(p, inputs, outputs, scratch);
    for (size_t at = 0; at < p->inputs; at++) release(inputs[at]);
    for (size_t at = 0; at < p->outputs; at++) release(outputs[at]);
    release(scratch);
    release(inputs);
    return passed;
}

#ifdef WEIGHTS_FILE
static const char *weights_path = WEIGHTS_FILE;

static size_t read_weights(void) {
    FILE *file = fopen(weights_path, "rb");
    long bytes = file && fseek(file, 0, SEEK_END) == 0 ? ftell(file) : -1;
    if (bytes < 0 || fseek(file, 0, SEEK_SET) != 0) give_up("cannot read ", weights_path);
    weights = allocate((size_t)bytes);
    size_t got = fread(weights, 1, (size_t)bytes, file);
    fclose(file);
    return got;
}
#endif

static int test_all(void) {
#ifdef WEIGHTS_FILE
    size_t bytes = read_weights();
#endif
    int status = CHECK_WEIGHTS(weights, bytes), passed = 1;
    if (status != 0) give_up(MESSAGE(status), "");
    for (size_t at = 0; at < sizeof programs / sizeof *programs; at++) passed &= test(&programs[at]);
    return passed ? 0 : 1;
}

#ifdef HAS_SYSTEM
int main(int count, char **arguments) {
    for (int at = 1; at < count; at += 2) {
        const char *option = arguments[at], *value = arguments[at + 1];
        if (value && strcmp(option, "--seconds") == 0) seconds = atof(value);
        else if (value && strcmp(option, "--threads") == 0) threads = atoi(value);
#ifdef WEIGHTS_FILE
        else if (value && strcmp(option, "--weights") == 0) weights_path = value;
#endif
        else give_up("cannot understand ", option);
    }
#ifdef TENSORWELD_POOL
    share = tensorweld_pool_for;
    pool = tensorweld_pool_create(threads);
    if (!pool) give_up("cannot start that many threads", "");
#else
    if (threads != 1) give_up("for threads, compile with -DTENSORWELD_POOL and tensorweld_pool.c", "");
#endif
    return test_all();
}
#else
int main(void) { return test_all(); }
#endif
