//! Examples in `--help`, and shell completions.

use anyhow::Result;
use clap::error::ErrorKind;
use clap::{Command, CommandFactory};
use clap_complete::Shell;

use super::Cli;
use super::output::Output;

/// Each is a comment and one line, and belongs to the first command that it runs.
const EXAMPLES: &str = include_str!("examples.sh");
/// Those whose first examples `ohm --help` shows.
const INTRODUCTION: [&str; 4] = ["run", "serve", "submit", "sim"];

/// Examples are added only when help has been asked for, so that no other start pays for them.
pub fn with_examples(usage: clap::Error) -> clap::Error {
    match usage.kind() {
        ErrorKind::DisplayHelp | ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand => {
            illustrated(Cli::command(), "ohm").try_get_matches().err().unwrap_or(usage)
        }
        _ => usage,
    }
}

fn illustrated(command: Command, path: &str) -> Command {
    let first_of = |child: &str| examples_of(&format!("{path} {child}")).into_iter().next();
    let examples = match path {
        "ohm" => INTRODUCTION.into_iter().filter_map(first_of).collect(),
        _ if command.has_subcommands() => {
            command.get_subcommands().map(Command::get_name).filter_map(first_of).collect()
        }
        _ => examples_of(path),
    };
    let heading = *command.get_styles().get_header();
    command.after_help(format!("{heading}Examples:{heading:#}\n{}", examples.join("\n"))).mut_subcommands(
        |child| {
            let path = format!("{path} {}", child.get_name());
            illustrated(child, &path)
        },
    )
}

fn examples_of(path: &str) -> Vec<String> {
    let runs_it = |line: &str| {
        let rest = line.find("ohm ").and_then(|start| line[start..].strip_prefix(path));
        rest.is_some_and(|rest| rest.is_empty() || rest.starts_with([' ', ')']))
    };
    let lines = Vec::from_iter(EXAMPLES.lines().filter(|line| !line.is_empty()));
    let pairs = lines.as_chunks().0.iter().filter(|[_, line]| runs_it(line));
    pairs.map(|[comment, line]| format!("  {comment}\n  {line}")).collect()
}

pub fn completions(shell: Shell, output: Output) -> Result<()> {
    // The generators offer hidden commands too.
    let all = Cli::command();
    let mut shown = Command::new("ohm")
        .version(env!("CARGO_PKG_VERSION"))
        .args(all.get_arguments())
        .subcommands(all.get_subcommands().filter(|command| !command.is_hide_set()).cloned());
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut shown, "ohm", &mut script);
    let script = String::from_utf8(script)?;
    output.print(&serde_json::json!({ "script": script }), |_| script.trim_end().into())
}
