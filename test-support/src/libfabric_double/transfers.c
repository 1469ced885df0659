/* Posting, moving and completing sends, receives, reads and writes. */
#include "double.h"

#include <sys/eventfd.h>

enum { SCRIBBLE = 0xc7 };

struct op {
    struct op *next;
    struct ep *owner; /* Null once the sender has nothing more to hear about it. */
    uint64_t kind;    /* FI_SEND, FI_RECV, FI_READ or FI_WRITE. */
    char *bytes;
    char *posted; /* The buffer as it was given, where `bytes` is the host's view of it. */
    size_t len, overflow;
    bool injected, copied;
    struct mr *mr;
    void *context;
    uint64_t tag, ignore, address, key;
    struct error error;
    struct iovec ranges[MOST_IOVS]; /* A read or write that has any: its `len` local bytes. */
    size_t range_count;
};

static void push(struct queue *queue, struct op *op) {
    struct op **link = &queue->first;
    while (*link)
        link = &(*link)->next;
    op->next = NULL;
    *link = op;
}

static struct op *unlink_op(struct op **link) {
    struct op *op = *link;
    *link = op->next;
    return op;
}

static void signal_cq(struct cq *cq) {
    if (cq->armed && !(cq->domain->profile->traits & SILENT_FD))
        eventfd_write(cq->fd, 1);
    cq->armed = false;
}

static size_t scratch_len(const struct ep *ep) {
    uint64_t mode = ep->domain->profile->mode;
    return mode & FI_CONTEXT2 ? sizeof(struct fi_context2) : mode ? sizeof(struct fi_context) : 0;
}

/* Ends an operation's hold on its queue entry, region and context. */
static void release(struct op *op) {
    if (op->owner) {
        --*(op->kind == FI_RECV ? &op->owner->receiving : &op->owner->transmitting);
        for (size_t i = 0; op->context && i < scratch_len(op->owner); i++)
            if (((unsigned char *)op->context)[i] != SCRIBBLE) {
                violation("the context was touched or freed while it was the provider's");
                break;
            }
        if (op->context)
            memset(op->context, 0, scratch_len(op->owner));
    }
    if (op->mr)
        op->mr->object.users--;
    if (op->copied)
        free(op->bytes);
    free(op);
}

static void end(struct op *op, struct error error) {
    if (!op->owner || (op->injected && !error.code)) {
        release(op);
        return;
    }
    op->error = error;
    push(&op->owner->cq->done, op);
    signal_cq(op->owner->cq);
}

static void complete(struct op *op, int code) { end(op, (struct error){code, 77}); }

static char *copy_of(const char *bytes, size_t len) {
    return len ? memcpy(malloc(len), bytes, len) : NULL;
}

static int access_target(struct ep *target, struct op *op) {
    uint64_t right = op->kind == FI_READ ? FI_REMOTE_READ : FI_REMOTE_WRITE;
    for (struct object *object = objects; object; object = object->next) {
        struct mr *mr = (struct mr *)object->fid;
        if (strcmp(object->kind, "mr") || mr->domain != target->domain || mr->key != op->key)
            continue;
        uint64_t start = target->domain->mr_mode & FI_MR_VIRT_ADDR ? (uintptr_t)mr->base : 0;
        uint64_t offset = op->address - start;
        if (!mr->enabled || !(mr->access & right) || offset > mr->len || op->len > mr->len - offset) {
            violation("%zu bytes at %#lx break the region's bounds or rights", op->len, op->address);
            return FI_EACCES;
        }
        if (check_polling_context(mr))
            return FI_EIO;
        char *remote = mr->base + offset;
        struct iovec whole = {op->bytes, op->len}, *range = op->range_count ? op->ranges : &whole;
        for (char *end = remote + op->len; remote < end; remote += range++->iov_len) {
            char *local = host_view(range->iov_base) ?: range->iov_base;
            if (op->kind == FI_READ)
                memmove(local, host_view(remote) ?: remote, range->iov_len);
            else
                write_remotely(remote, local, range->iov_len);
        }
        return 0;
    }
    return FI_EACCES; /* A key that was revoked is the peer's doing, not a misuse. */
}

static void refuse_key(struct ep *target, struct op *op) {
    if (target->eq)
        target->eq->errors++;
    else if (target->domain->profile->traits & EVENT_QUEUE)
        violation("with no event queue to report a bad key on, the target aborts");
    end(op, target->domain->profile->bad_key);
}

static bool deliver(struct ep *target, struct op *send) {
    struct op **link = &target->receives.first;
    while (*link && ((*link)->tag ^ send->tag) & ~(*link)->ignore)
        link = &(*link)->next;
    if (!*link)
        return false;
    struct op *receive = unlink_op(link);
    check_polling_context(receive->mr);
    receive->tag = send->tag;
    if (send->len > receive->len)
        receive->overflow = send->len - receive->len;
    if (receive->overflow && send->len > EAGER_LEN && target->inner_shm)
        violation("shm copies for ever when a long message does not fit");
    receive->len = send->len - receive->overflow;
    if (receive->len)
        write_remotely(receive->posted, send->bytes, receive->len);
    complete(receive, receive->overflow ? FI_ETRUNC : 0);
    return true;
}

void make_progress(struct ep *ep) {
    for (struct op **link = &ep->inbox.first; *link && !stalled;) {
        struct op *op = *link;
        if (next_completion_error && op->owner) {
            complete(unlink_op(link), next_completion_error);
            next_completion_error = 0;
        } else if (op->kind != FI_SEND) {
            if (access_target(ep, op))
                refuse_key(ep, unlink_op(link));
            else
                complete(unlink_op(link), 0);
        } else if (deliver(ep, op)) {
            complete(unlink_op(link), 0);
        } else if (op->owner && op->len <= EAGER_LEN) {
            /* A short early message is kept here; a long one holds its sender up. */
            struct op *kept = NEW(op);
            *kept = (struct op){.next = op->next, .kind = FI_SEND, .len = op->len, .tag = op->tag,
                                .bytes = copy_of(op->bytes, op->len), .copied = true};
            *link = kept;
            complete(op, 0);
        } else {
            link = &op->next;
        }
    }
}

bool has_transmits(const struct av *from, uint64_t to) {
    for (struct object *object = objects; object; object = object->next) {
        struct ep *target = (struct ep *)object->fid;
        if (strcmp(object->kind, "ep") || target->id != to)
            continue;
        for (struct op *op = target->inbox.first; op; op = op->next)
            if (op->owner && op->owner->av == from && !op->injected)
                return true;
    }
    return false;
}

void drop_operations(struct ep *ep) {
    while (ep->inbox.first)
        end(unlink_op(&ep->inbox.first), ep->domain->profile->lost_peer);
    while (ep->repeats.first)
        release(unlink_op(&ep->repeats.first));
    while (ep->receives.first)
        release(unlink_op(&ep->receives.first));
    while (ep->cq && ep->cq->done.first)
        release(unlink_op(&ep->cq->done.first));
    for (struct object *object = objects; object; object = object->next) {
        if (strcmp(object->kind, "ep"))
            continue;
        for (struct op **link = &((struct ep *)object->fid)->inbox.first; *link;)
            if ((*link)->owner == ep)
                release(unlink_op(link));
            else
                link = &(*link)->next;
    }
}

static int check_buffer(struct ep *ep, const struct op *op) {
    bool on_device = op->len && host_view(op->bytes);
    struct mr *mr = op->mr;
    if (on_device && check_context(op->bytes))
        return -FI_EINVAL;
    if (op->injected) {
        REQUIRE(op->len <= ep->domain->profile->inject_size, "%zu bytes are too many", op->len);
        REQUIRE(!on_device, "device memory cannot be injected");
    } else if (!mr) {
        REQUIRE(!op->len || !(on_device || ep->domain->mr_mode & FI_MR_LOCAL), "no descriptor");
    } else {
        REQUIRE(is_open(mr, "mr") && mr->domain == ep->domain, "a stale or foreign descriptor");
        REQUIRE(mr->enabled && (!mr->ep || mr->ep == ep), "the region is not enabled here");
        REQUIRE(mr->access & op->kind, "the region lacks access %#lx", op->kind);
        size_t offset = (uintptr_t)op->bytes - (uintptr_t)mr->base;
        REQUIRE(offset <= mr->len && op->len <= mr->len - offset, "the buffer is outside the region");
    }
    return 0;
}

static ssize_t post(const char *name, struct fid_ep *fid, fi_addr_t peer, struct op wanted) {
    struct ep *ep = (struct ep *)fid;
    const struct profile *profile = ep->domain->profile;
    bool receive = wanted.kind == FI_RECV;
    ENTER_OR_FAIL(name, ep->domain);
    REQUIRE(is_open(ep, "ep") && ep->enabled, "the endpoint is closed or not enabled");
    REQUIRE(wanted.len <= profile->max_msg_size, "%zu bytes are over max_msg_size", wanted.len);
    uint64_t tag_bits = wanted.tag | wanted.ignore;
    REQUIRE(!tag_bits || __builtin_clzll(tag_bits) >= __builtin_clzll(profile->tag_format),
            "tag %#lx is wider than mem_tag_format", tag_bits);
    REQUIRE(receive ? peer == FI_ADDR_UNSPEC : peer < ep->av->count && ep->av->peers[peer],
            "address %#lx", peer);
    REQUIRE(wanted.range_count <= (profile->traits & GATHERS ? MOST_IOVS : 1), "over iov_limit");
    for (size_t i = 0; i < (wanted.range_count ?: 1); i++) {
        struct op part = wanted;
        if (wanted.range_count)
            part.bytes = wanted.ranges[i].iov_base, part.len = wanted.ranges[i].iov_len;
        if (check_buffer(ep, &part))
            return -FI_EINVAL;
    }
    if (!wanted.injected && scratch_len(ep)) {
        REQUIRE(wanted.context && (uintptr_t)wanted.context % sizeof(void *) == 0, "no context");
        REQUIRE(*(unsigned char *)wanted.context != SCRIBBLE, "the context is still in use");
    }
    if (receive ? ep->receiving == RX_DEPTH : ep->transmitting == TX_DEPTH) {
        if (overruns_forbidden)
            violation("the %s queue is full", receive ? "receive" : "transmit");
        return -FI_EAGAIN;
    }

    struct op *op = NEW(op);
    *op = wanted;
    op->owner = ep;
    op->posted = op->bytes;
    op->copied = op->injected;
    op->bytes = op->injected ? copy_of(op->bytes, op->len) : host_view(op->bytes) ?: op->bytes;
    ++*(receive ? &ep->receiving : &ep->transmitting);
    if (op->mr)
        op->mr->object.users++;
    if (op->context)
        memset(op->context, SCRIBBLE, scratch_len(ep));
    if (receive) {
        push(&ep->receives, op);
        return 0;
    }
    for (struct object *object = objects; object; object = object->next) {
        struct ep *target = (struct ep *)object->fid;
        if (!strcmp(object->kind, "ep") && target->id == ep->av->peers[peer]) {
            push(&target->inbox, op);
            signal_cq(target->cq);
            return 0;
        }
    }
    end(op, profile->lost_peer);
    return 0;
}

static ssize_t tagged_send(struct fid_ep *ep, const void *bytes, size_t len, void *desc,
                           fi_addr_t peer, uint64_t tag, void *context) {
    return post("fi_tsend", ep, peer,
                (struct op){.kind = FI_SEND, .bytes = (char *)bytes, .len = len, .mr = desc,
                            .tag = tag, .context = context});
}

static ssize_t tagged_inject(struct fid_ep *ep, const void *bytes, size_t len, fi_addr_t peer,
                             uint64_t tag) {
    return post("fi_tinject", ep, peer,
                (struct op){.kind = FI_SEND, .bytes = (char *)bytes, .len = len, .tag = tag,
                            .injected = true});
}

static ssize_t refuse(const char *name, const char *why) {
    ENTER(name, NULL);
    return violation("%s", why);
}

static ssize_t tagged_receive(struct fid_ep *ep, void *bytes, size_t len, void *desc,
                              fi_addr_t peer, uint64_t tag, uint64_t ignore, void *context) {
    return post("fi_trecv", ep, peer,
                (struct op){.kind = FI_RECV, .bytes = bytes, .len = len, .mr = desc, .tag = tag,
                            .ignore = ignore, .context = context});
}

static ssize_t rma_read(struct fid_ep *ep, void *bytes, size_t len, void *desc, fi_addr_t peer,
                        uint64_t address, uint64_t key, void *context) {
    return post("fi_read", ep, peer,
                (struct op){.kind = FI_READ, .bytes = bytes, .len = len, .mr = desc,
                            .address = address, .key = key, .context = context});
}

static ssize_t post_rma(const char *name, uint64_t kind, struct fid_ep *ep,
                        const struct fi_msg_rma *message) {
    if (!message->iov_count || message->iov_count > MOST_IOVS || message->rma_iov_count != 1)
        return refuse(name, "no ranges, or more than iov_limit or rma_iov_limit");
    struct op op = {.kind = kind, .mr = message->desc ? *message->desc : NULL,
                    .address = message->rma_iov->addr, .key = message->rma_iov->key,
                    .context = message->context, .range_count = message->iov_count};
    for (size_t i = 0; i < op.range_count; i++) {
        if (message->desc && message->desc[i] != op.mr)
            return refuse(name, "the double takes the ranges of one region only");
        op.ranges[i] = message->msg_iov[i];
        op.len += op.ranges[i].iov_len;
    }
    if (op.len != message->rma_iov->len)
        return refuse(name, "the local and remote ranges differ");
    return post(name, ep, message->addr, op);
}

static ssize_t rma_read_message(struct fid_ep *ep, const struct fi_msg_rma *message, uint64_t flags) {
    if (flags != FI_COMPLETION)
        return refuse("fi_readmsg", "flags other than FI_COMPLETION");
    return post_rma("fi_readmsg", FI_READ, ep, message);
}

static ssize_t rma_write(struct fid_ep *ep, const struct fi_msg_rma *message, uint64_t flags) {
    if (flags != (FI_DELIVERY_COMPLETE | FI_COMPLETION))
        return refuse("fi_writemsg", "without delivery completion, done would not mean visible");
    return post_rma("fi_writemsg", FI_WRITE, ep, message);
}

static ssize_t cancel(struct fid *fid, void *context) {
    struct ep *ep = (struct ep *)fid;
    ENTER_OR_FAIL("fi_cancel", ep->domain);
    REQUIRE(is_open(ep, "ep") && context, "a closed endpoint, or no context");
    if (!ep->domain->profile->cancel)
        return -FI_ENOSYS;
    for (struct op **link = &ep->receives.first; *link; link = &(*link)->next)
        if ((*link)->context == context) {
            complete(unlink_op(link), FI_ECANCELED);
            break;
        }
    return 0; /* Also when it found nothing to cancel, as rxm does. */
}

static int set_option(struct fid *fid, int level, int option, const void *value, size_t len) {
    enum { SHARED_MEMORY_PERMITTED = 11 }; /* Older headers lack it. */
    struct ep *ep = (struct ep *)fid;
    ENTER_OR_FAIL("fi_setopt", ep->domain);
    REQUIRE(is_open(ep, "ep") && !ep->enabled, "closed, or enabled already");
    if (level != FI_OPT_ENDPOINT || option != SHARED_MEMORY_PERMITTED ||
        !(ep->domain->profile->traits & INNER_SHM) || library_version < FI_VERSION(1, 21))
        return -FI_ENOPROTOOPT;
    REQUIRE(len == sizeof(bool), "a value of %zu bytes", len);
    ep->inner_shm = *(const bool *)value;
    return 0;
}

/* Keeps a copy of an error entry, which holds no queue entry or region. */
static void plan_repeat(struct op *op) {
    if (!op->owner || !op->context || op->kind == FI_RECV ||
        !(op->owner->domain->profile->traits & REPEATS_ERRORS) || library_version > FI_VERSION(2, 3))
        return;
    struct op *again = NEW(op);
    *again = (struct op){.kind = op->kind, .context = op->context, .error = op->error};
    push(&op->owner->repeats, again);
}

int repeat_errors(void) {
    int count = 0;
    for (struct object *object = objects; object; object = object->next) {
        struct ep *ep = (struct ep *)object->fid;
        for (; !strcmp(object->kind, "ep") && ep->repeats.first; count++)
            push(&ep->cq->done, unlink_op(&ep->repeats.first));
    }
    return count;
}

static ssize_t read_cq(struct fid_cq *fid, void *out, size_t room) {
    struct cq *cq = (struct cq *)fid;
    struct fi_cq_tagged_entry *entries = out;
    ENTER_OR_FAIL("fi_cq_read", cq->domain);
    REQUIRE(is_open(cq, "cq"), "the queue is closed");
    if (cq->ep)
        make_progress(cq->ep);
    size_t count = 0;
    while (count < room && cq->done.first && !cq->done.first->error.code) {
        struct op *op = unlink_op(&cq->done.first);
        /* Only a receive's length and tag mean anything. */
        bool receive = op->kind == FI_RECV;
        entries[count++] = (struct fi_cq_tagged_entry){op->context, op->kind, receive ? op->len : 0xbad,
                                                       .data = 0xbad, .tag = receive ? op->tag : 0xbad};
        release(op);
    }
    return count ? (ssize_t)count : cq->done.first && room ? -FI_EAVAIL : -FI_EAGAIN;
}

static ssize_t read_cq_error(struct fid_cq *fid, struct fi_cq_err_entry *entry, uint64_t flags) {
    struct cq *cq = (struct cq *)fid;
    ENTER_OR_FAIL("fi_cq_readerr", cq->domain);
    REQUIRE(is_open(cq, "cq") && !flags, "a closed queue, or flags");
    REQUIRE(!entry->err_data && !entry->err_data_size, "the entry was not zeroed");
    if (!cq->done.first || !cq->done.first->error.code)
        return -FI_EAGAIN;
    struct op *op = unlink_op(&cq->done.first);
    memset(entry, 0xff, 88); /* Its size since 1.20, whatever the caller was compiled against. */
    *entry = (struct fi_cq_err_entry){.op_context = op->context, .flags = op->kind, .len = op->len,
                                      .tag = op->tag, .olen = op->overflow, .err = op->error.code,
                                      .prov_errno = op->error.device_code};
    plan_repeat(op);
    release(op);
    return 1;
}

struct fi_ops_cq cq_calls = {sizeof cq_calls, .read = read_cq, .readerr = read_cq_error};
struct fi_ops_ep ep_calls = {sizeof ep_calls, .cancel = cancel, .setopt = set_option};
struct fi_ops_rma rma_calls = {sizeof rma_calls, .read = rma_read, .readmsg = rma_read_message,
                               .writemsg = rma_write};
struct fi_ops_tagged tagged_calls = {sizeof tagged_calls, .recv = tagged_receive,
                                     .send = tagged_send, .inject = tagged_inject};
