//! The `[kubernetes]` table of the configuration.

use ohm_cellstate::limits::MAX_NAME_BYTES;
use ohm_cellstate::{Invalid, Name, Span, require};
use serde::Deserialize;

use super::api::LeaseSettings;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Settings {
    /// The `spec.schedulerName` of the pods that it places.
    pub scheduler_name: Name,
    pub events: bool,
    /// A pod's label may name a queue that has no `submit` list.
    pub open_queues: bool,
    /// Other schedulers' pods count in their namespace's queue, and so can be evicted.
    pub evict_others: bool,
    /// Volcano's pending groups are moved to `Inqueue`, which its job controller waits for.
    pub enqueue_groups: bool,
    /// How long a gang may be partly bound, unless its group says.
    pub gang_timeout: Span,
    pub lease: Lease,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            scheduler_name: "ohm".into(),
            events: true,
            open_queues: false,
            evict_others: false,
            enqueue_groups: true,
            gang_timeout: Span::from_secs(60),
            lease: Lease::default(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Lease {
    pub enabled: bool,
    namespace: Option<Name>,
    name: Option<Name>,
    duration: Span,
    renew_deadline: Span,
    retry: Span,
}

impl Default for Lease {
    fn default() -> Self {
        let [duration, renew_deadline, retry] = [15, 10, 2].map(Span::from_secs);
        Self { enabled: true, namespace: None, name: None, duration, renew_deadline, retry }
    }
}

impl Settings {
    pub fn validate(&self) -> Result<(), Invalid> {
        let Lease { namespace, name, duration, renew_deadline, retry, .. } = &self.lease;
        check_name("scheduler_name", &self.scheduler_name)?;
        name.iter().try_for_each(|name| check_name("lease.name", name))?;
        namespace.iter().try_for_each(|name| check_name("lease.namespace", name))?;
        require!(
            **self.lease_name() != *"kube-scheduler",
            "lease.name",
            "that is the lease of the cluster's own scheduler"
        );
        require!(self.gang_timeout > Span::ZERO, "gang_timeout", "must be more than 0");
        require!(*retry > Span::ZERO, "lease.retry", "must be more than 0");
        require!(renew_deadline > retry, "lease.renew_deadline", "must be longer than `retry` ({retry})");
        require!(
            duration > renew_deadline,
            "lease.duration",
            "must be longer than `renew_deadline` ({renew_deadline})"
        );
        require!(duration.0 % Span::from_secs(1).0 == 0, "lease.duration", "must be whole seconds");
        Ok(())
    }

    fn lease_name(&self) -> &Name {
        self.lease.name.as_ref().unwrap_or(&self.scheduler_name)
    }

    /// The default namespace is fixed, since two replicas whose kubeconfigs differ must still meet at one lease.
    pub fn election(&self) -> LeaseSettings {
        let Lease { namespace, duration, renew_deadline, retry, .. } = self.lease.clone();
        LeaseSettings {
            namespace: namespace.unwrap_or_else(|| "kube-system".into()),
            name: self.lease_name().clone(),
            duration: duration.into(),
            renew_deadline: renew_deadline.into(),
            retry: retry.into(),
        }
    }
}

/// A DNS subdomain, as the API server requires.
fn check_name(place: &str, name: &str) -> Result<(), Invalid> {
    let is_label = |label: &str| {
        !label.is_empty()
            && label.trim_matches('-') == label
            && label.bytes().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == b'-')
    };
    require!(
        name.len() <= MAX_NAME_BYTES && name.split('.').all(is_label),
        place,
        "{name:?} is no Kubernetes name: use lower-case letters and digits, with `-` or `.` between them"
    );
    Ok(())
}
