//! The two tokens that a server makes for itself: its owner's in `access.json`, and its nodes' in `join.json`.

use std::path::PathBuf;

use anyhow::Result;
use ohm_cellstate::Name;
use parking_lot::Mutex;

use super::{Keyring, mint};
use crate::api::Role;
use crate::home::{Access, Endpoint, Home};
use crate::store::{Digest, Store, Token};

const NODES: &str = "nodes";

pub struct OwnToken {
    pub file: PathBuf,
    pub endpoint: Endpoint,
    secret: Mutex<String>,
}

pub struct OwnTokens {
    /// For clients on this machine.
    pub client: OwnToken,
    /// For agents anywhere.
    pub agent: OwnToken,
}

impl OwnTokens {
    /// Each file's token is kept if it is still valid, so that clients and agents carry on after a restart.
    pub fn open(
        home: &Home,
        [local, public]: [Endpoint; 2],
        owner: &Name,
        store: &Store,
        keyring: &Keyring,
    ) -> Result<Self> {
        let open = |file: PathBuf, endpoint, name: Name, role| {
            let kept = Access::read(&file).ok().flatten().map(|access| access.token);
            let is_valid = |secret: &String| {
                keyring.find(secret).is_ok_and(|key| (&key.token.name, key.token.role) == (&name, role))
            };
            let secret = match kept {
                Some(secret) if is_valid(&secret) => secret,
                kept => {
                    let (new, token) = mint(name, role, None);
                    // With no database, the file is the only record.
                    let secret =
                        kept.filter(|kept| !store.has_history() && kept.len() >= new.len()).unwrap_or(new);
                    keyring.insert(store.add_token(Token { digest: Digest::of(&secret), ..token })?, None);
                    secret
                }
            };
            anyhow::Ok(OwnToken { file, endpoint, secret: secret.into() })
        };
        Ok(Self {
            client: open(home.access_file(), local, owner.clone(), Role::Admin)?,
            agent: open(home.join_file(), public, NODES.into(), Role::Agent)?,
        })
    }

    pub fn holding(&self, token: &Token) -> Option<&OwnToken> {
        let own = if token.role == Role::Agent { &self.agent } else { &self.client };
        (Digest::of(&own.secret.lock()) == token.digest).then_some(own)
    }
}

impl OwnToken {
    pub fn access(&self) -> Access {
        self.endpoint.with(self.secret.lock().clone())
    }

    pub fn replace(&self, secret: String) -> Result<()> {
        *self.secret.lock() = secret;
        self.access().write(&self.file)
    }
}
