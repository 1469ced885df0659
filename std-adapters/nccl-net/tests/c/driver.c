#include "driver.h"

#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>

enum { DEADLINE_SECONDS = 120 };

struct net *net;
int rank;
static const char *plugin_path;
static void *plugin;
static int bootstrap;
static pid_t peer;

static pthread_mutex_t log_lock = PTHREAD_MUTEX_INITIALIZER;
static char log_text[1 << 18];

void fail(const char *file, int line, const char *what) {
    fprintf(stderr, "rank %d: %s:%d: %s\n", rank, file, line, what);
    _exit(1);
}

void expect(int wanted, int status, const char *file, int line, const char *call) {
    if (status == wanted) return;
    fprintf(stderr, "rank %d: status %d, not %d\n", rank, status, wanted);
    fail(file, line, call);
}

static void log_line(int level, unsigned long subsystems, const char *file, int line,
                     const char *format, ...) {
    char text[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    CHECK((level == 2 || level == 3) && subsystems && *file && line >= 0 && !strchr(text, '\n'));
    const char *kind = level == 2 ? "WARN" : "INFO";
    fprintf(stderr, "rank %d: %s %s\n", rank, kind, text);
    pthread_mutex_lock(&log_lock);
    size_t used = strlen(log_text);
    snprintf(log_text + used, sizeof log_text - used, "%s %s\n", kind, text);
    pthread_mutex_unlock(&log_lock);
}

int logged(const char *text) {
    int count = 0;
    pthread_mutex_lock(&log_lock);
    for (const char *at = log_text; (at = strstr(at, text)); at++) count++;
    pthread_mutex_unlock(&log_lock);
    return count;
}

void load(void) {
    plugin = dlopen(plugin_path, RTLD_NOW | RTLD_LOCAL);
    if (!plugin) fail(__FILE__, __LINE__, dlerror());
    CHECK((net = dlsym(plugin, "ncclNetPlugin_v8")));
    CALL(net->init(log_line));
}

void unload(void) { CHECK(!dlclose(plugin)); }

double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

void tell(const void *bytes, size_t len) { CHECK(write(bootstrap, bytes, len) == (ssize_t)len); }

void hear(void *bytes, size_t len) {
    for (size_t done = 0; done < len;) {
        ssize_t got = read(bootstrap, (char *)bytes + done, len - done);
        CHECK(got > 0);
        done += got;
    }
}

void barrier(void) {
    char byte = 0;
    tell(&byte, 1);
    hear(&byte, 1);
}

void signal_peer(int signal) {
    /* A busy peer could be holding a spin lock of shm's, which would then stop us too. */
    if (signal != SIGCONT) usleep(200000);
    int status;
    CHECK(!kill(peer, signal) && waitpid(peer, &status, WUNTRACED | WCONTINUED) == peer);
    CHECK(signal == SIGKILL ? WIFSIGNALED(status) : signal == SIGCONT || WIFSTOPPED(status));
    if (WIFEXITED(status)) CHECK(!WEXITSTATUS(status));
    if (WIFSIGNALED(status)) CHECK(WTERMSIG(status) == signal);
    if (WIFEXITED(status) || WIFSIGNALED(status)) peer = 0;
}

void wait_for_peer_to_exit(void) {
    int status;
    CHECK(waitpid(peer, &status, 0) == peer);
    EXPECT(0, status);
    peer = 0;
}

/* NCCL spins, but the tests share few processors. */
static void pause_briefly(void) { usleep(100); }

void *connect_to(void *handle) {
    void *comm = NULL;
    for (; !comm; pause_briefly()) CALL(net->connect(0, handle, &comm, NULL));
    return comm;
}

void *accept_from(void *listener) {
    void *comm = NULL;
    for (; !comm; pause_briefly()) CALL(net->accept(listener, &comm, NULL));
    CALL(net->closeListen(listener));
    return comm;
}

struct end with_memory(void *comm, bool sends, size_t len) {
    struct end end = {.sends = sends, .comm = comm, .len = len};
    end.bytes = mmap(NULL, len, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(end.bytes != MAP_FAILED);
    memset(end.bytes, UNTOUCHED, len);
    CALL(net->regMr(comm, end.bytes, len, HOST, &end.mhandle));
    return end;
}

struct end open_end(int sender, size_t len) {
    char handle[HANDLE_SIZE];
    void *listener;
    if (rank == sender) {
        hear(handle, sizeof handle);
        return with_memory(connect_to(handle), true, len);
    }
    CALL(net->listen(0, handle, &listener));
    tell(handle, sizeof handle);
    return with_memory(accept_from(listener), false, len);
}

void open_to_self(struct end *sender, struct end *receiver, size_t len) {
    char handle[HANDLE_SIZE];
    void *listener;
    CALL(net->listen(0, handle, &listener));
    *sender = with_memory(connect_to(handle), true, len);
    *receiver = with_memory(accept_from(listener), false, len);
}

void close_comm(struct end *end) { CALL((end->sends ? net->closeSend : net->closeRecv)(end->comm)); }

void close_end(struct end *end) {
    CALL(net->deregMr(end->comm, end->mhandle));
    CHECK(!munmap(end->bytes, end->len));
    close_comm(end);
}

static char pattern(size_t at, unsigned seed) { return ((at + 1) * 2654435761u + seed * 40503u) >> 11; }

void fill(char *bytes, size_t len, unsigned seed) {
    for (size_t at = 0; at < len; at++) bytes[at] = pattern(at, seed);
}

bool has(const char *bytes, size_t len, unsigned seed) {
    for (size_t at = 0; at < len; at++)
        if (bytes[at] != pattern(at, seed)) return false;
    return true;
}

bool is_untouched(const char *bytes, size_t len) {
    return !len || (*bytes == (char)UNTOUCHED && !memcmp(bytes, bytes + 1, len - 1));
}

void *post(struct end *end, size_t offset, int size, unsigned seed) {
    void *request, *data = end->bytes + offset;
    int tag = 5;
    if (end->sends) {
        fill(data, size, seed);
        CALL(net->isend(end->comm, data, size, tag, end->mhandle, &request));
    } else {
        CALL(net->irecv(end->comm, 1, &data, &size, &tag, &end->mhandle, &request));
    }
    CHECK(request);
    return request;
}

int finish(void *request, int *sizes) {
    for (;; pause_briefly()) {
        int done = -1, status = net->test(request, &done, sizes);
        CHECK(done == 0 || (done == 1 && status == OK));
        if (done || status) return status;
    }
}

void pass(struct end *end, int size, unsigned seed) {
    int moved = -1;
    CALL(finish(post(end, 0, size, seed), &moved));
    CHECK(moved == size && has(end->bytes, size, seed));
}

static const struct scenario *find(const char *name) {
    const struct scenario *lists[] = {transfer_scenarios, ending_scenarios, setup_scenarios};
    for (size_t i = 0; i < sizeof lists / sizeof *lists; i++)
        for (const struct scenario *scenario = lists[i]; scenario->name; scenario++)
            if (!strcmp(scenario->name, name)) return scenario;
    fail(__FILE__, __LINE__, "no such scenario");
}

int main(int argc, char **argv) {
    CHECK(argc == 3);
    plugin_path = argv[1];
    const struct scenario *scenario = find(argv[2]);
    if (!getenv("PINLANE_NCCL_TIMEOUT_MS"))
        setenv("PINLANE_NCCL_TIMEOUT_MS", scenario->timeout_ms ?: "60000", 1);
    if (scenario->ranks == 2) {
        int sockets[2];
        CHECK(!socketpair(AF_UNIX, SOCK_STREAM, 0, sockets) && (peer = fork()) >= 0);
        rank = !peer;
        bootstrap = sockets[rank];
        close(sockets[!rank]);
        if (rank == 1) CHECK(!prctl(PR_SET_PDEATHSIG, SIGKILL));
    }
    /* For the caller, who removes what a killed process leaves in /dev/shm. */
    dprintf(STDOUT_FILENO, "%d\n", getpid());
    alarm(DEADLINE_SECONDS);
    load();
    scenario->run();
    if (peer) wait_for_peer_to_exit();
    return 0;
}
