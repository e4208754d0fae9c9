//! A namespace with a cluster, stand-in hosts and machines, in a few lines.
//!
//! The management cluster doubles as each site's workload cluster, so Nodes appear there.

use std::cell::RefCell;
use std::ops::Deref;
use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use byoh_lab::{Agent, BOOTSTRAP_KUBECONFIG, Management, StandInHost, api, apply, eventually, unique};
use kube::Api;
use kube::api::{DeleteParams, DynamicObject, Patch, PatchParams, PostParams};
use serde_json::{Value, json};

pub const OURS: &str = "infrastructure.cluster.x-k8s.io/v1beta1";
/// Both generations of Cluster API serve this version.
pub const CORE: &str = "cluster.x-k8s.io/v1beta1";
pub const CLUSTER: &str = "c";
pub const SKIP: &str = "--skip-installation";
/// The command by which Cluster API's bootstrap data joins a node.
pub const JOIN: &str = "kubeadm join && echo success > /run/cluster-api/bootstrap-success.complete";

pub struct Site<'a> {
    pub management: &'a Management,
    pub namespace: String,
    /// A bootstrap kubeconfig for the namespace.
    pub token: String,
}

/// A stand-in host and its agent.
pub struct Member {
    host: StandInHost,
    /// The name of its ByoHost.
    pub name: String,
    flags: Vec<String>,
    agent: RefCell<Rc<Agent>>,
}

impl Deref for Member {
    type Target = StandInHost;

    fn deref(&self) -> &StandInHost {
        &self.host
    }
}

impl Member {
    pub fn agent(&self) -> Rc<Agent> {
        self.agent.borrow().clone()
    }

    /// Starts the agent with the flags that it first had, once the last one has ended.
    pub async fn start_again(&self) -> Result<()> {
        let flags: Vec<_> = self.flags.iter().map(String::as_str).collect();
        self.agent.replace(Rc::new(self.host.start_agent(&flags).await?));
        Ok(())
    }

    /// Waits until the host has rebooted itself, and starts the agent as its unit would.
    pub async fn start_after_reboot(&self) -> Result<()> {
        self.agent().wait().await?;
        eventually("the host is back", async || self.run("test ! -e /run/stopping").ok().await).await?;
        self.start_again().await
    }

    /// How often kubeadm ran with this subcommand.
    pub fn ran(&self, subcommand: &str) -> usize {
        self.kubeadm_calls().iter().filter(|call| call.starts_with(subcommand)).count()
    }

    pub async fn is_node(&self) -> Result<bool> {
        self.exists("/etc/kubernetes/kubelet.conf").await
    }

    pub async fn wait_for_file(&self, path: &str) -> Result<()> {
        eventually(&format!("{path} is on {}", self.name), async || {
            ensure!(self.exists(path).await?, "{}", self.agent().log());
            Ok(())
        })
        .await
    }

    pub async fn wait_for_log(&self, text: &str) -> Result<()> {
        eventually(&format!("the agent logs {text:?}"), async || {
            ensure!(self.agent().log().contains(text), "{}", self.agent().log());
            Ok(())
        })
        .await
    }
}

/// Bootstrap data shaped like Cluster API's, with these commands.
pub fn cloud_config(runcmd: &[&str]) -> String {
    let placeholder = json!({"path": "/run/cluster-api/placeholder", "content": "made by the test"});
    let file = json!({"path": "/etc/from-bootstrap", "content": "{{ ds.meta_data.hostname }}"});
    format!("## template: jinja\n#cloud-config\nwrite_files:\n- {placeholder}\n- {file}\nruncmd: {}\n", json!(runcmd))
}

/// A shell command that says it has started by making `/lab/NAME.reached`, then waits for `/lab/NAME.go`.
pub fn gate(name: &str) -> String {
    format!("touch /lab/{name}.reached; until [ -e /lab/{name}.go ]; do sleep 0.05; done")
}

pub fn condition<'a>(object: &'a Value, r#type: &str) -> &'a Value {
    let mut conditions = object["status"]["conditions"].as_array().into_iter().flatten();
    conditions.find(|condition| condition["type"] == r#type).unwrap_or(&Value::Null)
}

/// A ByoHost's labels, without those that follow from the hardware of the machine that runs the lab.
pub fn given_labels(host: &Value) -> Value {
    let labels = host["metadata"]["labels"].as_object().into_iter().flatten();
    labels.filter(|(key, _)| !key.starts_with("hardware.byoh.")).map(|(key, value)| (key, value.clone())).collect()
}

/// Fails unless a file of the checkout has this content. Under BYOH_UPDATE it is written first.
pub fn ensure_generated(path: &str, content: &str, make_target: &str) -> Result<()> {
    if std::env::var_os("BYOH_UPDATE").is_some() {
        std::fs::write(byoh_lab::checkout(path), content)?;
    }
    let stored = std::fs::read_to_string(byoh_lab::checkout(path)).unwrap_or_default();
    ensure!(stored == content, "{path} is stale: run `make {make_target}`");
    Ok(())
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

impl Site<'static> {
    /// A site on the shared management cluster.
    pub async fn new(prefix: &str) -> Result<Self> {
        Site::on(crate::shared().await?, prefix).await
    }
}

impl<'a> Site<'a> {
    pub async fn on(management: &'a Management, prefix: &str) -> Result<Self> {
        let site = Self::empty(management, prefix).await?;
        site.add_cluster(CLUSTER, &management.kubeconfig_for("workload", Some("system:masters"))?).await?;
        Ok(site)
    }

    /// A site with a token and no cluster.
    pub async fn empty(management: &'a Management, prefix: &str) -> Result<Self> {
        let namespace = management.namespace(prefix).await?;
        crate::clusters::note_namespace(management, &namespace);
        Ok(Self { token: management.bootstrap_kubeconfig(&namespace).await?, management, namespace })
    }

    /// Adds a cluster whose control plane is up, and is reached with `kubeconfig`.
    pub async fn add_cluster(&self, name: &str, kubeconfig: &str) -> Result<()> {
        self.add_cluster_at(name, kubeconfig, &self.management.address().ip().to_string()).await
    }

    pub async fn add_cluster_at(&self, name: &str, kubeconfig: &str, endpoint: &str) -> Result<()> {
        let labels = json!({"cluster.x-k8s.io/cluster-name": name});
        let secret = json!({"metadata": {"labels": labels}, "type": "cluster.x-k8s.io/secret", "stringData": {"value": kubeconfig}});
        self.apply("Secret", &format!("{name}-kubeconfig"), secret).await?;
        let endpoint = json!({"host": endpoint, "port": 0});
        self.apply("ByoCluster", name, json!({"spec": {"controlPlaneEndpoint": endpoint}})).await?;
        // By a patch, since v0.5.0's CRD lacks the field and would refuse it in an apply.
        self.patch("ByoCluster", name, json!({"spec": {"allowSharedEndpoint": true}})).await?;
        let reference = json!({"apiVersion": OURS, "kind": "ByoCluster", "name": name});
        self.apply("Cluster", name, json!({"spec": {"infrastructureRef": reference}})).await?;
        self.until("Cluster", name, "has its infrastructure", |cluster| {
            cluster["status"]["infrastructureReady"] == true
        })
        .await?;

        // No control-plane provider is there to say so. Cluster API never takes it back.
        let initialized = json!({
            "type": "ControlPlaneInitialized", "status": "True", "reason": "Initialized", "message": "by the test",
            "lastTransitionTime": "2026-01-01T00:00:00Z",
        });
        let status = json!({"conditions": [initialized], "v1beta2": {"conditions": [initialized]}});
        let status = Patch::Merge(json!({"status": status}));
        eventually("the control plane counts as initialized", async || {
            self.api("Cluster").patch_status(name, &PatchParams::default(), &status).await?;
            // A pass that began earlier may undo that. It has ended once a later change is observed.
            self.patch("Cluster", name, json!({"spec": {"clusterNetwork": {"serviceDomain": unique("pass")}}})).await?;
            let observed =
                |cluster: &Value| cluster["status"]["observedGeneration"] == cluster["metadata"]["generation"];
            let cluster = self.until("Cluster", name, "is observed", observed).await?;
            // A new core keeps its own list apart from v1beta1's.
            let own = cluster["status"].get("v1beta2").filter(|own| own["conditions"].is_array());
            let own = json!({"status": own.unwrap_or(&cluster["status"])});
            ensure!(condition(&own, "ControlPlaneInitialized")["status"] == "True", "{own}");
            Ok(())
        })
        .await
    }

    fn api_version(kind: &str) -> &'static str {
        match kind {
            "Cluster" | "Machine" => CORE,
            "Secret" | "Event" | "Node" | "Namespace" => "v1",
            "Lease" => "coordination.k8s.io/v1",
            "Role" | "RoleBinding" => "rbac.authorization.k8s.io/v1",
            _ => OURS,
        }
    }

    pub fn api(&self, kind: &str) -> Api<DynamicObject> {
        self.api_as(&self.management.client(), kind)
    }

    pub fn api_as(&self, client: &kube::Client, kind: &str) -> Api<DynamicObject> {
        let namespace = (!["Node", "Namespace"].contains(&kind)).then_some(self.namespace.as_str());
        api(client, Self::api_version(kind), kind, namespace)
    }

    pub async fn apply(&self, kind: &str, name: &str, mut object: Value) -> Result<()> {
        (object["apiVersion"], object["kind"]) = (json!(Self::api_version(kind)), json!(kind));
        (object["metadata"]["name"], object["metadata"]["namespace"]) = (json!(name), json!(self.namespace));
        apply(&self.management.client(), object).await.map(drop)
    }

    pub async fn get(&self, kind: &str, name: &str) -> Result<Value> {
        Ok(json!(self.api(kind).get(name).await?))
    }

    pub async fn patch(&self, kind: &str, name: &str, patch: Value) -> Result<()> {
        self.api(kind).patch(name, &PatchParams::default(), &Patch::Merge(patch)).await?;
        Ok(())
    }

    pub async fn patch_status(&self, kind: &str, name: &str, status: Value) -> Result<()> {
        self.api(kind).patch_status(name, &PatchParams::default(), &Patch::Merge(json!({"status": status}))).await?;
        Ok(())
    }

    /// A Node that no host stands behind.
    pub async fn add_node(&self, name: &str, provider_id: &str) -> Result<()> {
        let node = json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}, "spec": {"providerID": provider_id}});
        self.api("Node").create(&PostParams::default(), &serde_json::from_value(node)?).await?;
        Ok(())
    }

    /// Asks for the deletion, and does not wait.
    pub async fn delete(&self, kind: &str, name: &str) -> Result<()> {
        self.api(kind).delete(name, &DeleteParams::default()).await?;
        Ok(())
    }

    pub async fn until(&self, kind: &str, name: &str, what: &str, holds: impl Fn(&Value) -> bool) -> Result<Value> {
        eventually(&format!("{kind} {name} {what}"), async || {
            let object = self.get(kind, name).await?;
            ensure!(holds(&object), "spec {}\nstatus {}", object["spec"], object["status"]);
            Ok(object)
        })
        .await
    }

    pub async fn until_gone(&self, kind: &str, name: &str) -> Result<()> {
        eventually(&format!("{kind} {name} is gone"), async || {
            let object = self.api(kind).get_opt(name).await?;
            ensure!(object.is_none(), "{}", json!(object)["status"]);
            Ok(())
        })
        .await
    }

    pub async fn until_phase(&self, host: &str, phase: &str) -> Result<Value> {
        self.until("ByoHost", host, &format!("is {phase}"), |host| host["status"]["phase"] == phase).await
    }

    /// Waits until Ready has this reason, and a message with `part` in it. Returns the message.
    pub async fn until_reason(&self, kind: &str, name: &str, reason: &str, part: &str) -> Result<String> {
        let says = |object: &Value| {
            let ready = condition(object, "Ready");
            ready["reason"] == reason && text(&ready["message"]).contains(part)
        };
        let object = self.until(kind, name, &format!("gives reason {reason} and says {part:?}"), says).await?;
        Ok(text(&condition(&object, "Ready")["message"]).into())
    }

    /// Waits until the agent has sent two more heartbeats, by when it and the manager have seen all that came before.
    pub async fn two_heartbeats(&self, host: &str) -> Result<()> {
        let name = format!("byoh-host-{host}");
        for _ in 0..2 {
            let before = self.get("Lease", &name).await?;
            self.until("Lease", &name, "is renewed", |lease| lease["spec"]["renewTime"] != before["spec"]["renewTime"])
                .await?;
        }
        Ok(())
    }

    /// Boots a host whose name starts with `prefix`, with no agent yet.
    pub async fn boot(&self, prefix: &str) -> Result<StandInHost> {
        let host = StandInHost::boot(&unique(prefix)).await?;
        host.set_workload_cluster(self.management.kubeconfig())?;
        Ok(host)
    }

    /// Starts the host's agent, and does not wait.
    pub async fn enroll(&self, host: StandInHost, flags: &[&str]) -> Result<Member> {
        let agent = RefCell::new(Rc::new(host.enroll(&self.token, &self.namespace, flags).await?));
        let usual = ["--bootstrap-kubeconfig", BOOTSTRAP_KUBECONFIG, "--namespace", &self.namespace];
        let flags = usual.iter().chain(flags).map(|flag| (*flag).to_owned()).collect();
        Ok(Member { name: host.name().to_lowercase(), host, flags, agent })
    }

    /// An Available host whose agent has these flags. A machine that was waiting may have claimed it already.
    pub async fn host(&self, flags: &[&str]) -> Result<Member> {
        let member = self.enroll(self.boot("host").await?, flags).await?;
        let online = |host: &Value| {
            (host["status"]["phase"] == "Available" || host["spec"]["claim"].is_object())
                && condition(host, "Online")["status"] == "True"
        };
        self.until("ByoHost", &member.name, "is Available", online).await.with_context(|| member.agent().log())?;
        Ok(member)
    }

    /// A Machine and its ByoMachine, which wait for bootstrap data.
    pub async fn machine_without_data(&self, cluster: &str, name: &str, spec: Value) -> Result<()> {
        self.apply("ByoMachine", name, json!({"spec": spec})).await?;
        let spec = json!({
            "clusterName": cluster,
            "version": "v1.34.3+lab",
            "bootstrap": {"dataSecretName": ""},
            "infrastructureRef": {"apiVersion": OURS, "kind": "ByoMachine", "name": name},
        });
        self.apply("Machine", name, json!({"spec": spec})).await
    }

    pub async fn give_data(&self, machine: &str, data: &str) -> Result<()> {
        self.apply("Secret", machine, json!({"stringData": {"value": data, "format": "cloud-config"}})).await?;
        self.patch("Machine", machine, json!({"spec": {"bootstrap": {"dataSecretName": machine}}})).await
    }

    /// A Machine, a ByoMachine with this spec and a Secret with this bootstrap data, all called `name`.
    pub async fn machine(&self, name: &str, spec: Value, data: &str) -> Result<()> {
        self.machine_without_data(CLUSTER, name, spec).await?;
        self.give_data(name, data).await
    }

    /// Waits until Cluster API has linked the Machine to its Node. Returns the ByoMachine.
    pub async fn until_running(&self, machine: &str) -> Result<Value> {
        let byo_machine = self
            .until("ByoMachine", machine, "is Ready", |byo_machine| condition(byo_machine, "Ready")["status"] == "True")
            .await?;
        self.until("Machine", machine, "has its Node", |machine| machine["status"]["nodeRef"].is_object()).await?;
        Ok(byo_machine)
    }

    /// A new host that is the node of a new machine.
    pub async fn node(&self, machine: &str) -> Result<Member> {
        let member = self.host(&[SKIP]).await?;
        self.machine(machine, json!({}), &cloud_config(&[JOIN])).await?;
        self.until_running(machine).await?;
        Ok(member)
    }

    /// Deletes the Machine, and waits until its host is Available.
    pub async fn release(&self, machine: &str, host: &Member) -> Result<()> {
        self.delete("Machine", machine).await?;
        self.until_gone("Machine", machine).await?;
        self.until_phase(&host.name, "Available").await.map(drop)
    }
}
