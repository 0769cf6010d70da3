#include "model/families/families.h"

#include <stdlib.h>

#include "base/memory.h"
#include "model/families/family.h"

static const Family *const FAMILIES[] = {&INTERNVL_ORIGINAL, &INTERNVL_HF, &QWEN,   &LLAMA, &SMOLVLM, &GEMMA3,
                                         &GEMMA3_TEXT,       &QWEN3_VL,    &QWEN3_5};

static const Family *find_family(Section top) {
    const Family *found = NULL;
    Text known = {0};
    for (int i = 0; i < COUNT_OF(FAMILIES); i++) {
        const char *const *types = FAMILIES[i]->model_types;
        for (int t = 0; t < MAX_MODEL_TYPES && types[t]; t++) {
            if (is_word(top, "model_type", "", types[t])) found = FAMILIES[i];
            text_printf(&known, "%s %s", known.size ? "," : "lockstep trains these:", types[t]);
        }
    }
    require(top, found != NULL, "model_type", known.data);
    free(known.data);
    return found;
}

Config *config_read(const char *folder, Error *err) {
    Config *config = NEW(Config, 1);
    config->files = json_object();
    ConfigReader reader = {.folder = folder, .files = config->files, .err = err};
    Section top = section_of_file(&reader, "config.json");
    require(top, !has_key(top, "quantization_config"), "quantization_config", "use a model that is not quantised");
    config->family = find_family(top);
    if (config->family) config->family->read(top, config);
    config->dtype = read_word(top, either(top, "torch_dtype", "dtype"), config->dtype);
    if (!reader.failed) return config;
    config_free(config);
    return NULL;
}

Config *config_assume(void) {
    Config *config = NEW(Config, 1);
    config->dtype = "float32";
    internvl_assume(config);
    return config;
}

void config_free(Config *config) {
    if (!config) return;
    json_decref(config->files);
    json_decref(config->image_flags);
    free(config);
}

bool config_read_processor(const Config *config, const char *folder, Processor *processor, Error *err) {
    *processor = (Processor){0};
    if (!config->family || !config->family->read_processor) return true;
    ConfigReader reader = {.folder = folder, .files = json_object(), .err = err};
    *processor = config->family->read_processor(&reader, config);
    json_decref(reader.files);
    return !reader.failed;
}

json_t *config_files_for_saving(const Config *config, const char *folder, Trained trained, Error *err) {
    static const char *const of_processor[] = {PROCESSOR_FILE, IMAGE_PROCESSOR_FILE, VIDEO_PROCESSOR_FILE};
    ConfigReader reader = {.folder = folder, .files = json_deep_copy(config->files), .err = err};
    for (int i = 0; config->vision.layers && i < COUNT_OF(of_processor); i++) optional_file(&reader, of_processor[i]);
    if (reader.failed) {
        json_decref(reader.files);
        return NULL;
    }
    config->family->write(reader.files, config, trained);
    return reader.files;
}
