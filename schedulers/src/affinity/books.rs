//! What a scheduler's running tasks cost their users, and when they should give room back.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use ohm_cellstate::{
    AccountId, Amounts, AttemptId, Charge, Ledger, Profile, Room, Share, Span, StageId, State, Time,
};

use super::grades::{GradeSet, Grades};
use super::{add, columns, hardware};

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
    pub(super) since: Time,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Entry {
    account: AccountId,
    pub charge: Charge,
    pub profile: Option<Profile>,
    since: Time,
    /// On a standard node, if that is known.
    duration: Option<Span>,
    booked: Option<Booking>,
}

#[derive(Clone, Copy, Debug)]
struct Booking {
    grade: u8,
    price: f32,
    due: Option<Due>,
}

/// When a task should end, with a number that tells it from others that end then.
type Due = (Time, u64);

impl Entry {
    /// A job of another thread is not in the replica, and counts as one of which nothing is known.
    pub fn of(Tenant { stage, account, charge, since }: Tenant, state: &State) -> Self {
        let job = state.job(stage.job);
        Self {
            account,
            charge,
            profile: job.and_then(|job| job.stage(stage.stage).profile()),
            since,
            duration: job.and_then(|job| state.known_timing(job, stage.stage)).map(|timing| timing.mean),
            booked: None,
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct Books {
    /// By the attempt's slot.
    running: Vec<Option<Entry>>,
    /// In the order of the replica's draft.
    drafted: Vec<Entry>,
    /// By grade.
    ends: [BTreeMap<Due, Charge>; GradeSet::BITS as usize],
    bookings: u64,
    /// CPU, memory and GPU.
    in_use: hardware::ByProfile<[i64; 3]>,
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

    /// Its tasks there that should end at these times, the earliest first.
    pub fn ends(&self, grade: usize, times: RangeInclusive<Time>) -> impl Iterator<Item = (Time, Charge)> {
        let from_first = self.ends[grade].range((*times.start(), 0)..);
        from_first.map(|((at, _), charge)| (*at, *charge)).take_while(move |(at, _)| at <= times.end())
    }

    pub fn in_use(&self, profile: Profile) -> [i64; 3] {
        self.in_use[profile as usize]
    }

    pub fn start(&mut self, attempt: AttemptId, entry: Entry, accounts: &mut Accounts<'_>) {
        let entry = self.enter(entry, accounts);
        *self.slot(attempt) = Some(entry);
    }

    #[inline]
    pub fn end(&mut self, attempt: AttemptId, accounts: &mut Accounts<'_>) {
        if let Some(entry) = self.running.get_mut(attempt.slot()).and_then(Option::take) {
            self.book(&entry, -1, accounts);
        }
    }

    pub fn draft(&mut self, entry: Entry, accounts: &mut Accounts<'_>) {
        let entry = self.enter(entry, accounts);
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
                *entry = self.enter(*entry, accounts);
            }
            self.running = running;
        }
    }

    fn enter(&mut self, entry: Entry, accounts: &mut Accounts<'_>) -> Entry {
        self.bookings += 1;
        let booked = accounts.grades.of(entry.charge.node).map(|at| {
            let (grade, profile) = (&accounts.grades.all[at], hardware::index(entry.profile));
            let end = entry.duration.map(|duration| entry.since + duration.times(grade.slowness[profile]));
            Booking {
                grade: at as u8,
                price: grade.prices[profile] as f32,
                due: end.zip(Some(self.bookings)),
            }
        });
        let entry = Entry { booked, ..entry };
        self.book(&entry, 1, accounts);
        entry
    }

    fn book(&mut self, entry: &Entry, sign: i64, Accounts { room, surcharges, .. }: &mut Accounts<'_>) {
        let Some(Booking { grade, price, due }) = entry.booked else { return };
        let (user, demand) = (entry.account.index(), &room.shape(entry.charge.shape).demand);
        surcharges.0.resize_with(surcharges.0.len().max(user + 1), Amounts::default);
        surcharges.0[user].add(&demand.scaled(f64::from(price) - 1.0), sign);
        add(&mut self.in_use[hardware::index(entry.profile)], columns(room, entry.charge.shape), sign);
        let ends = &mut self.ends[usize::from(grade)];
        match due {
            Some(due) if sign > 0 => _ = ends.insert(due, entry.charge),
            Some(due) => _ = ends.remove(&due),
            None => {}
        }
    }
}
