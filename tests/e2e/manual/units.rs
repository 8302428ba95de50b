//! The systemd units.

use std::fs;
use std::process::Command;

use super::{ROOT, parse};
use crate::cluster::*;

const UNITS: [&str; 4] =
    ["ohm-server.service", "ohm-agent.service", "ohm-backup.service", "ohm-backup.timer"];

fn read(unit: &str) -> String {
    fs::read_to_string(format!("{ROOT}/deploy/{unit}")).unwrap()
}

#[test]
fn the_units_commands_parse() {
    let (c, mut calls) = (Cluster::empty(), 0);
    for unit in UNITS {
        let text = read(unit);
        let flags = text.split_once("as in FLAGS=").map_or("", |(_, rest)| rest.lines().next().unwrap());
        for (_, command) in text.lines().filter_map(|line| line.strip_prefix("Exec")?.split_once('=')) {
            calls += parse(&c, unit, &command.replace("$FLAGS", flags));
        }
    }
    assert_eq!(calls, 4);
}

#[test]
#[ignore = "needs systemd-analyze"]
fn systemd_finds_no_fault_in_the_units() {
    let c = Cluster::empty();
    for unit in UNITS {
        c.write(unit, read(unit).replace("/usr/local/bin/ohm", env!("CARGO_BIN_EXE_ohm")));
    }
    let ran = c.finish(Command::new("systemd-analyze").arg("verify").args(UNITS.map(|unit| c.path(unit))));
    // An unknown key is only a warning, and the machine's own units may have some.
    assert!(ran.status == 0 && !ran.stderr.contains("ohm-"), "{}", ran.stderr);
}
