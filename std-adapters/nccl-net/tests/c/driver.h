/* A program that loads the plugin and calls it as NCCL does: `driver PLUGIN SCENARIO`.
 *
 * A scenario for two runs in both a parent, rank 0, and a child that was forked before the plugin
 * was loaded. A socket between them stands for NCCL's bootstrap. */
#pragma once
#define _GNU_SOURCE
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "net_v8.h"

#define CHECK(condition) \
    ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition " is false"))
#define EXPECT(status, call) expect(status, call, __FILE__, __LINE__, #call)
#define CALL(call) EXPECT(OK, call)

struct scenario {
    const char *name;
    void (*run)(void);
    int ranks;
    const char *timeout_ms; /* For one that waits for a deadline to pass. */
};
extern const struct scenario transfer_scenarios[], ending_scenarios[], setup_scenarios[];

/* One end of a connection, with registered memory of its own. */
struct end {
    bool sends;
    void *comm, *mhandle;
    char *bytes;
    size_t len;
};

enum { UNTOUCHED = 0xEE, MIB = 1 << 20 };

extern struct net *net;
extern int rank;

_Noreturn void fail(const char *file, int line, const char *what);
void expect(int wanted, int status, const char *file, int line, const char *call);
void load(void);
void unload(void);
/* How many lines of the plugin's log have this text. */
int logged(const char *text);
double seconds(void);

void tell(const void *bytes, size_t len);
void hear(void *bytes, size_t len);
void barrier(void);
/* Rank 0 stops, resumes or kills rank 1, and waits until that has happened. */
void signal_peer(int signal);
void wait_for_peer_to_exit(void);

void *connect_to(void *handle);
void *accept_from(void *listener);
struct end with_memory(void *comm, bool sends, size_t len);
/* Both ranks call it, and get their end of a connection from `sender` to the other. */
struct end open_end(int sender, size_t len);
void open_to_self(struct end *sender, struct end *receiver, size_t len);
void close_comm(struct end *end);
void close_end(struct end *end);

void fill(char *bytes, size_t len, unsigned seed);
bool has(const char *bytes, size_t len, unsigned seed);
bool is_untouched(const char *bytes, size_t len);
/* The sender fills the range with the pattern of `seed`, and sends it. The other posts a receive. */
void *post(struct end *end, size_t offset, int size, unsigned seed);
/* Tests until it is done or fails, and gives the status. */
int finish(void *request, int *sizes);
/* Both ranks call it: one message goes through, and is checked. */
void pass(struct end *end, int size, unsigned seed);
