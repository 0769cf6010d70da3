"""The shapes that are timed, and the model folder and dataset of each."""

import json
import random
import string
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from PIL import Image

PERIOD = 4  # of Qwen3.5's layers, of which the last has attention
SPECIAL = ["<IMG_CONTEXT>", "<img>", "</img>", "<|im_start|>", "<|im_end|>", "<|endoftext|>",
           "<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<think>", "</think>"]
WORDS = [first + second for first in string.ascii_uppercase for second in string.ascii_lowercase]  # a token each
ENGLISH = [" the", " of", " and", " to", " in", " is", " that", " for", " it", " as"]  # likewise, to a released model


@dataclass(frozen=True)
class Workload:
    samples: int = 4  # a step, over all ranks; the next three are of one sample
    tokens: int = 512
    labels: int = 256
    tiles: int = 2
    tile: int = 224
    vision_layers: int = 4
    vision_width: int = 256
    layers: int = 4
    width: int = 512
    heads: int = 8
    kv_heads: int = 2
    head_dim: int = 64
    experts: int = 32  # 0: dense
    chosen: int = 4
    inner: int = 192
    vocabulary: int = 16384
    delta_heads: int = 0  # if not 0, the model is Qwen3.5, on text alone, with so many value heads of 128 in DeltaNet
    released: str = ""  # the hub's name for a model of these sizes, which then needs no random weights
    patch: int = 14
    shuffle: int = 2  # so many patches each way make one token

    @property
    def tile_tokens(self) -> int:
        return (self.tile // self.patch // self.shuffle) ** 2

    @property
    def template(self) -> list[object]:
        if self.released:
            return ["--template", "smolvlm", "--do_image_splitting", False] if self.tiles else ["--template", "chatml"]
        if self.delta_heads:
            return ["--template", "qwen3_5"]
        return ["--conv_style", "internvl2_5", "--force_image_size", self.tile]

    def flops(self) -> float:
        """A step's products, forward and backward, without recomputation or masked scores."""
        c, h, queries = self.vision_width, self.width, self.heads * self.head_dim
        patches = (self.tile // self.patch) ** 2
        rows = patches if self.released else patches + 1  # InternVL has a class token, and two layers in its projector
        vision = self.vision_layers * rows * (12 * c * c + 2 * rows * c)
        projector = self.tile_tokens * (self.shuffle**2 * c + (0 if self.released else h)) * h
        tile = patches * 3 * self.patch**2 * c + vision + projector
        hybrid = self.delta_heads > 0  # then attention has a gate, and there is a shared expert
        attention = ((2 + hybrid) * queries + 2 * self.kv_heads * self.head_dim) * h + self.tokens * queries
        deltanet = self.delta_heads * ((4 * 128 + 2) * h + 3 * 128**2)
        feed_forward = (self.experts + 3 * (self.chosen + hybrid) * self.inner) * h
        full = self.layers // PERIOD if hybrid else self.layers
        decoder = self.tokens * (full * attention + (self.layers - full) * deltanet + self.layers * feed_forward)
        return 6.0 * self.samples * (self.tiles * tile + decoder + self.labels * h * self.vocabulary)


SMALL = Workload()
LONG = Workload(samples=1, tiles=0, layers=2, width=128, heads=2, kv_heads=1, experts=8, chosen=2, vocabulary=1024)
REAL = Workload(tokens=4096, labels=2048, tiles=4, tile=448, vision_layers=24, vision_width=1024, width=2048, heads=32,
                kv_heads=4, head_dim=128, experts=128, chosen=8, inner=768, vocabulary=151936)
DELTANET = replace(LONG, layers=1, delta_heads=4, vision_layers=1)
SMOLLM2 = Workload(released="HuggingFaceTB/SmolLM2-135M-Instruct", samples=2, tiles=0, layers=30, width=576, heads=9,
                   kv_heads=3, experts=0, chosen=1, inner=1536, vocabulary=49152)
CPU_WORKLOADS = {
    "small": SMALL,
    "smollm2": SMOLLM2,
    "smolvlm": replace(SMOLLM2, released="HuggingFaceTB/SmolVLM-256M-Instruct", tokens=256, labels=128, tiles=1,
                       tile=512, patch=16, shuffle=4, vision_layers=12, vision_width=768, vocabulary=49280),
    "qwen3.5-small": replace(SMALL, tiles=0, vision_layers=1, heads=4, kv_heads=1, head_dim=256, delta_heads=8),
}
GPU_WORKLOADS = {
    "30b-4-layers": REAL,
    "30b-decoder": replace(REAL, tiles=0, labels=16, vision_layers=1, vocabulary=1024),  # those four layers alone
    "1b": replace(REAL, layers=28, width=1024, heads=16, kv_heads=8, experts=0, chosen=1, inner=3072),
    "qwen3.6-4-layers": replace(REAL, samples=2, tokens=8192, labels=4096, tiles=0, vision_layers=1, heads=16,
                                kv_heads=2, head_dim=256, delta_heads=32, experts=256, inner=512, vocabulary=248320),
}


def qwen3_5_config(w: Workload, text: dict[str, Any]) -> dict[str, Any]:
    text |= {"model_type": "qwen3_5_moe_text", "full_attention_interval": PERIOD,
             "linear_num_value_heads": w.delta_heads, "linear_num_key_heads": w.delta_heads // 2,
             "shared_expert_intermediate_size": w.inner}
    vision = {"depth": w.vision_layers, "hidden_size": 64, "num_heads": 1, "intermediate_size": 64,
              "num_position_embeddings": 4, "out_hidden_size": w.width}
    return {"model_type": "qwen3_5_moe", "text_config": text, "vision_config": vision, "tie_word_embeddings": False,
            "image_token_id": 256 + len(WORDS) + SPECIAL.index("<|image_pad|>")}


def config_of(w: Workload) -> dict[str, Any]:
    text = {"model_type": "qwen3", "num_hidden_layers": w.layers, "hidden_size": w.width, "head_dim": w.head_dim,
            "num_attention_heads": w.heads, "num_key_value_heads": w.kv_heads, "intermediate_size": w.inner,
            "vocab_size": w.vocabulary, "max_position_embeddings": 40960, "rope_theta": 1e6, "rms_norm_eps": 1e-6}
    if w.experts:
        text |= {"model_type": "qwen3_moe", "num_experts": w.experts, "num_experts_per_tok": w.chosen,
                 "moe_intermediate_size": w.inner, "norm_topk_prob": True}
    if w.delta_heads:
        return qwen3_5_config(w, text)
    vision = {"model_type": "internvl_vision", "num_hidden_layers": w.vision_layers, "hidden_size": w.vision_width,
              "num_attention_heads": w.vision_width // 64, "intermediate_size": 4 * w.vision_width,
              "attention_bias": True, "image_size": [w.tile] * 2, "patch_size": [w.patch] * 2, "layer_norm_eps": 1e-6}
    return {"model_type": "internvl", "text_config": text, "vision_config": vision, "tie_word_embeddings": False,
            "image_token_id": 256 + len(WORDS), "image_seq_length": w.tile_tokens}


def write_model_files(w: Workload, folder: Path) -> None:
    folder.mkdir()
    printable = [byte for byte in range(256) if 32 < byte < 127 or (byte > 160 and byte != 173)]
    vocabulary = [*map(chr, printable), *map(chr, range(256, 512 - len(printable))), *WORDS]  # as BPE spells bytes
    tokenizer = {"model": {"type": "BPE", "vocab": {token: i for i, token in enumerate(vocabulary)},
                           "merges": list(map(list, WORDS))},
                 "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False},
                 "added_tokens": [{"id": i, "content": token} for i, token in enumerate(SPECIAL, len(vocabulary))]}
    (folder / "config.json").write_text(json.dumps(config_of(w)))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


def write_dataset(w: Workload, folder: Path) -> None:
    """One step's samples, so every step does the same work in any order. The constants are the template's tokens."""
    draw = random.Random(0)
    if w.released:
        words, around_question, around_answer = ENGLISH, 9, 2
    else:
        words, around_question, around_answer = WORDS, 25 if w.delta_heads else 30, 2 if w.delta_heads else 1
    question = w.tokens - w.tiles * (w.tile_tokens + 3) - w.labels - around_question
    answer = w.labels - around_answer
    with open(folder / "records.jsonl", "w") as records:
        for sample in range(w.samples):
            pictures = [f"{sample}-{tile}.jpg" for tile in range(w.tiles)]
            for name in pictures:
                Image.frombytes("RGB", (32, 24), draw.randbytes(32 * 24 * 3)).resize((640, 480)).save(folder / name)
            turns = {"system": "", "human": "<image>\n" * w.tiles + "".join(draw.choices(words, k=question)),
                     "gpt": "".join(draw.choices(words, k=answer))}
            conversation = [{"from": role, "value": text} for role, text in turns.items()]
            print(json.dumps({"image": pictures or None, "conversations": conversation}), file=records)
    (folder / "meta.json").write_text(json.dumps({"bench": {"root": str(folder), "annotation": "records.jsonl"}}))
