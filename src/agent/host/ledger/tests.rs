use std::fs::Permissions;
use std::os::unix::fs::{PermissionsExt, symlink};

use tempfile::TempDir;

use super::*;

struct Host {
    dir: TempDir,
    root: PathBuf,
    ledger: FileLedger,
}

impl Host {
    fn new() -> Self {
        let dir = tempfile::tempdir().unwrap();
        let root = dir.path().canonicalize().unwrap().join("root");
        fs::create_dir(&root).unwrap();
        fs::write(root.join("old"), "the operator's\n").unwrap();
        fs::set_permissions(root.join("old"), Permissions::from_mode(0o640)).unwrap();
        Self { ledger: FileLedger::new(dir.path()), root, dir }
    }

    fn file(&self, name: &str, content: &str) -> FileWrite {
        FileWrite {
            path: self.root.join(name),
            content: content.into(),
            mode: 0o604,
            owner: Owner::default(),
            append: false,
        }
    }

    fn write(&self, name: &str, content: &str) {
        self.ledger.write("write", &self.file(name, content)).unwrap();
    }

    fn undo(&self) {
        self.ledger.undo(self.dir.path()).unwrap();
    }

    /// What was saved of the files in this directory.
    fn unrestored(&self, name: &str) -> Vec<String> {
        let directory = self.dir.path().join(UNRESTORED).join(self.root.join(name).strip_prefix("/").unwrap());
        disk::list(&directory).unwrap().iter().map(|path| fs::read_to_string(path).unwrap()).collect()
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.root.join(name)).unwrap()
    }
}

fn snapshot(directory: &Path) -> Vec<String> {
    let describe = |path: PathBuf| {
        let (meta, link) = (path.symlink_metadata().unwrap(), path.read_link().ok());
        let line =
            format!("{path:?} {:o} {}:{} {link:?} {:?}", meta.mode(), meta.uid(), meta.gid(), fs::read(&path).ok());
        [vec![line], if meta.is_dir() { snapshot(&path) } else { vec![] }].concat()
    };
    disk::list(directory).unwrap().into_iter().flat_map(describe).collect()
}

#[test]
fn undo_restores_the_state_before_the_first_write() {
    let host = Host::new();
    symlink("old", host.root.join("link")).unwrap();
    symlink("made/by/link", host.root.join("dangling")).unwrap();
    fs::write(host.root.join("twin"), "twin").unwrap();
    fs::hard_link(host.root.join("twin"), host.root.join("other-twin")).unwrap();
    let before = snapshot(&host.root);
    for content in ["a long first try", "second"] {
        ["link", "old", "a/b/new", "dangling", "twin"].iter().for_each(|name| host.write(name, content));
    }
    assert_eq!(["old", "a/b/new", "made/by/link", "other-twin"].map(|name| host.read(name)), ["second"; 4]);
    assert_eq!(["old", "a/b"].map(|name| host.root.join(name).metadata().unwrap().mode() & 0o7777), [0o604, 0o755]);
    // As a crash in the middle of a write leaves it.
    fs::write(files::draft_of(&host.root.join("a/b/new")), "half").unwrap();
    host.undo();
    assert_eq!(snapshot(&host.root), before);

    fs::write(host.root.join("old"), "edited since").unwrap();
    host.undo();
    assert_eq!(host.read("old"), "edited since");
}

#[test]
fn an_undo_that_stopped_at_any_change_can_be_repeated() {
    for done in 0..=4 {
        let host = Host::new();
        let before = snapshot(&host.root);
        ["a/b/new", "old"].iter().for_each(|name| host.write(name, "ours"));
        for change in host.ledger.load().unwrap().changes.iter().rev().take(done) {
            host.ledger.restore(change).unwrap();
        }
        host.undo();
        assert_eq!(snapshot(&host.root), before);
    }
}

#[test]
fn a_retried_append_appends_once() {
    let host = Host::new();
    for _ in 0..3 {
        for (step, name) in [("first", "old"), ("second", "old"), ("third", "new")] {
            host.ledger.write(step, &FileWrite { append: true, ..host.file(name, "line\n") }).unwrap();
        }
    }
    assert_eq!([host.read("old"), host.read("new")], ["the operator's\nline\nline\n", "line\n"]);
}

#[test]
fn undo_leaves_what_is_not_ours() {
    let host = Host::new();
    disk::write_private(&host.root.join("moved/old"), b"the only copy").unwrap();
    ["shared/ours", "moved/old"].iter().for_each(|name| host.write(name, "ours"));
    fs::write(host.root.join("shared/theirs"), "theirs").unwrap();
    fs::remove_dir_all(host.root.join("moved")).unwrap();
    symlink(".", host.root.join("moved")).unwrap();
    host.undo();
    assert_eq!(["shared/theirs", "old"].map(|name| host.read(name)), ["theirs", "the operator's\n"]);
    assert!(!host.root.join("shared/ours").exists());
    assert_eq!(host.unrestored("moved"), ["the only copy"]);
}

#[test]
fn a_path_under_a_new_mount_leads_elsewhere() {
    let host = Host::new();
    host.write("old", "ours");
    let (mut table, change) = (mounts::table().unwrap(), host.ledger.load().unwrap().changes.remove(0));
    assert!(!change.leads_elsewhere(&table).unwrap());
    table.push(Mount { id: 0, parent: 0, point: host.root.clone() });
    assert!(change.leads_elsewhere(&table).unwrap());
}

#[test]
fn files_that_are_left_in_place_do_not_cost_the_originals() {
    let host = Host::new();
    host.write("old", "ours");
    host.ledger.abandon(host.dir.path()).unwrap();
    assert_eq!((host.read("old"), host.unrestored("")), ("ours".into(), vec!["the operator's\n".into()]));
}

#[test]
fn a_hard_link_in_a_shared_directory_is_not_written_through() {
    let host = Host::new();
    fs::create_dir(host.root.join("tmp")).unwrap();
    fs::set_permissions(host.root.join("tmp"), Permissions::from_mode(0o1777)).unwrap();
    fs::hard_link(host.root.join("old"), host.root.join("tmp/script")).unwrap();
    host.write("tmp/script", "ours");
    assert_eq!(["old", "tmp/script"].map(|name| host.read(name)), ["the operator's\n", "ours"]);
}

#[test]
fn a_refused_write_changes_nothing() {
    let host = Host::new();
    symlink("loop", host.root.join("loop")).unwrap();
    let before = snapshot(&host.root);
    let owner = Owner { user: Some("no-such-user".into()), group: None };
    for (file, cause) in [
        (FileWrite { owner, ..host.file("a/new", "") }, "no user \"no-such-user\""),
        (host.file(".", ""), "other than a regular file"),
        (host.file("loop", ""), "symbolic links"),
    ] {
        let message = host.ledger.write("write", &file).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
    disk::write_private(&host.ledger.record_path(), b"{").unwrap();
    assert!(host.ledger.write("write", &host.file("old", "")).unwrap_err().to_string().contains("is damaged"));
    assert_eq!(snapshot(&host.root), before);
}

#[test]
fn a_link_that_is_replaced_comes_back_and_its_target_is_never_written() {
    let host = Host::new();
    let (link, old, new) = (host.root.join("link"), host.root.join("old"), host.root.join("new/link"));
    symlink("old", &link).unwrap();
    for content in ["first", "second"] {
        host.ledger.replace("step", &link, 0o755, content.as_bytes()).unwrap();
        host.ledger.link("step", &new, &link).unwrap();
    }
    assert_eq!([&new, &old].map(|path| fs::read_to_string(path).unwrap()), ["second", "the operator's\n"]);
    host.undo();
    assert_eq!(fs::read_link(&link).unwrap(), Path::new("old"));
    assert_eq!(disk::list(&host.root).unwrap(), [link, old]);
}

#[test]
fn a_missing_directory_is_stored_as_v0_6_0_stored_it() {
    assert_eq!(serde_json::json!(OriginalFile::NoDirectory), "noFolder");
}
