// Programs' own mistakes, most of them restated from public reports: mistakes NAME bug|sound.
// Each name begins with the finding that its bug must draw. Its sound twin must pass, and draw none. The outcomes are model-labelled.
#include "verbs.h"
#include <rdma/rdma_cma.h>

static int has_bug;

// All sends share one buffer, which is filled again before the last send has completed.
static void buffer_in_use(void) {
  enum { COUNT = 32 };
  struct pair qps = new_pair(COUNT);
  struct ibv_mr *out = region(COUNT * 64), *in = region(COUNT * 64);
  for (int n = 0; n < COUNT; n++) post_receive(qps.far, in, n * 64, 64);
  for (int n = 0; n < COUNT; n++) {
    size_t at = has_bug ? 0 : n * 64;
    memset((char *)out->addr + at, n + 1, 64);
    MUST(!post(qps.near, IBV_WR_SEND, IBV_SEND_SIGNALED, out, at, 64, NULL));
  }
  for (int n = 0; n < COUNT; n++) EXPECT(!completion(qps.near, 5) && !completion(qps.far, 5) && ((char *)in->addr)[n * 64] == n + 1);
}

// The sender takes the peer's progress as proof that its queue has room. An adapter frees a slot only when a completion is polled.
static void send_queue_overrun(void) {
  struct pair qps = new_pair(15);
  struct ibv_mr *out = region(64), *in = region(64);
  for (int n = 1; n <= 200; n++) {
    int is_signalled = !has_bug && n % 4 == 0;
    post_receive(qps.far, in, 0, 64);
    EXPECT(!post(qps.near, IBV_WR_SEND, is_signalled ? IBV_SEND_SIGNALED : 0, out, 0, 64, NULL));
    EXPECT(!completion(qps.far, 5) && (!is_signalled || !completion(qps.near, 5)));
  }
}

// The CQ holds more than was asked for, which works only where its size is rounded up.
static void cq_overrun(void) {
  struct pair qps = join(new_qp(new_cq(has_bug ? 32 : 48), 48), new_qp(new_cq(1), 1));
  struct ibv_mr *from = region(8), *to = region(8);
  for (int n = 0; n < 48; n++) MUST(!post(qps.near, IBV_WR_RDMA_WRITE, IBV_SEND_SIGNALED, from, 0, 8, to));
  usleep(500000);
  for (int n = 0; n < 48; n++) EXPECT(!completion(qps.near, 1));
}

static struct pair pair_on(struct ibv_comp_channel *channel) {
  return join(new_qp(new_cq(4), 2), new_qp(MUST(ibv_create_cq(device, 4, NULL, channel, 0)), 2));
}

// It polls, arms and sleeps. A completion that comes between the poll and the arming raises no event.
static void missed_completion(void) {
  struct ibv_comp_channel *channel = MUST(ibv_create_comp_channel(device));
  struct pair qps = pair_on(channel);
  struct ibv_cq *cq = qps.far->recv_cq;
  struct ibv_mr *out = region(64), *in = region(64);
  struct ibv_wc wc;
  for (int n = 0; n < 200; n++) {
    post_receive(qps.far, in, 0, 64);
    MUST(!post(qps.near, IBV_WR_SEND, IBV_SEND_SIGNALED, out, 0, 64, NULL));
    while (!ibv_poll_cq(cq, 1, &wc)) {
      MUST(!ibv_req_notify_cq(cq, 0));
      if (!has_bug && ibv_poll_cq(cq, 1, &wc)) break;
      EXPECT(poll(&(struct pollfd){channel->fd, POLLIN, 0}, 1, 3000));
      MUST(!ibv_get_cq_event(channel, &cq, &(void *){0}));
      ibv_ack_cq_events(cq, 1);
    }
    EXPECT(!completion(qps.near, 5));
  }
}

// The destroy waits for ever for an event's acknowledgement.
static void unacknowledged_event(void) {
  struct ibv_comp_channel *channel = MUST(ibv_create_comp_channel(device));
  struct pair qps = pair_on(channel);
  struct ibv_cq *cq = qps.far->recv_cq;
  MUST(!ibv_req_notify_cq(cq, 0) && !post(qps.far, IBV_WR_RDMA_WRITE, IBV_SEND_SIGNALED, region(8), 0, 8, region(8)));
  MUST(!ibv_get_cq_event(channel, &cq, &(void *){0}) && !completion(qps.far, 5));
  if (!has_bug) ibv_ack_cq_events(cq, 1);
  alarm(4);
  EXPECT(!ibv_destroy_qp(qps.far) && !ibv_destroy_cq(cq));
}

// A WRITE follows a READ of the same bytes, so the READ may give the new ones.
static void missing_fence(void) {
  struct pair qps = new_pair(2);
  struct ibv_mr *got = region(512), *fresh = region(512), *theirs = region(512);
  memset(fresh->addr, 'n', 512);
  for (int n = 0; n < 50; n++) {
    memset(theirs->addr, 'o', 512);
    MUST(!post(qps.near, IBV_WR_RDMA_READ, IBV_SEND_SIGNALED, got, 0, 512, theirs));
    MUST(!post(qps.near, IBV_WR_RDMA_WRITE, IBV_SEND_SIGNALED | (has_bug ? 0 : IBV_SEND_FENCE), fresh, 0, 512, theirs));
    EXPECT(!completion(qps.near, 5) && !completion(qps.near, 5) && *(char *)got->addr == 'o');
  }
}

// A reconnect passes through RESET, which discards the receives. The sender then retries for ever.
static void no_receive(void) {
  struct pair qps = new_pair(2);
  struct ibv_mr *out = region(64), *in = region(64);
  post_receive(qps.far, in, 0, 64);
  move(qps.near, (struct ibv_qp_attr){0}, IBV_QPS_RESET, 0), move(qps.far, (struct ibv_qp_attr){0}, IBV_QPS_RESET, 0);
  join(qps.near, qps.far);
  if (!has_bug) post_receive(qps.far, in, 0, 64);
  MUST(!post(qps.near, IBV_WR_SEND, IBV_SEND_SIGNALED, out, 0, 64, NULL));
  EXPECT(!completion(qps.near, 4));
}

// A cache keeps a region whose memory was unmapped, and new memory gets the same address.
static void region_gone(void) {
  struct pair qps = new_pair(1);
  struct ibv_mr *to = region(PAGE), *cached = region(PAGE);
  char *bytes = cached->addr;
  if (!has_bug) ibv_dereg_mr(cached);
  munmap(bytes, PAGE);
  MUST(mmap(bytes, PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) == bytes);
  if (!has_bug) cached = region_at(bytes, PAGE);
  *bytes = 'n';
  EXPECT(!transfer(qps.near, IBV_WR_RDMA_WRITE, cached, 1, to) && *(char *)to->addr == 'n');
}

static struct rdma_cm_id *next_event(struct rdma_event_channel *channel, enum rdma_cm_event_type type) {
  struct rdma_cm_event *event;
  MUST(!rdma_get_cm_event(channel, &event) && event->event == type);
  struct rdma_cm_id *id = event->id;
  return rdma_ack_cm_event(event), id;
}

static struct sockaddr_in own_address(void) {
  struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(7998)};
  return memcpy(&address.sin_addr, gid.raw + 12, 4), address;
}

// A server rejects each request, and never destroys the request's ID.
static void leak(void) {
  struct rdma_event_channel *server = MUST(rdma_create_event_channel()), *client = MUST(rdma_create_event_channel());
  struct sockaddr_in address = own_address();
  struct rdma_cm_id *id;
  MUST(!rdma_create_id(server, &id, NULL, RDMA_PS_TCP) && !rdma_bind_addr(id, (void *)&address) && !rdma_listen(id, 8));
  for (int n = 0; n < 20; n++) {
    MUST(!rdma_create_id(client, &id, NULL, RDMA_PS_TCP) && !rdma_resolve_addr(id, NULL, (void *)&address, 1000));
    MUST(!rdma_resolve_route(next_event(client, RDMA_CM_EVENT_ADDR_RESOLVED), 1000));
    MUST(!rdma_connect(next_event(client, RDMA_CM_EVENT_ROUTE_RESOLVED), &(struct rdma_conn_param){.qp_num = 100 + n}));
    struct rdma_cm_id *request = next_event(server, RDMA_CM_EVENT_CONNECT_REQUEST);
    MUST(!rdma_reject(request, NULL, 0));
    if (!has_bug) rdma_destroy_id(request);
    rdma_destroy_id(next_event(client, RDMA_CM_EVENT_REJECTED));
  }
}

// The buffer goes back to the allocator as soon as it is posted.
static void buffer_in_use_freed(void) {
  struct pair qps = new_pair(1);
  struct ibv_mr *out = region_at(calloc(1, 4000), 4000);
  MUST(!post(qps.near, IBV_WR_RDMA_WRITE, IBV_SEND_SIGNALED, out, 0, 4000, region(4000)));
  if (has_bug) free(out->addr);
  EXPECT(!completion(qps.near, 5));
  if (!has_bug) free(out->addr);
}

// The peer's answer is taken for the send's completion, and the region is deregistered.
static void buffer_in_use_deregistered_across(void) {
  struct end end = split(1, 64);
  if (!end.child) post_receive(end.qp, end.ours, 0, 64);
  if (end.child) MUST(!post(end.qp, IBV_WR_SEND, IBV_SEND_SIGNALED, end.ours, 0, 64, NULL));
  if (!end.child || !has_bug) EXPECT(!completion(end.qp, 5));
  meet(&end), ibv_dereg_mr(end.ours), rejoin(&end);
}

// A burst is longer than the queue, and the program gives up when a post is refused.
static void send_queue_overrun_burst(void) {
  struct pair qps = join(new_qp(new_cq(16), has_bug ? 5 : 6), plain_qp(1));
  struct ibv_mr *from = region(8), *to = region(8);
  for (int n = 0; n < 6; n++) EXPECT(!post(qps.near, IBV_WR_RDMA_WRITE, IBV_SEND_SIGNALED, from, 0, 8, to));
}

// Each side signals every 16th write, in a queue of 8.
static void send_queue_overrun_across(void) {
  struct end end = split(8, 16);
  for (int n = 1; n <= 64; n++, meet(&end)) {
    int is_signaled = n % (has_bug ? 16 : 8) == 0;
    EXPECT(!post(end.qp, IBV_WR_RDMA_WRITE, IBV_SEND_INLINE | (is_signaled ? IBV_SEND_SIGNALED : 0), end.ours, 0, 8, &end.theirs));
    EXPECT(!is_signaled || !completion(end.qp, 5));
  }
  rejoin(&end);
}

// The CQ was sized for one QP, and two share it.
static void cq_overrun_shared(void) {
  struct ibv_cq *cq = new_cq(has_bug ? 5 : 10);
  struct pair qps = join(new_qp(cq, 5), new_qp(cq, 5));
  struct ibv_mr *from = region(8), *to = region(8);
  for (int n = 0; n < 10; n++) MUST(!post(n % 2 ? qps.near : qps.far, IBV_WR_RDMA_WRITE, IBV_SEND_SIGNALED, from, 0, 8, to));
  usleep(300000);
  for (int n = 0; n < 10; n++) EXPECT(!completion(qps.near, 1));
}

static struct ibv_qp *with_a_cq_for_sends(int depth) { return new_qp(new_cq(has_bug ? depth : 2 * depth), depth); }

// The CQ has room for the sends, but the receives complete there too.
static void cq_overrun_across(void) {
  struct end end = split_with(with_a_cq_for_sends, 5, 128);
  for (int n = 0; n < 5; n++) post_receive(end.qp, end.ours, 64, 8);
  meet(&end);
  for (int n = 0; n < 5; n++) post(end.qp, IBV_WR_SEND, IBV_SEND_SIGNALED, end.ours, 0, 8, NULL);
  usleep(300000);
  for (int n = 0; n < 10; n++) EXPECT(!completion(end.qp, 1));
  rejoin(&end);
}

static struct ibv_qp *with_a_channel(int depth) {
  return new_qp(MUST(ibv_create_cq(device, 2 * depth, NULL, MUST(ibv_create_comp_channel(device)), 0)), depth);
}

static void await_event(struct ibv_cq *cq, int acknowledges) {
  EXPECT(poll(&(struct pollfd){cq->channel->fd, POLLIN, 0}, 1, 2500) && !ibv_get_cq_event(cq->channel, &cq, &(void *){0}));
  if (acknowledges) ibv_ack_cq_events(cq, 1);
}

// It takes one completion for each event, though one event can stand for two.
static void missed_completion_one_at_a_time(void) {
  struct ibv_qp *qp = join(with_a_channel(2), plain_qp(1)).near;
  struct ibv_mr *from = region(8), *to = region(8);
  MUST(!ibv_req_notify_cq(qp->send_cq, 0));
  for (int n = 0; n < 2; n++) MUST(!post(qp, IBV_WR_RDMA_WRITE, IBV_SEND_SIGNALED, from, 0, 8, to));
  usleep(100000);
  for (int taken = 0; taken < 2;) {
    await_event(qp->send_cq, 1);
    do taken += !completion(qp, 1); while (!has_bug && taken < 2);
    MUST(!ibv_req_notify_cq(qp->send_cq, 0));
  }
}

// The CQ is first armed after the peer has been told that it may send.
static void missed_completion_across(void) {
  struct end end = split_with(with_a_channel, 1, 8);
  post_receive(end.qp, end.ours, 0, 8);
  if (!has_bug) MUST(!ibv_req_notify_cq(end.qp->recv_cq, 0));
  meet(&end);
  if (!end.child) EXPECT(!transfer(end.qp, IBV_WR_SEND, end.ours, 8, NULL));
  meet(&end);
  if (end.child && has_bug) MUST(!ibv_req_notify_cq(end.qp->recv_cq, 0));
  if (end.child) await_event(end.qp->recv_cq, 1);
  rejoin(&end);
}

// The peer's bad key raises an event on our QP, which is read and never acknowledged.
static void unacknowledged_event_across(void) {
  struct end end = split(1, 8);
  struct ibv_async_event event;
  end.theirs.rkey ^= 1;
  if (!end.child) EXPECT(transfer(end.qp, IBV_WR_RDMA_WRITE, end.ours, 8, &end.theirs));
  rejoin(&end);
  MUST(!ibv_get_async_event(device, &event));
  if (!has_bug) ibv_ack_async_event(&event);
  alarm(3), ibv_destroy_qp(end.qp);
}

// An event's handler destroys the ID before it acknowledges the event.
static void unacknowledged_event_of_the_cm(void) {
  struct rdma_event_channel *channel = MUST(rdma_create_event_channel());
  struct sockaddr_in address = own_address();
  struct rdma_cm_event *event;
  struct rdma_cm_id *id;
  MUST(!rdma_create_id(channel, &id, NULL, RDMA_PS_TCP) && !rdma_resolve_addr(id, NULL, (void *)&address, 1000) && !rdma_get_cm_event(channel, &event));
  if (!has_bug) rdma_ack_cm_event(event);
  alarm(3), rdma_destroy_id(id);
}

// A SEND passes on what a READ is still fetching.
static void missing_fence_forwarding(void) {
  struct pair qps = new_pair(2);
  struct ibv_mr *got = region(64);
  post_receive(qps.far, region(64), 0, 64);
  MUST(!post(qps.near, IBV_WR_RDMA_READ, IBV_SEND_SIGNALED, got, 0, 64, region(64)));
  MUST(!post(qps.near, IBV_WR_SEND, IBV_SEND_SIGNALED | (has_bug ? 0 : IBV_SEND_FENCE), got, 0, 64, NULL));
  EXPECT(!completion(qps.near, 5) && !completion(qps.near, 5));
}

// A record is read, and its first word is cleared at once to release it.
static void missing_fence_across(void) {
  struct end end = split(2, 128);
  if (end.child) {
    MUST(!post(end.qp, IBV_WR_RDMA_READ, IBV_SEND_SIGNALED, end.ours, 0, 64, &end.theirs));
    if (!has_bug) EXPECT(!completion(end.qp, 5));
    MUST(!post(end.qp, IBV_WR_RDMA_WRITE, IBV_SEND_SIGNALED, end.ours, 64, 8, &end.theirs));
    EXPECT(!completion(end.qp, 5));
  }
  rejoin(&end);
}

// A WRITE with immediate data takes a receive too.
static void no_receive_for_immediate_data(void) {
  struct pair qps = new_pair(1);
  if (!has_bug) post_receive(qps.far, region(8), 0, 0);
  MUST(!post(qps.near, IBV_WR_RDMA_WRITE_WITH_IMM, IBV_SEND_SIGNALED, region(8), 0, 8, region(8)));
  EXPECT(!completion(qps.near, 3));
}

// The receiver never posts again what it has used. Its sound twin is slow to.
static void no_receive_across(void) {
  struct end end = split(2, 8);
  for (int n = 0; n < 3; n++) {
    if (!end.child && (n == 0 || !has_bug)) usleep(300000), post_receive(end.qp, end.ours, 0, 8);
    if (end.child) MUST(!post(end.qp, IBV_WR_SEND, IBV_SEND_SIGNALED, end.ours, 0, 8, NULL));
    EXPECT(!completion(end.qp, end.child ? 3.5 : 9));
  }
  rejoin(&end);
}

// A buffer grows by `realloc`, and its region stays the old one.
static void region_gone_by_realloc(void) {
  enum { LARGE = 40 << 20 };
  struct ibv_mr *old = region_at(malloc(LARGE), PAGE);
  MUST(pages(PAGE));
  char *grown = MUST(realloc(old->addr, 8 * LARGE));
  MUST(grown != old->addr);
  EXPECT(!transfer(new_pair(1).near, IBV_WR_RDMA_WRITE, has_bug ? old : region_at(grown, PAGE), 8, region(8)));
}

// One side unmaps its buffer before the other has read it.
static void region_gone_across(void) {
  struct end end = split(1, PAGE);
  if (!end.child && has_bug) munmap(end.ours->addr, PAGE);
  meet(&end);
  if (end.child) EXPECT(!transfer(end.qp, IBV_WR_RDMA_READ, end.ours, 8, &end.theirs));
  meet(&end), munmap(end.ours->addr, PAGE), rejoin(&end);
}

// Each session's QP is put in the error state, and then forgotten.
static void leak_of_qps(void) {
  struct ibv_cq *cq = new_cq(4);
  for (int n = 0; n < 20; n++) {
    struct ibv_qp *qp = new_qp(cq, 1);
    aim(qp, qp->qp_num), move(qp, (struct ibv_qp_attr){0}, IBV_QPS_ERR, 0);
    if (!has_bug) ibv_destroy_qp(qp);
  }
}

// A client tries again and again, each time with a new ID, while another process refuses it.
static void leak_across(void) {
  struct end end = split(1, 8);
  struct rdma_event_channel *channel = MUST(rdma_create_event_channel());
  struct sockaddr_in address = own_address();
  struct rdma_cm_id *id;
  if (!end.child) MUST(!rdma_create_id(channel, &id, NULL, RDMA_PS_TCP) && !rdma_bind_addr(id, (void *)&address) && !rdma_listen(id, 8));
  meet(&end);
  for (int n = 0; n < 20 && !end.child; n++) id = next_event(channel, RDMA_CM_EVENT_CONNECT_REQUEST), rdma_reject(id, NULL, 0), rdma_destroy_id(id);
  for (int n = 0; n < 20 && end.child; n++) {
    MUST(!rdma_create_id(channel, &id, NULL, RDMA_PS_TCP) && !rdma_resolve_addr(id, NULL, (void *)&address, 1000));
    MUST(!rdma_resolve_route(next_event(channel, RDMA_CM_EVENT_ADDR_RESOLVED), 1000));
    MUST(!rdma_connect(next_event(channel, RDMA_CM_EVENT_ROUTE_RESOLVED), &(struct rdma_conn_param){.qp_num = 100 + n}));
    next_event(channel, RDMA_CM_EVENT_REJECTED);
    if (!has_bug) rdma_destroy_id(id);
  }
  rejoin(&end);
}

// No finding, since programs probe: a path with a LID and no GRH is refused on RoCE, and -v must name the field.
static void refused_call(void) {
  struct ibv_qp *qp = new_qp(new_cq(1), 1);
  struct ibv_qp_attr attr = {.qp_state = IBV_QPS_RTR, .port_num = 1, .path_mtu = IBV_MTU_1024, .dest_qp_num = qp->qp_num};
  attr.ah_attr = has_bug ? (struct ibv_ah_attr){.dlid = 1, .port_num = 1} : to_ourselves();
  move(qp, attr, IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
  EXPECT(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
}

// No finding either: it asks for 16 SGEs without asking the device, which fails on an adapter that has fewer.
static void assumed_limit(void) {
  struct ibv_device_attr limits;
  struct ibv_cq *cq = new_cq(4);
  MUST(!ibv_query_device(device, &limits));
  struct ibv_qp_cap cap = {4, 4, has_bug || limits.max_sge > 16 ? 16 : limits.max_sge, 1, 0};
  EXPECT(ibv_create_qp(pd, &(struct ibv_qp_init_attr){.send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC, .cap = cap}));
}

// No finding: it posts until its queue is full, and then polls. With -v, the refused post is explained.
static void full_queue(void) {
  struct pair qps = new_pair(3);
  struct ibv_mr *from = region(8), *to = region(8);
  while (!post(qps.near, IBV_WR_SEND, IBV_SEND_SIGNALED, from, 0, 8, NULL)) {}
  post_receive(qps.far, to, 0, 8);
  EXPECT(!completion(qps.near, 5));
}

// No finding: a short run, or as the bug a long one, after which it prints the server's memory.
static void long_run(void) {
  struct pair qps = new_pair(1);
  char command[99];
  for (int n = 0; n < (has_bug ? 10000 : 1000); n++) {
    struct ibv_mr *fresh = region(8);
    EXPECT(!transfer(qps.near, IBV_WR_RDMA_WRITE, fresh, 8, fresh) && !ibv_dereg_mr(fresh));
  }
  snprintf(command, sizeof command, "grep RssAnon /proc/%d/status", getppid());
  MUST(!system(command));
}

int main(int argc, char **argv) {
  has_bug = argc > 2 && !strcmp(argv[2], "bug");
  CASE(buffer_in_use);
  CASE(send_queue_overrun);
  CASE(cq_overrun);
  CASE(missed_completion);
  CASE(unacknowledged_event);
  CASE(missing_fence);
  CASE(no_receive);
  CASE(region_gone);
  CASE(leak);
  CASE(buffer_in_use_freed);
  CASE(buffer_in_use_deregistered_across);
  CASE(send_queue_overrun_burst);
  CASE(send_queue_overrun_across);
  CASE(cq_overrun_shared);
  CASE(cq_overrun_across);
  CASE(missed_completion_one_at_a_time);
  CASE(missed_completion_across);
  CASE(unacknowledged_event_across);
  CASE(unacknowledged_event_of_the_cm);
  CASE(missing_fence_forwarding);
  CASE(missing_fence_across);
  CASE(no_receive_for_immediate_data);
  CASE(no_receive_across);
  CASE(region_gone_by_realloc);
  CASE(region_gone_across);
  CASE(leak_of_qps);
  CASE(leak_across);
  CASE(refused_call);
  CASE(assumed_limit);
  CASE(full_queue);
  CASE(long_run);
  return 2;
}
