/* peft's adapter_config.json: what lockstep takes from one, and what peft needs in ours. */
#pragma once
#include "model/parameters.h"

/* Adds the files that hold the tensors of the adapter in this folder. */
bool adapter_files_add(TensorFiles *files, const char *folder, Error *err);
/* Reads folder/adapter_config.json into `options`, whose `lora.existing` tensors say which modules are adapted. A
 * setting that would change the mathematics is refused by name. Returns the file's object. */
json_t *adapter_config_read(const char *folder, const Config *model, ParameterOptions *options, Error *err);

/* An adapter that is to be saved: these buffers of the table. */
typedef struct {
    const Parameters *parameters;
    const int *buffers;
    int n_buffers;
} SavedAdapter;

/* A new object. `started_from` is the run's first config, or NULL. */
json_t *adapter_config_for_saving(SavedAdapter adapter, const json_t *started_from, const char *base_model);
/* Lines for start-up: whether all-linear took in the experts, which `targets_flag` can leave out, and whether peft will
 * be unable to load it. */
void adapter_describe(SavedAdapter adapter, const char *targets_flag, Text *appended);
