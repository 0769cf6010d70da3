#include "train/fast_kernels.h"

#include "dist/agree.h"
#include "dist/watchdog/watchdog.h"
#include "kernels/guard.h"

const char *const FAST_FLAGS[FAST_KINDS] = {"fast_experts", "fast_attention", "fast_attention_backward"};
static const char *const titles[FAST_KINDS] = {"Experts", "Attention", "Attention's backward"};
static const char *const libraries[FAST_KINDS] = {"cuBLASLt", "cuDNN", "cuDNN"};

static Str name_of(FastKind kind, int64_t version) {
    return version ? strf("%s %s", libraries[kind], library_version(version).text) : strf("the portable kernel");
}

static void report(Job *job, FastKind kind, const char *prefix, const char *remark) {
    int64_t now = job->settings.fast_versions[kind], before = job->resumed.fast_versions[kind];
    text_printf(&job->findings, "%s%s: %s, %s", prefix, titles[kind], name_of(kind, now).text, remark);
    if (job->resumed.same_layout && now != before)
        text_printf(&job->findings, ". The run began with %s, which may round differently", name_of(kind, before).text);
    text_printf(&job->findings, "\n");
}

static void do_without(Job *job, FastKind kind, const char *prefix, const Error *why) {
    Error remark;
    error_set(&remark, "because %s", why->text);
    job->settings.fast_versions[kind] = 0;
    report(job, kind, prefix, remark.text);
}

static bool has_use_for(const Job *job, FastKind kind) {
    const Options *o = job->options;
    if (!job->backend->on_gpu || !o->bf16) return false;
    if (kind == FAST_EXPERTS) return o->config->text.moe.layers && !o->experts_by_cublas;
    return kind == FAST_ATTENTION || job->training;
}

static int64_t allowed_version(const Job *job, FastKind kind, Error *why) {
    FastChoice choice = job->options->fast[kind];
    if (choice == FAST_OFF) return fail(why, "--%s is off", FAST_FLAGS[kind]);
    int64_t version = job->backend->fast.version(kind, why);
    if (version && choice == FAST_AUTO && job->resumed.same_layout && !job->resumed.fast_versions[kind])
        return fail(why, "the run began with it (--%s on changes that)", FAST_FLAGS[kind]);
    return version;
}

void fast_kernels_find(Job *job) {
    for (FastKind kind = 0; kind < FAST_KINDS; kind++) {
        if (!has_use_for(job, kind)) continue;
        Error why;
        int64_t version = allowed_version(job, kind, &why);
        job->settings.fast_versions[kind] = version;
        bool all_have_it =
            agree(job->world, version, &why) &&
            agree_on(job->world, json_pack("{ss}", libraries[kind], library_version(version).text), &why);
        if (!all_have_it) do_without(job, kind, "", &why);
    }
}

static void try_shapes(Guard *guard, const Model *model) {
    LargestCalls calls = model_largest_calls(model);
    for (int i = 0; i < COUNT_OF(calls.experts) && guard->kind == FAST_EXPERTS; i++)
        guard_experts(guard, calls.experts[i], calls.routes);
    for (int i = 0; i < calls.n_attentions && guard->kind != FAST_EXPERTS; i++)
        if (guard->kind == FAST_ATTENTION || calls.attentions[i].workspace_bytes)
            guard_attention(guard, calls.attentions[i]);
    if (guard->verdict != GUARD_PASSED || guard->flops) return;
    guard->verdict = GUARD_REFUSED;
    error_set(&guard->why, "cuDNN's workspace does not fit beside the job, or its heads are not a multiple of 16");
}

static bool try_kind(Job *job, FastKind kind, Error *err) {
    Guard guard = {.gpu = job->backend, .kind = kind};
    watchdog_phase(FAST_FLAGS[kind], 0); /* so that the report of a stall names the flag */
    try_shapes(&guard, job->memory.model);
    watchdog_phase("planning", 0);
    Str library = name_of(kind, job->settings.fast_versions[kind]);
    if (!agree(job->world, guard.verdict != GUARD_BROKE, &guard.why))
        return fail(err, "the trial of %s could not finish: %s. `--%s off` does without it", library.text,
                    guard.why.text, FAST_FLAGS[kind]);
    if (!agree(job->world, guard.verdict != GUARD_DIFFERED, &guard.why)) {
        error_prefix(&guard.why, "%s failed its trial", library.text);
        do_without(job, kind, "Warning: ", &guard.why);
    } else if (!agree(job->world, guard.verdict == GUARD_PASSED, &guard.why)) {
        do_without(job, kind, "", &guard.why);
    } else {
        Str rates = strf("which passed its trial at %.0f TFLOP/s (the portable kernel: %.0f)",
                         guard.flops / guard.fast_seconds / 1e12, guard.flops / guard.portable_seconds / 1e12);
        report(job, kind, "", rates.text);
    }
    return true;
}

bool fast_kernels_try(Job *job, Error *err) {
    unsigned passed = 0;
    for (FastKind kind = 0; kind < FAST_KINDS; kind++) {
        if (job->settings.fast_versions[kind] && !try_kind(job, kind, err)) return false;
        if (job->settings.fast_versions[kind]) passed |= 1U << kind;
    }
    if (job->backend->on_gpu) job->backend->fast.use(passed, NULL);
    return true;
}
