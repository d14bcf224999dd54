//! `cepctl connect`.

use std::convert::Infallible;
use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use anyhow::bail;
use rdma_cep::mad::{IpCmHeader, Kind};
use rdma_cep::{
    CallError, Cid, Config, ConnectParams, DisconnectReason, Endpoint, Error, Outcome, Target,
};

use super::link::{self, Recording, Side};
use super::report::{Report, Subject};
use super::runtime::{SHUTDOWN_LIMIT, Stop};
use crate::cli::{ConnectArgs, Misuse, Via};

pub(crate) async fn run(args: ConnectArgs) -> anyhow::Result<()> {
    let pdata = args.offer.pdata(Kind::Req, Kind::Req.pdata_len() - IpCmHeader::LEN)?;
    if args.traffic_class.is_some() && args.offer.link.via == Via::Socket {
        return Err(
            Misuse("the socket CM has no traffic class: use --via udp or umad".into()).into()
        );
    }
    let (side, mut recording) =
        (Side::Connecting { peer: args.address, from: args.from }, Recording::default());
    let (provider, target) = link::open_provider(&args.offer, side, &mut recording)?;
    let mut config = Config::default();
    config.max_wait = config.max_wait.max(args.timeout.unwrap_or_default());
    config.keepalive = args.offer.keepalive;
    let endpoint = Endpoint::on_tokio(provider, config)?;
    let report = Report::new(args.offer.json);
    let result = converse(&endpoint, &args, target.as_ref(), &pdata, report, recording).await;
    if report.json {
        report.counters(&endpoint.counters())?;
    }
    result
}

async fn converse(
    endpoint: &Endpoint,
    args: &ConnectArgs,
    target: Option<&Target>,
    pdata: &[u8],
    report: Report,
    recording: Recording,
) -> anyhow::Result<()> {
    let (mut stop, qpn) = (Stop::new()?, args.offer.qpn());
    let qp = args.offer.qp;
    let mut params = ConnectParams::new(qpn)
        .pdata(pdata)
        .traffic_class(args.traffic_class.unwrap_or(0))
        .initiator_depth(qp.initiator_depth)
        .responder_resources(qp.responder_resources)
        .retry_count(args.retry_count)
        .rnr_retry_count(qp.rnr_retry_count)
        .qp_type(qp.qp_type.unwrap_or_default());
    params = qp.psn.into_iter().fold(params, ConnectParams::psn);
    params = qp.mtu.into_iter().fold(params, ConnectParams::mtu);
    params = args.timeout.into_iter().fold(params, ConnectParams::timeout);
    let mut connecting = match target {
        Some(target) => endpoint.connect_to(target, &params),
        None => endpoint.connect(args.address, &params),
    };
    let cid = connecting.cid();
    if cid.is_some() {
        recording.keep()?;
    }
    let answer = async {
        tokio::select! {
            result = &mut connecting => result,
            never = say_if_unreachable(endpoint, cid) => match never {},
        }
    };
    let Some(result) = stop.unless_signalled(answer).await else {
        bail!("interrupted before {} answered", args.address);
    };
    let connection = match (result, cid) {
        (Ok(connection), _) => connection,
        (Err(Error::Ended(ending)), Some(cid)) => {
            // As text, the error line says it all, unless the peer had something to add.
            let has_words =
                ending.pdata.is_some_and(|pdata| pdata.data().iter().any(|&byte| byte != 0));
            if report.json || has_words {
                report.ended(endpoint, Subject { cid, peer: args.address }, ending.outcome)?;
            }
            return Err(Error::Ended(ending).into());
        }
        (Err(Error::Call(CallError::Invalid(why))), _) => {
            return Err(Misuse(why.into()).into());
        }
        (Err(error), _) => return Err(error.into()),
    };
    let subject = Subject { cid: connection.cid(), peer: args.address };
    report.offer(subject, connection.pdata())?;
    report.established(&connection, qpn)?;

    if !args.hold.is_zero() {
        stop.unless_signalled(tokio::time::timeout(args.hold, connection.disconnected())).await;
    }
    // Linux sends its DREP only when its application lets go, so none coming is no failure.
    let closing =
        tokio::time::timeout(args.timeout.unwrap_or(SHUTDOWN_LIMIT), connection.disconnect());
    let outcome = stop
        .unless_signalled(closing)
        .await
        .and_then(Result::ok)
        .unwrap_or(Ok(Outcome::Disconnected))?;
    let why = connection.disconnect_reason().unwrap_or(DisconnectReason::NoAnswer);
    report.closed(endpoint, subject, outcome, Some(why))?;
    match outcome {
        Outcome::Disconnected if why == DisconnectReason::Keepalive => {
            bail!(
                "{} stopped answering the keepalive: check the host and the network",
                args.address
            )
        }
        Outcome::Disconnected => Ok(()),
        outcome => bail!("the connection to {} ended: {outcome}", args.address),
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
