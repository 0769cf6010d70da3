"""Times `lockstep tokenize` beside the tokenizers library, in CPU seconds on one thread, and checks that their ids agree.
MODEL is a folder with a tokenizer.json. lockstep's time includes reading and writing JSON, and the library's does not.

python bench/tokenizer.py MODEL
"""

import argparse
import json
import os
import random
import resource
import subprocess
import time
from pathlib import Path

os.environ["TOKENIZERS_PARALLELISM"] = "false"

from tokenizers import Tokenizer


def workloads() -> dict[str, list[str]]:
    """The text is that of this project's manual."""
    pages = sorted((Path(__file__).resolve().parents[1] / "docs").glob("*.md"))
    paragraphs = [paragraph for page in pages for paragraph in page.read_text().split("\n\n")]
    rng = random.Random(0)
    words = " ".join(rng.choices(" ".join(paragraphs).split(), k=2 << 20))
    letters = "".join(rng.choices("etaoinshr", k=10 << 20))
    return {
        "40,000 paragraphs": rng.choices(paragraphs, k=40_000),
        "10 MiB of words on one line": [words[: 10 << 20]],
        "1 MiB of letters with no space": [letters[: 1 << 20]],
        "10 MiB of letters with no space": [letters],
    }


def with_lockstep(command: list[str], texts: list[str]) -> tuple[float, list[list[int]]]:
    lines = "".join(json.dumps({"text": text}) + "\n" for text in texts)
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    printed = subprocess.check_output(command, input=lines, text=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return seconds, [json.loads(line) for line in printed.splitlines()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--lockstep", default="build/lockstep")
    given = parser.parse_args()
    command = [given.lockstep, "tokenize", "--model_name_or_path", given.model]
    loading, start = with_lockstep(command, [])[0], time.process_time()
    library = Tokenizer.from_file(f"{given.model}/tokenizer.json")
    print(f"loading: {loading:.2f} s; the library: {time.process_time() - start:.2f} s")
    for name, texts in workloads().items():
        (seconds, ours), start = with_lockstep(command, texts), time.process_time()
        theirs = [encoding.ids for encoding in library.encode_batch_fast(texts, add_special_tokens=False)]
        print(f"{name}: {seconds - loading:.2f} s; the library: {time.process_time() - start:.2f} s")
        assert ours == theirs, "the ids differ"


if __name__ == "__main__":
    main()
