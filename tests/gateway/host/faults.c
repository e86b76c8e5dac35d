// An LD_PRELOAD library that injects host faults while a file exists in the working directory.
#define _GNU_SOURCE
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static int file_exists(const char *name) { return access(name, F_OK) == 0; }

// `clock-behind` sets the wall clock back by a day. Deleting it is a forward step.
int clock_gettime(clockid_t clock, struct timespec *time) {
  int result = (int)syscall(SYS_clock_gettime, clock, time);
  if (result == 0 && clock == CLOCK_REALTIME && file_exists("clock-behind")) time->tv_sec -= 86400;
  return result;
}

// `disk-hung` blocks every flush.
static int flush_when_responsive(long call, int descriptor) {
  while (file_exists("disk-hung")) usleep(10000);
  return (int)syscall(call, descriptor);
}

int fsync(int descriptor) { return flush_when_responsive(SYS_fsync, descriptor); }

int fdatasync(int descriptor) { return flush_when_responsive(SYS_fdatasync, descriptor); }
