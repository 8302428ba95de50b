//! The version that the database has reached, kept beside it.
//!
//! SQLite takes a damaged write-ahead log for one that ends early, and so would drop commits without a word. The mark
//! is written after each commit and never synced, so it may be behind the database, but never ahead.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Result, ensure};
use ohm_cellstate::Version;

pub struct Mark(File);

impl Mark {
    pub fn check(path: &Path, recovered: Version) -> Result<Self> {
        let file = File::options().read(true).write(true).open(path)?;
        let reached: Version = io::read_to_string(&file)?.trim().parse().unwrap_or_default();
        ensure!(
            reached <= recovered,
            "it is damaged: its latest commits are missing, from version {recovered} to {reached}; restore a backup"
        );
        Ok(Self(file))
    }

    /// Always as long, so that it covers the last and needs no more of the disk.
    pub fn advance(&self, version: Version) -> io::Result<()> {
        self.0.write_all_at(format!("{:<24}\n", version.to_string()).as_bytes(), 0)
    }
}
