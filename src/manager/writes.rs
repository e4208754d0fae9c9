//! Writing only what has changed. Cached objects are trimmed, so none is ever sent back whole.

use kube::{
    api::{Patch, PatchParams},
    core::NamespaceResourceScope,
};
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::{
    cache::{Cached, remember},
    context::Context,
};
use crate::{api::Object, client::Lean};

pub const FIELD_MANAGER: &str = "byoh-controller-manager";

pub fn params() -> PatchParams {
    PatchParams { field_manager: Some(FIELD_MANAGER.into()), ..PatchParams::default() }
}

/// One of our own kinds.
pub trait Writable: Cached<DynamicType = (), Scope = NamespaceResourceScope> + Serialize + PartialEq {}
impl<K: Cached<DynamicType = (), Scope = NamespaceResourceScope> + Serialize + PartialEq> Writable for K {}

/// The JSON merge patch that turns `old` into `new`.
fn difference(old: &Value, new: &Value) -> Value {
    let (Value::Object(old), Value::Object(new)) = (old, new) else { return new.clone() };
    let removed = old.keys().filter(|key| !new.contains_key(*key)).map(|key| (key.clone(), Value::Null));
    let changed = new.iter().filter(|(key, value)| old.get(*key) != Some(value));
    let changed = changed.map(|(key, value)| (key.clone(), difference(old.get(key).unwrap_or(&Value::Null), value)));
    Value::Object(removed.chain(changed).collect::<Map<_, _>>())
}

/// The patch from `old` to `new`, which lands only on the version that `old` was read at.
fn conditional<K: Writable>(old: &K, new: &K) -> Value {
    let mut patch = difference(&json!(old), &json!(new));
    patch["metadata"]["resourceVersion"] = json!(old.meta().resource_version);
    patch
}

impl Context {
    /// Writes the changes to metadata and spec, unless the object has changed since `old` was read.
    pub async fn update<K: Writable>(&self, old: &K, new: &K) -> kube::Result<K> {
        if old == new { Ok(old.clone()) } else { self.patch(old.ns(), old.name(), conditional(old, new)).await }
    }

    pub async fn patch<K: Writable>(&self, namespace: &str, name: &str, patch: Value) -> kube::Result<K> {
        let written = self.api::<Lean<K>>(namespace).patch(name, &params(), &Patch::Merge(patch)).await?.decoded()?;
        remember(self, &written);
        Ok(written)
    }

    /// Writes the changes to status, unless the object has changed since `old` was read.
    pub async fn update_status<K: Writable>(&self, old: &K, new: &K) -> kube::Result<()> {
        if old == new { Ok(()) } else { self.patch_status(old, conditional(old, new)).await }
    }

    /// Writes the changes to a status that is shared with an agent, whose own writes must not make ours fail.
    pub async fn merge_status<K: Writable>(&self, old: &K, new: &K) -> kube::Result<()> {
        if old == new { Ok(()) } else { self.patch_status(old, difference(&json!(old), &json!(new))).await }
    }

    async fn patch_status<K: Writable>(&self, object: &K, patch: Value) -> kube::Result<()> {
        let api = self.api::<Lean<K>>(object.ns());
        remember(self, &api.patch_status(object.name(), &params(), &Patch::Merge(patch)).await?.decoded()?);
        Ok(())
    }

    /// Reads past the cache.
    pub async fn live<K: Writable>(&self, namespace: &str, name: &str) -> kube::Result<Option<K>> {
        let object = self.api::<Lean<K>>(namespace).get_opt(name).await?.map(Lean::decoded).transpose()?;
        object.iter().for_each(|object| remember(self, object));
        Ok(object)
    }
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
        assert_eq!(difference(&old, &new), json!({"gone": null, "list": [1], "map": {"gone": null, "new": {"a": 1}}}));
    }
}
