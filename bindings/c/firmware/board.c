// Start-up, time and two serial lines on Arm's MPS2 board with a Cortex-M4 (AN386).
#include "board.h"

struct uart {
    volatile uint32_t data, state, control, interrupts, divider;
};
enum { TX_FULL = 1, RX_FULL = 2, TX_AND_RX = 3, RX_INTERRUPT = 8, LINK_IRQ = 2, CLOCK_HZ = 25000000 };
enum { END = 0xc0, ESCAPE = 0xdb, ESCAPED_END = 0xdc, ESCAPED_ESCAPE = 0xdd };
#define CONSOLE ((struct uart *)0x40004000)
#define LINK ((struct uart *)0x40005000)
#define REGISTER(address) (*(volatile uint32_t *)(address))
#define UNTOUCHED 0x5aa5c33cu

extern uint32_t data_image[], data_start[], data_end[], bss_end[], stack_bottom[], stack_top[];
int main(void);
static volatile uint32_t milliseconds;

uint64_t board_nanoseconds(void) { return milliseconds * 1000000ull; }

void board_wait(void) {
    if (!(LINK->state & RX_FULL)) __asm__ volatile("wfi");
}

static void put(struct uart *uart, uint8_t byte) {
    while (uart->state & TX_FULL) {}
    uart->data = byte;
}

void board_print(const char *text) {
    while (*text) put(CONSOLE, *text++);
}

void board_print_number(uint32_t number) {
    if (number >= 10) board_print_number(number / 10);
    put(CONSOLE, '0' + number % 10);
}

void board_send(const uint8_t *packet, size_t len) {
    for (; len--; packet++) {
        if (*packet == END || *packet == ESCAPE) put(LINK, ESCAPE);
        put(LINK, *packet == END ? ESCAPED_END : *packet == ESCAPE ? ESCAPED_ESCAPE : *packet);
    }
    put(LINK, END);
}

size_t board_receive(uint8_t *packet, size_t size) {
    static size_t len;
    static uint8_t last;
    while (LINK->state & RX_FULL) {
        uint8_t byte = LINK->data, before = last;
        last = byte;
        if (byte == END) {
            size_t whole = len;
            len = 0;
            return whole;
        }
        if (byte != ESCAPE && len < size) packet[len++] = before != ESCAPE ? byte : byte == ESCAPED_END ? END : ESCAPE;
    }
    return 0;
}

// A reset ends QEMU.
static _Noreturn void stop(const char *words) {
    board_print(words);
    for (REGISTER(0xe000ed0c) = 0x05fa0004;;) {}
}

// The library calls this if it finds a fault in itself.
_Noreturn void abort(void) { stop("aborted\n"); }

static void on_tick(void) { milliseconds++; }
static void on_byte(void) { LINK->interrupts = RX_FULL; }

void on_reset(void) {
    for (volatile uint32_t *to = data_start, *from = data_image; to < bss_end; to++) *to = to < data_end ? *from++ : 0;
    uintptr_t in_use = (uintptr_t)stack_top - 64;
    for (volatile uint32_t *word = stack_bottom; (uintptr_t)word < in_use; word++) *word = UNTOUCHED;
    CONSOLE->divider = LINK->divider = 16;
    CONSOLE->control = TX_AND_RX;
    LINK->control = TX_AND_RX | RX_INTERRUPT;
    REGISTER(0xe000e100) = 1 << LINK_IRQ;
    REGISTER(0xe000e014) = CLOCK_HZ / 1000 - 1;
    REGISTER(0xe000e010) = 7;

    int status = main();
    uint32_t *deepest = stack_bottom;
    while (*deepest == UNTOUCHED) deepest++;
    board_print("stack ");
    board_print_number((stack_top - deepest) * sizeof *deepest);
    stop(status == 0 && deepest > stack_bottom ? "\nfinished\n" : "\nfailed\n");
}

// The linker script puts the first stack pointer before these.
__attribute__((section(".vectors"), used)) static void (*const vectors[])(void) = {
    on_reset, abort, abort, [14] = on_tick, [15 + LINK_IRQ] = on_byte,
};
