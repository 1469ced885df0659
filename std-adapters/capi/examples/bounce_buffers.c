// A runtime that has its own libfabric endpoint takes its bounce buffers from pinlane, and sends a
// message to itself over loopback.
//
//   cc bounce_buffers.c $(pkg-config --cflags --libs pinlane libfabric)
#define _POSIX_C_SOURCE 200809L

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include <pinlane.h>
#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>

static void die(const char *what, const char *why) {
    fprintf(stderr, "%s: %s\n", what, why);
    exit(1);
}

static void check_fabric(const char *call, ssize_t code) {
    if (code < 0)
        die(call, fi_strerror((int)-code));
}

#define FABRIC(call) check_fabric(#call, (call))
#define PINLANE(call) ((call) < 0 ? die(#call, pinlane_last_error()) : (void)0)

// What the runtime had before it met pinlane.
struct nic {
    struct fi_info *info;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_av *av;
    struct fid_cq *cq;
    struct fid_ep *ep;
    fi_addr_t self;
};

static void open_nic(struct nic *nic) {
    struct fi_info *hints = fi_allocinfo();
    if (!hints)
        die("fi_allocinfo", "out of memory");
    hints->caps = FI_MSG;
    hints->ep_attr->type = FI_EP_RDM;
    hints->fabric_attr->prov_name = strdup("tcp;ofi_rxm");
    // pinlane obeys whichever of these the provider asks for.
    hints->domain_attr->mr_mode =
        FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT;
    FABRIC(fi_getinfo(FI_VERSION(1, 9), "127.0.0.1", NULL, FI_SOURCE, hints, &nic->info));
    fi_freeinfo(hints);

    struct fi_av_attr av_attr = {.type = FI_AV_TABLE};
    struct fi_cq_attr cq_attr = {.format = FI_CQ_FORMAT_MSG};
    FABRIC(fi_fabric(nic->info->fabric_attr, &nic->fabric, NULL));
    FABRIC(fi_domain(nic->fabric, nic->info, &nic->domain, NULL));
    FABRIC(fi_av_open(nic->domain, &av_attr, &nic->av, NULL));
    FABRIC(fi_cq_open(nic->domain, &cq_attr, &nic->cq, NULL));
    FABRIC(fi_endpoint(nic->domain, nic->info, &nic->ep, NULL));
    FABRIC(fi_ep_bind(nic->ep, &nic->av->fid, 0));
    FABRIC(fi_ep_bind(nic->ep, &nic->cq->fid, FI_TRANSMIT | FI_RECV));
    FABRIC(fi_enable(nic->ep));

    char name[FI_NAME_MAX];
    size_t length = sizeof name;
    FABRIC(fi_getname(&nic->ep->fid, name, &length));
    if (fi_av_insert(nic->av, name, 1, &nic->self, 0, NULL) != 1)
        die("fi_av_insert", "the address was refused");
}

static void close_nic(struct nic *nic) {
    FABRIC(fi_close(&nic->ep->fid));
    FABRIC(fi_close(&nic->cq->fid));
    FABRIC(fi_close(&nic->av->fid));
    FABRIC(fi_close(&nic->domain->fid));
    FABRIC(fi_close(&nic->fabric->fid));
    fi_freeinfo(nic->info);
}

// Each buffer is its own completion context, so a completion says which one to put back.
static int reap(struct nic *nic, pinlane_cache *cache, time_t deadline) {
    if (time(NULL) > deadline)
        die("fi_cq_read", "no completion in time");
    struct fi_cq_msg_entry completion;
    ssize_t count = fi_cq_read(nic->cq, &completion, 1);
    if (count == -FI_EAGAIN)
        return 0;
    check_fabric("fi_cq_read", count);

    pinlane_buffer *buffer = completion.op_context;
    if (completion.flags & FI_RECV)
        printf("received \"%.*s\"\n", (int)completion.len, (const char *)buffer->address);
    PINLANE(pinlane_cache_put(cache, buffer));
    return 1;
}

static void send_to_self(struct nic *nic, pinlane_cache *cache, const char *text) {
    pinlane_buffer *rx, *tx;
    PINLANE(pinlane_cache_take(cache, &rx));
    FABRIC(fi_recv(nic->ep, rx->address, rx->length, rx->descriptor, FI_ADDR_UNSPEC, rx));

    PINLANE(pinlane_cache_take(cache, &tx));
    size_t length = strlen(text);
    memcpy(tx->address, text, length);

    time_t deadline = time(NULL) + 120;
    int pending = 2;
    ssize_t code;
    do {
        code = fi_send(nic->ep, tx->address, length, tx->descriptor, nic->self, tx);
        pending -= reap(nic, cache, deadline);
    } while (code == -FI_EAGAIN);
    check_fabric("fi_send", code);
    while (pending > 0)
        pending -= reap(nic, cache, deadline);
}

int main(void) {
    struct nic nic;
    open_nic(&nic);

    pinlane_borrowed_options borrowed = {
        .struct_size = sizeof borrowed,
        .domain = nic.domain,
        .endpoint = nic.ep,
        .mr_mode = nic.info->domain_attr->mr_mode,
        .mr_key_size = nic.info->domain_attr->mr_key_size,
        .threading = nic.info->domain_attr->threading,
    };
    pinlane_domain *domain;
    PINLANE(pinlane_domain_create_borrowed(&borrowed, &domain));

    pinlane_memory_options memory = {
        .struct_size = sizeof memory,
        .domains = &domain,
        .domain_count = 1,
    };
    pinlane_pool_options options = {
        .struct_size = sizeof options,
        .name = "bounce",
        .entry_size = 8192,
        .initial = 16,
        .max_entries = 1024,
        .memory = &memory,
    };
    pinlane_pool *pool;
    pinlane_cache *cache;
    PINLANE(pinlane_pool_create(&options, &pool));
    PINLANE(pinlane_cache_create(pool, &cache));

    send_to_self(&nic, cache, "hello from a bounce buffer");

    // Each refuses while something still depends on it, so after the last the NIC is ours to close.
    PINLANE(pinlane_cache_destroy(cache));
    PINLANE(pinlane_pool_destroy(pool));
    PINLANE(pinlane_domain_destroy(domain));
    close_nic(&nic);
    return 0;
}
