/* How two ranks show each other that they are of one job, without sending its secret.
 *
 *     the listener   Greeting   a random number
 *     the caller     Hello      who it is, a random number, and an HMAC of all so far
 *     the listener   Digest     an HMAC of the hello, or zeros if it refuses
 *
 * Each has a fixed size, and the caller sends nothing to a program that does not greet it as lockstep. */
#pragma once
#include "base/text.h"

typedef struct {
    uint8_t bytes[32];
} Digest;

typedef struct {
    Digest key;
    int ranks;
} JobKey;

/* Jobs differ if any of the three does. */
JobKey job_key(const char *name, const char *secret, int ranks);

#define PROTOCOL "lockstep rendezvous 1\n"

typedef struct {
    char protocol[32];
    Digest nonce;
} Greeting;

/* Where a rank listens. */
typedef struct {
    int32_t port;
    char address[64], host[68];
} Contact;

typedef enum { TO_REGISTER, FOR_DATA, FOR_SIDE, CALL_KINDS } CallKind;

typedef struct {
    int32_t rank;
    uint32_t kind;
    uint64_t patience; /* the milliseconds that it will still wait */
    Contact contact;
    Digest nonce, proof;
} Hello;

/* Calling */

typedef enum { NOT_GREETED, NOT_ANSWERED, REFUSED_CALL, WELCOMED } Reception;

void hello_sign(Hello *hello, const Greeting *greeting, const JobKey *job);
/* The greeting has a deadline of its own, since until then the caller may give up and call again. */
Reception handshake_call(int socket, Hello hello, const JobKey *job, double greeting_deadline, double deadline);

/* Listening. A door waits on all of its callers at once, in memory that it takes as it opens. When that is full, a new
 * caller takes the place of the oldest. */

typedef struct {
    int socket;
    Hello hello; /* its rank, its kind and its port are in range, and its strings end */
} Guest;

typedef struct Door Door;

Door *door_open(int listener, const JobKey *job);
/* The next caller that proves to be of this job. False at the deadline, or once the listener has been shut down. */
bool door_admit(Door *door, double deadline, Guest *guest);
int door_refusals(const Door *door); /* of callers that sent a whole hello */
/* Drops the callers that are left, and stops listening. The listener is still to be closed. */
void door_close(Door *door);
