//! Cycles on a `Driver`, over any transport that carries MADs.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Context;
use indicatif::ProgressBar;
use rdma_cep::mad::ServiceId;
use rdma_cep::transport::{Port, Transport, UdpOptions};
use rdma_cep::{Counter, Driver, ListenParams};

use super::client::Client;
use super::plan::Plan;
use super::server::{AnyDriver, Server};
use super::tally::{Goal, Measured, Tally};
use crate::cli::{BenchArgs, Misuse, Via};
use crate::live::demo;
use crate::live::link::{self, Recording, Side};
use crate::live::runtime::SHUTDOWN_LIMIT;

const PORT: u16 = 7471;

pub(super) fn measure(args: &BenchArgs, plan: &Plan) -> anyhow::Result<Measured> {
    let mut recording = Recording::default();
    let (transport, far_side, peer) = open(args, plan.window, &mut recording)?;
    let mut driver = Driver::new(transport, plan.config())?;
    let target = driver.target(0, peer)?;
    let mut far_side = far_side.map(|it| Driver::new(it, plan.config())).transpose()?;
    if args.address.is_none() {
        far_side
            .as_mut()
            .unwrap_or(&mut driver)
            .manager_mut()
            .listen(&ListenParams::new(ServiceId::tcp(PORT)))?;
    }
    let idle = Tally::new(Goal::Hold, plan.idle)?;
    let mut client = Client::new(target, plan.window, args.address.is_none(), idle);
    let mut server = Server::default();
    recording.keep()?;

    let two_cores = thread::available_parallelism().is_ok_and(|cores| cores.get() > 1);
    let mut run = |client: &mut Client, bar: ProgressBar| match &mut far_side {
        Some(far_side) if two_cores => {
            on_two_threads(&mut driver, client, far_side, &mut server, &bar)
        }
        far_side => on_this_thread(&mut driver, client, far_side.as_mut(), &mut server, &bar),
    };
    if plan.idle > 0 {
        run(&mut client, ProgressBar::hidden())?;
    }
    // If an idle connection has failed, no cycle runs, but the others are still disconnected.
    let held = client.tally.check();
    client.tally = Tally::new(Goal::Cycle, if held.is_ok() { plan.cycles } else { 0 })?;
    let (bar, start) = (plan.progress_bar()?, Instant::now());
    run(&mut client, bar)?;
    let elapsed = client.finished.unwrap_or_else(Instant::now) - start;

    let retries = retries_of(&driver) + far_side.as_ref().map_or(0, retries_of);
    if plan.idle > 0 && args.address.is_some() {
        driver.shutdown(SHUTDOWN_LIMIT)?;
    }
    held.map(|()| Measured { tally: client.tally, elapsed, retries, mismatches: server.mismatches })
}

fn retries_of(driver: &AnyDriver) -> u64 {
    let counters = driver.counters();
    let retries = counters.iter().filter(|(counter, _)| matches!(counter, Counter::Retry(_)));
    retries.map(|(_, value)| value).sum()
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
            bar.set_position(client.tally.ended());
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
