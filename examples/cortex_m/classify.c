/* Classifies digits on QEMU's MPS2 board, a Cortex-M4. Files are the host's, by semihosting. */
#include <stdint.h>
#include <stdio.h>
#include <unistd.h>

#include "digits.h"

static _Alignas(64) unsigned char scratch[DIGITS_SCRATCH_BYTES + 1];
static float image[28 * 28], scores[10];

__attribute__((noinline)) static int classify(void) {
  const void *inputs[] = {image};
  void *outputs[] = {scores};
  FILE *in = fopen("images.bin", "rb"), *out = fopen("scores.bin", "wb");
  if (!in || !out) return 1;
  while (fread(image, sizeof image, 1, in)) {
    if (digits_run(inputs, outputs, scratch) || !fwrite(scores, sizeof scores, 1, out)) return 1;
  }
  return fclose(out);
}

/* The rest starts the board. */
extern void initialise_monitor_handles(void);

void _fini(void) {}

static void fault(void) { _exit(2); }

void reset(void) {
  *(volatile uint32_t *)0xE000ED88 |= 0xFu << 20; /* Turns the floating-point unit on. */
  __asm__ volatile("dsb\n\tisb");
  initialise_monitor_handles();
  _exit(classify());
}

/* The top of the stack, which is the end of the board's 4 MiB, and then the handlers. */
__attribute__((section(".vectors"), used)) static void *const vectors[] = {
    (void *)0x400000, reset, fault, fault,
};
