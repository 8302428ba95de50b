//! How results are printed: as JSON, or as text in which nothing that a user wrote can act on the terminal.

use std::fmt::Display;
use std::io::Write;

use anyhow::Result;
use comfy_table::{CellAlignment, Table, presets};
use jiff::Timestamp;
use ohm_bench::report;
use ohm_bench::report::text::{escaped, is_active};
use ohm_cellstate::Span;
use serde::Serialize;

#[derive(Clone, Copy)]
pub struct Output {
    pub json: bool,
}

impl Output {
    /// Only the line breaks of `text` act on the terminal. What users wrote goes through [`plain`], as in a
    /// [`table`], so that it cannot pass for a line of ours.
    pub fn print<T: Serialize>(self, document: &T, text: impl FnOnce(&T) -> String) -> Result<()> {
        let text = match self.json {
            true => inert_json(serde_json::to_string(document)?),
            false => escaped(&text(document), &['\n']).into(),
        };
        if !text.is_empty() {
            writeln!(std::io::stdout().lock(), "{text}")?;
        }
        Ok(())
    }

    /// The document for one thing is that thing's, and for several, a list.
    pub fn print_each<T: Serialize>(self, documents: &[T], line: impl Fn(&T) -> String) -> Result<()> {
        match documents {
            [only] => self.print(only, line),
            _ => self.print(&documents, |documents| Vec::from_iter(documents.iter().map(line)).join("\n")),
        }
    }

    /// Only for JSON. People are told on standard error.
    pub fn print_error(self, message: &str) {
        _ = self.print(&serde_json::json!({ "error": message }), |_| String::new());
    }
}

/// A line for people, on standard error.
pub fn note(message: impl Display) {
    _ = writeln!(std::io::stderr().lock(), "{}", plain(message));
}

/// Writes control characters, and those that reorder text, as escapes.
pub fn plain(text: impl Display) -> String {
    escaped(&text.to_string(), &[]).into()
}

/// The same document. JSON must escape only some control characters, and terminals obey others too.
fn inert_json(json: String) -> String {
    if !json.contains(is_active) {
        return json;
    }
    json.chars().fold(String::new(), |mut inert, c| {
        if is_active(c) {
            inert += &format!("\\u{:04x}", u32::from(c))
        } else {
            inert.push(c)
        }
        inert
    })
}

/// A task's output for the terminal of someone who need not trust it. It keeps its layout and its colours.
pub fn tamed(output: &[u8]) -> String {
    let output = String::from_utf8_lossy(output);
    let (mut tamed, mut is_coloured) = (String::with_capacity(output.len()), false);
    for (position, piece) in output.split('\x1b').enumerate() {
        let after_numbers = |rest: &str| rest.chars().find(|c| !matches!(c, '0'..='9' | ';' | ':'));
        if position > 0 {
            let is_colour = piece.strip_prefix('[').and_then(after_numbers) == Some('m');
            tamed += &escaped("\x1b", if is_colour { &['\x1b'] } else { &[] });
            is_coloured |= is_colour;
        }
        tamed += &escaped(piece, &['\n', '\r', '\t']);
    }
    // Or it could hide what comes after it.
    tamed + if is_coloured { "\x1b[0m" } else { "" }
}

/// A heading that starts with `>` has its column aligned to the right.
pub fn table<const N: usize>(headings: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    table_of(&headings, rows)
}

pub fn titled_tables(tables: Vec<(impl Display, report::Table)>) -> String {
    // A heading with a dot or a line in it is a key of a file, and is written as it is there.
    let loud = |heading: &String| {
        if heading.contains(['.', '_']) { heading.clone() } else { heading.to_uppercase() }
    };
    let titled = tables.into_iter().map(|(title, report::Table { headings, rows })| {
        format!("{title}\n{}", table_of(&Vec::from_iter(headings.iter().map(loud)), rows))
    });
    Vec::from_iter(titled).join("\n\n")
}

fn table_of(
    headings: &[impl AsRef<str>],
    rows: impl IntoIterator<Item = impl IntoIterator<Item = String>>,
) -> String {
    let (mut table, headings) = (Table::new(), headings.iter().map(AsRef::as_ref));
    table
        .load_style(presets::NOTHING)
        .set_header(headings.clone().map(|heading| plain(heading.trim_start_matches('>'))));
    table.add_rows(rows.into_iter().map(|row| row.into_iter().map(plain)));
    for (column, heading) in table.column_iter_mut().zip(headings) {
        column.set_padding((0, 2));
        if heading.starts_with('>') {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    table.trim_fmt()
}

pub fn seconds(seconds: f64) -> String {
    Span::from_secs_f64(seconds).to_string()
}

pub fn between(earlier: Timestamp, later: Timestamp) -> String {
    seconds(later.duration_since(earlier).as_secs_f64())
}

pub fn or_dash(value: Option<impl Display>) -> String {
    value.map_or_else(|| "-".into(), |value| value.to_string())
}

pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn output_keeps_its_colours_and_can_do_nothing_else() {
        assert_eq!(tamed("é\ta\r\n".as_bytes()), "é\ta\r\n");
        assert_eq!(tamed(b"\x1b[1;31mred"), "\x1b[1;31mred\x1b[0m");
        assert_eq!(
            tamed(b"\x1b[2J\x1b]52;c;eA==\x07\x1b[>4m\xc2\x9b6n\x9b\x1b"),
            "\\u{1b}[2J\\u{1b}]52;c;eA==\\u{7}\\u{1b}[>4m\\u{9b}6n\u{fffd}\\u{1b}"
        );
    }
}
