//! How busy a node says that it is, and how much it offers because of that.

use serde::{Deserialize, Serialize};

use crate::Milli;

/// Of each report, this much goes into the smoothed load.
const SMOOTHING: f32 = 0.3;
/// A smaller change is not worth a place in the log.
const NOTICEABLE: f32 = 0.05;
const OVERLOADED: f32 = 0.9;
const RELAXED: f32 = 0.6;
const LEAST_OFFER: f32 = 0.25;

/// The parts in use of CPU, memory, disk and network. CPU counts what waits to run too, so it can be over 1.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Load(pub [f32; 4]);

impl Load {
    pub const WEIGHTS: [f32; 4] = [0.4, 0.3, 0.2, 0.1];

    #[inline]
    pub fn overall(self) -> f32 {
        self.0.into_iter().zip(Self::WEIGHTS).map(|(part, weight)| part * weight).sum()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Strain {
    pub load: Load,
    /// The part of its CPUs that schedulers which heed load may fill.
    pub offer: f32,
}

impl Default for Strain {
    fn default() -> Self {
        Self { load: Load::default(), offer: 1.0 }
    }
}

impl Strain {
    pub fn offered(&self, cpu: Milli) -> Milli {
        Milli((cpu.0 as f64 * f64::from(self.offer)).round() as i64)
    }
}

/// Follows one node's reports.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Watch(Strain);

impl Watch {
    /// Returns the node's strain if it has moved noticeably from what the cell shows.
    pub fn note(&mut self, report: Load, shown: Strain) -> Option<Strain> {
        let (Strain { load, offer }, report) = (&mut self.0, Load(report.0.map(sane)));
        load.0.iter_mut().zip(report.0).for_each(|(smooth, part)| *smooth += SMOOTHING * (part - *smooth));
        if report.overall() > OVERLOADED {
            *offer = (*offer * 0.75).max(LEAST_OFFER);
        } else if report.overall() < RELAXED {
            *offer = (*offer + 0.05).min(1.0);
        }
        let has_moved = load.0.iter().zip(shown.load.0).any(|(now, then)| (now - then).abs() >= NOTICEABLE);
        (has_moved || *offer != shown.offer).then_some(self.0)
    }
}

/// Enough for an overload by itself. More would only take longer to fade.
fn sane(part: f32) -> f32 {
    if part.is_nan() { 0.0 } else { part.clamp(0.0, 2.5) }
}
