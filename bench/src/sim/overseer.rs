//! The speculation scheduler in virtual time, or a baseline in its place. A pass takes no time.

use ohm_cellstate::{Bytes, Cell, Ending, Span, Time, Version};
use ohm_schedulers::speculation::Speculator;
use rand_chacha::ChaCha8Rng;

use super::gauges::Gauges;
use super::{Plan, Stream};
use crate::scenario::Signals;
use crate::speculation::baselines::Rival;

enum Mind {
    Own(Box<Speculator>),
    Baseline(Box<Rival>),
}

pub(super) struct Overseer {
    mind: Mind,
    signals: Signals,
    noise: ChaCha8Rng,
    interval: Span,
    last_pass: Time,
}

impl Overseer {
    pub fn new(plan: &Plan<'_>, seed: u64, cell: &Cell) -> Option<Self> {
        let spec = Some(plan.scenario.lineup.speculation()).filter(|spec| spec.enabled)?;
        let own = Speculator::new(spec.clone(), cell);
        let mind = match plan.scenario.baseline {
            Some(baseline) => {
                Mind::Baseline(Box::new(Rival::new(baseline, own.id(), Stream::Targets.of(seed))))
            }
            None => Mind::Own(Box::new(own)),
        };
        let (signals, noise) = (plan.scenario.signals, Stream::Signals.of(seed));
        Some(Self { mind, signals, noise, interval: spec.interval, last_pass: Time(-1) })
    }

    /// Passes fall on whole multiples of the interval, while there is anything to watch.
    #[inline]
    pub fn next_due(&self, gauges: &Gauges, now: Time) -> Time {
        if gauges.is_empty() && !matches!(&self.mind, Mind::Own(own) if own.has_nodes_aside()) {
            return Time::NEVER;
        }
        let earliest = now.0.max(self.last_pass.0 + 1);
        Time((earliest + self.interval.0 - 1) / self.interval.0 * self.interval.0)
    }

    pub fn version(&self) -> Option<Version> {
        if let Mind::Own(own) = &self.mind { own.state().map(|state| state.version()) } else { None }
    }

    pub fn note_end(&mut self, ending: &Ending, run_time: Span, bytes: Bytes) {
        if let Mind::Baseline(rival) = &mut self.mind {
            rival.note_end(ending, run_time, bytes);
        }
    }

    pub fn pass(&mut self, gauges: &Gauges, cell: &mut Cell) {
        self.last_pass = cell.now();
        let signals = gauges.signals(cell.now(), self.signals, &mut self.noise);
        match &mut self.mind {
            Mind::Own(own) => {
                own.catch_up(own.fetch(cell));
                signals.for_each(|signal| own.hear(&signal));
                let oversight = own.pass(cell.now());
                if !oversight.is_empty() {
                    cell.oversee(&oversight);
                }
            }
            Mind::Baseline(rival) => rival.pass(signals, cell),
        }
    }
}
