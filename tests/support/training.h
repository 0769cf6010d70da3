/* Training runs on the fixture, small models of other families, and ways to compare what runs leave behind. */
#pragma once
#include "base/number.h"
#include "model/files/safetensors.h"
#include "tests/support/support.h"

#define FIXTURE "tests/fixture"
#define INTERNVL2_5_FIXTURE FIXTURE "/internvl2_5"
#define LLAMA_FIXTURE FIXTURE "/llama"
#define SMOLVLM_FIXTURE FIXTURE "/smolvlm"
#define GEMMA_FIXTURE FIXTURE "/gemma3"
#define QWEN_VL_FIXTURE FIXTURE "/qwen3_vl"
#define QWEN3_5_FIXTURE FIXTURE "/qwen3_5"

/* `train` on the fixture, on the CPU, with all six samples in each step. Later flags override. */
const char *fixture_command(int ranks, const char *output, const char *flags);
/* Runs it into a new folder, and returns that. The first step's gradients go to gradients_of(folder). */
const char *train_fixture(int ranks, const char *flags);
const char *train_on(const char *fixture, int ranks, const char *flags); /* the same on any fixture */
const char *gradients_of(const char *output);

/* A model with random weights and the fixture's tokenizer. `config` is JSON in which ' stands for ". */
const char *random_model(const char *config, const char *flags);
extern const char QWEN2_WITH_LARGE_VIT[], QWEN3_TIED[], MOE_CHOOSING_ALL[], TEXT_ONLY[], SMALLEST[];
const char *text_records(void); /* a dataset with no picture */

json_t *read_json(const char *path);  /* lives until the program ends */
json_t *plan_json(const char *flags); /* what `plan --json` prints; likewise */
int logged_steps(const char *output);
double metric(const char *output, int step, const char *name);

/* A path is a safetensors file, or a folder with a model or an adapter. */
TensorFiles open_tensors(const char *path);
float *tensor_values(TensorFiles *files, const StoredTensor *tensor); /* release with free() */
/* Adds a tensor to the header, under any names and shapes, and may reorder its values in place. */
typedef void Rewrite(TensorHeader *header, const StoredTensor *tensor, float *values, const void *context);
const char *rewritten_model(const char *model, Rewrite *rewrite, const void *context); /* a new folder, in fp32 */
/* The largest |got - want| / |want| among the tensors of `want`. A tensor that is nearly zero is held to a tenth of the
 * typical size instead. With `origin`, sizes are distances from it. */
double worst_error(const char *got, const char *want, const char *origin);
void assert_same_file(const char *a, const char *b);
/* Losses, norms, rates, first gradients and final weights are transformers', to fp32's rounding. The folder
 * `reference` has those of a run that started from the weights in `origin`. */
void assert_matches(const char *output, const char *reference, const char *origin);
void assert_matches_fixture(const char *output);
/* The first step on a family's preference pairs, from its adapter. `loss` is the flags that pairs.json names it by. */
void assert_pairs_match_trl(const char *family, const char *loss, int ranks, const char *flags);

/* Writes a dataset of two samples of about 20 tokens, and returns its path. */
const char *two_short_records(void);
