//! `cepctl connect`.

use std::convert::Infallible;
use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use anyhow::{anyhow, bail};
use rdma_cep::mad::{IpCmHeader, Kind, ServiceLevel};
use rdma_cep::{
    CallError, Cid, Config, ConnectParams, Connection, DisconnectReason, Endpoint, Error, Outcome,
    Qpn, RejectParams, Reply, Target,
};

use super::exec::{Choice, Exec, Facts};
use super::link::{self, Opened, Recording, Side};
use super::report::{Report, Subject};
use super::runtime::{SHUTDOWN_LIMIT, Stop};
use crate::cli::{ConnectArgs, Misuse, Via};

/// `--reconnect` waits the first of these after a connection, and twice as long after each failure.
const PAUSES: [Duration; 2] = [Duration::from_millis(100), Duration::from_secs(5)];

struct Client {
    args: ConnectArgs,
    endpoint: Endpoint,
    target: Option<Target>,
    pdata: Vec<u8>,
    report: Report,
    exec: Option<Exec>,
    recording: Option<Recording>,
    stop: Stop,
}

pub(crate) async fn run(args: ConnectArgs) -> anyhow::Result<()> {
    let pdata = args.offer.pdata(Kind::Req, Kind::Req.pdata_len() - IpCmHeader::LEN)?;
    let has_class = args.traffic_class.is_some() || args.service_level.is_some();
    if has_class && args.offer.link.via == Via::Socket {
        bail!(Misuse(
            "the socket CM has no traffic class or service level: use --via udp or umad".into()
        ));
    }
    let (side, mut recording) =
        (Side::Connecting { peer: args.address, from: args.from }, Recording::default());
    let Opened { provider, target, neighbours } =
        link::open_provider(&args.offer, side, &mut recording)?;
    let mut config = Config::default();
    config.max_wait = config.max_wait.max(args.timeout.unwrap_or_default());
    (config.keepalive, config.repeats_early) = (args.offer.keepalive, args.offer.repeats.are_early);
    (config.response_timeout, config.max_cm_retries) =
        (args.timers.response_timeout, args.timers.max_cm_retries);
    args.offer.timers.apply(&mut config);
    let (endpoint, report) = (Endpoint::on_tokio(provider, config)?, Report::new(args.offer.json));
    let exec = (args.offer.exec.clone()).map(|program| Exec {
        program,
        neighbours,
        endpoint: endpoint.clone(),
        report,
        mra: args.offer.timers.mra,
    });
    let (recording, stop) = (Some(recording), Stop::new()?);
    let mut client = Client { args, endpoint, target, pdata, report, exec, recording, stop };
    let result = match client.args.reconnect {
        true => client.keep_connecting().await,
        false => client.converse().await,
    };
    if report.json {
        report.counters(&client.endpoint.counters())?;
    }
    result
}

impl Client {
    async fn keep_connecting(&mut self) -> anyhow::Result<()> {
        let [shortest, longest] = PAUSES;
        let mut pause = shortest;
        while !self.stop.has_come() {
            match self.converse().await {
                Ok(()) => pause = shortest,
                // Trying again would mend neither a wrong flag nor a closed output.
                Err(error) if error.is::<Misuse>() || error.is::<io::Error>() => return Err(error),
                Err(_) if self.stop.has_come() => {}
                Err(error) => {
                    pause = longest.min(2 * pause);
                    writeln!(io::stderr(), "cepctl: {error:#}; trying again in {pause:?}")?;
                }
            }
            if !self.stop.has_come() {
                self.stop.unless_signalled(tokio::time::sleep(pause)).await;
            }
        }
        Ok(())
    }

    /// Follows one connection from its REQ to its end.
    async fn converse(&mut self) -> anyhow::Result<()> {
        let qpn = self.args.offer.qpn();
        let reply = self.request(qpn).await?;
        let subject = Subject { cid: reply.cid(), peer: self.args.address };
        self.report.offer(subject, reply.pdata())?;
        let facts = self.consult(&reply, subject, qpn).await?;
        let confirmed = reply.confirm();
        let (outcome, why) = match &confirmed {
            Ok(connection) => {
                self.report.established(connection, qpn)?;
                let outcome = self.hold(connection).await?;
                (
                    outcome,
                    Some(connection.disconnect_reason().unwrap_or(DisconnectReason::NoAnswer)),
                )
            }
            Err(error) => (error.outcome().unwrap_or(Outcome::Broken), None),
        };
        if let Some((exec, facts)) = self.exec.as_ref().zip(facts) {
            self.stop.unless_signalled(exec.tell_end(&facts, outcome, why)).await.transpose()?;
        }
        self.report.closed(&self.endpoint, subject, outcome, why)?;
        let peer = subject.peer;
        match (outcome, why) {
            (Outcome::Disconnected, Some(DisconnectReason::Keepalive)) => {
                bail!("{peer} stopped answering the keepalive: check the host and the network")
            }
            (Outcome::Disconnected, _) => Ok(()),
            _ => bail!("the connection to {peer} ended: {outcome}"),
        }
    }

    fn params(&self, qpn: Qpn) -> ConnectParams<'_> {
        let (args, qp) = (&self.args, self.args.offer.qp);
        let class = args.traffic_class.unwrap_or(0);
        let level = args.service_level.or(args
            .offer
            .card
            .vlan
            .map(|_| ServiceLevel::of_traffic_class(class)));
        let mut params = ConnectParams::new(qpn)
            .pdata(&self.pdata)
            .traffic_class(class)
            .initiator_depth(qp.initiator_depth)
            .responder_resources(qp.responder_resources)
            .retry_count(args.retry_count)
            .rnr_retry_count(qp.rnr_retry_count)
            .qp_type(qp.qp_type.unwrap_or_default());
        params = level.into_iter().fold(params, ConnectParams::service_level);
        params = args.timers.ack_timeout.into_iter().fold(params, ConnectParams::ack_timeout);
        params = args.timers.packet_life.into_iter().fold(params, ConnectParams::packet_life);
        params = qp.psn.into_iter().fold(params, ConnectParams::psn);
        params = qp.mtu.into_iter().fold(params, ConnectParams::mtu);
        args.timeout.into_iter().fold(params, ConnectParams::timeout)
    }

    async fn request(&mut self, qpn: Qpn) -> anyhow::Result<Reply> {
        let (endpoint, peer, params) = (&self.endpoint, self.args.address, self.params(qpn));
        let mut connecting = match &self.target {
            Some(target) => endpoint.start_connect_to(target, &params),
            None => endpoint.start_connect(peer, &params),
        };
        let cid = connecting.cid();
        self.recording.take_if(|_| cid.is_some()).map(Recording::keep).transpose()?;
        let answer = async {
            tokio::select! {
                result = &mut connecting => result,
                never = say_if_unreachable(endpoint, cid) => match never {},
            }
        };
        let answer = self.stop.unless_signalled(answer).await;
        match (answer.ok_or_else(|| anyhow!("interrupted before {peer} answered"))?, cid) {
            (Err(Error::Ended(ending)), Some(cid)) => {
                // As text, the error line says it all, unless the peer had something to add.
                let has_words =
                    ending.pdata.is_some_and(|pdata| pdata.data().iter().any(|&byte| byte != 0));
                if self.report.json || has_words {
                    self.report.ended(endpoint, Subject { cid, peer }, ending.outcome)?;
                }
                Err(Error::Ended(ending).into())
            }
            (Err(Error::Call(CallError::Invalid(why))), _) => Err(Misuse(why.into()).into()),
            (result, _) => Ok(result?),
        }
    }

    /// Runs the program of `--exec`, and gives what it was told. If it fails, the reply is rejected.
    async fn consult(
        &mut self,
        reply: &Reply,
        subject: Subject,
        qpn: Qpn,
    ) -> anyhow::Result<Option<Facts>> {
        let Some(exec) = &self.exec else { return Ok(None) };
        reply.hold_drep()?;
        let facts =
            Facts { subject, local: reply.local_addr(), qpn, attrs: reply.flat_qp_attrs()? };
        let output = self.stop.unless_signalled(exec.ask("reply", &facts, || reply.delay())).await;
        let output = output.unwrap_or_else(|| Err(anyhow!("interrupted")));
        let refused = match output.and_then(|output| Choice::refusal_in(&output)) {
            Ok(None) => return Ok(Some(facts)),
            Ok(Some((reason, pdata))) => {
                let params = RejectParams::new().reason(reason).pdata(&pdata);
                reply.reject(&params).map(|()| reason).map_err(Into::into)
            }
            Err(error) => Err(error),
        };
        let error = match refused {
            Ok(reason) => anyhow!("the program gave the reason {reason}"),
            Err(error) => reply.reject(&RejectParams::new()).map(|()| error)?,
        };
        self.report.ended(&self.endpoint, subject, Outcome::Cancelled)?;
        bail!("the reply is rejected: {error:#}")
    }

    /// Stays connected for as long as the flags say, and then disconnects.
    async fn hold(&mut self, connection: &Connection) -> Result<Outcome, Error> {
        let time = self.args.hold.unwrap_or(if self.args.reconnect {
            Duration::MAX
        } else {
            Duration::ZERO
        });
        if !time.is_zero() {
            let held = tokio::time::timeout(time, connection.disconnected());
            if let Some(Ok(outcome)) = self.stop.unless_signalled(held).await {
                return outcome;
            }
        }
        // Linux sends its DREP only when its application lets go, so none coming is no failure.
        let limit = self.args.timeout.unwrap_or(SHUTDOWN_LIMIT);
        let closing =
            self.stop.unless_signalled(tokio::time::timeout(limit, connection.disconnect()));
        closing.await.and_then(Result::ok).unwrap_or(Ok(Outcome::Disconnected))
    }
}

/// The retries take over a minute, so somebody who is watching hears at once why they may fail.
async fn say_if_unreachable(endpoint: &Endpoint, cid: Option<Cid>) -> Infallible {
    while let Some(cid) = cid.filter(|_| io::stderr().is_terminal()) {
        tokio::time::sleep(Duration::from_millis(200)).await;
        if let Ok(Some(why)) = endpoint.unreachable(cid) {
            let _ = writeln!(io::stderr(), "still trying, after {why}");
            break;
        }
    }
    std::future::pending().await
}
