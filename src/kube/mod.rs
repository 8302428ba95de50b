//! Kubernetes mode: the cluster is the store, and the cell a mirror of it that lasts for one term as leader.

mod api;
mod desk;
mod driver;
mod objects;
mod rules;
mod settings;

use std::sync::Arc;

use anyhow::Result;

pub use self::api::Connection;
use self::api::{Term, Writer};
pub use self::desk::{Desk, Role, Whereabouts};
use self::driver::{Driver, Feed, Meters};
use self::rules::Rules;
pub use self::settings::Settings;
use crate::server::Host;

/// Leads whenever it can, until `stop` is ready.
pub async fn schedule(
    connection: Connection,
    settings: Settings,
    host: Host,
    desk: Arc<Desk>,
    stop: impl Future,
) -> Result<()> {
    // Lists and bursts leave much garbage, and here memory is scarcer than the time to give it back at once.
    mimalloc::option_set(mimalloc::sys::mi_option_purge_delay, 0);
    connection.register_metrics(host.registry())?;
    let (meters, election) = (Meters::new(host.registry())?, settings.election());
    let mut stop = std::pin::pin!(stop);
    loop {
        let term = match settings.lease.enabled {
            true => tokio::select! {
                term = Term::campaign(&connection, &election) => term,
                _ = &mut stop => return Ok(()),
            },
            false => Term::unopposed(),
        };
        // Only now, so that what is listed includes all that the last leader did.
        let mut feed = Feed::start(&connection, &settings, &meters);
        let writer = Writer::start(&connection, &term, settings.events, feed.answers());
        let rules = host.refit(Rules::install).await?;
        let mut driver = Driver::new(settings.clone(), host.clone(), rules, writer.clone(), meters.clone());
        desk.begin_term(feed.post());
        let lead = async {
            feed.await_lists().await;
            driver.step(&mut feed);
            desk.set_role(Role::Leader);
            tracing::info!(
                "scheduling the pods of {} that name {:?}",
                connection.address(),
                settings.scheduler_name
            );
            driver.run(&mut feed).await
        };
        tokio::select! {
            () = lead => {}
            () = term.lost() => {}
            _ = &mut stop => {
                writer.finish().await;
                term.resign().await;
                return Ok(());
            }
        }
        desk.set_role(Role::Standby);
        driver.clear(&mut feed);
    }
}
