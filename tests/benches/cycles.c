/* The load on the C library for tests/compare. It takes the orders that tests/examples/loads/orders.rs lists.
 *
 * One thread serves two endpoints on loopback in turn.
 */
#include <poll.h>
#include <rdma_cep.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#define CHECK(call) do { int code = (call); if (code < 0) fail(#call, rcep_strerror(code)); } while (0)

/* How many idle connections are opened at once. */
#define BATCH 100

static rcep_manager *client, *server;

static void fail(const char *what, const char *why)
{
    fprintf(stderr, "%s: %s\n", what, why);
    exit(1);
}

static double now(void)
{
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + t.tv_nsec / 1e9;
}

static rcep_params with_new_qpn(void)
{
    static uint32_t count;
    rcep_params params;
    CHECK(rcep_params_init(&params, sizeof params, count++ % 0xfffff0 + 2));
    return params;
}

/* Gives how many events the listener had. */
static int serve(void)
{
    rcep_event event;
    int events = 0;
    CHECK(rcep_process(server, 0));
    for (; rcep_poll_event(server, &event, sizeof event) > 0; events++) {
        if (event.kind == RCEP_EVENT_REQUEST) {
            rcep_params params = with_new_qpn();
            CHECK(rcep_accept(server, 0, event.cid, &params));
        } else if (event.kind == RCEP_EVENT_ENDED) {
            CHECK(rcep_destroy(server, 0, event.cid));
        }
    }
    return events;
}

/* Sends what both endpoints have queued, and sleeps until either has work. */
static void await_work(void)
{
    int first = rcep_timeout_ms(client), second = rcep_timeout_ms(server);
    struct pollfd fds[] = {{.fd = rcep_fd(client), .events = POLLIN}, {.fd = rcep_fd(server), .events = POLLIN}};
    poll(fds, 2, first < second ? first : second);
}

/* Makes `count` connections, `window` at a time. Each is disconnected at once, unless it `stays`. */
static void run(long window, long count, int stays)
{
    for (long started = 0, done = 0; done < count;) {
        for (; started < count && started - done < window; started++) {
            rcep_params params = with_new_qpn();
            rcep_cid cid;
            CHECK(rcep_connect(client, 0, rcep_ipv4(127, 0, 0, 2, 0), rcep_ipv4(127, 0, 0, 1, 1), &params, &cid));
        }
        rcep_event event;
        int events = 0;
        CHECK(rcep_process(client, 0));
        for (; rcep_poll_event(client, &event, sizeof event) > 0; events++) {
            if (event.kind == RCEP_EVENT_REPLY) {
                CHECK(rcep_confirm(client, 0, event.cid));
                if (stays)
                    done++;
                else
                    CHECK(rcep_disconnect(client, 0, event.cid));
            } else if (event.kind == RCEP_EVENT_ENDED) {
                if (event.outcome != RCEP_OUTCOME_DISCONNECTED)
                    fail("a cycle", "it did not end with a disconnect");
                CHECK(rcep_destroy(client, 0, event.cid));
                done++;
            }
        }
        if (events + serve() == 0)
            await_work();
    }
}

int main(void)
{
    char line[80];
    long window, count;
    rcep_cid listener;
    setvbuf(stdout, NULL, _IOLBF, 0);
    CHECK(rcep_open(&server, RCEP_VIA_UDP, rcep_ipv4(127, 0, 0, 1, 0), NULL));
    CHECK(rcep_open(&client, RCEP_VIA_UDP, rcep_ipv4(127, 0, 0, 2, 0), NULL));
    CHECK(rcep_listen(server, rcep_ipv4(127, 0, 0, 1, 1), &listener));
    while (fgets(line, sizeof line, stdin)) {
        if (sscanf(line, "cycles %ld %ld", &window, &count) == 2) {
            double start = now();
            run(window, window * count, 0);
            printf("%f\n", window * count / (now() - start));
        } else if (sscanf(line, "hold %ld", &count) == 1) {
            run(BATCH, count, 1);
            puts("held");
        } else {
            fail("there is no such order", line);
        }
    }
    return 0;
}
