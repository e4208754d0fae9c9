//! Getting a file from a URL or an absolute path: streamed, bounded, retried, resumed and verified.

use std::{
    io::{self, ErrorKind, Read, Write},
    path::Path,
    time::Duration,
};

use http::{HeaderMap, StatusCode, header};
use hyper::body::Bytes;
use reqwest::Response;
use ring::digest::{Context, SHA256};
use tokio::{
    fs::{self, File},
    io::{AsyncReadExt, AsyncWriteExt},
};

use super::{
    blocking,
    error::{Error, Fault, writing},
    http::{Client, interrupted},
};
use crate::client::Backoff;

pub const MAX_FILE: u64 = 2 << 30;
const MAX_TEXT: u64 = 4 << 20;
const PART: usize = 256 << 10;
/// Few, so that a failure is reported within seconds. The agent tries the whole installation again later.
const TRIES: u32 = 3;
const DELAYS: Backoff = Backoff::new(Duration::from_millis(400), Duration::from_secs(2));

/// Is told how many bytes there are, and how many there will be if that is known.
pub type OnProgress<'a> = &'a (dyn Fn(u64, Option<u64>) + Sync);

enum Body {
    Local(File),
    Remote(Response),
}

struct Opened {
    body: Body,
    /// The offset of the body's first byte: the one that was asked for, or 0.
    start: u64,
    size: Option<u64>,
}

impl Body {
    async fn next(&mut self) -> Result<Option<Bytes>, Fault> {
        match self {
            Self::Remote(response) => response.chunk().await.map_err(|error| interrupted(&error)),
            Self::Local(file) => {
                let mut part = Vec::with_capacity(PART);
                Ok((file.read_buf(&mut part).await? > 0).then(|| part.into()))
            }
        }
    }

    async fn text(mut self) -> Result<Vec<u8>, Fault> {
        let mut text = Vec::new();
        while let Some(part) = self.next().await? {
            text.extend_from_slice(&part);
            if text.len() as u64 > MAX_TEXT {
                return Err(Fault::TooLarge(MAX_TEXT));
            }
        }
        Ok(text)
    }
}

async fn open(client: &Client, address: &str, offset: u64) -> Result<Opened, Fault> {
    if address.starts_with('/') {
        let missing = |error: io::Error| match error.kind() {
            ErrorKind::NotFound => Fault::NoSuchFile,
            _ => error.into(),
        };
        let file = File::open(address).await.map_err(missing)?;
        return Ok(Opened { start: 0, size: Some(file.metadata().await?.len()), body: Body::Local(file) });
    }
    let range = format!("bytes={offset}-").try_into().ok().filter(|_| offset > 0);
    let mut response = client.get(address, range.into_iter().map(|range| (header::RANGE, range)).collect()).await?;
    let range = response.headers().get(header::CONTENT_RANGE).map(|range| range.as_bytes()).unwrap_or_default();
    let resumes =
        response.status() == StatusCode::PARTIAL_CONTENT && range.starts_with(format!("bytes {offset}-").as_bytes());
    if !resumes && matches!(response.status(), StatusCode::PARTIAL_CONTENT | StatusCode::RANGE_NOT_SATISFIABLE) {
        response = client.get(address, HeaderMap::new()).await?;
    }
    if !resumes && response.status() != StatusCode::OK {
        return Err(Fault::Status(response.status()));
    }
    let start = if resumes { offset } else { 0 };
    let length = response.content_length();
    Ok(Opened { start, size: length.map(|length| length.saturating_add(start)), body: Body::Remote(response) })
}

pub async fn retried<T, F: Future<Output = Result<T, Fault>>>(attempt: impl Fn() -> F) -> Result<T, Fault> {
    for failures in 1..TRIES {
        match attempt().await {
            Err(fault) if fault.may_pass() => tokio::time::sleep(DELAYS.delay_after(failures)).await,
            outcome => return outcome,
        }
    }
    attempt().await
}

/// A small file, in memory.
pub async fn text(client: &Client, address: &str) -> Result<Vec<u8>, Error> {
    retried(|| async { open(client, address, 0).await?.body.text().await }).await.map_err(|fault| fault.at(address))
}

pub async fn text_of(response: Response) -> Result<Vec<u8>, Fault> {
    Body::Remote(response).text().await
}

/// Completes the file at `path`, of which an earlier call may have left the start. On success it has this digest.
pub async fn file(
    client: &Client,
    address: &str,
    digest: &str,
    path: &Path,
    progress: OnProgress<'_>,
) -> Result<(), Error> {
    let had_some = length(path).await > 0;
    if had_some && has_digest(path, digest).await {
        return Ok(());
    }
    let mut outcome = verified(client, address, digest, path, progress).await;
    // What was there may be the start of another file, or damaged by a power cut.
    if had_some && matches!(outcome, Err(Error { fault: Fault::WrongDigest { .. }, .. })) {
        outcome = verified(client, address, digest, path, progress).await;
    }
    outcome
}

async fn verified(
    client: &Client,
    address: &str,
    digest: &str,
    path: &Path,
    progress: OnProgress<'_>,
) -> Result<(), Error> {
    let (mut failures, mut furthest) = (0, length(path).await);
    let error = loop {
        let Err(error) = transfer(client, address, path, progress).await else {
            let found = digest_of(path).await.map_err(writing(path))?;
            if found == digest {
                return Ok(());
            }
            break Fault::WrongDigest { wanted: digest.into(), found }.at(address);
        };
        // A try that got further than any before is not held against the server.
        let reached = length(path).await;
        (failures, furthest) = if reached > furthest { (1, reached) } else { (failures + 1, furthest) };
        if failures == TRIES || !error.fault.may_pass() {
            break error;
        }
        tokio::time::sleep(DELAYS.delay_after(failures)).await;
    };
    if matches!(error.fault, Fault::WrongDigest { .. } | Fault::TooLarge(_)) {
        fs::remove_file(path).await.ok();
    }
    Err(error)
}

async fn transfer(client: &Client, address: &str, path: &Path, progress: OnProgress<'_>) -> Result<(), Error> {
    let opened = open(client, address, length(path).await).await;
    let Opened { mut body, start: mut done, size } = opened.map_err(|fault| fault.at(address))?;
    let mut file = File::options().create(true).append(true).open(path).await.map_err(writing(path))?;
    file.set_len(done).await.map_err(writing(path))?;
    let outcome = loop {
        if done.max(size.unwrap_or(0)) > MAX_FILE {
            break Err(Fault::TooLarge(MAX_FILE));
        }
        progress(done, size);
        match body.next().await {
            Ok(Some(part)) => {
                file.write_all(&part).await.map_err(writing(path))?;
                done += part.len() as u64;
            }
            end => break end.map(drop),
        }
    };
    file.flush().await.map_err(writing(path))?;
    outcome.map_err(|fault| fault.at(address))
}

async fn length(path: &Path) -> u64 {
    fs::metadata(path).await.map_or(0, |metadata| metadata.len())
}

pub async fn has_digest(path: &Path, digest: &str) -> bool {
    digest_of(path).await.is_ok_and(|found| found == digest)
}

async fn digest_of(path: &Path) -> io::Result<String> {
    let path = path.to_owned();
    blocking(move || copy_and_digest(&mut std::fs::File::open(path)?, &mut io::sink())).await
}

pub fn copy_and_digest(from: &mut dyn Read, to: &mut dyn Write) -> io::Result<String> {
    let (mut hash, mut buffer) = (Context::new(&SHA256), vec![0; PART]);
    loop {
        let count = from.read(&mut buffer)?;
        if count == 0 {
            return Ok(hash.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect());
        }
        hash.update(&buffer[..count]);
        to.write_all(&buffer[..count])?;
    }
}

/// A SHA-256 digest in the one spelling that is compared.
pub fn parse_digest(text: &str) -> Option<String> {
    let hex = text.strip_prefix("sha256:").unwrap_or(text);
    (hex.len() == 64 && hex.bytes().all(|digit| digit.is_ascii_hexdigit())).then(|| hex.to_ascii_lowercase())
}
