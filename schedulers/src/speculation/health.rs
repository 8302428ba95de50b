//! How fast each node truly is, judged from all the tasks that run on it or have.
//!
//! One slow task may just be a long one. Several on one node, of different jobs, are not.

use ohm_cellstate::{NodeId, Span, Time};

/// The logarithms of the speeds that are told apart, as parts of what the node says it has.
const LEVELS: Levels = [0.0, -0.35, -0.7, -1.05, -1.4, -1.8, -2.3, -3.0];
/// Of a speed about the nearest level.
const LEVEL_VARIANCE: f32 = 0.02;
/// How much less likely each level is than the first before anything is known, in nats.
const UNLIKELY: f32 = 4.6;
/// The same for a node that was slow when last seen.
const UNLIKELY_AGAIN: f32 = 2.5;
/// Past tasks count for no more than this, so that a few running ones can overrule any number of them.
const MOST_REMEMBERED: f32 = 4.0;
const MEMORY_FADES_IN: f32 = 300.0;
/// Weak witnesses count for no more than this together, since they may all be wrong in one way.
const MOST_FROM_WEAK: f32 = 4.0;
/// So many tasks that have slowed down where their peers did not are proof of a slow node.
const SLOWDOWNS: u8 = 2;
/// Evidence that is so much against every other level leaves no doubt.
const DECISIVE: f32 = 9.0;
/// So much evidence for the first level, against all slow ones, shows a node to be sound.
const CLEARS: f32 = 1.5;
/// A node that is slow with this chance is taken to be.
pub(super) const CERTAIN: f32 = 0.9;

const SUSPECT: f32 = 0.25;
/// How long a sound node that turns slow is expected to stay so.
pub(super) const USUAL_SPELL: Span = Span::from_secs(300);

type Levels = [f32; 8];

/// What one task says of its node's speed.
#[derive(Clone, Copy, Debug)]
pub(super) struct Witness {
    pub log_speed: f32,
    /// The node is no faster, and may be slower.
    pub is_bound: bool,
    pub variance: f32,
    /// The most that it counts against any level.
    pub weight: f32,
    /// It has only an estimate or its own past to go by.
    pub is_weak: bool,
}

/// What a running task's speed says, and what its having slowed down does.
pub(super) type Clue = [Option<Witness>; 2];

impl Witness {
    /// The loss is a normal distribution's near the level, and flattens out at the weight (Geman and McClure's).
    #[inline]
    fn add_to(self, losses: &mut Levels) {
        let log_speed = self.log_speed.clamp(LEVELS[LEVELS.len() - 1], 0.3);
        let least = if self.is_bound { 0.0 } else { f32::NEG_INFINITY };
        let knee = 2.0 * self.weight * (self.variance + LEVEL_VARIANCE);
        for (loss, level) in losses.iter_mut().zip(LEVELS) {
            let miss = (level - log_speed).max(least).powi(2);
            *loss += self.weight * miss / (miss + knee);
        }
    }
}

/// What is made of a node.
#[derive(Clone, Copy, Debug)]
pub(super) struct Verdict {
    /// That it is slow.
    pub chance: f32,
    /// If it is.
    pub speed: f32,
    /// The time that a task is expected to take on it, as a multiple of what it should.
    pub slowness: f32,
    /// Since when it has been slow, unless it has since been shown to be sound.
    pub slow_since: Option<Time>,
    /// It has been shown to be sound at some time, so its slowness may pass.
    pub was_sound: bool,
    /// The tasks that have been heard since it was last shown to be sound, counting the running ones once.
    pub witnesses: u32,
    /// Since then a copy elsewhere has outrun a task of it, or its tasks have slowed down. Until that happens, it may
    /// just have been given the long tasks.
    pub is_proven: bool,
    heard: Time,
    /// What was heard then showed by itself that it is sound.
    is_vouched_for: bool,
}

impl Verdict {
    const UNKNOWN: Self = Self {
        chance: 0.05,
        speed: 0.3,
        slowness: 1.2,
        slow_since: None,
        was_sound: false,
        witnesses: 0,
        is_proven: false,
        heard: Time(0),
        is_vouched_for: false,
    };

    pub fn is_sound(&self) -> bool {
        self.was_sound && self.slow_since.is_none()
    }

    #[inline]
    pub fn is_sound_now(&self, now: Time) -> bool {
        self.is_vouched_for && self.heard == now
    }

    /// In seconds. What has lasted long may last half as long again. It errs high, since a late job costs more than a backup.
    pub fn stays_slow_for(&self, now: Time) -> f32 {
        let lasted = self.slow_since.map_or(Span::ZERO, |since| now - since);
        if self.was_sound {
            lasted.times(0.5).max(USUAL_SPELL.times(2.0)).as_secs_f64() as f32
        } else {
            f32::INFINITY
        }
    }

    /// Whether backups keep off it: it may well have been slow when last seen, and that is not long ago.
    pub fn is_shunned(&self, now: Time) -> bool {
        let lasted = self.slow_since.map_or(Span::ZERO, |since| self.heard - since);
        self.chance > SUSPECT && now - self.heard < lasted.max(USUAL_SPELL)
    }
}

impl Default for Verdict {
    fn default() -> Self {
        Self::UNKNOWN
    }
}

#[derive(Clone, Debug, Default)]
struct Record {
    verdict: Verdict,
    /// The losses of the tasks that had ended when it was last judged, of those that have ended since, and of the running ones.
    past: Levels,
    parting: Levels,
    present: Levels,
    /// Those of the weak witnesses among the running ones.
    weak: Levels,
    past_witnesses: u32,
    present_witnesses: u32,
    slowdowns: u8,
    is_newly_proven: bool,
    is_heard: bool,
}

#[derive(Debug, Default)]
pub(super) struct Health {
    records: Vec<Record>,
    /// In this pass.
    heard: Vec<NodeId>,
    /// When a sound node last turned slow.
    last_onset: Option<Time>,
}

impl Health {
    #[inline]
    pub fn of(&self, node: NodeId) -> &Verdict {
        self.records.get(node.index()).map_or(&Verdict::UNKNOWN, |record| &record.verdict)
    }

    /// Its id may be given to another.
    pub fn forget(&mut self, node: NodeId) {
        self.records.get_mut(node.index()).into_iter().for_each(|record| *record = Record::default());
    }

    #[inline]
    fn record(&mut self, node: NodeId) -> &mut Record {
        if node.index() >= self.records.len() {
            self.records.resize(node.index() + 1, Record::default());
        }
        let record = &mut self.records[node.index()];
        if !std::mem::replace(&mut record.is_heard, true) {
            self.heard.push(node);
        }
        record
    }

    /// It counts in this pass only.
    #[inline]
    pub fn hear_running(&mut self, node: NodeId, clue: Clue) {
        if clue.iter().any(Option::is_some) {
            let record = self.record(node);
            record.present_witnesses += 1;
            record.slowdowns =
                record.slowdowns.saturating_add(clue[1].is_some_and(|own| !own.is_weak).into());
            for witness in clue.into_iter().flatten() {
                witness.add_to(if witness.is_weak { &mut record.weak } else { &mut record.present });
            }
        }
    }

    pub fn hear_ended(&mut self, node: NodeId, witness: Witness) {
        let record = self.record(node);
        record.past_witnesses = record.past_witnesses.saturating_add(1);
        witness.add_to(&mut record.parting);
    }

    /// A copy on another node has been much faster than a task on this one.
    pub fn hear_outrun(&mut self, node: NodeId) {
        let record = self.record(node);
        record.is_newly_proven |= !std::mem::replace(&mut record.verdict.is_proven, true);
    }

    /// A copy on another node has been no faster than a task that lags on this one.
    pub fn hear_matched(&mut self, node: NodeId) {
        self.record(node).past = Levels::default();
    }

    /// Judges the nodes that have been heard of since the last call, and returns those that are slow.
    pub fn judge(&mut self, now: Time, slow_speed: f32) -> Vec<NodeId> {
        let first_slow =
            LEVELS.iter().position(|level| level.exp() <= slow_speed).unwrap_or(LEVELS.len() - 1);
        let mut nodes = std::mem::take(&mut self.heard);
        nodes.retain(|node| self.records[node.index()].judge(now, first_slow));
        let has_turned = |node: &NodeId| self.of(*node).was_sound && self.of(*node).slow_since == Some(now);
        if nodes.iter().any(has_turned) {
            self.last_onset = Some(now);
        }
        nodes
    }

    /// Whether some sound node has lately turned slow.
    pub fn is_fickle(&self, now: Time) -> bool {
        self.last_onset.is_some_and(|onset| now - onset < USUAL_SPELL)
    }
}

fn least(losses: &[f32]) -> f32 {
    losses.iter().copied().fold(f32::INFINITY, f32::min)
}

impl Record {
    fn judge(&mut self, now: Time, first_slow: usize) -> bool {
        // The win that proves it also ends its witnesses, so the verdict stands for one more pass.
        if std::mem::take(&mut self.is_newly_proven) && self.verdict.chance >= CERTAIN {
            let Self { verdict, past, parting, past_witnesses, .. } = *self;
            *self = Self { verdict, past, parting, past_witnesses, ..Self::default() };
            return true;
        }
        let kept =
            1.0 / (1.0 + (now - self.verdict.heard).max(Span::ZERO).as_secs_f64() as f32 / MEMORY_FADES_IN);
        let [parting, strong, weak] =
            [&mut self.parting, &mut self.present, &mut self.weak].map(std::mem::take);
        // Only what they say against the node is capped.
        let most = if self.verdict.is_proven { f32::INFINITY } else { MOST_FROM_WEAK };
        let scale = most / (weak[0] - least(&weak)).max(f32::MIN_POSITIVE);
        let present: Levels = std::array::from_fn(|at| strong[at] + weak[at] * scale.min(1.0));
        let past: Levels = std::array::from_fn(|at| self.past[at] * kept + parting[at]);
        let floor = least(&past);
        self.past = past.map(|loss| (loss - floor).min(MOST_REMEMBERED));
        (self.verdict.heard, self.is_heard) = (now, false);

        let mut losses: Levels = std::array::from_fn(|at| self.past[at] + present[at]);
        let verdict = &mut self.verdict;
        let clears = |losses: &Levels| least(&losses[first_slow..]) - least(&losses[..first_slow]) >= CLEARS;
        verdict.is_vouched_for =
            clears(&losses) && clears(&std::array::from_fn(|at| parting[at] + present[at]));
        verdict.is_proven |= std::mem::take(&mut self.slowdowns) >= SLOWDOWNS;
        if clears(&losses) {
            (verdict.slow_since, verdict.was_sound, verdict.is_proven) = (None, true, false);
            self.past_witnesses = 0;
        }
        verdict.witnesses = self.past_witnesses.saturating_add(std::mem::take(&mut self.present_witnesses));
        losses[0] -= if verdict.slow_since.is_some() { UNLIKELY_AGAIN } else { UNLIKELY };
        if least(&losses[1..]) - losses[0] >= DECISIVE {
            (verdict.chance, verdict.slowness) = (0.0, 1.0);
            return false;
        }
        let floor = least(&losses);
        let odds = losses.map(|loss| (floor - loss).exp());
        let (all, slow) = (odds.iter().sum::<f32>(), odds[first_slow..].iter().sum::<f32>());
        let weighted = || odds.iter().zip(LEVELS);
        verdict.chance = slow / all;
        verdict.slowness = weighted().map(|(odds, level)| odds * (-level).exp()).sum::<f32>() / all;
        if slow > 0.0 {
            verdict.speed =
                (weighted().skip(first_slow).map(|(odds, level)| odds * level).sum::<f32>() / slow).exp();
        }
        let is_slow = verdict.chance >= CERTAIN;
        verdict.slow_since = verdict.slow_since.or(is_slow.then_some(now));
        is_slow
    }
}
