/* Calls on a channel from a signal handler that interrupts other calls, and from a child forked at exit. */
#include <fcntl.h>
#include <rdma/rdma_user_cm.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

static int channel;
static volatile sig_atomic_t handled;

static void create_and_destroy(void) {
  uint32_t id, events;
  struct { struct rdma_ucm_cmd_hdr header; struct rdma_ucm_create_id body; } create = {
      {RDMA_USER_CM_CMD_CREATE_ID, sizeof create.body, sizeof id},
      {.uid = 1, .response = (uintptr_t)&id, .ps = RDMA_PS_TCP}};
  if (write(channel, &create, sizeof create) != sizeof create) _exit(2);
  struct { struct rdma_ucm_cmd_hdr header; struct rdma_ucm_destroy_id body; } destroy = {
      {RDMA_USER_CM_CMD_DESTROY_ID, sizeof destroy.body, sizeof events}, {.response = (uintptr_t)&events, .id = id}};
  if (write(channel, &destroy, sizeof destroy) != sizeof destroy) _exit(3);
}

static void on_alarm(int signal) {
  (void)signal;
  create_and_destroy();
  handled++;
}

static void fork_and_call(void) {
  int status;
  if (fork() == 0) {
    create_and_destroy();
    _exit(0);
  }
  if (wait(&status) > 0 && status == 0) puts("the child made a call");
}

int main(void) {
  channel = open("/dev/infiniband/rdma_cm", O_RDWR);
  atexit(fork_and_call);
  signal(SIGALRM, on_alarm);
  setitimer(ITIMER_REAL, &(struct itimerval){{0, 1000}, {0, 1000}}, NULL);
  while (handled < 500) create_and_destroy();
  setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL);
}
