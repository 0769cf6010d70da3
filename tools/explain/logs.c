/* The rules for pasted logs, one for each kind of message. Each says what follows from it, and what does not. */
#include <stdlib.h>

#include "base/memory.h"
#include "tools/explain/explain.h"

static void explain_fingerprints(const Paste *paste, Findings *findings) {
#define FINGERPRINT                                                                                                    \
    "Rank (\\d+) is running collective: CollectiveFingerPrint\\( SequenceNumber=(\\d+),? OpType=(\\w+) "               \
    "(?:, TensorShape=(\\[[\\d,]*\\]))?"
    const char *pattern = "Detected mismatch between collectives on ranks\\." FINGERPRINT ".{0,900}? but" FINGERPRINT;
    for (Match m = match(&paste->flat, pattern); match_next(&m);) {
        bool one_operation = !strcmp(match_text(&m, 3).text, match_text(&m, 7).text);
        conclude(findings, 0, ROUTING | MODALITY | (one_operation ? SIZES : COUNTS),
                 "the ranks diverged: PyTorch's debug mode found them in different collectives");
        for (int side = 1; side <= 5; side += 4)
            note(&findings->follows, "At number %s, rank %s is in %s%s.", match_text(&m, side + 1).text,
                 match_text(&m, side).text, match_text(&m, side + 2).text, match_text(&m, side + 3).text);
        note(&findings->unknown,
             "Which rank is right, why they differ, or that earlier calls carried the same tensors.");
    }
}

static bool is_count_of_modules(int64_t number) { return number >= -1 && number <= 100000000; }

/* Takes the next number off one of DeepSpeed's lists, "[1,2,3". False at its end. */
static bool next_number(const char **list, int64_t *number) {
    if (**list != '[' && **list != ',') return false;
    const char *start = *list + 1;
    *number = strtoll(start, (char **)list, 10);
    return *list != start;
}

/* Where what a rank reported begins: a list or a length. "" if the paste lacks it. */
static const char *report_at(const Match *m, int group) {
    return match_text(m, group).text[0] ? m->text->data + m->at[2 * group] : "";
}

static bool is_garbage(const char *report) {
    int64_t number = strtoll(report, NULL, 10);
    while (is_count_of_modules(number) && next_number(&report, &number)) continue;
    return !is_count_of_modules(number);
}

static void compare_lists(const char *first, const char *other, int64_t rank, Findings *findings) {
    int64_t a, b;
    for (int64_t at = 0; next_number(&first, &a) && next_number(&other, &b); at++) {
        if (a == b) continue;
        note(&findings->follows, "The lists first differ at index %ld: rank 0 has %ld and rank %ld has %ld.", at, a,
             rank, b);
        return;
    }
}

static void explain_deepspeed(const Paste *paste, Findings *findings) {
    const char *pattern = "disagreement (?: on list (length|contents) )? between rank0 and rank(\\d+):"
                          "(?: (?= .{0,2000}? rank0:(\\[|-?\\d+) ) | ) (?: (?= .*? rank\\2:(\\[|-?\\d+) ) | )";
    RankSet ranks = {0};
    bool garbage = false, lengths = false;
    for (Match m = match(&paste->flat, pattern); match_next(&m);) {
        int64_t rank = match_number(&m, 2);
        ranks_add(&ranks, 0);
        ranks_add(&ranks, rank);
        note(&findings->follows, "The message is from ZeRO-3's check of module order, in DeepSpeed %s.",
             match_text(&m, 1).text[0] ? "0.17.6 or later" : "0.17.5 or earlier");
        lengths |= match_text(&m, 1).text[0] == 'l';
        const char *first = report_at(&m, 3), *other = report_at(&m, 4);
        if (is_garbage(first) || is_garbage(other))
            garbage = true;
        else if (*first == '[')
            compare_lists(first, other, rank, findings);
        else if (*first && *other)
            note(&findings->follows, "rank %ld recorded %s module calls, and rank 0 recorded %s.", rank,
                 match_text(&m, 4).text, match_text(&m, 3).text);
    }
    if (!ranks.count) return;
    if (garbage) {
        conclude(findings, 0, ROUTING | MODALITY, "the ranks had probably diverged before DeepSpeed compared them");
        note(&findings->follows, "Its numbers are too large for modules, which suggests that the check was "
                                 "itself paired with some other collective.");
    } else {
        conclude(findings, ROUTING, MODALITY,
                 "the path through the model depends on the rank: under ZeRO-3 they recorded %s",
                 lengths ? "different numbers of module calls" : "different sequences of module calls");
    }
    RankSet unheard = ranks_without(&ranks, ranks.end);
    note(&findings->unknown, "Which modules differ, or that rank 0 is right: it is only the reference.");
    note(&findings->unknown, "Anything about %s.", unheard.count ? ranks_named(&unheard).text : "any other rank");
    note(&findings->unknown,
         "That a step which finished was correct: tensors of one size pair up without a sign (S6).");
}

static void explain_network(const Paste *paste, Findings *findings) {
    const char *pattern =
        "NET/IB: Got completion from peer ([\\w.:%-]+?) (?:<\\d+>)? with (?:status=|error) (\\w+?) ,? opcode";
    for (Match m = match(&paste->flat, pattern); match_next(&m);) {
        conclude(findings, LOST_PEER, 0, "a transfer over InfiniBand failed, so a peer or the link to it was lost");
        note(&findings->follows, "A transfer with %s ended with status %s.", match_text(&m, 1).text,
             match_text(&m, 2).text);
        note(&findings->unknown, "That the network is faulty: a peer that has died gives the same message.");
    }
}

/* `key` tells communicators apart: the commId, or the colour of a split one. */
#define INIT                                                                                                           \
    "comm 0x[0-9a-f]+ rank (\\d+) nranks (\\d+) cudaDev \\w+? "                                                        \
    "(?: commId (0x[0-9a-f]+) | parent \\w*? color (-?\\d+) key \\w+ )? - Init (START|COMPLETE)"

typedef struct {
    Str key;
    int64_t size;
    RankSet began;
    bool completed;
} Communicator;

static void explain_start_up(const Paste *paste, Findings *findings) {
    Communicator *all = NEW(Communicator, 1); /* not NULL, since its end is computed */
    int count = 0;
    for (Match m = match(&paste->flat, INIT); match_next(&m);) {
        Str key = strf("%s/%s/%s", match_text(&m, 2).text, match_text(&m, 3).text, match_text(&m, 4).text);
        int i = 0;
        while (i < count && strcmp(all[i].key.text, key.text) != 0) i++;
        if (i == 4096) continue;
        if (i == count) APPEND(all, count, (Communicator){.key = key, .size = match_number(&m, 2)});
        ranks_add(&all[i].began, match_number(&m, 1));
        all[i].completed |= match_text(&m, 5).text[0] == 'C'; /* which no rank can before all have begun */
    }
    for (const Communicator *c = all; c < all + count; c++) {
        RankSet absent = ranks_without(&c->began, c->size);
        if (c->completed) {
            note(&findings->follows, "A communicator of %ld ranks finished its start-up.", c->size);
            continue;
        }
        conclude(findings, RENDEZVOUS, 0, "NCCL's start-up of a %ld-rank communicator is not seen to finish", c->size);
        note(&findings->follows, "Of its ranks, %s began start-up and none is seen to finish; %s.",
             ranks_named(&c->began).text,
             absent.count ? strf("there is no line from %s", ranks_named(&absent).text).text : "none is missing");
        note(&findings->follows, "It never carried a collective, so this is no matter of their order.");
        if (absent.count)
            note(&findings->unknown,
                 "Whether %s never started, blocked earlier, could not be reached or went missing from the paste.",
                 ranks_named(&absent).text);
        note(&findings->unknown,
             "That the network is faulty: a wrong interface, a firewall and mixed libraries fit too.");
    }
    free(all);
}

static void explain_ras(const Paste *paste, Findings *findings) {
    for (Match m = match(&paste->flat, "ranks have different (\\w*?) operation counts"); match_next(&m);) {
        conclude(findings, 0, ROUTING | MODALITY | COUNTS | LONE_WORK | LOADER,
                 "NCCL's RAS report shows ranks that have launched different numbers of operations");
        note(&findings->unknown, "That the job is stuck, or why: counts differ in a healthy job too. Ask for a second "
                                 "report, and see whether they have moved.");
    }
    const char *launched = "(?: \\d+ \\s+ ranks \\s+ have | Rank \\s+ \\d+ \\s+ has ) \\s+ "
                           "launched \\s+ up \\s+ to \\s+ operation \\s+ \\d+";
    for (Match m = match(&paste->lines, launched); match_next(&m);)
        note(&findings->follows, "%s.", match_text(&m, 0).text);
}

static void explain_cut_image(const Paste *paste, Findings *findings) {
    const char *pattern = "input_embeds\\[selected\\]\\.shape=torch\\.Size\\(\\[(\\d+),\\d+\\]\\), "
                          "vit_embeds\\.shape=torch\\.Size\\(\\[(\\d+),";
    for (Match m = match(&paste->flat, pattern); match_next(&m);) {
        bool cut = match_number(&m, 1) < match_number(&m, 2);
        conclude(findings, CUT_IMAGE, 0,
                 "a batch's image slots do not match its image rows, which is wrong training and not a hang");
        note(&findings->follows, "A batch has %s slots for %s rows, as when %s. The model warns and goes on.",
             match_text(&m, 1).text, match_text(&m, 2).text,
             cut ? "the length limit cuts through an image" : "a prompt holds the placeholder token as text");
        note(&findings->unknown,
             "Which samples those are, how many, or that the number of GPUs matters. `lockstep data` lists them.");
    }
    if (!match_count(&paste->flat, "'loss': '? 0\\.0 '? [,}]")) return;
    note(&findings->follows,
         "A loss of 0.0 is logged, which is how a batch with no label left, or a hidden NaN, shows.");
}

static void explain_asides(const Paste *paste, Findings *findings) {
    if (paste->steps >= 0)
        note(&findings->follows, "By the progress bar, %s.",
             paste->steps ? strf("step %ld had finished", paste->steps).text : "no step had finished");
    int stopped = match_count(&paste->flat, "Sending process \\d+ closing signal SIGTERM");
    if (stopped)
        note(&findings->follows, "The launcher then stopped %d other process%s.", stopped, stopped > 1 ? "es" : "");
    if (match_count(&paste->flat, "failed \\(exitcode: -6\\) | Root Cause"))
        note(&findings->unknown,
             "That the process which the launcher names is the cause: it is only the first that ended.");
    if (match_count(&paste->flat, "\\[repeated \\d+x across cluster\\]"))
        note(&findings->unknown, "Which ranks are silent, or that all agree: Ray has merged lines that differ in their "
                                 "numbers. Run with RAY_DEDUP_LOGS=0.");
    if (match_count(&paste->flat, "watchdog got stuck for")) {
        conclude(findings, 0, LOST_PEER, "PyTorch's watchdog thread was itself stuck, as in a call to CUDA or NCCL");
        note(&findings->unknown,
             "What held up the watchdog, or that the ranks disagreed: that line names no collective.");
    }
    if (match_count(&paste->flat, "Invalidate trace cache")) {
        conclude(findings, 0, 0,
                 "no failure is shown by DeepSpeed's \"Invalidate trace cache\", which is only a warning");
        note(&findings->follows,
             "A rank called its modules in another order than before. That \"step\" counts module calls.");
        note(&findings->unknown, "From that warning, that the ranks disagreed with each other or that the job hung.");
    }
}

void explain_paste(const Text *log, Findings *findings) {
    Paste paste = paste_clean(log);
    TorchCalls timeouts = paste_timeouts(&paste);
    const char *ours = "lockstep:\\ ( (?:rank\\ \\d | the\\ link | the\\ ranks\\ diverged | stuck\\ in\\ \\w+'s) .* )";
    for (Match m = match(&paste.lines, ours); match_next(&m);) conclude(findings, 0, 0, "%s", match_text(&m, 1).text);
    explain_fingerprints(&paste, findings);
    explain_deepspeed(&paste, findings);
    bool diverged = explain_divergent_timeouts(&paste, &timeouts, findings);
    explain_errors(&paste, &timeouts, findings);
    explain_exit_codes(&paste, &timeouts, findings);
    explain_network(&paste, findings);
    explain_slow_preparation(&paste, findings);
    explain_wait_for_id(&paste, findings);
    if (timeouts.count && !diverged) explain_agreeing_timeouts(&paste, &timeouts, findings);
    if (timeouts.count) explain_timeout_context(&paste, &timeouts, findings);
    explain_start_up(&paste, findings);
    explain_ras(&paste, findings);
    explain_loader(&paste, findings);
    explain_cut_image(&paste, findings);
    explain_asides(&paste, findings);
    free(timeouts.items);
    free(paste.lines.data);
    free(paste.flat.data);
}
