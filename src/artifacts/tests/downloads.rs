use std::{
    fs,
    os::unix::fs::{PermissionsExt, symlink},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
};

use super::{
    Component::{CniPlugins, Containerd, Crictl, Kubeadm, Kubectl, Kubelet},
    server::{Request, Server, answer},
    *,
};

const KUBEADM: &str = "/dl.k8s.io/release/v1.34.3/bin/linux/amd64/kubeadm";

fn long_file() -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(5);
    std::iter::repeat_with(|| random.u8(..)).take(5000).collect()
}

fn offsets(server: &Server) -> Vec<usize> {
    server.requests().iter().filter(|request| request.target == KUBEADM).map(Request::offset).collect()
}

/// Cuts the connection after 1000 bytes of the body.
fn cut(mut response: Vec<u8>) -> Vec<u8> {
    response.truncate(response.windows(4).position(|end| end == b"\r\n\r\n").unwrap() + 4 + 1000);
    response
}

#[tokio::test]
async fn everything_is_fetched_once_and_a_damaged_copy_again() {
    let (server, host) = (Server::of(Files::complete()).await, Host::new());
    let plan = plan_from(&server.url);
    let binaries = host.fetch(&plan, &Component::ALL).await.unwrap();
    let expected = listing(&binaries);
    assert_eq!(
        expected.join(" "),
        "kubeadm=kubeadm kubelet=kubelet kubectl=kubectl crictl=crictl containerd=bin/containerd \
         containerd-shim-runc-v2=bin/containerd-shim-runc-v2 ctr=bin/ctr runc=runc bridge=./bridge loopback=./loopback"
    );
    assert_eq!((server.requests().len(), host.cached().len()), (14, 7));

    assert_eq!(host.fetch(&plan, &Component::ALL).await.unwrap(), binaries);
    assert_eq!(server.requests().len(), 0);

    fs::write(&binaries[0].path, "altered").unwrap();
    assert_eq!(listing(&host.fetch(&plan, &Component::ALL).await.unwrap()), expected);
    assert_eq!(server.requests().len(), 2);
}

#[tokio::test]
async fn downloads_run_side_by_side() {
    // This server answers nobody, so each connection is a request that did not wait for another.
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (plan, host) = (plan_from(&format!("http://{}", listener.local_addr().unwrap())), Host::new());
    let all_connect = async {
        let mut held = Vec::new();
        while held.len() < Component::ALL.len() {
            held.push(listener.accept().await.unwrap());
        }
    };
    tokio::select! {
        () = all_connect => {}
        ended = host.fetch(&plan, &Component::ALL) => panic!("{ended:?}"),
    }
}

#[tokio::test]
async fn a_directory_is_a_mirror_too() {
    let (mirror, host) = (TempDir::new().unwrap(), Host::new());
    for (path, content) in Files::default().with(Kubeadm, b"local").0 {
        let path = mirror.path().join(&path[1..]);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }
    let plan = plan_from(mirror.path().to_str().unwrap());
    assert_eq!(host.content(&plan, Kubeadm).await, b"local");
    host.fails(&plan, Kubelet, &["amd64/kubelet.sha256", "no such file", "version exists"]).await;
}

#[tokio::test]
async fn a_missing_version_fails_at_once_with_its_url() {
    let server = Server::of(Files::default()).await;
    let url = format!("{}{KUBEADM}", server.url);
    Host::new().fails(&plan_from(&server.url), Kubeadm, &[&url, "404", "version exists"]).await;
    assert_eq!(server.requests().len(), 1);
}

#[tokio::test]
async fn a_wrong_digest_leaves_nothing_and_a_pin_overrules_the_server() {
    let mut files = Files::default().with(Kubeadm, b"published");
    files.0.insert(KUBEADM.into(), b"served".into());
    let (server, host) = (Server::of(files).await, Host::new());
    let mut plan = plan_from(&server.url);
    host.fails(&plan, Kubeadm, &[KUBEADM, "wrong digest", &sha256_hex(b"published"), &sha256_hex(b"served")]).await;
    assert_eq!(host.cached(), [""; 0]);

    plan.releases.get_mut(&Kubeadm).unwrap().sha256 = Some(sha256_hex(b"served"));
    assert_eq!(host.content(&plan, Kubeadm).await, b"served");
    // What is cached does not pass for another pin.
    plan.releases.get_mut(&Kubeadm).unwrap().sha256 = Some(sha256_hex(b"other"));
    host.fails(&plan, Kubeadm, &["wrong digest"]).await;
}

#[tokio::test]
async fn a_cut_transfer_resumes_for_as_long_as_it_gets_further() {
    let files = Files::default().with(Kubeadm, &long_file());
    let server = Server::start(false, move |request| cut(files.answer(request))).await;
    assert_eq!(Host::new().content(&plan_from(&server.url), Kubeadm).await, long_file());
    assert_eq!(offsets(&server), [0, 1000, 2000, 3000, 4000]);
}

#[tokio::test]
async fn the_next_fetch_resumes_and_starts_over_if_what_it_finds_is_damaged() {
    for (left, expected) in
        [(&long_file()[..1000], vec![1000]), (&[0; 1000], vec![1000, 0]), (&[0; 6000], vec![6000, 0])]
    {
        let (files, is_mended) = (Files::default().with(Kubeadm, &long_file()), Arc::new(AtomicBool::new(false)));
        let works = is_mended.clone();
        // It knows no ranges until it is mended, so no try gets further.
        let server = Server::start(false, move |request| match works.load(Relaxed) {
            true => files.answer(request),
            false => cut(answer(200, &[], &files.0[&request.target])),
        });
        let (server, host) = (server.await, Host::new());
        let plan = plan_from(&server.url);
        host.fails(&plan, Kubeadm, &[KUBEADM, "broke off"]).await;
        assert_eq!(offsets(&server), [0, 1000, 1000]);

        fs::write(host.directory.path().join("releases").join(&host.cached()[0]), left).unwrap();
        is_mended.store(true, Relaxed);
        assert_eq!(host.content(&plan, Kubeadm).await, long_file());
        assert_eq!(offsets(&server), expected);
    }
}

#[tokio::test]
async fn a_busy_server_is_asked_again() {
    let (files, count) = (Files::complete(), AtomicUsize::new(0));
    let server = Server::start(false, move |request| match count.fetch_add(1, Relaxed) {
        0 => answer(503, &[], b""),
        2 => answer(429, &[], b""),
        _ => files.answer(request),
    });
    assert_eq!(Host::new().content(&plan_from(&server.await.url), Kubeadm).await, b"kubeadm");
}

#[tokio::test]
async fn answers_that_make_no_sense_are_named() {
    let huge = b"HTTP/1.1 200 X\r\nContent-Length: 9999999999999\r\n\r\n".to_vec();
    for (suffix, response, complaint) in [
        (".sha256", answer(200, &[], b"<html>Sign in</html>"), "no SHA-256 digest"),
        (".sha256", answer(200, &[], &vec![0; 5 << 20]), "larger than"),
        ("kubeadm", huge, "larger than"),
        ("kubeadm", answer(302, &["Location: kubeadm".into()], b""), "in a circle"),
    ] {
        let files = Files::complete();
        let server = Server::start(false, move |request| match request.target.ends_with(suffix) {
            true => response.clone(),
            false => files.answer(request),
        });
        Host::new().fails(&plan_from(&server.await.url), Kubeadm, &[KUBEADM, complaint]).await;
    }
}

#[tokio::test]
async fn a_mirrors_login_does_not_follow_a_redirect() {
    let storage = Server::of(Files::complete()).await;
    let elsewhere = storage.url.clone();
    let mirror = Server::start(false, move |request| match request.header("authorization") {
        "Basic bWU6aHVudGVyMg==" => answer(302, &[format!("Location: {elsewhere}{}", request.target)], b""),
        _ => answer(401, &[], b""),
    });
    let (mut plan, host) = (plan_from(&mirror.await.url), Host::new());
    host.fails(&plan, Kubeadm, &["401", "secretRef"]).await;
    plan.access.login = Some(Login { username: "me".into(), password: "hunter2".into() });
    assert_eq!(host.content(&plan, Kubeadm).await, b"kubeadm");
    assert_eq!(storage.requests().iter().map(|request| request.header("authorization")).collect::<Vec<_>>(), ["", ""]);
}

#[tokio::test]
async fn https_goes_through_a_proxy_unless_no_proxy_names_the_server() {
    let files = Files::complete();
    let server = Server::start(true, move |request| files.answer(request)).await;
    let proxy = Server::start(false, |request| match request.header("proxy-authorization") {
        "Basic bWU6aHVudGVyMg==" => b"HTTP/1.1 200 OK\r\n\r\n".into(),
        _ => answer(407, &[], b""),
    });
    let (proxy, mut plan, mut host) = (proxy.await, plan_from(&server.named()), Host::new());

    host.proxy = proxy.url.replace("//", "//me:mistyped@");
    let message = host.fails(&plan, Kubeadm, &[KUBEADM, &proxy.url, "authorization required", "NO_PROXY"]).await;
    assert!(!message.contains("mistyped"), "{message}");
    host.proxy = proxy.url.replace("//", "//me:hunter2@");
    host.fails(&plan, Kubeadm, &["UnknownIssuer", "ca.crt"]).await;
    plan.access.ca = server.ca.clone();
    proxy.requests();
    assert_eq!(host.content(&plan, Kubeadm).await, b"kubeadm");
    assert_eq!(proxy.requests().len(), 2);
    assert!(server.requests().iter().all(|request| request.header("proxy-authorization").is_empty()));

    host.no_proxy = "192.0.2.0/24, example.org,";
    assert_eq!(host.content(&plan, Kubelet).await, b"kubelet");
    assert_eq!(proxy.requests().len(), 0);
}

#[tokio::test]
async fn plain_http_is_asked_of_the_proxy() {
    let empty = Server::of(Files::default()).await;
    let files = Files::complete().0.into_iter().map(|(path, file)| (format!("{}{path}", empty.named()), file));
    let host = Host { proxy: Server::of(Files(files.collect())).await.url, ..Host::new() };
    assert_eq!(host.content(&plan_from(&empty.named()), Kubeadm).await, b"kubeadm");
}

#[tokio::test]
async fn an_archive_writes_nothing_outside_its_target() {
    let (host, outside) = (Host::new(), TempDir::new().unwrap());
    let victim = format!("{}/victim", outside.path().display());
    let mut tar = tar::Builder::new(Vec::new());
    append(&mut tar, "./out", tar::EntryType::Symlink, outside.path().to_str().unwrap(), b"");
    append(&mut tar, "./loopback", tar::EntryType::Symlink, &victim, b"");
    append(&mut tar, "./hard", tar::EntryType::Link, &victim, b"");
    for name in ["./out/victim", &victim, "../../../victim", "../victim", "..", "./loopback"] {
        append(&mut tar, name, tar::EntryType::Regular, "", b"x");
    }
    let server = Server::of(Files::default().with(CniPlugins, &gzip(&tar.into_inner().unwrap()))).await;
    let binaries = host.fetch(&plan_from(&server.url), &[CniPlugins]).await.unwrap();
    assert_eq!(listing(&binaries), ["loopback=x"]);
    assert_eq!(fs::symlink_metadata(&binaries[0].path).unwrap().permissions().mode() & 0o177_022, 0o100_000);
    let count = |directory: &Path| fs::read_dir(directory).unwrap().count();
    let around: Vec<_> = binaries[0].path.ancestors().skip(1).take(4).map(count).collect();
    assert_eq!((around, count(outside.path())), (vec![1, 2, 1, 1], 0));
}

#[tokio::test]
async fn an_archive_without_its_programs_is_refused() {
    let names: Vec<_> = (0..300).map(|number| format!("plugin{number}")).collect();
    let files = Files::default()
        .with(Containerd, &gzip(&binaries(&["bin/containerd"])))
        .with(Crictl, &gzip(&tar_of(&[("crictl", &long_file())])[..2000]))
        .with(CniPlugins, &gzip(&binaries(&names.iter().map(String::as_str).collect::<Vec<_>>())));
    let (plan, host) = (plan_from(&Server::of(files).await.url), Host::new());
    host.fails(&plan, Containerd, &["cannot unpack", "no binary containerd-shim-runc-v2"]).await;
    host.fails(&plan, Crictl, &["cut short"]).await;
    host.fails(&plan, CniPlugins, &["far more"]).await;
    assert_eq!(host.cached(), [""; 0]);
}

#[tokio::test]
async fn the_cache_drops_what_was_used_longest_ago_and_never_what_is_wanted() {
    let files = [Kubeadm, Kubelet, Kubectl].into_iter().fold(Files::default(), |all, one| all.with(one, &long_file()));
    let (plan, mut host) = (plan_from(&Server::of(files).await.url), Host { bound: 11_000, ..Host::new() });
    let kept = |host: &Host| host.cached().iter().map(|name| name[..7].to_owned()).collect::<Vec<_>>();
    fs::write(host.directory.path().join("not-ours"), long_file()).unwrap();
    for (day, component) in [(1, Kubeadm), (2, Kubelet)] {
        let binary = host.fetch(&plan, &[component]).await.unwrap().remove(0);
        let then = std::time::UNIX_EPOCH + std::time::Duration::from_secs(day * 86_400);
        fs::File::open(binary.path.ancestors().nth(2).unwrap()).unwrap().set_modified(then).unwrap();
    }
    assert_eq!(prepared_versions(host.directory.path()), [plan.kubernetes_version.as_str()]);
    host.content(&plan, Kubeadm).await;
    host.content(&plan, Kubectl).await;
    assert_eq!(kept(&host), ["kubeadm", "kubectl"]);
    assert_eq!(prepared_versions(host.directory.path()), [""; 0], "the kubelet is gone");
    host.bound = 1;
    assert_eq!(host.content(&plan, Kubelet).await, long_file());
    assert_eq!(kept(&host), ["kubelet"]);
    assert!(host.directory.path().join("not-ours").exists());
}

#[tokio::test]
async fn a_link_in_the_caches_place_is_refused() {
    let (host, other) = (Host::new(), TempDir::new().unwrap());
    symlink(other.path(), host.directory.path().join("releases")).unwrap();
    host.fails(&plan_from(other.path().to_str().unwrap()), Kubeadm, &["releases", "it is a link"]).await;
}
