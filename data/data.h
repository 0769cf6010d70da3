/* From files on disk to packs:
 *     records -> index -> an epoch's packs -> a step's packs, balanced by cost -> decoded ahead on threads
 * Nothing here knows a weight, a device or a rank. */
#pragma once
#include <stdint.h>

#include "base/batch.h"
#include "base/error.h"
#include "base/input_format.h"
#include "base/text.h"

typedef struct {
    char **items;
    int count;
} Strings;

typedef enum { LABEL_ANSWERS, LABEL_LAST_ROUND, LABEL_ALL } Labelling;
typedef enum { TRUNCATE_RIGHT, TRUNCATE_LEFT, TRUNCATE_DELETE } Truncation;

/* Each field is the flag of the same name, unless noted. */
typedef struct {
    const char *meta_path; /* or NULL */
    Strings dataset;
    int64_t force_image_size; /* the side of a tile */
    int64_t max_pixels, min_num_frame, max_num_frame;
    bool stored_pixels, fit_tiles;
    int64_t min_dynamic_patch, max_dynamic_patch; /* these five are for TILING_BY_ASPECT, */
    bool dynamic_image_size, use_thumbnail, pad2square;
    int64_t image_longest_edge; /* these two for TILING_BY_EDGE, */
    bool do_image_splitting;
    int64_t image_min_token_num, image_max_token_num; /* and these for TILING_WHOLE */
    const struct json_t *columns;                     /* the new name of each key, or NULL */
    const char *system; /* the text itself, or NULL. This and the next four are for RULES_SWIFT. */
    Strings model_name, model_author;
    Labelling labelling; /* these two are --loss_scale */
    bool ignore_empty_think;
    bool plain_boxes; /* --bbox_format new */
    int64_t max_seq_length;
    Truncation truncation_strategy;
    bool use_packed_ds;
    int64_t max_packed_tokens, num_images_expected;
    double max_bad_samples, split_dataset_ratio;
    int64_t seed, dataloader_num_workers; /* 0 workers: chosen from the cores */
    const char *index_cache;              /* a folder; NULL for the user's cache folder, "none" for no cache */
    bool decode;                          /* read every picture in full while indexing */
    /* Not a flag: a sample is its record up to where the last answer starts, and the record needs no such answer. */
    bool questions;
    /* Nor are these. Each record is a preference pair; or a pair's keys are passed over, as by the first release. */
    bool pairs, ignores_pairs;

    /* From the model */
    const ChatFormat *chat;
    ImageFormat image;
    int64_t vocabulary; /* a token id must be below it; 0 if unknown */
} DataOptions;

typedef struct Tokenizer Tokenizer; /* may be used by several threads at once */

typedef struct {
    int32_t *ids; /* grows by APPEND; release with free() */
    int64_t count;
} Tokens;

bool tokenizer_exists(const char *model_folder);
Tokenizer *tokenizer_open(const char *model_folder, Error *err);
void tokenizer_close(Tokenizer *tokenizer);
void tokenizer_encode(const Tokenizer *tokenizer, const char *utf8, int64_t size, Tokens *appended);
void tokenizer_decode(const Tokenizer *tokenizer, int32_t id, Text *appended);
int32_t tokenizer_added_id(const Tokenizer *tokenizer, const char *token); /* -1 if absent */
uint64_t tokenizer_hash(const Tokenizer *tokenizer);                       /* of all that decides an encoding */
/* The token that a tokenizer.model puts before each text, or "". tokenizer_encode() leaves it to the template. */
const char *tokenizer_bos(const Tokenizer *tokenizer);

const char *template_begin(const ChatFormat *chat, const Tokenizer *tokenizer); /* of each sample */
/* A token that the template needs and the tokenizer lacks, or NULL. */
const char *template_lacked_token(const ChatFormat *chat, const Tokenizer *tokenizer);
int32_t template_image_token(const ChatFormat *chat, const Tokenizer *tokenizer);       /* the id of a slot, or -1 */
bool template_stops_at(const ChatFormat *chat, const Tokenizer *tokenizer, int32_t id); /* it ends an answer */
/* A generated answer as a record would hold it, without the space that the template puts first. */
const char *template_answer_text(const ChatFormat *chat, const char *generated);

typedef struct Dataset Dataset;

/* Several processes can index together. Each passes its number, and `exchange` must append part i's bytes to all[i].
 * It is called equally often in every part, even after a failure in one; the failure then becomes that of all, with
 * the same message. */
typedef struct {
    int part, parts;
    void (*exchange)(void *context, const Text *mine, Text *all);
    void *context;
} Sharing;

/* Reads and indexes the records, or takes the index from the cache. Fails if the bad samples pass max_bad_samples, or
 * no usable sample is left. `sharing` may be NULL. The options and the tokenizer must outlive the dataset. */
Dataset *dataset_open(const DataOptions *options, const Tokenizer *tokenizer, const Sharing *sharing, Error *err);
void dataset_close(Dataset *dataset);
/* Of the records' content and of the index. It does not change when the files move. */
uint64_t dataset_hash(const Dataset *dataset);
uint64_t dataset_pictures_hash(const Dataset *dataset);       /* of the content of their files; nor does this */
Str dataset_place(const Dataset *dataset, int64_t sample_id); /* "file:line" */

/* An inventory takes 16 bytes per record. It gives the first few records, pictures or settings that
 * have changed since it was written, if any has. */
bool dataset_write_inventory(const Dataset *dataset, const char *path, Error *err);
void dataset_name_changes(const Dataset *dataset, const char *inventory, Text *appended);
/* Says which records, if any, the builds before inventories read otherwise. It opens every picture. */
void dataset_name_corrections(const Dataset *dataset, Text *appended);

typedef struct {
    int64_t rows, length; /* after the cut, and before it */
    int64_t labelled, tiles;
    int64_t largest_view;    /* as in Capacity */
    int64_t longest;         /* of its sequences, before the cut */
    int64_t chosen_labelled; /* of a pair */
} SampleSize;

/* The usable samples, repeats counted, are numbered from 0 in the order of the files. */
int64_t dataset_samples(const Dataset *dataset);
SampleSize dataset_sample_size(const Dataset *dataset, int64_t sample_id);
/* One sample as the first epoch sees it. Release with pack_free(). */
bool dataset_load(const Dataset *dataset, int64_t sample_id, Pack *pack, Error *err);

typedef struct {
    int64_t count;   /* bad records found while indexing */
    int64_t allowed; /* by max_bad_samples */
    Text summary;    /* for people: grouped by cause, with remedies */
    bool abridged;   /* the summary does not name them all */
    Text warning;    /* of usable records that look like a mistake, and of files that give no sample */
    Text jsonl;      /* for skipped.jsonl */
} BadSamples;

const BadSamples *dataset_bad_samples(const Dataset *dataset);

/* Which samples each step holds: a pure function of the index, the options and the step. */
typedef struct Schedule Schedule;

typedef struct {
    int64_t packs;              /* a step, over all consumers */
    int64_t samples_per_pack;   /* when not packing. A step's samples then depend only on packs * samples_per_pack. */
    bool held_out;              /* the split_dataset_ratio share of the samples, in place of the rest */
    bool for_evaluation;        /* nothing is augmented, whatever the meta file says */
    double row_cost, pair_cost; /* of a row, and of a pair of rows that attend; in any one unit */
    double tile_cost, tile_pair_cost; /* the same of tiles */
} ScheduleOptions;

typedef struct {
    int64_t samples, tokens, packs, steps; /* of an epoch; every epoch has as many */
    Capacity capacity;                     /* holds for every pack of every epoch */
} ScheduleSize;

Schedule *schedule_create(const Dataset *dataset, const ScheduleOptions *options);
void schedule_destroy(Schedule *schedule);
ScheduleSize schedule_size(const Schedule *schedule);
/* (samples of the dataset, PAIR) the reference's log-probabilities, which the loader then puts in the packs. The table
 * is borrowed. They hold only for the same pixels, so every epoch then takes the first one's draws. A pair whose entry
 * is NaN is left out. */
void schedule_use_references(Schedule *schedule, const float *references);
/* The samples of a step, of all consumers together. They stay valid until the next call. */
const int32_t *schedule_step_samples(Schedule *schedule, int64_t step, int64_t *count);
/* The costliest consumer's cost over the mean cost, averaged over the first steps. */
double schedule_imbalance(const Schedule *schedule, int consumers);

/* Decodes one consumer's packs ahead of their use: packs / consumers of them a step, empty ones included. Which samples
 * share a pack does not depend on the number of consumers. */
typedef struct Loader Loader;

/* Steps count from 0 and run on through the epochs. Only samples of first_step .. end_step - 1 are read. */
Loader *loader_start(const Schedule *schedule, int consumer, int consumers, int64_t first_step, int64_t end_step);
void loader_stop(Loader *loader);
/* Waits for the next pack, which stays valid until the next call. A sample that fails only now leaves its pack, and its
 * line for skipped.jsonl is appended to `skipped`. */
const Pack *loader_next(Loader *loader, Text *skipped);

typedef struct {
    Pack pack;       /* the tokens that precede the last answer's first label in training; none is labelled */
    char *id;        /* the record's "id" as JSON text; NULL if it has none */
    char *reference; /* that answer's text; NULL if the record does not end with an answer */
} Question;

/* For a dataset opened with `questions`. Release with question_free(), which a failure has already done. */
bool dataset_load_question(const Dataset *dataset, int64_t sample_id, Question *question, Error *err);
void question_free(Question *question);

/* One question with its pictures, templated up to where the answer starts. Release with pack_free(). */
bool pack_from_prompt(const DataOptions *options, const Tokenizer *tokenizer, const char *prompt, const Strings *images,
                      Pack *pack, Error *err);
void pack_free(Pack *pack);
