//! Lines of fields, as the traces' makers wrote them or as a spreadsheet saved them again.

use std::str::FromStr;

use anyhow::Result;
use itertools::Itertools;
use ohm_cellstate::limits::MAX_SPAN;
use ohm_cellstate::{Span, Time};
use smallvec::SmallVec;

use super::source::{Place, Source};

type Fields<'a> = SmallVec<[&'a str; 20]>;

const TITLE_LINES: usize = 10;
const SEPARATORS: [char; 3] = [',', ';', '\t'];

/// The columns of a format, in its own order.
pub(super) struct Columns {
    /// For each, the names that a header may give it, separated by `|`. Messages use the first.
    pub names: &'static [&'static str],
    pub header: Header,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Header {
    /// With one, columns may come in any order.
    Optional,
    Required,
    /// Fields are separated by runs of blanks. With `is_open`, a row may have any number more.
    None {
        is_open: bool,
    },
}

pub(super) struct Row<'a> {
    fields: Fields<'a>,
    names: &'static [&'static str],
    pub place: &'a Place,
}

impl Columns {
    pub fn read(&self, source: &mut Source, record: impl FnMut(&Row<'_>) -> Result<()>) -> Result<()> {
        self.read_with_comments(source, |_| {}, record)
    }

    /// Calls `record` for each row and `comment` for each line that starts with `;` or `#`.
    pub fn read_with_comments(
        &self,
        source: &mut Source,
        mut comment: impl FnMut(&str),
        mut record: impl FnMut(&Row<'_>) -> Result<()>,
    ) -> Result<()> {
        let (mut buffer, mut layout) = (Vec::new(), None::<Layout>);
        while let Some(line) = source.next_line(&mut buffer)? {
            let separator =
                layout.as_ref().map_or_else(|| self.separator_of(&line), |layout| layout.separator);
            let mut fields = split(&line, separator);
            if let Some(text) = line.trim_start().strip_prefix([';', '#']).filter(|_| separator != Some(';'))
            {
                comment(text);
                continue;
            } else if fields.iter().all(|field| field.is_empty()) {
                continue;
            }
            let layout = match &layout {
                Some(layout) => layout,
                None if is_mostly_numbers(&fields) && self.header == Header::Required => {
                    return Err(source.place.fault("has no header line before it to name the columns"));
                }
                None if is_mostly_numbers(&fields) => {
                    layout.insert(Layout { separator, width: self.names.len(), positions: None })
                }
                // A header, or else a title.
                None => {
                    layout = self.layout_of(&fields, separator, source)?;
                    let is_damaged = fields.len() >= self.names.len()
                        && fields.iter().any(|field| field.parse::<f64>().is_ok());
                    if layout.is_none() && is_damaged {
                        return Err(source
                            .place
                            .fault("is neither a record nor a header; if it is a title, start it with #"));
                    } else if layout.is_none() {
                        note_title(&mut source.doubts, &source.place);
                    }
                    continue;
                }
            };
            let is_open = self.header == Header::None { is_open: true };
            let filled = fields.iter().rposition(|field| !field.is_empty()).map_or(0, |last| last + 1);
            let least = layout.positions.iter().flatten().max().map_or(layout.width, |last| last + 1);
            if fields.len() < least || filled > layout.width && !is_open {
                let (found, width) = (if fields.len() < least { fields.len() } else { filled }, layout.width);
                return Err(source
                    .place
                    .fault(format_args!("has {found} fields where {width} are expected")));
            }
            if let Some(positions) = &layout.positions {
                fields = positions.iter().map(|at| fields[*at]).collect();
            }
            record(&Row { fields, names: self.names, place: &source.place })?;
            source.understood += 1;
        }
        Ok(())
    }

    fn separator_of(&self, line: &str) -> Option<char> {
        commonest_separator(line).filter(|_| !matches!(self.header, Header::None { .. }))
    }

    fn layout_of(
        &self,
        fields: &Fields<'_>,
        separator: Option<char>,
        source: &mut Source,
    ) -> Result<Option<Layout>> {
        let letters = |text: &str| text.to_lowercase().replace(|c: char| !c.is_alphanumeric(), "");
        let position = |names: &&str| {
            fields.iter().position(|field| names.split('|').any(|name| letters(name) == letters(field)))
        };
        let positions: Vec<_> = self.names.iter().map(position).collect();
        let named = positions.iter().flatten().count();
        if 2 * named <= self.names.len() {
            return Ok(None);
        }
        // Each column counts, so that of two formats with columns in common the nearer gets to say what lacks.
        source.understood += named as u64;
        let missing = self.names.iter().zip(&positions).filter(|(_, position)| position.is_none());
        match missing.map(|(names, _)| first_name(names)).join("`, `") {
            none if none.is_empty() => Ok(Some(Layout {
                separator,
                width: fields.len(),
                positions: positions.into_iter().collect(),
            })),
            missing => Err(source.place.fault(format_args!("the header has no column `{missing}`"))),
        }
    }
}

struct Layout {
    /// With none, runs of blanks.
    separator: Option<char>,
    width: usize,
    /// Where each of the format's columns is, if a header says.
    positions: Option<Vec<usize>>,
}

pub(super) fn note_title(doubts: &mut Vec<String>, place: &Place) {
    if doubts.len() < TITLE_LINES {
        doubts.push(format!("{place} is taken for a title"));
    }
}

pub(super) fn commonest_separator(line: &str) -> Option<char> {
    let commonest = SEPARATORS.into_iter().max_by_key(|separator| line.matches(*separator).count());
    commonest.filter(|separator| line.contains(*separator))
}

pub(super) fn split(line: &str, separator: Option<char>) -> Fields<'_> {
    fn unquoted(field: &str) -> &str {
        field.trim_matches([' ', '\t', '"', '\u{a0}'])
    }
    match separator {
        Some(separator) => line.split([separator]).map(unquoted).collect(),
        None => line.split([' ', ',', ';', '\t']).map(unquoted).filter(|field| !field.is_empty()).collect(),
    }
}

pub(super) fn is_mostly_numbers(fields: &Fields<'_>) -> bool {
    let numbers = fields.iter().filter(|field| field.parse::<f64>().is_ok()).count();
    2 * numbers > fields.iter().filter(|field| !field.is_empty()).count()
}

fn first_name(names: &str) -> &str {
    names.split('|').next().unwrap_or(names)
}

impl Row<'_> {
    pub fn len(&self) -> usize {
        self.fields.len()
    }

    pub fn text(&self, column: usize) -> &str {
        self.fields[column]
    }

    pub fn fault(&self, column: usize, expected: &str) -> anyhow::Error {
        let name = first_name(self.names[column.min(self.names.len() - 1)]);
        let text: String = self.text(column).chars().take(40).collect();
        self.place.fault(format_args!("{name} is {text:?}, where {expected} is expected"))
    }

    /// Also as a spreadsheet writes one, such as `12.0`.
    pub fn whole<T: FromStr>(&self, column: usize) -> Result<T> {
        let text = self.text(column);
        let digits = || text.split_once('.').filter(|(_, rest)| rest.bytes().all(|digit| digit == b'0'));
        let parsed = text.parse().ok().or_else(|| digits()?.0.parse().ok());
        parsed.ok_or_else(|| self.fault(column, "a whole number within range"))
    }

    pub fn number(&self, column: usize) -> Result<f64> {
        let number = self.text(column).parse().ok().filter(|number: &f64| number.is_finite());
        number.ok_or_else(|| self.fault(column, "a number"))
    }

    /// From seconds. It may be negative, which most formats use for "unknown".
    pub fn span(&self, column: usize) -> Result<Span> {
        let span = Span::from_secs_f64(self.number(column)?);
        if span.0.unsigned_abs() <= MAX_SPAN.0.unsigned_abs() {
            return Ok(span);
        }
        Err(self.fault(column, &format!("a number of seconds up to {MAX_SPAN}")))
    }

    /// From seconds since any origin, 1970 included.
    pub fn time(&self, column: usize) -> Result<Time> {
        let seconds = Some(self.number(column)?).filter(|seconds| seconds.abs() < 1e11);
        Ok(Time(Span::from_secs_f64(seconds.ok_or_else(|| self.fault(column, "a time in seconds"))?).0))
    }

    /// `read` of the column, unless it is empty.
    pub fn optional<T>(&self, column: usize, read: impl Fn(&Self, usize) -> Result<T>) -> Result<Option<T>> {
        (!self.text(column).is_empty()).then(|| read(self, column)).transpose()
    }
}
