//! Stands in for cluster DNS and kube-proxy, for controllers that call a Service themselves: an HTTPS proxy that
//! connects `NAME.NAMESPACE.svc` to one of that Service's endpoints.

use std::net::SocketAddr;

use anyhow::{Context, Result, bail};
use kube::Client;
use kube::api::ListParams;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, copy_bidirectional};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use crate::GATEWAY;
use crate::kubernetes::{api, text};

pub(super) struct ServiceProxy {
    address: SocketAddr,
    _server: JoinSet<()>,
}

impl ServiceProxy {
    pub async fn start(client: Client) -> Result<Self> {
        let listener = TcpListener::bind((GATEWAY, 0)).await?;
        let address = listener.local_addr()?;
        let serve = async move {
            while let Ok((caller, _)) = listener.accept().await {
                tokio::spawn(relay(client.clone(), caller));
            }
        };
        Ok(Self { address, _server: JoinSet::from_iter([serve]) })
    }

    pub fn variables(&self) -> [(String, String); 2] {
        [("HTTPS_PROXY".into(), format!("http://{}", self.address)), ("NO_PROXY".into(), "10.0.0.0/8".into())]
    }
}

async fn relay(client: Client, caller: TcpStream) -> Result<()> {
    let (mut caller, mut head) = (BufReader::new(caller), String::new());
    while caller.read_line(&mut head).await? > 2 {}
    let (name, rest) = head.strip_prefix("CONNECT ").and_then(|target| target.split_once('.')).context("no CONNECT")?;
    let slices = api(
        &client,
        "discovery.k8s.io/v1",
        "EndpointSlice",
        Some(rest.split_once(".svc:443").context("no Service")?.0),
    );
    for slice in slices.list(&ListParams::default().labels(&format!("kubernetes.io/service-name={name}"))).await? {
        let endpoint =
            format!("{}:{}", text(&slice.data["endpoints"][0]["addresses"][0]), slice.data["ports"][0]["port"]);
        if let Ok(mut server) = TcpStream::connect(endpoint).await {
            caller.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
            return Ok(copy_bidirectional(&mut caller, &mut server).await.map(drop)?);
        }
    }
    bail!("{name} has no endpoint")
}
