//! Reads from a cache, and writes only what has changed. Cached objects are trimmed, so none is sent back whole.

use std::{fmt::Debug, sync::Arc};

use kube::{
    Api, Client, Resource,
    api::{Patch, PatchParams},
    core::NamespaceResourceScope,
};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::{CONTROLLER_NAME, Cache, ObjectKey, Result, WithStep};
use crate::{
    api::Object,
    client::{Lean, merge_patch},
};

pub fn patch_params() -> PatchParams {
    PatchParams { field_manager: Some(CONTROLLER_NAME.into()), ..PatchParams::default() }
}

/// One namespaced kind. As with controller-runtime's client, `get` reads the cache; every response updates it too.
pub struct CachedApi<K, V = K> {
    client: Client,
    pub cache: Arc<Cache<K, V>>,
}

impl<K, V> Clone for CachedApi<K, V> {
    fn clone(&self) -> Self {
        Self { client: self.client.clone(), cache: self.cache.clone() }
    }
}

impl<K, V> CachedApi<K, V>
where
    K: Resource<DynamicType = (), Scope = NamespaceResourceScope>,
    K: Clone + PartialEq + Serialize + DeserializeOwned + Debug + Send + 'static,
    V: Serialize + DeserializeOwned + 'static,
{
    pub fn new(client: &Client, view: fn(K) -> V) -> Self {
        Self { client: client.clone(), cache: Cache::new(view) }
    }

    pub fn get(&self, key: &ObjectKey) -> Option<V> {
        self.cache.get(key)
    }

    /// Asks the API server.
    pub async fn get_uncached(&self, key: &ObjectKey) -> Result<Option<K>> {
        let response = self.api(key).get_opt(&key.name).await.transpose();
        response.map(|response| self.record("get", key, response)).transpose()
    }

    /// Patches metadata and spec, with `old`'s resourceVersion as a precondition.
    pub async fn update(&self, old: &K, new: &K) -> Result<K> {
        if old == new { Ok(old.clone()) } else { self.patch(&ObjectKey::of(old), conditional_patch(old, new)).await }
    }

    /// Sends a JSON merge patch.
    pub async fn patch(&self, key: &ObjectKey, patch: Value) -> Result<K> {
        self.record("patch", key, self.api(key).patch(&key.name, &patch_params(), &Patch::Merge(patch)).await)
    }

    /// Server-side apply.
    pub async fn apply(&self, object: &K) -> Result<()> {
        let (key, params) = (ObjectKey::of(object), PatchParams::apply(CONTROLLER_NAME).force());
        self.record("apply", &key, self.api(&key).patch(&key.name, &params, &Patch::Apply(object)).await).map(drop)
    }

    /// Patches the status, with `old`'s resourceVersion as a precondition.
    pub async fn update_status(&self, old: &K, new: &K) -> Result<()> {
        if old == new { Ok(()) } else { self.patch_status(old, conditional_patch(old, new)).await }
    }

    /// Patches the status with no precondition, for a status in which another writer owns other fields.
    pub async fn merge_status(&self, old: &K, new: &K) -> Result<()> {
        if old == new { Ok(()) } else { self.patch_status(old, merge_patch(&json!(old), &json!(new))).await }
    }

    async fn patch_status(&self, object: &K, patch: Value) -> Result<()> {
        let key = ObjectKey::of(object);
        let response = self.api(&key).patch_status(&key.name, &patch_params(), &Patch::Merge(patch)).await;
        self.record("patch the status of", &key, response).map(drop)
    }

    fn api(&self, key: &ObjectKey) -> Api<Lean<K>> {
        Api::namespaced(self.client.clone(), &key.namespace)
    }

    fn record(&self, step: &'static str, key: &ObjectKey, response: kube::Result<Lean<K>>) -> Result<K> {
        let object = response.and_then(Lean::decoded).step(step, format_args!("{} {key}", K::kind(&())))?;
        self.cache.record(&object);
        Ok(object)
    }
}

fn conditional_patch<K: Resource + Serialize>(old: &K, new: &K) -> Value {
    let mut patch = merge_patch(&json!(old), &json!(new));
    patch["metadata"]["resourceVersion"] = json!(old.meta().resource_version);
    patch
}

/// A copy of `object` with or without a finalizer.
pub fn with_finalizer<K: Object + Clone>(object: &K, finalizer: &str, wanted: bool) -> K {
    let mut copy = object.clone();
    if object.has_finalizer(finalizer) != wanted {
        copy.meta_mut().finalizers = Some(object.finalizers_with(finalizer, wanted));
    }
    copy
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_patch_names_only_what_changed() {
        let old = json!({"same": 1, "gone": 1, "list": [1, 2], "map": {"same": 1, "gone": 1}});
        let new = json!({"same": 1, "list": [1], "map": {"same": 1, "new": {"a": 1}}});
        assert_eq!(merge_patch(&old, &new), json!({"gone": null, "list": [1], "map": {"gone": null, "new": {"a": 1}}}));
    }
}
