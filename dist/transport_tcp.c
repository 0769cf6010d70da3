/* The wire, over sockets that launch/rendezvous.c has connected. None of them blocks. */
#include <assert.h>
#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/memory.h"
#include "base/progress.h"
#include "dist/wire.h"

static Sockets *peers;
static struct pollfd *sides; /* by rank; -1 once that rank has hung up */
static int n_ranks;

static bool must_wait(void) { return errno == EAGAIN || errno == EINTR; }

typedef struct {
    int64_t tag, size;
} Header;

/* A message under way. `done` counts from the start of its header. */
typedef struct {
    Message message;
    Header header;
    int64_t done;
} Transfer;

enum { HEADER_BYTES = sizeof(Header) };

static bool is_finished(const Transfer *t) { return t->done == HEADER_BYTES + t->message.size; }

/* The ranks have diverged. The watchdog will say so, and no byte is taken for another. */
static bool is_mismatched(const Transfer *t, int tag) {
    return t->done == HEADER_BYTES && (t->header.tag != tag || t->header.size != t->message.size);
}

static bool is_queued(const Transfer *t, const Transfer *first) {
    for (const Transfer *earlier = first; earlier < t; earlier++)
        if (earlier->message.peer == t->message.peer && earlier->message.outgoing == t->message.outgoing &&
            !is_finished(earlier))
            return true;
    return false;
}

static bool advance(Transfer *t, Error *err) {
    const Message *m = &t->message;
    bool in_header = t->done < HEADER_BYTES;
    char *at = in_header ? (char *)&t->header + t->done : m->bytes + (t->done - HEADER_BYTES);
    int64_t left = HEADER_BYTES + (in_header ? 0 : m->size) - t->done;
    int socket = peers[m->peer].data;
    ssize_t moved =
        m->outgoing ? send(socket, at, left, MSG_NOSIGNAL | (in_header ? MSG_MORE : 0)) : recv(socket, at, left, 0);
    if (moved < 0 && must_wait()) return true;
    if (moved <= 0)
        return fail(err, "the connection to rank %d was lost: %s", m->peer, moved ? strerror(errno) : "it hung up");
    t->done += moved;
    progress_tick();
    return true;
}

static bool move(const Message *messages, int count, int tag, Error *err) {
    assert(count <= MOST_MESSAGES);
    Transfer transfers[MOST_MESSAGES];
    int n = 0;
    for (const Message *m = messages; m < messages + count; m++)
        if (m->size > 0) transfers[n++] = (Transfer){.message = *m, .header = {tag, m->size}};
    for (int finished = 0; finished < n;) {
        struct pollfd waits[MOST_MESSAGES];
        for (int i = 0; i < n; i++) {
            const Transfer *t = &transfers[i];
            bool rests = is_finished(t) || is_mismatched(t, tag) || is_queued(t, transfers);
            waits[i] = (struct pollfd){.fd = rests ? -1 : peers[t->message.peer].data,
                                       .events = t->message.outgoing ? POLLOUT : POLLIN};
        }
        poll(waits, n, -1);
        for (int i = 0; i < n; i++) {
            if (!waits[i].revents) continue;
            if (!advance(&transfers[i], err)) return false;
            if (is_finished(&transfers[i])) finished++;
        }
    }
    return true;
}

/* The side channel */

typedef struct {
    uint32_t size;
    char bytes[MOST_POSTED_BYTES];
} Note;

/* So little is ever unanswered that the socket has room. If it takes only a part, nothing after could be read. */
static void post(int peer, const void *bytes, int size) {
    Note note = {.size = size};
    memcpy(note.bytes, bytes, size);
    ssize_t whole = (ssize_t)sizeof note.size + size, sent = send(peers[peer].side, &note, whole, MSG_NOSIGNAL);
    if (sent > 0 && sent < whole) shutdown(peers[peer].side, SHUT_WR);
}

/* A note stays in the socket until all of it is there. */
static bool take_note(struct pollfd *side, void *bytes, int capacity) {
    Note note;
    ssize_t there = recv(side->fd, &note, sizeof note, MSG_PEEK);
    if (there == 0 || (there < 0 && !must_wait())) side->fd = -1;
    if (there < (ssize_t)sizeof note.size || there - sizeof note.size < note.size) return false;
    if (recv(side->fd, &note, sizeof note.size + note.size, 0) < 0) return false;
    memcpy(bytes, note.bytes, min64(note.size, capacity));
    return true;
}

static bool poll_sides(void *bytes, int capacity) {
    static int next; /* the rank at which the round goes on */
    for (int looks = 0; looks < 2; looks++) {
        for (; next < n_ranks; next++)
            if (sides[next].revents && sides[next].fd >= 0 && take_note(&sides[next], bytes, capacity)) return true;
        next = poll(sides, n_ranks, 0) > 0 ? 0 : n_ranks;
    }
    return false;
}

/* Closing a socket that has unread bytes drops what it has yet to send. So each rank reads until all have hung up. */
static void stop(void) {
    for (int rank = 0; rank < n_ranks; rank++) shutdown(peers[rank].side, SHUT_WR);
    for (int rank = 0; rank < n_ranks; rank++) {
        Note ignored;
        for (ssize_t got = sides[rank].fd >= 0; got > 0 || (got < 0 && must_wait());) {
            poll(&sides[rank], 1, -1);
            got = recv(sides[rank].fd, &ignored, sizeof ignored, 0);
        }
        close(peers[rank].side);
        close(peers[rank].data);
    }
    free(sides);
    free(peers);
}

const Wire *tcp_wire_start(Sockets *to_rank, int ranks) {
    static const Wire wire = {.move = move, .post = post, .poll = poll_sides, .stop = stop};
    peers = to_rank;
    n_ranks = ranks;
    sides = NEW(struct pollfd, ranks);
    for (int rank = 0; rank < ranks; rank++) sides[rank] = (struct pollfd){.fd = peers[rank].side, .events = POLLIN};
    return &wire;
}
