/* The stand-in for NCCL. Like the real one it has connections of its own, which it finds by rank 0's id. The ranks of
 * an operation first compare what they think it is, and only then move its bytes. It behaves as the least helpful NCCL
 * may: most calls are still in progress when they return, and an operation that has failed never ends. It takes device
 * memory when and as NCCL 2.28 does on an NVSwitch. */
#include <algorithm>
#include <cstring>
#include <list>
#include <map>
#include <memory>
#include <nccl.h>
#include <random>
#include <set>
#include <string>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>
#include <utility>
#include <vector>

#include "tests/sim/standins.h"

using sim::Outcome;

namespace {

enum Tag { SETUP, HEADER, DATA };
enum Kind : int64_t { JOIN, SPLIT, ALL_GATHER, SEND_RECEIVE };

char job_id[NCCL_UNIQUE_ID_BYTES]; /* a string, by which this job's sockets are named */

/* A message has a socket of its own on this host, on which its receiver listens. So a send does not end before its
 * receive has begun, as on a GPU. */
class Message {
    sockaddr_un address = {AF_UNIX, ""};
    int listener = -1, connection = -1;
    char *bytes;
    size_t left;

    static int new_socket() { return socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0); }

    bool is_connected() {
        if (connection >= 0) return true;
        if (listener >= 0) {
            connection = accept4(listener, nullptr, nullptr, SOCK_NONBLOCK);
        } else {
            connection = new_socket();
            if (connect(connection, (sockaddr *)&address, sizeof address) != 0) close(std::exchange(connection, -1));
        }
        return connection >= 0;
    }

  public:
    Message(bool incoming, int from, int to, Tag tag, const void *bytes, size_t size)
        : bytes((char *)bytes), left(size) {
        static auto &counts = *new std::map<std::tuple<int, int, Tag>, int64_t>;
        snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "%.48s %d %d %d %ld", job_id, from, to, tag,
                 counts[{from, to, tag}]++);
        if (!incoming) return;
        listener = new_socket();
        if (bind(listener, (sockaddr *)&address, sizeof address) != 0 || listen(listener, 1) != 0)
            sim::refuse("the stand-in for NCCL cannot listen: %s", strerror(errno));
    }
    Message(const Message &) = delete;
    ~Message() {
        close(listener);
        close(connection);
    }

    bool advance() {
        while (left > 0 && is_connected()) {
            ssize_t moved =
                listener >= 0 ? recv(connection, bytes, left, 0) : send(connection, bytes, left, MSG_NOSIGNAL);
            if (moved <= 0) break;
            bytes += moved;
            left -= moved;
        }
        return left == 0;
    }
};

class Messages {
    std::list<Message> under_way;

  public:
    void swap(int peer, int self, Tag tag, const void *out, size_t out_bytes, void *in, size_t in_bytes) {
        if (peer == self) return (void)std::copy_n((const char *)out, in_bytes, (char *)in);
        under_way.emplace_back(true, peer, self, tag, in, in_bytes);
        under_way.emplace_back(false, self, peer, tag, out, out_bytes);
    }

    bool arrived() {
        under_way.remove_if([](Message &message) { return message.advance(); });
        return under_way.empty();
    }
};

struct Header {
    int64_t sequence; /* operations between this pair of ranks, on any communicator */
    int64_t communicator, kind, type, sent_bytes, received_bytes;
    int64_t colour, key;
};

/* What an operation does with one peer. */
struct Leg {
    Header mine = {}, theirs = {};
    const void *from = nullptr;
    void *to = nullptr;
    std::vector<char> out, in; /* they move at any time, and device memory is not always there */
};

} // namespace

struct ncclComm {
    int64_t id;
    int self;                 /* among all ranks, like the members */
    std::vector<int> members; /* by rank in this communicator */
    int64_t most_channels;
    std::set<std::string> connected; /* what it has taken memory for */
    ncclResult_t error = ncclSuccess;
    std::function<bool()> in_progress; /* each poll calls it, until it has finished the last call */
    bool finalized = false;
    std::shared_ptr<bool> aborted = std::make_shared<bool>(false);
};

namespace {

struct Operation {
    ncclComm_t comm = nullptr;
    std::map<int, Leg> legs; /* by peer, among all ranks */
    Messages messages;

    void swap_headers(Tag tag) {
        for (auto &[peer, leg] : legs)
            messages.swap(peer, comm->self, tag, &leg.mine, sizeof leg.mine, &leg.theirs, sizeof leg.theirs);
    }

    void compare_headers() const {
        for (const auto &[peer, leg] : legs) {
            const Header &a = leg.mine, &b = leg.theirs;
            if (a.sequence == b.sequence && a.communicator == b.communicator && a.kind == b.kind && a.type == b.type &&
                a.sent_bytes == b.received_bytes && a.received_bytes == b.sent_bytes)
                continue;
            sim::refuse("NCCL mismatch with rank %d: operation %ld/%ld, communicator %ld/%ld, kind %ld/%ld, "
                        "type %ld/%ld, bytes out %ld/%ld, bytes in %ld/%ld",
                        peer, a.sequence, b.sequence, a.communicator, b.communicator, a.kind, b.kind, a.type, b.type,
                        a.sent_bytes, b.received_bytes, a.received_bytes, b.sent_bytes);
        }
    }

    void swap_data() {
        for (auto &[peer, leg] : legs) {
            leg.out.assign((const char *)leg.from, (const char *)leg.from + leg.mine.sent_bytes);
            leg.in.resize(leg.mine.received_bytes);
            messages.swap(peer, comm->self, DATA, leg.out.data(), leg.out.size(), leg.in.data(), leg.in.size());
        }
    }

    enum { QUEUED, COMPARING, MOVING } stage = QUEUED;
    bool hangs = false, fails = false, spoils = false;

    Outcome advance() {
        if (fails) comm->error = ncclRemoteError;
        if (hangs || fails) return Outcome::blocked;
        if (stage == QUEUED) {
            swap_headers(HEADER);
            stage = COMPARING;
        }
        if (stage == COMPARING && messages.arrived()) {
            compare_headers();
            swap_data();
            stage = MOVING;
        }
        if (stage != MOVING || !messages.arrived()) return Outcome::busy;
        if (spoils) legs.begin()->second.in.back() ^= 1;
        for (auto &[peer, leg] : legs) std::copy(leg.in.begin(), leg.in.end(), (char *)leg.to);
        return Outcome::done;
    }
};

int group_depth;
auto &grouped = *new std::shared_ptr<Operation>;
cudaStream_t the_stream;
int communicators;
const char *last_error = "";

ncclResult_t misuse(const char *message) {
    last_error = message;
    return ncclInvalidArgument;
}

ncclResult_t ensure_ready(ncclComm_t comm) {
    if (!comm || comm->finalized) return misuse("no communicator");
    return comm->in_progress ? misuse("the previous call is still in progress") : comm->error;
}

/* Takes so many MiB, unless that was done before. */
ncclResult_t connect(std::set<std::string> &connected, const std::string &what, int64_t mebibytes) {
    if (!connected.insert(what).second || sim::charge(mebibytes << 20)) return ncclSuccess;
    last_error = "Cuda failure 2 'out of memory'";
    return ncclUnhandledCudaError;
}

auto &loaded = *new std::set<std::string>; /* once in a process */

/* The first call connects every channel, whatever its size. */
ncclResult_t connect_leg(ncclComm_t comm, Kind kind, int peer, bool sends) {
    if (kind == ALL_GATHER) return connect(comm->connected, "rings", std::min<int64_t>(comm->most_channels, 24) * 12);
    if (ncclResult_t state = connect(loaded, "stacks", 245)) return state;
    if (comm->members[peer] == comm->self) return ncclSuccess;
    int64_t channels = 1;
    while (channels < std::min<int64_t>(comm->most_channels, 32)) channels *= 2;
    return connect(comm->connected, (sends ? "to " : "from ") + std::to_string(peer), channels * (sends ? 2 : 10));
}

ncclResult_t add_leg(ncclComm_t comm, Kind kind, int peer, const void *from, void *to, size_t count,
                     ncclDataType_t type, cudaStream_t stream) {
    if (ncclResult_t state = ensure_ready(comm)) return state;
    if (type != ncclInt8 || peer < 0 || peer >= (int)comm->members.size()) return misuse("bad type or peer");
    if ((from && !sim::reachable(from, count)) || (to && !sim::reachable(to, count)) || (!from && !to))
        sim::refuse("%zu bytes for NCCL leave device and pinned memory", count);
    if (the_stream && stream != the_stream) sim::refuse("NCCL calls on two streams have no single order");
    the_stream = stream;
    if (ncclResult_t state = connect_leg(comm, kind, peer, from)) return state;
    if (!grouped) (grouped = std::make_shared<Operation>())->comm = comm;
    Leg &leg = grouped->legs[comm->members[peer]];
    if (grouped->comm != comm || (from && leg.from) || (to && leg.to)) sim::refuse("too much in one NCCL group");
    leg.mine.communicator = comm->id;
    leg.mine.kind = kind;
    leg.mine.type = type;
    if (from) {
        leg.from = from;
        leg.mine.sent_bytes = (int64_t)count;
    }
    if (to) {
        leg.to = to;
        leg.mine.received_bytes = (int64_t)count;
    }
    return ncclSuccess;
}

/* NCCL moves all of an operation's bytes at once, so it may not write where it also reads for another peer. */
void check_overlaps(const Operation &operation) {
    for (const auto &[writer, w] : operation.legs)
        for (const auto &[reader, r] : operation.legs) {
            const char *to = (const char *)w.to, *from = (const char *)r.from;
            bool in_place = writer == operation.comm->self && w.to == w.from && from == to;
            if (!in_place && to < from + r.mine.sent_bytes && from < to + w.mine.received_bytes)
                sim::refuse("NCCL receives from rank %d into what it sends to rank %d", writer, reader);
        }
}

ncclResult_t launch_group() {
    static auto &sequences = *new std::map<int, int64_t>;
    static int calls;
    if (group_depth > 0 || !grouped) return ncclSuccess;
    std::shared_ptr<Operation> operation = std::move(grouped);
    check_overlaps(*operation);
    for (auto &[peer, leg] : operation->legs) leg.mine.sequence = ++sequences[peer];
    operation->hangs = sim::fault_due("hung_nccl");
    operation->fails = sim::fault_due("nccl_error");
    operation->spoils = sim::fault_due("wrong_bytes");
    sim::count("nccl_calls");
    auto launch = [operation, aborted = operation->comm->aborted] {
        sim::enqueue(the_stream, [=] { return *aborted ? Outcome::done : operation->advance(); });
    };
    calls++;
    if (calls % 3 == 0) {
        launch();
        return ncclSuccess;
    }
    sim::count("nccl_in_progress");
    operation->comm->in_progress = [launch, polls = 0]() mutable {
        polls++;
        if (polls == 2) launch();
        return polls == 2;
    };
    return ncclInProgress;
}

/* Tells every member our colour and key, and calls `then` once all have done the same. */
ncclResult_t meet(ncclComm_t comm, Header header, const std::function<void(const Operation &)> &then) {
    if (ncclResult_t state = connect(loaded, "kernels", 530)) return state;
    if (ncclResult_t state = connect(loaded, "switch " + std::to_string(header.communicator), 256)) return state;
    auto operation = std::make_shared<Operation>();
    operation->comm = comm;
    for (int peer : comm->members) operation->legs[peer].mine = header;
    bool hangs = sim::fault_due("hung_start");
    if (!hangs) operation->swap_headers(SETUP);
    comm->in_progress = [=] {
        if (hangs || !operation->messages.arrived()) return false;
        operation->compare_headers();
        then(*operation);
        return true;
    };
    return ncclInProgress;
}

ncclComm_t new_communicator(int64_t id, int self, std::vector<int> members, int64_t most_channels) {
    communicators++;
    ncclComm_t comm = new ncclComm;
    comm->id = id;
    comm->self = self;
    comm->members = std::move(members);
    comm->most_channels = most_channels;
    return comm;
}

} // namespace

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
    *id = {};
    snprintf(id->internal, sizeof id->internal, "stand-in %d %x", getpid(), std::random_device()());
    return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int ranks, ncclUniqueId id, int rank, ncclConfig_t *config) {
    if (config->blocking != 0) sim::refuse("a blocking communicator cannot be aborted safely");
    if (!strstr(id.internal, "stand-in")) return misuse("not rank 0's id");
    memcpy(job_id, id.internal, sizeof job_id);
    std::vector<int> members(ranks);
    for (int i = 0; i < ranks; i++) members[i] = i;
    int64_t most_channels = config->maxCTAs == NCCL_CONFIG_UNDEF_INT ? 64 : config->maxCTAs;
    most_channels = std::max(sim::setting("NCCL_MAX_CTAS", most_channels), sim::setting("NCCL_MIN_NCHANNELS", 0));
    *comm = new_communicator(0, rank, members, most_channels);
    if (ranks > 1 && sim::setting("LOCKSTEP_SIM_GPUS", 0) == 1) {
        last_error = "Cuda failure 101 'invalid device ordinal'";
        return ncclUnhandledCudaError;
    }
    Header join = {};
    join.kind = JOIN;
    return meet(*comm, join, [](const Operation &) {});
}

/* As in NCCL, the child is written only when the parent has finished. */
ncclResult_t ncclCommSplit(ncclComm_t comm, int colour, int key, ncclComm_t *child, ncclConfig_t *) {
    if (ncclResult_t state = ensure_ready(comm)) return state;
    *child = nullptr;
    int64_t id = communicators;
    Header split = {};
    split.communicator = id;
    split.kind = SPLIT;
    split.colour = colour;
    split.key = key;
    return meet(comm, split, [=](const Operation &met) {
        std::multimap<int64_t, int> by_key;
        for (const auto &[peer, leg] : met.legs)
            if (leg.theirs.colour == colour) by_key.emplace(leg.theirs.key, peer);
        std::vector<int> members;
        for (const auto &[place, peer] : by_key) members.push_back(peer);
        *child = new_communicator(id, comm->self, members, comm->most_channels);
    });
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *state) {
    if (!comm) return misuse("no communicator");
    if (comm->in_progress && comm->in_progress()) comm->in_progress = nullptr;
    *state = comm->in_progress ? ncclInProgress : comm->error;
    if (comm->error) last_error = "simulated: a remote process exited or there was a network error";
    return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
    if (ncclResult_t state = ensure_ready(comm)) return state;
    comm->finalized = true;
    comm->in_progress = [] { return !the_stream || cudaStreamQuery(the_stream) == cudaSuccess; };
    return ncclInProgress;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
    if (!comm->finalized && !group_depth) sim::refuse("an abort outside a group may wait for another communicator");
    while (comm->error) pause(); /* it waits for the other ranks to abort too */
    *comm->aborted = true;
    delete comm;
    if (--communicators == 0) the_stream = nullptr;
    return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
    if (!comm->finalized || comm->in_progress) sim::refuse("destroying a communicator that is not finalized may block");
    return ncclCommAbort(comm);
}

ncclResult_t ncclGroupStart() {
    group_depth++;
    return ncclSuccess;
}

ncclResult_t ncclGroupEnd() { return group_depth-- > 0 ? launch_group() : ncclInvalidUsage; }

ncclResult_t ncclSend(const void *from, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
    ncclResult_t result = add_leg(comm, SEND_RECEIVE, peer, from, nullptr, count, type, stream);
    return result ? result : launch_group();
}

ncclResult_t ncclRecv(void *to, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
    ncclResult_t result = add_leg(comm, SEND_RECEIVE, peer, nullptr, to, count, type, stream);
    return result ? result : launch_group();
}

ncclResult_t ncclAllGather(const void *from, void *to, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
    ncclResult_t result = ensure_ready(comm);
    for (int peer = 0; !result && peer < (int)comm->members.size(); peer++)
        result = add_leg(comm, ALL_GATHER, peer, from, (char *)to + peer * count, count, type, stream);
    return result ? result : launch_group();
}

const char *ncclGetErrorString(ncclResult_t result) {
    if (result == ncclUnhandledCudaError) return "unhandled cuda error";
    return result == ncclRemoteError ? "remote error" : "invalid argument";
}

const char *ncclGetLastError(ncclComm_t) { return last_error; }
