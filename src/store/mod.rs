//! The server's SQLite database: a snapshot of the cell, the log of changes since, and the history.
//!
//! Writes gather in one open transaction until [`Store::commit`], which is the only point where anything is synced.

pub mod archive;
mod audit;
mod backups;
mod copy;
mod history;
mod mark;
mod tokens;

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use ohm_cellstate::{Batch, Snapshot, Span, State};
use rusqlite::config::DbConfig;
use rusqlite::{Connection, Params, params};

pub use self::audit::Author;
pub use self::backups::Backup;
pub use self::copy::free_bytes;
pub use self::history::{AttemptCursor, FinishedJob, JobFilter, PastAttempt};
use self::mark::Mark;
pub use self::tokens::{Digest, Token};
use crate::home;
use crate::protocol::{self, CellId};

/// Raised whenever the tables, or the encoding of anything in them, change.
const FORMAT: u32 = 2;
/// The log is folded into a snapshot once it is this long and longer than the last snapshot, so that
/// folding costs a constant per change and a restart replays no more than the state is large.
const SHORTEST_FOLDED_LOG: usize = 16 << 20;
/// Well under the largest value that SQLite stores.
const PART_BYTES: usize = 64 << 20;

const DATABASE: &str = "cell.sqlite";
/// Says that there should be a database, and how far it has got. See [`Mark`].
const CREATED: &str = "created";
const LOCK: &str = "lock";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Durability {
    Synced,
    /// For a cell that is thrown away when its process ends.
    Scratch,
}

#[derive(Clone, Copy, Default)]
pub struct Size {
    /// What a restart would have to read.
    pub recovery_bytes: u64,
    pub jobs: u64,
    pub attempts: u64,
}

pub struct Store {
    connection: Connection,
    pub cell_id: CellId,
    /// Encoded batches that have not been inserted yet.
    unwritten: Vec<u8>,
    log_bytes: usize,
    snapshot_bytes: usize,
    pub shortest_folded_log: usize,
    history: history::Counts,
    /// None for one in memory.
    pub dir: Option<PathBuf>,
    lock: Option<File>,
    mark: Option<Mark>,
    copying: copy::Copying,
}

impl Store {
    /// Opens the directory, or sets up a new one, and recovers the state.
    pub fn open(dir: &Path, durability: Durability) -> Result<(Self, State)> {
        home::create_private_dir(dir)?;
        let (lock, path) = (Self::lock(dir)?, dir.join(DATABASE));
        Self::recover(&path, &dir.join(CREATED), durability, lock)
            .with_context(|| format!("cannot open {}", path.display()))
    }

    fn lock(dir: &Path) -> Result<File> {
        home::try_lock(&dir.join(LOCK))?
            .with_context(|| format!("another server is already running on {}", dir.display()))
    }

    /// For a cell that is stored elsewhere. Nothing of it lasts, and it leaves the directory alone, but a
    /// server that runs there would lose its clients.
    pub fn blank(dir: &Path) -> Result<Self> {
        if dir.join(LOCK).exists() {
            Self::lock(dir)?;
        }
        let connection = Connection::open_in_memory()?;
        Self::create_tables(&connection)?;
        Self::over(connection, None)
    }

    pub fn has_history(&self) -> bool {
        self.lock.is_some()
    }

    fn create_tables(connection: &Connection) -> Result<()> {
        let (id, schema) = (rand::random::<u64>() >> 1, include_str!("schema.sql"));
        Self::add_access_tables(connection, &format!("{schema} INSERT INTO cell VALUES ({id}, 0);"))
    }

    /// They are all that format 1 lacks. What comes `first` is in the same transaction.
    fn add_access_tables(connection: &Connection, first: &str) -> Result<()> {
        let tables = include_str!("access.sql");
        Ok(connection
            .execute_batch(&format!("BEGIN; {first} {tables} PRAGMA user_version = {FORMAT}; COMMIT;"))?)
    }

    fn over(connection: Connection, lock: Option<File>) -> Result<Self> {
        let cell_id = CellId(connection.query_one("SELECT id FROM cell", [], |row| row.get(0))?);
        let history = history::Counts::read(&connection)?;
        Ok(Self {
            connection,
            cell_id,
            unwritten: Vec::new(),
            log_bytes: 0,
            snapshot_bytes: 0,
            shortest_folded_log: SHORTEST_FOLDED_LOG,
            history,
            dir: None,
            lock,
            mark: None,
            copying: Default::default(),
        })
    }

    fn recover(path: &Path, marker: &Path, durability: Durability, lock: File) -> Result<(Self, State)> {
        // SQLite takes a missing or empty file for a new database.
        let has_contents = fs::metadata(path).is_ok_and(|file| file.len() > 0);
        ensure!(
            has_contents || !marker.exists(),
            "it is missing or empty; restore it, or remove its directory to start afresh"
        );
        let connection = Connection::open(path)?;
        // Closing would otherwise delete a damaged write-ahead log, with whatever could be saved from it.
        connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
        let format: u32 = connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
        ensure!(
            format <= FORMAT,
            "it has format {format}, from a newer version of ohm; this one reads up to {FORMAT}"
        );
        // The directory's lock already keeps other servers out, and this spares each transaction its file locks.
        connection.pragma_update(None, "locking_mode", "EXCLUSIVE")?;
        connection.pragma_update(None, "journal_mode", "WAL")?;
        connection.pragma_update(
            None,
            "synchronous",
            if durability == Durability::Synced { "FULL" } else { "OFF" },
        )?;
        connection.pragma_update(None, "journal_size_limit", 64 << 20)?;
        connection.set_prepared_statement_cache_capacity(64);
        if format == 0 {
            ensure!(!marker.exists(), "it is damaged: it has no tables");
            Self::create_tables(&connection)?;
        } else if format == 1 {
            Self::add_access_tables(&connection, "")?;
        }
        if !marker.exists() && durability == Durability::Synced {
            home::replace_file(marker, b"")?;
        }

        let mut store = Self::over(connection, Some(lock))?;
        store.dir = path.parent().map(Into::into);
        let mut snapshot = Vec::new();
        store.snapshot_bytes = store.read_checked("snapshot", |part| Ok(snapshot.write_all(part)?))?;
        let mut state = match snapshot.is_empty() {
            true => State::default(),
            false => postcard::from_bytes::<Snapshot>(&snapshot).context("the snapshot is damaged")?.into(),
        };
        store.log_bytes = store.read_checked("log", |group| {
            for batch in protocol::decode::<Batch>(group).context("the log is damaged")? {
                ensure!(
                    batch.from.follows(state.version()),
                    "the log is damaged: it goes from version {} to {}",
                    state.version(),
                    batch.from
                );
                state.apply_batch(&batch, |_, _| {});
            }
            Ok(())
        })?;
        if durability == Durability::Synced {
            store.mark = Some(Mark::check(marker, state.version())?);
        }
        store.connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, false)?;
        Ok((store, state))
    }

    /// Passes each row's body on in order, and returns their total size.
    fn read_checked(&self, table: &str, mut read: impl FnMut(&[u8]) -> Result<()>) -> Result<usize> {
        let mut statement =
            self.connection.prepare(&format!("SELECT checksum, body FROM {table} ORDER BY rowid"))?;
        let (mut rows, mut bytes) = (statement.query([])?, 0);
        while let Some(row) = rows.next()? {
            let body = row.get_ref(1)?.as_blob()?;
            if crc32fast::hash(body) != row.get::<_, u32>(0)? {
                bail!("the {table} is damaged: a checksum does not match");
            }
            bytes += body.len();
            read(body)?;
        }
        Ok(bytes)
    }

    pub fn size(&self) -> Size {
        let history::Counts { jobs, attempts, .. } = &self.history;
        Size {
            recovery_bytes: (self.snapshot_bytes + self.log_bytes) as u64,
            jobs: *jobs,
            attempts: attempts.end - attempts.start,
        }
    }

    /// How long agents' tasks may outlast their last contact, under the leases that earlier servers granted.
    pub fn patience(&self) -> Result<Span> {
        Ok(Span(self.connection.query_one("SELECT patience FROM cell", [], |row| row.get(0))?))
    }

    pub fn set_patience(&self, patience: Span) -> Result<()> {
        self.write("UPDATE cell SET patience = ?", [patience.0]).map(drop)
    }

    pub fn append(&mut self, batch: &Batch) -> Result<()> {
        protocol::encode(batch, &mut self.unwritten);
        if self.unwritten.len() > PART_BYTES { self.write_log() } else { Ok(()) }
    }

    /// Makes everything so far durable, and says whether there was anything. `state` is what it adds up to.
    pub fn commit(&mut self, state: &State) -> Result<bool> {
        if self.log_bytes + self.unwritten.len() > self.snapshot_bytes.max(self.shortest_folded_log) {
            self.fold_log(state)?;
        }
        self.write_log()?;
        let is_open = !self.connection.is_autocommit();
        if is_open {
            self.connection.prepare_cached("COMMIT")?.execute([])?;
            self.mark.iter().try_for_each(|mark| mark.advance(state.version()))?;
        }
        Ok(is_open)
    }

    /// Replaces the snapshot and empties the log.
    fn fold_log(&mut self, state: &State) -> Result<()> {
        let snapshot = postcard::to_stdvec(&state.snapshot())?;
        self.write("DELETE FROM snapshot", [])?;
        self.write("DELETE FROM log", [])?;
        for part in snapshot.chunks(PART_BYTES) {
            self.write(
                "INSERT INTO snapshot (checksum, body) VALUES (?, ?)",
                params![crc32fast::hash(part), part],
            )?;
        }
        (self.snapshot_bytes, self.log_bytes) = (snapshot.len(), 0);
        self.unwritten.clear();
        Ok(())
    }

    fn write_log(&mut self) -> Result<()> {
        let group = std::mem::take(&mut self.unwritten);
        if !group.is_empty() {
            self.write(
                "INSERT INTO log (checksum, body) VALUES (?, ?)",
                params![crc32fast::hash(&group), group],
            )?;
            self.log_bytes += group.len();
        }
        Ok(())
    }

    fn write(&self, sql: &str, parameters: impl Params) -> Result<usize> {
        if self.connection.is_autocommit() {
            self.connection.prepare_cached("BEGIN")?.execute([])?;
        }
        Ok(self.connection.prepare_cached(sql)?.execute(parameters)?)
    }
}
