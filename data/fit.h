/* Templates a sample whose pictures have been found, and fits it to the limits on tokens and tiles: by fewer tiles or
 * by a cut, or else it says which flag would make room. */
#pragma once
#include "data/sample.h"

/* Both set the sequence, the rows kept, the measure and the views. The second applies no limit. */
bool sample_fit(Sample *sample, const Template *template, Fault *fault);
bool sample_measure_whole(Sample *sample, const Template *template, Fault *fault);

/* So many pictures divide --max_dynamic_patch among them. */
static inline int64_t sharing_tiles(const Record *record) {
    return record->rules == RULES_INTERNVL ? record->visuals[VISUAL_IMAGE].count : 1;
}

/* The rejected conversation if it has pictures of its own, whose tiles follow the chosen one's; otherwise NULL. */
const Sample *with_other_pictures(const Sample *sample);
