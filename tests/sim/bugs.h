/* Lets a test plant a bug in the kernels with no change to them: the simulator mistreats one line's instruction. */
#pragma once
#include <stdint.h>

typedef enum { LOST_BARRIER, LOST_WARP_BARRIER, LOST_WAIT, WAIT_OFF_BY_ONE, LOST_EMPTY_COMMIT, BUG_KINDS } Bug;

typedef struct {
    const char *file;
    int line;
} Site;

enum { MAX_SITES = 64 };

typedef struct {
    Site sites[BUG_KINDS][MAX_SITES]; /* where each kind of bug could have been, in the kernels run so far */
    int site_count[BUG_KINDS];
    Bug bug;
    Site planted_at;                      /* no bug while its line is 0 */
    int64_t matrix_loads, bank_conflicts; /* 8 x 8 loads by ldmatrix, and those that need more than one cycle */
} Bugs;

#ifdef __cplusplus
extern "C" {
#endif
__attribute__((visibility("default"))) Bugs *simulated_bugs(void);
#ifdef __cplusplus
}
#endif
