//! The lab's one network: a bridge with no way out, and a namespace for each thing plugged into it.
//!
//! | Addresses | Belong to |
//! |---|---|
//! | 10.77.0.1 | the program itself: gateway and registry |
//! | 10.77.0.11 to .199 | real hosts and guests; the pods of 10.77.0.N are in 10.244.N.0/24 |
//! | 10.77.0.200 to .254 | control-plane endpoints |
//! | 10.77.1.1 and up | management clusters, their controllers and stand-in hosts |

use std::fs::{self, File};
use std::io::Write;
use std::net::{Ipv4Addr, SocketAddr};
use std::process::{Command, Stdio};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use nix::sched::{CloneFlags, setns, unshare};
use tokio::io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional};
use tokio::net::{TcpListener, TcpStream};

use crate::paths;

/// The program's own address, at which hosts can reach servers that a test runs.
pub const GATEWAY: Ipv4Addr = Ipv4Addr::new(10, 77, 0, 1);
pub(crate) const POD_CIDR: &str = "10.244.0.0/16";

/// The machine's network namespace.
static OUTSIDE: OnceLock<File> = OnceLock::new();

pub(crate) fn create() -> Result<()> {
    let outside = File::open("/proc/self/ns/net")?;
    OUTSIDE.get_or_init(|| outside);
    unshare(CloneFlags::CLONE_NEWNET).context("making a network namespace")?;
    ip(
        &[],
        &format!(
            "link set lo up
             link add br0 address {} type bridge
             address add {GATEWAY}/16 dev br0
             link set br0 up",
            mac(GATEWAY)
        ),
    )?;
    // Pods on different hosts talk through the gateway, so that no host needs a route.
    for (setting, value) in [("ip_forward", "1"), ("conf/all/send_redirects", "0"), ("conf/br0/send_redirects", "0")] {
        fs::write(format!("/proc/sys/net/ipv4/{setting}"), value)?;
    }
    Ok(())
}

fn take(taken: &AtomicU32, first: Ipv4Addr, last: Ipv4Addr) -> Result<Ipv4Addr> {
    let address = Ipv4Addr::from_bits(first.to_bits() + taken.fetch_add(1, Ordering::Relaxed));
    ensure!(address <= last, "the lab has used up the addresses {first} to {last}");
    Ok(address)
}

pub(crate) fn new_address() -> Result<Ipv4Addr> {
    static TAKEN: AtomicU32 = AtomicU32::new(0);
    take(&TAKEN, Ipv4Addr::new(10, 77, 1, 1), Ipv4Addr::new(10, 77, 255, 254))
}

/// An address for a host with pods, whose range is routed to it.
pub(crate) fn new_node_address() -> Result<Ipv4Addr> {
    static TAKEN: AtomicU32 = AtomicU32::new(0);
    let address = take(&TAKEN, Ipv4Addr::new(10, 77, 0, 11), Ipv4Addr::new(10, 77, 0, 199))?;
    ip(&[], &format!("route add 10.244.{}.0/24 via {address}", address.octets()[3]))?;
    Ok(address)
}

/// A free address for a cluster's control plane.
pub fn new_endpoint() -> Result<Ipv4Addr> {
    static TAKEN: AtomicU32 = AtomicU32::new(0);
    take(&TAKEN, Ipv4Addr::new(10, 77, 0, 200), Ipv4Addr::new(10, 77, 0, 254))
}

/// Follows from the address, so that the neighbours' caches stay right across a reboot.
pub(crate) fn mac(address: Ipv4Addr) -> String {
    let [a, b, c, d] = address.octets();
    format!("02:00:{a:02x}:{b:02x}:{c:02x}:{d:02x}")
}

fn ip(options: &[&str], commands: &str) -> Result<()> {
    let mut ip =
        Command::new("ip").args(options).args(["-batch", "-"]).stdin(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    writeln!(ip.stdin.take().context("no standard input")?, "{commands}")?;
    let output = ip.wait_with_output()?;
    ensure!(output.status.success(), "ip failed at `{commands}`: {}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}

/// A network namespace whose `eth0` is plugged into the bridge.
pub(crate) struct Port {
    name: String,
    pub(crate) address: Ipv4Addr,
}

impl Port {
    pub(crate) fn plug(address: Ipv4Addr) -> Result<Self> {
        let name = paths::unique("port");
        ip(
            &[],
            &format!(
                "netns add {name}
                 link add {name} type veth peer name eth0 address {} netns {name}
                 link set {name} master br0 up",
                mac(address)
            ),
        )?;
        ip(
            &["-netns", &name],
            &format!(
                "link set lo up
                 address add {address}/16 dev eth0
                 link set eth0 up
                 route add default via {GATEWAY}"
            ),
        )?;
        Ok(Self { name, address })
    }

    /// A command that becomes the program named by its further arguments, in this namespace.
    pub(crate) fn command(&self) -> Command {
        let mut command = crate::process::command("nsenter");
        command.arg(format!("--net=/run/netns/{}", self.name));
        command
    }

    pub(crate) fn set_connected(&self, connected: bool) -> Result<()> {
        ip(&[], &format!("link set {} {}", self.name, if connected { "master br0" } else { "nomaster" }))
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        // The kernel frees a namespace late, and until then its link would answer for the address.
        if let Err(error) = ip(&[], &format!("link delete {0}\nnetns delete {0}", self.name)) {
            eprintln!("warning: {error:#}");
        }
    }
}

/// A port of the bridge for a qemu guest.
pub(crate) struct Tap {
    pub(crate) name: String,
}

impl Tap {
    pub(crate) fn plug() -> Result<Self> {
        let name = paths::unique("tap");
        ip(&[], &format!("tuntap add {name} mode tap\nlink set {name} master br0 up"))?;
        Ok(Self { name })
    }
}

impl Drop for Tap {
    fn drop(&mut self) {
        if let Err(error) = ip(&[], &format!("link delete {}", self.name)) {
            eprintln!("warning: {error:#}");
        }
    }
}

/// Makes `target` reachable from outside the lab, at the returned address on the machine's loopback.
pub fn publish(target: SocketAddr) -> Result<SocketAddr> {
    let outside = OUTSIDE.get().context("call byoh_lab::enter() first")?;
    // A socket stays in the namespace of the thread that made it.
    let bind = std::thread::spawn(move || -> Result<_> {
        setns(outside, CloneFlags::CLONE_NEWNET)?;
        Ok(std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?)
    });
    let listener = bind.join().map_err(|_| anyhow!("listening outside the lab panicked"))??;
    listener.set_nonblocking(true)?;
    let listener = TcpListener::from_std(listener)?;
    let address = listener.local_addr()?;
    tokio::spawn(async move {
        while let Ok((mut client, _)) = listener.accept().await {
            tokio::spawn(async move { copy_bidirectional(&mut client, &mut TcpStream::connect(target).await?).await });
        }
    });
    Ok(address)
}

/// The body of a plain HTTP answer. Any status but 200 is an error.
pub async fn http_get(server: SocketAddr, path: &str) -> Result<String> {
    let exchange = async {
        let mut stream = TcpStream::connect(server).await?;
        stream.write_all(format!("GET {path} HTTP/1.0\r\nHost: {server}\r\n\r\n").as_bytes()).await?;
        let mut answer = String::new();
        stream.read_to_string(&mut answer).await?;
        let (head, body) = answer.split_once("\r\n\r\n").context("the answer is not HTTP")?;
        ensure!(head.split(' ').nth(1) == Some("200"), "{answer}");
        Ok(body.to_owned())
    };
    let answer = tokio::time::timeout(Duration::from_secs(10), exchange).await.unwrap_or_else(|late| Err(late.into()));
    answer.with_context(|| format!("GET http://{server}{path}"))
}
