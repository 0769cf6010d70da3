"""One workload in one setting: its files, and a timed run of lockstep or of PyTorch on them."""

import argparse
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.utils import disable_progress_bars
from workloads import Workload, write_dataset, write_model_files

PEER = [sys.executable, str(Path(__file__).with_name("peer.py"))]
ONE_MACHINE = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1", "OMPI_MCA_pml": "ob1",
               "OMPI_MCA_btl": "self,vader", "OMPI_MCA_oob_tcp_if_include": "lo", "GLOO_SOCKET_IFNAME": "lo"}
KEEP_MEMORY = ["env", "MALLOC_MMAP_MAX_=0", f"MALLOC_TRIM_THRESHOLD_={2**40}"]  # or each large tensor faults in anew


@dataclass
class Result:
    step_seconds: float  # the median, without the first step
    start_seconds: float  # from launch to the end of step 1, less one step
    peak_mib: float  # of the largest rank: resident memory, or GPU memory
    first_loss: float
    last_loss: float
    profile: dict[str, float]  # lockstep's, on the CPU: each line's percentage of a step
    bf16_instructions: bool  # lockstep used them


class RunFailed(Exception):
    pass


@dataclass
class Job:
    options: argparse.Namespace
    workload: Workload
    folder: Path
    dtype: str = "fp32"  # or bf16, or widened, which is bf16 without the processor's instructions for it
    ranks: int = 1

    def __str__(self) -> str:
        return self.dtype + (f", {self.ranks} ranks" if self.ranks > 1 else "")

    def lockstep(self, command: str, *flags: object) -> list[object]:
        data = ["--meta_path", self.folder / "meta.json", *self.workload.template, "--index_cache", "none",
                "--max_seq_length", self.workload.tokens]
        return [self.options.lockstep, command, "--model_name_or_path", self.folder / "model", *data, *flags]

    def prepare(self) -> "Job":
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir()
        write_dataset(self.workload, self.folder)
        commands = [self.lockstep("data", "--dump", self.folder / "dump")]
        model, files = self.folder / "model", self.folder / "files"
        if name := self.workload.released:
            disable_progress_bars()
            model.symlink_to(snapshot_download(name, allow_patterns=["*.json", "*.txt", "*.safetensors"]))
        else:
            write_model_files(self.workload, files)
            commands.insert(0, [self.options.lockstep, "init", "--model_name_or_path", files, "--output_dir", model])
        for command in commands:
            done = subprocess.run(list(map(str, command)), check=False, capture_output=True, text=True)
            if done.returncode:
                raise RunFailed(f"{done.stderr}{command[0]} {command[1]} failed, with status {done.returncode}")
        return self

    def measure(self, commands: list[list[object]]) -> Result:
        metrics, log = self.folder / "out/metrics.jsonl", self.folder / "log"
        shutil.rmtree(metrics.parent, ignore_errors=True)
        metrics.parent.mkdir()
        environment = ONE_MACHINE | os.environ | {"OMP_NUM_THREADS": str(max(1, self.options.threads // self.ranks))}
        if self.dtype == "widened":
            environment["DNNL_MAX_CPU_ISA"] = "AVX512_CORE"
        launched = time.perf_counter()
        with open(log, "w") as output:
            running = [subprocess.Popen(list(map(str, command)), env=environment, stdout=output, stderr=output)
                       for command in commands]
        while not (metrics.exists() and metrics.stat().st_size) and running[0].poll() is None:
            time.sleep(0.005)
        first_step_end = time.perf_counter() - launched
        ends = [os.wait4(process.pid, 0) for process in running if process.returncode is None]
        if len(ends) < len(running) or any(status for _, status, _ in ends):
            raise RunFailed(f"{log.read_text()}\n{commands[0][0]} failed; its output is above")
        lines = [json.loads(line) for line in metrics.read_text().splitlines()]
        assert all(line["tokens"] == self.workload.samples * self.workload.tokens for line in lines)
        step = statistics.median(line["step_seconds"] for line in lines[1:])
        resident = 1024 * max(usage.ru_maxrss for _, _, usage in ends)
        peak = lines[-1]["memory_bytes"] if self.options.device == "cuda" else resident
        shares = re.findall(r"^(\S.*?) +-?[\d.]+ +(-?[\d.]+)% +\d+", log.read_text(), re.MULTILINE)
        profile = {name: float(share) for name, share in shares}
        return Result(step, first_step_end - step, peak / 2**20, lines[0]["loss"], lines[-1]["loss"], profile,
                      "with bf16 instructions" in log.read_text())

    def ours(self, steps: int, recompute: bool = False) -> Result:
        launcher = ["mpirun", "--oversubscribe", "--bind-to", "none", "-np", self.ranks] if self.ranks > 1 else []
        return self.measure([launcher + self.lockstep(
            "train", "--device", self.options.device, "--bf16", self.dtype != "fp32", "--max_steps", steps,
            "--per_device_train_batch_size", self.workload.samples // self.ranks, "--grad_checkpoint", recompute,
            "--learning_rate", 1e-4, "--lr_scheduler_type", "constant", "--weight_decay", 0.01, "--logging_steps", 1,
            "--profile", self.options.device == "cpu", "--save_strategy", "no", "--report_to", "none",
            "--output_dir", self.folder / "out")])

    def theirs(self, steps: int, mode: str) -> Result:
        command = [*KEEP_MEMORY, *PEER, self.folder, self.options.device, self.dtype, mode, steps]
        return self.measure([[*command, rank, self.ranks] for rank in range(self.ranks)])
