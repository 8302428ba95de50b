//! How results are printed: as JSON, or as text in which nothing that a user wrote can act on the terminal.

use std::fmt::Display;
use std::io::Write;

use anyhow::Result;
use comfy_table::{CellAlignment, Table, presets};
use jiff::Timestamp;
use ohm_bench::report;
use ohm_cellstate::Span;
use serde::Serialize;

#[derive(Clone, Copy)]
pub struct Output {
    pub json: bool,
}

impl Output {
    /// `text` must pass what users wrote through [`plain`], as [`table`] does.
    pub fn print<T: Serialize>(self, document: &T, text: impl FnOnce(&T) -> String) -> Result<()> {
        let text = if self.json { serde_json::to_string(document)? } else { text(document) };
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
    let is_active =
        |c: char| c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.to_string().chars().fold(String::new(), |mut plain, c| {
        if is_active(c) {
            plain.extend(c.escape_default())
        } else {
            plain.push(c)
        }
        plain
    })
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
