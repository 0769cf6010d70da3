/* The option parser: syntax, files, defaults that follow from other flags, and refusals. */
#include <string.h>

#include "base/number.h"
#include "base/random.h"
#include "tests/support/support.h"
#include "train/flags/flags.h"

static Options options; /* of the last parse */
static Error err;
static const char *model; /* a folder with only a config.json */

static const char CONFIG[] =
    "{\"model_type\": \"internvl_chat\", \"torch_dtype\": \"bfloat16\", \"force_image_size\": 56, "
    "\"dynamic_image_size\": true, \"use_thumbnail\": true, \"llm_config\": {\"model_type\": \"qwen3\", "
    "\"max_position_embeddings\": 777, \"num_hidden_layers\": 1, \"hidden_size\": 8, \"num_attention_heads\": 1, "
    "\"intermediate_size\": 8, \"vocab_size\": 400}, \"vision_config\": {\"num_hidden_layers\": 3, "
    "\"hidden_size\": 8, \"num_attention_heads\": 1, \"intermediate_size\": 8, \"image_size\": 448}}";

static const char *file_with(const char *name, const char *content) {
    const char *path = fresh_path(name);
    write_text(path, content);
    return path;
}

static bool parse_line(const char *command, const char *line) {
    char *argv[512];
    int argc = 0;
    for (char *rest = (char *)string("%s", line), *word; (word = strsep(&rest, " "));)
        if (word[0]) argv[argc++] = word;
    options_free(&options);
    return options_parse(&options, command, argc, argv, &err);
}

static bool parse(const char *flags) {
    return parse_line("train", string("--model_name_or_path %s --meta_path meta.json %s", model, flags));
}

static void accept(const char *flags) { assert_ok(parse(flags), err); }

static void refuse(const char *flags, const char *message) {
    if (parse(flags)) fail_msg("accepted: %s", flags);
    assert_contains(err.text, message);
}

static const char *described(void) {
    Text text = {0};
    options_describe(&options, &text);
    const char *kept = string("%s", text.data);
    free(text.data);
    return kept;
}

static void defaults_are_internvls(void **state) {
    (void)state;
    accept("--dataset a.jsonl b.json");
    assert_int_equal(options.data.dataset.count, 2);
    assert_true(options.learning_rate == 5e-5 && options.adam_beta2 == 0.999 && options.weight_decay == 0);
    assert_true(options.per_device_train_batch_size == 8 && options.max_steps == -1 && options.num_train_epochs == 3);
    assert_true(options.lr_scheduler_type == RATE_LINEAR && options.loss_reduction == REDUCE_TOKEN);
    assert_false(options.bf16 || options.tuner_type != TUNER_FULL || options.freeze_backbone ||
                 options.data.dynamic_image_size);
    assert_true(options.zero_stage == 3 && options.stall_timeout == 120 && options.tensorboard);
    assert_true(options.save_strategy == EVERY_STEPS && options.eval_strategy == EVERY_NEVER);
    assert_string_equal(options.conv_style, "internvl2_5");
}

static void takes_hugging_faces_syntax(void **state) {
    (void)state;
    accept(
        "--max-steps=7 --learning 2e-3 --vision_select_layer -2 --bf16 --freeze_llm YES --freeze_mlp t --freeze_mlp 0 "
        "--use_thumbnail --no_use_thumbnail --no_remove_unused_columns --seed 1e3 --memory_limit 1.5GiB "
        "--save_total_limit 4 --save_total_limit None --lr_scheduler_type Cosine --report_to none --pad2square true\r");
    assert_true(options.max_steps == 7 && options.learning_rate == 2e-3 && options.vision_select_layer == -2);
    assert_true(options.bf16 && options.freeze_llm && !options.freeze_mlp && !options.data.use_thumbnail);
    assert_true(options.data.seed == 1000 && options.memory_limit == 3 << 29 && options.save_total_limit == 0);
    assert_true(options.lr_scheduler_type == RATE_COSINE && !options.tensorboard && options.data.pad2square);
    accept("--loss_type= --rpo_alpha= --vit_lr= --sequence_parallel_size= --loss_scale None"); /* as at first */
    assert_true(!options.data.pairs && options.sequence_parallel_size == 1 && options.vit_lr < 0);
    assert_ok(parse_line("repro", "--live some-name"), err);
    assert_true(options.live && options.arguments.count == 1);
    assert_true(parse("--bad --help") && options.help);
}

static void refuses_with_the_flag_and_the_remedy(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"--lerning_rate 1", "unknown flag --lerning_rate; the nearest is --learning_rate"},
        {"--freeze", "ambiguous; write one of: --freeze_llm --freeze_mlp --freeze_backbone"},
        {"--world_size 2", "not a flag of `train`, but of: plan data"},
        {"--learning_rate", "--learning_rate needs a value"},
        {"--output_dir --bf16", "--output_dir needs a value"},
        {"--output_dir=", "--output_dir '': the value is empty"},
        {"--learning_rate nan", "--learning_rate nan: give a number in [0, 1e3]"},
        {"--learning_rate -1e-5", "--learning_rate -1e-5: give a number"},
        {"--learning_rate 1,5", "--learning_rate 1,5: give a number"},
        {"--adam_beta1 1", "in [0, 1)"},
        {"--max_steps 99999999999999999999", "whole number"},
        {"--max_steps 2.5", "whole number"},
        {"--max_steps 0", "--max_steps 0"},
        {"--gradient_accumulation_steps 0", "--gradient_accumulation_steps 0: give a whole number in [1,"},
        {"--save_steps 1.5", "--save_steps 1.5: give a whole number, or a share below 1"},
        {"--memory_limit 80GBs", "such as 80GB"},
        {"--bf16 maybe", "--bf16 maybe: give True or False"},
        {"--seed 1 2", "'2' is neither a flag"},
        {"finetune.py", "leave the Python script out"},
        {"--conv_style internlm2-chat", "--conv_style internlm2-chat: not supported; give one of: internvl2_5"},
        {"--torch_dtype float16", "float32 bfloat16"},
        {"--fp16", "--fp16 True: not supported: there is no fp16"},
        {"--loss_type kto_pair", "--loss_type kto_pair: not supported"},
        {"--nproc-per-node=auto", "--nproc_per_node"},
        {"--label_smoothing_factor 0.1", "--label_smoothing_factor 0.1: not supported"},
        {"--min_dynamic_patch 13", "--min_dynamic_patch 13 is above --max_dynamic_patch 12"},
        {"--tuner_type lora --use_llm_lora 8", "contradicts"},
        {"--task_type seq_cls", "only next-token prediction"},
        {"--use_rslora", "only with --tuner_type lora"},
        {"--vit_lr -0.5", "--vit_lr is negative"},
        {"--lora_rank 4", "only with --tuner_type lora"},
        {"--\033[2Jx", "--\\u001b[2Jx"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) refuse(cases[i][0], cases[i][1]);
    accept("--fp16 false --label_smoothing_factor 0.0 --optim adamw_torch --sequence_parallel_size 1 --do_train");
    accept("--task_type causal_lm --tuner_backend peft --init_weights true --freeze_parameters_ratio 0.0 --stream");
    accept("--use_rslora false --modules_to_save None --vit_lr None");
    assert_false(parse_line("train", "--meta_path m.json"));
    assert_contains(err.text, "--model_name_or_path");
    assert_false(parse_line("train", string("--model_name_or_path %s", model)));
    assert_contains(err.text, "--meta_path");
}

static void recomputation_follows_either_flag(void **state) {
    (void)state;
    accept("");
    assert_int_equal(options.recompute_layers, -1);
    accept("--grad_checkpoint False");
    assert_int_equal(options.recompute_layers, 0);
    accept("--grad_checkpoint False --gradient_checkpointing True");
    assert_true(options.recompute_layers >= 1024);
    accept("--recompute_layers 5 --grad_checkpoint True");
    assert_int_equal(options.recompute_layers, 5);
}

static void a_file_of_flags_is_overridden_by_later_ones(void **state) {
    (void)state;
    const char *folder = fresh_path("job"), *file = string("%s/job.json", folder);
    write_text(string("%s/sets/a b.jsonl", folder), "");
    write_text(string("%s/Makefile", folder), "");
    write_text(file,
               "\xef\xbb\xbf{\"learning_rate\": \"1e-3\",\r\n\"max-steps\": 1e2, \"bf16\": true, \"seed\": null,\r\n"
               "\"dataset\": [\"sets\\\\a b.jsonl\", \"Makefile\", \"sets/a b.jsonl#3\"], \"output_dir\": \"sets\"}");
    accept(string("--seed 3 --use_thumbnail %s --max_steps 5", file));
    assert_true(options.learning_rate == 1e-3 && options.max_steps == 5 && options.bf16 && options.data.seed == 42);
    assert_string_equal(options.data.dataset.items[0], string("%s/sets/a b.jsonl", folder));
    assert_string_equal(options.data.dataset.items[1], "Makefile"); /* the working directory comes first */
    assert_string_equal(options.data.dataset.items[2], string("%s/sets/a b.jsonl#3", folder));
    assert_string_equal(options.output_dir, "sets");

    static const char utf16[] = "\xff\xfe{\0\"\0s\0e\0e\0d\0\"\0:\0"
                                "7\0}";
    assert_ok(file_write_all(file, utf16, sizeof utf16, &err), err);
    accept(file);
    assert_int_equal(options.data.seed, 7);
    refuse(file_with("a.json", "{\"sede\": 1}"), "a.json: unknown flag --sede; the nearest is --seed");
    refuse(file_with("a.json", "{\"seed\": [1, 2]}"), "--seed takes one value");
    refuse(file_with("a.json", "{\"output_dir\": {}}"), "plain value");
    refuse(file_with("a.json", "{\n\"seed\": 1\n]"), "a.json:3:");
}

static const char *with_zero_file(const char *content) {
    return string("--deepspeed %s", file_with("ds.json", content));
}

static void reads_zero_files_and_names(void **state) {
    (void)state;
    accept(with_zero_file(
        "{\"zero_optimization\": {\"stage\": 2, \"reduce_bucket_size\": 1e9, \"offload_optimizer\": "
        "{\"device\": \"cpu\"}}, \"bf16\": {\"enabled\": true}, \"gradient_clipping\": \"auto\", \"optimizer\":"
        "{\"type\": \"AdamW\", \"params\": {\"betas\": [0.8, 0.9]}}, \"train_batch_size\": 48}"));
    assert_true(options.zero_stage == 2 && options.offload == OFFLOAD_OPTIMIZER && options.bf16);
    assert_true(options.decay_everything && options.adam_beta1 == 0.8 && options.max_grad_norm == 1);
    assert_ok(options_for_ranks(&options, 2, &err), err);
    assert_int_equal(options.gradient_accumulation_steps, 3);
    assert_false(options_for_ranks(&options, 4, &err));
    accept("--deepspeed zero3_offload");
    assert_true(options.zero_stage == 3 && options.offload == OFFLOAD_ALL && !options.decay_everything);
    refuse("--deepspeed zero1 --zero_stage 2", "contradicts");
    refuse("--deepspeed zero9", "no such file");
    refuse(string("--max_grad_norm 2 %s", with_zero_file("{\"gradient_clipping\": 1.0}")),
           "ds.json: gradient_clipping: contradicts --max_grad_norm 2");
    refuse(with_zero_file("{\"fp16\": {\"enabled\": true}}"), "no fp16");
    refuse(with_zero_file("{\"optimizer\": {\"type\": \"Lamb\"}}"), "optimizer.type: not supported");
    refuse(with_zero_file("{\"scheduler\": {\"type\": \"auto\"}}"), "--lr_scheduler_type");
    refuse(with_zero_file("{\"gradient_cliping\": 1}"), "gradient_cliping: unknown");
}

static void swifts_defaults_come_with_its_model_flag(void **state) {
    (void)state;
    assert_ok(
        parse_line("train", string("--model %s --dataset a --packing true --split_dataset_ratio 0.1 --save_steps 9 "
                                   "--model_name two words --freeze_vit false",
                                   model)) &&
            options_for_ranks(&options, 3, &err),
        err);
    assert_true(options.tuner_type == TUNER_LORA && options.freeze_mlp && !options.freeze_backbone && options.bf16);
    assert_true(options.learning_rate == 1e-4 && options.adam_beta2 == 0.95 && options.weight_decay == 0.1);
    assert_true(options.gradient_accumulation_steps == 6 && options.data.max_packed_tokens == 777);
    assert_true(options.eval_strategy == EVERY_STEPS && options.eval_steps == 9);
    assert_contains(described(), "ms-swift's defaults because of --model: --bf16 True --freeze_mlp True");
    assert_contains(described(), "--model_name two words");
    accept("--train_type lora --max_length 99 --torch_dtype bfloat16 --freeze_aligner");
    assert_true(options.data.max_seq_length == 99 && options.data.max_packed_tokens == 99 && options.bf16);
    assert_true(options.learning_rate == 5e-5 && !options.freeze_backbone);
}

static void generate_tiles_as_the_model_was_trained_to(void **state) {
    (void)state;
    assert_ok(parse_line("generate", string("--model_name_or_path %s --prompt Why? --use_thumbnail False", model)),
              err);
    assert_true(options.data.force_image_size == 56 && options.data.dynamic_image_size && !options.data.use_thumbnail);
}

static void a_hub_name_resolves_from_the_cache(void **state) {
    (void)state;
    const char *home = fresh_path("home"), *repository = string("%s/huggingface/hub/models--Owner--Net-1.5", home);
    write_text(string("%s/refs/main", repository), "0abc\n");
    write_text(string("%s/snapshots/0abc/config.json", repository), CONFIG);
    unsetenv("HUGGINGFACE_HUB_CACHE");
    const char *const places[][2] = {{"XDG_CACHE_HOME", home},
                                     {"HF_HOME", string("%s/huggingface", home)},
                                     {"HF_HUB_CACHE", string("%s/huggingface/hub", home)}};
    for (int i = 0; i < COUNT_OF(places); i++) unsetenv(places[i][0]);
    for (int i = 0; i < COUNT_OF(places); i++) { /* each comes ahead of those before it */
        setenv(places[i][0], places[i][1], 1);
        accept("--model_name_or_path Owner/Net-1.5");
        assert_string_equal(options.model_name_or_path, string("%s/snapshots/0abc", repository));
        setenv(places[i][0], "/absent", 1);
    }
    refuse("--model_name_or_path Owner/Other", "`hf download Owner/Other`");
    refuse("--model_name_or_path ./absent", "no such folder; give the folder");
}

static void the_table_is_consistent(void **state) {
    (void)state;
    Text help = {0};
    const char *manual = read_text("docs/migrating.md");
    for (const Flag *flag = FLAGS; flag < FLAGS + N_FLAGS; flag++) {
        if (flag->kind == HEADING) {
            const char *commands = flag->allowed;
            Str command;
            next_word(&commands, &command);
            options_help(command.text, &help);
        }
        Str name;
        for (const char *names = flag->names; next_word(&names, &name);) {
            assert_ptr_equal(flag_named(name.text), flag); /* no name twice */
            if (flag->kind != REFUSED) assert_contains(help.data, string("--%s", name.text));
            if (flag->kind == REFUSED) assert_contains(manual, string("`--%s`", name.text));
        }
    }
    free(help.data);
}

static void every_ready_run_parses(void **state) {
    (void)state;
    static const char *const runs[] = {"demo", "internvl3_5-1b", "internvl3_5-8b", "internvl3_5-30b-a3b",
                                       "internvl3_5-30b-a3b-lora"};
    for (int i = 0; i < COUNT_OF(runs); i++) {
        accept(string("configs/%s.json --model_name_or_path %s", runs[i], model));
        assert_ok(options_for_ranks(&options, 2, &err), err);
    }
    accept("configs/smolvlm-256m-lora.json --model configs/models/SmolVLM-256M");
    accept(string("configs/internvl3_5-30b-a3b.json --model_name_or_path %s", model));
    assert_true(options_for_ranks(&options, 8, &err) && options.gradient_accumulation_steps == 64);
    accept(string("configs/internvl3_5-30b-a3b.json --model_name_or_path %s --gradient_accumulation_steps 2", model));
    assert_true(options_for_ranks(&options, 3, &err) && options.gradient_accumulation_steps == 2);
}

static const char *random_flags(uint64_t key) {
    static const char *const values[] = {"",      "0",     "1",    "1",    "2",    "3",      "0.5",  "-1",
                                         "True",  "false", "None", "1e99", "nan",  "cosine", "lora", "steps",
                                         "zero2", "1GB",   "a b",  "\xff", "%s%n", "=",      "--"};
    const char *flags = "";
    for (int i = 0; i < 1 + random_below(key, 0, 3); i++) {
        uint64_t draws = random_key(key, 1 + i);
        Str name = flag_name(&FLAGS[random_below(draws, 0, N_FLAGS)]);
        int length = random_below(draws, 1, 8) ? (int)sizeof name : (int)random_below(draws, 2, 12);
        flags = string("%s --%.*s%c%s", flags, length, name.text, " ="[random_below(draws, 3, 2)],
                       values[random_below(draws, 4, COUNT_OF(values))]);
    }
    return flags;
}

/* Any command line is refused with a message or accepted. The JSON of an accepted one gives the same job again. */
static void random_command_lines_survive_json(void **state) {
    (void)state;
    int accepted = 0;
    for (int seed = 0; seed < 3000; seed++) {
        const char *flags = random_flags(random_key(9, seed));
        err.text[0] = '\0';
        if (!parse(flags) || !options_for_ranks(&options, 6, &err)) {
            assert_true(strlen(err.text) > 20 && !strchr(err.text, '\xff'));
            continue;
        }
        accepted++;
        Options again;
        json_t *first = options_json(&options, FLAGS_OF_JOB);
        if (!options_from_json(&again, "train", first, &err) || !options_for_ranks(&again, 6, &err))
            fail_msg("%s: %s", flags, err.text);
        json_t *second = options_json(&again, FLAGS_OF_JOB);
        if (!json_equal(first, second)) fail_msg("%s: %s\n%s", flags, json_dumps(first, 0), json_dumps(second, 0));
        json_decref(first);
        json_decref(second);
        options_free(&again);
    }
    assert_true(accepted > 100);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(defaults_are_internvls),
        cmocka_unit_test(takes_hugging_faces_syntax),
        cmocka_unit_test(refuses_with_the_flag_and_the_remedy),
        cmocka_unit_test(recomputation_follows_either_flag),
        cmocka_unit_test(a_file_of_flags_is_overridden_by_later_ones),
        cmocka_unit_test(reads_zero_files_and_names),
        cmocka_unit_test(swifts_defaults_come_with_its_model_flag),
        cmocka_unit_test(generate_tiles_as_the_model_was_trained_to),
        cmocka_unit_test(a_hub_name_resolves_from_the_cache),
        cmocka_unit_test(the_table_is_consistent),
        cmocka_unit_test(every_ready_run_parses),
        cmocka_unit_test(random_command_lines_survive_json),
    };
    model = fresh_path("model");
    write_text(string("%s/config.json", model), CONFIG);
    int failed = cmocka_run_group_tests(tests, NULL, NULL);
    options_free(&options);
    return failed;
}
