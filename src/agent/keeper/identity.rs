//! Taking on a task's account: for good in its process, and for a moment in a thread that touches its files.
//!
//! These are the kernel's own calls, which change only the calling thread.

use std::io;

use rustix::process::{Gid, Uid, getegid, geteuid, getgroups};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};

use crate::agent::accounts::Account;

/// Made beforehand, since a starting task may not allocate.
pub struct Ids {
    pub uid: Uid,
    gid: Gid,
    groups: Vec<Gid>,
}

impl From<&Account> for Ids {
    fn from(account: &Account) -> Self {
        let groups = account.groups.iter().copied().map(Gid::from_raw).collect();
        Self { uid: Uid::from_raw(account.uid), gid: Gid::from_raw(account.gid), groups }
    }
}

impl Ids {
    /// There is no way back.
    pub fn adopt(&self) -> io::Result<()> {
        set_thread_groups(&self.groups)?;
        set_thread_res_gid(self.gid, self.gid, self.gid)?;
        Ok(set_thread_res_uid(self.uid, self.uid, self.uid)?)
    }

    /// Only the effective ones, so that the account cannot signal the keeper meanwhile.
    fn borrow(&self) -> io::Result<()> {
        set_thread_groups(&self.groups)?;
        set_thread_res_gid(None, self.gid, None)?;
        Ok(set_thread_res_uid(None, self.uid, None)?)
    }
}

/// Runs `work` with only the account's rights. A path that a user chose must never be followed with root's.
pub fn act_as<R>(account: Option<&Account>, work: impl FnOnce() -> R) -> io::Result<R> {
    let Some(account) = account else { return Ok(work()) };
    let own = Ids { uid: geteuid(), gid: getegid(), groups: getgroups()? };
    // Where this fails nothing has changed, and nothing could be changed back.
    set_thread_groups(&own.groups)?;
    let result = Ids::from(account).borrow().map(|()| work());
    let restored =
        set_thread_res_uid(None, own.uid, None).map_err(io::Error::from).and_then(|()| own.borrow());
    restored.expect("a thread can always take back its real ids");
    result
}
