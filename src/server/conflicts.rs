//! Recent lost races: who lost to whom, why, and where. Counts only, in memory, so its size is bounded.

use std::collections::{BTreeMap, VecDeque};

use ohm_cellstate::{Name, Receipt, RefusalKind, Span, State, Time, Verdict};

use crate::api::ConflictView;

const BUCKET: Span = Span::from_secs(10);
const KEPT: Span = Span::from_secs(86_400);
const NODES_KEPT: usize = 8;

type Rivalry = (Name, Option<Name>, RefusalKind);

#[derive(Clone, Default)]
struct Count {
    claims: u64,
    rescued: u64,
    nodes: BTreeMap<Name, u64>,
}

#[derive(Default)]
pub struct Conflicts {
    /// By when each ends.
    buckets: VecDeque<(Time, BTreeMap<Rivalry, Count>)>,
}

impl Conflicts {
    pub fn record(&mut self, loser: &Name, state: &State, receipt: &Receipt) {
        let (now, layout) = (state.time(), state.layout());
        if self.buckets.back().is_none_or(|(ends, _)| *ends <= now) {
            self.buckets.retain(|(ends, _)| now - *ends < KEPT);
            self.buckets.push_back((now + BUCKET, BTreeMap::new()));
        }
        let Some((_, bucket)) = self.buckets.back_mut() else { return };
        for loss in receipt.verdicts.iter().flat_map(Verdict::lost_races) {
            let winner = loss.winner().map(|winner| layout.scheduler_name(winner).clone());
            let count = bucket.entry((loser.clone(), winner, (&loss.refusal).into())).or_default();
            count.claims += 1;
            count.rescued += u64::from(loss.used_fallback);
            let node = &state.room().node(loss.claim.node).spec.name;
            if count.nodes.len() < NODES_KEPT || count.nodes.contains_key(node) {
                *count.nodes.entry(node.clone()).or_default() += 1;
            }
        }
    }

    /// The most frequent first.
    pub fn since(&self, start: Time) -> Vec<ConflictView> {
        let mut totals = BTreeMap::<&Rivalry, Count>::new();
        for (rivalry, count) in
            self.buckets.iter().filter(|(ends, _)| *ends > start).flat_map(|(_, bucket)| bucket)
        {
            let total = totals.entry(rivalry).or_default();
            (total.claims, total.rescued) = (total.claims + count.claims, total.rescued + count.rescued);
            count
                .nodes
                .iter()
                .for_each(|(node, claims)| *total.nodes.entry(node.clone()).or_default() += claims);
        }
        let view = |((loser, winner, reason), Count { claims, rescued, nodes }): (&Rivalry, Count)| {
            let mut nodes = Vec::from_iter(nodes);
            nodes.sort_by_key(|(_, claims)| std::cmp::Reverse(*claims));
            let nodes = nodes.into_iter().take(NODES_KEPT).map(|(node, _)| node).collect();
            ConflictView {
                loser: loser.clone(),
                winner: winner.clone(),
                reason: *reason,
                claims,
                rescued,
                nodes,
            }
        };
        let mut views: Vec<_> = totals.into_iter().map(view).collect();
        views.sort_by_key(|view| std::cmp::Reverse(view.claims));
        views
    }
}
