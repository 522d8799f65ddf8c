/* QEMU loads each section where it runs, and memory starts as zeros. The command line defines RAM_START. */
ENTRY(reset)
SECTIONS {
  .text 0 : { KEEP(*(.vectors)) *(.text*) *(.rodata*) }
  .ARM.exidx : { *(.ARM.exidx*) }
  ASSERT(. <= 4M, "the program does not fit in the board's 4 MiB of code memory")
  .data RAM_START : { *(.data*) }
  .bss : { *(.bss*) *(COMMON) }
  . = ALIGN(8);
  end = .;
  stack_top = RAM_START + 16M;
}
