//! A proxy that speaks both HTTP CONNECT and SOCKS5. Whatever it is asked for, it connects to one server.

use std::{
    io,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use anyhow::Result;
use base64::{Engine, prelude::BASE64_STANDARD};
use byoh_lab::GATEWAY;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, copy_bidirectional},
    net::{TcpListener, TcpStream},
    task::JoinSet,
};

pub struct Tunnel {
    pub address: SocketAddr,
    connections: Arc<AtomicUsize>,
    _server: JoinSet<()>,
}

impl Tunnel {
    /// `login` is the `user:password` that it demands, unless that is empty.
    pub async fn start(server: SocketAddr, login: &'static str) -> Result<Self> {
        let (listener, connections) = (TcpListener::bind((GATEWAY, 0)).await?, Arc::<AtomicUsize>::default());
        let (address, count) = (listener.local_addr()?, connections.clone());
        let serve = async move {
            let mut tasks = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                count.fetch_add(1, Ordering::Relaxed);
                tasks.spawn(relay(BufReader::new(client), server, login));
            }
        };
        Ok(Self { address, connections, _server: JoinSet::from_iter([serve]) })
    }

    /// Whether anyone has connected since the last call.
    pub fn was_used(&self) -> bool {
        self.connections.swap(0, Ordering::Relaxed) > 0
    }
}

async fn relay(mut client: BufReader<TcpStream>, server: SocketAddr, login: &str) -> io::Result<()> {
    let is_admitted = match client.fill_buf().await?.first() {
        Some(5) => socks(&mut client, login).await?,
        _ => connect(&mut client, login).await?,
    };
    if is_admitted {
        copy_bidirectional(&mut client, &mut TcpStream::connect(server).await?).await?;
    }
    Ok(())
}

async fn connect(client: &mut BufReader<TcpStream>, login: &str) -> io::Result<bool> {
    let mut head = String::new();
    while client.read_line(&mut head).await? > 2 {}
    let is_admitted = head.starts_with("CONNECT ") && head.contains(&BASE64_STANDARD.encode(login));
    let status = if is_admitted { "200 OK" } else { "407 Proxy Authentication Required" };
    client.write_all(format!("HTTP/1.1 {status}\r\n\r\n").as_bytes()).await.map(|()| is_admitted)
}

async fn socks(client: &mut BufReader<TcpStream>, login: &str) -> io::Result<bool> {
    async fn counted(client: &mut BufReader<TcpStream>) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; client.read_u8().await?.into()];
        client.read_exact(&mut bytes).await.map(|_| bytes)
    }
    const BY_PASSWORD: u8 = 2;
    const NAME: u32 = 3;
    client.read_u8().await?;
    counted(client).await?;
    client.write_all(&[5, if login.is_empty() { 0 } else { BY_PASSWORD }]).await?;
    if !login.is_empty() {
        client.read_u8().await?;
        if [counted(client).await?, counted(client).await?].join(&b':') != login.as_bytes() {
            return Ok(false);
        }
        client.write_all(&[1, 0]).await?;
    }
    // The destination, as a name or an IPv4 address, and its port.
    match client.read_u32().await? & 0xff {
        NAME => drop(counted(client).await?),
        _ => drop(client.read_u32().await?),
    }
    client.read_u16().await?;
    client.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]).await.map(|()| true)
}
