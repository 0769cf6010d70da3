/* Each whole unit in bf16, on the simulated device and on the CPU. Over a whole model rounding errors grow until they
 * could hide a bug, so here every unit starts from the CPU's activations, and uses the CPU's choices of experts. */
#include "tests/support/training.h"

#include <math.h>

#include "base/random.h"
#include "train/memory.h"

static const double BOUND = 1.0 / 64; /* of an error's norm, over the norm of what the unit added */

/* Both sides have the same layout, all in one pinned block that the host can read. */
typedef struct {
    const Backend *backend;
    Stream *stream;
    Model *model;
    Arena arena;
    void **weights; /* by buffer */
    float **gradients;
} Bench;

static void lay_out(Bench *s, const Parameters *p) {
    model_lay_out(s->model, &s->arena, &s->arena);
    for (int b = 0; b < p->n_buffers; b++) {
        s->weights[b] = arena_take(&s->arena, FOR_WEIGHTS, p->buffers[b].size * type_bytes(TYPE_BF16));
        s->gradients[b] = arena_take(&s->arena, FOR_GRADIENTS, p->buffers[b].size * sizeof(float));
    }
}

static Bench open_bench(const Backend *backend, ModelFiles *files, const ModelOptions *options, const Pack *pack) {
    const Parameters *p = &files->parameters;
    Bench s = {.backend = backend,
               .stream = backend->stream_create(false),
               .model = model_create(&files->network, options),
               .arena = {0},
               .weights = NEW(void *, p->n_buffers),
               .gradients = NEW(float *, p->n_buffers)};
    lay_out(&s, p);
    s.arena = (Arena){.block = memset(backend->allocate(SPACE_PINNED, s.arena.peak), 0, s.arena.peak)};
    lay_out(&s, p);
    model_start(s.model, backend, s.stream);
    model_take_pack(s.model, 0, pack, true, 1);
    Error err;
    for (int b = 0; b < p->n_buffers; b++)
        assert_ok(weights_read(p, &files->source, b, (Range){0, p->buffers[b].size}, TYPE_BF16, s.weights[b], &err),
                  err);
    return s;
}

static void close_bench(Bench *s) {
    s->backend->release(SPACE_PINNED, s->arena.block);
    s->backend->stream_destroy(s->stream);
    model_destroy(s->model);
    free(s->weights);
    free(s->gradients);
}

/* Three blocks of one layout. */
typedef struct {
    const char *unit, *before, *want, *got;
    int compared;
    double worst;
} Comparison;

/* `array` is in the CPU's block. */
static void compare(Comparison *c, const char *name, const void *array, int64_t count, Type type) {
    ptrdiff_t at = (const char *)array - c->want;
    double error = 0, change = 0;
    for (int64_t i = 0; i < count; i++) {
        double want = load_element(array, i, type);
        error += pow(load_element(c->got + at, i, type) - want, 2);
        change += pow(load_element(c->before + at, i, type) - want, 2);
    }
    if (!(error <= BOUND * BOUND * change)) fail_msg("%s: %s is off by %g", c->unit, name, sqrt(error / change));
    if (change > 0) {
        c->compared++;
        c->worst = fmax(c->worst, sqrt(error / change));
    }
}

static void compare_results(Comparison *c, const Bench *cpu, const Pack *pack) {
    const Network *n = model_network(cpu->model, 0);
    const Decoder *decoder = &n->decoder;
    const Tower *tower = &n->tower;
    int64_t text = pack->rows * decoder->config->width, vision = pack->tiles * tower->tile.rows * tower->config->width;
    compare(c, "the text", decoder->input, text, TYPE_BF16);
    for (int l = 0; l < decoder->config->layers; l++) compare(c, "the text", decoder->layers[l].y, text, TYPE_BF16);
    for (int l = 0; l < tower->n_layers; l++) compare(c, "the tiles", tower->layers[l].x, vision, TYPE_BF16);
    compare(c, "the tiles", tower->unnormed, vision, TYPE_BF16);
    compare(c, "the features", tower->features, vision, TYPE_BF16);
    compare(c, "the text's gradient", decoder->d_residual, text, TYPE_BF16);
    compare(c, "the losses", n->output.losses, pack->rows - pack->n_samples, TYPE_F32);
    const Parameters *p = n->parameters;
    for (int i = 1; i < p->n_arrays; i++) {
        ParamArray array = p->arrays[i];
        const Buffer *buffer = &p->buffers[array.buffer];
        for (int64_t e = 0; e < max64(buffer->experts, 1); e++) {
            int64_t first = e * expert_stride(p, i) + array.offset;
            compare(c, strf("the gradient at %ld of %s", first, buffer->name).text,
                    cpu->gradients[array.buffer] + first, array.size, TYPE_F32);
        }
    }
}

/* Every layer is recomputed, so all that have experts keep their choices in the same scratch. */
static void copy_choices(const Bench *cpu, const Bench *gpu, const Pack *pack) {
    const Decoder *from = &model_network(cpu->model, 0)->decoder, *to = &model_network(gpu->model, 0)->decoder;
    for (int l = 0; l < from->config->layers; l++)
        if (from->layers[l].has_experts)
            memcpy(to->layers[l].router.choices, from->layers[l].router.choices,
                   pack->rows * from->config->moe.top_k * sizeof(Choice));
}

static void compare_units(Bench *cpu, Bench *gpu, const Pack *pack) {
    const Outline *outline = model_outline(cpu->model, true);
    const Network *n = model_network(cpu->model, 0);
    char *before = NEW(char, cpu->arena.peak);
    Comparison c = {.before = before, .want = cpu->arena.block, .got = gpu->arena.block};
    for (int s = 0; s < outline->n_stages; s++) {
        if (outline->stages[s].continues)
            copy_choices(cpu, gpu, pack);
        else
            memcpy(gpu->arena.block, memcpy(before, cpu->arena.block, cpu->arena.peak), cpu->arena.peak);
        model_run(cpu->model, true, s, 0, (const void *const *)cpu->weights, cpu->gradients);
        model_run(gpu->model, true, s, 0, (const void *const *)gpu->weights, gpu->gradients);
        wait_for_stream(&(Pass){.backend = gpu->backend, .stream = gpu->stream});
        c.unit = string("%s %s", outline->stages[s].backward ? "backward" : "forward", outline->stages[s].name);
        if (s + 1 == outline->n_stages || !outline->stages[s + 1].continues) compare_results(&c, cpu, pack);
    }
    print_message("%d arrays, the worst off by %.2g\n", c.compared, c.worst);
    assert_true(c.compared >= n->parameters->n_arrays);
    free(before);
}

/* Two samples, with a tile each, that pass several of attention's blocks and of the model's chunks. */
static void assert_units_agree(const char *folder) {
    enum { ROWS = 221, TILES = 2, SIDE = 56, IMAGE_TOKEN = 405 };
    static int32_t tokens[ROWS];
    static uint8_t pixels[TILES * SIDE * SIDE * 3];
    for (int i = 0; i < ROWS; i++) tokens[i] = i % 150 < 4 ? IMAGE_TOKEN : (int32_t)random_below(1, i, IMAGE_TOKEN);
    for (int i = 0; i < COUNT_OF(pixels); i++) pixels[i] = (uint8_t)random_below(2, i, 256);
    Pack pack = {.n_samples = 2,
                 .rows = ROWS,
                 .tiles = TILES,
                 .samples = (PackedSample[]){{.rows = 150, .tiles = 1}, {.id = 1, .rows = ROWS - 150, .tiles = 1}},
                 .tokens = tokens,
                 .labels = tokens,
                 .pixels = pixels};

    Options o;
    ModelFiles files;
    Error err;
    char *flags[] = {(FIXTURE "/flags.json"), "--model_name_or_path", (char *)folder, "--bf16", "True"};
    assert_ok(options_parse(&o, "train", COUNT_OF(flags), flags, &err) && options_for_ranks(&o, 1, &err) &&
                  model_files_open(&files, &o, WITH_WEIGHTS | FOR_TRAINING, &err),
              err);
    ModelOptions m = settings_from(&o, (Capacity){.rows = ROWS, .tiles = TILES, .samples = 2, .longest = 150},
                                   (World){0, 1}, true, true)
                         .model;
    m.image_token = IMAGE_TOKEN;
    m.packs_in_flight = 1;
    m.chunk_rows = 160;
    m.recompute_layers = MAX_LAYERS; /* so that attention's lse, whose units differ, stay within a unit */
    const Backend *device = cuda_backend(&(CudaOptions){.local_ranks = 1}, &err);
    assert_ok(device, err);
    Bench cpu = open_bench(cpu_backend(1, 1), &files, &m, &pack), gpu = open_bench(device, &files, &m, &pack);
    compare_units(&cpu, &gpu, &pack);
    close_bench(&cpu);
    close_bench(&gpu);
    model_files_close(&files);
    options_free(&o);
}

static void the_fixtures_units_agree(void **state) {
    (void)state;
    assert_units_agree(FIXTURE "/model");
}

static void so_do_those_with_heads_of_128_biases_and_a_tied_table(void **state) {
    (void)state;
    assert_units_agree(random_model(
        "{'model_type': 'internvl_chat', 'vision_config': {'hidden_size': 128, 'num_attention_heads': 1, "
        "'num_hidden_layers': 1, 'intermediate_size': 72, 'image_size': 56, 'patch_size': 14, 'norm_type': 'rms_norm', "
        "'qkv_bias': false, 'qk_normalization': true, 'initializer_factor': 0.5}, 'llm_config': {'model_type': "
        "'qwen2', "
        "'hidden_size': 72, 'num_hidden_layers': 1, 'num_attention_heads': 2, 'num_key_value_heads': 1, 'head_dim': "
        "128, "
        "'intermediate_size': 100, 'vocab_size': 411, 'initializer_range': 0.1, 'tie_word_embeddings': true}}",
        ""));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_fixtures_units_agree),
        cmocka_unit_test(so_do_those_with_heads_of_128_biases_and_a_tied_table),
    };
    setenv("LOCKSTEP_BUILD", built("sim"), 1);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
