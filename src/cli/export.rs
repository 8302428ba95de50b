//! `ohm export`.

use std::io::{BufWriter, Write};

use anyhow::{Result, ensure};
use ohm_bench::trace::history::Record;
use ohm_cellstate::Span;
use reqwest::Method;

use super::client::Client;
use super::output::Output;

/// A record on each line. As one JSON document, they are a list.
pub async fn export(client: &Client, since: Span, output: Output) -> Result<()> {
    let mut response =
        client.send(client.request(Method::GET, &["export"])?.query(&[("since", since)])).await?;
    let (mut stdout, mut line, mut lines) = (BufWriter::new(std::io::stdout().lock()), Vec::new(), 0u64);
    while let Some(chunk) = response.chunk().await.map_err(|error| client.unreachable(error))? {
        for part in chunk.split_inclusive(|byte| *byte == b'\n') {
            if lines == 0 || line.ends_with(b"\n") {
                stdout.write_all(if !output.json {
                    b""
                } else if lines == 0 {
                    b"["
                } else {
                    b","
                })?;
                (lines, _) = (lines + 1, line.clear());
            }
            line.extend(part);
            stdout.write_all(part)?;
        }
    }
    let is_whole = matches!(serde_json::from_slice(&line), Ok(Record::End { .. }));
    ensure!(is_whole, "the server stopped before the export was complete");
    stdout.write_all(if output.json { b"]\n" } else { b"" })?;
    Ok(stdout.flush()?)
}
