//! `cepctl listen`.

use std::sync::Arc;
use std::time::Duration;

use rdma_cep::mad::Kind;
use rdma_cep::{AcceptParams, Config, Endpoint, Listener, Outcome, Qpn, RejectParams, Request};
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::cli::{ListenArgs, next_qpn};
use crate::link::{self, Side};
use crate::metrics;
use crate::report::{Report, Subject};
use crate::runtime::{SHUTDOWN_LIMIT, Stop};

/// How each request is answered.
struct Service {
    endpoint: Endpoint,
    report: Report,
    pdata: Vec<u8>,
    reject: bool,
    delay: Option<Duration>,
    /// Cuts the delays short.
    closing: watch::Sender<bool>,
}

type Tasks = JoinSet<anyhow::Result<()>>;

pub(crate) async fn run(args: ListenArgs) -> anyhow::Result<()> {
    let answer = if args.reject { Kind::Rej } else { Kind::Rep };
    let pdata = args.offer.pdata(answer, answer.pdata_len())?;
    let mut config = Config::default();
    config.backlog = args.backlog.map_or(config.backlog, |backlog| backlog as usize);
    let endpoint = Endpoint::on_tokio(
        link::open_provider(&args.offer, Side::Listening(args.address))?,
        config,
    )?;
    let listener = endpoint.listen(args.address)?;
    let metrics =
        args.metrics.map(|address| metrics::serve(address, endpoint.clone())).transpose()?;
    let mut stop = Stop::new()?;
    let report = Report { json: args.offer.json };
    report.listening(listener.local_addr(), metrics)?;

    let closing = watch::Sender::new(false);
    let service = Arc::new(Service {
        endpoint,
        report,
        pdata,
        reject: args.reject,
        delay: args.delay,
        closing,
    });
    let mut tasks = Tasks::new();
    let served = stop.unless_signalled(serve(&service, &listener, &args, &mut tasks)).await;

    // A second signal ends the wait for peers that do not answer.
    stop.unless_signalled(async {
        let closed = service.endpoint.shutdown(SHUTDOWN_LIMIT);
        service.closing.send_replace(true);
        while tasks.join_next().await.is_some() {}
        closed.await
    })
    .await;
    report.counters(&service.endpoint.counters())?;
    served.unwrap_or(Ok(()))
}

/// Returns once `--count` requests have ended.
async fn serve(
    service: &Arc<Service>,
    listener: &Listener,
    args: &ListenArgs,
    tasks: &mut Tasks,
) -> anyhow::Result<()> {
    let (mut qpn, mut ended) = (args.offer.qpn(), 0);
    while Some(ended) != args.count {
        tokio::select! {
            biased;
            Some(result) = tasks.join_next() => {
                result??;
                ended += 1;
            }
            request = listener.request() => {
                tasks.spawn(answer(Arc::clone(service), Box::new(request?), qpn));
                qpn = next_qpn(qpn);
            }
        }
    }
    Ok(())
}

/// A task is as large as all that it ever holds, and there is one for each request, hence the box.
async fn answer(service: Arc<Service>, request: Box<Request>, qpn: Qpn) -> anyhow::Result<()> {
    let Service { endpoint, report, pdata, .. } = &*service;
    let subject = Subject { cid: request.cid(), peer: request.peer_addr() };
    report.offer(subject, request.pdata())?;
    if let Some(delay) = service.delay {
        let _ =
            tokio::time::timeout(delay, service.closing.subscribe().wait_for(|closing| *closing))
                .await;
    }
    if service.reject {
        request.reject(&RejectParams::new().pdata(pdata))?;
        return Ok(report.ended(endpoint, subject, Outcome::Cancelled)?);
    }
    let mut accepting = request.accept(&AcceptParams::new(qpn).pdata(pdata));
    match (&mut accepting).await {
        Ok(connection) => {
            report.established(&connection, qpn)?;
            Ok(report.ended(endpoint, subject, connection.disconnected().await?)?)
        }
        Err(error) => Ok(report.ended(endpoint, subject, error.outcome().ok_or(error)?)?),
    }
}
