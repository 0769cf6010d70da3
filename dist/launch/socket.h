/* TCP sockets that never block, and waits on them that end at a deadline, which is a time of clock_seconds(). */
#pragma once
#include <poll.h>

#include "base/text.h"

#define LOOPBACK "127.0.0.1"

/* These return a socket, or -1. With no address it listens on all, and for port 0 it chooses one. */
int socket_listen(const char *address, int port, Error *err);
int socket_connect(const char *address, int port, double deadline, Error *err);
int socket_accept(int listener);

/* True once one of the sockets is ready. */
bool sockets_await(struct pollfd *waits, int count, double deadline);
/* These move all of the bytes, or fail. */
bool socket_send(int socket, const void *bytes, int64_t size, double deadline);
bool socket_receive(int socket, void *bytes, int64_t size, double deadline);

/* Of the socket's own end. The address is in numbers. */
Str socket_address(int socket);
int socket_port(int socket);

int free_port(void); /* on loopback, as of now */
bool is_loopback(const char *address);
