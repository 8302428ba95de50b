//! A configuration in the making, and what the two kinds of file have in common.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{Display, Write};

use ohm_cellstate::Mapping;
use toml::Value;

use super::Converted;
use super::values::ANYONE;

type Keys = Vec<(&'static str, Value)>;

#[derive(Default)]
pub struct Queue {
    /// Without `root.`; the root's is empty.
    pub path: String,
    pub is_leaf: bool,
    pub keys: Keys,
    pub submit: Option<Vec<String>>,
    pub admin: Option<Vec<String>>,
}

impl Queue {
    pub fn set(&mut self, key: &'static str, value: impl Into<Value>) {
        self.keys.retain(|(own, _)| *own != key);
        self.keys.push((key, value.into()));
    }

    pub fn child(&self, name: &str) -> Self {
        Self {
            path: if self.path.is_empty() { name.into() } else { format!("{}.{name}", self.path) },
            ..Self::default()
        }
    }
}

pub struct Draft {
    policy: &'static str,
    pub scheduler: Keys,
    /// The root, and then each parent before its children.
    pub queues: Vec<Queue>,
    /// How many jobs each may run at once.
    pub users: BTreeMap<String, i64>,
    mappings: Vec<Keys>,
    notes: Vec<String>,
}

impl Draft {
    pub fn new(policy: &'static str) -> Self {
        let (scheduler, queues, users, mappings, notes) = Default::default();
        Self { policy, scheduler, queues, users, mappings, notes }
    }

    pub fn note(&mut self, place: impl Display, remark: impl Display) {
        self.notes.push(format!("{place}: {remark}").replace(char::is_control, " "));
    }

    pub fn leaves(&self) -> impl Iterator<Item = &str> {
        self.queues.iter().filter(|queue| queue.is_leaf).map(|queue| &*queue.path)
    }

    /// `queue` is a path, or a leaf's own name under any parent, with YARN's `root.` or without.
    pub fn map(&mut self, place: &str, user: &str, queue: &str, overrides: bool) {
        let queue = queue.strip_prefix("root.").unwrap_or(queue);
        let is_pattern = queue.contains(Mapping::USER) || queue.contains(Mapping::GROUP);
        let parents =
            BTreeSet::from_iter(self.leaves().map(|leaf| &leaf[..leaf.rfind('.').map_or(0, |dot| dot + 1)]));
        let is_short = !queue.contains('.') && self.policy == "capacity";
        let prefixes = parents.into_iter().filter(|_| is_short).chain((!is_short).then_some(""));
        let paths = prefixes.map(|prefix| format!("{prefix}{queue}"));
        let paths = Vec::from_iter(paths.filter(|path| is_pattern || self.leaves().any(|leaf| leaf == path)));
        if paths.is_empty() {
            self.note(place, format_args!("there is no leaf {queue:?} to send jobs to"));
        }
        for path in paths {
            let mut keys = vec![("user", user.into()), ("queue", path.into())];
            keys.extend(overrides.then_some(("override", true.into())));
            self.mappings.push(keys);
        }
    }

    /// In YARN a list on any queue above suffices, as in ohm; but there the root's lists are open unless it says otherwise.
    fn settle_access(&mut self, root: &Queue) {
        let is_open = |list: &Option<Vec<String>>| list.as_ref().is_none_or(|list| list == &[ANYONE]);
        let is_root_open = is_open(&root.submit) || is_open(&root.admin);
        let (mut idle, mut open_admins) = (Vec::new(), Vec::new());
        for queue in &mut self.queues {
            let (is_top, is_stated) = (!queue.path.contains('.'), !is_open(&queue.submit));
            let joined = |own: &Option<Vec<String>>, roots: &Option<Vec<String>>| {
                BTreeSet::from_iter(own.iter().chain(roots.iter().filter(|_| is_top)).flatten().cloned())
            };
            let (mut submit, mut admin) =
                (joined(&queue.submit, &root.submit), joined(&queue.admin, &root.admin));
            let lets_anyone = admin.remove(ANYONE);
            open_admins.extend((queue.admin.is_some() && is_open(&queue.admin)).then(|| queue.path.clone()));
            submit.extend((is_root_open || lets_anyone).then(|| ANYONE.into()));
            let is_idle = is_root_open && (is_stated || submit.len() > 1);
            idle.extend(is_idle.then(|| queue.path.clone()));
            if is_idle || !is_root_open && (is_top || !submit.is_empty()) {
                queue.set("submit", Vec::from_iter(submit));
            }
            if !admin.is_empty() {
                queue.set("admin", Vec::from_iter(admin));
            }
        }
        for path in idle {
            let remark = "its submit list bound nobody, since the root lets anyone in; take \"*\" out of `submit` to enforce it";
            self.note(format_args!("queue {path}"), remark);
        }
        for path in open_admins {
            self.note(
                format_args!("queue {path}"),
                "anyone could administer it; here anyone may submit, and no more",
            );
        }
    }

    pub fn finish(mut self) -> Converted {
        let root = self.queues.remove(0);
        self.settle_access(&root);
        let tops = self.queues.iter().map(|queue| &*queue.path).filter(|path| !path.contains('.'));
        let mut scheduler = vec![
            ("name", self.policy.into()),
            ("policy", self.policy.into()),
            ("queues", Vec::from_iter(tops).into()),
        ];
        scheduler.append(&mut self.scheduler);
        let queue = |queue: Queue| ("queue", [vec![("name", queue.path.into())], queue.keys].concat());
        let user = |(name, most): (String, i64)| {
            ("user", vec![("name", name.into()), ("max_running_jobs", most.into())])
        };
        let tables = [("scheduler", scheduler)].into_iter().chain(self.queues.into_iter().map(queue));
        let tables = tables
            .chain(self.users.into_iter().map(user))
            .chain(self.mappings.into_iter().map(|keys| ("mapping", keys)));

        let mut text =
            String::from("# Converted from YARN. Preemption is off until a queue has `preempt = true`.\n");
        text += if self.notes.is_empty() { "" } else { "# Not carried over as it was:\n" };
        self.notes.iter().for_each(|note| _ = writeln!(text, "#   {note}"));
        for (name, keys) in tables {
            _ = writeln!(text, "\n[[{name}]]");
            keys.iter().for_each(|(key, value)| _ = writeln!(text, "{key} = {value}"));
        }
        Converted { configuration: text, not_carried: self.notes }
    }
}

/// Why a setting that ohm has no use for was left out, by a part of its name in lower case.
pub fn why_not(name: &str) -> &'static str {
    const REASONS: [(&[&str], &str); 8] = [
        (&["am-resource", "amshare"], "ohm has no application masters"),
        (&["label"], "ohm has no shares by label; jobs choose nodes with `selector`"),
        (&["preemption"], "see `preempt` and `min_run_time`, which have no timeouts or thresholds"),
        (&["locality", "offswitch"], "ohm works out how long it pays to wait for a node with the input"),
        (&["resource-calculator"], "ohm always compares and limits every resource"),
        (&["maximum-allocation", "containerallocation"], "ohm has no limit on the size of one task"),
        (&["auto-", "leaf-queue-template", "childresources"], "ohm does not create queues"),
        (&["reserv"], "ohm takes no reservations"),
    ];
    let reason = REASONS.iter().find(|(parts, _)| parts.iter().any(|part| name.contains(part)));
    reason.map_or(NO_SUCH_SETTING, |(_, reason)| reason)
}

const NO_SUCH_SETTING: &str = "ohm has no such setting";

/// Whether a setting that was not understood could be an access list or a limit, which must not be lost by a slip.
pub fn may_restrict(name: &str, value: &str) -> bool {
    let is_idle =
        ["", "*", "-1"].contains(&value.trim()) && (!name.contains("acl") || value.trim() == ANYONE);
    let is_known =
        why_not(name) != NO_SUCH_SETTING || name.contains("priority") || name.contains("heartbeat");
    !is_idle && !is_known && ["acl", "max", "limit"].iter().any(|part| name.contains(part))
}
