//! Copies the database while it is in use.
//!
//! In WAL mode only a checkpoint writes to the database's own file. So after one, and for as long as no other runs,
//! that file is a whole database that any thread may read, while commits go on into the log beside it.

use std::cell::{Cell, OnceCell};
use std::fs::File;
use std::io::{self, Seek};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use ohm_cellstate::{Bytes, Rejected};

use super::Store;

/// SQLite's default.
const CHECKPOINT_PAGES: u32 = 1000;
/// A copy must leave this much free, since a server that cannot write stops.
const RESERVE: u64 = 256 << 20;

#[derive(Default)]
pub(super) struct Copying {
    /// It stays open for as long as the connection: closing any handle of a file drops SQLite's locks on it.
    file: OnceCell<Arc<File>>,
    is_frozen: Cell<bool>,
}

/// The database's file, which does not change until [`Store::thaw`].
pub struct Frozen {
    file: Arc<File>,
    pub dir: PathBuf,
}

pub fn free_bytes(dir: &Path) -> io::Result<u64> {
    let disk = rustix::fs::statvfs(dir)?;
    Ok(disk.f_bavail * disk.f_frsize)
}

impl Store {
    /// Only between transactions. The checkpoint is no longer than those that commits make by themselves.
    pub fn freeze(&self) -> Result<Frozen> {
        let dir = self.dir.clone().context("there is no database")?;
        let is_busy = Rejected::Full("another backup is being made; try again shortly".into());
        ensure!(!self.copying.is_frozen.get(), is_busy);
        let file = match self.copying.file.get() {
            Some(file) => file,
            None => {
                let file = Arc::new(File::open(dir.join(super::DATABASE))?);
                self.copying.file.get_or_init(|| file)
            }
        };
        let (logged, moved): (i64, i64) =
            self.connection.query_one("PRAGMA wal_checkpoint", [], |row| Ok((row.get(1)?, row.get(2)?)))?;
        ensure!(logged == moved, "the checkpoint moved {moved} of {logged} pages");
        self.connection.pragma_update(None, "wal_autocheckpoint", 0)?;
        self.copying.is_frozen.set(true);
        Ok(Frozen { file: file.clone(), dir })
    }

    pub fn thaw(&self) -> Result<()> {
        self.copying.is_frozen.set(false);
        Ok(self.connection.pragma_update(None, "wal_autocheckpoint", CHECKPOINT_PAGES)?)
    }
}

impl Frozen {
    /// Into a file with no name, so that the log grows only for as long as the disk takes, however slow the client.
    pub fn copy(&self) -> Result<File> {
        let (needed, free) = (self.file.metadata()?.len() + RESERVE, free_bytes(&self.dir)?);
        let [needed_size, free_size] = [needed, free].map(|bytes| Bytes(bytes as i64));
        let is_full = Rejected::Conflict(format!(
            "a backup needs {needed_size} free in {}, and there is {free_size}",
            self.dir.display()
        ));
        ensure!(needed <= free, is_full);
        let (mut source, mut copy) = (&*self.file, tempfile::tempfile_in(&self.dir)?);
        source.rewind()?;
        io::copy(&mut source, &mut copy).context("cannot copy the database")?;
        copy.rewind()?;
        Ok(copy)
    }
}

#[cfg(test)]
mod tests {
    use ohm_cellstate::{Span, State};

    use super::*;
    use crate::store::{DATABASE, Durability};

    #[test]
    fn a_copy_holds_what_was_committed_before_the_freeze_and_nothing_after() {
        let [live, copied] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let (mut store, _) = Store::open(live.path(), Durability::Scratch).unwrap();
        let commit = |store: &mut Store, mark: i64| {
            // Several times what would set off a checkpoint.
            let sql = "INSERT INTO attempts VALUES (NULL, 1, 0, 0, 0, 0, 0, zeroblob(10000000))";
            store.write(sql, []).unwrap();
            store.set_patience(Span(mark)).unwrap();
            store.commit(&State::default()).unwrap();
        };
        commit(&mut store, 1);
        store.set_patience(Span(2)).unwrap();
        store.commit(&State::default()).unwrap();
        let frozen = store.freeze().unwrap();
        commit(&mut store, 3);
        assert!(store.freeze().err().unwrap().to_string().contains("another backup"));
        let mut file = File::create(copied.path().join(DATABASE)).unwrap();
        io::copy(&mut frozen.copy().unwrap(), &mut file).unwrap();
        let (copy, _) = Store::open(copied.path(), Durability::Scratch).unwrap();
        assert_eq!((copy.patience().unwrap(), copy.size().attempts), (Span(2), 1));

        let size = || frozen.file.metadata().unwrap().len();
        let before = size();
        store.thaw().unwrap();
        commit(&mut store, 4);
        assert!(size() > before + 19_000_000, "checkpoints have not started again");
    }
}
