/* The kernel's side of a case: librdmacm with no QPs, driven line by line.
 * It takes the commands and prints the events that tests/examples/cep-peer.rs documents.
 */
#include <arpa/inet.h>
#include <netdb.h>
#include <poll.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(call) do { if (call) { perror(#call); exit(2); } } while (0)

/* What a connect will offer, once its route is resolved. */
struct offer {
    struct rdma_conn_param param;
    unsigned char pdata[256];
};

static struct rdma_event_channel *channel;
static struct rdma_cm_id *current;
static int automatic;

static struct offer *offer(const char *qpn, const char *hex, int active)
{
    struct offer *made = calloc(1, sizeof *made);
    int len = 0;
    while (hex && sscanf(hex + 2 * len, "%2hhx", &made->pdata[len]) == 1)
        len++;
    made->param = (struct rdma_conn_param){
        .private_data = made->pdata, .private_data_len = len, .qp_num = atoi(qpn), .retry_count = 6,
        .responder_resources = active ? 4 : 2, .initiator_depth = active ? 5 : 3, .rnr_retry_count = active ? 5 : 4};
    return made;
}

static struct sockaddr *address(const char *host, const char *port)
{
    struct addrinfo *found, hints = {.ai_flags = AI_NUMERICHOST};
    CHECK(getaddrinfo(host, port, &hints, &found));
    return found->ai_addr;
}

static void print_attrs(void)
{
    struct ibv_qp_attr init = {.qp_state = IBV_QPS_INIT}, rtr = {.qp_state = IBV_QPS_RTR}, rts = {.qp_state = IBV_QPS_RTS};
    char gid[INET6_ADDRSTRLEN];
    int mask;
    CHECK(rdma_init_qp_attr(current, &init, &mask) || rdma_init_qp_attr(current, &rtr, &mask) ||
          rdma_init_qp_attr(current, &rts, &mask));
    printf("attrs remote_reads=%d dgid=%s flow_label=%u mtu=%d dest_qpn=%u rq_psn=%u max_dest_rd_atomic=%d min_rnr_timer=%d "
           "sq_psn=%u max_rd_atomic=%d retry_cnt=%d rnr_retry=%d timeout=%d\n",
           !!(init.qp_access_flags & IBV_ACCESS_REMOTE_READ), inet_ntop(AF_INET6, rtr.ah_attr.grh.dgid.raw, gid, sizeof gid),
           rtr.ah_attr.grh.flow_label, rtr.path_mtu, rtr.dest_qp_num, rtr.rq_psn & 0xffffff, rtr.max_dest_rd_atomic,
           rtr.min_rnr_timer, rts.sq_psn & 0xffffff, rts.max_rd_atomic, rts.retry_cnt, rts.rnr_retry, rts.timeout);
}

static void obey(char *line)
{
    char *word[6];
    struct rdma_cm_id *listener;
    for (int i = 0; i < 6; i++)
        word[i] = strtok(i ? NULL : line, " \n");
#define IS(name) !strcmp(word[0], name)
    if (IS("listen") || IS("listen_lookups")) {
        CHECK(rdma_create_id(channel, &listener, NULL, IS("listen") ? RDMA_PS_TCP : RDMA_PS_UDP));
        CHECK(rdma_bind_addr(listener, address(word[1], word[2])) || rdma_listen(listener, 1024));
        puts("listening");
    } else if (IS("connect") || IS("resolve")) {
        CHECK(rdma_create_id(channel, &current, offer(word[3], word[4], 1), IS("connect") ? RDMA_PS_TCP : RDMA_PS_UDP));
        CHECK(rdma_resolve_addr(current, NULL, address(word[1], word[2]), 10000));
    } else if (IS("accept") || IS("answer")) {
        CHECK(rdma_accept(current, &offer(word[1], word[2], 0)->param));
    } else if (IS("reject")) {
        struct offer *refusal = offer("0", word[1], 0);
        CHECK(rdma_reject(current, refusal->pdata, refusal->param.private_data_len));
    } else if (IS("confirm")) {
        CHECK(rdma_establish(current));
        puts("established");
    } else if (IS("disconnect")) {
        CHECK(rdma_disconnect(current));
    } else if (IS("attrs")) {
        print_attrs();
    } else {
        CHECK(!IS("auto"));
        automatic = atoi(word[1]);
    }
}

static void print_event(const char *name, struct rdma_cm_event *event)
{
    printf("%s reason=%d", name, event->status);
    if (event->id->ps == RDMA_PS_UDP)
        printf(" qpn=%u qkey=%u", event->param.ud.qp_num, event->param.ud.qkey);
    else
        printf(" initiator_depth=%d responder_resources=%d", event->param.conn.initiator_depth,
               event->param.conn.responder_resources);
    printf(" pdata=");
    for (int i = 0; i < event->param.conn.private_data_len; i++)
        printf("%02x", ((const unsigned char *)event->param.conn.private_data)[i]);
    putchar('\n');
}

static void take_event(void)
{
    struct rdma_cm_event *event;
    CHECK(rdma_get_cm_event(channel, &event));
    struct rdma_cm_id *id = event->id;
    int lookup = id->ps == RDMA_PS_UDP;
    switch (event->event) {
    case RDMA_CM_EVENT_ADDR_RESOLVED:
        CHECK(rdma_resolve_route(id, 10000));
        break;
    case RDMA_CM_EVENT_ROUTE_RESOLVED:
        CHECK(rdma_connect(id, &((struct offer *)id->context)->param));
        break;
    case RDMA_CM_EVENT_CONNECT_REQUEST:
        current = id;
        print_event("request", event);
        if (automatic)
            CHECK(rdma_accept(id, &(struct rdma_conn_param){.qp_num = automatic++}));
        break;
    case RDMA_CM_EVENT_CONNECT_RESPONSE:
        print_event("reply", event);
        if (automatic)
            CHECK(rdma_establish(id) || rdma_disconnect(id));
        break;
    case RDMA_CM_EVENT_ESTABLISHED:
        print_event(lookup ? "resolved" : "established", event);
        break;
    case RDMA_CM_EVENT_REJECTED:
        print_event("rejected", event);
        break;
    case RDMA_CM_EVENT_DISCONNECTED:
        /* This sends the DREP, if one is owed. */
        rdma_disconnect(id);
        print_event("disconnected", event);
        break;
    case RDMA_CM_EVENT_TIMEWAIT_EXIT:
        break;
    default:
        print_event(lookup ? "unresolved" : rdma_event_str(event->event), event);
    }
    /* Linux ignores a repeated DREQ for an ID that is over and not yet destroyed. */
    int over = event->event == RDMA_CM_EVENT_DISCONNECTED;
    rdma_ack_cm_event(event);
    if (over)
        rdma_destroy_id(id);
}

int main(void)
{
    char line[1024];
    /* Unbuffered, so that poll sees every command that is still to be read. */
    setvbuf(stdin, NULL, _IONBF, 0);
    setvbuf(stdout, NULL, _IOLBF, 0);
    CHECK(!(channel = rdma_create_event_channel()));
    puts("ready");
    for (struct pollfd watched[] = {{0, POLLIN, 0}, {channel->fd, POLLIN, 0}}; poll(watched, 2, -1) > 0;) {
        if (watched[1].revents)
            take_event();
        else if (fgets(line, sizeof line, stdin))
            obey(line);
        else
            break;
    }
}
