//! `cepctl listen`.

use std::sync::Arc;
use std::time::Duration;

use rdma_cep::mad::Kind;
use rdma_cep::{AcceptParams, Config, Endpoint, Listener, Outcome, Qpn, RejectParams, Request};
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::link::{self, Side};
use super::metrics;
use super::report::{Report, Subject};
use super::runtime::{SHUTDOWN_LIMIT, Stop};
use crate::cli::{ListenArgs, next_qpn};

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
    config.keepalive = args.offer.keepalive;
    let endpoint = Endpoint::on_tokio(
        link::open_provider(&args.offer, Side::Listening(args.address))?,
        config,
    )?;
    let listener = endpoint.listen(args.address)?;
    let counted = endpoint.clone();
    let metrics = args.metrics.map(|address| metrics::serve(address, move || counted.counters()));
    let metrics = metrics.transpose()?;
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
                tasks.spawn(answer(Arc::clone(service), request?, qpn));
                qpn = next_qpn(qpn);
            }
        }
    }
    Ok(())
}

/// There is one of these tasks for each request, and it is as large as all that it holds while it
/// waits. So it reads the private data by cid, which keeps no copy, and is not an `async fn`, which
/// would hold its arguments twice.
fn answer(
    service: Arc<Service>,
    request: Request,
    qpn: Qpn,
) -> impl Future<Output = anyhow::Result<()>> {
    let subject = Subject { cid: request.cid(), peer: request.peer_addr() };
    async move {
        let Service { endpoint, report, pdata, .. } = &*service;
        if let Some(offered) = endpoint.get_pdata_of(subject.cid, Kind::Req)? {
            report.offer(subject, &offered)?;
        }
        if let Some(delay) = service.delay {
            let mut closing = service.closing.subscribe();
            let _ =
                Box::pin(tokio::time::timeout(delay, closing.wait_for(|closing| *closing))).await;
        }
        if service.reject {
            request.reject(&RejectParams::new().pdata(pdata))?;
            return Ok(report.ended(endpoint, subject, Outcome::Cancelled)?);
        }
        let connection = {
            // The wait holds the cid, and with it the data of a REJ.
            let mut accepting = request.accept(&AcceptParams::new(qpn).pdata(pdata));
            match (&mut accepting).await {
                Ok(connection) => connection,
                Err(error) => {
                    return Ok(report.ended(endpoint, subject, error.outcome().ok_or(error)?)?);
                }
            }
        };
        report.established(&connection, qpn)?;
        let outcome = connection.disconnected().await?;
        Ok(report.closed(endpoint, subject, outcome, connection.disconnect_reason())?)
    }
}
