//! The counters, served to Prometheus.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use anyhow::Context;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, text};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;
use rdma_cep::Counters;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;

const MAX_CLIENTS: usize = 64;
const MAX_REQUEST: u64 = 8192;
const PATIENCE: Duration = Duration::from_secs(5);

/// Reads the counters as they are now.
struct Source<F>(F);

impl<F> fmt::Debug for Source<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Source")
    }
}

/// `tx.req` becomes `rdma_cep_tx_total{kind="req"}`, and `malformed` `rdma_cep_malformed_total`.
impl<F: Fn() -> Counters + Send + Sync + 'static> Collector for Source<F> {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let counters: Vec<_> =
            self.0().iter().map(|(counter, value)| (counter.to_string(), value)).collect();
        let family = |name: &str| name.split('.').next().unwrap_or_default().to_owned();
        for members in counters.chunk_by(|a, b| family(&a.0) == family(&b.0)) {
            let name = family(&members[0].0);
            let (metric, help) =
                (format!("rdma_cep_{name}"), format!("The {name} counter of the CM."));
            let mut encoder =
                encoder.encode_descriptor(&metric, &help, None, MetricType::Counter)?;
            for (name, value) in members {
                match name.split_once('.') {
                    Some((_, kind)) => encoder
                        .encode_family(&[("kind", kind)])?
                        .encode_counter::<&[(&str, &str)], _, u64>(value, None)?,
                    None => encoder.encode_counter::<&[(&str, &str)], _, u64>(value, None)?,
                }
            }
        }
        Ok(())
    }
}

/// Serves in the background, and gives the address with its port filled in.
pub(crate) fn serve(
    address: SocketAddr,
    counters: impl Fn() -> Counters + Send + Sync + 'static,
) -> anyhow::Result<SocketAddr> {
    let listener = std::net::TcpListener::bind(address)
        .with_context(|| format!("cannot serve metrics on {address}"))?;
    listener.set_nonblocking(true)?;
    let listener = TcpListener::from_std(listener)?;
    let bound = listener.local_addr()?;
    let mut registry = Registry::default();
    registry.register_collector(Box::new(Source(counters)));
    let registry = Arc::new(registry);
    tokio::spawn(async move {
        let mut clients = VecDeque::new();
        loop {
            let Ok((stream, _)) = listener.accept().await else {
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            let registry = Arc::clone(&registry);
            let answer =
                async move { tokio::time::timeout(PATIENCE, respond(stream, &registry)).await };
            clients.push_back(tokio::spawn(answer));
            // The oldest gives way, so that idle clients cannot keep a new one out.
            if clients.len() > MAX_CLIENTS {
                clients.pop_front().inspect(JoinHandle::abort);
            }
            tokio::task::yield_now().await;
        }
    });
    Ok(bound)
}

async fn respond(mut stream: TcpStream, registry: &Registry) -> io::Result<()> {
    let mut lines = BufReader::new((&mut stream).take(MAX_REQUEST)).lines();
    let request = lines.next_line().await?.unwrap_or_default();
    while lines.next_line().await?.is_some_and(|header| !header.is_empty()) {}
    let mut body = String::new();
    let (status, kind) = if request.split([' ', '?']).take(2).eq(["GET", "/metrics"]) {
        text::encode(&mut body, registry).map_err(io::Error::other)?;
        ("200 OK", "application/openmetrics-text; version=1.0.0; charset=utf-8")
    } else {
        body.push_str("The counters are at /metrics.\n");
        ("404 Not Found", "text/plain")
    };
    let head = format!(
        "HTTP/1.1 {status}\r\nContent-Type: {kind}\r\nContent-Length: {}\r\nConnection: close",
        body.len()
    );
    stream.write_all(format!("{head}\r\n\r\n{body}").as_bytes()).await
}
