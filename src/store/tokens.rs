//! Tokens, of which only a hash is kept.

use anyhow::Result;
use jiff::Timestamp;
use ohm_cellstate::Name;
use rusqlite::{Row, params};

use super::Store;
use crate::api::{Role, TokenId};

/// A secret has 256 random bits, so a plain hash is enough, and a lookup by it leaks nothing through its timing.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Digest([u8; 32]);

impl Digest {
    pub fn of(secret: &str) -> Self {
        let digest = ring::digest::digest(&ring::digest::SHA256, secret.as_bytes());
        Self(digest.as_ref().try_into().expect("SHA-256 has 32 bytes"))
    }
}

#[derive(Clone)]
pub struct Token {
    pub id: TokenId,
    pub digest: Digest,
    pub name: Name,
    pub role: Role,
    /// For a browser's session, the token that signed it in.
    pub parent: Option<TokenId>,
    pub created: Timestamp,
    pub expires: Option<Timestamp>,
}

impl Store {
    /// It gets the next id, whatever it had.
    pub fn add_token(&self, token: Token) -> Result<Token> {
        let Token { digest, name, role, parent, created, expires, .. } = &token;
        let (created, expires) = (created.as_microsecond(), expires.map(Timestamp::as_microsecond));
        self.write(
            "INSERT INTO tokens VALUES (NULL, ?, ?, ?, ?, ?, ?, NULL)",
            params![digest.0, &**name, <&str>::from(role), parent.map(|id| id.0), created, expires],
        )?;
        Ok(Token { id: TokenId(self.connection.last_insert_rowid()), ..token })
    }

    /// Oldest first, each with whether it has been revoked.
    pub fn tokens(&self) -> Result<Vec<(Token, bool)>> {
        let sql = "SELECT id, sha256, name, role, parent, created, expires, revoked NOTNULL FROM tokens ORDER BY id";
        self.rows(sql, [], |row| {
            let token = Token {
                id: TokenId(row.get(0)?),
                digest: Digest(row.get(1)?),
                name: row.get_ref(2)?.as_str()?.into(),
                role: row.get_ref(3)?.as_str()?.parse()?,
                parent: row.get::<_, Option<_>>(4)?.map(TokenId),
                created: Timestamp::from_microsecond(row.get(5)?)?,
                expires: row.get::<_, Option<_>>(6)?.map(Timestamp::from_microsecond).transpose()?,
            };
            Ok((token, row.get(7)?))
        })
    }

    /// With its sessions.
    pub fn revoke_token(&self, id: TokenId) -> Result<()> {
        let sql = "UPDATE tokens SET revoked = ?2 WHERE (id = ?1 OR parent = ?1) AND revoked ISNULL";
        self.write(sql, [id.0, Timestamp::now().as_microsecond()]).map(drop)
    }

    /// Those that were revoked or expired before `cutoff`. Returns what it has removed.
    pub fn forget_ended_tokens(&self, cutoff: Timestamp) -> Result<Vec<Digest>> {
        let sql = "SELECT sha256, id FROM tokens WHERE revoked < ?1 OR expires < ?1";
        self.forget(self.rows(sql, [cutoff.as_microsecond()], digest_and_id)?)
    }

    /// All but the latest `kept` that the token has signed in. Returns what it has removed.
    pub fn forget_sessions(&self, parent: TokenId, kept: usize) -> Result<Vec<Digest>> {
        let sql = "SELECT sha256, id FROM tokens WHERE parent = ? ORDER BY id DESC LIMIT -1 OFFSET ?";
        self.forget(self.rows(sql, params![parent.0, kept], digest_and_id)?)
    }

    fn forget(&self, tokens: Vec<(Digest, i64)>) -> Result<Vec<Digest>> {
        let forget = |(digest, id)| self.write("DELETE FROM tokens WHERE id = ?", [id]).map(|_| digest);
        tokens.into_iter().map(forget).collect()
    }
}

fn digest_and_id(row: &Row<'_>) -> Result<(Digest, i64)> {
    Ok((Digest(row.get(0)?), row.get(1)?))
}
