//! The keeper's record of every attempt that it has been given, until the server has its result.
//!
//! A record is written before anything is done on its strength, so it survives the death of any process.
//! Syncs are batched on a thread of their own, so a power cut can lose the last tenth of a second; those
//! attempts are then run again, as they would have been had the power failed that much sooner.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use crossbeam::channel::{self, Sender};
use ohm_cellstate::AttemptId;
use serde::{Deserialize, Serialize};

use crate::agent::accounts::Account;
use crate::agent::register::Register;
use crate::home;
use crate::protocol::{self, Ended, Inventory};

const SYNC_EVERY: Duration = Duration::from_millis(100);
/// It is rewritten when it is this much longer than twice what it was after the last rewrite.
const SLACK_BYTES: usize = 1 << 20;

/// Stored as it is, so a released variant keeps its position and its fields. None starts with a zero byte,
/// which is what a file that a power cut has torn may end in.
#[derive(Serialize, Deserialize)]
enum Record {
    Torn,
    Accepted(AttemptId),
    Ended(Ended),
    Forgotten(AttemptId),
    OutputDir(AttemptId, OwnedDir),
}

/// With the account that made it, unless that is the keeper's.
type OwnedDir = (OsString, Option<Arc<Account>>);

pub struct Journal {
    path: PathBuf,
    file: Arc<File>,
    unwritten: Vec<u8>,
    length: usize,
    rewrite_at: usize,
    syncer: Sender<Arc<File>>,
    pub register: Register,
    /// Those of live attempts, for the next keeper to remove if this one dies.
    output_dirs: BTreeMap<AttemptId, OwnedDir>,
}

impl Journal {
    /// The attempts that it shows as live are those of an earlier keeper, which died.
    pub fn open(dir: &Path) -> Result<Self> {
        let path = dir.join("journal");
        let file = File::options()
            .create(true)
            .append(true)
            .open(&path)
            .with_context(|| format!("cannot open {}", path.display()))?;
        let (stored, mut register) = (fs::read(&path)?, Register::default());
        let (mut rest, mut output_dirs) = (&stored[..], BTreeMap::new());
        while let Ok((record, after)) = postcard::take_from_bytes(rest) {
            match record {
                Record::Torn => break,
                Record::Accepted(attempt) => _ = register.accept(attempt),
                Record::OutputDir(attempt, dir) => _ = output_dirs.insert(attempt, dir),
                Record::Ended(ended) => {
                    output_dirs.remove(&ended.attempt);
                    register.end(ended);
                }
                Record::Forgotten(attempt) => _ = register.forget(attempt),
            }
            rest = after;
        }
        let (syncer, files) = channel::bounded::<Arc<File>>(1);
        std::thread::spawn(move || {
            for file in files {
                _ = file.sync_data().inspect_err(|error| tracing::error!("cannot sync the journal: {error}"));
                std::thread::sleep(SYNC_EVERY);
            }
        });
        // Nothing can be appended after a torn record.
        let rewrite_at = if rest.is_empty() { SLACK_BYTES } else { 0 };
        Ok(Self {
            path,
            file: Arc::new(file),
            unwritten: Vec::new(),
            length: stored.len(),
            rewrite_at,
            syncer,
            register,
            output_dirs,
        })
    }

    pub fn accept(&mut self, attempt: AttemptId) -> bool {
        let is_new = self.register.accept(attempt);
        if is_new {
            protocol::encode(&Record::Accepted(attempt), &mut self.unwritten);
        }
        is_new
    }

    pub fn note_output_dir(&mut self, attempt: AttemptId, dir: PathBuf, account: Option<Arc<Account>>) {
        let dir = (dir.into(), account);
        protocol::encode(&Record::OutputDir(attempt, dir.clone()), &mut self.unwritten);
        self.output_dirs.insert(attempt, dir);
    }

    pub fn output_dirs(&self) -> impl Iterator<Item = (&Path, Option<&Account>)> {
        self.output_dirs.values().map(|(dir, account)| (Path::new(dir), account.as_deref()))
    }

    pub fn end(&mut self, ended: Ended) {
        self.output_dirs.remove(&ended.attempt);
        protocol::encode(&Record::Ended(ended.clone()), &mut self.unwritten);
        self.register.end(ended);
    }

    pub fn forget(&mut self, attempt: AttemptId) {
        if self.register.forget(attempt) {
            protocol::encode(&Record::Forgotten(attempt), &mut self.unwritten);
        }
    }

    /// Hands what has been recorded to the kernel.
    pub fn write(&mut self) -> Result<()> {
        if self.unwritten.is_empty() {
            return Ok(());
        }
        self.length += self.unwritten.len();
        if self.length > self.rewrite_at {
            return self.rewrite();
        }
        // Part of it may have been written, so after a failure only a rewrite is safe.
        let written = (&*self.file).write_all(&self.unwritten).inspect_err(|_| self.rewrite_at = 0);
        written.with_context(|| format!("cannot write {}", self.path.display()))?;
        self.unwritten.clear();
        // If a sync is already waiting, it covers this too.
        _ = self.syncer.try_send(self.file.clone());
        Ok(())
    }

    pub fn close(mut self) -> Result<()> {
        self.write()?;
        Ok(self.file.sync_data()?)
    }

    fn rewrite(&mut self) -> Result<()> {
        let Inventory { live, ended } = self.register.inventory();
        let records = live.into_iter().map(Record::Accepted).chain(ended.into_iter().map(Record::Ended));
        let dirs = self.output_dirs.iter().map(|(attempt, dir)| Record::OutputDir(*attempt, dir.clone()));
        let contents = protocol::encode_all(records.chain(dirs));
        home::replace_file(&self.path, &contents)?;
        self.file = Arc::new(File::options().append(true).open(&self.path)?);
        (self.length, self.rewrite_at) = (contents.len(), 2 * contents.len() + SLACK_BYTES);
        self.unwritten.clear();
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use ohm_cellstate::Exit;

    use super::*;

    #[test]
    fn results_outlive_the_keeper_and_a_torn_tail() {
        let dir = tempfile::tempdir().unwrap();
        let [acknowledged, finished, running] = [1, 2, 3].map(AttemptId);
        let mut journal = Journal::open(dir.path()).unwrap();
        assert!([acknowledged, finished, running].iter().all(|attempt| journal.accept(*attempt)));
        journal.end(Ended::new(acknowledged, Exit::SUCCESS));
        journal.end(Ended::new(finished, Exit::Code(3)));
        journal.forget(acknowledged);
        journal.forget(running);
        journal.close().unwrap();
        File::options().append(true).open(dir.path().join("journal")).unwrap().write_all(&[0; 100]).unwrap();

        let mut journal = Journal::open(dir.path()).unwrap();
        assert_eq!(journal.register.inventory().live, [running]);
        assert!(!journal.accept(finished), "a launch that is sent again must not run again");
        journal.end(Ended::new(running, Exit::Lost));
        journal.close().unwrap();
        let results = Journal::open(dir.path()).unwrap().register.inventory().ended;
        assert_eq!(results, [Ended::new(finished, Exit::Code(3)), Ended::new(running, Exit::Lost)]);
    }

    #[test]
    fn it_does_not_grow_with_finished_work() {
        let dir = tempfile::tempdir().unwrap();
        let mut journal = Journal::open(dir.path()).unwrap();
        for attempt in (0..300_000).map(AttemptId) {
            journal.accept(attempt);
            journal.end(Ended::new(attempt, Exit::SUCCESS));
            journal.forget(attempt);
            if attempt.0 % 100 == 0 {
                journal.write().unwrap();
            }
        }
        assert!(fs::metadata(dir.path().join("journal")).unwrap().len() <= SLACK_BYTES as u64);
    }
}
