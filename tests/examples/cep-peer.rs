//! Our side of a lab case, driven line by line: `cep-peer udp|umad IP [--no-early-repeats]`.
//!
//! `tests/lab/rdmacm-peer.c` is the kernel's side, and speaks the same language. Commands act on
//! the newest connection:
//!
//! ```text
//! listen IP PORT               listen_lookups IP PORT
//! connect IP PORT QPN [HEX]    resolve IP PORT QPN [HEX]
//! accept QPN [HEX]             answer QPN [HEX]
//! reject [HEX]    confirm    disconnect    attrs
//! auto QPN                     from now on accept, or confirm and disconnect, unasked
//! ```
//!
//! Only this side has `drop MESSAGE` (the next one, either way), `lose PERCENT`, `counters` and
//! `await COUNTER`. Each event is a line: a word, then `key=value` pairs.

use std::error::Error;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::mpsc;
use std::time::Duration;

use rdma_cep::mad::{
    Datagram, Guid, Kind, MAD_LEN, Mad, RetryCount, Route, ServiceId, SidrRep, SidrStatus,
    TimeExponent,
};
use rdma_cep::transport::{Deliver, Transport, Udp, Umad};
use rdma_cep::*;

type Fallible = Result<(), Box<dyn Error>>;

struct Losses {
    next: Option<String>,
    percent: u8,
    random: fastrand::Rng,
}

impl Losses {
    fn spares(&mut self, mad: &[u8; MAD_LEN]) -> bool {
        let name = Mad::parse(mad).map_or("", |mad| mad.kind().name());
        if self.next.take_if(|next| next == name).is_some() {
            println!("dropped");
            return false;
        }
        self.random.u8(..100) >= self.percent
    }
}

struct Lossy(Box<dyn Transport>, Losses);

impl AsFd for Lossy {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Transport for Lossy {
    fn send(&mut self, batch: &[Datagram]) -> io::Result<()> {
        self.0.send(
            &batch
                .iter()
                .copied()
                .filter(|datagram| self.1.spares(datagram.mad()))
                .collect::<Vec<_>>(),
        )
    }

    fn receive(&mut self, deliver: &mut Deliver<'_>) -> io::Result<usize> {
        self.0.receive(&mut |route, mad| {
            if self.1.spares(mad) {
                deliver(route, mad);
            }
        })
    }

    fn route(&mut self, peer: IpAddr) -> io::Result<Route> {
        self.0.route(peer)
    }

    fn local_ip(&self) -> IpAddr {
        self.0.local_ip()
    }

    fn ca_guid(&self) -> Option<Guid> {
        self.0.ca_guid()
    }
}

struct Peer {
    driver: Driver<Lossy>,
    current: Option<Cid>,
    automatic: Option<u32>,
    awaited: Option<String>,
}

impl Peer {
    fn obey(&mut self, line: &str) -> Fallible {
        let words: Vec<_> = line.split(' ').collect();
        let (now, source) =
            (self.driver.now(), SocketAddr::new(self.driver.transport().local_ip(), 50000));
        let address =
            || Ok::<_, Box<dyn Error>>(SocketAddr::new(words[1].parse()?, words[2].parse()?));
        let qpn = |at: usize| words[at].parse().map(Qpn::masked);
        let pdata = |at: usize| const_hex::decode(words.get(at).unwrap_or(&""));
        let (current, count) = (self.current.ok_or("there is no connection"), RetryCount::masked);
        let manager = self.driver.manager_mut();
        match words[0] {
            "listen" | "listen_lookups" => {
                let (address, lookups) = (address()?, words[0] != "listen");
                let service = if lookups {
                    ServiceId::udp(address.port())
                } else {
                    ServiceId::tcp(address.port())
                };
                manager
                    .listen(&ListenParams::new(service).address(address.ip()).lookups(lookups))?;
                println!("listening");
            }
            "connect" => {
                let pdata = pdata(4)?;
                let params = ConnectParams::new(qpn(3)?)
                    .pdata(&pdata)
                    .responder_resources(4)
                    .initiator_depth(5);
                let params = params.retry_count(count(6)).rnr_retry_count(count(5));
                self.current =
                    Some(manager.connect(now, &Target::ip(source, address()?), &params)?);
            }
            "resolve" => drop(manager.resolve(
                now,
                &Target::ip(source, address()?),
                &ResolveParams::new().pdata(&pdata(4)?),
            )?),
            "accept" => {
                let params = AcceptParams::new(qpn(1)?)
                    .responder_resources(2)
                    .initiator_depth(3)
                    .rnr_retry_count(count(4));
                manager.accept(now, current?, &params.pdata(&pdata(2)?))?;
            }
            "answer" => {
                manager.answer(now, current?, &AnswerParams::resolved(qpn(1)?).pdata(&pdata(2)?))?
            }
            "reject"
                if current.is_ok_and(|cid| {
                    manager.state(cid) == Ok(rdma_cep::State::SidrReqReceived)
                }) =>
            {
                manager.answer(now, current?, &AnswerParams::unresolved(SidrStatus::REJECTED))?
            }
            "reject" => manager.reject(now, current?, &RejectParams::new().pdata(&pdata(1)?))?,
            "confirm" => manager.confirm(now, current?, &[])?,
            "disconnect" => manager.disconnect(now, current?, &[])?,
            "attrs" => print_attrs(manager, current?)?,
            "auto" => self.automatic = Some(words[1].parse()?),
            "await" => self.awaited = Some(words[1].into()),
            "counters" => {
                let pairs: Vec<_> = manager
                    .counters()
                    .iter()
                    .map(|(counter, value)| format!("{counter}={value}"))
                    .collect();
                println!("counters {}", pairs.join(" "));
            }
            "drop" | "lose" => {
                let losses = &mut self.driver.transport_mut().1;
                (losses.next, losses.percent) =
                    words[1].parse().map_or((Some(words[1].into()), 0), |percent| (None, percent));
                println!("ready");
            }
            _ => return Err(format!("unknown command {line:?}").into()),
        }
        Ok(())
    }

    fn on_event(&mut self, Event { cid, kind, .. }: Event) -> Fallible {
        let (now, manager) = (self.driver.now(), self.driver.manager_mut());
        let (word, reason) = match kind {
            EventKind::Request | EventKind::Lookup => ("request".into(), 0),
            EventKind::Reply => ("reply".into(), 0),
            EventKind::Established => ("established".into(), 0),
            // librdmacm raises no event on the side that answers a look-up.
            EventKind::Ended(_) if manager.received(cid, Kind::SidrReq)?.is_some() => {
                return Ok(manager.destroy(now, cid)?);
            }
            EventKind::Ended(Outcome::Unresolved(status)) => {
                ("unresolved".into(), status.get().into())
            }
            EventKind::Ended(outcome) => match outcome.reject_reason() {
                Some(reason) => ("rejected".into(), reason.get()),
                None => (format!("{outcome:?}").to_lowercase(), 0),
            },
            _ => return Ok(()),
        };
        print!("{word} reason={reason}");
        if let Some(rep) = manager.received(cid, Kind::SidrRep)?.and_then(Mad::get::<SidrRep>) {
            print!(" qpn={} qkey={}", rep.qpn().get(), rep.qkey().get());
        }
        if let Some(pdata) = manager.get_pdata(cid)? {
            print!(
                " initiator_depth={} responder_resources={}",
                pdata.initiator_depth(),
                pdata.responder_resources()
            );
            print!(" pdata={}", const_hex::encode(pdata.data()));
        }
        println!();
        match (kind, &mut self.automatic) {
            (EventKind::Request, Some(qpn)) => {
                *qpn += 1;
                manager.accept(now, cid, &AcceptParams::new(Qpn::masked(*qpn)))?;
            }
            (EventKind::Reply, Some(_)) => {
                manager.confirm(now, cid, &[]).and_then(|()| manager.disconnect(now, cid, &[]))?
            }
            (EventKind::Request | EventKind::Lookup, None) => self.current = Some(cid),
            (EventKind::Ended(_), _) => manager.destroy(now, cid)?,
            _ => {}
        }
        Ok(())
    }
}

fn print_attrs(manager: &Manager, cid: Cid) -> Fallible {
    let [init, rtr, rts] = [QpStage::Init, QpStage::ReadyToReceive, QpStage::ReadyToSend]
        .map(|stage| manager.qp_attrs(cid, stage));
    let (init, rtr, rts) = (init?, rtr?, rts?);
    let line = || {
        Some(format!(
            "attrs remote_reads={} dgid={} flow_label={} mtu={} dest_qpn={} rq_psn={} max_dest_rd_atomic={} min_rnr_timer={} \
             sq_psn={} max_rd_atomic={} retry_cnt={} rnr_retry={} timeout={}",
            u8::from(init.remote_reads?),
            rtr.path?.remote_gid(),
            rtr.path?.flow_label().get(),
            rtr.path_mtu?.get(),
            rtr.dest_qp_num?.get(),
            rtr.rq_psn?.get(),
            rtr.max_dest_rd_atomic?,
            rtr.min_rnr_timer?,
            rts.sq_psn?.get(),
            rts.max_rd_atomic?,
            rts.retry_cnt?,
            rts.rnr_retry?,
            rts.timeout?,
        ))
    };
    println!("{}", line().ok_or("an attribute is missing")?);
    Ok(())
}

fn main() -> Fallible {
    let args: Vec<_> = std::env::args().collect();
    let [_, via, ip, flags @ ..] = args.as_slice() else {
        return Err("usage: cep-peer udp|umad IP [--no-early-repeats]".into());
    };
    let transport: Box<dyn Transport> = if via == "udp" {
        Box::new(Udp::bind(ip.parse()?)?)
    } else {
        Box::new(Umad::open(ip.parse()?)?)
    };
    let losses = Losses { next: None, percent: 0, random: fastrand::Rng::with_seed(1) };
    let mut config = Config::default();
    // A quarter of the default, so that the cases with losses take less long.
    config.response_timeout = TimeExponent::masked(18);
    config.repeats_early = flags != ["--no-early-repeats"];
    let mut peer = Peer {
        driver: Driver::new(Lossy(transport, losses), config)?,
        current: None,
        automatic: None,
        awaited: None,
    };

    let (sender, commands) = mpsc::channel();
    std::thread::spawn(move || {
        io::stdin().lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
    });
    println!("ready");
    loop {
        commands.try_iter().try_for_each(|line| peer.obey(&line))?;
        if let Some(event) = peer.driver.next_event(Some(Duration::from_millis(10)))? {
            peer.on_event(event)?;
            peer.driver.flush()?;
        }
        let counters = peer.driver.manager().counters();
        if peer
            .awaited
            .take_if(|name| {
                counters.iter().any(|(counter, value)| value > 0 && counter.to_string() == *name)
            })
            .is_some()
        {
            println!("counted");
        }
    }
}
