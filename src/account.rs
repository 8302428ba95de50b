//! The Unix account that runs this process. The server's owns the jobs that its token submits.

use ohm_cellstate::Name;
use sysinfo::{User, Users};

fn with_own<T>(read: impl FnOnce(&User) -> T) -> Option<T> {
    let uid = rustix::process::getuid().as_raw();
    Users::new_with_refreshed_list().ok()?.iter().find(|user| **user.id() == uid).map(read)
}

pub fn name() -> Name {
    with_own(|user| user.name().into())
        .unwrap_or_else(|| rustix::process::getuid().as_raw().to_string().into())
}

/// The primary one first.
pub fn groups() -> Vec<Name> {
    let groups = with_own(|user| {
        let mut groups = user.groups();
        groups.sort_by_key(|group| *group.id() != user.group_id());
        groups.iter().map(|group| group.name().into()).collect()
    });
    groups.unwrap_or_default()
}
