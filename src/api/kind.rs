//! What all our kinds have in common.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::unset;

/// Declares a namespaced kind of our API group.
///
/// kube's derive insists on a `spec`, which objects stored by v0.5.0 may lack.
macro_rules! kind {
    ($(#[$doc:meta])* $name:ident, $plural:literal, $spec:ty $(, $status:ty)?) => {
        $(#[$doc])*
        #[derive(Clone, Debug, Default, PartialEq, serde::Deserialize, schemars::JsonSchema)]
        pub struct $name {
            #[serde(default)]
            #[schemars(skip)]
            pub metadata: kube::core::ObjectMeta,
            #[serde(default)]
            pub spec: $spec,
            $(
                #[serde(default)]
                pub status: $status,
            )?
        }

        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                use serde::ser::SerializeMap;
                let mut map = serializer.serialize_map(None)?;
                map.serialize_entry("apiVersion", $crate::api::names::API_VERSION)?;
                map.serialize_entry("kind", stringify!($name))?;
                map.serialize_entry("metadata", &self.metadata)?;
                map.serialize_entry("spec", &self.spec)?;
                $(
                    if self.status != <$status>::default() {
                        map.serialize_entry("status", &self.status)?;
                    }
                )?
                map.end()
            }
        }

        impl k8s_openapi::Resource for $name {
            const API_VERSION: &'static str = $crate::api::names::API_VERSION;
            const GROUP: &'static str = $crate::api::names::GROUP;
            const KIND: &'static str = stringify!($name);
            const VERSION: &'static str = "v1beta1";
            const URL_PATH_SEGMENT: &'static str = $plural;
            type Scope = k8s_openapi::NamespaceResourceScope;
        }

        impl k8s_openapi::Metadata for $name {
            type Ty = kube::core::ObjectMeta;

            fn metadata(&self) -> &Self::Ty {
                &self.metadata
            }

            fn metadata_mut(&mut self) -> &mut Self::Ty {
                &mut self.metadata
            }
        }
    };
}
pub(super) use kind;

/// The template from which objects are made.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct TemplateSpec<T> {
    /// What each object made from this template starts with.
    pub template: Template<T>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Template<T> {
    /// Labels and annotations for each object.
    #[serde(default, skip_serializing_if = "unset")]
    pub metadata: TemplateMetadata,
    /// The spec of each object.
    pub spec: T,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct TemplateMetadata {
    /// Labels for each object.
    #[serde(skip_serializing_if = "unset")]
    pub labels: BTreeMap<String, String>,
    /// Annotations for each object.
    #[serde(skip_serializing_if = "unset")]
    pub annotations: BTreeMap<String, String>,
}

/// Always empty.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct TemplateStatus {}

/// Progress that Cluster API reads under contract v1beta2.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Initialization {
    /// True once the infrastructure is provisioned.
    #[serde(skip_serializing_if = "unset")]
    pub provisioned: bool,
}

/// A reference to another object.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-map-type" = "atomic"))]
pub struct Reference {
    /// The object's API group and version.
    #[serde(skip_serializing_if = "unset")]
    pub api_version: String,
    /// The object's kind.
    #[serde(skip_serializing_if = "unset")]
    pub kind: String,
    /// The object's namespace. By default, that of the object which refers to it.
    #[serde(skip_serializing_if = "unset")]
    pub namespace: String,
    /// The object's name.
    #[serde(skip_serializing_if = "unset")]
    pub name: String,
    /// The object's UID. Never read, since a move or a restore changes it.
    #[serde(skip_serializing_if = "unset")]
    pub uid: String,
    /// Not used.
    #[serde(skip_serializing_if = "unset")]
    pub resource_version: String,
    /// Not used.
    #[serde(skip_serializing_if = "unset")]
    pub field_path: String,
}

impl Reference {
    pub fn secret(namespace: &str, name: &str) -> Self {
        Self { kind: "Secret".into(), namespace: namespace.into(), name: name.into(), ..Self::default() }
    }

    pub fn namespace_or<'a>(&'a self, own: &'a str) -> &'a str {
        if self.namespace.is_empty() { own } else { &self.namespace }
    }
}

/// Helpers for any object's metadata.
pub trait Object: kube::Resource {
    fn name(&self) -> &str {
        self.meta().name.as_deref().unwrap_or_default()
    }

    fn ns(&self) -> &str {
        self.meta().namespace.as_deref().unwrap_or_default()
    }

    fn label(&self, key: &str) -> Option<&str> {
        self.meta().labels.as_ref()?.get(key).map(String::as_str)
    }

    fn annotation(&self, key: &str) -> Option<&str> {
        self.meta().annotations.as_ref()?.get(key).map(String::as_str)
    }

    /// The resourceVersion as a number. That of one object only grows, unless etcd is restored from a backup.
    fn revision(&self) -> Option<u64> {
        self.meta().resource_version.as_ref()?.parse().ok()
    }

    fn is_deleting(&self) -> bool {
        self.meta().deletion_timestamp.is_some()
    }

    fn has_paused_annotation(&self) -> bool {
        self.annotation(super::names::PAUSED).is_some()
    }

    /// Whether `clusterctl move` has copied the object and is removing it here.
    fn is_moving_out(&self) -> bool {
        self.annotation(super::names::DELETE_FOR_MOVE).is_some()
    }

    fn is_paused_or_moving(&self) -> bool {
        self.has_paused_annotation() || self.is_moving_out()
    }

    fn has_finalizer(&self, finalizer: &str) -> bool {
        self.meta().finalizers.iter().flatten().any(|present| present == finalizer)
    }

    /// The object's finalizers with `finalizer` added or taken out.
    fn finalizers_with(&self, finalizer: &str, wanted: bool) -> Vec<String> {
        let others = self.meta().finalizers.iter().flatten().filter(|present| *present != finalizer);
        others.cloned().chain(wanted.then(|| finalizer.to_owned())).collect()
    }

    /// The name of the owner of this Cluster API kind, whichever version the reference gives.
    fn cluster_api_owner(&self, kind: &str) -> Option<&str> {
        let is_core = |version: &str| version.split('/').next() == Some(super::core::GROUP);
        let mut owners = self.meta().owner_references.iter().flatten();
        owners.find(|owner| owner.kind == kind && is_core(&owner.api_version)).map(|owner| owner.name.as_str())
    }
}

impl<K: kube::Resource> Object for K {}
