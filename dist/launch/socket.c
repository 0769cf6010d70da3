#include "dist/launch/socket.h"

#include <errno.h>
#include <math.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/progress.h"

static void set_option(int socket, int level, int option, int value) {
    setsockopt(socket, level, option, &value, sizeof value);
}

/* An accepted socket inherits these options. */
static int new_socket(const struct addrinfo *at) {
    int made = socket(at->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (made < 0) return -1;
    set_option(made, SOL_SOCKET, SO_REUSEADDR, 1);
    set_option(made, IPPROTO_TCP, TCP_NODELAY, 1);
    if (at->ai_family == AF_INET6) set_option(made, IPPROTO_IPV6, IPV6_V6ONLY, 0);
    return made;
}

/* These two return 0, or an errno. */
static int listen_at(int socket, const struct addrinfo *at, __attribute__((unused)) double deadline) {
    return bind(socket, at->ai_addr, at->ai_addrlen) == 0 && listen(socket, SOMAXCONN) == 0 ? 0 : errno;
}

static int connect_to(int socket, const struct addrinfo *at, double deadline) {
    if (connect(socket, at->ai_addr, at->ai_addrlen) != 0 && errno != EINPROGRESS) return errno;
    int cause = ETIMEDOUT;
    if (sockets_await(&(struct pollfd){.fd = socket, .events = POLLOUT}, 1, deadline))
        getsockopt(socket, SOL_SOCKET, SO_ERROR, &cause, &(socklen_t){sizeof cause});
    return cause;
}

/* Tries each address of the name in turn, and shares the time among them. */
static int open_first(const char *name, int port, int (*open_at)(int, const struct addrinfo *, double), double deadline,
                      Error *err) {
    struct addrinfo *found;
    int code = getaddrinfo(name, strf("%d", port).text, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &found);
    if (code != 0) {
        error_set(err, "%s", gai_strerror(code));
        return -1;
    }
    int socket = -1;
    for (const struct addrinfo *at = found; at && socket < 0; at = at->ai_next) {
        socket = new_socket(at);
        int cause = socket < 0 ? errno : open_at(socket, at, at->ai_next ? (clock_seconds() + deadline) / 2 : deadline);
        if (cause == 0) break;
        error_set(err, "%s", strerror(cause));
        close(socket);
        socket = -1;
    }
    freeaddrinfo(found);
    return socket;
}

int socket_listen(const char *address, int port, Error *err) {
    if (address) return open_first(address, port, listen_at, 0, err);
    int socket = socket_listen("::", port, err); /* which takes IPv4 too */
    return socket >= 0 ? socket : socket_listen("0.0.0.0", port, err);
}

int socket_connect(const char *address, int port, double deadline, Error *err) {
    return open_first(address, port, connect_to, deadline, err);
}

int socket_accept(int listener) { return accept4(listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC); }

bool sockets_await(struct pollfd *waits, int count, double deadline) {
    do {
        double seconds = fmax(0, fmin(deadline - clock_seconds(), 1));
        if (poll(waits, count, (int)ceil(1000 * seconds)) > 0) return true;
    } while (clock_seconds() < deadline);
    return false;
}

static bool move_all(struct pollfd wait, char *bytes, int64_t size, double deadline) {
    while (size > 0 && sockets_await(&wait, 1, deadline)) {
        ssize_t moved =
            wait.events == POLLOUT ? send(wait.fd, bytes, size, MSG_NOSIGNAL) : recv(wait.fd, bytes, size, 0);
        if (moved < 0 && errno == EAGAIN) continue;
        if (moved <= 0) break;
        bytes += moved;
        size -= moved;
    }
    return size == 0;
}

bool socket_send(int socket, const void *bytes, int64_t size, double deadline) {
    return move_all((struct pollfd){.fd = socket, .events = POLLOUT}, (char *)bytes, size, deadline);
}

bool socket_receive(int socket, void *bytes, int64_t size, double deadline) {
    return move_all((struct pollfd){.fd = socket, .events = POLLIN}, bytes, size, deadline);
}

static void name_own_end(int socket, Str *address, Str *port) {
    struct sockaddr_storage own;
    socklen_t size = sizeof own;
    if (getsockname(socket, (struct sockaddr *)&own, &size) == 0)
        getnameinfo((struct sockaddr *)&own, size, address->text, sizeof address->text, port->text, sizeof port->text,
                    NI_NUMERICHOST | NI_NUMERICSERV);
}

Str socket_address(int socket) {
    Str address = {""};
    name_own_end(socket, &address, &(Str){""});
    return address;
}

int socket_port(int socket) {
    Str port = {""};
    name_own_end(socket, &(Str){""}, &port);
    return (int)strtol(port.text, NULL, 10);
}

int free_port(void) {
    int socket = socket_listen(LOOPBACK, 0, &(Error){""}), port = socket_port(socket);
    close(socket);
    return port;
}

bool is_loopback(const char *address) {
    return starts_with(address, "127.") || strcmp(address, "::1") == 0 || strcmp(address, "localhost") == 0;
}
