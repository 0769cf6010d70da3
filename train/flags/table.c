/* Every flag, once. This table drives the parser, --help, and what ranks and checkpoints compare. */
#include "train/flags/flags.h"

#include <assert.h>

#include "base/number.h"

#define AT(field) offsetof(Options, field), sizeof(((Options *)0)->field)
#define OWN(field, kind, scope) #field, kind, scope, AT(field)
#define DATA(field, kind, scope) #field, kind, scope, AT(data.field)
#define SECTION(title, commands)                                                                                       \
    { "", HEADING, LOCAL, 0, 0, NULL, commands, title }
#define ACCEPT(names)                                                                                                  \
    { names, HARMLESS, LOCAL, 0, 0, NULL, NULL, NULL }
#define REFUSE(names, unless, why)                                                                                     \
    { names, REFUSED, LOCAL, 0, 0, NULL, unless, why }

#define TRAINING "train plan data eval generate init merge"
#define POSITIVE "[1, 1e7]"

/* The columns are Flag's: names, kind, scope, field, default, allowed values and help. OWN and DATA give the first four
 * for a flag that is named as its field. Where two rows share a field, the first is the native one. */
static_assert(DEVICE_CPU == 1, "--use_cpu True stores 1 in --device's field");
// clang-format off
const Flag FLAGS[] = {
    SECTION("The checkpoint", TRAINING " tokenize"),
    {"model_name_or_path model", PATH, JOB, AT(model_name_or_path), NULL, NULL,
     "a folder, or a hub name in the Hugging Face cache; --model also selects ms-swift's defaults"},

    SECTION("The model", TRAINING),
    {OWN(bf16, SWITCH, RESULT), "False", NULL, "compute and save in bf16, with fp32 masters; otherwise all is fp32"},
    {"torch_dtype", CHOICE, LOCAL, AT(bf16), NULL, "float32 bfloat16", "another way to set --bf16"},
    {OWN(freeze_llm, SWITCH, RESULT), "False", NULL, "do not train the language model"},
    {"freeze_mlp freeze_aligner", SWITCH, RESULT, AT(freeze_mlp), "False", NULL, "do not train the projector"},
    {"freeze_backbone freeze_vit", SWITCH, RESULT, AT(freeze_backbone), "False", NULL, "do not train the vision model"},
    {OWN(unfreeze_vit_layers, INTEGER, RESULT), "0", "[-1024, 1024]", "if not 0, train the vision layers from this on"},
    {OWN(unfreeze_lm_head, SWITCH, RESULT), "False", NULL, "train the head of a frozen language model"},
    {OWN(drop_path_rate, REAL, RESULT), "0", "[0, 1)", "stochastic depth at the last vision layer"},
    {OWN(vision_select_layer, INTEGER, RESULT), "-1", "[-1024, 1024]", "the vision layer that feeds the projector"},
    {OWN(ps_version, WORD, RESULT), "v2", "v1 v2", "the form of pixel shuffle"},
    {OWN(down_sample_ratio, REAL, RESULT), "0.5", "(0, 1]", "must equal the checkpoint's"},
    {OWN(router_aux_loss_coef, REAL, RESULT), "-1", "[-1, 1e3]", "weight of the balance loss; -1: as the config asks"},

    SECTION("LoRA", TRAINING),
    {OWN(use_llm_lora, INTEGER, RESULT), "0", "[0, 4096]", "rank of the language model's adapters; alpha is twice it"},
    {OWN(use_backbone_lora, INTEGER, RESULT), "0", "[0, 4096]", "the same for the vision model"},
    {"tuner_type train_type", CHOICE, RESULT, AT(tuner_type), "full", "full lora lora_llm",
     "lora adapts each part that is not frozen; lora_llm adapts the language model, and trains the rest in full"},
    {OWN(lora_rank, INTEGER, RESULT), "8", "[1, 4096]", "with --tuner_type lora"},
    {OWN(lora_alpha, REAL, RESULT), "32", "(0, 1e6]", "with --tuner_type lora"},
    {OWN(target_modules, WORDS, RESULT), "all-linear", NULL, "endings of module names, with --tuner_type lora"},
    {OWN(modules_to_save, WORDS, RESULT), NULL, NULL, "modules trained whole beside the adapters, such as lm_head"},
    {OWN(use_rslora, SWITCH, RESULT), "False", NULL, "divide alpha by the root of the rank, and not by the rank"},
    {OWN(lora_dropout, REAL, RESULT), "0.05", "[0, 1)", "dropout on each adapter's input"},
    {OWN(adapters, PATH, JOB), NULL, NULL, "start from this peft adapter, with its rank, alpha, targets and dropout"},
    {OWN(merge_lora, SWITCH, JOB), "False", NULL, "also save the model with the adapter merged in, under merged/"},

    SECTION("Data", TRAINING),
    {DATA(meta_path, PATH, JOB), NULL, NULL, "an InternVL meta file, which lists the datasets"},
    {DATA(dataset, PATHS, JOB), NULL, NULL, "record files, or folders of them"},
    {DATA(max_seq_length, INTEGER, RESULT), "8192", POSITIVE, "the most tokens in a sample"},
    {"use_packed_ds packing", SWITCH, RESULT, AT(data.use_packed_ds), "False", NULL, "join samples into packs"},
    {"max_packed_tokens packing_length", INTEGER, RESULT, AT(data.max_packed_tokens), "8192", POSITIVE,
     "the most tokens in a pack"},
    {"max_length", INTEGER, LOCAL, AT(data.max_seq_length), NULL, POSITIVE, "sets both of these lengths"},
    {DATA(num_images_expected, INTEGER, RESULT), "40", POSITIVE,
     "the most tiles in a pack; for Qwen-VL, so many times 256 tokens of pictures"},
    {DATA(force_image_size, INTEGER, RESULT), "448", "[1, 8192]", "the side of a tile, in pixels"},
    {DATA(dynamic_image_size, SWITCH, RESULT), "False", NULL, "cut each picture into tiles"},
    {DATA(min_dynamic_patch, INTEGER, RESULT), "1", "[1, 1024]", "the fewest tiles per picture"},
    {DATA(max_dynamic_patch, INTEGER, RESULT), "12", "[1, 1024]", 
     "the most tiles per picture, or under --conv_style per sample, thumbnails apart"},
    {DATA(use_thumbnail, SWITCH, RESULT), "False", NULL, "add the whole picture as a last tile"},
    {DATA(do_image_splitting, SWITCH, RESULT), "True", NULL, "SmolVLM: cut each picture into tiles; as its processor says"},
    {DATA(image_longest_edge, INTEGER, RESULT), "1456", "[1, 4096]",
     "SmolVLM: the long side that a picture is scaled to; as its processor says"},
    {DATA(image_min_token_num, INTEGER, RESULT), "4", "[1, 65536]", "Qwen-VL: a smaller picture is enlarged to this"},
    {DATA(image_max_token_num, INTEGER, RESULT), "16384", "[1, 65536]", "Qwen-VL: a larger picture is shrunk to this"},
    {DATA(fit_tiles, SWITCH, RESULT), "False", NULL, "lower a long sample's tile count until it fits"},
    {DATA(max_pixels, INTEGER, RESULT), "0", "[0, 1e12]", "if not 0, shrink larger pictures before tiling"},
    {DATA(pad2square, SWITCH, RESULT), "False", NULL, "pad each picture to a square"},
    {OWN(normalize_type, WORD, RESULT), "imagenet", "imagenet clip siglip", "whose mean and deviation to use"},
    {DATA(stored_pixels, SWITCH, RESULT), "False", NULL, "ignore EXIF orientation and alpha, as InternVL does"},
    {DATA(min_num_frame, INTEGER, RESULT), "8", "[1, 4096]", "the fewest frames of a video"},
    {DATA(max_num_frame, INTEGER, RESULT), "32", "[1, 4096]", "the most frames of a video"},
    {DATA(max_bad_samples, REAL, JOB), "0.01", "[0, 1e12]", "how many may be skipped: a count, or below 1 a share"},
    {OWN(strict, SWITCH, LOCAL), NULL, NULL, "another way to set that: True allows none, and False any number"},
    {DATA(dataloader_num_workers, INTEGER, LOCAL), "0", "[0, 1024]", "decoding threads per rank; 0: from the cores"},
    {DATA(index_cache, OUTPUT, LOCAL), NULL, NULL, "a folder for indexes, or none; by default in the user's cache"},

    SECTION("Prompts", TRAINING),
    {OWN(template, WORD, RESULT), NULL, NULL,
     "a chat template by ms-swift's rules, such as qwen3 or internvl3_5; by default the model's"},
    {OWN(conv_style, WORD, RESULT), NULL, NULL, "internvl2_5: InternVL's own template and rules, in place of that"},
    {OWN(system, TEXT, RESULT), NULL, NULL, "the system text of records that have none, or a .txt file with it"},
    {OWN(loss_scale, WORD, RESULT), "default", "default last_round all ignore_empty_think default+ignore_empty_think "
     "last_round+ignore_empty_think all+ignore_empty_think", "which text is labelled"},
    {OWN(disable_ignore_empty_think, SWITCH, RESULT), "False", NULL, "let qwen3 label its empty thinking"},
    {DATA(truncation_strategy, CHOICE, RESULT), "right", "right left delete",
     "the side that a long sample loses; under --model or --template, delete by default"},
    {OWN(agent_template, TEXT, LOCAL), NULL, NULL, "the format of tool calls; it must be the template's own"},
    {"bbox_format", CHOICE, RESULT, AT(data.plain_boxes), "legacy", "legacy new",
     "Qwen-VL: objects are written between special tokens, or as plain text"},
    {OWN(columns, TEXT, RESULT), NULL, NULL, "new names for the keys of records, as '{\"old\": \"new\"}'"},
    {DATA(model_name, WORDS, RESULT), NULL, NULL, "replaces {{NAME}}: a Chinese name and an English one, or one"},
    {DATA(model_author, WORDS, RESULT), NULL, NULL, "the same for {{AUTHOR}}"},

    SECTION("Optimisation", TRAINING),
    {OWN(num_train_epochs, REAL, RESULT), "3", "(0, 1e6]", "the length of the run"},
    {OWN(max_steps, INTEGER, RESULT), "-1", "[-1, 1e9]", "the length in steps; -1: from the epochs"},
    {OWN(per_device_train_batch_size, INTEGER, JOB), "8", "[1, 65536]", "samples per micro-batch, or packs (then 1 by default)"},
    {OWN(global_batch_size, INTEGER, LOCAL), NULL, POSITIVE, "samples or packs per step; sets the accumulation"},
    {OWN(gradient_accumulation_steps, INTEGER, JOB), "1", "[1, 65536]", "micro-batches per step"},
    {OWN(learning_rate, REAL, RESULT), "5e-5", "[0, 1e3]", "at its peak"},
    {OWN(vit_lr, REAL, RESULT), "-1", "[-1, 1e3]", "the vision model's; -1: --learning_rate"},
    {OWN(aligner_lr, REAL, RESULT), "-1", "[-1, 1e3]", "the projector's; -1: --learning_rate"},
    {OWN(lr_scheduler_type, CHOICE, RESULT), "linear", "linear cosine constant constant_with_warmup", "the schedule"},
    {OWN(warmup_ratio, REAL, RESULT), "0", "[0, 1]", "the share of the run that warms up"},
    {OWN(warmup_steps, INTEGER, RESULT), "0", "[0, 1e9]", "if not 0, replaces the ratio"},
    {OWN(weight_decay, REAL, RESULT), "0", "[0, 1e3]", "AdamW's; biases and norms are exempt"},
    {OWN(decay_everything, SWITCH, RESULT), "False", NULL, "exempt nothing, as a ZeRO file's optimizer does"},
    {OWN(adam_beta1, REAL, RESULT), "0.9", "[0, 1)", "decay of the first moment"},
    {OWN(adam_beta2, REAL, RESULT), "0.999", "[0, 1)", "decay of the second moment"},
    {OWN(adam_epsilon, REAL, RESULT), "1e-8", "[1e-30, 1]", "added to the root of the second moment"},
    {OWN(max_grad_norm, REAL, RESULT), "1", "[0, 1e30]", "clip the gradient to this norm; 0: never"},
    {OWN(loss_reduction, CHOICE, RESULT), "token", "token square sample", "a token weighs 1, 1/sqrt(n) or 1/n"},
    {DATA(seed, INTEGER, RESULT), "42", "[0, 9e15]", "of the order of samples and of every random draw"},
    {OWN(max_nonfinite_steps, INTEGER, JOB), "3", "[1, 1e9]", "stop after so many skipped updates in a row"},

    SECTION("Preference training, which --rlhf_type or --loss_type selects", TRAINING),
    {OWN(rlhf_type, CHOICE, RESULT), "none", "none dpo mpo simpo orpo",
     "mpo is dpo with the terms sigmoid, bco_pair and sft weighted 0.8, 0.2 and 1; simpo and orpo have no reference"},
    {OWN(loss_type, WORDS, RESULT), NULL, NULL, "dpo's terms, of sigmoid (the default), bco_pair, hinge, ipo and sft"},
    {OWN(loss_weights, WORDS, RESULT), NULL, NULL, "one for each of those; by default 1"},
    {OWN(sigmoid_loss_weight, REAL, RESULT), "1", "[0, 1e6]", "another way to weight one of several terms"},
    {OWN(bco_pair_loss_weight, REAL, RESULT), "1", "[0, 1e6]", "the same"},
    {OWN(beta, REAL, RESULT), "0.1", "(0, 1e6]", "the scale of the rewards; for simpo, 2 by default"},
    {OWN(label_smoothing, REAL, RESULT), "0", "[0, 0.5)", "sigmoid: the chance that a pair is the wrong way round"},
    {OWN(rpo_alpha, REAL, RESULT), "0", "[0, 1e6]", "weight of the supervised loss on the chosen answer"},
    {OWN(simpo_gamma, REAL, RESULT), "1", "[0, 1e6]", "simpo: the margin to reach"},
    {OWN(cpo_alpha, REAL, RESULT), "1", "[0, 1e6]", "simpo: weight of the supervised loss"},
    {OWN(ref_model, PATH, JOB), NULL, NULL, "the reference; by default the starting model, without any adapter"},
    {OWN(ref_adapters, PATH, JOB), NULL, NULL, "an adapter that is part of the reference"},
    {OWN(disable_dropout, SWITCH, RESULT), "True", NULL, "train on pairs without --lora_dropout"},

    SECTION("Memory and layout", TRAINING),
    {OWN(zero_stage, INTEGER, JOB), "3", "[0, 3]", "shard optimiser state (1), gradients too (2), weights too (3)"},
    {OWN(deepspeed, PATH, LOCAL), NULL, NULL, "a ZeRO file, or zero0 to zero3, zero2_offload, zero3_offload"},
    {OWN(expert_parallel_size, INTEGER, JOB), "1", "[1, 65536]", "ranks that divide each layer's experts"},
    {OWN(expert_slices, INTEGER, JOB), "0", "[0, 4]", "parts in which a pack travels to them; 0: from its size"},
    {OWN(sequence_parallel_size, INTEGER, JOB), "1", "[1, 65536]", "ranks that divide each pack's tokens"},
    {OWN(recompute_layers, INTEGER, JOB), "-1", "[-1, 1024]", "recompute so many of the lowest layers; -1: from memory"},
    {OWN(grad_checkpoint, SWITCH, LOCAL), NULL, NULL, "recompute every layer, or none"},
    {OWN(gradient_checkpointing, SWITCH, LOCAL), NULL, NULL, "the same; either flag turns it on"},
    {OWN(packs_per_gather, INTEGER, JOB), "0", "[0, 65536]", "packs that pass a layer while gathered; 0: from memory"},
    {OWN(memory_limit, BYTES, JOB), "0", "[0, 1e15]", "for a rank, as 80GB or 76GiB; 0: the device's, less a reserve"},
    {OWN(ranks_per_node, INTEGER, JOB), "0", "[0, 65536]", "0: from the hosts' names"},
    {OWN(chunk_rows, INTEGER, JOB), "0", "[0, 1e6]", "rows at a time in vision layers and experts; 0: for the device"},
    {OWN(experts_by_cublas, SWITCH, JOB), "False", NULL, "one cuBLASLt product for each expert, for large experts"},
    {"fast_experts", CHOICE, JOB, AT(fast[FAST_EXPERTS]), "auto", "auto on off",
     "cuBLASLt's Hopper kernels, if they pass a trial; auto: unless a resumed run began without"},
    {"fast_attention", CHOICE, JOB, AT(fast[FAST_ATTENTION]), "auto", "auto on off", "the same for cuDNN's attention"},
    {"fast_attention_backward", CHOICE, JOB, AT(fast[FAST_ATTENTION_BACKWARD]), "auto", "auto on off",
     "the same for its backward pass, where its workspace fits"},

    SECTION("Offloading", TRAINING " replay"),
    {OWN(offload, CHOICE, JOB), "none", "none optimizer all", "state kept in host memory"},

    SECTION("Checkpoints, evaluation and logs", TRAINING),
    {OWN(overwrite_output_dir, SWITCH, JOB), "False", NULL, "start afresh, and move older checkpoints aside"},
    {OWN(resume_from_checkpoint, PATH, JOB), NULL, NULL, "continue from this folder; by default from the newest"},
    {OWN(allow_changes, SWITCH, JOB), "False", NULL, "resume although the data or result-changing flags differ"},
    {OWN(legacy_flags, SWITCH, RESULT), "False", NULL,
     "read a few of ms-swift's flags as the first release did; implied for a run that it began"},
    {OWN(save_strategy, CHOICE, JOB), "steps", "no steps epoch", "when to save a checkpoint"},
    {OWN(save_steps, REAL, JOB), "500", "(0, 1e12]", "the interval; below 1, a share of the run"},
    {OWN(save_minutes, REAL, LOCAL), "60", "[0, 1e7]", "also save after so long without a checkpoint; 0: never"},
    {OWN(save_total_limit, INTEGER, JOB), "0", "[0, 1e9]", "checkpoints to keep; 0: all"},
    {OWN(save_only_model, SWITCH, JOB), "False", NULL, "leave the optimiser's state out of those checkpoints"},
    {OWN(eval_meta_path, PATH, JOB), NULL, NULL, "a meta file of the evaluation set"},
    {OWN(val_dataset, PATHS, JOB), NULL, NULL, "record files of the evaluation set"},
    {DATA(split_dataset_ratio, REAL, RESULT), "0", "[0, 1)", "hold out this share of the data for evaluation"},
    {"eval_strategy evaluation_strategy", CHOICE, JOB, AT(eval_strategy), NULL, "no steps epoch",
     "when to evaluate; by default as often as saving"},
    {OWN(eval_steps, REAL, JOB), NULL, "(0, 1e12]", "the interval; by default --save_steps"},
    {OWN(eval_delay, REAL, JOB), "0", "[0, 1e12]", "do not evaluate until so many steps, or epochs, are done"},
    {OWN(eval_on_start, SWITCH, JOB), "False", NULL, "evaluate before the first step too"},
    {OWN(metric_for_best_model, WORD, JOB), NULL, NULL,
     "loss, token_acc, exact_match or rewards/accuracies: the best checkpoint by it is never deleted"},
    {OWN(greater_is_better, SWITCH, JOB), NULL, NULL, "by default, unless that is the loss"},
    {OWN(load_best_model_at_end, SWITCH, JOB), "False", NULL, "the result is the best checkpoint, not the last"},
    {OWN(early_stop_interval, INTEGER, JOB), "0", "[0, 1e9]", "stop after so many saves without improvement; 0: never"},
    {OWN(logging_steps, REAL, JOB), "500", "(0, 1e12]", "the interval of metrics.jsonl and train.log"},
    {OWN(logging_first_step, SWITCH, LOCAL), "False", NULL, "log step 1 too"},
    {OWN(report_to, WORDS, LOCAL), "tensorboard", NULL, "tensorboard or none"},
    {OWN(logging_dir, OUTPUT, LOCAL), NULL, NULL, "for TensorBoard's events; by default runs/ in the output folder"},
    {OWN(dump_grads, OUTPUT, JOB), NULL, NULL, "write the first step's gradients to this safetensors file"},

    SECTION("Running", TRAINING " replay repro selftest"),
    {OWN(output_dir, OUTPUT, JOB), "trainer_output", NULL, "gets the result, the checkpoints and the logs"},
    {OWN(device, CHOICE, JOB), "auto", "auto cpu cuda", "where to compute"},
    {"use_cpu no_cuda", SWITCH, LOCAL, AT(device), NULL, NULL, "the same as --device cpu"},
    {OWN(nccl_channels, INTEGER, JOB), "8", "[1, 32]", "the most that NCCL may use; each takes an SM and memory"},
    {OWN(stall_timeout, REAL, LOCAL), "120", "(0, 1e7]", "seconds that a rank may go without progress"},
    {OWN(fault, WORD, LOCAL), NULL, NULL, "inject a fault, as docs/hangs.md describes"},
    {OWN(debug, SWITCH, LOCAL), "False", NULL, "check more, at some cost in speed"},
    {OWN(profile, SWITCH, JOB), "False", NULL, "report where the time goes, and write a trace"},

    SECTION("Starting ranks without mpirun; also as variables, such as NPROC_PER_NODE", TRAINING " repro selftest"),
    {"nproc_per_node", INTEGER, LOCAL, AT(nodes.nproc_per_node), NULL, "[1, 1024]", "the ranks to start on this node"},
    {"nnodes", INTEGER, LOCAL, AT(nodes.nnodes), NULL, "[1, 65536]", "the number of nodes"},
    {"node_rank", INTEGER, LOCAL, AT(nodes.node_rank), "-1", "[-1, 65535]", "this node's, from 0; -1: NODE_RANK, or 0"},
    {"master_addr", WORD, LOCAL, AT(nodes.master_addr), NULL, NULL, "the host of node 0"},
    {"master_port", INTEGER, LOCAL, AT(nodes.master_port), NULL, "[0, 65535]", "a free port there; by default 29500"},

    SECTION("The job to size", "plan data"),
    {OWN(world_size, INTEGER, LOCAL), "1", "[1, 65536]", "the number of ranks"},
    SECTION("What to print", "plan"),
    {OWN(json, SWITCH, LOCAL), "False", NULL, "the summary as JSON"},
    {OWN(list, SWITCH, LOCAL), "False", NULL, "every operation of a step"},
    SECTION("What to check", "data"),
    {OWN(show, INTEGER, LOCAL), "-1", "[-1, 1e12]", "print this sample, from 0, with its labelled text marked"},
    {OWN(decode, SWITCH, LOCAL), "False", NULL, "read every picture in full"},
    {OWN(dump, OUTPUT, LOCAL), NULL, NULL, "write each sample's tokens, labels and tiles to this folder"},
    SECTION("The question", "generate"),
    {OWN(prompt, WORD, LOCAL), NULL, NULL, "one question"},
    {"image images", PATHS, LOCAL, AT(image), NULL, NULL, "its pictures"},
    {OWN(prompts, PATH, LOCAL), NULL, NULL, "a file of lines {\"prompt\": text, \"image\": path or list}"},
    {OWN(max_new_tokens, INTEGER, LOCAL), "64", POSITIVE, "the longest answer"},
    SECTION("What to rerun", "replay"),
    {OWN(step, INTEGER, LOCAL), NULL, "[1, 1e9]", "the step, from 1"},
    {OWN(rank, INTEGER, LOCAL), "-1", "[-1, 65535]", "whose packs; -1: every rank's"},
    SECTION("How to show it", "repro"),
    {OWN(live, SWITCH, LOCAL), "False", NULL, "let real ranks diverge, and watch the failure happen"},
    SECTION("The report", "selftest"),
    {OWN(report, OUTPUT, LOCAL), NULL, NULL, "write the results to this file"},

    SECTION("Flags of other trainers", TRAINING),
    /* InternVL's */
    ACCEPT("use_fast_tokenizer use_custom_flash_attn use_liger split_annotations max_buffer_size strict_mode log_freq "
           "replacement"),
    REFUSE("do_train", "true", "train always trains; `lockstep plan` and `lockstep data` check a job without training"),
    REFUSE("allow_overflow", "false", "a sample is never split between packs"),
    REFUSE("use_data_resampling", "false", "weight a dataset by its repeat_time in the meta file"),
    REFUSE("loss_reduction_all_gather average_tokens_across_devices", "true", "the loss is normalised over all ranks"),
    REFUSE("vision_path llm_path mlp_path", "", "a model is not assembled from parts; give a whole checkpoint"),
    /* trl's */
    ACCEPT("precompute_ref_log_probs precompute_ref_batch_size ref_model_type"),
    REFUSE("reference_free", "false", "--rlhf_type simpo and orpo need no reference"),
    REFUSE("sync_ref_model", "false", "the reference is scored once, before the first step"),
    REFUSE("f_divergence_type", "reverse_kl", "the rewards are those of plain DPO"),
    REFUSE("ld_alpha", "", "all tokens of an answer weigh the same"),
    REFUSE("use_weighting", "false", "all pairs weigh the same"),
    REFUSE("max_prompt_length max_completion_length", "", "--max_seq_length bounds each whole conversation"),
    /* Hugging Face's TrainingArguments */
    ACCEPT("remove_unused_columns group_by_length length_column_name label_names do_eval do_predict run_name project "
           "per_device_eval_batch_size eval_accumulation_steps prediction_loss_only "
           "bf16_full_eval tf32 half_precision_backend torch_compile torch_compile_backend torch_compile_mode "
           "torch_empty_cache_steps use_liger_kernel use_cache gradient_checkpointing_kwargs full_determinism "
           "dataloader_pin_memory dataloader_persistent_workers dataloader_prefetch_factor local_rank ddp_backend "
           "ddp_timeout ddp_find_unused_parameters ddp_bucket_cap_mb ddp_broadcast_buffers log_level log_level_replica "
           "log_on_each_node logging_strategy logging_nan_inf_filter disable_tqdm skip_memory_metrics "
           "include_tokens_per_second include_num_input_tokens_seen save_safetensors "
           "hub_model_id hub_token hub_strategy hub_private_repo hub_always_push hub_revision trust_remote_code "
           "batch_eval_metrics eval_do_concat_batches eval_use_gather_object include_for_metrics liger_kernel_config "
           "dataloader_in_order dataloader_multiprocessing_context ddp_static_graph enable_jit_checkpoint "
           "restore_callback_states_from_checkpoint"),
    REFUSE("fp16 fp16_full_eval", "false", "there is no fp16 or loss scaling; use --bf16 True"),
    REFUSE("optim", "adamw_torch adamw_torch_fused adamw_apex_fused", "the optimiser is AdamW with fp32 moments"),
    REFUSE("adafactor optim_args optim_target_modules use_galore", "false", "the optimiser is plain AdamW"),
    REFUSE("lr_scheduler_kwargs", "{}", "the schedules take no arguments but the warm-up"),
    REFUSE("label_smoothing_factor neftune_noise_alpha", "0", "the loss is plain cross-entropy, without noise"),
    REFUSE("dataloader_drop_last", "false", "no sample is dropped; an epoch's last step is smaller"),
    REFUSE("ignore_data_skip resume_only_model", "false",
           "resuming is exact; to take only the weights, give the checkpoint as --model_name_or_path"),
    REFUSE("data_seed", "", "--seed also orders the data"),
    REFUSE("auto_find_batch_size", "false", "memory is planned; `lockstep plan` says what fits"),
    REFUSE("save_on_each_node", "false", "all ranks write one checkpoint, to a folder that they share"),
    REFUSE("push_to_hub", "false", "nothing is uploaded; run `hf upload` on the output folder"),
    REFUSE("fsdp fsdp_config accelerator_config device_map", "false", "choose the sharding with --zero_stage"),
    /* ms-swift's */
    ACCEPT("padding_free attn_impl experts_impl model_type create_checkpoint_symlink add_version use_hf "
           "check_model dataset_num_proc load_from_cache_file lazy_tokenize vit_gradient_checkpointing "
           "use_logits_to_keep packing_num_proc padding_side download_mode val_dataset_shuffle shuffle_buffer_size "
           "acc_strategy enable_channel_loss safe_serialization max_shard_size use_flash_ckpt zero_hpz_partition_size "
           "ds3_gather_for_generation ignore_args_error stream swanlab_token swanlab_project swanlab_workspace "
           "swanlab_exp_name swanlab_mode"),
    REFUSE("task_type", "causal_lm", "only next-token prediction is trained"),
    REFUSE("tuner_backend", "peft", "adapters are peft's LoRA"),
    REFUSE("init_weights init_lora_weights", "true", "an adapter starts as peft's does by default"),
    REFUSE("enable_dft_loss", "false", "the loss is plain cross-entropy"),
    REFUSE("freeze_parameters freeze_parameters_regex freeze_parameters_ratio trainable_parameters "
           "trainable_parameters_regex", "0", "whole parts are frozen; use the --freeze and --unfreeze flags"),
    REFUSE("new_special_tokens", "", "add the tokens with transformers, and train the model that it saves"),
    REFUSE("rope_scaling max_model_len", "", "write it in the model's config.json"),
    REFUSE("external_plugins custom_register_path custom_dataset_info callbacks", "", "no Python is run"),
    REFUSE("predict_with_generate eval_use_evalscope", "false",
           "evaluation does not generate; run `lockstep generate` on a checkpoint"),
    REFUSE("template_backend", "swift", "prompts are built by ms-swift's rules, and not by the Jinja template"),
    REFUSE("use_chat_template add_non_thinking_prefix", "true", "the template is used whole; see docs/templates.md"),
    REFUSE("cached_dataset cached_val_dataset", "", "give the records as --dataset; their index is cached"),
    REFUSE("load_args load_data_args", "false", "a run takes no flags from args.json but the template"),
    REFUSE("max_epochs", "", "give --num_train_epochs"),
    REFUSE("streaming", "false", "the data is indexed before training"),
    REFUSE("dataset_shuffle train_dataloader_shuffle", "true", "each epoch is shuffled by --seed"),
    REFUSE("lorap_lr_ratio", "", "an adapter's two matrices share one learning rate"),
    REFUSE("use_dora lora_bias target_regex target_parameters", "false none",
           "only plain LoRA on --target_modules is supported"),
    REFUSE("quant_method quant_bits", "", "quantised training is not supported; --offload and LoRA save memory"),
};
// clang-format on

const int N_FLAGS = COUNT_OF(FLAGS);
