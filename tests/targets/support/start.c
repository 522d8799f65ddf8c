/* Starts a C program on QEMU's MPS2 boards. Files and the exit status go to the host by semihosting. */
#include <stdint.h>
#include <stdlib.h>
#include <unistd.h>

extern char stack_top[];
extern int main(int, char **);
extern void initialise_monitor_handles(void);

void _fini(void) {}

void reset(void) {
  static char *arguments[] = {"program", NULL};
  *(volatile uint32_t *)0xE000ED88 |= 0xFu << 20; /* CPACR: the FPU is off after a reset. */
  __asm__ volatile("dsb\n\tisb");
  initialise_monitor_handles();
  exit(main(1, arguments));
}

static void fault(void) { _exit(139); }

__attribute__((section(".vectors"), used)) static void *const vectors[] = {
    stack_top, reset, fault, fault, fault, fault, fault,
};
