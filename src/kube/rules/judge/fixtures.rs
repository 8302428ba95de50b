//! What pods take besides the cell's amounts: host ports, attached disks, claims and rare resources.

use ohm_cellstate::NodeId;
use rustc_hash::FxHashMap;

use crate::kube::objects::{Disk, HostPort, Key, Map, Protocol, Text};
use crate::kube::rules::cause::Cause;
use crate::kube::rules::class::Presence;
use crate::kube::rules::site::Site;
use crate::kube::rules::tables::Counts;

#[derive(Clone, Debug, Default)]
pub struct Fixtures {
    ports: Counts<(NodeId, HostPort)>,
    /// The same, on whichever address.
    port_numbers: Counts<(NodeId, Protocol, u16)>,
    extras: Counts<(NodeId, Text)>,
    sole_claims: Counts<Key>,
    /// By the node's name, since limits and attachments may be seen before it is.
    docks: FxHashMap<Text, Dock>,
}

/// The disks of one node.
#[derive(Clone, Debug, Default)]
struct Dock {
    /// By driver.
    limits: Map<i64>,
    mounted: Counts<Disk>,
    attached: Counts<Disk>,
    /// By driver, the disks that are either.
    taken: Counts<Text>,
}

impl Dock {
    fn count(&mut self, disk: &Disk, mounts: i64, attachments: i64) {
        let before = self.mounted.add(disk.clone(), mounts) + self.attached.add(disk.clone(), attachments);
        self.taken.add(disk.driver.clone(), (before + mounts + attachments).signum() - before.signum());
    }

    /// Like kube-scheduler, it takes a disk that is attached but that no pod has for a new one.
    fn has_place_for(&self, disks: &[Disk]) -> bool {
        disks.chunk_by(|a, b| a.driver == b.driver).all(|disks| {
            let (driver, new) =
                (&disks[0].driver, disks.iter().filter(|disk| self.mounted.of(disk) == 0).count());
            new == 0
                || self.limits.get(driver).is_none_or(|limit| self.taken.of(driver) + new as i64 <= *limit)
        })
    }
}

impl Fixtures {
    pub fn charge(&mut self, presence: &Presence, node: NodeId, site: &Site, pods: i64) {
        for port in &presence.ports {
            self.ports.add((node, port.clone()), pods);
            self.port_numbers.add((node, port.protocol, port.port), pods);
        }
        presence
            .extras
            .iter()
            .for_each(|(name, count)| _ = self.extras.add((node, name.clone()), count * pods));
        presence.mounts.sole_claims.iter().for_each(|claim| _ = self.sole_claims.add(claim.clone(), pods));
        for disk in &presence.mounts.disks {
            self.edit_dock(&site.name, |dock| dock.count(disk, pods, 0));
        }
    }

    pub fn set_limits(&mut self, node: &Text, limits: &Map<i64>) {
        self.edit_dock(node, |dock| dock.limits = limits.clone());
    }

    pub fn count_attachment(&mut self, node: &Text, disk: &Disk, sign: i64) {
        self.edit_dock(node, |dock| dock.count(disk, 0, sign));
    }

    fn edit_dock(&mut self, node: &Text, edit: impl FnOnce(&mut Dock)) {
        let dock = self.docks.entry(node.clone()).or_default();
        edit(dock);
        if dock.limits.is_empty() && dock.taken.is_empty() {
            self.docks.remove(node);
        }
    }

    pub fn check(&self, presence: &Presence, node: NodeId, site: &Site) -> Result<(), Cause> {
        let mounts = &presence.mounts;
        let is_full = || self.docks.get(&site.name).is_some_and(|dock| !dock.has_place_for(&mounts.disks));
        if presence.ports.iter().any(|port| self.is_taken(port, node)) {
            Err(Cause::HostPort)
        } else if self.short_extras(presence, node, site).next().is_some() {
            Err(Cause::Resources)
        } else if mounts.sole_claims.iter().any(|claim| self.sole_claims.of(claim) > 0) {
            Err(Cause::ClaimInUse)
        } else if !mounts.disks.is_empty() && is_full() {
            Err(Cause::AttachLimit)
        } else {
            Ok(())
        }
    }

    fn is_taken(&self, port: &HostPort, node: NodeId) -> bool {
        let is_open_on = |address| self.ports.of(&(node, HostPort { address, ..*port })) > 0;
        self.port_numbers.of(&(node, port.protocol, port.port)) > 0
            && (port.address.is_empty() || is_open_on(port.address.clone()) || is_open_on(Text::default()))
    }

    pub fn short_extras<'a>(
        &'a self,
        presence: &'a Presence,
        node: NodeId,
        site: &'a Site,
    ) -> impl Iterator<Item = &'a Text> {
        let free =
            move |name: &Text| site.extras.get(name).unwrap_or(&0) - self.extras.of(&(node, name.clone()));
        presence.extras.iter().filter(move |(name, count)| **count > free(name)).map(|(name, _)| name)
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.ports.len()
            + self.port_numbers.len()
            + self.extras.len()
            + self.sole_claims.len()
            + self.docks.len()
            == 0
    }
}
