/* How bytes move between ranks. Only the executor calls a collective here, and only the watchdog the side channel.
 * No collective does arithmetic, so no library's algorithm can change a sum. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

#include "base/error.h"
#include "kernels/kernels.h"

typedef struct {
    int rank, ranks;
} World;

/* An operation runs on the host, or on one of the device's two streams. */
typedef enum { ON_HOST, ON_COMPUTE, ON_TRANSFER, STREAMS } StreamId;

static inline StreamId other_stream(StreamId stream) { return stream == ON_COMPUTE ? ON_TRANSFER : ON_COMPUTE; }

/* A way to divide all ranks into groups of `size` whose members are `stride` apart: {8, 1} is the ranks of each 8-GPU
 * node, and {4, 8} is the same GPU of 4 such nodes. Every rank is in one of them. */
typedef struct {
    int size, stride;
} Group;

static inline bool same_group(Group a, Group b) { return a.size == b.size && a.stride == b.stride; }
static inline int group_index(Group group, int rank) { return rank / group.stride % group.size; }
/* Member `index` of the group that `rank` is in. (glibc has taken the name group_member.) */
static inline int group_rank(Group group, int rank, int index) {
    return rank + (index - group_index(group, rank)) * group.stride;
}

/* Sizes may pass 2 GiB. On the host a call blocks and ignores the stream; over NCCL it is queued on the stream. */
typedef struct {
    /* `parts` is (group.size, bytes). This rank's part is in place; the others are filled. */
    bool (*all_gather)(void *parts, int64_t bytes, Group group, Stream *stream, Error *err);
    /* Member i gets the `bytes` at sent + i * sent_stride. `received` is (group.size, bytes), own part included. */
    bool (*all_to_all)(const void *sent, int64_t sent_stride, void *received, int64_t bytes, Group group,
                       Stream *stream, Error *err);
    bool (*healthy)(Error *err); /* never blocks; false once a queued call has failed */
    void (*close)(bool abort);
} Transport;

/* For host memory. */
const Transport *host_transport(void);
/* Rank r's `mine`, of sizes[r] bytes, lands at all + offsets[r] on the root. Every rank passes the same arrays. */
bool host_gather_to_root(int root, const void *mine, void *all, const int64_t *sizes, const int64_t *offsets,
                         Error *err);

/* A group whose GPUs exchange data. Sizes are those of one member's part in the largest call, or 0 if there is none. */
typedef struct {
    Group group;
    int64_t gather_bytes, exchange_bytes;
    double gather_rate, exchange_rate; /* as measured at those sizes: bytes a second that reach this rank */
} Link;

enum { MAX_LINKS = 16 };

typedef struct {
    Link at[MAX_LINKS]; /* the first is all ranks, from which the others are split */
    int count;
    int channels; /* the most that NCCL may use in a link. Each takes an SM, and buffers for each peer. */
} Links;

/* For device memory. Rank 0 makes an id, and every rank opens with it. Within the deadline, opening connects each link,
 * checks on known data the collectives that it will carry, and times them. NCCL has then taken all of its memory. */
enum { NCCL_ID_BYTES = 128 };
typedef struct {
    bool (*make_id)(char id[NCCL_ID_BYTES], Error *err);
    const Transport *(*open)(const char id[NCCL_ID_BYTES], World world, Links *links, Stream *stream,
                             double deadline_seconds, Error *err);
} NcclEntry;
