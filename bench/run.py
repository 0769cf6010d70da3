"""Times lockstep and PyTorch in turn, on the same weights and the same samples, so their losses must agree too."""

import argparse
import json
import math
import os
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median

from job import PEER, Job, Result, RunFailed
from workloads import CPU_WORKLOADS, DELTANET, GPU_WORKLOADS, LONG, SMALL

WORKLOADS = CPU_WORKLOADS | GPU_WORKLOADS
SHARES = {"dense": "linear.*", "experts": "grouped .*", "attention": "attention.*|delta_rule.*",
          "AdamW": "adamw|sum_squares", "slots": "sum|take_parts|copy|fill", "collectives": "gather|reduce|share|dispatch|combine"}


@dataclass
class Contest:
    """A job's results, one a round."""

    job: Job
    modes: list[str]  # in which the peer runs; after a round, the fastest comes first
    ours: list[Result] = field(default_factory=list)
    theirs: dict[str, list[Result]] = field(default_factory=dict)

    def run_round(self) -> None:
        """A mode of the peer that is clearly slower than another does not go on to the next round."""
        steps = self.job.options.steps
        self.ours.append(self.job.ours(steps))
        for mode in self.modes:
            try:
                result = self.job.theirs(steps, mode)
            except RunFailed as failure:
                if mode == "eager":
                    raise
                print(f"  torch.compile failed in {self.job}, and is left out", failure, sep="\n", file=sys.stderr)
            else:
                self.check_loss(result)
                self.theirs.setdefault(mode, []).append(result)
        seconds = {mode: median(r.step_seconds for r in self.theirs[mode]) for mode in self.modes
                   if len(self.theirs.get(mode, [])) == len(self.ours)}
        self.modes = [mode for mode in sorted(seconds, key=seconds.__getitem__)
                      if seconds[mode] < 1.3 * min(seconds.values())]

    def check_loss(self, theirs: Result) -> None:
        ours, tolerance = self.ours[-1], 1e-4 if self.job.dtype == "fp32" else 2e-2
        if not math.isclose(ours.first_loss, theirs.first_loss, rel_tol=tolerance):
            raise RunFailed(f"in {self.job}, step 1 has the loss {ours.first_loss} in lockstep and {theirs.first_loss} "
                            "in PyTorch, so they did different work")


def show(name: str, job: Job, results: list[Result]) -> None:
    w, step, rates = job.workload, median(r.step_seconds for r in results), job.options.rates
    rate = rates.get(job.dtype, rates.get("fp32")) * (job.ranks if job.options.device == "cuda" else 1)
    print(f"{name:<34} {w.samples * w.tokens / step:9.0f} {step:8.3f} {w.flops() / step / rate:8.0%} "
          f"{median(r.peak_mib for r in results):9.0f} {median(r.start_seconds for r in results):8.2f} "
          f"{results[0].first_loss:8.4f} {results[0].last_loss:8.4f}")


def show_ratio(name: str, ours: list[Result], others: list[Result]) -> None:
    ratios = [b.step_seconds / a.step_seconds for a, b in zip(ours, others)]
    print(f"  {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) times the speed of {name}")


def show_profile(results: list[Result]) -> None:
    shares = {name: median(sum(share for line, share in r.profile.items() if re.fullmatch(lines, line))
                           for r in results) for name, lines in SHARES.items()}
    if any(shares.values()):
        shares["the rest"] = 100 - sum(shares.values())
        print("  " + ", ".join(f"{name} {share:.0f}%" for name, share in shares.items() if share >= 0.5))


def usual_type(options: argparse.Namespace) -> str:
    return "bf16" if "bf16" in options.rates else "fp32"


def contests_of(job: Job) -> list[Contest]:
    """The type that suits the device, beside the peer. The small workload also has other types, and two ranks."""
    options, is_small = job.options, job.workload is SMALL and job.options.device == "cpu"
    every_type = ["fp32", "bf16", "widened"] if "bf16" in options.rates else ["fp32", "bf16"]
    types = every_type if is_small else [usual_type(options)]
    contests = []
    for dtype in options.types or types:
        for ranks in options.ranks or ([1, 2] if is_small and dtype != "widened" else [1]):
            compiles = not options.eager and ranks == 1 and not job.workload.delta_heads  # that would take minutes
            modes = ["eager", "compiled"] if compiles else ["eager"]
            contests.append(Contest(replace(job, dtype=dtype, ranks=ranks), modes if dtype in options.rates else []))
    return contests


def compare(contests: list[Contest], rounds: int) -> None:
    """A machine's speed drifts, so each round runs everything once, and ratios are taken within rounds."""
    for _ in range(rounds):
        for contest in contests:
            contest.run_round()
    ours = {str(contest.job): contest.ours for contest in contests}
    for contest in contests:
        job = contest.job
        for mode, results in contest.theirs.items():
            show(f"PyTorch {mode}, {job}", job, results)
        show(f"lockstep, {job}", job, contest.ours)
        if job.dtype == "bf16" and job.options.device == "cpu" and not contest.ours[0].bf16_instructions:
            print("  without bf16 instructions")
        for mode in contest.modes[:1]:
            show_ratio(f"PyTorch {mode}", contest.ours, contest.theirs[mode])
        base = job.dtype if job.ranks > 1 else "fp32"
        if base in ours and base != str(job):
            show_ratio(f"lockstep in {base} on 1 rank", contest.ours, ours[base])
        show_profile(contest.ours)


def scaling(options: argparse.Namespace, folder: Path) -> None:
    dtype = options.types[0] if options.types else usual_type(options)
    variants = {f"small, in {dtype}": SMALL, "ten times the tokens": replace(SMALL, samples=40),
                "ten times the experts": replace(SMALL, experts=320)}
    variants |= {f"one sample of {n} tokens": replace(LONG, tokens=n, labels=n // 2) for n in (8192, 16384, 32768)}
    variants |= {f"DeltaNet, {n} tokens": replace(DELTANET, tokens=n, labels=n // 2) for n in (10240, 20480, 40960)}
    for name, workload in variants.items():
        show(name, job := Job(options, workload, folder, dtype).prepare(), [job.ours(3)])
    for ranks in (1, 4) if options.device == "cpu" else ():
        job = Job(options, SMALL, folder, dtype, ranks).prepare()
        show(f"small, recomputed, {ranks} rank(s)", job, [job.ours(3, recompute=True)])


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"of {', '.join(WORKLOADS)}, scaling; default: by device. "
                        "Give them before the options.")
    parser.add_argument("--lockstep", default="build/lockstep")
    parser.add_argument("--ranks", type=int, nargs="+", choices=(1, 2, 4), help="default: 1, and for small also 2")
    parser.add_argument("--types", nargs="+", choices=("fp32", "bf16", "widened"),
                        help="on the CPU; widened is bf16 without the processor's instructions for it")
    parser.add_argument("--eager", action="store_true", help="do not try torch.compile")
    parser.add_argument("--threads", type=int, default=2, help="over all ranks")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    for flag, least in {"steps": 2, "rounds": 1, "threads": max(options.ranks or [1])}.items():
        if vars(options)[flag] < least:
            parser.error(f"--{flag} must be at least {least}")
    if not shutil.which(options.lockstep):
        parser.error(f"--lockstep {options.lockstep} is not a program; run make first")
    if unknown := set(options.workloads) - {*WORKLOADS, "scaling"}:
        parser.error(f"no workload is called {unknown.pop()}; see --help")
    for name in options.workloads:
        if name in WORKLOADS and WORKLOADS[name].samples < max(options.ranks or [1]):
            parser.error(f"{name} has {WORKLOADS[name].samples} samples a step, so it takes no more ranks than that")
    threads = {"OMP_NUM_THREADS": str(options.threads)}
    vars(options).update(json.loads(subprocess.check_output([*PEER, "probe"], env=os.environ | threads)))
    if options.device == "cuda" and options.types not in (None, ["bf16"]):
        parser.error("--types is for the CPU; a GPU runs bf16")
    return options


def main() -> None:
    options = read_options()
    rates = " and ".join(f"{rate / 1e9:.0f} GFLOP/s in {dtype}" for dtype, rate in options.rates.items())
    print(f"{options.device}, torch {options.torch}; large products run at {rates}")
    if "bf16" not in options.rates:
        print("This processor has no bf16 instructions, so PyTorch runs only in fp32.")
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.workloads or (GPU_WORKLOADS if options.device == "cuda" else [*CPU_WORKLOADS, "scaling"]):
            print(f"\n{name:<34}  tokens/s   step s  of rate  peak MiB  start s    first and last loss")
            if name == "scaling":
                scaling(options, Path(scratch, "job"))
                continue
            job = Job(options, w := WORKLOADS[name], Path(scratch, "job")).prepare()
            print(f"  {w.samples} x {w.tokens} tokens ({w.labels} labelled, {w.tiles} tiles), {w.flops():.3g} FLOP")
            compare(contests_of(job), options.rounds)


if __name__ == "__main__":
    try:
        main()
    except RunFailed as failure:
        sys.exit(str(failure))
