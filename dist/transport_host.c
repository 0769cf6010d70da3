/* Collectives on host memory, built from messages between pairs of ranks. MPI has its own, but they do not serve:
 *   - They are silent until they end, so a slow link would look like a stall. These tick the watchdog every 4 MiB.
 *   - Calls that do not match have no defined result there. Here the tag holds a call's kind and size, so that such
 *     calls stall, and are reported, rather than swap bytes.
 *   - They need a communicator for each group, and MPI 3 counts in an int. */
#include "dist/launch/launcher.h"

typedef enum { ALL_GATHER, ALL_TO_ALL, GATHER_TO_ROOT, COLLECTIVES } Collective;

static Message send_to(int peer, const void *array, int64_t offset, int64_t size) {
    return (Message){.outgoing = true, .peer = peer, .bytes = (char *)array + offset, .size = size};
}

static Message receive_from(int peer, void *array, int64_t offset, int64_t size) {
    return (Message){.outgoing = false, .peer = peer, .bytes = (char *)array + offset, .size = size};
}

static bool move(const Message *messages, int count, Collective collective, int64_t bytes, Error *err) {
    int tag = (int)(bytes % (MOST_TAGS / COLLECTIVES) * COLLECTIVES + collective);
    return count == 0 || world_wire()->move(messages, count, tag, err);
}

/* The index of the member so far from this rank, round the ring of the group. */
static int index_at(Group group, int distance) {
    return (group_index(group, world_joined().rank) + distance + group.size) % group.size;
}

static int member(Group group, int index) { return group_rank(group, world_joined().rank, index); }

/* Bruck's algorithm, in place: a rank that holds `held` parts from its own on gets as many again in each round. A run
 * of parts may wrap round the end of the array, so it travels as two messages. */
static bool all_gather(void *parts, int64_t bytes, Group group, __attribute__((unused)) Stream *stream, Error *err) {
    int own = index_at(group, 0);
    for (int held = 1; held < group.size; held *= 2) {
        int ahead = index_at(group, held), from = member(group, ahead), to = member(group, index_at(group, -held));
        int64_t count = min64(held, group.size - held);
        int64_t received_before_end = min64(count, group.size - ahead),
                sent_before_end = min64(count, group.size - own);
        Message messages[] = {
            receive_from(from, parts, ahead * bytes, received_before_end * bytes),
            receive_from(from, parts, 0, (count - received_before_end) * bytes),
            send_to(to, parts, own * bytes, sent_before_end * bytes),
            send_to(to, parts, 0, (count - sent_before_end) * bytes),
        };
        if (!move(messages, COUNT_OF(messages), ALL_GATHER, bytes, err)) return false;
    }
    return true;
}

static void copy_own(char *to, const char *from, int64_t bytes) {
    if (bytes > 0 && to != from) memcpy(to, from, bytes);
}

static bool all_to_all(const void *sent, int64_t sent_stride, void *received, int64_t bytes, Group group,
                       __attribute__((unused)) Stream *stream, Error *err) {
    int own = index_at(group, 0);
    copy_own((char *)received + own * bytes, (const char *)sent + own * sent_stride, bytes);
    for (int distance = 1; distance < group.size;) {
        Message messages[MOST_MESSAGES];
        int count = 0;
        for (; distance < group.size && count < MOST_MESSAGES; distance++) {
            int behind = index_at(group, -distance), ahead = index_at(group, distance);
            messages[count++] = receive_from(member(group, behind), received, behind * bytes, bytes);
            messages[count++] = send_to(member(group, ahead), sent, ahead * sent_stride, bytes);
        }
        if (!move(messages, count, ALL_TO_ALL, bytes, err)) return false;
    }
    return true;
}

bool host_gather_to_root(int root, const void *mine, void *all, const int64_t *sizes, const int64_t *offsets,
                         Error *err) {
    World world = world_joined();
    if (world.rank != root) {
        Message message = send_to(root, mine, 0, sizes[world.rank]);
        return move(&message, 1, GATHER_TO_ROOT, 0, err);
    }
    copy_own((char *)all + offsets[root], mine, sizes[root]);
    for (int rank = 0; rank < world.ranks;) {
        Message messages[MOST_MESSAGES];
        int count = 0;
        for (; rank < world.ranks && count < MOST_MESSAGES; rank++)
            if (rank != root) messages[count++] = receive_from(rank, all, offsets[rank], sizes[rank]);
        if (!move(messages, count, GATHER_TO_ROOT, 0, err)) return false;
    }
    return true;
}

/* Calls block, so none is ever queued. */
static bool healthy(__attribute__((unused)) Error *err) { return true; }
static void close_nothing(__attribute__((unused)) bool abort) {}

const Transport *host_transport(void) {
    static const Transport transport = {
        .all_gather = all_gather, .all_to_all = all_to_all, .healthy = healthy, .close = close_nothing};
    return &transport;
}
