//! A provider's Deployment, run as a process: the lab does what kubelet, the Service and cert-manager would.

use std::fs;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use kube::api::{DeleteParams, DynamicObject, ListParams, Patch, PatchParams};
use kube::{Api, ResourceExt};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::control_plane::ControlPlane;
use super::with_overrides;
use crate::kubernetes::{api, apply, each, is, text};
use crate::network::{self, Port, http_get};
use crate::process::{Daemon, log_path};
use crate::{eventually, paths};

const INJECT_FROM: &str = "cert-manager.io/inject-ca-from";

/// One replica of a provider's manager. It has an address of its own, so it listens on its Deployment's ports.
pub struct Controller {
    name: String,
    log_name: String,
    endpoint_slices: Api<DynamicObject>,
    program: PathBuf,
    args: Vec<String>,
    env: Vec<(String, String)>,
    cert_dir: PathBuf,
    webhook_port: u16,
    probe: (u16, String),
    process: Mutex<Option<Arc<Daemon>>>,
    port: Port,
}

impl Controller {
    /// Prepares a replica of the Deployment that is installed for `provider`, and adds it to its Service.
    pub(super) async fn prepare(cluster: &ControlPlane, provider: &str, program: PathBuf) -> Result<Self> {
        let deployment = component(cluster, provider, "apps/v1", "Deployment").await?;
        let namespace = deployment.namespace().unwrap_or_default();
        let pod = &deployment.data["spec"]["template"]["spec"];
        let container =
            each(&pod["containers"]).find(|it| it["name"] == "manager").context("no container is called manager")?;
        let name = paths::unique(&deployment.name_any());
        let directory = paths::scratch(&name)?;
        let port = Port::plug(network::new_address()?)?;

        let account = text(&pod["serviceAccountName"]);
        let token = token(cluster, &namespace, account).await?;
        let kubeconfig = directory.join("kubeconfig");
        fs::write(&kubeconfig, cluster.authority.kubeconfig(&cluster.server, &namespace, &json!({"token": token})))?;
        let mut env = vec![("KUBECONFIG".to_owned(), kubeconfig.display().to_string())];
        for variable in each(&container["env"]) {
            let value = match variable["valueFrom"]["fieldRef"]["fieldPath"].as_str() {
                None if variable["valueFrom"].is_null() => text(&variable["value"]),
                Some("metadata.namespace") => &namespace,
                Some("metadata.name" | "metadata.uid") => &name,
                Some("spec.serviceAccountName") => account,
                _ => bail!("the lab cannot fill in the variable {variable}"),
            };
            env.push((text(&variable["name"]).to_owned(), value.to_owned()));
        }
        let expand = |arg: &Value| {
            env.iter().fold(text(arg).to_owned(), |arg, (name, value)| arg.replace(&format!("$({name})"), value))
        };
        let args: Vec<_> = each(&container["args"]).map(expand).collect();

        let cert_dir = directory.join("certificates");
        if !mount_secret(cluster, &namespace, pod, &cert_dir).await? {
            let mut names = certificate_names(cluster, provider, pod).await?;
            names.push(port.address.to_string());
            cluster.authority.issue(&name, None, names)?.write(&cert_dir)?;
        }

        let webhook_port = add_endpoint(cluster, provider, &deployment, container, &name, &port).await?;
        let probe = &container["readinessProbe"]["httpGet"];
        Ok(Self {
            log_name: format!("{}/{name}", cluster.name),
            name,
            endpoint_slices: api(&cluster.client, "discovery.k8s.io/v1", "EndpointSlice", Some(&namespace)),
            program,
            args: with_overrides(&args, &[format!("--webhook-cert-dir={}", cert_dir.display())]),
            env,
            cert_dir,
            webhook_port,
            probe: (container_port(container, &probe["port"])?, text(&probe["path"]).to_owned()),
            process: Mutex::default(),
            port,
        })
    }

    pub(super) fn with_env(mut self, variables: impl IntoIterator<Item = (String, String)>) -> Self {
        self.env.extend(variables);
        self
    }

    pub(super) fn customise(mut self, args: &[String]) -> Self {
        self.args = with_overrides(&self.args, args);
        self
    }

    /// Starts it, killing the process before if need be, and waits until it is ready.
    ///
    /// Write `args` as `--flag=value`; each replaces the Deployment's flag of that name, for this run.
    /// As in a shell, `NAME=value` before the arguments sets an environment variable.
    pub async fn start(&self, args: &[&str]) -> Result<()> {
        let (variables, args) = args.split_at(args.iter().take_while(|it| !it.starts_with('-')).count());
        if self.process().is_ok() {
            self.kill().await?;
        }
        let args: Vec<_> = args.iter().map(ToString::to_string).collect();
        let mut command = self.port.command();
        command.arg(&self.program).args(with_overrides(&self.args, &args)).envs(self.env.iter().cloned());
        command.envs(variables.iter().filter_map(|it| it.split_once('=')));
        let process = Arc::new(Daemon::spawn(&self.log_name, &mut command)?);
        *self.process.lock().unwrap_or_else(PoisonError::into_inner) = Some(process.clone());
        let ready = async || {
            http_get(self.health_address(), &self.probe.1).await?;
            Ok(tokio::net::TcpStream::connect(self.webhook_address()).await.map(drop)?)
        };
        process.until(&format!("{} is ready", self.log_name), ready).await
    }

    /// Like [`Self::start`], but lets the process before give up its leadership, and forgets what it has logged.
    pub async fn restart_with_empty_log(&self, args: &[&str]) -> Result<()> {
        if self.process().is_ok() {
            self.stop().await?;
            fs::write(log_path(&self.log_name), "")?;
        }
        self.start(args).await
    }

    /// Sends SIGTERM and waits for its end.
    pub async fn stop(&self) -> Result<ExitStatus> {
        self.signal(Signal::SIGTERM)?;
        self.process()?.wait().await
    }

    /// Takes it out of its Service and stops it, as when its pod is deleted.
    pub async fn remove(&self) -> Result<ExitStatus> {
        self.endpoint_slices.delete(&self.name, &DeleteParams::default()).await?;
        self.stop().await
    }

    pub async fn kill(&self) -> Result<()> {
        self.signal(Signal::SIGKILL)?;
        self.process()?.wait().await.map(drop)
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        self.process().map(|process| process.signal(signal))
    }

    pub fn is_running(&self) -> bool {
        self.process().is_ok_and(|process| process.exited().is_none())
    }

    /// What all its runs have printed.
    pub fn log(&self) -> String {
        fs::read_to_string(log_path(&self.log_name)).unwrap_or_default()
    }

    /// One of its ports.
    pub fn address(&self, port: u16) -> SocketAddr {
        (self.port.address, port).into()
    }

    /// Its certificate is good for this address too.
    pub fn webhook_address(&self) -> SocketAddr {
        self.address(self.webhook_port)
    }

    pub fn health_address(&self) -> SocketAddr {
        self.address(self.probe.0)
    }

    /// Holds `tls.crt` and `tls.key`.
    pub fn cert_dir(&self) -> &Path {
        &self.cert_dir
    }

    fn process(&self) -> Result<Arc<Daemon>> {
        self.process.lock().unwrap_or_else(PoisonError::into_inner).clone().context("it was never started")
    }
}

/// clusterctl takes cert-manager as installed once it can create these two kinds.
pub(super) async fn stand_in_for_cert_manager(cluster: &ControlPlane) -> Result<()> {
    let definitions = api(&cluster.client, "apiextensions.k8s.io/v1", "CustomResourceDefinition", None);
    for (kind, plural) in [("Issuer", "issuers"), ("Certificate", "certificates")] {
        let name = format!("{plural}.cert-manager.io");
        let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
        let definition = json!({
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": name},
            "spec": {
                "group": "cert-manager.io",
                "scope": "Namespaced",
                "names": {"kind": kind, "plural": plural},
                "versions": [{"name": "v1", "served": true, "storage": true, "schema": schema}],
            },
        });
        apply(&cluster.client, definition).await?;
        eventually(&format!("{name} is served"), async || {
            ensure!(is(&definitions.get(&name).await?, "Established"), "not established");
            Ok(())
        })
        .await?;
    }
    Ok(())
}

/// Cluster API v1.4 gives its CRDs a `caBundle` that is no certificate, for cert-manager to replace.
pub(super) async fn inject_authority(cluster: &ControlPlane) -> Result<()> {
    let definitions = api(&cluster.client, "apiextensions.k8s.io/v1", "CustomResourceDefinition", None);
    let bundle = ByteString(cluster.authority.credentials().certificate.into_bytes());
    let patch = Patch::Merge(json!({"spec": {"conversion": {"webhook": {"clientConfig": {"caBundle": bundle}}}}}));
    for definition in definitions.list(&ListParams::default()).await? {
        if definition.annotations().contains_key(INJECT_FROM) {
            definitions.patch(&definition.name_any(), &PatchParams::default(), &patch).await?;
        }
    }
    Ok(())
}

/// Makes the Secret of our Certificate as cert-manager would, but with only `ca.crt`: each replica has its own key here.
pub(super) async fn publish_authority(cluster: &ControlPlane) -> Result<()> {
    for certificate in components(cluster, "infrastructure-byoh", "cert-manager.io/v1", "Certificate").await? {
        let metadata = json!({"name": certificate.data["spec"]["secretName"], "namespace": certificate.namespace()});
        let data = json!({"ca.crt": cluster.authority.credentials().certificate});
        apply(&cluster.client, json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": data}))
            .await?;
    }
    Ok(())
}

async fn components(
    cluster: &ControlPlane,
    provider: &str,
    api_version: &str,
    kind: &str,
) -> Result<Vec<DynamicObject>> {
    let labelled = ListParams::default().labels(&format!("cluster.x-k8s.io/provider={provider}"));
    Ok(api(&cluster.client, api_version, kind, None).list(&labelled).await?.items)
}

async fn component(cluster: &ControlPlane, provider: &str, api_version: &str, kind: &str) -> Result<DynamicObject> {
    let found = components(cluster, provider, api_version, kind).await?;
    found.into_iter().next().with_context(|| format!("no {kind} is installed for {provider}"))
}

async fn token(cluster: &ControlPlane, namespace: &str, account: &str) -> Result<String> {
    let request = http::Request::post(format!("/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token"))
        .header("Content-Type", "application/json")
        .body(json!({"spec": {"expirationSeconds": 30 * 24 * 3600}}).to_string().into_bytes())?;
    let answer: Value =
        cluster.client.request(request).await.with_context(|| format!("getting a token for {account}"))?;
    Ok(text(&answer["status"]["token"]).to_owned())
}

/// Writes the pod's Secret to `directory`, if it exists. One that cert-manager is to make does not.
async fn mount_secret(cluster: &ControlPlane, namespace: &str, pod: &Value, directory: &Path) -> Result<bool> {
    let name = each(&pod["volumes"]).find_map(|volume| volume["secret"]["secretName"].as_str());
    let secrets = Api::<Secret>::namespaced(cluster.client.clone(), namespace);
    let Some(secret) = secrets.get_opt(name.context("the pod mounts no Secret")?).await? else { return Ok(false) };
    if secret.data.as_ref().is_none_or(|data| !data.contains_key("tls.crt")) {
        return Ok(false);
    }
    fs::create_dir_all(directory)?;
    for (key, value) in secret.data.unwrap_or_default() {
        fs::write(directory.join(key), value.0)?;
    }
    Ok(true)
}

/// The names in the provider's Certificate. Fails where cert-manager would leave the pod or a webhook without it.
async fn certificate_names(cluster: &ControlPlane, provider: &str, pod: &Value) -> Result<Vec<String>> {
    let certificate = component(cluster, provider, "cert-manager.io/v1", "Certificate").await?;
    let spec = &certificate.data["spec"];
    let mounted = each(&pod["volumes"]).any(|volume| volume["secret"]["secretName"] == spec["secretName"]);
    ensure!(mounted, "the Deployment of {provider} does not mount the Secret {}", spec["secretName"]);

    let reference = format!("{}/{}", certificate.namespace().unwrap_or_default(), certificate.name_any());
    for kind in ["ValidatingWebhookConfiguration", "MutatingWebhookConfiguration"] {
        for webhooks in components(cluster, provider, "admissionregistration.k8s.io/v1", kind).await? {
            let injected = webhooks.annotations().get(INJECT_FROM) == Some(&reference);
            ensure!(injected, "{} lacks {INJECT_FROM}: {reference}", webhooks.name_any());
        }
    }
    Ok(each(&spec["dnsNames"]).map(|name| text(name).to_owned()).collect())
}

/// Makes the replica an endpoint of the provider's webhook Service, and returns the port that it is called on.
async fn add_endpoint(
    cluster: &ControlPlane,
    provider: &str,
    deployment: &DynamicObject,
    container: &Value,
    name: &str,
    port: &Port,
) -> Result<u16> {
    let services = components(cluster, provider, "v1", "Service").await?;
    let (service, https) = services
        .iter()
        .find_map(|service| Some((service, each(&service.data["spec"]["ports"]).find(|port| port["port"] == 443)?)))
        .with_context(|| format!("{provider} has no Service on port 443"))?;
    let labels = &deployment.data["spec"]["template"]["metadata"]["labels"];
    let selector = service.data["spec"]["selector"].as_object();
    let selected = selector.is_some_and(|selector| selector.iter().all(|(key, value)| labels[key] == *value));
    ensure!(selected, "the Service {} does not select its Deployment's pods", service.name_any());

    let target = container_port(container, &https["targetPort"])?;
    let slice = json!({
        "apiVersion": "discovery.k8s.io/v1",
        "kind": "EndpointSlice",
        "metadata": {
            "name": name,
            "namespace": service.namespace(),
            "labels": {"kubernetes.io/service-name": service.name_any()},
        },
        "addressType": "IPv4",
        "endpoints": [{"addresses": [port.address], "conditions": {"ready": true}}],
        "ports": [{"name": text(&https["name"]), "port": target}],
    });
    apply(&cluster.client, slice).await?;
    // That API server finds webhooks by the older kind. Only the newest replica is listed.
    if cluster.is_oldest() {
        let subset =
            json!({"addresses": [{"ip": port.address}], "ports": [{"name": text(&https["name"]), "port": target}]});
        let metadata = json!({"name": service.name_any(), "namespace": service.namespace()});
        apply(
            &cluster.client,
            json!({"apiVersion": "v1", "kind": "Endpoints", "metadata": metadata, "subsets": [subset]}),
        )
        .await?;
    }
    Ok(target)
}

/// A port given by its number or its name.
fn container_port(container: &Value, port: &Value) -> Result<u16> {
    let named = each(&container["ports"]).find(|it| it["name"] == *port).map(|it| &it["containerPort"]);
    Ok(named.unwrap_or(port).as_u64().with_context(|| format!("the container has no port {port}"))?.try_into()?)
}
