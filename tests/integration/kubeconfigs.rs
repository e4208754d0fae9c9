//! Kubeconfigs and proxy variables mean to our binaries what they mean to kubectl, which is the oracle.
//!
//! The users here have no rights, so the server's refusal says who asked, and in which namespace.

use std::{fs, os::unix::fs::PermissionsExt, path::PathBuf};

use anyhow::{Result, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use byoh_lab::{BOOTSTRAP_KUBECONFIG, Management, Run, binary, eventually, scratch};
use regex::Regex;
use serde_json::{Value, json};
use tokio::net::{TcpListener, TcpStream};

use crate::{
    support::{SKIP, Site, text},
    tunnel::Tunnel,
};

tests![
    files_mean_what_they_mean_to_kubectl,
    proxy_settings_mean_what_they_mean_to_kubectl,
    the_agent_and_the_manager_read_them_alike,
    a_workload_cluster_is_reached_through_its_proxy_url,
];

struct Oracle {
    management: &'static Management,
    directory: PathBuf,
    /// Of the user alice, in the namespace pool.
    plain: Value,
}

impl Oracle {
    async fn new() -> Result<Self> {
        let management = crate::shared().await?;
        let mut plain: Value = serde_saphyr::from_str(&management.kubeconfig_for("alice", None)?)?;
        plain["contexts"][0]["context"]["namespace"] = "pool".into();
        Ok(Self { management, directory: scratch("kubeconfigs")?, plain })
    }

    /// The plain kubeconfig with these fields of its cluster, user or context changed. Null removes one.
    fn with(&self, changes: Value) -> String {
        let mut kubeconfig = self.plain.clone();
        for (kind, fields) in changes.as_object().into_iter().flatten() {
            let entry = &mut kubeconfig[format!("{kind}s")][0][kind];
            fields.as_object().into_iter().flatten().for_each(|(name, value)| entry[name] = value.clone());
            entry.as_object_mut().into_iter().for_each(|entry| entry.retain(|_, value| !value.is_null()));
        }
        serde_saphyr::to_string(&kubeconfig).unwrap_or_default()
    }

    /// As `USER in NAMESPACE`, or empty if no server has said so.
    async fn identity(&self, run: Run, variables: &[(&str, String)]) -> Result<String> {
        let files = ["first", "config"].map(|name| self.directory.join(name).display().to_string());
        let run = run.env("KUBECONFIG", files.join(":"));
        let output = variables.iter().fold(run, |run, (name, value)| run.env(name, value)).await?;
        ensure!(output.status.code() == Some(1) && !output.stderr.contains("panicked"), "{output:?}");
        let refusal = Regex::new(r#"User "([^"]*)" cannot list .* in the namespace "([^"]*)""#)?;
        Ok(refusal.captures(&output.stderr).map(|said| format!("{} in {}", &said[1], &said[2])).unwrap_or_default())
    }

    /// Both tools must be `expected` to the server, and agree on whether to use one of the tunnels. Returns that.
    async fn check(
        &self,
        case: &str,
        variables: &[(&str, String)],
        tunnels: &[&Tunnel],
        expected: &str,
    ) -> Result<bool> {
        fs::write(self.directory.join("config"), case)?;
        let mut seen = Vec::new();
        for run in [self.management.kubectl(&["get", "configmaps"]), self.management.byohctl(&["token", "list"])] {
            let identity = self.identity(run, variables).await?;
            seen.push((identity, tunnels.iter().filter(|tunnel| tunnel.was_used()).count() > 0));
        }
        let shown: String = case.lines().map(|line| format!("{line:.100}\n")).collect();
        ensure!(seen[0] == seen[1] && seen[0].0 == expected, "kubectl, byohctl: {seen:?}\n{variables:?}\n{shown}");
        Ok(seen[0].1)
    }
}

fn wrapped(base64: &Value) -> String {
    text(base64).as_bytes().chunks(64).map(|line| format!("{}\n", String::from_utf8_lossy(line))).collect()
}

async fn files_mean_what_they_mean_to_kubectl() -> Result<()> {
    let oracle = Oracle::new().await?;
    let Oracle { management, directory, plain } = &oracle;
    let (cluster, user) = (&plain["clusters"][0]["cluster"], &plain["users"][0]["user"]);
    let namespace = management.namespace("tokens").await?;
    management.kubectl(&["create", "serviceaccount", "bob", "-n", &namespace]).ok().await?;
    let token = management.kubectl(&["create", "token", "bob", "-n", &namespace]).ok().await?.trim().to_owned();
    let credential =
        json!({"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", "status": {"token": token}});
    for (name, content) in [
        ("ca", management.ca().into_bytes()),
        ("key", BASE64_STANDARD.decode(text(&user["client-key-data"]))?),
        ("token", format!("{token}\n").into()),
        ("login", format!("#!/bin/sh\necho '{credential}'\n").into()),
    ] {
        fs::write(directory.join(name), content)?;
        fs::set_permissions(directory.join(name), fs::Permissions::from_mode(0o700))?;
    }
    let (alice, bob) = ("alice in pool", &format!("system:serviceaccount:{namespace}:bob in pool"));
    let by_token = |mut user: Value| {
        (user["client-key-data"], user["client-certificate-data"]) = ("".into(), "".into());
        json!({"user": user})
    };
    let exec =
        json!({"apiVersion": credential["apiVersion"], "command": "./login", "interactiveMode": "Never", "env": null});
    let server = management.server();
    for (changes, expected) in [
        (json!({}), alice),
        (json!({"context": {"namespace": ""}}), "alice in default"),
        (json!({"cluster": {"certificate-authority-data": wrapped(&cluster["certificate-authority-data"])}}), alice),
        (json!({"user": {"client-key-data": wrapped(&user["client-key-data"]).replace('\n', "\r\n")}}), alice),
        (json!({"cluster": {"certificate-authority-data": "", "certificate-authority": "ca"}}), alice),
        (json!({"cluster": {"certificate-authority": "", "proxy-url": "", "tls-server-name": ""}}), alice),
        (json!({"cluster": {"certificate-authority-data": null, "insecure-skip-tls-verify": true}}), alice),
        (json!({"cluster": {"tls-server-name": "kubernetes", "server": format!("{server}/")}}), alice),
        (json!({"cluster": {"tls-server-name": "another"}}), ""),
        (json!({"cluster": {"server": management.address()}}), ""),
        (json!({"cluster": {"server": "/"}}), ""),
        (
            json!({"user": {"client-key-data": null, "client-key": "./key", "token": "", "as": "", "username": ""}}),
            alice,
        ),
        (by_token(json!({"token": token})), bob),
        (by_token(json!({"tokenFile": "token"})), bob),
        (by_token(json!({"tokenFile": "token", "token": "outdated"})), bob),
        (by_token(json!({"exec": exec})), bob),
    ] {
        oracle.check(&oracle.with(changes), &[], &[], expected).await?;
    }

    let usual = oracle.with(json!({}));
    let unused_context = usual.replace("contexts:\n", "contexts:\n- name: unused\n  context: {namespace: a}\n");
    for case in
        [format!("---\n{usual}"), format!("current-context: another\n{usual}"), unused_context, plain.to_string()]
    {
        ensure!(case != usual);
        oracle.check(&case, &[], &[], alice).await?;
    }
    let blank = management.kubectl(&["config", "view"]).env("KUBECONFIG", directory.join("none")).ok().await?;
    for first in [blank.as_str(), "\n", "# nothing yet\n"] {
        fs::write(directory.join("first"), first)?;
        oracle.check(&usual, &[], &[], alice).await?;
    }
    Ok(())
}

async fn proxy_settings_mean_what_they_mean_to_kubectl() -> Result<()> {
    let oracle = Oracle::new().await?;
    let server = oracle.management.address();
    let (open, guarded) = (Tunnel::start(server, "").await?, Tunnel::start(server, "me:p@ss").await?);
    let (proxy, login) = (open.address.to_string(), format!("me:p%40ss@{}", guarded.address));
    // As kind publishes its API server.
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let (address, port) = (server.to_string(), listener.local_addr()?.port());
    let _forwarder = tokio::task::JoinSet::from_iter([async move {
        while let Ok((mut client, _)) = listener.accept().await {
            tokio::spawn(async move {
                tokio::io::copy_bidirectional(&mut client, &mut TcpStream::connect(server).await?).await
            });
        }
    }]);
    // Only the proxy knows this name.
    let name = "api.cluster.invalid:6443";
    let (http, no_proxy) = (format!("http://{proxy}"), |list: &str| ("NO_PROXY", list.to_owned()));
    let https_proxy = |url: &str| ("HTTPS_PROXY", url.to_owned());
    for (host, proxy_url, variables, is_proxied) in [
        (&*address, "", vec![https_proxy(&http)], true),
        (&address, "", vec![https_proxy(&proxy)], true),
        (&address, "", vec![https_proxy(""), ("https_proxy", http.clone())], true),
        (&address, "", vec![("HTTP_PROXY", http.clone()), ("ALL_PROXY", http.clone())], false),
        (&address, "", vec![https_proxy(&login)], true),
        (&address, "", vec![https_proxy(&format!("socks5://{proxy}"))], true),
        (&address, "", vec![https_proxy(&http), no_proxy("a,,b,")], true),
        (&address, "", vec![https_proxy(&http), no_proxy("a, 10.77.0.0/16 ,")], false),
        (&address, "", vec![https_proxy(&http), no_proxy(""), ("no_proxy", address.clone())], false),
        (&address, "", vec![https_proxy(&http), no_proxy(&format!("{}:443", server.ip()))], true),
        (&address, "", vec![https_proxy(&http), no_proxy("*")], false),
        (&address, &http, vec![no_proxy("*")], true),
        (&format!("127.0.0.1:{port}"), "", vec![https_proxy(&http)], false),
        (name, &format!("socks5://{login}"), vec![], true),
        (name, "", vec![https_proxy(&http), no_proxy("cluster.invalid")], false),
        (name, "", vec![https_proxy(&http), no_proxy("*.Cluster.invalid:6443")], false),
        (name, "", vec![https_proxy(&http), no_proxy(".api.cluster.invalid,ster.invalid")], true),
    ] {
        let cluster =
            json!({"server": format!("https://{host}"), "tls-server-name": "kubernetes", "proxy-url": proxy_url});
        let expected = if host == name && !is_proxied { "" } else { "alice in pool" };
        let used =
            oracle.check(&oracle.with(json!({"cluster": cluster})), &variables, &[&open, &guarded], expected).await?;
        ensure!(used == is_proxied, "{host} {proxy_url} {variables:?}");
    }

    let refused = oracle.management.byohctl(&["host", "list"]).env("HTTPS_PROXY", login.replace("p%40ss", "hunter2"));
    let said = refused.await?.stderr;
    ensure!(said.contains(&format!("the proxy http://{}", guarded.address)) && !said.contains("hunter2"), "{said}");
    Ok(())
}

async fn the_agent_and_the_manager_read_them_alike() -> Result<()> {
    let site = Site::empty(crate::shared().await?, "alike").await?;
    let tunnel = Tunnel::start(site.management.address(), "me:secret").await?;
    let mut token: Value = serde_saphyr::from_str(&site.token)?;
    let cluster = &mut token["clusters"][0]["cluster"];
    (cluster["server"], cluster["certificate-authority-data"]) =
        ("https://kubernetes:6443".into(), wrapped(&cluster["certificate-authority-data"]).into());
    let host = site.boot("host").await?;
    host.write(BOOTSTRAP_KUBECONFIG, &token.to_string()).await?;
    let proxy = format!("HTTPS_PROXY=socks5://me:secret@{}", tunnel.address);
    let flags = ["--bootstrap-kubeconfig", BOOTSTRAP_KUBECONFIG, SKIP];
    let agent = host.start_agent_under(&["env", &proxy, "NO_PROXY=example.org,"], &flags).await?;
    site.until_phase(host.name(), "Available").await?;
    agent.stop().await?;

    token["clusters"][0]["cluster"]["server"] = site.management.address().to_string().into();
    host.run("rm /root/.byoh/config").ok().await?;
    host.write(BOOTSTRAP_KUBECONFIG, &token.to_string()).await?;
    const REMEDY: &str = "start the kubeconfig's `server` with https://";
    let agent = host.start_agent(&flags).await?;
    eventually("the agent names the remedy", async || {
        ensure!(agent.log().contains(REMEDY), "{}", agent.log());
        Ok(())
    })
    .await?;

    let directory = scratch("manager")?;
    site.management.issue_certificate(&["localhost"])?.write(&directory)?;
    fs::write(directory.join("config"), token.to_string())?;
    fs::write(directory.join("blank"), "current-context: \"\"\n")?;
    // Once grep has ended, the manager is ended too.
    let script = r#"cd "$1"; exec 3< <(KUBECONFIG=blank:absent:config exec "$2" --webhook-cert-dir=. --webhook-port=0 \
        --metrics-addr=0 --health-addr=0 2>&1); trap "kill $!" EXIT; grep -m1 "cannot reach" <&3"#;
    let manager = site.management.shell(script)?.args(["bash".into(), directory, binary("byoh-controller-manager")?]);
    let said = manager.ok().await?;
    ensure!(said.contains(REMEDY), "{said}");
    Ok(())
}

async fn a_workload_cluster_is_reached_through_its_proxy_url() -> Result<()> {
    let site = Site::empty(crate::shared().await?, "proxied").await?;
    let tunnel = Tunnel::start(site.management.address(), "").await?;
    let mut kubeconfig: Value =
        serde_saphyr::from_str(&site.management.kubeconfig_for("workload", Some("system:masters"))?)?;
    let cluster = &mut kubeconfig["clusters"][0]["cluster"];
    (cluster["server"], cluster["proxy-url"]) =
        ("https://kubernetes:6443".into(), format!("http://{}", tunnel.address).into());
    site.add_cluster(crate::support::CLUSTER, &kubeconfig.to_string()).await?;
    // The manager sets the Node's providerID, and Cluster API then finds the Node by it.
    let host = site.node("m").await?;
    site.release("m", &host).await
}
