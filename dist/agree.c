#include "dist/agree.h"

#include <stdlib.h>
#include <unistd.h>

#include "base/hash.h"
#include "base/memory.h"
#include "dist/executor.h"
#include "dist/launch/launcher.h"

void share(World world, const char *what, const void *mine, void *all, int64_t bytes) {
    if (bytes) memmove((char *)all + world.rank * bytes, mine, bytes);
    execute_once(plan_share(what, world.ranks, bytes), &(Run){.world = world, .shared = all});
}

/* The texts go in pieces of one size, which follows from lengths that the ranks have shared. */
void share_texts(World world, const char *what, const Text *mine, Text *all) {
    int64_t *sizes = NEW(int64_t, world.ranks);
    int64_t longest = 0;
    share(world, what, &mine->size, sizes, sizeof *sizes);
    for (int rank = 0; rank < world.ranks; rank++) {
        longest = max64(longest, sizes[rank]);
        text_extend(&all[rank], 0); /* so that an empty text is "", and not NULL */
    }
    int64_t piece = min64(longest, max64((8 << 20) / world.ranks, 4096));
    char *pieces = allocate(world.ranks, piece), *own = pieces + world.rank * piece;
    for (int64_t at = 0; at < longest; at += piece) {
        if (at < mine->size) memcpy(own, mine->data + at, min64(piece, mine->size - at));
        share(world, what, own, pieces, piece);
        for (int rank = 0; rank < world.ranks; rank++)
            if (at < sizes[rank]) text_append(&all[rank], pieces + rank * piece, min64(piece, sizes[rank] - at));
    }
    free(pieces);
    free(sizes);
}

void share_from_first(World world, const char *what, void *bytes, int64_t size) {
    char *all = allocate(world.ranks, size);
    share(world, what, bytes, all, size);
    memcpy(bytes, all, size);
    free(all);
}

Text *share_string(World world, const char *what, const char *mine) {
    Text *all = NEW(Text, world.ranks);
    Text text = text_view(mine);
    share_texts(world, what, &text, all);
    return all;
}

void texts_free(Text *texts, int count) {
    for (int i = 0; i < count; i++) free(texts[i].data);
    free(texts);
}

static bool same_text(const Text *a, const Text *b) { return strcmp(a->data, b->data) == 0; }

/* The number of ranks in a row on the first host, if every later run of so many is on one host too; else all. */
static int length_of_runs(const Text *hosts, int ranks) {
    int run = 1;
    while (run < ranks && same_text(&hosts[run], &hosts[0])) run++;
    for (int rank = 0; rank < ranks; rank++)
        if (!same_text(&hosts[rank], &hosts[rank - rank % run])) return ranks;
    return run;
}

Node find_node(World world) {
    char name[256] = "";
    gethostname(name, sizeof name - 1);
    Text *hosts = share_string(world, "hosts", name);
    Node node = {.run = length_of_runs(hosts, world.ranks)};
    for (int rank = 0; rank < world.ranks; rank++) {
        if (!same_text(&hosts[rank], &hosts[world.rank])) continue;
        node.ranks++;
        if (rank < world.rank) node.gpu++;
    }
    texts_free(hosts, world.ranks);
    node.gpus = node.ranks;
    Launch own = launched();
    if (own.local_rank >= 0) {
        node.gpu = own.local_rank;
        node.gpus = (int)max64(own.local_rank + 1, own.ranks_in_log);
    }
    return node;
}

bool agree(World world, bool ok, Error *err) {
    if (!ok && !err->text[0]) error_set(err, "failed"); /* an empty message means success */
    Text *messages = share_string(world, "agreement", ok ? "" : err->text);
    int first = -1, failed = 0;
    for (int rank = 0; rank < world.ranks; rank++) {
        if (messages[rank].size == 0) continue;
        if (failed == 0) first = rank;
        failed++;
    }
    if (failed) error_set(err, "%s", messages[first].data);
    if (failed && failed < world.ranks && first > 0) error_prefix(err, "rank %d", first);
    texts_free(messages, world.ranks);
    return failed == 0;
}

bool agree_naming_rank(World world, bool ok, Error *err) {
    if (!ok && world.rank == 0) error_prefix(err, "rank 0");
    return agree(world, ok, err);
}

/* The rank whose value most ranks have. A tie goes to the lowest. */
static int majority(const Text *values, int ranks) {
    int best = 0, most = 0;
    for (int rank = 0; rank < ranks && 2 * most <= ranks; rank++) {
        int count = 0;
        for (int other = 0; other < ranks; other++)
            if (same_text(&values[rank], &values[other])) count++;
        if (count > most) {
            best = rank;
            most = count;
        }
    }
    return best;
}

static bool agree_on_fact(World world, const char *name, const json_t *value, Error *err) {
    char *mine = json_dumps(value, JSON_ENCODE_ANY | JSON_REAL_PRECISION(15));
    Text *values = share_string(world, "facts", mine ? mine : "nothing");
    Text odd = {0};
    const char *usual = values[majority(values, world.ranks)].data;
    for (int rank = 0; rank < world.ranks && odd.size < 1000; rank++)
        if (strcmp(values[rank].data, usual) != 0)
            text_printf(&odd, "rank %d has %s, ", rank, escaped(values[rank].data).text);
    bool ok = !odd.size || fail(err,
                                "the ranks disagree on %s: %sand the rest have %s; start every rank with the same "
                                "command, build, model and data",
                                name, odd.data, escaped(usual).text);
    free(mine);
    free(odd.data);
    texts_free(values, world.ranks);
    return ok;
}

static bool hashes_agree(World world, const json_t *facts) {
    char *text = json_dumps(facts, JSON_SORT_KEYS);
    uint64_t mine = hash_string(0, text);
    uint64_t *hashes = NEW(uint64_t, world.ranks);
    share(world, "facts", &mine, hashes, sizeof mine);
    bool same = true;
    for (int rank = 0; rank < world.ranks; rank++)
        if (hashes[rank] != mine) same = false;
    free(hashes);
    free(text);
    return same;
}

/* Ranks of different builds may not even have the same list, so all go by rank 0's. */
static void name_difference(World world, const json_t *facts, Error *err) {
    char *text = json_dumps(facts, 0);
    Text *lists = share_string(world, "facts", world.rank == 0 ? text : "");
    json_t *names = json_loads(lists[0].data, 0, NULL);
    error_set(err, "the ranks disagree on their settings; start every rank with the same command and build");
    for (void *at = json_object_iter(names); at; at = json_object_iter_next(names, at))
        if (!agree_on_fact(world, json_object_iter_key(at), json_object_get(facts, json_object_iter_key(at)), err))
            break;
    json_decref(names);
    texts_free(lists, world.ranks);
    free(text);
}

bool agree_on(World world, json_t *facts, Error *err) {
    bool same = hashes_agree(world, facts);
    if (!same) name_difference(world, facts, err);
    json_decref(facts);
    return same;
}

int report_agreed(World world, const Error *err, int status) {
    if (status) watchdog_remember(err);
    return world.rank == 0 || launched().place_in_log == 0 ? error_report(err, status) : status;
}
