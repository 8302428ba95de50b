//! What a stage's tasks lean on, as learnt from what they have used.

use serde::{Deserialize, Serialize};

use crate::{Bytes, Milli, Profile, Span, Speeds, Stage, Usage};

/// What a standard node moves in a second, on its disk and over its network.
const BYTES_PER_S: [f64; 2] = [200e6, 100e6];
/// A shorter run is mostly the start of its program.
const SHORTEST_RUN: Span = Span::from_millis(100);
/// A task that keeps nothing busy for this part of its run has no use for better hardware.
const LEAST_BUSY: f64 = 0.1;

impl Usage {
    /// What a task of so many CPUs uses on a node, if it keeps a standard one's CPUs, disk and network busy for so long.
    pub fn of_work(seconds: [f64; 3], cpus: Milli, speeds: Speeds) -> Self {
        let [disk, network] = [0, 1].map(|at| Bytes((seconds[at + 1] * BYTES_PER_S[at]) as i64));
        let cpu_time = Span::from_secs_f64(seconds[0] * cpus.as_f64() / speeds.cpu.as_f64());
        Self { cpu_time, disk, network, ..Self::default() }
    }

    /// The resource that would be busy for the longest on a standard node.
    pub fn profile(&self, cpus: Milli, speeds: Speeds) -> Option<Profile> {
        let run_time = (self.run_time >= SHORTEST_RUN).then(|| self.run_time.as_secs_f64())?;
        // A task may use more CPUs than it asked for.
        let computing = (self.cpu_time.as_secs_f64() / cpus.max(Milli(1)).as_f64()).min(run_time);
        let busy = [
            computing * speeds.cpu.as_f64(),
            self.disk.0 as f64 / BYTES_PER_S[0],
            self.network.0 as f64 / BYTES_PER_S[1],
        ];
        let heaviest =
            Profile::ALL.into_iter().max_by(|a, b| busy[*a as usize].total_cmp(&busy[*b as usize]));
        heaviest.filter(|heaviest| busy[*heaviest as usize] >= LEAST_BUSY * run_time)
    }
}

/// The profile of most of a stage's latest tasks, if most have the same: each task that agrees adds to the lead, and
/// each other takes from it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Leaning {
    profile: Option<Profile>,
    lead: u8,
}

impl Leaning {
    const GREATEST_LEAD: u8 = 3;

    /// For a new run, in which the first task that shows otherwise overrules it.
    pub fn without_lead(self) -> Self {
        Self { lead: 0, ..self }
    }

    pub fn after(self, shown: Profile) -> Self {
        match self.lead {
            lead if self.profile == Some(shown) => Self { lead: Self::GREATEST_LEAD.min(lead + 1), ..self },
            0 => Self { profile: Some(shown), lead: 1 },
            lead => Self { lead: lead - 1, ..self },
        }
    }
}

impl Stage {
    /// As stated, or else as learnt.
    #[inline]
    pub fn profile(&self) -> Option<Profile> {
        self.spec.rules.profile.or(self.leaning.profile)
    }
}
