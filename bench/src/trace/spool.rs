//! Keeps a trace's jobs in a temporary database, so that memory follows live work whatever their number or order.

use anyhow::{Context, Result};
use itertools::Itertools;
use parking_lot::Mutex;
use rusqlite::{Connection, params};

use crate::work::Arrival;

const JOBS_PER_READ: usize = 256;

pub(super) struct Spool {
    connection: Mutex<Connection>,
    jobs: i64,
}

impl Spool {
    pub fn new() -> Result<Self> {
        // With no name, SQLite makes a file only once its cache is full, and removes it however the process ends.
        let connection = Connection::open("")?;
        connection.execute_batch(
            "PRAGMA journal_mode = OFF;
            CREATE TABLE jobs (at INTEGER, number INTEGER, body BLOB, PRIMARY KEY (at, number)) WITHOUT ROWID;
            BEGIN",
        )?;
        Ok(Self { connection: connection.into(), jobs: 0 })
    }

    pub fn push(&mut self, job: &Arrival) -> Result<()> {
        self.jobs += 1;
        let mut insert = self.connection.get_mut().prepare_cached("INSERT INTO jobs VALUES (?, ?, ?)")?;
        let written = insert.execute(params![job.at.0, self.jobs, postcard::to_stdvec(job)?]);
        written.map(drop).context("cannot keep the trace in a temporary file; TMPDIR says where")
    }

    /// By time, and then as they were pushed.
    pub fn in_order(&self) -> impl Iterator<Item = Result<Arrival>> {
        let mut last = (i64::MIN, 0);
        let pages = std::iter::repeat_with(move || self.after(&mut last));
        pages.take_while(|page| !page.as_ref().is_ok_and(Vec::is_empty)).flatten_ok()
    }

    fn after(&self, last: &mut (i64, i64)) -> Result<Vec<Arrival>> {
        let connection = self.connection.lock();
        let mut select = connection.prepare_cached(
            "SELECT at, number, body FROM jobs WHERE (at, number) > (?, ?) ORDER BY at, number LIMIT ?",
        )?;
        let jobs = select.query_and_then((last.0, last.1, JOBS_PER_READ), |row| {
            *last = (row.get(0)?, row.get(1)?);
            Ok(postcard::from_bytes(row.get_ref(2)?.as_blob()?)?)
        })?;
        jobs.collect()
    }
}
