//! Guarantees and limits, as amounts or as fractions of the cell.

use serde::{Deserialize, Serialize};

use crate::{Amounts, Milli, Quota, Resource};

/// 100%, in the billionths that fractions are counted in.
pub(crate) const WHOLE: i64 = 1_000_000_000;
/// Thirds written as 33.34% may overshoot by this much, as YARN allows.
const ROUNDING_ALLOWANCE: i64 = WHOLE / 2000;

/// A guarantee or a limit: fixed amounts of some resources, and a fraction of the cell for the others.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Bound {
    fraction: i64,
    fixed: Vec<(Resource, i64)>,
}

impl Bound {
    pub(super) const ALL: Self = Self { fraction: WHOLE, fixed: Vec::new() };
    pub(super) const NOTHING: Self = Self { fraction: 0, fixed: Vec::new() };

    /// A part of the whole cell, or amounts with no bound on the resources that they leave out.
    pub fn of_cell(quota: &Quota) -> Self {
        Self::ALL.narrowed(quota, &Self::ALL)
    }

    /// In percent of the cell, unless it names amounts.
    pub fn percent(&self) -> Option<f64> {
        self.fixed.is_empty().then(|| self.fraction as f64 * 100.0 / WHOLE as f64)
    }

    pub fn fixed(&self) -> &[(Resource, i64)] {
        &self.fixed
    }

    #[inline]
    pub fn of(&self, resource: &Resource, cell: &Amounts) -> i64 {
        self.fixed_amount(resource).unwrap_or_else(|| part(cell.get(resource), self.fraction))
    }

    /// Numbers in proportion to the bounds, if they can be compared without knowing the cell.
    pub(super) fn sizes(bounds: &[&Self]) -> Option<Vec<i64>> {
        let Some(stated) = bounds.iter().find(|bound| !bound.fixed.is_empty()) else {
            return Some(bounds.iter().map(|bound| bound.fraction).collect());
        };
        stated.fixed.iter().filter(|(_, amount)| *amount > 0).find_map(|(resource, _)| {
            let size = |bound: &&Self| bound.fixed_amount(resource).or(bound.is_nothing().then_some(0));
            bounds.iter().map(size).collect()
        })
    }

    pub fn is_nothing(&self) -> bool {
        self.fraction == 0 && self.fixed.iter().all(|(_, amount)| *amount == 0)
    }

    /// The first resource of `demand` that would go over this limit, on top of `used`.
    /// The whole cell is no limit: what lacks then is room, and the refusal should say so.
    pub fn first_exceeded(&self, used: &Amounts, demand: &Amounts, cell: &Amounts) -> Option<Resource> {
        self.first_over(used, demand.iter(), cell)
    }

    #[inline]
    fn first_over(
        &self,
        used: &Amounts,
        mut demand: impl Iterator<Item = (Resource, i64)>,
        cell: &Amounts,
    ) -> Option<Resource> {
        let exceeds = |(resource, asked): &(Resource, i64)| {
            (self.fraction < WHOLE || self.fixed_amount(resource).is_some())
                && used.get(resource).saturating_add(*asked) > self.of(resource, cell)
        };
        demand.find(exceeds).map(|(resource, _)| resource)
    }

    #[inline]
    fn fixed_amount(&self, resource: &Resource) -> Option<i64> {
        self.fixed.iter().find(|(own, _)| own == resource).map(|(_, amount)| *amount)
    }

    /// What `quota` comes to inside this bound. Resources that it does not name get `unnamed`'s fraction.
    pub(super) fn narrowed(&self, quota: &Quota, unnamed: &Self) -> Self {
        match quota {
            Quota::Relative(fraction) => Self {
                fraction: part(self.fraction, *fraction),
                fixed: self
                    .fixed
                    .iter()
                    .map(|(name, amount)| (name.clone(), part(*amount, *fraction)))
                    .collect(),
            },
            Quota::Absolute(amounts) => Self { fraction: unnamed.fraction, fixed: amounts.clone() },
        }
    }

    /// The limit that is a multiple of this guarantee. Of a resource that amounts leave out, it allows all.
    pub(super) fn times(&self, factor: Milli) -> Self {
        let times = |amount| part(amount, factor.0 * (WHOLE / Milli::ONE.0));
        Self {
            fraction: if self.fixed.is_empty() { times(self.fraction).min(WHOLE) } else { WHOLE },
            fixed: self.fixed.iter().map(|(resource, amount)| (resource.clone(), times(*amount))).collect(),
        }
    }

    /// The first resource of `demand` of which `used` is some, and all that this limit allows.
    pub(crate) fn first_reached(&self, used: &Amounts, demand: &Amounts, cell: &Amounts) -> Option<Resource> {
        self.first_over(
            used,
            demand.iter().map(|(resource, _)| (resource, 1)).filter(|(own, _)| used.get(own) > 0),
            cell,
        )
    }

    pub(super) fn add(&mut self, other: &Self) {
        self.fraction += other.fraction;
        for (resource, amount) in &other.fixed {
            match self.fixed.iter_mut().find(|(own, _)| own == resource) {
                Some((_, own)) => *own = own.saturating_add(*amount),
                None => self.fixed.push((resource.clone(), *amount)),
            }
        }
    }

    /// Whether this is plainly more than `other`, whatever the size of the cell.
    pub(super) fn exceeds(&self, other: &Self) -> bool {
        let over = |(resource, amount): &(Resource, i64)| {
            other
                .fixed_amount(resource)
                .is_some_and(|limit| *amount > part(limit, WHOLE + ROUNDING_ALLOWANCE))
        };
        self.fraction > other.fraction + ROUNDING_ALLOWANCE || self.fixed.iter().any(over)
    }
}

/// In pieces, since a division of 128 bits is slow.
#[inline]
fn part(amount: i64, billionths: i64) -> i64 {
    let of_rest = (amount % WHOLE) * (billionths / WHOLE) + (amount % WHOLE) * (billionths % WHOLE) / WHOLE;
    (amount / WHOLE).saturating_mul(billionths).saturating_add(of_rest)
}
