/* Version 8 of NCCL's network interface, declared apart from the plugin's own idea of it. */
#pragma once
#include <stddef.h>
#include <stdint.h>

enum { OK = 0, SYSTEM_ERROR = 2, INVALID_ARGUMENT = 4, INVALID_USAGE = 5, REMOTE_ERROR = 6 };
enum { HOST = 1, CUDA = 2, DMABUF = 4 };
enum { HANDLE_SIZE = 128, MAX_REQUESTS = 32 };

typedef void (*logger)(int level, unsigned long subsystems, const char *file, int line,
                       const char *format, ...);

struct properties {
    char *name, *pciPath;
    uint64_t guid;
    int ptrSupport, regIsGlobal, speed, port;
    float latency;
    int maxComms, maxRecvs, netDeviceType, netDeviceVersion;
};

struct net {
    const char *name;
    int (*init)(logger log);
    int (*devices)(int *count);
    int (*getProperties)(int dev, struct properties *out);
    int (*listen)(int dev, void *handle, void **listener);
    int (*connect)(int dev, void *handle, void **comm, void **device_handle);
    int (*accept)(void *listener, void **comm, void **device_handle);
    int (*regMr)(void *comm, void *data, size_t size, int kind, void **mhandle);
    int (*regMrDmaBuf)(void *comm, void *data, size_t size, int kind, uint64_t offset, int fd,
                       void **mhandle);
    int (*deregMr)(void *comm, void *mhandle);
    int (*isend)(void *comm, void *data, int size, int tag, void *mhandle, void **request);
    int (*irecv)(void *comm, int n, void **data, int *sizes, int *tags, void **mhandles,
                 void **request);
    int (*iflush)(void *comm, int n, void **data, int *sizes, void **mhandles, void **request);
    int (*test)(void *request, int *done, int *sizes);
    int (*closeSend)(void *comm);
    int (*closeRecv)(void *comm);
    int (*closeListen)(void *listener);
    void *getDeviceMr, *irecvConsumed;
};
