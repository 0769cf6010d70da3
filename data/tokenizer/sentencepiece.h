/* Reads SentencePiece's own file, tokenizer.model, with the settings of InternLM2: BPE with byte fallback, on text
 * that is changed only by the mark for a space. */
#pragma once
#include "data/tokenizer/tokenizer.h"

/* Sets the normalizer, the user-defined pieces, the BPE and the hash. Any other setting is refused by name. */
bool sentencepiece_read(Tokenizer *t, const Text *file, Error *err);
