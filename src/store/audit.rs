//! The audit record: who changed what, and when.

use std::net::IpAddr;

use anyhow::Result;
use jiff::Timestamp;
use rusqlite::params;

use super::Store;
use crate::api::{Action, AuditEntry, AuditQuery, TokenId};

/// A routine entry goes once so many of any kind have followed it.
const MOST_ROUTINE: i64 = 1_000_000;
const MOST_OTHERS: i64 = 100_000;
const TRIM_EVERY: i64 = 1000;
const LONGEST_SUBJECT: usize = 300;

/// Who made a call.
pub struct Author<'a> {
    pub user: &'a str,
    pub token: TokenId,
    pub address: IpAddr,
}

impl Store {
    pub fn audit(
        &self,
        Author { user, token, address }: Author<'_>,
        action: Action,
        subject: &str,
    ) -> Result<()> {
        let (time, kind) = (Timestamp::now().as_microsecond(), <&str>::from(action));
        let subject = &subject[..subject.floor_char_boundary(LONGEST_SUBJECT)];
        self.write(
            "INSERT INTO audit VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)",
            params![time, user, token.0, address.to_string(), kind, subject, action.is_routine()],
        )?;
        let number = self.connection.last_insert_rowid();
        if number % TRIM_EVERY == 0 { self.trim_audit(number) } else { Ok(()) }
    }

    fn trim_audit(&self, latest: i64) -> Result<()> {
        self.write(
            "DELETE FROM audit WHERE number > ?1 - ?2 AND number <= ?1 AND is_routine",
            [latest - MOST_ROUTINE, TRIM_EVERY],
        )?;
        let sql = "DELETE FROM audit WHERE NOT is_routine AND number <=
            (SELECT number FROM audit WHERE NOT is_routine ORDER BY number DESC LIMIT 1 OFFSET ?)";
        self.write(sql, [MOST_OTHERS]).map(drop)
    }

    /// The newest first.
    pub fn audit_entries(&self, query: &AuditQuery, limit: usize) -> Result<Vec<AuditEntry>> {
        let by_index = if query.action.is_none_or(Action::is_routine) { "" } else { "AND NOT is_routine" };
        let sql = format!(
            "SELECT number, time, user, token, address, action, subject FROM audit
            WHERE number < ?1 AND (?2 ISNULL OR user = ?2) AND (?3 ISNULL OR action = ?3) {by_index}
            ORDER BY number DESC LIMIT ?4"
        );
        let (before, action) = (query.before.unwrap_or(i64::MAX), query.action.map(<&str>::from));
        self.rows(&sql, params![before, query.user, action, limit], |row| {
            Ok(AuditEntry {
                number: row.get(0)?,
                time: Timestamp::from_microsecond(row.get(1)?)?,
                user: row.get_ref(2)?.as_str()?.into(),
                token: TokenId(row.get(3)?),
                address: row.get_ref(4)?.as_str()?.parse()?,
                action: row.get_ref(5)?.as_str()?.parse()?,
                subject: row.get(6)?,
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_submissions_is_bounded_and_spares_what_admins_did() {
        let store = Store::blank("/nonexistent".as_ref()).unwrap();
        let record = |action| {
            let author = Author { user: "ann", token: TokenId(1), address: [127, 0, 0, 1].into() };
            store.audit(author, action, &"é".repeat(LONGEST_SUBJECT)).unwrap();
        };
        let kept = || {
            let all = AuditQuery { user: None, action: None, before: None, limit: None };
            store.audit_entries(&all, usize::MAX >> 1).unwrap()
        };
        record(Action::CreateToken);
        (1..TRIM_EVERY).for_each(|_| record(Action::Submit));
        // As if all those between had been made.
        let skip_to = "UPDATE audit SET number = ? WHERE number = ?";
        store.write(skip_to, [MOST_ROUTINE + TRIM_EVERY - 2, TRIM_EVERY]).unwrap();
        record(Action::Cancel);
        assert_eq!(kept().len() as i64, TRIM_EVERY + 1);
        record(Action::Retry);
        assert_eq!(
            Vec::from_iter(kept().iter().map(|entry| entry.action)),
            [Action::Retry, Action::Cancel, Action::Submit, Action::CreateToken]
        );
        assert_eq!(kept()[0].subject.len(), LONGEST_SUBJECT);
    }
}
