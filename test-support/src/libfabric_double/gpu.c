/* Memory of the CUDA and HIP stand-ins, which the double reaches as a provider would: through the
 * driver, and so only with a context current. */
#include "double.h"

#include <dlfcn.h>

/* As `stand-ins/gpu.h` has it. */
struct placement {
    char *bytes;
    int device;
    bool is_managed, syncs_memops;
};

static struct driver {
    bool (*locate)(const void *, struct placement *);
    void (*remote_write)(void *, const void *, size_t);
    int (*current_device)(void);
} drivers[FI_HMEM_ROCR + 1];

static void find_driver(int iface, const char *name) {
    void *library = drivers[iface].locate ? NULL : dlopen(name, RTLD_NOW | RTLD_NOLOAD);
    if (library)
        drivers[iface] = (struct driver){dlsym(library, "stand_in_locate"),
                                         dlsym(library, "stand_in_remote_write"),
                                         dlsym(library, "stand_in_current_device")};
}

/* The interface whose stand-in has this address, or FI_HMEM_SYSTEM. */
static int locate(const void *address, struct placement *place) {
    for (int iface = FI_HMEM_CUDA; iface <= FI_HMEM_ROCR; iface++)
        if (drivers[iface].locate && drivers[iface].locate(address, place))
            return iface;
    return FI_HMEM_SYSTEM;
}

char *gpu_view(const void *address) {
    struct placement place;
    return locate(address, &place) ? place.bytes : NULL;
}

int check_context(const void *address) {
    struct placement place;
    int iface = locate(address, &place);
    int current = iface ? drivers[iface].current_device() : 0;
    REQUIRE(!iface || current == place.device, "memory of device %d, with context %d current",
            place.device, current);
    return 0;
}

int check_polling_context(const struct mr *mr) {
    struct placement place;
    int iface = mr ? locate(mr->base, &place) : FI_HMEM_SYSTEM;
    int current = iface ? drivers[iface].current_device() : 0;
    REQUIRE(!iface || (current >= 0 && mr->domain->gpus & 1 << current),
            "device memory is copied with context %d current", current);
    return 0;
}

int check_device_registration(struct domain *domain, const void *address,
                              const struct fi_mr_attr *attr, uint64_t flags) {
    if (attr->iface == FI_HMEM_CUDA)
        find_driver(FI_HMEM_CUDA, "libcuda.so.1");
    for (char name[] = "libamdhip64.so.5"; attr->iface == FI_HMEM_ROCR && name[15] <= '7'; name[15]++)
        find_driver(FI_HMEM_ROCR, name);
    bool device_only = flags & FI_HMEM_DEVICE_ONLY;
    if (!host_view(address)) {
        REQUIRE(attr->iface == FI_HMEM_SYSTEM && !device_only, "host memory as iface %d", attr->iface);
        return 0;
    }
    REQUIRE(domain->hmem, "device memory without the FI_HMEM capability");
    /* The double's own memory is that of a GPU with no driver, at ordinal 3 if it is NVIDIA's. */
    struct placement place = {.device = 3, .syncs_memops = true};
    int iface = locate(address, &place) ?: (int)attr->iface;
    REQUIRE((int)attr->iface == iface && (iface == FI_HMEM_ROCR || (iface == FI_HMEM_CUDA && attr->device.cuda == place.device)),
            "device memory as iface %d, device %d", attr->iface, attr->device.cuda);
    if (check_context(address))
        return -FI_EINVAL;
    REQUIRE(place.syncs_memops, "without SYNC_MEMOPS, a receive may complete before its bytes land");
    /* Its oldest release stands for a provider that does not know the flag. */
    if (device_only && library_version < FI_VERSION(1, 16))
        return -FI_EBADFLAGS;
    REQUIRE(device_only == !place.is_managed || library_version < FI_VERSION(1, 16),
            "FI_HMEM_DEVICE_ONLY is %s", device_only ? "not true" : "missing");
    domain->gpus |= 1 << place.device;
    return 0;
}

void write_remotely(char *to, const void *from, size_t len) {
    struct placement place;
    int iface = locate(to, &place);
    if (iface)
        drivers[iface].remote_write(to, from, len);
    else
        memmove(host_view(to) ?: to, from, len);
}
