"""Times lockstep and PyTorch in turn, on the same weights and the same samples, so their losses must agree too."""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from workloads import LONG, SMALL, WORKLOADS, Workload, write_dataset, write_model_files

PEER = [sys.executable, str(Path(__file__).with_name("peer.py"))]
ONE_MACHINE = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1", "OMPI_MCA_pml": "ob1",
               "OMPI_MCA_btl": "self,vader", "OMPI_MCA_oob_tcp_if_include": "lo", "GLOO_SOCKET_IFNAME": "lo"}


@dataclass
class Result:
    step_seconds: float  # the median, without the first step
    start_seconds: float  # from launch to the end of step 1, less one step
    peak_mib: float  # of the largest rank: resident memory, or GPU memory
    loss: float  # of the last step


@dataclass
class Job:
    options: argparse.Namespace
    workload: Workload
    folder: Path
    ranks: int = 1

    def lockstep(self, command: str, *flags: object) -> list[object]:
        data = ["--meta_path", self.folder / "meta.json", "--conv_style", "internvl2_5", "--index_cache", "none",
                "--force_image_size", self.workload.tile, "--max_seq_length", self.workload.tokens]
        return [self.options.lockstep, command, "--model_name_or_path", self.folder / "model", *data, *flags]

    def prepare(self) -> "Job":
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir()
        write_dataset(self.workload, self.folder)
        write_model_files(self.workload, files := self.folder / "files")
        init = [self.options.lockstep, "init", "--model_name_or_path", files, "--output_dir", self.folder / "model"]
        for command in (init, self.lockstep("data", "--dump", self.folder / "dump")):
            subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)
        return self

    def measure(self, commands: list[list[object]]) -> Result:
        metrics, log = self.folder / "out/metrics.jsonl", self.folder / "log"
        shutil.rmtree(metrics.parent, ignore_errors=True)
        metrics.parent.mkdir()
        threads = {"OMP_NUM_THREADS": str(max(1, self.options.threads // self.ranks))}
        launched = time.perf_counter()
        with open(log, "w") as output:
            running = [subprocess.Popen(list(map(str, command)), env=ONE_MACHINE | os.environ | threads, stdout=output,
                                        stderr=output) for command in commands]
        while not (metrics.exists() and metrics.stat().st_size) and running[0].poll() is None:
            time.sleep(0.005)
        first_step_end = time.perf_counter() - launched
        ends = [os.wait4(process.pid, 0) for process in running if process.returncode is None]
        if len(ends) < len(running) or any(status for _, status, _ in ends):
            sys.exit(f"{log.read_text()}\n{commands[0][0]} failed; its output is above")
        lines = [json.loads(line) for line in metrics.read_text().splitlines()]
        assert all(line["tokens"] == self.workload.samples * self.workload.tokens for line in lines)
        step = statistics.median(line["step_seconds"] for line in lines[1:])
        resident = 1024 * max(usage.ru_maxrss for _, _, usage in ends)
        peak = lines[-1]["memory_bytes"] if self.options.device == "cuda" else resident
        return Result(step, first_step_end - step, peak / 2**20, lines[-1]["loss"])

    def ours(self, steps: int, recompute: bool = False) -> Result:
        launcher = ["mpirun", "--oversubscribe", "--bind-to", "none", "-np", self.ranks] if self.ranks > 1 else []
        return self.measure([launcher + self.lockstep(
            "train", "--device", self.options.device, "--bf16", self.options.device == "cuda", "--max_steps", steps,
            "--per_device_train_batch_size", self.workload.samples // self.ranks, "--grad_checkpoint", recompute,
            "--learning_rate", 1e-4, "--lr_scheduler_type", "constant", "--weight_decay", 0.01, "--logging_steps", 1,
            "--save_strategy", "no", "--report_to", "none", "--output_dir", self.folder / "out")])

    def theirs(self, steps: int) -> Result:
        command = [*PEER, self.folder, self.options.device, steps]
        return self.measure([[*command, rank, self.ranks] for rank in range(self.ranks)])


def show(name: str, job: Job, results: list[Result]) -> Result:
    r, w = Result(*map(statistics.median, zip(*(vars(result).values() for result in results)))), job.workload
    rate = job.options.flops * (job.ranks if job.options.device == "cuda" else 1)
    print(f"{name:<34} {w.samples * w.tokens / r.step_seconds:9.0f} {r.step_seconds:8.3f} "
          f"{w.flops() / r.step_seconds / rate:8.0%} {r.peak_mib:9.0f} {r.start_seconds:8.2f} {r.loss:8.4f}")
    return r


def probe(options: argparse.Namespace) -> dict[str, Any]:
    threads = {"OMP_NUM_THREADS": str(options.threads)}
    return dict(json.loads(subprocess.check_output([*PEER, "probe"], env=os.environ | threads)))


def speed_ratio(ours: list[Result], theirs: list[Result]) -> str:
    ratios = [b.step_seconds / a.step_seconds for a, b in zip(ours, theirs)]
    return f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"


def compare(jobs: list[Job]) -> None:
    """A machine's speed drifts, so each round runs everything once, and ratios are taken within rounds."""
    options = jobs[0].options
    rates: list[float] = []
    ours: list[list[Result]] = [[] for _ in jobs]
    theirs: list[list[Result]] = [[] for _ in jobs]
    for _ in range(options.rounds):
        rates.append(probe(options)["flops"])
        for job, results in zip(jobs, ours):
            results.append(job.ours(options.steps))
        for job, results in zip(jobs, theirs):
            results.append(job.theirs(options.steps))
    options.flops = statistics.median(rates)
    print(f"  large products at {options.flops / 1e9:.0f} GFLOP/s ({min(rates) / 1e9:.0f} to {max(rates) / 1e9:.0f})")
    for job, mine, peers in zip(jobs, ours, theirs):
        a, b = show(f"lockstep, {job.ranks} rank(s)", job, mine), show(f"PyTorch, {job.ranks} rank(s)", job, peers)
        print(f"  speed {speed_ratio(mine, peers)}, memory {a.peak_mib / b.peak_mib:.0%}, "
              f"start {a.start_seconds / b.start_seconds:.0%}")
        if job is not jobs[0]:
            print(f"  against lockstep on {jobs[0].ranks} rank(s), {speed_ratio(mine, ours[0])}")


def scaling(options: argparse.Namespace, folder: Path) -> None:
    variants = {"small": SMALL, "ten times the tokens": replace(SMALL, samples=40),
                "ten times the experts": replace(SMALL, experts=320)}
    variants |= {f"one sample of {n} tokens": replace(LONG, tokens=n, labels=n // 2) for n in (8192, 16384, 32768)}
    for name, workload in variants.items():
        show(name, job := Job(options, workload, folder).prepare(), [job.ours(3)])
    for ranks in (1, 4) if options.device == "cpu" else ():
        job = Job(options, SMALL, folder, ranks).prepare()
        show(f"small, recomputed, {ranks} rank(s)", job, [job.ours(3, recompute=True)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"of {', '.join(WORKLOADS)}, scaling; default: by device")
    parser.add_argument("--lockstep", default="build/lockstep")
    parser.add_argument("--ranks", type=int, nargs="+", choices=(1, 2, 4), help="default: 1 and 2; on GPUs, 1")
    parser.add_argument("--threads", type=int, default=2, help="over all ranks")
    parser.add_argument("--steps", type=int, default=6, choices=range(2, 1000), metavar="STEPS")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if unknown := set(options.workloads) - {*WORKLOADS, "scaling"}:
        parser.error(f"no workload is called {unknown.pop()}; see --help")
    vars(options).update(probe(options))
    gpu = options.device == "cuda"
    print(f"{options.device}, torch {options.torch}")
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.workloads or (list(WORKLOADS)[1:] if gpu else ["small", "scaling"]):
            print(f"\n{name:<34}  tokens/s   step s  of rate  peak MiB  start s     loss")
            if name == "scaling":
                scaling(options, Path(scratch, "job"))
                continue
            job = Job(options, w := WORKLOADS[name], Path(scratch, "job")).prepare()
            print(f"  {w.samples} x {w.tokens} tokens ({w.labels} labelled, {w.tiles} tiles), {w.flops():.3g} FLOP")
            compare([replace(job, ranks=ranks) for ranks in options.ranks or ([1] if gpu else [1, 2])])


if __name__ == "__main__":
    main()
