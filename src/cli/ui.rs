//! `ohm ui`.

use anyhow::Result;
use jiff::Timestamp;
use serde::Serialize;

use super::client::Client;
use super::output::{Output, note};
use crate::api::Ticket;

#[derive(Serialize)]
struct Link {
    url: String,
    expires: Timestamp,
}

/// The ticket is in the fragment, which a browser sends to no server and no proxy.
pub async fn print_link(client: &Client, output: Output) -> Result<()> {
    let Ticket { ticket, expires } = client.post(&["tickets"]).await?;
    let url = format!("{}/#ticket={ticket}", client.url().trim_end_matches('/'));
    output.print(&Link { url, expires }, |link| link.url.clone())?;
    note("ohm: open this link in a browser; it signs in as you, once, within 10 minutes");
    Ok(())
}
