/* The parts of a tokenizer, which load.c reads and tokenizer.c runs. The public functions are in data/data.h. */
#pragma once
#include "data/tokenizer/added.h"
#include "data/tokenizer/bpe.h"
#include "data/tokenizer/normalizer.h"
#include "data/tokenizer/pretokenizer.h"

/* In the order in which text passes through them. */
struct Tokenizer {
    AddedTokens added;
    Normalizer normalizer;
    AddedTokens added_normalized; /* those marked "normalized" */
    AddedTokens user_defined;     /* SentencePiece's pieces that are never merged */
    PreTokenizer pretokenizer;
    Bpe bpe;
    Str bos; /* as tokenizer_bos() gives it */
    uint64_t hash;
};
