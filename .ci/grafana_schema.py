#!/usr/bin/env python3
"""Checks the dashboards against Grafana's schema, which is published as TypeScript types. It needs npm."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

DASHBOARDS = Path(__file__).resolve().parent.parent / "grafana" / "dashboards"
PACKAGES = ["@grafana/schema@13.2.3", "typescript@5.9.3"]

TYPES = """
import type { Dashboard } from "@grafana/schema/dist/types/raw/dashboard/x/types.gen";
import type * as stat from "@grafana/schema/dist/types/raw/composable/stat/panelcfg/x/types.gen";
import type * as timeseries from "@grafana/schema/dist/types/raw/composable/timeseries/panelcfg/x/types.gen";

// JSON has an enum's value in place of its member.
type Json<T> = T extends string ? `${T}` : T extends object ? { [K in keyof T]: Json<T[K]> } : T;
// Grafana fills in the options of a panel that are left out.
type Some<T> = T extends object ? { [K in keyof T]?: Some<T[K]> } : T;
"""


def assertions(dashboard: dict) -> list[str]:
    """A dashboard's type leaves each panel's options open, so those are checked against their plugin's."""
    checks = [(dashboard, "Dashboard")]
    for panel in dashboard["panels"]:
        if panel["type"] != "row":
            checks.append((panel["options"], f"Some<{panel['type']}.Options>"))
            if custom := panel["fieldConfig"]["defaults"].get("custom"):
                checks.append((custom, f"Some<{panel['type']}.FieldConfig>"))
    return [f"({json.dumps(value, indent=1)}) satisfies Json<{kind}>;\n" for value, kind in checks]


def main() -> int:
    with tempfile.TemporaryDirectory() as work:
        names = [f"{path.stem}.ts" for path in DASHBOARDS.glob("*.json")]
        for name in names:
            dashboard = json.loads((DASHBOARDS / name).with_suffix(".json").read_text())
            Path(work, name).write_text(TYPES + "".join(assertions(dashboard)))
        install = ["npm", "install", "--silent", "--no-audit", "--ignore-scripts", "--prefix", work, *PACKAGES]
        subprocess.run(install, check=True)
        tsc = ["node_modules/.bin/tsc", "--noEmit", "--strict", "--skipLibCheck", "--lib", "es2022", *names]
        return subprocess.run(tsc, cwd=work).returncode


if __name__ == "__main__":
    sys.exit(main())
