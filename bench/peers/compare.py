#!/usr/bin/env python3
"""Measure ohm beside its peers, in turns on the same machine, and print a Markdown table.

It needs a release build of ohm, `xargs`, and for the service rows Nomad (conda-forge `nomad`) and `ip`.
The simulator's rows need what omega.py does, and are measured only with --omega-source.
Each figure is the median of the runs, with their range. A ratio is the median of the ratios within each turn.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

Json = dict[str, Any]
Measure = Callable[[], float]
TRUE_TASKS = 10_000
W1 = Path(__file__).parents[2] / "examples/scenarios/w1.toml"
PLAIN_OMEGA = ["--set", "scheduler.placement=random", "--set", "scheduler.avoid_conflicts=false"]


def output_of(*command: object, env: dict[str, str] | None = None) -> Json:
    done = subprocess.run([str(part) for part in command], check=True, capture_output=True, env=env)
    result: Json = json.loads(done.stdout)
    return result


def peak_mib(pid: int) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


class Bench:
    def __init__(self, args: argparse.Namespace) -> None:
        self.ohm: Path = args.ohm
        self.dir: Path = args.dir
        self.omega_source: Path | None = args.omega_source
        self.prefix: list[str] = ["--prefix", args.nomad_prefix] if args.nomad_prefix else []

    def commit(self, nodes: int, threads: int) -> Measure:
        flags = ["--nodes", nodes, "--threads", threads]
        return lambda: float(output_of(self.ohm, "bench", "commit", "--json", *flags)["placements_per_s"])

    def service(self, key: str, nodes: int, jobs: int, tasks: int, probes: int = 0) -> Measure:
        flags = ["--nodes", nodes, "--jobs", jobs, "--tasks", tasks, "--probes", probes, "--dir", self.dir]
        return lambda: float(output_of(self.ohm, "bench", "service", "--json", *flags)[key])

    def nomad(self, key: str, mode: str, jobs: int, tasks: int) -> Measure:
        def measure() -> float:
            with tempfile.TemporaryDirectory(dir=self.dir) as scratch:
                flags = [mode, "--dir", scratch, "--jobs", jobs, "--tasks", tasks, *self.prefix]
                return float(output_of(sys.executable, Path(__file__).with_name("nomad.py"), *flags)[key])

        return measure

    @contextmanager
    def server(self) -> Iterator[tuple[int, dict[str, str]]]:
        """A durable server with a real node of two CPUs; yields the server's pid and a client's environment."""
        with tempfile.TemporaryDirectory(dir=self.dir) as state:
            env = {key: value for key, value in os.environ.items() if not key.startswith("OHM_")} | {"OHM_DIR": state}
            daemons: list[subprocess.Popen[bytes]] = []
            try:
                for line in ("serve --no-agent --listen 127.0.0.1:0", "agent --cpu 2"):
                    command = [str(self.ohm), "--json", *line.split()]
                    daemons.append(subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL))
                    assert daemons[-1].stdout and b"error" not in daemons[-1].stdout.readline(), line
                yield daemons[0].pid, env
            finally:
                for daemon in reversed(daemons):
                    daemon.terminate()
                    daemon.wait()

    def ohm_true(self) -> float:
        with self.server() as (_, env):
            start = time.perf_counter()
            ran = output_of(self.ohm, "run", "--json", "--count", TRUE_TASKS, "--", "/bin/true", env=env)
            assert ran["tasks"]["succeeded"] == TRUE_TASKS
            return TRUE_TASKS / (time.perf_counter() - start)

    def xargs_true(self) -> float:
        # With the variables that ohm gives a task, since the size of the environment and the locale change the cost.
        env = {key: value for key, value in os.environ.items() if key in ("PATH", "HOME", "LANG", "TZ")}
        start = time.perf_counter()
        subprocess.run(["xargs", "-P2", "-n1", "/bin/true"], input=b"x\n" * TRUE_TASKS, check=True, env=env)
        return TRUE_TASKS / (time.perf_counter() - start)

    def accept(self, tasks: int, wants_memory: bool) -> Measure:
        def measure() -> float:
            with self.server() as (pid, env):
                before, start = peak_mib(pid), time.perf_counter()
                output_of(self.ohm, "submit", "--json", "--count", tasks, "--", "sleep", "0.1", env=env)
                took_ms = (time.perf_counter() - start) * 1000
                time.sleep(0.5)
                grown = peak_mib(pid) - before
                output_of(self.ohm, "cancel", "--json", "last", env=env)
                return grown if wants_memory else took_ms

        return measure

    def sim(self, *flags: str) -> Measure:
        """The whole process is timed. It is the median of eleven, as the peer's figure is."""

        def once() -> float:
            start = time.perf_counter()
            return float(output_of(self.ohm, "sim", "--json", W1, *flags)["tasks"]) / (time.perf_counter() - start)

        return lambda: statistics.median(once() for _ in range(11))

    def google_sim(self) -> float:
        script = Path(__file__).with_name("omega.py")
        return float(output_of(sys.executable, script, "speed", "--source", self.omega_source)["tasks_per_s"])

    def rows(self) -> dict[str, list[tuple[str, Measure, str, Measure | None]]]:
        rate = "placements_per_s"
        return {
            "commit": [
                ("In memory, 10,000 nodes, 2 threads (/s)", self.commit(10_000, 2), "1 thread", self.commit(10_000, 1)),
                ("In memory, 100,000 nodes, 2 threads (/s)", self.commit(100_000, 2), "10,000 nodes", self.commit(10_000, 2)),
            ],
            "service": [
                ("Durable, 100 jobs x 100 tasks (/s)", self.service(rate, 500, 100, 100), "Nomad", self.nomad(rate, "throughput", 100, 100)),
                ("The same, ten times the size (/s)", self.service(rate, 5000, 1000, 100), "usual size", self.service(rate, 500, 100, 100)),
                ("Durable, 2,000 one-task jobs (/s)", self.service(rate, 500, 2000, 1), "Nomad", self.nomad(rate, "throughput", 2000, 1)),
                ("The same, ten times the size (/s)", self.service(rate, 5000, 20_000, 1), "usual size", self.service(rate, 500, 2000, 1)),
                ("Idle submit to placement, p50 (ms)", self.service("latency_p50_ms", 500, 1, 1, 200), "Nomad", self.nomad("p50_ms", "latency", 200, 1)),
            ],
            "true": [("10,000 `/bin/true`, durable (/s)", self.ohm_true, "`xargs -P2`", self.xargs_true)],
            "accept": [
                ("Accept 1,000,000 tasks (ms)", self.accept(1_000_000, False), "", None),
                ("Growth of the server's peak memory (MiB)", self.accept(1_000_000, True), "", None),
                ("Accept 10,000,000 tasks (ms)", self.accept(10_000_000, False), "", None),
            ],
            "sim": [
                ("Simulate W1 (tasks/s)", self.sim(), "Google's simulator", self.google_sim),
                ("The same, as plain Omega (tasks/s)", self.sim(*PLAIN_OMEGA), "Google's simulator", self.google_sim),
                ("The same, ten times as long (tasks/s)", self.sim("--set", "until=60h"), "usual length", self.sim()),
            ] if self.omega_source else [],
        }  # fmt: skip


def summary(values: list[float]) -> str:
    def show(value: float) -> str:
        return f"{float(f'{value:.3g}'):,.0f}" if value >= 100 else f"{value:.3g}"

    return f"{show(statistics.median(values))} ({show(min(values))}-{show(max(values))})"


def main() -> None:
    groups = ["commit", "service", "true", "accept", "sim"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=groups, action="append", help="measure only this group; repeatable")
    parser.add_argument("--ohm", type=Path, default=Path(__file__).parents[2] / "target/release/ohm")
    parser.add_argument("--nomad-prefix", help="take nomad from PREFIX/bin instead of PATH")
    parser.add_argument("--omega-source", type=Path, metavar="DIR", help="a checkout of Google's simulator")
    parser.add_argument("--dir", type=Path, default=Path.cwd(), help="where servers keep their state meanwhile")
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    rows = Bench(args).rows()
    print("| Work | ohm | Beside | Its figure | Ratio |\n| --- | --- | --- | --- | --- |")
    for work, ours, peer, theirs in (row for group in args.only or groups for row in rows[group]):
        turns = [(ours(), theirs() if theirs else 1.0) for _ in range(args.runs)]
        own, other = map(list, zip(*turns))
        beside = f"{summary(other)} | {statistics.median(a / b for a, b in turns):.3g}" if theirs else "|"
        print(f"| {work} | {summary(own)} | {peer} | {beside} |", flush=True)


if __name__ == "__main__":
    main()
