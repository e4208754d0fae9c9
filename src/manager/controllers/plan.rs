//! Makes an installation plan, offline, and stores it in a Secret for a host.

use std::collections::BTreeMap;

use k8s_openapi::{ByteString, api::core::v1::Secret};
use kube::{
    Resource,
    api::{DeleteParams, PostParams, Preconditions},
    core::ObjectMeta,
};

use super::context::Context;
use crate::{
    api::{
        Object,
        core::Cluster,
        installer::{InstallerSpec, PLAN},
        names,
    },
    artifacts::{self, Facts},
    manager::runtime::{ObjectKey, Result, WithStep},
};

pub const SECRET_TYPE: &str = "byoh.infrastructure.cluster.x-k8s.io/plan";

pub type Data = BTreeMap<String, ByteString>;

pub struct Request<'a> {
    pub spec: &'a InstallerSpec,
    pub kubernetes_version: &'a str,
    pub architecture: &'a str,
    pub cluster: Option<&'a Cluster>,
    /// Unless it is empty, this takes the place of the ByoCluster's `installerMirror`.
    pub mirror: &'a str,
}

/// The data for the Secret with this key, or what the user must correct.
pub async fn resolve(ctx: &Context, key: &ObjectKey, request: Request<'_>) -> Result<Result<Data, String>> {
    let Request { spec, kubernetes_version, architecture, cluster, mirror } = request;
    let of_cluster = || Some(ctx.byo_cluster_of(cluster?)?.spec.installer_mirror);
    let mut facts = Facts {
        cluster_mirror: if mirror.is_empty() { of_cluster().unwrap_or_default() } else { mirror.into() },
        kubernetes_version,
        architecture,
        image_repository: image_repository(ctx, cluster).await?,
        ..Facts::default()
    };
    for name in spec.secrets().filter(|name| names::is_object_name(name)) {
        if let Some(secret) =
            ctx.api::<Secret>(&key.namespace).get_opt(name).await.step("get Secret", key.sibling(name))?
        {
            let data = secret.data.into_iter().flatten().map(|(key, value)| (key, value.0));
            facts.secrets.insert(name.into(), data.collect());
        }
    }
    match artifacts::resolve(spec, &facts) {
        Ok(plan) => {
            let json = serde_json::to_vec(&plan).map_err(kube::Error::SerdeError).step("encode Secret", key)?;
            Ok(Ok([(PLAN.into(), ByteString(json))].into()))
        }
        Err(fault) => Ok(Err(fault)),
    }
}

/// Makes the Secret have this data and this owner. `stored` is the Secret as it is.
pub async fn store(
    ctx: &Context,
    name: &str,
    owner: &impl Resource<DynamicType = ()>,
    data: Option<Data>,
    stored: Option<Secret>,
) -> Result<()> {
    let (secrets, key) = (ctx.api::<Secret>(owner.ns()), ObjectKey::new(owner.ns(), name));
    let wanted = Secret {
        metadata: ObjectMeta {
            name: Some(name.into()),
            labels: owner.label(names::CLUSTER_NAME).map(|name| [(names::CLUSTER_NAME.into(), name.into())].into()),
            owner_references: Some(owner.controller_owner_ref(&()).into_iter().collect()),
            ..ObjectMeta::default()
        },
        type_: Some(SECRET_TYPE.into()),
        data,
        ..Secret::default()
    };
    if let Some(stored) = stored {
        let mut owners = stored.metadata.owner_references.iter().flatten();
        if stored.data == wanted.data && owners.any(|it| Some(&it.uid) == owner.meta().uid.as_ref()) {
            return Ok(());
        }
        // Replaced, so that the manager needs no right to change Secrets.
        delete(ctx, stored).await?;
    }
    secrets.create(&PostParams::default(), &wanted).await.step("create Secret", &key).map(drop)
}

pub async fn delete(ctx: &Context, stored: Secret) -> Result<()> {
    let key = ObjectKey::of(&stored);
    let seen =
        DeleteParams::default().preconditions(Preconditions { uid: stored.metadata.uid, resource_version: None });
    ctx.api::<Secret>(&key.namespace).delete(&key.name, &seen).await.step("delete Secret", &key).map(drop)
}

/// The bootstrap data of a joining node does not give the cluster's imageRepository, but its control plane does.
async fn image_repository(ctx: &Context, cluster: Option<&Cluster>) -> Result<String> {
    let Some(cluster) = cluster else { return Ok(String::new()) };
    let control_plane = ctx.kubeadm_control_plane(cluster).await?;
    let repository = &control_plane["spec"]["kubeadmConfigSpec"]["clusterConfiguration"]["imageRepository"];
    Ok(repository.as_str().unwrap_or_default().into())
}
