/* An answer may start with its reasoning, between <think> and </think>. White space is Unicode's, as in Python. */
#pragma once
#include "base/text.h"

bool starts_thinking(const Text *answer);
/* The bytes of an opening block that holds only white space, or of an opening </think>, with all the white space after
 * it; or 0. */
int64_t empty_thinking_size(const Text *answer);
bool says_more_than_thinking(const Text *answer); /* after its last block */

/* These take the white space off the text from byte `first` on. */
void trim_start(Text *text, int64_t first);
void trim_end(Text *text, int64_t first);
/* An answer with both tags then starts with its first thought, trimmed, between "<think>\n" and "\n</think>\n\n". */
void pad_thinking(Text *answer);
/* Keeps what follows the last block, without the white space around it. */
void remove_thinking(Text *answer);
