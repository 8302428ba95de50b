//! Reads what people write: TOML, YAML and JSON, with errors that give the place and the cause.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use ohm_cellstate::{Invalid, did_you_mean};
use serde::de::DeserializeOwned;

/// The largest file, and the largest request body.
pub const MAX_BYTES: usize = 32 << 20;

pub fn too_large(place: impl std::fmt::Display) -> Invalid {
    Invalid::new(place, format_args!("is over the limit of {} MiB", MAX_BYTES >> 20))
}

#[derive(Clone, Copy, Debug)]
pub enum Format {
    Toml,
    Yaml,
    Json,
}

/// A text that has not been parsed yet.
pub struct Document {
    name: String,
    format: Format,
    text: String,
}

impl Document {
    pub fn read(path: &Path) -> Result<Self, Invalid> {
        let name = path.display().to_string();
        let format = match path.extension().map(|extension| extension.to_ascii_lowercase()) {
            Some(extension) if extension == "toml" => Format::Toml,
            Some(extension) if extension == "yaml" || extension == "yml" => Format::Yaml,
            Some(extension) if extension == "json" => Format::Json,
            _ => return Err(Invalid::new(name, "the name must end in .toml, .yaml or .json")),
        };
        Ok(Self { text: read_text(path)?, name, format })
    }

    pub fn new(name: impl ToString, format: Format, bytes: &[u8]) -> Result<Self, Invalid> {
        let name = name.to_string();
        Ok(Self { text: decode(&name, bytes)?, name, format })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn parse<T: DeserializeOwned>(&self) -> Result<T, Invalid> {
        let fault = match self.format {
            Format::Toml => self.parse_toml(),
            Format::Yaml => self.parse_yaml(),
            Format::Json => self.parse_json(),
        };
        fault.map_err(|Fault { line, column, key: path, message }| {
            let key = if matches!(&*path, "" | "." | "?") { String::new() } else { format!(", {path}") };
            Invalid::new(format_args!("{}:{line}:{column}{key}", self.name), reworded(&message, &path))
        })
    }

    fn parse_toml<T: DeserializeOwned>(&self) -> Result<T, Fault> {
        let fault = |error: &toml::de::Error, key: String| {
            let before =
                &self.text[..self.text.floor_char_boundary(error.span().map_or(0, |span| span.start))];
            let (line, column) = (
                before.matches('\n').count() + 1,
                before.chars().rev().take_while(|c| *c != '\n').count() + 1,
            );
            Fault { line, column, key, message: error.message().into() }
        };
        let deserializer =
            toml::Deserializer::parse(&self.text).map_err(|error| fault(&error, String::new()))?;
        serde_path_to_error::deserialize(deserializer)
            .map_err(|error| fault(error.inner(), error.path().to_string()))
    }

    fn parse_yaml<T: DeserializeOwned>(&self) -> Result<T, Fault> {
        let options = serde_saphyr::options! {
            with_snippet: false,
            // `no` and `007` are names as often as they are values.
            strict_booleans: true,
            leading_zero_numbers_as_strings: true,
            // As many as a file of the largest size can hold, so only aliases can exhaust them.
            budget: serde_saphyr::budget! { max_nodes: MAX_BYTES / 2, max_events: MAX_BYTES },
        };
        let mut track = serde_path_to_error::Track::new();
        let parsed =
            serde_saphyr::with_deserializer_from_str_with_options(&self.text, options, |deserializer| {
                T::deserialize(serde_path_to_error::Deserializer::new(deserializer, &mut track))
            });
        parsed.map_err(|error| {
            let (line, column) =
                error.location().map_or((1, 1), |at| (at.line() as usize, at.column() as usize));
            Fault { line, column, key: track.path().to_string(), message: without_position(&error) }
        })
    }

    fn parse_json<T: DeserializeOwned>(&self) -> Result<T, Fault> {
        serde_json::from_str(&self.text).map_err(|error| {
            // Tracking the path slows parsing, and requests come this way, so it is done only to report a fault.
            let tracked =
                serde_path_to_error::deserialize::<_, T>(&mut serde_json::Deserializer::from_str(&self.text));
            let key = tracked.err().map(|error| error.path().to_string()).unwrap_or_default();
            Fault { line: error.line(), column: error.column(), key, message: without_position(&error) }
        })
    }
}

struct Fault {
    line: usize,
    column: usize,
    key: String,
    message: String,
}

fn without_position(error: &impl ToString) -> String {
    let message = error.to_string();
    message.rsplit_once(" at line ").map_or(&*message, |(message, _)| message).into()
}

/// The parsers' words for things, and the user's. A message that holds one is cut off after the replacement.
const WORDING: [(&str, &str); 10] = [
    (
        "invalid type: map, expected a sequence",
        "expected a list; in TOML, write the table's name in two brackets, as in [[job]]",
    ),
    ("expected a sequence", "expected a list"),
    ("expected string scalar", "expected a text; put it in quotes, as in \"{}\""),
    ("expected u16", "expected a whole number from 0 to 65535"),
    ("expected u32", "expected a whole number from 0 to 4294967295"),
    ("expected u64", "expected a whole number from 0"),
    ("expected f64", "expected a number"),
    ("expected i32", "expected a whole number"),
    ("expected struct", "expected a table of keys"),
    ("use from_str_multiple", "list several jobs under `job:` in one document"),
];

/// Puts a parser's message in the user's terms. Its list of every key helps less than the nearest one does.
pub fn reworded(message: &str, path: &str) -> String {
    let unknown = message.strip_prefix("unknown field `").and_then(|rest| rest.rsplit_once("`, expected"));
    let Some((key, expected)) = unknown else {
        let reword = |(theirs, ours): &(&str, &str)| Some(format!("{}{ours}", message.split_once(theirs)?.0));
        let message =
            WORDING.iter().find_map(reword).unwrap_or_else(|| message.replace("; use Option<String>", ""));
        let hint = if path.ends_with("command") && message.ends_with("a list") {
            ", such as [\"ls\", \"-l\"] or [\"sh\", \"-c\", \"ls | wc\"]"
        } else {
            ""
        };
        return message + hint;
    };
    if key == "stage" && path == "stage" {
        return "a stage belongs to a job; beside [[job]], write [[job.stage]]".into();
    }
    let words = expected.split(|c: char| !c.is_alphanumeric() && c != '_');
    let keys: Vec<_> = words.filter(|word| !["", "one", "of", "or"].contains(word)).collect();
    match did_you_mean(key, keys.iter().copied()) {
        hint if hint.is_empty() => format!("unknown key `{key}`; the keys here are {}", keys.join(", ")),
        hint => format!("unknown key `{key}`{hint}"),
    }
}

/// The text of a file, or of standard input for `-`.
pub fn read_text(path: &Path) -> Result<String, Invalid> {
    let name = path.display().to_string();
    let mut bytes = Vec::new();
    let source: std::io::Result<Box<dyn Read>> = if name == "-" {
        Ok(Box::new(std::io::stdin()))
    } else {
        File::open(path).map(|file| Box::new(file) as _)
    };
    let read = source.and_then(|source| source.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes));
    read.map_err(|error| Invalid::new(&name, error))?;
    if bytes.len() > MAX_BYTES {
        return Err(too_large(name));
    }
    decode(&name, &bytes)
}

/// UTF-8, or whatever a byte order mark says.
fn decode(name: &str, bytes: &[u8]) -> Result<String, Invalid> {
    let (text, encoding, has_errors) = encoding_rs::UTF_8.decode(bytes);
    if has_errors {
        let line = text.split(char::REPLACEMENT_CHARACTER).next().unwrap_or("").matches('\n').count() + 1;
        return Err(Invalid::new(
            format_args!("{name}:{line}"),
            format_args!("is not {} text; save it as UTF-8", encoding.name()),
        ));
    }
    Ok(text.into_owned())
}
