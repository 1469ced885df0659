/* The memory of a pretend GPU, behind both the CUDA and the HIP stand-in.
 *
 * A device address lies in a mapping with no access rights, so the host faults if it touches it.
 * The bytes are elsewhere, and start as rubbish. As on real devices, an address is aligned to 256
 * bytes and no further, and a write is not finished until its stream has been synchronised. */

#include "strict.h"

#include <sys/prctl.h>

enum { SUCCESS = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NO_DEVICE = 100 };
enum { ALREADY_REGISTERED = 712, NOT_SUPPORTED = 801, ATTRIBUTE_SYNC_MEMOPS = 6, ATTRIBUTE_BUFFER_ID = 7 };
enum { REGISTER_PORTABLE = 1, REGISTER_MAPPED = 2 };
enum { DEVICES = 2, MAX_BLOCKS = 1024, ALIGNMENT = 256, CAPACITY = 256 << 20 };

enum kind { FREE, PINNED, DEVICE, MANAGED };

static struct block {
    enum kind kind;
    int device;
    uintptr_t start;
    size_t length;
    char *bytes;
    uint64_t id;
    bool syncs_memops;
} blocks[MAX_BLOCKS];
static struct block *blocks_end = blocks; /* No slot from here on has been used. */
static size_t allocated;
static __thread bool is_writing;

static struct block *overlapping(uintptr_t start, size_t length) {
    for (struct block *block = blocks; block < blocks_end; block++)
        if (block->kind && start < block->start + block->length && block->start < start + length)
            return block;
    return NULL;
}

/* For calls that may wait for the whole device. STAND_IN_PROGRESS_THREAD names the threads, other
 * than the main one, that must make none. */
static void require_may_block(void) {
    const char *forbidden = getenv("STAND_IN_PROGRESS_THREAD");
    char name[16] = "";
    require(!forbidden || gettid() == getpid() || prctl(PR_GET_NAME, name) || strcmp(name, forbidden),
            "the progress thread made a call that may wait for the device");
}

/* Lets the vendor's half notice a flush that was no call. */
static void before_reading(void);

#include "streams.h"

static void add_block(struct block block) {
    struct block *slot = blocks;
    while (slot->kind) require(++slot < blocks + MAX_BLOCKS, "too many blocks");
    static uint64_t last_id;
    *slot = block;
    if (slot == blocks_end) blocks_end++;
    slot->id = ++last_id;
    held++;
}

static void require_host(const void *start, size_t length) {
    const struct block *block = overlapping((uintptr_t)start, length);
    require(!block || block->kind != DEVICE, "device memory given as host memory");
    require(length && is_mapped((uintptr_t)start, length), "the range is empty or not mapped");
}

static char *device_bytes(int device, uintptr_t start, size_t length) {
    const struct block *block = overlapping(start, 1);
    require(block && block->kind != PINNED, "not device memory");
    require(block->device == device, "memory of device %d, but %d is current", block->device, device);
    require(length && length <= block->start + block->length - start, "empty or out of bounds");
    return block->bytes + (start - block->start);
}

static int pin(int device, void *start, size_t length, unsigned flags) {
    require_may_block();
    require_relaxed();
    require_host(start, length);
    size_t page = sysconf(_SC_PAGESIZE);
    require((uintptr_t)start % page == 0 && length % page == 0, "not whole pages");
    require(flags == (REGISTER_PORTABLE | REGISTER_MAPPED), "wrong flags %#x", flags);
    if (overlapping((uintptr_t)start, length)) return ALREADY_REGISTERED;
    MAY_FAIL;
    add_block((struct block){PINNED, device, (uintptr_t)start, length, NULL, 0, false});
    return SUCCESS;
}

static int unpin(void *start) {
    require_may_block();
    require_relaxed();
    struct block *block = overlapping((uintptr_t)start, 1);
    require(block && block->kind == PINNED && block->start == (uintptr_t)start, "not a pinned base");
    require(is_mapped(block->start, block->length), "the memory was unmapped first");
    require_unused(block);
    MAY_FAIL;
    block->kind = FREE;
    held--;
    return SUCCESS;
}

static int allocate(int device, enum kind kind, void **result, size_t length) {
    require_may_block();
    require_relaxed();
    require(result && length, "null result or no bytes");
    MAY_FAIL;
    if (length > CAPACITY - allocated) return OUT_OF_MEMORY;
    int rights = kind == MANAGED ? PROT_READ | PROT_WRITE : PROT_NONE;
    char *mapping = mmap(NULL, ALIGNMENT + length, rights, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    char *bytes = kind == MANAGED ? mapping + ALIGNMENT : malloc(length);
    require(mapping != MAP_FAILED && bytes, "the host is out of memory");
    memset(bytes, 0xA5, length);
    *result = mapping + ALIGNMENT;
    add_block((struct block){kind, device, (uintptr_t)*result, length, bytes, 0, false});
    allocated += length;
    return SUCCESS;
}

static int release(int device, uintptr_t start) {
    require_may_block();
    require_relaxed();
    device_bytes(device, start, 1);
    struct block *block = overlapping(start, 1);
    require(block->start == start, "not the start of an allocation");
    require_unused(block);
    MAY_FAIL;
    if (block->kind == DEVICE) free(block->bytes);
    munmap((void *)(start - ALIGNMENT), ALIGNMENT + block->length);
    allocated -= block->length;
    block->kind = FREE;
    held--;
    return SUCCESS;
}

static int fill(int device, uintptr_t start, unsigned char value, size_t length, struct stream *handle) {
    require_may_block();
    if (!handle) require_no_capture();
    stream_of(device, handle)->has_filled = true;
    char *bytes = device_bytes(device, start, length);
    MAY_FAIL;
    memset(bytes, value, length);
    is_writing = true;
    return SUCCESS;
}

static int copy_in(int device, uintptr_t to, const void *from, size_t length) {
    require_may_block();
    require_no_capture();
    char *bytes = device_bytes(device, to, length);
    require_host(from, length);
    MAY_FAIL;
    memcpy(bytes, from, length);
    is_writing = true;
    return SUCCESS;
}

static int copy_out(int device, void *to, uintptr_t from, size_t length) {
    require_may_block();
    require_no_capture();
    const char *bytes = device_bytes(device, from, length);
    before_reading();
    require_host(to, length);
    MAY_FAIL;
    memcpy(to, bytes, length);
    return SUCCESS;
}

static int name_device(char *name, int length) {
    MAY_FAIL;
    snprintf(name, length, "stand-in");
    return SUCCESS;
}

__attribute__((unused))
static int set_pointer_attribute(int device, const unsigned *value, int attribute, uintptr_t address) {
    device_bytes(device, address, 1);
    require(attribute == ATTRIBUTE_SYNC_MEMOPS && *value == 1, "attribute %d", attribute);
    require_may_block();
    MAY_FAIL;
    overlapping(address, 1)->syncs_memops = true;
    return SUCCESS;
}

/* What a NIC has written to device 0, which does not order such writes, and which no kernel or copy
 * sees before a flush. */
static struct remote_write {
    struct remote_write *next;
    uintptr_t to;
    uint64_t block;
    size_t length;
    char bytes[];
} *unflushed, **last_unflushed = &unflushed;

static void flush_remote_writes(void) {
    while (unflushed) {
        struct remote_write *write = unflushed;
        const struct block *block = overlapping(write->to, 1);
        if (block && block->id == write->block) memcpy(bytes_at(write->to), write->bytes, write->length);
        unflushed = write->next;
        free(write);
    }
    last_unflushed = &unflushed;
}

static bool does_context_sync_memops(int device);

/* What a NIC sees, for the libfabric double. */

struct placement {
    char *bytes;
    int device;
    bool is_managed, syncs_memops;
};

bool stand_in_locate(uintptr_t address, struct placement *result) {
    LOCKED;
    const struct block *block = overlapping(address, 1);
    if (!block || block->kind == PINNED) return false;
    bool syncs = block->syncs_memops || does_context_sync_memops(block->device);
    *result = (struct placement){bytes_at(address), block->device, block->kind == MANAGED, syncs};
    return true;
}

void stand_in_remote_write(uintptr_t to, const void *from, size_t length) {
    ENTER;
    const struct block *block = overlapping(to, 1);
    if (block->device != 0) return (void)memmove(bytes_at(to), from, length);
    before_reading();
    struct remote_write *write = malloc(sizeof *write + length);
    *write = (struct remote_write){NULL, to, block->id, length};
    memcpy(write->bytes, from, length);
    *last_unflushed = write;
    last_unflushed = &write->next;
}

static void require_no_unfinished_write(void) {
    require(!is_writing, "a write to the device was not waited for");
}

/* Whether the page that has this host address is pinned. */
bool stand_in_is_pinned(const void *address) {
    ENTER;
    const struct block *block = overlapping((uintptr_t)address, 1);
    return block && block->kind == PINNED;
}

/* Host memory, as an application beside pinlane would pin it. */

void stand_in_pin(void *start, size_t length) {
    ENTER;
    require(pin(0, start, length, REGISTER_PORTABLE | REGISTER_MAPPED) == SUCCESS, "refused");
}

void stand_in_unpin(void *start) {
    ENTER;
    require(unpin(start) == SUCCESS, "refused");
}

/* Managed memory, as an application beside pinlane would allocate it. */

void *stand_in_allocate_managed(int device, size_t length) {
    ENTER;
    void *start = NULL;
    require(allocate(device, MANAGED, &start, length) == SUCCESS, "refused");
    return start;
}

void stand_in_free_managed(int device, void *start) {
    ENTER;
    require(release(device, (uintptr_t)start) == SUCCESS, "refused");
}
