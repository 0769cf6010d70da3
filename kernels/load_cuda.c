/* Loads the CUDA back end on demand, so that the program starts at once, and runs where NVIDIA's libraries do not. */
#include <dlfcn.h>
#include <unistd.h>

#include "base/file.h"
#include "kernels/kernels.h"

#define OBJECT_NAME "liblockstep-cuda.so"

static void *object;

/* Beside the program in a build folder, and in ../lib/lockstep once installed. */
static bool find_object(Path *path, Error *err) {
    Path program = {""};
    if (readlink("/proc/self/exe", program.text, sizeof program.text - 1) < 0)
        return fail(err, "/proc is not mounted, so %s cannot be found", OBJECT_NAME);
    Path folder = path_parent(program.text);
    *path = path_join(folder.text, OBJECT_NAME);
    if (!path_exists(path->text)) *path = path_join(folder.text, "../lib/lockstep/" OBJECT_NAME);
    if (path_exists(path->text)) return true;
    return fail(err, "this build has no CUDA back end (no %s in %s); run make with nvcc on PATH", OBJECT_NAME,
                folder.text);
}

static bool load_object(Error *err) {
    Path path;
    if (!find_object(&path, err)) return false;
    /* The driver first: cuBLASLt and NCCL are slow to load, and of no use without it. */
    if (!dlopen("libcuda.so.1", RTLD_LAZY)) return fail(err, "no GPU: no NVIDIA driver is installed (%s)", dlerror());
    object = dlopen(path.text, RTLD_NOW);
    if (object) return true;
    return fail(err, "cannot load %s (%s); add the folders of cuBLAS and NCCL to LD_LIBRARY_PATH", path.text,
                dlerror());
}

const Backend *cuda_backend(const CudaOptions *options, Error *err) {
    if (!object && !load_object(err)) return NULL;
    const Backend *(*open_gpu)(const CudaOptions *, Error *) = cuda_symbol("cuda_open");
    if (open_gpu) return open_gpu(options, err);
    error_set(err, "%s is not lockstep's; run make again", OBJECT_NAME);
    return NULL;
}

void *cuda_symbol(const char *name) { return object ? dlsym(object, name) : NULL; }
