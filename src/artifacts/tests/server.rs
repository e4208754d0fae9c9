//! A web server whose every byte a test chooses. It also tunnels, as a proxy does.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::{ServerConfig, crypto::CryptoProvider, pki_types::PrivateKeyDer};
use tokio::{
    io::{AsyncBufReadExt, AsyncRead, AsyncWrite, AsyncWriteExt, BufReader, copy_bidirectional},
    net::{TcpListener, TcpStream},
};
use tokio_rustls::TlsAcceptor;

use super::Files;

pub const NAME: &str = "mirror.example.org";

#[derive(Clone, Debug)]
pub struct Request {
    pub target: String,
    headers: HashMap<String, String>,
}

impl Request {
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", String::as_str)
    }

    pub fn offset(&self) -> usize {
        self.header("range").trim_start_matches("bytes=").trim_end_matches('-').parse().unwrap_or(0)
    }
}

pub fn answer(status: u16, headers: &[String], body: &[u8]) -> Vec<u8> {
    let headers: String = headers.iter().map(|header| format!("{header}\r\n")).collect();
    [format!("HTTP/1.1 {status} X\r\n{headers}Content-Length: {}\r\n\r\n", body.len()).as_bytes(), body].concat()
}

impl Files {
    pub fn answer(&self, request: &Request) -> Vec<u8> {
        match (self.0.get(&request.target), request.offset()) {
            (None, _) => answer(404, &[], b""),
            (Some(file), 0) => answer(200, &[], file),
            (Some(file), start) if start >= file.len() => answer(416, &[], b""),
            (Some(file), start) => {
                let range = format!("Content-Range: bytes {start}-{}/{}", file.len() - 1, file.len());
                answer(206, &[range], &file[start..])
            }
        }
    }
}

pub struct Server {
    pub url: String,
    /// The CA that signed its certificate, if it speaks TLS.
    pub ca: Option<String>,
    requests: Arc<Mutex<Vec<Request>>>,
}

impl Server {
    pub async fn of(files: Files) -> Self {
        Self::start(false, move |request| files.answer(request)).await
    }

    pub async fn start(tls: bool, respond: impl Fn(&Request) -> Vec<u8> + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("{}://{}", if tls { "https" } else { "http" }, listener.local_addr().unwrap());
        let (ca, acceptor) = tls.then(identity).unzip();
        let requests = Arc::<Mutex<Vec<Request>>>::default();
        let log = requests.clone();
        let respond = Arc::new(move |request: Request| {
            log.lock().push(request.clone());
            respond(&request)
        });
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let (acceptor, respond) = (acceptor.clone(), respond.clone());
                tokio::spawn(async move {
                    match acceptor {
                        Some(acceptor) => serve(acceptor.accept(stream).await?, &*respond).await,
                        None => serve(stream, &*respond).await,
                    }
                });
            }
        });
        Self { url, ca, requests }
    }

    /// Its URL under a name, since no proxy is used for a loopback address.
    pub fn named(&self) -> String {
        self.url.replace("127.0.0.1", NAME)
    }

    /// Those since the last call.
    pub fn requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.requests.lock())
    }
}

async fn serve(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    respond: impl Fn(Request) -> Vec<u8>,
) -> std::io::Result<()> {
    let (mut stream, mut head) = (BufReader::new(stream), String::new());
    while stream.read_line(&mut head).await? > 2 {}
    let target = head.split(' ').nth(1).unwrap_or_default().to_owned();
    let headers = head.lines().filter_map(|line| line.split_once(": "));
    let headers = headers.map(|(name, value)| (name.to_lowercase(), value.into())).collect();
    let response = respond(Request { target: target.clone(), headers });
    stream.write_all(&response).await?;
    if head.starts_with(&format!("CONNECT {NAME}:")) && response.starts_with(b"HTTP/1.1 200") {
        copy_bidirectional(&mut stream, &mut TcpStream::connect(target.replace(NAME, "127.0.0.1")).await?).await?;
    }
    stream.shutdown().await
}

pub fn identity() -> (String, TlsAcceptor) {
    crate::client::install_crypto();
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority.distinguished_name.push(DnType::CommonName, "Private CA");
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
    let key = KeyPair::generate().unwrap();
    let certificate =
        CertificateParams::new(["127.0.0.1", NAME].map(String::from)).unwrap().signed_by(&key, &authority).unwrap();
    let key = PrivateKeyDer::Pkcs8(key.serialize_der().into());
    let config = ServerConfig::builder_with_provider(CryptoProvider::get_default().unwrap().clone());
    let config = config
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(vec![certificate.into()], key)
        .unwrap();
    (authority.pem(), Arc::new(config).into())
}
