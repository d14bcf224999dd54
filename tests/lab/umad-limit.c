/* The ceiling for a CM over umad: MADs written to the port's own address and read back, with no CM.
 * A cycle is five MADs.   umad-limit IPV4 WINDOW CYCLES
 */
#include <arpa/inet.h>
#include <fcntl.h>
#include <rdma/ib_user_mad.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <time.h>
#include <unistd.h>

#define CHECK(call) do { if (call) { perror(#call); exit(2); } } while (0)

static double now(void)
{
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + t.tv_nsec / 1e9;
}

static int gid_index(const unsigned char *gid)
{
    for (int index = 0;; index++) {
        char path[80], text[64];
        unsigned char entry[16];
        sprintf(path, "/sys/class/infiniband/rxe0/ports/1/gids/%d", index);
        FILE *file = fopen(path, "r");
        CHECK(!file || fscanf(file, "%63s", text) != 1 || fclose(file));
        if (inet_pton(AF_INET6, text, entry) == 1 && !memcmp(entry, gid, 16))
            return index;
    }
}

int main(int argc, char **argv)
{
    struct ib_user_mad_reg_req2 agent = {.qpn = 1, .mgmt_class = 7, .mgmt_class_version = 2, .method_mask = {8}};
    struct { struct ib_user_mad_hdr header; unsigned char mad[256]; } in, out = {
        .header = {.qpn = htonl(1), .grh_present = 1, .hop_limit = 64, .gid = {[10] = 0xff, 0xff}},
        .mad = {1, 7, 2, 3, [17] = 0x14}};
    CHECK(argc != 4 || inet_pton(AF_INET, argv[1], out.header.gid + 12) != 1);
    int device = open("/dev/infiniband/umad0", O_RDWR), window = atoi(argv[2]), total = 5 * atoi(argv[3]);
    CHECK(device < 0 || ioctl(device, IB_USER_MAD_REGISTER_AGENT2, &agent));
    out.header.id = agent.id;
    out.header.gid_index = gid_index(out.header.gid);

    double start = now();
    for (int sent = 0, received = 0; received < total; received++) {
        for (; sent < total && sent - received < window; sent++) {
            memcpy(out.mad + 12, &sent, 4);
            CHECK(write(device, &out, sizeof out) != sizeof out);
        }
        CHECK(read(device, &in, sizeof in) != sizeof in);
    }
    printf("umad %.0f cycles/s\n", total / 5 / (now() - start));
}
