/* `lockstep repro`: a failure's signature, its controls, and then lockstep on the same input. */
#include "tools/repro/repro.h"

#include <stdio.h>
#include <stdlib.h>

#include "dist/agree.h"
#include "tools/commands.h"

enum { EXIT_NOT_REPRODUCED = 1 };

static Mechanism *mechanism_of(Outcome failure) {
    if (failure == CUT_IMAGE) return run_truncation;
    if (failure == FROZEN_LOADER) return run_preprocessing;
    return run_collectives;
}

/* Clears *reproduced unless the outcome is the one that the scenario expects. */
static bool show(Scenario *s, Mechanism *mechanism, bool *reproduced, Error *err) {
    Outcome outcome;
    if (!mechanism(s, &outcome, err)) return false;
    if (outcome != s->expected) {
        text_printf(&s->findings, "  NOT AS EXPECTED: the outcome is \"%s\", and the scenario says \"%s\".\n",
                    OUTCOME_NAMES[outcome], OUTCOME_NAMES[s->expected]);
        *reproduced = false;
    }
    if (s->findings.size && (!s->live || s->live->rank == 0)) fputs(s->findings.data, stdout);
    return true;
}

static bool show_controls(const Scenario *s, const char *path, bool *reproduced, Error *err) {
    json_t *controls = json_member(s->json, "controls");
    bool ok = true;
    for (size_t i = 0; ok && i < json_array_size(controls); i++) {
        Scenario control;
        ok = scenario_open(&control, path, json_array_get(controls, i), 0, err);
        if (ok) printf("\nControl: %s\n", escaped(control.name).text);
        ok = (ok && show(&control, mechanism_of(s->expected), reproduced, err)) ||
             fail_within(err, "control %zu", i + 1);
        scenario_close(&control);
    }
    return ok;
}

static void introduce(const Scenario *s) {
    char *about = escaped_copy(json_member_string(s->json, "about", ""));
    printf("%s\n%s%sThis reproduces a mechanism, not what happened on the reporter's machine.\n\n"
           "The signature, in a model of that trainer on %d rank%s%s\n",
           escaped(s->name).text, about, about[0] ? "\n" : "", s->ranks, s->ranks == 1 ? "" : "s",
           s->live ? ", live: if it stalls, the watchdog ends it with exit 3" : "");
    free(about);
}

static bool check_request(const Options *options, World world, Error *err) {
    if (options->arguments.count > 1) return fail(err, "repro takes one scenario; its flags go in its file");
    if (options->device == DEVICE_CUDA) return fail(err, "--device cuda: repro runs on the CPU; leave the flag out");
    return world.ranks == 1 || options->live || fail(err, "start repro as one process, or add --live");
}

static int list(World world) {
    Text text = {0};
    scenarios_list(&text);
    if (world.rank == 0) printf("`lockstep repro NAME` runs one of these, or a .json file of your own:%s\n", text.data);
    free(text.data);
    return 0;
}

int command_repro(Options *options, World world) {
    if (!options->arguments.count) return list(world);
    Scenario s = {0};
    Path path;
    Error err;
    bool reproduced = true;
    bool ok = check_request(options, world, &err) && scenario_find(options->arguments.items[0], &path, &err) &&
              scenario_open(&s, path.text, NULL, options->live ? world.ranks : 0, &err) &&
              (s.expected != FINISH || fail(&err, "%s: give the failure as its \"outcome\"", escaped(path.text).text));
    s.live = options->live ? &world : NULL;
    ok = agree(world, ok, &err);
    if (ok && world.rank == 0) introduce(&s);
    ok = ok && show(&s, mechanism_of(s.expected), &reproduced, &err) &&
         (s.live || (show_controls(&s, path.text, &reproduced, &err) && run_lockstep(&s, &err)));
    scenario_close(&s);
    if (!agree(world, ok, &err)) return report_agreed(world, &err, EXIT_BAD_INPUT);
    if (world.rank == 0) printf("\nThe failure was %sreproduced.\n", reproduced ? "" : "not ");
    return reproduced ? 0 : EXIT_NOT_REPRODUCED;
}
