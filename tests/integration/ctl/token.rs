//! `token create`, `list` and `delete`.

use std::fs;

use anyhow::{Result, ensure};
use byoh_lab::{Management, Options, api, client, eventually, scratch, unique};
use k8s_openapi::api::authentication::v1::SelfSubjectReview;
use kube::{Api, api::PostParams};
use serde_json::Value;

use super::{bash, ends};
use crate::{shared, support::OURS};

tests![the_printed_kubeconfig_works, flags_shape_the_token, what_is_in_the_way_is_named];

async fn the_printed_kubeconfig_works() -> Result<()> {
    let management = shared().await?;
    let namespace = management.namespace("token").await?;
    let output = management.byohctl(&["token", "create", "-n", &namespace]).await?;
    assert!(!output.stderr.contains("warning"), "{output:?}");
    let reviews = Api::<SelfSubjectReview>::all(client(&ends(output, 0, "for 30m")?).await?);
    let ask = async || Ok(reviews.create(&PostParams::default(), &SelfSubjectReview::default()).await?);
    let whoami = serde_json::to_string(&eventually("the token is accepted", ask).await?)?;
    assert!(whoami.contains(&format!("system:bootstrappers:byoh:namespace:{namespace}")), "{whoami}");
    Ok(())
}

async fn flags_shape_the_token() -> Result<()> {
    let management = shared().await?;
    let namespace = management.namespace("token").await?;
    let create = |args: &[&str]| management.byohctl(&["token", "create", "-n", &namespace]).args(args);
    let args = ["--name=rack", "--ttl=2h", "--server=https://127.0.0.1:6443", "-ojson"];
    let token: Value = serde_json::from_str(&ends(create(&args).await?, 0, "kind cluster")?)?;
    assert_eq!((&token["metadata"]["name"], &token["spec"]["ttlSeconds"]), (&"rack".into(), &7200.into()));
    assert!(token["status"]["bootstrapKubeconfigData"].to_string().contains("https://127.0.0.1:6443"));

    // A name that is taken stays its owner's.
    ends(create(&args).await?, 1, "already exists")?;
    let tokens = api(&management.client(), OURS, "BootstrapKubeconfig", Some(&namespace));
    assert!(tokens.get("rack").await?.metadata.deletion_timestamp.is_none());

    let token_command = |args: &[&str]| management.byohctl(&["token", "-n", &namespace]).args(args);
    for format in ["-otable", "-ojson"] {
        let listed = token_command(&["list", format]).ok().await?;
        assert!(listed.contains("rack") && !listed.contains("token:"), "{listed}");
    }
    assert_eq!(ends(token_command(&["delete", "misspelt", "rack"]).await?, 1, "misspelt")?, "rack deleted\n");
    eventually("the token is gone", async || ends(token_command(&["list"]).await?, 0, "There are no tokens")).await?;
    assert!(management.byohctl(&["version"]).ok().await?.starts_with("byohctl: v"));

    let other = management.issue_certificate(&["example.org"])?;
    let file = scratch(&unique("authority"))?.join("both.pem");
    let flag = format!("--certificate-authority={}", file.display());
    fs::write(&file, &other.key)?;
    ends(create(&[&flag]).await?, 1, "holds no certificate")?;
    fs::write(&file, format!("{}{}", other.key, other.certificate))?;
    let script = format!("byohctl token create -n {namespace} {flag} | grep -o 'LS0t[^\"]*' | base64 -d");
    assert_eq!(pem::parse_many(ends(bash(management, &script).await?, 0, "")?)?, [pem::parse(other.certificate)?]);
    Ok(())
}

async fn what_is_in_the_way_is_named() -> Result<()> {
    let options = Options { manager_args: vec!["--watch-filter=blue".into()], ..Options::default() };
    let management = Management::start(options).await?;
    let create = |args: &[&str]| management.byohctl(&["token", "create", "-n", "default"]).args(args);
    let tokens = api(&management.client(), OURS, "BootstrapKubeconfig", Some("default"));

    assert_eq!(ends(create(&["--name=ignored", "--timeout=1s"]).await?, 4, "--watch-filter")?, "");
    assert!(tokens.get_opt("ignored").await?.is_none());
    assert!(create(&["--watch-filter=blue", "--name=seen"]).ok().await?.contains("token:"));
    management.kubectl(&["delete", "bootstrapkubeconfig", "seen", "-n", "default"]).ok().await?;

    management.manager().stop().await?;
    ends(create(&[]).await?, 1, "the manager does not answer")?;

    let crds = ["bootstrapkubeconfigs", "byohosts"].map(|plural| format!("{plural}.infrastructure.cluster.x-k8s.io"));
    management.kubectl(&["delete", "crd"]).args(crds).ok().await?;
    eventually("the kinds are gone", async || {
        for output in [create(&[]).await?, management.byohctl(&["host", "describe", "a"]).await?] {
            ensure!(ends(output, 1, "clusterctl init --infrastructure byoh")?.is_empty());
        }
        Ok(())
    })
    .await
}
