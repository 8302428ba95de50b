//! Tells what kind of file a user has given, and reads the jobs in it.

use std::collections::BTreeMap;

use ohm_bench::scenario::ScenarioFile;
use ohm_cellstate::{Invalid, JobRequest, require};
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::api::Submission;
use crate::config::Config;
use crate::files::Document;

#[derive(PartialEq, Eq)]
pub enum Kind {
    Job,
    /// A list of `[[job]]` tables.
    Jobs,
    Configuration,
    Scenario,
}

impl Kind {
    /// Judged leniently, so that a mistaken key is reported against the right kind of file.
    pub fn of(document: &Document) -> Result<Self, Invalid> {
        /// A job's `queue` is a name, where a configuration's is a list of tables.
        #[derive(Deserialize)]
        struct WithQueueName {
            #[serde(rename = "queue")]
            _name: String,
        }
        let keys = document
            .parse::<Option<BTreeMap<String, IgnoredAny>>>()
            .or_else(|_| document.parse().map(Some))?;
        let keys: Vec<_> =
            keys.into_iter().flatten().map(|(key, _)| key.to_lowercase().replace('-', "_")).collect();
        require!(!keys.is_empty(), document.name(), "is empty");
        let has = |names: &[&str]| keys.iter().any(|key| names.contains(&key.trim_end_matches('s')));
        Ok(
            if has(&ScenarioFile::OWN_KEYS) && !has(&["command", "stage"])
                || has(&["job"]) && has(&["scheduler"])
            {
                Self::Scenario
            } else if has(&["job"]) {
                Self::Jobs
            } else if has(&["command", "stage"]) {
                Self::Job
            } else if has(&Config::OWN_KEYS) || has(&["queue"]) && document.parse::<WithQueueName>().is_err()
            {
                Self::Configuration
            } else {
                Self::Job
            },
        )
    }
}

pub fn parse_jobs(document: &Document) -> Result<Vec<JobRequest>, Invalid> {
    match Kind::of(document)? {
        Kind::Job => Ok(vec![document.parse()?]),
        Kind::Jobs => Ok(document.parse::<Submission>()?.job),
        Kind::Scenario => {
            Err(Invalid::new(document.name(), "is a scenario, not a job; give it to `ohm sim`"))
        }
        Kind::Configuration => {
            Err(Invalid::new(document.name(), "is a configuration, not a job; give it with --config"))
        }
    }
}
