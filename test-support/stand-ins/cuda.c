/* libcuda.so.1: the context, memory, stream and event calls of the CUDA driver. */

#include "gpu.h"

enum { ATTRIBUTE_MEMORY_TYPE = 2, ATTRIBUTE_IS_MANAGED = 8, ATTRIBUTE_DEVICE_ORDINAL = 9 };
enum { TYPE_HOST = 1, TYPE_DEVICE = 2, NO_ORDINAL = -2 };
enum { DEVICE_SUPPORTS_DMABUF = 124, HANDLE_DMABUF = 1, EXPORT_THROUGH_PCIE = 1 };
enum { DEVICE_FLUSH_OPTIONS = 117, DEVICE_WRITE_ORDERING = 118, FLUSH_FROM_HOST = 1, OWNER = 100 };
enum { CONTEXT_SYNC_MEMOPS = 0x80, CONTEXT_BLOCKING_SYNC = 4 };
enum { HANDLE_BASE = 40, MAX_DEPTH = 4 };

static bool is_initialised;
static struct context {
    int retained;
    bool syncs_memops;
} contexts[DEVICES];
static __thread struct context *stack[MAX_DEPTH];
static __thread int depth;

#define ENTER_INITIALISED \
    ENTER; \
    require(is_initialised, "cuInit comes first")

/* Handles differ from ordinals here, so that one cannot pass for the other. */
static struct context *context_of(int handle) {
    require(handle >= HANDLE_BASE && handle < HANDLE_BASE + DEVICES, "not a device handle");
    return &contexts[handle - HANDLE_BASE];
}

static int current(void) {
    require(depth, "this thread has no current context");
    require(stack[depth - 1]->retained, "the current context was released");
    return stack[depth - 1] - contexts;
}

int cuInit(unsigned flags) {
    ENTER;
    require(flags == 0, "wrong flags %#x", flags);
    MAY_FAIL;
    is_initialised = device_count(DEVICES) > 0;
    return is_initialised ? SUCCESS : NO_DEVICE;
}

int cuDeviceGetCount(int *count) {
    ENTER_INITIALISED;
    MAY_FAIL;
    *count = device_count(DEVICES);
    return SUCCESS;
}

int cuDeviceGet(int *handle, int ordinal) {
    ENTER_INITIALISED;
    require(ordinal >= 0 && ordinal < device_count(DEVICES), "no device %d", ordinal);
    MAY_FAIL;
    *handle = HANDLE_BASE + ordinal;
    return SUCCESS;
}

int cuDevicePrimaryCtxRetain(struct context **result, int handle) {
    ENTER_INITIALISED;
    struct context *context = context_of(handle);
    MAY_FAIL;
    context->retained++;
    held++;
    *result = context;
    return SUCCESS;
}

int cuDevicePrimaryCtxRelease_v2(int handle) {
    ENTER_INITIALISED;
    struct context *context = context_of(handle);
    require(context->retained, "released more often than retained");
    require_may_block();
    for (struct block *block = blocks; block < blocks + MAX_BLOCKS; block++)
        require(context->retained > 1 || !block->kind || block->device != context - contexts,
                "the context still has memory");
    MAY_FAIL;
    context->retained--;
    held--;
    return SUCCESS;
}

int cuCtxPushCurrent_v2(struct context *context) {
    ENTER_INITIALISED;
    require(context >= contexts && context < contexts + DEVICES && context->retained,
            "not a retained context");
    require(depth < MAX_DEPTH, "contexts are pushed and not popped");
    MAY_FAIL;
    stack[depth++] = context;
    return SUCCESS;
}

int cuCtxPopCurrent_v2(struct context **result) {
    ENTER_INITIALISED;
    current();
    require_no_unfinished_write();
    /* Popped even when it fails, so that one failure does not spoil the rest of a test. */
    depth--;
    MAY_FAIL;
    if (result) *result = stack[depth];
    return SUCCESS;
}

int cuCtxGetDevice(int *handle) {
    enum { NO_CONTEXT = 201 };
    ENTER_INITIALISED;
    MAY_FAIL;
    if (!depth) return NO_CONTEXT;
    *handle = HANDLE_BASE + current();
    return SUCCESS;
}

int cuPointerGetAttributes(unsigned count, int *attributes, void **results, uint64_t address) {
    ENTER_INITIALISED;
    current();
    MAY_FAIL;
    const struct block *block = overlapping(address, 1);
    for (unsigned i = 0; i < count; i++) {
        if (attributes[i] == ATTRIBUTE_MEMORY_TYPE) {
            *(unsigned *)results[i] = !block ? 0 : block->kind == PINNED ? TYPE_HOST : TYPE_DEVICE;
        } else if (attributes[i] == ATTRIBUTE_IS_MANAGED) {
            /* One byte, which shows up a caller that did not zero the rest. */
            *(bool *)results[i] = block && block->kind == MANAGED;
        } else if (attributes[i] == ATTRIBUTE_BUFFER_ID) {
            *(uint64_t *)results[i] = block ? block->id : 0;
        } else {
            require(attributes[i] == ATTRIBUTE_DEVICE_ORDINAL, "attribute %d", attributes[i]);
            *(int *)results[i] = block ? block->device : NO_ORDINAL;
        }
    }
    return SUCCESS;
}

/* Only device 1 exports dma-bufs, and orders remote writes. */
int cuDeviceGetAttribute(int *result, int attribute, int handle) {
    ENTER_INITIALISED;
    bool is_second = context_of(handle) == &contexts[1];
    require(attribute == DEVICE_SUPPORTS_DMABUF || attribute == DEVICE_FLUSH_OPTIONS ||
                attribute == DEVICE_WRITE_ORDERING,
            "attribute %d", attribute);
    MAY_FAIL;
    *result = attribute == DEVICE_SUPPORTS_DMABUF ? is_second
              : attribute == DEVICE_FLUSH_OPTIONS ? (is_second ? 0 : FLUSH_FROM_HOST)
                                                  : (is_second ? OWNER : 0);
    return SUCCESS;
}

/* The dma-buf is a memfd of the range's length, which begins with the range's address. */
int cuMemGetHandleForAddressRange(int *fd, uint64_t start, size_t length, int type, uint64_t flags) {
    ENTER_INITIALISED;
    size_t page = sysconf(_SC_PAGESIZE);
    require(current() == 1, "this device does not export dma-bufs");
    require(type == HANDLE_DMABUF && flags <= EXPORT_THROUGH_PCIE, "wrong type or flags");
    require(length && start % page == 0 && length % page == 0, "not whole pages");
    const struct block *block = overlapping(start, page);
    require(block && block->kind == DEVICE && block->device == 1, "not this device's memory");
    require(block == overlapping(start + length - page, page), "beyond the allocation's pages");
    if (flags) return NOT_SUPPORTED; /* As where PCIe is the only way to the host. */
    MAY_FAIL;
    *fd = memfd_create("stand-in-dmabuf", 0);
    require(*fd >= 0 && !ftruncate(*fd, length) && write(*fd, &start, sizeof start) == sizeof start,
            "cannot make a memfd");
    return SUCCESS;
}

int cuMemHostRegister_v2(void *start, size_t length, unsigned flags) {
    ENTER_INITIALISED;
    return pin(current(), start, length, flags);
}

int cuMemHostUnregister(void *start) {
    ENTER_INITIALISED;
    current();
    return unpin(start);
}

int cuMemAlloc_v2(uint64_t *result, size_t length) {
    ENTER_INITIALISED;
    void *start;
    int code = allocate(current(), DEVICE, &start, length);
    if (code == SUCCESS) *result = (uintptr_t)start;
    return code;
}

int cuMemFree_v2(uint64_t start) {
    ENTER_INITIALISED;
    return release(current(), start);
}

int cuMemsetD8Async(uint64_t start, unsigned char value, size_t length, struct stream *stream) {
    ENTER_INITIALISED;
    return fill(current(), start, value, length, stream);
}

int cuMemcpyHtoD_v2(uint64_t to, const void *from, size_t length) {
    ENTER_INITIALISED;
    return copy_in(current(), to, from, length);
}

int cuMemcpyDtoH_v2(void *to, uint64_t from, size_t length) {
    ENTER_INITIALISED;
    return copy_out(current(), to, from, length);
}

int cuStreamSynchronize(struct stream *stream) {
    ENTER_INITIALISED;
    return synchronize(current(), stream);
}

int cuStreamCreate(struct stream **result, unsigned flags) {
    ENTER_INITIALISED;
    return create_stream(current(), result, flags);
}

int cuStreamDestroy_v2(struct stream *stream) {
    ENTER_INITIALISED;
    return destroy_stream(current(), stream);
}

int cuStreamIsCapturing(struct stream *stream, int *status) {
    ENTER_INITIALISED;
    return is_capturing(current(), stream, status);
}

int cuThreadExchangeStreamCaptureMode(int *mode) {
    ENTER_INITIALISED;
    return exchange_capture_mode(mode);
}

int cuStreamWaitEvent(struct stream *stream, struct event *event, unsigned flags) {
    ENTER_INITIALISED;
    return wait_for_event(current(), stream, event, flags);
}

int cuMemcpyAsync(uint64_t to, uint64_t from, size_t length, struct stream *stream) {
    ENTER_INITIALISED;
    return copy_async(current(), to, from, length, stream);
}

int cuEventCreate(struct event **result, unsigned flags) {
    ENTER_INITIALISED;
    return create_event(current(), result, flags);
}

int cuEventDestroy_v2(struct event *event) {
    ENTER_INITIALISED;
    current();
    return destroy_event(event);
}

int cuEventRecord(struct event *event, struct stream *stream) {
    ENTER_INITIALISED;
    return record_event(current(), event, stream);
}

int cuEventQuery(struct event *event) {
    ENTER_INITIALISED;
    current();
    return query_event(event);
}

int cuDeviceGetName(char *name, int length, int handle) {
    ENTER_INITIALISED;
    context_of(handle);
    return name_device(name, length);
}

int cuPointerSetAttribute(const unsigned *value, int attribute, uint64_t address) {
    ENTER_INITIALISED;
    return set_pointer_attribute(current(), value, attribute, address);
}

/* The application has asked for blocking waits, which a caller must not undo. */
int cuCtxGetFlags(unsigned *flags) {
    ENTER_INITIALISED;
    bool syncs = contexts[current()].syncs_memops;
    MAY_FAIL;
    *flags = CONTEXT_BLOCKING_SYNC | (syncs ? CONTEXT_SYNC_MEMOPS : 0);
    return SUCCESS;
}

int cuCtxSetFlags(unsigned flags) {
    ENTER_INITIALISED;
    require(flags == (CONTEXT_BLOCKING_SYNC | CONTEXT_SYNC_MEMOPS), "wrong flags %#x", flags);
    MAY_FAIL;
    contexts[current()].syncs_memops = true;
    return SUCCESS;
}

int cuFlushGPUDirectRDMAWrites(int target, int scope) {
    ENTER_INITIALISED;
    require(current() == 0, "this device needs no flush, and has none");
    require(target == 0 && scope == OWNER, "wrong target or scope");
    MAY_FAIL;
    flush_remote_writes();
    return SUCCESS;
}

static void before_reading(void) {}

static bool does_context_sync_memops(int device) { return contexts[device].syncs_memops; }

/* The device that is current on this thread, or -1. */
int stand_in_current_device(void) { return depth ? stack[depth - 1] - contexts : -1; }
