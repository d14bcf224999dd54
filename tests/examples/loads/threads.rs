//! Blocking endpoints, with a thread at each end of each connection that is under way.

use std::net::SocketAddr;
use std::sync::{Arc, Barrier};
use std::thread;
use std::time::{Duration, Instant};

use rdma_cep::{AcceptParams, ConnectParams, Connection, Endpoint, Listener};

use crate::ends::{listener_address, open_idle, qpn, udp};
use crate::orders::Load;

pub(crate) struct Threads {
    server: Endpoint,
    client: Endpoint,
    listener: Arc<Listener>,
    acceptors: usize,
    held: Vec<Connection>,
}

impl Threads {
    pub(crate) fn open(acceptors: usize) -> Self {
        let [server, client] = [1, 2].map(|host| Endpoint::open(udp(host)).unwrap());
        let listener = Arc::new(server.listen(listener_address()).unwrap());
        let mut threads = Self { server, client, listener, acceptors: 0, held: Vec::new() };
        threads.have_acceptors(acceptors);
        threads
    }

    fn have_acceptors(&mut self, count: usize) {
        while self.acceptors < count {
            let listener = Arc::clone(&self.listener);
            thread::spawn(move || {
                while let Ok(request) = listener.request().wait() {
                    let connection = request.accept(&AcceptParams::new(qpn())).wait().unwrap();
                    connection.disconnected().wait().unwrap();
                }
            });
            self.acceptors += 1;
        }
    }
}

/// Gives how long the connect took.
pub(crate) fn time_one_cycle(client: &Endpoint) -> Duration {
    let start = Instant::now();
    let connection = client.connect(listener_address(), &ConnectParams::new(qpn())).wait().unwrap();
    let latency = start.elapsed();
    connection.disconnect().wait().unwrap();
    latency
}

impl Load for Threads {
    fn cycles(&mut self, window: usize, each: usize) -> Duration {
        self.have_acceptors(window);
        // The barrier keeps the start of the threads out of the time.
        let ready = Barrier::new(window);
        let client = || {
            ready.wait();
            let start = Instant::now();
            for _ in 0..each {
                time_one_cycle(&self.client);
            }
            (start, Instant::now())
        };
        let (starts, ends): (Vec<_>, Vec<_>) = thread::scope(|scope| {
            let clients: Vec<_> = (0..window).map(|_| scope.spawn(client)).collect();
            clients.into_iter().map(|client| client.join().unwrap()).unzip()
        });
        ends.into_iter().max().unwrap() - starts.into_iter().min().unwrap()
    }

    fn hold(&mut self, count: usize) {
        // Each of these would keep an acceptor for good, so they have a listener of their own.
        let listener = self.server.listen(SocketAddr::new(listener_address().ip(), 0)).unwrap();
        self.held.extend(open_idle(&self.client, &listener, count));
    }
}
