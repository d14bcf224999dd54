// The direct path, between two processes: direct CASE [SEED]. The parent's own parent is the server.
#include "verbs.h"
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/syscall.h>

enum { LEN = 1 << 20 };

static int exchange(struct end *end) {
  post_receive(end->qp, end->ours, 8, 8), meet(end);
  if (transfer(end->qp, IBV_WR_SEND, end->ours, 8, NULL) || completion(end->qp, 5)) return 1;
  return transfer(end->qp, IBV_WR_RDMA_WRITE, end->ours, 8, &end->theirs) || transfer(end->qp, IBV_WR_RDMA_READ, end->ours, 8, &end->theirs);
}

static struct end warmed_up(void) {
  struct end end = split(4, LEN);
  for (int n = 0; n < 3; n++) EXPECT(!exchange(&end));
  meet(&end);
  return end;
}

// Whether both processes can exchange messages while the server is stopped.
static int moves_alone(struct end *end) {
  pid_t server = getppid(), waker = end->child ? fork() : 1;
  if (!waker) sleep(2), _exit(kill(server, SIGCONT));
  if (end->child) MUST(!kill(server, SIGSTOP));
  for (int n = 0; n < 100; n++) EXPECT(!exchange(end));
  rejoin(end);
  int is_alone = !waitpid(waker, NULL, WNOHANG);
  kill(waker, SIGKILL), kill(server, SIGCONT);
  return is_alone;
}

static void needs_no_server(void) {
  struct end end = warmed_up();
  EXPECT(moves_alone(&end));
}

static void passes_over_a_process_that_is_not_dumpable(void) {
  MUST(!prctl(PR_SET_DUMPABLE, 0));
  struct end end = warmed_up();
  EXPECT(!moves_alone(&end) && !prctl(PR_GET_DUMPABLE));
}

static void leaves_a_forbidden_call_to_the_server(void) {
  struct sock_filter rules[] = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0), BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_process_vm_writev, 0, 1),
                                BPF_STMT(BPF_RET, SECCOMP_RET_ERRNO | EPERM), BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW)};
  MUST(!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) && !prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){4, rules}));
  struct end end = warmed_up();
  rejoin(&end);
}

// The child writes all the time. It is stopped at a random point, and goes on once the region or the QP has ended.
static void no_byte_lands_late(void) {
  for (int round = 0; round < 60; round++) {
    struct end end = split(1, LEN);
    char *bytes = end.ours->addr;
    if (!end.child) {
      memset(bytes, 'x', LEN);
      while (!transfer(end.qp, IBV_WR_RDMA_WRITE, end.ours, LEN >> round % 16, &end.theirs)) {}
      exit(0);
    }
    usleep(2000 + random() % 2000);
    if (round % 2) kill(end.child, SIGSTOP);
    if (round % 3 == 0) MUST(!ibv_dereg_mr(end.ours));
    if (round % 3 == 1) move(end.qp, (struct ibv_qp_attr){0}, IBV_QPS_RESET, 0);
    if (round % 3 == 2) MUST(mmap(bytes, LEN, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == bytes);
    memset(bytes, 0, LEN), kill(end.child, SIGCONT), usleep(5000);
    EXPECT(!memchr(bytes, 'x', LEN));
    kill(end.child, SIGKILL), waitpid(end.child, NULL, 0), close(end.line);
  }
}

static struct ibv_srq *shared;
static struct ibv_cq *shared_cq;

static struct ibv_qp *on_the_shared_queue(int depth) {
  if (shared->context != device) return plain_qp(depth);
  struct ibv_qp_init_attr made = {.send_cq = shared_cq, .recv_cq = shared_cq, .srq = shared, .qp_type = IBV_QPT_RC, .cap = {depth, 0, 1, 0, 0}};
  return MUST(ibv_create_qp(pd, &made));
}

// Two senders count into one shared queue. One is stopped, and later killed, at random points. The
// other goes on, and each one's numbers arrive in order, none lost and none twice.
static void senders_are_stopped_and_killed(void) {
  shared = MUST(ibv_create_srq(pd, &(struct ibv_srq_init_attr){.attr = {64, 1, 0}})), shared_cq = new_cq(128), rnr_timer = 1;
  struct ibv_mr *inbox = region(64 * 8);
  struct end ends[2];
  uint64_t expected[2] = {0};
  for (int round = 0; round < 41; round++) {
    int which = round > 0;
    if (round < 2 || round % 4 == 0) {
      struct end *end = &ends[which];
      *end = split_with(on_the_shared_queue, 1, 8), expected[which] = 0;
      for (; !end->child; ++*(uint64_t *)end->ours->addr) {
        MUST(!post(end->qp, IBV_WR_SEND, IBV_SEND_SIGNALED, end->ours, 0, 8, NULL));
        while (!ibv_poll_cq(end->qp->send_cq, 1, &(struct ibv_wc){0})) {}
      }
    }
    for (int slot = 0; !round && slot < 64; slot++) post_receive(ends[0].qp, inbox, slot * 8, 8);
    for (int step = 0; step < 2; step++) {
      double limit = now() + 20;
      for (uint64_t goal = expected[0] + 100 + random() % 300; expected[0] < goal;) {
        struct ibv_wc wc;
        EXPECT(now() < limit);
        if (!ibv_poll_cq(shared_cq, 1, &wc)) continue;
        int sender = wc.qp_num != ends[0].qp->qp_num;
        EXPECT(!wc.status);
        if (!sender || wc.qp_num == ends[1].qp->qp_num) EXPECT(*(uint64_t *)((char *)inbox->addr + wc.wr_id) == expected[sender]++);
        post_receive(ends[0].qp, inbox, wc.wr_id, 8);
      }
      if (which) kill(ends[1].child, step ? SIGCONT : round % 4 == 3 ? SIGKILL : SIGSTOP);
    }
  }
}

// Random work, with a mistake at its end. Each process prints a digest of its completions and its bytes.
static void random_work(void) {
  static const enum ibv_wr_opcode opcodes[] = {IBV_WR_SEND, IBV_WR_SEND_WITH_IMM, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_WRITE_WITH_IMM, IBV_WR_RDMA_READ};
  struct end end = split(4, 2 * LEN);
  uint64_t digest = 0, *words = end.ours->addr;
  for (size_t at = 0; at < LEN / 8; at++) words[at] = at * 0x9e3779b97f4a7c15 + !end.child;
  for (int step = 0, last = 300; step <= last; step++) {
    enum ibv_wr_opcode opcode = opcodes[random() % 5];
    size_t len = random() % (1 << random() % 20), from = random() % (LEN / 2), to = LEN + random() % (LEN / 2);
    int is_sender = random() % 2 == !end.child, mistake = step == last ? 1 + random() % 3 : 0, is_read = opcode == IBV_WR_RDMA_READ;
    int takes_receive = !is_read && opcode != IBV_WR_RDMA_WRITE;
    struct ibv_mr ours = *end.ours, theirs = {.addr = (char *)end.theirs.addr + (is_read ? from : to), .rkey = end.theirs.rkey ^ (mistake == 1)};
    ours.lkey ^= mistake == 2;
    if (!is_sender && takes_receive) post_receive(end.qp, end.ours, to, mistake == 3 ? len / 2 : len);
    meet(&end);
    if (is_sender) MUST(!post(end.qp, opcode, IBV_SEND_SIGNALED | (len <= 64 && !is_read ? IBV_SEND_INLINE : 0), &ours, is_read ? to : from, len, &theirs));
    struct ibv_wc wc = {0};
    while (is_sender && !ibv_poll_cq(end.qp->send_cq, 1, &wc)) {}
    meet(&end);
    if (!is_sender) ibv_poll_cq(end.qp->recv_cq, 1, &wc);
    digest = digest * 31 + wc.wr_id + wc.status * 3 + (wc.status ? 0 : wc.opcode * 5 + wc.byte_len * 7 + wc.wc_flags * 11);
  }
  for (size_t at = 0; at < 2 * LEN / 8; at++) digest = digest * 31 + words[at];
  if (!end.child) printf("%lx\n", digest), fflush(stdout);
  rejoin(&end);
  printf("%lx\n", digest);
}

int main(int argc, char **argv) {
  srandom(argc > 2 ? atoi(argv[2]) : 1);
  CASE(needs_no_server);
  CASE(passes_over_a_process_that_is_not_dumpable);
  CASE(leaves_a_forbidden_call_to_the_server);
  CASE(no_byte_lands_late);
  CASE(senders_are_stopped_and_killed);
  CASE(random_work);
  return 2;
}
