// Loads, runs and unloads a plugin on a thread that then exits, twice. It does not link pinlane.
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void *visit(void *path) {
    void *plugin = dlopen(path, RTLD_NOW), *found = plugin ? dlsym(plugin, "plugin_run") : NULL;
    void (*run)(void);
    if (!found) {
        fprintf(stderr, "%s\n", dlerror());
        exit(1);
    }
    memcpy(&run, &found, sizeof run);
    run();
    dlclose(plugin);
    return NULL;
}

int main(int count, char **arguments) {
    for (int round = 0; round < 2; round++) {
        pthread_t thread;
        if (count != 2 || pthread_create(&thread, NULL, visit, arguments[1]) || pthread_join(thread, NULL))
            return 1;
    }
    return 0;
}
