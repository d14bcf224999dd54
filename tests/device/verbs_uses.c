/* Uses of the software device that no stock program makes: verbs_uses CASE. */
#include <infiniband/verbs.h>
#include <poll.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(holds) ((holds) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #holds), exit(1)))
enum { ALL = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ };

static struct ibv_pd *pd;
static struct ibv_cq *cq;

static struct ibv_qp *make_qp(void) {
  struct ibv_qp *qp = ibv_create_qp(pd, &(struct ibv_qp_init_attr){.send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC, .cap = {4, 4, 1, 1, 0}, .sq_sig_all = 1});
  CHECK(qp);
  return qp;
}

static struct ibv_qp *join(struct ibv_qp *qp, struct ibv_qp *peer) {
  struct ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT, .port_num = 1, .qp_access_flags = ALL, .path_mtu = IBV_MTU_4096, .dest_qp_num = peer->qp_num,
                             .max_dest_rd_atomic = 1, .max_rd_atomic = 1, .timeout = 18, .retry_cnt = 7, .ah_attr = {.is_global = 1, .port_num = 1}};
  ibv_query_gid(pd->context, 1, 0, &attr.ah_attr.grh.dgid);
  CHECK(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
  attr.qp_state = IBV_QPS_RTR;
  CHECK(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
  attr.qp_state = IBV_QPS_RTS;
  CHECK(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC));
  return qp;
}

static struct ibv_qp *looped(void) {
  struct ibv_qp *qp = make_qp();
  return join(qp, qp);
}

static struct ibv_mr *region(size_t len) {
  struct ibv_mr *mr = ibv_reg_mr(pd, mmap(NULL, len, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), len, ALL);
  CHECK(mr);
  return mr;
}

static void post(struct ibv_qp *qp, enum ibv_wr_opcode opcode, struct ibv_mr *local, struct ibv_mr *remote, size_t offset, uint32_t len) {
  struct ibv_sge sge = {(uintptr_t)local->addr + offset, len, local->lkey};
  struct ibv_send_wr wr = {.sg_list = &sge, .num_sge = 1, .opcode = opcode, .wr.rdma = {(uintptr_t)remote->addr + offset, remote->rkey}}, *bad;
  CHECK(!ibv_post_send(qp, &wr, &bad));
}

static enum ibv_wc_status next_status(void) {
  struct ibv_wc wc;
  while (!ibv_poll_cq(cq, 1, &wc)) usleep(100);
  return wc.status;
}

/* Each QP writes its own bytes to its neighbour, and reads them back. */
static void thousand(void) {
  enum { QPS = 1000, LEN = 50000 };
  static struct ibv_qp *qps[QPS];
  struct ibv_mr *source = region(QPS * LEN), *middle = region(QPS * LEN), *echo = region(QPS * LEN);
  for (size_t at = 0; at < QPS * LEN / sizeof(long); at++) ((long *)source->addr)[at] = random();
  for (int at = 0; at < QPS; at++) qps[at] = make_qp();
  for (int at = 0; at < QPS; at++) join(qps[at], qps[at ^ 1]);
  for (int at = 0; at < QPS; at++) {
    post(qps[at], IBV_WR_RDMA_WRITE, source, middle, at * LEN, LEN);
    post(qps[at], IBV_WR_RDMA_READ, echo, middle, at * LEN, LEN);
  }
  for (int at = 0; at < 2 * QPS; at++) CHECK(!next_status());
  CHECK(!memcmp(source->addr, echo->addr, QPS * LEN));
}

/* It leaves the server's peak memory on its output. */
static void gigabyte(void) {
  char command[99];
  struct ibv_mr *whole = region(1 << 30);
  post(looped(), IBV_WR_RDMA_WRITE, whole, whole, 3 << 28, 1 << 28);
  CHECK(!next_status());
  snprintf(command, sizeof command, "grep VmHWM /proc/%d/status", getppid());
  CHECK(!system(command));
}

/* A region is its own process's memory, whoever posts the work. */
static void forked(void) {
  int status;
  struct ibv_qp *qp = looped();
  struct ibv_mr *parents = region(4096);
  if (fork() == 0) {
    struct ibv_mr *childs = region(4096);
    strcpy(childs->addr, "from the child");
    post(qp, IBV_WR_RDMA_WRITE, childs, parents, 0, 99);
    _exit(next_status() || *(char *)parents->addr);
  }
  CHECK(wait(&status) > 0 && status == 0 && !strcmp(parents->addr, "from the child"));
  post(qp, IBV_WR_RDMA_WRITE, parents, parents, 4000, 97);
  CHECK(next_status() == IBV_WC_LOC_PROT_ERR);
}

/* Random bytes all over the rings harm no other context. */
static void scribble(void) {
  struct ibv_mr *mr = region(4096);
  struct ibv_sge sge = {(uintptr_t)mr->addr, 8, mr->lkey};
  for (int round = 0; round < 300; round++) {
    struct ibv_qp *qp = looped();
    FILE *maps = fopen("/proc/self/maps", "r");
    char line[300];
    uint32_t *start, *end;
    int rings = 0;
    for (unsigned long offset; fgets(line, sizeof line, maps);) {
      if (!strstr(line, "rdma-cep rings") || sscanf(line, "%p-%p %*s %lx", (void **)&start, (void **)&end, &offset) != 3) continue;
      /* The shim's own view begins with the directory, which says where the rings are. */
      for (int word = 16; !offset && word < 64; word++) start[word] = random();
      if (!offset) continue;
      rings++;
      /* The provider itself trusts the sizes, and the index that it writes at. */
      for (uint32_t *word = start + 96; word < end; word++) *word = random() % 3 ? (uint32_t)random() % 16 : (uint32_t)random();
      start[32] = random() & start[1], start[64] = random();
    }
    fclose(maps);
    CHECK(rings > 0);
    ibv_post_send(qp, &(struct ibv_send_wr){.sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_SEND}, &(struct ibv_send_wr *){0});
    CHECK(!ibv_destroy_qp(qp));
  }
}

/* A program drains a QP that has failed by posting a last receive, and waiting until that is flushed. */
static void drained(void) {
  struct ibv_qp *qp = looped();
  CHECK(!ibv_modify_qp(qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_ERR}, IBV_QP_STATE));
  usleep(100000);
  CHECK(!ibv_post_recv(qp, &(struct ibv_recv_wr){0}, &(struct ibv_recv_wr *){0}));
  alarm(20);
  CHECK(next_status() == IBV_WC_WR_FLUSH_ERR);
}

enum { RACES = 3000 };
static sem_t may_post;

static void *post_each_time(void *qp) {
  struct ibv_mr *mr = region(4096);
  for (int round = 0; round < RACES; round++) sem_wait(&may_post), post(qp, IBV_WR_RDMA_WRITE, mr, mr, 8, 8);
  return NULL;
}

static int has_event(int milliseconds) {
  if (poll(&(struct pollfd){cq->channel->fd, POLLIN, 0}, 1, milliseconds) != 1) return 0;
  struct ibv_cq *raiser;
  CHECK(!ibv_get_cq_event(cq->channel, &raiser, &(void *){0}) && raiser == cq);
  ibv_ack_cq_events(cq, 1);
  return 1;
}

/* A completion that races with the arming of its CQ is either found by the next poll, or raises an event. */
static void race_with_arming(void) {
  pthread_t poster;
  struct ibv_qp *qp = looped();
  struct ibv_mr *mr = region(4096);
  for (int is_armed = 1; is_armed >= 0; is_armed--) {
    if (is_armed) CHECK(!ibv_req_notify_cq(cq, 0));
    post(qp, IBV_WR_RDMA_WRITE, mr, mr, 8, 8);
    CHECK(!next_status() && has_event(is_armed ? 20000 : 100) == is_armed);
  }
  CHECK(!pthread_create(&poster, NULL, post_each_time, qp));
  for (int round = 0; round < RACES; round++) {
    sem_post(&may_post);
    for (volatile int spin = random() % 50000; spin; spin--) {}
    while (CHECK(!ibv_req_notify_cq(cq, 0)), !ibv_poll_cq(cq, 1, &(struct ibv_wc){0})) CHECK(has_event(20000));
    while (has_event(0)) {}
  }
  /* The last event may follow its completion, but comes before the last post returns. */
  CHECK(!pthread_join(poster, NULL));
  while (has_event(0)) {}
}

/* The first CQ is armed with no help from the server, and one beyond the directory's last by a call. */
static void armed(void) {
  struct ibv_comp_channel *channel = ibv_create_comp_channel(pd->context);
  CHECK(cq = ibv_create_cq(pd->context, 4, NULL, channel, 0));
  int status;
  CHECK(!kill(getppid(), SIGSTOP));
  if (fork() == 0) alarm(20), _exit(ibv_req_notify_cq(cq, 0));
  CHECK(wait(&status) > 0 && !kill(getppid(), SIGCONT) && status == 0);
  race_with_arming();
  for (int at = 0; at < 16384; at++) CHECK(cq = ibv_create_cq(pd->context, 4, NULL, channel, 0));
  race_with_arming();
}

static void *write_and_exit(void *first) {
  CHECK(!pthread_join(*(pthread_t *)first, NULL));
  struct ibv_mr *mr = region(4096);
  post(looped(), IBV_WR_RDMA_WRITE, mr, mr, 8, 8);
  exit(next_status());
}

/* A process lives on without its first thread. */
static void orphan(void) {
  static pthread_t first, second;
  first = pthread_self();
  CHECK(!pthread_create(&second, NULL, write_and_exit, &first));
  pthread_exit(NULL);
}

int main(int count, char **words) {
  static const struct { const char *name; void (*run)(void); } cases[] = {{"thousand", thousand}, {"gigabyte", gigabyte}, {"forked", forked}, {"scribble", scribble}, {"drained", drained}, {"orphan", orphan}, {"armed", armed}};
  struct ibv_context *context = ibv_open_device(*ibv_get_device_list(NULL));
  pd = ibv_alloc_pd(context), cq = ibv_create_cq(context, 4000, NULL, NULL, 0);
  for (size_t at = 0; count == 2 && at < sizeof cases / sizeof *cases; at++)
    if (!strcmp(words[1], cases[at].name)) return cases[at].run(), 0;
  return 2;
}
