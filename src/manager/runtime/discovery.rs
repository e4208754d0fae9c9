//! Kinds that are only known at run time, because an object's reference names them.

use std::{collections::HashMap, sync::Arc};

use futures::StreamExt;
use kube::{
    Api, Client,
    core::{ApiResource, DynamicObject, GroupVersionKind},
    discovery,
    runtime::watcher::{Config, Event},
};
use parking_lot::Mutex;

use super::{ObjectKey, Queue, Result, Tasks, WithStep, cache::WATCH_SECONDS};
use crate::client::{self, describe};

pub struct Discovery {
    client: Client,
    /// The namespace to watch, or `None` for all.
    namespace: Option<String>,
    tasks: Tasks,
    resources: Mutex<HashMap<GroupVersionKind, ApiResource>>,
}

impl Discovery {
    pub fn new(client: Client, namespace: Option<String>, tasks: Tasks) -> Self {
        Self { client, namespace, tasks, resources: Mutex::default() }
    }

    /// Looks a kind up, once. With `watch_into`, each change to an object of that kind then adds its key to that queue.
    pub async fn resource(&self, kind: GroupVersionKind, watch_into: Option<&Arc<Queue>>) -> Result<ApiResource> {
        if let Some(known) = self.resources.lock().get(&kind) {
            return Ok(known.clone());
        }
        let found = discovery::pinned_kind(&self.client, &kind).await;
        let (resource, _) = found.step("find kind", format_args!("{} in {}", kind.kind, kind.api_version()))?;
        let is_new = self.resources.lock().insert(kind, resource.clone()).is_none();
        if let Some(queue) = watch_into.filter(|_| is_new) {
            let api = match &self.namespace {
                Some(namespace) => Api::namespaced_with(self.client.clone(), namespace, &resource),
                None => Api::all_with(self.client.clone(), &resource),
            };
            let watch = enqueue_changes(api, resource.plural.clone(), queue.clone());
            self.tasks.spawn_essential(format!("the watch on {}", resource.plural), watch);
        }
        Ok(resource)
    }
}

async fn enqueue_changes(api: Api<DynamicObject>, plural: String, queue: Arc<Queue>) {
    let mut events = client::watch(api, Config::default().timeout(WATCH_SECONDS));
    while let Some(event) = events.next().await {
        match event {
            Ok(Event::Apply(object) | Event::InitApply(object) | Event::Delete(object)) => {
                queue.add(ObjectKey::of(&object));
            }
            Ok(Event::Init | Event::InitDone) => {}
            Err(error) => tracing::warn!("cannot watch {plural}: {}", describe(&error)),
        }
    }
}
