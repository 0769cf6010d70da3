"""The shapes that are timed, and the model folder and dataset of each."""

import json
import random
import string
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from PIL import Image

PATCH = 14
SPECIAL = ["<IMG_CONTEXT>", "<img>", "</img>", "<|im_start|>", "<|im_end|>", "<|endoftext|>"]
WORDS = [first + second for first in string.ascii_uppercase for second in string.ascii_lowercase]  # a token each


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

    def flops(self) -> float:
        """A step's products, forward and backward, without recomputation or masked scores."""
        c, h, patches, queries = self.vision_width, self.width, (self.tile // PATCH) ** 2, self.heads * self.head_dim
        vision = self.vision_layers * (patches + 1) * (12 * c * c + 2 * (patches + 1) * c)
        tile = patches * 3 * PATCH**2 * c + vision + patches // 4 * (4 * c + h) * h
        outputs = 2 * queries + 2 * self.kv_heads * self.head_dim + self.experts + 3 * self.chosen * self.inner
        decoder = self.layers * self.tokens * (outputs * h + self.tokens * queries)
        return 6.0 * self.samples * (self.tiles * tile + decoder + self.labels * h * self.vocabulary)


SMALL = Workload()
LONG = Workload(samples=1, tiles=0, layers=2, width=128, heads=2, kv_heads=1, experts=8, chosen=2, vocabulary=1024)
REAL = Workload(tokens=4096, labels=2048, tiles=4, tile=448, vision_layers=24, vision_width=1024, width=2048, heads=32,
                kv_heads=4, head_dim=128, experts=128, chosen=8, inner=768, vocabulary=151936)
WORKLOADS = {
    "small": SMALL,
    "30b-4-layers": REAL,
    "30b-decoder": replace(REAL, tiles=0, labels=16, vision_layers=1, vocabulary=1024),  # those four layers alone
    "1b": replace(REAL, layers=28, width=1024, heads=16, kv_heads=8, experts=0, chosen=1, inner=3072),
}


def config_of(w: Workload) -> dict[str, Any]:
    text = {"model_type": "qwen3", "num_hidden_layers": w.layers, "hidden_size": w.width, "head_dim": w.head_dim,
            "num_attention_heads": w.heads, "num_key_value_heads": w.kv_heads, "intermediate_size": w.inner,
            "vocab_size": w.vocabulary, "max_position_embeddings": 40960, "rope_theta": 1e6, "rms_norm_eps": 1e-6}
    if w.experts:
        text |= {"model_type": "qwen3_moe", "num_experts": w.experts, "num_experts_per_tok": w.chosen,
                 "moe_intermediate_size": w.inner, "norm_topk_prob": True}
    vision = {"model_type": "internvl_vision", "num_hidden_layers": w.vision_layers, "hidden_size": w.vision_width,
              "num_attention_heads": w.vision_width // 64, "intermediate_size": 4 * w.vision_width,
              "attention_bias": True, "image_size": [w.tile] * 2, "patch_size": [PATCH] * 2, "layer_norm_eps": 1e-6}
    return {"model_type": "internvl", "text_config": text, "vision_config": vision, "tie_word_embeddings": False,
            "image_token_id": 256 + len(WORDS), "image_seq_length": (w.tile // PATCH // 2) ** 2}


def write_model_files(w: Workload, folder: Path) -> None:
    folder.mkdir()
    printable = [byte for byte in range(256) if 32 < byte < 127 or (byte > 160 and byte != 173)]
    vocabulary = [*map(chr, printable), *map(chr, range(256, 512 - len(printable))), *WORDS]  # as BPE spells bytes
    (folder / "config.json").write_text(json.dumps(config_of(w)))
    (folder / "vocab.json").write_text(json.dumps({token: i for i, token in enumerate(vocabulary)}))
    (folder / "added_tokens.json").write_text(json.dumps({t: i for i, t in enumerate(SPECIAL, len(vocabulary))}))
    (folder / "merges.txt").write_text("".join(f"{first} {second}\n" for first, second in map(tuple, WORDS)))


def write_dataset(w: Workload, folder: Path) -> None:
    """One step's samples, so every step does the same work in any order. The constants are the template's tokens."""
    draw = random.Random(0)
    question = w.tokens - w.tiles * ((w.tile // PATCH // 2) ** 2 + 3) - w.labels - 30
    with open(folder / "records.jsonl", "w") as records:
        for sample in range(w.samples):
            pictures = [f"{sample}-{tile}.jpg" for tile in range(w.tiles)]
            for name in pictures:
                Image.frombytes("RGB", (32, 24), draw.randbytes(32 * 24 * 3)).resize((640, 480)).save(folder / name)
            turns = {"system": "", "human": "<image>\n" * w.tiles + "".join(draw.choices(WORDS, k=question)),
                     "gpt": "".join(draw.choices(WORDS, k=w.labels - 1))}
            conversation = [{"from": role, "value": text} for role, text in turns.items()]
            print(json.dumps({"image": pictures or None, "conversations": conversation}), file=records)
    (folder / "meta.json").write_text(json.dumps({"bench": {"root": str(folder), "annotation": "records.jsonl"}}))
