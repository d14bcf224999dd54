//! `cepctl bench`.

mod client;
mod payload;
mod server;

use std::io::{self, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use indicatif::{HumanCount, ProgressBar, ProgressStyle};
use rdma_cep::mad::ServiceId;
use rdma_cep::transport::{Port, Transport, UdpOptions};
use rdma_cep::{Config, Counter, Driver, ListenParams};

use self::client::Client;
use self::server::{AnyDriver, Server};
use super::demo;
use super::link::{self, Recording, Side};
use crate::cli::{BenchArgs, Misuse, Via};
use rdma_cep_diagnose::output::json::Object;
use rdma_cep_diagnose::output::text;

const PORT: u16 = 7471;

pub(crate) fn run(args: &BenchArgs) -> anyhow::Result<()> {
    let in_process_udp = args.address.is_none() && args.link.via == Via::Udp;
    let window =
        args.window.map_or(if in_process_udp { 1024 } else { 128 }, |window| window as usize);
    let cycles = args.cycles.unwrap_or(if in_process_udp { 1_000_000 } else { 10_000 });
    let mut config = Config::default();
    config.window = window;
    config.repeats_early = args.repeats.are_early;
    config.backlog = config.backlog.max(2 * window);
    config.max_half_open = config.max_half_open.max(2 * window);
    config.max_queued_datagrams = config.max_queued_datagrams.max(4 * window);
    config.max_queued_events = config.max_queued_events.max(8 * window);

    let mut recording = Recording::default();
    let (transport, far_side, peer) = open(args, window, &mut recording)?;
    let mut driver = Driver::new(transport, config.clone())?;
    let target = driver.target(0, peer)?;
    let mut far_side = far_side.map(|transport| Driver::new(transport, config)).transpose()?;
    if args.address.is_none() {
        far_side
            .as_mut()
            .unwrap_or(&mut driver)
            .manager_mut()
            .listen(&ListenParams::new(ServiceId::tcp(PORT)))?;
    }
    let mut client = Client::new(target, window, cycles, args.address.is_none())?;
    let mut server = Server::default();
    recording.keep()?;

    let bar = ProgressBar::new(cycles)
        .with_style(ProgressStyle::with_template("{wide_bar} {human_pos}/{human_len} cycles")?);
    let start = Instant::now();
    let two_cores = thread::available_parallelism().is_ok_and(|cores| cores.get() > 1);
    let result = match &mut far_side {
        Some(far_side) if two_cores => {
            on_two_threads(&mut driver, &mut client, far_side, &mut server, &bar)
        }
        far_side => on_this_thread(&mut driver, &mut client, far_side.as_mut(), &mut server, &bar),
    };
    let elapsed = client.finished.unwrap_or_else(Instant::now) - start;
    bar.finish_and_clear();
    result?;

    let counters = [Some(&driver), far_side.as_ref()]
        .into_iter()
        .flatten()
        .map(Driver::counters)
        .collect::<Vec<_>>();
    let retries = counters
        .iter()
        .flat_map(|counters| counters.iter())
        .filter(|(counter, _)| matches!(counter, Counter::Retry(_)));
    report(
        args.json,
        &client,
        client.failed + server.mismatches,
        retries.map(|(_, value)| value).sum(),
        elapsed,
    )?;
    match (client.first_failure, server.mismatches) {
        (Some(failure), _) => {
            bail!("{} failed, the first with: {failure}", text::count(client.failed, "cycle"))
        }
        (None, 0) => Ok(()),
        (None, mismatches) => {
            bail!("the listener read wrong private data {}", text::count(mismatches, "time"))
        }
    }
}

/// The client's transport, the listener's if it has one in this process, and the listener's address.
type Opened = (Box<dyn Transport>, Option<Box<dyn Transport>>, SocketAddr);

fn open(args: &BenchArgs, window: usize, recording: &mut Recording) -> anyhow::Result<Opened> {
    match (args.address, args.link.via) {
        (Some(peer), _) => Ok((
            link::open_transport(
                &args.link,
                Side::Connecting { peer, from: args.from },
                recording,
            )?,
            None,
            peer,
        )),
        (None, Via::Udp) if args.from.is_some() || args.link.udp_port.is_some() => {
            Err(Misuse("--from and --udp-port need a listener's address".into()).into())
        }
        (None, Via::Udp) => {
            let [server, client] = demo::loopback_pair(
                UdpOptions::new().buffer_for(2 * window).verify_icrc(!args.link.no_icrc_check),
            )?;
            let peer = SocketAddr::new(server.local_addr().ip(), PORT);
            Ok((
                recording.tap(Box::new(client), args.link.pcap.as_deref())?,
                Some(Box::new(server)),
                peer,
            ))
        }
        // A port has one owner, so one manager plays both sides.
        (None, _) => {
            let first_ipv4 =
                Port::all()?.iter().flat_map(Port::gids).map(|gid| gid.ip()).find(IpAddr::is_ipv4);
            let here = SocketAddr::new(
                args.from.or(first_ipv4).unwrap_or(Ipv4Addr::UNSPECIFIED.into()),
                PORT,
            );
            Ok((link::open_transport(&args.link, Side::Listening(here), recording)?, None, here))
        }
    }
}

fn on_this_thread(
    driver: &mut AnyDriver,
    client: &mut Client,
    mut far_side: Option<&mut AnyDriver>,
    server: &mut Server,
    bar: &ProgressBar,
) -> anyhow::Result<()> {
    loop {
        let now = driver.now();
        while let Some(event) = driver.manager_mut().poll_event() {
            if !client.on_event(driver.manager_mut(), now, event) {
                server.on_event(driver.manager_mut(), now, event)?;
            }
        }
        if !client.refill(driver.manager_mut(), now)? {
            return Ok(());
        }
        if !bar.is_hidden() {
            bar.set_position(client.done + client.failed);
        }
        let mut timeout = None;
        if let Some(far_side) = &mut far_side {
            driver.flush()?;
            // The far side cannot wake us, so sleep only briefly when it had nothing to do.
            let busy = server.serve(far_side, Duration::ZERO)? > 0;
            timeout = Some(if busy { Duration::ZERO } else { Duration::from_millis(1) });
        }
        driver.turn(timeout)?;
    }
}

fn on_two_threads(
    driver: &mut AnyDriver,
    client: &mut Client,
    far_side: &mut AnyDriver,
    server: &mut Server,
    bar: &ProgressBar,
) -> anyhow::Result<()> {
    let over = AtomicBool::new(false);
    thread::scope(|scope| {
        let serving = scope.spawn(|| {
            while !over.load(Ordering::Relaxed) {
                server.serve(far_side, Duration::from_millis(20))?;
            }
            Ok(())
        });
        let result = on_this_thread(driver, client, None, &mut Server::default(), bar);
        over.store(true, Ordering::Relaxed);
        serving.join().ok().context("the listener's thread panicked")?.and(result)
    })
}

fn report(
    json: bool,
    client: &Client,
    failed: u64,
    retries: u64,
    elapsed: Duration,
) -> io::Result<()> {
    let rate = (client.done as f64 / elapsed.as_secs_f64()).round() as u64;
    let [p50, p99, max] = [0.5, 0.99, 1.0]
        .map(|quantile| Duration::from_nanos(client.latency.value_at_quantile(quantile)));
    if json {
        let micros = |time: Duration| time.as_nanos() as f64 / 1000.0;
        return Object::new()
            .value("cycles", client.done)
            .value("failed", failed)
            .value("cycles_per_second", rate)
            .value("seconds", elapsed.as_secs_f64())
            .value("window", client.window)
            .value("retries", retries)
            .value("latency_p50_us", micros(p50))
            .value("latency_p99_us", micros(p99))
            .value("latency_max_us", micros(max))
            .print();
    }
    let [elapsed, p50, p99, max] = [elapsed, p50, p99, max].map(text::time);
    let (cycles, window) = (text::count(client.done, "cycle"), client.window);
    writeln!(
        io::stdout(),
        "{} cycles/s: {cycles} in {elapsed}, {window} at a time",
        HumanCount(rate)
    )?;
    writeln!(
        io::stdout(),
        "connect latency: p50 {p50}, p99 {p99}, max {max}\nretries: {retries}, failed: {failed}"
    )
}
