//! `handover`: a token for the target, in a Secret of the source that the chosen hosts may read.
//!
//! The ByoHost does not own the RoleBinding, so an agent that is offline during the move can still read the Secret later.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use anyhow::{Context, Result, bail};
use futures::TryStreamExt;
use jiff::Timestamp;
use k8s_openapi::api::{
    core::v1::Secret,
    rbac::v1::{Role, RoleBinding},
};
use kube::{
    Api, Resource,
    api::{DeleteParams, ListParams, PostParams},
    core::ObjectMeta,
    runtime::watcher::{Config, Event},
};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, from_value, json};

use super::{
    args::{HandoverArgs, TargetArgs},
    management_cluster::{cluster_id, ensure_namespace},
    writes::{annotate, each},
};
use crate::{
    api::{
        Object,
        bootstrap_kubeconfig::{BootstrapKubeconfig, TokenSpec},
        host::{ByoHost, Feature},
        host_credentials::HostCredentials,
        identity::HostUser,
        moving::{HANDOVER_EXPIRES, HANDOVER_KEY, HANDOVER_PREFIX, handover_has_expired},
        names,
    },
    client::Diagnose,
    ctl::{
        args::{Format, Hosts},
        failure::{Exit, Request},
        hosts,
        output::{self, Columns, remark, warn},
        session::{self, Session},
        token, wait,
    },
};

/// Keeps a RoleBinding far below the size that the server takes.
const HOSTS_PER_BINDING: usize = 500;
const TOO_OLD_FOR_TOKENS: &str =
    "the target has --host-credentials service-account, which takes an agent of v0.7.0 or later; upgrade it first";

/// The value of a handover's label.
#[derive(Clone, Copy)]
pub enum Origin {
    Handover,
    Move,
}

impl Origin {
    fn label(self) -> &'static str {
        match self {
            Self::Handover => "handover",
            Self::Move => "move",
        }
    }
}

/// Whether an agent has stored a handover.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub enum State {
    Holds,
    NoAgent,
    Offline,
    Unanswered,
    Failed,
}

#[derive(Serialize)]
pub struct HandoverStatus {
    pub namespace: String,
    pub name: String,
    pub state: State,
    pub message: String,
}

impl HandoverStatus {
    fn of(host: &ByoHost, handover: &str) -> Self {
        let held = host.agent().and_then(|agent| agent.handover.as_ref()).filter(|held| held.name == handover);
        let (state, message) = match held {
            Some(held) if held.failure.is_empty() => (State::Holds, String::new()),
            Some(held) => (State::Failed, format!("{}; see --server and --certificate-authority", held.failure)),
            None if !host.agent_features().journal => {
                (State::Failed, "v0.5.0's agent takes no handover; upgrade it, or enroll it anew after the move".into())
            }
            None if host.key_fingerprint().is_none() => (State::NoAgent, "no agent has enrolled".into()),
            None if is_away(host) => {
                (State::Offline, "it finds the handover when it returns, if this cluster is still there".into())
            }
            None => (State::Unanswered, "its agent has not answered; see `journalctl -u byoh-hostagent` there".into()),
        };
        Self { namespace: host.ns().into(), name: host.name().into(), state, message }
    }

    pub fn lacks(&self) -> bool {
        !matches!(self.state, State::Holds | State::NoAgent)
    }
}

fn is_away(host: &ByoHost) -> bool {
    hosts::is_offline(host) || host.agent().is_none()
}

/// Sorts by time, so that an agent can tell the newer of two handovers of one second.
pub fn new_id() -> String {
    format!("{:x}{:04x}", Timestamp::now().as_millisecond(), fastrand::u16(..))
}

/// The two management clusters, as a handover needs them.
pub struct Route<'a> {
    pub source: &'a Session,
    pub target: &'a Session,
    /// The target as hosts see it.
    pub token: TokenSpec,
    pub timeout: Duration,
}

impl<'a> Route<'a> {
    pub fn new(source: &'a Session, target: &'a Session, args: &TargetArgs, timeout: Duration) -> Result<Self> {
        let token = token::spec(&target.config, args.server.as_deref(), args.certificate_authority.as_deref())?;
        let token = TokenSpec { ttl_seconds: Some(args.ttl), known_hosts_only: true, ..token };
        Ok(Self { source, target, token, timeout })
    }

    /// Sends the target's bootstrap kubeconfig to hosts of one namespace, and waits for the agents that are online.
    pub async fn give(&self, id: &str, origin: Origin, hosts: &[ByoHost]) -> Result<Vec<HandoverStatus>> {
        let name = format!("{HANDOVER_PREFIX}{id}");
        let enrolled: Vec<_> = hosts.iter().filter(|host| host.key_fingerprint().is_some()).collect();
        let Some(first) = enrolled.first() else {
            return Ok(hosts.iter().map(|host| HandoverStatus::of(host, &name)).collect());
        };
        let metadata = ObjectMeta {
            name: Some(name.clone()),
            namespace: Some(first.ns().into()),
            labels: Some([(names::HANDOVER.into(), origin.label().into())].into()),
            ..ObjectMeta::default()
        };
        let token = self.issue(metadata.clone(), first.label(names::WATCH_FILTER)).await?;
        drop_expired(self.source, first.ns()).await?;
        self.grant(metadata, &token, &enrolled).await?;
        each(enrolled, async |host| tell(self.source, host, Some(&name)).await).await?;

        let has_answered = |host: &ByoHost| HandoverStatus::of(host, &name).state != State::Unanswered;
        let hosts = follow(self.source, hosts, self.timeout, has_answered).await?;
        let takes_tokens = credentials_in(self.target).await? == HostCredentials::ServiceAccount;
        let status = |host: &ByoHost| {
            let status = HandoverStatus::of(host, &name);
            match takes_tokens && host.agent().is_some() && !host.declares(Feature::ServiceAccountTokens) {
                true => HandoverStatus { state: State::Failed, message: TOO_OLD_FOR_TOKENS.into(), ..status },
                false => status,
            }
        };
        Ok(hosts.iter().map(status).collect())
    }

    async fn issue(&self, mut metadata: ObjectMeta, watch_filter: Option<&str>) -> Result<BootstrapKubeconfig> {
        metadata.labels.get_or_insert_default().extend(watch_filter.map(|it| (names::WATCH_FILTER.into(), it.into())));
        let wanted = BootstrapKubeconfig { metadata, spec: self.token.clone(), ..BootstrapKubeconfig::default() };
        ensure_namespace(self.target, wanted.ns()).await.context("in the target")?;
        let api = self.target.api(wanted.ns());
        let created = api.create(&PostParams::default(), &wanted).await.to("create a token in the target")?;
        let issued = token::issued(api.clone(), &wanted.spec, &created, self.timeout).await.context("in the target");
        if issued.is_err() {
            delete(&api, created.name(), "the unused token in the target").await?;
        }
        issued
    }

    async fn grant(&self, mut metadata: ObjectMeta, token: &BootstrapKubeconfig, hosts: &[&ByoHost]) -> Result<()> {
        let (name, namespace) = (token.name(), token.ns());
        let mut secret =
            json!({"metadata": metadata, "stringData": {HANDOVER_KEY: token.status.bootstrap_kubeconfig_data}});
        secret["metadata"]["annotations"] = json!({HANDOVER_EXPIRES: token.status.expires_at});
        let secret: Secret = self.create(namespace, secret).await?;

        metadata.owner_references = Some(secret.owner_ref(&()).into_iter().collect());
        let rule = json!({"apiGroups": [""], "resources": ["secrets"], "resourceNames": [name], "verbs": ["get"]});
        self.create::<Role>(namespace, json!({"metadata": metadata, "rules": [rule]})).await?;
        let kind = credentials_in(self.source).await?;
        for (index, hosts) in hosts.chunks(HOSTS_PER_BINDING).enumerate() {
            metadata.name = Some(format!("{name}-{index}"));
            let role = json!({"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": name});
            let subjects: Vec<_> =
                hosts.iter().filter_map(|host| HostUser::of(host)).flat_map(|user| user.subjects(kind)).collect();
            let binding = json!({"metadata": metadata, "roleRef": role, "subjects": subjects});
            self.create::<RoleBinding>(namespace, binding).await?;
        }
        Ok(())
    }

    async fn create<K>(&self, namespace: &str, object: Value) -> Result<K>
    where
        K: Resource<Scope = kube::core::NamespaceResourceScope, DynamicType = ()>,
        K: Clone + Serialize + DeserializeOwned + std::fmt::Debug,
    {
        let created = self.source.api(namespace).create(&PostParams::default(), &from_value::<K>(object)?).await;
        created.to(format!("create the handover's {}", K::kind(&())))
    }
}

/// One who may not get the namespace of the hosts' ServiceAccounts is taken to have a cluster without it.
async fn credentials_in(session: &Session) -> Result<HostCredentials> {
    match session.host_credentials().await {
        Err(error) if error.code() == Some(403) => Ok(HostCredentials::Certificate),
        kind => kind.to("find out which credentials hosts have"),
    }
}

/// Sets or removes the annotation that makes an agent fetch the handover.
async fn tell(source: &Session, host: &ByoHost, handover: Option<&str>) -> Result<()> {
    match hosts::patch(source, host, annotate(names::HANDOVER, handover)).await {
        Err(error) if error.is_not_found() => Ok(()),
        patched => patched.map(drop).to(format!("tell host {} of the handover", host.name())),
    }
}

/// Deletes an object, if it is there.
pub async fn delete<K: Clone + DeserializeOwned + std::fmt::Debug>(api: &Api<K>, name: &str, what: &str) -> Result<()> {
    match api.delete(name, &DeleteParams::background()).await {
        Err(error) if error.is_not_found() => Ok(()),
        deleted => deleted.map(drop).to(format!("delete {what}")),
    }
}

async fn secrets(source: &Session, scope: Option<&str>, selector: &str) -> Result<Vec<Secret>> {
    session::list(&source.api_in(scope), ListParams::default().labels(selector)).await.to("list handovers")
}

async fn drop_expired(source: &Session, namespace: &str) -> Result<()> {
    for secret in secrets(source, Some(namespace), names::HANDOVER).await? {
        if handover_has_expired(&secret, Timestamp::now()) {
            delete(&source.api::<Secret>(namespace), secret.name(), "an expired handover").await?;
        }
    }
    Ok(())
}

/// These hosts of one namespace, once each is `done` or gone, or as they are when the time is up.
async fn follow(
    source: &Session,
    hosts: &[ByoHost],
    timeout: Duration,
    done: impl Fn(&ByoHost) -> bool,
) -> Result<Vec<ByoHost>> {
    let mut latest: BTreeMap<_, _> = hosts.iter().map(|host| (host.name().to_owned(), host.clone())).collect();
    let mut open: BTreeSet<_> = latest.keys().cloned().collect();
    let Some(namespace) = hosts.first().map(Object::ns) else { return Ok(Vec::new()) };
    let mut events = wait::events(source.api::<ByoHost>(namespace), Config::default(), "hosts".into());
    let watching = async {
        while !open.is_empty() {
            match events.try_next().await? {
                Some(Event::Apply(host) | Event::InitApply(host)) if latest.contains_key(host.name()) => {
                    if done(&host) {
                        open.remove(host.name());
                    }
                    latest.insert(host.name().into(), host);
                }
                Some(Event::Delete(host)) => drop((open.remove(host.name()), latest.remove(host.name()))),
                Some(_) => {}
                None => bail!("the watch on hosts ended"),
            }
        }
        Ok(())
    };
    wait::within(timeout, watching).await.transpose()?;
    Ok(latest.into_values().collect())
}

/// Cancels one handover in the source. Returns the hosts that were told of it.
pub async fn withdraw(source: &Session, namespace: &str, name: &str) -> Result<Vec<ByoHost>> {
    let mut told: Vec<ByoHost> = session::list(&source.api(namespace), ListParams::default()).await.to("list hosts")?;
    told.retain(|host| host.annotation(names::HANDOVER) == Some(name));
    each(&told, async |host| tell(source, host, None).await).await?;
    delete(&source.api::<Secret>(namespace), name, "the handover").await?;
    Ok(told)
}

pub async fn revoke(target: &Session, namespace: &str, name: &str) -> Result<()> {
    delete(&target.api::<BootstrapKubeconfig>(namespace), name, "the handover's token in the target").await
}

async fn cancel(source: &Session, target: Option<&Session>, timeout: Duration) -> Result<()> {
    let selector = format!("{}={}", names::HANDOVER, Origin::Handover.label());
    let handovers = secrets(source, source.scope(), &selector).await?;
    if handovers.is_empty() {
        remark(format!("There is no handover {}", source.place()));
    }
    for handover in handovers {
        let (namespace, name) = (handover.ns(), handover.name());
        match target {
            Some(target) => revoke(target, namespace, name).await?,
            None => remark(format!(
                "To revoke its token too, run `kubectl delete bootstrapkubeconfig {name} -n {namespace}` in the target"
            )),
        }
        let holds = |host: &ByoHost| host.agent().and_then(|it| it.handover.as_ref()).is_some_and(|it| it.name == name);
        let told = withdraw(source, namespace, name).await?;
        for host in follow(source, &told, timeout, |host| !holds(host) || is_away(host)).await? {
            if holds(&host) {
                warn(format!("host {} still holds it, and drops it when its agent next answers", host.name()));
            }
        }
        output::print(format!("{name} cancelled"))?;
    }
    Ok(())
}

pub async fn run(source: &Session, args: HandoverArgs) -> Result<()> {
    let target = super::open_target(source, &args.target)?;
    let Some(target) = target.as_ref().filter(|_| !args.cancel) else {
        return cancel(source, target.as_ref(), args.timeout).await;
    };
    if cluster_id(source, "source").await? == cluster_id(target, "target").await? {
        return Err(super::same_cluster());
    }
    let route = Route::new(source, target, &args.target, args.timeout)?;
    let found = match (args.names, args.selector) {
        (names, None) if names.is_empty() => hosts::list(source, ListParams::default()).await?,
        (names, selector) => hosts::find(source, &Hosts { names, selector }).await?,
    };
    let mut hosts: Vec<_> = found.into_iter().map(|found| found.host).collect();
    if hosts.is_empty() {
        bail!("there is no host {}; see `byohctl host list -A`", source.place());
    }
    hosts.sort_by(|one, other| one.ns().cmp(other.ns()));
    remark(format!("Sending the bootstrap kubeconfig of {} to {} hosts", route.token.apiserver, hosts.len()));
    let mut standings = Vec::new();
    for of_namespace in hosts.chunk_by(|one, next| one.ns() == next.ns()) {
        standings.extend(route.give(&new_id(), Origin::Handover, of_namespace).await?);
    }
    report(source, &standings, route.token.lifetime())
}

fn report(source: &Session, standings: &[HandoverStatus], lifetime: Duration) -> Result<()> {
    let others: Vec<_> = standings.iter().filter(|handover_status| handover_status.state != State::Holds).collect();
    if source.format != Format::Table {
        output::print(output::serialize(&json!({"hosts": standings}), source.format)?)?;
    } else if !others.is_empty() {
        let row = |it: &&HandoverStatus| {
            vec![it.namespace.clone(), it.name.clone(), format!("{:?}", it.state), it.message.clone()]
        };
        let header = ["NAMESPACE", "NAME", "STATE", "MESSAGE"].map(String::from).to_vec();
        output::print(Columns::default().render([header].into_iter().chain(others.iter().map(row))))?;
    }
    remark(format!(
        "{} of {} hosts hold the handover, which lasts {}. Each agent switches once its ByoHost has moved",
        standings.len() - others.len(),
        standings.len(),
        humantime::format_duration(lifetime)
    ));
    match others.iter().filter(|handover_status| handover_status.lacks()).count() {
        0 => Ok(()),
        count => Err(Exit::NeedsAttention.because(format!("{count} of the hosts do not hold the handover"))),
    }
}
