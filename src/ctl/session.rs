//! The connection to the management cluster, and the global flags.

use std::{
    fmt::Debug,
    io::{IsTerminal, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow};
use kube::{
    Api, Client, Config, Resource,
    api::ListParams,
    config::{KubeConfigOptions, Kubeconfig},
    core::{DynamicResourceScope, NamespaceResourceScope},
};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::{
    args::{Format, Global},
    failure::{Exit, Request},
    output::{self, remark},
};
use crate::client::{self, kubeconfig};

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
    pub async fn open(global: Global) -> Result<Self> {
        let config = config(&global).await?;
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
    pub async fn beside(&self, kubeconfig: PathBuf, context: Option<String>) -> Result<Self> {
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
        .await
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

/// A whole list, fetched in pages.
pub async fn list<K: Clone + DeserializeOwned + Debug>(api: &Api<K>, params: ListParams) -> kube::Result<Vec<K>> {
    let (mut params, mut items) = (params.limit(500), Vec::new());
    loop {
        let page = api.list(&params).await?;
        items.extend(page.items);
        params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if params.continue_token.is_none() {
            return Ok(items);
        }
    }
}

/// Finds the cluster as kubectl does: the flag, `$KUBECONFIG`, `~/.kube/config`, and last the pod's ServiceAccount.
async fn config(global: &Global) -> Result<Config> {
    let listed = std::env::var_os("KUBECONFIG").filter(|paths| !paths.is_empty());
    let wanted: Vec<PathBuf> = match (&global.kubeconfig, &listed) {
        (Some(path), _) => vec![path.clone()],
        (None, Some(paths)) => std::env::split_paths(paths).collect(),
        (None, None) => std::env::home_dir().map(|home| home.join(".kube/config")).into_iter().collect(),
    };
    let is_empty = |path: &Path| path.metadata().map_or(true, |file| file.is_file() && file.len() == 0);
    let present: Vec<_> = wanted.iter().filter(|path| global.kubeconfig.is_some() || !is_empty(path)).collect();
    if present.is_empty() {
        let in_pod = Config::incluster().ok().filter(|_| listed.is_none() && global.context.is_none());
        let places: Vec<_> = wanted.iter().map(|path| path.display().to_string()).collect();
        return in_pod.with_context(|| {
            format!(
                "there is no kubeconfig at {}. Name the management cluster's with --kubeconfig",
                places.join(" or ")
            )
        });
    }
    let mut merged = Kubeconfig::default();
    for path in present {
        let added = read(path).and_then(|next| Ok(merged.merge(next)?));
        merged = added.with_context(|| format!("cannot use the kubeconfig {}", path.display()))?;
    }
    let options = KubeConfigOptions { context: global.context.clone(), ..KubeConfigOptions::default() };
    let contexts: Vec<_> = merged.contexts.iter().map(|context| context.name.as_str()).collect();
    let choices = format!("Its contexts, for --context: {}", contexts.join(", "));
    let config = Config::from_custom_kubeconfig(merged, &options).await;
    config.map_err(|error| anyhow!("cannot use the kubeconfig: {error}. {choices}"))
}

/// Reads the file once, since it may be a pipe. The files that it names are relative to its directory.
fn read(path: &Path) -> Result<Kubeconfig> {
    let mut parsed = kubeconfig::parse(&std::fs::read(path)?)?;
    let directory = std::path::absolute(path)?.parent().map(Path::to_owned).unwrap_or_default();
    let clusters = parsed.clusters.iter_mut().filter_map(|named| named.cluster.as_mut());
    let mut files: Vec<_> = clusters.filter_map(|cluster| cluster.certificate_authority.as_mut()).collect();
    for user in parsed.auth_infos.iter_mut().filter_map(|named| named.auth_info.as_mut()) {
        files.extend([&mut user.client_certificate, &mut user.client_key, &mut user.token_file].into_iter().flatten());
        // A bare binary name is looked up on PATH.
        files.extend(user.exec.as_mut().and_then(|exec| exec.command.as_mut()).filter(|name| name.contains('/')));
    }
    for file in files.into_iter().filter(|file| !file.is_empty()) {
        *file = directory.join(&*file).to_string_lossy().into_owned();
    }
    Ok(parsed)
}
