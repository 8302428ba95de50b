//! `ohm backup` and `ohm restore`.

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result};
use ohm_cellstate::{Bytes, require};
use reqwest::Method;
use serde_json::json;

use super::client::Client;
use super::output::{Output, counted, plain};
use crate::api::timestamp;
use crate::home::Home;
use crate::store::archive::{self, Restored};

#[derive(clap::Args)]
pub struct BackupArgs {
    /// A new file, or a directory in which to make ohm-TIME.tar.gz
    #[arg(value_name = "PATH", default_value = ".")]
    path: PathBuf,
}

#[derive(clap::Args)]
pub struct RestoreArgs {
    /// What `ohm backup` wrote
    file: PathBuf,
    /// If OHM_DIR already holds a cell, move that aside
    #[arg(long)]
    replace: bool,
}

/// The file appears only once all of it has been checked and synced.
pub async fn backup(client: &Client, BackupArgs { mut path }: BackupArgs, output: Output) -> Result<()> {
    if path.is_dir() || path.as_os_str().as_encoded_bytes().ends_with(b"/") {
        path.push(format!("ohm-{}.tar.gz", archive::file_time(jiff::Timestamp::now())));
    }
    require!(!path.exists(), path.display(), "exists already; name a new file, or a directory");
    let whole_path = std::path::absolute(&path)?;
    let dir = whole_path.parent().context("the path has no directory")?;
    require!(dir.is_dir(), dir.display(), "there is no such directory");
    let cannot_write = || format!("cannot write {}", path.display());
    let mut file = tempfile::NamedTempFile::new_in(dir).with_context(cannot_write)?;

    let mut response = client.send(client.request(Method::POST, &["backup"])?).await?;
    while let Some(chunk) = response.chunk().await.map_err(|error| client.unreachable(error))? {
        file.write_all(&chunk).with_context(cannot_write)?;
    }
    archive::read(file.reopen()?, |_, _| Ok(()))
        .context("the server stopped before the backup was complete")?;
    file.as_file().sync_all().with_context(cannot_write)?;
    let bytes = file.persist_noclobber(&path).with_context(cannot_write)?.metadata()?.len();
    File::open(dir)?.sync_all().with_context(cannot_write)?;
    output.print(&json!({ "file": path.to_string_lossy(), "bytes": bytes }), |_| {
        plain(format_args!("wrote {} ({})", path.display(), Bytes(bytes as i64)))
    })
}

pub fn restore(RestoreArgs { file, replace }: RestoreArgs, output: Output) -> Result<()> {
    let Restored { state, replaced } = archive::restore(&file, &Home::from_environment()?, replace)?;
    let (time, jobs, next_job) = (timestamp(state.time()), state.jobs().len(), state.last_job_id().0 + 1);
    let replaced = replaced.map(|dir| dir.display().to_string());
    let document =
        json!({ "as_of": time, "unfinished_jobs": jobs, "next_job": next_job, "replaced": replaced });
    output.print(&document, |_| {
        let jobs = counted(jobs as u64, "unfinished job");
        let aside = replaced.map(|dir| format!("\nthe state that was here is in {}", plain(dir)));
        format!(
            "restored the cell as of {time:.0}, with {jobs}; new job ids start at {next_job}{}",
            aside.unwrap_or_default()
        )
    })
}
