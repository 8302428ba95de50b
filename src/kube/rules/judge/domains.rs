//! The domains of each topology key that is in use, and which of them take part in each spread.

use std::sync::Arc;

use ohm_cellstate::{BLOCK, NodeId, nodes_in};

use crate::kube::objects::Text;
use crate::kube::rules::census::Field;
use crate::kube::rules::site::Site;
use crate::kube::rules::tables::{Counts, Id, Pool};

/// Making one takes a look at every node, which pods that come and go one at a time should not each pay for.
const SPARES: usize = 16;

/// The nodes that have one value of a key.
#[derive(Clone, Debug)]
pub struct Domain;

#[inline]
pub fn locate(node: NodeId) -> (usize, u64) {
    (node.index() / BLOCK, 1 << (node.index() % BLOCK))
}

/// A set of nodes, as a mask for each block.
#[derive(Clone, Debug, Default)]
pub struct Masks(Vec<u64>);

impl Masks {
    #[inline]
    pub fn of(&self, block: usize) -> u64 {
        self.0.get(block).copied().unwrap_or(0)
    }

    pub fn contains(&self, node: NodeId) -> bool {
        let (block, bit) = locate(node);
        self.of(block) & bit != 0
    }

    fn toggle(&mut self, node: NodeId) {
        let (block, bit) = locate(node);
        self.0.resize(self.0.len().max(block + 1), 0);
        self.0[block] ^= bit;
    }
}

#[derive(Clone, Debug, Default)]
pub struct Topology {
    domains: Pool<Text, Domain>,
    /// For each node that has the key, its domain and the nodes of its block that share that.
    members: Vec<Option<(Id<Domain>, u64)>>,
    pub labelled: Masks,
}

impl Topology {
    #[inline]
    pub fn domain(&self, node: NodeId) -> Option<Id<Domain>> {
        self.members.get(node.index())?.map(|(domain, _)| domain)
    }

    /// Splits a block's nodes by their domain, so that each is looked up once. All must have the key.
    #[inline]
    pub fn split(&self, block: usize, mut mask: u64) -> impl Iterator<Item = (Id<Domain>, u64)> {
        std::iter::from_fn(move || {
            let (domain, peers) = self.members[nodes_in(block, mask).next()?.index()]?;
            let nodes = mask & peers;
            mask &= !peers;
            Some((domain, nodes))
        })
    }

    fn enter(&mut self, node: NodeId, value: Option<&Text>) {
        let Some(value) = value else { return };
        let domain = self.domains.share(value).unwrap_or_else(|| self.domains.insert(value.clone(), Domain));
        self.members.resize(self.members.len().max((locate(node).0 + 1) * BLOCK), None);
        let peers = self.toggle_among_peers(node, domain);
        self.members[node.index()] = Some((domain, peers | locate(node).1));
    }

    fn leave(&mut self, node: NodeId) {
        if let Some((domain, _)) = self.members.get_mut(node.index()).and_then(Option::take) {
            self.toggle_among_peers(node, domain);
            self.domains.release(domain);
        }
    }

    /// Returns the peers' new mask.
    fn toggle_among_peers(&mut self, node: NodeId, domain: Id<Domain>) -> u64 {
        let ((block, bit), mut mask) = (locate(node), 0);
        self.labelled.toggle(node);
        for (_, peers) in
            self.members[block * BLOCK..][..BLOCK].iter_mut().flatten().filter(|own| own.0 == domain)
        {
            *peers ^= bit;
            mask = *peers;
        }
        mask
    }
}

/// A [`Field`] in one topology.
#[derive(Clone, Debug)]
pub struct Ground {
    topology: Id<Topology>,
    pub nodes: Masks,
    /// How many of them each domain has.
    sizes: Counts<Id<Domain>>,
}

impl Ground {
    pub fn domains(&self) -> usize {
        self.sizes.len()
    }

    fn count(&mut self, node: NodeId, topology: &Topology, sign: i64) {
        if let Some(domain) = topology.domain(node) {
            self.nodes.toggle(node);
            self.sizes.add(domain, sign);
        }
    }
}

/// The nodes, and all the ways in which they are divided.
#[derive(Clone, Debug, Default)]
pub struct Atlas {
    sites: Vec<Option<Arc<Site>>>,
    pub topologies: Pool<Text, Topology, SPARES>,
    pub grounds: Pool<(Text, Arc<Field>), Ground, SPARES>,
}

impl Atlas {
    #[inline]
    pub fn site(&self, node: NodeId) -> Option<&Arc<Site>> {
        self.sites.get(node.index())?.as_ref()
    }

    fn sites(&self) -> impl Iterator<Item = (NodeId, &Site)> {
        (0..).map(NodeId).zip(&self.sites).filter_map(|(node, site)| Some((node, &**site.as_ref()?)))
    }

    pub fn set_site(&mut self, node: NodeId, site: Option<Arc<Site>>) {
        for (_, ground) in self.grounds.iter_mut().filter(|(_, ground)| ground.nodes.contains(node)) {
            ground.count(node, &self.topologies[ground.topology], -1);
        }
        for (key, topology) in self.topologies.iter_mut() {
            topology.leave(node);
            topology.enter(node, site.as_ref().and_then(|site| site.labels.get(key)));
        }
        for ((_, field), ground) in self.grounds.iter_mut() {
            if site.as_ref().is_some_and(|site| field.includes(site)) {
                ground.count(node, &self.topologies[ground.topology], 1);
            }
        }
        self.sites.resize(self.sites.len().max(node.index() + 1), None);
        self.sites[node.index()] = site;
    }

    pub fn use_topology(&mut self, key: &Text) -> Id<Topology> {
        self.topologies.share(key).unwrap_or_else(|| {
            let mut topology = Topology::default();
            self.sites().for_each(|(node, site)| topology.enter(node, site.labels.get(key)));
            self.topologies.insert(key.clone(), topology)
        })
    }

    pub fn use_ground(&mut self, key: &Text, field: &Arc<Field>) -> Id<Ground> {
        let name = (key.clone(), field.clone());
        self.grounds.share(&name).unwrap_or_else(|| {
            let topology = self.use_topology(key);
            let mut ground = Ground { topology, nodes: Masks::default(), sizes: Counts::default() };
            for (node, _) in self.sites().filter(|(_, site)| field.includes(site)) {
                ground.count(node, &self.topologies[topology], 1);
            }
            self.grounds.insert(name, ground)
        })
    }

    pub fn release(&mut self, topology: Id<Topology>, ground: Option<Id<Ground>>) {
        self.topologies.release(topology);
        if let Some(dropped) = ground.and_then(|ground| self.grounds.release(ground)) {
            self.topologies.release(dropped.topology);
        }
    }
}
