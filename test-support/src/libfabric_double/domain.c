/* The exported functions, the fabric, the domain and registration. */
#include "double.h"

#include <fcntl.h>
#include <unistd.h>

#define BASIC (FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY)
#define CXI (FI_MR_ENDPOINT | FI_MR_ALLOCATED)
#define TAGS_64 0xaaaaaaaaaaaaaaaaULL
#define TAGS_48 0x0000aaaaaaaaaaaaULL

#define EFA_TRAITS (EVENT_QUEUE | INNER_SHM | RDMA_SINCE_1_18 | WIDE_GPU_KEYS | REPEATS_ERRORS)
#define PLAIN_ERRORS {FI_EACCES, 77}, {FI_ENOTCONN, 77}

static const struct profile profiles[] = {
    /* name, mr_mode, mode, key bytes, message, inject, tags, hmem, wait fd, cancel,
     * traits, bad key, lost peer */
    {"verbs", BASIC | FI_MR_LOCAL, FI_CONTEXT, 4, 1 << 30, 192, TAGS_64, true, true, true,
     GATHERS, {FI_EIO, 10}, {FI_EIO, 12}},
    {"efa", BASIC | FI_MR_LOCAL, 0, 4, SIZE_MAX, 4096, TAGS_64 >> 1, true, false, true,
     EFA_TRAITS | GATHERS, {FI_EINVAL, 7}, {FI_EHOSTUNREACH, 15}},
    /* The real one has no tagged messages: this is efa with its limits. */
    {"efa-direct", BASIC | FI_MR_LOCAL, FI_CONTEXT2, 4, 8192, 0, TAGS_64, true, false, false,
     0, PLAIN_ERRORS},
    {"cxi", CXI, 0, 4, UINT32_MAX, 192, TAGS_48, true, true, true,
     OWN_QUEUE_SIZES, {FI_EIO, 18}, {FI_EHOSTUNREACH, 2}},
    {"cxi-prov-key", CXI | FI_MR_PROV_KEY, 0, 8, UINT32_MAX, 192, TAGS_48, true, true, true,
     0, PLAIN_ERRORS},
    {"psm3", 0, FI_CONTEXT, 8, UINT32_MAX, 64, TAGS_64, false, true, true,
     SILENT_FD, PLAIN_ERRORS},
    {"one-byte-keys", 0, 0, 1, SIZE_MAX, 64, TAGS_48 >> 15, false, true, true,
     0, PLAIN_ERRORS},
};

static const struct profile *profile_named(const char *name) {
    for (size_t i = 0; name && i < sizeof profiles / sizeof *profiles; i++)
        if (!strcmp(profiles[i].name, name))
            return &profiles[i];
    return NULL;
}

uint32_t fi_version(void) { return library_version; }

struct info {
    struct fi_info info;
    struct object object;
    struct fi_tx_attr tx;
    struct fi_rx_attr rx;
    struct fi_ep_attr ep;
    struct fi_domain_attr domain;
    struct fi_fabric_attr fabric;
};

static struct fi_info *new_info(void) {
    struct info *all = NEW(info);
    all->info = (struct fi_info){.tx_attr = &all->tx, .rx_attr = &all->rx, .ep_attr = &all->ep,
                                 .domain_attr = &all->domain, .fabric_attr = &all->fabric};
    track(&all->object, "info", (struct fid *)all);
    return &all->info;
}

struct fi_info *fi_dupinfo(const struct fi_info *info) {
    ENTER("fi_dupinfo", NULL);
    if (info)
        violation("the double only allocates empty hints");
    return call.injected ? NULL : new_info();
}

void fi_freeinfo(struct fi_info *info) {
    ENTER("fi_freeinfo", NULL);
    for (; info; info = info->next) {
        if (!is_open(info, "info")) {
            violation("freed twice, or not from this library");
            return;
        }
        /* As the real one does, so these must have come from malloc. */
        free(info->domain_attr->name);
        free(info->fabric_attr->name);
        free(info->fabric_attr->prov_name);
        untrack(&((struct info *)info)->object);
    }
}

static bool suits(const struct profile *profile, const struct fi_info *hints, uint32_t version) {
    bool hmem = profile->hmem && (version >= FI_VERSION(1, 18) || !(profile->traits & RDMA_SINCE_1_18));
    const char *provider = hints->fabric_attr->prov_name, *domain = hints->domain_attr->name;
    int threading = hints->domain_attr->threading;
    int mr_mode = profile->mr_mode | (hints->caps & FI_HMEM ? FI_MR_HMEM : 0);
    return (!provider || !strcmp(provider, profile->name)) &&
           (!domain || !strcmp(domain, "nic0")) && !(mr_mode & ~hints->domain_attr->mr_mode) &&
           !(profile->mode & ~hints->mode) && (hmem || !(hints->caps & FI_HMEM)) &&
           (threading != FI_THREAD_SAFE || strongest_threading == FI_THREAD_SAFE);
}

static struct fi_info *describe(const struct profile *profile, const struct fi_info *hints) {
    struct fi_info *info = new_info();
    info->caps = hints->caps;
    info->mode = profile->mode;
    info->addr_format = FI_ADDR_EFA;
    *info->tx_attr = (struct fi_tx_attr){.inject_size = profile->inject_size, .size = TX_DEPTH};
    info->tx_attr->iov_limit = profile->traits & GATHERS ? MOST_IOVS : 1;
    info->tx_attr->rma_iov_limit = 1;
    info->rx_attr->size = RX_DEPTH;
    *info->ep_attr = (struct fi_ep_attr){.type = FI_EP_RDM, .max_msg_size = profile->max_msg_size,
                                         .mem_tag_format = profile->tag_format};
    *info->domain_attr = (struct fi_domain_attr){
        .name = strdup("nic0"), .threading = strongest_threading, .mr_key_size = profile->key_size,
        .mr_mode = profile->mr_mode | (hints->caps & FI_HMEM ? FI_MR_HMEM : 0),
        .data_progress = FI_PROGRESS_MANUAL};
    if (!strcmp(profile->name, "efa")) {
        static struct fi_bus_attr bus = {FI_BUS_PCI, {.pci = {0xd0b, 0x3b, 0x1f, 7}}};
        static struct fi_link_attr link = {.speed = 100000000000};
        static struct fid_nic nic = {.bus_attr = &bus, .link_attr = &link};
        info->nic = &nic;
    }
    info->fabric_attr->name = strdup("double");
    info->fabric_attr->prov_name = strdup(profile->name);
    return info;
}

int fi_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags,
               const struct fi_info *hints, struct fi_info **list) {
    ENTER_OR_FAIL("fi_getinfo", NULL);
    REQUIRE(version >= FI_VERSION(1, 5) && version <= fi_version(), "version %x", version);
    REQUIRE(!node && !service && !flags, "these providers have no IP address to bind");
    REQUIRE(is_open(hints, "info"), "hints must come from fi_dupinfo");
    REQUIRE(hints->ep_attr->type == FI_EP_RDM, "endpoint type %d", hints->ep_attr->type);
    struct fi_info **end = list;
    for (size_t i = 0; i < sizeof profiles / sizeof *profiles; i++)
        if (suits(&profiles[i], hints, version)) {
            *end = describe(&profiles[i], hints);
            end = &(*end)->next;
        }
    *end = NULL;
    return *list ? 0 : -FI_ENODATA;
}

static int close_mr(struct fid *fid) {
    struct mr *mr = (struct mr *)fid;
    ENTER_OR_FAIL("fi_close(mr)", mr->domain);
    REQUIRE(is_open(mr, "mr"), "closed twice");
    REQUIRE(!mr->object.users, "%d operations still use the region", mr->object.users);
    if (mr->ep)
        mr->ep->object.users--;
    mr->domain->object.users--;
    untrack(&mr->object);
    return 0;
}

static int bind_mr(struct fid *fid, struct fid *to, uint64_t flags) {
    struct mr *mr = (struct mr *)fid;
    struct ep *ep = (struct ep *)to;
    ENTER_OR_FAIL("fi_mr_bind", mr->domain);
    REQUIRE(mr->domain->mr_mode & FI_MR_ENDPOINT, "the domain lacks FI_MR_ENDPOINT");
    REQUIRE(is_open(mr, "mr") && !mr->ep && !flags, "closed, bound already, or flags");
    REQUIRE(is_open(ep, "ep") && ep->domain == mr->domain, "not an endpoint of this domain");
    REQUIRE(ep->enabled, "the endpoint must be enabled first");
    mr->ep = ep;
    ep->object.users++;
    return 0;
}

static void enable(struct mr *mr) {
    bool remote = mr->access & (FI_REMOTE_READ | FI_REMOTE_WRITE);
    mr->enabled = true;
    /* cxi has no key for a region that peers cannot reach. */
    mr->fid.key = remote || !mr->ep ? mr->key : FI_KEY_NOTAVAIL;
}

static int control_mr(struct fid *fid, int command, void *argument) {
    struct mr *mr = (struct mr *)fid;
    ENTER_OR_FAIL("fi_mr_enable", mr->domain);
    REQUIRE(command == FI_ENABLE && !argument, "command %d", command);
    REQUIRE(is_open(mr, "mr") && mr->ep && !mr->enabled, "closed, unbound or enabled already");
    enable(mr);
    return 0;
}

/* As libfabric 1.20 has them; the headers here may be older. */
#define DMABUF_FLAG (1ULL << 40)
struct dmabuf {
    int fd;
    uint64_t offset;
    size_t len;
    char *base_addr;
};

/* A pretend dma-buf is a file of its length, which begins with the address of its first byte. */
static int check_dmabuf(const struct domain *domain, const struct dmabuf *dmabuf) {
    char *base;
    REQUIRE(library_version >= FI_VERSION(1, 20) && domain->hmem, "a dma-buf needs 1.20 and FI_HMEM");
    REQUIRE(pread(dmabuf->fd, &base, sizeof base, 0) == sizeof base, "the dma-buf is not open");
    REQUIRE(fcntl(dmabuf->fd, F_GETFD) & FD_CLOEXEC, "the dma-buf would survive an exec");
    REQUIRE(base == dmabuf->base_addr, "the dma-buf starts at %p, not %p", base, dmabuf->base_addr);
    REQUIRE(dmabuf->offset + dmabuf->len <= (uint64_t)lseek(dmabuf->fd, 0, SEEK_END),
            "the range ends beyond the dma-buf");
    return 0;
}

static int register_mr(struct fid *fid, const struct fi_mr_attr *attr, uint64_t flags,
                       struct fid_mr **out) {
    static struct fi_ops calls = {sizeof calls, .close = close_mr, .bind = bind_mr,
                                  .control = control_mr};
    static uint64_t next_key = 0x5000;
    const uint64_t rights = FI_SEND | FI_RECV | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
    struct domain *domain = (struct domain *)fid;
    ENTER_OR_FAIL(flags & DMABUF_FLAG ? "fi_mr_regattr(dmabuf)" : "fi_mr_regattr", domain);
    REQUIRE(is_open(domain, "domain"), "the domain is closed");
    struct iovec range = *attr->mr_iov;
    if (flags & DMABUF_FLAG) {
        const struct dmabuf *dmabuf = (const void *)attr->mr_iov;
        int refusal = check_dmabuf(domain, dmabuf);
        if (refusal)
            return refusal;
        range = (struct iovec){dmabuf->base_addr + dmabuf->offset, dmabuf->len};
    }
    REQUIRE(attr->iov_count == 1 && range.iov_len, "one range that is not empty, please");
    REQUIRE(!attr->offset && !(flags & ~(DMABUF_FLAG | FI_HMEM_DEVICE_ONLY)) && !attr->auth_key_size,
            "offset, flags or auth_key");
    REQUIRE(attr->access && !(attr->access & ~rights), "access %#lx", attr->access);
    /* 2.6 reads up to byte 112, whatever the caller was compiled against. */
    for (size_t i = offsetof(struct fi_mr_attr, device) + 8; i < 112; i++)
        REQUIRE(!((const char *)attr)[i], "byte %zu of the attributes is not zero", i);
    int refusal = check_device_registration(domain, range.iov_base, attr, flags);
    if (refusal)
        return refusal;

    uint64_t key = attr->requested_key;
    size_t key_size = domain->profile->key_size;
    if (domain->mr_mode & FI_MR_PROV_KEY) {
        key = next_key++ | 1ULL << (8 * key_size - 2);
        if (domain->profile->traits & WIDE_GPU_KEYS && attr->iface != FI_HMEM_SYSTEM)
            key |= 1ULL << 32;
    } else {
        REQUIRE(key_size == 8 || !(key >> 8 * key_size), "key %lu is too wide", key);
        REQUIRE(!(domain->mr_mode & FI_MR_ENDPOINT) || key >= 100, "cxi's keys 0-99 are special");
        for (struct object *object = objects; object; object = object->next) {
            struct mr *other = (struct mr *)object->fid;
            if (!strcmp(object->kind, "mr") && other->domain == domain && other->key == key)
                return -FI_ENOKEY;
        }
    }

    struct mr *mr = NEW(mr);
    *mr = (struct mr){.fid = {{FI_CLASS_MR, attr->context, &calls}, mr, FI_KEY_NOTAVAIL},
                      .domain = domain, .base = range.iov_base,
                      .len = range.iov_len, .access = attr->access, .key = key};
    if (!(domain->mr_mode & FI_MR_ENDPOINT))
        enable(mr);
    track(&mr->object, "mr", &mr->fid.fid);
    domain->object.users++;
    *out = &mr->fid;
    return 0;
}

static int close_domain(struct fid *fid) {
    struct domain *domain = (struct domain *)fid;
    ENTER_OR_FAIL("fi_close(domain)", domain);
    REQUIRE(is_open(domain, "domain"), "closed twice");
    REQUIRE(!domain->object.users, "%d objects are still open", domain->object.users);
    domain->fabric->object.users--;
    untrack(&domain->object);
    return 0;
}

static int open_domain(struct fid_fabric *fid, struct fi_info *info, struct fid_domain **out,
                       void *context) {
    static struct fi_ops calls = {sizeof calls, .close = close_domain};
    static struct fi_ops_domain opens = {sizeof opens, .av_open = open_av, .cq_open = open_cq,
                                         .endpoint = open_ep};
    static struct fi_ops_mr registration = {sizeof registration, .regattr = register_mr};
    struct fabric *fabric = (struct fabric *)fid;
    ENTER_OR_FAIL("fi_domain", NULL);
    REQUIRE(is_open(fabric, "fabric") && is_open(info, "info"), "closed fabric or freed info");
    struct domain *domain = NEW(domain);
    *domain = (struct domain){.fid = {{FI_CLASS_DOMAIN, context, &calls}, &opens, &registration},
                              .fabric = fabric, .profile = fabric->profile,
                              .mr_mode = info->domain_attr->mr_mode, .hmem = info->caps & FI_HMEM,
                              .serialised = info->domain_attr->threading != FI_THREAD_SAFE};
    track(&domain->object, "domain", &domain->fid.fid);
    fabric->object.users++;
    *out = &domain->fid;
    return 0;
}

static int close_fabric(struct fid *fid) {
    struct fabric *fabric = (struct fabric *)fid;
    ENTER_OR_FAIL("fi_close(fabric)", NULL);
    REQUIRE(is_open(fabric, "fabric"), "closed twice");
    REQUIRE(!fabric->object.users, "a domain is still open");
    untrack(&fabric->object);
    return 0;
}

int fi_fabric(struct fi_fabric_attr *attr, struct fid_fabric **out, void *context) {
    static struct fi_ops calls = {sizeof calls, .close = close_fabric};
    static struct fi_ops_fabric opens = {sizeof opens, .domain = open_domain, .eq_open = open_eq,
                                         .trywait = try_wait};
    ENTER_OR_FAIL("fi_fabric", NULL);
    REQUIRE(profile_named(attr->prov_name), "attributes must come from fi_getinfo");
    struct fabric *fabric = NEW(fabric);
    *fabric = (struct fabric){.fid = {{FI_CLASS_FABRIC, context, &calls}, &opens, 0},
                              .profile = profile_named(attr->prov_name)};
    track(&fabric->object, "fabric", &fabric->fid.fid);
    *out = &fabric->fid;
    return 0;
}
