"""DPO on the released SmolLM2, on pairs that this script makes: what it learns, and its speed beside trl's DPOTrainer.

    preference.py learn    held-out accuracy before and after one epoch
    preference.py speed    one epoch by each trainer in turn, the reference's pass included

Each pair asks for the items of a list in a story. The chosen answer has them in one sentence, and the rejected one
numbers them, as the model likes to. Held-out pairs have other people and other items.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RATE = 5e-5
PEOPLE = ["Ada", "Ben", "Carla", "Dev", "Elif", "Femi", "Greta", "Hugo", "Ines", "Jun", "Kofi", "Lena", "Mateo", "Nora"]
ITEMS = ["apples", "bread", "candles", "coffee", "eggs", "flour", "garlic", "honey", "ink", "lemons", "matches", "milk",
         "nails", "olives", "onions", "paper", "pears", "pepper", "rice", "rope", "salt", "soap", "stamps", "string",
         "sugar", "tea", "tomatoes", "towels", "vinegar", "walnuts", "wool", "yeast"]
ASIDES = ["It had been raining since the morning.", "The shop on the corner was closed for the week.",
          "There was a long queue at the till.", "The bus home was late again.", "A neighbour stopped for a chat."]


def make_pair(draw: random.Random, people: list[str], items: list[str]) -> dict[str, Any]:
    person, bought = draw.choice(people), draw.sample(items, draw.randint(2, 9))
    story = [f"{person} picked up some {item}." for item in bought] + draw.sample(ASIDES, draw.randint(0, 4))
    question = " ".join([f"{person} went shopping.", *story, f"What did {person} buy?"])
    chosen = f"{person} bought {', '.join(bought[:-1])} and {bought[-1]}."
    rejected = f"{person} bought the following items:\n\n" + "\n".join(f"{n}. {x}" for n, x in enumerate(bought, 1))
    prompt = [{"role": "system", "content": "You are a helpful assistant."}, {"role": "user", "content": question}]
    return {"prompt": prompt, "chosen": [{"role": "assistant", "content": chosen}],
            "rejected": [{"role": "assistant", "content": rejected}]}


def write_pairs(path: Path, count: int, held_out: bool = False) -> Path:
    draw = random.Random(held_out)
    pairs = [make_pair(draw, PEOPLE[held_out::2], ITEMS[held_out::2]) for _ in range(count)]
    path.write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    return path


def lockstep(options: argparse.Namespace, command: str, pairs: Path, *flags: object) -> list[str]:
    words = [options.lockstep, command, "--model", MODEL, "--tuner_type", "full", "--rlhf_type", "dpo", "--dataset",
             pairs, "--device", "cpu", "--bf16", options.bf16, "--index_cache", "none", "--learning_rate", RATE,
             "--lr_scheduler_type", "constant", "--per_device_train_batch_size", options.batch,
             "--gradient_accumulation_steps", 1, "--grad_checkpoint", False, "--logging_steps", 1, "--save_strategy",
             "no", "--num_train_epochs", 1, "--report_to", "none", "--output_dir", pairs.parent / "out", *flags]
    return list(map(str, words))


def learn(options: argparse.Namespace, folder: Path) -> None:
    """DPO's accuracy compares a model with its reference. SimPO's ranks by mean log-probability, and needs none."""
    held_out = write_pairs(folder / "held-out.jsonl", options.pairs, held_out=True)
    subprocess.run(lockstep(options, "train", write_pairs(folder / "pairs.jsonl", options.pairs)), check=True)

    def accuracy(*flags: object) -> float:
        printed = subprocess.check_output(lockstep(options, "eval", held_out, *flags), stderr=subprocess.DEVNULL)
        return float(json.loads(printed)["rewards/accuracies"])

    trained = ["--model", folder / "out"]
    before, after = accuracy("--rlhf_type", "simpo"), accuracy("--rlhf_type", "simpo", *trained)
    print(f"Held out, the chosen answer is likelier per token in {before:.1%} of pairs before, and {after:.1%} after.")
    print(f"It has the higher reward in {accuracy(*trained, '--ref_model', MODEL):.1%}.")


def time_ours(options: argparse.Namespace, pairs: Path) -> tuple[float, int]:
    """From launch to the end of the last step, so loading the weights and the data count too."""
    command = lockstep(options, "train", pairs, "--overwrite_output_dir", True)
    steps = -(-options.pairs // options.batch)
    started, seconds = time.perf_counter(), 0.0
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or ():
            if line.startswith(f"step {steps}/"):
                seconds = time.perf_counter() - started
    if process.returncode:
        sys.exit("lockstep failed")
    lines = (pairs.parent / "out/metrics.jsonl").read_text().splitlines()
    return seconds, sum(json.loads(line)["tokens"] for line in lines)


def score_answers_only(model: Any) -> None:
    """Without a GPU, trl's fused head scores every position, and slowly. This plain one scores only the answers."""
    import torch

    def forward(input_ids: Any, attention_mask: Any, labels: Any, **_: Any) -> SimpleNamespace:
        hidden = model.model(input_ids, attention_mask, use_cache=False).last_hidden_state[:, :-1]
        scored = labels[:, 1:] != -100
        logits = model.lm_head(hidden[scored]).float()
        losses = torch.nn.functional.cross_entropy(logits, labels[:, 1:][scored], reduction="none")
        log_probs = torch.zeros(scored.shape).masked_scatter(scored, -losses)
        return SimpleNamespace(log_probs=log_probs, entropy=log_probs, mean_logits=log_probs, is_top1=scored)

    model.forward = forward


def time_theirs(options: argparse.Namespace, pairs: Path, micro_batch: int) -> tuple[float, int]:
    """Only train() counts. Nothing is recomputed, and AdamW is fused."""
    import torch
    from datasets import Dataset, disable_progress_bars
    from transformers import AutoModelForCausalLM, PrinterCallback
    from transformers.utils.logging import disable_progress_bar
    from trl import DPOConfig, DPOTrainer

    disable_progress_bar()
    disable_progress_bars()
    config = DPOConfig(
        str(pairs.parent / "trl"), use_cpu=True, bf16=options.bf16, activation_checkpointing=False, num_train_epochs=1,
        per_device_train_batch_size=micro_batch, gradient_accumulation_steps=options.batch // micro_batch,
        learning_rate=RATE, lr_scheduler_type="constant", optim="adamw_torch_fused", save_strategy="no",
        report_to="none", disable_tqdm=True)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    reference = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16 if options.bf16 else torch.float32)
    dataset = Dataset.from_list([json.loads(line) for line in pairs.read_text().splitlines()])
    trainer = DPOTrainer(model, reference, args=config, train_dataset=dataset)
    trainer.remove_callback(PrinterCallback)
    if not options.own_head:
        score_answers_only(model)
        score_answers_only(reference)
    started = time.perf_counter()
    trainer.train()
    return time.perf_counter() - started, int(trainer.state.log_history[-1]["num_tokens"])


def show(name: str, seconds: float, tokens: int) -> float:
    print(f"{name:<26} {seconds:7.1f} s for {tokens} tokens")
    return seconds


def speed(options: argparse.Namespace, folder: Path) -> None:
    """A machine's speed drifts, so ratios are taken within rounds. trl gets the best of its micro-batches."""
    pairs, ratios = write_pairs(folder / "pairs.jsonl", options.pairs), []
    for _ in range(options.rounds):
        ours = show("lockstep", *time_ours(options, pairs))
        theirs = [show(f"trl, micro-batches of {n}", *time_theirs(options, pairs, n)) for n in options.micro_batches]
        ratios.append(min(theirs) / ours)
    print(f"speed {statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=("learn", "speed"))
    parser.add_argument("--lockstep", default="build/lockstep")
    parser.add_argument("--bf16", action=argparse.BooleanOptionalAction, default=True, help="both trainers' default")
    parser.add_argument("--pairs", type=int, help="by default 64 to learn, and 16 for speed")
    parser.add_argument("--batch", type=int, default=8, help="pairs in a step")
    parser.add_argument("--micro-batches", type=int, nargs="+", default=[2, 8], help="trl's, in pairs")
    parser.add_argument("--own-head", action="store_true", help="leave trl's fused head in place")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    options.pairs = options.pairs or {"learn": 64, "speed": 16}[options.what]
    os.environ.update(OMP_NUM_THREADS=str(options.threads), HF_HUB_OFFLINE="1", HF_HUB_DISABLE_PROGRESS_BARS="1")
    with tempfile.TemporaryDirectory() as folder:
        {"learn": learn, "speed": speed}[options.what](options, Path(folder))


if __name__ == "__main__":
    main()
