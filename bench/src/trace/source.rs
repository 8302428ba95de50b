//! A trace file as lines or JSON values, whether it is compressed or not, with the place of each.

use std::fmt;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::path::Path;

use anyhow::Result;
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::MultiGzDecoder;
use ohm_cellstate::{Invalid, Name};
use serde::de::DeserializeOwned;

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
/// How much of a file its format is recognised by.
const START_BYTES: u64 = 16 << 10;
const LONGEST_LINE: u64 = 256 << 20;

#[derive(Clone, Debug)]
pub(crate) struct Place {
    file: Name,
    line: u64,
}

impl Place {
    pub fn fault(&self, cause: impl ToString) -> anyhow::Error {
        Invalid::new(self, cause).into()
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.file, self.line)
    }
}

pub(crate) struct Source {
    reader: Box<dyn BufRead>,
    start: Vec<u8>,
    /// Of the line that was read last.
    pub place: Place,
    /// How many headers and records the reader has made sense of.
    pub understood: u64,
    pub doubts: Vec<String>,
}

impl Source {
    pub fn open(path: &Path) -> Result<Self> {
        let unreadable = |error| Invalid::new(path.display(), error);
        let mut file = BufReader::new(
            File::open(if path == "-" { Path::new("/dev/stdin") } else { path }).map_err(unreadable)?,
        );
        let is_gzip = file.fill_buf().map_err(unreadable)?.starts_with(&GZIP_MAGIC);
        let bytes: Box<dyn Read> = if is_gzip { Box::new(MultiGzDecoder::new(file)) } else { Box::new(file) };
        let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes);
        let (mut text, mut start) = (BufReader::with_capacity(1 << 16, text), Vec::new());
        let mut place = Place { file: path.display().to_string().into(), line: 0 };
        // To the end of a line, so that a reader is not judged on half of one.
        let read = (&mut text).take(START_BYTES).read_to_end(&mut start);
        if let Err(error) = read.and_then(|_| (&mut text).take(LONGEST_LINE).read_until(b'\n', &mut start)) {
            place.line = start.split(|byte| *byte == b'\n').count() as u64;
            return Err(place.fault(damage(error)));
        }
        Ok(Self {
            reader: Box::new(Cursor::new(start.clone()).chain(text)),
            start,
            place,
            understood: 0,
            doubts: Vec::new(),
        })
    }

    /// The first lines, as a file of their own.
    pub fn start(&self) -> Self {
        let (reader, place) = (Box::new(Cursor::new(self.start.clone())), self.place.clone());
        Self { reader, start: self.start.clone(), place, understood: 0, doubts: Vec::new() }
    }

    pub fn start_has_any(&self, keys: &[&str]) -> bool {
        let start = String::from_utf8_lossy(&self.start);
        keys.iter().any(|key| start.contains(key))
    }

    pub fn first_line(mut self) -> Result<Place> {
        match self.next_line(&mut Vec::new())? {
            Some(_) => Ok(self.place),
            None => Err(Invalid::new(self.place.file, "is empty").into()),
        }
    }

    /// The next line that is not blank, without its ending.
    pub fn next_line<'a>(&mut self, buffer: &'a mut Vec<u8>) -> Result<Option<std::borrow::Cow<'a, str>>> {
        loop {
            buffer.clear();
            self.place.line += 1;
            match (&mut self.reader).take(LONGEST_LINE).read_until(b'\n', buffer) {
                Err(error) => return Err(self.place.fault(damage(error))),
                Ok(0) => return Ok(None),
                Ok(length) if length as u64 == LONGEST_LINE => {
                    return Err(self
                        .place
                        .fault(format_args!("is over the limit of {} MiB", LONGEST_LINE >> 20)));
                }
                Ok(_) if buffer.trim_ascii().is_empty() => {}
                Ok(_) => {
                    if !buffer.ends_with(b"\n") {
                        self.doubts.push(format!(
                            "{} has no line ending; if the file is cut short, its last field is wrong",
                            self.place
                        ));
                    }
                    while buffer.pop_if(|byte| matches!(byte, b'\r' | b'\n')).is_some() {}
                    if buffer.contains(&b'\r') {
                        return Err(self
                            .place
                            .fault("has lines that end in CR alone; save it with LF or CRLF"));
                    }
                    // Comments come in any encoding, and no number is changed by this.
                    return Ok(Some(String::from_utf8_lossy(buffer)));
                }
            }
        }
    }

    /// The next of a sequence of JSON objects, which may be wrapped in a list. `place` is then where it starts.
    pub fn next_object<T: DeserializeOwned>(&mut self, lines_read: &mut u64) -> Result<Option<T>> {
        loop {
            self.place.line = *lines_read + 1;
            match self.reader.fill_buf().map_err(|error| self.place.fault(damage(error)))?.first() {
                None => return Ok(None),
                Some(byte) if byte.is_ascii_whitespace() || b"[,]".contains(byte) => {
                    *lines_read += u64::from(*byte == b'\n');
                    self.reader.consume(1);
                }
                Some(_) => break,
            }
        }
        let mut json = serde_json::Deserializer::from_reader(LineCounter(&mut self.reader, lines_read));
        let error = match T::deserialize(&mut json) {
            Ok(object) => return Ok(Some(object)),
            Err(error) => error,
        };
        self.place.line += error.line().saturating_sub(1) as u64;
        let message = error.to_string();
        let cause = message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause);
        Err(self.place.fault(if error.is_eof() { "the file ends in the middle of a record" } else { cause }))
    }
}

fn damage(error: io::Error) -> String {
    format!("cannot be read from here on, so it is cut short or damaged: {error}")
}

struct LineCounter<'a, R>(R, &'a mut u64);

impl<R: Read> Read for LineCounter<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.0.read(buffer)?;
        *self.1 += buffer[..length].iter().filter(|byte| **byte == b'\n').count() as u64;
        Ok(length)
    }
}
