#!/usr/bin/env python3
"""Measure ohm beside kube-scheduler and the API server's own ceiling, and print a Markdown table.

It needs a release build of ohm, and etcd and Kubernetes (conda-forge `etcd kubernetes-server`). Each measurement
is one run of kube.py on a fresh cluster. A figure is the median of the runs, with their range. A ratio is the
median of the ratios within each turn.
"""

import argparse
import os
import shlex
import statistics
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from compare import Json, output_of, summary

RATE = {"pods_per_s": "pods/s"}
FIGURES = RATE | {
    "events_at_last_binding": "events written by the last binding",
    "events": "events written in all",
    "first_to_last_write_s": "seconds to the last event",
    "scheduler_total_cpu_s": "CPU seconds, events included",
    "scheduler_peak_rss_mib": "peak MiB",
}


@dataclass(frozen=True)
class Case:
    title: str
    scenario: str
    nodes: int
    pods: int
    beside_ceiling: bool = False


CASES = {
    "large": Case("5,000 nodes", "basic", 5000, 10_000),
    "spread": Case("Spread", "spread", 500, 5000),
    "antiaffinity": Case("Anti-affinity", "antiaffinity", 500, 5000),
    "ceiling": Case("Events off", "basic", 500, 5000, beside_ceiling=True),
}


def measure(args: argparse.Namespace, case: Case, scheduler: str) -> Json:
    with tempfile.TemporaryDirectory(dir=args.dir) as scratch:
        env = os.environ | {"OHM_DIR": f"{scratch}/ohm"}

        def kube(step: str, *flags: object) -> Json:
            prefix = ["--prefix", args.prefix] if args.prefix else []
            script = Path(__file__).with_name("kube.py")
            return output_of(sys.executable, script, step, "--dir", scratch, *prefix, *flags, env=env)

        flags: list[object] = ["--scenario", case.scenario, "--nodes", case.nodes, "--pods", case.pods]
        if scheduler == "ohm":
            config = Path(scratch, "ohm.toml")
            config.write_text("kubernetes.events = false" if case.beside_ceiling else "")
            serve = "serve --kubernetes --kubeconfig {kubeconfig} --listen 127.0.0.1:0 --config".split()
            flags += ["--scheduler-cmd", shlex.join([str(args.ohm), *serve, str(config)])]
        try:
            kube("up")
            return kube("bench", "--scheduler-name", scheduler, *flags)
        finally:
            kube("down")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=CASES, action="append", help="measure only this case; repeatable")
    parser.add_argument("--ohm", type=Path, default=Path(__file__).parents[2] / "target/release/ohm")
    parser.add_argument("--prefix", help="take etcd and Kubernetes from PREFIX/bin instead of PATH")
    parser.add_argument("--dir", type=Path, default=Path.cwd(), help="where the servers keep their state meanwhile")
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    print("| Case | Figure | ohm | Beside | Its figure | Ratio |\n| --- | --- | --- | --- | --- | --- |")
    for case in (CASES[name] for name in args.only or CASES):
        peer, name = ("ceiling", "blind Bindings") if case.beside_ceiling else ("default-scheduler", "kube-scheduler")
        turns = [(measure(args, case, "ohm"), measure(args, case, peer)) for _ in range(args.runs)]
        for key, figure in (RATE if case.beside_ceiling else FIGURES).items():
            own, other = ([float(result[key]) for result in side] for side in zip(*turns))
            ratio = f"{statistics.median(a / b for a, b in zip(own, other)):.3g}" if all(other) else ""
            print(f"| {case.title} | {figure} | {summary(own)} | {name} | {summary(other)} | {ratio} |", flush=True)


if __name__ == "__main__":
    main()
