//! `cepctl serve`, and the other commands for unmodified programs.

pub(crate) mod run;
pub(crate) mod status;
pub(crate) mod sweep;

use std::io;
use std::net::{Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::bail;
use rdma_cep::Counters;
use rdma_cep::transport::OutputFile;
use rdma_cep_diagnose::output::json::Object;
use rdma_cep_emulator::faults::Faults;
use rdma_cep_emulator::log::LogEntry;
use rdma_cep_emulator::node::Ports;
use rdma_cep_emulator::server::Server;
use rdma_cep_emulator::server::control::Control;
use rdma_cep_emulator::server::socket::{Access, Socket};
use rdma_cep_emulator::world::{Settings, World};
use rustix::event::{EventfdFlags, eventfd};
use sd_notify::NotifyState;

use crate::cli::{InjectArgs, Misuse, ServeArgs, Via};
use crate::live::log::Log;
use crate::live::report::Report;
use crate::live::runtime::{SHUTDOWN_LIMIT, Stop};
use crate::live::{link, metrics};

pub(crate) async fn run(args: ServeArgs, explains: bool) -> anyhow::Result<()> {
    let mut signals = Stop::new()?;
    // A file that reaches `ulimit -f` then fails to grow, and does not end the server.
    signal_hook::flag::register(signal_hook::consts::SIGXFSZ, Arc::default())?;
    let stop = eventfd(0, EventfdFlags::CLOEXEC)?;
    let readable = stop.try_clone()?;
    let mut serving = tokio::task::spawn_blocking(move || serve(&args, explains, &readable));
    loop {
        match signals.unless_signalled(&mut serving).await {
            Some(ended) => return ended?,
            None => _ = rustix::io::write(&stop, &1u64.to_ne_bytes())?,
        }
    }
}

fn serve(args: &ServeArgs, explains: bool, stop: &OwnedFd) -> anyhow::Result<()> {
    let ports = ports(args)?;
    let (file, recording) = args.link.pcap.as_deref().map(OutputFile::create).transpose()?.unzip();
    let (default_tos, repeats_early) = (args.tos, args.repeats.are_early);
    let world = World::open(Settings {
        default_tos,
        repeats_early,
        recording,
        explains,
        ..args.faults.settings(ports)
    })?;
    let mut access = args.socket_group.map_or(Access::like(&world.umad_nodes()), |group| Access {
        mode: 0o660,
        group: Some(group),
    });
    access.mode = args.socket_mode.unwrap_or(access.mode);
    let socket = Socket::listen(&args.server.socket, &access)?;

    let counters = args.metrics.map(|_| Arc::<Mutex<Counters>>::default());
    let metrics = args.metrics.zip(counters.clone()).map(|(address, counters)| {
        metrics::serve(address, move || {
            counters.lock().unwrap_or_else(PoisonError::into_inner).clone()
        })
    });
    let first_line = first_line(&world, &socket, metrics.transpose()?, args.json);
    let (mut server, log) = (Server::new(world, socket)?, Log::start(args.json));
    server.stop_on(stop)?;
    file.map(OutputFile::keep).transpose()?;
    log.print(first_line);
    sd_notify::notify(&[NotifyState::Ready])?;
    let served =
        serve_until_stop(&mut server, &log, args.json, counters.as_deref()).and_then(|()| {
            // A second signal ends the wait for the peers.
            rustix::io::read(stop, &mut [0; 8])?;
            server.wind_down(SHUTDOWN_LIMIT)
        });
    let is_output_free = log.flush();
    report_unfired(server.world.faults());
    if is_output_free {
        Report::new(args.json).counters(&server.world.counters())?;
    }
    served?;
    check_recording(&server.world)
}

/// `cepctl inject`.
pub(crate) fn inject(args: &InjectArgs) -> anyhow::Result<()> {
    let server = Control::connect(&args.server.socket)?;
    if args.clear { server.clear(&args.rules) } else { server.inject(&args.rules) }
}

fn check_recording(world: &World) -> anyhow::Result<()> {
    world.recording_failure().map_or(Ok(()), |error| bail!("the recording is not whole: {error}"))
}

/// A test that injects nothing proves nothing.
fn report_unfired(faults: &Faults) {
    for unfired in faults.unfired() {
        crate::complain(unfired);
    }
}

fn ports(ServeArgs { link, addresses, soft, faults, .. }: &ServeArgs) -> anyhow::Result<Ports> {
    if let Some(rule) = faults.fault.iter().find(|rule| rule.needs_soft_device() && !soft) {
        bail!(Misuse(format!(
            "{rule} acts on QPs, which are the adapter's or the program's own here: add --soft"
        )));
    }
    let any = Ipv6Addr::UNSPECIFIED.into();
    link::refuse_stray_pkey(link, link::Side::Listening(SocketAddr::new(any, 0)))?;
    let udp = link::udp_options(link.udp_port).verify_icrc(!link.no_icrc_check);
    Ok(match link.via {
        _ if *soft && link.via != Via::Udp => {
            bail!(Misuse("the software device sends over UDP: leave --via out".into()))
        }
        _ if *soft && addresses.iter().any(|ip| ip.is_unspecified()) => {
            bail!(Misuse("whoever reaches the software device can try keys on its memory, so name each of its addresses".into()))
        }
        _ if *soft => Ports::Soft(addresses.clone(), udp),
        Via::Umad => link::refuse_udp_flags(link).map(|()| Ports::Umad(addresses.clone()))?,
        Via::Udp if addresses.is_empty() => Ports::Udp(vec![any], udp),
        Via::Udp => Ports::Udp(addresses.clone(), udp),
        Via::Socket | Via::Ethernet => bail!(link::only_udp_or_umad()),
    })
}

fn serve_until_stop(
    server: &mut Server,
    log: &Log,
    json: bool,
    counters: Option<&Mutex<Counters>>,
) -> io::Result<()> {
    loop {
        for entry in server.world.take_log().into_iter().filter(LogEntry::is_shown) {
            let line = match entry {
                LogEntry::Explanation(words) => {
                    crate::complain(words);
                    continue;
                }
                _ if json => serde_json::Value::from(entry.to_json()).to_string(),
                _ => entry.to_string(),
            };
            log.print((line + "\n").into());
        }
        if let Some(counters) = counters {
            *counters.lock().unwrap_or_else(PoisonError::into_inner) = server.world.counters();
        }
        if !server.turn(None)? {
            return Ok(());
        }
    }
}

fn first_line(world: &World, socket: &Socket, metrics: Option<SocketAddr>, json: bool) -> Vec<u8> {
    let (ports, socket) = (world.port_names().join(", "), socket.path.display());
    if !json {
        let metrics = metrics.map(|at| format!(", with metrics at http://{at}/metrics"));
        return format!("serving {ports}, through {socket}{}\n", metrics.unwrap_or_default())
            .into();
    }
    let mut object = Object::new();
    object.value("event", "serving").value("port", ports).text("socket", socket);
    if let Some(metrics) = metrics {
        object.text("metrics", metrics);
    }
    object.into_line()
}
