/* Loads the CUDA back end on demand, so that the program starts at once, and runs where NVIDIA's libraries do not. */
#include <dlfcn.h>
#include <unistd.h>

#include "base/file.h"
#include "kernels/kernels.h"

enum { DRIVER_HAS_NO_DEVICE = 100 }; /* cuda.h's CUDA_ERROR_NO_DEVICE */

bool gpu_is_present(Error *err) {
    void *driver = dlopen("libcuda.so.1", RTLD_LAZY);
    if (!driver) return fail(err, "no GPU: no NVIDIA driver is installed (%s)", dlerror());
    int (*initialise)(unsigned flags) = dlsym(driver, "cuInit");
    return !initialise || initialise(0) != DRIVER_HAS_NO_DEVICE || fail(err, "no GPU: the NVIDIA driver finds none");
}

/* One of lockstep's own shared objects. */
typedef struct {
    const char *file, *entry;
    const char *what, *library, *to_build; /* for messages */
    bool lazy; /* it calls a function of its library only if the version that it finds has it */
} Object;

/* It is beside the program in a build folder, and in ../lib/lockstep once installed. */
static bool find_object(Object object, Path *path, Error *err) {
    Path program = {""};
    if (readlink("/proc/self/exe", program.text, sizeof program.text - 1) < 0)
        return fail(err, "/proc is not mounted, so %s cannot be found", object.file);
    Path folder = path_parent(program.text);
    *path = path_join(folder.text, object.file);
    if (!path_exists(path->text)) *path = path_join(path_join(folder.text, "../lib/lockstep").text, object.file);
    if (path_exists(path->text)) return true;
    return fail(err, "this build has no %s (no %s in %s); %s", object.what, object.file, folder.text, object.to_build);
}

static void *load_entry(Object object, Error *err) {
    Path path;
    if (!find_object(object, &path, err)) return NULL;
    void *loaded = dlopen(path.text, object.lazy ? RTLD_LAZY : RTLD_NOW);
    void *entry = loaded ? dlsym(loaded, object.entry) : NULL;
    if (!loaded)
        error_set(err, "cannot load %s (%s); add the folder of %s to LD_LIBRARY_PATH", path.text, dlerror(),
                  object.library);
    else if (!entry)
        error_set(err, "%s is not lockstep's; run make again", path.text);
    return entry;
}

static const void *load_cudnn(Error *err) {
    Object object = {.file = "liblockstep-cudnn.so",
                     .entry = "cudnn_entry",
                     .what = "cuDNN",
                     .library = "cuDNN",
                     .to_build = "`make hopper` adds it",
                     .lazy = true};
    return load_entry(object, err);
}

const Backend *cuda_backend(const CudaOptions *options, Error *err) {
    Object object = {.file = "liblockstep-cuda.so",
                     .entry = "cuda_open",
                     .what = "CUDA back end",
                     .library = "cuBLAS",
                     .to_build = "run make with nvcc on PATH"};
    if (!gpu_is_present(err)) return NULL; /* this comes first, since cuBLASLt is slow to load */
    const Backend *(*open_gpu)(const CudaOptions *, const void *(*)(Error *), Error *) = load_entry(object, err);
    return open_gpu ? open_gpu(options, load_cudnn, err) : NULL;
}

const void *load_nccl(Error *err) {
    Object object = {.file = "liblockstep-nccl.so",
                     .entry = "nccl_entry",
                     .what = "NCCL",
                     .library = "NCCL",
                     .to_build = "install it, and run make again"};
    return load_entry(object, err);
}
