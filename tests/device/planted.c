/* One connection and one SEND, with both ends in this process: planted [bugs].
 * With an argument it has five bugs, each in the handling of a failure. Without one it has none. */
#include <arpa/inet.h>
#include <assert.h>
#include <poll.h>
#include <rdma/rdma_verbs.h>
#include <stdio.h>
#include <stdlib.h>

static int has_bugs;
static volatile int paths;
static char message[64];
static struct rdma_cm_id *client;
static struct ibv_mr *source;

static void must(int has_failed) {
  if (has_failed) exit(1);
}

static struct ibv_mr *make_qp(struct rdma_cm_id *id) {
  struct ibv_qp_init_attr attr = {.cap = {1, 1, 1, 1, 0}, .qp_type = IBV_QPT_RC, .sq_sig_all = 1};
  must(rdma_create_qp(id, NULL, &attr));
  struct ibv_mr *region = rdma_reg_msgs(id, message, sizeof message);
  must(!region);
  return region;
}

static void on_event(const struct rdma_cm_event *event) {
  struct rdma_conn_param params = {.retry_count = 3, .rnr_retry_count = 3};
  struct rdma_cm_id *id = event->id;
  switch (event->event) {
  case RDMA_CM_EVENT_ADDR_RESOLVED: return must(rdma_resolve_route(id, 2000));
  case RDMA_CM_EVENT_ROUTE_RESOLVED:
    source = make_qp(id);
    return must(ibv_req_notify_cq(id->send_cq, 0) || rdma_connect(id, &params));
  case RDMA_CM_EVENT_CONNECT_REQUEST:
    return must(rdma_post_recv(id, NULL, message, sizeof message, make_qp(id)) || rdma_accept(id, &params));
  case RDMA_CM_EVENT_ESTABLISHED: return must(id == client && rdma_post_send(id, NULL, message, sizeof message, source, 0));
  case RDMA_CM_EVENT_DISCONNECTED:
    if (id == client) exit(0);
    return must(rdma_disconnect(id));
  case RDMA_CM_EVENT_TIMEWAIT_EXIT: return;
  case RDMA_CM_EVENT_ADDR_ERROR:
    assert(!has_bugs); /* 1: an address is taken to resolve always. */
    break;
  case RDMA_CM_EVENT_REJECTED:
    if (has_bugs) puts(*(char **)id->context); /* 2: the context is set only later. */
    break;
  case RDMA_CM_EVENT_ADDR_CHANGE:
    if (has_bugs) paths = event->event / paths; /* 3: the load is spread over no path. */
    return;
  case RDMA_CM_EVENT_UNREACHABLE:
    if (has_bugs) return; /* 4: it waits on for a connection that will never come. */
    break;
  default: break;
  }
  exit(1);
}

static void on_completion(void) {
  struct ibv_wc wc;
  struct ibv_cq *cq;
  void *unused;
  must(ibv_get_cq_event(client->send_cq_channel, &cq, &unused) || ibv_poll_cq(cq, 1, &wc) != 1);
  if (has_bugs && wc.status == IBV_WC_RETRY_EXC_ERR) return; /* 5: a send that failed is waited for. */
  must(wc.status || rdma_disconnect(client));
}

int main(int count, char **words) {
  struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(7471), .sin_addr = {htonl(INADDR_LOOPBACK)}};
  struct rdma_event_channel *channel = rdma_create_event_channel();
  struct rdma_cm_id *listener;
  has_bugs = count > 1 && words[1];
  must(!channel || rdma_create_id(channel, &listener, NULL, RDMA_PS_TCP) || rdma_create_id(channel, &client, NULL, RDMA_PS_TCP));
  must(rdma_bind_addr(listener, (struct sockaddr *)&address) || rdma_listen(listener, 1));
  must(rdma_resolve_addr(client, NULL, (struct sockaddr *)&address, 2000));
  for (;;) {
    struct pollfd ready[] = {{channel->fd, POLLIN, 0}, {source ? client->send_cq_channel->fd : -1, POLLIN, 0}};
    struct rdma_cm_event *event;
    poll(ready, 2, -1);
    if (ready[0].revents) {
      must(rdma_get_cm_event(channel, &event));
      on_event(event);
      rdma_ack_cm_event(event);
    } else if (ready[1].revents) {
      on_completion();
    }
  }
}
