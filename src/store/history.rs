//! Finished jobs and ended attempts, and the idempotency keys of submissions.

use std::collections::BTreeMap;
use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

use anyhow::{Context, Result};
use ohm_cellstate::{
    Archive, AttemptId, Fate, Job, JobId, Name, Outcome, Program, Report, State, Target, TaskId, Time,
    WorkState,
};
use rusqlite::{Connection, OptionalExtension, Params, Row, params};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Store;
use crate::config::Retention;

/// How many rows one pass of the retention sweep removes from a table, so that it delays no commit for long.
const SWEEP_ROWS: u64 = 2000;

pub(super) struct Counts {
    pub jobs: u64,
    /// The sequence numbers that are kept.
    pub attempts: Range<u64>,
    /// The end of `attempts` at the last sweep, if that left some to do.
    behind_since: Option<u64>,
}

impl Counts {
    pub fn read(connection: &Connection) -> Result<Self> {
        let number = |sql| connection.query_one(sql, [], |row| row.get(0));
        Ok(Self {
            jobs: number("SELECT count(*) FROM jobs")?,
            attempts: number("SELECT coalesce(min(sequence), 1) FROM attempts")?
                ..number("SELECT coalesce(max(sequence), 0) + 1 FROM attempts")?,
            behind_since: None,
        })
    }
}

/// Its stages' items and environments are left out.
pub struct FinishedJob {
    pub job: Job,
    pub finished: Time,
}

/// Stored as it is, so a released field keeps its position.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PastAttempt {
    pub id: AttemptId,
    pub task: TaskId,
    pub number: u32,
    pub is_backup: bool,
    pub node: Name,
    pub scheduler: Name,
    pub started: Time,
    pub ended: Time,
    pub outcome: Outcome,
    pub fate: Fate,
    pub report: Report,
}

#[derive(Clone, Debug, Default)]
pub struct JobFilter {
    pub owner: Option<Name>,
    pub queue: Option<String>,
    pub state: Option<WorkState>,
    pub before: Option<JobId>,
}

/// A place among the attempts of a job.
#[derive(Clone, Copy, Default)]
pub struct AttemptCursor([u64; 3]);

type Inputs = Vec<(Vec<String>, BTreeMap<String, String>)>;

pub(super) fn decoded<T: DeserializeOwned>(row: &Row<'_>, column: usize) -> Result<T> {
    postcard::from_bytes(row.get_ref(column)?.as_blob()?).context("the history is damaged")
}

fn finished_job(row: &Row<'_>) -> Result<FinishedJob> {
    Ok(FinishedJob { job: decoded(row, 0)?, finished: Time(row.get(1)?) })
}

/// SQLite's integers are signed, and no job has an id beyond them.
fn key(job: JobId) -> i64 {
    job.0.try_into().unwrap_or(i64::MAX)
}

impl Store {
    pub(super) fn rows<T>(
        &self,
        sql: &str,
        parameters: impl Params,
        read: impl FnMut(&Row<'_>) -> Result<T>,
    ) -> Result<Vec<T>> {
        self.connection.prepare_cached(sql)?.query_and_then(parameters, read)?.collect()
    }

    pub fn record_job(&mut self, job: &Job, queue: &str, finished: Time) -> Result<()> {
        let inputs: Vec<_> =
            job.stages.iter().map(|stage| (&stage.spec.program.each, &stage.spec.program.env)).collect();
        let mut light = job.clone();
        for program in light.stages.iter_mut().map(|stage| &mut stage.spec.program) {
            *program = Arc::new(Program {
                command: program.command.clone(),
                cwd: program.cwd.clone(),
                output: program.output.clone(),
                ..Program::default()
            });
        }
        let (state, body, inputs) =
            (<&str>::from(job.final_state()), postcard::to_stdvec(&light)?, postcard::to_stdvec(&inputs)?);
        let row = params![job.id.0, &*job.owner, queue, state, finished.0, body, inputs];
        self.write("INSERT INTO jobs VALUES (?, ?, ?, ?, ?, ?, ?)", row)?;
        self.history.jobs += 1;
        job.awaited.iter().try_for_each(|parent| {
            self.write("INSERT INTO awaited VALUES (?, ?)", [job.id.0, parent.0]).map(drop)
        })
    }

    /// The job is back in the cell, or has expired.
    pub fn remove_job(&mut self, id: JobId) -> Result<()> {
        self.history.jobs -= self.write("DELETE FROM jobs WHERE id = ?", [id.0])? as u64;
        self.write("DELETE FROM awaited WHERE job = ?", [id.0]).map(drop)
    }

    pub fn finished_job(&self, id: JobId) -> Result<Option<FinishedJob>> {
        Ok(self.rows("SELECT body, finished FROM jobs WHERE id = ?", [key(id)], finished_job)?.pop())
    }

    /// The oldest of the jobs that finished at or after a time.
    pub fn first_finished_since(&self, time: Time) -> Result<Option<JobId>> {
        let sql = "SELECT min(id) FROM jobs INDEXED BY jobs_by_age WHERE finished >= ?";
        Ok(self.connection.query_one(sql, [time.0], |row| row.get::<_, Option<u64>>(0))?.map(JobId))
    }

    pub fn first_finished_from(&self, id: JobId) -> Result<Option<JobId>> {
        let sql = "SELECT min(id) FROM jobs WHERE id >= ?";
        Ok(self.connection.query_one(sql, [id.0], |row| row.get::<_, Option<u64>>(0))?.map(JobId))
    }

    /// The newest first.
    pub fn finished_jobs(&self, filter: &JobFilter, limit: usize) -> Result<Vec<FinishedJob>> {
        // A filter that is not given is written so that it keeps SQLite from no index.
        let test = |column, number, is_given| {
            if is_given { format!("{column} = ?{number}") } else { format!("?{number} IS NULL") }
        };
        let (owner, queue) =
            (test("owner", 2, filter.owner.is_some()), test("queue", 3, filter.queue.is_some()));
        let state = test("state", 4, filter.state.is_some());
        let sql = &format!(
            "SELECT body, finished FROM jobs WHERE id < ?1 AND {owner} AND {queue} AND {state} ORDER BY id DESC LIMIT ?5"
        );
        let before = filter.before.map_or(i64::MAX, key);
        self.rows(
            sql,
            params![before, filter.owner.as_deref(), filter.queue, filter.state.map(<&str>::from), limit],
            finished_job,
        )
    }

    /// Those of the jobs that have finished, without their inputs: enough to know how they ended.
    pub fn archive_of(&self, jobs: impl IntoIterator<Item = JobId>) -> Result<Archive> {
        let mut archive = Archive::new();
        for id in jobs {
            if !archive.contains_key(&id) {
                archive.extend(self.finished_job(id)?.map(|finished| (id, finished.job)));
            }
        }
        Ok(archive)
    }

    /// What the cell needs to bring a job back: the job itself, optionally all that waited for it, and their parents.
    pub fn archive_around(&self, id: JobId, state: &State, with_dependents: bool) -> Result<Archive> {
        let sql = "WITH RECURSIVE affected (id) AS
                (SELECT ?1 UNION SELECT job FROM awaited JOIN affected ON parent = affected.id WHERE ?2)
            SELECT body, inputs FROM affected JOIN jobs USING (id)";
        let whole_job = |row: &Row<'_>| {
            let mut job: Job = decoded(row, 0)?;
            for (stage, (each, env)) in job.stages.iter_mut().zip(decoded::<Inputs>(row, 1)?) {
                let program = Arc::make_mut(&mut stage.spec.program);
                (program.each, program.env) = (each, env);
            }
            Ok((job.id, job))
        };
        let affected = Archive::from_iter(self.rows(sql, params![key(id), with_dependents], whole_job)?);
        let parents = affected.values().chain(state.job(id)).flat_map(|job| &job.awaited);
        let mut archive =
            self.archive_of(parents.copied().filter(|parent| !affected.contains_key(parent)))?;
        // Only the affected may be revived: the others lack their inputs.
        archive.values_mut().for_each(|job| job.awaited.clear());
        archive.extend(affected);
        Ok(archive)
    }

    pub fn record_attempt(&mut self, attempt: &PastAttempt) -> Result<()> {
        let sequence = self.history.attempts.end;
        self.history.attempts.end += 1;
        let TaskId { job, stage, index } = attempt.task;
        // No one counted what a lost attempt wrote.
        let has_output = attempt.report.usage.output.0 > 0 || attempt.outcome == Outcome::Lost;
        let is_undecided = attempt.fate == Fate::Undecided;
        let body = postcard::to_stdvec(attempt)?;
        let row = params![sequence, job.0, stage.0, index.0, attempt.ended.0, has_output, is_undecided, body];
        self.write("INSERT INTO attempts VALUES (?, ?, ?, ?, ?, ?, ?, ?)", row).map(drop)
    }

    /// The latest attempts of a task, oldest first.
    pub fn attempts_of(&self, task: TaskId, limit: usize) -> Result<Vec<PastAttempt>> {
        let sql = "SELECT body FROM attempts WHERE job = ? AND stage = ? AND task = ? ORDER BY sequence DESC LIMIT ?";
        let mut attempts =
            self.rows(sql, params![task.job.0, task.stage.0, task.index.0, limit], |row| decoded(row, 0))?;
        attempts.reverse();
        Ok(attempts)
    }

    /// A job's next attempts, by stage and task and then oldest first. The cursor moves on.
    pub fn attempts_after(
        &self,
        job: JobId,
        cursor: &mut AttemptCursor,
        limit: usize,
    ) -> Result<Vec<PastAttempt>> {
        let sql = "SELECT body, stage, task, sequence FROM attempts INDEXED BY attempts_by_task
            WHERE job = ? AND (stage, task, sequence) > (?, ?, ?) ORDER BY stage, task, sequence LIMIT ?";
        let AttemptCursor([stage, task, sequence]) = *cursor;
        self.rows(sql, params![job.0, stage, task, sequence, limit], |row| {
            *cursor = AttemptCursor([row.get(1)?, row.get(2)?, row.get(3)?]);
            decoded(row, 0)
        })
    }

    /// A job's attempts that wrote something, in the order in which they ended, from after `cursor`, which moves on.
    /// Where the target is one task, only its own.
    /// Each comes with whether it is the one that stands for its task.
    pub fn attempts_with_output(
        &self,
        target: Target,
        cursor: &mut u64,
        limit: usize,
    ) -> Result<Vec<(PastAttempt, bool)>> {
        let (stage, task) = target.stage.zip(target.task).map(|(stage, task)| (stage.0, task.0)).unzip();
        let (index, narrowing) = match task {
            Some(_) => ("attempts_by_task", "stage = ?4 AND task = ?5"),
            None => ("attempts_with_output", "?4 IS NULL AND ?5 IS NULL"),
        };
        let sql = &format!(
            "SELECT body, sequence, NOT is_undecided AND NOT EXISTS (
                SELECT 1 FROM attempts later
                WHERE (later.job, later.stage, later.task) = (own.job, own.stage, own.task)
                    AND later.sequence > own.sequence AND NOT later.is_undecided)
            FROM attempts own INDEXED BY {index}
            WHERE job = ?1 AND has_output AND sequence > ?2 AND {narrowing} ORDER BY sequence LIMIT ?3"
        );
        let after = *cursor;
        self.rows(sql, params![target.job.0, after, limit, stage, task], |row| {
            *cursor = row.get(1)?;
            Ok((decoded(row, 0)?, row.get(2)?))
        })
    }

    pub fn submission(&self, owner: &str, key: &str) -> Result<Option<RangeInclusive<u64>>> {
        let mut statement = self
            .connection
            .prepare_cached("SELECT first_job, last_job FROM submissions WHERE owner = ? AND key = ?")?;
        Ok(statement.query_one([owner, key], |row| Ok(row.get(0)?..=row.get(1)?)).optional()?)
    }

    pub fn record_submission(&self, owner: &str, key: &str, jobs: RangeInclusive<u64>) -> Result<()> {
        self.write(
            "INSERT INTO submissions VALUES (?, ?, ?, ?)",
            params![owner, key, jobs.start(), jobs.end()],
        )
        .map(drop)
    }

    /// Removes some of what is past its retention, and says whether there may be more.
    pub fn sweep(&mut self, retention: &Retention, now: Time) -> Result<bool> {
        // Once behind, it also makes up for what has come since the last call, or under load it would never catch up.
        let (cutoff, end) = ((now - retention.keep).0, self.history.attempts.end);
        let rows = SWEEP_ROWS + self.history.behind_since.map_or(0, |then| end - then);
        let oldest = self.rows("SELECT id, finished FROM jobs ORDER BY finished LIMIT ?", [rows], |row| {
            Ok((JobId(row.get(0)?), row.get::<_, i64>(1)?))
        })?;
        let mut removed = 0;
        for (id, finished) in oldest {
            if finished >= cutoff && self.history.jobs <= retention.max_jobs {
                break;
            }
            self.remove_job(id)?;
            self.write("DELETE FROM submissions WHERE last_job = ?", [id.0])?;
            self.write("DELETE FROM backups WHERE job = ?", [id.0])?;
            removed += 1;
        }
        let sql = "SELECT max(sequence) FROM (SELECT sequence, ended FROM attempts ORDER BY sequence LIMIT ?) WHERE ended < ? OR sequence <= ?";
        let surplus_up_to = (self.history.attempts.end - 1).saturating_sub(retention.max_attempts);
        let expired =
            self.rows(sql, params![rows, cutoff, surplus_up_to], |row| Ok(row.get::<_, Option<u64>>(0)?))?;
        if let Some(last) = expired.into_iter().flatten().next() {
            removed = removed.max(self.write("DELETE FROM attempts WHERE sequence <= ?", [last])? as u64);
            self.history.attempts.start = last + 1;
        }
        self.history.behind_since = (removed >= rows).then_some(end);
        Ok(removed >= rows)
    }
}

#[cfg(test)]
mod tests {
    use ohm_cellstate::{Exit, StageIndex, TaskIndex};

    use super::*;

    #[test]
    fn retention_keeps_up_however_many_attempts_end_in_each_commit() {
        const EACH_COMMIT: u64 = 3 * SWEEP_ROWS;
        let mut store = Store::blank(tempfile::tempdir().unwrap().path()).unwrap();
        let attempt = PastAttempt {
            id: AttemptId(1),
            task: TaskId { job: JobId(1), stage: StageIndex(0), index: TaskIndex(0) },
            number: 1,
            is_backup: false,
            node: "n".into(),
            scheduler: "s".into(),
            started: Time::default(),
            ended: Time::default(),
            outcome: Outcome::Succeeded,
            fate: Fate::Succeeded,
            report: Exit::SUCCESS.into(),
        };
        for _ in 0..5 {
            (0..EACH_COMMIT).for_each(|_| store.record_attempt(&attempt).unwrap());
            store.sweep(&Retention { max_attempts: 100, ..Retention::default() }, Time::default()).unwrap();
            assert!(store.size().attempts <= EACH_COMMIT, "{} are kept", store.size().attempts);
        }
    }
}
