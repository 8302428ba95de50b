//! The part of a configuration that says how the cell is shared, and by whom.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::limits::MAX_NAME_BYTES;
use crate::{Name, QueueSpec, Span};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Sharing {
    pub queues: Vec<QueueSpec>,
    pub users: Vec<UserSpec>,
    pub mappings: Vec<Mapping>,
    /// Past use counts against a share, and fades to half in this time.
    pub half_life: Option<Span>,
}

impl Sharing {
    /// Whether it matters which groups a user is in.
    pub fn names_groups(&self) -> bool {
        let listed = self.queues.iter().flat_map(|queue| queue.submit.iter().flatten().chain(&queue.admin));
        let mut principals = listed.chain(self.mappings.iter().map(|mapping| &mapping.user));
        principals.any(|principal| matches!(principal, Principal::Group(_)))
            || self.mappings.iter().any(|mapping| mapping.queue.contains(Mapping::GROUP))
    }

    /// After those that are stated.
    pub fn add_groups(&mut self, name: Name, groups: Vec<Name>) {
        match self.users.iter_mut().find(|user| user.name == name) {
            Some(user) => user.groups.extend(groups),
            None => self.users.push(UserSpec { name, groups, max_running_jobs: None }),
        }
    }
}

impl From<Vec<QueueSpec>> for Sharing {
    fn from(queues: Vec<QueueSpec>) -> Self {
        Self { queues, ..Self::default() }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct UserSpec {
    /// [`UserSpec::OTHERS`] stands for every user who states no limit.
    pub name: Name,
    #[serde(default)]
    pub groups: Vec<Name>,
    /// In the whole cell; more wait their turn.
    pub max_running_jobs: Option<u32>,
}

impl UserSpec {
    pub const OTHERS: &str = "*";
}

/// Chooses the queue for a user's jobs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Mapping {
    #[serde(default)]
    pub user: Principal,
    pub queue: Name,
    /// It applies even to a job that names a queue.
    #[serde(default, rename = "override")]
    pub overrides: bool,
}

impl Mapping {
    pub const USER: &str = "{user}";
    pub const GROUP: &str = "{group}";
}

/// An entry of an access list: `*`, `NAME` or `@GROUP`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Principal {
    #[default]
    Anyone,
    User(Name),
    Group(Name),
}

impl TryFrom<String> for Principal {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let name = text.strip_prefix('@').unwrap_or(&text);
        let is_one_name = !name.contains(|c: char| c.is_control() || ",*".contains(c)) && name.trim() == name;
        match &*text {
            "*" => Ok(Self::Anyone),
            _ if !is_one_name || !(1..=MAX_NAME_BYTES).contains(&name.len()) => {
                Err(format!("{text:?} is not one user, one \"@group\" or \"*\""))
            }
            _ if text.starts_with('@') => Ok(Self::Group(name.into())),
            _ => Ok(Self::User(name.into())),
        }
    }
}

impl From<Principal> for String {
    fn from(principal: Principal) -> Self {
        principal.to_string()
    }
}

impl fmt::Display for Principal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Anyone => f.write_str("*"),
            Self::User(name) => f.write_str(name),
            Self::Group(name) => write!(f, "@{name}"),
        }
    }
}
