//! Sends a backup of the state.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Context;
use axum::extract::State;
use axum::response::Response;
use ohm_cellstate::Rejected;
use tokio::sync::mpsc;
use utoipa_axum::routes;

use super::{Routes, Shared, streamed};
use crate::api::{Action, Problem};
use crate::server::App;
use crate::server::access::Caller;
use crate::server::recorder::Editor;
use crate::store::archive;

const CHUNK_BYTES: usize = 256 << 10;

pub fn admins() -> Routes {
    Routes::default().routes(routes!(backup))
}

/// Copy the server's state, for `ohm restore`
///
/// The copy holds everything that was acknowledged before the call. Commits go on meanwhile.
#[utoipa::path(post, path = "/v1/backup", tag = "cell", responses(
    (status = 200, description = "A .tar.gz. One that was cut short fails gzip's check", content_type = "application/gzip"),
    (status = 409, description = "The server's disk has too little room for the copy"),
    (status = 429, description = "Another copy is being made"),
))]
async fn backup(State(app): Shared, caller: Caller) -> Result<Response, Problem> {
    // In a task of its own, so that checkpoints start again even if the caller hangs up.
    let (database, dir) =
        tokio::spawn(copy_database(app.clone(), caller)).await.context("the backup failed")??;
    let (sender, response) = streamed("application/gzip");
    tokio::task::spawn_blocking(move || {
        match archive::pack(database, &dir, BufWriter::with_capacity(CHUNK_BYTES, Chunks(sender))) {
            Ok(()) => app.metrics.disk.last_backup.set(jiff::Timestamp::now().as_second() as f64),
            Err(error) => tracing::warn!("a backup was not sent: {error}"),
        }
    });
    Ok(response)
}

async fn copy_database(app: Arc<App>, caller: Caller) -> Result<(File, PathBuf), Problem> {
    let problem =
        |error: anyhow::Error| error.downcast::<Rejected>().map_or_else(Problem::from, Problem::from);
    let record = move |editor: &mut Editor<'_>| {
        caller.record(editor, Action::Backup, "the state");
        Ok(())
    };
    let frozen =
        app.recorder.change(record, move |(), durable| durable.store.freeze().map_err(problem)).await?;
    let copied = tokio::task::spawn_blocking(|| Ok((frozen.copy()?, frozen.dir))).await;
    // This fails if the server has closed the database, which would have changed the file under the copy.
    app.recorder.read(|durable| Ok(durable.store.thaw()?)).await?;
    copied.context("the backup failed")?.map_err(problem)
}

struct Chunks(mpsc::Sender<Vec<u8>>);

impl Write for Chunks {
    fn write(&mut self, chunk: &[u8]) -> io::Result<usize> {
        self.0.blocking_send(chunk.into()).map_err(|_| io::Error::other("the client has gone"))?;
        Ok(chunk.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
