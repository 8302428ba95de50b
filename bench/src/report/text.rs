//! What users wrote, in forms that a terminal, a browser or a spreadsheet will only show.

use std::borrow::Cow;

/// A control character, or one that reorders the text around it.
pub fn is_active(c: char) -> bool {
    c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Writes active characters as escapes, but for those in `kept`.
pub fn escaped<'a>(text: &'a str, kept: &[char]) -> Cow<'a, str> {
    let is_escaped = |c: char| is_active(c) && !kept.contains(&c);
    if !text.contains(is_escaped) {
        return text.into();
    }
    let mut shown = String::with_capacity(text.len());
    text.chars().for_each(|c| if is_escaped(c) { shown.extend(c.escape_default()) } else { shown.push(c) });
    shown.into()
}

/// A field of CSV in which a spreadsheet will find no formula, even one that splits rows at semicolons.
pub(crate) fn csv_field(text: &str) -> Cow<'_, str> {
    let is_formula = |cell: &str| {
        let is_negative_number = cell.starts_with('-') && cell.parse().is_ok_and(f64::is_finite);
        let start = cell.trim_start_matches(|c: char| c.is_whitespace() || c == '"');
        start.starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠']) && !is_negative_number
    };
    let (text, ends_cell) = (escaped(text, &['\n']), [';', '\n']);
    if !text.split_inclusive(ends_cell).any(is_formula) {
        return text;
    }
    text.split_inclusive(ends_cell).flat_map(|cell| [if is_formula(cell) { "'" } else { "" }, cell]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_cell_of_a_spreadsheet_starts_a_formula() {
        for (text, field) in [
            ("=1+1", "'=1+1"),
            ("+1", "'+1"),
            ("-1+1", "'-1+1"),
            ("-inf", "'-inf"),
            ("@SUM(A1)", "'@SUM(A1)"),
            (" =1", "' =1"),
            ("＝1", "'＝1"),
            ("\t=1", "\\t=1"),
            ("\r=1", "\\r=1"),
            ("a;=1;\"@b", "a;'=1;'\"@b"),
            ("a\n=1", "a\n'=1"),
            ("\x1b[2J\u{202e}", "\\u{1b}[2J\\u{202e}"),
            ("-1.5", "-1.5"),
            ("a-b, \"c\"=d; é", "a-b, \"c\"=d; é"),
        ] {
            assert_eq!(csv_field(text), field);
        }
    }
}
