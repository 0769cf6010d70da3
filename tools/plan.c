/* `lockstep plan`: verifies a job and predicts its memory and traffic, from config.json alone. Given data and a
 * tokenizer, it sizes the packs as `train` will. */
#include <stdio.h>
#include <stdlib.h>

#include "tools/commands.h"
#include "train/output/advice.h"
#include "train/output/describe.h"

/* What CUDA offers of the 80 GB part. It is assumed when no GPU can be opened. */
static const int64_t H100_BYTES = ((int64_t)791 << 30) / 10;

enum { USUAL_RANKS_PER_NODE = 8 };

/* The most that the flags allow. `train` lowers it to what the data can need. */
static Capacity capacity_from_flags(const Options *o) {
    const DataOptions *d = &o->data;
    int64_t sequences = d->pairs ? PAIR : 1; /* a pair's two show the same tiles */
    int64_t rows =
        d->use_packed_ds ? d->max_packed_tokens : o->per_device_train_batch_size * sequences * d->max_seq_length;
    int64_t tiles = d->image.tile_tokens ? rows / sequences / d->image.tile_tokens : 0;
    if (d->use_packed_ds) tiles = min64(tiles, d->num_images_expected * tile_unit(&d->image));
    int64_t view = d->image.tiling == TILING_WHOLE ? min64(d->image_max_token_num, d->max_seq_length) : 1;
    if (d->max_pixels) view = min64(view, ceil_div(d->max_pixels, d->force_image_size * d->force_image_size));
    return (Capacity){.rows = rows,
                      .tiles = tiles,
                      .samples = d->use_packed_ds ? rows / sequences / 2 : o->per_device_train_batch_size,
                      .longest = min64(rows, d->max_seq_length),
                      .largest_view = min64(view, tiles)};
}

static void print_json(const Parameters *p, const Plans *plans, const Memory *m, const Settings *s, int64_t limit,
                       const Error *misfit) {
    json_t *purposes = json_object(), *summary = json_object();
    for (Purpose purpose = 0; purpose < PURPOSES; purpose++)
        json_object_set_new(purposes, purpose_name(purpose), json_integer(m->device.peak_for[purpose]));
    const struct {
        const char *name;
        int64_t value;
    } numbers[] = {
        {"parameters", parameters_count(p, false)},
        {"trained_parameters", parameters_count(p, true)},
        {"collectives", plan_collectives(&plans->step)},
        {"sent_bytes_per_rank", plan_sent_bytes(&plans->step)},
        {"exposed_bytes_per_rank", plan_exposed_bytes(&plans->step)},
        {"bytes_per_rank", memory_bytes(m, s)},
        {"reserved_bytes_per_rank", memory_reserved(m, s)},
        {"pinned_bytes_per_rank", m->pinned.peak},
        {"memory_limit", limit},
        {"recompute_layers", s->model.recompute_layers},
        {"kept_attention_layers", s->model.kept_attention_layers},
        {"one_expert_window", s->model.one_expert_window},
        {"cudnn_workspace", s->model.cudnn_workspace},
        {"packs_per_gather", s->plan.packs_per_gather},
        {"expert_slices", s->model.expert_slices},
    };
    for (int i = 0; i < COUNT_OF(numbers); i++)
        json_object_set_new(summary, numbers[i].name, json_integer(numbers[i].value));
    json_object_update_new(summary, json_pack("{ss so sb ss*}", "plan_hash", hex(plans->hash).text, "bytes_by_purpose",
                                              purposes, "fits", !misfit, "advice", misfit ? misfit->text : NULL));
    json_dumpf(summary, stdout, JSON_INDENT(2));
    putchar('\n');
    json_decref(summary);
}

static void print_operations(const Plan *plan) {
    for (const Op *op = plan->ops; op < plan->ops + plan->n_ops; op++)
        printf("%6ld  %-8s  %s%s\n", op - plan->ops, stream_name(op->stream), op_describe(op).text,
               op->wait < 0 ? "" : strf("; after %d", op->wait).text);
}

static void print_summary(const Options *o, const Parameters *p, const Plans *plans, const Memory *m, const Settings *s,
                          Text *text, const Error *misfit) {
    if (o->list) {
        print_operations(&plans->step);
        print_operations(&plans->update);
    }
    describe_plans(plans, m, s, p, text);
    printf("Device: %s\n%s%s%s\n", s->model.on_gpu ? "cuda" : "cpu", text->data,
           misfit ? "It does not fit: " : "It fits.", misfit ? misfit->text : "");
}

/* A folder with only a config has no tokenizer, and then the data cannot be measured. */
static bool measure_data(Options *o, Capacity *capacity, Text *notes, Error *err) {
    if (!o->data.meta_path && !o->data.dataset.count) return true;
    if (!tokenizer_exists(o->model_name_or_path)) {
        text_printf(notes, "Data: not read, since the model's folder has no tokenizer; packs are taken to be full\n");
        return true;
    }
    Tokenizer *tokenizer = tokenizer_open(o->model_name_or_path, err);
    Corpus corpus = {.options = o, .tokenizer = tokenizer, .world = {0, 1}, .ranks = (int)o->world_size};
    Costs costs = model_costs(o->config, o->data.force_image_size, o->vision_layers);
    bool ok = tokenizer && options_for_tokenizer(o, tokenizer, err) && corpus_open(&corpus, costs, true, err);
    if (ok) describe_data(&corpus, notes);
    *capacity = corpus.capacity;
    corpus_close(&corpus);
    tokenizer_close(tokenizer);
    return ok;
}

static bool plan(Options *o, const ModelFiles *files, Text *notes, Error *err) {
    bool on_gpu = o->device == DEVICE_CUDA || (o->device == DEVICE_AUTO && gpu_is_present(err));
    const Backend *gpu = on_gpu ? cuda_backend(&(CudaOptions){.local_ranks = 1}, err) : NULL;
    int ranks_per_node = o->ranks_per_node ? (int)o->ranks_per_node : USUAL_RANKS_PER_NODE;
    int64_t total = H100_BYTES;
    if (gpu) total = gpu->memory_bytes;
    if (!on_gpu) total = cpu_backend(1, 1)->memory_bytes;
    int64_t room = memory_room(o, total, on_gpu, (int)min64(o->world_size, ranks_per_node));

    Capacity capacity = capacity_from_flags(o);
    if (on_gpu && !check_model_for_gpu(o->config, err)) return false;
    if (!measure_data(o, &capacity, notes, err) || !check_longest_sample(o->config, capacity.longest, err))
        return false;

    Settings s = settings_from(o, capacity, (World){0, (int)o->world_size}, on_gpu, true);
    s.plan.ranks_per_node = ranks_per_node;
    bool fits = memory_fit(&files->network, &s, room);
    int64_t limit = memory_limit(&files->network, &s, room);
    Error misfit;
    if (!fits) advise_on_memory(&files->network, s, room, &misfit);
    Memory memory = memory_measure(&files->network, &s, 0);
    Plans plans;
    bool ok = plans_compile(&plans, &memory, &s, err);
    if (ok && o->json) print_json(&files->parameters, &plans, &memory, &s, limit, fits ? NULL : &misfit);
    if (ok && !o->json) print_summary(o, &files->parameters, &plans, &memory, &s, notes, fits ? NULL : &misfit);
    plans_free(&plans);
    memory_free(&memory);
    return ok;
}

int command_plan(Options *options) {
    ModelFiles files;
    Text notes = {0};
    Error err;
    bool ok = model_files_open(&files, options, FOR_TRAINING, &err) && plan(options, &files, &notes, &err);
    free(notes.data);
    model_files_close(&files);
    return ok ? 0 : error_report(&err, EXIT_BAD_INPUT);
}
