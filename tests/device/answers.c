// Where an adapter's answers differ from Soft-RoCE's: answers CASE.
#include "verbs.h"
#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/rdma_user_ioctl_cmds.h>
#include <sys/ioctl.h>

static struct ibv_mr with_keys(struct ibv_mr *region, uint32_t flipped) {
  return (struct ibv_mr){.addr = region->addr, .lkey = region->lkey ^ flipped, .rkey = region->rkey ^ flipped};
}

static int add(struct ibv_qp *qp, struct ibv_mr *ours, uint32_t len, struct ibv_mr *theirs, size_t at) {
  struct ibv_sge bytes = {(uintptr_t)ours->addr, len, ours->lkey};
  struct ibv_send_wr *bad, work = {.sg_list = &bytes, .num_sge = 1, .opcode = IBV_WR_ATOMIC_FETCH_AND_ADD, .send_flags = IBV_SEND_SIGNALED,
                                   .wr.atomic = {(uintptr_t)theirs->addr + at, 1, 0, theirs->rkey}};
  EXPECT(!ibv_post_send(qp, &work, &bad));
  return completion(qp, 5);
}

static void bad_local_key(void) {
  struct ibv_mr *theirs = region(8), bad = with_keys(region(8), 1);
  EXPECT(transfer(new_pair(1).near, IBV_WR_RDMA_WRITE, &bad, 8, theirs) == IBV_WC_LOC_PROT_ERR);
  // An atomic's local key is used only once the peer has acted.
  EXPECT(add(new_pair(1).near, &bad, 8, theirs, 0) == IBV_WC_LOC_PROT_ERR && *(uint64_t *)theirs->addr == 1);
}

static void short_receive(void) {
  struct pair qps = new_pair(1);
  post_receive(qps.far, region(8), 0, 8);
  EXPECT(transfer(qps.near, IBV_WR_SEND, region(9), 9, NULL) == IBV_WC_REM_INV_REQ_ERR && completion(qps.far, 5) == IBV_WC_LOC_LEN_ERR);
}

static void responder_tells_of_a_refusal(void) {
  struct ibv_mr bad = with_keys(region(8), 1);
  EXPECT(transfer(new_pair(1).near, IBV_WR_RDMA_WRITE, region(8), 8, &bad) == IBV_WC_REM_ACCESS_ERR);
  EXPECT(async_event(5) == IBV_EVENT_QP_ACCESS_ERR);
}

static void misshapen_atomics(void) {
  struct ibv_mr *ours = region(16), *theirs = region(16);
  EXPECT(add(new_pair(1).near, ours, 8, theirs, 1) == IBV_WC_REM_INV_REQ_ERR && async_event(5) == IBV_EVENT_QP_REQ_ERR);
  EXPECT(add(new_pair(1).near, ours, 9, theirs, 0) > 0 && !*(uint64_t *)theirs->addr);
}

static void zero_based_region(void) {
  struct ibv_mr *from = region(8), *to = MUST(ibv_reg_mr(pd, pages(PAGE), PAGE, ALL | IBV_ACCESS_ZERO_BASED));
  strcpy(from->addr, "offset");
  EXPECT(!transfer(new_pair(1).near, IBV_WR_RDMA_WRITE, from, 8, &(struct ibv_mr){.addr = (void *)100, .rkey = to->rkey}));
  EXPECT(!strcmp((char *)to->addr + 100, "offset"));
}

static void window_of_type_2(void) {
  struct pair qps = new_pair(1);
  struct ibv_mr *ours = region(8), *theirs = MUST(ibv_reg_mr(pd, pages(PAGE), PAGE, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND));
  struct ibv_mw *window = MUST(ibv_alloc_mw(pd, IBV_MW_TYPE_2));
  struct ibv_mr through = {.addr = theirs->addr, .rkey = ibv_inc_rkey(window->rkey)};
  struct ibv_send_wr *bad, bind = {.opcode = IBV_WR_BIND_MW, .send_flags = IBV_SEND_SIGNALED,
                                   .bind_mw = {window, through.rkey, {theirs, (uintptr_t)theirs->addr, 8, IBV_ACCESS_REMOTE_WRITE}}};
  struct ibv_send_wr invalidate = {.opcode = IBV_WR_LOCAL_INV, .send_flags = IBV_SEND_SIGNALED, .invalidate_rkey = through.rkey};
  EXPECT(!ibv_post_send(qps.far, &bind, &bad) && !completion(qps.far, 5) && ibv_dereg_mr(theirs) == EBUSY);
  EXPECT(!transfer(qps.near, IBV_WR_RDMA_WRITE, ours, 8, &through));
  EXPECT(transfer(new_pair(1).near, IBV_WR_RDMA_WRITE, ours, 8, &through) == IBV_WC_REM_ACCESS_ERR);
  EXPECT(!ibv_post_send(qps.far, &invalidate, &bad) && !completion(qps.far, 5));
  EXPECT(transfer(qps.near, IBV_WR_RDMA_WRITE, ours, 8, &through) == IBV_WC_REM_ACCESS_ERR);
}

static void shared_receive_into_another_domain(void) {
  struct ibv_srq *shared = MUST(ibv_create_srq(MUST(ibv_alloc_pd(device)), &(struct ibv_srq_init_attr){.attr = {8, 1, 0}}));
  struct ibv_cq *cq = new_cq(8);
  struct ibv_qp_init_attr made = {.send_cq = cq, .recv_cq = cq, .srq = shared, .qp_type = IBV_QPT_RC, .cap = {8, 0, 1, 0, 0}};
  struct pair qps = join(plain_qp(1), MUST(ibv_create_qp(pd, &made)));
  post_receive(qps.far, region(8), 0, 8);
  EXPECT(transfer(qps.near, IBV_WR_SEND, region(8), 8, NULL) == IBV_WC_REM_OP_ERR && completion(qps.far, 5) == IBV_WC_LOC_PROT_ERR);
}

// Newer providers make this call for ibv_advise_mr, and pass its error on to the program.
static void advice_is_not_supported(void) {
  struct ib_uverbs_ioctl_hdr call = {.length = sizeof call, .object_id = UVERBS_OBJECT_MR, .method_id = UVERBS_METHOD_ADVISE_MR};
  EXPECT(ioctl(device->cmd_fd, RDMA_VERBS_IOCTL, &call) && errno == EOPNOTSUPP);
}

int main(int argc, char **argv) {
  CASE(bad_local_key);
  CASE(short_receive);
  CASE(responder_tells_of_a_refusal);
  CASE(misshapen_atomics);
  CASE(zero_based_region);
  CASE(window_of_type_2);
  CASE(shared_receive_into_another_domain);
  CASE(advice_is_not_supported);
  return 2;
}
