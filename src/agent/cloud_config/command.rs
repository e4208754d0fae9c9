//! The entries of `bootcmd` and `runcmd`: their shell text, and what can be said of them without showing it.

use std::ops::Range;
use std::process::Stdio;
use std::sync::LazyLock;

use regex::Regex;
use tokio::io::AsyncWriteExt;

use super::yaml::Node;
use super::{Error, InstanceData};
use crate::agent::host::node::distribution;

/// `kubeadm init` or `join`, with the rest of that command.
static KUBEADM: LazyLock<Regex> = LazyLock::new(|| call_of(distribution::KUBEADM.join_command.unwrap_or_default()));

static OTHER_JOINS: LazyLock<Vec<Regex>> =
    LazyLock::new(|| distribution::SELF_INSTALLING.iter().filter_map(|it| it.join_command).map(call_of).collect());

static REBOOT: LazyLock<Regex> = LazyLock::new(|| {
    let argument = |word: &str| format!(r#"["']?\s[^;&|\n]*?{word}"#);
    let (systemctl, shutdown, init) = (argument(r"\b(?:reboot|kexec)"), argument(r"(?:-r|--reboot)"), argument("6"));
    call_of(&format!(r#"(?:reboot|systemctl{systemctl}|shutdown{shutdown}|(?:tel)?init{init})(?:$|[\s;&|)"'])"#))
});

/// Finds `program` where a command may start.
fn call_of(program: &str) -> Regex {
    let start = r"(?:^|[;&|({]|\s-c\s)\s*";
    let wrappers =
        r#"(?:'?(?:if|then|do|else|until|exec|command|time|sudo|env|nohup|timeout|-\S+|\d\w*|\w+=\S*)'?\s+)*"#;
    Regex::new(&format!(r#"(?m){start}{wrappers}["']?(?:[^\s"']*/)?{program}"#)).expect("the pattern is a constant")
}

/// The shell text of each entry. A comment in the YAML gives an empty one, so that indexes stay those of the data.
pub(super) fn parse(key: &str, entries: &[Node], instance: &InstanceData) -> Result<Vec<String>, Error> {
    let shell_text = |(index, entry): (usize, &Node)| {
        let invalid = |problem| Error::invalid(&format!("{key}[{index}]"), problem);
        let text = |node: &Node| match node.text() {
            Some(text) if text.contains('\0') => {
                Err(invalid("has a NUL character, which no command can take; remove it"))
            }
            Some(text) => instance.fill_placeholder(text),
            None => Err(invalid("must be a string or a list of strings; put a command that has \": \" in quotes")),
        };
        match entry {
            Node::Null => Ok(String::new()),
            Node::List(words) => {
                let quoted = words.iter().map(|word| Ok(format!("'{}'", text(word)?.replace('\'', r"'\''"))));
                Ok(quoted.collect::<Result<Vec<_>, Error>>()?.join(" "))
            }
            other => text(other),
        }
    };
    entries.iter().enumerate().map(shell_text).collect()
}

/// "init" or "join", if `text` runs the whole of either.
pub(super) fn kubeadm_action(text: &str) -> Option<&str> {
    let is_partial = |rest: &str| {
        let mut words = rest.split_whitespace().map(|word| word.trim_matches(['\'', '"']));
        words.any(|word| ["phase", "--dry-run", "--dry-run=true", "--help", "-h"].contains(&word))
    };
    let calls = KUBEADM.captures_iter(text).map(|found| found.extract());
    calls.filter(|(_, [_, rest])| !is_partial(rest)).map(|(_, [action, _])| action).next()
}

/// Whether `text` starts the node of a distribution other than kubeadm.
pub(super) fn starts_node(text: &str) -> bool {
    OTHER_JOINS.iter().any(|join| join.is_match(text))
}

pub(super) fn calls_reboot(text: &str) -> bool {
    REBOOT.is_match(text)
}

/// A name such as `preKubeadmCommands[3] (curl)`. It shows the binary at most, since arguments may be secret.
pub(super) fn step_name(key: &str, entries: &Range<usize>, text: &str, is_kubeadm: bool) -> String {
    let place = match entries.len() {
        1 => format!("{key}[{}]", entries.start),
        _ => format!("{key}[{}-{}]", entries.start, entries.end - 1),
    };
    if let Some(action) = kubeadm_action(text).filter(|_| is_kubeadm) {
        return format!("{place} (kubeadm {action})");
    }
    let first_line = text.lines().map(str::trim).find(|line| !line.is_empty() && !line.starts_with('#'));
    let first_word = first_line.and_then(|line| line.split([' ', '\t', ';']).next()).filter(|word| !word.contains('='));
    let program = first_word.and_then(|word| word.trim_matches(['\'', '"']).rsplit('/').next());
    let is_name = |name: &&str| {
        (1..=32).contains(&name.len()) && name.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
    };
    program.filter(is_name).map_or(place.clone(), |program| format!("{place} ({program})"))
}

/// Splits `entries` into runs that are whole commands. cloud-init joins them all into one script, so people spread
/// an `if` or a here-document over several.
pub(super) async fn whole_commands(entries: &[String]) -> std::io::Result<Vec<Range<usize>>> {
    let mut runs = Vec::new();
    let mut start = 0;
    while start < entries.len() {
        let mut end = start + 1;
        // What nothing completes runs alone, for bash to report.
        if is_unfinished(&entries[start]).await? && !is_unfinished(&entries[start..].join("\n")).await? {
            end += 1;
            while end < entries.len() && is_unfinished(&entries[start..end].join("\n")).await? {
                end += 1;
            }
        }
        runs.push(start..end);
        start = end;
    }
    Ok(runs)
}

/// Asks bash, which parses `text` and runs none of it.
async fn is_unfinished(text: &str) -> std::io::Result<bool> {
    let last_line = text.rsplit('\n').next().unwrap_or_default();
    if (last_line.len() - last_line.trim_end_matches('\\').len()) % 2 == 1 && !last_line.trim_start().starts_with('#') {
        return Ok(true);
    }
    let mut bash = tokio::process::Command::new("bash")
        .args(["-n", "-O", "extglob"])
        .env("LC_ALL", "C")
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .kill_on_drop(true)
        .spawn()?;
    let stdin = bash.stdin.take();
    let feed = async move {
        if let Some(mut stdin) = stdin {
            // Bash stops reading at a syntax error.
            let _ = stdin.write_all(format!("{text}\n").as_bytes()).await;
        }
    };
    let ((), output) = tokio::join!(feed, bash.wait_with_output());
    let complaints = String::from_utf8_lossy(&output?.stderr).into_owned();
    Ok(["unexpected end of file", "unexpected EOF", "delimited by end-of-file"]
        .iter()
        .any(|sign| complaints.contains(sign)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kubeadm_is_known_only_where_it_makes_a_node() {
        for (text, action) in [
            ("kubeadm init --config /run/kubeadm/kubeadm.yaml  && echo success > x", Some("init")),
            ("cd /; A=b sudo -E timeout 5m /usr/bin/kubeadm --v=5 join x", Some("join")),
            ("'kubeadm' 'join' '--config' 'x'", Some("join")),
            ("bash -c 'kubeadm join x'", Some("join")),
            ("kubeadm init phase preflight\nkubeadm init", Some("init")),
            ("kubeadm init phase upload-certs", None),
            ("kubeadm join --dry-run", None),
            ("echo before kubeadm init", None),
            ("# kubeadm join", None),
            ("kubeadm config print init-defaults", None),
        ] {
            assert_eq!(kubeadm_action(text), action, "{text}");
        }
    }

    #[test]
    fn k0s_is_a_node_once_its_service_has_started() {
        for (text, starts) in [
            ("/usr/local/bin/k0s start", true),
            ("(command -v systemctl && systemctl start k0sworker) || rc-service k0sworker start", true),
            ("k0s install worker", false),
            ("echo k0s start", false),
        ] {
            assert_eq!(starts_node(text), starts, "{text}");
        }
    }

    #[test]
    fn a_reboot_is_known_only_where_it_is_called() {
        for (text, reboots) in [
            ("reboot", true),
            ("[ ! -f /run/reboot-required ] || sudo /sbin/reboot -f", true),
            ("'systemctl' '--no-block' 'reboot'", true),
            ("if true; then shutdown -r +1 'back soon'; fi", true),
            ("apt-get upgrade\n  init 6", true),
            ("nohup sh -c 'sleep 2; reboot' &", true),
            ("rm /run/reboot-required; reboot-notifier", false),
            ("echo '@reboot true' | crontab; echo reboot", false),
            ("systemctl mask reboot.target; shutdown -c", false),
        ] {
            assert_eq!(calls_reboot(text), reboots, "{text}");
        }
    }

    #[test]
    fn names_show_the_program_at_most() {
        let name = |entries, text| step_name("runcmd", &entries, text, true);
        assert_eq!(name(3..4, "kubeadm join --token x"), "runcmd[3] (kubeadm join)");
        assert_eq!(name(0..3, "# log in\n/usr/bin/login hunter2"), "runcmd[0-2] (login)");
        assert_eq!(name(1..2, "KEY=a/hunter2 login"), "runcmd[1]");
    }
}
