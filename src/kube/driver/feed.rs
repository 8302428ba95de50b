//! Everything that the driver hears of, in one line: the watches, answers to its writes, and the cell's commits.

use std::sync::Arc;

use ohm_cellstate::{Batch, Cell, Change};
use rustc_hash::FxHashSet;
use serde::de::DeserializeOwned;
use strum::VariantArray;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::{Driver, Meters};
use crate::kube::Settings;
use crate::kube::api::{Answer, Connection, Kind, ObjectRef, Unreadable, Update};
use crate::kube::objects::{self, Key, Meta, Text};

pub type Call = Box<dyn FnOnce(&mut Driver, &mut Cell) + Send>;

#[derive(Clone)]
pub struct Post {
    calls: mpsc::UnboundedSender<(Option<Kind>, Call)>,
    batches: mpsc::UnboundedSender<Arc<Batch>>,
}

impl Post {
    pub fn call(&self, call: impl FnOnce(&mut Driver, &mut Cell) + Send + 'static) {
        _ = self.calls.send((None, Box::new(call)));
    }

    pub fn sealed(&self, batch: &Arc<Batch>) {
        use Change::*;
        let is_news =
            |change| matches!(change, &Placed(_) | &Stopping { .. } | &Held { .. } | &Configured(_));
        if batch.changes.iter().any(is_news) {
            _ = self.batches.send(batch.clone());
            self.call(|_, _| {});
        }
    }
}

pub struct Feed {
    post: Post,
    inbox: mpsc::UnboundedReceiver<(Option<Kind>, Call)>,
    batches: mpsc::UnboundedReceiver<Arc<Batch>>,
    heard: Vec<(Option<Kind>, Call)>,
    connection: Connection,
    watches: JoinSet<()>,
}

impl Feed {
    /// So that the cell is never locked for long by a flood of changes.
    const CALLS_PER_STEP: usize = 1024;

    pub fn start(connection: &Connection, settings: &Settings, meters: &Meters) -> Self {
        let ((calls, inbox), (sealed, batches)) = (mpsc::unbounded_channel(), mpsc::unbounded_channel());
        let (post, connection) = (Post { calls, batches: sealed }, connection.clone());
        let mut feed = Self { post, inbox, batches, heard: Vec::new(), connection, watches: JoinSet::new() };
        feed.watch(Kind::Pods, |update| Some(Box::new(|driver, cell| driver.hear_of_pods(update, cell))));
        let mut count = meters.refusal_counter(settings.scheduler_name.clone());
        feed.watch(Kind::FailedPods, move |update| {
            count(update);
            None
        });

        macro_rules! mirror {
            ($($kind:ident: $object:ident => $set:expr;)*) => {$(
                feed.mirror(Kind::$kind, |object: &objects::$object| &object.meta, $set);
            )*};
        }
        mirror! {
            Nodes: Node => Driver::set_node;
            DisruptionBudgets: PodDisruptionBudget => Driver::set_budget;
            PluginGroups: PluginsPodGroup => Driver::set_plugins_group;
            VolcanoGroups: VolcanoPodGroup => Driver::set_volcano_group;
            Namespaces: Namespace => |driver, key, new, _| driver.rules.set_namespace(key, new);
            Claims: PersistentVolumeClaim => |driver, key, new, _| driver.rules.set_claim(key, new);
            Volumes: PersistentVolume => |driver, key, new, _| driver.rules.set_volume(key, new);
            StorageClasses: StorageClass => |driver, key, new, _| driver.rules.set_storage_class(key, new);
            CsiNodes: CsiNode => |driver, key, new, _| driver.rules.set_csi_node(key, new);
            VolumeAttachments: VolumeAttachment => |driver, key, new, _| driver.rules.set_attachment(key, new);
        }
        feed
    }

    fn watch<T: DeserializeOwned + Send + 'static>(
        &mut self,
        kind: Kind,
        mut hear: impl FnMut(Update<T>) -> Option<Call> + Send + 'static,
    ) {
        let (connection, calls) = (self.connection.clone(), self.post.calls.clone());
        let deliver = move |update| _ = hear(update).map(|call| calls.send((Some(kind), call)));
        self.watches.spawn(async move { connection.watch(kind, deliver).await });
    }

    /// Calls `set` for each object that has changed, or with nothing if it is gone. One that cannot be read counts
    /// as gone, which at worst keeps pods waiting.
    fn mirror<T: DeserializeOwned + Send + 'static>(
        &mut self,
        kind: Kind,
        meta: fn(&T) -> &Meta,
        set: fn(&mut Driver, &Key, Option<T>, &mut Cell),
    ) {
        let mut known = FxHashSet::<Key>::default();
        let keyed = move |object: Result<T, Unreadable>| match object {
            Ok(object) => (meta(&object).key(), Some(object)),
            Err(Unreadable(ObjectRef { namespace, name, .. })) => {
                (Key { namespace: Text(namespace), name: Text(name) }, None)
            }
        };
        self.watch(kind, move |update| {
            let changes = match update {
                Update::Changed(object) => vec![keyed(object)],
                Update::Deleted(object) => vec![(keyed(object).0, None)],
                Update::Listed(objects) => {
                    let listed = Vec::from_iter(objects.into_iter().map(keyed));
                    listed.iter().for_each(|(key, _)| _ = known.remove(key));
                    known.drain().map(|gone| (gone, None)).chain(listed).collect()
                }
            };
            for (key, object) in &changes {
                _ = if object.is_some() { known.insert(key.clone()) } else { known.remove(key) };
            }
            Some(Box::new(move |driver, cell| {
                changes.into_iter().for_each(|(key, object)| set(driver, &key, object, cell))
            }))
        });
    }

    pub fn post(&self) -> Post {
        self.post.clone()
    }

    pub fn answers(&self) -> impl Fn(Answer) + Send + use<> {
        let post = self.post();
        move |answer| post.call(|driver, cell| driver.hear_answer(answer, cell))
    }

    /// Until every first list is complete. Pods then come last, to find all that they refer to.
    pub async fn await_lists(&mut self) {
        let mut missing = Vec::from_iter(Kind::VARIANTS.iter().filter(|kind| **kind != Kind::FailedPods));
        while !missing.is_empty()
            && let Some((kind, call)) = self.inbox.recv().await
        {
            missing.retain(|other| Some(**other) != kind);
            self.heard.push((kind, call));
        }
        self.heard.sort_by_key(|(kind, _)| *kind == Some(Kind::Pods));
    }

    pub async fn await_calls(&mut self) {
        self.inbox.recv_many(&mut self.heard, Self::CALLS_PER_STEP).await;
    }

    pub(super) fn calls(&mut self) -> impl Iterator<Item = Call> {
        self.heard.drain(..).map(|(_, call)| call)
    }

    pub(super) fn batches(&mut self) -> impl Iterator<Item = Arc<Batch>> {
        std::iter::from_fn(|| self.batches.try_recv().ok())
    }
}
