// What the firmware needs of its board. board.c has it for Arm's MPS2 with a Cortex-M4.
#include <stddef.h>
#include <stdint.h>

// As if from a random number generator and from flash. QEMU loads it.
struct board_settings {
    uint8_t seed[16], own_ip[4], peer_ip[4];
};
extern const struct board_settings board_settings;

uint64_t board_nanoseconds(void);
// Sleeps until the next tick or byte.
void board_wait(void);
void board_print(const char *text);
void board_print_number(uint32_t number);
// IP packets, framed as SLIP on a serial line. A receive gives 0 until a whole one has come.
void board_send(const uint8_t *packet, size_t len);
size_t board_receive(uint8_t *packet, size_t size);
