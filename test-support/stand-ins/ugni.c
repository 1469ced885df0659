/* libugni.so.0: the start-up and memory registration calls of Cray's uGNI. */

#include "strict.h"

#include <stdatomic.h>

enum { SUCCESS = 0, ERROR_RESOURCE = 3 };
enum { MEM_READ_ONLY = 0x1, MEM_RELAXED_PI_ORDERING = 0x100, CDM_MODES = 0x6002A };
enum { FIRST_DEVICE = 3, MAX_CDMS = 256, MAX_REGISTRATIONS = 1200 };

#define NIC_ADDRESS 5494u
#define HANDLE_SALT 0x1122334455667788u

typedef struct {
    uint64_t qword1, qword2;
} gni_mem_handle_t;

struct nic {
    bool attached;
    int registrations;
};

static struct cdm {
    uint32_t instance;
    bool live;
    struct nic nic;
} cdms[MAX_CDMS];
static int cdms_made;

static struct registration {
    struct nic *nic;
    uint64_t address, length, serial;
    uint32_t flags;
} registrations[MAX_REGISTRATIONS];
static uint64_t registrations_made;

/* The real library is not thread-safe. Lingering gives an overlapping call the time to show. */
static atomic_int callers;

static void leave(int *others) {
    (void)others;
    callers--;
}

#define ENTER_ALONE \
    __attribute__((cleanup(leave))) int others_ = callers++; \
    this_call = __func__; \
    require(others_ == 0, "concurrent call"); \
    usleep(50); \
    ENTER

static uint32_t first_entry(const char *variable) {
    const char *list = getenv(variable);
    require(list, "%s is not set", variable);
    return (uint32_t)strtoll(list, NULL, 10);
}

static bool is_device(uint32_t id) {
    return id >= FIRST_DEVICE && id < FIRST_DEVICE + (uint32_t)device_count(1);
}

static void require_live(const struct cdm *cdm) {
    require(cdm >= cdms && cdm < cdms + cdms_made && cdm->live, "not a live domain");
}

static void require_attached(const struct nic *nic) {
    bool found = false;
    for (int i = 0; i < cdms_made; i++) found |= nic == &cdms[i].nic && nic->attached;
    require(found, "not an attached NIC");
}

int GNI_GetNumLocalDevices(int *count) {
    ENTER_ALONE;
    require(count, "null result");
    MAY_FAIL;
    if (device_count(1) == 0) return ERROR_RESOURCE;
    *count = device_count(1);
    return SUCCESS;
}

int GNI_GetLocalDeviceIds(int length, int *ids) {
    ENTER_ALONE;
    require(ids && length >= device_count(1), "no room for %d ids", device_count(1));
    MAY_FAIL;
    for (int i = 0; i < device_count(1); i++) ids[i] = FIRST_DEVICE + i;
    return SUCCESS;
}

int GNI_CdmCreate(uint32_t instance, uint8_t ptag, uint32_t cookie, uint32_t modes,
                  struct cdm **result) {
    ENTER_ALONE;
    require(result, "null result");
    require(ptag == first_entry("PMI_GNI_PTAG"), "wrong protection tag %u", ptag);
    require(cookie == first_entry("PMI_GNI_COOKIE"), "wrong cookie %u", cookie);
    require(modes == CDM_MODES, "wrong modes %#x", modes);
    require(instance >> 31, "instance %#x is in Open MPI's range", instance);
    for (int i = 0; i < cdms_made; i++)
        require(!cdms[i].live || cdms[i].instance != instance, "instance %#x is in use", instance);
    require(cdms_made < MAX_CDMS, "too many domains");
    MAY_FAIL;
    *result = &cdms[cdms_made++];
    **result = (struct cdm){.instance = instance, .live = true};
    held++;
    return SUCCESS;
}

int GNI_CdmAttach(struct cdm *cdm, uint32_t device, uint32_t *address, struct nic **result) {
    ENTER_ALONE;
    require_live(cdm);
    require(address && result, "null result");
    require(is_device(device), "device %u was not listed", device);
    require(!cdm->nic.attached, "attached twice");
    MAY_FAIL;
    cdm->nic.attached = true;
    *address = NIC_ADDRESS;
    *result = &cdm->nic;
    return SUCCESS;
}

int GNI_CdmDestroy(struct cdm *cdm) {
    ENTER_ALONE;
    require_live(cdm);
    require(!cdm->nic.registrations, "%d registrations are live", cdm->nic.registrations);
    MAY_FAIL;
    cdm->live = cdm->nic.attached = false;
    held--;
    return SUCCESS;
}

int GNI_MemRegister(struct nic *nic, uint64_t address, uint64_t length, void *queue,
                    uint32_t flags, uint32_t vmdh_index, gni_mem_handle_t *result) {
    ENTER_ALONE;
    require_attached(nic);
    require(result, "null result");
    require(length && is_mapped(address, length), "the range is empty or not mapped");
    require(!queue && vmdh_index == UINT32_MAX, "unexpected queue or descriptor index");
    require((flags & ~MEM_READ_ONLY) == MEM_RELAXED_PI_ORDERING, "wrong flags %#x", flags);
    MAY_FAIL;
    for (int i = 0; i < MAX_REGISTRATIONS; i++) {
        if (registrations[i].nic) continue;
        registrations[i] = (struct registration){nic, address, length, ++registrations_made, flags};
        *result = (gni_mem_handle_t){HANDLE_SALT + i, registrations_made};
        nic->registrations++;
        held++;
        return SUCCESS;
    }
    return ERROR_RESOURCE;
}

static struct registration *find(const gni_mem_handle_t *handle) {
    require(handle && handle->qword1 - HANDLE_SALT < MAX_REGISTRATIONS, "not a memory handle");
    struct registration *found = &registrations[handle->qword1 - HANDLE_SALT];
    require(found->nic && found->serial == handle->qword2, "stale memory handle");
    return found;
}

int GNI_MemDeregister(struct nic *nic, gni_mem_handle_t *handle) {
    ENTER_ALONE;
    require_attached(nic);
    struct registration *found = find(handle);
    require(found->nic == nic, "registered with another NIC");
    require(is_mapped(found->address, found->length), "the memory was unmapped first");
    MAY_FAIL;
    found->nic = NULL;
    nic->registrations--;
    held--;
    return SUCCESS;
}

/* What a peer's NIC would learn from a handle: the address, the length and the flags. */
void stand_in_resolve(const gni_mem_handle_t *handle, uint64_t result[3]) {
    ENTER;
    const struct registration *found = find(handle);
    result[0] = found->address;
    result[1] = found->length;
    result[2] = found->flags;
}

/* The instance id of the newest domain. */
uint32_t stand_in_instance(void) {
    ENTER;
    require(cdms_made, "no domain was made");
    return cdms[cdms_made - 1].instance;
}
