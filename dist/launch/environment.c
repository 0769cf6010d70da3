#include "dist/launch/environment.h"

#include <stdlib.h>

#include "dist/launch/socket.h"

enum { MOST_RANKS = 1 << 16, MOST_PER_NODE = 1024, TORCH_PORT = 29500, STORE_DISTANCE = 1000 };

/* Variables. One that is empty is not set. */

static const char *variable(const char *name) {
    const char *value = name ? getenv(name) : NULL;
    return value && value[0] ? value : NULL;
}

static const char *variable_or(const char *name, const char *otherwise) {
    return variable(name) ? variable(name) : otherwise;
}

static int64_t number_or(const char *name, int64_t otherwise) {
    return variable(name) ? strtoll(variable(name), NULL, 10) : otherwise;
}

/* A script that was saved on Windows leaves a carriage return in each value. */
static bool is_blank(const char *text) { return !text[strspn(text, " \r")]; }

/* Leaves *number as it is if the variable is not set. */
static bool read_number(const char *name, int64_t least, int64_t most, int64_t *number, Error *err) {
    const char *text = variable(name);
    if (!text) return true;
    char *end;
    *number = strtoll(text, &end, 10);
    if (end > text && is_blank(end) && *number >= least && *number <= most) return true;
    return fail(err, "%s is '%s'; set it to a whole number from %ld to %ld", name, escaped(text).text, least, most);
}

bool node_flags_complete(NodeFlags *f, Error *err) {
    return (f->nproc_per_node || read_number("NPROC_PER_NODE", 1, MOST_PER_NODE, &f->nproc_per_node, err)) &&
           (f->nnodes || read_number("NNODES", 1, MOST_RANKS, &f->nnodes, err)) &&
           (f->node_rank >= 0 || read_number("NODE_RANK", 0, MOST_RANKS - 1, &f->node_rank, err));
}

/* What started this process */

typedef enum {
    NO_LAUNCHER,
    MPIRUN, /* its processes are always the ranks; the rest may also start one process for each node */
    PMI,
    TORCHRUN, /* or what sets the same variables */
    SRUN,
    AMBIENT, /* RANK and WORLD_SIZE alone, which some clusters set for each rank, and others for each node */
} LauncherKind;

typedef struct {
    const char *name;
    LauncherKind kind;
    const char *sign, *rank, *ranks, *local_ranks; /* the variables that it sets */
} Launcher;

/* Innermost first: mpirun and torchrun may themselves run in a Slurm step. */
static const Launcher launchers[] = {
    {"mpirun", MPIRUN, "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
     "OMPI_COMM_WORLD_LOCAL_SIZE"},
    {"torchrun", TORCHRUN, "TORCHELASTIC_RUN_ID", "RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"},
    {"a PMI launcher (MPICH's mpiexec, or srun)", PMI, "PMI_RANK", "PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"},
    {"a PMIx launcher", PMI, "PMIX_RANK", "PMIX_RANK", "SLURM_STEP_NUM_TASKS", NULL},
    {"a launcher that sets WORLD_SIZE", TORCHRUN, "LOCAL_RANK", "RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"},
    {"srun", SRUN, "SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", NULL},
    {"a launcher that sets WORLD_SIZE", AMBIENT, "RANK", "RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"},
};

static const Launcher *find_launcher(bool for_many_ranks) {
    static const Launcher none = {.kind = NO_LAUNCHER};
    for (const Launcher *l = launchers; l < launchers + COUNT_OF(launchers); l++) {
        if (!variable(l->sign) || (l->kind == AMBIENT && !for_many_ranks)) continue;
        if (l->kind == PMI ? HAS_MPI || !variable("SLURM_STEP_NUM_TASKS") : variable(l->ranks) != NULL) return l;
    }
    return &none;
}

void launch_forget(void) {
    static const char *const others[] = {"WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_USE_AGENT_STORE"};
    for (int i = 0; i < COUNT_OF(others); i++) unsetenv(others[i]);
    for (int i = 0; i < COUNT_OF(launchers); i++) unsetenv(launchers[i].sign);
}

static bool read_launch(const Launcher *l, Launch *launch, Error *err) {
    int64_t ranks = l->kind == NO_LAUNCHER, rank = 0, local_rank = -1;
    if (!read_number(l->ranks, 1, MOST_RANKS, &ranks, err) ||
        !read_number(l->rank, 0, (ranks ? ranks : MOST_RANKS) - 1, &rank, err) ||
        (l->kind == TORCHRUN && !read_number("LOCAL_RANK", -1, MOST_PER_NODE - 1, &local_rank, err)))
        return false;
    bool has_one_log = l->kind != TORCHRUN && l->kind != AMBIENT;
    *launch = (Launch){.world = {(int)rank, (int)ranks},
                       .by_mpi = l->kind == MPIRUN || l->kind == PMI,
                       .local_rank = (int)local_rank,
                       .place_in_log = (int)(has_one_log ? rank : max64(local_rank, 0)),
                       .ranks_in_log = (int)(has_one_log ? MOST_RANKS : number_or(l->local_ranks, 1))};
    return ranks == 1 || variable(l->rank) ||
           fail(err, "%s is set, but not %s; set both for each process", l->ranks, l->rank);
}

/* Where the ranks meet */

/* "gpu03" of "gpu[03-05,08],big1". */
static Str first_of_hostlist(const char *list) {
    Str host = {""};
    while (*list && *list != ',') {
        bool is_range = *list == '[';
        const char *part = list + is_range;
        size_t length = strcspn(part, is_range ? ",-]" : ",[");
        host = strf("%s%.*s", host.text, (int)length, part);
        list = is_range ? part + strcspn(part, "]") : part + length;
        if (is_range && *list) list++;
    }
    return host;
}

/* A name that cannot be one would be tried until the timeout, as one is that does not resolve yet. */
static bool read_address(const char *text, Str *address, Error *err) {
    int length = (int)strspn(text, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789.-_:%");
    bool has_port = strchr(text, ':') && strchr(text, ':') == strrchr(text, ':');
    *address = strf("%.*s", length, text);
    if (length > 0 && !has_port && is_blank(text + length)) return true;
    return fail(err,
                "MASTER_ADDR or --master_addr is '%s'; give just the name or one address of node 0, with no brackets, "
                "and the port as MASTER_PORT",
                escaped(text).text);
}

static bool choose_place(const Launcher *l, NodeFlags f, bool one_node, Rendezvous *r, Error *err) {
    if (!f.master_port && !read_number("MASTER_PORT", 0, UINT16_MAX, &f.master_port, err)) return false;
    if (!read_address(f.master_addr && !one_node ? f.master_addr : LOOPBACK, &r->address, err)) return false;
    r->port = (int)f.master_port;
    r->job_name = strf("%s", variable_or("TORCHELASTIC_RUN_ID", ""));
    r->secret = variable_or("LOCKSTEP_SECRET", "");
    r->listen_address = one_node ? LOOPBACK : variable("LOCKSTEP_LISTEN_ADDR");
    if (l->kind == SRUN && number_or(l->ranks, 1) > 1) { /* jobs and steps may share a node */
        int64_t job = number_or("SLURM_JOB_ID", 0), step = number_or("SLURM_STEP_ID", 0);
        r->job_name = strf("%ld.%ld", job, step);
        if (!f.master_addr && !one_node) r->address = first_of_hostlist(variable_or("SLURM_STEP_NODELIST", LOOPBACK));
        if (!r->port) r->port = 20000 + (int)((job + 997 * step) % 9000);
    }
    if (!r->port && !r->is_private) r->port = TORCH_PORT;
    if (r->port && strcmp(variable_or("TORCHELASTIC_USE_AGENT_STORE", ""), "True") == 0) /* which has the port itself */
        r->port += r->port + STORE_DISTANCE <= UINT16_MAX ? STORE_DISTANCE : -STORE_DISTANCE;
    return true;
}

/* A process that stands for a node */

#define COUNT_NODES "set NNODES=$WORLD_SIZE NODE_RANK=$RANK and NPROC_PER_NODE"

static bool is_a_node(const Launcher *l, NodeFlags f, World world) {
    if (l->kind == MPIRUN || (f.nproc_per_node <= 1 && f.nnodes <= 1 && f.node_rank <= 0)) return false;
    if (world.ranks == 1) return true;
    return f.nproc_per_node > 1 && (world.ranks == f.nnodes || (l->kind == AMBIENT && f.node_rank == world.rank));
}

static bool read_node(const Launcher *l, NodeFlags f, Environment *e, Error *err) {
    int64_t nodes = max64(f.nnodes, 1), per_node = max64(f.nproc_per_node, 1), ranks = nodes * per_node;
    int64_t node = f.node_rank >= 0 ? f.node_rank : e->launch.world.rank, world_size = number_or("WORLD_SIZE", 1);
    e->launch = (Launch){.ranks_per_node = nodes > 1 ? (int)per_node : 0, .ranks_in_log = (int)per_node};
    if (node >= nodes)
        return fail(err, "NODE_RANK or --node_rank is %ld, but the job has %ld node%s, counted from 0; set NNODES",
                    node, nodes, nodes == 1 ? "" : "s");
    if (ranks > MOST_RANKS) return fail(err, "%ld nodes of %ld ranks are over %d ranks", nodes, per_node, MOST_RANKS);
    if (world_size != 1 && world_size != nodes && world_size != ranks)
        return fail(err, "WORLD_SIZE is %ld, but the job has %ld node%s of %ld ranks; unset it, or " COUNT_NODES,
                    world_size, nodes, nodes == 1 ? "" : "s", per_node);
    e->launch.world = (World){(int)(node * per_node), (int)ranks};
    e->ranks_to_start = (int)per_node;
    e->rendezvous.is_private = nodes == 1;
    return choose_place(l, f, nodes == 1, &e->rendezvous, err);
}

/* A process that is a rank */

static bool fits_nodes(NodeFlags f, int64_t ranks, int64_t local_ranks) {
    if (local_ranks == ranks && (f.nnodes > 1 || f.node_rank > 0)) return false;
    if (local_ranks && f.nproc_per_node && local_ranks != f.nproc_per_node) return false;
    int64_t asked = max64(f.nnodes, 1) * max64(f.nproc_per_node, 1);
    return f.nnodes && f.nproc_per_node ? ranks == asked : ranks % asked == 0;
}

/* Variables that ask for another job than the launcher has started would leave a part of it to train alone. */
static bool check_agreement(const Launcher *l, NodeFlags f, World world, Error *err) {
    if (!fits_nodes(f, world.ranks, number_or(l->local_ranks, 0)))
        return fail(
            err,
            "%s started %d process%s, which does not fit NPROC_PER_NODE, NNODES and NODE_RANK, or their flags; leave "
            "out one or the other%s",
            l->name, world.ranks, world.ranks == 1 ? "" : "es",
            l->kind == MPIRUN ? "" : ". If each process is a node, set NNODES to their number");
    if (number_or("WORLD_SIZE", world.ranks) == world.ranks && number_or("RANK", world.rank) == world.rank) return true;
    return fail(err,
                "%s made this process rank %d of %d, but RANK is '%s' and WORLD_SIZE is '%s'; unset them. If they "
                "count nodes, do without %s, and " COUNT_NODES,
                l->name, world.rank, world.ranks, escaped(variable_or("RANK", "")).text,
                escaped(variable_or("WORLD_SIZE", "")).text, l->name);
}

static bool read_rank(const Launcher *l, NodeFlags f, Environment *e, Error *err) {
    int64_t ranks = e->launch.world.ranks, per_node = number_or(l->local_ranks, f.nproc_per_node);
    bool one_node = per_node > 0 ? per_node >= ranks : !f.master_addr || is_loopback(f.master_addr);
    if (l->kind == SRUN) {
        int64_t nodes = max64(number_or("SLURM_STEP_NUM_NODES", 1), 1);
        per_node = ranks % nodes == 0 ? ranks / nodes : 0;
        one_node = nodes == 1;
    }
    if (per_node > 0 && !one_node) e->launch.ranks_per_node = (int)per_node;
    e->rendezvous.counted_by = l->ranks;
    return choose_place(l, f, one_node, &e->rendezvous, err);
}

bool environment_read(Environment *e, const NodeFlags *flags, Error *err) {
    const Launcher *l = find_launcher(flags);
    *e = (Environment){.launcher = l->name, .launch = {.world = {0, 1}, .local_rank = -1}, .rendezvous.listener = -1};
    NodeFlags f = flags ? *flags : NO_NODE_FLAGS;
    if (!f.master_addr) f.master_addr = variable("MASTER_ADDR");
    if (!read_launch(l, &e->launch, err) || (flags && !node_flags_complete(&f, err))) return false;
    World world = e->launch.world;
    if (is_a_node(l, f, world)) return read_node(l, f, e, err);
    if (flags && l->kind == NO_LAUNCHER && number_or("WORLD_SIZE", 1) > 1)
        return fail(err, "WORLD_SIZE is set, but not RANK, so this process would train alone; set both for each "
                         "process, or unset it and use NPROC_PER_NODE");
    if (flags && l->kind != NO_LAUNCHER && world.ranks > 0 && !check_agreement(l, f, world, err)) return false;
    if (world.ranks == 1) return true;
    if (!e->launch.by_mpi) return read_rank(l, f, e, err);
    return HAS_MPI ||
           fail(err,
                "this lockstep was built with MPI=0, so each process of %s would train alone; start it once on each "
                "node, with --nproc_per_node N",
                l->name);
}
