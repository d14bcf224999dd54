// A region whose memory goes: unmapping CASE. Its work may fail or reach the old pages, but never the new ones.
#include "verbs.h"
#include <dlfcn.h>
#include <malloc.h>
#include <pthread.h>
#include <sys/shm.h>
#include <sys/syscall.h>

enum { RW = PROT_READ | PROT_WRITE, LARGE = 40 << 20 };

static struct pair qps;
static struct ibv_mr *ours, *stale;

// The region is used first, so that the direct path has it.
static char *use(void *start, size_t len) {
  qps = new_pair(1), ours = region(PAGE), stale = region_at(start, len);
  for (int n = 0; n < 3; n++) MUST(!transfer(qps.near, IBV_WR_RDMA_WRITE, ours, 8, stale));
  return start;
}

static int access_at(enum ibv_wr_opcode opcode, char *at) {
  return transfer(qps.near, opcode, ours, 8, &(struct ibv_mr){.addr = at, .rkey = stale->rkey});
}

// New memory has come to `at`, and neither a WRITE nor a READ reaches it.
static void expect_untouched(char *at) {
  strcpy(at, "secret"), strcpy(ours->addr, "written");
  access_at(IBV_WR_RDMA_WRITE, at);
  qps = new_pair(1);
  access_at(IBV_WR_RDMA_READ, at);
  EXPECT(!strcmp(at, "secret") && strcmp(ours->addr, "secret"));
}

static void expect_reached(char *at) {
  strcpy(ours->addr, "written");
  EXPECT(!access_at(IBV_WR_RDMA_WRITE, at) && !strcmp(at, "written"));
}

// Maps a page at `at` from inside the C library, where no replaced function sees it.
static char *unseen_page(char *at) {
  void *(*real)(void *, size_t, int, int, int, off_t) = dlsym(dlopen("libc.so.6", RTLD_NOW), "mmap");
  char *page = (char *)((uintptr_t)at & -PAGE);
  MUST(real(page, PAGE, RW, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0) == page);
  return at;
}

static void by_munmap(void) {
  char *at = use(pages(PAGE), PAGE);
  MUST(!munmap(at, PAGE));
  expect_untouched(unseen_page(at));
}

static void by_syscall(void) {
  char *at = use(pages(PAGE), PAGE);
  MUST(!syscall(SYS_munmap, at, PAGE));
  expect_untouched(unseen_page(at));
}

static void by_an_unseen_call_before_a_new_mapping(void) {
  char *at = use(pages(PAGE), PAGE);
  MUST(!((int (*)(void *, size_t))dlsym(dlopen("libc.so.6", RTLD_NOW), "munmap"))(at, PAGE));
  MUST(mmap(at, PAGE, RW, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) == at);
  expect_untouched(at);
}

static void by_mapping_a_file_over_it(void) {
  char *at = use(pages(PAGE), PAGE);
  int file = memfd_create("other", 0);
  MUST(!ftruncate(file, PAGE) && mmap(at, PAGE, RW, MAP_SHARED | MAP_FIXED, file, 0) == at);
  expect_untouched(at);
}

static void by_mapping_a_read_only_page_over_it(void) {
  char *at = use(pages(PAGE), PAGE);
  MUST(mmap(at, PAGE, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == at);
  strcpy(ours->addr, "written"), access_at(IBV_WR_RDMA_WRITE, at);
  EXPECT(!*at);
}

static void by_moving_it(void) {
  char *at = use(pages(PAGE), PAGE);
  MUST(mremap(at, PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, pages(PAGE)) != MAP_FAILED);
  expect_untouched(unseen_page(at));
}

static void by_moving_another_onto_it(void) {
  char *at = use(pages(PAGE), PAGE);
  MUST(mremap(pages(PAGE), PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, at) == at);
  expect_untouched(at);
}

static void by_shrinking_it(void) {
  char *at = use(pages(2 * PAGE), 2 * PAGE);
  MUST(mremap(at, 2 * PAGE, PAGE, 0) == at);
  expect_reached(at);
  expect_untouched(unseen_page(at + PAGE));
}

static void by_advice(void) {
  char *at = use(pages(PAGE), PAGE);
  MUST(!madvise(at, PAGE, MADV_DONTNEED));
  expect_untouched(at);
}

static void by_detaching_it(void) {
  int id = shmget(IPC_PRIVATE, PAGE, 0600);
  char *at = use(shmat(id, NULL, 0), PAGE);
  MUST(!shmctl(id, IPC_RMID, NULL) && !shmdt(at));
  expect_untouched(unseen_page(at));
}

static void by_free(void) {
  use(malloc(LARGE), LARGE);
  free(stale->addr);
  MUST(malloc(LARGE) == stale->addr);
  expect_untouched(stale->addr);
}

static void by_realloc(void) {
  use(malloc(LARGE), LARGE);
  MUST(realloc(stale->addr, LARGE / 2) == stale->addr);
  expect_reached(stale->addr);
  expect_untouched(unseen_page((char *)stale->addr + LARGE - 8));
}

// The block is the last of its heap, so freeing it shortens that.
static void *trim(void *unused) {
  enum { LEN = 1 << 20 };
  MUST(mallopt(M_MMAP_THRESHOLD, 2 * LEN) && mallopt(M_TRIM_THRESHOLD, PAGE));
  for (int n = 0; n < 200; n++) MUST(!ibv_dereg_mr(region(8)));
  struct pair spare = new_pair(1);
  char *room = MUST(malloc(1 << 16)), *block = MUST(malloc(LEN));
  free(room);
  use(block, LEN), qps = spare;
  free(stale->addr);
  MUST(malloc(2 * LEN - 4 * PAGE));
  expect_untouched((char *)stale->addr + LEN - 8);
  return unused;
}

static void by_trimming_the_heap(void) { trim(NULL); }

static void by_trimming_a_threads_heap(void) {
  pthread_t thread;
  MUST(!pthread_create(&thread, NULL, trim, NULL) && !pthread_join(thread, NULL));
}

static void under_another_process(void) {
  struct end end = split(1, PAGE);
  for (int n = 0; n < 3; n++) MUST(!transfer(end.qp, IBV_WR_RDMA_WRITE, end.ours, 8, &end.theirs));
  meet(&end);
  if (end.child) MUST(!munmap(end.ours->addr, PAGE)), unseen_page(end.ours->addr);
  meet(&end);
  if (!end.child) strcpy(end.ours->addr, "written"), transfer(end.qp, IBV_WR_RDMA_WRITE, end.ours, 8, &end.theirs);
  rejoin(&end);
  EXPECT(!*(char *)end.ours->addr);
}

static void *use_own_stack(void *unused) {
  char frames[64 * PAGE];
  use(frames, PAGE);
  return unused;
}

// The C library keeps the stack for the next thread, but drops its pages.
static void by_the_end_of_its_thread(void) {
  pthread_t thread;
  MUST(!pthread_create(&thread, NULL, use_own_stack, NULL) && !pthread_join(thread, NULL));
  expect_untouched(stale->addr);
}

static pthread_barrier_t meeting;
static char *lent;

static void *lend_stack(void *unused) {
  char frames[64 * PAGE];
  lent = frames;
  pthread_barrier_wait(&meeting), pthread_barrier_wait(&meeting);
  pthread_exit(unused);
}

// Registers a page of the stack of another thread, which began before there was a region, and lets that thread end.
static char *use_anothers_stack(const pthread_attr_t *attributes) {
  pthread_t thread;
  MUST(!pthread_barrier_init(&meeting, NULL, 2) && !pthread_create(&thread, attributes, lend_stack, NULL));
  pthread_barrier_wait(&meeting), use(lent, PAGE), pthread_barrier_wait(&meeting);
  MUST(!pthread_join(thread, NULL));
  return lent;
}

static void by_the_end_of_another_thread(void) { expect_untouched(use_anothers_stack(NULL)); }

static void by_closing_its_library(void) {
  void *library = dlopen("libm.so.6", RTLD_NOW);
  char *at = use(dlsym(library, "signgam"), 8);
  MUST(!dlclose(library));
  expect_untouched(unseen_page(at));
}

// In all that follows, an adapter goes on reaching the program's bytes, and so must we.

// A cache of regions may keep one over free and malloc, while its pages stay mapped.
static void kept_over_free_and_malloc(void) {
  use(malloc(200), 200);
  free(stale->addr);
  MUST(malloc(200) == stale->addr);
  expect_reached(stale->addr);
}

static void kept_over_advice_on_shared_memory(void) {
  char *at = use(mmap(NULL, PAGE, RW, MAP_SHARED | MAP_ANONYMOUS, -1, 0), PAGE);
  MUST(!madvise(at, PAGE, MADV_DONTNEED));
  expect_reached(at);
}

static void kept_over_a_childs_unmapping(void) {
  char *at = use(pages(PAGE), PAGE);
  if (!fork()) _exit(munmap(at, PAGE));
  MUST(wait(NULL) > 0);
  expect_reached(at);
}

static void kept_over_a_change_of_protection(void) {
  char *at = use(pages(PAGE), PAGE);
  MUST(!mprotect(at, PAGE, PROT_READ));
  expect_reached(at);
}

static void kept_on_a_stack_that_the_program_gave(void) {
  pthread_attr_t attributes;
  MUST(!pthread_attr_init(&attributes) && !pthread_attr_setstack(&attributes, pages(LARGE), LARGE));
  expect_reached(use_anothers_stack(&attributes));
}

// The device learns only afterwards what each of these calls has unmapped.
static void *give_addresses_back(void *unused) {
  for (char *spare = pages(LARGE);;) {
    MUST(!dlclose(dlopen("libc.so.6", RTLD_NOW)));
    MUST(mremap(pages(PAGE), PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, spare) == spare);
    free(realloc(malloc(LARGE), 2 * LARGE));
  }
  return unused;
}

static void kept_on_addresses_that_another_thread_has_just_given_back(void) {
  pthread_t thread;
  use(pages(PAGE), PAGE);
  MUST(!pthread_create(&thread, NULL, give_addresses_back, NULL));
  for (int n = 0; n < 10000; n++) {
    char *at = pages(PAGE);
    stale = region_at(at, PAGE);
    expect_reached(at);
    MUST(!ibv_dereg_mr(stale) && !munmap(at, PAGE));
  }
}

static void kept_pages_are_brought_in_and_checked(void) {
  unsigned char is_present[2];
  char *at = pages(2 * PAGE);
  region_at(at + 1, PAGE);
  EXPECT(!mincore(at, 2 * PAGE, is_present) && is_present[0] & is_present[1] & 1);
  at = pages(2 * PAGE);
  MUST(!mprotect(at + PAGE, PAGE, PROT_READ));
  EXPECT(!ibv_reg_mr(pd, at, 2 * PAGE, ALL) && errno == EFAULT && ibv_reg_mr(pd, at, 2 * PAGE, IBV_ACCESS_REMOTE_READ));
  at = pages(2 * PAGE);
  MUST(!munmap(at + PAGE, PAGE));
  EXPECT(!ibv_reg_mr(pd, at, 2 * PAGE, 0) && errno == EFAULT);
}

int main(int argc, char **argv) {
  CASE(by_munmap);
  CASE(by_syscall);
  CASE(by_an_unseen_call_before_a_new_mapping);
  CASE(by_mapping_a_file_over_it);
  CASE(by_mapping_a_read_only_page_over_it);
  CASE(by_moving_it);
  CASE(by_moving_another_onto_it);
  CASE(by_shrinking_it);
  CASE(by_advice);
  CASE(by_detaching_it);
  CASE(by_free);
  CASE(by_realloc);
  CASE(by_trimming_the_heap);
  CASE(by_trimming_a_threads_heap);
  CASE(by_the_end_of_its_thread);
  CASE(by_the_end_of_another_thread);
  CASE(by_closing_its_library);
  CASE(under_another_process);
  CASE(kept_over_free_and_malloc);
  CASE(kept_over_advice_on_shared_memory);
  CASE(kept_over_a_childs_unmapping);
  CASE(kept_over_a_change_of_protection);
  CASE(kept_on_a_stack_that_the_program_gave);
  CASE(kept_on_addresses_that_another_thread_has_just_given_back);
  CASE(kept_pages_are_brought_in_and_checked);
  return 2;
}
