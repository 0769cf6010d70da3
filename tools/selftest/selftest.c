/* lockstep selftest: tries this machine's links on known data, and its kernels against the CPU's. Every rank tests its
 * own device. A failure is one line of the report, and the rest still runs. */
#include <stdio.h>
#include <stdlib.h>

#include "base/file.h"
#include "base/memory.h"
#include "base/path.h"
#include "base/progress.h"
#include "base/random.h"
#include "base/version.h"
#include "dist/agree.h"
#include "dist/connect.h"
#include "dist/watchdog/watchdog.h"
#include "tools/commands.h"
#include "tools/selftest/trial.h"
#include "train/memory.h"

static const TrialShape SMALL = {.name = "small",
                                 .rows = 37,
                                 .routed_rows = 37,
                                 .window = 74,
                                 .width = 72,
                                 .heads = 2,
                                 .kv_heads = 1,
                                 .experts = 5,
                                 .k = 2,
                                 .expert_width = 24,
                                 .vocabulary = 4106,
                                 .tiles = 2,
                                 .tile_size = 56,
                                 .vision_width = 64,
                                 .vision_heads = 1,
                                 .square = 128};
static const TrialShape LARGE = {.name = "30B-A3B",
                                 .rows = 8192,
                                 .routed_rows = 32768,
                                 .window = 32768,
                                 .width = 2048,
                                 .heads = 32,
                                 .kv_heads = 4,
                                 .experts = 128,
                                 .k = 8,
                                 .expert_width = 768,
                                 .vocabulary = 151674,
                                 .tiles = 8,
                                 .tile_size = 448,
                                 .vision_width = 1024,
                                 .vision_heads = 16,
                                 .square = 8192};

static const Case LINKS = {.name = "links"}; /* chosen by name, as a kernel is */

typedef struct {
    const Options *options;
    World world;
    Node node;
    Trial cpu, device;              /* what each new trial starts from */
    int repeats;                    /* of a kernel that is timed */
    double copy_rate, product_rate; /* the ceilings, in bytes and in FLOP a second */
    Text report;
    int passed, failed;
} Selftest;

/* The file is written anew after each line, so that it is there even if a kernel never ends. */
static void say(Selftest *s, const char *line) {
    Error err;
    if (s->world.rank != 0) return;
    printf("%s\n", line);
    fflush(stdout);
    text_printf(&s->report, "%s\n", line);
    if (s->options->report && !file_replace(s->options->report, s->report.data, s->report.size, &err))
        watchdog_fail(&err);
}

static bool conclude(Selftest *s, const char *what, bool ok, const char *figures, Error *err) {
    ok = agree(s->world, ok, err);
    char *line = format_string("%-6s %-49s %s", ok ? "ok" : "FAILED", what, ok ? figures : err->text);
    say(s, line);
    free(line);
    if (ok)
        s->passed++;
    else
        s->failed++;
    return ok;
}

static bool try_host_link(World world, Error *err) {
    enum { WORDS = 100003 };
    uint64_t *mine = NEW(uint64_t, WORDS), *all = NEW(uint64_t, (int64_t)world.ranks * WORDS);
    for (int i = 0; i < WORDS; i++) mine[i] = random_key(world.rank, i);
    share(world, "known data", mine, all, WORDS * sizeof *mine);
    int64_t right = 0, total = (int64_t)world.ranks * WORDS;
    while (right < total && all[right] == random_key(right / WORDS, right % WORDS)) right++;
    free(mine);
    free(all);
    return right == total || fail(err, "wrong bytes came from rank %d", (int)(right / WORDS));
}

/* Those of ZeRO-3, with the largest calls of 30B-A3B: the gather of a layer's experts, and a piece of a reduction. */
static Links usual_links(const Selftest *s, const TrialShape *shape) {
    int ranks = s->world.ranks, per_host = ranks % s->node.run ? ranks : s->node.run;
    int64_t gathered = 3 * shape->experts * shape->width * shape->expert_width * type_bytes(TYPE_BF16);
    int64_t exchanged = shape->window * shape->width;
    Links links = links_begin(ranks, (int)s->options->nccl_channels);
    const Group groups[] = {{per_host, 1}, {ranks / per_host, per_host}};
    for (int i = 0; i < COUNT_OF(groups); i++)
        links_use(&links, groups[i], gathered / (i == 0 ? per_host : ranks), exchanged / groups[i].size);
    return links;
}

static void try_nccl(Selftest *s, const TrialShape *shape) {
    Connection c = {.world = s->world,
                    .local_ranks = s->node.ranks,
                    .ranks_per_node = s->node.run,
                    .gpu = s->device.backend,
                    .links = usual_links(s, shape)};
    Error err;
    const Transport *transport = NULL;
    double allowed = s->options->stall_timeout / 2, deadline = clock_seconds() + allowed;
    if (connection_prepare(&c, &err)) transport = connection_open(&c, s->device.stream, allowed, &err);
    bool gave_up = clock_seconds() >= deadline; /* waiting, perhaps for a rank that knows the cause */
    Str taken = strf("CUDA, NCCL and other processes hold %s; a plan reserves %s",
                     human_bytes(c.gpu->memory_bytes - c.gpu->free_bytes() - CUDA_STREAM_BYTES).text,
                     human_bytes(CUDA_RESERVED_BYTES + links_reserved_bytes(&c.links, c.ranks_per_node)).text);
    if (transport) transport->close(false);
    bool ok = agree(s->world, transport || gave_up, &err) && transport;
    if (!conclude(s, "links between devices (NCCL)", ok, taken.text, &err)) return;
    Text rates = {0};
    connection_describe(&c, &rates);
    for (char *rest = rates.data; rest && *rest;) say(s, strsep(&rest, "\n"));
    free(rates.data);
}

static bool run_once(Trial *t, const Case *c, Error *err) {
    c->prepare(t);
    c->call(t);
    return trial_fetch(t, err);
}

/* Work done a second, by the host's clock: launches count. */
static bool time_case(const Selftest *s, Trial *t, const Case *c, double *rate, Error *err) {
    double start = clock_seconds();
    for (int i = 0; i < s->repeats; i++) c->call(t);
    bool ok = trial_wait(t, err);
    *rate = c->work * (t->flops > 0 ? t->flops : t->bytes) * s->repeats / (clock_seconds() - start);
    return ok;
}

static Str describe_rate(const Trial *t, double rate) {
    return t->flops > 0 ? strf("%9.3f TFLOP/s", rate / 1e12) : strf("%9.3f GB/s   ", rate / 1e9);
}

static Str title(const Trial *t, const char *name) {
    return strf("%-36s %s %s", name, t->type == TYPE_F32 ? "fp32" : "bf16", t->shape->name);
}

static void measure_ceiling(Selftest *s, const Case *c, const char *name, double *rate) {
    Trial t = s->device;
    Error err;
    bool ok = run_once(&t, c, &err) && time_case(s, &t, c, rate, &err);
    conclude(s, title(&t, name).text, ok, describe_rate(&t, *rate).text, &err);
    trial_release(&t);
}

/* A bf16 result may differ by one step of 1/128, and attention rounds its probabilities too. TF32 would fail fp32's. */
static bool compare(const Trial *got, const Trial *wanted, double *error, Error *err) {
    double bound = got->type == TYPE_F32 ? 1e-4 : 1.0 / 64;
    *error = trial_error(got, wanted);
    return *error <= bound || fail(err, "differs from the CPU's by %.3g of its size; the bound is %.3g", *error, bound);
}

static void try_case(Selftest *s, const Case *c, bool timed) {
    Trial wanted = s->cpu, got = s->device;
    Error err;
    double error = 0, rate = 0;
    CudaOptions gpu = {
        .local_rank = s->node.gpu, .local_ranks = s->node.gpus, .experts_by_library = ends_with(c->name, "by_cublas")};
    if (gpu.experts_by_library && !got.backend->on_gpu) return;
    bool ok = (!got.backend->on_gpu || cuda_backend(&gpu, &err)) && run_once(&wanted, c, &err) &&
              run_once(&got, c, &err) && compare(&got, &wanted, &error, &err);
    uint64_t first_bits = trial_hash(&got);
    trial_release(&wanted);
    trial_release(&got);
    ok =
        ok && run_once(&got, c, &err) && (trial_hash(&got) == first_bits || fail(&err, "a second run gave other bits"));
    ok = ok && (!timed || time_case(s, &got, c, &rate, &err));
    Str speed = strf("%s %4.0f%% of the ceiling", describe_rate(&got, rate).text,
                     100 * rate / (got.flops > 0 ? s->product_rate : s->copy_rate));
    conclude(s, title(&got, c->name).text, ok, strf("error %-8.2g%s", error, timed ? speed.text : "").text, &err);
    trial_release(&got);
}

/* Two kernels also answer to the names that they were released under. */
static const char *kernel_name(const char *word) {
    if (strcmp(word, "dispatch") == 0) return "permute";
    if (strcmp(word, "combine") == 0) return "unpermute";
    return word;
}

static bool is_named(const Case *c, const char *given) {
    const char *word = kernel_name(given);
    if (!starts_with(c->name, word)) return false;
    char next = c->name[strlen(word)];
    return next == '\0' || next == '.'; /* a variant follows the dot */
}

static bool is_chosen(const Case *c, Strings words) {
    for (int i = 0; i < words.count; i++)
        if (is_named(c, words.items[i])) return true;
    return words.count == 0;
}

static void try_kernels(Selftest *s, const TrialShape *shape, Type type, bool timed) {
    Error err;
    s->cpu.shape = shape;
    s->cpu.type = type;
    s->device.shape = shape;
    s->device.type = type;
    bool has_ceilings = false;
    for (const Case *c = SELFTEST_CASES; c->name; c++) {
        if (!is_chosen(c, s->options->arguments)) continue;
        if (!agree(s->world, trial_wait(&s->device, &err), &err)) { /* CUDA cannot recover within a process */
            say(s, strf("%-6s %-49s the device has failed", "unrun", title(&s->device, c->name).text).text);
            continue;
        }
        if (timed && !has_ceilings) {
            measure_ceiling(s, &COPY_CEILING, "ceiling: a large copy", &s->copy_rate);
            measure_ceiling(s, &PRODUCT_CEILING, "ceiling: a large product", &s->product_rate);
            has_ceilings = true;
        }
        try_case(s, c, timed);
    }
}

static bool check_flags(const Selftest *s, Error *err) {
    const Options *options = s->options;
    for (int i = 0; i < options->arguments.count; i++) {
        const Case *c = SELFTEST_CASES;
        while (c->name && !is_named(c, options->arguments.items[i])) c++;
        if (!c->name && !is_named(&LINKS, options->arguments.items[i]))
            return fail(err, "'%s' is not a kernel; a full report lists them",
                        escaped(options->arguments.items[i]).text);
    }
    if (s->world.rank > 0 || !options->report) return true;
    if (path_is_taken(options->report) && !file_may_start_with(options->report, "lockstep ") &&
        !file_may_start_with(options->report, "testing the CPU: "))
        return fail(err, "--report %s exists and is no earlier report; give another path",
                    path_shown(options->report).text);
    return file_replace(options->report, "", 0, err);
}

static bool open_devices(Selftest *s, Error *err) {
    s->node = find_node(s->world);
    s->cpu.backend = cpu_backend(0, s->node.ranks);
    s->device.backend = s->cpu.backend;
    if (s->options->device == DEVICE_CPU) return true;
    /* The CPU stands in only if no rank has a GPU. */
    bool absent = s->options->device == DEVICE_AUTO && !gpu_is_present(err);
    if (agree(s->world, absent, &(Error){""})) {
        say(s, strf("testing the CPU: %s", err->text).text);
        return true;
    }
    s->device.backend = cuda_backend(&(CudaOptions){.local_rank = s->node.gpu, .local_ranks = s->node.gpus}, err);
    return agree(s->world, s->device.backend, err);
}

static void run_all(Selftest *s) {
    Error err;
    const Backend *device = s->device.backend;
    bool real_gpu = device->on_gpu && !strstr(device->name, "simulator");
    s->repeats = real_gpu ? 10 : 1;
    say(s, strf("lockstep %s, %d x %s", build_identity(), s->world.ranks, device->name).text);
    if (!real_gpu) say(s, "small shapes only; these timings say nothing of a GPU");
    if (is_chosen(&LINKS, s->options->arguments)) {
        conclude(s, "links between hosts", try_host_link(s->world, &err), "", &err);
        if (device->on_gpu && s->world.ranks > 1) try_nccl(s, real_gpu ? &LARGE : &SMALL);
    }
    for (Type type = TYPE_F32; type <= TYPE_BF16; type++) try_kernels(s, &SMALL, type, !real_gpu);
    for (Type type = TYPE_F32; type <= TYPE_BF16 && real_gpu; type++) try_kernels(s, &LARGE, type, true);
    say(s, strf("%d passed, %d failed", s->passed, s->failed).text);
}

int command_selftest(Options *options, World world) {
    Selftest s = {.options = options, .world = world};
    Error err;
    watchdog_phase("testing", 0);
    bool ready = agree(world, check_flags(&s, &err), &err) && open_devices(&s, &err);
    if (ready) {
        s.cpu.stream = s.cpu.backend->stream_create(false);
        s.device.stream = s.device.backend->stream_create(false);
        run_all(&s);
        s.cpu.backend->stream_destroy(s.cpu.stream);
        s.device.backend->stream_destroy(s.device.stream);
    }
    free(s.report.data);
    if (!ready) return report_agreed(world, &err, EXIT_BAD_INPUT);
    return s.failed ? EXIT_JOB_FAILED : 0;
}
