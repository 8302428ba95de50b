//! The Unix accounts that this node can run other users' tasks as.
//!
//! The agent looks them up, on a thread of its own: a directory service may be slow, and the keeper must not wait.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use ohm_cellstate::Name;
use rustix::thread::CapabilitySet;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;
use uzers::os::unix::UserExt;

use crate::protocol::Users;

/// Lower ones belong to the system and its services, as does `nobody`.
const FIRST_UID: u32 = 1000;
const NOBODY: u32 = 65_534;
const SEEK_MISSING_EVERY: Duration = Duration::from_secs(10);
/// For those that have been removed, or have changed groups.
const REVIEW_ALL_EVERY: Duration = Duration::from_secs(60);

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Account {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    pub home: OsString,
}

pub type Accounts = BTreeMap<Name, Arc<Account>>;

/// An agent that is not root could run them only as itself, and they could then read its token and each other's work.
fn can_switch() -> bool {
    let needed = CapabilitySet::SETUID | CapabilitySet::SETGID | CapabilitySet::KILL | CapabilitySet::CHOWN;
    rustix::process::getuid().is_root()
        && rustix::thread::capabilities(None).is_ok_and(|own| own.effective.contains(needed))
}

fn look_up(name: &str) -> Option<Arc<Account>> {
    // Some directories ignore case, which would give two of ohm's users one account.
    let user = uzers::get_user_by_name(name).filter(|user| user.name() == name)?;
    let (uid, gid) = (user.uid(), user.primary_group_id());
    let groups = user.groups()?.iter().map(uzers::Group::gid).collect();
    (uid >= FIRST_UID && ![NOBODY, u32::MAX].contains(&uid) && gid != u32::MAX)
        .then(|| Arc::new(Account { uid, gid, groups, home: user.home_dir().into() }))
}

#[derive(Default, PartialEq)]
struct Findings {
    asked: Users,
    accounts: Accounts,
}

/// Keeps the accounts of the server's users up to date.
pub struct Directory {
    users: watch::Sender<Users>,
    findings: watch::Receiver<Findings>,
    _search: AbortOnDropHandle<Result<()>>,
}

impl Directory {
    pub fn open() -> Self {
        let ((users, asked), (found, findings)) =
            (watch::channel(Users::default()), watch::channel(Findings::default()));
        Self { users, findings, _search: AbortOnDropHandle::new(tokio::spawn(search(asked, found))) }
    }

    pub fn ask(&self, users: Users) {
        self.users.send_replace(users);
    }

    /// Waits for the answer to the latest question.
    pub async fn answer(&mut self) -> Result<Accounts> {
        let users = self.users.borrow().clone();
        Ok(self.findings.wait_for(|findings| findings.asked == users).await?.accounts.clone())
    }

    pub async fn changed(&mut self) -> Result<Accounts> {
        self.findings.changed().await?;
        Ok(self.findings.borrow_and_update().accounts.clone())
    }
}

async fn search(mut users: watch::Receiver<Users>, findings: watch::Sender<Findings>) -> Result<()> {
    let mut review_at = Instant::now();
    loop {
        let (asked, mut known) = (users.borrow_and_update().clone(), findings.borrow().accounts.clone());
        if review_at <= Instant::now() {
            (known, review_at) = (Accounts::new(), Instant::now() + REVIEW_ALL_EVERY);
        }
        let names = asked.clone();
        let find =
            move |name: &Name| Some((name.clone(), known.get(name).cloned().or_else(|| look_up(name))?));
        let accounts = match names.is_empty() || !can_switch() {
            true => Accounts::new(),
            false => tokio::task::spawn_blocking(move || names.iter().filter_map(find).collect()).await?,
        };
        let new = Findings { asked, accounts };
        if *findings.borrow() != new {
            findings.send_replace(new);
        }
        tokio::time::timeout(SEEK_MISSING_EVERY, users.changed()).await.unwrap_or(Ok(()))?;
    }
}
