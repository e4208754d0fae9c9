//! Watch caches. They hold a trimmed view of each object as MessagePack, in less than a third of a struct's memory.

use std::{
    collections::{HashMap, HashSet},
    fmt::Debug,
    hash::{DefaultHasher, Hash, Hasher},
    sync::{Arc, OnceLock},
};

use futures::StreamExt;
use kube::{
    Api, Resource,
    runtime::watcher::{Config, Event},
};
use parking_lot::{Mutex, RwLock};
use serde::{Serialize, de::DeserializeOwned};
use tokio::sync::oneshot;

use super::{ObjectKey, Tasks};
use crate::{
    api::Object,
    client::{self, Lean},
};

/// The server ends each watch after this long. kube takes one that is silent for 5 s more to be dead, and reconnects.
pub(super) const WATCH_SECONDS: u32 = 25;

/// Gets the old and the new view of an object.
type Handler<V> = Box<dyn Fn(&ObjectKey, Option<&V>, Option<&V>) + Send + Sync>;

/// Holds a `V` for each object of kind `K`.
pub struct Cache<K, V = K> {
    entries: RwLock<HashMap<ObjectKey, Entry>>,
    view: fn(K) -> V,
    on_change: OnceLock<Handler<V>>,
}

struct Entry {
    view: Box<[u8]>,
    uid: u64,
    resource_version: u64,
    /// Whether the list in progress has shown the object. Those that it never shows were deleted while no watch ran.
    listed: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Source {
    List,
    Watch,
    /// The response to a get or a write.
    Response,
}

pub fn digest(value: &impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

impl<K, V> Cache<K, V>
where
    K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
    V: Serialize + DeserializeOwned + 'static,
{
    pub fn new(view: fn(K) -> V) -> Arc<Self> {
        Arc::new(Self { entries: RwLock::default(), view, on_change: OnceLock::new() })
    }

    pub fn get(&self, key: &ObjectKey) -> Option<V> {
        rmp_serde::from_slice(&self.entries.read().get(key)?.view).ok()
    }

    pub fn keys(&self) -> Vec<ObjectKey> {
        self.entries.read().keys().cloned().collect()
    }

    /// Stores an object from a response, so that the next reconcile does not act on the version before it.
    pub fn record(&self, object: &K) {
        self.put(object.clone(), Source::Response);
    }

    /// Keeps the cache up to date from now on, and returns once it holds the first list. Call it once.
    ///
    /// `on_change` runs for each change of a view, in order, with this cache locked. `on_error` runs each time the
    /// list or the watch fails.
    pub async fn watch(
        self: &Arc<Self>,
        tasks: &Tasks,
        (api, config): (Api<Lean<K>>, Config),
        on_change: impl Fn(&ObjectKey, Option<&V>, Option<&V>) + Send + Sync + 'static,
        on_error: impl Fn() + Send + 'static,
    ) {
        self.on_change.get_or_init(|| Box::new(on_change));
        let (synced, is_synced) = oneshot::channel();
        let (cache, list_again, resource) = (self.clone(), tasks.list_again.clone(), api.resource_url().to_owned());
        tasks.spawn_essential(format!("the watch on {resource}"), async move {
            let mut synced = Some(synced);
            let start = || client::watch(api.clone(), config.clone().page_size(200).timeout(WATCH_SECONDS));
            let (mut events, mut is_outdated) = (start(), Box::pin(list_again.notified()));
            loop {
                let event = tokio::select! {
                    event = events.next() => event,
                    () = &mut is_outdated => {
                        (events, is_outdated) = (start(), Box::pin(list_again.notified()));
                        continue;
                    }
                };
                let Some(event) = event else { return };
                match event {
                    Ok(event) => {
                        let synced = synced.take_if(|_| matches!(event, Event::InitDone));
                        cache.apply(event);
                        synced.map(|synced| synced.send(()));
                    }
                    Err(error) => {
                        tracing::warn!("cannot watch {resource}: {}", client::describe(&error));
                        on_error();
                    }
                }
            }
        });
        // A task that has ended first ends the manager.
        if is_synced.await.is_err() {
            std::future::pending().await
        }
    }

    fn apply(&self, event: Event<Lean<K>>) {
        let put = |object: Lean<K>, source| match object.0 {
            Ok(object) => self.put(object, source),
            Err(metadata) => {
                let (namespace, name) = (metadata.namespace, metadata.name);
                tracing::warn!(namespace, name, "skipping a {} that cannot be decoded", std::any::type_name::<K>());
            }
        };
        match event {
            Event::Init => self.entries.write().values_mut().for_each(|entry| entry.listed = false),
            Event::InitApply(object) => put(object, Source::List),
            Event::InitDone => {
                let deleted: Vec<_> =
                    self.entries.read().iter().filter(|(_, entry)| !entry.listed).map(|(key, _)| key.clone()).collect();
                deleted.iter().for_each(|key| self.remove(key));
            }
            Event::Apply(object) => put(object, Source::Watch),
            Event::Delete(object) => self.remove(&ObjectKey::of(&object)),
        }
    }

    fn put(&self, object: K, source: Source) {
        let key = ObjectKey::of(&object);
        let uid = digest(&object.meta().uid);
        let resource_version = object.revision().unwrap_or(0);
        // The watch repeats each of our own writes.
        if source == Source::Watch
            && let Some(known) = self.entries.write().get_mut(&key)
            && (known.uid, known.resource_version) == (uid, resource_version)
            && resource_version != 0
        {
            known.listed = true;
            return;
        }
        let view = (self.view)(object);
        let Ok(encoded) = rmp_serde::to_vec_named(&view) else { return };

        let mut entries = self.entries.write();
        let old = entries.get(&key);
        let is_outdated = match source {
            // A restored etcd may have lower resource versions.
            Source::List => false,
            Source::Watch => old.is_some_and(|old| old.uid == uid && resource_version < old.resource_version),
            // Only the watch adds objects: a slow response must not bring back one that has been deleted since.
            Source::Response => old.is_none_or(|old| old.uid != uid || resource_version <= old.resource_version),
        };
        if is_outdated {
            return;
        }
        if old.is_none_or(|old| *old.view != *encoded) {
            self.notify(&key, old, Some(&view));
        }
        let listed = source != Source::Response || old.is_some_and(|old| old.listed);
        entries.insert(key, Entry { view: encoded.as_slice().into(), uid, resource_version, listed });
    }

    fn remove(&self, key: &ObjectKey) {
        let mut entries = self.entries.write();
        if let Some(old) = entries.remove(key) {
            self.notify(key, Some(&old), None);
        }
    }

    fn notify(&self, key: &ObjectKey, old: Option<&Entry>, new: Option<&V>) {
        if let Some(on_change) = self.on_change.get() {
            let old: Option<V> = old.and_then(|old| rmp_serde::from_slice(&old.view).ok());
            on_change(key, old.as_ref(), new);
        }
    }
}

/// A secondary index: for the key of one object, the names of the objects that refer to it.
#[derive(Default)]
pub struct Index(Mutex<HashMap<ObjectKey, HashSet<Box<str>>>>);

impl Index {
    /// Moves a name from one key to another.
    pub fn update(&self, name: &str, from: Option<&ObjectKey>, to: Option<&ObjectKey>) {
        let mut index = self.0.lock();
        if let Some(from) = from
            && let Some(names) = index.get_mut(from)
            && names.remove(name)
            && names.is_empty()
        {
            index.remove(from);
        }
        if let Some(to) = to {
            index.entry(to.clone()).or_default().insert(name.into());
        }
    }

    pub fn is_empty_for(&self, key: &ObjectKey) -> bool {
        !self.0.lock().contains_key(key)
    }

    pub fn names(&self, key: &ObjectKey) -> Vec<Box<str>> {
        self.0.lock().get(key).into_iter().flatten().cloned().collect()
    }
}
