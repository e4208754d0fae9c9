//! Help, completions, kubeconfigs and pipes.

use std::{fs, os::unix::fs::symlink};

use anyhow::Result;
use base64::{Engine, prelude::BASE64_STANDARD};
use byoh_lab::{binary, scratch, unique};
use serde_json::{Value, json};

use super::{bash, ends};
use crate::shared;

tests![
    every_command_has_examples_and_completions,
    it_runs_as_a_kubectl_plugin,
    a_wrong_command_line_is_named,
    kubeconfigs_are_found_as_kubectl_finds_them,
    a_closed_pipe_is_no_failure,
];

async fn every_command_has_examples_and_completions() -> Result<()> {
    let management = shared().await?;
    let verbs = ["list", "describe", "approve", "cordon", "uncordon", "drain", "release", "remove"];
    let others = ["", "token create", "doctor", "completion"].map(String::from);
    for command in verbs.map(|verb| format!("host {verb}")).into_iter().chain(others) {
        let help = management.byohctl(&[]).args(command.split_whitespace()).args(["--help"]).ok().await?;
        let (_, examples) = help.split_once("Examples:").unwrap_or_default();
        assert!(examples.contains(&format!("byohctl {command}")), "{help}");
    }
    let complete = "source <(byohctl completion bash); COMP_WORDS=(byohctl host dr) COMP_CWORD=2
                    _byohctl byohctl dr host; echo ${COMPREPLY[*]}";
    assert_eq!(ends(bash(management, complete).await?, 0, "")?, "drain\n");
    Ok(())
}

async fn it_runs_as_a_kubectl_plugin() -> Result<()> {
    let directory = scratch(&unique("plugin"))?;
    symlink(binary("byohctl")?, directory.join("kubectl-byoh"))?;
    let help = shared().await?.kubectl(&["byoh", "host", "drain", "--help"]).env("PATH", directory).ok().await?;
    assert!(help.contains("Usage: kubectl byoh host drain"), "{help}");
    Ok(())
}

async fn a_wrong_command_line_is_named() -> Result<()> {
    let cases: [(&[&str], _); 8] = [
        (&["host", "remove", "--yes"], "required"),
        (&["host", "remove", "--yes", "-l", ""], "every host"),
        (&["host", "cordon", "a", "-l", "b=c"], "cannot be used with"),
        (&["host", "describe", "a/b"], "a name is"),
        (&["host", "approve", "a", "--fingerprint", "ab"], "hexadecimal"),
        (&["token", "create", "--ttl", "0s"], "a token lasts"),
        (&["token", "create", "--server", "example.org:6443"], "--server must be of the form https://"),
        (&["token", "create", "-A"], "one namespace"),
    ];
    for (args, cause) in cases {
        ends(shared().await?.byohctl(args).await?, 2, cause)?;
    }
    Ok(())
}

async fn kubeconfigs_are_found_as_kubectl_finds_them() -> Result<()> {
    let management = shared().await?;
    let directory = scratch(&unique("kubeconfigs"))?;
    let path = |name: &str| directory.join(name).display().to_string();
    let admin: Value = serde_saphyr::from_str(&fs::read_to_string(management.kubeconfig())?)?;
    let key = admin["users"][0]["user"]["client-key-data"].as_str().unwrap_or_default();
    let certificate = &admin["users"][0]["user"]["client-certificate-data"];
    fs::write(path("key"), BASE64_STANDARD.decode(key)?)?;
    fs::write(path("ca"), management.ca())?;
    let context = |name| json!({"name": name, "context": {"cluster": "c", "user": "u", "namespace": name}});
    let contexts = json!({"current-context": "first", "contexts": [context("first"), context("second")]});
    let access = json!({
        "clusters": [{"name": "c", "cluster": {"server": management.server(), "certificate-authority": "ca"}}],
        "users": [{"name": "u", "user": {"client-key": "key", "client-certificate-data": certificate}}],
    });
    fs::write(path("contexts"), contexts.to_string())?;
    fs::write(path("access"), access.to_string())?;
    fs::write(path("broken"), "users:\n- user: {token: hunter2\n  x: ]")?;

    let list = |args: &[&str]| {
        let files = ["absent", "contexts", "access"].map(path).join(":");
        management.byohctl(&["host", "list"]).args(args).env("KUBECONFIG", files)
    };
    ends(list(&[]).await?, 0, "no hosts in namespace first")?;
    ends(list(&["--context", "second"]).await?, 0, "no hosts in namespace second")?;
    ends(list(&["--context", "second", "-n", "third"]).await?, 0, "no hosts in namespace third")?;
    ends(list(&["--context", "third"]).await?, 1, "first, second")?;
    ends(list(&["--kubeconfig", &path("absent")]).await?, 1, &path("absent"))?;
    ends(list(&[]).env("KUBECONFIG", path("absent")).await?, 1, "there is no kubeconfig")?;
    let broken = list(&["--kubeconfig", &path("broken")]).await?;
    assert!(!broken.stderr.contains("hunter2"), "{broken:?}");
    ends(broken, 1, "not a kubeconfig")?;
    let piped = bash(management, "byohctl host list -n piped --kubeconfig <(cat \"$KUBECONFIG\")").await?;
    ends(piped, 0, "no hosts in namespace piped").map(drop)
}

async fn a_closed_pipe_is_no_failure() -> Result<()> {
    let management = shared().await?;
    let namespace = super::namespace_with_hosts(management, &["a", "b"]).await?;
    for command in ["completion bash", "host list", "host list --watch", "host list -o json", "host cordon a b"] {
        let script = format!("exec 3> >(:); wait $!; byohctl -n {namespace} {command} >&3");
        let output = bash(management, &script).await?;
        assert_eq!((output.status.code(), output.stderr.as_str()), (Some(0), ""), "{command}");
    }
    let again = management.byohctl(&["host", "cordon", "a", "b", "-n", &namespace]).ok().await?;
    assert_eq!(again, "a already cordoned\nb already cordoned\n");
    Ok(())
}
