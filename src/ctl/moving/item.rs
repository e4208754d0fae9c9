//! An object of any kind, as a move sees it.

use std::{collections::HashMap, fmt, rc::Rc};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::{ApiResource, DynamicObject};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::api::{Object, core, names};

/// clusterctl moves what has this label, on the object or on its CustomResourceDefinition.
pub const MOVE: &str = "clusterctl.cluster.x-k8s.io/move";
/// Likewise, with all that it owns.
pub const MOVE_HIERARCHY: &str = "clusterctl.cluster.x-k8s.io/move-hierarchy";
const ADDONS: &str = "addons.cluster.x-k8s.io";

#[derive(Clone, Debug)]
pub struct Kind {
    pub resource: ApiResource,
    /// The provider that defines it, by clusterctl's name.
    pub provider: Option<String>,
    /// The versions that the server has of it.
    pub served: Vec<String>,
    /// Whether its status is a subresource, which a create ignores.
    pub has_status: bool,
    pub is_namespaced: bool,
    /// Whether its CustomResourceDefinition tells clusterctl to move every object of it.
    pub has_move_label: bool,
}

#[derive(Clone, Debug)]
pub struct Item {
    pub kind: Rc<Kind>,
    pub object: DynamicObject,
}

/// What makes two objects, in two clusters, the same one.
pub type Id<'a> = [&'a str; 4];

impl fmt::Display for Item {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{} {}", self.kind(), self.name())
    }
}

impl Item {
    pub fn new(kind: &Rc<Kind>, mut object: DynamicObject) -> Self {
        // The items of a built-in kind's list have none.
        let ApiResource { api_version, kind: name, .. } = &kind.resource;
        object.types = Some(kube::core::TypeMeta { api_version: api_version.clone(), kind: name.clone() });
        Self { kind: kind.clone(), object }
    }

    pub fn id(&self) -> Id<'_> {
        [&self.kind.resource.group, self.kind(), self.object.ns(), self.name()]
    }

    pub fn kind(&self) -> &str {
        &self.kind.resource.kind
    }

    pub fn name(&self) -> &str {
        self.object.name()
    }

    pub fn uid(&self) -> &str {
        self.object.metadata.uid.as_deref().unwrap_or_default()
    }

    pub fn owners(&self) -> &[OwnerReference] {
        self.object.metadata.owner_references.as_deref().unwrap_or_default()
    }

    pub fn is(&self, group: &str, kind: &str) -> bool {
        self.kind.resource.group == group && self.kind() == kind
    }

    pub fn is_cluster(&self) -> bool {
        self.is(core::GROUP, "Cluster")
    }

    pub fn is_host(&self) -> bool {
        self.is(names::GROUP, "ByoHost")
    }

    /// Which of a ClusterResourceSet's resources a cluster has been given.
    pub fn is_binding(&self) -> bool {
        self.is(ADDONS, "ClusterResourceSetBinding")
    }

    /// Whether clusters that do not exist yet may use it too.
    pub fn is_library(&self) -> bool {
        self.is(core::GROUP, "ClusterClass") || self.is(ADDONS, "ClusterResourceSet")
    }

    /// Whether clusterctl would move it whatever it belongs to. Our own kinds have that label for the sake of a
    /// clusterctl that cannot tell which of them a cluster needs.
    pub fn has_move_label(&self) -> bool {
        let by_kind = self.kind.has_move_label
            && !["K8sInstallerConfigTemplate", "ByoMaintenance"].iter().any(|it| self.is(names::GROUP, it));
        !self.is_host() && (by_kind || [MOVE, MOVE_HIERARCHY].iter().any(|label| self.object.label(label).is_some()))
    }

    pub fn is_built_in(&self) -> bool {
        self.kind.resource.group.is_empty()
    }

    /// Whether no controller acts on it, so that two clusters can each have a copy.
    pub fn is_inert(&self) -> bool {
        self.is_built_in() || self.kind().ends_with("Template")
    }

    pub fn text(&self, pointer: &str) -> Option<&str> {
        self.object.data.pointer(pointer)?.as_str().filter(|text| !text.is_empty())
    }

    pub fn parse<K: DeserializeOwned>(&self) -> Option<K> {
        serde_json::from_value(json!(self.object)).ok()
    }

    /// Whether both say the same, apart from metadata and status.
    pub fn agrees_with(&self, other: &Self) -> bool {
        fn content(item: &Item) -> Vec<(&String, &Value)> {
            let fields = item.object.data.as_object().into_iter().flatten();
            let mut fields: Vec<_> = fields.filter(|(name, _)| *name != "status").collect();
            fields.sort_by_key(|(name, _)| *name);
            fields
        }
        content(self) == content(other)
    }

    /// The status of a condition, in the lists of either Cluster API contract.
    pub fn condition(&self, r#type: &str) -> Option<bool> {
        let status = &self.object.data["status"];
        let lists = [&status["v1beta2"]["conditions"], &status["conditions"]];
        let found = lists.into_iter().filter_map(Value::as_array).flatten().find(|it| it["type"] == r#type)?;
        Some(found["status"] == "True")
    }
}

/// The items in groups, each of which can be created at once after those before it.
pub fn waves(items: &[Item]) -> Vec<Vec<&Item>> {
    let position: HashMap<_, _> = items.iter().enumerate().map(|(index, item)| (item.uid(), index)).collect();
    // A Cluster's webhook looks for its class, and nothing of a cluster may be seen without its paused Cluster.
    let earliest = |item: &Item| if item.is_library() { 0 } else { 2 - usize::from(item.is_cluster()) };
    let mut depth: Vec<_> = items.iter().map(earliest).collect();
    // The bound ends a cycle of owners.
    for _ in 0..32 {
        let before = depth.clone();
        for (index, item) in items.iter().enumerate() {
            let owners = item.owners().iter().filter_map(|owner| position.get(owner.uid.as_str()));
            depth[index] = owners.map(|owner| before[*owner] + 1).fold(depth[index], usize::max);
        }
        if depth == before {
            break;
        }
    }
    // A host that came before its machine would be reported as orphaned.
    let mut ordered: Vec<_> = items.iter().zip(depth).map(|(item, depth)| ((item.is_host(), depth), item)).collect();
    ordered.sort_by_key(|(wave, _)| *wave);
    ordered.chunk_by(|one, next| one.0 == next.0).map(|wave| wave.iter().map(|(_, item)| *item).collect()).collect()
}
