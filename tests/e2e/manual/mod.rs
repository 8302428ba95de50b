//! The examples in README.md, docs/ and `--help`, and the units in deploy/.

mod help;
mod reader;
mod shell;
mod units;

use std::fs;
use std::path::Path;

use self::reader::Reader;
use self::shell::statements;
use crate::cluster::*;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

struct Page {
    name: String,
    text: String,
}

fn pages() -> Vec<Page> {
    let docs = fs::read_dir(format!("{ROOT}/docs")).unwrap().map(|entry| entry.unwrap().file_name());
    let names = docs.map(|name| format!("docs/{}", name.display())).filter(|name| name.ends_with(".md"));
    let read = |name: String| Page { text: fs::read_to_string(format!("{ROOT}/{name}")).unwrap(), name };
    names.chain(["README.md".into()]).map(read).collect()
}

impl Page {
    /// The fenced blocks, each with the words after its fence.
    fn blocks(&self) -> impl Iterator<Item = (&str, &str)> {
        self.text.split("```").skip(1).step_by(2).map(|block| block.split_once('\n').unwrap())
    }
}

/// Gives each of the script's calls to the real command line, which carries out none. Returns how many there are.
fn parse(c: &Cluster, place: &str, script: &str) -> usize {
    let statements = statements(script);
    let calls = statements.iter().flat_map(|statement| statement.calls()).inspect(|words| {
        let ran = c.finish(c.command("parse --").args(*words));
        assert_eq!(ran.status, 0, "{place}: ohm {}\n{}", words.join(" "), ran.stderr);
    });
    calls.count()
}

#[test]
fn every_command_in_the_manual_parses_and_every_toml_block_is_valid() {
    let (c, mut calls, mut files) = (Cluster::empty(), 0, 0);
    for page in pages() {
        for (kind, block) in page.blocks() {
            match kind {
                "sh" | "sh no-run" => calls += parse(&c, &page.name, block),
                "console" => {
                    let typed = block.lines().filter_map(|line| line.strip_prefix("$ "));
                    calls += typed.map(|line| parse(&c, &page.name, line)).sum::<usize>();
                }
                "toml" => {
                    c.write("block.toml", block);
                    let ran = c.run("check block.toml");
                    assert_eq!(ran.status, 0, "{}: {}\n{block}", page.name, ran.stderr);
                    files += 1;
                }
                _ => assert!(!["bash", "shell"].contains(&kind), "{}: call it `sh`", page.name),
            }
        }
    }
    assert!(calls >= 40 && files >= 5, "only {calls} commands and {files} files were found");
    c.fails("parse -- run --no-such-flag -- true", 2, "--no-such-flag");
    c.fails("parse -- scale 7", 2, "required");
}

#[test]
fn every_link_in_the_manual_leads_somewhere() {
    let anchor = |heading: &str| {
        let kept = heading
            .trim_start_matches('#')
            .trim()
            .chars()
            .filter(|c| c.is_alphanumeric() || " -_".contains(*c));
        String::from_iter(kept).to_lowercase().replace(' ', "-")
    };
    for page in pages() {
        let prose = String::from_iter(page.text.split("```").step_by(2));
        let links = prose.split("](").skip(1).filter_map(|rest| Some(rest.split_once(')')?.0));
        for link in links.filter(|link| !link.contains("://")) {
            let (file, section) = link.split_once('#').unwrap_or((link, ""));
            let own = Path::new(ROOT).join(&page.name);
            let path = if file.is_empty() { own } else { own.with_file_name(file) };
            let has_section = || {
                fs::read_to_string(&path)
                    .unwrap()
                    .lines()
                    .any(|line| line.starts_with('#') && anchor(line) == section)
            };
            assert!(path.exists() && (section.is_empty() || has_section()), "{}: {link}", page.name);
        }
    }
}

/// Each page is followed from top to bottom, on a cell of its own. A block fenced `sh no-run` is passed over.
#[test]
#[ignore = "needs bash, curl and jq"]
fn the_examples_in_the_manual_run() {
    let follow = |page: &Page| {
        let script =
            String::from_iter(page.blocks().filter(|(kind, _)| *kind == "sh").map(|(_, block)| block));
        let (mut reader, mut ran) = (None, 0);
        for statement in statements(&script) {
            let reader = reader.get_or_insert_with(Reader::new);
            match reader.hindrance(&statement) {
                Some(cause) => println!("{}: not run, as it {cause}: {}", page.name, statement.text),
                None => {
                    reader
                        .run(&statement)
                        .unwrap_or_else(|said| panic!("{}: {}\n{said}", page.name, statement.text));
                    ran += 1;
                }
            }
        }
        ran
    };
    let pages = pages();
    let ran: usize = std::thread::scope(|scope| {
        let readers = Vec::from_iter(pages.iter().map(|page| scope.spawn(|| follow(page))));
        readers.into_iter().map(|reader| reader.join().unwrap()).sum()
    });
    println!("{ran} lines were run");
    assert!(ran >= 25);
}
