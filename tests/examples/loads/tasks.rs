//! Endpoints on one thread of tokio, with a task at each end of each connection.

use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use rdma_cep::transport::{Card, Ethernet, Mac, UdpOptions, Via};
use rdma_cep::{AcceptParams, Config, ConnectParams, Connection, Endpoint, Listener, Provider};
use tokio::runtime::{Builder, Runtime};
use tokio::task::JoinHandle;

use crate::ends::{BATCH, connect_a_batch, listener_address, qpn, udp};
use crate::orders::Load;

pub(crate) struct Tasks {
    runtime: Runtime,
    client: Endpoint,
    peer: SocketAddr,
    held: Vec<Connection>,
}

fn endpoint(provider: impl Into<Provider>) -> Endpoint {
    Endpoint::on_tokio(provider, Config::default()).unwrap()
}

fn card_ip(host: u8) -> IpAddr {
    [192, 0, 2, host].into()
}

/// The interfaces `card1` and `card2` must be the ends of one link.
fn ethernet(host: u8) -> Ethernet {
    let card = Card::new(card_ip(host), Mac([2, 0, 0, 0, 0, host]), None, None).unwrap();
    Ethernet::open(&format!("card{host}"), card).unwrap()
}

async fn accept_all(listener: Listener) {
    while let Ok(request) = listener.request().await {
        tokio::spawn(async move {
            let connection = request.accept(&AcceptParams::new(qpn())).await.unwrap();
            connection.disconnected().await.unwrap();
        });
    }
}

impl Tasks {
    pub(crate) fn open(via: &[&str]) -> Self {
        let runtime = Builder::new_current_thread().enable_all().build().unwrap();
        let context = runtime.enter();
        let mut peer = listener_address();
        let (server, client) = match via {
            ["udp"] => (Some(endpoint(udp(1))), endpoint(udp(2))),
            ["client"] => (None, endpoint(udp(2))),
            ["ethernet"] => {
                peer.set_ip(card_ip(1));
                (Some(endpoint(ethernet(1))), endpoint(ethernet(2)))
            }
            // A port has one owner, so one endpoint plays both sides.
            ["umad", ip] => {
                peer.set_ip(ip.parse().unwrap());
                let both = endpoint(Via::Umad.open(peer.ip(), &UdpOptions::new(), None).unwrap());
                (Some(both.clone()), both)
            }
            _ => panic!("there is no transport {via:?}"),
        };
        if let Some(server) = server {
            tokio::spawn(accept_all(server.listen(peer).unwrap()));
        }
        drop(context);
        Self { runtime, client, peer, held: Vec::new() }
    }

    fn spawn_clients(&self, window: usize, each: usize) -> Vec<JoinHandle<()>> {
        let peer = self.peer;
        let cycles = async move |client: Endpoint| {
            for _ in 0..each {
                let connecting = client.connect(peer, &ConnectParams::new(qpn()));
                connecting.await.unwrap().disconnect().await.unwrap();
            }
        };
        let spawn = |client| self.runtime.spawn(async move { cycles(client).await });
        vec![self.client.clone(); window].into_iter().map(spawn).collect()
    }

    pub(crate) fn run_for_ever(self, window: usize) {
        self.spawn_clients(window, usize::MAX);
        self.runtime.block_on(std::future::pending())
    }
}

impl Load for Tasks {
    fn cycles(&mut self, window: usize, each: usize) -> Duration {
        let start = Instant::now();
        let clients = self.spawn_clients(window, each);
        self.runtime.block_on(async {
            for client in clients {
                client.await.unwrap();
            }
        });
        start.elapsed()
    }

    fn hold(&mut self, count: usize) {
        self.runtime.block_on(async {
            for _ in 0..count / BATCH {
                for connecting in connect_a_batch(&self.client, self.peer) {
                    self.held.push(connecting.await.unwrap());
                }
            }
        });
    }
}
