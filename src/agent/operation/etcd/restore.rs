//! One host's steps in `byohctl etcd restore`. Each can be repeated.
//!
//! One member starts a new etcd cluster from the snapshot, and the others join it with no data. What a member had
//! before stays in the claim's directory, for a person to use.

use std::{
    ffi::OsString,
    net::{IpAddr, SocketAddr},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, anyhow, ensure};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout};

use super::member::{self, Manifest};
use crate::{
    agent::{
        flags::system_hostname,
        host::{
            Runner, Step, StepFailure, disk,
            node::{
                self, ETCD_POD,
                control_plane::{self, COMPONENTS, Parking},
            },
        },
        operation::{
            OnStep,
            cluster::{self, Expectation, MIN_READY},
        },
    },
    api::{
        etcd::{RestoreEtcd, RestoreStep},
        host::random_id,
    },
    client::describe,
};

const STEP_TIMEOUT: Duration = Duration::from_secs(15 * 60);
const MEMBERSHIP_TIMEOUT: Duration = Duration::from_secs(5 * 60);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// Every watch in the cluster then starts over, in place of waiting for a revision that it has seen before.
const REVISION_BUMP: [&str; 2] = ["--bump-revision=1000000000", "--mark-compacted"];
/// `$1` is the data, `$2` where the first attempt keeps a copy of it, and `$3` the new data, if there is any.
const REPLACE_DATA: &str = r#"set -euo pipefail
if [[ -e $1 && ! -e $2 ]]; then
    rm -rf "$2.partial"
    cp -a "$1" "$2.partial"
    sync -f "$2.partial"
    mv "$2.partial" "$2"
fi
rm -rf "$1"
[[ -z ${3:-} ]] || cp -R "$3" "$1"
sync -f "${1%/*}""#;

pub struct Restore<'a> {
    directory: PathBuf,
    parking: Parking,
    runner: &'a Runner,
    on_step: OnStep<'a>,
}

impl<'a> Restore<'a> {
    pub fn new(claim_directory: &Path, runner: &'a Runner, on_step: OnStep<'a>) -> Self {
        Self {
            directory: claim_directory.join("etcd-restore"),
            parking: Parking::new(claim_directory),
            runner,
            on_step,
        }
    }

    pub async fn run(&self, parameters: &RestoreEtcd) -> Result<String, String> {
        let result = async {
            let parked = self.parking.manifest("etcd");
            let manifest = Manifest::read(if parked.exists() { &parked } else { ETCD_POD.as_ref() })?;
            disk::create_private_dir(&self.directory)?;
            match parameters.step {
                RestoreStep::Unpack => self.unpack(&manifest, parameters).await.map(|()| "the snapshot is unpacked"),
                RestoreStep::Stop => self.stop().await.map(|()| "the control plane is stopped"),
                RestoreStep::Start => self.start(&manifest).await.map(|()| "the control plane runs with the snapshot"),
                RestoreStep::Join => self.join(&manifest, parameters).await.map(|()| "the member has joined"),
            }
        };
        result.await.map(String::from).map_err(|error| match error.downcast::<StepFailure>() {
            Ok(failure) => failure.to_string(),
            Err(error) => StepFailure::new(format!("{:?}", parameters.step), format!("{error:#}")).to_string(),
        })
    }

    async fn unpack(&self, manifest: &Manifest, parameters: &RestoreEtcd) -> anyhow::Result<()> {
        let (unpacked, draft) = (self.unpacked(), self.directory.join("unpacking"));
        [&unpacked, &draft].into_iter().try_for_each(|directory| disk::discard_dir(directory))?;
        let RestoreEtcd { snapshot, etcdutl_image, .. } = parameters;
        ensure!(snapshot.starts_with('/'), "restoreEtcd.snapshot must be an absolute path");
        ensure!(!etcdutl_image.starts_with('-'), "restoreEtcd.etcdutlImage is no image");
        let image = if etcdutl_image.is_empty() { manifest.image()?.into() } else { format!("={etcdutl_image}") };
        let (name, peer_url) = (manifest.flag("name")?, manifest.flag("initial-advertise-peer-urls")?);
        let flags = [
            format!("--name={name}"),
            format!("--initial-cluster={name}={peer_url}"),
            format!("--initial-advertise-peer-urls={peer_url}"),
            // A member that was left out must not take the new cluster for its own.
            format!("--initial-cluster-token={}", random_id()),
        ];
        let mut arguments = vec![image.into(), "/run/byoh-etcdutl".into()];
        arguments.extend(["snapshot", "restore", snapshot].into_iter().chain(REVISION_BUMP).map(OsString::from));
        arguments.extend(flags.map(OsString::from).into_iter().chain(["--data-dir".into(), draft.clone().into()]));
        self.script("unpacking the snapshot", include_str!("unpack.sh"), arguments).await?;
        Ok(std::fs::rename(draft, unpacked)?)
    }

    async fn stop(&self) -> anyhow::Result<()> {
        // The copy from before a restore that has failed is the one to keep.
        if self.finished_mark().exists() {
            disk::discard_dir(&self.old_data())?;
            disk::remove_file(&self.finished_mark())?;
        }
        self.parking.park()?;
        // A kubelet that has yet to notice would start the pods again.
        self.script("stopping the control plane", "systemctl restart kubelet", Vec::new()).await?;
        Ok(control_plane::stop(&node::node_name(&system_hostname())).await?)
    }

    async fn start(&self, manifest: &Manifest) -> anyhow::Result<()> {
        if self.is_stopped() {
            ensure!(self.unpacked().exists(), "no snapshot is unpacked here");
            self.replace_data(manifest, Some(self.unpacked().join("member"))).await?;
        }
        self.finish().await
    }

    async fn join(&self, manifest: &Manifest, parameters: &RestoreEtcd) -> anyhow::Result<()> {
        let (name, peer_url) = (manifest.flag("name")?, manifest.flag("initial-advertise-peer-urls")?);
        let port = manifest.flag("advertise-client-urls")?.parse::<http::Uri>()?.port_u16().unwrap_or(2379);
        (self.on_step)("joining etcd");
        let etcd = retried(async || find_member(&parameters.member_addresses, port).await).await?;
        let is_own = |member: &&Value| member["peerURLs"][0] == peer_url;
        if self.is_stopped() {
            self.replace_data(manifest, None).await?;
            // A learner does not count towards the quorum, so a member that fails to start does no harm.
            let added = retried(async || {
                if !members(&etcd).await?.iter().any(|it| is_own(&it)) {
                    ask(&etcd, "add", json!({"peerURLs": [peer_url], "isLearner": true})).await?;
                }
                members(&etcd).await
            });
            let entry = |it: &Value| {
                let name = if is_own(&it) { name } else { it["name"].as_str().unwrap_or_default() };
                format!("{name}={}", it["peerURLs"][0].as_str().unwrap_or_default())
            };
            let cluster = Vec::from_iter(added.await?.iter().map(entry)).join(",");
            disk::write_private(&self.parking.manifest("etcd"), manifest.joining(&cluster).as_bytes())?;
            self.parking.unpark(&["etcd"])?;
        }
        (self.on_step)("waiting for etcd to catch up");
        let promoted = retried(async || {
            let own = members(&etcd).await?.iter().find(is_own).cloned().context("this node is no member")?;
            if own["isLearner"] == true {
                ask(&etcd, "promote", json!({"ID": own["ID"]})).await.map(drop)
            } else {
                Ok(())
            }
        });
        promoted.await?;
        self.finish().await
    }

    async fn replace_data(&self, manifest: &Manifest, new: Option<PathBuf>) -> anyhow::Result<()> {
        control_plane::stop(&node::node_name(&system_hostname())).await?;
        let paths = [manifest.data_dir()?.join("member"), self.old_data()].into_iter().chain(new);
        Ok(self.script("replacing etcd's data", REPLACE_DATA, paths.map(Into::into).collect()).await?)
    }

    async fn finish(&self) -> anyhow::Result<()> {
        self.parking.unpark(&COMPONENTS)?;
        // Only a kubelet that starts registers its Node, which the snapshot may lack.
        let heartbeat_since = Some(jiff::Timestamp::now());
        self.script("starting the control plane", "systemctl restart kubelet", Vec::new()).await?;
        (self.on_step)("waiting for the node to be healthy");
        cluster::wait_until_healthy(&Expectation { heartbeat_since, ..Expectation::default() }, MIN_READY).await?;
        disk::discard_dir(&self.unpacked())?;
        Ok(disk::mark(&self.finished_mark())?)
    }

    async fn script(&self, name: &str, script: &str, arguments: Vec<OsString>) -> Result<(), StepFailure> {
        (self.on_step)(name);
        self.runner.run(Step { name, script, arguments, timeout: Some(STEP_TIMEOUT), ..Step::default() }).await
    }

    fn is_stopped(&self) -> bool {
        self.parking.manifest("etcd").exists()
    }

    fn unpacked(&self) -> PathBuf {
        self.directory.join("unpacked")
    }

    fn old_data(&self) -> PathBuf {
        self.directory.join("member-before")
    }

    fn finished_mark(&self) -> PathBuf {
        self.directory.join("finished")
    }
}

/// etcd refuses changes of its members until all have been connected for some seconds.
async fn retried<T>(attempt: impl AsyncFn() -> anyhow::Result<T>) -> anyhow::Result<T> {
    let give_up = Instant::now() + MEMBERSHIP_TIMEOUT;
    loop {
        match attempt().await {
            Err(_) if Instant::now() < give_up => sleep(Duration::from_secs(1)).await,
            result => return result,
        }
    }
}

/// The member listens on one of its host's addresses.
async fn find_member(addresses: &[String], port: u16) -> anyhow::Result<kube::Client> {
    let mut result = Err(anyhow!("restoreEtcd.memberAddresses has no IP address"));
    for address in addresses.iter().filter_map(|address| address.parse::<IpAddr>().ok()) {
        let url = format!("https://{}", SocketAddr::new(address, port));
        let etcd = member::connect(&url)?;
        result = members(&etcd).await.map(|_| etcd).context(url);
        if result.is_ok() {
            break;
        }
    }
    result
}

async fn members(etcd: &kube::Client) -> anyhow::Result<Vec<Value>> {
    ask(etcd, "list", json!({})).await?["members"].as_array().cloned().context("etcd lists no members")
}

async fn ask(etcd: &kube::Client, verb: &str, body: Value) -> anyhow::Result<Value> {
    let request = http::Request::post(format!("/v3/cluster/member/{verb}")).body(body.to_string().into())?;
    let answer = timeout(REQUEST_TIMEOUT, etcd.request(request)).await.context("etcd does not answer")?;
    answer.map_err(|error| anyhow!("etcd's member {verb}: {}", describe(&error)))
}
