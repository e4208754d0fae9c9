use std::os::unix::fs::PermissionsExt;

use parking_lot::Mutex;
use serde_json::json;
use tempfile::TempDir;

use super::*;
use crate::agent::cloud_config::tests::parse;
use crate::agent::host::testing::until;
use crate::api::machine::CommandFailurePolicy;

/// As Cluster API writes it. `@` stands for the test's directory.
const JOIN: &str = "@/kubeadm join --config x && echo success > @/sentinel";

struct Host {
    dir: TempDir,
    bootstrap: Bootstrap,
    runner: Runner,
    policy: CommandFailurePolicy,
    steps: Mutex<Vec<String>>,
}

impl Host {
    fn new() -> Self {
        let dir = tempfile::tempdir().unwrap();
        let state = dir.path().join("state");
        let bootstrap = Bootstrap { sentinel: dir.path().join("sentinel"), ..Bootstrap::new(&state) };
        let policy = CommandFailurePolicy::Stop;
        let host = Self { bootstrap, runner: Runner::new(&state), policy, steps: Mutex::default(), dir };
        // Written by another process: a file that this one had open while a test forked could not be run.
        let script = host.local("#!/bin/bash\necho joined >> @/log\n[ ! -e @/hook ] || . @/hook\n");
        let write = ["-c", r#"printf %s "$0" > "$1""#, &script, &host.local("@/kubeadm")];
        assert!(std::process::Command::new("bash").args(write).status().unwrap().success());
        fs::set_permissions(host.path("kubeadm"), fs::Permissions::from_mode(0o755)).unwrap();
        host
    }

    fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    fn local(&self, text: &str) -> String {
        text.replace("@/", &format!("{}/", self.dir.path().display()))
    }

    fn write(&self, name: &str, text: &str) {
        fs::write(self.path(name), self.local(text)).unwrap();
    }

    fn log(&self) -> String {
        fs::read_to_string(self.path("log")).unwrap_or_default()
    }

    async fn start(&self, data: serde_json::Value) -> Result<(), String> {
        let config = parse(&self.local(&data.to_string())).unwrap();
        let config = CloudConfig { command_failure_policy: self.policy, ..config };
        let files = FileLedger::new(&self.path("state"));
        let on_step = |step: &str| self.steps.lock().push(step.to_owned());
        self.bootstrap.start(&config, &self.runner, &files, &on_step).await.map_err(|failure| failure.to_string())
    }

    async fn run(&self, runcmd: &[&str]) -> Result<(), String> {
        self.start(json!({ "runcmd": runcmd })).await
    }

    async fn resume(&self) -> Result<(), String> {
        self.bootstrap.resume(&self.runner, &|_| {}).await.map_err(|failure| failure.to_string())
    }

    /// Stops the attempt once a command has made the file `reached`.
    async fn interrupt(&self, runcmd: &[&str]) {
        tokio::select! {
            ended = self.run(runcmd) => panic!("ended by itself: {ended:?}"),
            () = until(|| self.path("reached").exists()) => {}
        }
    }

    fn reboot(&self) {
        disk::remove_file(&self.path("sentinel")).unwrap();
    }

    /// Runs the data until a command has made the file `reached`, and then starts as the agent does after a boot.
    async fn run_until_reboot(&mut self, data: &serde_json::Value, is_resumed: bool) {
        tokio::select! {
            ended = async { if is_resumed { self.resume().await } else { self.start(data.clone()).await } } => {
                panic!("ended by itself: {ended:?}")
            }
            () = until(|| self.path("reached").exists()) => {}
        }
        ["reached", "volatile"].iter().for_each(|name| disk::remove_file(&self.path(name)).unwrap());
        self.reboot();
        self.bootstrap.boot_id.push('+');
        self.bootstrap.notice_reboot().unwrap();
    }
}

#[tokio::test]
async fn a_bootstrap_runs_in_order_and_keeps_no_secret() {
    let host = Host::new();
    let data = json!({
        "runcmd": ["PIN=hunter2", "echo run >> @/log", JOIN],
        "write_files": [{ "path": "@/log", "content": "hunter2\n", "append": true, "owner": "", "permissions": "0600" }],
        "bootcmd": ["echo $INSTANCE_ID > @/log # hunter2"],
    });
    host.start(data).await.unwrap();
    assert_eq!(host.log(), "node1.example.com\nhunter2\nrun\njoined\n");
    let written = host.local("write_files[0] (@/log)");
    let steps = [
        "bootCommands[0] (echo)",
        &written,
        "preKubeadmCommands[0]",
        "preKubeadmCommands[1] (echo)",
        "runcmd[2] (kubeadm join)",
    ];
    assert_eq!(*host.steps.lock(), steps);
    let grep = std::process::Command::new("grep").args(["-r", "hunter2"]).arg(host.path("state")).output().unwrap();
    assert_eq!(grep.status.code(), Some(1), "{grep:?}");

    host.reboot();
    assert!(host.bootstrap.kubeadm_succeeded());
    host.resume().await.unwrap();
    assert!(host.log().ends_with("run\njoined\n"));
    host.bootstrap.forget().unwrap();
    assert!(!host.bootstrap.kubeadm_succeeded());
}

#[tokio::test]
async fn the_first_failing_entry_ends_the_attempt() {
    for (entries, message) in [
        (
            &["true", "echo why; false && true"][..],
            "preKubeadmCommands[1] (echo) failed with exit code 1; last output:\nwhy",
        ),
        (&["set -e", "false; true"], "preKubeadmCommands[1] (false) failed with exit code 1"),
        (&["exit 0", "exit 3"], "preKubeadmCommands[1] (exit) failed with exit code 3"),
        (&["exec false"], "preKubeadmCommands[0] (exec) failed with exit code 1"),
        (&["trap 'exit 0' EXIT", "false"], "preKubeadmCommands[1] (false) failed with exit code 1"),
        (&["echo hunter2 )"], "preKubeadmCommands[0] (echo) failed with exit code 2"),
        (&["if true; then"], "preKubeadmCommands[0] (if) failed with exit code 2"),
    ] {
        let host = Host::new();
        host.write("sentinel", "stale");
        let failure = host.run(&[entries, &[JOIN]].concat()).await.unwrap_err();
        assert!(failure.starts_with(message) && !failure.contains("hunter2"), "{failure}");
        assert!(host.bootstrap.failed_in_users_command(), "{entries:?}");
        assert!(!host.bootstrap.kubeadm_succeeded() && host.log().is_empty(), "{entries:?}");
    }
}

#[tokio::test]
async fn awkward_entries_do_not_disturb_the_next() {
    for entries in [
        &["declare -i A=1; f() { echo $A; }", "cd @/", "f > log"][..],
        &["A=1", "exit 0; false", "exec true", "return", "echo $A > @/log"],
        &["cat; read -r x || true", "# a comment", "", "echo 1 > @/log"],
        &["cat > @/log <<EOF\n1\nEOF"],
        &["cat > @/log <<EOF", "1", "EOF"],
        &["if false; then", "exit 9", "fi", "true &&", "echo \\", "1 > @/log"],
        &["set -aeuC -o pipefail; IFS=:; PATH=; umask 077; exec 2>&- 3>&-", "A=1", "exit", "echo $A > @/log"],
        &["shopt -s extglob nullglob", "f() { case $1 in @(a|b)) echo 1;; esac; }", "exit", "f a > @/log"],
    ] {
        let host = Host::new();
        assert_eq!((host.run(entries).await, host.log().as_str()), (Ok(()), "1\n"), "{entries:?}");
    }
}

#[tokio::test]
async fn output_never_repeats_a_private_file() {
    let file = json!({ "path": "@/key", "content": "correct horse\n", "permissions": "0640", "owner": "" });
    let failure = Host::new().start(json!({ "write_files": [file], "runcmd": ["cat @/key; false"] })).await;
    assert_eq!(failure.unwrap_err(), "runcmd[0] (cat) failed with exit code 1; last output:\n[redacted]");
}

#[tokio::test]
async fn a_resumed_shell_has_its_state_and_skips_kubeadm() {
    let host = Host::new();
    let before =
        "set -eu; A='x y'; export B=$'1\\n2'; declare -A M=([k]=v); f() { echo \"$A ${M[k]}\"; }; mkdir @/w; cd @/w";
    let after = "test -e ../mended && f >> ../log && printenv B >> ../log && [[ $- == *e* && -z ${HOME-} ]]";
    let failure = host.run(&[before, "unset HOME", JOIN, "echo once >> @/log", after]).await.unwrap_err();
    assert!(failure.starts_with("postKubeadmCommands[1] (test)"), "{failure}");
    host.reboot();
    assert!(host.bootstrap.kubeadm_succeeded());
    assert_eq!(host.resume().await.unwrap_err(), "postKubeadmCommands[1] (test) failed with exit code 1");

    fs::remove_dir(host.path("w")).unwrap();
    assert!(host.resume().await.unwrap_err().contains(&host.local("@/w: No such file")));
    fs::create_dir(host.path("w")).unwrap();
    host.write("mended", "");
    host.resume().await.unwrap();
    assert_eq!(host.log(), "joined\nonce\nx y v\n1\n2\n");
}

#[tokio::test]
async fn success_is_known_wherever_the_attempt_stops() {
    const STOP: &str = "[ -e @/reached ] || { touch @/reached; sleep 60; }";
    let (within, mention) = (format!("{JOIN} && {STOP}"), "cat > /dev/null <<EOF\nkubeadm join\nEOF");
    for (entries, hook, succeeded) in [
        (&[STOP, JOIN][..], "", false),
        (&[mention, STOP, JOIN], "", false),
        (&[JOIN], STOP, false),
        (&[&format!("{JOIN}; {STOP}")], "", true),
        (&[&within], "", true),
        (&["@/kubeadm join", STOP], "", true),
        (&["exec @/kubeadm join", STOP], "", true),
    ] {
        let host = Host::new();
        host.write("hook", hook);
        host.interrupt(&[entries, &["echo after >> @/log"]].concat()).await;
        assert_eq!(host.bootstrap.kubeadm_succeeded(), succeeded, "{entries:?}");
        host.reboot();
        assert_eq!(host.bootstrap.kubeadm_succeeded(), succeeded, "{entries:?}");
        assert_eq!(host.resume().await.is_ok(), succeeded, "{entries:?}");
        assert_eq!(host.log() == "joined\nafter\n", succeeded, "{entries:?}");
    }
}

#[tokio::test]
async fn the_shell_records_success_with_no_agent_watching() {
    let host = Host::new();
    host.write("hook", "touch @/reached; until [ -e @/go ]; do sleep 0.01; done; echo done");
    let mut attempt = Box::pin(host.run(&[JOIN, "touch @/past; sleep 60"]));
    tokio::select! {
        ended = &mut attempt => panic!("ended by itself: {ended:?}"),
        () = until(|| host.path("reached").exists()) => std::mem::forget(attempt),
    }
    host.write("go", "");
    until(|| host.path("past").exists()).await;
    host.runner.end_leftovers().await;
    host.reboot();
    assert!(host.bootstrap.kubeadm_succeeded());
}

#[tokio::test]
async fn a_damaged_record_never_allows_a_reset() {
    let damages: [fn(&Path) -> io::Result<()>; 4] = [
        |dir| fs::write(dir.join(PLAN), ""),
        |dir| fs::write(dir.join(PLAN), r#"{"version":2,"record":{"steps":["a"]}}"#),
        |dir| fs::remove_file(dir.join(PLAN)),
        |dir| fs::remove_dir_all(dir.join(RUNCMD)),
    ];
    for damage in damages {
        let host = Host::new();
        host.run(&["false", JOIN]).await.unwrap_err();
        assert!(!host.bootstrap.kubeadm_succeeded());
        damage(&host.bootstrap.dir).unwrap();
        assert!(host.bootstrap.kubeadm_succeeded());
        assert!(host.resume().await.unwrap_err().contains("the node is left as it is"));
    }
}

#[tokio::test]
async fn success_is_on_disk_before_the_sentinel_is_written() {
    let host = Host::new();
    host.run(&[&format!("{JOIN} && ls @/state/bootstrap/runcmd > @/log")]).await.unwrap();
    assert!(host.log().contains("0.succeeded"), "{}", host.log());
}

#[tokio::test]
async fn only_a_join_that_did_not_end_counts_as_interrupted() {
    let host = Host::new();
    host.write("hook", "touch @/reached; sleep 60");
    host.interrupt(&["true", JOIN]).await;
    assert_eq!(host.bootstrap.interrupted_join(), Some(1));
    host.bootstrap.settle_join(1, false).unwrap();
    assert_eq!((host.bootstrap.interrupted_join(), host.bootstrap.kubeadm_succeeded()), (None, false));

    disk::remove_file(&host.path("reached")).unwrap();
    host.interrupt(&[&JOIN.replace("join", "init")]).await;
    assert_eq!(host.bootstrap.interrupted_join(), None);

    host.write("hook", "exit 1");
    for entries in [&[JOIN][..], &["set -e", "@/kubeadm join"], &["exec @/kubeadm join"]] {
        host.run(entries).await.unwrap_err();
        assert!(host.bootstrap.interrupted_join().is_none() && !host.bootstrap.failed_in_users_command());
    }
}

#[tokio::test]
async fn continue_passes_over_every_failure_but_kubeadms() {
    let host = Host { policy: CommandFailurePolicy::Continue, ..Host::new() };
    let data = json!({"bootcmd": ["false"], "runcmd": ["A=1; false", JOIN, "(exit 2)", "echo $A >> @/log; false"]});
    assert_eq!((host.start(data.clone()).await, host.log().as_str()), (Ok(()), "joined\n1\n"));

    host.write("hook", "exit 7");
    let failure = host.start(data).await.unwrap_err();
    assert!(failure.starts_with("runcmd[1] (kubeadm join) failed with exit code 7"), "{failure}");
    // With no kubeadm to go by, any command could be the one that makes the node. `exit` ends cloud-init's script too.
    for entries in [&["false", "touch @/sentinel"], &["exit 1", JOIN]] {
        host.run(entries).await.unwrap_err();
        assert!(!host.bootstrap.kubeadm_succeeded(), "{entries:?}");
    }
}

#[tokio::test]
async fn kubeadm_gets_no_proxy_login_and_the_other_commands_keep_it() {
    let host = Host::new();
    host.write("hook", "echo $HTTPS_PROXY $Ftp_Proxy $NO_PROXY >> @/log");
    let proxy = "set -u; export HTTPS_PROXY=http://ops:a@b@proxy:3128 Ftp_Proxy=ops:x@proxy NO_PROXY=a,10.0.0.0/8";
    host.run(&[proxy, JOIN, "echo $HTTPS_PROXY $NO_PROXY >> @/log"]).await.unwrap();
    let kubeadm = "http://proxy:3128 proxy a,10.0.0.0/8,172.16.0.0/12,192.168.0.0/16,fc00::/7";
    assert_eq!(host.log(), format!("joined\n{kubeadm}\nhttp://ops:a@b@proxy:3128 a,10.0.0.0/8\n"));
}

/// The host goes down before this returns.
const REBOOT: &str = "reboot() { echo rebooted >> @/log; touch @/reached; sleep 60; }\nreboot";

#[tokio::test]
async fn a_reboot_before_kubeadm_happens_once_and_the_rest_follows() {
    let mut host = Host::new();
    let data = json!({
        "write_files": [{"path": "@/volatile", "content": "written\n", "owner": ""}],
        "runcmd": ["A=kept; echo edited >> @/volatile", REBOOT, "echo $A $(< @/volatile) >> @/log", JOIN],
    });
    host.write("hook", "exit 1");
    host.run_until_reboot(&data, false).await;
    assert!(host.bootstrap.is_paused() && !host.bootstrap.kubeadm_succeeded());
    host.start(data.clone()).await.unwrap_err();
    host.write("hook", "");
    host.start(data).await.unwrap();
    assert_eq!(host.log(), "rebooted\nkept written edited\njoined\nkept written edited\njoined\n");
}

#[tokio::test]
async fn a_reboot_in_any_other_place_happens_once() {
    let script = json!([{"path": "@/script", "content": REBOOT, "owner": ""}]);
    let after = "echo after >> @/log";
    for (data, log) in [
        (json!({"bootcmd": [REBOOT], "runcmd": [JOIN, after]}), "rebooted\njoined\nafter\n"),
        (json!({"runcmd": [JOIN, REBOOT, after]}), "joined\nrebooted\nafter\n"),
        (json!({"runcmd": [JOIN, "bash @/script", after], "write_files": script}), "joined\nrebooted\nafter\n"),
    ] {
        let mut host = Host::new();
        host.run_until_reboot(&data, false).await;
        if host.bootstrap.kubeadm_succeeded() { host.resume().await } else { host.start(data).await }.unwrap();
        assert_eq!(host.log(), log);
    }
}

#[tokio::test]
async fn a_command_that_shows_no_reboot_runs_again_but_only_once() {
    let mut host = Host::new();
    host.write("hidden", REBOOT);
    let data = json!({"runcmd": [JOIN, "bash @/hidden", "echo after >> @/log"]});
    host.run_until_reboot(&data, false).await;
    host.run_until_reboot(&data, true).await;
    host.resume().await.unwrap();
    assert_eq!(host.log(), "joined\nrebooted\nrebooted\nafter\n");
}

#[tokio::test]
async fn a_reboot_that_comes_long_after_its_command_does_not_come_for_ever() {
    let mut host = Host::new();
    let delayed = "reboot() { echo rebooted >> @/log; touch @/volatile; }\nreboot";
    let data = json!({"runcmd": [delayed, "[ ! -e @/volatile ] || { touch @/reached; sleep 60; }", JOIN]});
    host.run_until_reboot(&data, false).await;
    host.run_until_reboot(&data, false).await;
    host.start(data).await.unwrap();
    assert_eq!(host.log(), "rebooted\nrebooted\njoined\n");
}

#[test]
fn a_bootstrap_can_move_between_threads() {
    fn is_send(_: impl Send) {}
    let host = Host::new();
    let reboot = node::RebootRequired::new(host.dir.path());
    is_send((
        host.run(&[]),
        host.resume(),
        node::reset(&host.runner, host.dir.path(), node::Reset::default(), &reboot),
    ));
}
