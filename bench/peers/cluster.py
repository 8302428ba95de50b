#!/usr/bin/env python3
"""Cluster the same points with `ohm bench cluster` and with fastcluster's single linkage; prints JSON lines.

It needs PyPI's `fastcluster` and `numpy`. Both sides run on one thread, in turn, and the median of the runs is
given. fastcluster is timed on points that are already standardised, and only builds the tree; ohm's time also
covers standardising, merging identical rows, choosing the cut and halving wide clusters.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import fastcluster  # type: ignore[import-untyped]
import numpy as np
from numpy.typing import NDArray

Json = dict[str, Any]
Points = NDArray[np.float64]
CENTRES, SPREAD = 8, 0.02


def points(kind: str, rows: int, features: int, seed: int) -> Points:
    rng = np.random.default_rng(seed)
    if kind == "uniform":
        return rng.random((rows, features))
    centres = rng.random((CENTRES, features))
    return centres[rng.integers(CENTRES, size=rows)] + rng.normal(0, SPREAD, (rows, features))


def run_ohm(ohm: str, file: Path) -> Json:
    """Its result, with its peak memory, which GNU time measures: a child of this process would start from ours."""
    command = ["/usr/bin/time", "-f", "%M", ohm, "--json", "bench", "cluster", os.fspath(file)]
    ran = subprocess.run(command, check=True, capture_output=True, text=True)
    return {**json.loads(ran.stdout), "peak_mib": int(ran.stderr.split()[-1]) / 1024}


def run_fastcluster(values: Points) -> Json:
    scaled = (values - values.min(axis=0)) / np.ptp(values, axis=0)
    began = time.perf_counter()
    merges = fastcluster.linkage_vector(scaled, "single", "cityblock")
    return {"solve_s": time.perf_counter() - began, "tree_weight": merges[:, 2].sum() / values.shape[1]}


def compare(args: argparse.Namespace, kind: str, rows: int) -> Json:
    values = points(kind, rows, args.features, args.seed)
    ours, theirs = [], []
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "points.csv")
        header = ",".join(f"f{at}" for at in range(args.features))
        np.savetxt(file, values, fmt="%.17g", delimiter=",", header=header, comments="")
        for _ in range(args.runs):
            ours.append(run_ohm(args.ohm, file))
            if rows <= args.peer_rows:
                theirs.append(run_fastcluster(values))
    ohm_s = statistics.median(run["solve_s"] for run in ours)
    result = {"points": kind, **ours[0], "solve_s": ohm_s}
    if theirs:
        if not math.isclose(ours[0]["tree_weight"], theirs[0]["tree_weight"], rel_tol=1e-9):
            sys.exit(f"the trees differ: {ours[0]} beside {theirs[0]}")
        peer_s = statistics.median(run["solve_s"] for run in theirs)
        result |= {"fastcluster_tree_weight": theirs[0]["tree_weight"], "fastcluster_s": peer_s, "ratio": peer_s / ohm_s}
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ohm", default="target/release/ohm", help="the binary")
    parser.add_argument("--points", nargs="+", choices=["uniform", "clustered"], default=["uniform", "clustered"])
    parser.add_argument("--rows", nargs="+", type=int, default=[50_000, 500_000])
    parser.add_argument("--peer-rows", type=int, default=100_000, help="above this, only ohm runs")
    parser.add_argument("--features", type=int, default=5)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    for rows in args.rows:
        for kind in args.points:
            print(json.dumps(compare(args, kind, rows)), flush=True)


if __name__ == "__main__":
    main()
