//! A table of numbers under a header of any names.

use std::path::Path;

use anyhow::Result;
use ohm_cellstate::Invalid;

use super::source::{Place, Source};
use super::table::{commonest_separator, is_mostly_numbers, note_title, split};

/// With many more, all rows are about equally far apart, and a search has to look at each.
const MOST_FEATURES: usize = 64;

#[derive(Debug, Default)]
pub struct Features {
    pub names: Vec<String>,
    /// Row after row.
    pub values: Vec<f64>,
    /// What may be a sign of damage, and may as well be how the file was saved.
    pub doubts: Vec<String>,
}

struct Header {
    place: Place,
    separator: Option<char>,
    /// A column with no name is a margin, or numbers the rows as pandas and R do.
    names: Vec<String>,
}

impl Features {
    /// The header is the last line before the numbers.
    pub fn load(path: &Path) -> Result<Self> {
        let (mut source, mut buffer) = (Source::open(path)?, Vec::new());
        let (mut header, mut table) = (None::<Header>, Self::default());
        while let Some(line) = source.next_line(&mut buffer)? {
            let is_in_body = !table.values.is_empty();
            let own = commonest_separator(&line);
            let separator = header.as_ref().filter(|_| is_in_body).map_or(own, |header| header.separator);
            let fields = split(&line, separator);
            if fields.iter().all(|field| field.is_empty()) || is_in_body && line.starts_with("# ") {
                continue;
            }
            let is_row = is_in_body || header.as_ref().is_some_and(|header| header.is_followed_by(&line));
            match &header {
                Some(header) if is_row => header.read(&line, &source.place, &mut table.values)?,
                // Such as the 0,1,2 that pandas gives to columns with no names; any other is a row.
                _ if is_mostly_numbers(&fields) && !counts_up(&fields) => {
                    return Err(source.place.fault("has no header line before it to name the columns"));
                }
                _ => {
                    let names = fields.iter().map(ToString::to_string).collect();
                    let title = header.replace(Header { place: source.place.clone(), separator, names });
                    title.iter().for_each(|title| note_title(&mut source.doubts, &title.place));
                }
            }
        }
        let header = header.ok_or_else(|| Invalid::new(path.display(), "is empty"))?;
        if table.values.is_empty() {
            return Err(header.place.fault("is taken for the header, and no row of numbers follows"));
        }
        table.names = header.names.into_iter().filter(|name| !name.is_empty()).collect();
        Ok(Self { doubts: source.doubts, ..table })
    }
}

fn counts_up(fields: &[&str]) -> bool {
    fields.len() > 1
        && fields.iter().filter(|field| !field.is_empty()).zip(0..).all(|(field, at)| field.parse() == Ok(at))
}

impl Header {
    /// Whether the line is the first row, even if a faulty one, and not the true header under a title.
    fn is_followed_by(&self, line: &str) -> bool {
        let fields = split(line, self.separator);
        let is_number = |field: &&str| field.replace(',', ".").parse::<f64>().is_ok();
        fields.len() == self.names.len() && fields.iter().any(is_number)
            || is_mostly_numbers(&split(line, commonest_separator(line)))
    }

    fn read(&self, line: &str, place: &Place, values: &mut Vec<f64>) -> Result<()> {
        let fields = split(line, self.separator);
        let filled = fields.iter().rposition(|field| !field.is_empty()).map_or(0, |last| last + 1);
        let width = self.names.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
        if width > MOST_FEATURES {
            return Err(self
                .place
                .fault(format_args!("has {width} columns, over the limit of {MOST_FEATURES}")));
        } else if fields.len() < width || filled > width {
            let found = if filled > width { filled } else { fields.len() };
            let hint = if self.separator == Some(',') && line.contains('"') {
                "; write numbers with no commas in them"
            } else {
                ""
            };
            return Err(place.fault(format_args!(
                "has {found} fields where the header at {} has {width}{hint}",
                self.place
            )));
        }
        for (name, text) in self.names.iter().zip(fields).filter(|(name, _)| !name.is_empty()) {
            let Some(value) = text.parse().ok().filter(|value: &f64| value.is_finite()) else {
                let hint = if text.contains(',') { " with a decimal point and no commas" } else { "" };
                let [name, text] = [&**name, text].map(|text| String::from_iter(text.chars().take(40)));
                return Err(place.fault(format_args!("{name} is {text:?}, where a number{hint} is expected")));
            };
            values.push(value);
        }
        Ok(())
    }
}
