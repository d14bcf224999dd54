// One host of a cluster that connects each to each: mesh HOST HOSTS. It prints how many peers have greeted it.
#include "verbs.h"
#include <rdma/rdma_cma.h>

static uint32_t numbers[256];

static struct sockaddr *address_of(int host) {
  static struct sockaddr_in address = {.sin_family = AF_INET};
  address.sin_port = htons(7000), address.sin_addr.s_addr = htonl(127 << 24 | 1 << 16 | host);
  return (void *)&address;
}

static void dial(struct rdma_event_channel *channel, intptr_t host) {
  struct rdma_cm_id *id;
  MUST(!rdma_create_id(channel, &id, (void *)host, RDMA_PS_TCP) && !rdma_resolve_addr(id, NULL, address_of(host), 9000));
}

int main(int argc, char **argv) {
  int own = argc > 2 ? atoi(argv[1]) : 1, hosts = argc > 2 ? atoi(argv[2]) : 1, receives = 0, sum = 0;
  struct rdma_event_channel *channel = MUST(rdma_create_event_channel());
  struct rdma_conn_param retrying = {.retry_count = 7, .rnr_retry_count = 7};
  struct rdma_cm_id *id;
  MUST(!rdma_create_id(channel, &id, NULL, RDMA_PS_TCP) && !rdma_bind_addr(id, address_of(own)) && !rdma_listen(id, 256));
  device = id->verbs, pd = MUST(ibv_alloc_pd(device)), numbers[0] = own;
  struct ibv_comp_channel *completions = MUST(ibv_create_comp_channel(device));
  struct ibv_cq *cq = MUST(ibv_create_cq(device, 512, NULL, completions, 0));
  struct ibv_mr *mail = region_at(numbers, sizeof numbers);
  // Each host adds a byte to this file once it listens.
  int roll = open("roll", O_WRONLY | O_APPEND | O_CREAT, 0600);
  MUST(write(roll, "", 1) == 1);
  while (lseek(roll, 0, SEEK_END) < hosts) usleep(20000);
  for (int host = 1; host < own; host++) dial(channel, host);
  for (int established = 0; established < hosts - 1;) {
    struct rdma_cm_event *event;
    MUST(!rdma_get_cm_event(channel, &event));
    enum rdma_cm_event_type type = event->event;
    id = event->id, rdma_ack_cm_event(event);
    if (type == RDMA_CM_EVENT_ADDR_RESOLVED) MUST(!rdma_resolve_route(id, 9000));
    if (type == RDMA_CM_EVENT_ROUTE_RESOLVED || type == RDMA_CM_EVENT_CONNECT_REQUEST) {
      MUST(!rdma_create_qp(id, pd, &(struct ibv_qp_init_attr){.send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC, .cap = {1, 1, 1, 1, 0}}));
      post_receive(id->qp, mail, 4 * ++receives, 4);
      MUST(!(type == RDMA_CM_EVENT_ROUTE_RESOLVED ? rdma_connect : rdma_accept)(id, &retrying));
    }
    EXPECT(type != RDMA_CM_EVENT_REJECTED && type != RDMA_CM_EVENT_UNREACHABLE);
    if (type == RDMA_CM_EVENT_ESTABLISHED) established++, MUST(!post(id->qp, IBV_WR_SEND, IBV_SEND_SIGNALED, mail, 0, 4, NULL));
  }
  for (int done = 0; done < 2 * (hosts - 1);) {
    struct ibv_wc wc;
    MUST(!ibv_req_notify_cq(cq, 0));
    for (; ibv_poll_cq(cq, 1, &wc); done++) EXPECT(!wc.status);
    if (done < 2 * (hosts - 1)) MUST(!ibv_get_cq_event(completions, &cq, &(void *){0}));
  }
  for (int at = 0; at < hosts; at++) sum += numbers[at];
  EXPECT(sum == hosts * (hosts + 1) / 2);
  printf("%d\n", receives);
}
