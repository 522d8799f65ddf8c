/* Calls each of `entries` on the arrays in in.bin, and writes the status and results of each to out.bin. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#ifdef __linux__
#include <sys/mman.h>
#endif

enum { GARBAGE = 0x7B, MARGIN = 64, PAGE = 1 << 16, WORKERS = 2 };

typedef void Task(void *closure, int64_t begin, int64_t end, int64_t worker);
typedef int32_t Entry(void **inputs, void **outputs, void **weights, void *scratch, void *context);
extern Entry *const entries[];

/* Backwards and as changing workers, so that a tile which depends on another goes wrong every time. */
static void parallel_for(void *context, Task *task, void *closure, int64_t count) {
  for (; count > 0; count -= 2) task(closure, count > 2 ? count - 2 : 0, count, count / 2 % WORKERS);
}

static int32_t interrupted(void *context) { return 0; }

static struct {
  void (*parallel_for)(void *, Task *, void *, int64_t);
  int32_t (*interrupted)(void *);
} context = {parallel_for, interrupted};

typedef struct {
  unsigned char *block, *data;
  size_t size, room;
} Array;

static void fail(const char *problem) {
  fprintf(stderr, "%s\n", problem);
  exit(1);
}

static size_t word(FILE *in) {
  uint32_t value;
  if (fread(&value, sizeof value, 1, in) != 1) fail("in.bin is too short");
  return value;
}

/* On Linux it ends against a page that faults. Elsewhere it is aligned no better than it must be. */
static Array allocate(size_t size, size_t alignment) {
  Array a = {.size = size};
#ifdef __linux__
  a.room = (size + MARGIN + PAGE - 1) / PAGE * PAGE;
  a.block = mmap(NULL, a.room + PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (a.block == MAP_FAILED || mprotect(a.block + a.room, PAGE, PROT_NONE)) fail("out of memory");
  a.data = a.block + a.room - size;
#else
  a.room = size + 4 * MARGIN;
  if (!(a.block = malloc(a.room))) fail("out of memory");
  a.data = a.block + MARGIN + -(uintptr_t)a.block % MARGIN + alignment;
#endif
  memset(a.block, GARBAGE, a.room);
  return a;
}

static void release(Array a) {
  for (unsigned char *p = a.data - MARGIN; p < a.data; p++)
    if (*p != GARBAGE) fail("a write before an array");
  for (unsigned char *p = a.data + a.size; p < a.block + a.room; p++)
    if (*p != GARBAGE) fail("a write after an array");
#ifdef __linux__
  munmap(a.block, a.room + PAGE);
#else
  free(a.block);
#endif
}

/* The arrays are the inputs, the weights, the outputs and the scratch. */
static void call(Entry *entry, FILE *in, FILE *out) {
  size_t inputs = word(in), given = inputs + word(in), scratch = given + word(in);
  Array *arrays = malloc((scratch + 1) * sizeof *arrays);
  void **pointers = malloc((scratch + 1) * sizeof *pointers);
  for (size_t k = 0; k <= scratch; k++) {
    size_t size = word(in);
    arrays[k] = allocate(size, word(in));
    pointers[k] = arrays[k].data;
    if (k < given && fread(pointers[k], 1, size, in) != size) fail("in.bin is too short");
  }
  int32_t status = entry(pointers, pointers + given, pointers + inputs, pointers[scratch], &context);
  for (size_t k = given; k < scratch; k++) fwrite(pointers[k], 1, arrays[k].size, out);
  for (size_t k = 0; k <= scratch; k++) release(arrays[k]);
  free(arrays);
  free(pointers);
  fwrite(&status, sizeof status, 1, out);
  fflush(out);
}

int main(void) {
  FILE *in = fopen("in.bin", "rb"), *out = fopen("out.bin", "wb");
  if (!in || !out) fail("cannot open the files");
  for (Entry *const *entry = entries; *entry; entry++) call(*entry, in, out);
  return fclose(out);
}
