#!/usr/bin/env python3
"""Installs ohm outside the checkout, from a git URL and from its packages, and uses each copy.

Both take what is committed. Each is a release build, so this takes many minutes; they share
CARGO_TARGET_DIR, if it is set, and otherwise a temporary directory.
"""

import argparse
import json
import os
import subprocess
import tarfile
import tempfile
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PROGRAM = "ohm-scheduler"


def output(*command: str | Path, cwd: Path) -> str:
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


def clone(work: Path) -> Path:
    """A repository whose default branch is this checkout's commit, whatever branch that is on."""
    source = work / "source"
    output("git", "init", "--quiet", "--initial-branch=main", source, cwd=work)
    output("git", "pull", "--quiet", "--update-shallow", ROOT, "HEAD", cwd=source)
    return source


def from_git(source: Path, work: Path) -> list[str]:
    return ["--git", source.as_uri(), PROGRAM]


def from_packages(source: Path, work: Path) -> list[str]:
    """The packages name each other as they would in a registry, so each is patched in from its own."""
    output("cargo", "package", "--locked", "--workspace", "--no-verify", cwd=source)
    metadata = json.loads(output("cargo", "metadata", "--no-deps", "--format-version=1", cwd=source))
    arguments: list[str] = []
    for package in metadata["packages"]:
        name = f"{package['name']}-{package['version']}"
        with tarfile.open(Path(metadata["target_directory"], "package", f"{name}.crate")) as crate:
            crate.extractall(work)
        if package["name"] == PROGRAM:
            arguments += ["--path", str(work / name)]
        else:
            arguments += ["--config", f"patch.crates-io.{package['name']}.path={json.dumps(str(work / name))}"]
    return arguments


SCENARIO = """
node = [{ name = "n", count = 2, cpu = 2 }]
job = [{ count = 8, duration = "10s" }]
"""


def use(ohm: Path, work: Path) -> None:
    said = output(ohm, "run", "--local", "-n", "3", "--", "sh", "-c", "echo task $OHM_TASK_INDEX", cwd=work)
    if not all(f"task {index}" in said for index in range(3)):
        raise SystemExit(f"ohm run printed {said!r}")
    (work / "scenario.toml").write_text(SCENARIO)
    result = json.loads(output(ohm, "sim", "scenario.toml", "--report", "report.html", "--json", cwd=work))
    if (result["jobs_succeeded"], result["makespan_s"]) != (1, 20) or "<svg" not in (work / "report.html").read_text():
        raise SystemExit(f"ohm sim gave {result}")


WAYS: dict[str, Callable[[Path, Path], list[str]]] = {"git": from_git, "packages": from_packages}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=WAYS)
    parser.add_argument("--debug", action="store_true", help="build without optimising, which is quicker")
    args = parser.parse_args()
    only: str | None = args.only
    flags = ["--locked", *(["--debug"] if args.debug else [])]
    with tempfile.TemporaryDirectory() as directory:
        top = Path(directory)
        os.environ["CARGO_TARGET_DIR"] = str(Path(os.environ.get("CARGO_TARGET_DIR", top / "target")).resolve())
        os.environ["OHM_DIR"] = str(top / "state")
        source = clone(top)
        for name in [only] if only else WAYS:
            work = top / name
            work.mkdir()
            # Cargo takes a commit for unchanging, and would install whatever was last built in the shared directory.
            output("cargo", "clean", "--workspace", *([] if args.debug else ["--release"]), cwd=source)
            output("cargo", "install", *flags, "--root", work, *WAYS[name](source, work), cwd=work)
            use(work / "bin" / "ohm", work)
            print(f"installed from {name}: ohm run and ohm sim work")


if __name__ == "__main__":
    main()
