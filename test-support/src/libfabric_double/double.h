/* A strict double of libfabric, for the modes that no software provider uses.
 *
 * Endpoints of one loaded copy talk to each other. Nothing moves until the target reads its
 * completion queue, and buffers are read as late as the contract allows. Whatever a real provider
 * would punish with corruption is recorded as a violation, which fails the test. */
#pragma once
#define _GNU_SOURCE
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>

/* What one real provider does that the others do not. */
enum trait {
    EVENT_QUEUE = 1 << 0,     /* It reports a peer's bad key there, and aborts without one. */
    INNER_SHM = 1 << 1,       /* It reaches its own host through shm, unless told not to. */
    RDMA_SINCE_1_18 = 1 << 2, /* Asked for an older API, it has no FI_HMEM. */
    WIDE_GPU_KEYS = 1 << 3,   /* Keys of device memory are wider than it says. */
    REPEATS_ERRORS = 1 << 4,  /* Up to 2.3, one error entry for each failed packet. */
    OWN_QUEUE_SIZES = 1 << 5, /* It sizes hardware queues from the completion queue. */
    SILENT_FD = 1 << 6,       /* Traffic does not signal its descriptor. */
    GATHERS = 1 << 7,         /* A read or write can have several local ranges, but one remote. */
};

/* An error entry's `err` and `prov_errno`. */
struct error {
    int code, device_code;
};

/* How one provider behaves. */
struct profile {
    const char *name;
    int mr_mode;   /* The bits that it insists on. */
    uint64_t mode; /* FI_CONTEXT, FI_CONTEXT2 or 0. */
    size_t key_size, max_msg_size, inject_size;
    uint64_t tag_format;
    bool hmem, wait_fd, cancel;
    int traits;
    struct error bad_key, lost_peer;
};

/* Every open object is on one list, so that stale handles and leaks can be told. */
struct object {
    struct object *next;
    const char *kind;
    struct fid *fid;
    int users; /* Objects and operations that need this one to stay open. */
};

struct fabric {
    struct fid_fabric fid;
    struct object object;
    const struct profile *profile;
};

struct eq {
    struct fid_eq fid;
    struct object object;
    struct fabric *fabric;
    int errors;
};

struct domain {
    struct fid_domain fid;
    struct object object;
    struct fabric *fabric;
    const struct profile *profile;
    int mr_mode;
    bool serialised, hmem;
    int callers;
    int gpus; /* A bit for each ordinal whose memory it has registered. */
};

struct mr {
    struct fid_mr fid;
    struct object object;
    struct domain *domain;
    struct ep *ep;
    char *base;
    size_t len;
    uint64_t access, key;
    bool enabled;
};

enum { AV_CAPACITY = 64, NAME_LEN = 24, TX_DEPTH = 16, RX_DEPTH = 64, EAGER_LEN = 4096 };
enum { MOST_IOVS = 4 };

struct av {
    struct fid_av fid;
    struct object object;
    struct domain *domain;
    uint64_t peers[AV_CAPACITY]; /* 0 where one was removed. */
    size_t count;
};

struct op;
struct queue {
    struct op *first;
};

struct cq {
    struct fid_cq fid;
    struct object object;
    struct domain *domain;
    struct ep *ep;
    struct queue done;
    int fd; /* -1 without a wait object. */
    bool armed; /* Like a NIC, it signals only after a successful fi_trywait. */
};

struct ep {
    struct fid_ep fid;
    struct object object;
    struct domain *domain;
    struct av *av;
    struct cq *cq;
    struct eq *eq;
    uint64_t id;
    bool enabled, inner_shm;
    struct queue inbox, receives;
    struct queue repeats; /* Error entries that will come again. */
    int transmitting, receiving;
};

/* checks.c */
extern struct object *objects;
extern bool stalled, overruns_forbidden;
extern int strongest_threading, next_completion_error;
extern uint32_t library_version;
extern size_t hardware_events;

struct call {
    struct domain *domain;
    int injected;
};
struct call enter(const char *name, struct domain *domain);
void leave(struct call *call);
int violation(const char *format, ...) __attribute__((format(printf, 1, 2)));
void track(struct object *object, const char *kind, struct fid *fid);
void untrack(struct object *object);
bool is_open(const void *fid, const char *kind);
char *host_view(const void *address); /* Where device bytes really are; null for host memory. */

/* Starts a foreign call: takes the double's lock until the function returns, and fails if asked. */
#define ENTER(name, domain) \
    struct call call __attribute__((cleanup(leave))) = enter(name, domain)
#define ENTER_OR_FAIL(name, domain) \
    ENTER(name, domain);            \
    if (call.injected)              \
    return -call.injected
#define REQUIRE(condition, ...) \
    if (!(condition))           \
    return violation(__VA_ARGS__)

/* Objects are never freed, so that a call on a closed one is a violation and not a crash. */
#define NEW(type) ((struct type *)calloc(1, sizeof(struct type)))

/* gpu.c */
char *gpu_view(const void *address);
int check_context(const void *address);
int check_polling_context(const struct mr *mr);
int check_device_registration(struct domain *, const void *address, const struct fi_mr_attr *, uint64_t flags);
void write_remotely(char *to, const void *from, size_t len);

/* endpoint.c */
int open_av(struct fid_domain *, struct fi_av_attr *, struct fid_av **, void *);
int open_cq(struct fid_domain *, struct fi_cq_attr *, struct fid_cq **, void *);
int open_eq(struct fid_fabric *, struct fi_eq_attr *, struct fid_eq **, void *);
int open_ep(struct fid_domain *, struct fi_info *, struct fid_ep **, void *);
int try_wait(struct fid_fabric *, struct fid **, int);

/* transfers.c */
extern struct fi_ops_cq cq_calls;
extern struct fi_ops_ep ep_calls;
extern struct fi_ops_rma rma_calls;
extern struct fi_ops_tagged tagged_calls;
void make_progress(struct ep *ep);
bool has_transmits(const struct av *from, uint64_t to);
void drop_operations(struct ep *ep);
int repeat_errors(void);
