//! What the speculator follows of the nodes, and which it sets aside.

use std::collections::{BTreeMap, BTreeSet};

use ohm_cellstate::placeable::{Obstacle, obstacle};
use ohm_cellstate::{
    Milli, Misconduct, Node, NodeId, NodeState, NodeStatus, Oversight, Presence, Room, SetAside, Span,
    Speeds, State, Time,
};

use super::SpeculationSpec;
use super::health::Health;
use super::waiting::Waiting;

/// An agent that has lost its link has usually made a new one by then.
const RECONNECTS_IN: Span = Span::from_secs(5);
/// To be set aside, a node must be at most so fast, with this chance, by the word of so many tasks.
const SET_ASIDE_UNDER: f32 = 0.55;
const BEYOND_DOUBT: f32 = 0.98;
const FEWEST_WITNESSES: u32 = 2;
/// Once work has waited for so long with no task starting, a slow node is better than none.
const STANDSTILL: Span = Span::from_secs(30);
const LONGEST_SET_ASIDE: Span = Span::from_secs(4 * 3600);
/// The nodes that are set aside are at most this part of the cell's CPUs, and this part of what it gets done.
const MOST_CPUS: f64 = 0.5;
const MOST_WORK: f64 = 0.1;

#[derive(Debug, Default)]
pub(super) struct Nodes {
    /// Since when.
    away: BTreeMap<NodeId, Time>,
    aside: BTreeSet<NodeId>,
    /// Some job can run nowhere else, so until then it stays in use however slow.
    needed: BTreeMap<NodeId, Time>,
    /// Work has waited since then, and no task has started.
    stuck_since: Option<Time>,
    /// The medians. None once a node has been described anew.
    usual: Option<Speeds>,
    /// Those that say that some part of them is slow, against the medians.
    weak: Vec<NodeId>,
}

impl Nodes {
    pub fn of(room: &Room, now: Time) -> Self {
        let mut nodes = Self::default();
        room.nodes().for_each(|(id, node)| nodes.note(id, node.status, true, now));
        nodes
    }

    pub fn note(&mut self, node: NodeId, status: NodeStatus, is_new: bool, now: Time) {
        match status.presence {
            Presence::Connected | Presence::Removed => _ = self.away.remove(&node),
            Presence::Disconnected | Presence::Lost => _ = self.away.entry(node).or_insert(now),
        }
        _ = if status.is_set_aside_as_slow() { self.aside.insert(node) } else { self.aside.remove(&node) };
        self.usual.take_if(|_| is_new);
    }

    #[inline]
    pub fn note_start(&mut self) {
        self.stuck_since = None;
    }

    pub fn outdate(&mut self) {
        self.usual = None;
    }

    pub fn refresh(&mut self, room: &Room, spec: &SpeculationSpec) {
        if self.usual.is_some() {
            return;
        }
        let median = |speed: fn(&Speeds) -> Milli| {
            let mut speeds = Vec::from_iter(room.nodes().map(|(_, node)| speed(&node.spec.speeds)));
            let middle = speeds.len() / 2;
            if speeds.is_empty() { Milli::ONE } else { *speeds.select_nth_unstable(middle).1 }
        };
        let parts: [fn(&Speeds) -> Milli; 3] =
            [|speeds| speeds.cpu, |speeds| speeds.disk, |speeds| speeds.network];
        let medians = parts.map(median);
        let is_weak = |speeds: &Speeds| {
            parts
                .iter()
                .zip(medians)
                .any(|(part, usual)| part(speeds).as_f64() * spec.gap.as_f64() <= usual.as_f64())
        };
        self.weak = room.nodes().filter(|(_, node)| is_weak(&node.spec.speeds)).map(|(id, _)| id).collect();
        let [cpu, disk, network] = medians;
        self.usual = Some(Speeds { cpu, disk, network });
    }

    pub fn weak(&self) -> &[NodeId] {
        &self.weak
    }

    pub fn is_needed(&self, node: NodeId) -> bool {
        self.needed.contains_key(&node)
    }

    pub fn usual_speeds(&self) -> Speeds {
        self.usual.unwrap_or_default()
    }

    pub fn has_any_aside(&self) -> bool {
        !self.aside.is_empty()
    }

    pub fn away(&self) -> impl Iterator<Item = NodeId> {
        self.away.keys().copied()
    }

    pub fn is_out_of_touch(&self, node: NodeId, now: Time) -> bool {
        self.away.get(&node).is_some_and(|since| now - *since >= RECONNECTS_IN)
    }

    /// Each time for twice as long as it has been slow, so one that stays slow is tried ever more rarely.
    pub fn set_aside(
        &self,
        slow: &[NodeId],
        health: &Health,
        spec: &SpeculationSpec,
        (room, now): (&Room, Time),
    ) -> Vec<(NodeId, Milli, Span)> {
        let size =
            |node: NodeId| room.node(node).spec.capacity.cpu.as_f64() / room.ledger().capacity().cpu.as_f64();
        let work = |node: &NodeId| match room.node(*node).status.set_aside {
            Some(SetAside { cause: Misconduct::Slow(speed), .. }) => size(*node) * speed.as_f64(),
            _ => 0.0,
        };
        let mut cpus: f64 = self.aside.iter().copied().map(size).sum();
        let mut lost: f64 = self.aside.iter().map(work).sum();
        let mut slow =
            Vec::from_iter(slow.iter().map(|node| (*node, health.of(*node))).filter(|(node, verdict)| {
                verdict.chance >= BEYOND_DOUBT
                    && verdict.is_proven
                    && verdict.speed <= SET_ASIDE_UNDER
                    && verdict.witnesses >= FEWEST_WITNESSES
                    && self.needed.get(node).is_none_or(|until| *until <= now)
                    && spec.set_aside > Span::ZERO
            }));
        slow.sort_by(|a, b| a.1.speed.total_cmp(&b.1.speed));
        let sentences = slow.into_iter().filter_map(|(node, verdict)| {
            let span = (now - verdict.slow_since?).times(2.0).min(LONGEST_SET_ASIDE).max(spec.set_aside);
            let speed = f64::from(verdict.speed);
            match room.node(node).status.set_aside {
                Some(SetAside { until, .. }) if until - now >= span.times(0.5) => return None,
                Some(SetAside { cause: Misconduct::Slow(_), .. }) => {}
                _ if cpus + size(node) > MOST_CPUS || lost + size(node) * speed > MOST_WORK => return None,
                _ => (cpus, lost) = (cpus + size(node), lost + size(node) * speed),
            }
            Some((node, Milli((speed * 1000.0).round() as i64), span))
        });
        sentences.collect()
    }

    /// Those whose tasks are up to speed again, and those without which waiting work does not start.
    pub fn restore(
        &mut self,
        waiting: &Waiting,
        health: &Health,
        spec: &SpeculationSpec,
        (state, now): (&State, Time),
        oversight: &mut Oversight,
    ) {
        self.needed.retain(|_, until| *until > now);
        let is_cleared =
            |node: &NodeId| health.of(*node).is_sound() || spec.set_aside == Span::ZERO || !spec.enabled;
        let mut restored = BTreeSet::from_iter(self.aside.iter().copied().filter(is_cleared));
        let is_ready = |node: &Node| node.status.state() == NodeState::Ready;
        self.stuck_since = waiting.asks().next().and(self.stuck_since.or(Some(now)));
        let is_stuck = self.stuck_since.is_some_and(|since| now - since >= STANDSTILL);
        for ask in waiting.asks() {
            let able = || {
                self.aside.iter().copied().filter(|node| state.room().could_hold(ask.shape, *node).is_ok())
            };
            let job = state.job(ask.stage.job).expect("it waits");
            if able().next().is_some()
                && (is_stuck && state.room().within_limits(ask).is_ok()
                    || matches!(
                        obstacle(state, job, ask.stage.stage, is_ready),
                        Some(Obstacle::Nodes { .. })
                    ))
            {
                restored.extend(able());
                self.needed.extend(able().map(|node| (node, now + spec.set_aside)));
            }
        }
        oversight.restored.extend(restored);
    }
}
