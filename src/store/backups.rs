//! Every backup, from its launch until its job leaves the history. The cell keeps nothing of why one was launched.

use anyhow::Result;
use ohm_cellstate::{AttemptId, Grounds, Name, Outcome, Target, TaskId, Time};
use rusqlite::params;
use serde::{Deserialize, Serialize};

use super::Store;
use super::history::decoded;

/// Stored as it is, so a released field keeps its position.
#[derive(Debug, Serialize, Deserialize)]
pub struct Backup {
    pub id: AttemptId,
    pub task: TaskId,
    pub number: u32,
    pub node: Name,
    pub original_number: u32,
    pub original_node: Name,
    pub started: Time,
    pub grounds: Option<Grounds>,
}

const OF_TARGET: &str = "job = ?1 AND (?2 IS NULL OR stage = ?2) AND (?3 IS NULL OR task = ?3)";

fn keys(target: Target) -> (u64, Option<u64>, Option<u32>) {
    (target.job.0, target.stage.map(|stage| stage.index() as u64), target.task.map(|task| task.0))
}

impl Store {
    pub fn record_backup(&self, backup: &Backup) -> Result<()> {
        let TaskId { job, stage, index } = backup.task;
        let row = params![job.0, backup.id.serial(), stage.0, index.0, postcard::to_stdvec(backup)?];
        self.write("INSERT INTO backups (job, attempt, stage, task, body) VALUES (?, ?, ?, ?, ?)", row)
            .map(drop)
    }

    pub fn end_backup(&self, task: TaskId, id: AttemptId, outcome: Outcome) -> Result<()> {
        let row = params![postcard::to_stdvec(&Some(outcome))?, task.job.0, id.serial()];
        self.write("UPDATE backups SET outcome = ? WHERE job = ? AND attempt = ?", row).map(drop)
    }

    /// The latest, oldest first, each with how it ended if it has.
    pub fn backups_of(&self, target: Target, limit: usize) -> Result<Vec<(Backup, Option<Outcome>)>> {
        let sql = format!(
            "SELECT body, outcome FROM backups WHERE {OF_TARGET} ORDER BY attempt DESC LIMIT {limit}"
        );
        let mut backups = self.rows(&sql, keys(target), |row| Ok((decoded(row, 0)?, decoded(row, 1)?)))?;
        backups.reverse();
        Ok(backups)
    }

    pub fn count_backups(&self, target: Target) -> Result<u64> {
        let mut statement =
            self.connection.prepare_cached(&format!("SELECT count(*) FROM backups WHERE {OF_TARGET}"))?;
        Ok(statement.query_one(keys(target), |row| row.get(0))?)
    }
}
