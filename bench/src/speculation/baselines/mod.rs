//! Other systems' ways of launching backups, for the simulator to run in place of ohm's.
//!
//! They share the usual terms: one backup for a task, in room that is free, on another host, kept until one attempt wins.

mod rules;
mod stage;

use std::collections::BTreeMap;

use ohm_cellstate::{
    AttemptId, Bytes, Cell, Claim, Ending, NodeId, Outcome, Oversight, Pick, Proposal, Signal, Span, StageId,
    State, ThreadId, Transaction, nodes_in,
};
use rand::seq::IndexedRandom;
use rand_chacha::ChaCha8Rng;
use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};

use self::stage::{Stage, Task, against};

/// LATE's cap on backups, as a part of the cell.
const MOST_BACKUPS: f64 = 0.1;
/// LATE keeps backups off this part of the nodes, the slowest. MCP and FlexSlot's detector get the same.
const SLOW_NODES: f64 = 0.25;
/// The weight of the latest value in MCP's moving averages.
const EWMA: f64 = 0.2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display, strum::VariantArray)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Baseline {
    Hadoop1,
    Hadoop2,
    Spark3,
    Spark4,
    Late,
    Mcp,
    FlexSlot,
}

impl Baseline {
    fn ranks_nodes(self) -> bool {
        matches!(self, Self::Late | Self::Mcp | Self::FlexSlot)
    }
}

/// What it keeps of an attempt from pass to pass.
#[derive(Clone, Copy)]
struct Reading {
    signal: Signal,
    /// Bytes a second, as a moving average.
    recent: f64,
    has_had_backup: bool,
}

pub struct Rival {
    baseline: Baseline,
    id: ThreadId,
    rng: ChaCha8Rng,
    /// By the attempt's slot.
    readings: Vec<Option<Reading>>,
    stages: BTreeMap<StageId, Stage>,
    /// A moving average of how fast the tasks that have ended on a node were, against their siblings.
    scores: FxHashMap<NodeId, f64>,
}

impl Rival {
    pub fn new(baseline: Baseline, id: ThreadId, rng: ChaCha8Rng) -> Self {
        Self {
            baseline,
            id,
            rng,
            readings: Vec::new(),
            stages: BTreeMap::new(),
            scores: FxHashMap::default(),
        }
    }

    pub fn note_end(&mut self, ending: &Ending, run_time: Span, bytes: Bytes) {
        let reading = self.readings.get_mut(ending.attempt.slot()).and_then(Option::take);
        let stage = self.stages.entry(ending.task.stage_id()).or_default();
        let seconds = run_time.max(Span(1)).as_secs_f64();
        let ended = match ending.outcome {
            Outcome::Succeeded => Some(stage.finish(seconds, bytes.0 as f64)),
            _ => reading.map(|reading| Task::of(&reading, false).speeds()),
        };
        if let Some(score) = ended.and_then(|speeds| stage.against_usual(speeds)) {
            let known = self.scores.entry(ending.charge.node).or_insert(1.0);
            *known += EWMA * (score - *known);
        }
    }

    pub fn pass(&mut self, signals: impl Iterator<Item = Signal>, cell: &mut Cell) {
        let (state, mut backups) = (cell.state(), 0);
        self.stages.retain(|id, _| state.job(id.job).is_some());
        self.stages.values_mut().for_each(Stage::begin_pass);
        let mut running = FxHashMap::<StageId, Vec<Task>>::default();
        for signal in signals {
            let attempt = state.attempt(signal.attempt).expect("only live attempts give signals");
            let reading = self.hear(signal, attempt.is_backup);
            let has_twin = reading.has_had_backup && state.twin(attempt.id).is_some();
            if attempt.is_backup && has_twin {
                backups += state.room().shape(attempt.charge.shape).demand.cpu.0;
            } else if attempt.stop.is_none() {
                running.entry(attempt.task.stage_id()).or_default().push(Task::of(&reading, has_twin));
            }
        }
        running.into_iter().for_each(|(id, tasks)| self.stages.entry(id).or_default().running = tasks);

        let mut wanted = Vec::new();
        let load = std::cell::LazyCell::new(|| load(state));
        for (id, stage) in self.stages.iter_mut().filter(|(_, stage)| !stage.running.is_empty()) {
            let counts = state.stage(*id).expect("its job is unfinished");
            (stage.count, stage.waiting) = (counts.spec.count as usize, counts.waiting.len() as usize);
            let chosen = rules::choose(self.baseline, stage, cell.now(), || *load);
            wanted.extend(chosen.into_iter().map(|(attempt, urgency)| (*id, attempt, urgency)));
        }
        wanted.sort_by(|a, b| b.2.total_cmp(&a.2));
        let most = match self.baseline {
            Baseline::Late => (state.room().ledger().capacity().cpu.0 as f64 * MOST_BACKUPS) as i64,
            _ => i64::MAX,
        };
        let slow_nodes = std::cell::OnceCell::new();
        let mut nodes_for = FxHashMap::default();
        for (stage, original, _) in wanted {
            let state = cell.state();
            let ask = state.job(stage.job).expect("it is unfinished").ask(stage.stage, cell.now());
            if backups >= most {
                break;
            }
            let slow_nodes = slow_nodes.get_or_init(|| self.slow_nodes(state));
            let (room, demand) = (state.room(), &state.room().shape(ask.shape).demand);
            let nodes: &mut Vec<_> = nodes_for.entry(ask.shape).or_insert_with(|| {
                let roomy = (0..room.blocks()).flat_map(|block| nodes_in(block, room.fitting(demand, block)));
                roomy.filter(|node| !slow_nodes.contains(node)).collect()
            });
            let host = &room.node(state.attempt(original).expect("it is live").charge.node).spec.host;
            let suits =
                |node: &&NodeId| room.admit(&ask, **node).is_some() && room.node(**node).spec.host != *host;
            let Some(&node) = nodes.choose(&mut self.rng).filter(suits).or_else(|| nodes.iter().find(suits))
            else {
                nodes.retain(|node| room.admit(&ask, *node).is_some());
                continue;
            };
            let cpu = demand.cpu.0;
            if self.launch(stage, original, node, cell) {
                backups += cpu;
            }
        }
    }

    fn hear(&mut self, signal: Signal, is_backup: bool) -> Reading {
        let slot = signal.attempt.slot();
        self.readings.resize(self.readings.len().max(slot + 1), None);
        let since =
            |io: Bytes, run_time| (signal.io.0 - io.0) as f64 / (signal.run_time - run_time).as_secs_f64();
        let reading = match self.readings[slot] {
            Some(last) => Reading {
                signal,
                recent: last.recent + EWMA * (since(last.signal.io, last.signal.run_time) - last.recent),
                ..last
            },
            None => Reading { signal, recent: since(Bytes(0), Span::ZERO), has_had_backup: is_backup },
        };
        *self.readings[slot].insert(reading)
    }

    /// By the tasks that have ended on each, and those that run there.
    fn slow_nodes(&self, state: &State) -> FxHashSet<NodeId> {
        if !self.baseline.ranks_nodes() {
            return FxHashSet::default();
        }
        let mut tallies = vec![(0.0, 0.0); state.room().node_slots()];
        self.scores.iter().for_each(|(node, score)| tallies[node.index()] = (*score, 1.0));
        for stage in self.stages.values().filter(|stage| stage.running.len() + stage.finished.len() > 1) {
            let [usual, _] = stage.spread();
            for task in &stage.running {
                let node = state.attempt(task.attempt).expect("it is live").charge.node;
                if let Some(score) = against(usual, task.speeds()) {
                    let (sum, count) = tallies[node.index()];
                    tallies[node.index()] = (sum + score, count + 1.0);
                }
            }
        }
        let score = |node: NodeId| match tallies[node.index()] {
            (_, 0.0) => 1.0,
            (sum, count) => sum / count,
        };
        let nodes = || state.room().nodes().map(|(node, _)| node);
        let mut scores = Vec::from_iter(nodes().map(score));
        let rank = (scores.len() as f64 * SLOW_NODES) as usize;
        let least = *scores.select_nth_unstable_by(rank, f64::total_cmp).1;
        nodes().filter(|node| score(*node) < least).collect()
    }

    fn launch(&mut self, stage: StageId, original: AttemptId, node: NodeId, cell: &mut Cell) -> bool {
        let claims = [Claim { stage: stage.stage, task: Pick::BackupOf(original), node }].into();
        let transactions = vec![Transaction { job: stage.job, claims, ..Transaction::default() }];
        let proposal =
            Proposal { by: self.id, seen: cell.state().version(), transactions, ..Proposal::default() };
        let has_started =
            cell.oversee(&Oversight { proposal, ..Oversight::default() }).verdicts[0].placed > 0;
        if has_started {
            self.readings[original.slot()].iter_mut().for_each(|reading| reading.has_had_backup = true);
            self.stages.entry(stage).or_default().last_launch = Some(cell.now());
        }
        has_started
    }
}

/// MCP's γ: waiting tasks for each free CPU.
fn load(state: &State) -> f64 {
    let ready = |job: &ohm_cellstate::Job| {
        job.stage_ids().map(|id| f64::from(job.ready_tasks(id.stage))).sum::<f64>()
    };
    let ledger = state.room().ledger();
    let free = ledger.capacity().cpu.as_f64() - ledger.used(ohm_cellstate::QueueId::ROOT).cpu.as_f64();
    if state.has_ready_tasks() { state.jobs().map(ready).sum::<f64>() / free.max(1.0) } else { 0.0 }
}
