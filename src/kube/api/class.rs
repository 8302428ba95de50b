//! Which writes go first. The API server's time is what is scarce, and an event costs it as much as a binding.

use std::time::Duration;

#[derive(Clone, Copy, PartialEq, Eq, strum::EnumCount, strum::VariantArray, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Class {
    Binding,
    /// Bindings that have failed. Apart, so that those that always do cannot hold up the rest.
    Resend,
    Eviction,
    Status,
    Event,
}

impl Class {
    /// How long one gives way to bindings altogether.
    pub fn patience(self) -> Duration {
        match self {
            Self::Binding | Self::Resend | Self::Eviction => Duration::ZERO,
            Self::Status => Duration::from_secs(1),
            Self::Event => Duration::from_secs(30),
        }
    }

    /// How many may be in flight, each on a connection of its own, once the oldest has waited so long.
    pub fn width(self, waited: Duration, bindings_waiting: usize, bindings_running: usize) -> usize {
        match self {
            Self::Binding => 64,
            Self::Resend => 16,
            Self::Eviction => 8,
            _ if bindings_waiting + bindings_running > 0 && waited < self.patience() => 0,
            _ if bindings_waiting > 0 => 2,
            Self::Status | Self::Event => 16,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn events_and_conditions_give_way_to_bindings_but_do_not_starve() {
        for class in [Class::Status, Class::Event] {
            let loads = [(0, 0), (0, 1), (1000, 64)];
            let widths = |waited| loads.map(|(waiting, running)| class.width(waited, waiting, running));
            assert_eq!(widths(Duration::ZERO), [16, 0, 0]);
            assert_eq!(widths(class.patience()), [16, 16, 2]);
        }
    }
}
