//! Cycles of the socket CM. It has no `Driver`, so both sides are endpoints on one thread.

use std::cell::{Cell, RefCell};
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Instant;

use anyhow::ensure;
use futures_util::stream::{FuturesUnordered, StreamExt};
use indicatif::ProgressBar;
use rdma_cep::mad::Kind;
use rdma_cep::{
    AcceptParams, ConnectParams, Connection, Endpoint, Listener, Outcome, Qpn, Request, SocketCm,
};
use rdma_cep_diagnose::check::random_qpn;

use super::payload;
use super::plan::Plan;
use super::tally::{CONNECT_TIMEOUT, Goal, Measured, Tally};
use crate::cli::{BenchArgs, Misuse};
use crate::live::link::{self, Side};

/// As much of a MAD's private data as the socket CM carries.
fn pdata_of(kind: Kind) -> &'static [u8] {
    let full = payload::of(kind);
    &full[..full.len().min(SocketCm::MAX_PDATA)]
}

pub(super) async fn measure(args: &BenchArgs, plan: &Plan) -> anyhow::Result<Measured> {
    if args.address.is_none() && args.from.is_some() {
        return Err(Misuse("--from needs a listener's address".into()).into());
    }
    let open = |side| -> anyhow::Result<_> {
        Ok(Endpoint::on_tokio(link::socket_cm(&args.link, side)?, plan.config())?)
    };
    let connecting = |peer| -> anyhow::Result<_> {
        Ok(Client {
            endpoint: open(Side::Connecting { peer, from: args.from })?,
            peer,
            compares: args.address.is_none(),
            qpn: Cell::new(random_qpn()),
            held: RefCell::default(),
        })
    };
    if let Some(peer) = args.address {
        return connecting(peer)?.measure(plan).await;
    }
    let here = SocketAddr::from((Ipv4Addr::LOCALHOST, 0));
    let listener = open(Side::Listening(here))?.listen(here)?;
    let (client, mismatches) = (connecting(listener.local_addr())?, Cell::new(0));
    tokio::select! {
        measured = client.measure(plan) => Ok(Measured { mismatches: mismatches.get(), ..measured? }),
        error = serve(&listener, &mismatches) => Err(error.into()),
    }
}

/// Accepts every request, until the listener fails.
async fn serve(listener: &Listener, mismatches: &Cell<u64>) -> rdma_cep::Error {
    // If an answer fails, so does its cycle, and the client counts that.
    let answer = async |request: Request, qpn| {
        mismatches.set(mismatches.get() + u64::from(request.pdata().data() != pdata_of(Kind::Req)));
        let connection = request.accept(&AcceptParams::new(qpn).pdata(pdata_of(Kind::Rep))).await?;
        connection.disconnected().await
    };
    let (mut answers, mut qpn) = (FuturesUnordered::new(), Qpn::default());
    loop {
        tokio::select! {
            Some(_) = answers.next() => {}
            request = listener.request() => match request {
                Ok(request) => {
                    qpn = qpn.next_connectable();
                    answers.push(answer(request, qpn));
                }
                Err(error) => return error,
            }
        }
    }
}

struct Client {
    endpoint: Endpoint,
    peer: SocketAddr,
    /// Only our own listener's private data is known.
    compares: bool,
    qpn: Cell<Qpn>,
    /// The connections of `--idle`.
    held: RefCell<Vec<Connection>>,
}

impl Client {
    async fn measure(&self, plan: &Plan) -> anyhow::Result<Measured> {
        let idle = Tally::new(Goal::Hold, plan.idle)?;
        self.run(idle, plan.window, &ProgressBar::hidden()).await.check()?;
        let (cycles, bar) = (Tally::new(Goal::Cycle, plan.cycles)?, plan.progress_bar()?);
        let start = Instant::now();
        let tally = self.run(cycles, plan.window, &bar).await;
        // TCP makes all the repeats, and does not tell of them.
        Ok(Measured { tally, elapsed: start.elapsed(), retries: 0, mismatches: 0 })
    }

    async fn run(&self, tally: Tally, window: usize, bar: &ProgressBar) -> Tally {
        let (tally, mut running) = (RefCell::new(tally), FuturesUnordered::new());
        loop {
            while running.len() < window && tally.borrow_mut().start_next() {
                running.push(self.run_one(&tally));
            }
            let Some(result) = running.next().await else { break };
            tally.borrow_mut().note_end(result.err().map(|error| error.to_string()));
            if !bar.is_hidden() {
                bar.set_position(tally.borrow().ended());
            }
        }
        drop(running);
        tally.into_inner()
    }

    async fn run_one(&self, tally: &RefCell<Tally>) -> anyhow::Result<()> {
        let qpn = self.qpn.replace(self.qpn.get().next_connectable());
        let params = ConnectParams::new(qpn).pdata(pdata_of(Kind::Req)).timeout(CONNECT_TIMEOUT);
        let start = Instant::now();
        let reply = self.endpoint.start_connect(self.peer, &params).await?;
        tally.borrow_mut().note_reply(start.elapsed());
        let is_right = !self.compares || reply.pdata().data() == pdata_of(Kind::Rep);
        ensure!(is_right, "wrong private data");
        let connection = reply.confirm()?;
        if tally.borrow().goal == Goal::Hold {
            self.held.borrow_mut().push(connection);
            return Ok(());
        }
        let outcome = connection.disconnect().await?;
        ensure!(outcome == Outcome::Disconnected, "{outcome}");
        Ok(())
    }
}
