/* Opening and closing address vectors, queues and endpoints. */
#include "double.h"

#include <sys/eventfd.h>
#include <unistd.h>

static int close_av(struct fid *fid) {
    struct av *av = (struct av *)fid;
    ENTER_OR_FAIL("fi_close(av)", av->domain);
    REQUIRE(is_open(av, "av"), "closed twice");
    REQUIRE(!av->object.users, "an endpoint is still bound");
    av->domain->object.users--;
    untrack(&av->object);
    return 0;
}

static int insert(struct fid_av *fid, const void *name, size_t count, fi_addr_t *out,
                  uint64_t flags, void *context) {
    struct av *av = (struct av *)fid;
    ENTER_OR_FAIL("fi_av_insert", av->domain);
    REQUIRE(is_open(av, "av") && count == 1 && !flags && !context, "closed, or wrong arguments");
    uint64_t words[NAME_LEN / 8];
    memcpy(words, name, NAME_LEN);
    if (words[0] != ~words[2]) { /* Not a name that fi_getname gave. */
        *out = FI_ADDR_NOTAVAIL;
        return 0;
    }
    for (size_t i = 0; i < av->count; i++)
        REQUIRE(av->peers[i] != words[0], "inserted twice");
    size_t place = 0;
    while (place < av->count && av->peers[place])
        place++;
    if (place == AV_CAPACITY)
        return -FI_ENOSPC;
    av->peers[place] = words[0];
    av->count += place == av->count;
    *out = place;
    return 1;
}

static int remove_peer(struct fid_av *fid, fi_addr_t *peer, size_t count, uint64_t flags) {
    struct av *av = (struct av *)fid;
    ENTER_OR_FAIL("fi_av_remove", av->domain);
    REQUIRE(is_open(av, "av") && count == 1 && !flags, "closed, or wrong arguments");
    REQUIRE(*peer < av->count && av->peers[*peer], "address %#lx is not in use", *peer);
    REQUIRE(!has_transmits(av, av->peers[*peer]), "a transfer to that peer is pending");
    av->peers[*peer] = 0;
    return 0;
}

int open_av(struct fid_domain *fid, struct fi_av_attr *attr, struct fid_av **out, void *context) {
    static struct fi_ops calls = {sizeof calls, .close = close_av};
    static struct fi_ops_av av_calls = {sizeof av_calls, .insert = insert, .remove = remove_peer};
    struct domain *domain = (struct domain *)fid;
    ENTER_OR_FAIL("fi_av_open", domain);
    REQUIRE(is_open(domain, "domain"), "the domain is closed");
    REQUIRE(attr->type == FI_AV_TABLE && !attr->flags && !attr->name, "wrong attributes");
    struct av *av = NEW(av);
    *av = (struct av){.fid = {{FI_CLASS_AV, context, &calls}, &av_calls}, .domain = domain};
    track(&av->object, "av", &av->fid.fid);
    domain->object.users++;
    *out = &av->fid;
    return 0;
}

static int close_cq(struct fid *fid) {
    struct cq *cq = (struct cq *)fid;
    ENTER_OR_FAIL("fi_close(cq)", cq->domain);
    REQUIRE(is_open(cq, "cq"), "closed twice");
    REQUIRE(!cq->ep, "an endpoint is still bound");
    if (cq->fd >= 0 && close(cq->fd))
        violation("somebody else closed the wait descriptor");
    cq->domain->object.users--;
    untrack(&cq->object);
    return 0;
}

static int control_cq(struct fid *fid, int command, void *argument) {
    struct cq *cq = (struct cq *)fid;
    ENTER_OR_FAIL("fi_control", cq->domain);
    REQUIRE(is_open(cq, "cq") && command == FI_GETWAIT && cq->fd >= 0, "no wait object to get");
    *(int *)argument = cq->fd;
    return 0;
}

int open_cq(struct fid_domain *fid, struct fi_cq_attr *attr, struct fid_cq **out, void *context) {
    static struct fi_ops calls = {sizeof calls, .close = close_cq, .control = control_cq};
    struct domain *domain = (struct domain *)fid;
    ENTER_OR_FAIL("fi_cq_open", domain);
    REQUIRE(is_open(domain, "domain"), "the domain is closed");
    REQUIRE(attr->format == FI_CQ_FORMAT_TAGGED && !attr->flags, "wrong attributes");
    if (domain->profile->traits & OWN_QUEUE_SIZES)
        hardware_events = attr->size = attr->size ?: 131072;
    REQUIRE(attr->size >= TX_DEPTH + RX_DEPTH, "%zu entries could overrun", attr->size);
    if (attr->wait_obj != FI_WAIT_NONE && !(attr->wait_obj == FI_WAIT_FD && domain->profile->wait_fd))
        return -FI_ENOSYS;
    struct cq *cq = NEW(cq);
    *cq = (struct cq){.fid = {{FI_CLASS_CQ, context, &calls}, &cq_calls}, .domain = domain,
                      .fd = attr->wait_obj == FI_WAIT_FD ? eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC) : -1};
    track(&cq->object, "cq", &cq->fid.fid);
    domain->object.users++;
    *out = &cq->fid;
    return 0;
}

int try_wait(struct fid_fabric *fabric, struct fid **fids, int count) {
    struct cq *cq = (struct cq *)*fids;
    ENTER_OR_FAIL("fi_trywait", cq->domain);
    REQUIRE(count == 1 && is_open(cq, "cq") && cq->fd >= 0, "not one queue with a wait object");
    REQUIRE(&cq->domain->fabric->fid == fabric, "the queue belongs to another fabric");
    eventfd_t signals;
    eventfd_read(cq->fd, &signals);
    if (cq->ep)
        make_progress(cq->ep);
    cq->armed = !cq->done.first;
    return cq->armed ? 0 : -FI_EAGAIN;
}

static int close_eq(struct fid *fid) {
    struct eq *eq = (struct eq *)fid;
    ENTER_OR_FAIL("fi_close(eq)", NULL);
    REQUIRE(is_open(eq, "eq"), "closed twice");
    REQUIRE(!eq->object.users, "an endpoint is still bound");
    eq->fabric->object.users--;
    untrack(&eq->object);
    return 0;
}

static ssize_t read_eq_error(struct fid_eq *fid, struct fi_eq_err_entry *entry, uint64_t flags) {
    struct eq *eq = (struct eq *)fid;
    ENTER_OR_FAIL("fi_eq_readerr", NULL);
    REQUIRE(is_open(eq, "eq") && !flags, "a closed queue, or flags");
    REQUIRE(!entry->err_data && !entry->err_data_size, "the entry was not zeroed");
    if (!eq->errors)
        return -FI_EAGAIN;
    eq->errors--;
    *entry = (struct fi_eq_err_entry){.err = FI_EINVAL, .prov_errno = 77};
    return sizeof *entry;
}

int open_eq(struct fid_fabric *fid, struct fi_eq_attr *attr, struct fid_eq **out, void *context) {
    static struct fi_ops calls = {sizeof calls, .close = close_eq};
    static struct fi_ops_eq eq_calls = {sizeof eq_calls, .readerr = read_eq_error};
    struct fabric *fabric = (struct fabric *)fid;
    ENTER_OR_FAIL("fi_eq_open", NULL);
    REQUIRE(is_open(fabric, "fabric"), "the fabric is closed");
    REQUIRE(!attr->flags && attr->wait_obj == FI_WAIT_NONE, "wrong attributes");
    struct eq *eq = NEW(eq);
    *eq = (struct eq){.fid = {{FI_CLASS_EQ, context, &calls}, &eq_calls}, .fabric = fabric};
    track(&eq->object, "eq", &eq->fid.fid);
    fabric->object.users++;
    *out = &eq->fid;
    return 0;
}

static int close_ep(struct fid *fid) {
    struct ep *ep = (struct ep *)fid;
    ENTER_OR_FAIL("fi_close(ep)", ep->domain);
    REQUIRE(is_open(ep, "ep"), "closed twice");
    REQUIRE(!ep->object.users, "%d regions are still bound", ep->object.users);
    drop_operations(ep);
    if (ep->av)
        ep->av->object.users--;
    if (ep->eq)
        ep->eq->object.users--;
    if (ep->cq)
        ep->cq->ep = NULL;
    ep->domain->object.users--;
    untrack(&ep->object);
    return 0;
}

static int bind_ep(struct fid *fid, struct fid *to, uint64_t flags) {
    struct ep *ep = (struct ep *)fid;
    ENTER_OR_FAIL("fi_ep_bind", ep->domain);
    REQUIRE(is_open(ep, "ep") && !ep->enabled, "closed, or enabled already");
    if (is_open(to, "av")) {
        REQUIRE(!ep->av && !flags, "a second address vector, or flags");
        ep->av = (struct av *)to;
        ep->av->object.users++;
    } else if (is_open(to, "eq")) {
        if (!(ep->domain->profile->traits & EVENT_QUEUE))
            return -FI_ENOSYS;
        REQUIRE(!ep->eq && !flags, "a second event queue, or flags");
        ep->eq = (struct eq *)to;
        ep->eq->object.users++;
    } else {
        REQUIRE(is_open(to, "cq") && !ep->cq, "neither an address vector nor a first queue");
        REQUIRE(flags == (FI_TRANSMIT | FI_RECV), "flags %#lx", flags);
        ep->cq = (struct cq *)to;
        ep->cq->ep = ep;
    }
    return 0;
}

static int control_ep(struct fid *fid, int command, void *argument) {
    struct ep *ep = (struct ep *)fid;
    ENTER_OR_FAIL("fi_enable", ep->domain);
    REQUIRE(command == FI_ENABLE && !argument, "command %d", command);
    REQUIRE(is_open(ep, "ep") && ep->av && ep->cq && !ep->enabled, "closed, unbound or enabled");
    ep->enabled = true;
    return 0;
}

static int get_name(struct fid *fid, void *name, size_t *len) {
    struct ep *ep = (struct ep *)fid;
    ENTER_OR_FAIL("fi_getname", ep->domain);
    REQUIRE(is_open(ep, "ep") && ep->enabled, "only an enabled endpoint has a name");
    size_t room = *len;
    *len = NAME_LEN;
    if (room < NAME_LEN)
        return -FI_ETOOSMALL;
    memcpy(name, (uint64_t[]){ep->id, 0, ~ep->id}, NAME_LEN);
    return 0;
}

int open_ep(struct fid_domain *fid, struct fi_info *info, struct fid_ep **out, void *context) {
    static struct fi_ops calls = {sizeof calls, .close = close_ep, .bind = bind_ep,
                                  .control = control_ep};
    static struct fi_ops_cm cm_calls = {sizeof cm_calls, .getname = get_name};
    static uint64_t next_id = 1;
    struct domain *domain = (struct domain *)fid;
    ENTER_OR_FAIL("fi_endpoint", domain);
    REQUIRE(is_open(domain, "domain") && is_open(info, "info"), "closed domain or freed info");
    struct ep *ep = NEW(ep);
    *ep = (struct ep){.fid = {.fid = {FI_CLASS_EP, context, &calls}, .ops = &ep_calls, .cm = &cm_calls,
                              .rma = info->caps & FI_RMA ? &rma_calls : NULL,
                              .tagged = info->caps & FI_TAGGED ? &tagged_calls : NULL},
                      .domain = domain, .id = next_id++,
                      .inner_shm = domain->profile->traits & INNER_SHM};
    track(&ep->object, "ep", &ep->fid.fid);
    domain->object.users++;
    *out = &ep->fid;
    return 0;
}
