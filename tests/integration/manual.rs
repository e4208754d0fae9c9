//! The commands of the getting-started and operations pages, run as they are written, on real hosts.
//!
//! [`NOT_RUN`] lists those that the lab cannot run, and [`Reader::new`] what it puts in the place of the examples.

use std::collections::VecDeque;
use std::fs;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use byoh_lab::{
    KUBERNETES, Management, Mirror, OLD_KUBERNETES, Options, REGISTRY, RealHost, checkout, eventually_within,
    new_endpoint, scratch,
};
use futures::future::try_join_all;

tests![e2e_getting_started_and_operations_work_as_written];

/// The starts of lines that are left out. The lab's hosts have the agent already, and `--watch` never ends.
const NOT_RUN: [&str; 3] = ["scp ", "ssh root@$host apt-get ", "byohctl host list --watch"];
const FLANNEL: &str = "https://github.com/flannel-io/flannel/releases/latest/download/kube-flannel.yml";
const ROLLOUT: Duration = Duration::from_secs(900);

/// The `sh` blocks of a page, in order.
fn blocks(page: &str) -> Result<VecDeque<String>> {
    let text = fs::read_to_string(checkout(page))?;
    Ok(text.split("```sh\n").skip(1).filter_map(|rest| Some(rest.split_once("```")?.0.to_owned())).collect())
}

struct Reader<'a> {
    management: &'a Management,
    preamble: String,
    examples: Vec<(&'static str, String)>,
}

impl<'a> Reader<'a> {
    fn new(management: &'a Management, hosts: &[RealHost], mirror: &Mirror) -> Result<Self> {
        // The lab has no Internet access and no terminal to answer on. `ssh` hands its command over in a file.
        let mut preamble = format!(
            r#"cd {}
            export INSTALLER_MIRROR={} IMAGE_REPOSITORY={REGISTRY} REGISTRY_URL=http://{REGISTRY}
            export KUBE_VIP_IMAGE={REGISTRY}/kube-vip:stand-in
            clusterctl() {{ [[ $1 != generate ]] || set -- "$@" --flavor air-gap; command clusterctl "$@"; }}
            byohctl() {{ command byohctl --yes "$@"; }}
            ssh() {{ echo "${{*:2}}" | "$1-run" 'cat >/run/command'; "$1-run" 'bash /run/command'; }}
            "#,
            scratch("manual")?.display(),
            mirror.url()
        );
        for host in hosts {
            let run = host.run("SCRIPT").quoted().replace("'SCRIPT'", "\"$1\"");
            preamble += &format!("root@{}-run() {{ {run}; }}\n", host.name());
        }
        let examples = vec![
            ("https://192.0.2.10:6443", management.server().to_owned()),
            ("192.0.2.100", new_endpoint()?.to_string()),
            (FLANNEL, checkout("tests/lab/src/workload.yaml").display().to_string()),
            // So that there is something to upgrade.
            ("--kubernetes-version v1.34.3", format!("--kubernetes-version v{OLD_KUBERNETES}")),
        ];
        Ok(Self { management, preamble, examples })
    }

    async fn run(&self, block: &str) -> Result<String> {
        let lines = block.lines().filter(|line| !NOT_RUN.iter().any(|start| line.trim_start().starts_with(start)));
        let script = lines.collect::<Vec<_>>().join("\n");
        let script = self.examples.iter().fold(script, |script, (example, real)| script.replace(example, real));
        self.management.shell(&format!("{}{script}", self.preamble))?.within(ROLLOUT).ok().await
    }

    async fn until(&self, command: &str, expected: &str) -> Result<()> {
        eventually_within(ROLLOUT, &format!("`{command}` prints {expected:?}"), async || {
            let printed = self.run(command).await?;
            ensure!(printed.split_whitespace().eq(expected.split_whitespace()), "{printed}");
            Ok(())
        })
        .await
    }

    async fn until_phases(&self, sorted: &str) -> Result<()> {
        self.until("kubectl get byohosts --no-headers -o custom-columns=:.status.phase | sort", sorted).await
    }

    async fn worker(&self) -> Result<String> {
        self.run("kubectl get machines -l cluster.x-k8s.io/deployment-name -o jsonpath={..nodeRef.name}").await
    }
}

/// The next block, which must be the one that the test expects there.
fn next(blocks: &mut VecDeque<String>, with: &str) -> Result<String> {
    let block = blocks.pop_front().with_context(|| format!("the page has no further block, with {with:?}"))?;
    ensure!(block.contains(with), "the page has changed: its next block lacks {with:?}:\n{block}");
    Ok(block)
}

async fn e2e_getting_started_and_operations_work_as_written() -> Result<()> {
    let (management, mirror) = (Management::start(Options::default()).await?, Mirror::start().await?);
    let hosts = try_join_all(["node-1", "node-2", "node-3"].map(RealHost::boot_bare)).await?;
    let reader = Reader::new(&management, &hosts, &mirror)?;
    let (start, operations) = (&mut blocks("docs/getting-started.md")?, &mut blocks("docs/how-to/operations.md")?);

    // `make release-check` tries the release. `Management::start` stands in for kind, and has run `clusterctl init`.
    next(start, "make release")?;
    next(start, "kind create cluster")?;
    reader.run(next(start, "clusterctl init")?.lines().last().unwrap_or_default()).await?;
    let enroll = next(start, "byoh-hostagent enroll")?;
    ensure!(reader.run(&enroll).await?.matches("Available").count() >= 4);
    reader.run(&next(start, "clusterctl generate cluster")?).await?;
    reader.until_phases("Provisioned Provisioned").await?;
    reader.run(&next(start, FLANNEL)?).await?;

    reader.run(&next(operations, "kubectl scale")?).await?;
    reader.until("kubectl get byomachines | grep -c BYOHostsUnavailable", "2").await?;
    reader.run("kubectl scale machinedeployment first-md-0 --replicas 1").await?;
    reader.until("kubectl get machines --no-headers -o custom-columns=:.status.phase", "Running Running").await?;
    reader.run(&enroll.replace("node-1 node-2", "node-3")).await?;

    reader.run(&next(operations, "kubectl patch kubeadmcontrolplane")?).await?;
    let versions = "kubectl get machines --no-headers -o custom-columns=:.status.nodeInfo.kubeletVersion";
    reader.until(versions, &format!("v{KUBERNETES} v{KUBERNETES}")).await?;
    reader.until_phases("Available Provisioned Provisioned").await?;
    reader.run(&next(operations, "maxSurge")?).await?;
    reader.until("kubectl get machinedeployment first-md-0 -o jsonpath={..maxSurge}", "0").await?;

    let worker = reader.worker().await?;
    reader.run(&next(operations, "host reboot NAME")?.replace("NAME", &worker)).await?;
    reader.run(&next(operations, "host drain NAME")?.replace("NAME", &worker)).await?;
    reader.until_phases("Available Provisioned Provisioned").await?;
    reader.run(&next(operations, "host remove NAME")?.replace("NAME", &worker)).await?;
    reader.until_phases("Provisioned Provisioned").await?;
    let removed = hosts.iter().find(|host| host.name() == worker).context("the worker is none of the hosts")?;
    removed.run(&next(operations, "byoh-hostagent reset")?.replace("reset", "reset --yes")).ok().await?;

    reader.run(&next(start, "kubectl delete cluster")?).await?;
    reader.until_phases("Available Available").await?;
    ensure!(start.is_empty() && operations.is_empty(), "these blocks were not run: {start:?} {operations:?}");
    Ok(())
}
