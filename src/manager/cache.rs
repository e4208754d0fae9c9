//! Caches that hold a trimmed view of each object, as JSON: a third the size of the same view as a struct.

use std::{
    collections::{HashMap, HashSet},
    fmt::Debug,
    hash::{DefaultHasher, Hash, Hasher},
    marker::PhantomData,
    sync::Arc,
};

use futures::StreamExt;
use kube::{
    Api, Resource,
    runtime::watcher::{Config, Event},
};
use parking_lot::{Mutex, RwLock};
use serde::{Serialize, de::DeserializeOwned};
use tokio::sync::oneshot;

use super::{context::Context, queue::Key};
use crate::client::{self, Lean};

pub trait Cached: Resource + Clone + DeserializeOwned + Debug + Send + Sync + 'static {
    type View: Serialize + DeserializeOwned;

    fn cache(ctx: &Context) -> &Cache<Self>;

    fn view(self) -> Self::View;

    /// Called for each change of the view, in order, with the cache locked.
    fn changed(ctx: &Context, key: &Key, old: Option<&Self::View>, new: Option<&Self::View>);

    fn watch_failed(_: &Context) {}
}

pub struct Cache<K> {
    entries: RwLock<HashMap<Key, Entry>>,
    kind: PhantomData<fn() -> K>,
}

struct Entry {
    view: Box<[u8]>,
    uid: u64,
    version: u64,
    /// Whether the list in progress has shown the object, so that those deleted in a gap are noticed.
    listed: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Source {
    List,
    Watch,
    OwnRequest,
}

impl<K> Default for Cache<K> {
    fn default() -> Self {
        Self { entries: RwLock::default(), kind: PhantomData }
    }
}

pub fn digest(value: &impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

impl<K: Cached> Cache<K> {
    pub fn get(&self, key: &Key) -> Option<K::View> {
        serde_json::from_slice(&self.entries.read().get(key)?.view).ok()
    }

    pub fn keys(&self) -> Vec<Key> {
        self.entries.read().keys().cloned().collect()
    }

    fn put(ctx: &Context, object: K, source: Source) {
        let key = Key::of(&object);
        let uid = digest(&object.meta().uid);
        let version = object.meta().resource_version.as_ref().and_then(|version| version.parse().ok()).unwrap_or(0);
        // The watch repeats each of our own writes.
        if source == Source::Watch
            && let Some(known) = K::cache(ctx).entries.write().get_mut(&key)
            && (known.uid, known.version) == (uid, version)
            && version != 0
        {
            known.listed = true;
            return;
        }
        let view = object.view();
        let Ok(json) = serde_json::to_vec(&view) else { return };

        let mut entries = K::cache(ctx).entries.write();
        let old = entries.get(&key);
        let outdated = match source {
            // A restored etcd may have lower versions.
            Source::List => false,
            Source::Watch => old.is_some_and(|old| old.uid == uid && version < old.version),
            // Only the watch adds objects: a slow answer must not bring back one that has been deleted since.
            Source::OwnRequest => old.is_none_or(|old| old.uid != uid || version <= old.version),
        };
        if outdated {
            return;
        }
        if old.is_none_or(|old| *old.view != *json) {
            let old = old.and_then(|old| serde_json::from_slice(&old.view).ok());
            K::changed(ctx, &key, old.as_ref(), Some(&view));
        }
        let listed = source != Source::OwnRequest || old.is_some_and(|old| old.listed);
        entries.insert(key, Entry { view: json.into(), uid, version, listed });
    }

    fn remove(ctx: &Context, key: &Key) {
        let mut entries = K::cache(ctx).entries.write();
        if let Some(old) = entries.remove(key) {
            K::changed(ctx, key, serde_json::from_slice(&old.view).ok().as_ref(), None);
        }
    }

    fn apply(ctx: &Context, event: Event<Lean<K>>) {
        let entries = &K::cache(ctx).entries;
        let put = |object: Lean<K>, source| match object.0 {
            Ok(object) => Self::put(ctx, object, source),
            Err(metadata) => {
                let (namespace, name) = (metadata.namespace, metadata.name);
                tracing::warn!(namespace, name, "skipping a {} that cannot be decoded", std::any::type_name::<K>());
            }
        };
        match event {
            Event::Init => entries.write().values_mut().for_each(|entry| entry.listed = false),
            Event::InitApply(object) => put(object, Source::List),
            Event::InitDone => {
                let gone: Vec<_> =
                    entries.read().iter().filter(|(_, e)| !e.listed).map(|(key, _)| key.clone()).collect();
                gone.iter().for_each(|key| Self::remove(ctx, key));
            }
            Event::Apply(object) => put(object, Source::Watch),
            Event::Delete(object) => Self::remove(ctx, &Key::of(&object)),
        }
    }
}

/// Notes what the server has just answered, so that the next pass does not act on the version before it.
pub fn remember<K: Cached>(ctx: &Context, object: &K) {
    Cache::put(ctx, object.clone(), Source::OwnRequest);
}

/// Keeps a kind's cache filled from now on, and returns once it holds the first list.
pub async fn follow<K: Cached>(ctx: &Arc<Context>, api: Api<Lean<K>>, config: Config) {
    let (filled, is_filled) = oneshot::channel();
    let (owner, ctx) = (ctx, ctx.clone());
    owner.spawn(async move {
        let resource = api.resource_url().to_owned();
        let mut filled = Some(filled);
        let mut events = client::watch(api, config.page_size(200));
        while let Some(event) = events.next().await {
            match event {
                Ok(event) => {
                    let filled = filled.take_if(|_| matches!(event, Event::InitDone));
                    Cache::apply(&ctx, event);
                    filled.map(|filled| filled.send(()));
                }
                Err(error) => {
                    tracing::warn!("cannot watch {resource}: {}", client::describe(&error));
                    K::watch_failed(&ctx);
                }
            }
        }
    });
    let _ = is_filled.await;
}

/// The names of the objects that belong to another object.
#[derive(Default)]
pub struct Index(Mutex<HashMap<Key, HashSet<Box<str>>>>);

impl Index {
    pub fn relocate(&self, name: &str, from: Option<&Key>, to: Option<&Key>) {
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

    pub fn is_empty_under(&self, key: &Key) -> bool {
        !self.0.lock().contains_key(key)
    }

    pub fn under(&self, key: &Key) -> Vec<Box<str>> {
        self.0.lock().get(key).into_iter().flatten().cloned().collect()
    }
}
