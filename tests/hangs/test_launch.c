/* The ways to start a job on one host, and what it does with strangers there. Everything stays on loopback. */
#include <signal.h>
#include <unistd.h>

#include "base/progress.h"
#include "dist/launch/handshake.h"
#include "dist/launch/socket.h"
#include "tests/hangs/jobs.h"
#include "tests/support/training.h"

#define TEST(name) static void name(__attribute__((unused)) void **state)

static int listen_anywhere(int *port) {
    Error err;
    int listener = socket_listen(LOOPBACK, 0, &err);
    assert_ok(listener >= 0, err);
    *port = socket_port(listener);
    return listener;
}

static const char *toy(const char *scene, double timeout) {
    return string("%s %s %g %s", built("tests/hangs/toy"), scene, timeout, fresh_path("out"));
}

static const char *trainer(const char *output, const char *flags) {
    return fixture_command(1, output,
                           string("--per_device_train_batch_size 2 --save_strategy steps --save_steps 2 %s", flags));
}

/* A command that runs `command` three times at once, with $r from 0, and fails if one of them does. */
static const char *thrice(const char *variables, const char *command) {
    return string("for r in 0 1 2; do %s %s & all=\"$all $!\"; done; for one in $all; do wait $one || exit; done",
                  variables, command);
}

TEST(every_launcher_gives_the_same_bytes) {
    const char *want = fresh_path("mpirun"), *outputs[5];
    for (int i = 0; i < COUNT_OF(outputs); i++) outputs[i] = fresh_path("out");
    int store_port, store = listen_anywhere(&store_port);
    run(0, "%s %s", launcher(3), trainer(want, ""));
    run(0, "NPROC_PER_NODE=3 %s", trainer(outputs[0], ""));
    run(0, "%s",
        thrice(string("RANK=$r WORLD_SIZE=3 MASTER_ADDR=localhost MASTER_PORT=%d", free_port()),
               trainer(outputs[1], "")));
    run(0, "%s",
        thrice(string("TORCHELASTIC_RUN_ID=x TORCHELASTIC_USE_AGENT_STORE=True RANK=$r LOCAL_RANK=$r WORLD_SIZE=3 "
                      "LOCAL_WORLD_SIZE=3 NPROC_PER_NODE=3 MASTER_PORT=%d",
                      store_port),
               trainer(outputs[2], "")));
    run(0, "%s",
        thrice(string("SLURM_PROCID=$r SLURM_STEP_NUM_TASKS=3 SLURM_STEP_NUM_NODES=3 LOCKSTEP_LISTEN_ADDR=127.0.0.2 "
                      "SLURM_STEP_NODELIST='127.0.0.[2-3,5],other' MASTER_PORT=%d",
                      free_port()),
               trainer(outputs[3], "")));
    run(0, "%s",
        thrice("LOCKSTEP_LISTEN_ADDR=" LOOPBACK,
               trainer(outputs[4], string("--nproc-per-node=1 --nnodes 3 --node_rank $r --master_addr " LOOPBACK
                                          " --master_port %d",
                                          free_port()))));
    close(store);
    for (int i = 0; i < COUNT_OF(outputs); i++) {
        assert_same_file(string("%s/model.safetensors", want), string("%s/model.safetensors", outputs[i]));
        run(0, "diff -r %s/checkpoint-2/state %s/checkpoint-2/state", want, outputs[i]);
    }
}

TEST(a_launcher_may_start_one_process_for_each_node) {
    static const char *const clusters[] = {"RANK=$r WORLD_SIZE=3", "RANK=$r WORLD_SIZE=6 NODE_RANK=$r",
                                           "SLURM_PROCID=$r SLURM_STEP_NUM_TASKS=3 PMIX_RANK=$r"};
    for (int i = 0; i < COUNT_OF(clusters); i++) {
        const char *output = fresh_path("out");
        run(0, "%s",
            thrice(string("%s NNODES=3 NPROC_PER_NODE=2 LOCKSTEP_LISTEN_ADDR=" LOOPBACK " MASTER_PORT=%d", clusters[i],
                          free_port()),
                   string("%s three_steps 60 %s", built("tests/hangs/toy"), output)));
        assert_true(path_exists(string("%s/flight/rank-5.rec", output)));
    }
}

static void assert_refused(const char *before, const char *message) {
    Job job = {.process = run(EXIT_BAD_INPUT, "%s %s", before, toy("three_steps", 60))};
    assert_contains(report_of(&job), message);
}

TEST(variables_that_contradict_mpirun_are_refused) {
    need_mpi();
    assert_refused(string("WORLD_SIZE=2 RANK=1 %s", launcher(3)), "rank 0 of 3, but RANK is '1' and WORLD_SIZE is '2'");
    assert_refused(string("NPROC_PER_NODE=8 %s", launcher(1)), "mpirun started 1 process, which does not fit");
    assert_refused(string("NNODES=2 %s", launcher(2)), "does not fit NPROC_PER_NODE, NNODES");
    assert_refused(string("NPROC_PER_NODE=1 %s", launcher(2)), "does not fit NPROC_PER_NODE, NNODES");
    run(0, "NPROC_PER_NODE=2 WORLD_SIZE=2 %s %s", launcher(2), toy("three_steps", 60));
}

TEST(variables_that_describe_no_job_are_refused) {
    static const char *const cases[][2] = {
        {"NPROC_PER_NODE=8 WORLD_SIZE=2 RANK=0 NODE_RANK=0", "WORLD_SIZE is 2, but the job has 1 node of 8 ranks"},
        {"NPROC_PER_NODE=8 WORLD_SIZE=2 RANK=1", "set NNODES"},
        {"NPROC_PER_NODE=2 NODE_RANK=1", "is 1, but the job has 1 node"},
        {"NPROC_PER_NODE=auto", "NPROC_PER_NODE is 'auto'"},
        {"NPROC_PER_NODE=2 MASTER_PORT=70000", "MASTER_PORT is '70000'"},
        {"WORLD_SIZE=2 RANK=2", "RANK is '2'; set it to a whole number from 0 to 1"},
        {"WORLD_SIZE=2 LOCAL_RANK=0", "WORLD_SIZE is set, but not RANK"},
        {"ulimit -n 40; NPROC_PER_NODE=2", "raise `ulimit -Hn`"},
        {"WORLD_SIZE=2", "WORLD_SIZE is set, but not RANK"},
        {"NNODES=2 MASTER_ADDR=127.0.0.1:29500", "MASTER_ADDR or --master_addr is '127.0.0.1:29500'"},
        {"NNODES=2 MASTER_ADDR=[::1]", "with no brackets"},
        {"NNODES=2 MASTER_ADDR='127.0.0.1 127.0.0.2'", "one address"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) assert_refused(cases[i][0], cases[i][1]);
}

TEST(a_shell_in_a_step_is_told_which_variable_counts_the_ranks) {
    Process job = run(EXIT_JOB_FAILED, "SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=0 MASTER_PORT=%d %s", free_port(),
                      toy("three_steps", 1));
    assert_contains(job.err, "SLURM_STEP_NUM_TASKS says that 2 ranks were started");
}

/* The variables are as a script that was saved on Windows leaves them. */
TEST(an_agreed_error_is_in_each_nodes_log) {
    int port = free_port();
    const char *output = fresh_path("out");
    Job nodes[2];
    for (int i = 0; i < 2; i++)
        nodes[i] = (Job){.process = start("NNODES=2\r NPROC_PER_NODE=2\r NODE_RANK=%d\r MASTER_ADDR=" LOOPBACK
                                          "\r MASTER_PORT=%d\r "
                                          "LOCKSTEP_LISTEN_ADDR=" LOOPBACK " %s",
                                          i, port, trainer(output, string("--seed %d", i)))};
    for (int i = 0; i < 2; i++) {
        job_finish(&nodes[i], EXIT_BAD_INPUT);
        assert_contains(report_of(&nodes[i]), "the ranks disagree on seed");
    }
}

TEST(commands_of_one_process_read_the_variables_as_sizes_or_not_at_all) {
    const char *variables = "NPROC_PER_NODE=2 NNODES=3 WORLD_SIZE=3 RANK=1";
    assert_contains(run(0, "%s %s plan " FIXTURE "/flags.json", variables, lockstep(1)).out, "verified for 6 ranks");
    run(0, "%s %s generate --model_name_or_path " FIXTURE "/model --prompt Hi --max_new_tokens 1 --device cpu",
        variables, lockstep(1));
}

TEST(a_port_in_use_is_named_on_each_node) {
    int port, listener = listen_anywhere(&port);
    const char *variables = string("NPROC_PER_NODE=2 MASTER_PORT=%d LOCKSTEP_LISTEN_ADDR=" LOOPBACK, port);
    Job jobs[] = {{.process = start("%s %s", variables, toy("three_steps", 2))},
                  {.process = start("%s NNODES=2 %s", variables, toy("three_steps", 2))},
                  {.process = start("%s NNODES=2 NODE_RANK=1 %s", variables, toy("three_steps", 2))}};
    for (int i = 0; i < COUNT_OF(jobs); i++) {
        job_finish(&jobs[i], i < 2 ? EXIT_BAD_INPUT : EXIT_JOB_FAILED);
        assert_contains(report_of(&jobs[i]), string("port %d of", port));
        assert_contains(report_of(&jobs[i]), "in use");
    }
    for (int caller; (caller = socket_accept(listener)) >= 0; close(caller))
        assert_false(socket_receive(caller, &(char){0}, 1, 0)); /* the other program was sent nothing */
    close(listener);
}

static Process start_rank(int rank, int port, const char *command) {
    return start("LOCKSTEP_SECRET=ours RANK=%d WORLD_SIZE=2 MASTER_PORT=%d exec %s", rank, port, command);
}

static int call_port(int port) {
    Error err;
    for (double deadline = clock_seconds() + 60; clock_seconds() < deadline; sleep_seconds(0.01)) {
        int socket = socket_connect(LOOPBACK, port, deadline, &err);
        if (socket >= 0) return socket;
    }
    fail_msg("nothing listens: %s", err.text);
}

static Reception sign_and_leave(int port, JobKey key) {
    int socket = call_port(port);
    double deadline = clock_seconds() + 60;
    Reception reception = handshake_call(socket, (Hello){.rank = 1, .patience = 60000}, &key, deadline, deadline);
    close(socket);
    return reception;
}

/* The addresses at which a process listens, a line each, in the kernel's hexadecimal. */
static const char *listens_at(pid_t pid) {
    return run(0,
               "ls -l /proc/%d/fd | awk '{ own[$NF] } $4 == \"0A\" && (\"socket:[\" $10 \"]\") in own "
               "{ sub(/:.*/, \"\", $2); print $2 }' - /proc/net/tcp*",
               pid)
        .out;
}

TEST(strangers_neither_join_nor_stall_the_start) {
    int port = free_port(), idle[300]; /* more than the door has places */
    Job job = {.output = fresh_path("out")};
    const char *command = string("%s endless 60 %s", built("tests/hangs/toy"), job.output);
    job.process = start_rank(0, port, command);
    for (int i = 0; i < COUNT_OF(idle); i++) {
        idle[i] = call_port(port);
        char rubbish[1000];
        memset(rubbish, i, sizeof rubbish);
        if (i % 3) socket_send(idle[i], rubbish, i % 3 == 1 ? 7 : sizeof rubbish, 0);
    }
    assert_string_equal(listens_at(job.process.pid), "0100007F\n0100007F\n");

    JobKey others[] = {job_key("", "", 2), job_key("", "ours", 3), job_key("another", "ours", 2)};
    for (int i = 0; i < COUNT_OF(others); i++) assert_int_equal(sign_and_leave(port, others[i]), REFUSED_CALL);

    Process second = start_rank(1, port, command);
    job_await_running(&job);
    assert_string_equal(listens_at(job.process.pid), "");
    assert_string_equal(listens_at(second.pid), "");
    for (int i = 0; i < COUNT_OF(idle); i++) close(idle[i]);
    kill(second.pid, SIGKILL);
    finish(&second, 60);
    job_finish(&job, EXIT_JOB_FAILED); /* long before its timeout */
    assert_contains(report_of(&job), "rank 1 stopped answering");
}

TEST(a_rank_that_left_while_waiting_may_come_again) {
    int port = free_port();
    const char *variables = string("WORLD_SIZE=3 MASTER_PORT=%d", port), *command = toy("three_steps", 60);
    Process ranks[3] = {start("%s RANK=0 %s", variables, command)};
    assert_int_equal(sign_and_leave(port, job_key("", "", 3)), WELCOMED);
    for (int rank = 1; rank < 3; rank++) ranks[rank] = start("%s RANK=%d %s", variables, rank, command);
    for (int rank = 0; rank < 3; rank++) job_finish(&(Job){.process = ranks[rank]}, 0);
}

static Job start_endless_training(void) {
    Job job = job_start(3, trainer("OUTPUT", "--max_steps 1000000 --save_strategy no"));
    for (double deadline = clock_seconds() + 60; !strstr(read_text(job.process.out_path), "\nstep");
         sleep_seconds(0.02))
        if (clock_seconds() > deadline) fail_msg("it never ran: %s", read_text(job.process.err_path));
    return job;
}

/* A scheduler signals the launcher, and a terminal the whole group of processes. */
TEST(a_signal_to_the_launcher_saves_and_stops) {
    static const int signals[] = {SIGTERM, SIGUSR1, SIGHUP, SIGINT};
    for (int i = 0; i < COUNT_OF(signals); i++) {
        Job job = start_endless_training();
        kill(signals[i] == SIGINT ? -job.process.pid : job.process.pid, signals[i]);
        job_finish(&job, 0);
        assert_true(path_exists(string("%s/checkpoint-%d", job.output, logged_steps(job.output))));
    }
}

TEST(no_rank_outlives_a_launcher_that_is_killed) {
    Job job = start_endless_training();
    pid_t ranks[] = {job_pid(&job, 0), job_pid(&job, 1), job_pid(&job, 2)};
    kill(job.process.pid, SIGKILL);
    finish(&job.process, 60);
    double deadline = clock_seconds() + 10;
    for (int i = 0; i < COUNT_OF(ranks); i++)
        for (; is_alive(ranks[i]); sleep_seconds(0.02)) assert_true(clock_seconds() < deadline);
}

TEST(a_bad_flag_is_said_once_and_waits_for_no_other_node) {
    Job job = job_start(3, trainer("OUTPUT", "--nnodes 2 --master_adr " LOOPBACK));
    job_finish(&job, EXIT_BAD_INPUT);
    assert_contains(report_of(&job), "unknown flag");
}

int main(void) {
    starter = BY_ITSELF;
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_launcher_gives_the_same_bytes),
        cmocka_unit_test(a_launcher_may_start_one_process_for_each_node),
        cmocka_unit_test(variables_that_contradict_mpirun_are_refused),
        cmocka_unit_test(variables_that_describe_no_job_are_refused),
        cmocka_unit_test(a_shell_in_a_step_is_told_which_variable_counts_the_ranks),
        cmocka_unit_test(an_agreed_error_is_in_each_nodes_log),
        cmocka_unit_test(commands_of_one_process_read_the_variables_as_sizes_or_not_at_all),
        cmocka_unit_test(a_port_in_use_is_named_on_each_node),
        cmocka_unit_test(strangers_neither_join_nor_stall_the_start),
        cmocka_unit_test(a_rank_that_left_while_waiting_may_come_again),
        cmocka_unit_test(a_signal_to_the_launcher_saves_and_stops),
        cmocka_unit_test(no_rank_outlives_a_launcher_that_is_killed),
        cmocka_unit_test(a_bad_flag_is_said_once_and_waits_for_no_other_node),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
