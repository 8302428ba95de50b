//! The tokens that are on disk, held in memory so that checking one waits for nothing.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use axum::http::StatusCode;
use jiff::Timestamp;
use ohm_cellstate::{Name, Span, State};
use parking_lot::{Mutex, RwLock};
use rustc_hash::FxHashMap;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::Right;
use crate::api::{Problem, Role, Ticket, TokenId, TokenState};
use crate::protocol::Users;
use crate::store::{Digest, Store, Token};

const TICKET_LASTS: Duration = Duration::from_secs(600);
/// For each token. Older ones no longer work.
const MOST_TICKETS: usize = 32;
/// The wall clock may be set meanwhile, and a timer would not notice.
const LONGEST_SLEEP: Duration = Duration::from_secs(60);

fn secret(prefix: &str) -> String {
    format!("{prefix}{:032x}{:032x}", rand::random::<u128>(), rand::random::<u128>())
}

/// A new secret, and what [`Store::add_token`] should keep of it.
pub fn mint(name: Name, role: Role, lifetime: Option<Span>) -> (String, Token) {
    let (secret, created) = (secret("ohm_"), Timestamp::now());
    let expires = lifetime.map(|lifetime| created + Duration::from(lifetime));
    let token =
        Token { id: TokenId(0), digest: Digest::of(&secret), name, role, parent: None, created, expires };
    (secret, token)
}

pub struct Key {
    pub token: Token,
    revoked: CancellationToken,
    /// Oldest first.
    tickets: Mutex<VecDeque<Digest>>,
}

impl Key {
    pub fn state(&self) -> TokenState {
        match self.token.expires {
            _ if self.revoked.is_cancelled() => TokenState::Revoked,
            Some(expires) if expires <= Timestamp::now() => TokenState::Expired,
            _ => TokenState::Valid,
        }
    }

    pub fn check(&self) -> Result<(), Problem> {
        match self.state() {
            TokenState::Valid => Ok(()),
            TokenState::Revoked => Err(unauthorized("the token has been revoked")),
            TokenState::Expired => Err(unauthorized("the token has expired")),
        }
    }

    /// Ends its sessions too, and whatever waits in [`Key::lapse`].
    pub fn revoke(&self) {
        self.revoked.cancel();
    }

    /// Resolves once it is revoked or has expired, with the cause.
    pub async fn lapse(&self) -> Problem {
        loop {
            if let Err(problem) = self.check() {
                return problem;
            }
            let Some(expires) = self.token.expires else {
                self.revoked.cancelled().await;
                continue;
            };
            let left = expires.duration_since(Timestamp::now()).unsigned_abs();
            _ = tokio::time::timeout(left.min(LONGEST_SLEEP), self.revoked.cancelled()).await;
        }
    }
}

fn unauthorized(detail: &str) -> Problem {
    Problem::new(StatusCode::UNAUTHORIZED, detail)
}

#[derive(Default)]
pub struct Keyring {
    keys: RwLock<FxHashMap<Digest, Arc<Key>>>,
    tickets: Mutex<FxHashMap<Digest, (Arc<Key>, Timestamp)>>,
    /// Those who may have tasks. Agents say which of them they can run as.
    pub users: watch::Sender<Users>,
}

impl Keyring {
    pub fn load(store: &Store, state: &State, owner: &Name) -> Result<Self> {
        let (keyring, mut by_id) = (Self::default(), FxHashMap::<i64, Arc<Key>>::default());
        // A job outlasts the token that submitted it.
        let mut users = BTreeSet::from_iter(state.jobs().map(|job| job.owner.clone()));
        for (token, is_revoked) in store.tokens()? {
            users.extend(Right::Work.is_held_by(token.role).then(|| token.name.clone()));
            let parent = token.parent.and_then(|parent| by_id.get(&parent.0)).cloned();
            let key = keyring.insert(token, parent.as_deref());
            if is_revoked {
                key.revoke();
            }
            by_id.insert(key.token.id.0, key);
        }
        users.remove(owner);
        keyring.users.send_replace(Arc::new(users));
        Ok(keyring)
    }

    pub fn insert(&self, token: Token, parent: Option<&Key>) -> Arc<Key> {
        let revoked = parent.map_or_else(CancellationToken::new, |parent| parent.revoked.child_token());
        let key = Arc::new(Key { token, revoked, tickets: Mutex::default() });
        self.keys.write().insert(key.token.digest, key.clone());
        key
    }

    pub fn forget(&self, digests: &[Digest]) {
        for key in digests.iter().filter_map(|digest| self.keys.write().remove(digest)) {
            key.revoke();
            let tickets = std::mem::take(&mut *key.tickets.lock());
            tickets.iter().for_each(|ticket| _ = self.tickets.lock().remove(ticket));
        }
    }

    pub fn note_user(&self, name: &Name) {
        self.users
            .send_if_modified(|users| !users.contains(name) && Arc::make_mut(users).insert(name.clone()));
    }

    pub fn find(&self, secret: &str) -> Result<Arc<Key>, Problem> {
        let digest = Digest::of(secret);
        let key = self.keys.read().get(&digest).cloned().ok_or_else(|| unauthorized("the token is wrong"))?;
        key.check().map(|()| key)
    }

    /// In no order, and without sessions.
    pub fn tokens(&self) -> Vec<Arc<Key>> {
        self.keys.read().values().filter(|key| key.token.parent.is_none()).cloned().collect()
    }

    pub fn issue_ticket(&self, key: &Arc<Key>) -> Ticket {
        let (ticket, expires) = (secret(""), Timestamp::now() + TICKET_LASTS);
        let (digest, mut own) = (Digest::of(&ticket), key.tickets.lock());
        own.push_back(digest);
        let mut all = self.tickets.lock();
        all.insert(digest, (key.clone(), expires));
        if own.len() > MOST_TICKETS {
            own.pop_front().and_then(|oldest| all.remove(&oldest));
        }
        Ticket { ticket, expires }
    }

    /// The token that asked for the ticket, which is now used up.
    pub fn redeem(&self, ticket: &str) -> Result<Arc<Key>, Problem> {
        match self.tickets.lock().remove(&Digest::of(ticket)) {
            Some((key, expires)) if Timestamp::now() < expires => key.check().map(|()| key),
            _ => Err(unauthorized("the link has been used, or is too old; `ohm ui` prints a new one")),
        }
    }
}
