//! Where the server finds the driver, if this replica has one at the moment.

use std::fmt;
use std::sync::Arc;

use ohm_cellstate::{Batch, WorkState};
use ohm_schedulers::Explanation;
use parking_lot::RwLock;
use tokio::sync::oneshot;

use super::driver::Post;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Role {
    #[default]
    Standby,
    Loading,
    Leader,
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Standby => "this replica is a standby; ask the one that holds the lease",
            Self::Loading => "this replica leads, and is still reading the cluster",
            Self::Leader => "this replica leads",
        })
    }
}

pub enum Whereabouts {
    /// Its task as commands name it or, while it waits, its stage.
    InCell(String, WorkState),
    Outside(WorkState, Explanation),
}

#[derive(Default)]
pub struct Desk(RwLock<(Role, Option<Post>)>);

impl Desk {
    pub fn role(&self) -> Role {
        self.0.read().0
    }

    pub(super) fn begin_term(&self, post: Post) {
        *self.0.write() = (Role::Loading, Some(post));
    }

    pub(super) fn set_role(&self, role: Role) {
        self.0.write().0 = role;
    }

    /// Called with the cell locked.
    pub fn sealed(&self, batch: &Arc<Batch>) {
        self.0.read().1.iter().for_each(|post| post.sealed(batch));
    }

    pub async fn locate(&self, namespace: &str, name: &str) -> Option<Whereabouts> {
        let ((answer, answered), (namespace, name)) = (oneshot::channel(), (namespace.into(), name.into()));
        let post = self.0.read().1.clone()?;
        post.call(move |driver, cell| _ = answer.send(driver.locate(&namespace, &name, cell)));
        answered.await.ok().flatten()
    }
}
