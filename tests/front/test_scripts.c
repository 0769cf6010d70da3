/* Users' own command lines, with only the launcher, the paths and the length of the run changed; and the ready runs, on
 * models of the released shapes. */
#include "tests/support/training.h"

static const char ZERO_3[] =
    "{\"zero_optimization\": {\"stage\": 3, \"overlap_comm\": true, \"contiguous_gradients\": true, "
    "\"sub_group_size\": 1e9, \"reduce_bucket_size\": 1e9, \"stage3_prefetch_bucket_size\": 1e9, "
    "\"stage3_param_persistence_threshold\": 1e7, \"stage3_max_live_parameters\": 1e9, "
    "\"stage3_max_reuse_distance\": 1e9, \"stage3_gather_16bit_weights_on_model_save\": true}, "
    "\"fp16\": {\"enabled\": \"auto\", \"auto_cast\": true, \"loss_scale\": 0, \"initial_scale_power\": 32, "
    "\"loss_scale_window\": 1000, \"hysteresis\": 2, \"min_loss_scale\": 1}, \"bf16\": {\"enabled\": \"auto\"}, "
    "\"optimizer\": {\"type\": \"AdamW\", \"params\": {\"lr\": \"auto\", \"betas\": [0.9, 0.999], \"eps\": 1e-8, "
    "\"weight_decay\": \"auto\"}}, \"gradient_accumulation_steps\": \"auto\", \"gradient_clipping\": \"auto\", "
    "\"steps_per_print\": 2000, \"train_batch_size\": \"auto\", \"train_micro_batch_size_per_gpu\": \"auto\", "
    "\"wall_clock_breakdown\": true}";

static const char SFT_SCRIPT[] =
    "--conv_style internvl2_5 --use_fast_tokenizer False --overwrite_output_dir True --force_image_size 448 "
    "--max_dynamic_patch 12 --down_sample_ratio 0.5 --drop_path_rate 0.1 --min_num_frame 8 --max_num_frame 32 "
    "--freeze_llm False --freeze_mlp False --freeze_backbone False --vision_select_layer -1 "
    "--dataloader_num_workers 16 --bf16 True --max_steps 8000 --per_device_train_batch_size 1 "
    "--gradient_accumulation_steps 64 --save_strategy steps --save_steps 500 --save_total_limit 100 "
    "--learning_rate 8e-5 --weight_decay 0.05 --warmup_ratio 0.03 --lr_scheduler_type cosine --logging_steps 1 "
    "--max_seq_length 32768 --split_annotations True --do_train True --grad_checkpoint True "
    "--gradient_checkpointing True --group_by_length False --dynamic_image_size True --use_thumbnail True "
    "--ps_version v2 --use_custom_flash_attn False --report_to tensorboard --use_packed_ds True "
    "--num_images_expected 96 --max_packed_tokens 32768 --max_buffer_size 20 --log_freq 1000 --strict_mode False "
    "--replacement True --allow_overflow False --remove_unused_columns False --loss_reduction square --seed 42";

/* Where the command of OpenGVLab/InternVL#1226 differs. */
static const char REPORT_1226[] =
    "--drop_path_rate 0.0 --grad_checkpoint False --max_seq_length 4096 --split_annotations False "
    "--dataloader_num_workers 0 --max_packed_tokens 4096 --loss_reduction sample --max_steps 50 "
    "--gradient_accumulation_steps 1 --learning_rate 1.0e-5 --weight_decay 0 --warmup_ratio 0.1 --save_steps 5000";

static const char *zero_file(void) {
    const char *path = fresh_path("zero_stage3_config.json");
    write_text(path, ZERO_3);
    return path;
}

static void internvls_scripts_train(void **state) {
    (void)state;
    const char *model = random_model(SMALLEST, ""), *changes[] = {"", REPORT_1226};
    for (int i = 0; i < COUNT_OF(changes); i++) {
        const char *output = fresh_path("out");
        Process job = run(0,
                          "%s train %s %s --deepspeed %s --model_name_or_path %s --meta_path " FIXTURE "/meta.json "
                          "--output_dir %s --max_steps 2 --device cpu",
                          lockstep(2), SFT_SCRIPT, changes[i], zero_file(), model, output);
        assert_contains(job.out, "--decay_everything True");
        assert_contains(job.out, "accepted, with no effect");
        assert_near(metric(output, 2, "samples"), 6, 0);
        assert_true(path_exists(string("%s/runs", output)) && path_exists(string("%s/model.safetensors", output)));
    }
}

static void swifts_commands_train(void **state) {
    (void)state;
    const char *records = fresh_path("chat.jsonl"), *model = random_model(SMALLEST, "--bf16 True");
    run(0,
        "for n in 1 2 3 4 5 6 7 8; do echo '{\"messages\": [{\"role\": \"user\", \"content\": \"<image>What?\"}, "
        "{\"role\": \"assistant\", \"content\": \"'$n' rings\"}], \"images\": [\"" FIXTURE "/images/rings.png\"]}'; "
        "done > %s",
        records);
    const char *commands[][2] = {
        {"--train_type full --freeze_llm false --freeze_vit true --freeze_aligner true --max_pixels 1003520 "
         "--warmup_ratio 0.05 --create_checkpoint_symlink --dataloader_num_workers 4 --model_author me "
         "--model_name mine --deepspeed zero3",
         "model.safetensors"},
        {"--tuner_type lora --lora_rank 8 --lora_alpha 32 --target_modules all-linear --packing true "
         "--padding_free true --attn_impl flash_attn --sequence_parallel_size 1 --split_dataset_ratio 0.25 "
         "--eval_steps 50 --deepspeed zero3_offload",
         "adapter_model.safetensors"}};
    for (int i = 0; i < COUNT_OF(commands); i++) {
        const char *output = fresh_path("out");
        Process job = run(0,
                          "%s train --model %s --dataset %s --torch_dtype bfloat16 --max_length 2048 "
                          "--num_train_epochs 1 --per_device_eval_batch_size 1 --output_dir %s --device cpu %s",
                          lockstep(2), model, records, output, commands[i][0]);
        assert_contains(job.out, "--adam_beta2 0.95");
        assert_true(path_exists(string("%s/%s", output, commands[i][1])));
    }
}

static const char *flagship(void) {
    const char *folder = fresh_path("30b");
    write_text(string("%s/config.json", folder),
               "{\"model_type\": \"internvl_chat\", \"vision_config\": {\"hidden_size\": 1024, "
               "\"num_attention_heads\": 16, \"num_hidden_layers\": 24, \"intermediate_size\": 4096, "
               "\"image_size\": 448, \"patch_size\": 14, \"norm_type\": \"layer_norm\", \"qkv_bias\": true, "
               "\"qk_normalization\": false}, \"llm_config\": {\"model_type\": \"qwen3_moe\", \"hidden_size\": 2048, "
               "\"num_hidden_layers\": 48, \"num_attention_heads\": 32, \"num_key_value_heads\": 4, \"head_dim\": 128, "
               "\"intermediate_size\": 6144, \"vocab_size\": 151936, \"num_experts\": 128, "
               "\"num_experts_per_tok\": 8, \"moe_intermediate_size\": 768}}");
    return folder;
}

static json_t *plan_flagship(const char *flags, int gpus) {
    return plan_json(string("--device cuda %s --model_name_or_path %s --world_size %d", flags, flagship(), gpus));
}

static double gibibytes(const json_t *plan, const char *key) {
    return json_number_value(json_member(plan, key)) / (1 << 30);
}

/* An H100, with 1 GiB to spare. */
static bool fits(const json_t *plan) {
    bool has_room = gibibytes(plan, "bytes_per_rank") + gibibytes(plan, "reserved_bytes_per_rank") + 1 <= 79.1;
    assert_int_equal(json_is_true(json_member(plan, "fits")), has_room);
    return has_room;
}

static void the_flagship_fits_eight_gpus_and_with_lora_one(void **state) {
    (void)state;
    json_t *published = plan_flagship(string("%s --deepspeed %s", SFT_SCRIPT, zero_file()), 8);
    assert_int_equal(json_integer_value(json_member(published, "parameters")), 30848730112);
    assert_true(fits(published));
    assert_true(fits(plan_flagship("configs/internvl3_5-30b-a3b.json", 8)));
    assert_true(fits(plan_flagship("configs/internvl3_5-30b-a3b-lora.json", 1)));
}

static void the_advice_for_a_job_that_does_not_fit_holds(void **state) {
    (void)state;
    json_t *plan = plan_flagship("configs/internvl3_5-30b-a3b.json", 4);
    assert_false(fits(plan));
    char *advice = (char *)string("%s", json_member_string(plan, "advice", ""));
    assert_contains(advice, "8 ranks");
    int tried = 0;
    while (advice) {
        const char *line = strsep(&advice, "\n");
        if (!starts_with(line, "  --")) continue;
        assert_true(
            fits(plan_flagship(string("configs/internvl3_5-30b-a3b.json %.*s", (int)strcspn(line, "("), line), 4)));
        tried++;
    }
    assert_true(tried >= 2);
}

static double reserve(const char *flags, int gpus) {
    return gibibytes(plan_flagship(string("configs/internvl3_5-30b-a3b.json --global_batch_size 64 %s", flags), gpus),
                     "reserved_bytes_per_rank");
}

static void the_reserve_follows_the_plans_groups(void **state) {
    (void)state;
    double node = reserve("", 8), channel = 12.0 / 1024;
    assert_near(reserve("", 1), 1, 0);
    assert_near(node - reserve("", 2), 6 * 8 * channel, 0);
    assert_near(reserve("--nccl_channels 16", 8) - node, 9 * 8 * channel, 0);
    assert_near(reserve("--expert_parallel_size 8", 8), node, 0);   /* the same group again */
    assert_true(reserve("--expert_parallel_size 4", 8) > node + 1); /* groups of 4 and of 2 besides */
    assert_true(reserve("", 16) > node);                            /* and one across the nodes */
    assert_near(reserve("", 64), reserve("", 16), 0);               /* whose peers share their buffers */
    assert_near(reserve("--device cpu", 8), 0, 0);
}

static double exposed_share(const char *flags) {
    json_t *plan = plan_flagship(string("configs/internvl3_5-30b-a3b.json --global_batch_size 8 --max_seq_length 4096 "
                                        "--max_packed_tokens 4096 --expert_parallel_size 8 %s",
                                        flags),
                                 8);
    return gibibytes(plan, "exposed_bytes_per_rank") / gibibytes(plan, "sent_bytes_per_rank");
}

static void slices_hide_most_of_the_experts_exchanges(void **state) {
    (void)state;
    assert_true(exposed_share("") < 0.4);
    assert_true(exposed_share("--expert_slices 1") > 0.7);
}

/* `make check-slurm` tries it under the real one. */
static void slurms_script_asks_for_gpus_and_passes_the_cores_on(void **state) {
    (void)state;
    const char *srun = fresh_path("bin/srun");
    write_text(srun, "#!/bin/sh\necho \"$OMP_NUM_THREADS ${#LOCKSTEP_SECRET} $*\"\n");
    Process job = run(0, "chmod +x %s && PATH=%s:$PATH SLURM_CPUS_PER_TASK=12 bash configs/slurm.sh a.json", srun,
                      path_parent(srun).text);
    assert_string_equal(
        job.out, "12 32 --mpi=none --cpus-per-task=12 --gpu-bind=none --wait=90 lockstep train --device cuda a.json\n");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(internvls_scripts_train),
        cmocka_unit_test(swifts_commands_train),
        cmocka_unit_test(slices_hide_most_of_the_experts_exchanges),
        cmocka_unit_test(the_flagship_fits_eight_gpus_and_with_lora_one),
        cmocka_unit_test(the_advice_for_a_job_that_does_not_fit_holds),
        cmocka_unit_test(the_reserve_follows_the_plans_groups),
        cmocka_unit_test(slurms_script_asks_for_gpus_and_passes_the_cores_on),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
