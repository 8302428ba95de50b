//! The server's configuration file.

use std::path::{Path, PathBuf};

use ohm_cellstate::{Invalid, Mapping, QueueSpec, Sharing, Span, Terms, UserSpec};
use ohm_schedulers::speculation::SpeculationSpec;
use ohm_schedulers::{Lineup, SchedulerSpec};
use serde::Deserialize;

use crate::files::Document;
use crate::{account, kube};

#[derive(Clone, Debug)]
pub struct Config {
    pub lineup: Lineup,
    pub terms: Terms,
    pub history: Retention,
    pub kubernetes: kube::Settings,
    /// Where it was read from, for a reload.
    pub file: Option<PathBuf>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
struct ConfigFile {
    lost_after: Option<Span>,
    kill_grace: Option<Span>,
    history: Retention,
    scheduler: Vec<SchedulerSpec>,
    speculation: SpeculationSpec,
    queue: Vec<QueueSpec>,
    user: Vec<UserSpec>,
    mapping: Vec<Mapping>,
    half_life: Option<Span>,
    kubernetes: kube::Settings,
}

/// How much of the past is kept. The oldest goes when any of these is passed.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Retention {
    pub keep: Span,
    pub max_jobs: u64,
    pub max_attempts: u64,
}

impl Default for Retention {
    fn default() -> Self {
        Self { keep: Span::from_secs(30 * 86_400), max_jobs: 1_000_000, max_attempts: 10_000_000 }
    }
}

impl Config {
    /// The top-level keys that only a configuration has.
    pub const OWN_KEYS: [&str; 8] = [
        "half_life",
        "mapping",
        "lost_after",
        "kill_grace",
        "history",
        "kubernetes",
        "scheduler",
        "speculation",
    ];

    pub fn load(path: Option<&Path>) -> Result<Self, Invalid> {
        let Some(path) = path else { return Self::validate(ConfigFile::default()) };
        Ok(Self { file: Some(path.into()), ..Self::parse(&Document::read(path)?)? })
    }

    pub fn parse(document: &Document) -> Result<Self, Invalid> {
        Self::validate(document.parse()?).map_err(|fault| fault.within(document.name()))
    }

    fn validate(file: ConfigFile) -> Result<Self, Invalid> {
        let terms = Terms::new(file.lost_after, file.kill_grace)?;
        file.kubernetes.validate().map_err(|fault| fault.within("kubernetes"))?;
        let mut sharing = Sharing {
            queues: file.queue,
            users: file.user,
            mappings: file.mapping,
            half_life: file.half_life,
        };
        if sharing.names_groups() {
            sharing.add_groups(account::name(), account::groups());
        }
        let lineup = Lineup::new(file.scheduler, sharing)?.with_speculation(file.speculation)?;
        Ok(Self { lineup, terms, history: file.history, kubernetes: file.kubernetes, file: None })
    }
}
