//! The server's side of an agent's WebSocket.

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use axum::extract::ws::{Message, WebSocket};
use futures_util::stream::{SplitSink, SplitStream};
use futures_util::{SinkExt, StreamExt};
use ohm_cellstate::Time;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::timeout;

use super::access::Key;
use super::links::{self, Link, Outgoing};
use super::{App, agent_news};
use crate::protocol::{self, FULL_MESSAGE_BYTES, LogReply, ToAgent, ToServer, Users};

const HELLO_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(60);

type LogWaiters = Mutex<FxHashMap<u64, oneshot::Sender<LogReply>>>;

pub async fn serve(app: Arc<App>, key: Arc<Key>, socket: WebSocket) {
    let (mut sink, mut stream) = socket.split();
    let (link, outbox) = Link::new();
    let mut users = app.keyring.users.subscribe();
    let greeting = ToAgent::Greeting {
        cell: app.cell_id,
        terms: app.config.terms,
        users: users.borrow_and_update().clone(),
    };
    let greeting = protocol::encode_all([greeting]);
    _ = sink.send(Message::binary(greeting)).await;
    let Ok(Ok(mut items)) = timeout(HELLO_TIMEOUT, receive(&mut stream)).await else { return };
    let (Some(ToServer::Hello(hello)), Ok(())) = (items.pop(), key.check()) else { return };

    let name = hello.nodes.first().map(|node| node.name.clone()).unwrap_or_default();
    let (mut last_contact, _presence) = (app.clock.now(), app.metrics.count_agent());
    agent_news::hello(&app.recorder, &link, hello);
    // Reading and writing go on side by side, so that two full sockets cannot wait for each other.
    let log_waiters = LogWaiters::default();
    let ended = tokio::select! {
        ended = listen(&app, &link, &mut stream, &log_waiters, &mut last_contact) => ended,
        ended = speak(&mut sink, outbox, &log_waiters) => ended,
        ended = tell_of_users(&link, users) => ended,
        lapsed = key.lapse() => Err(lapsed.into()),
        () = app.stopping.cancelled() => return,
    };
    if let Err(cause) = ended {
        tracing::info!("the link to node {name} has ended: {cause:#}");
    }
    agent_news::hang_up(&app.recorder, link, last_contact);
}

async fn tell_of_users(link: &Link, mut users: watch::Receiver<Users>) -> Result<()> {
    loop {
        users.changed().await?;
        link.send([ToAgent::Users(users.borrow_and_update().clone())]);
    }
}

async fn receive(stream: &mut SplitStream<WebSocket>) -> Result<Vec<ToServer>> {
    loop {
        match stream.next().await {
            Some(Ok(Message::Binary(message))) => return Ok(protocol::decode(&message)?),
            None | Some(Err(_) | Ok(Message::Close(_))) => bail!("its agent has gone"),
            Some(_) => {}
        }
    }
}

async fn listen(
    app: &App,
    link: &Arc<Link>,
    stream: &mut SplitStream<WebSocket>,
    log_waiters: &LogWaiters,
    last_contact: &mut Time,
) -> Result<()> {
    loop {
        let items = timeout(app.config.terms.silence().into(), receive(stream))
            .await
            .ok()
            .context("its agent has gone silent")??;
        *last_contact = app.clock.now();
        for item in items {
            match item {
                ToServer::Heartbeat { sent, reading } => {
                    agent_news::heartbeat(&app.recorder, link, sent, reading)
                }
                ToServer::Ended(results) => agent_news::results(&app.recorder, link, results),
                ToServer::Candidates(attempts) => agent_news::candidates(&app.recorder, link, attempts),
                ToServer::Samples(samples) => {
                    app.schedulers.hear(samples.iter().map(|sample| sample.signal).collect());
                    link.telemetry.lock().samples =
                        samples.into_iter().map(|sample| (sample.signal.attempt, sample)).collect();
                }
                ToServer::Accounts(accounts) => {
                    let link = link.clone();
                    app.recorder.tell(move |editor| links::set_accounts(editor, &link, accounts), |(), _| {});
                }
                ToServer::Logs { request, reply } => {
                    if let Some(waiter) = log_waiters.lock().remove(&request) {
                        _ = waiter.send(reply);
                    }
                }
                ToServer::Hello(_) => bail!("its agent said hello twice"),
            }
        }
    }
}

async fn speak(
    sink: &mut SplitSink<WebSocket, Message>,
    mut outbox: mpsc::UnboundedReceiver<Outgoing>,
    log_waiters: &LogWaiters,
) -> Result<()> {
    let (mut ready, mut message, mut request) = (Vec::new(), Vec::new(), 0);
    while outbox.recv_many(&mut ready, usize::MAX).await > 0 {
        for outgoing in ready.drain(..) {
            let items = match outgoing {
                Outgoing::Items(items) => items,
                Outgoing::ReadLogs(reads, waiter) => {
                    request += 1;
                    log_waiters.lock().insert(request, waiter);
                    vec![ToAgent::ReadLogs { request, reads }]
                }
                Outgoing::Replaced => return Ok(()),
            };
            for item in items {
                protocol::encode(&item, &mut message);
                let is_last = matches!(item, ToAgent::Refused { .. } | ToAgent::Dismissed);
                if is_last || message.len() >= FULL_MESSAGE_BYTES {
                    sink.send(Message::binary(std::mem::take(&mut message))).await?;
                }
                if is_last {
                    // Closing now could reset the connection before the agent has read why. It hangs up itself.
                    tokio::time::sleep(HELLO_TIMEOUT).await;
                    return Ok(());
                }
            }
        }
        if !message.is_empty() {
            sink.send(Message::binary(std::mem::take(&mut message))).await?;
        }
    }
    Ok(())
}
