//! Who is calling, and what they may do.

mod keyring;
mod own;

use std::net::IpAddr;
use std::ops::Deref;
use std::sync::Arc;

use axum::http::StatusCode;
use ohm_cellstate::{Job, Name, State};

pub use self::keyring::{Key, Keyring, mint};
pub use self::own::OwnTokens;
use super::recorder::Editor;
use crate::api::{Action, Problem, Role};
use crate::store::{Author, Token};

/// What a route needs of its caller.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::VariantArray)]
#[strum(serialize_all = "lowercase")]
pub enum Right {
    /// Every valid token has it.
    Identify,
    Read,
    /// To submit, and to act on jobs. The handler checks whose they are.
    Work,
    Administer,
    Schedule,
    Join,
}

impl Right {
    pub fn is_held_by(self, role: Role) -> bool {
        match role {
            _ if self == Self::Identify => true,
            Role::Admin => true,
            Role::User => matches!(self, Self::Read | Self::Work),
            Role::Viewer => self == Self::Read,
            Role::Agent => self == Self::Join,
            Role::Scheduler => self == Self::Schedule,
        }
    }
}

/// The token that a request came with, and where it came from.
#[derive(Clone)]
pub struct Caller {
    pub key: Arc<Key>,
    pub address: IpAddr,
}

impl Deref for Caller {
    type Target = Token;

    fn deref(&self) -> &Token {
        &self.key.token
    }
}

pub fn forbidden(detail: impl ToString) -> Problem {
    Problem::new(StatusCode::FORBIDDEN, detail)
}

impl Caller {
    /// The job's commands, logs and the causes of its failures are for those who may also act on it.
    pub fn may_read_details(&self, state: &State, job: &Job) -> bool {
        match self.role {
            Role::Admin => true,
            Role::User => job.owner == self.name || state.layout().is_admin(&self.name, job.queue),
            Role::Viewer | Role::Agent | Role::Scheduler => false,
        }
    }

    pub fn check_control(&self, state: &State, job: &Job) -> Result<(), Problem> {
        self.may_read_details(state, job).then_some(()).ok_or_else(|| {
            let (id, owner, queue) = (job.id, &job.owner, &state.layout().queue(job.queue).name);
            forbidden(format!(
                "job {id} belongs to {owner}, and {} is no admin of queue {queue:?}",
                self.name
            ))
        })
    }

    pub fn check_scheduler(&self, scheduler: &str) -> Result<(), Problem> {
        let may = self.role == Role::Admin || self.role == Role::Scheduler && *self.name == *scheduler;
        may.then_some(()).ok_or_else(|| {
            forbidden(format!("this token is for {:?}, not for scheduler {scheduler:?}", self.name))
        })
    }

    /// The Unix account for the caller's tasks. Only the server's owner gets the agents' own, which can read tokens.
    pub fn account(&self, owner: &Name) -> Option<&Name> {
        (self.role != Role::Admin || self.name != *owner).then_some(&self.name)
    }

    /// The entry is committed with the change that it tells of, so neither is on disk without the other.
    pub fn record(&self, editor: &mut Editor<'_>, action: Action, subject: &str) {
        let author =
            Author { user: &self.name, token: self.parent.unwrap_or(self.id), address: self.address };
        editor.write(|store| store.audit(author, action, subject));
    }
}
