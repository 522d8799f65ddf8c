// Runs a CUDA kernel's blocks one after another, with each thread of a block as a fibre.
//
// A warp's threads run in turn until each waits. So a warp gets as far ahead of the others as it may.

#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include "cuda_on_cpu.h"

constexpr int WARP = 32, MOST_THREADS = 1024, MOST_SHARED = 228 << 10, STACK_BYTES = 256 << 10;

shim::Position threadIdx, blockIdx, blockDim, gridDim;
alignas(16) unsigned char shared[MOST_SHARED];

namespace shim {
namespace {

// What a thread waits at: one of these, or else the line of a barrier.
enum { END = -1, EXCHANGE = -2, PRODUCT = -3 };

struct Fibre {
  jmp_buf context;
  bool exists;
  int waits_at;
  Wide value;  // For an exchange.
  int distance;
  Factor factor;  // For a product.
  void* const* sums;
  const unsigned* words;
};

// Who has used a byte of shared memory since the last barrier.
constexpr short NOBODY = -1, SEVERAL = -2;
struct Use {
  Wide phase;
  short reader, writer;
};

Fibre fibres[MOST_THREADS];
Use uses[MOST_SHARED];
Wide phase;
jmp_buf scheduler, failed;
char problem[256];

void (*kernel)(Pointer*);
Pointer* pointers;
const long long* sizes;
int parameters, shared_bytes;

[[noreturn]] void fail(const char* format, ...) {
  const int start = snprintf(problem, sizeof problem, "block %u, thread %u: ", blockIdx.x, threadIdx.x);
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(problem + start, sizeof problem - start, format, arguments);
  va_end(arguments);
  _longjmp(failed, 1);
}

// swapcontext would make a system call each time, so only a fibre's start uses a ucontext.
void wait_at(int place) {
  fibres[threadIdx.x].waits_at = place;
  if (!_setjmp(fibres[threadIdx.x].context)) _longjmp(scheduler, 1);
}

void run_kernels() {
  for (;;) {
    kernel(pointers);
    wait_at(END);
  }
}

void resume(int thread) {
  static char* stacks[MOST_THREADS];
  static ucontext_t start;
  threadIdx.x = thread;
  if (_setjmp(scheduler)) return;
  if (fibres[thread].exists) _longjmp(fibres[thread].context, 1);
  if (!stacks[thread]) stacks[thread] = (char*)malloc(STACK_BYTES);
  fibres[thread].exists = true;
  getcontext(&start);
  start.uc_stack = {stacks[thread], 0, STACK_BYTES};
  makecontext(&start, run_kernels, 0);
  setcontext(&start);
}

void exchange_all(Fibre* warp, int lanes) {
  Wide values[WARP];
  for (int lane = 0; lane < lanes; lane++) values[lane] = warp[lane].value;
  for (int lane = 0; lane < lanes; lane++) {
    const int other = lane ^ warp[lane].distance;
    if (other >= lanes) fail("a shuffle reads lane %d of a warp of %d", other, lanes);
    warp[lane].value = values[other];
  }
}

double element(Factor factor, unsigned word, int at) {
  switch (factor) {
    case F16: return bits<Half>((unsigned short)(word >> 16 * at));
    case BF16: return bits<float>(word >> 16 * at << 16);
    case TF32: return bits<float>(word >> 13 << 13);
    default: return (signed char)(word >> 8 * at);
  }
}

void multiply_all(Fibre* warp, int lanes) {
  if (lanes < WARP) fail("a tile product needs a whole warp, not %d threads", lanes);
  const Factor factor = warp->factor;
  const int packed = factor == TF32 ? 1 : factor == I8 ? 4 : 2;
  double left[16][32], right[8][32];
  for (int lane = 0; lane < WARP; lane++)
    for (int i = 0; i < 6; i++) {
      double* line = i < 4 ? left[lane / 4 + i % 2 * 8] : right[lane / 4];
      const int word = lane % 4 + 4 * (i < 4 ? i / 2 : i - 4);
      for (int at = 0; at < packed; at++) line[word * packed + at] = element(factor, warp[lane].words[i], at);
    }
  for (int lane = 0; lane < WARP; lane++)
    for (int i = 0; i < 4; i++) {
      double total = 0;
      for (int k = 0; k < 8 * packed; k++) total += left[lane / 4 + i / 2 * 8][k] * right[lane % 4 * 2 + i % 2][k];
      if (factor == I8) *(unsigned*)warp[lane].sums[i] += (int)total;
      else *(float*)warp[lane].sums[i] += total;
    }
}

// Runs a warp to its next barrier or its end, and says which.
int run_warp(int first, int lanes) {
  for (Fibre* warp = fibres + first;;) {
    for (int lane = 0; lane < lanes; lane++) {
      resume(first + lane);
      if (warp[lane].waits_at != warp->waits_at) fail("the threads of a warp wait at different places");
    }
    if (warp->waits_at == EXCHANGE) exchange_all(warp, lanes);
    else if (warp->waits_at == PRODUCT) multiply_all(warp, lanes);
    else return warp->waits_at;
  }
}

void run_block(int threads) {
  memset(shared, 0xff, shared_bytes);  // NaNs, for whoever reads what was never written.
  do {
    phase++;
    for (int first = 0; first < threads; first += WARP)
      if (run_warp(first, threads - first < WARP ? threads - first : WARP) != fibres->waits_at)
        fail("not every thread reaches the same barrier");
  } while (fibres->waits_at != END);
}

// Several threads may store the same value.
void check_race(int at, const Byte* stored) {
  Use& use = uses[at];
  if (use.phase != phase) use = {phase, NOBODY, NOBODY};
  const short thread = threadIdx.x;
  const bool others_read = use.reader != NOBODY && use.reader != thread;
  const bool others_wrote = use.writer != NOBODY && use.writer != thread;
  if (stored ? others_read || (others_wrote && *stored != shared[at]) : others_wrote && use.writer != SEVERAL)
    fail("a race on byte %d of shared memory", at);
  if (stored) use.writer = others_wrote ? SEVERAL : thread;
  else use.reader = others_read ? SEVERAL : thread;
}

bool is_in_buffer(const void* base, long long end) {
  for (int at = 0; at < parameters; at++)
    if (pointers[at].address == base && end <= sizes[at]) return true;
  return false;
}

}  // namespace

void* reach(const void* base, long long offset, int bytes, const Byte* stored) {
  Byte* address = (Byte*)base + offset;
  if ((Wide)address & (bytes - 1)) fail("a misaligned access of %d bytes at offset %lld", bytes, offset);
  if (base == shared) {
    if (offset < 0 || offset + bytes > shared_bytes)
      fail("offset %lld is outside %d bytes of shared memory", offset, shared_bytes);
    for (int at = 0; at < bytes; at++) check_race(offset + at, stored ? stored + at : nullptr);
  } else if (offset < 0 || (sizes && !is_in_buffer(base, offset + bytes))) {
    fail("offset %lld is outside its buffer", offset);
  }
  return address;
}

void barrier(int line) { wait_at(line); }

Wide exchange(Wide x, int distance) {
  Fibre& self = fibres[threadIdx.x];
  self.value = x, self.distance = distance;
  wait_at(EXCHANGE);
  return self.value;
}

void tile_product(Factor factor, void* const sums[4], const unsigned words[6]) {
  Fibre& self = fibres[threadIdx.x];
  self.factor = factor, self.sums = sums, self.words = words;
  wait_at(PRODUCT);
}

// Null, or else what went wrong.
extern "C" const char* launch(void (*function)(Pointer*), int blocks, int threads, int shared_size, int count,
                              Pointer* addresses, const long long* buffer_sizes) {
  if (blocks < 1 || threads < 1 || threads > MOST_THREADS || shared_size > MOST_SHARED)
    return "no GPU can launch this many blocks or threads, or give them this much shared memory";
  kernel = function, pointers = addresses, sizes = buffer_sizes, parameters = count, shared_bytes = shared_size;
  gridDim.x = blocks, blockDim.x = threads;
  if (_setjmp(failed)) {
    for (Fibre& fibre : fibres) fibre.exists = false;
    return problem;
  }
  for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++) run_block(threads);
  return nullptr;
}

}  // namespace shim
