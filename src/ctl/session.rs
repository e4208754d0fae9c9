//! The connection to the management cluster, and the global flags.

use std::{
    fmt::Debug,
    io::{IsTerminal, Write},
    path::PathBuf,
};

use anyhow::{Context, Result};
use futures::{Stream, TryStreamExt, stream};
use k8s_openapi::api::core::v1::Namespace;
use kube::{
    Api, Client, Config, Resource,
    api::ListParams,
    core::{DynamicResourceScope, NamespaceResourceScope},
};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::{
    args::{Format, Global},
    failure::{Exit, Request},
    output::{self, remark},
};
use crate::{
    api::{
        Object,
        host_credentials::{HOSTS_NAMESPACE, HostCredentials, NAMESPACE_LABEL},
    },
    client::{self, kubeconfig},
};

/// A decoded ByoHost takes about 100 KiB, with its managedFields.
const PAGE_SIZE: u32 = 200;

#[derive(Clone)]
pub struct Session {
    pub client: Client,
    pub config: Config,
    pub namespace: String,
    /// Whether -n gave the namespace.
    pub namespace_is_chosen: bool,
    pub all_namespaces: bool,
    pub format: Format,
    show_managed_fields: bool,
    yes: bool,
}

impl Session {
    pub fn open(global: Global) -> Result<Self> {
        let config = kubeconfig::load(global.kubeconfig.as_deref(), global.context.as_deref())?;
        Ok(Self {
            client: client::connect(config.clone()).to("use the kubeconfig")?,
            namespace_is_chosen: global.namespace.is_some(),
            namespace: global.namespace.unwrap_or_else(|| config.default_namespace.clone()),
            config,
            all_namespaces: global.all_namespaces,
            format: global.output,
            show_managed_fields: global.show_managed_fields,
            yes: global.yes,
        })
    }

    /// The same namespace in another cluster.
    pub fn beside(&self, kubeconfig: PathBuf, context: Option<String>) -> Result<Self> {
        let (namespace, kubeconfig) = (Some(self.namespace.clone()), Some(kubeconfig));
        let (all_namespaces, output, yes) = (self.all_namespaces, self.format, self.yes);
        Self::open(Global {
            namespace,
            all_namespaces,
            kubeconfig,
            context,
            output,
            show_managed_fields: self.show_managed_fields,
            yes,
        })
    }

    pub fn in_namespace(&self, namespace: &str) -> Self {
        Self { namespace: namespace.into(), all_namespaces: false, ..self.clone() }
    }

    pub fn api<K>(&self, namespace: &str) -> Api<K>
    where
        K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>,
    {
        Api::namespaced(self.client.clone(), namespace)
    }

    /// The namespace to look in, or `None` for all.
    pub fn scope(&self) -> Option<&str> {
        (!self.all_namespaces).then_some(&self.namespace)
    }

    /// The namespace or all namespaces, as the end of a message.
    pub fn place(&self) -> String {
        self.scope().map_or("in any namespace".into(), |namespace| format!("in namespace {namespace}"))
    }

    pub fn api_in<K>(&self, scope: Option<&str>) -> Api<K>
    where
        K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>,
    {
        scope.map_or_else(|| Api::all(self.client.clone()), |namespace| self.api(namespace))
    }

    pub fn dynamic_api<K>(&self, scope: Option<&str>, version: &K::DynamicType) -> Api<K>
    where
        K: Resource<Scope = DynamicResourceScope>,
    {
        match scope {
            Some(namespace) => Api::namespaced_with(self.client.clone(), namespace, version),
            None => Api::all_with(self.client.clone(), version),
        }
    }

    /// The manager's `--host-credentials`, by the namespace that it makes for service-account.
    pub async fn host_credentials(&self) -> kube::Result<HostCredentials> {
        let namespace = Api::<Namespace>::all(self.client.clone()).get_opt(HOSTS_NAMESPACE).await?;
        Ok(match namespace.is_some_and(|namespace| namespace.label(NAMESPACE_LABEL).is_some()) {
            true => HostCredentials::ServiceAccount,
            false => HostCredentials::Certificate,
        })
    }

    /// `what` is in one namespace.
    pub fn require_one_namespace(&self, what: &str) -> Result<()> {
        match self.all_namespaces {
            true => Err(Exit::Usage.because(format!("{what} is in one namespace; name it with -n in place of -A"))),
            false => Ok(()),
        }
    }

    /// The object as JSON and YAML show it.
    pub fn shown(&self, object: &impl Serialize) -> Value {
        let mut object = json!(object);
        if let Some(metadata) = object["metadata"].as_object_mut().filter(|_| !self.show_managed_fields) {
            metadata.remove("managedFields");
        }
        object
    }

    /// See [`output::print_objects`].
    pub fn print_objects(&self, objects: &[impl Serialize], alone: bool) -> Result<()> {
        output::print_objects(&Vec::from_iter(objects.iter().map(|object| self.shown(object))), alone, self.format)
    }

    /// Says what is about to happen, and asks unless --yes was given.
    pub fn confirm(&self, consequences: &[String]) -> Result<()> {
        consequences.iter().for_each(remark);
        if self.yes || consequences.is_empty() {
            return Ok(());
        }
        if !std::io::stdin().is_terminal() {
            return Err(Exit::Refused.because("there is no terminal to ask on; give --yes to go ahead"));
        }
        write!(std::io::stderr(), "Go ahead? [y/N] ").context("cannot ask")?;
        let mut answer = String::new();
        std::io::stdin().read_line(&mut answer).context("cannot read the answer")?;
        match answer.trim().to_ascii_lowercase().as_str() {
            "y" | "yes" => Ok(()),
            _ => Err(Exit::Refused.because("not confirmed")),
        }
    }
}

/// A list, of which only one page is in memory at a time.
pub fn pages<K: Clone + DeserializeOwned + Debug>(
    api: &Api<K>,
    params: ListParams,
) -> impl Stream<Item = kube::Result<Vec<K>>> {
    stream::try_unfold(Some(params.limit(PAGE_SIZE)), move |params| async move {
        let Some(params) = params else { return Ok(None) };
        let page = api.list(&params).await?;
        let token = page.metadata.continue_.filter(|token| !token.is_empty());
        Ok(Some((page.items, token.map(|token| params.continue_token(&token)))))
    })
}

/// A whole list.
pub async fn list<K: Clone + DeserializeOwned + Debug>(api: &Api<K>, params: ListParams) -> kube::Result<Vec<K>> {
    pages(api, params).try_concat().await
}
