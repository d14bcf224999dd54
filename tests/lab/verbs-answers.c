/* Prints a verbs device's answers to scripted calls, right and wrong: verbs-answers OWN_IPV4.
 * The output on Soft-RoCE and that under `cepctl run --soft` must be the same. */
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { SIZE = 1 << 16, ALL = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC };
enum { TO_INIT = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT, TO_RTR = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN };

static struct ibv_context *context;
static struct ibv_pd *pd;
static struct ibv_mr *mr;
static struct ibv_ah_attr own = {.is_global = 1, .port_num = 1, .grh.hop_limit = 64};
static char *memory;
/* The two ends of the connection under test, each with its CQ. */
static struct ibv_cq *cqs[2];
static struct ibv_qp *qps[2];
static struct ibv_comp_channel *channel;

static void made(const char *what, const void *object) { printf("%s: %s\n", what, object ? "ok" : strerror(errno)); }
static void gave(const char *what, int error) { printf("%s: %s\n", what, error ? strerror(error) : "ok"); }

static struct ibv_qp_attr attributes(enum ibv_qp_state state, uint32_t peer) {
  return (struct ibv_qp_attr){.qp_state = state, .port_num = 1, .qp_access_flags = ALL, .qkey = 7, .ah_attr = own,
                              .path_mtu = IBV_MTU_1024, .dest_qp_num = peer, .rq_psn = 0xfffffe, .sq_psn = 0xfffffe,
                              .max_dest_rd_atomic = 3, .max_rd_atomic = 3, .min_rnr_timer = 1, .timeout = 16, .retry_cnt = 2, .rnr_retry = 2};
}

static int move(struct ibv_qp *qp, enum ibv_qp_state state, uint32_t peer) {
  int rc = qp->qp_type == IBV_QPT_RC, ud = qp->qp_type == IBV_QPT_UD, mask = IBV_QP_STATE;
  if (state == IBV_QPS_INIT) mask = TO_INIT | (ud ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS);
  if (state == IBV_QPS_RTR && !ud) mask = TO_RTR | (rc ? IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER : 0);
  if (state == IBV_QPS_RTS) mask |= IBV_QP_SQ_PSN | (rc ? IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC : 0);
  struct ibv_qp_attr attr = attributes(state, peer);
  return ibv_modify_qp(qp, &attr, mask);
}

static struct ibv_qp *make_qp(enum ibv_qp_type type, int end, struct ibv_srq *srq) {
  struct ibv_qp_init_attr init = {.send_cq = cqs[end], .recv_cq = cqs[end], .srq = srq, .qp_type = type, .cap = {5, 5, 2, 2, 40}};
  return ibv_create_qp(pd, &init);
}

static void begin(const char *what, enum ibv_qp_type type, struct ibv_srq *srq) {
  printf("%s:", what);
  for (int end = 0; end < 2; end++) {
    if (qps[end] && (ibv_destroy_qp(qps[end]) || ibv_destroy_cq(cqs[end]))) abort();
    cqs[end] = ibv_create_cq(context, 16, NULL, channel, 0);
    qps[end] = make_qp(type, end, end ? srq : NULL);
  }
  for (int end = 0; end < 2; end++)
    for (int state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++)
      if (move(qps[end], state, qps[!end]->qp_num)) abort();
}

static void expect(uint32_t len, uint32_t key) {
  struct ibv_sge sge = {(uintptr_t)memory + SIZE / 2, len, key};
  struct ibv_recv_wr wr = {.wr_id = 9, .sg_list = &sge, .num_sge = 1}, *bad;
  if (qps[1]->srq ? ibv_post_srq_recv(qps[1]->srq, &wr, &bad) : ibv_post_recv(qps[1], &wr, &bad)) abort();
}

static struct ibv_ah *ah;

static int post(enum ibv_wr_opcode opcode, uint32_t len, uint32_t lkey, size_t offset, uint32_t rkey, int flags) {
  struct ibv_sge sge = {(uintptr_t)memory, len, lkey};
  struct ibv_send_wr wr = {.wr_id = 1, .sg_list = &sge, .num_sge = 1, .opcode = opcode, .send_flags = IBV_SEND_SIGNALED | flags}, *bad;
  wr.imm_data = opcode == IBV_WR_LOCAL_INV || opcode == IBV_WR_SEND_WITH_INV ? rkey : htonl(0x1234);
  if (qps[0]->qp_type == IBV_QPT_UD) {
    wr.wr.ud.ah = ah, wr.wr.ud.remote_qpn = qps[1]->qp_num, wr.wr.ud.remote_qkey = rkey;
  } else if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
    wr.wr.atomic.remote_addr = (uintptr_t)memory + offset, wr.wr.atomic.rkey = rkey, wr.wr.atomic.compare_add = 1;
  } else {
    wr.wr.rdma.remote_addr = (uintptr_t)memory + offset, wr.wr.rdma.rkey = rkey;
  }
  return ibv_post_send(qps[0], &wr, &bad);
}

/* Waits for the sender's completions, and prints those of both ends, their states and any events. */
static void end(int sends) {
  for (int end = 0; end < 2; end++) {
    struct ibv_wc wc;
    for (int idle = 0; idle < (sends > 0 ? 10000 : 100); idle++, usleep(1000)) {
      while (ibv_poll_cq(cqs[end], 1, &wc)) {
        sends--;
        printf(" [%d: %s", end, ibv_wc_status_str(wc.status));
        if (!wc.status) printf(", opcode %d", wc.opcode);
        if (!wc.status && (end || wc.opcode == IBV_WC_RDMA_READ)) printf(", %u bytes", wc.byte_len);
        if (!wc.status && end && wc.wc_flags & IBV_WC_WITH_IMM) printf(", immediate %x", ntohl(wc.imm_data));
        printf("]");
      }
    }
    struct ibv_qp_attr attr;
    ibv_query_qp(qps[end], &attr, IBV_QP_STATE, &(struct ibv_qp_init_attr){0});
    printf(" state %d", attr.qp_state);
  }
  for (struct ibv_async_event event; !ibv_get_async_event(context, &event); ibv_ack_async_event(&event)) printf(" event %d", event.event_type);
  printf(" notified %d\n", poll(&(struct pollfd){channel->fd, POLLIN, 0}, 1, 0));
}

static void objects(void) {
  struct ibv_pd *other = ibv_alloc_pd(context);
  made("remote write alone", ibv_reg_mr(pd, memory, SIZE, IBV_ACCESS_REMOTE_WRITE));
  made("unmapped region", ibv_reg_mr(pd, (void *)4096, 4096, 0));
  made("writable region of read-only memory", ibv_reg_mr(pd, mmap(NULL, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 4096, ALL));
  struct ibv_mr *region = ibv_reg_mr(other, memory, SIZE, 0);
  gave("domain in use", ibv_dealloc_pd(other));
  gave("domain free", ibv_dereg_mr(region) || ibv_dealloc_pd(other));
  made("window of type 3", ibv_alloc_mw(pd, 3));
  made("empty CQ", ibv_create_cq(context, 0, NULL, NULL, 0));
  made("huge CQ", ibv_create_cq(context, 1 << 15, NULL, NULL, 0));
  made("CQ on no vector", ibv_create_cq(context, 1, NULL, NULL, 999));
  made("CQ on no channel", ibv_create_cq(context, 1, NULL, &(struct ibv_comp_channel){context, 1, 0}, 0));
  cqs[0] = ibv_create_cq(context, 100, NULL, NULL, 0);
  printf("CQ of 100: %d\n", cqs[0]->cqe);
  made("XRC domain", ibv_open_xrcd(context, &(struct ibv_xrcd_init_attr){3, -1, O_CREAT}));
  made("raw QP", make_qp(IBV_QPT_RAW_PACKET, 0, NULL));
  made("too many SGEs", ibv_create_qp(pd, &(struct ibv_qp_init_attr){.send_cq = cqs[0], .recv_cq = cqs[0], .qp_type = IBV_QPT_RC, .cap = {1, 1, 33, 1, 0}}));
  made("empty SRQ", ibv_create_srq(pd, &(struct ibv_srq_init_attr){.attr = {0, 1, 0}}));
  made("address with no GID", ibv_create_ah(pd, &(struct ibv_ah_attr){.port_num = 1}));
  made("address on no port", ibv_create_ah(pd, &(struct ibv_ah_attr){.is_global = 1, .port_num = 2, .grh = own.grh}));
  gave("no port", ibv_query_port(context, 2, &(struct ibv_port_attr){0}));
}

static void states(enum ibv_qp_type type) {
  struct ibv_qp *qp = qps[0] = make_qp(type, 0, NULL);
  gave("CQ in use", ibv_destroy_cq(cqs[0]));
  for (int from = IBV_QPS_RESET; from <= IBV_QPS_RTS; from++) {
    for (int to = IBV_QPS_RESET; to <= IBV_QPS_ERR; to++) {
      move(qp, IBV_QPS_RESET, 0);
      for (int state = IBV_QPS_INIT; state <= from; state++) move(qp, state, 99);
      printf("%d>%d=%d ", from, to, move(qp, to, 99));
    }
  }
  move(qp, IBV_QPS_RESET, 0), move(qp, IBV_QPS_INIT, 0);
  printf("\nattributes allowed in INIT:");
  for (int bit = 3; bit <= 20; bit++) {
    struct ibv_qp_attr attr = attributes(IBV_QPS_INIT, 99);
    if (!ibv_modify_qp(qp, &attr, IBV_QP_STATE | 1 << bit)) printf(" %d", bit);
  }
  struct ibv_qp_attr attr;
  move(qp, IBV_QPS_RTR, 99), move(qp, IBV_QPS_RTS, 99);
  ibv_query_qp(qp, &attr, ~0u >> 11, &(struct ibv_qp_init_attr){0});
  printf("\nsizes %u %u %u %u %u, depths %u %u, PSNs %x %x\n", attr.cap.max_send_wr, attr.cap.max_recv_wr, attr.cap.max_send_sge,
         attr.cap.max_recv_sge, attr.cap.max_inline_data, attr.max_rd_atomic, attr.max_dest_rd_atomic, attr.sq_psn, attr.rq_psn);
  union ibv_gid group = {.raw = {[10] = 0xff, 0xff, 239, 1, 2, 3}};
  gave("attach to no group", ibv_attach_mcast(qp, &own.grh.dgid, 0));
  gave("attach", ibv_attach_mcast(qp, &group, 0));
  if (type == IBV_QPT_UD) gave("destroy while attached", ibv_destroy_qp(qp));
  gave("detach", ibv_detach_mcast(qp, &group, 0));
  ibv_destroy_qp(qp);
  qps[0] = NULL;
}

#define CASE(what, type, sends, ...) (begin(what, IBV_QPT_##type, NULL), __VA_ARGS__, end(sends))

static void traffic(void) {
  uint32_t l = mr->lkey, r = mr->rkey;
  struct ibv_mr *closed = ibv_reg_mr(pd, memory, SIZE, 0), *foreign = ibv_reg_mr(ibv_alloc_pd(context), memory, SIZE, ALL);
  CASE("send", RC, 1, expect(5000, l), post(IBV_WR_SEND_WITH_IMM, 3000, l, 0, 0, 0));
  CASE("inline send", RC, 1, expect(40, l), post(IBV_WR_SEND, 40, 0, 0, 0, IBV_SEND_INLINE));
  CASE("write", RC, 1, expect(0, l), post(IBV_WR_RDMA_WRITE_WITH_IMM, 3000, l, 8192, r, 0));
  CASE("read", RC, 1, post(IBV_WR_RDMA_READ, 3000, l, 8192, r, 0));
  CASE("empty write with no key", RC, 1, post(IBV_WR_RDMA_WRITE, 0, l, 0, 1, 0));
  CASE("no receive", RC, 2, post(IBV_WR_SEND, 8, l, 0, 0, 0), post(IBV_WR_SEND, 8, l, 0, 0, 0));
  CASE("no peer", RC, 1, move(qps[1], IBV_QPS_RESET, 0), post(IBV_WR_SEND, 8, l, 0, 0, 0));
  CASE("short receive", RC, 1, expect(7, l), expect(8, l), post(IBV_WR_SEND, 8, l, 0, 0, 0));
  CASE("receive with a wrong key", RC, 1, expect(8, l ^ 1), post(IBV_WR_SEND, 8, l, 0, 0, 0));
  CASE("receive that is read-only", RC, 1, expect(8, closed->lkey), post(IBV_WR_SEND, 8, l, 0, 0, 0));
  CASE("wrong local key", RC, 1, expect(8, l), post(IBV_WR_SEND, 8, l ^ 1, 0, 0, 0));
  CASE("local key of another domain", RC, 1, expect(8, l), post(IBV_WR_SEND, 8, foreign->lkey, 0, 0, 0));
  CASE("send past the end", RC, 1, expect(8, l), post(IBV_WR_SEND, 8, ibv_reg_mr(pd, memory, 7, 0)->lkey, 0, 0, 0));
  CASE("read into what is read-only", RC, 1, post(IBV_WR_RDMA_READ, 8, closed->lkey, 0, r, 0));
  CASE("wrong remote key", RC, 1, expect(8, l), post(IBV_WR_RDMA_WRITE, 8, l, 0, r ^ 1, 0));
  CASE("remote key of another domain", RC, 1, post(IBV_WR_RDMA_WRITE, 8, l, 0, foreign->rkey, 0));
  CASE("write past the end", RC, 1, post(IBV_WR_RDMA_WRITE, 8, l, SIZE - 7, r, 0));
  CASE("read that is not allowed", RC, 1, post(IBV_WR_RDMA_READ, 8, l, 0, closed->rkey, 0));
  CASE("atomic", RC, 1, post(IBV_WR_ATOMIC_FETCH_AND_ADD, 8, l, 64, r, 0));
  CASE("atomic that is not allowed", RC, 1, post(IBV_WR_ATOMIC_FETCH_AND_ADD, 8, l, 64, closed->rkey, 0));
  struct ibv_mr *bound = ibv_reg_mr(pd, memory, SIZE, ALL | IBV_ACCESS_MW_BIND);
  struct ibv_mw *window = ibv_alloc_mw(pd, IBV_MW_TYPE_1);
  CASE("bind", RC, 1, ibv_bind_mw(qps[0], window, &(struct ibv_mw_bind){1, IBV_SEND_SIGNALED, {bound, (uintptr_t)memory, 8, IBV_ACCESS_REMOTE_READ}}));
  gave("region under a window", ibv_dereg_mr(bound));
  gave("region free", ibv_dealloc_mw(window) || ibv_dereg_mr(bound));
  CASE("invalidate nothing", RC, 1, post(IBV_WR_LOCAL_INV, 0, l, 0, r ^ 0x100, 0));
  CASE("flush", RC, 1, expect(8, l), move(qps[1], IBV_QPS_ERR, 0), move(qps[0], IBV_QPS_ERR, 0), post(IBV_WR_SEND, 8, l, 0, 0, 0));
  CASE("unsolicited", RC, 1, ibv_req_notify_cq(cqs[1], 1), expect(8, l), post(IBV_WR_SEND, 8, l, 0, 0, 0));
  CASE("solicited", RC, 1, ibv_req_notify_cq(cqs[1], 1), expect(8, l), post(IBV_WR_SEND, 8, l, 0, 0, IBV_SEND_SOLICITED));
  CASE("UC send", UC, 1, expect(5000, l), post(IBV_WR_SEND, 3000, l, 0, 0, 0));
  CASE("UC with no receive", UC, 1, post(IBV_WR_SEND, 8, l, 0, 0, 0));
  CASE("UC with a wrong remote key", UC, 1, post(IBV_WR_RDMA_WRITE, 8, l, 0, r ^ 1, 0));
  CASE("UC read", UC, 1, post(IBV_WR_RDMA_READ, 8, l, 0, r, 0));
  CASE("datagram", UD, 1, expect(48, l), post(IBV_WR_SEND_WITH_IMM, 8, l, 0, 7, 0));
  CASE("datagram with a wrong key", UD, 1, expect(48, l), post(IBV_WR_SEND, 8, l, 0, 8, 0));
  struct ibv_ah *right = ah;
  struct ibv_ah_attr elsewhere = own;
  elsewhere.grh.dgid.raw[15] = 1; /* The lab's own machine, which has no QPs. */
  ah = ibv_create_ah(pd, &elsewhere);
  CASE("datagram for another host", UD, 1, expect(48, l), post(IBV_WR_SEND, 8, l, 0, 7, 0));
  ah = right;
  CASE("datagram that is too long", UD, 1, expect(9000, l), post(IBV_WR_SEND, 5000, l, 0, 7, 0));
  CASE("datagram with no room for its header", UD, 1, expect(47, l), post(IBV_WR_SEND, 8, l, 0, 7, 0));

  struct ibv_srq_attr sizes;
  struct ibv_srq *srq = ibv_create_srq(pd, &(struct ibv_srq_init_attr){.attr = {2, 1, 0}});
  begin("SRQ that is resized and runs low", IBV_QPT_RC, srq);
  expect(8, l), expect(8, l);
  printf(" %d", ibv_modify_srq(srq, &(struct ibv_srq_attr){10, 0, 2}, IBV_SRQ_MAX_WR | IBV_SRQ_LIMIT));
  post(IBV_WR_SEND, 8, l, 0, 0, 0), end(1);
  ibv_query_srq(srq, &sizes);
  printf("SRQ: %u %u %u\n", sizes.max_wr, sizes.max_sge, sizes.srq_limit);
  gave("SRQ in use", ibv_destroy_srq(srq));
}

int main(int count, char **words) {
  union ibv_gid gid;
  own.grh.dgid.raw[10] = own.grh.dgid.raw[11] = 0xff;
  if (count != 2 || !inet_pton(AF_INET, words[1], own.grh.dgid.raw + 12)) return 2;
  setlinebuf(stdout);
  context = ibv_open_device(*ibv_get_device_list(NULL));
  fcntl(context->async_fd, F_SETFL, O_NONBLOCK);
  while (!ibv_query_gid(context, 1, own.grh.sgid_index, &gid) && memcmp(&gid, &own.grh.dgid, 16)) own.grh.sgid_index++;
  pd = ibv_alloc_pd(context), channel = ibv_create_comp_channel(context), ah = ibv_create_ah(pd, &own);
  mr = ibv_reg_mr(pd, memory = aligned_alloc(4096, SIZE), SIZE, ALL);
  objects();
  states(IBV_QPT_RC), states(IBV_QPT_UC), states(IBV_QPT_UD);
  traffic();
}
