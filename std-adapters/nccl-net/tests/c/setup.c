/* One process: devices, bad arguments, and what needs the libfabric double or the CUDA stand-in. */
#include "driver.h"

#include <dlfcn.h>
#include <sys/mman.h>

/* Prints each device, for the caller to compare. */
static void properties(void) {
    int count = -1;
    CHECK(!strcmp(net->name, "pinlane") && !net->getDeviceMr && !net->irecvConsumed);
    CALL(net->devices(&count));
    for (int dev = 0; dev < count; dev++) {
        struct properties is;
        memset(&is, 0xff, sizeof is);
        CALL(net->getProperties(dev, &is));
        CHECK(is.regIsGlobal == 1 && is.maxRecvs == 8 && is.maxComms == 65536 && is.port == 0);
        CHECK(is.latency == 0 && is.netDeviceType == 0 && is.netDeviceVersion == 0);
        fprintf(stderr, "properties: %s path=%s guid=%lu kinds=%d speed=%d\n", is.name,
                is.pciPath ?: "none", is.guid, is.ptrSupport, is.speed);
    }
    fprintf(stderr, "devices: %d\n", count);
}

#define REFUSED(call, reason) \
    do { \
        int before = logged(reason); \
        EXPECT(INVALID_ARGUMENT, call); \
        CHECK(logged(reason) == before + 1); \
    } while (0)

static void bad_arguments(void) {
    struct properties properties;
    char handle[HANDLE_SIZE + 1], zeros[HANDLE_SIZE] = {0};
    void *listener, *out = &out;
    REFUSED(net->devices(NULL), "is null");
    REFUSED(net->getProperties(1, &properties), "no device 1");
    REFUSED(net->getProperties(0, NULL), "is null");
    REFUSED(net->listen(-1, handle, &out), "no device -1");
    CHECK(!out);
    REFUSED(net->listen(0, NULL, &out), "is null");
    REFUSED(net->listen(0, handle, NULL), "is null");
    handle[HANDLE_SIZE] = 'x';
    CALL(net->listen(0, handle, &listener));
    CHECK(handle[HANDLE_SIZE] == 'x');
    REFUSED(net->connect(7, handle, &out, NULL), "no device 7");
    REFUSED(net->connect(0, NULL, &out, NULL), "is null");
    REFUSED(net->connect(0, zeros, &out, NULL), "not one that we wrote");
    handle[20] ^= 1;
    REFUSED(net->connect(0, handle, &out, NULL), "address");
    handle[20] ^= 1;
    REFUSED(net->accept(NULL, &out, NULL), "is null");

    struct end s = with_memory(connect_to(handle), true, 100);
    for (out = NULL; !out; usleep(100)) CALL(net->accept(listener, &out, NULL));
    struct end r = with_memory(out, false, 100);
    REFUSED(net->accept(listener, &out, NULL), "accepted already");
    CALL(net->closeListen(listener));

    REFUSED(net->regMr(NULL, s.bytes, 1, HOST, &out), "is null");
    REFUSED(net->regMr(s.comm, s.bytes, 1, HOST, NULL), "is null");
    REFUSED(net->regMr(s.comm, NULL, 1, HOST, &out), "not all mapped");
    REFUSED(net->regMr(s.comm, s.bytes, SIZE_MAX, HOST, &out), "overflow");
    REFUSED(net->regMr(s.comm, s.bytes, 1, CUDA, &out), "memory of type 2");
    REFUSED(net->regMr(s.comm, s.bytes, 1, 0, &out), "memory of type 0");
    REFUSED(net->deregMr(s.comm, NULL), "is null");
    REFUSED(net->deregMr(NULL, s.mhandle), "is null");

    REFUSED(net->isend(NULL, s.bytes, 1, 5, s.mhandle, &out), "is null");
    REFUSED(net->isend(s.comm, s.bytes, 1, 5, s.mhandle, NULL), "is null");
    REFUSED(net->isend(r.comm, s.bytes, 1, 5, s.mhandle, &out), "the other way");
    REFUSED(net->isend(s.comm, s.bytes, -1, 5, s.mhandle, &out), "not within");
    REFUSED(net->isend(s.comm, s.bytes + 1, 100, 5, s.mhandle, &out), "not within");
    REFUSED(net->isend(s.comm, s.bytes - 1, 2, 5, s.mhandle, &out), "not within");
    REFUSED(net->isend(s.comm, s.bytes, 1, 5, NULL, &out), "not within");

    void *data[9] = {r.bytes, r.bytes}, *mhandles[9] = {r.mhandle, r.mhandle};
    int sizes[9] = {100, 101}, tags[9] = {5, 6}, done;
    REFUSED(net->irecv(r.comm, 0, data, sizes, tags, mhandles, &out), "0 buffers");
    REFUSED(net->irecv(r.comm, 9, data, sizes, tags, mhandles, &out), "9 buffers");
    REFUSED(net->irecv(r.comm, 1, data, NULL, tags, mhandles, &out), "is null");
    REFUSED(net->irecv(s.comm, 1, data, sizes, tags, mhandles, &out), "the other way");
    REFUSED(net->irecv(r.comm, 2, data, sizes, tags, mhandles, &out), "not within");
    REFUSED(net->iflush(r.comm, -1, data, sizes, mhandles, &out), "-1 buffers");
    sizes[1] = 1, tags[1] = 5 + 2039;
    EXPECT(INVALID_USAGE, net->irecv(r.comm, 2, data, sizes, tags, mhandles, &out));
    CHECK(logged("tags 5 and 2044 cannot share"));
    REFUSED(net->test(NULL, &done, NULL), "is null");
    REFUSED(net->closeSend(NULL), "is null");
    REFUSED(net->closeRecv(NULL), "is null");
    REFUSED(net->closeListen(NULL), "is null");

    /* No refused group has left its first buffer posted, to take this message. */
    void *send = post(&s, 0, 100, 1);
    REFUSED(net->test(send, NULL, NULL), "is null");
    pass(&r, 100, 1);
    CALL(finish(send, NULL));
    REFUSED(net->test(send, &done, NULL), "ended already");
    close_end(&s), close_end(&r);
}

static void *symbol(const char *library, const char *name) {
    void *loaded = dlopen(library, RTLD_NOW | RTLD_NOLOAD), *found = loaded ? dlsym(loaded, name) : NULL;
    CHECK(found);
    return found;
}

#define DOUBLE(type, name, ...) ((type (*)())symbol(getenv("PINLANE_LIBFABRIC"), name))(__VA_ARGS__)
#define CU(name, ...) CALL(((int (*)())symbol("libcuda.so.1", name))(__VA_ARGS__))

static long registrations(void) { return DOUBLE(long, "double_calls", "fi_mr_regattr"); }

static void check_the_double(const char *left_open) {
    char text[4096];
    DOUBLE(void, "double_take_violations", text, sizeof text);
    if (*text) fail(__FILE__, __LINE__, text);
    DOUBLE(void, "double_open_objects", text, sizeof text);
    if (left_open ? !strstr(text, left_open) : *text) fail(__FILE__, __LINE__, text);
}

static void the_cache(void) {
    struct end s, r;
    open_to_self(&s, &r, 8192);
    long before = registrations();
    void *inside, *again;
    CALL(net->regMr(r.comm, s.bytes + 100, 5000, HOST, &inside));
    CALL(net->deregMr(s.comm, s.mhandle));
    CALL(net->regMr(s.comm, s.bytes, 8192, HOST, &again));
    CHECK(registrations() == before);
    CALL(net->deregMr(r.comm, inside));
    CALL(net->deregMr(s.comm, again));
    /* NCCL could have freed it, so nothing was kept. */
    CALL(net->regMr(s.comm, s.bytes, 8192, HOST, &s.mhandle));
    CHECK(registrations() == before + 1);
    void *send = post(&s, 0, 8192, 3);
    pass(&r, 8192, 3);
    CALL(finish(send, NULL));
    close_end(&s), close_end(&r);
    check_the_double(NULL);
}

static void a_provider_that_refuses(void) {
    enum { FI_EINVAL = 22 };
    struct end s, r;
    void *mhandle;
    open_to_self(&s, &r, 100);
    DOUBLE(void, "double_fail", "fi_mr_regattr", 0L, 1L, FI_EINVAL);
    EXPECT(SYSTEM_ERROR, net->regMr(s.comm, &mhandle, 1, HOST, &mhandle));
    CHECK(!mhandle && logged("FI_EINVAL"));
    DOUBLE(void, "double_fail", "fi_close(mr)", 0L, 1L, FI_EINVAL);
    EXPECT(SYSTEM_ERROR, net->deregMr(s.comm, s.mhandle));
    CHECK(logged("failed to deregister them"));
    close_comm(&s), close_end(&r);
    check_the_double("mr");
}

/* More receives than the engine has room for. The group that does not fit is refused as a whole. */
static void a_full_engine(void) {
    enum { COMMS = 257, GROUP = 8 };
    static struct end senders[COMMS], receivers[COMMS];
    void *data[GROUP] = {0}, *request = &request;
    int zeros[GROUP] = {0}, tags[GROUP] = {0, 1, 2, 3, 4, 5, 6, 7}, posted = 0;
    for (int i = 0; i < COMMS; i++) open_to_self(&senders[i], &receivers[i], 1);
    for (; request; posted++) {
        CHECK(posted < COMMS * MAX_REQUESTS);
        CALL(net->irecv(receivers[posted / MAX_REQUESTS].comm, GROUP, data, zeros, tags, data, &request));
    }
    CHECK(posted > 4000);
    for (int i = 0; i < COMMS; i++) close_end(&receivers[i]), close_end(&senders[i]);
}

/* The stand-in's device 0 holds back remote writes until a flush, and its memory faults if touched. */
static void gpu_memory(void) {
    enum { LEN = 3 * 4096 };
    struct end s, r;
    open_to_self(&s, &r, LEN);
    struct end on_gpu[] = {s, r};
    void *contexts[2], *request;
    int devices[2];
    for (int i = 0; i < 2; i++) {
        CU("cuDeviceGet", &devices[i], !i);
        CU("cuDevicePrimaryCtxRetain", &contexts[i], devices[i]);
        CU("cuCtxPushCurrent_v2", contexts[i]);
        CU("cuMemAlloc_v2", &on_gpu[i].bytes, (size_t)LEN);
        fill(s.bytes, LEN, 4 + i);
        CU("cuMemcpyHtoD_v2", on_gpu[i].bytes, s.bytes, (size_t)LEN);
        CU("cuStreamSynchronize", NULL);
        CU("cuCtxPopCurrent_v2", NULL);
    }
    /* The double takes a file that begins with an address for a dma-buf of what is there. */
    int fd = memfd_create("dmabuf", MFD_CLOEXEC);
    char *base = on_gpu[1].bytes - 256;
    CHECK(!ftruncate(fd, 256 + LEN) && write(fd, &base, sizeof base) == sizeof base);
    long before = DOUBLE(long, "double_calls", "fi_mr_regattr(dmabuf)");
    EXPECT(SYSTEM_ERROR, net->regMrDmaBuf(r.comm, on_gpu[1].bytes, LEN, CUDA, 257, fd, &request));
    CALL(net->regMrDmaBuf(r.comm, on_gpu[1].bytes, LEN, CUDA, 256, fd, &on_gpu[1].mhandle));
    CHECK(!close(fd) && DOUBLE(long, "double_calls", "fi_mr_regattr(dmabuf)") == before + 1);
    CALL(net->regMr(s.comm, on_gpu[0].bytes, LEN, CUDA, &on_gpu[0].mhandle));

    int size = LEN;
    CALL(net->isend(s.comm, on_gpu[0].bytes, LEN, 5, on_gpu[0].mhandle, &request));
    CALL(finish(post(&on_gpu[1], 0, LEN, 0), &size));
    CALL(finish(request, NULL));
    CU("cuCtxPushCurrent_v2", contexts[1]);
    CHECK(size == LEN);

    /* This device shows its old bytes until a flush that names some. */
    for (int len = 0; len <= LEN; len += LEN) {
        CALL(net->iflush(r.comm, 1, (void **)&on_gpu[1].bytes, &len, &on_gpu[1].mhandle, &request));
        CU("cuMemcpyDtoH_v2", r.bytes, on_gpu[1].bytes, (size_t)LEN);
        CHECK(!request && has(r.bytes, LEN, len ? 4 : 5));
    }
    CU("cuCtxPopCurrent_v2", NULL);

    for (int i = 0; i < 2; i++) {
        CALL(net->deregMr(on_gpu[i].comm, on_gpu[i].mhandle));
        CU("cuCtxPushCurrent_v2", contexts[i]);
        CU("cuMemFree_v2", on_gpu[i].bytes);
        CU("cuCtxPopCurrent_v2", NULL);
        CU("cuDevicePrimaryCtxRelease_v2", devices[i]);
    }
    close_end(&s), close_end(&r);
    check_the_double(NULL);
}

const struct scenario setup_scenarios[] = {
    {"properties", properties, 1, NULL},
    {"bad_arguments", bad_arguments, 1, NULL},
    {"the_cache", the_cache, 1, NULL},
    {"a_provider_that_refuses", a_provider_that_refuses, 1, NULL},
    {"a_full_engine", a_full_engine, 1, NULL},
    {"gpu_memory", gpu_memory, 1, NULL},
    {0},
};
