//! Pod groups. The members that a group lacks of its minimum are one gang in the cell, so room is taken for all of
//! them in one commit, before the first binding. Bindings can still fail one by one: the rest are then a smaller
//! gang, and if that is not placed in time, those that were bound are evicted.

use std::collections::BTreeSet;
use std::fmt;

use ohm_cellstate::limits::MAX_STAGES;
use ohm_cellstate::{Cell, Heading, JobSpec, Span, StageId, StageIndex, Time};
use rustc_hash::FxHashMap;
use strum::{EnumCount, VariantArray};

use super::jobs::Application;
use super::pods::{FIRST_LOOK, Hindrance, State};
use super::{Driver, PodId, Timer, reference};
use crate::kube::api::{self, Kind, ObjectRef};
use crate::kube::objects::{
    GroupPhase, GroupSpec, Key, Meta, PluginsPodGroup, Pod, VolcanoPodGroup, annotation,
};

/// How soon a gang asks again for a place among its queue's jobs.
const RETRY: Span = Span::from_secs(2);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct GroupKey(Flavour, Key);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Flavour {
    Plugins,
    Volcano,
}

impl GroupKey {
    pub fn name(&self) -> &str {
        &self.1.name
    }
}

pub type Membership = (GroupKey, Standing);

#[derive(Clone, Copy, PartialEq, Eq, EnumCount, VariantArray)]
pub enum Standing {
    /// Nothing but its group keeps it out of the cell.
    Ready,
    Enlisted,
    Binding,
    Bound,
    /// It has a hindrance of its own, is on its way out, or has lost its node.
    Uncounted,
}

/// Why a group's ready members are not in the cell.
#[derive(Clone, Default, PartialEq)]
pub enum Shortfall {
    #[default]
    NoGroup,
    Members(usize),
    Role(String, usize),
    /// They are beyond the minimum, which goes first.
    Surplus,
    Shapes,
    Full(String),
}

impl fmt::Display for Shortfall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoGroup => f.write_str("does not exist"),
            Self::Members(least) => write!(f, "needs {least} members, and fewer are ready to be placed"),
            Self::Role(task, least) => {
                write!(f, "needs {least} members of task {task:?}, and fewer are ready to be placed")
            }
            Self::Surplus => f.write_str("has its minimum waiting, which goes first"),
            Self::Shapes => write!(f, "has members of more than {MAX_STAGES} kinds"),
            Self::Full(why) => write!(f, "must wait: {why}"),
        }
    }
}

#[derive(Default)]
struct Group {
    object: Option<(ObjectRef, GroupSpec)>,
    /// By [`Standing`].
    members: [BTreeSet<PodId>; Standing::COUNT],
    /// How many members it had when it went into the cell, if they are waiting there as a gang.
    gang: Option<usize>,
    /// Its minimum has been bound. From then on members may finish, and be replaced, one by one.
    /// The group's phase records this for the next leader.
    is_whole: bool,
    is_marked_running: bool,
    /// Since its last gang went in.
    finished: usize,
    /// Since when it has been partly bound, or has had too few members to start afresh.
    stuck_since: Option<(Time, bool)>,
    due: Option<Time>,
    shortfall: Shortfall,
}

impl Group {
    fn with(&self, standing: Standing) -> &BTreeSet<PodId> {
        &self.members[standing as usize]
    }

    fn placed(&self) -> usize {
        self.with(Standing::Binding).len() + self.with(Standing::Bound).len()
    }

    fn unplaced(&self) -> usize {
        self.with(Standing::Ready).len() + self.with(Standing::Enlisted).len()
    }

    fn minimum(&self) -> usize {
        self.object.as_ref().map_or(0, |(_, spec)| count(spec.min_member))
    }
}

fn count(number: i32) -> usize {
    number.try_into().unwrap_or(0)
}

#[derive(Default)]
pub struct Groups {
    all: FxHashMap<GroupKey, Group>,
    stale: BTreeSet<GroupKey>,
}

impl Groups {
    pub fn touch(&mut self, key: &GroupKey) {
        self.stale.insert(key.clone());
    }

    pub fn shift(&mut self, pod: PodId, old: Option<&Membership>, new: Option<&Membership>) {
        for ((key, standing), is_in) in
            old.map(|old| (old, false)).into_iter().chain(new.map(|new| (new, true)))
        {
            let members = &mut self.all.entry(key.clone()).or_default().members[*standing as usize];
            _ = if is_in { members.insert(pod) } else { members.remove(&pod) };
            self.touch(key);
        }
    }

    pub fn lacks_members(&self, key: &GroupKey) -> bool {
        self.all.get(key).is_some_and(|group| group.minimum() > 1 && group.placed() < group.minimum())
    }

    /// Volcano fills in `default` where none is named.
    pub fn queue(&self, key: &GroupKey) -> Option<&str> {
        self.all
            .get(key)?
            .object
            .as_ref()?
            .1
            .queue
            .as_deref()
            .filter(|name| ![JobSpec::DEFAULT_QUEUE, ""].contains(name))
    }

    pub fn shortfall(&self, key: &GroupKey) -> Shortfall {
        self.all.get(key).map(|group| group.shortfall.clone()).unwrap_or_default()
    }
}

impl Driver {
    pub(super) fn set_plugins_group(&mut self, key: &Key, new: Option<PluginsPodGroup>, cell: &mut Cell) {
        let new = new.map(|new| (new.meta, new.spec, new.status.phase));
        self.set_group(GroupKey(Flavour::Plugins, key.clone()), new, cell);
    }

    pub(super) fn set_volcano_group(&mut self, key: &Key, new: Option<VolcanoPodGroup>, cell: &mut Cell) {
        let is_pending = |new: &&VolcanoPodGroup| new.status.phase == GroupPhase::Pending;
        if let Some(pending) = new.as_ref().filter(is_pending).filter(|_| self.settings.enqueue_groups) {
            self.writer.set_phase(Kind::VolcanoGroups, reference(&pending.meta), api::GroupPhase::Inqueue);
        }
        let new = new.map(|new| (new.meta, new.spec, new.status.phase));
        self.set_group(GroupKey(Flavour::Volcano, key.clone()), new, cell);
    }

    fn set_group(&mut self, key: GroupKey, new: Option<(Meta, GroupSpec, GroupPhase)>, cell: &mut Cell) {
        let group = self.groups.all.entry(key.clone()).or_default();
        let is_running = new.as_ref().is_some_and(|(.., phase)| *phase == GroupPhase::Running);
        let old = std::mem::replace(&mut group.object, new.map(|(meta, spec, _)| (reference(&meta), spec)));
        if old.as_ref().map(|(object, _)| object) != group.object.as_ref().map(|(object, _)| object) {
            (group.is_whole, group.is_marked_running) = (is_running, is_running);
            // Those that finished earlier are not listed.
            group.finished = if is_running { group.minimum() } else { 0 };
        }
        if old != group.object {
            let members = Vec::from_iter(group.members.iter().flatten().copied());
            members.into_iter().for_each(|id| self.settle(id, cell));
        }
        self.groups.touch(&key);
    }

    pub(super) fn group_of(&self, pod: &Pod) -> Option<GroupKey> {
        let by_label = pod.meta.labels.get(PluginsPodGroup::LABEL).map(|name| (Flavour::Plugins, name));
        let by_annotation =
            || pod.meta.annotations.get(annotation::VOLCANO_GROUP).map(|name| (Flavour::Volcano, name));
        let (flavour, name) =
            by_label.or_else(by_annotation).filter(|(_, name)| !name.is_empty() && self.is_ours(pod))?;
        Some(GroupKey(flavour, Key { namespace: pod.meta.namespace.clone(), name: name.clone() }))
    }

    pub(super) fn review_membership(&mut self, id: PodId) {
        let tracked = &self.pods[&id];
        let standing = match tracked.state {
            _ if tracked.is_doomed || tracked.pod.meta.is_terminating() => Standing::Uncounted,
            State::Held(Hindrance::Gathering) => Standing::Ready,
            State::Waiting(_) => Standing::Enlisted,
            State::Held(_) | State::Assigned { room: None, .. } => Standing::Uncounted,
            State::Assigned { is_bound: false, .. } => Standing::Binding,
            State::Assigned { .. } => Standing::Bound,
        };
        let new = self.group_of(&tracked.pod).map(|key| (key, standing));
        if new != tracked.membership {
            self.groups.shift(id, tracked.membership.as_ref(), new.as_ref());
            self.tracked(id).membership = new;
        }
    }

    pub(super) fn note_finished_member(&mut self, id: PodId) {
        if let Some((key, Standing::Bound)) = &self.pods[&id].membership {
            self.groups.all.entry(key.clone()).and_modify(|group| group.finished += 1);
        }
    }

    /// If that takes it under its minimum, the rest must not stay.
    pub(super) fn note_evicted_member(&mut self, id: PodId) {
        if let Some((key, _)) = &self.pods[&id].membership {
            self.groups.all.entry(key.clone()).and_modify(|group| group.is_whole = false);
        }
    }

    /// Says whether there was any to review.
    pub(super) fn review_groups(&mut self, cell: &mut Cell) -> bool {
        let stale = std::mem::take(&mut self.groups.stale);
        for key in &stale {
            let Some(group) = self.groups.all.get_mut(key) else { continue };
            if group.with(Standing::Enlisted).is_empty() {
                group.gang = None;
            }
            let (lacking, mut due) = self.review_progress(key, cell.now());
            if let Some(shortfall) = self.send_in(key, lacking, cell) {
                due = if matches!(shortfall, Shortfall::Full(_)) { due.min(cell.now() + RETRY) } else { due };
                if std::mem::replace(&mut self.group(key).shortfall, shortfall.clone()) != shortfall {
                    self.members(key, Standing::Ready)
                        .into_iter()
                        .for_each(|id| self.look_after(id, Some(FIRST_LOOK), cell.now()));
                }
            }
            let group = self.group(key);
            let old = group.due.replace(due).unwrap_or(Time::NEVER);
            if group.object.is_none() && group.members.iter().all(BTreeSet::is_empty) {
                self.groups.all.remove(key);
            }
            self.reset(Timer::Group(Box::new(key.clone())), old, due);
        }
        !stale.is_empty()
    }

    fn group(&mut self, key: &GroupKey) -> &mut Group {
        self.groups.all.get_mut(key).expect("it is under review")
    }

    fn members(&self, key: &GroupKey, standing: Standing) -> Vec<PodId> {
        self.groups.all[key].with(standing).iter().copied().collect()
    }

    /// Returns how many more members must be placed together, and when that or anything else is due to change.
    fn review_progress(&mut self, key: &GroupKey, now: Time) -> (usize, Time) {
        let default_timeout = self.settings.gang_timeout;
        let group = self.group(key);
        let Some((_, spec)) = &group.object else { return (0, Time::NEVER) };
        let timeout = spec.schedule_timeout_seconds.filter(|seconds| *seconds > 0);
        let timeout = timeout.map_or(default_timeout, |seconds| Span::from_secs(seconds.into()));
        let (least, placed, bound) = (group.minimum(), group.placed(), group.with(Standing::Bound).len());
        group.is_whole = placed > 0 && (group.is_whole || bound > 0 && bound + group.finished >= least);
        let is_partial = !group.is_whole && bound > 0;
        // A job that replaces its last member will never again have its minimum at once.
        let is_remnant = placed == 0
            && (1..least).contains(&group.unplaced())
            && group.unplaced() + group.finished >= least;
        let since = group
            .stuck_since
            .filter(|(_, was_partial)| *was_partial == is_partial)
            .map_or(now, |(since, _)| since);
        group.stuck_since = (is_partial || is_remnant).then_some((since, is_partial));
        let due = group.stuck_since.map_or(Time::NEVER, |_| since + timeout);
        let (lacking, unplaced) =
            (if group.is_whole { 0 } else { least.saturating_sub(placed) }, group.unplaced());
        if bound > 0 {
            self.mark(key, !is_partial);
        }
        if now < due {
            return (lacking, due);
        } else if is_remnant {
            return (unplaced, Time::NEVER);
        } else if lacking == 0 {
            // The answers to the bindings that are on their way will decide.
            return (0, Time::NEVER);
        }
        let why =
            format!("PodGroup {} has had only {placed} of its {least} members bound for {timeout}", key.1);
        tracing::warn!("{why}, so they are evicted");
        self.meters.gangs_undone.inc();
        self.group(key).stuck_since = None;
        self.members(key, Standing::Bound).into_iter().for_each(|id| self.evict(id, why.clone()));
        (least, Time::NEVER)
    }

    fn mark(&mut self, key: &GroupKey, is_running: bool) {
        let group = self.groups.all.get_mut(key).expect("it is under review");
        if std::mem::replace(&mut group.is_marked_running, is_running) != is_running
            && let Some((object, _)) = &group.object
        {
            let kind = if key.0 == Flavour::Volcano { Kind::VolcanoGroups } else { Kind::PluginGroups };
            let phase = if is_running { api::GroupPhase::Running } else { api::GroupPhase::Inqueue };
            self.writer.set_phase(kind, object.clone(), phase);
        }
    }

    /// Puts into the cell the members that may go, and says why any others may not.
    fn send_in(&mut self, key: &GroupKey, lacking: usize, cell: &mut Cell) -> Option<Shortfall> {
        let group = &self.groups.all[key];
        let (exists, enlisted) = (group.object.is_some(), group.with(Standing::Enlisted).len());
        let is_gang = lacking > 1;
        if exists && group.gang == Some(lacking) && enlisted == lacking {
            return Some(Shortfall::Surplus);
        } else if !exists || is_gang || group.gang.is_some() {
            self.group(key).gang = None;
            self.members(key, Standing::Enlisted)
                .into_iter()
                .for_each(|id| self.hold(id, Hindrance::Gathering, cell));
        }
        if !exists {
            return Some(Shortfall::NoGroup);
        } else if is_gang {
            return Some(self.launch(key, lacking, cell).err().unwrap_or(Shortfall::Surplus));
        }
        for id in self.members(key, Standing::Ready) {
            match self.apply(id, cell) {
                Ok(application) => self.enlist(id, application, cell),
                Err(hindrance) => self.hold(id, hindrance, cell),
            }
        }
        None
    }

    /// The oldest members, with as many of each task as the group wants.
    fn choose_members(&self, group: &Group, lacking: usize) -> Result<BTreeSet<PodId>, Shortfall> {
        let (ready, mut chosen) = (group.with(Standing::Ready), BTreeSet::new());
        if ready.len() < lacking {
            return Err(Shortfall::Members(group.minimum()));
        }
        let roles = group.object.iter().flat_map(|(_, spec)| spec.min_task_member.iter());
        // As in Volcano, they count only if they add up to no more than the minimum.
        let applies = roles.clone().map(|(_, least)| count(*least)).sum::<usize>() <= group.minimum()
            && lacking + group.placed() >= group.minimum();
        for (task, least) in roles.filter(|_| applies) {
            let plays =
                |id: &&PodId| self.pods[*id].pod.meta.annotations.get(annotation::VOLCANO_TASK) == Some(task);
            let placed =
                group.with(Standing::Binding).iter().chain(group.with(Standing::Bound)).filter(plays);
            let (wanted, before) = (count(*least).saturating_sub(placed.count()), chosen.len());
            chosen.extend(ready.iter().filter(plays).take(wanted.min(lacking - before)));
            if chosen.len() < lacking.min(before + wanted) {
                return Err(Shortfall::Role(task.to_string(), count(*least)));
            }
        }
        let mut rest = ready.iter();
        while chosen.len() < lacking {
            chosen.extend(rest.next());
        }
        Ok(chosen)
    }

    fn launch(&mut self, key: &GroupKey, lacking: usize, cell: &mut Cell) -> Result<(), Shortfall> {
        let mut kinds = Vec::<(Application, Vec<PodId>)>::new();
        for id in self.choose_members(&self.groups.all[key], lacking)? {
            let new = self.apply(id, cell).map_err(|hindrance| {
                self.hold(id, hindrance, cell);
                Shortfall::Members(self.groups.all[key].minimum())
            })?;
            let is_alike = |(kind, _): &(Application, _)| {
                (&kind.shape, kind.rules, kind.heading.priority)
                    == (&new.shape, new.rules, new.heading.priority)
            };
            match kinds.iter().position(is_alike) {
                Some(at) => kinds[at].1.push(id),
                None if kinds.len() < MAX_STAGES => kinds.push((new, vec![id])),
                None => return Err(Shortfall::Shapes),
            }
        }
        // No member lends the others its priority.
        let lowest = kinds.iter().map(|(kind, _)| &kind.heading).min_by_key(|heading| heading.priority);
        let heading = Heading { gang: true, ..lowest.expect("a gang has members").clone() };
        cell.has_place_for(&heading).map_err(|rejected| Shortfall::Full(rejected.to_string()))?;
        let stages = kinds.iter().enumerate().map(|(position, (kind, pods))| {
            self.roster.stage(position, pods.len() as u32, kind.shape.clone(), kind.rules)
        });
        let job = cell.open_job(heading, stages);
        for (position, (_, pods)) in kinds.into_iter().enumerate() {
            let stage = StageId { job, stage: StageIndex::from_index(position) };
            pods.into_iter().for_each(|id| self.record(id, State::Waiting(stage), cell.now()));
        }
        let group = self.group(key);
        group.gang = Some(lacking);
        if lacking >= group.minimum() {
            group.finished = 0;
            self.mark(key, false);
        }
        Ok(())
    }
}
