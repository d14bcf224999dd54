/* Programs for `cepctl faults` to judge: swept CASE. Each has two QPs in one process, joined with no CM.
 * A case ends with 0 if all went well, with 1 if its work failed or its data was wrong, and with 2 if a call failed. */
#define _GNU_SOURCE
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define NEED(result) ({ __auto_type got = (result); if (!got) exit(2); got; })
enum { MESSAGES = 4, SIZE = 64 };

static enum ibv_qp_type type = IBV_QPT_RC;
static int retries = 6;
static struct ibv_pd *pd;
static struct ibv_qp *sender, *receiver;
static struct ibv_mr *out, *in;
static int *volatile nowhere;

static struct ibv_mr *region(void) { return ibv_reg_mr(pd, calloc(MESSAGES, SIZE), MESSAGES * SIZE, IBV_ACCESS_LOCAL_WRITE); }
static char *slot(struct ibv_mr *of, int number) { return (char *)of->addr + number * SIZE; }

static struct ibv_qp *new_qp(void) {
  struct ibv_cq *cq = NEED(ibv_create_cq(pd->context, MESSAGES, NULL, NULL, 0));
  struct ibv_qp_init_attr attr = {.send_cq = cq, .recv_cq = cq, .cap = {MESSAGES, MESSAGES, 1, 1, 0}, .qp_type = type, .sq_sig_all = 1};
  return NEED(ibv_create_qp(pd, &attr));
}

/* A receiver that is not ready is asked again six times, 41 ms apart. */
static void aim(struct ibv_qp *qp, const struct ibv_qp *peer) {
  const int masks[][2] = {
      {IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS, 0},
      {IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN, IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER},
      {IBV_QP_SQ_PSN, IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC},
  };
  struct ibv_qp_attr attr = {.port_num = 1, .path_mtu = IBV_MTU_1024, .dest_qp_num = peer->qp_num, .min_rnr_timer = 24,
                             .timeout = 14, .retry_cnt = retries, .rnr_retry = retries, .ah_attr = {.is_global = 1, .port_num = 1}};
  NEED(!ibv_query_gid(pd->context, 1, 0, &attr.ah_attr.grh.dgid));
  for (int step = 0; step < 3; step++) {
    attr.qp_state = IBV_QPS_INIT + step;
    NEED(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | masks[step][0] | (type == IBV_QPT_RC ? masks[step][1] : 0)));
  }
}

static void set_up(void) {
  struct ibv_device *first = NEED(*NEED(ibv_get_device_list(NULL)));
  pd = NEED(ibv_alloc_pd(NEED(ibv_open_device(first))));
  sender = new_qp(), receiver = new_qp();
  out = NEED(region()), in = NEED(region());
  aim(sender, receiver), aim(receiver, sender);
}

static void post_receive(int number) {
  struct ibv_sge bytes = {(uintptr_t)slot(in, number), SIZE, in->lkey};
  struct ibv_recv_wr *bad, work = {.sg_list = &bytes, .num_sge = 1};
  NEED(!ibv_post_recv(receiver, &work, &bad));
}

static void post_send(struct ibv_mr *from, int number, char value) {
  struct ibv_sge bytes = {(uintptr_t)memset(slot(from, number), value, SIZE), SIZE, from->lkey};
  struct ibv_send_wr *bad, work = {.sg_list = &bytes, .num_sge = 1, .opcode = IBV_WR_SEND};
  NEED(!ibv_post_send(sender, &work, &bad));
}

/* Whether the next completion is a success. It gives up on a port that is down or gone, and on UC, which may lose a message. */
static int completes(struct ibv_qp *qp) {
  struct ibv_port_attr port;
  struct ibv_wc wc;
  for (int tries = 1; !ibv_poll_cq(qp->recv_cq, 1, &wc); tries++, usleep(1000))
    if (tries % 200 == 0 && (type != IBV_QPT_RC || ibv_query_port(pd->context, 1, &port) || port.state != IBV_PORT_ACTIVE)) return 0;
  return wc.status == IBV_WC_SUCCESS;
}

/* Returns only if its one message could not be sent. Most cases are what a program does then. */
static void exit_unless_a_send_fails(void) {
  set_up(), post_receive(0), post_send(out, 0, 1);
  if (completes(sender)) exit(0);
}

static void mishandle(void) { *nowhere = 1; }
static void null_pointer(void) { exit_unless_a_send_fails(), mishandle(); }
static void null_function(void) { exit_unless_a_send_fails(), ((void (*)(void))nowhere)(); }
static void null_clock(void) { exit_unless_a_send_fails(), clock_gettime(CLOCK_MONOTONIC, (struct timespec *)nowhere); }
static void aborts(void) { exit_unless_a_send_fails(), abort(); }
static int descend(int depth) { return nowhere ? depth : descend(depth + 1) + 1; }
static void stack_overflow(void) { exit_unless_a_send_fails(), descend(0); }
static void another_user(void) { NEED(!setgid(65534) && !setuid(65534)), null_pointer(); }
static void use_after_free(void) { exit_unless_a_send_fails(), free(out->addr), *slot(out, 0) = 1; }
static void failed_call(void) { set_up(), exit(region()->length != MESSAGES * SIZE); }

/* A crash reporter turns the crash into an ordinary exit, and leaves no signal blocked. */
static void report(int number) { _exit(number); }
static void reporter(void) { sigaction(SIGSEGV, &(struct sigaction){.sa_handler = report, .sa_flags = SA_NODEFER}, NULL), null_pointer(); }

static void *mishandle_when_told(void *barrier) { return pthread_barrier_wait(barrier), mishandle(), NULL; }

/* The thread is older than the device. */
static void early_thread(void) {
  pthread_barrier_t barrier;
  pthread_t thread;
  NEED(!pthread_barrier_init(&barrier, NULL, 2) && !pthread_create(&thread, NULL, mishandle_when_told, &barrier));
  exit_unless_a_send_fails(), pthread_barrier_wait(&barrier), pthread_join(thread, NULL);
}

static void child_and_parent(void) {
  exit_unless_a_send_fails();
  if (!fork()) prctl(PR_SET_NAME, "child"), mishandle();
  wait(NULL), abort();
}

static void hangs(void) { exit_unless_a_send_fails(), pause(); }
static void awaits_client(void) { set_up(), exit(system("client hangs") != 0); }

static void blocks_abort(void) {
  sigset_t set;
  sigemptyset(&set), sigaddset(&set, SIGABRT), sigprocmask(SIG_BLOCK, &set, NULL);
  exit_unless_a_send_fails();
}

static sigjmp_buf rescue;
static void jump_back(int number) { siglongjmp(rescue, number); }
static void unprotect(int number) { NEED(number && !mprotect(nowhere, 1, PROT_WRITE)); }

/* A runtime handles SIGSEGV and goes on, by a jump out of its handler or by a return from it. */
static void runtime(void) {
  set_up();
  signal(SIGSEGV, jump_back);
  if (!sigsetjmp(rescue, 1)) mishandle();
  nowhere = mmap(NULL, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  signal(SIGSEGV, unprotect), mishandle();
  exit_unless_a_send_fails();
}

/* A child that is stopped stays so until it is continued, and a real-time signal reaches it. */
static void signals(void) {
  int status;
  set_up();
  pid_t child = fork();
  if (!child) raise(SIGSTOP), raise(SIGRTMIN), _exit(0);
  NEED(waitpid(child, &status, WUNTRACED) == child && WIFSTOPPED(status));
  usleep(20000);
  NEED(!waitpid(child, &status, WNOHANG) && !kill(child, SIGCONT) && wait(&status) == child && WTERMSIG(status) == SIGRTMIN);
  exit_unless_a_send_fails();
}

static void debugger(void) {
  int status;
  set_up();
  if (!fork()) _exit(ptrace(PTRACE_TRACEME, 0, 0, 0) != 0);
  NEED(wait(&status) > 0 && !status);
  exit_unless_a_send_fails();
}

/* Each message comes from a slot of its own, or all from the first, which is filled again too early. */
static void stream(int has_own_slots) {
  set_up();
  for (int number = 0; number < MESSAGES; number++) post_receive(number);
  for (int number = 0; number < MESSAGES; number++) post_send(out, has_own_slots * number, number + 1);
  for (int number = 0; number < MESSAGES; number++) {
    if (!completes(sender) || !completes(receiver)) exit(1);
    if (*slot(in, number) != number + 1) printf("message %d is wrong\n", number), exit(1);
  }
  exit(0);
}

static void sound(void) { stream(1); }
static void shared_buffer(void) { stream(0); }
static void no_retry(void) { retries = 0, sound(); }
static void unreliable(void) { type = IBV_QPT_UC, sound(); }

static void late_receive(void) {
  set_up(), post_send(out, 0, 1), usleep(50000), post_receive(0);
  exit(!completes(sender));
}

/* Where it gets no region for its second message, it takes the buffer of the first, which is still in use. */
static void fallback(void) {
  set_up(), post_receive(0), post_receive(1);
  struct ibv_mr *second = region();
  post_send(out, 0, 1), post_send(second ? second : out, 0, 2);
  exit(!completes(sender) || !completes(sender));
}

/* Prints whether its listen succeeds, and the call after that. librdmacm follows a listen with a query of its own. */
static void listens(void) {
  struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(7471), .sin_addr = {htonl(INADDR_LOOPBACK)}};
  struct rdma_event_channel *channel = NEED(rdma_create_event_channel());
  struct rdma_cm_id *first, *second;
  NEED(!rdma_create_id(channel, &first, NULL, RDMA_PS_TCP) && !rdma_create_id(channel, &second, NULL, RDMA_PS_TCP));
  NEED(!rdma_bind_addr(first, (struct sockaddr *)&address));
  address.sin_port = 0;
  int listened = rdma_listen(first, 1), bound = rdma_bind_addr(second, (struct sockaddr *)&address);
  printf("%d %d\n", listened, bound);
  exit(0);
}

/* Runs a command where ptrace is forbidden, as in some containers: swept sandbox COMMAND... */
static void sandbox(char **command) {
  struct sock_filter filter[] = {
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_ptrace, 0, 1),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  };
  NEED(!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) && !prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){4, filter}));
  execvp(command[0], command);
}

int main(int count, char **words) {
#define CASE(name) {#name, name}
  static const struct { const char *name; void (*run)(void); } cases[] = {
      CASE(null_pointer), CASE(null_function), CASE(aborts), CASE(stack_overflow), CASE(another_user), CASE(use_after_free),
      CASE(failed_call), CASE(reporter), CASE(early_thread), CASE(child_and_parent), CASE(blocks_abort), CASE(runtime),
      CASE(signals), CASE(debugger), CASE(sound), CASE(shared_buffer), CASE(no_retry), CASE(unreliable), CASE(late_receive),
      CASE(fallback), CASE(null_clock), CASE(hangs), CASE(awaits_client), CASE(listens),
  };
  if (count > 2 && !strcmp(words[1], "sandbox")) sandbox(words + 2);
  for (size_t at = 0; count == 2 && at < sizeof cases / sizeof *cases; at++)
    if (!strcmp(words[1], cases[at].name)) return cases[at].run(), 1;
  return 2;
}
