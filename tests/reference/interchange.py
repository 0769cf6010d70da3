"""Goes a user's whole way with each family: lockstep trains a tiny model, and transformers and peft serve the result.

    interchange.py LOCKSTEP [FAMILY...]

Each base model is as awkward as a released one can be: it has no chat template, it does not stop at the token that ends
an answer, and its processor has other settings than the run. Serving is told nothing but the result's folder.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import traceback
import warnings
from dataclasses import dataclass, field
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"

import numpy as np
import peft
import torch
import transformers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

LOCKSTEP = Path(sys.argv[1]).resolve()
FIXTURE = Path(__file__).resolve().parents[1] / "fixture"
COMPUTE = "--device cpu --bf16 False --max_length 2048"
BY_HEART = "--max_steps 60 --learning_rate 0.01"
BRIEFLY = "--max_steps 4 --learning_rate 0.01"
ATTENTION = "--target_modules q_proj k_proj v_proj o_proj"


def lockstep(*words):
    """A Path is one word, and a string may be several."""
    split = [part for word in words for part in (word.split() if isinstance(word, str) else [word])]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}  # these models are too small to gain from more
    done = subprocess.run([LOCKSTEP, *split], capture_output=True, text=True, env=environment, check=False)
    assert done.returncode == 0, f"{done.args}: {done.stderr}"
    return done.stdout


def write_json(path, value):
    path.write_text(json.dumps(value))


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def read_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def turn(role, text, picture=None):
    parts = [{"type": "image", "path": str(FIXTURE / "images" / picture)}] if picture else []
    return {"role": role, "content": [*parts, {"type": "text", "text": text}]}


def conversation(question, answer, picture=None, earlier=()):
    return {"messages": [*earlier, turn("user", question, picture), turn("assistant", answer)]}


EARLIER = turn("system", "Be brief."), turn("user", "Is it late?"), turn("assistant", "No.")
TEXTS = [conversation("Name three colours!", "Red, green and blue."), conversation("Sure?", "Quite.", earlier=EARLIER)]
PICTURES = [conversation("What is this?", "Stripes.", "stripes.png"), conversation("And this?", "Checks.", "checks.png")]

# Gemma's processor joins a picture's newlines to the one after "user", which training keeps apart.
PICTURES_LAST = [
    {"messages": [question | {"content": question["content"][::-1]}, answer]}
    for question, answer in (record["messages"] for record in PICTURES)
]


@dataclass
class Family:
    name: str
    weights: object  # a fixture's model, or a config for random ones
    end: str  # the token that ends an answer
    runs: dict  # the flags of each full training, beginning with the flag that names the model
    adapters: dict = field(default_factory=dict)  # the flags of each kind; the first is learnt by heart and served
    beyond_peft: dict = field(default_factory=dict)  # the same for those of which start-up must warn
    tokenizer: dict = field(default_factory=dict)  # more of its tokenizer_config.json
    processor: dict = field(default_factory=dict)  # more files, by name; only a vision model has any
    vocabulary: Path = FIXTURE / "model/tokenizer.json"  # for random weights
    pictures: tuple = tuple(PICTURES)

    @property
    def records(self):
        return [*self.pictures, *TEXTS] if self.processor else TEXTS

    @property
    def unseen(self):
        """The same questions with another answer. Its loss is far from 0, where any difference would be too small."""
        return [{"messages": [*record["messages"][:-1], turn("assistant", "I cannot say.")]} for record in self.records]

    def set_up(self, scratch):
        write_records(scratch / "train.jsonl", self.records)
        write_records(scratch / "unseen.jsonl", self.unseen)
        folder = scratch / "base"
        if isinstance(self.weights, Path):
            shutil.copytree(self.weights, folder)
        else:
            seed = scratch / "seed"
            seed.mkdir()
            write_json(seed / "config.json", self.weights)
            shutil.copy(self.vocabulary, seed)
            lockstep("init --model_name_or_path", seed, "--output_dir", folder)
        write_json(folder / "generation_config.json", {"eos_token_id": 0, "pad_token_id": 0})
        write_json(folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast", **self.tokenizer})
        for name, content in self.processor.items():
            write_json(folder / name, content)


QWEN = {
    "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16,
    "intermediate_size": 48, "vocab_size": 411, "initializer_range": 0.2,
}  # fmt: skip
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "norm_topk_prob": True}
GEMMA = QWEN | {"sliding_window": 10, "sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
GEMMA_TOKENS = {
    "extra_special_tokens": {
        "boi_token": "<start_of_image>",
        "eoi_token": "<end_of_image>",
        "image_token": "<image_soft_token>",
    }
}
QWEN_VL = {
    "model_type": "qwen3_vl", "tie_word_embeddings": True, "image_token_id": 335, "vision_start_token_id": 333,
    "text_config": QWEN | {"vocab_size": 337, "rope_scaling": {"rope_type": "default", "mrope_section": [4, 2, 2]}},
    "vision_config": {
        "depth": 2, "hidden_size": 16, "num_heads": 2, "intermediate_size": 24, "patch_size": 8,
        "num_position_embeddings": 9, "out_hidden_size": 32, "deepstack_visual_indexes": [0],
    },
}  # fmt: skip
QWEN3_5 = QWEN_VL | {
    "model_type": "qwen3_5", "image_token_id": 333, "vision_start_token_id": 331,
    "text_config": QWEN | {
        "vocab_size": 337, "num_hidden_layers": 4, "linear_num_key_heads": 2, "linear_num_value_heads": 4,
        "linear_key_head_dim": 8, "linear_value_head_dim": 8,
        "rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]},
    },
}  # fmt: skip
QWEN_VL_PROCESSOR = {
    "preprocessor_config.json": {
        "image_processor_type": "Qwen2VLImageProcessorFast", "processor_class": "Qwen3VLProcessor", "patch_size": 8,
        "image_mean": [0.5] * 3, "image_std": [0.5] * 3, "min_pixels": 65536, "max_pixels": 16777216,
    },
}  # fmt: skip
FAMILIES = [
    Family(
        name="InternVL",
        weights=FIXTURE / "model",
        end="<|im_end|>",
        runs={
            "by its processor": "--model",
            "with other tiles": "--model --force_image_size 84 --max_dynamic_patch 2 --normalize_type siglip",
            "by InternVL's flags": "--model_name_or_path --force_image_size 56",
        },
        adapters={
            "every projection, experts included": "--freeze_vit False --freeze_aligner False",
            "attention, with larger tiles": f"{ATTENTION} --force_image_size 84",
            "two ranks, and a trained projector": "--use_llm_lora 4 --use_backbone_lora 2 --freeze_aligner False",
            "the experts' down projections, and the head": "--target_modules down_proj --unfreeze_lm_head",
            "the language model, with the rest trained": "--tuner_type lora_llm",
        },
        beyond_peft={
            "whole experts": "--use_backbone_lora 2",
            "a larger position table": "--use_llm_lora 2 --freeze_vit False --force_image_size 84",
        },
        tokenizer={
            "extra_special_tokens": {
                "start_image_token": "<img>",
                "end_image_token": "</img>",
                "context_image_token": "<IMG_CONTEXT>",
                "video_token": "<video>",
            }
        },
        processor={
            "processor_config.json": {"processor_class": "InternVLProcessor", "image_seq_length": 4},
            "preprocessor_config.json": {
                "image_processor_type": "GotOcr2ImageProcessor",
                "size": {"height": 56, "width": 56},
                "max_patches": 3,
            },
        },
    ),
    Family(
        name="Qwen2",
        weights=QWEN | {"model_type": "qwen2"},
        end="<|im_end|>",
        runs={"as Qwen2.5": "--model --template qwen2_5", "with a system text": "--model --system Answer."},
        adapters={"every projection": ""},
    ),
    Family(
        name="Qwen3",
        weights=QWEN | {"model_type": "qwen3", "tie_word_embeddings": True},
        end="<|im_end|>",
        runs={"as the hybrid": "--model --template qwen3"},
        adapters={"every projection, and the tied table": "--unfreeze_lm_head"},
    ),
    Family(
        name="Qwen3-MoE",
        weights=QWEN | EXPERTS | {"model_type": "qwen3_moe", "num_hidden_layers": 3, "mlp_only_layers": [1]},
        end="<|im_end|>",
        runs={"by default": "--model"},
        adapters={
            "every projection, experts included": "",
            "experts by rsLoRA, with the table saved": "--use_rslora --modules_to_save all-embedding",
            "attention and the dense layer": "--use_llm_lora 4",
            "all but the down projections": f"{ATTENTION} gate_proj up_proj",
        },
        beyond_peft={"the gates alone": "--target_modules gate_proj"},
    ),
    Family(
        name="Llama",
        weights=FIXTURE / "llama/model",
        end="<|eot_id|>",
        runs={"by default": "--model"},
        adapters={"every projection": "", "attention, and the tied table": f"{ATTENTION} --unfreeze_lm_head"},
    ),
    Family(
        name="SmolVLM",
        weights=FIXTURE / "smolvlm/model",
        end="<end_of_utterance>",
        runs={"with smaller pictures": "--model --image_longest_edge 96", "unsplit": "--model --do_image_splitting False"},
        adapters={
            "every projection": "--freeze_vit False --freeze_aligner False",
            "the language model, with the rest trained": "--tuner_type lora_llm",
            "the language model, with modules saved": "--modules_to_save embed_tokens lm_head connector",
            "two ranks, and a trained connector": "--use_llm_lora 4 --use_backbone_lora 2 --freeze_aligner False",
        },
        processor={"processor_config.json": {"processor_class": "Idefics3Processor", "image_seq_len": 4}},
    ),
    Family(
        name="Gemma3",
        weights=FIXTURE / "gemma3/model",
        end="<end_of_turn>",
        runs={"by default": "--model", "with the tower, and a system text": "--model --freeze_vit False --system Say."},
        adapters={
            "every projection": "--freeze_vit False",
            "the language model, with the rest trained": "--tuner_type lora_llm",
            "the language model, with modules saved": "--modules_to_save embed_tokens multi_modal_projector",
            "two ranks, and a trained projector": "--use_llm_lora 4 --use_backbone_lora 2 --freeze_aligner False",
        },
        tokenizer=GEMMA_TOKENS,
        processor={"processor_config.json": {"processor_class": "Gemma3Processor", "image_seq_length": 9}},
        pictures=PICTURES_LAST,
    ),
    Family(
        name="Gemma3-as-released",
        weights={
            "model_type": "gemma3", "text_config": GEMMA, "mm_tokens_per_image": 9, "image_token_index": 345,
            "vision_config": {
                "hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1, "intermediate_size": 24,
                "image_size": 48, "patch_size": 8, "vision_use_head": False,
            },
        },
        vocabulary=FIXTURE / "gemma3/model/tokenizer.json",
        end="<end_of_turn>",
        runs={"everything": "--model --freeze_vit False --freeze_aligner False"},
        adapters={"every projection": "--freeze_vit False"},
        tokenizer=GEMMA_TOKENS,
        processor={
            "processor_config.json": {"processor_class": "Gemma3Processor", "image_seq_length": 9},
            "preprocessor_config.json": {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 48, "width": 48}},
        },
        pictures=PICTURES_LAST,
    ),
    Family(
        name="Gemma3-text",
        weights=GEMMA | {"model_type": "gemma3_text"},
        vocabulary=FIXTURE / "gemma3/model/tokenizer.json",
        end="<end_of_turn>",
        runs={"by default": "--model"},
        adapters={"every projection": "", "attention, and the tied table": f"{ATTENTION} --unfreeze_lm_head"},
    ),
    Family(
        name="Qwen3-VL-MoE",
        weights=FIXTURE / "qwen3_vl/model",
        end="<|im_end|>",
        runs={
            "by default": "--model",
            "everything, with larger pictures": "--model --freeze_vit False --freeze_aligner False --image_min_token_num 20",
        },
        adapters={
            "every projection": "--freeze_vit False --freeze_aligner False",
            "the language model, with the rest trained": "--tuner_type lora_llm --image_max_token_num 6",
            "the language model, with modules saved": "--modules_to_save all-embedding merger deepstack_merger_list.1",
            "two ranks, and trained mergers": "--use_llm_lora 4 --use_backbone_lora 2 --freeze_aligner False",
        },
        beyond_peft={"whole experts": "--use_backbone_lora 2"},
        processor=QWEN_VL_PROCESSOR,
    ),
    Family(
        name="Qwen3-VL",
        weights=QWEN_VL,
        vocabulary=FIXTURE / "qwen3_vl/model/tokenizer.json",
        end="<|im_end|>",
        runs={"everything": "--model --freeze_vit False --freeze_aligner False"},
        adapters={"every projection": "--freeze_vit False", "attention, and the tied table": f"{ATTENTION} --unfreeze_lm_head"},
        processor=QWEN_VL_PROCESSOR,
    ),
    Family(
        name="Qwen3.5-MoE",
        weights=FIXTURE / "qwen3_5/model",
        end="<|im_end|>",
        runs={"everything": "--model --freeze_vit False --freeze_aligner False"},
        adapters={
            "every projection": "--freeze_vit False --freeze_aligner False",
            "DeltaNet's gates, and the shared expert's": "--target_modules in_proj_a in_proj_z shared_expert_gate",
            "the language model, with modules saved": "--modules_to_save all-embedding merger",
            "two ranks, and a trained merger": "--use_llm_lora 4 --use_backbone_lora 2 --freeze_aligner False",
        },
        processor=QWEN_VL_PROCESSOR,
    ),
    Family(
        name="Qwen3.5",
        weights=QWEN3_5,
        vocabulary=FIXTURE / "qwen3_5/model/tokenizer.json",
        end="<|im_end|>",
        runs={"by default": "--model"},
        adapters={"every projection": "", "attention, and the tied table": f"{ATTENTION} --unfreeze_lm_head"},
        processor=QWEN_VL_PROCESSOR,
    ),
]


class Served:
    """A result's folder, in transformers and in lockstep."""

    def __init__(self, family, folder, scratch):
        self.family, self.folder, self.scratch = family, folder, scratch
        self.is_adapter = (folder / "adapter_config.json").exists()
        self.named = "--adapters" if self.is_adapter else "--model_name_or_path", folder
        if family.processor:
            self.processor = transformers.AutoProcessor.from_pretrained(folder)
            # By default it resizes with torchvision, whose pixels differ from Pillow's by a step or so.
            self.processor.image_processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
        else:
            self.processor = transformers.AutoTokenizer.from_pretrained(folder)
        self.model = (self.load_adapter() if self.is_adapter else self.load_model()).eval()

    def load_model(self):
        auto = transformers.AutoModelForImageTextToText if self.family.processor else transformers.AutoModelForCausalLM
        model, info = auto.from_pretrained(self.folder, output_loading_info=True, dtype=torch.float32)
        assert not any(info.values()), info
        return model

    def load_adapter(self):
        auto = peft.AutoPeftModel if self.family.processor else peft.AutoPeftModelForCausalLM
        with warnings.catch_warnings(action="ignore"):
            model = auto.from_pretrained(self.folder, dtype=torch.float32)
        if (self.folder / "generation_config.json").exists():  # peft does not read it
            model.get_base_model().generation_config = transformers.GenerationConfig.from_pretrained(self.folder)
        return model

    def inputs(self, messages, **more):
        return self.processor.apply_chat_template(messages, tokenize=True, return_dict=True, return_tensors="pt", **more)

    def same_loss(self):
        """On the tokens and pixels that the saved template and processor make. The labels are lockstep's."""
        samples = read_lines((self.scratch / "dump/samples.jsonl").read_text())
        logits, labels = [], []
        for record, sample in zip(self.family.unseen, samples, strict=True):
            inputs, length = self.inputs(record["messages"]), len(sample["input_ids"])
            if inputs["input_ids"][0, :length].tolist() != sample["input_ids"]:
                return False, f"the tokens of {self.processor.decode(inputs['input_ids'][0])!r} are not those trained"
            logits.append(self.model(**inputs).logits[0, : length - 1])
            labels += sample["labels"][1:]
        theirs = torch.nn.functional.cross_entropy(torch.cat(logits), torch.tensor(labels)).item()
        printed = lockstep("eval", *self.named, "--dataset", self.scratch / "unseen.jsonl", COMPUTE)
        ours = json.loads(printed)["eval_loss"]
        return abs(ours - theirs) < 1e-5 * theirs, f"loss {ours:.7f} and {theirs:.7f}"

    def answer(self, messages):
        """None unless it stops at the end token."""
        switch = {"enable_thinking": False} if "enable_thinking" in self.processor.chat_template else {}
        inputs = self.inputs(messages, add_generation_prompt=True, **switch)
        ids = self.model.generate(**inputs, max_new_tokens=24)
        *answer, last = ids[0, inputs["input_ids"].shape[1] :].tolist()
        return self.processor.decode(answer).strip() if self.processor.decode([last]) == self.family.end else None

    def same_answers(self):
        theirs = [self.answer(record["messages"][:-1]) for record in self.family.records]
        printed = lockstep("generate", *self.named, "--val_dataset", self.scratch / "train.jsonl", COMPUTE)
        ours = [line["answer"] for line in read_lines(printed)]
        return ours == theirs, f"{ours}" if ours == theirs else f"{ours} and {theirs}"


def same_logs(output):
    logged = [line["loss"] for line in read_lines((output / "metrics.jsonl").read_text())]
    events = [event.value for event in EventAccumulator(str(output / "runs")).Reload().Scalars("train/loss")]
    state = transformers.TrainerState.load_from_json(output / "trainer_state.json")
    history = [entry["loss"] for entry in state.log_history]
    return np.allclose(logged, events, rtol=1e-6) and logged == history, f"{len(logged)} steps"


def train(scratch, flags, length):
    """Returns the output folder and what was printed. dump/ gets the unseen records' samples, as this run makes them."""
    naming, _, others = flags.partition(" ")
    job = naming, scratch / "base", COMPUTE, others, "--per_device_train_batch_size 4 --gradient_accumulation_steps 1"
    output = Path(tempfile.mkdtemp(dir=scratch))
    lockstep("data", *job, "--dataset", scratch / "unseen.jsonl", "--dump", scratch / "dump")
    return output, lockstep("train", *job, "--dataset", scratch / "train.jsonl", length, "--output_dir", output)


def family_checks(family, scratch):
    family.set_up(scratch)
    for number, (name, flags) in enumerate(family.runs.items()):
        output, _ = train(scratch, f"{flags} --tuner_type full", BY_HEART)
        served = Served(family, output, scratch)
        yield f"{name}: the model", *served.same_loss()
        yield f"{name}: its answers", *served.same_answers()
        if number == 0:
            yield f"{name}: a checkpoint", *Served(family, next(output.glob("checkpoint-*")), scratch).same_loss()
            yield f"{name}: TensorBoard and TrainerState", *same_logs(output)

    for number, (name, flags) in enumerate((family.adapters | family.beyond_peft).items()):
        output, printed = train(scratch, f"--model {flags} --merge_lora", BY_HEART if number == 0 else BRIEFLY)
        warned = "peft will not load" in printed.partition("\nstep ")[0]
        merged = Served(family, output / "merged", scratch)
        yield f"LoRA on {name}: merged", *merged.same_loss()
        if name in family.beyond_peft:
            yield f"LoRA on {name}: beyond peft", warned and not peft_serves(family, output, scratch), "start-up warns"
            continue
        adapter = Served(family, output, scratch)
        ok, detail = adapter.same_loss()
        yield f"LoRA on {name}: peft", ok and not warned, detail
        if number == 0:
            yield f"LoRA on {name}: its answers", *adapter.same_answers()
            yield f"LoRA on {name}: its answers, merged", *merged.same_answers()


def peft_serves(family, folder, scratch):
    try:
        return Served(family, folder, scratch).same_loss()[0]
    except (KeyError, ValueError, RuntimeError):
        return False


# What the families' records leave out


WEATHER = {"name": "weather", "description": "Of a café.", "parameters": {"type": "object", "properties": {}}}
CALLS = [{"type": "function", "function": {"name": "weather", "arguments": {"day": day}}} for day in (1, "下周")]
WITH_TOOLS = [
    {"role": "user", "content": "Rain?"},
    {"role": "assistant", "content": "I will look.", "tool_calls": CALLS},
    {"role": "tool", "content": "dry"},
    {"role": "tool", "content": "wet"},
    {"role": "assistant", "content": "Later."},
]
THINKING = turn("user", "Hi."), turn("assistant", "<think>\nA greeting.\n</think>\n\nHello.")
VARIED = [
    *TEXTS,
    {"messages": WITH_TOOLS, "tools": [WEATHER, {"type": "function", "function": WEATHER}]},
    {"messages": [turn("system", "Be brief."), *WITH_TOOLS], "tools": [WEATHER]},
    conversation("Why?", "<think>\nHm.\n</think>\n\nSo.", earlier=THINKING),
    conversation("Why?", "So.", earlier=[turn("system", "")]),
    conversation(" Why?\n", " <think> Hm. </think>\n So.\n", earlier=[turn("system", " Be brief. ")]),
]
TEMPLATES = [
    "--template qwen2_5",
    "--template qwen3",
    "--template qwen3 --loss_scale last_round",
    "--template qwen3_thinking --loss_scale last_round",
    "--template qwen3_nothinking --system {{\"a\"}}\\n{%b%}",
    "--template internvl2_5",
    "--conv_style internvl2_5",
]


def template_checks(scratch, family=FAMILIES[1], templates=TEMPLATES):
    """The saved chat template writes what was trained on, with tools and thinking too."""
    family.set_up(scratch)
    write_records(scratch / "unseen.jsonl", VARIED)
    for flags in templates:
        output, _ = train(scratch, f"--model {flags}", "--max_steps 1")
        tokenizer = transformers.AutoTokenizer.from_pretrained(output)
        ours = [tokenizer.decode(line["input_ids"]) for line in read_lines((scratch / "dump/samples.jsonl").read_text())]
        theirs = [tokenizer.apply_chat_template(r["messages"], tools=r.get("tools"), tokenize=False) for r in VARIED]
        different = [pair for pair in zip(ours, theirs, strict=True) if pair[0] != pair[1]]
        yield flags, not different, different[0] if different else f"{len(ours)} conversations"


def foreign_checks(scratch):
    """lockstep applies the adapters of peft's own making as peft does."""
    family = FAMILIES[2]
    family.set_up(scratch)
    base, _ = train(scratch, "--model --tuner_type full", BRIEFLY)
    for settings in (
        {"modules_to_save": ["embed_tokens"]},
        {"modules_to_save": ["lm_head"]},
        {"modules_to_save": ["embed_tokens", "lm_head"], "use_rslora": True},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ):
        name, folder = str(settings), Path(tempfile.mkdtemp(dir=scratch))
        with warnings.catch_warnings(action="ignore"):
            config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "down_proj"], **settings)
            model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), config)
        for parameter in filter(lambda p: p.requires_grad, model.parameters()):
            parameter += 0.1 * torch.randn_like(parameter)
        model.save_pretrained(folder)
        transformers.AutoTokenizer.from_pretrained(base).save_pretrained(folder)
        served = Served(family, folder, scratch)
        yield name, *served.same_loss()
        lockstep("merge --adapters", folder, "--output_dir", folder / "merged")
        merged = Served(family, folder / "merged", scratch)
        merged.named = served.named
        yield f"{name}, merged", *merged.same_loss()


def outcomes(checks):
    """An exception fails its own group only."""
    try:
        with tempfile.TemporaryDirectory() as scratch:
            yield from checks(Path(scratch))
    except Exception:  # noqa: BLE001
        yield "the rest", False, traceback.format_exc()


def main():
    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    by_name = {family.name: family for family in FAMILIES}
    groups = {family.name: lambda scratch, family=family: family_checks(family, scratch) for family in FAMILIES}
    groups |= {"templates": template_checks, "peft": foreign_checks}
    for_qwen3_5 = "--template qwen3_5", "--template qwen3_5 --loss_scale last_round"
    groups["Qwen3.5-template"] = lambda scratch: template_checks(scratch, by_name["Qwen3.5"], for_qwen3_5)
    results = []
    for group in sys.argv[2:] or groups:
        for name, ok, detail in outcomes(groups[group]):
            print(f"{'ok    ' if ok else 'FAILED'} {group}, {name}: {detail}", flush=True)
            results.append(ok)
    print(f"{sum(results)} passed, {len(results) - sum(results)} failed")
    return not all(results)


if __name__ == "__main__":
    sys.exit(main())
