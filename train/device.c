#include "train/device.h"

#include <omp.h>
#include <stdlib.h>

#include "base/progress.h"
#include "dist/connect.h"
#include "kernels/profile.h"
#include "model/files/check.h"

enum { LATE_BYTES = 256 << 20 }; /* kernels are loaded at first use, after the arena has been taken */

bool device_open(Job *job, Node node, Error *err) {
    const Options *o = job->options;
    CudaOptions cuda = {.local_rank = node.gpu,
                        .local_ranks = node.gpus,
                        .experts_by_library = o->experts_by_cublas,
                        .spare_sms = job->world.ranks > 1 ? (int)o->nccl_channels : 0};
    bool on_gpu = o->device == DEVICE_CUDA || (o->device == DEVICE_AUTO && gpu_is_present(err));
    if (!on_gpu && o->device == DEVICE_AUTO) job->why_cpu = strf(" (%s)", err->text);
    job->backend = on_gpu ? cuda_backend(&cuda, err) : cpu_backend(0, job->local_ranks);
    if (!job->backend && o->device == DEVICE_CUDA) return fail_within(err, "--device cuda");
    if (!job->backend)
        return fail(err, "a GPU is present but cannot be used: %s. To do without it, give --device cpu", err->text);
    if (o->profile) job->backend = profile_wrap(job->backend);
    return !on_gpu || check_model_for_gpu(o->config, err);
}

/* A launcher may hold a node's ranks to a few cores, and then the GPUs wait for data. */
static void describe_cores(Job *job) {
    int own = omp_get_num_procs(), fewest = 0;
    int *cores = NEW(int, job->world.ranks);
    share(job->world, "cores", &own, cores, sizeof own);
    for (int rank = 1; rank < job->world.ranks; rank++)
        if (cores[rank] < cores[fewest]) fewest = rank;
    text_printf(&job->findings, "Cores: rank %d may run on %d, and no rank on fewer\n", fewest, cores[fewest]);
    free(cores);
}

static bool connect_gpus(Job *job, Error *err) {
    Engine *engine = job->memory.engine;
    Connection c = {.world = job->world,
                    .local_ranks = job->local_ranks,
                    .ranks_per_node = job->ranks_per_node,
                    .gpu = job->backend,
                    .links = links_of_step(engine->outline, &engine->options)};
    if (!connection_prepare(&c, err)) return false;
    engine->transport = connection_open(&c, engine->streams[ON_TRANSFER], job->options->stall_timeout, err);
    if (!engine->transport) watchdog_fail(err);
    connection_describe(&c, &job->findings);
    describe_cores(job);
    return true;
}

/* The reserve is a formula. This holds it against what the libraries did take. */
static bool check_free_memory(Job *job, Error *err) {
    const Memory *m = &job->memory;
    int64_t streams = memory_bytes(m, &job->settings) - m->device.peak; /* planned, and taken already */
    int64_t available = job->backend->free_bytes() + streams, needed = memory_bytes(m, &job->settings) + LATE_BYTES;
    Str taken =
        strf("CUDA, NCCL and other processes hold %s of the GPU's %s, and the plan reserves %s for them",
             human_bytes(job->backend->memory_bytes - available).text, human_bytes(job->backend->memory_bytes).text,
             human_bytes(memory_reserved(m, &job->settings)).text);
    text_printf(&job->findings, "Reserve: %s\n", taken.text);
    if (needed <= available) return true;
    const char *of_nccl = ". NCCL takes less with a lower --nccl_channels, and more than is planned if "
                          "NCCL_MIN_NCHANNELS, NCCL_MAX_CTAS or NCCL_BUFFSIZE is set";
    return fail(err,
                "this job needs %s of the GPU, and %s is free: %s. End what else is using it, or give --memory_limit "
                "%ldMiB%s",
                human_bytes(needed).text, human_bytes(available).text, taken.text,
                max64(1, (available - LATE_BYTES) >> 20), job->world.ranks > 1 ? of_nccl : "");
}

static bool cannot_allocate(int64_t bytes, const char *space, Error *err) {
    return fail(err, "cannot allocate %s of %s memory; %s", human_bytes(bytes).text, space,
                host_memory_remedy("end what else is using it, or set a lower --memory_limit").text);
}

/* In pieces, since pinning offloaded state takes minutes, and the watchdog must see it advance. */
static bool pin(const Job *job, Error *err) {
    const Pieces *pieces = job->memory.pinned.pieces;
    int64_t total = job->memory.pinned.peak;
    for (int i = 0; i < pieces->count; i++) {
        int64_t end = i + 1 < pieces->count ? pieces->at[i + 1].start : total;
        pieces->at[i].block = job->backend->allocate(SPACE_PINNED, end - pieces->at[i].start);
        if (!pieces->at[i].block) return cannot_allocate(total, "pinned host", err);
        progress_tick();
        progress_show("Pinning host memory", end, total);
    }
    return true;
}

static bool allocate_memory(Job *job, Error *err) {
    Memory *m = &job->memory;
    if (job->backend->on_gpu && !check_free_memory(job, err)) return false;
    m->device.block = job->backend->allocate(SPACE_DEVICE, m->device.peak);
    if (!m->device.block) return cannot_allocate(m->device.peak, "device", err);
    if (!pin(job, err)) return false;
    memory_lay_out(m, m->device.block);
    return true;
}

/* NCCL comes before the arena: it takes memory as it connects, and would fail in the little that is left. */
bool device_start(Job *job, Error *err) {
    Engine *engine = job->memory.engine;
    watchdog_phase("connecting", 0);
    engine_open(engine, job->backend);
    if (job->backend->on_gpu && job->world.ranks > 1 && !connect_gpus(job, err)) return false;
    watchdog_phase("allocating", 0);
    if (!agree(job->world, allocate_memory(job, err), err)) return false;
    engine_start(engine);
    engine->debug = job->options->debug;
    engine->timed = job->options->profile ? profile_add : NULL;
    return true;
}

void device_stop(Job *job) {
    Memory *m = &job->memory;
    engine_destroy(m->engine); /* first, since it waits for the device */
    m->engine = NULL;
    if (m->device.block) job->backend->release(SPACE_DEVICE, m->device.block);
    const Pieces *pieces = m->pinned.pieces;
    for (int i = 0; pieces && i < pieces->count; i++) {
        job->backend->release(SPACE_PINNED, pieces->at[i].block);
        progress_tick();
    }
    memory_free(m);
    free(job->findings.data);
}
