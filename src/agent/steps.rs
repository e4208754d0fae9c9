//! Carries out the steps of a claim on the host, with the journal written before and after each.

use std::{
    fs, io,
    net::IpAddr,
    path::{Path, PathBuf},
    time::Duration,
};

use super::{
    cloud_config::{Bootstrap, Changes, CloudConfig, render_go_placeholder},
    flags::{Flags, system_hostname},
    host::{
        FileLedger, ProxyBypass, Runner, StepFailure, Transcript,
        disk::write_private,
        node::{self, KUBELET_CONF, Marker, PreClaimState, RebootRequired, distribution::KUBEADM},
    },
    install::Installation,
    journal::{Journal, Record, unwritable},
    legacy,
    plan::{self, NodeState},
};
use crate::{
    api::{
        host::{Claim, Problem, Stage},
        legacy::bundle_of_script,
        reason::Reason,
    },
    artifacts::Plan,
    client::kubeconfig,
};

const SCRIPT_TIMEOUT: Duration = Duration::from_secs(30 * 60);
const ADMIN_CONF: &str = "/etc/kubernetes/admin.conf";
const UNINSTALL_SCRIPT: &str = "uninstall.sh";

/// Told of the journal's every change, and of the step that is running.
pub type Observer = Box<dyn Fn(Option<&Record>, &str) + Send + Sync>;

pub struct Steps {
    pub journal: Journal,
    runner: Runner,
    reboot_required: RebootRequired,
    download_path: String,
    observer: Observer,
}

fn failed(reason: Reason, remedy: &'static str) -> impl Fn(StepFailure) -> Problem {
    move |failure| Problem::new(reason, format!("{}\n{remedy}", failure.to_string().trim_end()))
}

const INSTALL_REMEDY: &str = "It is tried again, with growing delays. Fix the cause, or delete the Machine";
const BOOTSTRAP_REMEDY: &str =
    "The host is reset and tries again, with growing delays. Fix the cause, or delete the Machine";
const FINISH_REMEDY: &str =
    "kubeadm has succeeded, so only the remaining commands are tried again. Fix the cause on the host";
const TEMPLATE_REMEDY: &str = "The host is reset and all commands run again, with growing delays. The cause may be in \
    the template: if this failure is harmless, add `|| true` to the command, or set commandFailurePolicy: Continue in the \
    ByoMachineTemplate";
const FINISH_TEMPLATE_REMEDY: &str = "kubeadm has succeeded, so only the remaining commands are tried again. The cause \
    may be in the template: if this failure is harmless, add `|| true` to the command, or set commandFailurePolicy: \
    Continue in the ByoMachineTemplate";
const RESET_REMEDY: &str = "It is tried again, with growing delays. Fix the cause on the host";
const UNINSTALL_REMEDY: &str =
    "It is tried again, with growing delays; `byohctl host release --skip-uninstall` leaves it out";

fn bootstrap_failed(bootstrap: &Bootstrap, failure: StepFailure) -> Problem {
    let remedy = match (bootstrap.kubeadm_succeeded(), bootstrap.failed_in_users_command()) {
        (false, false) => BOOTSTRAP_REMEDY,
        (false, true) => TEMPLATE_REMEDY,
        (true, false) => FINISH_REMEDY,
        (true, true) => FINISH_TEMPLATE_REMEDY,
    };
    failed(Reason::CloudInitExecutionFailed, remedy)(failure)
}

impl Steps {
    /// Opens the journal. If it is from a backup, the node says which claim the host has now.
    pub fn open_journal(state_dir: &Path) -> Result<Journal, Problem> {
        let mut journal = Journal::open(state_dir)?;
        if let Some(marker) = Marker::read().filter(|_| node::is_node()) {
            journal.catch_up(marker);
        }
        Ok(journal)
    }

    pub async fn new(flags: &Flags, journal: Journal, observer: Observer) -> Self {
        let runner = Runner::new(&flags.state_dir).with_reset_timeout(flags.reset_timeout);
        // A killed agent's kubeadm must not run on while we judge how far it got.
        runner.end_leftovers().await;
        let reboot_required = RebootRequired::new(&flags.state_dir);
        reboot_required.tidy();
        let steps = Self { journal, runner, reboot_required, download_path: flags.download_path.clone(), observer };
        if let Err(error) = Bootstrap::new(&steps.directory()).notice_reboot() {
            tracing::warn!(%error, "cannot tell whether a bootstrap command has rebooted the host");
        }
        steps
    }

    /// For all later steps.
    pub fn bypass_proxy(&mut self, bypass: ProxyBypass) {
        self.runner.proxy_bypass = bypass;
    }

    /// The directory into which the built-in installer has put this claim's binaries.
    pub fn installed_bin_dir(journal: &Journal) -> Option<PathBuf> {
        let directory = journal.directory(&journal.entries().claim.as_ref()?.holder.id);
        Installation::new(&directory, &Runner::new(&directory)).bin_dir()
    }

    pub fn runner(&self) -> &Runner {
        &self.runner
    }

    /// The claim's directory, if its bootstrap is complete.
    pub fn node_directory(&self) -> Option<PathBuf> {
        self.record().filter(|record| record.stage == Stage::Provisioned).map(|_| self.directory())
    }

    fn record(&self) -> Option<&Record> {
        self.journal.entries().claim.as_ref()
    }

    fn directory(&self) -> PathBuf {
        self.journal.directory(self.record().map_or("none", |record| &record.holder.id))
    }

    fn at(&self, step: &str) {
        (self.observer)(self.record(), step);
    }

    fn change(&mut self, edit: impl FnOnce(&mut Record)) -> Result<(), Problem> {
        self.journal.change_record(edit)?;
        self.at("");
        Ok(())
    }

    /// Whether a restart has cut the bootstrap short of kubeadm's success, other than a reboot by one of its commands.
    pub fn bootstrap_was_interrupted(&self) -> bool {
        let bootstrap = Bootstrap::new(&self.directory());
        self.record().is_some_and(|record| record.stage == Stage::Bootstrapping)
            && !bootstrap.kubeadm_succeeded()
            && !bootstrap.is_paused()
    }

    pub fn node_state(&self, claim: Option<&Claim>) -> NodeState {
        let made_by = |claim: &Claim| {
            let bootstrap = Bootstrap::new(&self.journal.directory(&claim.holder.id));
            (bootstrap.has_record() && bootstrap.kubeadm_succeeded())
                // v0.5.0's agent kept no record, and may have been stopped before it could report.
                || ((claim.bootstrapped || Path::new(node::SENTINEL).exists())
                    && [KUBELET_CONF, ADMIN_CONF].iter().any(|path| points_at(path.as_ref(), &claim.endpoint)))
        };
        match claim {
            _ if !node::is_node() => NodeState::NoNode,
            Some(claim) if made_by(claim) => NodeState::NodeOfClaim,
            _ => NodeState::OtherNode,
        }
    }

    /// Brings the journal and the node's marker up to date with the claim in the spec, if that is the journal's. A
    /// failure can wait for the next call.
    pub fn follow(&mut self, claim: &Claim) {
        let Some(record) = self.record().filter(|record| record.holder.id == claim.holder.id) else { return };
        // An earlier agent wrote no marker, and a new mount may have covered ours.
        if record.stage.kubeadm_succeeded() && node::is_node() {
            let _ = record.marker().write();
        }
        if record.reset_commands != claim.reset_commands {
            let _ = self.journal.change_record(|record| record.reset_commands = claim.reset_commands.clone());
        }
    }

    /// `stored_script` is the uninstall script that a v0.5.0 agent left in the ByoHost.
    pub async fn accept(&mut self, claim: &Claim, stage: Stage, stored_script: Option<&str>) -> Result<(), Problem> {
        let path = self.journal.directory(&claim.holder.id).join(UNINSTALL_SCRIPT);
        if let Some(script) = stored_script.filter(|_| !path.exists()) {
            write_private(&path, self.fill(script).as_bytes()).map_err(|error| unwritable(&path, &error))?;
        }
        if stage == Stage::Accepted {
            PreClaimState::record(&self.runner, &self.journal.directory(&claim.holder.id))
                .await
                .map_err(failed(Reason::AgentFailed, RESET_REMEDY))?;
        }
        self.journal.change(|entries| entries.claim = Some(Record::new(claim, stage)))
    }

    pub async fn install(&mut self, install: &str, uninstall: &str) -> Result<(), Problem> {
        let [install, uninstall] = [install, uninstall].map(|script| self.fill(script));
        // Kept first, so that half an installation is undone too, even once its Secret is gone.
        let path = self.directory().join(UNINSTALL_SCRIPT);
        write_private(&path, uninstall.as_bytes()).map_err(|error| unwritable(&path, &error))?;
        self.change(|record| record.stage = Stage::Installing)?;
        self.at("the install script");
        let installed = self.runner.run_script("the install script", &install, SCRIPT_TIMEOUT).await;
        let installed = installed.and_then(|()| node::remove_new_cni_config(&self.directory()));
        installed.map_err(failed(Reason::K8sComponentsInstallationFailed, INSTALL_REMEDY))?;
        self.change(|record| record.reach(Stage::Installed))
    }

    /// Carries out the built-in installer's plan.
    pub async fn install_plan(&mut self, plan: &[u8]) -> Result<(), Problem> {
        const REASON: Reason = Reason::K8sComponentsInstallationFailed;
        let plan = Plan::parse(plan).map_err(|error| Problem::new(REASON, error.to_string()))?;
        self.change(|record| record.stage = Stage::Installing)?;
        let installation = Installation::new(&self.directory(), &self.runner);
        let installed = installation.install(&plan, Path::new(&self.download_path), &|step| self.at(step)).await;
        installed
            .map_err(|error| Problem::new(REASON, format!("{}\n{INSTALL_REMEDY}", error.to_string().trim_end())))?;
        self.change(|record| record.reach(Stage::Installed))
    }

    fn fill(&self, script: &str) -> String {
        render_go_placeholder(script, "BundleDownloadPath", &self.download_path)
    }

    pub async fn bootstrap(&mut self, config: &CloudConfig, endpoint: Vec<IpAddr>) -> Result<(), Problem> {
        let directory = self.directory();
        let bootstrap = Bootstrap::new(&directory);
        // The bootstrap would fail on it, and the reset that follows would wipe a node that is not ours.
        if Path::new(KUBELET_CONF).exists() || (!bootstrap.is_paused() && node::credentials().next().is_some()) {
            return Err(plan::foreign_node());
        }
        PreClaimState::record_etcd_data_dirs(&directory, config.etcd_data_dirs())
            .map_err(failed(Reason::AgentFailed, RESET_REMEDY))?;
        self.change(|record| {
            (record.stage, record.needs_reset, record.endpoint_addresses) = (Stage::Bootstrapping, true, endpoint);
        })?;
        if let Some(Err(error)) = self.record().map(|record| record.marker().write()) {
            tracing::warn!(%error, "cannot mark the node as this claim's");
        }
        let transcript = Transcript::new(self.runner.state_dir());
        if let Some(Record { holder, .. }) = self.record().filter(|_| !bootstrap.is_paused()) {
            let now = jiff::Timestamp::now();
            transcript.start_attempt(&format!(
                "{now:.0}: bootstrap of Machine {} in cluster {}",
                holder.machine, holder.cluster
            ));
        }
        match bootstrap.start(config, &self.runner, &FileLedger::new(&directory), &|step| self.at(step)).await {
            Ok(()) => self.provisioned(),
            Err(failure) => {
                transcript.add_failure(&failure.to_string());
                if bootstrap.kubeadm_succeeded() {
                    self.change(|record| record.reach(Stage::Finishing))?;
                }
                Err(bootstrap_failed(&bootstrap, failure))
            }
        }
    }

    pub async fn recover(&mut self) -> Result<(), Problem> {
        let directory = self.directory();
        let bootstrap = Bootstrap::new(&directory);
        if let Some(command) = bootstrap.interrupted_join() {
            self.at("asking the cluster whether kubeadm join had finished");
            let has_joined = node::has_joined(&system_hostname()).await;
            bootstrap.settle_join(command, has_joined).map_err(|error| unwritable(&directory, &error))?;
        }
        if bootstrap.kubeadm_succeeded() {
            return self.change(|record| record.reach(Stage::Finishing));
        }
        if bootstrap.is_paused() {
            return self.change(|record| record.stage = Stage::Installed);
        }
        self.reset(true).await?;
        bootstrap.forget().map_err(|error| unwritable(&directory, &error))?;
        self.change(|record| (record.stage, record.resets) = (Stage::Installed, record.resets.saturating_add(1)))
    }

    pub async fn finish(&mut self) -> Result<(), Problem> {
        let bootstrap = Bootstrap::new(&self.directory());
        if bootstrap.has_record() && bootstrap.kubeadm_succeeded() {
            let resumed = bootstrap.resume(&self.runner, &|step| self.at(step)).await;
            resumed.map_err(|failure| bootstrap_failed(&bootstrap, failure))?;
        }
        self.provisioned()
    }

    fn provisioned(&mut self) -> Result<(), Problem> {
        self.change(|record| {
            record.reach(Stage::Provisioned);
            record.was_node |= node::is_node();
        })
    }

    /// Undoes the bootstrap data: the node at most once, then our settings and files.
    async fn reset(&mut self, with_reset_commands: bool) -> Result<(), Problem> {
        let directory = self.directory();
        if let Some(record) = self.record().filter(|record| record.needs_reset) {
            let by_kubeadm = Bootstrap::new(&directory).has_kubeadm() || KUBEADM.has_made_a_node();
            self.at(if by_kubeadm { "kubeadm reset" } else { "removing the node" });
            let claim = node::Reset {
                endpoint: Some(record.endpoint.as_str()).filter(|endpoint| !endpoint.is_empty()),
                by_kubeadm,
                commands: if with_reset_commands { &record.reset_commands } else { &[] },
                written_files: &FileLedger::new(&directory).paths().unwrap_or_default(),
            };
            let reset = node::reset(&self.runner, &directory, claim, &self.reboot_required).await;
            reset.map_err(failed(Reason::ResetFailed, RESET_REMEDY))?;
            self.change(|record| record.needs_reset = false)?;
        }
        Changes::new(&directory, &self.runner).undo().await.map_err(failed(Reason::ResetFailed, RESET_REMEDY))?;
        FileLedger::new(&directory).undo(self.runner.state_dir()).map_err(failed(Reason::ResetFailed, RESET_REMEDY))
    }

    /// Undoes the whole claim. `stored_script` is what a v0.5.0 agent left in the ByoHost.
    pub async fn undo(&mut self, skip_uninstall: bool, stored_script: Option<&str>) -> Result<(), Problem> {
        let Some(record) = self.record().cloned() else { return Ok(()) };
        if record.stage != Stage::Releasing {
            self.change(|record| record.reach(Stage::Releasing))?;
        }
        self.reset(!skip_uninstall).await?;

        let directory = self.directory();
        let script = match fs::read_to_string(directory.join(UNINSTALL_SCRIPT)) {
            _ if skip_uninstall => None,
            Ok(script) => Some(script),
            Err(error) if error.kind() == io::ErrorKind::NotFound => stored_script.map(|script| self.fill(script)),
            Err(error) => {
                return Err(failed(Reason::UninstallFailed, UNINSTALL_REMEDY)(StepFailure::new(
                    "reading the uninstall script",
                    error,
                )));
            }
        };
        if let Some(script) = script.filter(|script| !script.trim().is_empty()) {
            self.at("the uninstall script");
            let uninstalled = match bundle_of_script(&script) {
                Some(bundle) => legacy::uninstall_bundle(&self.runner, self.download_path.as_ref(), bundle).await,
                None => self.runner.run_script("the uninstall script", &script, SCRIPT_TIMEOUT).await,
            };
            uninstalled.map_err(failed(Reason::UninstallFailed, UNINSTALL_REMEDY))?;
        }
        let installation = Installation::new(&directory, &self.runner);
        let undone = if skip_uninstall { installation.abandon() } else { installation.undo(&|it| self.at(it)).await };
        undone.map_err(failed(Reason::UninstallFailed, UNINSTALL_REMEDY))?;
        node::restore_network_sysctls(&directory).map_err(failed(Reason::ResetFailed, RESET_REMEDY))?;
        // The directory may hold bootstrap data, so it goes before the host counts as clean.
        match fs::remove_dir_all(&directory) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(unwritable(&directory, &error)),
            _ => {}
        }
        self.journal.change(|entries| (entries.claim, entries.released) = (None, record.holder.id))
    }
}

/// Whether a kubeconfig on this host talks to the given control-plane endpoint.
fn points_at(path: &Path, endpoint: &str) -> bool {
    let Some(kubeconfig) = fs::read(path).ok().and_then(|bytes| kubeconfig::parse(&bytes).ok()) else { return false };
    let mut servers =
        kubeconfig.clusters.into_iter().filter_map(|named| named.cluster?.server?.parse::<http::Uri>().ok());
    servers.any(|server| server.host().is_some_and(|host| host.trim_matches(['[', ']']).eq_ignore_ascii_case(endpoint)))
}
