/* The flags for pictures: their defaults from the model's files, those that it refuses, and the format that data/ will
 * follow. */
#include <math.h>
#include <stdlib.h>

#include "base/path.h"
#include "model/families/families.h"
#include "train/flags/flags.h"

/* The flags that say how a model sees pictures. */
static const char IMAGE_FLAGS[] =
    "force_image_size vision_select_layer ps_version dynamic_image_size use_thumbnail min_dynamic_patch "
    "max_dynamic_patch max_pixels pad2square normalize_type stored_pixels do_image_splitting image_longest_edge "
    "image_min_token_num image_max_token_num bbox_format";
/* The flags that a vision model takes only if they are among its own_flags. A language model ignores them all. */
static const char FAMILY_FLAGS[] =
    "force_image_size vision_select_layer ps_version dynamic_image_size use_thumbnail min_dynamic_patch "
    "max_dynamic_patch pad2square normalize_type drop_path_rate do_image_splitting image_longest_edge "
    "image_min_token_num image_max_token_num bbox_format";
/* The flags that say how the vision tower feeds the projector. */
static const char WIRING_FLAGS[] = "vision_select_layer ps_version";

/* The values of --normalize_type. */
static const struct {
    const char *name;
    float mean[3], std[3];
} NORMALIZATIONS[] = {
    {"imagenet", .mean = {0.485f, 0.456f, 0.406f}, .std = {0.229f, 0.224f, 0.225f}},
    {"clip", .mean = {0.4814546f, 0.4578275f, 0.40821073f}, .std = {0.2686295f, 0.2613025f, 0.2757711f}},
    {"siglip", .mean = {0.5f, 0.5f, 0.5f}, .std = {0.5f, 0.5f, 0.5f}},
};

static bool has_vision(const Options *options) { return options->config->vision.layers > 0; }

bool model_takes(const Options *options, const char *flag) {
    return !has_vision(options) || word_index(FAMILY_FLAGS, flag) < 0 ||
           word_index(options->config->own_flags, flag) >= 0;
}

/* Defaults */

static void imply_json(Options *options, const char *name, const json_t *value) {
    if (json_is_array(value)) value = json_array_get(value, 0);
    if (json_is_string(value)) flag_imply(options, name, json_string_value(value));
    if (json_is_number(value)) flag_imply(options, name, strf("%.17g", json_number_value(value)).text);
    if (json_is_boolean(value)) flag_imply(options, name, json_is_true(value) ? "True" : "False");
}

static void imply_flags(Options *options, const char *names, const json_t *values) {
    for (Str name; next_word(&names, &name);) imply_json(options, name.text, json_member(values, name.text));
}

/* Those that lockstep saved with a model or an adapter, if it did. */
static bool imply_saved_image_flags(Options *options, const char *folder, Error *err) {
    Path path = path_join(folder, IMAGE_FLAGS_FILE);
    if (!path_exists(path.text)) return true;
    json_t *values = json_read_object(path.text, err);
    if (!values) return false;
    imply_flags(options, IMAGE_FLAGS, values);
    json_decref(values);
    return true;
}

static bool imply_normalization(Options *options, const Processor *processor, Error *err) {
    for (int i = 0; i < COUNT_OF(NORMALIZATIONS); i++) {
        float distance = 0;
        for (int c = 0; c < 3; c++)
            distance += fabsf(processor->mean[c] - NORMALIZATIONS[i].mean[c]) +
                        fabsf(processor->std[c] - NORMALIZATIONS[i].std[c]);
        if (distance < 1e-3f && flag_imply(options, "normalize_type", NORMALIZATIONS[i].name)) return true;
    }
    return flag_given(options, "normalize_type") ||
           fail(err,
                "%s: the processor's image_mean and image_std are none of imagenet, clip and siglip; "
                "mend them, or give --normalize_type",
                escaped(options->model_name_or_path).text);
}

static bool check_tile_tokens(const Options *options, int64_t stated, Error *err) {
    int64_t side = options->data.force_image_size, tokens = tile_shape(options->config, side).tokens;
    return !stated || stated == tokens || flag_given(options, "force_image_size") ||
           fail(err,
                "%s: processor_config.json has an image_seq_length of %ld, but a tile of %ld pixels gives %ld; "
                "mend it, or give --force_image_size",
                escaped(options->model_name_or_path).text, stated, side, tokens);
}

static bool imply_processor(Options *options, Error *err) {
    const char *model = options->model_name_or_path;
    Processor processor;
    bool ok = config_read_processor(options->config, model, &processor, err);
    if (folder_has(model, IMAGE_FLAGS_FILE)) json_object_del(processor.flags, "use_thumbnail"); /* it cannot say no */
    imply_flags(options, IMAGE_FLAGS, processor.flags);
    ok = ok && (!processor.flags || imply_normalization(options, &processor, err)) &&
         check_tile_tokens(options, processor.tile_tokens, err);
    json_decref(processor.flags);
    return ok;
}

/* The first release saved its flags for pictures, and none for prompts, beside a processor that it left stale. */
static bool imply_as_model_sees(Options *options, Error *err) {
    const char *model = options->model_name_or_path;
    if (!imply_saved_image_flags(options, model, err)) return false;
    imply_flags(options, IMAGE_FLAGS, options->config->image_flags);
    bool is_stale = folder_has(model, IMAGE_FLAGS_FILE) && !folder_has(model, PROMPT_FLAGS_FILE);
    return is_stale || imply_processor(options, err);
}

/* `init` saves the flags for pictures too, but no weight has seen one. */
static bool was_trained_here(const char *model) {
    return folder_has(model, IMAGE_FLAGS_FILE) &&
           (folder_has(model, PROMPT_FLAGS_FILE) || folder_has(model, "trainer_state.json"));
}

static void imply_swift_variables(Options *options) {
    static const char *const variables[][2] = {{"max_dynamic_patch", "MAX_NUM"}, {"force_image_size", "INPUT_SIZE"}};
    for (int i = 0; i < COUNT_OF(variables); i++)
        if (getenv(variables[i][1])) flag_imply(options, variables[i][0], getenv(variables[i][1]));
}

/* ms-swift's variables for Qwen-VL. Of two for one flag, the later wins. */
static bool imply_qwen_variables(Options *options, Error *err) {
    static const struct {
        const char *name, *flag;
        bool in_pixels;
    } variables[] = {
        {"MIN_PIXELS", "image_min_token_num", true},  {"IMAGE_MIN_TOKEN_NUM", "image_min_token_num", false},
        {"MAX_PIXELS", "image_max_token_num", true},  {"IMAGE_MAX_TOKEN_NUM", "image_max_token_num", false},
        {"QWENVL_BBOX_FORMAT", "bbox_format", false},
    };
    int64_t side = options->config->vision.image_size;
    for (int i = 0; i < COUNT_OF(variables); i++) {
        const char *value = getenv(variables[i].name), *flag = variables[i].flag;
        if (!value || !value[0] || flag_given(options, flag)) continue;
        char *end;
        long pixels = strtol(value, &end, 10);
        Str text = variables[i].in_pixels && !*end ? strf("%ld", pixels / (side * side)) : escaped(value);
        if (!flag_imply(options, flag, text.text))
            return fail(err, "$%s is %s, which gives no value that --%s takes; mend it, or unset it", variables[i].name,
                        escaped(value).text, flag);
    }
    return true;
}

/* Each source overrides those before it. InternVL's own trainer goes by its flags alone. ms-swift keeps the config's
 * wiring, and tiles by the processor or by its variables. */
bool pictures_imply(Options *options, Error *err) {
    bool by_swift_rules = asks_for_swift_rules(options);
    bool swift_tiles = (options->from_swift || by_swift_rules) && model_takes(options, "dynamic_image_size");
    bool by_processor = template_tiles_by_processor(options) && has_vision(options);
    bool by_files = !options->config->trains_by_flags || command_is(options, "eval generate init merge");
    if (swift_tiles) {
        flag_imply(options, "dynamic_image_size", "True");
        flag_imply(options, "use_thumbnail", "True");
    }
    if (options->from_swift && !options->legacy_flags) imply_flags(options, WIRING_FLAGS, options->config->image_flags);
    if (by_files || (by_swift_rules && was_trained_here(options->model_name_or_path))) {
        if (!imply_as_model_sees(options, err)) return false;
    } else if (swift_tiles && by_processor && !imply_processor(options, err)) {
        return false;
    }
    if ((by_files || by_swift_rules) && options->adapters && !imply_saved_image_flags(options, options->adapters, err))
        return false;
    if (swift_tiles && !by_processor && !command_is(options, "merge")) imply_swift_variables(options);
    bool sees_whole = options->config->image.tiling == TILING_WHOLE;
    return !sees_whole || command_is(options, "merge") || imply_qwen_variables(options, err);
}

json_t *options_image_flags(const Options *options) {
    json_t *values = json_object();
    const char *names = IMAGE_FLAGS;
    for (Str name; next_word(&names, &name);)
        if (model_takes(options, name.text) || json_member(options->config->image_flags, name.text))
            json_object_set_new(values, name.text, flag_value(options, flag_named(name.text)));
    return values;
}

void model_describe_rewiring(const Options *options, Text *appended) {
    const char *names = WIRING_FLAGS;
    for (Str name; next_word(&names, &name);) {
        const json_t *own = json_member(options->config->image_flags, name.text);
        json_t *used = flag_value(options, flag_named(name.text));
        if (own && !flag_given(options, name.text) && !json_equal(own, used)) {
            char *value = json_dumps(own, JSON_ENCODE_ANY);
            text_printf(appended,
                        "Warning: the default of --%s replaces what config.json says. Give --%s %s to keep that\n",
                        name.text, name.text, escaped(value).text);
            free(value);
        }
        json_decref(used);
    }
    const char *style = options->conv_style;
    const char *own_style = json_member_string(options->config->image_flags, "conv_style", style);
    if (style && !flag_given(options, "conv_style") && strcmp(own_style, style) != 0)
        text_printf(appended,
                    "Warning: config.json names the template %s, which lockstep lacks, so the model is taught %s. "
                    "Give --conv_style %s if that is meant\n",
                    escaped(own_style).text, style, style);
}

void model_describe_blurring(const Options *options, Text *appended) {
    int64_t side = options->data.force_image_size;
    if (options->data.max_pixels <= 0 || !has_vision(options)) return;
    if (options->config->image.tiling != TILING_BY_ASPECT || options->data.dynamic_image_size) return;
    text_printf(appended,
                "Warning: --max_pixels only blurs here, and saves no token or memory: every picture is then resized to "
                "%ld x %ld. Leave it out\n",
                side, side);
}

/* Checks, and what data/ needs */

static Str as_flags(const char *names) {
    Str flags = {""};
    for (Str name; next_word(&names, &name);) flags = strf("%s --%s", flags.text, name.text);
    return flags;
}

/* Another family's flag passes only at its default, or at this model's value, since `replay` gives every flag. */
static bool check_family_flags(const Options *options, Error *err) {
    Options usual;
    flags_start(&usual, options->command);
    imply_flags(&usual, IMAGE_FLAGS, options->config->image_flags);
    const char *names = FAMILY_FLAGS;
    bool ok = true;
    for (Str name; ok && next_word(&names, &name);) {
        if (model_takes(options, name.text) || !flag_given(options, name.text)) continue;
        Text given = {0}, fixed = {0};
        flag_print(options, flag_named(name.text), &given);
        flag_print(&usual, flag_named(name.text), &fixed);
        if (strcmp(given.data, fixed.data) != 0)
            ok = fail(err, "%s: this model cannot take that; leave it out%s%s", given.data,
                      options->config->own_flags[0] ? ". Its own flags for pictures are" : "",
                      as_flags(options->config->own_flags).text);
        free(given.data);
        free(fixed.data);
    }
    options_free(&usual);
    return ok;
}

static void note_flags_without_effect(Options *options) {
    const char *names = FAMILY_FLAGS;
    for (Str name; next_word(&names, &name);)
        if (flag_given(options, name.text) && (!has_vision(options) || !model_takes(options, name.text)))
            flag_has_no_effect(options, name.text);
}

static void set_normalization(ImageFormat *image, const char *normalize_type) {
    for (int i = 0; i < COUNT_OF(NORMALIZATIONS); i++) {
        if (strcmp(NORMALIZATIONS[i].name, normalize_type) != 0) continue;
        memcpy(image->mean, NORMALIZATIONS[i].mean, sizeof image->mean);
        memcpy(image->std, NORMALIZATIONS[i].std, sizeof image->std);
    }
}

static bool settle_pictures(Options *options, Error *err) {
    const Config *config = options->config;
    int64_t side = options->data.force_image_size;
    int64_t layers = config->vision.layers, select = options->vision_select_layer;
    int64_t shuffle = config->connector.shuffle, cell = shuffle * config->vision.patch_size;
    if (!check_family_flags(options, err)) return false;
    if (model_takes(options, "force_image_size") && side % cell != 0)
        return fail(err, "--force_image_size %ld is not a whole number of %ld x %ld patches; use a multiple of %ld",
                    side, shuffle, shuffle, cell);
    if (flag_given(options, "down_sample_ratio") && fabs(options->down_sample_ratio * (double)shuffle - 1) > 1e-3)
        return fail(err, "--down_sample_ratio %g differs from the model's; use %g", options->down_sample_ratio,
                    1.0 / (double)shuffle);
    options->down_sample_ratio = 1.0 / (double)shuffle;
    options->vision_layers = vision_layers_up_to(config, select);
    if (options->vision_layers < 0 || options->vision_layers > layers)
        return fail(err, "--vision_select_layer %ld: this model has %ld vision layers; -1 is the last", select, layers);
    options->data.image = config->image;
    options->data.image.tile_tokens = tile_shape(config, side).tokens;
    if (model_takes(options, "normalize_type")) set_normalization(&options->data.image, options->normalize_type);
    return true;
}

bool model_settle(Options *options, Error *err) {
    options->data.vocabulary = options->config->text.vocabulary;
    note_flags_without_effect(options);
    if (!has_vision(options)) options->data.plain_boxes = false;
    return !has_vision(options) || settle_pictures(options, err);
}
