"""Measures indexing, a cached start, packing, and decoding against Pillow. Times are CPU seconds on one
thread. MODEL is a folder with a tokenizer and a config.json, and PICTURES one with JPEG files.

make all build/bench/tiling && python bench/data.py MODEL PICTURES
"""

import argparse
import json
import math
import os
import random
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import PIL
from PIL import Image

WORDS = "what which is there the a of in left right lung heart image shown visible abnormal mass yes no 12 7"


def cost(command: list[str]) -> tuple[float, float]:
    """CPU seconds and peak MB of a command."""
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"failed: {' '.join(command)}")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6


def write_records(path: Path, count: int, image_of: Callable[[int], object], words: Callable[[], int]) -> None:
    rng, choices = random.Random(0), WORDS.split()
    with path.open("w") as file:
        for number in range(count):
            question, answer = (" ".join(rng.choices(choices, k=words())) for _ in range(2))
            turns = [{"from": "human", "value": question + "?"}, {"from": "gpt", "value": answer + "."}]
            print(json.dumps({"id": number, "image": image_of(number), "conversations": turns}, default=str), file=file)


def bench_index(command: list[str], records: Path, pictures: list[Path], largest: int) -> None:
    rng = random.Random(1)
    copies = [Path(shutil.copy(picture, records.parent)) for picture in pictures]

    def own_file(number: int) -> Path:
        link = records.with_name(f"{number // 1000}") / f"{number}.jpg"
        link.parent.mkdir(exist_ok=True)
        link.hardlink_to(copies[number % len(copies)])
        return link

    workloads: list[tuple[str, int, Callable[[int], object]]] = [
        ("text", largest // 10, lambda _: None),
        ("text", largest, lambda _: None),
        (f"{len(copies)} pictures in turn", largest, lambda number: copies[number % len(copies)]),
        ("a picture file each", largest, own_file),
    ]
    for kind, count, image_of in workloads:
        write_records(records, count, image_of, lambda: rng.randint(3, 25))
        cached = [*command, "--index_cache", tempfile.mkdtemp(dir=records.parent)]
        (cold, peak), (warm, _) = cost(cached), cost(cached)
        print(f"{count} records, {kind}: {cold:.1f} s, {count / cold:.0f}/s, {peak:.0f} MB; cached {warm:.2f} s")


def bench_packing(command: list[str], records: Path, pictures: list[Path]) -> None:
    """Turns of log-normal length; every second record has a picture."""
    rng = random.Random(1)
    write_records(
        records, 20000, lambda n: rng.choice(pictures) if n % 2 else None, lambda: 1 + int(rng.lognormvariate(5, 1))
    )
    for tokens, ranks, packs in (8192, 8, 1), (8192, 8, 2), (8192, 8, 4), (8192, 64, 4), (32768, 8, 4):
        flags = f"--max_length {tokens} --num_images_expected 128 --world_size {ranks} --index_cache none"
        printed = subprocess.check_output([*command, *flags.split(), "--global_batch_size", str(ranks * packs)])
        print(f"{ranks} ranks, {packs} packs each:")
        print("\n".join(line for line in printed.decode().splitlines() if line.startswith(("packs", "balance"))))


def cut(grid: Image.Image, side: int) -> list[Image.Image]:
    corners = [(x, y) for y in range(0, grid.height, side) for x in range(0, grid.width, side)]
    return [grid.crop((x, y, x + side, y + side)) for x, y in corners]


def tiles_by_aspect(image: Image.Image, side: int = 448) -> list[Image.Image]:
    width, height = image.size
    least, columns, rows = float("inf"), 1, 1
    for c, r in ((c, n // c) for n in range(1, 13) for c in range(1, n + 1) if n % c == 0):
        distance = abs(width / height - c / r)
        if distance < least or (distance == least and 2 * width * height > side * side * c * r):
            least, columns, rows = distance, c, r
    tiles = cut(image.resize((columns * side, rows * side)), side)
    return [*tiles, image.resize((side, side))] if len(tiles) > 1 else tiles


def tiles_by_edge(image: Image.Image, side: int = 512, edge: int = 2048) -> list[Image.Image]:
    for multiple in 2, side:
        aspect = image.width / image.height
        short = math.ceil(int(edge / aspect if aspect >= 1 else edge * aspect) / multiple) * multiple
        image = image.resize((edge, short) if aspect >= 1 else (short, edge), Image.Resampling.LANCZOS)
    return [*cut(image, side), image.resize((side, side), Image.Resampling.LANCZOS)]


def bench_tiling(program: Path, pictures: list[Path]) -> None:
    tilings: dict[str, Callable[[Image.Image], list[Image.Image]]] = {"aspect": tiles_by_aspect, "edge": tiles_by_edge}
    for name, with_pillow in tilings.items():
        tiles, seconds = subprocess.check_output([program, name, *pictures]).split()
        start = time.process_time()
        assert sum(len(with_pillow(Image.open(path).convert("RGB"))) for path in pictures) == int(tiles)
        ours, theirs = float(seconds), time.process_time() - start
        print(f"by {name}, {int(tiles)} tiles: {ours:.2f} s; Pillow {PIL.__version__}: {theirs:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("pictures", type=Path)
    parser.add_argument("--records", type=int, default=1_000_000)
    parser.add_argument("--build", type=Path, default=Path("build"))
    given = parser.parse_args()
    program, pictures = str(given.build / "lockstep"), sorted(given.pictures.resolve().iterdir())
    with tempfile.TemporaryDirectory() as scratch:
        records = Path(scratch) / "records.jsonl"
        command = [program, "data", "--model_name_or_path", given.model, "--dataset", str(records)]
        command += ["--use_packed_ds", "--dynamic_image_size", "--use_thumbnail", "--dataloader_num_workers", "1"]
        bench_packing(command, records, pictures)
        bench_index(command, records, pictures, given.records)
    bench_tiling(given.build / "bench/tiling", pictures)


if __name__ == "__main__":
    main()
