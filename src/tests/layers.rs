//! Imports point one way. In each table a module may use those in the rows below its own, and no others.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::LazyLock,
};

use regex::Regex;

const LAYERS: &[(&str, &[&str])] = &[
    ("", &["manager agent ctl", "artifacts daemon", "client", "api"]),
    (
        "manager",
        &["flags watches", "controllers", "webhook extension", "legacy", "scheduler workload rollout", "runtime"],
    ),
    (
        "manager/controllers",
        &[
            "csr machine cluster template installer_config upgrade maintenance spares",
            "host bootstrap_kubeconfig endpoint moved",
            "live_api_server plan disruption credentials",
            "context",
            "metrics views events",
            "claim fleet_metrics",
        ],
    ),
    (
        "agent",
        &[
            "commands status simulated",
            "enroll connection",
            "session worker query",
            "steps operation preflight metrics",
            "legacy",
            "credentials plan install cloud_config",
            "flags",
            "journal lock launcher",
            "host channels environment",
        ],
    ),
];

fn src() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("src")
}

/// Each source file under `directory` that is not a test, as its path below `src` and its code up to its own tests.
fn sources(directory: &Path) -> Vec<(String, String)> {
    let mut found = Vec::new();
    for path in fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()) {
        if path.file_name().unwrap().to_string_lossy().starts_with("test") {
            continue;
        } else if path.is_dir() {
            found.extend(sources(&path));
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            let text = fs::read_to_string(&path).unwrap();
            let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
            let code = code.lines().filter(|line| !line.trim_start().starts_with("//")).collect::<Vec<_>>().join("\n");
            found.push((path.strip_prefix(src()).unwrap().to_string_lossy().into(), code));
        }
    }
    found
}

/// Every path in `code` that starts with `crate` or `super`, from the root of the crate, with braces expanded.
fn imports(file: &str, code: &str) -> Vec<String> {
    static START: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"[^:$\w](crate|super)::").unwrap());
    static TOKEN: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"\w+|::|\S").unwrap());
    let module = file.trim_end_matches(".rs").trim_end_matches("/mod");
    let mut paths = Vec::new();
    for start in START.find_iter(code) {
        let (mut path, mut open, mut expects_name) = (module.split('/').collect::<Vec<_>>(), Vec::new(), true);
        for token in TOKEN.find_iter(&code[start.start() + 1..]).map(|token| token.as_str()) {
            match token {
                "crate" => path.clear(),
                "super" => drop(path.pop()),
                "::" => {}
                "{" if expects_name => open.push(path.len()),
                "," | "}" if !open.is_empty() => {
                    paths.extend((!expects_name).then(|| path.join("/")));
                    path.truncate(open[open.len() - 1]);
                    open.truncate(open.len() - usize::from(token == "}"));
                }
                name if expects_name => path.push(name),
                _ if open.is_empty() => break,
                _ => {}
            }
            expects_name = matches!(token, "::" | "{" | "," | "}");
            if token == "}" && open.is_empty() {
                break;
            }
        }
        paths.extend((!expects_name).then(|| path.join("/")));
    }
    paths
}

/// The submodule of `parent` that `path` is in.
fn submodule<'a>(parent: &str, path: &'a str) -> Option<&'a str> {
    let below = if parent.is_empty() { path } else { path.strip_prefix(parent)?.strip_prefix('/')? };
    below.split(['/', '.']).next()
}

fn violations(file: &str, code: &str) -> Vec<String> {
    let mut violations = Vec::new();
    for (parent, rows) in LAYERS {
        let row = |module: &str| rows.iter().position(|row| row.split(' ').any(|name| name == module));
        let Some(own) = submodule(parent, file).filter(|own| !["mod", "lib", "bin"].contains(own)) else { continue };
        let Some(own_row) = row(own) else { return vec![format!("{parent}/{own} is in no layer")] };
        for path in imports(file, code) {
            // A name in no row is an item of the parent module, which is above them all.
            if submodule(parent, &path).is_some_and(|other| other != own && row(other).is_none_or(|it| it <= own_row)) {
                violations.push(format!("{file} imports {path}"));
            }
        }
    }
    violations
}

#[test]
fn imports_point_downwards() {
    let violations: Vec<_> = sources(&src()).iter().flat_map(|(file, code)| violations(file, code)).collect();
    assert!(violations.is_empty(), "{violations:#?}");
}

#[test]
fn an_import_that_points_upwards_or_sideways_is_found() {
    let code = "\nuse crate::{api::Object, manager::{runtime::Queue, workload::{Node, NodeLookup as L}}};\nsuper::super::Flags::read()";
    let file = "manager/scheduler/queue.rs";
    let expected = ["manager/workload/Node", "manager/workload/NodeLookup", "manager/Flags/read"];
    assert_eq!(violations(file, code), expected.map(|path| format!("{file} imports {path}")));
}

#[test]
fn the_runtime_knows_none_of_our_kinds() {
    for (file, code) in sources(&src().join("manager/runtime")) {
        let from_api =
            imports(&file, &code).into_iter().filter(|path| path.starts_with("api/") && path != "api/Object");
        assert_eq!(from_api.collect::<Vec<_>>(), [""; 0], "{file}");
    }
}

#[test]
fn only_legacy_modules_ask_which_agent_a_host_has() {
    for (file, code) in sources(&src()).into_iter().filter(|(file, _)| !file.contains("legacy")) {
        assert!(!code.contains("is_legacy"), "{file}");
        let uses_api_legacy = imports(&file, &code).iter().any(|path| path.starts_with("api/legacy"));
        assert!(!(file.starts_with("manager/") && uses_api_legacy), "{file} must go through manager::legacy");
    }
}
