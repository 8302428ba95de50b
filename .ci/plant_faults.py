#!/usr/bin/env python3
"""Plants faults in the commit, in recovery and in the protocol, and checks that the seeded trials catch each.

The sources are patched for one build, in which a variable chooses the fault, and are then put back.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
PLANTED = ROOT / "target" / "planted"
TEST = "every_job_finishes_whatever_fails"
COMMIT, RECORDER = "cellstate/src/cell/commit.rs", "src/server/recorder.rs"
SEEDS_AT_ONCE, MOST_SEEDS = 20, 10_000


class Fault(NamedTuple):
    file: str
    sound: str
    #: `SOUND` stands for the code that it replaces, and `ON` is true if this fault was chosen.
    faulty: str


FAULTS = {
    "the commit skips limits": Fault(COMMIT, "self.state.room.within_limits(ask)?;", "if !ON { SOUND }"),
    "the commit overfills a node": Fault(
        COMMIT,
        "self.state.room.admits(ask, node)",
        "SOUND.or_else(|no| if ON && no.is_race() { Ok(self.state.room.charge_for(ask.shape, node)) } else { Err(no) })",
    ),
    "a refused transaction keeps its room": Fault(
        COMMIT,
        "grants.iter().rev().for_each(|grant| self.reserve(grant, -1));",
        "if !(ON && result == TransactionResult::Conflict) { SOUND }",
    ),
    "answers leave before the commit to disk": Fault(RECORDER, "self.store.commit(&self.follower)?", "!ON && SOUND"),
    "recovery drops the last commit": Fault(
        "src/store/mod.rs",
        "let mut snapshot = Vec::new();",
        'SOUND if ON { store.write("DELETE FROM log WHERE rowid = (SELECT max(rowid) FROM log)", [])?; }',
    ),
    "recovery forgets which attempts are twins": Fault(
        "cellstate/src/snapshot.rs", "state.attempts.twins.extend(snapshot.twins);", "if !ON { SOUND }"
    ),
    "recovery does not wait for leases": Fault(RECORDER, "now + patience", "if ON { now } else { SOUND }"),
    "recovery forgets that leases were longer": Fault(
        RECORDER, "store.patience()?", "(if ON { Span::ZERO } else { SOUND })"
    ),
    "an overtaken hello is believed": Fault("src/server/links.rs", "*latest > link.id", "!ON && SOUND"),
}


def build() -> None:
    originals = {fault.file: (ROOT / fault.file).read_text() for fault in FAULTS.values()}
    try:
        for name, (file, sound, faulty) in FAULTS.items():
            text = (ROOT / file).read_text()
            if text.count(sound) != 1:
                sys.exit(f"{file} no longer has just one `{sound}`")
            is_on = f'std::env::var_os("OHM_FAULT").is_some_and(|fault| fault == "{name}")'
            (ROOT / file).write_text(text.replace(sound, re.sub(r"\bON\b", is_on, faulty).replace("SOUND", sound)))
        optimised = "--config=profile.dev.package.ohm-scheduler.opt-level=1"
        command = ["cargo", "test", "--bin=ohm", "--no-run", "--message-format=json-render-diagnostics", optimised]
        lines = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()
        shutil.copy(next(filter(None, (json.loads(line).get("executable") for line in lines))), PLANTED)
    finally:
        for file, text in originals.items():
            (ROOT / file).write_text(text)


def catch(name: str) -> str | None:
    for first in range(1, MOST_SEEDS, SEEDS_AT_ONCE):
        chosen = {"OHM_FAULT": name, "OHM_TEST_SEED": str(first), "OHM_TEST_CASES": str(SEEDS_AT_ONCE)}
        ran = subprocess.run([PLANTED, TEST, "--nocapture"], env=os.environ | chosen, capture_output=True, text=True)
        if found := re.search(r"thread '(seed \d+)'.*\n(.{0,100})", ran.stderr):
            return ": ".join(found.groups())
    return None


def main() -> int:
    build()
    missed = 0
    for name in FAULTS:
        caught = catch(name)
        missed += caught is None
        print(f"{name}: {caught or 'NOT CAUGHT'}", flush=True)
    return min(missed, 1)


if __name__ == "__main__":
    sys.exit(main())
