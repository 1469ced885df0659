/* libamdhip64.so.MAJOR: the device, memory, stream and event calls of the HIP runtime. */

#include "gpu.h"

#if MAJOR < 6
enum { TYPE_HOST = 0, TYPE_DEVICE = 1, TYPE_MANAGED = TYPE_HOST };
#else
enum { TYPE_UNREGISTERED = 0, TYPE_HOST = 1, TYPE_DEVICE = 2, TYPE_MANAGED = 3 };
#endif

struct attributes {
    int type, device;
    void *device_pointer, *host_pointer;
    int is_managed;
    unsigned allocation_flags;
};

enum { COPY_DEFAULT = 4, DEVICE_FLUSH_REGISTER = 10005 };

static __thread int current, last_error;
/* Device 0's. Writing 1 to it flushes remote writes. */
static unsigned flush_register;

int hipRuntimeGetVersion(int *version) {
    ENTER;
    MAY_FAIL;
    *version = MAJOR * 10000000 + 2 * 100000 + 21153;
    return SUCCESS;
}

int hipGetDeviceCount(int *count) {
    ENTER;
    MAY_FAIL;
    *count = device_count(DEVICES);
    return *count ? SUCCESS : NO_DEVICE;
}

int hipGetLastError(void) {
    int error = last_error;
    last_error = SUCCESS;
    return error;
}

int hipGetDevice(int *device) {
    ENTER;
    require(!last_error, "an error was left for the application to find");
    require_no_unfinished_write();
    MAY_FAIL;
    *device = current;
    return SUCCESS;
}

int hipSetDevice(int device) {
    ENTER;
    require(device >= 0 && device < device_count(DEVICES), "no device %d", device);
    require_no_unfinished_write();
    MAY_FAIL;
    current = device;
    return SUCCESS;
}

int hipPointerGetAttributes(struct attributes *result, const void *address) {
    ENTER;
    MAY_FAIL;
    const struct block *block = overlapping((uintptr_t)address, 1);
    if (!block) {
#if MAJOR < 6
        return last_error = INVALID_VALUE;
#else
        *result = (struct attributes){.type = TYPE_UNREGISTERED, .device = -2};
        return SUCCESS;
#endif
    }
    const int types[] = {[PINNED] = TYPE_HOST, [DEVICE] = TYPE_DEVICE, [MANAGED] = TYPE_MANAGED};
    *result = (struct attributes){
        .type = types[block->kind],
        .device = block->device,
        .device_pointer = (void *)address,
        .is_managed = block->kind == MANAGED,
    };
    return SUCCESS;
}

int hipPointerGetAttribute(void *result, int attribute, const void *address) {
    ENTER;
    require(attribute == ATTRIBUTE_BUFFER_ID, "attribute %d", attribute);
    MAY_FAIL;
    const struct block *block = overlapping((uintptr_t)address, 1);
    if (!block) return last_error = INVALID_VALUE;
    /* Four bytes, which shows up a caller that did not zero the rest. */
    *(uint32_t *)result = block->id;
    return SUCCESS;
}

int hipHostRegister(void *start, size_t length, unsigned flags) {
    ENTER;
    int code = pin(current, start, length, flags);
    require(code != ALREADY_REGISTERED, "pinned twice, which the real runtime does not notice");
    return code;
}

int hipHostUnregister(void *start) {
    ENTER;
    return unpin(start);
}

int hipMalloc(void **result, size_t length) {
    ENTER;
    return allocate(current, DEVICE, result, length);
}

int hipFree(void *start) {
    ENTER;
    return release(current, (uintptr_t)start);
}

int hipMemsetD8Async(void *start, unsigned char value, size_t length, struct stream *stream) {
    ENTER;
    return fill(current, (uintptr_t)start, value, length, stream);
}

int hipMemcpyHtoD(void *to, void *from, size_t length) {
    ENTER;
    return copy_in(current, (uintptr_t)to, from, length);
}

int hipMemcpyDtoH(void *to, void *from, size_t length) {
    ENTER;
    return copy_out(current, to, (uintptr_t)from, length);
}

int hipStreamSynchronize(struct stream *stream) {
    ENTER;
    return synchronize(current, stream);
}

int hipStreamCreateWithFlags(struct stream **result, unsigned flags) {
    ENTER;
    return create_stream(current, result, flags);
}

int hipStreamDestroy(struct stream *stream) {
    ENTER;
    return destroy_stream(current, stream);
}

int hipStreamIsCapturing(struct stream *stream, int *status) {
    ENTER;
    return is_capturing(current, stream, status);
}

int hipThreadExchangeStreamCaptureMode(int *mode) {
    ENTER;
    return exchange_capture_mode(mode);
}

int hipStreamWaitEvent(struct stream *stream, struct event *event, unsigned flags) {
    ENTER;
    return wait_for_event(current, stream, event, flags);
}

int hipMemcpyAsync(void *to, const void *from, size_t length, int kind, struct stream *stream) {
    ENTER;
    require(kind == COPY_DEFAULT, "kind %d", kind);
    return copy_async(current, (uintptr_t)to, (uintptr_t)from, length, stream);
}

int hipEventCreateWithFlags(struct event **result, unsigned flags) {
    ENTER;
    return create_event(current, result, flags);
}

int hipEventDestroy(struct event *event) {
    ENTER;
    return destroy_event(event);
}

int hipEventRecord(struct event *event, struct stream *stream) {
    ENTER;
    return record_event(current, event, stream);
}

int hipEventQuery(struct event *event) {
    ENTER;
    int code = query_event(event);
    if (code == NOT_READY && MAJOR < 7) last_error = code;
    return code;
}

int hipDeviceGetName(char *name, int length, int device) {
    ENTER;
    require(device >= 0 && device < device_count(DEVICES), "no device %d", device);
    return name_device(name, length);
}

#if MAJOR >= 6
int hipPointerSetAttribute(const unsigned *value, int attribute, void *address) {
    ENTER;
    return set_pointer_attribute(current, value, attribute, (uintptr_t)address);
}
#endif

/* For this attribute the real one writes a pointer too, through its `int *`. */
int hipDeviceGetAttribute(unsigned **result, int attribute, int device) {
    ENTER;
    require(attribute == DEVICE_FLUSH_REGISTER, "attribute %d", attribute);
    MAY_FAIL;
    *result = device == 0 ? &flush_register : NULL;
    return SUCCESS;
}

static void before_reading(void) {
    if (__atomic_exchange_n(&flush_register, 0, __ATOMIC_SEQ_CST)) flush_remote_writes();
}

/* Version 5 cannot be asked to, so nothing is expected of it. */
static bool does_context_sync_memops(int device) {
    (void)device;
    return MAJOR < 6;
}

/* The device that is current on this thread. */
int stand_in_current_device(void) { return current; }
