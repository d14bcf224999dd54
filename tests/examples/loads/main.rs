//! Loads for `tests/compare`, written as a user would write them. Each prints its figures on one line.
//!
//! | Arguments | Figures |
//! |---|---|
//! | `threads CLIENTS ACCEPTORS`, `tasks CLIENTS` | Cycles a second |
//! | `latency STORM` | The median and 99th percentile of a connect in µs, beside that many other cycles at a time |
//! | `hold N` | Resident bytes for each connection and side; CPU µs in an idle second; the bytes again, after the close |
//! | `fill N PID` | The bytes that process `PID`, which listens, takes for each connection; the bytes again, after the close |
//! | `serve` | None: it is a `Driver` that accepts for ever |

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};
use std::{fs, process, thread};

use rdma_cep::mad::{Kind, ServiceId};
use rdma_cep::transport::{Udp, UdpOptions};
use rdma_cep::{
    AcceptParams, Config, ConnectParams, Driver, Endpoint, EventKind, ListenParams, Qpn,
};
use rdma_cep_tests::cycles::full;

const RUN: Duration = Duration::from_secs(1);
const BATCH: usize = 100;
static CYCLES: AtomicU32 = AtomicU32::new(0);

fn qpn() -> Qpn {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    Qpn::masked(NEXT.fetch_add(1, Ordering::Relaxed) % 0xff_fff0 + 2)
}

fn udp(host: u8) -> Udp {
    Udp::bind([127, 0, 0, host].into()).unwrap()
}

fn listener_address() -> SocketAddr {
    ([127, 0, 0, 1], 1).into()
}

/// Ends the process, with whatever threads and tasks are still at work.
fn report(figures: &[f64]) -> ! {
    println!("{}", figures.iter().map(f64::to_string).collect::<Vec<_>>().join(" "));
    process::exit(0)
}

fn report_rate() -> ! {
    report(&[f64::from(CYCLES.load(Ordering::Relaxed)) / RUN.as_secs_f64()])
}

fn threads(clients: usize, acceptors: usize) -> ! {
    let (server, client) = (Endpoint::open(udp(1)).unwrap(), Endpoint::open(udp(2)).unwrap());
    let listener = Arc::new(server.listen(listener_address()).unwrap());
    for listener in vec![listener; acceptors] {
        thread::spawn(move || {
            while let Ok(request) = listener.request().wait() {
                let connection = request.accept(&AcceptParams::new(qpn())).wait().unwrap();
                connection.disconnected().wait().unwrap();
            }
        });
    }
    for client in vec![client; clients] {
        thread::spawn(move || {
            loop {
                time_one_cycle(&client);
            }
        });
    }
    thread::sleep(RUN);
    report_rate()
}

/// Gives how long the connect took.
fn time_one_cycle(client: &Endpoint) -> Duration {
    let start = Instant::now();
    let connection = client.connect(listener_address(), &ConnectParams::new(qpn())).wait().unwrap();
    let latency = start.elapsed();
    connection.disconnect().wait().unwrap();
    CYCLES.fetch_add(1, Ordering::Relaxed);
    latency
}

/// Runs a listener and `clients` on one thread for a while, then `finish`.
fn tasks(clients: usize, finish: fn() -> !) -> ! {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let _context = runtime.enter();
    let [server, client] =
        [1, 2].map(|host| Endpoint::on_tokio(udp(host), Config::default()).unwrap());
    let listener = server.listen(listener_address()).unwrap();
    tokio::spawn(async move {
        while let Ok(request) = listener.request().await {
            tokio::spawn(async move {
                let connection = request.accept(&AcceptParams::new(qpn())).await.unwrap();
                connection.disconnected().await.unwrap();
            });
        }
    });
    for client in vec![client; clients] {
        tokio::spawn(async move {
            loop {
                let connecting = client.connect(listener_address(), &ConnectParams::new(qpn()));
                connecting.await.unwrap().disconnect().await.unwrap();
                CYCLES.fetch_add(1, Ordering::Relaxed);
            }
        });
    }
    thread::spawn(finish);
    runtime.block_on(std::future::pending())
}

fn latency() -> ! {
    let (client, start, mut times) = (Endpoint::open(udp(3)).unwrap(), Instant::now(), Vec::new());
    while start.elapsed() < 2 * RUN {
        times.push(time_one_cycle(&client));
    }
    times.sort();
    report(&[50, 99].map(|percent| times[times.len() * percent / 100].as_secs_f64() * 1e6))
}

fn resident_bytes(process: &str) -> f64 {
    let status = fs::read_to_string(format!("/proc/{process}/status")).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap();
    line.trim().trim_end_matches(" kB").parse::<f64>().unwrap() * 1024.0
}

/// The CPU time of the endpoints' threads, in µs.
fn background_cpu() -> f64 {
    let threads = fs::read_dir("/proc/self/task").unwrap().map(|task| task.unwrap().path());
    let nanos = threads.filter(|task| !task.ends_with(process::id().to_string())).map(|task| {
        let stat = fs::read_to_string(task.join("schedstat")).unwrap();
        stat.split(' ').next().unwrap().parse::<f64>().unwrap()
    });
    nanos.sum::<f64>() / 1000.0
}

fn connect_a_batch(client: &Endpoint) -> Vec<rdma_cep::Wait<rdma_cep::Connection>> {
    (0..BATCH).map(|_| client.connect(listener_address(), &ConnectParams::new(qpn()))).collect()
}

fn hold(count: usize) -> ! {
    let (server, client) = (Endpoint::open(udp(1)).unwrap(), Endpoint::open(udp(2)).unwrap());
    let listener = server.listen(listener_address()).unwrap();
    let (before, mut held) = (resident_bytes("self"), Vec::new());
    let bytes_each = || (resident_bytes("self") - before) / (2 * count) as f64;
    for _ in 0..count / BATCH {
        let mut waits = connect_a_batch(&client);
        let accept = |_| listener.request().wait().unwrap().accept(&AcceptParams::new(qpn()));
        waits.extend((0..BATCH).map(accept));
        held.extend(waits.into_iter().map(|wait| wait.wait().unwrap()));
    }
    // The workers wake once more, for the timers that the handshakes began.
    thread::sleep(6 * RUN);
    let (holding, cpu) = (bytes_each(), background_cpu());
    thread::sleep(RUN);
    let idle = background_cpu() - cpu;
    drop(held);
    // Timewait passes, and then the delay before the tables shrink.
    thread::sleep(20 * RUN);
    report(&[holding, idle, bytes_each()])
}

fn fill(count: usize, listener: &str) -> ! {
    let (client, before) = (Endpoint::open(udp(2)).unwrap(), resident_bytes(listener));
    let batches = (0..count / BATCH).flat_map(|_| connect_a_batch(&client));
    let held: Vec<_> = batches.map(|wait| wait.wait().unwrap()).collect();
    let bytes_each = || (resident_bytes(listener) - before) / count as f64;
    let holding = bytes_each();
    drop(held);
    thread::sleep(20 * RUN);
    report(&[holding, bytes_each()])
}

fn serve() -> ! {
    let udp = UdpOptions::new().buffer_for(2048).bind(listener_address().ip()).unwrap();
    let mut config = Config::default();
    config.backlog = 2048;
    let mut driver = Driver::new(udp, config).unwrap();
    driver.manager_mut().listen(&ListenParams::new(ServiceId::tcp(1))).unwrap();
    println!("listening");
    loop {
        driver.turn(None).unwrap();
        let (now, manager) = (driver.now(), driver.manager_mut());
        while let Some(event) = manager.poll_event() {
            match event.kind {
                EventKind::Request => {
                    let params = AcceptParams::new(qpn()).pdata(full(Kind::Rep));
                    manager.accept(now, event.cid, &params).unwrap()
                }
                EventKind::Ended(_) => {
                    manager.disconnect(now, event.cid, full(Kind::Drep)).unwrap();
                    manager.destroy(now, event.cid).unwrap()
                }
                _ => {}
            }
        }
    }
}

fn main() {
    let args: Vec<_> = std::env::args().collect();
    let number = |at: usize| args[at].parse().unwrap();
    match args[1].as_str() {
        "threads" => threads(number(2), number(3)),
        "tasks" => tasks(number(2), || {
            thread::sleep(RUN);
            report_rate()
        }),
        "latency" => tasks(number(2), latency),
        "hold" => hold(number(2)),
        "fill" => fill(number(2), &args[3]),
        "serve" => serve(),
        other => panic!("no load is called {other}"),
    }
}
