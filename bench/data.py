"""Times indexing, a cached start, the tokenizer, and decoding against Pillow. All times are CPU seconds on one thread.

make all build/bench/tiling && python bench/data.py TOKENIZER_FOLDER PICTURE_FOLDER
"""

import argparse
import json
import os
import random
import subprocess
import tempfile
import time
from pathlib import Path

import PIL
from PIL import Image

TILE = 448
WORDS = "what which is there the a of in left right lung heart image shown visible abnormal mass yes no 12 7".split()


def cost(command: list[str], stdin: Path = Path(os.devnull)) -> tuple[float, float]:
    """CPU seconds and peak MB of a command."""
    with stdin.open() as given:
        process = subprocess.Popen(command, stdin=given, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"failed: {' '.join(command)}")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6


def write_records(path: Path, count: int, pictures: list[Path]) -> None:
    rng = random.Random(0)
    with path.open("w") as file:
        for number in range(count):
            question, answer = (" ".join(rng.choices(WORDS, k=rng.randint(3, 25))) for _ in range(2))
            turns = [{"from": "human", "value": question + "?"}, {"from": "gpt", "value": answer + "."}]
            image = str(pictures[number % len(pictures)]) if pictures else None
            print(json.dumps({"id": number, "image": image, "conversations": turns}), file=file)


def bench_index(program: str, model: str, pictures: list[Path], largest: int, scratch: Path) -> None:
    records = scratch / "records.jsonl"
    command = [program, "data", "--model_name_or_path", model, "--dataset", str(records), "--use_packed_ds", "True"]
    command += ["--dynamic_image_size", "True", "--use_thumbnail", "True", "--dataloader_num_workers", "1"]
    tenth = largest // 10
    links = [scratch / f"{number}.jpg" for number in range(tenth)]
    for number, link in enumerate(links):
        link.symlink_to(pictures[number % len(pictures)])
    for count, named in (tenth, []), (largest, []), (largest, pictures), (tenth, links):
        write_records(records, count, named)
        cached = [*command, "--index_cache", tempfile.mkdtemp(dir=scratch)]
        (cold, peak), (warm, _) = cost(cached), cost(cached)
        print(f"{count} records, {len(named)} files: {cold:.1f} s, {count / cold:.0f}/s, {peak:.0f} MB")
        print(f"    from the cache: {warm:.2f} s")


def bench_tokenizer(program: str, model: str, scratch: Path) -> None:
    rng = random.Random(0)
    for size in 0, 1 << 20, 10 << 20:
        (scratch / "text").write_text(json.dumps({"text": "".join(rng.choices("etaoinshr", k=size))}))
        seconds, _ = cost([program, "tokenize", "--model_name_or_path", model], scratch / "text")
        print(f"tokenizing {size} letters with no space: {seconds:.2f} s")


def pillow_tiles(path: Path) -> list[Image.Image]:
    image = Image.open(path).convert("RGB")
    width, height = image.size
    least, columns, rows = float("inf"), 1, 1
    for c, r in ((c, n // c) for n in range(1, 13) for c in range(1, n + 1) if n % c == 0):
        distance = abs(width / height - c / r)
        if distance < least or (distance == least and 2 * width * height > TILE * TILE * c * r):
            least, columns, rows = distance, c, r
    grid = image.resize((columns * TILE, rows * TILE))
    corners = [(x * TILE, y * TILE) for y in range(rows) for x in range(columns)]
    tiles = [grid.crop((x, y, x + TILE, y + TILE)) for x, y in corners]
    return [*tiles, image.resize((TILE, TILE))] if len(tiles) > 1 else tiles


def bench_tiling(program: Path, pictures: list[Path]) -> None:
    tiles, seconds = subprocess.check_output([program, *pictures]).split()
    start = time.process_time()
    assert sum(len(pillow_tiles(path)) for path in pictures) == int(tiles)
    ours, theirs = float(seconds), time.process_time() - start
    print(f"{len(pictures)} pictures, {int(tiles)} tiles: {ours:.2f} s; Pillow {PIL.__version__}: {theirs:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tokenizer")
    parser.add_argument("pictures", type=Path)
    parser.add_argument("--records", type=int, default=1_000_000)
    parser.add_argument("--build", type=Path, default=Path("build"))
    given = parser.parse_args()
    program, pictures = str(given.build / "lockstep"), sorted(given.pictures.resolve().iterdir())
    with tempfile.TemporaryDirectory() as scratch:
        bench_index(program, given.tokenizer, pictures, given.records, Path(scratch))
        bench_tokenizer(program, given.tokenizer, Path(scratch))
    bench_tiling(given.build / "bench/tiling", pictures)


if __name__ == "__main__":
    main()
