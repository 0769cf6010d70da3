"""The PyTorch side: transformers with grouped experts, SDPA and fused AdamW, and FSDP2 for several ranks.

    peer.py probe                            prints the device and its large-matrix rate
    peer.py FOLDER DEVICE STEPS RANK RANKS   trains FOLDER/model on FOLDER/dump, logging as lockstep does

Its advantages: the batch is decoded before the clock starts, the head runs on labelled rows only, and on a GPU it keeps
weights and moments in bf16, with no fp32 master.
"""

import json
import sys
import time
import timeit
from pathlib import Path
from typing import Any

import numpy
import torch
from PIL import Image
from transformers import InternVLForConditionalGeneration


def probe() -> dict[str, Any]:
    if torch.cuda.is_available():
        a = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
        seconds = min(timeit.repeat(lambda: (a @ a)[0, 0].item(), number=1, repeat=20))
    else:
        a = torch.randn(3072, 3072)
        seconds = min(min(timeit.repeat("m @ m", number=1, repeat=6, globals={"m": m})) for m in (a, a.numpy()))
    return {"device": a.device.type, "flops": 2 * len(a) ** 3 / seconds, "torch": torch.__version__}


def read_batch(dump: Path, rank: int, ranks: int) -> dict[str, torch.Tensor]:
    samples = list(enumerate(map(json.loads, (dump / "samples.jsonl").read_text().splitlines())))[rank::ranks]
    labels = torch.tensor([sample["labels"] for _, sample in samples])
    first = int((labels[0] != -100).nonzero()[0]) - 1  # the loss shifts by one
    batch = {"input_ids": torch.tensor([sample["input_ids"] for _, sample in samples]), "labels": labels[:, first:]}
    if samples[0][1]["tiles"]:
        pixels = torch.from_numpy(numpy.concatenate([Image.open(dump / f"{k}.ppm") for k, _ in samples])) / 255
        pixels = (pixels - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
        batch["pixel_values"] = pixels.unflatten(0, (-1, pixels.shape[1])).permute(0, 3, 1, 2).contiguous()
    return batch


def shard(model: Any, folder: Path, device: str, rank: int, ranks: int) -> None:
    from torch.distributed.fsdp import fully_shard

    backend = "nccl" if device == "cuda" else "gloo"
    torch.distributed.init_process_group(backend, f"file://{folder}/out/store", rank=rank, world_size=ranks)
    mesh = torch.distributed.init_device_mesh(device, (ranks,))
    for module in (*model.model.vision_tower.encoder.layer, *model.model.language_model.layers, model):
        fully_shard(module, mesh=mesh)


def train(folder: Path, device: str, steps: int, rank: int, ranks: int) -> None:
    gpu = device == "cuda"
    if gpu:
        torch.cuda.set_device(rank)
    model: Any = InternVLForConditionalGeneration.from_pretrained(
        folder / "model", dtype=torch.bfloat16 if gpu else torch.float32, attn_implementation="sdpa")
    model.to(device).train()
    if model.config.text_config.model_type == "qwen3_moe":
        model.model.language_model.set_experts_implementation("grouped_mm")
    if ranks > 1:
        shard(model, folder, device, rank, ranks)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, weight_decay=0.01, fused=True)
    batch = {name: tensor.to(device) for name, tensor in read_batch(folder / "dump", rank, ranks).items()}
    for _ in range(steps):
        started = time.perf_counter()
        loss = model(**batch, logits_to_keep=batch["labels"].shape[1], use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        if ranks > 1:
            torch.distributed.all_reduce(loss := loss.detach() / ranks)
        line = {"loss": loss.item(), "step_seconds": time.perf_counter() - started,
                "tokens": batch["input_ids"].numel() * ranks, "memory_bytes": gpu and torch.cuda.max_memory_allocated()}
        if rank == 0:
            with open(folder / "out/metrics.jsonl", "a") as metrics:
                print(json.dumps(line), file=metrics)
    if ranks > 1:
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    if sys.argv[1] == "probe":
        print(json.dumps(probe()))
    else:
        train(Path(sys.argv[1]), sys.argv[2], *map(int, sys.argv[3:]))
