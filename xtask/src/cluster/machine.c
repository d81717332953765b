/* Preloaded into a node, to give it a wrong clock, slow syncs, slow name lookups or a small disk. The file that
 * MACHINE_STATE names holds the four numbers of `struct machine`, and the harness changes them while the node runs. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <netdb.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

struct machine {
    int64_t clock_seconds, sync_millis, lookup_millis, disk_bytes;
};

static const struct machine sound;
static const volatile struct machine *machine = &sound;
static const char *disk;
static __thread int64_t used_bytes;

#define NEXT(name) \
    static __typeof__(name) *next; \
    if (!next) next = dlsym(RTLD_NEXT, #name)

__attribute__((constructor)) static void map_state(void) {
    void *state = mmap(NULL, sizeof sound, PROT_READ, MAP_SHARED, open(getenv("MACHINE_STATE"), O_RDONLY), 0);
    if (state == MAP_FAILED) abort();
    machine = state;
    disk = getenv("MACHINE_DISK");
}

static void stall(int64_t millis) {
    if (millis > 0) usleep(millis * 1000);
}

int clock_gettime(clockid_t clock, struct timespec *time) {
    NEXT(clock_gettime);
    int outcome = next(clock, time);
    if (clock == CLOCK_REALTIME) time->tv_sec += machine->clock_seconds;
    return outcome;
}

int fsync(int file) { NEXT(fsync); stall(machine->sync_millis); return next(file); }
int fdatasync(int file) { NEXT(fdatasync); stall(machine->sync_millis); return next(file); }
int syncfs(int file) { NEXT(syncfs); stall(machine->sync_millis); return next(file); }
int msync(void *at, size_t len, int how) { NEXT(msync); stall(machine->sync_millis); return next(at, len, how); }

int getaddrinfo(const char *host, const char *port, const struct addrinfo *hints, struct addrinfo **found) {
    NEXT(getaddrinfo);
    stall(machine->lookup_millis);
    return next(host, port, hints, found);
}

/* Connects from MACHINE_ADDRESS, by which the harness's proxies tell the nodes apart. */
int connect(int socket, __CONST_SOCKADDR_ARG to, socklen_t len) {
    NEXT(connect);
    if (to.__sockaddr__->sa_family == AF_INET) {
        struct sockaddr_in from = {.sin_family = AF_INET, .sin_addr.s_addr = inet_addr(getenv("MACHINE_ADDRESS"))};
        int on = 1;
        setsockopt(socket, IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT, &on, sizeof on);
        if (bind(socket, (struct sockaddr *)&from, sizeof from)) return -1;
    }
    return next(socket, to, len);
}

static int count_file(const char *path, const struct stat *file, int kind, struct FTW *walk) {
    if (kind == FTW_F) used_bytes += file->st_blocks * 512;
    return 0;
}

/* Returns true if the disk has no room for the file to be allocated up to `end`. A write within the file's length is
 * taken to need no room. */
static int is_full(int file, int64_t end, int is_write) {
    struct stat found;
    if (!machine->disk_bytes || fstat(file, &found) || !S_ISREG(found.st_mode)) return 0;
    int64_t growth = end - found.st_blocks * 512;
    if (growth <= 0 || (is_write && end <= found.st_size)) return 0;
    used_bytes = 0;
    nftw(disk, count_file, 16, FTW_PHYS);
    return used_bytes + growth > machine->disk_bytes;
}

int posix_fallocate(int file, off_t start, off_t len) {
    NEXT(posix_fallocate);
    return is_full(file, start + len, 0) ? ENOSPC : next(file, start, len);
}

ssize_t pwrite64(int file, const void *bytes, size_t len, off64_t start) {
    NEXT(pwrite64);
    if (!is_full(file, start + len, 1)) return next(file, bytes, len, start);
    errno = ENOSPC;
    return -1;
}
