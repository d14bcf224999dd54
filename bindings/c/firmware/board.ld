MEMORY {
    flash (rx) : ORIGIN = 0, LENGTH = 4M
    ram (rw) : ORIGIN = 0x20000000, LENGTH = 4M
}
ENTRY(on_reset)
board_settings = 0x21000000;

SECTIONS {
    .text : { LONG(stack_top) KEEP(*(.vectors)) *(.text*) *(.rodata*) . = ALIGN(4); } >flash
    /* First in RAM, so that an overflow faults. */
    .stack (NOLOAD) : { stack_bottom = .; . += 8K; stack_top = .; } >ram
    .data : { data_start = .; *(.data*) . = ALIGN(4); data_end = .; } >ram AT>flash
    data_image = LOADADDR(.data);
    .bss : { *(.bss*) . = ALIGN(4); bss_end = .; } >ram
    /DISCARD/ : { *(.ARM.exidx*) *(.ARM.extab*) }
}
