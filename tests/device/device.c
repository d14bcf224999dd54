// What a program may expect of a device: device CASE.
#include "verbs.h"
#include <dirent.h>
#include <glob.h>
#include <linux/userfaultfd.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>

static void one_write(void) { EXPECT(!transfer(new_pair(1).near, IBV_WR_RDMA_WRITE, region(8), 8, region(8))); }

// Many programs spin on a WRITE's last byte, and then read the bytes before it.
static volatile char *target;
static volatile int written, checked, torn;

static void *watch_the_last_byte(void *unused) {
  for (int round = 1;; checked = round++) {
    while (written != round || target[PAGE - 1] != (char)round) {}
    for (int at = PAGE - 1; at >= 0; at--) torn += target[at] != (char)round;
  }
  return unused;
}

static void last_byte_last(void) {
  struct pair qps = new_pair(1);
  struct ibv_mr *from = region(PAGE), *to = region(PAGE);
  target = to->addr;
  MUST(!pthread_create(&(pthread_t){0}, NULL, watch_the_last_byte, NULL));
  for (double end = now() + 8; now() < end && !torn;) {
    memset(from->addr, written + 1, PAGE), written++;
    MUST(!transfer(qps.near, IBV_WR_RDMA_WRITE, from, PAGE, to));
    while (checked != written) usleep(1);
  }
  EXPECT(!torn);
}

static void no_success_for_a_lost_receive(void) {
  struct pair qps = join(new_qp(new_cq(64), 32), new_qp(new_cq(3), 32));
  struct ibv_mr *bytes = region(PAGE);
  int count = qps.far->recv_cq->cqe + 5, succeeded = 0, received = 0;
  for (int n = 0; n < count; n++) post_receive(qps.far, bytes, 64, 8);
  for (int n = 0; n < count; n++) MUST(!post(qps.near, IBV_WR_SEND, IBV_SEND_SIGNALED, bytes, 0, 8, NULL));
  for (int n = 0; n < count; n++) succeeded += !completion(qps.near, 5);
  while (!completion(qps.far, 0.1)) received++;
  EXPECT(succeeded == received);
}

static void short_receive_on_a_shared_queue(void) {
  struct ibv_srq *shared = MUST(ibv_create_srq(pd, &(struct ibv_srq_init_attr){.attr = {8, 1, 0}}));
  struct ibv_cq *cq = new_cq(8);
  struct ibv_qp_init_attr made = {.send_cq = new_cq(8), .recv_cq = cq, .srq = shared, .qp_type = IBV_QPT_UD, .cap = {8, 0, 1, 0, 0}};
  struct ibv_qp *qp = MUST(ibv_create_qp(pd, &made));
  struct ibv_qp_attr attr = {.port_num = 1, .qkey = 9};
  move(qp, attr, IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY);
  move(qp, attr, IBV_QPS_RTR, 0), move(qp, attr, IBV_QPS_RTS, IBV_QP_SQ_PSN);
  struct ibv_mr *bytes = region(PAGE), *into = region(PAGE);
  struct ibv_ah_attr path = to_ourselves();
  struct ibv_sge datagram = {(uintptr_t)bytes->addr, 200, bytes->lkey};
  struct ibv_send_wr *bad, work = {.sg_list = &datagram, .num_sge = 1, .opcode = IBV_WR_SEND, .wr.ud = {MUST(ibv_create_ah(pd, &path)), qp->qp_num, 9}};
  post_receive(qp, into, 0, 64), post_receive(qp, into, 0, PAGE);
  MUST(!ibv_post_send(qp, &work, &bad) && !ibv_post_send(qp, &work, &bad));
  EXPECT(completion(qp, 1) > 0);
}

static void after_setuid(void) {
  MUST(!setgid(65534) && !setuid(65534));
  open_device(), one_write();
}

// Run it with the device removed at the third packet.
static void completions_outlive_the_device(void) {
  struct pair qps = new_pair(2);
  struct ibv_mr *from = region(8), *to = region(8);
  MUST(!post(qps.near, IBV_WR_RDMA_WRITE, IBV_SEND_SIGNALED, from, 0, 8, to));
  usleep(200000);
  post(qps.near, IBV_WR_RDMA_WRITE, IBV_SEND_SIGNALED, from, 0, 8, to);
  usleep(200000);
  EXPECT(!completion(qps.near, 1));
}

// Run it with the first packet delayed, so that the request comes again after the READ has completed.
static void late_copy_of_a_read(void) {
  struct pair qps = new_pair(1);
  struct ibv_mr *ours = region(8), *theirs = region(8);
  MUST(!transfer(qps.near, IBV_WR_RDMA_READ, ours, 8, theirs) && !ibv_dereg_mr(theirs));
  usleep(500000);
  EXPECT(!transfer(qps.near, IBV_WR_RDMA_WRITE, ours, 8, region(8)));
}

static void hundred_processes(void) {
  int told[2], held[2];
  char is_open;
  MUST(!pipe(told) && !pipe(held));
  for (int n = 0; n < 100; n++) {
    if (!fork()) {
      close(held[1]);
      struct ibv_context *own = ibv_open_device(device->device);
      struct ibv_pd *domain = own ? ibv_alloc_pd(own) : NULL;
      is_open = domain && ibv_reg_mr(domain, pages(8), 8, ALL);
      MUST(write(told[1], &is_open, 1) == 1);
      _exit(read(held[0], &is_open, 1));
    }
    EXPECT(read(told[0], &is_open, 1) == 1 && is_open);
  }
}

// UCX and Mooncake pass over a device that fails this.
static void node_is_accessible(void) {
  struct stat node;
  EXPECT(!stat("/dev/infiniband/uverbs0", &node) && S_ISCHR(node.st_mode));
  EXPECT(!access("/dev/infiniband/uverbs0", R_OK | W_OK));
}

// libfabric's monitor watches a region with userfaultfd after it has registered it.
static void watched_by_userfaultfd(void) {
  struct ibv_mr *from = region(8), *to = region(PAGE);
  struct uffdio_register watch = {{(uintptr_t)to->addr, PAGE}, UFFDIO_REGISTER_MODE_MISSING, 0};
  int monitor = syscall(SYS_userfaultfd, O_NONBLOCK);
  MUST(!ioctl(monitor, UFFDIO_API, &(struct uffdio_api){.api = UFFD_API}) && !ioctl(monitor, UFFDIO_REGISTER, &watch));
  EXPECT(!transfer(new_pair(1).near, IBV_WR_RDMA_WRITE, from, 8, to));
}

// libfabric's rxm asks for this by default. Adapters have some millions of entries.
static void large_cq(void) { EXPECT(ibv_create_cq(device, 262144, NULL, NULL, 0)); }

// However a program looks, the device is there.
static void found_by_every_function(void) {
  glob_t matches;
  struct dirent **names;
  char text[99] = "";
  EXPECT(!glob("/sys/class/infiniband/*/ports/1/state", 0, NULL, &matches) && matches.gl_pathc == 1);
  EXPECT(!strcmp(matches.gl_pathv[0], "/sys/class/infiniband/rxe0/ports/1/state"));
  EXPECT(fgets(text, sizeof text, MUST(fopen(matches.gl_pathv[0], "r"))) && !strcmp(text, "4: ACTIVE\n"));
  EXPECT(scandir("/dev/infiniband", &names, NULL, alphasort) == 4 && !strcmp(names[3]->d_name, "uverbs0"));
  EXPECT(!strcmp(MUST(realpath("/sys//class/./infiniband/rxe0/ports/..", NULL)), "/sys/class/infiniband/rxe0"));
  EXPECT(!strcmp(MUST(realpath("/dev/infiniband/uverbs0", NULL)), "/dev/infiniband/uverbs0"));
  EXPECT(access("/dev/infiniband/uverbs1", F_OK) && errno == ENOENT);
}

static void bad_pointers(void) {
  char *volatile bad = pages(PAGE);
  int cm = open("/dev/infiniband/rdma_cm", O_RDWR), file = memfd_create("file", 0);
  struct { uint32_t code; uint16_t in, out; uint64_t uid; char *response; uint64_t space; } create = {0, 24, 4, 0, bad, 0x106};
  MUST(cm >= 0 && !munmap(bad, PAGE));
  for (int *fd = (int[]){file, cm, dup(cm), device->cmd_fd, -1}; *fd >= 0; fd++) EXPECT(write(*fd, bad, 32) == -1 && errno == EFAULT);
  EXPECT(write(cm, &create, sizeof create) == -1 && errno == EFAULT);
  EXPECT(open(bad, O_RDONLY) == -1 && errno == EFAULT);
  EXPECT(stat(bad, &(struct stat){0}) == -1 && errno == EFAULT);
  EXPECT(stat("/dev/infiniband/uverbs0", (void *)bad) == -1 && errno == EFAULT);
  EXPECT(access(bad, F_OK) == -1 && errno == EFAULT);
  EXPECT(sendmsg(socket(AF_INET, SOCK_DGRAM, 0), (void *)bad, 0) == -1 && errno == EFAULT);
}

static struct ibv_qp *qp_with_events(int depth) {
  return new_qp(MUST(ibv_create_cq(device, 2 * depth, NULL, MUST(ibv_create_comp_channel(device)), 0)), depth);
}

static void expect_the_end(struct ibv_qp *qp) {
  struct ibv_cq *cq;
  errno = 0;
  EXPECT(ibv_get_cq_event(qp->recv_cq->channel, &cq, &(void *){0}) && errno == EIO);
  EXPECT(async_event(5) == IBV_EVENT_DEVICE_FATAL && async_event(0) == -1 && errno == EIO);
  EXPECT(!ibv_alloc_pd(device) && errno == EIO);
}

static void wait_for_an_event_of_a_removed_device(void) {
  struct ibv_qp *qp = qp_with_events(1);
  MUST(!system("cepctl inject remove-device:now"));
  expect_the_end(qp);
  EXPECT(access("/dev/infiniband/uverbs0", F_OK) && !ibv_get_device_list(NULL)[0]);
}

// Its parent is the server. It prints its verdict, since nobody is left to take its status.
static void server_dies(void) {
  struct ibv_qp *qp = join(qp_with_events(2), plain_qp(2)).near;
  post_receive(qp, region(8), 0, 8);
  MUST(!post(qp, IBV_WR_SEND, IBV_SEND_SIGNALED, region(8), 0, 8, NULL) && !kill(getppid(), SIGKILL));
  EXPECT(completion(qp, 5) == IBV_WC_WR_FLUSH_ERR && completion(qp, 5) == IBV_WC_WR_FLUSH_ERR);
  expect_the_end(qp);
  puts("told");
}

// The program's index claims a million receives, which a resize would have to move.
static void rubbish_in_a_shared_queue(void) {
  struct ibv_srq_attr sizes = {(1 << 20) - 1, 1, 0};
  struct ibv_srq *shared = MUST(ibv_create_srq(pd, &(struct ibv_srq_init_attr){.attr = sizes}));
  while (!ibv_post_srq_recv(shared, &(struct ibv_recv_wr){0}, &(struct ibv_recv_wr *){0})) {}
  EXPECT(ibv_modify_srq(shared, &sizes, IBV_SRQ_MAX_WR) == EBUSY);
}

static void opens_until_refused(void) {
  int count = 0;
  while (ibv_open_device(device->device)) count++;
  EXPECT(count > 0);
}

// A child that closes every descriptor, and a parent that opens and closes many times, leave no trace.
static void descriptors_come_and_go(void) {
  int before = dup(0);
  close(before);
  if (!vfork()) close_range(3, ~0u, 0), _exit(0);
  for (int n = 0; n < 4200; n++) MUST(!ibv_close_device(MUST(ibv_open_device(device->device))));
  EXPECT(dup(0) == before);
  one_write();
}

// It arms a CQ for more completions than a channel holds events, and reads none of those.
static void events_are_never_read(void) {
  struct ibv_cq *cq = MUST(ibv_create_cq(device, 2, NULL, MUST(ibv_create_comp_channel(device)), 0));
  struct pair pair = join(new_qp(cq, 1), plain_qp(1));
  struct ibv_mr *bytes = region(PAGE);
  for (int count = 0; count < 135000; count++) {
    MUST(!ibv_req_notify_cq(cq, 0) && !post(pair.near, IBV_WR_RDMA_WRITE, IBV_SEND_SIGNALED, bytes, 0, 1, bytes));
    while (!ibv_poll_cq(cq, 1, &(struct ibv_wc){0})) continue;
  }
}

#ifdef BARE_MMAP
// The memory hooks of UCX and libfabric, and tcmalloc, make the system call themselves.
void *mmap(void *at, size_t len, int protection, int flags, int fd, off_t offset) {
  return (void *)syscall(SYS_mmap, at, len, protection, flags, fd, offset);
}
#endif

int main(int argc, char **argv) {
  CASE(one_write);
  CASE(last_byte_last);
  CASE(no_success_for_a_lost_receive);
  CASE(short_receive_on_a_shared_queue);
  CASE(after_setuid);
  CASE(completions_outlive_the_device);
  CASE(late_copy_of_a_read);
  CASE(hundred_processes);
  CASE(node_is_accessible);
  CASE(watched_by_userfaultfd);
  CASE(large_cq);
  CASE(found_by_every_function);
  CASE(bad_pointers);
  CASE(wait_for_an_event_of_a_removed_device);
  CASE(server_dies);
  CASE(rubbish_in_a_shared_queue);
  CASE(opens_until_refused);
  CASE(descriptors_come_and_go);
  CASE(events_are_never_read);
  return 2;
}
