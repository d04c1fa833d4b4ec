/* Loads each named library as a CUDA program would, and prints the file that the loader chose. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <link.h>
#include <stdio.h>

int main(int count, char **names) {
    for (int at = 1; at < count; at++) {
        struct link_map *loaded;
        void *library = dlopen(names[at], RTLD_NOW);
        if (!library || dlinfo(library, RTLD_DI_LINKMAP, &loaded)) return puts(dlerror()), 1;
        int version = 0, (*get_version)(int *) = dlsym(library, "cuDriverGetVersion");
        if (get_version) get_version(&version);
        printf("%s %d\n", loaded->l_name, version);
    }
}
