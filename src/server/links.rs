//! Which agent serves each node, and when a node that is out of touch may be given up.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use ohm_cellstate::{Attempt, AttemptId, Cell, Exit, Load, Name, NodeId, NodeSpec, Span, State, Terms, Time};
use parking_lot::Mutex;
use rustc_hash::{FxHashMap, FxHashSet};
use tokio::sync::{mpsc, oneshot};

use super::orders;
use super::recorder::{Durable, Editor};
use super::rendezvous::Rendezvous;
use crate::protocol::{Ended, Hello, LogRead, LogReply, Order, SIMULATED_IDENTITY, Sample, ToAgent, Users};

pub enum Outgoing {
    Items(Vec<ToAgent>),
    ReadLogs(Vec<LogRead>, oneshot::Sender<LogReply>),
    /// The same agent has come again on a new connection.
    Replaced,
}

/// One agent's connection.
pub struct Link {
    /// A later connection has a higher one.
    pub id: u64,
    outbox: mpsc::UnboundedSender<Outgoing>,
    pub telemetry: Mutex<Telemetry>,
}

/// The latest that an agent has said of itself. It is not stored.
#[derive(Default)]
pub struct Telemetry {
    pub load: Option<f64>,
    pub samples: FxHashMap<AttemptId, Sample>,
}

impl Link {
    pub fn new() -> (Arc<Self>, mpsc::UnboundedReceiver<Outgoing>) {
        static OPENED: AtomicU64 = AtomicU64::new(0);
        let (id, (outbox, receiver)) = (OPENED.fetch_add(1, Ordering::Relaxed), mpsc::unbounded_channel());
        (Arc::new(Self { id, outbox, telemetry: Mutex::default() }), receiver)
    }

    pub fn send(&self, items: impl IntoIterator<Item = ToAgent>) {
        _ = self.outbox.send(Outgoing::Items(Vec::from_iter(items)));
    }

    /// `None` if the link is lost first.
    pub async fn read_logs(&self, reads: Vec<LogRead>) -> Option<LogReply> {
        let (sender, receiver) = oneshot::channel();
        self.outbox.send(Outgoing::ReadLogs(reads, sender)).ok()?;
        receiver.await.ok()
    }
}

struct Tie {
    link: Arc<Link>,
    /// See [`Hello::process`].
    process: u64,
    /// It has been told what it missed, so orders may flow.
    is_level: bool,
}

pub struct Links {
    terms: Terms,
    ties: FxHashMap<NodeId, Tie>,
    /// By link; some may since have been removed or tied to another.
    nodes_of: FxHashMap<u64, Vec<NodeId>>,
    by_name: FxHashMap<Name, NodeId>,
    /// The link that each node last joined on, even if that has ended.
    latest: FxHashMap<NodeId, u64>,
    deadlines: BTreeSet<(Time, NodeId)>,
    deadline_of: FxHashMap<NodeId, Time>,
    /// Most nodes have the same accounts, and share one list of them.
    account_lists: FxHashSet<Users>,
    /// Until then a lease from before this start, perhaps a longer one, may still be running.
    old_leases_end: Option<Time>,
}

impl Links {
    pub fn new(state: &State, terms: Terms, old_leases_end: Time) -> Self {
        let (ties, nodes_of, by_name, deadlines, deadline_of) = Default::default();
        let mut links = Self {
            terms,
            ties,
            nodes_of,
            by_name,
            latest: FxHashMap::default(),
            deadlines,
            deadline_of,
            account_lists: FxHashSet::default(),
            old_leases_end: Some(old_leases_end),
        };
        for (id, node) in state.room().nodes().filter(|(_, node)| node.status.is_member()) {
            links.by_name.insert(node.spec.name.clone(), id);
            links.set_deadline(id, Some(old_leases_end));
        }
        links
    }

    pub fn of(&self, node: NodeId) -> Option<&Link> {
        self.ties.get(&node).filter(|tie| tie.is_level).map(|tie| &*tie.link)
    }

    pub fn node_id(&self, name: &str) -> Option<NodeId> {
        self.by_name.get(name).copied()
    }

    pub fn named(&self, node: &str) -> Option<Arc<Link>> {
        self.ties.get(&self.node_id(node)?).map(|tie| tie.link.clone())
    }

    pub fn next_deadline(&self) -> Time {
        self.deadlines.first().map_or(Time::NEVER, |(deadline, _)| *deadline)
    }

    pub fn take_lost(&mut self, now: Time) -> Vec<NodeId> {
        let due: Vec<_> = self
            .deadlines
            .iter()
            .take_while(|(deadline, _)| *deadline <= now)
            .map(|(_, node)| *node)
            .collect();
        due.iter().for_each(|node| self.set_deadline(*node, None));
        due
    }

    /// Once, when the leases of earlier servers have all run out: the patience that a later server then needs.
    pub fn take_settled_patience(&mut self, now: Time) -> Option<Span> {
        self.old_leases_end.take_if(|end| *end <= now).map(|_| self.terms.surely_stopped_after())
    }

    /// Forgets a node that has been removed, and returns its link if that has no other node.
    pub fn remove(&mut self, node: NodeId, name: &str) -> Option<Arc<Link>> {
        self.set_deadline(node, None);
        self.by_name.remove(name);
        self.latest.remove(&node);
        let link = self.ties.remove(&node)?.link;
        self.nodes_of[&link.id].iter().all(|other| !self.serves(&link, *other)).then_some(link)
    }

    fn set_deadline(&mut self, node: NodeId, deadline: Option<Time>) {
        if let Some(old) = self.deadline_of.remove(&node) {
            self.deadlines.remove(&(old, node));
        }
        self.deadline_of.extend(deadline.map(|deadline| (node, deadline)));
        self.deadlines.extend(deadline.map(|deadline| (deadline, node)));
    }

    fn with_accounts(&mut self, spec: NodeSpec, accounts: &Users) -> NodeSpec {
        if spec.identity == SIMULATED_IDENTITY {
            return spec;
        }
        if !self.account_lists.contains(accounts) {
            self.account_lists.retain(|list| Arc::strong_count(list) > 1);
            self.account_lists.insert(accounts.clone());
        }
        NodeSpec { accounts: self.account_lists.get(accounts).cloned(), ..spec }
    }

    fn serves(&self, link: &Link, node: NodeId) -> bool {
        self.ties.get(&node).is_some_and(|tie| tie.link.id == link.id)
    }

    /// The node that an agent's reports of its machine are about, while the link still serves it.
    fn own_node(&self, link: &Link) -> Option<NodeId> {
        self.nodes_of.get(&link.id)?.first().copied().filter(|node| self.serves(link, *node))
    }

    /// An agent speaks only for attempts on its own nodes.
    pub fn speaks_for(&self, link: &Link, cell: &Cell, attempt: AttemptId) -> bool {
        cell.state().attempt(attempt).is_some_and(|attempt| self.serves(link, attempt.charge.node))
    }

    /// Whether an agent may have this name.
    fn check_name(&self, cell: &Cell, spec: &NodeSpec, link: &Link, process: u64) -> Result<(), ToAgent> {
        let Ok(id) = cell.node_id(&spec.name) else { return Ok(()) };
        let (name, is_same) = (&spec.name, cell.state().room().node(id).spec.identity == spec.identity);
        if self.ties.get(&id).is_some_and(|tie| tie.process != process) {
            // After a crash of its machine, a node's old link stays until it has been silent for a while.
            let is_final = !is_same || spec.identity == SIMULATED_IDENTITY;
            return Err(ToAgent::Refused {
                cause: format!("node {name:?} is live under another agent; use another --name"),
                is_final,
            });
        }
        // A hello that was held up lists what the node had then, and would end attempts that have started since.
        if self.latest.get(&id).is_some_and(|latest| *latest > link.id) {
            let cause = format!("node {name:?} has since joined on a later connection");
            return Err(ToAgent::Refused { cause, is_final: false });
        }
        if !is_same && cell.state().attempts_on(id).len() > 0 {
            let cause = format!(
                "node {name:?} may still run tasks under an agent with other state; if that one is gone, `ohm node remove {name}`"
            );
            return Err(ToAgent::Refused { cause, is_final: false });
        }
        Ok(())
    }
}

/// What is left to do for a hello once the nodes' return is on disk.
pub struct Joined {
    nodes: Vec<NodeId>,
    live: FxHashSet<AttemptId>,
    ended: Vec<AttemptId>,
}

pub fn join(editor: &mut Editor<'_>, link: &Arc<Link>, hello: Hello) -> Result<Joined, ToAgent> {
    let Hello { process, nodes: specs, accounts, inventory } = hello;
    let live = FxHashSet::from_iter(inventory.live);
    let ended = inventory.ended.iter().map(|ended| ended.attempt).collect();
    let (nodes, refusal) = editor.cell_and_links(|cell, links| {
        if let Err(refusal) = specs.iter().try_for_each(|spec| links.check_name(cell, spec, link, process)) {
            return (Vec::new(), Some(refusal));
        }
        let mut nodes = Vec::new();
        for spec in specs {
            let name = spec.name.clone();
            let node = match cell.join(links.with_accounts(spec, &accounts)) {
                Ok(node) => node,
                Err(rejected) => {
                    return (nodes, Some(ToAgent::Refused { cause: rejected.to_string(), is_final: true }));
                }
            };
            links.set_deadline(node, None);
            links.by_name.insert(name, node);
            links.latest.insert(node, link.id);
            links.nodes_of.entry(link.id).or_default().push(node);
            let replaced = links.ties.insert(node, Tie { link: link.clone(), process, is_level: false });
            if let Some(old) = replaced.filter(|old| old.link.id != link.id) {
                _ = old.link.outbox.send(Outgoing::Replaced);
            }
            nodes.push(node);
        }
        apply_results(cell, links, link, inventory.ended);
        // The agent never got these, and there is no longer any reason to send them.
        let is_moot =
            |attempt: &&Attempt| !live.contains(&attempt.id) && (attempt.is_queued || attempt.stop.is_some());
        let moot = nodes.iter().flat_map(|node| cell.state().attempts_on(*node)).filter(is_moot);
        for id in Vec::from_iter(moot.map(|attempt| attempt.id)) {
            cell.end(id, Exit::Returned.into());
        }
        (nodes, None)
    });
    refusal.map_or(Ok(Joined { nodes, live, ended }), Err)
}

/// Tells an agent what it missed: which results are safe, what to start, and what to stop.
pub fn welcome(durable: &mut Durable<'_>, link: &Link, joined: Joined) {
    let Joined { mut nodes, live, ended } = joined;
    let state = durable.state;
    nodes.retain(|node| durable.links.serves(link, *node));
    // The cell has given up on the ones that it does not know, and may have started them elsewhere.
    let stops =
        live.iter().filter_map(|id| state.attempt(*id).map_or(Some(Order::Stop(*id)), orders::stop_order));
    link.send(stops.chain([Order::Forget(ended)]).map(ToAgent::Order).chain([ToAgent::Welcome]));
    let missed: Vec<_> = nodes
        .iter()
        .flat_map(|node| state.attempts_on(*node))
        .filter(|attempt| !live.contains(&attempt.id))
        .collect();
    let late_stops: Vec<_> =
        missed.iter().filter_map(|attempt| orders::stop_order(attempt)).map(ToAgent::Order).collect();
    orders::launch(state, link, missed, &mut Rendezvous::default());
    link.send(late_stops);
    for node in nodes {
        durable.links.ties.entry(node).and_modify(|tie| tie.is_level = true);
    }
}

pub fn apply_results(cell: &mut Cell, links: &Links, link: &Link, results: Vec<Ended>) {
    let end = |cell: &mut Cell, Ended { attempt, report, successor }| {
        if links.speaks_for(link, cell, attempt) {
            cell.hand_over(attempt, report, successor);
        }
    };
    cell.end_each(results, |ended| ended.attempt, end);
}

/// A simulated node is not the machine that its agent runs on.
pub fn report_load(editor: &mut Editor<'_>, link: &Link, load: Load) {
    editor.cell_and_links(|cell, links| {
        if let Some(node) = links.own_node(link)
            && cell.state().room().node(node).spec.identity != SIMULATED_IDENTITY
        {
            cell.report_load(node, load);
        }
    });
}

pub fn set_accounts(editor: &mut Editor<'_>, link: &Link, accounts: Users) {
    editor.cell_and_links(|cell, links| {
        if let Some(node) = links.own_node(link) {
            let old = cell.state().room().node(node).spec.clone();
            let new = links.with_accounts(NodeSpec::clone(&old), &accounts);
            if new != *old {
                _ = cell
                    .join(new)
                    .inspect_err(|error| tracing::warn!("node {} keeps its accounts: {error}", old.name));
            }
        }
    });
}

/// The connection has ended. Its nodes' tasks may run on until the lease from `last_contact` has surely lapsed.
pub fn leave(editor: &mut Editor<'_>, link: &Link, last_contact: Time) {
    editor.cell_and_links(|cell, links| {
        let deadline =
            (last_contact + links.terms.surely_stopped_after()).max(links.old_leases_end.unwrap_or_default());
        let mut nodes = links.nodes_of.remove(&link.id).unwrap_or_default();
        nodes.retain(|node| links.serves(link, *node));
        for node in nodes {
            links.ties.remove(&node);
            cell.disconnect(node);
            links.set_deadline(node, Some(deadline));
        }
    });
}
