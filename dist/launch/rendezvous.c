#include "dist/launch/rendezvous.h"

#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/console.h"
#include "base/memory.h"
#include "base/progress.h"
#include "dist/launch/handshake.h"
#include "dist/launch/socket.h"
#include "dist/watchdog/verdict.h"

#define ATTEMPT_SECONDS 2.0 /* to connect and be greeted */
#define NOTICE_SECONDS 10.0 /* after which each log says whom it waits for */

typedef struct {
    const Rendezvous *at;
    JobKey key;
    double timeout, deadline;
} Meeting;

/* What the register answers. If the status is 0, every rank's Contact follows. */
typedef struct {
    int32_t status;
    char why[1020];
} Outcome;

static Str own_host(void) {
    Str host = {""};
    gethostname(host.text, sizeof host.text - 1);
    return host;
}

/* "rank 8 to rank 15, of node 1,": those from `first` on that are not present. */
static Str name_absent(const Rendezvous *at, const bool *present, int first) {
    int *ranks = NEW(int, at->world.ranks), count = 0;
    for (int rank = first; rank < at->world.ranks; rank++)
        if (!present[rank]) ranks[count++] = rank;
    Str names = name_ranks(ranks, count), nodes = name_nodes(ranks, count, at->ranks_per_node);
    free(ranks);
    return nodes.text[0] ? strf("%s, of %s,", names.text, nodes.text) : names;
}

/* The register, in a thread of rank 0 */

typedef struct {
    Meeting meeting;
    Guest *guests; /* as many as the job has ranks, whichever they claim */
    int count, refusals;
} Register;

/* A rank that has hung up may be started again, and is then no double. */
static void forget_those_gone(Register *r) {
    for (int i = r->count - 1; i >= 0; i--) {
        if (!sockets_await(&(struct pollfd){.fd = r->guests[i].socket, .events = POLLIN}, 1, 0)) continue;
        close(r->guests[i].socket);
        r->guests[i] = r->guests[--r->count];
    }
}

static Str name_unregistered(const Register *r) {
    bool *present = NEW(bool, r->meeting.key.ranks);
    for (int i = 0; i < r->count; i++) present[r->guests[i].hello.rank] = true;
    Str names = name_absent(r->meeting.at, present, 0);
    free(present);
    return names;
}

/* Until all have come, or the first of them would give up. */
static void admit_until(Register *r, Door *door, double until) {
    Meeting *m = &r->meeting;
    for (Guest guest; r->count < m->key.ranks && door_admit(door, fmin(until, m->deadline), &guest);) {
        if (guest.hello.kind != TO_REGISTER) {
            close(guest.socket);
            continue;
        }
        r->guests[r->count++] = guest;
        m->deadline = fmin(m->deadline, clock_seconds() + 1e-3 * (double)guest.hello.patience);
        if (r->count == m->key.ranks) forget_those_gone(r);
    }
}

static int by_rank(const void *a, const void *b) {
    return ((const Guest *)a)->hello.rank - ((const Guest *)b)->hello.rank;
}

static int judge(Register *r, Error *err) {
    const Rendezvous *at = r->meeting.at;
    qsort(r->guests, r->count, sizeof *r->guests, by_rank);
    for (int i = 1; i < r->count; i++) {
        const Hello *one = &r->guests[i - 1].hello, *other = &r->guests[i].hello;
        if (one->rank != other->rank) continue;
        error_set(err,
                  "rank %d is claimed twice, on host %s and on host %s; give each node a NODE_RANK of its own, or "
                  "each process a RANK",
                  one->rank, one->contact.host, other->contact.host);
        return EXIT_BAD_INPUT;
    }
    if (r->count == at->world.ranks) return 0;
    error_set(err,
              "%s did not come to port %d of host %s in %.0f s\nCheck that every node starts the same command, with "
              "that host as MASTER_ADDR, and can reach it. If one is only late, raise --stall_timeout.",
              name_unregistered(r).text, at->port, own_host().text, r->meeting.timeout);
    if (at->counted_by && r->count == 1)
        error_set(err,
                  "%s\n%s says that %d ranks were started. If only this one was, as in an interactive shell, unset it.",
                  err->text, at->counted_by, at->world.ranks);
    if (at->listen_address) error_set(err, "%s\nThat port was open on %s only.", err->text, at->listen_address);
    if (r->refusals)
        error_set(err, "%s\n%d calls were refused, as from a job with another size or another LOCKSTEP_SECRET.",
                  err->text, r->refusals);
    return EXIT_JOB_FAILED;
}

static void answer_all(Register *r) {
    Error err = {""};
    Outcome outcome = {.status = judge(r, &err)};
    snprintf(outcome.why, sizeof outcome.why, "%.*s", (int)sizeof outcome.why - 1, err.text);
    Contact *contacts = NEW(Contact, r->count);
    for (int i = 0; i < r->count; i++) contacts[i] = r->guests[i].hello.contact;
    double deadline = clock_seconds() + r->meeting.timeout;
    for (int i = 0; i < r->count; i++) {
        int socket = r->guests[i].socket;
        if (socket_send(socket, &outcome, sizeof outcome, deadline) && outcome.status == 0)
            socket_send(socket, contacts, r->count * (int64_t)sizeof *contacts, deadline);
        close(socket);
    }
    free(contacts);
}

static void *keep_register(void *meeting) {
    Register r = {.meeting = *(const Meeting *)meeting};
    const Meeting *m = &r.meeting;
    r.guests = NEW(Guest, m->key.ranks);
    Door *door = door_open(m->at->listener, &m->key);
    double notice = clock_seconds() + NOTICE_SECONDS;
    admit_until(&r, door, notice);
    if (r.count < m->key.ranks && clock_seconds() >= notice && clock_seconds() < m->deadline)
        console_note("Waiting for %s to come to port %d, for at most %.0f s more\n", name_unregistered(&r).text,
                     m->at->port, m->deadline - clock_seconds());
    admit_until(&r, door, INFINITY);
    r.refusals = door_refusals(door);
    door_close(door);
    forget_those_gone(&r);
    answer_all(&r);
    free(r.guests);
    return NULL;
}

/* Every rank */

/* Calls until it is welcomed or refused, or `until` has passed. The socket is open only in the first case. */
static Reception call(const Meeting *m, const char *address, int port, Hello hello, double until, int *socket,
                      Error *err) {
    for (double pause = 0.005;; pause = fmin(2 * pause, 0.25)) {
        double now = clock_seconds(), deadline = fmax(m->deadline, now + 0.25);
        double soon = fmin(now + ATTEMPT_SECONDS, deadline);
        Reception reception = NOT_GREETED;
        *socket = socket_connect(address, port, soon, err);
        if (*socket >= 0) {
            hello.patience = (uint64_t)(1000 * fmax(0, m->deadline - clock_seconds()));
            if (!hello.contact.address[0]) /* the one through which the register is reached */
                snprintf(hello.contact.address, sizeof hello.contact.address, "%.63s", socket_address(*socket).text);
            reception = handshake_call(*socket, hello, &m->key, soon, deadline);
            if (reception == WELCOMED) return reception;
            close(*socket);
            *socket = -1;
            error_set(err, "the port is in use by another program, or by a process that is stopped");
        }
        if (reception == REFUSED_CALL || clock_seconds() + pause >= until) return reception;
        sleep_seconds(pause);
    }
}

static Str place_of_register(const Rendezvous *at) { return strf("port %d of %s", at->port, at->address.text); }

static Reception call_register(const Meeting *m, Hello hello, int *socket, Error *err) {
    const Rendezvous *at = m->at;
    double notice = clock_seconds() + NOTICE_SECONDS;
    Reception reception = call(m, at->address.text, at->port, hello, fmin(notice, m->deadline), socket, err);
    if (reception == WELCOMED || reception == REFUSED_CALL || notice >= m->deadline) return reception;
    if (at->speaks)
        console_note("Waiting for rank 0 to answer at %s (%s), for at most %.0f s more\n", place_of_register(at).text,
                     err->text, m->deadline - clock_seconds());
    return call(m, at->address.text, at->port, hello, m->deadline, socket, err);
}

static int not_reached(const Meeting *m, Reception reception, Error *err) {
    const Rendezvous *at = m->at;
    Str place = place_of_register(at);
    if (reception == REFUSED_CALL) {
        error_set(err,
                  "%s is in use by another job, or by this one with another number of ranks than %d or another "
                  "LOCKSTEP_SECRET; give every node the same, or choose another MASTER_PORT",
                  place.text, m->key.ranks);
        return EXIT_BAD_INPUT;
    }
    if (at->world.rank == 0)
        error_set(err, "rank 0 cannot reach itself at %s: %s\nMASTER_ADDR must name its host, %s.", place.text,
                  err->text, own_host().text);
    else
        error_set(err,
                  "rank 0%s did not answer at %s in %.0f s: %s\nCheck that it has started, that MASTER_ADDR names "
                  "its host, and that no firewall is between. If it is only late, raise --stall_timeout.",
                  at->ranks_per_node ? ", of node 0," : "", place.text, m->timeout, err->text);
    return EXIT_JOB_FAILED;
}

static int await_outcome(const Meeting *m, int socket, double deadline, Contact *contacts, Error *err) {
    Outcome outcome;
    int64_t size = m->key.ranks * (int64_t)sizeof *contacts;
    if (!socket_receive(socket, &outcome, sizeof outcome, deadline) ||
        (outcome.status == 0 && !socket_receive(socket, contacts, size, deadline))) {
        error_set(err, "rank 0 was at %s, but fell silent before all ranks had come; see that host's log",
                  m->at->address.text);
        return EXIT_JOB_FAILED;
    }
    for (Contact *c = contacts; c < contacts + m->key.ranks; c++) {
        c->address[sizeof c->address - 1] = '\0';
        c->host[sizeof c->host - 1] = '\0';
    }
    error_set(err, "%.*s", (int)sizeof outcome.why, outcome.why);
    return outcome.status == 0 || outcome.status == EXIT_BAD_INPUT ? outcome.status : EXIT_JOB_FAILED;
}

static int sign_register(Meeting m, int listener, Contact *contacts, Error *err) {
    const Rendezvous *at = m.at;
    Hello hello = {.rank = at->world.rank, .kind = TO_REGISTER, .contact.port = socket_port(listener)};
    snprintf(hello.contact.host, sizeof hello.contact.host, "%.64s", own_host().text);
    if (at->listen_address)
        snprintf(hello.contact.address, sizeof hello.contact.address, "%.63s", socket_address(listener).text);
    int socket;
    Reception reception = call_register(&m, hello, &socket, err);
    if (reception != WELCOMED) return not_reached(&m, reception, err);
    int status = await_outcome(&m, socket, m.deadline + 1, contacts, err);
    close(socket);
    return status;
}

static bool open_register(Rendezvous *at, Error *err) {
    at->listener = socket_listen(at->listen_address, at->port, err);
    if (at->listener < 0)
        return fail(err, "rank 0 cannot listen on port %d of host %s: %s; choose another MASTER_PORT", at->port,
                    own_host().text, err->text);
    at->port = socket_port(at->listener);
    return true;
}

bool rendezvous_prepare(Rendezvous *at, Error *err) {
    static Str secret;
    uint64_t random[2];
    if (getentropy(random, sizeof random) != 0) abort();
    secret = strf("%s%s", hex(random[0]).text, hex(random[1]).text);
    at->secret = secret.text;
    return open_register(at, err);
}

/* If the port is taken by this job's register, there is another rank 0, and signing there tells every node so. The
 * register welcomes a call for data, and then drops it. */
static int sign_if_twin(const Meeting *m, int listener, Contact *contacts, Error *err) {
    Meeting brief = *m;
    brief.deadline = 0;
    int socket;
    Error ignored;
    if (call(&brief, m->at->address.text, m->at->port, (Hello){.kind = FOR_DATA}, 0, &socket, &ignored) != WELCOMED)
        return EXIT_BAD_INPUT;
    close(socket);
    return sign_register(*m, listener, contacts, err);
}

static int sign_own_register(const Meeting *m, Rendezvous *at, int listener, Contact *contacts, Error *err) {
    if (at->listener < 0 && !open_register(at, err)) return sign_if_twin(m, listener, contacts, err);
    pthread_t keeper;
    if (pthread_create(&keeper, NULL, keep_register, (void *)m) != 0) {
        error_set(err, "rank 0 cannot start a thread; %s", host_memory_remedy("raise `ulimit -u`").text);
        return EXIT_JOB_FAILED;
    }
    int status = sign_register(*m, listener, contacts, err);
    shutdown(at->listener, SHUT_RDWR); /* it may still wait, if MASTER_ADDR led elsewhere */
    pthread_join(keeper, NULL);
    close(at->listener);
    return status;
}

#define OPEN_THE_PORTS "\nLike NCCL, the ranks need to reach each other on any port. Check the firewall."

static bool call_lower_ranks(const Meeting *m, const Contact *contacts, Sockets *to_rank, Error *err) {
    Hello data = {.rank = m->at->world.rank, .kind = FOR_DATA}, side = {.rank = data.rank, .kind = FOR_SIDE};
    for (int rank = 0; rank < data.rank; rank++) {
        const Contact *c = &contacts[rank];
        /* A rank that came to the register by loopback is on its host. */
        const char *master = m->at->address.text;
        const char *address = is_loopback(c->address) && !is_loopback(master) ? master : c->address;
        if (call(m, address, c->port, data, m->deadline, &to_rank[rank].data, err) != WELCOMED ||
            call(m, address, c->port, side, m->deadline, &to_rank[rank].side, err) != WELCOMED)
            return fail(err, "rank %d, on host %s, cannot be reached from host %s at port %d of %s: %s" OPEN_THE_PORTS,
                        rank, c->host, own_host().text, c->port, address, err->text);
    }
    return true;
}

static bool admit_higher_ranks(const Meeting *m, int listener, Sockets *to_rank, Error *err) {
    World world = m->at->world;
    bool *present = NEW(bool, world.ranks);
    Door *door = door_open(listener, &m->key);
    int awaited = world.ranks - 1 - world.rank;
    for (Guest guest; awaited > 0 && door_admit(door, m->deadline, &guest);) {
        Sockets *to = &to_rank[guest.hello.rank];
        int *socket = guest.hello.kind == FOR_DATA ? &to->data : &to->side;
        if (guest.hello.kind == TO_REGISTER || guest.hello.rank <= world.rank || *socket >= 0) {
            close(guest.socket);
            continue;
        }
        *socket = guest.socket;
        present[guest.hello.rank] = to->data >= 0 && to->side >= 0;
        if (present[guest.hello.rank]) awaited--;
    }
    door_close(door);
    if (awaited > 0)
        error_set(err, "%s came, but then did not connect to port %d of host %s in %.0f s" OPEN_THE_PORTS,
                  name_absent(m->at, present, world.rank + 1).text, socket_port(listener), own_host().text, m->timeout);
    free(present);
    return awaited == 0;
}

/* Two sockets for each rank can pass the usual soft limit of 1,024. */
static bool allow_many_files(int ranks, Error *err) {
    struct rlimit files;
    getrlimit(RLIMIT_NOFILE, &files);
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){files.rlim_max, files.rlim_max});
    rlim_t needed = 2 * (rlim_t)ranks + 64;
    return files.rlim_max >= needed ||
           fail(err, "each of %d ranks needs %lu open files, but the limit is %lu; raise `ulimit -Hn`, or use mpirun",
                ranks, needed, files.rlim_max);
}

int rendezvous_join(Rendezvous *at, double timeout, Sockets **to_rank, Error *err) {
    int ranks = at->world.ranks;
    Meeting m = {at, job_key(at->job_name.text, at->secret, ranks), timeout, clock_seconds() + timeout};
    if (!allow_many_files(ranks, err)) return EXIT_BAD_INPUT;
    int listener = socket_listen(at->listen_address, 0, err);
    if (listener < 0) {
        error_prefix(err, "rank %d cannot listen on %s", at->world.rank,
                     at->listen_address ? at->listen_address : "any address");
        return EXIT_BAD_INPUT;
    }
    Contact *contacts = NEW(Contact, ranks);
    Sockets *sockets = NEW(Sockets, ranks);
    for (int rank = 0; rank < ranks; rank++) sockets[rank] = (Sockets){-1, -1};
    int status = at->world.rank == 0 ? sign_own_register(&m, at, listener, contacts, err)
                                     : sign_register(m, listener, contacts, err);
    progress_tick();
    m.deadline = clock_seconds() + timeout;
    if (status == 0 &&
        !(call_lower_ranks(&m, contacts, sockets, err) && admit_higher_ranks(&m, listener, sockets, err)))
        status = EXIT_JOB_FAILED;
    close(listener);
    free(contacts);
    if (status != 0) free(sockets);
    *to_rank = status == 0 ? sockets : NULL;
    return status;
}
