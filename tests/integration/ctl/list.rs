//! `host list`, `describe` and `cordon`, on hosts that have no agent.

use anyhow::Result;
use byoh_lab::{api, unique};
use kube::api::{Patch, PatchParams};
use serde_json::{Value, json};

use super::{Background, ends, namespace_with_hosts};
use crate::{shared, support::OURS};

tests![
    json_and_yaml_are_what_the_server_has,
    hosts_are_chosen_by_name_label_and_namespace,
    a_watch_prints_each_change_once,
    a_host_cannot_steer_the_terminal,
];

async fn json_and_yaml_are_what_the_server_has() -> Result<()> {
    let management = shared().await?;
    let namespace = namespace_with_hosts(management, &["a", "b"]).await?;
    for (format, flags) in [("json", &[][..]), ("yaml", &["--show-managed-fields"])] {
        let get = management.kubectl(&["get", "byohosts", "-n", &namespace, "-ojson"]).args(flags);
        let stored: Value = serde_json::from_str(&get.ok().await?)?;
        let read = async |args: &[&str]| {
            let text =
                management.byohctl(&["host", "-n", &namespace, "-o", format]).args(args).args(flags).ok().await?;
            assert_eq!(text.starts_with('{'), format == "json");
            anyhow::Ok(serde_saphyr::from_str::<Value>(&text)?)
        };
        assert_eq!(read(&["list"]).await?["items"], stored["items"]);
        assert_eq!(read(&["describe", "a", "b"]).await?["items"], stored["items"]);
        assert_eq!(read(&["describe", "b"]).await?, stored["items"][1]);
        assert_eq!(read(&["list", "b"]).await?, stored["items"][1]);
        assert_eq!(read(&["list", "-l", "absent"]).await?["items"], json!([]));
    }
    Ok(())
}

async fn hosts_are_chosen_by_name_label_and_namespace() -> Result<()> {
    let management = shared().await?;
    let (twin, only) = (unique("twin"), unique("only"));
    let namespace = namespace_with_hosts(management, &["a", &only, &twin]).await?;
    let other = namespace_with_hosts(management, &[&twin]).await?;
    let run = |args: &[&str]| management.byohctl(&["host", "-n", &namespace]).args(args);

    ends(run(&["cordon", "a", "misspelt"]).await?, 1, "there is no host misspelt")?;
    ends(run(&["cordon", "-l", "name=misspelt"]).await?, 1, "no host")?;
    ends(run(&["list", "-l", "a in ("]).await?, 1, "cannot list hosts")?;
    let printed = run(&["list", "a", "-o", "name"]).ok().await?;
    assert_eq!(printed, "byohost.infrastructure.cluster.x-k8s.io/a\n");
    let wide = run(&["list", printed.trim(), "-o", "wide", "--show-labels"]).ok().await?;
    assert!(wide.contains(" AGENT ") && wide.lines().count() == 2 && wide.ends_with(" name=a\n"), "{wide}");
    ends(run(&["describe", "a", "-o", "wide"]).await?, 2, "are for `host list`")?;
    assert_eq!(run(&["cordon", "A", "a"]).ok().await?, "a cordoned\n");
    assert_eq!(run(&["uncordon", "-l", "name=a"]).ok().await?, "a uncordoned\n");
    assert_eq!(run(&["cordon", "-A", &only]).ok().await?, format!("{namespace}/{only} cordoned\n"));
    ends(run(&["cordon", "-A", &twin]).await?, 1, &other)?;

    let table = run(&["list", "-A", "-l", &format!("name in ({only})")]).ok().await?;
    let rows: Vec<Vec<_>> = table.lines().map(|line| line.split_whitespace().collect()).collect();
    assert_eq!(rows.len(), 2, "{table}");
    assert_eq!([0, 1, 2, 4].map(|column| rows[0][column]), ["NAMESPACE", "NAME", "PHASE", "CORDONED"]);
    assert_eq!([0, 1, 2, 4].map(|column| rows[1][column]), [&namespace, &only, "Pending", "yes"]);
    Ok(())
}

async fn a_watch_prints_each_change_once() -> Result<()> {
    let management = shared().await?;
    let namespace = namespace_with_hosts(management, &["a", "b"]).await?;
    let mut watch = Background::start(management, &["host", "list", "--watch", "-n", &namespace])?;
    let mut next = async || {
        let line = watch.stdout.until("").await?;
        let cells: Vec<_> = line.split_whitespace().collect();
        anyhow::Ok([cells[0], cells[1], cells[3]].join(" "))
    };
    for expected in ["NAME PHASE CORDONED", "a Pending no", "b Pending no"] {
        assert_eq!(next().await?, expected);
    }
    management.kubectl(&["label", "byohost", "a", "not=shown", "-n", &namespace]).ok().await?;
    management.byohctl(&["host", "cordon", "b", "-n", &namespace]).ok().await?;
    assert_eq!(next().await?, "b Pending yes");
    assert_eq!(management.byohctl(&["host", "remove", "a", "--yes", "-n", &namespace]).ok().await?, "a removed\n");
    while next().await? != "a Gone yes" {}
    Ok(())
}

async fn a_host_cannot_steer_the_terminal() -> Result<()> {
    let management = shared().await?;
    let namespace = namespace_with_hosts(management, &["a"]).await?;
    let hosts = api(&management.client(), OURS, "ByoHost", Some(&namespace));
    let status = json!({"status": {"hostinfo": {"osimage": "Odd\u{1b}[2J\u{9b}\u{202e}\nLinux"}}});
    hosts.patch_status("a", &PatchParams::default(), &Patch::Merge(status)).await?;
    for args in [&["list"][..], &["describe", "a"], &["list", "-ojson"], &["list", "-oyaml"]] {
        let text = management.byohctl(&["host", "-n", &namespace]).args(args).ok().await?;
        assert!(text.contains("Odd") && text.is_ascii() && !text.contains('\u{1b}'), "{text:?}");
        assert!(!text.contains("\nLinux"), "{text:?}");
    }
    Ok(())
}
