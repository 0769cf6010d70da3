"""The PyTorch side: transformers with grouped experts, SDPA and fused AdamW, and FSDP2 for several ranks.

    peer.py probe                                        prints the device and its rates for large products
    peer.py FOLDER DEVICE TYPE MODE STEPS RANK RANKS     trains FOLDER/model on FOLDER/dump, logging as lockstep does

TYPE is fp32 or bf16. MODE is eager, or compiled for torch.compile on each layer and on the loss.

Its advantages: the batch is decoded before the clock starts, the head runs on labelled rows only, and in bf16 it keeps
weights, gradients and moments in that type, with no fp32 master.
"""

import ctypes.util
import json
import sys
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy
import torch
from PIL import Image
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, GradientCheckpointingLayer

TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def rate_of(matrix: Any, square: Callable[[Any], Any] = lambda m: m @ m) -> float:
    seconds = min(timeit.repeat(lambda: float(square(matrix)[0, 0]), number=1, repeat=6))
    return 2 * len(matrix) ** 3 / seconds


def square_by_openblas(matrix: Any) -> Any:
    """The system's, which lockstep uses. PyTorch and NumPy may both have MKL, which is slow on AMD's processors."""
    n, result, row_major, plain = len(matrix), numpy.empty_like(matrix), 101, 111
    ctypes.CDLL("libopenblas.so.0").cblas_sgemm(row_major, plain, plain, n, n, n, ctypes.c_float(1), matrix.ctypes, n,
                                                matrix.ctypes, n, ctypes.c_float(0), result.ctypes, n)
    return result


def probe() -> dict[str, Any]:
    if torch.cuda.is_available():
        rates = {"bf16": rate_of(torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16))}
    else:
        a = torch.randn(3072, 3072)
        rates = {"fp32": max(rate_of(a), rate_of(a.numpy()))}
        if ctypes.util.find_library("openblas"):
            rates["fp32"] = max(rates["fp32"], rate_of(a.numpy(), square_by_openblas))
        if torch.cpu._is_avx512_bf16_supported():  # without those instructions, PyTorch's bf16 is no setting to compare with
            rates["bf16"] = rate_of(a.bfloat16())
    return {"device": "cuda" if torch.cuda.is_available() else "cpu", "rates": rates, "torch": torch.__version__}


def read_batch(dump: Path, smolvlm: bool, rank: int, ranks: int) -> dict[str, torch.Tensor]:
    samples = list(enumerate(map(json.loads, (dump / "samples.jsonl").read_text().splitlines())))[rank::ranks]
    labels = torch.tensor([sample["labels"] for _, sample in samples])
    first = int((labels[0] != -100).nonzero()[0]) - 1  # the loss shifts by one
    batch = {"input_ids": torch.tensor([sample["input_ids"] for _, sample in samples]), "labels": labels[:, first:]}
    if samples[0][1].get("tiles"):
        pixels = torch.from_numpy(numpy.concatenate([Image.open(dump / f"{k}.ppm") for k, _ in samples])) / 255
        mean, std = (0.5, 0.5) if smolvlm else ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
        pixels = (pixels - torch.tensor(mean)) / torch.tensor(std)
        tiles = pixels.unflatten(0, (-1, pixels.shape[1])).permute(0, 3, 1, 2).contiguous()
        batch["pixel_values"] = tiles.unflatten(0, (len(samples), -1)) if smolvlm else tiles
    return batch


def layers_of(model: Any) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def shard(model: Any, folder: Path, device: str, rank: int, ranks: int) -> None:
    from torch.distributed.fsdp import fully_shard

    backend = "nccl" if device == "cuda" else "gloo"
    torch.distributed.init_process_group(backend, f"file://{folder}/out/store", rank=rank, world_size=ranks)
    mesh = torch.distributed.init_device_mesh(device, (ranks,))
    for module in (*layers_of(model), model):
        fully_shard(module, mesh=mesh)


def load_model(folder: Path, dtype: torch.dtype, compiled: bool) -> Any:
    config = json.loads((folder / "config.json").read_text())
    kind: Any = AutoModelForImageTextToText if "vision_config" in config else AutoModelForCausalLM
    model = kind.from_pretrained(folder, dtype=dtype, attn_implementation="sdpa")
    if "_moe" in model.config.get_text_config().model_type:
        model.model.language_model.set_experts_implementation("grouped_mm")
    if compiled:
        for layer in layers_of(model):
            layer.compile()
        model.loss_function = torch.compile(model.loss_function)
    return model.train()


def train(folder: Path, device: str, dtype: str, mode: str, steps: int, rank: int, ranks: int) -> None:
    gpu = device == "cuda"
    if gpu:
        torch.cuda.set_device(rank)
    model = load_model(folder / "model", TYPES[dtype], mode == "compiled").to(device)
    if ranks > 1:
        shard(model, folder, device, rank, ranks)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, weight_decay=0.01, fused=True)
    batch = read_batch(folder / "dump", model.config.model_type == "idefics3", rank, ranks)
    batch = {name: t.to(device, model.dtype if t.is_floating_point() else t.dtype) for name, t in batch.items()}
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
        train(Path(sys.argv[1]), sys.argv[2], sys.argv[3], sys.argv[4], *map(int, sys.argv[5:]))
