//! One of a move's two management clusters, and reading it.

use std::{collections::BTreeSet, rc::Rc};

use anyhow::{Result, anyhow};
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::{
    coordination::v1::Lease,
    core::v1::{ConfigMap, Namespace, Secret},
};
use kube::{
    Api,
    api::{ApiResource, DynamicObject, ListParams, PostParams},
    core::{GroupVersionKind, ObjectMeta},
};
use serde::Deserialize;

use super::{
    item::{Item, Kind, MOVE, MOVE_HIERARCHY},
    references,
};
use crate::{
    api::{Object, core, moving::MoveRecord, names},
    client::{Diagnose, describe},
    ctl::{
        failure::{INSTALL, Request},
        session::{self, Session},
    },
};

/// How many requests are in flight at once.
pub const AT_ONCE: usize = 16;
const PROVIDER: &str = "cluster.x-k8s.io/provider";
const CLUSTERCTL: &str = "clusterctl.cluster.x-k8s.io";

pub struct ManagementCluster<'a> {
    pub session: &'a Session,
    /// "source" or "target".
    pub role: &'static str,
    /// Every kind that a cluster's objects may be of.
    pub kinds: Vec<Rc<Kind>>,
}

/// The little that is read of a CustomResourceDefinition, whose schema may be megabytes.
#[derive(Deserialize)]
struct Definition {
    metadata: ObjectMeta,
    spec: DefinitionSpec,
}

#[derive(Deserialize)]
struct DefinitionSpec {
    group: String,
    scope: String,
    names: DefinitionNames,
    versions: Vec<DefinitionVersion>,
}

#[derive(Deserialize)]
struct DefinitionNames {
    kind: String,
    plural: String,
}

#[derive(Deserialize)]
struct DefinitionVersion {
    name: String,
    served: bool,
    storage: bool,
    #[serde(default)]
    subresources: serde_json::Value,
}

impl Definition {
    fn kind(self) -> Option<Kind> {
        let (Self { metadata, spec }, suffix) = (self, format!(".{}", core::GROUP));
        let labels = metadata.labels.unwrap_or_default();
        // Helm and kubectl do not add clusterctl's label.
        let is_of_cluster_api = spec.group == core::GROUP || spec.group.ends_with(&suffix);
        let is_moved = is_of_cluster_api || labels.contains_key(PROVIDER) || labels.contains_key(CLUSTERCTL);
        let stored = spec.versions.iter().filter(|version| version.served).max_by_key(|version| version.storage)?;
        let name = GroupVersionKind::gvk(&spec.group, &stored.name, &spec.names.kind);
        (is_moved && spec.group != CLUSTERCTL).then(|| Kind {
            resource: ApiResource::from_gvk_with_plural(&name, &spec.names.plural),
            provider: labels.get(PROVIDER).cloned(),
            served: spec.versions.iter().filter(|it| it.served).map(|it| it.name.clone()).collect(),
            has_status: stored.subresources.get("status").is_some(),
            is_namespaced: spec.scope == "Namespaced",
            has_move_label: labels.contains_key(MOVE) || labels.contains_key(MOVE_HIERARCHY),
        })
    }
}

/// Says which of the two clusters a request failed in.
pub fn unreachable(role: &str, error: &kube::Error) -> anyhow::Error {
    let flag = if role == "target" { "--to-kubeconfig" } else { "--kubeconfig" };
    anyhow!("cannot read the {role}: {}. Check that {flag} names it, as an administrator", describe(error))
}

/// An ID of the management cluster that does not depend on its address.
pub async fn cluster_id(session: &Session, role: &str) -> Result<String> {
    let system = Api::<Namespace>::all(session.client.clone()).get("kube-system").await;
    Ok(system.map_err(|error| unreachable(role, &error))?.metadata.uid.unwrap_or_default())
}

pub async fn ensure_namespace(session: &Session, name: &str) -> Result<()> {
    let namespaces = Api::<Namespace>::all(session.client.clone());
    let metadata = ObjectMeta { name: Some(name.into()), ..ObjectMeta::default() };
    if namespaces.get_opt(name).await.to(format!("read namespace {name}"))?.is_some() {
        return Ok(());
    }
    match namespaces.create(&PostParams::default(), &Namespace { metadata, ..Namespace::default() }).await {
        Err(error) if error.is_conflict() => Ok(()),
        created => created.map(drop).to(format!("create namespace {name}")),
    }
}

impl<'a> ManagementCluster<'a> {
    pub async fn open(session: &'a Session, role: &'static str) -> Result<Self> {
        #[derive(Deserialize)]
        struct List {
            items: Vec<Definition>,
        }
        let request = http::Request::get("/apis/apiextensions.k8s.io/v1/customresourcedefinitions").body(Vec::new())?;
        let list: List = session.client.request(request).await.map_err(|error| unreachable(role, &error))?;
        let built_in = [ApiResource::erase::<Secret>(&()), ApiResource::erase::<ConfigMap>(&())].map(|resource| Kind {
            resource,
            provider: None,
            served: vec!["v1".into()],
            has_status: false,
            is_namespaced: true,
            has_move_label: false,
        });
        let kinds = list.items.into_iter().filter_map(Definition::kind).chain(built_in).map(Rc::new).collect();
        let management_cluster = Self { session, role, kinds };
        match management_cluster.kind(core::GROUP, "Cluster").and(management_cluster.kind(names::GROUP, "ByoHost")) {
            Some(_) => Ok(management_cluster),
            None => Err(anyhow!("the {role} lacks Cluster API or this provider; {INSTALL} there")),
        }
    }

    pub fn kind(&self, group: &str, name: &str) -> Option<&Rc<Kind>> {
        self.kinds.iter().find(|kind| kind.resource.group == group && kind.resource.kind == name)
    }

    /// Reads each kind at the version that `other` stores it in, where there is the choice, so that objects compare.
    pub fn align_with(&mut self, other: &ManagementCluster) {
        for kind in &mut self.kinds {
            let theirs = other.kind(&kind.resource.group, &kind.resource.kind);
            if let Some(theirs) = theirs.filter(|theirs| kind.served.contains(&theirs.resource.version)) {
                Rc::make_mut(kind).resource = theirs.resource.clone();
            }
        }
    }

    pub fn namespace(&self) -> &str {
        &self.session.namespace
    }

    pub fn api_for(&self, item: &Item) -> Api<DynamicObject> {
        self.session.dynamic_api(item.object.metadata.namespace.as_deref(), &item.kind.resource)
    }

    async fn list(&self, kind: &Rc<Kind>, namespace: &str, params: ListParams) -> Result<Vec<Item>> {
        let api = self.session.dynamic_api(Some(namespace).filter(|_| kind.is_namespaced), &kind.resource);
        let objects = session::list(&api, params).await;
        // Someone who administers only a namespace can move its clusters.
        if !kind.is_namespaced && objects.as_ref().is_err_and(|error| error.code() == Some(403)) {
            return Ok(Vec::new());
        }
        let objects = objects.to(format!("list {} in the {}", kind.resource.plural, self.role))?;
        Ok(objects.into_iter().map(|object| Item::new(kind, object)).collect())
    }

    /// The namespace's objects of one kind that have these labels.
    pub async fn select(&self, group: &str, kind: &str, selector: &str) -> Result<Vec<Item>> {
        let Some(kind) = self.kind(group, kind) else { return Ok(Vec::new()) };
        self.list(kind, self.namespace(), ListParams::default().labels(selector)).await
    }

    /// Every object in the namespace, in these others, and in none.
    pub async fn inventory(&self, others: &[String]) -> Result<Vec<Item>> {
        let namespaces = [self.namespace()].into_iter().chain(others.iter().map(String::as_str));
        let lists = namespaces.flat_map(|namespace| self.kinds.iter().map(move |kind| (kind, namespace)));
        let lists = lists.filter(|(kind, namespace)| kind.is_namespaced || *namespace == self.namespace());
        let lists = stream::iter(lists).map(|(kind, namespace)| self.list(kind, namespace, ListParams::default()));
        lists.buffered(AT_ONCE).try_concat().await
    }

    /// The other namespaces that hold the classes of these clusters.
    pub async fn class_namespaces(&self, clusters: &[&str]) -> Result<Vec<String>> {
        let all = self.select(core::GROUP, "Cluster", "").await?;
        let classes = all.iter().filter(|cluster| clusters.contains(&cluster.name())).filter_map(references::class);
        let others: BTreeSet<_> =
            classes.map(|[_, namespace, _]| namespace).filter(|it| *it != self.namespace()).collect();
        Ok(others.into_iter().map(Into::into).collect())
    }

    pub fn leases(&self) -> Api<Lease> {
        self.session.api(self.namespace())
    }

    /// The namespace's records of moves, each with its Lease's version.
    pub async fn records(&self) -> Result<Vec<(MoveRecord, Option<String>)>> {
        let leases = session::list(&self.leases(), ListParams::default().labels(names::MOVE_RECORD)).await;
        let read = |lease: Lease| match MoveRecord::read(&lease) {
            Some(record) => Ok((record, lease.metadata.resource_version)),
            None => Err(anyhow!(
                "Lease {} records a move in a form that this byohctl does not know; use the one that began it",
                lease.name()
            )),
        };
        leases.to(format!("list the {}'s records of moves", self.role))?.into_iter().map(read).collect()
    }
}
