#!/usr/bin/env python3
"""An outside scheduler for ohm: the job with the least CPU still to start goes first, each task on the emptiest node.

Usage: smallest_first.py NAME, for a [[scheduler]] with `policy = "outside"`. See docs/own-scheduler.md.
"""

import http.client
import json
import os
import ssl
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path
from typing import Any

Document = dict[str, Any]  # /openapi.json has the keys of each
Amounts = dict[str, int]

MOST_CLAIMS = 1000  # in one proposal, but for a gang
REST_S = 2  # after a refusal that no view explains, such as room that is held for another job


class Server:
    """The one that OHM_SERVER and OHM_TOKEN name, or else access.json."""

    def __init__(self, scheduler: str) -> None:
        state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
        file = Path(os.environ.get("OHM_DIR") or state / "ohm") / "access.json"
        access = json.loads(file.read_text()) if file.exists() else {}
        self.url = f"{os.environ.get('OHM_SERVER') or access['url']}/v1/schedulers/{scheduler}/"
        self.headers = {"Authorization": f"Bearer {os.environ.get('OHM_TOKEN') or access['token']}"}
        tls = ssl.create_default_context(cadata=access.get("certificate"))
        tls.check_hostname = not access.get("certificate")  # a pinned certificate is proof enough
        self.opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=tls))

    def call(self, path: str, body: Document | None = None) -> Document:
        request = urllib.request.Request(self.url + path, json.dumps(body).encode() if body else None, self.headers)
        with self.opener.open(request, timeout=60) as answer:
            return dict(json.load(answer))


def suits(node: Document, stage: Document) -> bool:
    """Whether it could take a task of the stage if it were empty."""
    return (
        node["state"] == "ready"
        and all(node["capacity"].get(kind, 0) >= amount for kind, amount in stage["demand"].items())
        and all(node["labels"].get(key) in values for key, values in stage["selector"].items())
        and all(taint in stage["tolerate"] for taint in node["taints"])
    )


def fits(demand: Amounts, left: Amounts) -> bool:
    return all(left.get(kind, amount) >= amount for kind, amount in demand.items())


def less(left: Amounts, demand: Amounts) -> Amounts:
    return {kind: amount - demand.get(kind, 0) for kind, amount in left.items()}


class Scheduler:
    def __init__(self) -> None:
        self.version = ""
        self.nodes: dict[str, Document] = {}
        self.jobs: dict[int, Document] = {}
        self.headroom: dict[str, Amounts] = {}
        self.resting: dict[tuple[int, str], float] = {}  # until when a job keeps off a node

    def follow(self, server: Server) -> None:
        wait = "1s" if self.resting else "30s"
        view = server.call(f"cell?since={self.version}&wait={wait}" if self.version else "cell")
        if view["whole"]:
            self.nodes, self.jobs = {}, {}
        self.nodes |= {node["name"]: node for node in view["nodes"]}
        self.jobs |= {job["id"]: job for job in view["jobs"]}
        for name in view["removed_nodes"]:
            self.nodes.pop(name, None)
        for job in view["finished_jobs"]:
            self.jobs.pop(job, None)
        self.headroom = {queue["name"]: queue["headroom"] for queue in view["queues"]}
        self.resting = {key: until for key, until in self.resting.items() if until > time.monotonic()}
        self.version = view["version"]

    def decide(self) -> Document:
        def size(job: Document) -> tuple[int, int]:
            return -job["priority"], sum(stage["ready"] * stage["demand"].get("cpu", 0) for stage in job["stages"])

        free, headroom, budget = {name: node["free"] for name, node in self.nodes.items()}, dict(self.headroom), MOST_CLAIMS
        transactions: list[Document] = []
        standing: list[Document] = []
        holds: list[Document] = []
        for job in sorted(self.jobs.values(), key=size):
            before, queue = (dict(free), dict(headroom)), job["queue"]
            claims: list[Document] = []
            roomy: list[str] = []
            for stage in (stage for stage in job["stages"] if stage["ready"] and (budget > 0 or claims)):
                demand, own, left = stage["demand"], {"job": job["id"], "stage": stage["name"]}, stage["ready"]
                suited = [name for name, node in self.nodes.items() if suits(node, stage)]
                roomy = [name for name in suited if (job["id"], name) not in self.resting and fits(demand, free[name])]
                while left and roomy and fits(demand, headroom[queue]) and (budget > 0 or job["gang"]):
                    node = max(roomy, key=lambda name: (name not in stage["failed_on"], free[name]["cpu"]))
                    claims.append({"node": node, "stage": stage["name"]})
                    free[node], headroom[queue] = less(free[node], demand), less(headroom[queue], demand)
                    left, budget = left - 1, budget - 1
                    if not fits(demand, free[node]):
                        roomy.remove(node)
                # Quicker schedulers would take all the room that comes free, so the cell is told what waits for it.
                if left and suited:
                    standing.append(own | {"tasks": left})
                    if job["gang"] or not stage["running"]:
                        holds.append(own | {"nodes": suited[:1024]})
            if job["gang"] and len(claims) < sum(stage["ready"] for stage in job["stages"]):
                (free, headroom), budget = before, budget + len(claims)
            elif claims:
                transactions.append({"job": job["id"], "claims": claims, "fallbacks": roomy[:16]})
        return {"seen": self.version, "transactions": transactions, "standing": standing[:256], "holds": holds[:1]}

    def hear(self, receipt: Document) -> None:
        """A race that was lost needs nothing: the tasks still wait, and the next view shows who won."""
        for verdict in receipt["verdicts"]:
            for loss in (loss for loss in verdict["losses"] if not loss["winner"] and loss["reason"] != "task_gone"):
                self.resting[verdict["job"], loss["claim"]["node"]] = time.monotonic() + REST_S


def main(name: str) -> None:
    scheduler = Scheduler()
    while True:
        try:
            server = Server(name)
            while True:
                scheduler.follow(server)
                scheduler.hear(server.call("transactions", scheduler.decide()))
        except (OSError, http.client.HTTPException) as error:
            if isinstance(error, urllib.error.HTTPError) and error.code in (400, 401, 403, 404):
                sys.exit(f"error: {json.load(error)['detail']}")
            print(f"{error}; trying again", file=sys.stderr)
            time.sleep(1)


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) == 2 else sys.exit(__doc__))
