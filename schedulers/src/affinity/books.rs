//! What a scheduler's running tasks cost their users, and how fast they give room back.

use ohm_cellstate::{AccountId, Amounts, AttemptId, Charge, Ledger, Profile, Room, Share, StageId, State};

use super::grades::{GradeSet, Grades};
use super::hardware;

/// Rates are counted in whole numbers, so that taking one away undoes adding it.
const RATE_UNIT: f64 = 1e-9;

/// By user, how much more their slots cost than average ones would.
#[derive(Debug, Default)]
pub(crate) struct Surcharges(Vec<Amounts>);

impl Surcharges {
    #[inline]
    pub fn share(&self, user: AccountId, ledger: &Ledger) -> Share {
        match self.0.get(user.index()) {
            None => ledger.user_share(user),
            Some(surcharge) => ledger.user_share_with(user, surcharge),
        }
    }
}

/// A task that has room. A replica does not carry these.
#[derive(Clone, Copy, Debug)]
pub struct Tenant {
    pub(super) stage: StageId,
    pub(super) account: AccountId,
    pub(super) charge: Charge,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Entry {
    account: AccountId,
    pub charge: Charge,
    profile: Option<Profile>,
    /// In seconds on a standard node, if that is known.
    duration: Option<f32>,
    /// The grade, and the price, at which it is booked.
    booked: Option<(u8, f32)>,
    rate: i64,
}

impl Entry {
    /// A job of another thread is not in the replica, and counts as one of which nothing is known.
    pub fn of(Tenant { stage, account, charge }: Tenant, state: &State) -> Self {
        let job = state.job(stage.job);
        let timing = job.and_then(|job| state.known_timing(job, stage.stage));
        Self {
            account,
            charge,
            profile: job.and_then(|job| job.stage(stage.stage).profile()),
            duration: timing.map(|timing| timing.mean.as_secs_f64().max(1e-3) as f32),
            booked: None,
            rate: 0,
        }
    }

    fn priced(self, grades: &Grades) -> Self {
        let Some(at) = grades.of(self.charge.node) else { return Self { booked: None, ..self } };
        let (grade, profile) = (&grades.all[at], hardware::index(self.profile));
        let rate =
            self.duration.map_or(0.0, |duration| 1.0 / (f64::from(duration) * grade.slowness[profile]));
        Self {
            booked: Some((at as u8, grade.prices[profile] as f32)),
            rate: (rate / RATE_UNIT) as i64,
            ..self
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct Books {
    /// By the attempt's slot.
    running: Vec<Option<Entry>>,
    /// In the order of the replica's draft.
    drafted: Vec<Entry>,
    rates: [i64; GradeSet::BITS as usize],
}

/// What an entry is booked against.
pub(super) struct Accounts<'a> {
    pub room: &'a Room,
    pub grades: &'a Grades,
    pub surcharges: &'a mut Surcharges,
}

impl Books {
    /// They are not booked until they are [priced](Books::price_again).
    pub fn of(tenants: Vec<(AttemptId, Tenant)>, state: &State) -> Self {
        let mut books = Self::default();
        tenants.into_iter().for_each(|(id, tenant)| *books.slot(id) = Some(Entry::of(tenant, state)));
        books
    }

    fn slot(&mut self, attempt: AttemptId) -> &mut Option<Entry> {
        self.running.resize(self.running.len().max(attempt.slot() + 1), None);
        &mut self.running[attempt.slot()]
    }

    /// How many of its tasks there are expected to end in a second.
    pub fn release_rate(&self, grade: usize) -> f64 {
        self.rates[grade] as f64 * RATE_UNIT
    }

    pub fn start(&mut self, attempt: AttemptId, entry: Entry, accounts: &mut Accounts<'_>) {
        let entry = entry.priced(accounts.grades);
        self.book(&entry, 1, accounts);
        *self.slot(attempt) = Some(entry);
    }

    #[inline]
    pub fn end(&mut self, attempt: AttemptId, accounts: &mut Accounts<'_>) {
        if let Some(entry) = self.running.get_mut(attempt.slot()).and_then(Option::take) {
            self.book(&entry, -1, accounts);
        }
    }

    pub fn draft(&mut self, entry: Entry, accounts: &mut Accounts<'_>) {
        let entry = entry.priced(accounts.grades);
        self.book(&entry, 1, accounts);
        self.drafted.push(entry);
    }

    /// Undoes the last draft, unless it is one of the first `kept`.
    pub fn undraft(&mut self, kept: usize, accounts: &mut Accounts<'_>) -> Option<Entry> {
        let entry = (self.drafted.len() > kept).then(|| self.drafted.pop()).flatten()?;
        self.book(&entry, -1, accounts);
        Some(entry)
    }

    /// The grades have changed. Among fewer than two there is nothing to keep books for.
    pub fn price_again(&mut self, accounts: &mut Accounts<'_>) {
        let mut running = std::mem::take(self).running;
        accounts.surcharges.0.clear();
        if accounts.grades.all.len() > 1 {
            for entry in running.iter_mut().flatten() {
                *entry = entry.priced(accounts.grades);
                self.book(entry, 1, accounts);
            }
            self.running = running;
        }
    }

    fn book(&mut self, entry: &Entry, sign: i64, Accounts { room, surcharges, .. }: &mut Accounts<'_>) {
        let Some((grade, price)) = entry.booked else { return };
        let (user, demand) = (entry.account.index(), &room.shape(entry.charge.shape).demand);
        surcharges.0.resize_with(surcharges.0.len().max(user + 1), Amounts::default);
        surcharges.0[user].add(&demand.scaled(f64::from(price) - 1.0), sign);
        self.rates[usize::from(grade)] += sign * entry.rate;
    }
}
