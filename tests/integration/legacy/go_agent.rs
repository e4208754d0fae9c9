//! Replays the requests of v0.5.0's agent, with its faults, and notes what it would have done to its host.

use std::cell::{Cell, RefCell};

use anyhow::{Context, Result, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use byoh_lab::{client, eventually, unique};
use k8s_openapi::api::certificates::v1::CertificateSigningRequest;
use kube::api::{DynamicObject, ListParams, Patch, PatchParams, PostParams};
use kube::{Api, Client};
use rcgen::{CertificateParams, DistinguishedName, DnType, KeyPair};
use serde_json::{Map, Value, from_value, json};

use crate::support::{Site, condition, text};

pub const GROUP: &str = "byoh:hosts";
pub const PREFIX: &str = "byoh.infrastructure.cluster.x-k8s.io";
pub const BOOTSTRAPPED: &str = "K8sNodeBootstrapSucceeded";
pub const INSTALLED: &str = "K8sComponentsInstallationSucceeded";

pub struct GoAgent<'a> {
    pub site: &'a Site<'a>,
    pub name: String,
    pub client: Client,
    pub skips_installation: bool,
    pub is_node: Cell<bool>,
    /// `join`, `reset`, and the text of each script.
    pub ran: RefCell<Vec<String>>,
}

pub fn facts() -> Value {
    json!({
        "hostinfo": {"osname": "linux", "osimage": "Ubuntu 20.04.6 LTS", "architecture": "amd64"},
        "network": [{"networkInterfaceName": "eth0", "macAddr": "", "ipAddrs": ["192.0.2.7/24"], "connected": true}],
    })
}

/// Sets a condition as Cluster API v1.4 does: True with no reason, the list sorted, Ready first.
pub fn mark(host: &mut Value, r#type: &str, unless: Option<&str>) {
    let mut new = json!({"type": r#type, "status": "True", "lastTransitionTime": "2024-01-01T00:00:00Z"});
    if let Some(reason) = unless {
        let severity = if reason == "CloudInitExecutionFailed" { "Error" } else { "Info" };
        (new["status"], new["reason"], new["severity"]) = (json!("False"), json!(reason), json!(severity));
    }
    if ["status", "reason"].iter().any(|field| condition(host, r#type)[field] != new[field]) {
        let mut all = host["status"]["conditions"].as_array().cloned().unwrap_or_default();
        all.retain(|old| old["type"] != r#type);
        all.push(new);
        all.sort_by_key(|it| (it["type"] != "Ready", text(&it["type"]).to_owned()));
        host["status"]["conditions"] = json!(all);
    }
}

fn holds(host: &Value, r#type: &str) -> bool {
    condition(host, r#type)["status"] == "True"
}

/// A merge patch in which a map that is left empty is null.
fn difference(old: &Value, new: &Value) -> Value {
    let (Some(old), Some(new)) = (old.as_object(), new.as_object()) else { return new.clone() };
    if new.is_empty() {
        return Value::Null;
    }
    let gone = old.keys().filter(|key| !new.contains_key(*key)).map(|key| (key.clone(), Value::Null));
    let changed = new.iter().filter(|(key, value)| old.get(*key) != Some(value));
    let changed = changed.map(|(key, value)| (key.clone(), difference(old.get(key).unwrap_or(&Value::Null), value)));
    Value::Object(gone.chain(changed).collect::<Map<_, _>>())
}

fn remove(object: &mut Value, map: &str, keys: impl IntoIterator<Item = impl AsRef<str>>) {
    if let Some(map) = object.pointer_mut(map).and_then(Value::as_object_mut) {
        keys.into_iter().for_each(|key| drop(map.remove(key.as_ref())));
    }
}

impl<'a> GoAgent<'a> {
    /// An agent that has its certificate.
    pub async fn of(site: &'a Site<'a>, name: &str, skips_installation: bool) -> Result<Self> {
        let client = client(&site.management.kubeconfig_for(&format!("byoh:host:{name}"), Some(GROUP))?).await?;
        Ok(Self {
            site,
            name: name.into(),
            client,
            skips_installation,
            is_node: Cell::default(),
            ran: RefCell::default(),
        })
    }

    /// A free host that the running manager has adopted.
    pub async fn adopted(site: &'a Site<'a>, skips_installation: bool) -> Result<Self> {
        let agent = Self::of(site, &unique("go"), skips_installation).await?;
        site.apply("ByoHost", &agent.name, json!({})).await?;
        site.patch_status("ByoHost", &agent.name, facts()).await?;
        agent.until_phase("Available").await?;
        Ok(agent)
    }

    /// Asks for a certificate with the site's token, and waits for the answer.
    pub async fn enroll(site: &'a Site<'a>, name: &str) -> Result<Self> {
        let (key, mut params) = (KeyPair::generate()?, CertificateParams::default());
        params.distinguished_name = DistinguishedName::new();
        params.distinguished_name.push(DnType::OrganizationName, GROUP);
        params.distinguished_name.push(DnType::CommonName, format!("byoh:host:{name}"));
        let pem = BASE64_STANDARD.encode(params.serialize_request(&key)?.pem()?);
        let spec =
            json!({"request": pem, "signerName": "kubernetes.io/kube-apiserver-client", "usages": ["client auth"]});
        let requests = Api::<CertificateSigningRequest>::all(client(&site.token).await?);
        let request = unique(&format!("byoh-csr-{name}"));
        requests
            .create(&PostParams::default(), &from_value(json!({"metadata": {"name": request}, "spec": spec}))?)
            .await?;
        let answer = eventually("the request is answered", async || {
            let answer = json!(requests.get(&request).await?);
            let unapproved = ["Denied", "ByohWaiting"].iter().any(|r#type| holds(&answer, r#type));
            ensure!(unapproved || answer["status"]["certificate"].is_string(), "{}", answer["status"]);
            Ok(answer)
        })
        .await?;
        let certificate = answer["status"]["certificate"].as_str().with_context(|| answer["status"].to_string())?;
        let mut kubeconfig: Value = serde_json::from_str(&site.management.kubeconfig_for("unused", None)?)?;
        kubeconfig["users"][0]["user"] = json!({"client-certificate-data": certificate, "client-key-data": BASE64_STANDARD.encode(key.serialize_pem())});
        Ok(Self { client: client(&kubeconfig.to_string()).await?, ..Self::of(site, name, true).await? })
    }

    pub fn hosts(&self) -> Api<DynamicObject> {
        self.site.api_as(&self.client, "ByoHost")
    }

    /// What it does when it starts. Any error here would end it for good.
    pub async fn start(&self) -> Result<()> {
        self.hosts().get(&self.name).await?;
        let mut facts = facts();
        facts["network"][0]["macAddr"] = json!(unique("changed"));
        self.patch(true, json!({"status": facts})).await?;
        Ok(self.hosts().list(&ListParams::default().fields(&format!("metadata.name={}", self.name))).await.map(drop)?)
    }

    pub async fn patch(&self, status: bool, patch: Value) -> kube::Result<()> {
        let (hosts, params, patch) = (self.hosts(), PatchParams::default(), Patch::Merge(patch));
        match status {
            true => hosts.patch_status(&self.name, &params, &patch).await.map(drop),
            false => hosts.patch(&self.name, &params, &patch).await.map(drop),
        }
    }

    pub async fn secret(&self, reference: &Value, key: &str) -> Result<String> {
        let secrets = byoh_lab::api(&self.client, "v1", "Secret", Some(text(&reference["namespace"])));
        let secret = secrets.get(text(&reference["name"])).await?;
        Ok(String::from_utf8(BASE64_STANDARD.decode(text(&secret.data["data"][key]))?)?)
    }

    fn run(&self, command: &str) {
        self.ran.borrow_mut().push(command.into());
    }

    fn reset(&self) {
        self.run("reset");
        self.is_node.set(false);
    }

    /// The first half of a pass: the host as it was read, as it is to be, and how the work went.
    pub async fn work(&self) -> Result<(Value, Value, Result<()>)> {
        let before = json!(self.hosts().get(&self.name).await?);
        let mut host = before.clone();
        let annotations = &before["metadata"]["annotations"];
        let outcome = match annotations[format!("{PREFIX}/unregistering")].is_string() {
            _ if annotations["cluster.x-k8s.io/paused"].is_string() => Ok(()),
            true => self.clean_up(&mut host),
            false => self.bootstrap(&mut host).await,
        };
        Ok((before, host, outcome))
    }

    async fn bootstrap(&self, host: &mut Value) -> Result<()> {
        let spec = host["spec"].clone();
        if host["status"]["machineRef"].is_null() {
            mark(host, BOOTSTRAPPED, Some("WaitingForMachineRefToBeAssigned"));
        } else if spec["bootstrapSecret"].is_null() {
            mark(host, BOOTSTRAPPED, Some("BootstrapDataSecretUnavailable"));
        } else if !holds(host, BOOTSTRAPPED) {
            self.secret(&spec["bootstrapSecret"], "value").await?;
            if !self.skips_installation && !holds(host, INSTALLED) {
                if spec["installationSecret"].is_null() {
                    mark(host, INSTALLED, Some("K8sInstallationSecretUnavailable"));
                    return Ok(());
                }
                host["spec"]["uninstallationScript"] =
                    json!(self.secret(&spec["installationSecret"], "uninstall").await?);
                self.run(&self.secret(&spec["installationSecret"], "install").await?);
                mark(host, INSTALLED, None);
            }
            self.run("join");
            if self.is_node.replace(true) {
                self.reset();
                mark(host, BOOTSTRAPPED, Some("CloudInitExecutionFailed"));
            } else {
                self.site.add_node(&self.name, "").await?;
                mark(host, BOOTSTRAPPED, None);
            }
        }
        Ok(())
    }

    fn clean_up(&self, host: &mut Value) -> Result<()> {
        if holds(host, INSTALLED) {
            self.reset();
            if !self.skips_installation {
                self.run(host["spec"]["uninstallationScript"].as_str().context("UninstallationScript not found")?);
            }
            mark(host, INSTALLED, Some("K8sNodeAbsent"));
        }
        mark(host, BOOTSTRAPPED, Some("K8sNodeAbsent"));
        remove(host, "/spec", ["bootstrapSecret", "installationSecret", "uninstallationScript"]);
        remove(host, "/metadata/labels", ["cluster.x-k8s.io/cluster-name", &format!("{PREFIX}/byomachine-name")]);
        let annotations = ["unregistering", "endpointip", "k8sversion", "bundle-registry"];
        remove(host, "/metadata/annotations", annotations.map(|key| format!("{PREFIX}/{key}")));
        remove(host, "/status", ["machineRef"]);
        Ok(())
    }

    /// The first of a pass's three writes.
    pub async fn write_conditions(&self, before: &Value, after: &Value) -> Result<()> {
        let changed = |r#type: &&str| condition(before, r#type) != condition(after, r#type);
        let changed: Vec<_> = [BOOTSTRAPPED, INSTALLED].into_iter().filter(changed).collect();
        while !changed.is_empty() {
            let mut latest = json!(self.hosts().get(&self.name).await?);
            for r#type in &changed {
                let now = condition(&latest, r#type);
                ensure!([before, after].iter().any(|it| condition(it, r#type) == now), "another changed {}", r#type);
                mark(&mut latest, r#type, condition(after, r#type)["reason"].as_str());
            }
            let version = json!({"resourceVersion": latest["metadata"]["resourceVersion"]});
            match self
                .patch(true, json!({"metadata": version, "status": {"conditions": latest["status"]["conditions"]}}))
                .await
            {
                Err(kube::Error::Api(status)) if status.code == 409 => {}
                written => return Ok(written?),
            }
        }
        Ok(())
    }

    /// The second.
    pub async fn write_spec(&self, before: &Value, after: &Value) -> Result<()> {
        let [old, new] = [before, after].map(|host| json!({"metadata": host["metadata"], "spec": host["spec"]}));
        let mut patch = difference(&old, &new);
        // Go always has a spec, so its fields go one by one.
        if patch.get("spec").is_some_and(Value::is_null) {
            patch["spec"] =
                old["spec"].as_object().into_iter().flatten().map(|(key, _)| (key.clone(), Value::Null)).collect();
        }
        if old != new {
            self.patch(false, patch).await?;
        }
        Ok(())
    }

    /// The third.
    pub async fn write_machine_ref(&self, before: &Value, after: &Value) -> Result<()> {
        if before["status"]["machineRef"] != after["status"]["machineRef"] {
            self.patch(true, json!({"status": {"machineRef": null}})).await?;
        }
        Ok(())
    }

    /// Each write is tried, even if the work or the write before has failed.
    pub async fn pass(&self) -> Result<()> {
        let (before, after, outcome) = self.work().await?;
        let conditions = self.write_conditions(&before, &after).await;
        let spec = self.write_spec(&before, &after).await;
        self.write_machine_ref(&before, &after).await.and(spec).and(conditions).and(outcome)
    }

    /// Makes pass after pass until an object is as it should be.
    pub async fn until(&self, kind: &str, name: &str, holds: impl Fn(&Value) -> bool) -> Result<Value> {
        eventually(&format!("with {}'s agent, {kind} {name} is as expected", self.name), async || {
            self.pass().await?;
            let object = self.site.get(kind, name).await?;
            ensure!(holds(&object), "spec {}\nstatus {}", object["spec"], object["status"]);
            Ok(object)
        })
        .await
    }

    pub async fn until_phase(&self, phase: &str) -> Result<Value> {
        self.until("ByoHost", &self.name, |host| host["status"]["phase"] == phase).await
    }

    pub async fn until_running(&self, machine: &str) -> Result<Value> {
        self.until_phase("Provisioned").await?;
        self.site.until_running(machine).await
    }

    pub async fn release(&self, machine: &str) -> Result<()> {
        self.site.delete("Machine", machine).await?;
        self.until_phase("Available").await?;
        self.site.until_gone("Machine", machine).await
    }
}
