/* `lockstep init` and `lockstep merge`: a model written piece by piece, with random weights or a merged adapter. */
#include <stdio.h>

#include "base/path.h"
#include "dist/agree.h"
#include "tools/commands.h"
#include "train/output/companions.h"
#include "train/output/save.h"
#include "train/output/targets.h"

static bool check_holds_no_model(const char *folder, Error *err) {
    static const char *const signs[] = {"config.json", "adapter_config.json", "model.safetensors",
                                        "model.safetensors.index.json"};
    for (int i = 0; i < COUNT_OF(signs); i++)
        if (folder_has(folder, signs[i]))
            return fail(err, "--output_dir %s already holds %s; remove it, or use another folder",
                        path_shown(folder).text, signs[i]);
    return true;
}

/* Merging needs no tokenizer and no template. With them, the result also says how it is to be prompted and stopped. */
static bool make_companions(ModelFiles *files, Options *options, Error *err) {
    Error unknown;
    Tokenizer *tokenizer = options->adapters ? tokenizer_open(options->model_name_or_path, &unknown) : NULL;
    bool has_template = tokenizer && options_for_tokenizer(options, tokenizer, &unknown);
    bool ok = companions_make(files, options, has_template ? tokenizer : NULL, err);
    if (ok && has_template && files->companion_notes.size) fputs(files->companion_notes.data, stdout);
    tokenizer_close(tokenizer);
    return ok;
}

static int export(Options *options, unsigned use, Error *err) {
    ModelFiles files;
    int status = EXIT_BAD_INPUT;
    if (model_files_open(&files, options, use, err) && check_holds_no_model(options->output_dir, err) &&
        check_export_target(options, err) && make_companions(&files, options, err))
        status = export_model(&files, options, options->output_dir, err) ? 0 : EXIT_JOB_FAILED;
    if (!status) printf("Wrote %s\n", path_shown(options->output_dir).text);
    model_files_close(&files);
    return status;
}

static int export_on_first_rank(Options *options, World world, unsigned use) {
    Error err = {""};
    watchdog_phase("saving", 0);
    int status = world.rank == 0 ? export(options, use, &err) : 0;
    share_from_first(world, "status", &status, sizeof status);
    return status && world.rank == 0 ? report_agreed(world, &err, status) : status;
}

int command_init(Options *options, World world) { return export_on_first_rank(options, world, 0); }

int command_merge(Options *options, World world) {
    if (options->adapters) return export_on_first_rank(options, world, WITH_WEIGHTS);
    return report_agreed(world, &(Error){"merge needs --adapters, the folder of a peft adapter"}, EXIT_BAD_INPUT);
}
