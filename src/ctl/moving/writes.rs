//! What a move does in one management cluster. Each step can be repeated, and finds its objects by the move's annotation.
//!
//! Its value is the move's ID on an object that the move may delete here, and `<id>/shared` on one that it
//! may not.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use anyhow::{Result, bail};
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::{
    api::{DeleteParams, DynamicObject, Patch, PatchParams, Preconditions},
    core::ObjectMeta,
};
use serde_json::{Value, json};

use super::{
    item::{Item, waves},
    management_cluster::{AT_ONCE, ManagementCluster, ensure_namespace},
};
use crate::{
    api::{Object, names},
    client::{Backoff, Diagnose},
    ctl::failure::Request,
};

/// What to do about an object that is there already, with other content.
#[derive(Clone, Copy, PartialEq)]
pub enum OnDifference {
    Stop,
    Keep,
}

pub fn is_removable(item: &Item, id: &str) -> bool {
    item.object.annotation(names::MOVE) == Some(id)
}

pub fn is_marked(item: &Item, id: &str) -> bool {
    item.object.annotation(names::MOVE).is_some_and(|mark| mark.split('/').next() == Some(id))
}

pub fn annotate(key: &str, value: Option<&str>) -> Value {
    json!({"metadata": {"annotations": {key: value}}})
}

/// Retries a failure for a while, also a denial, since webhooks decide from caches that lag behind our last write.
async fn patiently<T>(request: impl AsyncFn() -> kube::Result<T>) -> kube::Result<T> {
    let mut backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(2));
    for _ in 0..6 {
        match request().await {
            Err(error) if !matches!(error.code(), Some(401 | 404 | 409)) => backoff.wait().await,
            answer => return answer,
        }
    }
    request().await
}

pub async fn each<I, T>(items: impl IntoIterator<Item = I>, work: impl AsyncFn(I) -> Result<T>) -> Result<Vec<T>> {
    stream::iter(items).map(|item| work(item)).buffered(AT_ONCE).try_collect().await
}

impl ManagementCluster<'_> {
    /// Patches this very object, and no later one of its name. `None` if it is gone.
    pub async fn patch(&self, item: &Item, patch: Value) -> Result<Option<Item>> {
        self.update(item, |_| Some(patch.clone()), false).await
    }

    /// Makes the change that `change` derives from the object, unless the object has changed meanwhile: then again.
    pub async fn rewrite(&self, item: &Item, change: impl Fn(&Item) -> Option<Value>) -> Result<Option<Item>> {
        self.update(item, change, true).await
    }

    async fn update(&self, item: &Item, change: impl Fn(&Item) -> Option<Value>, exact: bool) -> Result<Option<Item>> {
        let (api, mut current) = (self.api_for(item), item.clone());
        let step = format!("change {item} in the {}", self.role);
        let params = PatchParams { field_manager: Some("byohctl".into()), ..PatchParams::default() };
        loop {
            let Some(mut patch) = change(&current) else { return Ok(Some(current)) };
            patch["metadata"]["uid"] = item.uid().into();
            if exact {
                patch["metadata"]["resourceVersion"] = json!(current.object.metadata.resource_version);
            }
            match patiently(async || api.patch(item.name(), &params, &Patch::Merge(&patch)).await).await {
                Err(error) if error.is_not_found() => return Ok(None),
                Err(error) if error.is_conflict() => {}
                patched => return Ok(Some(Item::new(&item.kind, patched.to(step)?))),
            }
            match api.get_opt(item.name()).await.to(&step)?.map(|object| Item::new(&item.kind, object)) {
                Some(now) if now.uid() == item.uid() => current = now,
                _ => return Ok(None),
            }
        }
    }

    /// Creates the other management cluster's objects here, owners first.
    pub async fn place(&self, items: &[Item], id: &str, on_difference: OnDifference) -> Result<()> {
        for namespace in
            items.iter().filter_map(|item| item.object.metadata.namespace.as_deref()).collect::<HashSet<_>>()
        {
            ensure_namespace(self.session, namespace).await?;
        }
        let mut uids = HashMap::<&str, String>::new();
        for wave in waves(items) {
            let here = |owner: &OwnerReference| {
                uids.get(owner.uid.as_str()).map(|uid| OwnerReference { uid: uid.clone(), ..owner.clone() })
            };
            let place = async |item: &&Item| {
                self.place_one(item, item.owners().iter().filter_map(here).collect(), id, on_difference).await
            };
            let placed = each(&wave, place).await?;
            uids.extend(wave.iter().map(|item| item.uid()).zip(placed));
        }
        Ok(())
    }

    /// Returns the object's UID here.
    async fn place_one(
        &self,
        item: &Item,
        owners: Vec<OwnerReference>,
        id: &str,
        on_difference: OnDifference,
    ) -> Result<String> {
        let step = format!("create {item} in the {}", self.role);
        let copy = copy_of(item, owners.clone(), id);
        let (object, is_new) = match patiently(async || self.create(item, &copy).await).await {
            Err(error) if error.is_conflict() => (self.api_for(item).get(item.name()).await, false),
            created => (created, true),
        };
        let here = Item::new(&item.kind, object.to(&step)?);
        let change = |here: &Item| {
            if is_new || is_removable(here, id) {
                // With server-side apply a controller removes a field only if managedFields shows it as the owner.
                let authors = item.object.metadata.managed_fields.iter().flatten();
                let authors: Vec<_> = authors.filter(|author| author.subresource.is_none()).collect();
                return json!({"metadata": {"managedFields": authors}});
            }
            let mark = if here.is_binding() { id.to_owned() } else { format!("{id}/shared") };
            let mut patch = annotate(names::MOVE, Some(&mark));
            patch["metadata"]["ownerReferences"] = json!(with_owners(here, &owners));
            if here.is_binding() {
                // A ClusterResourceSet does not heed the pause, and may have begun an empty one.
                patch["spec"] = item.object.data["spec"].clone();
            }
            patch
        };
        let is_foreign = !is_new && !is_removable(&here, id) && !here.is_binding();
        if is_foreign && (here.is_cluster() || (on_difference == OnDifference::Stop && !here.agrees_with(item))) {
            bail!("another {item} has appeared in the {}; remove it there", self.role);
        }
        match self.rewrite(&here, |here| Some(change(here))).await? {
            Some(_) => Ok(here.uid().into()),
            None => bail!("cannot {step}: something deleted it at once"),
        }
    }

    async fn create(&self, item: &Item, copy: &DynamicObject) -> kube::Result<DynamicObject> {
        // A field that the server does not know must not be dropped in silence.
        let url = format!("{}?fieldManager=byohctl&fieldValidation=Strict", self.api_for(item).resource_url());
        let request = http::Request::post(url).header("Content-Type", "application/json");
        let request = request.body(json!(copy).to_string().into_bytes()).map_err(kube::Error::HttpError)?;
        self.session.client.request(request).await
    }

    /// Removes objects as `clusterctl move` does, so that no controller undoes what they stand for. What they own
    /// and is not among them stays.
    pub async fn remove(&self, inventory: Vec<Item>, is_doomed: impl Fn(&Item) -> bool) -> Result<()> {
        let (doomed, others): (Vec<_>, Vec<_>) = inventory.into_iter().partition(is_doomed);
        let uids: HashSet<_> = doomed.iter().map(Item::uid).collect();
        let disown = |item: &Item| {
            let kept: Vec<_> = item.owners().iter().filter(|owner| !uids.contains(owner.uid.as_str())).collect();
            (kept.len() < item.owners().len()).then(|| json!({"metadata": {"ownerReferences": kept}}))
        };
        each(&others, async |item| self.rewrite(item, disown).await).await?;
        // While its Cluster is there, a ClusterResourceSet that misses the binding applies its resources again.
        let (bindings, rest): (Vec<_>, Vec<_>) = doomed.iter().cloned().partition(Item::is_binding);
        for wave in waves(&rest).into_iter().rev().chain([bindings.iter().collect()]) {
            each(wave, async |item| self.remove_one(item).await).await?;
        }
        Ok(())
    }

    async fn remove_one(&self, item: &Item) -> Result<()> {
        if !item.is_built_in() && self.patch(item, annotate(names::DELETE_FOR_MOVE, Some(""))).await?.is_none() {
            return Ok(());
        }
        let preconditions = Preconditions { uid: Some(item.uid().into()), resource_version: None };
        let params = DeleteParams::background().preconditions(preconditions);
        let answer = match patiently(async || self.api_for(item).delete(item.name(), &params).await).await {
            Err(error) if error.is_not_found() || error.is_conflict() => return Ok(()),
            answer => answer.to(format!("remove {item} from the {}", self.role))?,
        };
        if answer.left().is_some_and(|left| left.metadata.finalizers.is_some_and(|all| !all.is_empty())) {
            self.patch(item, json!({"metadata": {"finalizers": null}})).await?;
        }
        Ok(())
    }

    /// Removes the move's annotations, and unpauses the free hosts.
    pub async fn unmark(&self, inventory: &[Item], id: &str) -> Result<()> {
        let is_paused = |item: &Item| item.object.annotation(names::PAUSED) == Some(&pause_note(id));
        let unmark = async |item: &Item| {
            let mut patch = annotate(names::MOVE, None);
            if is_paused(item) {
                patch["metadata"]["annotations"][names::PAUSED] = Value::Null;
            }
            self.patch(item, patch).await
        };
        each(inventory.iter().filter(|item| is_marked(item, id) || is_paused(item)), unmark).await.map(drop)
    }
}

/// The value of the paused annotation on a free host that is moving.
pub fn pause_note(id: &str) -> String {
    format!("byohctl move {id}")
}

fn copy_of(item: &Item, owners: Vec<OwnerReference>, id: &str) -> DynamicObject {
    let ObjectMeta { name, namespace, labels, annotations, finalizers, .. } = item.object.metadata.clone();
    let mut annotations = annotations.unwrap_or_default();
    annotations.retain(|key, _| key != names::HANDOVER && key != names::DELETE_FOR_MOVE);
    annotations.insert(names::MOVE.into(), id.into());
    let (annotations, owner_references) = (Some(annotations), Some(owners));
    let metadata =
        ObjectMeta { name, namespace, labels, annotations, finalizers, owner_references, ..ObjectMeta::default() };
    let mut copy = DynamicObject { metadata, ..item.object.clone() };
    if let Some(fields) = copy.data.as_object_mut().filter(|_| item.kind.has_status) {
        fields.remove("status");
    }
    copy
}

/// The object's owners and these. It keeps its controller, since there can be only one.
fn with_owners(item: &Item, more: &[OwnerReference]) -> Vec<OwnerReference> {
    let has_controller = item.owners().iter().any(|owner| owner.controller == Some(true));
    let new = more.iter().filter(|new| item.owners().iter().all(|owner| owner.uid != new.uid));
    let new = new.map(|new| OwnerReference { controller: new.controller.filter(|_| !has_controller), ..new.clone() });
    item.owners().iter().cloned().chain(new).collect()
}
