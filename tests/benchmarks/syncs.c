/* Preloaded into both brokers, to count their syncs and to slow them. See syncs.py. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static uint64_t *slots;

__attribute__((constructor)) static void map_slots(void) {
    int file = open(getenv("BENCH_SYNCS"), O_RDWR);
    slots = mmap(NULL, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (slots == MAP_FAILED) abort();
    close(file);
}

static int perform(long call, int file) {
    uint64_t least_ns = __atomic_load_n(&slots[0], __ATOMIC_RELAXED);
    struct timespec end;
    clock_gettime(CLOCK_MONOTONIC, &end);
    int result = syscall(call, file);
    __atomic_fetch_add(&slots[getpid()], 1, __ATOMIC_RELAXED);
    if (least_ns) {
        uint64_t ns = end.tv_nsec + least_ns;
        end.tv_sec += ns / 1000000000;
        end.tv_nsec = ns % 1000000000;
        while (clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &end, NULL) == EINTR) {}
    }
    return result;
}

int fsync(int file) { return perform(SYS_fsync, file); }
int fdatasync(int file) { return perform(SYS_fdatasync, file); }
