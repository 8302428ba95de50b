//! Output directories. Each attempt writes to its own, and only that of the cell's winner is renamed into place.
//!
//! An attempt is live until its directory is in place or gone, so whoever hears of a success finds the output.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use crossbeam::channel::{self, Receiver, Sender};
use ohm_cellstate::{AttemptId, Exit, Report};
use rustc_hash::FxHashMap;
use rustix::event::{EventfdFlags, eventfd};

use super::identity::act_as;
use crate::agent::accounts::Account;
use crate::agent::next_tasks::Assignment;

/// Where what a winner finds in its place is kept.
const REPLACED: &str = ".ohm-replaced";

#[derive(Clone)]
pub struct OutputDir {
    pub parent: PathBuf,
    /// Whose rights everything is done with.
    pub account: Option<Arc<Account>>,
    index: String,
    /// Names the task among those of all cells, so that any node can tell where its other attempts write.
    task: String,
    number: u32,
}

impl OutputDir {
    pub fn of(
        Assignment { stage, task }: &Assignment,
        account: Option<Arc<Account>>,
        cwd: &Path,
        cell: &str,
    ) -> Option<Self> {
        Some(Self {
            parent: cwd.join(stage.output.as_ref()?),
            account,
            index: task.index.to_string(),
            task: format!("{}-{cell}-{}.{}", task.index, stage.id.job, stage.id.stage.0),
            number: task.number,
        })
    }

    /// Hidden, and beside its final place, since a rename cannot cross file systems.
    pub fn path(&self) -> PathBuf {
        self.path_of(self.number)
    }

    fn path_of(&self, number: u32) -> PathBuf {
        self.parent.join(format!(".ohm-{}-{number}", self.task))
    }

    fn place(&self) -> PathBuf {
        self.parent.join(&self.index)
    }

    /// Returns a warning if its place is taken.
    pub fn create(&self) -> io::Result<Option<String>> {
        // A power cut can make a node forget that it had started this very attempt.
        remove(&self.path());
        fs::create_dir_all(self.path())?;
        let place = self.place();
        let warn = |_| {
            format!(
                "ohm: {} exists, and is moved to {REPLACED} beside it if this succeeds\n",
                place.display()
            )
        };
        Ok(place.symlink_metadata().ok().map(warn))
    }

    fn publish(&self) -> Result<()> {
        // On a shared file system. Their own nodes may never come back to do it.
        (1..self.number).for_each(|earlier| remove(&self.path_of(earlier)));
        let (own, place) = (self.path(), self.place());
        own.symlink_metadata().context("its OHM_OUTPUT_DIR is gone")?;
        if place.symlink_metadata().is_ok() {
            let kept = self.parent.join(REPLACED).join(format!("{}-{}", self.task, self.number));
            fs::create_dir_all(self.parent.join(REPLACED))
                .and_then(|()| fs::rename(&place, &kept))
                .with_context(|| format!("cannot move {} out of the way", place.display()))?;
        }
        fs::rename(&own, &place).with_context(|| format!("cannot rename it to {}", place.display()))?;
        // Some file systems cannot sync a directory.
        _ = File::open(&self.parent).and_then(|parent| parent.sync_all());
        Ok(())
    }
}

pub fn remove_as(account: Option<&Account>, dir: &Path) {
    if let Err(error) = act_as(account, || remove(dir)) {
        tracing::warn!("cannot remove {}: {error}", dir.display());
    }
}

fn remove(dir: &Path) {
    match fs::remove_dir_all(dir) {
        Err(error) if !matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            tracing::warn!("cannot remove {}: {error}", dir.display())
        }
        _ => {}
    }
}

/// An attempt whose processes have ended.
pub struct Finished {
    pub assignment: Assignment,
    pub report: Report,
    pub dir: OutputDir,
}

impl Finished {
    fn settle(&mut self) {
        let account = self.dir.account.as_deref();
        if self.report.exit == Exit::SUCCESS
            && let Err(error) = act_as(account, || self.dir.publish()).map_err(Into::into).flatten()
        {
            self.report.exit = Exit::Unpublished(format!("{error:#}").into());
        }
        if self.report.exit != Exit::SUCCESS {
            remove_as(account, &self.dir.path());
        }
    }
}

/// The attempts that have only their directories left to deal with.
pub struct Outputs {
    /// Successes that wait to hear whether they have won.
    candidates: FxHashMap<AttemptId, Finished>,
    settling: usize,
    settled: (Sender<Finished>, Receiver<Finished>),
    /// Readable when one has been settled.
    bell: Arc<OwnedFd>,
}

impl Outputs {
    pub fn new() -> io::Result<Self> {
        let bell = Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
        Ok(Self { candidates: FxHashMap::default(), settling: 0, settled: channel::unbounded(), bell })
    }

    pub fn is_empty(&self) -> bool {
        self.candidates.is_empty() && self.settling == 0
    }

    pub fn candidates(&self) -> Vec<AttemptId> {
        self.candidates.keys().copied().collect()
    }

    pub fn add(&mut self, finished: Finished) {
        if finished.report.exit == Exit::SUCCESS {
            self.candidates.insert(finished.assignment.task.attempt, finished);
        } else {
            self.settle(finished);
        }
    }

    /// Ends a candidate. Only with [`Exit::SUCCESS`] is its directory put in place.
    pub fn decide(&mut self, attempt: AttemptId, exit: Exit) {
        if let Some(mut finished) = self.candidates.remove(&attempt) {
            finished.report.exit = exit;
            self.settle(finished);
        }
    }

    /// On a thread of its own: a large tree or a slow file server must not keep the keeper from enforcing the lease.
    fn settle(&mut self, finished: Finished) {
        self.settling += 1;
        let (inbox, task) = channel::bounded(1);
        _ = inbox.send(finished);
        let (settled, bell) = (self.settled.0.clone(), self.bell.clone());
        let work = move || {
            for mut finished in task.try_iter() {
                finished.settle();
                _ = settled.send(finished);
                _ = rustix::io::write(&bell, &1u64.to_ne_bytes());
            }
        };
        // Tasks may have used up the account's threads.
        if std::thread::Builder::new().spawn(work.clone()).is_err() {
            work();
        }
    }

    pub fn take_settled(&mut self) -> Vec<Finished> {
        _ = rustix::io::read(&self.bell, &mut [0; 8]);
        let settled = Vec::from_iter(self.settled.1.try_iter());
        self.settling -= settled.len();
        settled
    }
}

impl AsFd for Outputs {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }
}
