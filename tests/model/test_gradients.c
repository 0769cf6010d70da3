/* The whole backward pass against finite differences of the forward pass, for every array of every family of model. */
#include <math.h>

#include "base/random.h"
#include "tests/support/training.h"
#include "train/step.h"

typedef struct {
    const char *name, *config, *flags;
} Case;

static const Case cases[] = {
    {"Qwen2 and the large ViT, with drop path", QWEN2_WITH_LARGE_VIT, "--drop_path_rate 0.4 --grad_checkpoint True"},
    {"tied Qwen3, resized, shuffled as in v1", QWEN3_TIED,
     "--force_image_size 84 --ps_version v1 --vision_select_layer -2"},
    {"experts with the balance loss", MOE_CHOOSING_ALL,
     "--router_aux_loss_coef 1 --freeze_backbone True --unfreeze_vit_layers -1"},
    {"LoRA everywhere, with dropout", MOE_CHOOSING_ALL,
     "--tuner_type lora --lora_rank 3 --lora_alpha 2 --lora_dropout 0.25 --freeze_vit False --freeze_aligner False"},
    {"LoRA on dense layers", QWEN2_WITH_LARGE_VIT, "--use_llm_lora 2 --use_backbone_lora 3 --unfreeze_lm_head True"},
};

static World world;

typedef struct {
    Options options;
    Job job;
    Corpus corpus;
} Subject;

static void open_subject(Subject *s, const Case *c) {
    char *words = (char *)string(
             FIXTURE "/flags.json --device cpu --index_cache none --per_device_train_batch_size 2 --chunk_rows 32 "
                     "--max_dynamic_patch 2 --model_name_or_path %s %s",
             random_model(c->config, ""), c->flags),
         *argv[64];
    int argc = 0;
    while ((argv[argc] = strtok_r(words, " ", &words))) argc++;
    Error err;
    assert_ok(options_parse(&s->options, "train", argc, argv, &err) && options_for_ranks(&s->options, 1, &err) &&
                  job_open(&s->job, &s->options, world, true, &err) && corpus_open(&s->corpus, &s->job, true, &err) &&
                  job_prepare(&s->job, s->corpus.capacity, &err),
              err);
    job_load(&s->job, NULL);
}

/* Of one step, with the same draws each time. It adds to the gradient. */
static double loss_of(Subject *s, const Pack *pack, Vote *total) {
    *total = job_pass(&s->job, (Feed){.single = pack, .packs = 1, .key = 5, .training = true});
    return (total->loss + total->balance_loss) / total->weight;
}

static float *field_of(Subject *s, int buffer, Field field) { return s->job.memory.engine->state[buffer][field]; }

/* Along an array's own gradient, the slope of the loss is that gradient's length. */
static void check_array(Subject *s, const Pack *pack, Param param, const float *gradient) {
    const Parameters *p = &s->job.files.parameters;
    ParamArray array = p->arrays[param];
    int64_t count = array.size * max64(p->buffers[array.buffer].experts, 1), stride = expert_stride(p, param);
    float *weights = field_of(s, array.buffer, FIELD_WEIGHTS), *saved = NEW(float, count);
    double length = 0, losses[2], step = 4e-3;
#define AT(i) (array.offset + (i) / array.size * stride + (i) % array.size)
    for (int64_t i = 0; i < count; i++) saved[i] = weights[AT(i)], length = hypot(length, gradient[AT(i)]);
    for (int side = 0; side < 2; side++) {
        for (int64_t i = 0; i < count; i++) /* a gradient of zero is checked along a random direction */
            weights[AT(i)] = saved[i] + (float)((side ? step : -step) *
                                                (length ? gradient[AT(i)] / length : random_uniform(1, i) - 0.5));
        losses[side] = loss_of(s, pack, &(Vote){0});
    }
    for (int64_t i = 0; i < count; i++) weights[AT(i)] = saved[i];
    free(saved);
    double slope = (losses[1] - losses[0]) / (2 * step);
    if (!(fabs(slope - length) <= 5e-3 * length + 1.5e-4))
        fail_msg("array %d of %s: the slope is %g and the gradient %g", param, p->buffers[array.buffer].name, slope,
                 length);
}

static void backward_is_the_derivative(void **state) {
    Subject s;
    open_subject(&s, *state);
    const Parameters *p = &s.job.files.parameters;
    Pack pack;
    Error err;
    assert_ok(dataset_load(s.corpus.train.dataset, 2, &pack, &err), err);
    assert_true(pack.tiles > 1);
    for (int b = 0; b < p->n_buffers; b++) /* away from the zeros and ones of fresh weights */
        for (int64_t i = 0; i < p->buffers[b].size; i++)
            field_of(&s, b, FIELD_WEIGHTS)[i] += 0.3f * (random_uniform(b, i) - 0.5f);

    Vote total;
    loss_of(&s, &pack, &total);
    float **gradients = NEW(float *, p->n_buffers);
    for (int b = 0; b < p->n_buffers; b++) {
        gradients[b] = NEW(float, p->buffers[b].size);
        for (int64_t i = 0; p->buffers[b].trained && i < p->buffers[b].size; i++)
            gradients[b][i] = field_of(&s, b, FIELD_GRADIENT)[i] / (float)total.weight;
    }
    int checked = 0;
    for (Param param = 1; param < p->n_arrays; param++)
        if (p->buffers[buffer_of(p, param)].trained)
            check_array(&s, &pack, param, gradients[buffer_of(p, param)]), checked++;
    assert_true(checked > 30);
    for (int b = 0; b < p->n_buffers; b++) free(gradients[b]);
    free(gradients);
    pack_free(&pack);
    corpus_close(&s.corpus);
    job_close(&s.job);
    options_free(&s.options);
}

int main(void) {
    Error err;
    setenv("OMP_NUM_THREADS", "1", 1);
    if (!watchdog_start(&world, 300, NULL, &err)) return error_report(&err, 1);
    struct CMUnitTest tests[COUNT_OF(cases)];
    for (int i = 0; i < COUNT_OF(cases); i++)
        tests[i] = (struct CMUnitTest){cases[i].name, backward_is_the_derivative, .initial_state = (void *)&cases[i]};
    return watchdog_finish(cmocka_run_group_tests(tests, NULL, NULL));
}
