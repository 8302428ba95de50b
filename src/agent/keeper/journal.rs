//! The keeper's record of every attempt that it has been given, until the server has its result.
//!
//! A record is written before anything is done on its strength, so it survives the death of any process.
//! Syncs are batched on a thread of their own, so a power cut can lose the last tenth of a second; those
//! attempts are then run again, as they would have been had the power failed that much sooner.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use crossbeam::channel::{self, Sender};
use ohm_cellstate::{AttemptId, Exit};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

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
}

pub struct Journal {
    path: PathBuf,
    file: Arc<File>,
    unwritten: Vec<u8>,
    length: usize,
    rewrite_at: usize,
    syncer: Sender<Arc<File>>,
    /// With the key of its result, once it has ended.
    known: FxHashMap<AttemptId, Option<u64>>,
    /// By the order in which they ended, which a successor's report depends on.
    results: BTreeMap<u64, Ended>,
    ended: u64,
}

impl Journal {
    /// Attempts that were live under an earlier keeper died with it, and are recorded as lost.
    pub fn open(dir: &Path) -> Result<Self> {
        let path = dir.join("journal");
        let file = File::options()
            .create(true)
            .append(true)
            .open(&path)
            .with_context(|| format!("cannot open {}", path.display()))?;
        let stored = fs::read(&path)?;
        let (syncer, files) = channel::bounded::<Arc<File>>(1);
        std::thread::spawn(move || {
            for file in files {
                _ = file.sync_data().inspect_err(|error| tracing::error!("cannot sync the journal: {error}"));
                std::thread::sleep(SYNC_EVERY);
            }
        });
        let (unwritten, known, results) = Default::default();
        let mut journal = Self {
            path,
            file: Arc::new(file),
            unwritten,
            length: 0,
            rewrite_at: SLACK_BYTES,
            syncer,
            known,
            results,
            ended: 0,
        };
        let mut rest = &stored[..];
        while let Ok((record, after)) = postcard::take_from_bytes::<Record>(rest)
            && !matches!(record, Record::Torn)
        {
            journal.apply(record);
            rest = after;
        }
        journal
            .live()
            .into_iter()
            .for_each(|attempt| journal.apply(Record::Ended(Ended::new(attempt, Exit::Lost))));
        if !stored.is_empty() {
            journal.rewrite()?;
        }
        Ok(journal)
    }

    /// Says whether the attempt is new.
    pub fn accept(&mut self, attempt: AttemptId) -> bool {
        let is_new = !self.known.contains_key(&attempt);
        if is_new {
            self.record(Record::Accepted(attempt));
        }
        is_new
    }

    pub fn end(&mut self, ended: Ended) {
        self.record(Record::Ended(ended));
    }

    pub fn forget(&mut self, attempt: AttemptId) {
        if self.known.get(&attempt).is_some_and(Option::is_some) {
            self.record(Record::Forgotten(attempt));
        }
    }

    pub fn inventory(&self) -> Inventory {
        Inventory { live: self.live(), ended: self.results.values().cloned().collect() }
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

    fn live(&self) -> Vec<AttemptId> {
        self.known.iter().filter(|(_, result)| result.is_none()).map(|(attempt, _)| *attempt).collect()
    }

    fn record(&mut self, record: Record) {
        protocol::encode(&record, &mut self.unwritten);
        self.apply(record);
    }

    fn apply(&mut self, record: Record) {
        match record {
            Record::Torn => {}
            Record::Accepted(attempt) => _ = self.known.insert(attempt, None),
            Record::Ended(ended) => {
                self.ended += 1;
                self.known.insert(ended.attempt, Some(self.ended));
                self.results.insert(self.ended, ended);
            }
            Record::Forgotten(attempt) => {
                _ = self.known.remove(&attempt).flatten().map(|key| self.results.remove(&key))
            }
        }
    }

    fn rewrite(&mut self) -> Result<()> {
        let Inventory { live, ended } = self.inventory();
        let mut contents = Vec::new();
        let records = live.into_iter().map(Record::Accepted).chain(ended.into_iter().map(Record::Ended));
        records.for_each(|record| protocol::encode(&record, &mut contents));
        home::replace_file(&self.path, &contents)?;
        self.file = Arc::new(File::options().append(true).open(&self.path)?);
        (self.length, self.rewrite_at) = (contents.len(), 2 * contents.len() + SLACK_BYTES);
        self.unwritten.clear();
        Ok(())
    }
}

#[cfg(test)]
mod tests {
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

        for _ in 0..2 {
            let mut journal = Journal::open(dir.path()).unwrap();
            assert_eq!(
                journal.inventory().ended,
                [Ended::new(finished, Exit::Code(3)), Ended::new(running, Exit::Lost)]
            );
            assert!(!journal.accept(finished), "a launch that is sent again must not run again");
        }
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
