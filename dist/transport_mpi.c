/* The wire, over any MPI 3. */
#include <assert.h>
#include <math.h>
#include <mpi.h>
#include <sched.h>
#include <stdlib.h>

#include "base/memory.h"
#include "base/progress.h"
#include "dist/wire.h"

#ifdef __SANITIZE_ADDRESS__
/* Open MPI leaks, and its threads crash the leak check now and then. So that is left to jobs of one rank. */
int __lsan_is_turned_off(void) {
    int started = 0;
    MPI_Initialized(&started);
    return started;
}
#endif

/* Far below what MPI's int counts hold, so that a slow link still ticks often. */
enum { PIECE_BYTES = 4 << 20 };

typedef struct {
    MPI_Request request;
    void *bytes;
} Posted;

static MPI_Comm side; /* the watchdog's; everything else travels on MPI_COMM_WORLD */
static Posted *posted;
static int n_posted;

static bool succeeded(int code, const char *doing, Error *err) {
    if (code == MPI_SUCCESS) return true;
    char cause[MPI_MAX_ERROR_STRING] = "";
    int length;
    MPI_Error_string(code, cause, &length);
    return fail(err, "MPI could not %s: %s", doing, cause);
}

/* MPI's own waits spin, on a core that the awaited rank may need. This naps, for longer as the wait goes on. */
static void give_way(double since) {
    double waited = clock_seconds() - since;
    if (waited < 1e-3)
        sched_yield();
    else
        sleep_seconds(fmin(waited / 1000, 1e-3));
}

static bool start(World *world, Error *err) {
    int threads = 0;
    setenv("OMPI_MCA_ess_singleton_isolated", "1", 0); /* under a foreign launcher, fork no daemon */
    if (!succeeded(MPI_Init_thread(NULL, NULL, MPI_THREAD_MULTIPLE, &threads), "start", err)) return false;
    if (threads < MPI_THREAD_MULTIPLE)
        return fail(err, "this MPI lacks MPI_THREAD_MULTIPLE, which the watchdog needs; use one built with threads");
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    MPI_Comm_rank(MPI_COMM_WORLD, &world->rank);
    MPI_Comm_size(MPI_COMM_WORLD, &world->ranks);
    return succeeded(MPI_Comm_dup(MPI_COMM_WORLD, &side), "reach the other ranks", err);
}

static bool await(MPI_Request *requests, int count, Error *err) {
    double since = clock_seconds();
    for (int i = 0; i < count;) {
        int done;
        if (!succeeded(MPI_Test(&requests[i], &done, MPI_STATUS_IGNORE), "finish a transfer", err)) return false;
        if (!done) {
            give_way(since);
            continue;
        }
        i++;
        progress_tick();
        since = clock_seconds();
    }
    return true;
}

static bool move(const Message *messages, int count, int tag, Error *err) {
    assert(count <= MOST_MESSAGES);
    for (int64_t at = 0;; at += PIECE_BYTES) {
        MPI_Request requests[MOST_MESSAGES];
        int started = 0;
        for (const Message *m = messages; m < messages + count; m++) {
            if (m->size <= at) continue;
            int size = (int)min64(m->size - at, PIECE_BYTES);
            MPI_Request *request = &requests[started++];
            int code = m->outgoing ? MPI_Isend(m->bytes + at, size, MPI_BYTE, m->peer, tag, MPI_COMM_WORLD, request)
                                   : MPI_Irecv(m->bytes + at, size, MPI_BYTE, m->peer, tag, MPI_COMM_WORLD, request);
            if (!succeeded(code, "begin a transfer", err)) return false;
        }
        if (started == 0) return true;
        if (!await(requests, started, err)) return false;
    }
}

/* The send is synchronous so that stop() knows when none is left in flight. */
static void post(int peer, const void *bytes, int size) {
    Posted post = {.bytes = memcpy(NEW(char, size), bytes, size)};
    if (MPI_Issend(post.bytes, size, MPI_BYTE, peer, 0, side, &post.request) != MPI_SUCCESS)
        free(post.bytes);
    else
        APPEND(posted, n_posted, post);
}

static void release_delivered(void) {
    for (int i = n_posted - 1; i >= 0; i--) {
        int done = 0;
        if (MPI_Test(&posted[i].request, &done, MPI_STATUS_IGNORE) == MPI_SUCCESS && !done) continue;
        free(posted[i].bytes);
        posted[i] = posted[--n_posted];
    }
}

static bool poll_side(void *bytes, int capacity) {
    int arrived = 0;
    MPI_Status status;
    for (int i = 0; i < 2 && !arrived; i++) /* a probe that finds nothing may itself bring a message in */
        if (MPI_Iprobe(MPI_ANY_SOURCE, 0, side, &arrived, &status) != MPI_SUCCESS) return false;
    if (!arrived) release_delivered();
    return arrived && MPI_Recv(bytes, capacity, MPI_BYTE, status.MPI_SOURCE, 0, side, MPI_STATUS_IGNORE) == MPI_SUCCESS;
}

/* MPI wants every message received before it ends. So each rank goes on receiving until all have had theirs taken. */
static void stop(void) {
    MPI_Request all_delivered = MPI_REQUEST_NULL;
    double since = clock_seconds();
    char ignored[MOST_POSTED_BYTES];
    for (int done = 0; !done; give_way(since)) {
        while (poll_side(ignored, sizeof ignored)) continue;
        if (all_delivered != MPI_REQUEST_NULL)
            MPI_Test(&all_delivered, &done, MPI_STATUS_IGNORE);
        else if (n_posted == 0)
            MPI_Ibarrier(side, &all_delivered);
    }
    MPI_Comm_free(&side);
    MPI_Finalize();
}

static void abort_all(int status) { MPI_Abort(MPI_COMM_WORLD, status); }

const Wire *mpi_wire_start(World *world, Error *err) {
    static const Wire wire = {.move = move, .post = post, .poll = poll_side, .stop = stop, .abort = abort_all};
    return start(world, err) ? &wire : NULL;
}
