/* What the parts of the option parser share. The rest of the program needs only train/options.h.
 * parse.c reads words and files, value.c stores them in the fields that table.c names, and settle.c, model.c,
 * pictures.c, tuner.c, template.c, preference.c and prompt.c then add the defaults and the checks. */
#pragma once
#include <stddef.h>

#include "train/options.h"

typedef enum {
    HEADING, /* starts a section. Its `allowed` lists the commands that take the flags below it. */
    SWITCH,
    INTEGER,
    REAL,
    BYTES,
    CHOICE, /* stored as its place in `allowed` */
    WORD,
    TEXT,   /* kept exactly as it is, and may be empty. A file of flags may give it as a JSON object. */
    PATH,   /* of an input, which is also sought beside the flag file that names it */
    OUTPUT, /* a path to write to */
    WORDS,
    PATHS,
    HARMLESS, /* accepted with any value, and has no effect */
    REFUSED,  /* unless its value is in `allowed`; `help` says why */
} FlagKind;

typedef enum {
    LOCAL,  /* may differ between ranks, or only settles another flag */
    JOB,    /* must be equal on every rank */
    RESULT, /* and changes the trained weights */
} FlagScope;

typedef struct {
    const char *names; /* the native one, then its aliases, with spaces between */
    FlagKind kind;
    FlagScope scope;
    size_t offset, size;  /* of its field in Options; a size of 0 means that it has none */
    const char *fallback; /* the default, as it would be typed; NULL leaves the field zero */
    const char *allowed;  /* an interval such as "[0, 1)", words with spaces between, or NULL for anything */
    const char *help;
} Flag;

extern const Flag FLAGS[];
extern const int N_FLAGS;

/* For lists of words with spaces between: takes the first word off *list, or returns false at its end. */
bool next_word(const char **list, Str *word);
int word_index(const char *list, const char *word); /* in any case; -1 if absent */

int truth_of(const char *text); /* 1, 0, or -1 if it is no boolean */

Str flag_name(const Flag *flag); /* the native one */
const Flag *flag_named(const char *name);
bool flag_serves(const Flag *flag, const char *command);

/* The value of a flag's field, as new JSON or as it would be typed. */
json_t *flag_value(const Options *options, const Flag *flag);
void flag_print(const Options *options, const Flag *flag, Text *appended);
/* Sets a flag as the user's own choice. The value is a JSON scalar or list, and null restores the default. `folder` is
 * that of the file which holds the value, or NULL. */
bool flag_give(Options *options, const char *name, const json_t *value, const char *folder, Error *err);
void flag_withdraw(Options *options, const char *name); /* as if it had not been given */
bool flag_given(const Options *options, const char *name);
/* Changes a flag's default. False, with the field unchanged, if it was given or cannot take the value. */
bool flag_imply(Options *options, const char *name, const char *text);
void flag_has_no_effect(Options *options, const char *name);
void flags_start(Options *options, const char *command); /* with every default */
/* Hands a block to the options, which free it with themselves. */
void *options_own(Options *options, void *block);

bool flags_read_words(Options *options, int argc, char **argv, Error *err);
bool flags_read_object(Options *options, const json_t *object, const char *folder, Error *err);

bool command_is(const Options *options, const char *commands); /* one of these, with spaces between */

bool deepspeed_apply(Options *options, Error *err);
/* Replaces a hub name in model_name_or_path by its folder in the local Hugging Face cache. */
bool hub_resolve(Options *options, Error *err);
bool hub_find(Options *options, const char *flag, const char **field, Error *err); /* the same for another flag */

/* model.c, in the order of their use. */
bool model_find(Options *options, Error *err); /* by its flag, or as the base of --adapters */
bool model_read_config(Options *options, Error *err);
void model_imply_type(Options *options); /* --bf16, as the config has it */
bool model_imply(Options *options, Error *err);

/* pictures.c */
bool model_takes(const Options *options, const char *flag); /* false for another family's */
bool pictures_imply(Options *options, Error *err);
bool model_settle(Options *options, Error *err);
void model_describe_rewiring(const Options *options, Text *appended); /* warns where a default overrides the config */
void model_describe_blurring(const Options *options, Text *appended); /* warns where --max_pixels saves nothing */

bool tuner_settle(Options *options, Error *err);

/* template.c chooses the template as far as it can without the tokenizer, and implies the defaults that follow. */
bool template_settle(Options *options, Error *err);
bool asks_for_swift_rules(const Options *options); /* by --model or --template, and with no --conv_style */
bool template_tiles_by_processor(const Options *options);
bool template_read_jinja(const Options *options, Text *appended, Error *err); /* the model's chat template, if any */
bool preference_settle(Options *options, Error *err);
void preference_describe(const Options *options, Text *appended);
/* prompt.c turns the flags that change a sample's text and labels into what data/ follows. */
bool prompt_settle(Options *options, Error *err);
