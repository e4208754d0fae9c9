//! The host's state machine: inspects the host, runs the claim's next step, reports it, and retries with backoff. While
//! the claim needs nothing, it runs the steps of `spec.operation`.

use std::{collections::BTreeMap, net::IpAddr, sync::Arc, time::Duration};

use k8s_openapi::{ByteString, api::core::v1::Secret};
use kube::Api;
use tokio::{
    sync::watch,
    time::{Instant, sleep, sleep_until, timeout},
};

use super::{
    channels::{WatchedHost, WorkerStatus},
    cloud_config::{CloudConfig, InstanceData},
    flags::{Flags, system_hostname},
    host::{Facts, NodeNetwork, ProxyBypass, node},
    journal::Record,
    metrics,
    operation::{self, Next, Operations, Schedule, Workplace},
    plan::{self, NodeState, Step},
    steps::Steps,
};
use crate::{
    api::{
        Object, Reference,
        host::{ByoHost, Claim, ClaimStatus, HostSpec, Problem, Release, Stage},
        installer::{INSTALL_SCRIPT, PLAN, UNINSTALL_SCRIPT},
        names,
        operation::{Operation, OperationPhase, OperationStatus, OperationType},
        preflight::Check,
        reason::Reason,
        version::KubernetesVersion,
    },
    artifacts::Plan,
    client::{Backoff, describe},
};

const RETRY: Backoff = Backoff::new(Duration::from_secs(2), Duration::from_secs(5 * 60));
/// How often an idle agent checks whether someone has run kubeadm by hand.
const POLL_INTERVAL: Duration = Duration::from_secs(5);
/// The host's Role may allow a Secret a moment after the ByoHost names it.
const SECRET_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a purged host's agent tries to report that.
const LAST_REPORT_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Worker {
    flags: Arc<Flags>,
    steps: Steps,
    operations: Operations,
    schedule: Schedule,
    watched: watch::Receiver<Option<WatchedHost>>,
    is_sole_agent: watch::Receiver<bool>,
    progress: watch::Sender<Option<WorkerStatus>>,
}

fn claim_status(record: &Record, step: &str) -> ClaimStatus {
    let (holder, failure) = (record.holder.clone(), record.reported_failure());
    ClaimStatus {
        holder,
        stage: record.stage,
        step: step.into(),
        failure,
        resets: record.resets,
        old_node: String::new(),
    }
}

fn endpoint_of(record: Option<&Record>) -> Vec<IpAddr> {
    record.map(|record| record.endpoint_addresses.clone()).unwrap_or_default()
}

fn publish(progress: &watch::Sender<Option<WorkerStatus>>, new: WorkerStatus) {
    metrics::progress(&new);
    progress.send_if_modified(|old| old.replace(new.clone()) != Some(new));
}

pub async fn run(
    flags: Arc<Flags>,
    watched: watch::Receiver<Option<WatchedHost>>,
    is_sole_agent: watch::Receiver<bool>,
    progress: watch::Sender<Option<WorkerStatus>>,
) {
    let journal = loop {
        match Steps::open_journal(&flags.state_dir) {
            Ok(journal) => break journal,
            Err(problem) => {
                if progress.borrow().is_none() {
                    tracing::error!("{}", problem.message);
                }
                publish(&progress, WorkerStatus { obstacle: Some(problem), ..WorkerStatus::default() });
                sleep(POLL_INTERVAL).await;
            }
        }
    };
    let sender = progress.clone();
    let observer = move |record: Option<&Record>, step: &str| {
        let before = sender.borrow().clone().unwrap_or_default();
        let carries = record.map(|record| claim_status(record, step));
        publish(&sender, WorkerStatus { carries, obstacle: None, endpoint: endpoint_of(record), ..before });
    };
    let steps = Steps::new(&flags, journal, Box::new(observer)).await;
    let sender = progress.clone();
    let observer = move |operation| {
        let before = sender.borrow().clone().unwrap_or_default();
        publish(&sender, WorkerStatus { operation: Some(operation), ..before });
    };
    let operations = Operations::new(flags.clone(), Box::new(observer));
    Worker { flags, steps, operations, schedule: Schedule::default(), watched, is_sole_agent, progress }.work().await;
}

impl Worker {
    async fn work(mut self) {
        let mut retry = Retry::default();
        if let Some(problem) = self.interruption() {
            retry.asked = self
                .steps
                .journal
                .entries()
                .claim
                .as_ref()
                .map(|record| (record.holder.id.clone(), None, record.reset_commands.clone()));
            self.fail(&mut retry, Step::Bootstrap, problem);
        }
        loop {
            let watched = self.watched.borrow_and_update().clone();
            let spec = watched.as_ref().map(|watched| &watched.host.spec);
            let claim = spec.and_then(|spec| spec.claim.as_ref());
            if let Some(claim) = claim {
                self.steps.follow(claim);
            }
            let (node_state, is_sole_agent) = (self.steps.node_state(claim), *self.is_sole_agent.borrow_and_update());
            let step = plan::next(self.steps.journal.entries(), spec, node_state, self.flags.skip_installation);
            let step = if step.needs_sole_agent() && !is_sole_agent { Step::Wait } else { step };
            if let Some(spec) = spec {
                retry.start_over_if_new(spec.claim.as_ref());
            }
            self.follow_schedule(watched.as_ref());
            let result = self.operations.result(spec);
            self.report(&step, node_state, claim.filter(|_| is_sole_agent), retry.obstacle.clone(), result);
            if self.operations.purged_by.is_some() {
                return self.retire().await;
            }
            if matches!(step, Step::Wait | Step::Refuse(_))
                && !self.flags.trial
                && (self.operate(watched.as_ref().filter(|_| is_sole_agent)).await || self.take_snapshot().await)
            {
                continue;
            }

            let due = retry.not_before(&step);
            if matches!(step, Step::Wait | Step::Refuse(_)) || due.is_some() {
                let next_check = due.into_iter().fold(Instant::now() + POLL_INTERVAL, Instant::min);
                tokio::select! {
                    Ok(()) = self.watched.changed() => {}
                    Ok(()) = self.is_sole_agent.changed() => {}
                    () = sleep_until(next_check) => {}
                }
                continue;
            }

            tracing::info!(claim = claim.map(|claim| claim.holder.id.as_str()), "step: {step:?}");
            let superseded = superseded(self.watched.clone(), watched.clone(), step.clone());
            let outcome = tokio::select! {
                outcome = metrics::timed(&step, self.perform(&step, watched.as_ref())) => outcome,
                () = superseded => Ok(()),
            };
            retry.obstacle = None;
            if let Err(problem) = outcome {
                self.fail(&mut retry, step, problem);
            }
        }
    }

    fn fail(&mut self, retry: &mut Retry, step: Step, problem: Problem) {
        self.steps.journal.note_failure(&problem);
        let record = self.steps.journal.entries().claim.as_ref();
        let delay = RETRY.delay_after(record.map_or(1, |record| record.failures));
        tracing::error!(reason = problem.reason, "next try in {} s: {}", delay.as_secs(), problem.message);
        retry.at = Some(Instant::now() + delay);
        retry.step = Some(step);
        retry.obstacle = record.is_none().then_some(problem);
    }

    /// A bootstrap that reboots the host or kills the agent each time must not look like one that is merely slow.
    fn interruption(&self) -> Option<Problem> {
        let message =
            "The bootstrap was interrupted by a restart of the agent or the host. The host is reset and tries again";
        self.steps.bootstrap_was_interrupted().then(|| Problem::new(Reason::CloudInitExecutionFailed, message))
    }

    fn report(
        &self,
        step: &Step,
        node_state: NodeState,
        claim: Option<&Claim>,
        failure_without_claim: Option<Problem>,
        operation_result: Option<OperationStatus>,
    ) {
        let entries = self.steps.journal.entries();
        let carries = entries.claim.as_ref().map(|record| {
            let lost = record.stage == Stage::Provisioned && record.was_node && node_state == NodeState::NoNode;
            ClaimStatus {
                failure: lost.then(plan::node_lost).or(record.reported_failure()),
                old_node: claim.map_or("", |claim| plan::confirmed_old_node(entries, claim, node_state, step)).into(),
                ..claim_status(record, "")
            }
        });
        let obstacle = match step {
            Step::Refuse(problem) => Some(problem.clone()),
            // The manager frees the host on this very report.
            Step::Wait if carries.is_none() && node_state != NodeState::NoNode => Some(plan::foreign_node()),
            _ => failure_without_claim,
        };
        let (released, endpoint) = (entries.released.clone(), endpoint_of(entries.claim.as_ref()));
        let operation = operation_result.or_else(|| self.progress.borrow().as_ref()?.operation.clone());
        let etcd_snapshots = self.schedule.status();
        publish(&self.progress, WorkerStatus { carries, released, obstacle, operation, etcd_snapshots, endpoint });
    }

    fn follow_schedule(&mut self, watched: Option<&WatchedHost>) {
        let carried = self.steps.journal.entries().claim.as_ref().map(|record| &record.holder.id);
        let host = watched.map(|watched| &*watched.host).filter(|host| host.holder().map(|it| &it.id) == carried);
        let is_allowed = !self.flags.forbid_operations.contains(&OperationType::SnapshotEtcd);
        self.schedule.follow(self.steps.node_directory().filter(|_| is_allowed), host);
    }

    /// Takes a scheduled snapshot of etcd, unless other work comes in. Returns whether one was due.
    async fn take_snapshot(&mut self) -> bool {
        tokio::select! {
            biased;
            was_due = self.schedule.run() => was_due,
            () = overtaken(self.watched.clone(), None) => true,
        }
    }

    /// Stops the agent of a purged host, once the ByoHost shows that or is gone.
    async fn retire(mut self) {
        let id = self.operations.purged_by.clone();
        let is_seen = |host: &ByoHost| {
            host.operation_answer()
                .is_some_and(|it| Some(&it.id) == id.as_ref() && it.phase == OperationPhase::Succeeded)
        };
        let seen = self.watched.wait_for(|now| now.as_ref().is_none_or(|now| is_seen(&now.host)));
        let _ = timeout(LAST_REPORT_TIMEOUT, seen).await;
        operation::stop_agent().await;
    }

    /// Runs the next step of an operation. Returns whether there was one.
    async fn operate(&mut self, watched: Option<&WatchedHost>) -> bool {
        let spec = watched.map(|watched| &watched.host.spec);
        let next = self.operations.next(spec, self.steps.journal.entries().claim.as_ref());
        if next == Next::Wait {
            return false;
        }
        let is_interruptible = self.operations.is_interruptible(&next);
        let overtaken = overtaken(self.watched.clone(), watched.cloned());
        tokio::select! {
            () = self.perform_operation(next, watched) => {}
            () = overtaken, if is_interruptible => {}
        }
        true
    }

    async fn perform_operation(&mut self, next: Next<'_>, watched: Option<&WatchedHost>) {
        let in_spec = watched.and_then(|watched| watched.host.spec.claim.as_ref());
        if let Some(claim) = self.operations.running_claim().or(in_spec).cloned() {
            self.inspect_network(&claim).await;
        }
        let at = Workplace { runner: self.steps.runner(), claim_directory: self.steps.node_directory() };
        match (next, watched) {
            (Next::Wait, _) | (Next::Start(_), None) => {}
            (Next::Fail { id, cause }, _) => self.operations.fail(&id, cause),
            (Next::Resume, _) => self.operations.resume(at).await,
            (Next::Reboot(id), _) => self.operations.reboot(id, at.runner).await,
            (Next::ConfirmReboot(reboot), _) => self.operations.confirm_reboot(&reboot).await,
            (Next::Start(operation), Some(watched)) => match plan_of(operation, watched).await {
                Ok(plan) => self.operations.start(operation, &watched.host, plan.as_ref(), at).await,
                Err(cause) => self.operations.fail(&operation.id, &cause),
            },
        }
    }

    async fn perform(&mut self, step: &Step, watched: Option<&WatchedHost>) -> Result<(), Problem> {
        let spec = watched.map(|watched| &watched.host.spec);
        let asked = watched.zip(spec.and_then(|spec| spec.claim.as_ref()));
        match (step, asked) {
            (Step::Undo, _) => {
                let carried_id = self.steps.journal.entries().claim.as_ref().map(|record| &record.holder.id);
                let ours = asked.filter(|(_, claim)| Some(&claim.holder.id) == carried_id);
                let skip_uninstall =
                    ours.and_then(|(_, claim)| claim.release.as_ref()).is_some_and(|release| release.skip_uninstall);
                let stored_script = ours.and_then(|(watched, _)| watched.host.spec.uninstallation_script.as_deref());
                self.steps.undo(skip_uninstall, stored_script.filter(|_| !self.flags.skip_installation)).await
            }
            (Step::Wait | Step::Refuse(_), _) | (_, None) => Ok(()),
            (Step::Accept(stage), Some((watched, claim))) => {
                let stored_script = watched.host.spec.uninstallation_script.as_deref();
                self.steps.accept(claim, *stage, stored_script.filter(|_| !self.flags.skip_installation)).await
            }
            (Step::ConfirmRelease, Some((_, claim))) => {
                self.steps.journal.change(|entries| entries.released = claim.holder.id.clone())
            }
            (Step::Install, Some((watched, claim))) => {
                self.inspect_network(claim).await;
                let data = secret(watched, watched.host.spec.installation_secret.as_ref()).await?;
                match data.get(PLAN) {
                    Some(plan) => self.steps.install_plan(&plan.0).await,
                    None => self.steps.install(&text(&data, INSTALL_SCRIPT), &text(&data, UNINSTALL_SCRIPT)).await,
                }
            }
            (Step::Bootstrap, Some((watched, claim))) => {
                let data = secret(watched, watched.host.spec.bootstrap_secret.as_ref()).await?;
                let (facts, endpoint) = self.inspect_network(claim).await;
                let instance = instance_data(&self.flags, &watched.host, claim, &facts, &endpoint)?;
                let value = data.get("value").map(|value| &value.0[..]).unwrap_or_default();
                let mut config = CloudConfig::parse(value, Some(&text(&data, "format")), &instance)
                    .map_err(|error| Problem::new(Reason::BootstrapDataInvalid, error.to_string()))?;
                config.command_failure_policy = claim.command_failure_policy;
                self.steps.bootstrap(&config, endpoint).await
            }
            (Step::Recover, _) => self.steps.recover().await,
            (Step::Finish, Some((_, claim))) => {
                self.inspect_network(claim).await;
                self.steps.finish().await
            }
        }
    }

    /// Has the coming step reach the cluster without the proxy. Returns the host's facts and the endpoint's addresses.
    async fn inspect_network(&mut self, claim: &Claim) -> (Facts, Vec<IpAddr>) {
        let (facts, endpoint) = tokio::join!(Facts::gather(), node::resolve_endpoint(Some(&claim.endpoint)));
        self.steps.bypass_proxy(ProxyBypass::new(claim, &system_hostname(), &endpoint, &facts.subnets()));
        (facts, endpoint)
    }
}

fn instance_data(
    flags: &Flags,
    host: &ByoHost,
    claim: &Claim,
    facts: &Facts,
    endpoint: &[IpAddr],
) -> Result<InstanceData, Problem> {
    let network = NodeNetwork::choose(facts, &flags.network(), endpoint);
    if let Some(fault) = network.fault.as_ref().filter(|_| !flags.ignore_preflight.contains(&Check::Network.name())) {
        return Err(Problem::new(Reason::PreflightFailed, format!("The bootstrap waits, since {fault}")));
    }
    let hostname = flags.hostname.clone().unwrap_or_else(system_hostname).to_ascii_lowercase();
    Ok(InstanceData::new(&hostname, &names::provider_id(host.name(), &claim.holder.id), facts, network))
}

/// The last failed step, and when it may be tried again.
#[derive(Default)]
struct Retry {
    asked: Option<(String, Option<Release>, Vec<String>)>,
    step: Option<Step>,
    at: Option<Instant>,
    /// The failure, when there is no record to hold it.
    obstacle: Option<Problem>,
}

impl Retry {
    /// Another claim, another request to release it, or other commands for that deserve a try at once.
    fn start_over_if_new(&mut self, claim: Option<&Claim>) {
        let asked = claim.map(|claim| (claim.holder.id.clone(), claim.release.clone(), claim.reset_commands.clone()));
        if self.asked != asked {
            *self = Self { asked, ..Self::default() };
        }
    }

    fn not_before(&self, step: &Step) -> Option<Instant> {
        // Half a node is not left running while the next attempt waits.
        let cleans_up = *step == Step::Recover && self.step == Some(Step::Bootstrap);
        self.at.filter(|at| *at > Instant::now() && !cleans_up)
    }
}

/// Ends when a release makes the running step pointless. Dropping a step ends its processes.
async fn superseded(mut watched_hosts: watch::Receiver<Option<WatchedHost>>, before: Option<WatchedHost>, step: Step) {
    let release_of = |watched: &Option<WatchedHost>| {
        let claim = watched.as_ref()?.host.spec.claim.as_ref()?;
        Some((claim.holder.id.clone(), claim.release.as_ref().map(|release| release.skip_uninstall)))
    };
    let overtaken = |now: &Option<WatchedHost>| match (release_of(&before), release_of(now)) {
        (Some((id, was)), Some((same, Some(skip_uninstall)))) if id == same => match step {
            Step::Install | Step::Bootstrap | Step::Finish => true,
            Step::Undo => skip_uninstall && was != Some(true),
            Step::Wait | Step::Refuse(_) | Step::Accept(_) | Step::ConfirmRelease | Step::Recover => false,
        },
        _ => false,
    };
    if watched_hosts.wait_for(overtaken).await.is_err() {
        std::future::pending().await
    }
}

/// Ends when another operation or claim is asked for than in `before`, or than now.
async fn overtaken(mut watched_hosts: watch::Receiver<Option<WatchedHost>>, before: Option<WatchedHost>) {
    let before = before.or_else(|| watched_hosts.borrow().clone());
    let request = before.as_ref().map(|before| request_of(&before.host.spec));
    let is_other =
        |now: &Option<WatchedHost>| now.as_ref().is_some_and(|now| Some(request_of(&now.host.spec)) != request);
    if watched_hosts.wait_for(is_other).await.is_err() {
        std::future::pending().await
    }
}

/// What of a spec decides whether an operation's step is still wanted.
fn request_of(spec: &HostSpec) -> (Option<&str>, Option<(&str, bool)>) {
    let claim = spec.claim.as_ref().map(|claim| (claim.holder.id.as_str(), claim.release.is_some()));
    (spec.operation.as_ref().map(|operation| operation.id.as_str()), claim)
}

async fn plan_of(operation: &Operation, watched: &WatchedHost) -> Result<Option<Plan>, String> {
    let Some(version) = operation.kubernetes_version() else { return Ok(None) };
    let reference = Reference::secret(watched.host.ns(), &operation.plan_secret);
    let data = secret(watched, Some(&reference)).await.map_err(|_| format!("cannot read Secret {}", reference.name))?;
    let plan = Plan::parse(text(&data, PLAN).as_bytes()).map_err(|error| error.to_string())?;
    if plan.kubernetes_version.parse::<KubernetesVersion>() != version.parse() {
        return Err(format!("Secret {} has the plan of another version", reference.name));
    }
    Ok(Some(plan))
}

type SecretData = BTreeMap<String, ByteString>;

fn text(data: &SecretData, key: &str) -> String {
    data.get(key).map(|value| String::from_utf8_lossy(&value.0).into_owned()).unwrap_or_default()
}

async fn secret(watched: &WatchedHost, reference: Option<&Reference>) -> Result<SecretData, Problem> {
    let reference = reference.cloned().unwrap_or_default();
    let secrets = Api::<Secret>::namespaced(watched.client.clone(), reference.namespace_or(watched.host.ns()));
    let give_up = Instant::now() + SECRET_TIMEOUT;
    let mut backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(1));
    loop {
        match secrets.get(&reference.name).await {
            Ok(secret) => return Ok(secret.data.unwrap_or_default()),
            Err(_) if Instant::now() < give_up => backoff.wait().await,
            Err(error) => {
                let message = format!(
                    "Cannot read Secret {}: {}. Restore it, or delete the Machine",
                    reference.name,
                    describe(&error)
                );
                return Err(Problem::new(Reason::SecretUnreadable, message));
            }
        }
    }
}
