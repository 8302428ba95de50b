#!/usr/bin/env python3
"""Measure a durable server with very many simulated nodes and tasks, under every policy at once.

It needs a release build of ohm, and prints a line for each figure.
"""

import argparse
import http.client
import json
import os
import random
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kube import cpu_seconds, peak_rss_mib

POLICIES = ["fifo", "fair", "capacity", "weighted", "fuzzy", "flow"]
TASKS_PER_NODE, TASKS_PER_JOB = 20, 1000
HISTORY = "history = { max_jobs = 1000, max_attempts = 1000000 }"


class Cell:
    def __init__(self, ohm: Path, state: Path) -> None:
        self.ohm, self.state = ohm, state
        self.env = {key: value for key, value in os.environ.items() if not key.startswith("OHM_")}
        self.env["OHM_DIR"] = str(state)
        self.daemons: list[subprocess.Popen[bytes]] = []
        (state / "ohm.toml").write_text(HISTORY)
        self.serve()

    def daemon(self, line: str) -> subprocess.Popen[bytes]:
        command = [str(self.ohm), "--json", *line.split()]
        process = subprocess.Popen(command, env=self.env, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        self.daemons.append(process)
        assert process.stdout and b"error" not in process.stdout.readline(), line
        return process

    def serve(self) -> None:
        self.server = self.daemon(f"serve --no-agent --listen 127.0.0.1:0 --config {self.state}/ohm.toml")
        access = json.loads((self.state / "access.json").read_text())
        self.connection = http.client.HTTPConnection(access["url"].removeprefix("http://"), timeout=300)
        self.headers = {"Authorization": f"Bearer {access['token']}"}

    def call(self, path: str, body: object = None) -> bytes:
        self.connection.request("POST" if body else "GET", path, json.dumps(body) if body else None, self.headers)
        reply = self.connection.getresponse()
        answer = reply.read()
        assert reply.status < 300, answer
        return answer

    def metric(self, prefix: str) -> float:
        lines = self.call("/metrics").decode().splitlines()
        return sum(float(line.rsplit(" ", 1)[1]) for line in lines if line.startswith(prefix))

    def submit(self, tasks: int, estimate: Callable[[], str]) -> list[int]:
        def job(number: int) -> dict[str, Any]:
            size = {"count": TASKS_PER_JOB, "cpu": 0.1, "memory": "500Mi", "estimate": estimate()}
            return {"command": ["true"], "queue": POLICIES[number % len(POLICIES)], **size}

        jobs = [job(number) for number in range(tasks // TASKS_PER_JOB)]
        ids: list[int] = json.loads(self.call("/v1/submissions", {"job": jobs}))["ids"]
        return ids

    def wait(self, is_done: Callable[[], bool]) -> float:
        start = time.perf_counter()
        while not is_done():
            time.sleep(0.2)
        return time.perf_counter() - start

    def footprint(self) -> str:
        disk = sum(file.stat().st_size for file in (self.state / "server").iterdir())
        resident = self.metric("process_resident_memory_bytes")
        return f"{resident / 2**20:.0f} MiB resident, {peak_rss_mib(self.server.pid)} at most, {disk / 2**20:.0f} on disk"


def time_calls(cell: Cell, jobs: list[int], is_over: Callable[[], bool]) -> None:
    calls = {
        "status": lambda: f"/v1/jobs/{random.choice(jobs)}",
        "jobs": lambda: "/v1/jobs",
        "queues": lambda: "/v1/queues",
    }
    times: dict[str, list[float]] = {name: [] for name in calls}
    while not is_over():
        for name, path in list(calls.items()) * 10:
            start = time.perf_counter()
            cell.call(path())
            times[name].append((time.perf_counter() - start) * 1000)
            time.sleep(0.005)
    for name, own in times.items():
        cuts = statistics.quantiles(own, n=100)
        print(f"  {name}: p50 {cuts[49]:.1f} ms, p99 {cuts[98]:.1f} ms, longest {max(own):.0f} ms of {len(own)}")


def measure(cell: Cell, nodes: int, finished: int, rate: int) -> None:
    cell.daemon(f"agent --simulate {nodes}")
    tasks = nodes * TASKS_PER_NODE
    jobs = cell.submit(tasks, lambda: "30d")
    took = cell.wait(lambda: cell.metric("ohm_placements_total") >= tasks)
    print(f"{tasks} tasks run on {nodes} nodes after {took:.1f} s: {cell.footprint()}")

    time.sleep(5)
    before = cpu_seconds(cell.server.pid)
    time.sleep(20)
    print(f"idle: {(cpu_seconds(cell.server.pid) - before) / 20:.2%} of a CPU")
    start = time.perf_counter()
    cell.call("/v1/nodes")
    print(f"a list of all nodes: {time.perf_counter() - start:.2f} s")

    cell.server.kill()
    cell.server.wait()
    start = time.perf_counter()
    cell.serve()
    ready = time.perf_counter() - start
    cell.wait(lambda: cell.metric('ohm_nodes{state="ready"}') == nodes)
    print(f"after kill -9: ready in {ready:.1f} s, with every node in {time.perf_counter() - start:.1f} s")

    def ended() -> float:
        return cell.metric("ohm_attempts_ended_total")

    print(f"while {rate} tasks/s come and go:")
    start, submitted = time.perf_counter(), 0

    def keep_pace() -> bool:
        nonlocal submitted
        while submitted < rate * (time.perf_counter() - start):
            submitted += len(cell.submit(len(POLICIES) * TASKS_PER_JOB, lambda: f"{random.randint(1, 5)}s")) * TASKS_PER_JOB
        return time.perf_counter() > start + 30

    time_calls(cell, jobs, keep_pace)
    while ended() < finished:
        start, target = time.perf_counter(), submitted + finished // 10
        submitted += len(cell.submit(finished // 10, lambda: f"{random.randint(200, 2000)}ms")) * TASKS_PER_JOB
        cell.wait(lambda: ended() >= target)
        print(f"{target} have finished, {finished // 10 / (time.perf_counter() - start):.0f}/s: {cell.footprint()}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ohm", type=Path, default=Path(__file__).parents[2] / "target/release/ohm")
    parser.add_argument("--dir", type=Path, default=Path.cwd(), help="where the server keeps its state meanwhile")
    parser.add_argument("--nodes", type=int, default=50_000, help=f"each runs {TASKS_PER_NODE} lasting tasks")
    parser.add_argument("--rate", type=int, default=10_000, help="short tasks a second while calls are timed")
    parser.add_argument("--finished", type=int, default=10_000_000, help="short tasks in all")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.dir) as state:
        cell = Cell(args.ohm, Path(state))
        try:
            measure(cell, args.nodes, args.finished, args.rate)
        finally:
            for daemon in cell.daemons:
                daemon.kill()
                daemon.wait()


if __name__ == "__main__":
    main()
