//! `--help` and completions.

use std::process::Command;

use super::parse;
use crate::cluster::*;

fn section<'a>(help: &'a str, heading: &str) -> &'a str {
    help.split_once(heading).map_or("", |(_, rest)| rest.split("\n\n").next().unwrap())
}

fn subcommands(help: &str) -> impl Iterator<Item = &str> {
    let names = section(help, "Commands:\n").lines().filter_map(|line| line.get(2..)?.split(' ').next());
    names.filter(|name| !["", "help"].contains(name))
}

#[test]
fn every_command_has_examples_that_parse() {
    let (c, mut paths, mut seen) = (Cluster::empty(), vec![String::new()], Vec::new());
    while let Some(path) = paths.pop() {
        let help = c.ok(&format!("{path} --help"));
        let examples = section(&help, "Examples:\n");
        assert!(
            examples.contains(&format!("ohm{path}")),
            "add an example of `ohm{path}` to src/cli/examples.sh"
        );
        assert!(parse(&c, &path, examples) >= examples.lines().count() / 2, "{examples}");
        paths.extend(subcommands(&help).map(|name| format!("{path} {name}")));
        seen.push(path);
    }
    assert!(seen.contains(&" node drain".into()) && seen.len() > 30, "{seen:?}");
    // The file is pairs of lines, so one out of step would lose all that follow.
    let lines = include_str!("../../../src/cli/examples.sh").lines().filter(|line| !line.is_empty());
    lines.enumerate().for_each(|(at, line)| assert_eq!(line.starts_with('#'), at % 2 == 0, "{line}"));
}

#[test]
#[ignore = "needs bash"]
fn bash_completes_commands_flags_and_values() {
    let c = Cluster::empty();
    c.write("ohm.bash", c.ok("completions bash"));
    let offers = |line: &str| {
        let script = r#". "$0"; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1))
            _ohm ohm "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"; echo "${COMPREPLY[*]}""#;
        c.finish(Command::new("bash").args(["-c", script]).arg(c.path("ohm.bash")).args(line.split(' ')))
            .stdout
    };
    let lines = ["ohm sub", "ohm node dr", "ohm run --time-l", "ohm jobs --state pe", "ohm kee"];
    assert_eq!(lines.map(offers), ["submit\n", "drain\n", "--time-limit\n", "pending\n", "\n"]);
}
