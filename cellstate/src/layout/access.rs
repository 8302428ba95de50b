//! Who may use which queue, where their jobs go, and how many may run.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Layout;
use crate::{Invalid, Mapping, Name, Principal, QueueId, Sharing, UserSpec, require};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Access {
    users: BTreeMap<Name, UserSpec>,
    mappings: Vec<Mapping>,
}

/// Whose running jobs a `max_running_jobs` counts.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Gate {
    Queue(QueueId),
    User(Name),
}

impl Layout {
    /// Once the queues are seated.
    pub(super) fn set_access(&mut self, sharing: &Sharing) -> Result<(), Invalid> {
        let mut users = BTreeMap::new();
        for user in &sharing.users {
            let place = format!("user {:?}", user.name);
            let principal = Principal::try_from(user.name.to_string());
            require!(
                matches!(principal, Ok(Principal::User(_) | Principal::Anyone)),
                place,
                "is no user's name"
            );
            require!(user.groups.is_empty() || *user.name != *UserSpec::OTHERS, place, "can be in no group");
            let is_marked = |group: &Name| group.starts_with('@');
            require!(!user.groups.iter().any(is_marked), place, "write its `groups` without the `@`");
            require!(users.insert(user.name.clone(), user.clone()).is_none(), place, "is listed twice");
        }
        for (at, Mapping { queue, .. }) in sharing.mappings.iter().enumerate() {
            let fixed = queue.replace(Mapping::USER, "").replace(Mapping::GROUP, "");
            let place = format!("mapping[{at}]");
            if fixed.len() == queue.len() {
                self.leaf(queue).map_err(|fault| fault.within(&place))?;
            }
            require!(!fixed.contains(['{', '}']), place, "only `{{user}}` and `{{group}}` are filled in");
        }
        self.access = Access { users, mappings: sharing.mappings.clone() };
        Ok(())
    }

    pub fn groups(&self, user: &Name) -> &[Name] {
        self.access.users.get(user).map_or(&[], |user| &user.groups)
    }

    fn includes(&self, principal: &Principal, user: &Name) -> bool {
        match principal {
            Principal::Anyone => true,
            Principal::User(name) => name == user,
            Principal::Group(group) => self.groups(user).contains(group),
        }
    }

    /// Where the first mapping that applies, and whose queue exists, sends a job.
    pub fn mapped(&self, user: &Name, names_a_queue: bool) -> Option<QueueId> {
        let applies =
            |mapping: &&Mapping| (mapping.overrides || !names_a_queue) && self.includes(&mapping.user, user);
        // A dot would let a user's name reach into another's subtree.
        let part = |name: &str| name.replace('.', "_dot_");
        self.access.mappings.iter().filter(applies).find_map(|Mapping { queue, .. }| {
            let path = queue.replace(Mapping::USER, &part(user));
            let in_group = |group: &Name| self.find_leaf(&path.replace(Mapping::GROUP, &part(group)));
            self.find_leaf(&path).or_else(|| self.groups(user).iter().find_map(in_group))
        })
    }

    /// Anyone may, unless the queue or one above it has a `submit` list. Then any list on that path must have the user.
    pub fn check_submitter(&self, user: &Name, leaf: QueueId) -> Result<(), String> {
        let path = || self.ancestry(leaf).map(|(_, queue)| queue);
        let mut listed = path().flat_map(|queue| queue.submit.iter().flatten().chain(&queue.admin));
        if path().all(|queue| queue.submit.is_none()) || listed.any(|entry| self.includes(entry, user)) {
            return Ok(());
        }
        Err(format!("user {user:?} is on no `submit` or `admin` list of queue {:?}", self.queue(leaf).name))
    }

    /// Whether the user is on the `admin` list of the queue, or of one above it.
    pub fn is_admin(&self, user: &Name, leaf: QueueId) -> bool {
        self.ancestry(leaf).flat_map(|(_, queue)| &queue.admin).any(|entry| self.includes(entry, user))
    }

    /// The limits on running jobs that bear on a user's in a leaf.
    pub fn gates(&self, user: &Name, leaf: QueueId) -> impl Iterator<Item = (Gate, u32)> {
        let limit_of = |name: &str| self.access.users.get(name)?.max_running_jobs;
        let own = limit_of(user).or_else(|| limit_of(UserSpec::OTHERS));
        let queues =
            self.ancestry(leaf).filter_map(|(id, queue)| Some((Gate::Queue(id), queue.max_running_jobs?)));
        queues.chain(own.map(|most| (Gate::User(user.clone()), most)))
    }
}
