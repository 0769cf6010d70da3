/* InternVL's chat template: turns become tokens and labels, and placeholders become image slots. */
#pragma once
#include "data/visual.h"

#define INTERNVL_SYSTEM                                                                                                \
    "你是书生·万象，英文名是InternVL，是由上海人工智能实验室、清华大学及多家合作单位联合开发的多模态大语言模型。"

typedef struct {
    const DataOptions *options;
    const Tokenizer *tokenizer;
    int32_t image_start, image_slot, image_end; /* -1 where the tokenizer lacks them */
    Tokens default_system;                      /* the whole turn; none for a model with no vision part */
    Tokens answer_header;
} Template;

Template template_create(const DataOptions *options, const Tokenizer *tokenizer);
void template_free(Template *template);
bool template_takes_images(const Template *template);

int64_t template_placeholders(const Record *record, int kind); /* how many the user's turns hold */
/* Puts the placeholders that the record lacks before its first question. */
bool template_add_placeholders(Record *record, Fault *fault);

typedef struct {
    Tokens tokens, labels;
    int64_t tiles, images_end; /* the second: the row after the last image */
} Sequence;

/* `visuals` are the record's images and then its videos; this sets their first_tile. Overwrites *sequence. */
void template_apply(const Template *template, const Record *record, Visual *visuals, Sequence *sequence);
/* Adds the start of an answer, for the model to continue. */
void template_open_answer(const Template *template, Sequence *sequence);
