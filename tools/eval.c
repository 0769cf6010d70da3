/* `lockstep eval`: the loss and the accuracy of a model or an adapter on held-out data, sharded like training. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/console.h"
#include "dist/agree.h"
#include "tools/commands.h"
#include "train/evaluate.h"
#include "train/output/describe.h"
#include "train/reference.h"

static bool evaluate_and_print(Job *job, Error *err) {
    Text notes = {0};
    describe_device(job, &notes);
    text_printf(&notes, "Template: %s\n", options_describe_template(job->options).text);
    describe_data(&job->corpus, &notes);
    const Options *o = job->options;
    if (has_reference(o) && !o->adapters && !o->ref_model)
        text_printf(&notes, "Warning: the model is its own reference, so every reward is 0; give the model that it was "
                            "trained from as --ref_model\n");
    reference_describe(job, &notes);
    if (job->world.rank == 0) console_note("%s", notes.data);
    free(notes.data);
    Evaluation result;
    if (!reference_score_and_load(job, 0, err) || !evaluate(job, NULL, &result, err)) return false;
    if (!isfinite(result.loss)) return fail(err, "the loss is not finite; --debug names the tensor");
    if (job->world.rank > 0) return true;

    ScheduleSize size = job->corpus.eval.size;
    json_t *line =
        json_pack("{sf sI sI sf sf}", "eval_loss", result.loss, "samples", (json_int_t)size.samples, "tokens",
                  (json_int_t)size.tokens, "token_acc", result.token_acc, "exact_match", result.exact_match);
    set_pair_metrics(line, o, &result.pairs);
    json_dumpf(line, stdout, JSON_REAL_PRECISION(9));
    putchar('\n');
    json_decref(line);
    return true;
}

int command_eval(Options *options, World world) {
    Job job;
    Error err;
    int status = EXIT_BAD_INPUT;
    if (job_open(&job, options, world, false, &err) && job_open_data(&job, &err) &&
        job_prepare(&job, job.corpus.capacity, &err))
        status = evaluate_and_print(&job, &err) ? 0 : EXIT_JOB_FAILED;
    job_close(&job);
    return status ? report_agreed(world, &err, status) : 0;
}
