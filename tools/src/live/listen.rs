//! `cepctl listen`.

use std::time::Duration;

use futures_util::stream::{FuturesUnordered, StreamExt};
use rdma_cep::mad::{Kind, Psn, Rej, RejectReason, Req, TooLong};
use rdma_cep::{
    AcceptParams, Config, Connection, DisconnectReason, Endpoint, Listener, Outcome, Qpn,
    RejectParams, Request, Wait,
};
use tokio::sync::watch;

use super::exec::{Choice, Exec, Facts};
use super::link::{self, Opened, Recording, Side};
use super::memory::Trim;
use super::metrics;
use super::qpns::{Claim, Qpns};
use super::report::{Report, Subject};
use super::runtime::{SHUTDOWN_LIMIT, Stop};
use crate::cli::{ListenArgs, QpArgs};
use crate::live::log::Log;
use rdma_cep_diagnose::explain::lint;

/// How each request is answered.
struct Service {
    endpoint: Endpoint,
    report: Report,
    pdata: Vec<u8>,
    reject: bool,
    /// The most private data that a REJ holds on this transport.
    rej_room: usize,
    delay: Option<Duration>,
    qp: QpArgs,
    qpns: Qpns,
    exec: Option<Exec>,
    /// Cuts the delays short.
    closing: watch::Sender<bool>,
}

/// A request that has its REP.
struct Accepted<'a> {
    /// It holds the cid, and with it the data of a REJ.
    wait: Wait<Connection>,
    claim: Claim<'a>,
    /// What the program of `--exec` was told.
    facts: Option<Box<Facts>>,
}

impl Service {
    /// Each connection has one of these, as large as all that it holds at any wait. So the decision
    /// is in a box, which goes once it is made.
    fn answer(&self, request: Request) -> impl Future<Output = anyhow::Result<()>> {
        let subject = Subject { cid: request.cid(), peer: request.peer_addr() };
        let decision = Box::pin(self.decide(request, subject));
        async move {
            let Some(Accepted { mut wait, claim, facts }) = decision.await? else { return Ok(()) };
            let connection = match (&mut wait).await {
                Ok(connection) => connection,
                Err(error) => {
                    drop(claim);
                    return self.finish(subject, facts, error.outcome().ok_or(error)?, None).await;
                }
            };
            drop(wait);
            self.report.established(&connection, claim.qpn)?;
            let outcome = connection.disconnected().await?;
            // Once the program has been told of the end, it may choose the QPN again.
            drop(claim);
            self.finish(subject, facts, outcome, connection.disconnect_reason()).await
        }
    }

    async fn finish(
        &self,
        subject: Subject,
        facts: Option<Box<Facts>>,
        outcome: Outcome,
        why: Option<DisconnectReason>,
    ) -> anyhow::Result<()> {
        if let Some((exec, facts)) = self.exec.as_ref().zip(facts) {
            Box::pin(exec.tell_end(&facts, outcome, why)).await?;
        }
        Ok(self.report.closed(&self.endpoint, subject, outcome, why)?)
    }

    /// Accepts, or with `None` has refused. It reads the private data by cid, which keeps no copy.
    async fn decide(
        &self,
        request: Request,
        subject: Subject,
    ) -> anyhow::Result<Option<Accepted<'_>>> {
        if let Some(offered) = self.endpoint.get_pdata_of(subject.cid, Kind::Req)? {
            self.report.offer(subject, &offered)?;
        }
        let objection = self.review(&request, subject)?;
        if let Some(delay) = self.delay {
            let mut closing = self.closing.subscribe();
            let _ =
                Box::pin(tokio::time::timeout(delay, closing.wait_for(|closing| *closing))).await;
        }
        if self.reject || objection.is_some() {
            return self
                .refuse(
                    request,
                    subject,
                    objection,
                    if objection.is_some() { &[] } else { &self.pdata },
                )
                .map(|()| None);
        }
        match &self.exec {
            Some(exec) => Box::pin(self.consult(exec, request, subject)).await,
            None => {
                let claim = self.qpns.claim_next();
                Ok(Some(Accepted {
                    wait: request.accept(&self.offer(claim.qpn)),
                    claim,
                    facts: None,
                }))
            }
        }
    }

    /// Lets the program of `--exec` decide.
    async fn consult(
        &self,
        exec: &Exec,
        request: Request,
        subject: Subject,
    ) -> anyhow::Result<Option<Accepted<'_>>> {
        let refuse = |request, error| {
            exec.complain(subject, &error)?;
            self.refuse(request, subject, None, &[]).map(|()| None)
        };
        let mut attrs = match request.hold_drep().and_then(|()| request.flat_qp_attrs()) {
            Ok(attrs) => attrs,
            Err(error) => return refuse(request, error.into()),
        };
        // The program must see what the REP will say.
        attrs.rq_psn = self.qp.psn.map_or(attrs.rq_psn, Psn::get);
        attrs.max_rd_atomic = attrs.max_rd_atomic.min(self.qp.initiator_depth);
        attrs.max_dest_rd_atomic = attrs.max_dest_rd_atomic.min(self.qp.responder_resources);
        let offered = self.qpns.claim_next();
        let mut facts =
            Box::new(Facts { subject, local: request.local_addr(), qpn: offered.qpn, attrs });
        let output = match exec.ask("request", &facts, || request.delay()).await {
            Ok(output) => output,
            Err(error) => return refuse(request, error),
        };
        drop(offered);
        let chosen = Choice::parse(&output).and_then(|choice| match choice.reject {
            Some(_) => Ok((choice, None)),
            None => {
                self.qpns.claim(choice.qpn.unwrap_or(facts.qpn)).map(|claim| (choice, Some(claim)))
            }
        });
        let (request, error) = match chosen {
            Ok((Choice { reject, pdata, .. }, None)) => {
                let reason = reject.filter(|reason| *reason != RejectReason::CONSUMER);
                let pdata = pdata.unwrap_or_default();
                return match TooLong::check_pdata(Kind::Rej, &pdata, self.rej_room) {
                    Ok(()) => self.refuse(request, subject, reason, &pdata).map(|()| None),
                    Err(error) => refuse(request, error.into()),
                };
            }
            Ok((Choice { psn, pdata, .. }, Some(claim))) => {
                facts.qpn = claim.qpn;
                facts.attrs.rq_psn = psn.map_or(facts.attrs.rq_psn, Psn::get);
                let params = self.offer(facts.qpn).pdata(pdata.as_ref().unwrap_or(&self.pdata));
                match request.try_accept(&psn.into_iter().fold(params, AcceptParams::psn)) {
                    Ok(wait) => {
                        return Ok(Some(Accepted { wait, claim, facts: Some(facts) }));
                    }
                    Err(refused) => (refused.handle, refused.error.into()),
                }
            }
            Err(error) => (request, error),
        };
        // The program has succeeded, and so may have a QP to stop.
        refuse(request, error)?;
        Ok(exec.tell_end(&facts, Outcome::Cancelled, None).await.map(|()| None)?)
    }

    /// Warns of what Linux would hold against a request, and gives the reason if our flags refuse it.
    fn review(&self, request: &Request, subject: Subject) -> anyhow::Result<Option<RejectReason>> {
        let Some(mad) = self.endpoint.received(subject.cid, Kind::Req)? else { return Ok(None) };
        for fault in lint::between(subject.peer.ip(), request.local_addr().ip(), &mad) {
            self.report.warning(subject, fault.fault.name(), &fault.words)?;
        }
        let Some(req) = mad.get::<Req>() else { return Ok(None) };
        let is_other_type = self.qp.qp_type.is_some_and(|own| req.qp_type() != Some(own));
        let is_too_large = self.qp.mtu.is_some_and(|own| req.mtu() > own);
        Ok((is_other_type.then_some(RejectReason::INVALID_TRANSPORT_TYPE))
            .or(is_too_large.then_some(RejectReason::INVALID_MTU)))
    }

    fn offer(&self, qpn: Qpn) -> AcceptParams<'_> {
        let params = AcceptParams::new(qpn)
            .pdata(&self.pdata)
            .initiator_depth(self.qp.initiator_depth)
            .responder_resources(self.qp.responder_resources)
            .rnr_retry_count(self.qp.rnr_retry_count);
        self.qp.psn.into_iter().fold(params, AcceptParams::psn)
    }

    fn refuse(
        &self,
        request: Request,
        subject: Subject,
        reason: Option<RejectReason>,
        pdata: &[u8],
    ) -> anyhow::Result<()> {
        // The peer may have given up while we waited.
        let withdrawal = self
            .endpoint
            .received(subject.cid, Kind::Rej)?
            .and_then(|mad| mad.get().map(Rej::reason));
        if let Some(reason) = withdrawal {
            return Ok(self.report.ended(&self.endpoint, subject, Outcome::Refused(reason))?);
        }
        request.reject(
            &RejectParams::new().reason(reason.unwrap_or(RejectReason::CONSUMER)).pdata(pdata),
        )?;
        Ok(self.report.ended(
            &self.endpoint,
            subject,
            reason.map_or(Outcome::Cancelled, Outcome::Refused),
        )?)
    }
}

pub(crate) async fn run(args: ListenArgs) -> anyhow::Result<()> {
    let kind = if args.reject { Kind::Rej } else { Kind::Rep };
    let pdata = args.offer.pdata(kind, kind.pdata_len())?;
    let mut config = Config::default();
    config.backlog = args.backlog.map_or(config.backlog, |backlog| backlog as usize);
    (config.keepalive, config.repeats_early) = (args.offer.keepalive, args.offer.repeats.are_early);
    args.offer.timers.apply(&mut config);
    let (side, mut recording) = (Side::Listening(args.address), Recording::default());
    config.read_depth = args.offer.qp.initiator_depth.max(args.offer.qp.responder_resources);
    let Opened { provider, neighbours, .. } =
        link::open_provider(&args.offer, side, &mut recording)?;
    let endpoint = Endpoint::on_tokio(provider, config)?;
    let listener = match args.offer.qp.service_id {
        Some(service) => endpoint.listen_on(service)?,
        None => endpoint.listen(args.address)?,
    };
    let counted = endpoint.clone();
    let metrics = args.metrics.map(|address| metrics::serve(address, move || counted.counters()));
    let metrics = metrics.transpose()?;
    let mut stop = Stop::new()?;
    recording.keep()?;
    let log: &Log = Box::leak(Box::new(Log::start(args.offer.json)));
    let report = Report::new(args.offer.json).through(log);
    report.listening(listener.local_addr(), metrics)?;

    let closing = watch::Sender::new(false);
    let exec = (args.offer.exec.clone()).map(|program| Exec {
        program,
        neighbours,
        endpoint: endpoint.clone(),
        report,
        mra: args.offer.timers.mra,
    });
    let service = Service {
        exec,
        endpoint,
        report,
        pdata,
        reject: args.reject,
        rej_room: args.offer.pdata_room(Kind::Rej.pdata_len()),
        delay: args.delay,
        qp: args.offer.qp,
        qpns: Qpns::new(args.offer.qpn()),
        closing,
    };
    let mut answers = FuturesUnordered::new();
    let answer = |request| service.answer(request);
    let serving = async {
        tokio::select! {
            served = serve(&listener, &args, &mut answers, answer) => served,
            error = log.failure() => Err(error.into()),
        }
    };
    let served = stop.unless_signalled(serving).await;

    // A second signal ends the wait for peers that do not answer.
    stop.unless_signalled(async {
        let closed = service.endpoint.shutdown(SHUTDOWN_LIMIT);
        service.closing.send_replace(true);
        while answers.next().await.is_some() {}
        closed.await
    })
    .await;
    // Only a signal may cost a slow reader the last lines.
    if served.is_some() {
        stop.unless_signalled(log.drained()).await;
    }
    let counted = if log.flush() { report.counters(&service.endpoint.counters()) } else { Ok(()) };
    served.unwrap_or(Ok(())).and(counted.map_err(Into::into))
}

/// Returns once `--count` requests have ended.
async fn serve<F: Future<Output = anyhow::Result<()>>>(
    listener: &Listener,
    args: &ListenArgs,
    answers: &mut FuturesUnordered<F>,
    answer: impl Fn(Request) -> F,
) -> anyhow::Result<()> {
    let (mut ended, mut trim) = (0, Trim::default());
    while Some(ended) != args.count {
        tokio::select! {
            biased;
            Some(result) = answers.next() => {
                result?;
                ended += 1;
                trim.note(answers.len());
            }
            Some(()) = trim.run() => {}
            request = listener.request() => {
                answers.push(answer(request?));
                // A flood would otherwise keep the endpoint's own task from running.
                tokio::task::coop::consume_budget().await;
            }
        }
    }
    Ok(())
}
