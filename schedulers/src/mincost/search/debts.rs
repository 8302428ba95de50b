//! What becomes of a member that has sent more out of the tree than it had.

use super::{Means, Member, PUSH, Search, Step};
use crate::mincost::Units;

/// Dismissing a member costs its degree, so it may owe a unit for so many arcs.
const ARCS_PER_DEBT: Units = 8;
/// Until prices move, a debt is mostly handed back, and only keeps them from moving.
const ARCS_PER_DEBT_AMONG_TIES: Units = 256;

impl<const SIGN: i64> Search<'_, SIGN> {
    /// Up to the root, each member takes what it owes from its parent.
    pub(super) fn pay_debts(&mut self, mut index: u32) {
        while let Member { vertex, entry, .. } = self.member(index)
            && let debt @ 1.. = -self.surplus(vertex)
        {
            self.steps += 1;
            let entry = entry.filter(|&entry| self.room(entry) > 0);
            if let Some(entry) = entry {
                self.carry(entry, vertex, debt.min(self.room(entry)));
                // The task is this member's now, and has its other choices still.
                if let (Means::Task(_), PUSH) = (entry.by, SIGN) {
                    self.tree.frontier.push(self.distance() as u64, Step { from: index, ..entry });
                }
            }
            self.dismiss_if_overdrawn(index);
            let Some(entry) = entry else { return };
            index = entry.from;
        }
    }

    /// A member that leaves the tree becomes an outlet, which other branches can fill. Left in it, one with a wide way
    /// out would take every unit on credit, and steep arcs from a thousand jobs to the sink would need as many searches.
    fn dismiss_if_overdrawn(&mut self, index: u32) {
        let member = self.member(index);
        let debt = -self.surplus(member.vertex);
        let arcs_per_debt = if self.distance() == 0 { ARCS_PER_DEBT_AMONG_TIES } else { ARCS_PER_DEBT };
        let junction = &mut self.graph.junctions[member.vertex];
        if debt > junction.degree() as Units / arcs_per_debt && junction.dismissed_in != self.tree.searches {
            (junction.dry_in, junction.dismissed_in) = (0, self.tree.searches);
            self.tree.members[index as usize].is_dismissed = true;
            self.fix_price(member);
            self.wanted += debt;
            self.offer_steps_into(member.vertex);
        }
    }
}
