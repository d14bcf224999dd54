// What the C cases are made of: QPs of one process or of two, joined with no CM, on the first device.
// A case ends with 0 if all was right, 1 if it saw something wrong, and 2 if it could not be set up.
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define MUST(x) ({ __auto_type got_ = (x); if (!got_) printf("%s: %s\n", #x, strerror(errno)), exit(2); got_; })
#define EXPECT(x) do { if (!(x)) printf("expected %s\n", #x), exit(1); } while (0)
#define CASE(name) if (argc > 1 && !strcmp(argv[1], #name)) return open_device(), name(), 0
enum { PAGE = 4096, NO_COMPLETION = -1 };
enum { ALL = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC };

static struct ibv_context *device;
static struct ibv_pd *pd;
static union ibv_gid gid;
static int gid_index, rnr_retry = 7, rnr_timer = 12;

static inline double now(void) {
  struct timespec t;
  clock_gettime(CLOCK_MONOTONIC, &t);
  return t.tv_sec + t.tv_nsec / 1e9;
}

static inline void open_device(void) {
  struct ibv_device **list = MUST(ibv_get_device_list(NULL));
  device = MUST(ibv_open_device(MUST(list[0])));
  pd = MUST(ibv_alloc_pd(device));
  ibv_free_device_list(list);
  for (gid_index = 0; MUST(!ibv_query_gid(device, 1, gid_index, &gid)) && gid.raw[10] != 0xff;) gid_index++;  // It is the first of IPv4.
  fcntl(device->async_fd, F_SETFL, O_NONBLOCK);
}

static inline char *pages(size_t len) { return mmap(NULL, len, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0); }
static inline struct ibv_mr *region_at(void *start, size_t len) { return MUST(ibv_reg_mr(pd, start, len, ALL)); }
static inline struct ibv_mr *region(size_t len) { return region_at(pages(len), len); }
static inline struct ibv_cq *new_cq(int entries) { return MUST(ibv_create_cq(device, entries, NULL, NULL, 0)); }

static inline struct ibv_qp *new_qp(struct ibv_cq *cq, int depth) {
  struct ibv_qp_init_attr attr = {.send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC, .cap = {depth, depth, 1, 1, 64}};
  return MUST(ibv_create_qp(pd, &attr));
}

static inline struct ibv_ah_attr to_ourselves(void) {
  return (struct ibv_ah_attr){.is_global = 1, .port_num = 1, .grh = {.dgid = gid, .sgid_index = gid_index, .hop_limit = 64}};
}

static inline void move(struct ibv_qp *qp, struct ibv_qp_attr attr, enum ibv_qp_state state, int mask) {
  attr.qp_state = state;
  MUST(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | mask));
}

static inline void aim(struct ibv_qp *qp, uint32_t peer) {
  struct ibv_qp_attr attr = {.port_num = 1, .qp_access_flags = ALL, .path_mtu = IBV_MTU_1024, .dest_qp_num = peer,
                             .max_rd_atomic = 1, .max_dest_rd_atomic = 1, .min_rnr_timer = rnr_timer, .timeout = 14,
                             .retry_cnt = 6, .rnr_retry = rnr_retry, .ah_attr = to_ourselves()};
  move(qp, attr, IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
  move(qp, attr, IBV_QPS_RTR, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
  move(qp, attr, IBV_QPS_RTS, IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC);
}

struct pair { struct ibv_qp *near, *far; };

static inline struct pair join(struct ibv_qp *near, struct ibv_qp *far) {
  aim(near, far->qp_num), aim(far, near->qp_num);
  return (struct pair){near, far};
}

static inline struct pair new_pair(int depth) { return join(new_qp(new_cq(2 * depth), depth), new_qp(new_cq(2 * depth), depth)); }

// Posts `len` bytes at `at` of `ours`, and gives an error number. `theirs` is the target of a READ or a WRITE.
static inline int post(struct ibv_qp *qp, enum ibv_wr_opcode opcode, int flags, struct ibv_mr *ours, size_t at, size_t len, struct ibv_mr *theirs) {
  struct ibv_sge bytes = {(uintptr_t)ours->addr + at, len, ours->lkey};
  struct ibv_send_wr *bad, work = {.wr_id = at, .sg_list = &bytes, .num_sge = 1, .opcode = opcode, .send_flags = flags};
  if (theirs) work.wr.rdma.remote_addr = (uintptr_t)theirs->addr, work.wr.rdma.rkey = theirs->rkey;
  return ibv_post_send(qp, &work, &bad);
}

static inline void post_receive(struct ibv_qp *qp, struct ibv_mr *into, size_t at, size_t len) {
  struct ibv_sge bytes = {(uintptr_t)into->addr + at, len, into->lkey};
  struct ibv_recv_wr *bad, work = {.wr_id = at, .sg_list = &bytes, .num_sge = 1};
  MUST(!(qp->srq ? ibv_post_srq_recv(qp->srq, &work, &bad) : ibv_post_recv(qp, &work, &bad)));
}

// The status of the QP's next completion.
static inline int completion(struct ibv_qp *qp, double seconds) {
  struct ibv_wc wc;
  for (double end = now() + seconds; now() < end; usleep(20))
    if (ibv_poll_cq(qp->recv_cq, 1, &wc) == 1) return wc.status;
  return NO_COMPLETION;
}

// Carries out one READ or WRITE, and gives its status.
static inline int transfer(struct ibv_qp *qp, enum ibv_wr_opcode opcode, struct ibv_mr *ours, size_t len, struct ibv_mr *theirs) {
  MUST(!post(qp, opcode, IBV_SEND_SIGNALED, ours, 0, len, theirs));
  return completion(qp, 5);
}

// The type of the next asynchronous event.
static inline int async_event(double seconds) {
  struct ibv_async_event event;
  poll(&(struct pollfd){device->async_fd, POLLIN, 0}, 1, seconds * 1000);
  if (ibv_get_async_event(device, &event)) return -1;
  return ibv_ack_async_event(&event), event.event_type;
}

// One of two processes, whose QPs are joined. `theirs` has only the address and the key of the other's region.
struct end { pid_t child; int line; struct ibv_qp *qp; struct ibv_mr *ours, theirs; };

// Returns once the other process has come here too.
static inline void meet(struct end *end) { MUST(write(end->line, "", 1) == 1 && read(end->line, &(char){0}, 1) == 1); }

// Forks. Each process gets a region of `len` bytes, and a QP that `make` gives.
static inline struct end split_with(struct ibv_qp *(*make)(int), int depth, size_t len) {
  int lines[2];
  MUST(!socketpair(AF_UNIX, SOCK_SEQPACKET, 0, lines));
  struct end end = {.child = fork()};
  if (!end.child) prctl(PR_SET_PDEATHSIG, SIGKILL), open_device();
  end.line = lines[!end.child], close(lines[!!end.child]);
  end.qp = make(depth), end.ours = region(len);
  struct { uint32_t qpn; struct ibv_mr region; } card = {end.qp->qp_num, *end.ours};
  MUST(write(end.line, &card, sizeof card) > 0 && read(end.line, &card, sizeof card) > 0);
  end.theirs = card.region, aim(end.qp, card.qpn), meet(&end);
  return end;
}

static inline struct ibv_qp *plain_qp(int depth) { return new_qp(new_cq(2 * depth), depth); }
static inline struct end split(int depth, size_t len) { return split_with(plain_qp, depth, len); }

// Both processes call this last. It ends the child, and fails in the parent if the child has failed.
static inline void rejoin(struct end *end) {
  int status;
  meet(end);
  if (!end->child) exit(0);
  EXPECT(waitpid(end->child, &status, 0) > 0 && !status);
}
