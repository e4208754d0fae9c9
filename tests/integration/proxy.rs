//! A way to the API server that can be slow, lose a reply after the server has had the request, or fall silent.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use byoh_lab::{Controller, GATEWAY, scratch};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Notify, oneshot};
use tokio::task::JoinSet;

#[derive(Default)]
struct Faults {
    /// Whom to tell that the next reply was dropped.
    dropped_reply: Mutex<Option<oneshot::Sender<()>>>,
    /// In each direction.
    delay: Mutex<Duration>,
    silence: Notify,
}

pub struct Proxy {
    address: SocketAddr,
    faults: Arc<Faults>,
    _server: JoinSet<()>,
}

impl Proxy {
    pub async fn start(server: SocketAddr) -> Result<Self> {
        let (listener, faults) = (TcpListener::bind((GATEWAY, 0)).await?, Arc::<Faults>::default());
        let (address, shared) = (listener.local_addr()?, faults.clone());
        let serve = async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                while connections.try_join_next().is_some() {}
                connections.spawn(relay(client, server, shared.clone()));
            }
        };
        Ok(Self { address, faults, _server: JoinSet::from_iter([serve]) })
    }

    /// Returns once a connection has been cut in place of its reply.
    pub async fn drop_a_reply(&self) {
        let (done, dropped) = oneshot::channel();
        *self.faults.dropped_reply.lock() = Some(done);
        let _ = dropped.await;
    }

    pub fn set_round_trip(&self, time: Duration) {
        *self.faults.delay.lock() = time / 2;
    }

    /// The connection that has been idle longest stays open and carries nothing more, as when a firewall forgets it.
    pub fn silence_a_connection(&self) {
        self.faults.silence.notify_one();
    }

    /// New connections work.
    pub fn silence_all_connections(&self) {
        self.faults.silence.notify_waiters();
    }

    /// The same kubeconfig, through this proxy.
    pub fn reroute(&self, kubeconfig: &str) -> Result<String> {
        let mut kubeconfig: Value = serde_saphyr::from_str(kubeconfig)?;
        let cluster = &mut kubeconfig["clusters"][0]["cluster"];
        (cluster["server"], cluster["tls-server-name"]) =
            (format!("https://{}", self.address).into(), "kubernetes".into());
        Ok(kubeconfig.to_string())
    }

    pub fn kubeconfig_for(&self, manager: &Controller) -> Result<PathBuf> {
        let file = scratch("proxy")?.join("kubeconfig");
        std::fs::write(
            &file,
            self.reroute(&std::fs::read_to_string(manager.cert_dir().with_file_name("kubeconfig"))?)?,
        )?;
        Ok(file)
    }
}

async fn relay(mut client: TcpStream, server: SocketAddr, faults: Arc<Faults>) -> std::io::Result<()> {
    let mut server = TcpStream::connect(server).await?;
    client.set_nodelay(true).and(server.set_nodelay(true))?;
    let (mut up, mut down) = (vec![0; 1 << 18], vec![0; 1 << 18]);
    let pass_on = async |to: &mut TcpStream, bytes: &[u8]| {
        let delay = *faults.delay.lock();
        tokio::time::sleep(delay).await;
        to.write_all(bytes).await
    };
    // The first answer is the TLS handshake's.
    let (mut answers, mut is_asked) = (0, false);
    loop {
        tokio::select! {
            () = faults.silence.notified() => return tokio::io::copy(&mut client, &mut tokio::io::sink()).await.map(drop),
            read = client.read(&mut up) => match read? {
                0 => return Ok(()),
                count => (_, is_asked) = (pass_on(&mut server, &up[..count]).await?, true),
            },
            read = server.read(&mut down) => {
                let (count, is_reply) = (read?, std::mem::take(&mut is_asked));
                answers += usize::from(is_reply);
                if is_reply && answers > 2 && let Some(done) = faults.dropped_reply.lock().take() {
                    return done.send(()).or(Ok(()));
                }
                if count == 0 {
                    return Ok(());
                }
                pass_on(&mut client, &down[..count]).await?;
            }
        }
    }
}
