#include "dist/launch/handshake.h"

#include <errno.h>
#include <nettle/hmac.h>
#include <nettle/memops.h>
#include <stddef.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/memory.h"
#include "base/progress.h"
#include "dist/launch/socket.h"

static Digest hmac(const void *key, size_t key_size, const void *bytes, size_t size) {
    struct hmac_sha256_ctx context;
    Digest digest;
    hmac_sha256_set_key(&context, key_size, key);
    hmac_sha256_update(&context, size, bytes);
    hmac_sha256_digest(&context, sizeof digest.bytes, digest.bytes);
    return digest;
}

static Digest chain(Digest key, const void *bytes, size_t size) { return hmac(&key, sizeof key, bytes, size); }

static bool same_digest(Digest a, Digest b) { return memeql_sec(&a, &b, sizeof a); }

static Digest new_nonce(void) {
    Digest nonce;
    if (getentropy(&nonce, sizeof nonce) != 0) abort();
    return nonce;
}

JobKey job_key(const char *name, const char *secret, int ranks) {
    return (JobKey){chain(hmac(secret, strlen(secret), name, strlen(name)), &ranks, sizeof ranks), ranks};
}

static Digest callers_proof(const Hello *hello, const Greeting *greeting, const JobKey *job) {
    return chain(chain(job->key, greeting, sizeof *greeting), hello, offsetof(Hello, proof));
}

static Digest listeners_proof(const Hello *hello, const JobKey *job) { return chain(job->key, hello, sizeof *hello); }

/* Calling */

void hello_sign(Hello *hello, const Greeting *greeting, const JobKey *job) {
    hello->nonce = new_nonce();
    hello->proof = callers_proof(hello, greeting, job);
}

Reception handshake_call(int socket, Hello hello, const JobKey *job, double greeting_deadline, double deadline) {
    Greeting greeting;
    Digest answer;
    if (!socket_receive(socket, &greeting, sizeof greeting, greeting_deadline) ||
        memcmp(greeting.protocol, PROTOCOL, sizeof PROTOCOL) != 0)
        return NOT_GREETED;
    hello_sign(&hello, &greeting, job);
    if (!socket_send(socket, &hello, sizeof hello, deadline) ||
        !socket_receive(socket, &answer, sizeof answer, deadline))
        return NOT_ANSWERED;
    return same_digest(answer, listeners_proof(&hello, job)) ? WELCOMED : REFUSED_CALL;
}

/* Listening */

typedef struct {
    Greeting greeting;
    Hello hello;
    size_t received;
} Caller;

struct Door {
    JobKey job;
    int places, next; /* the places are taken in turn */
    Caller *callers;
    struct pollfd *waits; /* for each place, with -1 if it is free; and then for the listener */
    int refusals;
};

Door *door_open(int listener, const JobKey *job) {
    enum { SPARE_PLACES = 128 };
    Door *door = NEW(Door, 1);
    door->job = *job;
    door->places = job->ranks + SPARE_PLACES;
    door->callers = NEW(Caller, door->places);
    door->waits = NEW(struct pollfd, door->places + 1);
    for (int i = 0; i <= door->places; i++)
        door->waits[i] = (struct pollfd){.fd = i < door->places ? -1 : listener, .events = POLLIN};
    return door;
}

static void drop(Door *door, int place) {
    close(door->waits[place].fd);
    door->waits[place].fd = -1;
}

static void greet(Door *door, int socket) {
    int place = door->next;
    door->next = (place + 1) % door->places;
    drop(door, place);
    door->waits[place].fd = socket;
    Caller *caller = &door->callers[place];
    *caller = (Caller){.greeting = {PROTOCOL, new_nonce()}};
    if (!socket_send(socket, &caller->greeting, sizeof caller->greeting, 0)) drop(door, place);
}

static bool is_sound(const Hello *hello, int ranks) {
    const Contact *c = &hello->contact;
    return hello->rank >= 0 && hello->rank < ranks && hello->kind < CALL_KINDS && c->port >= 0 &&
           c->port <= UINT16_MAX && memchr(c->address, 0, sizeof c->address) && memchr(c->host, 0, sizeof c->host);
}

/* Reads what a caller has sent. True if that completes a hello of this job. */
static bool hear(Door *door, int place) {
    Caller *caller = &door->callers[place];
    Hello *hello = &caller->hello;
    int socket = door->waits[place].fd;
    ssize_t got = recv(socket, (char *)hello + caller->received, sizeof *hello - caller->received, 0);
    if (got == 0 || (got < 0 && errno != EAGAIN)) drop(door, place);
    if (got > 0) caller->received += got;
    if (caller->received < sizeof *hello) return false;
    bool welcome = same_digest(hello->proof, callers_proof(hello, &caller->greeting, &door->job)) &&
                   is_sound(hello, door->job.ranks);
    Digest answer = welcome ? listeners_proof(hello, &door->job) : (Digest){0};
    if (socket_send(socket, &answer, sizeof answer, 0) && welcome) return true;
    if (!welcome) door->refusals++;
    drop(door, place);
    return false;
}

bool door_admit(Door *door, double deadline, Guest *guest) {
    const struct pollfd *listener = &door->waits[door->places];
    do {
        if (!sockets_await(door->waits, door->places + 1, deadline) || listener->revents & POLLHUP) return false;
        for (int place = 0; place < door->places; place++) {
            if (!door->waits[place].revents || !hear(door, place)) continue;
            *guest = (Guest){door->waits[place].fd, door->callers[place].hello};
            door->waits[place].fd = -1;
            return true;
        }
        int socket = socket_accept(listener->fd);
        if (socket >= 0) greet(door, socket);
    } while (clock_seconds() < deadline);
    return false;
}

int door_refusals(const Door *door) { return door->refusals; }

void door_close(Door *door) {
    shutdown(door->waits[door->places].fd, SHUT_RDWR);
    for (int place = 0; place < door->places; place++) drop(door, place);
    free(door->callers);
    free(door->waits);
    free(door);
}
