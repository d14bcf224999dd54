//! `cepctl serve`.

pub(crate) mod status;

use std::io;
use std::net::{Ipv6Addr, SocketAddr};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::bail;
use rdma_cep::Counters;
use rdma_cep::transport::OutputFile;
use rdma_cep_diagnose::output::json::Object;
use rdma_cep_emulator::machine::{Machine, Ports, Settings};
use rdma_cep_emulator::server::Server;
use rdma_cep_emulator::server::socket::{Access, Socket};
use rustix::event::{EventfdFlags, eventfd};
use sd_notify::NotifyState;

use crate::cli::{Misuse, ServeArgs, Via};
use crate::live::log::Log;
use crate::live::report::Report;
use crate::live::runtime::{SHUTDOWN_LIMIT, Stop};
use crate::live::{link, metrics};

pub(crate) async fn run(args: ServeArgs) -> anyhow::Result<()> {
    let ports = ports(&args)?;
    let (file, recording) = args.link.pcap.as_deref().map(OutputFile::create).transpose()?.unzip();
    let machine = Machine::open(Settings { ports, default_tos: args.tos, recording })?;
    let mut access = args
        .socket_group
        .map_or(Access::like(&machine.nodes()), |group| Access { mode: 0o660, group: Some(group) });
    access.mode = args.socket_mode.unwrap_or(access.mode);
    let mut signals = Stop::new()?;
    let socket = Socket::listen(&args.server.socket, &access)?;

    let counters = args.metrics.map(|_| Arc::<Mutex<Counters>>::default());
    let metrics = args.metrics.zip(counters.clone()).map(|(address, counters)| {
        metrics::serve(address, move || {
            counters.lock().unwrap_or_else(PoisonError::into_inner).clone()
        })
    });
    let (metrics, log, json) = (metrics.transpose()?, Log::start(args.json), args.json);
    file.map(OutputFile::keep).transpose()?;
    log.print(first_line(&machine, &socket, metrics, json));
    let stop = eventfd(0, EventfdFlags::CLOEXEC)?;
    let mut server = Server::new(machine, socket, stop.try_clone()?)?;
    sd_notify::notify(&[NotifyState::Ready])?;

    let mut serving = tokio::task::spawn_blocking(move || {
        let served = serve(&mut server, &log, json, counters.as_deref());
        (served, log.flush(), server.machine().counters())
    });
    let (served, is_output_free, counters) = loop {
        match signals.unless_signalled(&mut serving).await {
            Some(ended) => break ended?,
            None => _ = rustix::io::write(&stop, &1u64.to_ne_bytes())?,
        }
    };
    if is_output_free {
        Report::new(json).counters(&counters)?;
    }
    Ok(served?)
}

fn ports(ServeArgs { link, addresses, .. }: &ServeArgs) -> anyhow::Result<Ports> {
    let any = Ipv6Addr::UNSPECIFIED.into();
    link::refuse_stray_pkey(link, link::Side::Listening(SocketAddr::new(any, 0)))?;
    let udp = link::udp_options(link.udp_port).verify_icrc(!link.no_icrc_check);
    Ok(match link.via {
        Via::Umad => link::refuse_udp_flags(link).map(|()| Ports::Umad(addresses.clone()))?,
        Via::Udp if addresses.is_empty() => Ports::Udp(vec![any], udp),
        Via::Udp => Ports::Udp(addresses.clone(), udp),
        Via::Socket => bail!(Misuse("this command sends MADs: use --via udp or --via umad".into())),
    })
}

fn serve(
    server: &mut Server,
    log: &Log,
    json: bool,
    counters: Option<&Mutex<Counters>>,
) -> io::Result<()> {
    loop {
        for entry in server.take_log() {
            let line = if json {
                serde_json::Value::from(entry.to_json()).to_string()
            } else {
                entry.to_string()
            };
            log.print((line + "\n").into());
        }
        if let Some(counters) = counters {
            *counters.lock().unwrap_or_else(PoisonError::into_inner) = server.machine().counters();
        }
        if !server.turn()? {
            return server.wind_down(SHUTDOWN_LIMIT);
        }
    }
}

fn first_line(
    machine: &Machine,
    socket: &Socket,
    metrics: Option<SocketAddr>,
    json: bool,
) -> Vec<u8> {
    let (ports, socket) = (machine.names().join(", "), socket.path.display());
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
