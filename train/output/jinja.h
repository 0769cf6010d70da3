/* A ChatFormat as the Jinja text that transformers and inference servers take as a chat template. */
#pragma once
#include "base/text.h"
#include "data/data.h"

/* `image_tag` stands for a picture until the processor replaces it. `own` is the model's own template, or NULL: it
 * still serves conversations with tools if the format has no way to write them. */
void jinja_write(const DataOptions *options, const Tokenizer *tokenizer, const char *image_tag, const char *own,
                 Text *appended);
bool jinja_is_ours(const char *jinja);
