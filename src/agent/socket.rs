//! The agent's WebSocket to the server, over TLS or plain on loopback.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use futures_util::{SinkExt, StreamExt};
use http::StatusCode;
use http::header::AUTHORIZATION;
use reqwest::Url;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_tungstenite::tungstenite::client::IntoClientRequest;
use tokio_tungstenite::tungstenite::protocol::WebSocketConfig;
use tokio_tungstenite::tungstenite::{self, Message};
use tokio_tungstenite::{WebSocketStream, client_async_with_config};
use tokio_util::either::Either;

use crate::api::Problem;
use crate::home::Access;
use crate::protocol::{self, MAX_MESSAGE_BYTES, ToAgent, ToServer};
use crate::tls;

/// While packets are lost, Linux asks ever more rarely. A new attempt notices sooner that they no longer are.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// The server will never take this agent, so trying again is pointless.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct TurnedAway(pub String);

type Stream = Either<TcpStream, TlsStream<TcpStream>>;

pub struct Socket(WebSocketStream<Stream>);

impl Socket {
    pub async fn connect(access: &Access) -> Result<Self> {
        let unusable = |error: anyhow::Error| TurnedAway(format!("{error:#}"));
        let (tls, address) = (access.tls().map_err(unusable)?, access.address()?);
        let stream = open(&address, tls).await.map_err(|error| {
            let cause = format!("cannot reach {}: {error}", access.url);
            let inner =
                error.downcast_ref::<std::io::Error>().and_then(|error| error.get_ref()?.downcast_ref());
            match inner {
                Some(rustls::Error::InvalidCertificate(_) | rustls::Error::Other(_)) => {
                    TurnedAway(cause).into()
                }
                _ => anyhow!(cause),
            }
        })?;
        let (host, base) = (address.authority(), address.path().trim_end_matches('/'));
        let mut request = format!("ws://{host}{base}{}", protocol::PATH).into_client_request()?;
        request.headers_mut().insert(AUTHORIZATION, format!("Bearer {}", access.token).parse()?);
        let config = WebSocketConfig::default()
            .max_message_size(Some(MAX_MESSAGE_BYTES))
            .max_frame_size(None)
            .read_buffer_size(16 << 10);
        let response = match client_async_with_config(request, stream, Some(config)).await {
            Ok((socket, _)) => return Ok(Self(socket)),
            Err(tungstenite::Error::Http(response)) => response,
            Err(error) => bail!("cannot reach {}: {error}", access.url),
        };
        let problem = response.body().as_ref().and_then(|body| serde_json::from_slice::<Problem>(body).ok());
        let (url, cause) =
            (&access.url, problem.map_or_else(|| response.status().to_string(), |problem| problem.detail));
        match response.status() {
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => bail!(TurnedAway(format!(
                "{url} refused the token ({cause}); an agent needs the one in the server's join.json"
            ))),
            StatusCode::NOT_FOUND => bail!(TurnedAway(format!(
                "{url} does not speak this agent's protocol; run the same version of ohm on both"
            ))),
            _ => bail!("cannot reach {url}: {cause}"),
        }
    }

    pub async fn send(&mut self, items: &[ToServer]) -> Result<()> {
        Ok(self.0.send(Message::binary(protocol::encode_all(items))).await?)
    }

    pub async fn receive(&mut self) -> Result<Vec<ToAgent>> {
        loop {
            match self.0.next().await.transpose().map_err(|error| anyhow!("{error}"))? {
                Some(Message::Binary(message)) => return Ok(protocol::decode(&message)?),
                None | Some(Message::Close(_)) => bail!("the server closed the link"),
                Some(_) => {}
            }
        }
    }
}

async fn open(address: &Url, tls: Option<rustls::ClientConfig>) -> Result<Stream> {
    let (host, port) = address.host_str().zip(address.port_or_known_default()).context("it names no host")?;
    let connect = tokio::time::timeout(CONNECT_TIMEOUT, TcpStream::connect(format!("{host}:{port}")));
    let stream = connect.await.context("it does not answer")??;
    stream.set_nodelay(true)?;
    Ok(match tls {
        Some(tls) => {
            Either::Right(TlsConnector::from(Arc::new(tls)).connect(tls::server_name(host)?, stream).await?)
        }
        None => Either::Left(stream),
    })
}
