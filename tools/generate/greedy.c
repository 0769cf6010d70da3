#include "tools/generate/greedy.h"

#include <stdlib.h>

#include "train/step.h"

/* A question whose answer has not ended yet. */
typedef struct {
    const Pack *question;
    Text *answer;
    Tokens generated;
    int32_t first_tile; /* in the pack that ran last */
} Sequence;

static Pack allocate_pack(Capacity capacity, bool has_grids) {
    return (Pack){.samples = NEW(PackedSample, capacity.samples),
                  .tokens = NEW(int32_t, capacity.rows),
                  .labels = NEW(int32_t, capacity.rows),
                  .grids = has_grids ? NEW(TileGrid, capacity.tiles) : NULL};
}

static void append_row(Pack *pack, int32_t token, int32_t label) {
    pack->tokens[pack->rows] = token;
    pack->labels[pack->rows] = label;
    pack->rows++;
}

/* The head predicts labelled tokens only. So the text so far is followed by a labelled placeholder, whose prediction is
 * the next token. `kept_tiles` gets the places that the sequence's tiles had in the pack before. */
static void append_sequence(Pack *pack, int32_t *kept_tiles, Sequence *s) {
    int32_t first_row = pack->rows, tiles = s->question->tiles;
    for (int32_t i = 0; i < s->question->rows; i++) append_row(pack, s->question->tokens[i], NO_LABEL);
    for (int64_t i = 0; i < s->generated.count; i++) append_row(pack, s->generated.ids[i], NO_LABEL);
    append_row(pack, 0, 0);
    pack->samples[pack->n_samples++] = (PackedSample){.rows = pack->rows - first_row, .tiles = tiles};

    for (int32_t i = 0; i < tiles; i++) kept_tiles[pack->tiles + i] = s->first_tile + i;
    if (pack->grids) memcpy(pack->grids + pack->tiles, s->question->grids, tiles * sizeof *pack->grids);
    s->first_tile = pack->tiles;
    pack->tiles += tiles;
}

static uint8_t *join_pixels(const Job *job, const Question *questions, int count) {
    int64_t side = job->options->data.force_image_size;
    Text pixels = {0};
    for (int i = 0; i < count; i++)
        text_append(&pixels, questions[i].pack.pixels, questions[i].pack.tiles * side * side * 3);
    return (uint8_t *)pixels.data;
}

/* Gives each sequence its next token. Returns how many go on; those are moved to the front, in their order. */
static int take_predictions(const Job *job, Sequence *sequences, int count) {
    const int32_t *tokens = model_predictions(job->memory.model, 0);
    int going_on = 0;
    for (int i = 0; i < count; i++) {
        Sequence s = sequences[i];
        bool stops = template_stops_at(job->options->data.chat, job->tokenizer, tokens[i]);
        if (!stops) {
            APPEND(s.generated.ids, s.generated.count, tokens[i]);
            tokenizer_decode(job->tokenizer, tokens[i], s.answer);
        }
        if (stops || s.generated.count == job->options->max_new_tokens)
            free(s.generated.ids);
        else
            sequences[going_on++] = s;
    }
    return going_on;
}

bool answer_greedily(Job *job, const Question *questions, int count, Text *answers) {
    Sequence *sequences = NEW(Sequence, count);
    for (int i = 0; i < count; i++) sequences[i] = (Sequence){.question = &questions[i].pack, .answer = &answers[i]};
    Capacity capacity = job->settings.model.capacity;
    int32_t *kept_tiles = NEW(int32_t, capacity.tiles);
    Pack pack = allocate_pack(capacity, questions[0].pack.grids != NULL);
    pack.pixels = join_pixels(job, questions, count);

    while (count > 0) {
        pack.n_samples = 0;
        pack.rows = 0;
        pack.tiles = 0;
        for (int i = 0; i < count; i++) append_sequence(&pack, kept_tiles, &sequences[i]);
        if (forward_only(job, (Feed){.single = &pack}).nonfinite_packs > 0) break;
        count = take_predictions(job, sequences, count);
        pack.kept_tiles = kept_tiles; /* after the first pass, the tower's outputs are reused */
    }

    for (int i = 0; i < count; i++) free(sequences[i].generated.ids);
    pack_free(&pack);
    free(kept_tiles);
    free(sequences);
    return count == 0;
}
