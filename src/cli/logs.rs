//! Shows tasks' output: each stream on ours, a whole line at a time where several tasks share it.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{IsTerminal, Write};
use std::process::ExitCode;

use anyhow::{Result, anyhow};
use base64::Engine;
use indicatif::ProgressBar;
use ohm_cellstate::{Bytes, Span};
use reqwest::Method;
use serde::Serialize;

use super::FAILED;
use super::client::Client;
use super::output::{Output, plain, tamed};
use crate::api::{LogData, LogLine, LogQuery};
use crate::protocol::Stream;

/// A longer line is shown in pieces.
const LONGEST_LINE: usize = 1 << 20;

#[derive(clap::Args)]
pub struct LogArgs {
    #[command(flatten)]
    target: super::Target,
    /// Keep showing output until the job or task has finished
    #[arg(long, short)]
    follow: bool,
    /// Show earlier and beaten attempts too, and not only the one that stands for each task
    #[arg(long)]
    all: bool,
    /// Start each line with its task
    #[arg(long)]
    prefix: bool,
}

pub async fn show(client: &Client, args: LogArgs, output: Output) -> Result<ExitCode> {
    let view = client.status_after(&args.target.id, Span::ZERO).await?;
    let style = Style { prefix: args.prefix, shares_streams: view.tasks.total() != 1, keeps_stdout: false };
    let mut printer = Printer::new(style, ProgressBar::hidden());
    printer.tames = true;
    printer.collected = output.json.then(Vec::new);
    printer
        .read(client, &view.target, LogQuery { follow: args.follow, all: args.all, ..LogQuery::default() })
        .await?;
    if let Some(collected) = &printer.collected {
        output.print(&serde_json::json!({ "logs": collected }), |_| String::new())?;
    }
    Ok(if printer.is_whole { ExitCode::SUCCESS } else { ExitCode::from(FAILED) })
}

#[derive(Clone, Copy)]
pub struct Style {
    pub prefix: bool,
    /// Several tasks may write at once, so their lines must be kept whole.
    pub shares_streams: bool,
    /// Standard output is kept for a JSON document, so everything goes to standard error.
    pub keeps_stdout: bool,
}

#[derive(Serialize)]
struct Collected {
    task: String,
    attempt: u32,
    stream: Stream,
    text: String,
}

#[derive(Default)]
struct Place {
    /// What has been received, so that a stream that is opened again shows nothing twice.
    offset: u64,
    unfinished_line: Vec<u8>,
}

pub struct Printer {
    style: Style,
    bar: ProgressBar,
    places: BTreeMap<(String, u32), [Place; 2]>,
    /// The attempts that have been shown to their end, which a stream that is opened again starts with.
    closed: BTreeSet<(String, u32)>,
    /// In order, with each run of one stream joined.
    unprinted: Vec<(Stream, Vec<u8>)>,
    /// For `--json`, in place of printing.
    collected: Option<Vec<Collected>>,
    /// The job may be someone else's, so its output must not command a terminal.
    tames: bool,
    pub is_whole: bool,
}

impl Printer {
    pub fn new(style: Style, bar: ProgressBar) -> Self {
        Self {
            style,
            bar,
            places: BTreeMap::new(),
            closed: BTreeSet::new(),
            unprinted: Vec::new(),
            collected: None,
            tames: false,
            is_whole: true,
        }
    }

    pub async fn read(&mut self, client: &Client, target: &str, query: LogQuery) -> Result<()> {
        let mut read_once = async || {
            let request = client.request(Method::GET, &["jobs", target, "logs"])?.query(&query);
            let (mut response, mut received) = (client.send(request).await?, Vec::new());
            while let Some(chunk) = response.chunk().await.map_err(|error| client.unreachable(error))? {
                received.extend_from_slice(&chunk);
                let Some(end) =
                    chunk.iter().rposition(|byte| *byte == b'\n').map(|at| received.len() - chunk.len() + at)
                else {
                    continue;
                };
                let mut has_ended = false;
                for line in serde_json::Deserializer::from_slice(&received[..end]).into_iter() {
                    has_ended = self.take(line?)?;
                }
                received.drain(..=end);
                self.flush().await?;
                if has_ended {
                    return Ok(());
                }
            }
            Err(client.unreachable(anyhow!("the output was cut short")).into())
        };
        if query.follow { client.outlast(read_once).await } else { read_once().await }
    }

    /// Says whether that was the last line.
    fn take(&mut self, line: LogLine) -> Result<bool> {
        match line {
            LogLine::Output { task, attempt, stream, offset, data } => {
                let data = match data {
                    LogData::Text(text) => text.into_bytes(),
                    LogData::Base64(encoded) => base64::prelude::BASE64_STANDARD.decode(encoded)?,
                };
                let key = (task, attempt);
                if !self.closed.contains(&key) {
                    self.take_output(key, stream, offset, &data);
                }
            }
            LogLine::Missing { task, attempt, cause } => {
                if !self.closed.contains(&(task.clone(), attempt)) {
                    self.note_missing(&task, &cause);
                }
            }
            LogLine::Closed { task, attempt } => {
                let key = (task, attempt);
                self.finish_lines(&key);
                self.places.remove(&key);
                self.closed.insert(key);
            }
            LogLine::End => {
                Vec::from_iter(self.places.keys().cloned()).iter().for_each(|key| self.finish_lines(key));
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn take_output(&mut self, key: (String, u32), stream: Stream, offset: u64, data: &[u8]) {
        let seen = self.places.entry(key.clone()).or_default()[stream as usize].offset;
        if offset > seen {
            self.finish_lines(&key);
            self.note_missing(
                &key.0,
                &format!(
                    "{} of its {stream} were dropped here to bound the log",
                    Bytes((offset - seen) as i64)
                ),
            );
        }
        let Some(place) = self.places.get_mut(&key).map(|places| &mut places[stream as usize]) else {
            return;
        };
        place
            .unfinished_line
            .extend_from_slice(data.get(seen.saturating_sub(offset) as usize..).unwrap_or_default());
        place.offset = seen.max(offset + data.len() as u64);
        let keeps_lines = self.style.shares_streams || self.style.prefix || self.collected.is_some();
        let mut end = place.unfinished_line.iter().rposition(|byte| *byte == b'\n').map_or(0, |at| at + 1);
        if !keeps_lines || place.unfinished_line.len() - end > LONGEST_LINE {
            end = place.unfinished_line.len()
                - if self.tames { cut_character(&place.unfinished_line) } else { 0 };
        }
        let rest = place.unfinished_line.split_off(end);
        let lines = std::mem::replace(&mut place.unfinished_line, rest);
        self.emit(&key, stream, &lines);
    }

    fn finish_lines(&mut self, key: &(String, u32)) {
        for stream in Stream::BOTH {
            let line = self
                .places
                .get_mut(key)
                .map(|places| std::mem::take(&mut places[stream as usize].unfinished_line));
            self.emit(key, stream, &line.unwrap_or_default());
        }
    }

    fn emit(&mut self, (task, attempt): &(String, u32), stream: Stream, lines: &[u8]) {
        if lines.is_empty() {
            return;
        }
        if let Some(collected) = &mut self.collected {
            let text = String::from_utf8_lossy(lines);
            match collected
                .last_mut()
                .filter(|last| (&last.task, last.attempt, last.stream) == (task, *attempt, stream))
            {
                Some(last) => last.text += &text,
                None => collected.push(Collected {
                    task: task.clone(),
                    attempt: *attempt,
                    stream,
                    text: text.into(),
                }),
            }
        } else if self.style.prefix {
            for line in lines.strip_suffix(b"\n").unwrap_or(lines).split(|byte| *byte == b'\n') {
                self.queue(stream, &[b"[", task.as_bytes(), b"] ", line, b"\n"].concat());
            }
        } else {
            self.queue(stream, lines);
        }
    }

    fn note_missing(&mut self, task: &str, cause: &str) {
        self.is_whole = false;
        self.queue(Stream::Stderr, (plain(format_args!("ohm: task {task}: {cause}")) + "\n").as_bytes());
    }

    fn queue(&mut self, stream: Stream, bytes: &[u8]) {
        let stream = if self.style.keeps_stdout { Stream::Stderr } else { stream };
        match self.unprinted.last_mut().filter(|(last, _)| *last == stream) {
            Some((_, run)) => run.extend_from_slice(bytes),
            None => self.unprinted.push((stream, bytes.into())),
        }
    }

    /// On another thread, so that a pager that has stopped reading does not keep Ctrl-C from being heard.
    async fn flush(&mut self) -> Result<()> {
        let (runs, bar, tames) = (std::mem::take(&mut self.unprinted), self.bar.clone(), self.tames);
        let write_all = move || {
            runs.iter().try_for_each(|(stream, run)| match stream {
                Stream::Stdout => write(std::io::stdout(), run, &bar, tames),
                Stream::Stderr => write(std::io::stderr(), run, &bar, tames),
            })
        };
        Ok(tokio::task::spawn_blocking(write_all).await??)
    }
}

/// How many of the last bytes may be the beginning of a character.
fn cut_character(bytes: &[u8]) -> usize {
    bytes[bytes.len().saturating_sub(4)..].utf8_chunks().last().map_or(0, |chunk| chunk.invalid().len())
}

fn write(
    mut stream: impl Write + IsTerminal,
    run: &[u8],
    bar: &ProgressBar,
    tames: bool,
) -> std::io::Result<()> {
    let shown = (tames && stream.is_terminal()).then(|| tamed(run));
    let run = shown.as_ref().map_or(run, String::as_bytes);
    // The bar's lock is not taken for a pipe, which may block for as long as its reader likes.
    if bar.is_hidden() || !stream.is_terminal() {
        return stream.write_all(run).and_then(|()| stream.flush());
    }
    // The bar would be drawn over a line that has no end.
    let ending: &[u8] = if run.ends_with(b"\n") { b"" } else { b"\n" };
    bar.suspend(|| stream.write_all(run).and_then(|()| stream.write_all(ending)))
}
