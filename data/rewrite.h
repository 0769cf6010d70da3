/* What ms-swift's rules change in a record between reading it and templating it. By InternVL's, these do nothing. */
#pragma once
#include "data/visual.h"

/* Before its pictures are opened: the system text, names, earlier thinking, and paths in text. */
bool rewrite_turns(Record *record, const DataOptions *options, Fault *fault);
/* After: the names and boxes of its "objects". `images` are the record's. */
bool rewrite_objects(Record *record, const DataOptions *options, const Visual *images, Fault *fault);
