//! Lists a kind, then follows its changes.

use std::time::{Duration, Instant};

use bytes::BytesMut;
use http::StatusCode;
use http_body_util::BodyExt;
use kube::core::Status;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;
use tokio::time::sleep;
use tokio_util::codec::{Decoder, LinesCodec};

use super::ObjectRef;
use super::connection::{Call, Connection, Purpose, READ_TIMEOUT, within};
use super::failure::{Failure, jittered};

const PAGE_SIZE: usize = 500;
/// Just over the API server's own limit.
const PAGE_TIMEOUT: Duration = Duration::from_secs(65);
const WATCH_LENGTH: Duration = Duration::from_secs(8 * 60);
/// Bookmarks come once a minute.
const LONGEST_SILENCE: Duration = Duration::from_secs(90);
/// A server that ends every watch at once is not called in a tight loop.
const SHORTEST_WATCH: Duration = Duration::from_secs(1);
const ABSENT_KIND_POLL: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::IntoStaticStr, strum::VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum Kind {
    /// All but those that have finished: to finish is to be deleted.
    Pods,
    FailedPods,
    Nodes,
    Namespaces,
    Claims,
    Volumes,
    StorageClasses,
    CsiNodes,
    VolumeAttachments,
    DisruptionBudgets,
    PluginGroups,
    VolcanoGroups,
}

impl Kind {
    /// Ready for more parameters.
    fn query(self) -> &'static str {
        match self {
            Self::Pods => "/api/v1/pods?fieldSelector=status.phase!%3DSucceeded,status.phase!%3DFailed&",
            Self::FailedPods => "/api/v1/pods?fieldSelector=status.phase%3DFailed&",
            Self::Nodes => "/api/v1/nodes?",
            Self::Namespaces => "/api/v1/namespaces?",
            Self::Claims => "/api/v1/persistentvolumeclaims?",
            Self::Volumes => "/api/v1/persistentvolumes?",
            Self::StorageClasses => "/apis/storage.k8s.io/v1/storageclasses?",
            Self::CsiNodes => "/apis/storage.k8s.io/v1/csinodes?",
            Self::VolumeAttachments => "/apis/storage.k8s.io/v1/volumeattachments?",
            Self::DisruptionBudgets => "/apis/policy/v1/poddisruptionbudgets?",
            Self::PluginGroups => "/apis/scheduling.x-k8s.io/v1alpha1/podgroups?",
            Self::VolcanoGroups => "/apis/scheduling.volcano.sh/v1beta1/podgroups?",
        }
    }

    fn is_custom(self) -> bool {
        matches!(self, Self::PluginGroups | Self::VolcanoGroups)
    }

    fn name(self) -> &'static str {
        self.into()
    }
}

#[derive(Debug)]
pub enum Update<T> {
    /// All that there are. It comes first, and again whenever changes were missed.
    Listed(Vec<Result<T, Unreadable>>),
    Changed(Result<T, Unreadable>),
    Deleted(Result<T, Unreadable>),
}

#[derive(Debug)]
pub struct Unreadable(pub ObjectRef);

/// A point in a kind's history. It is opaque.
#[derive(Deserialize)]
struct Version(String);

#[derive(Deserialize)]
struct Described<M> {
    metadata: M,
}

#[derive(Deserialize)]
struct Position {
    #[serde(rename = "resourceVersion")]
    version: Version,
    #[serde(default, rename = "continue")]
    next_page: String,
}

#[derive(Deserialize)]
struct Page<'a> {
    metadata: Position,
    #[serde(borrow)]
    items: Option<Vec<&'a RawValue>>,
}

#[derive(Deserialize)]
struct Line<'a> {
    #[serde(rename = "type")]
    news: News,
    #[serde(borrow)]
    object: &'a RawValue,
}

#[derive(Deserialize)]
#[serde(rename_all = "UPPERCASE")]
enum News {
    Added,
    Modified,
    Deleted,
    Bookmark,
    Error,
}

struct Watcher<'a, F> {
    connection: &'a Connection,
    kind: Kind,
    deliver: F,
    /// Where to go on from. Without one, the next step is a list.
    version: Option<Version>,
    /// How many have come in a row.
    failures: u32,
    has_listed: bool,
    is_absent: bool,
}

impl Connection {
    /// Never returns. A custom kind that is not installed has no objects, until it is.
    pub async fn watch<T: DeserializeOwned>(&self, kind: Kind, deliver: impl FnMut(Update<T>)) {
        let mut watcher = Watcher {
            connection: self,
            kind,
            deliver,
            version: None,
            failures: 0,
            has_listed: false,
            is_absent: false,
        };
        loop {
            let step = if watcher.version.is_some() { watcher.follow().await } else { watcher.list().await };
            if let Err(failure) = step {
                sleep(watcher.recover(&failure)).await;
            }
        }
    }
}

impl<F> Watcher<'_, F> {
    /// No version is asked for, so the list is never older than anything that was seen before.
    async fn list<T: DeserializeOwned>(&mut self) -> Result<(), Failure>
    where
        F: FnMut(Update<T>),
    {
        let (mut objects, mut parameters) = (Vec::new(), format!("limit={PAGE_SIZE}"));
        let version = loop {
            let call = Call::get(Purpose::List, format!("{}{parameters}", self.kind.query()));
            let body = match self.connection.call(call, PAGE_TIMEOUT).await {
                // The pages took longer than history lasts, and would again.
                Err(failure) if failure.is(StatusCode::GONE) && !parameters.is_empty() => {
                    (objects, parameters) = Default::default();
                    continue;
                }
                body => body?,
            };
            let page: Page = serde_json::from_slice(&body).map_err(Failure::broken)?;
            for item in page.items.unwrap_or_default() {
                objects.push(self.read(item)?);
            }
            match page.metadata.next_page.as_str() {
                "" => break page.metadata.version,
                token => parameters = format!("limit={PAGE_SIZE}&continue={}", escaped(token)),
            }
        };
        self.connection.metrics().lists.with_label_values(&[self.kind.name()]).inc();
        (self.version, self.has_listed, self.is_absent) = (Some(version), true, false);
        (self.deliver)(Update::Listed(objects));
        Ok(())
    }

    /// Until the server ends the watch, or its connection is no longer trusted.
    async fn follow<T: DeserializeOwned>(&mut self) -> Result<(), Failure>
    where
        F: FnMut(Update<T>),
    {
        let Some(Version(version)) = &self.version else { return Ok(()) };
        let path = format!(
            "{}watch=true&allowWatchBookmarks=true&timeoutSeconds={}&resourceVersion={}",
            self.kind.query(),
            jittered(WATCH_LENGTH).as_secs(),
            escaped(version)
        );
        let (began, mut replaced) = (Instant::now(), std::pin::pin!(self.connection.replaced()));
        let mut body = self.connection.stream(Call::get(Purpose::Watch, path), READ_TIMEOUT).await?;
        let (mut unread, mut lines) = (BytesMut::new(), LinesCodec::new());
        loop {
            let frame = tokio::select! {
                frame = within(LONGEST_SILENCE, body.frame()) => frame.ok().flatten(),
                () = &mut replaced => None,
            };
            let Some(frame) = frame else { break };
            unread.extend_from_slice(&frame.map_err(Failure::broken)?.into_data().unwrap_or_default());
            while let Some(line) = lines.decode(&mut unread).map_err(Failure::broken)? {
                // To resume would only bring the same line again.
                self.hear(&line).inspect_err(|failure| {
                    self.version.take_if(|_| matches!(failure, Failure::Broken(_)));
                })?;
                self.failures = 0;
            }
        }
        sleep(SHORTEST_WATCH.saturating_sub(began.elapsed())).await;
        Ok(())
    }

    fn hear<T: DeserializeOwned>(&mut self, line: &str) -> Result<(), Failure>
    where
        F: FnMut(Update<T>),
    {
        let Line { news, object } = parse(line)?;
        let update = match news {
            News::Added | News::Modified => Some(Update::Changed(self.read(object)?)),
            News::Deleted => Some(Update::Deleted(self.read(object)?)),
            News::Bookmark => None,
            News::Error => {
                let status: Box<Status> = parse(object.get())?;
                let code = StatusCode::from_u16(status.code).map_err(Failure::broken)?;
                let retry_after_s = status.details.as_ref().map_or(0, |details| details.retry_after_seconds);
                let retry_after = Duration::from_secs(retry_after_s.into());
                return Err(Failure::Rejected { code, status, retry_after });
            }
        };
        self.version = Some(parse::<Described<Position>>(object.get())?.metadata.version);
        update.into_iter().for_each(&mut self.deliver);
        Ok(())
    }

    fn read<T: DeserializeOwned>(&self, object: &RawValue) -> Result<Result<T, Unreadable>, Failure> {
        let error = match serde_json::from_str(object.get()) {
            Ok(object) => return Ok(Ok(object)),
            Err(error) => error.to_string(),
        };
        let (object, kind) = (parse::<Described<ObjectRef>>(object.get())?.metadata, self.kind.name());
        self.connection.metrics().unreadable.with_label_values(&[kind]).inc();
        self.connection.complain("unreadable", format_args!("cannot understand {object} of {kind}: {error}"));
        Ok(Err(Unreadable(object)))
    }

    /// Returns how long to wait.
    fn recover<T>(&mut self, failure: &Failure) -> Duration
    where
        F: FnMut(Update<T>),
    {
        let kind = self.kind.name();
        let is_uninstalled = self.kind.is_custom() && failure.is(StatusCode::NOT_FOUND);
        // The second is what a server says after etcd was restored from a backup.
        let has_expired = failure.is(StatusCode::GONE) || failure.has_cause("ResourceVersionTooLarge");
        if has_expired {
            tracing::info!("the watch of {kind} has expired; listing them again");
        } else if !is_uninstalled {
            self.connection.complain(kind, format_args!("cannot watch {kind}: {failure}"));
        }
        if has_expired || is_uninstalled {
            self.version = None;
        }
        // Gangs may have been left out of the role, and should not then keep all other pods waiting.
        if is_uninstalled || self.kind.is_custom() && !self.has_listed && failure.is(StatusCode::FORBIDDEN) {
            if !std::mem::replace(&mut self.is_absent, true) {
                (self.deliver)(Update::Listed(Vec::new()));
            }
            return jittered(ABSENT_KIND_POLL);
        }
        self.failures = self.failures.saturating_add(1);
        failure.pause(self.failures - 1)
    }
}

fn parse<'a, T: Deserialize<'a>>(json: &'a str) -> Result<T, Failure> {
    serde_json::from_str(json).map_err(Failure::broken)
}

fn escaped(value: &str) -> String {
    form_urlencoded::byte_serialize(value.as_bytes()).collect()
}
