"""Checks that transformers, peft and TensorBoard read what lockstep writes, and compute the same from it.

    interchange.py LOCKSTEP PICTURE FLAGS...

FLAGS are those of a short fp32 run of a model in the HF layout, and PICTURE is the data's first.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from peft import PeftModel
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tokenizers import Tokenizer
from transformers import InternVLForConditionalGeneration, TrainerState

LOCKSTEP, PICTURE, FLAGS = *sys.argv[1:3], [*sys.argv[3:], "--device", "cpu", "--loss_reduction", "token"]
ADAPTERS = {
    "InternVL's LoRA flags, and a trained projector": "--use_llm_lora 4 --use_backbone_lora 2 --freeze_llm --freeze_backbone",
    "LoRA on attention": "--tuner_type lora --target_modules q_proj k_proj v_proj o_proj --freeze_vit --freeze_aligner",
    "LoRA on every projection, experts included": "--tuner_type lora",
}


def lockstep(command, *more):
    return subprocess.check_output([LOCKSTEP, command, *FLAGS, *map(str, more)])


def read_samples(dump):
    for k, line in enumerate((dump / "samples.jsonl").read_text().splitlines()):
        sample = json.loads(line)
        inputs = {"input_ids": torch.tensor([sample["input_ids"]])}
        if sample["tiles"]:
            pixels = torch.from_numpy(np.array(Image.open(dump / f"{k}.ppm"))) / 255
            pixels = (pixels - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
            inputs["pixel_values"] = pixels.unflatten(0, (sample["tiles"], -1)).permute(0, 3, 1, 2)
        yield inputs, torch.tensor(sample["labels"])


def load(folder):
    model, info = InternVLForConditionalGeneration.from_pretrained(folder, output_loading_info=True, use_kernels=False)
    assert not any(info.values()), info
    return model.float().eval()


def same_loss(model, samples, *flags):
    ours = json.loads(lockstep("eval", *flags))["eval_loss"]
    with torch.no_grad():
        losses = [
            torch.nn.functional.cross_entropy(model(**inputs).logits[0, :-1], labels[1:], reduction="none")[labels[1:] >= 0]
            for inputs, labels in samples
        ]
    theirs = torch.cat(losses).mean().item()
    return abs(ours - theirs) < 1e-5 * theirs, f"loss {ours:.7f} and {theirs:.7f}"


def same_answer(model, samples, folder, *flags):
    """Asks both the first question about a picture."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    inputs, labels = next(sample for sample in samples if "pixel_values" in sample[0])
    start = int((labels >= 0).nonzero()[0])
    inputs = inputs | {"input_ids": inputs["input_ids"][:, :start]}
    question = tokenizer.decode(inputs["input_ids"][0].tolist(), False).split("</img>\n")[1].split("<|im_end|>")[0]
    ends = [tokenizer.token_to_id(token) for token in ("<|im_end|>", "<|endoftext|>")]
    ids = model.generate(**inputs, max_new_tokens=16, do_sample=False, eos_token_id=ends, pad_token_id=ends[1])[0, start:]
    theirs = tokenizer.decode([token for token in ids.tolist() if token not in ends], False)
    (folder / "prompt.jsonl").write_text(json.dumps({"prompt": question, "image": PICTURE}))
    ours = json.loads(lockstep("generate", "--prompts", folder / "prompt.jsonl", "--max_new_tokens", 16, *flags))
    ours, theirs = (re.sub(r"(\\x..|\ufffd)+", "?", text) for text in (ours, theirs))  # bytes that are no UTF-8
    return ours == theirs, f"{ours!r} and {theirs!r}"


def same_logs(output):
    logged = [json.loads(line)["loss"] for line in (output / "metrics.jsonl").read_text().splitlines()]
    events = [event.value for event in EventAccumulator(str(output / "runs")).Reload().Scalars("train/loss")]
    history = [entry["loss"] for entry in TrainerState.load_from_json(output / "trainer_state.json").log_history]
    return np.allclose(logged, events, rtol=1e-6) and logged == history, f"{len(logged)} steps"


def checks(scratch):
    lockstep("data", "--dump", scratch / "dump")
    samples = list(read_samples(scratch / "dump"))
    lockstep("train", "--output_dir", base := scratch / "full")
    named = "--model_name_or_path", base
    yield "TensorBoard and TrainerState", *same_logs(base)
    yield "the trained model", *same_loss(load(base), samples, *named)
    checkpoint = next(base.glob("checkpoint-*"))
    yield "a checkpoint", *same_loss(load(checkpoint), samples, "--model_name_or_path", checkpoint)
    yield "a greedy answer", *same_answer(load(base), samples, base, *named)
    for number, (name, flags) in enumerate(ADAPTERS.items()):
        adapter = scratch / f"adapter-{number}"
        lockstep("train", *named, *flags.split(), "--merge_lora", "--output_dir", adapter)
        adapted = *named, "--adapters", adapter
        yield f"{name}, merged", *same_loss(load(adapter / "merged"), samples, *adapted)
        if "experts" in name and not transformers.__version__.startswith("4."):
            continue  # later versions fuse the experts, which leaves peft no module to adapt
        model = PeftModel.from_pretrained(load(base), adapter).eval()
        yield name, *same_loss(model, samples, *adapted)
        yield f"{name}, a greedy answer", *same_answer(model, samples, base, *adapted)


if __name__ == "__main__":
    results = []
    with tempfile.TemporaryDirectory() as folder:
        for name, ok, detail in checks(Path(folder)):
            print(f"{'ok    ' if ok else 'FAILED'} {name}: {detail}")
            results.append(ok)
    print(f"{sum(results)} passed, {len(results) - sum(results)} failed")
    sys.exit(not all(results))
