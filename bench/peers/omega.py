#!/usr/bin/env python3
"""Run Google's Omega simulator on our workloads W1 and W2; prints JSON lines.

It needs a checkout of github.com/google/cluster-scheduler-simulator, Scala 2.11 and Commons Math 2.2
(Debian's `scala` and `libcommons-math-java`). `run` prints a line for each seed of each combination of the
values given. `speed` repeats the default run in one JVM and prints the median rate once it is warm.
"""

import argparse
import hashlib
import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Json = dict[str, Any]
SOURCES = ["CoreClusterSimulation", "OmegaSimulation", "MonolithicSimulation", "MesosSimulation", "Util"]
WARM_UP_RUNS, TIMED_RUNS = 10, 11
# The launcher's own limit of 256 MiB would slow the simulator down.
JAVA_OPTS = "-Xms2g -Xmx2g -XX:+UseParallelGC"
# Each setting's default, its choices if they are limited, and its help.
SETTINGS: dict[str, tuple[Any, list[str] | None, str]] = {
    "workload": ("w1", ["w1", "w2"], "w2 has eight times the batch jobs, an eighth as long"),
    "arch": ("omega", ["omega", "single-path", "multi-path", "mesos"], "scheduler architecture"),
    "detection": ("fine", ["fine", "coarse"], "conflict detection; coarse is for omega only"),
    "commit": ("incremental", ["incremental", "all-or-nothing"], "what a transaction with a conflict keeps"),
    "service_think": (5.0, None, "seconds per service job; single-path charges them to every job"),
    "batch_schedulers": (1, None, "for omega and mesos"),
    "load": (1.0, None, "multiplies both arrival rates"),
    "streams": ("shared", ["shared", "separate"], "one seed for all schedulers, as the simulator has it, or one each"),
}


def compiled(args: argparse.Namespace) -> Path:
    """Compile the driver and the files that it needs, unless the cache has them; return the classes."""
    files = [args.source / f"src/main/scala/{name}.scala" for name in SOURCES]
    files.append(Path(__file__).with_name("Omega.scala"))
    if missing := [str(file) for file in (*files, args.commons_math) if not file.is_file()]:
        sys.exit(f"missing {', '.join(missing)}; see --help")
    classes: Path = args.cache / hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]
    if not classes.exists():
        args.cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=args.cache) as scratch:
            partial = Path(scratch, "classes")
            partial.mkdir()
            subprocess.run(["scalac", "-nowarn", "-cp", args.commons_math, "-d", partial, *files], check=True)
            partial.rename(classes)
    return classes


def simulate(args: argparse.Namespace, runs: list[Json]) -> Iterator[Json]:
    """Do all the runs in one JVM; yield each one's settings with its results."""
    command = ["scala", "-nc", "-cp", f"{compiled(args)}{os.pathsep}{args.commons_math}", "Omega"]
    command += [",".join(f"{key}={value}" for key, value in run.items()) for run in runs]
    with subprocess.Popen(command, env={"JAVA_OPTS": JAVA_OPTS, **os.environ}, stdout=subprocess.PIPE) as jvm:
        assert jvm.stdout
        for run, line in zip(runs, jvm.stdout):
            yield run | json.loads(line)
    if jvm.returncode:
        sys.exit(f"the simulator ended with status {jvm.returncode}")


def speed(args: argparse.Namespace) -> Json:
    run = {key: default for key, (default, _, _) in SETTINGS.items()} | {"seed": 1}
    results = list(simulate(args, [run] * (WARM_UP_RUNS + TIMED_RUNS)))
    rates = [round(result["tasks"] / result["wall_s"]) for result in results]
    warm = rates[WARM_UP_RUNS:]
    size = {key: results[0][key] for key in ("jobs", "tasks")}
    return size | {"tasks_per_s": statistics.median(warm), "range": [min(warm), max(warm)], "first_run": rates[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("mode", choices=["run", "speed"])
    parser.add_argument("--source", type=Path, required=True, metavar="DIR", help="the simulator's checkout")
    parser.add_argument("--commons-math", type=Path, default="/usr/share/java/commons-math.jar", help="its jar")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ohm-bench-omega")
    parser.add_argument("--cache", type=Path, default=cache, help="for compiled classes")
    group = parser.add_argument_group("settings of `run`")
    for key, (default, choices, text) in SETTINGS.items():
        flag = "--" + key.replace("_", "-")
        group.add_argument(flag, type=type(default), nargs="+", default=[default], choices=choices, help=text)
    group.add_argument("--seeds", type=int, default=1, metavar="N", help="use seeds 1 to N")
    args = parser.parse_args()
    numbers = [*args.service_think, *args.batch_schedulers, *args.load, args.seeds]
    if not all(0 < number < float("inf") for number in numbers):
        parser.error("numbers must be positive")
    if "coarse" in args.detection and set(args.arch) != {"omega"}:
        parser.error("coarse detection needs --arch omega")
    if not shutil.which("scalac"):
        sys.exit("no scalac; see --help")
    if args.mode == "speed":
        print(json.dumps(speed(args)))
        return
    grid = itertools.product(*(vars(args)[key] for key in SETTINGS), range(1, args.seeds + 1))
    for result in simulate(args, [dict(zip([*SETTINGS, "seed"], values)) for values in grid]):
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
