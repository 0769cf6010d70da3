#include "train/output/describe.h"

#include <math.h>
#include <stdlib.h>

#include "base/path.h"
#include "dist/agree.h"

/* "1 pack", "2 packs". */
static Str counted(int64_t count, const char *noun) { return strf("%ld %s%s", count, noun, count == 1 ? "" : "s"); }

void describe_device(const Job *job, Text *text) {
    text_printf(text, "Device: %s%s\n", job->backend->name, job->why_cpu.text);
    if (job->findings.size) text_printf(text, "%s", job->findings.data);
}

enum { SUSPICIOUS_EPOCHS = 10 };

/* A recipe from a trainer that puts one sample in a pack counts far more steps than filled packs need. */
static void describe_length(const Corpus *corpus, Text *text) {
    const Options *o = corpus->options;
    int64_t per_epoch = corpus->train.size.steps;
    double epochs = (double)corpus->total_steps / (double)per_epoch;
    text_printf(text, "Length: %s in all, or %.*f epoch%s\n", counted(corpus->total_steps, "step").text,
                epochs == floor(epochs) ? 0 : 2, epochs, epochs == 1 ? "" : "s");
    if (o->data.use_packed_ds && o->max_steps > 0 && epochs > SUSPICIOUS_EPOCHS)
        text_printf(text,
                    "Warning: packs are filled, so --max_steps %ld passes over the data %.0f times. For one epoch, "
                    "give --max_steps %ld\n",
                    o->max_steps, epochs, per_epoch);
}

void describe_data(const Corpus *corpus, Text *text) {
    for (int i = 0; i < corpus->n_datasets; i++) {
        const BadSamples *bad = dataset_bad_samples(corpus->datasets[i]);
        const char *where = corpus->train.schedule ? ", listed in skipped.jsonl" : "";
        if (bad->count) text_printf(text, "Skipped: %s%s\n", counted(bad->count, "bad record").text, where);
        text_printf(text, "%s%s", bad->summary.data, bad->warning.data);
    }
    ScheduleSize size = corpus->train.size;
    if (size.steps)
        text_printf(text, "Data: %s with %ld tokens; %s per epoch, with a mean of %.1f samples per step\n",
                    counted(size.samples, "sample").text, size.tokens, counted(size.steps, "step").text,
                    (double)size.samples / (double)size.steps);
    if (size.steps) describe_length(corpus, text);
    if (corpus->eval.schedule) text_printf(text, "Evaluation: %s\n", counted(corpus->eval.size.samples, "sample").text);
}

const char *purpose_name(Purpose purpose) {
    static const char *const names[PURPOSES] = {
        [FOR_WEIGHTS] = "weights",     [FOR_GRADIENTS] = "gradients",     [FOR_OPTIMIZER] = "optimizer",
        [FOR_TRANSFERS] = "transfers", [FOR_ACTIVATIONS] = "activations", [FOR_SCRATCH] = "scratch"};
    return names[purpose];
}

static void describe_memory(const Memory *m, const Settings *s, Text *text) {
    text_printf(text, "Memory per rank: %s (", human_bytes(memory_bytes(m, s)).text);
    for (Purpose p = 0; p < PURPOSES; p++) {
        int64_t bytes = m->device.peak_for[p];
        if (!s->model.on_gpu) bytes += m->pinned.peak_for[p]; /* on the CPU the two are one memory */
        text_printf(text, "%s%s %s", p ? ", " : "", purpose_name(p), human_bytes(bytes).text);
    }
    text_printf(text, ")");
    if (s->model.on_gpu)
        text_printf(text, ", with %s reserved for CUDA and NCCL, and %s pinned on the host",
                    human_bytes(memory_reserved(m, s)).text, human_bytes(m->pinned.peak).text);
    text_printf(text, "\n");
}

void describe_plans(const Plans *plans, const Memory *memory, const Settings *s, const Parameters *parameters,
                    Text *text) {
    text_printf(text, "Parameters: %ld, of which %ld are trained\n", parameters_count(parameters, false),
                parameters_count(parameters, true));
    text_printf(text, "Packs (micro-batches): at most %ld tokens and %s each; %s per %s per step\n",
                s->model.capacity.rows, counted(s->model.capacity.tiles, "image tile").text,
                counted(s->plan.packs_per_step, "pack").text,
                s->model.sp_size > 1 ? strf("group of %d ranks", s->model.sp_size).text : "rank");
    text_printf(text, "Schedule: each layer runs on %s at a time; the backward pass recomputes %s",
                counted(s->plan.packs_per_gather, "pack").text, counted(s->model.recompute_layers, "layer").text);
    int64_t kept = 0;
    for (int64_t i = 0; i < s->model.kept_attention_layers; i++)
        kept += !parameters->config->text.layer[i].has_deltanet;
    if (kept) text_printf(text, ", but keeps the attention output of %ld", kept);
    if (s->model.one_expert_window) text_printf(text, "; the experts take a whole pack at once");
    if (s->model.expert_slices > 1) text_printf(text, "; rows go to the experts in %d slices", s->model.expert_slices);
    text_printf(text, "\n");
    text_printf(text, "Plan %s, verified for %s: %s per step, in which each rank sends %s\n", hex(plans->hash).text,
                counted(s->plan.ranks, "rank").text, counted(plan_collectives(&plans->step), "collective").text,
                human_bytes(plan_sent_bytes(&plans->step)).text);
    if (s->model.on_gpu && s->plan.ranks > 1)
        text_printf(text, "Overlap: %s of that travels while no layer can compute\n",
                    human_bytes(plan_exposed_bytes(&plans->step)).text);
    describe_memory(memory, s, text);
}

/* A skipped update */

enum { MOST_BYTES_PER_RANK = 600, MOST_BYTES_IN_ALL = 4000 };

/* The samples whose own loss is not finite or, if there is none, all of the pack. */
static void list_samples(const Job *job, int pack, Text *text) {
    PackResult result = model_result(job->memory.model, pack);
    if (result.finite) return;
    for (int i = 0; i < result.samples && text->size < MOST_BYTES_PER_RANK; i++) {
        double loss;
        int64_t id = model_sample(job->memory.model, pack, i, &loss)->id;
        if (isfinite(result.loss) || !isfinite(loss))
            text_printf(text, "%s%s", text->size ? ", " : "", dataset_place(job->corpus.train.dataset, id).text);
    }
}

/* The backward pass reaches the highest buffer first. */
static void name_highest_shard(const Job *job, Text *text) {
    const Parameters *p = &job->files.parameters;
    for (int b = p->n_buffers - 1; b >= 0; b--) {
        if (!p->buffers[b].trained || isfinite(job->memory.engine->squares[b])) continue;
        text_printf(text, "its shard of %s's gradient", p->buffers[b].name);
        return;
    }
}

/* The ranks of a sequence-parallel group have the same samples, so they mostly find the same. */
static int last_to_agree(const Text *findings, int first, int group_size) {
    const Text *found = &findings[first];
    int next = first + 1;
    while (next % group_size && found->size && findings[next].size && strcmp(findings[next].data, found->data) == 0)
        next++;
    return next - 1;
}

void describe_skipped_update(const Job *job, const Vote *total, Error *verdict) {
    int64_t step = job->position.steps;
    if (job->corpus.packs_differed) {
        error_set(verdict, "step %ld: " PACKS_DIFFERED ", so all ranks skipped the update", step);
        return;
    }
    Text mine = {0}, all = {0};
    for (int pack = 0; pack < job->settings.plan.packs_per_step; pack++) list_samples(job, pack, &mine);
    /* A reduction spreads a NaN to every rank's shard, so shards are evidence only if no pack is. */
    if (total->nonfinite_packs == 0) name_highest_shard(job, &mine);
    Text *findings = share_string(job->world, "blame", mine.size ? mine.data : "");
    for (int rank = 0, last; rank < job->world.ranks && all.size < MOST_BYTES_IN_ALL; rank = last + 1) {
        last = last_to_agree(findings, rank, job->settings.model.sp_size);
        Str ranks = last > rank ? strf("ranks %d to %d", rank, last) : strf("rank %d", rank);
        if (findings[rank].size)
            text_printf(&all, "%s %s, in %s", all.size ? ";" : "", ranks.text, findings[rank].data);
    }

    if (all.size)
        error_set(verdict,
                  "step %ld: the loss or the gradient is not finite on%s. All ranks skipped the update; "
                  "`lockstep replay %s --step %ld --debug` names the tensor",
                  step, all.data, path_quoted(job->folder).text, step);
    else
        error_set(verdict, "step %ld: none of its samples could be loaded, so all ranks skipped the update", step);
    texts_free(findings, job->world.ranks);
    free(mine.data);
    free(all.data);
}
