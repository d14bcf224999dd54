//! The cases for a CM that connects to us. Each takes its next connection, and expects what Linux does.

use std::time::Duration;

use rdma_cep::mad::{
    CommId, Dreq, Kind, Mad, Mra, MraSubject, Rej, RejSubject, RejectReason, Rep, Req,
    TimeExponent, linux,
};

use super::attempt::qpn_from;
use super::case::{Case, cases};
use super::probe::{Halt, Probe, describe, objected};

cases! {
    client_handshake: "a REP gets an RTU that names both comm IDs",
    client_request: "Linux would take the REQ",
    client_lost_req: "without an answer, the same REQ comes again",
    client_mra: "an MRA holds the REQ's repeats back, and a late REP gets its RTU",
    client_stray_rep: "a REP for another comm ID gets no RTU",
    client_repeated_rep: "a repeated REP gets the RTU again",
    client_rejected: "a REJ stops the REQ's repeats",
    client_disconnect: "a DREQ gets a DREP",
    client_unknown_dreq: "a DREQ for an unknown connection gets a DREP",
}

/// A client's connection, and our name for it.
struct Client {
    req: Mad,
    id: CommId,
}

impl Client {
    async fn take(probe: &mut Probe) -> Result<Self, Halt> {
        Ok(Self { req: probe.await_request().await?, id: CommId::new(probe.random.u32(1..)) })
    }

    fn fields(&self) -> &Req {
        self.req.get().expect("a client begins with a REQ")
    }

    /// Longer than the client waits before it repeats its REQ. Linux adds the packets' lives.
    fn interval_and_a_half(&self, probe: &Probe) -> Duration {
        let (timeout, lives) =
            (self.fields().remote_response_timeout(), self.fields().primary_path().ack_timeout());
        probe.scaled((timeout.duration() + lives.duration()).min(Duration::from_secs(80)) * 3 / 2)
    }

    fn rep(&self, probe: &mut Probe) -> Mad {
        let mut rep = Rep::default();
        rep.set_local_comm_id(self.id).set_remote_comm_id(self.req.local_comm_id());
        rep.set_local_qpn(qpn_from(&mut probe.random)).set_local_ca_guid(probe.guid);
        *Mad::new(self.req.tid(), &rep).set_pdata(&probe.pdata).expect("its length was checked")
    }

    fn dreq(&self, remote_id: CommId) -> Mad {
        let mut dreq = Dreq::default();
        dreq.set_local_comm_id(self.id)
            .set_remote_comm_id(remote_id)
            .set_remote_qpn(self.fields().local_qpn());
        Mad::new(!self.req.tid(), &dreq)
    }

    /// The client's next message that is one of `kinds`, and about this connection.
    async fn next(&self, probe: &mut Probe, kinds: &[Kind], limit: Duration) -> Option<Mad> {
        let is_ours = |mad: &Mad| {
            mad.local_comm_id() == self.req.local_comm_id() || mad.remote_comm_id() == self.id
        };
        probe.next_that(|mad| is_ours(mad) && kinds.contains(&mad.kind()), limit).await
    }

    async fn gets_rtu(&self, probe: &mut Probe, what: &str, rep: &Mad) -> Result<(), Halt> {
        probe.send(what, rep.as_bytes());
        let ids = (self.req.local_comm_id(), self.id);
        match self.next(probe, &[Kind::Rtu, Kind::Rej], probe.timeout).await {
            Some(mad)
                if mad.kind() == Kind::Rtu
                    && (mad.local_comm_id(), mad.remote_comm_id()) == ids =>
            {
                Ok(())
            }
            other => probe.fail(
                "an RTU with both comm IDs",
                other.as_ref().map_or_else(|| probe.instead_of_silence("nothing".into()), describe),
            ),
        }
    }

    /// Accepts, and has the connection closed after the case.
    async fn accept(&self, probe: &mut Probe) -> Result<Mad, Halt> {
        let rep = self.rep(probe);
        probe.goodbye = Some(self.dreq(self.req.local_comm_id()));
        self.gets_rtu(probe, "a REP", &rep).await.and(Ok(rep))
    }

    fn rej(&self) -> Mad {
        let mut rej = Rej::default();
        rej.set_remote_comm_id(self.req.local_comm_id()).set_subject(RejSubject::REQ);
        Mad::new(self.req.tid(), rej.set_reason(RejectReason::CONSUMER))
    }

    /// Waits for the REQ's first repeat, and gives the time in which another would come. Only then
    /// does silence prove that the repeats were stopped.
    async fn repeats(&self, probe: &mut Probe) -> Result<Duration, Halt> {
        let (start, usual) = (probe.now(), self.interval_and_a_half(probe));
        if self.next(probe, &[Kind::Req], usual + probe.timeout).await.is_none() {
            probe.goodbye = Some(self.rej());
            return Err(Halt::Skipped("the REQ is never repeated, so there is nothing to stop"));
        }
        Ok(usual.max((probe.now() - start) * 3 / 2))
    }

    async fn stays_silent(&self, probe: &mut Probe, time: Duration) -> Result<(), Halt> {
        // A client that repeats early may have sent a copy before our message reached it.
        let end = probe.now() + time / 8;
        while self.next(probe, &[Kind::Req], end.saturating_sub(probe.now())).await.is_some() {}
        match self.next(probe, &[Kind::Req], time).await {
            Some(_) => probe.fail("no more REQs", "the REQ again"),
            None => Ok(()),
        }
    }

    async fn gets_drep(
        &self,
        probe: &mut Probe,
        what: &str,
        remote_id: CommId,
    ) -> Result<(), Halt> {
        probe.send(what, self.dreq(remote_id).as_bytes());
        match self.next(probe, &[Kind::Drep], probe.timeout).await {
            Some(drep) if (drep.local_comm_id(), drep.remote_comm_id()) == (remote_id, self.id) => {
                Ok(())
            }
            other => probe.fail(
                "a DREP with the DREQ's comm IDs swapped",
                other.as_ref().map_or_else(|| probe.instead_of_silence("nothing".into()), describe),
            ),
        }
    }
}

async fn client_handshake(probe: &mut Probe) -> Result<(), Halt> {
    Client::take(probe).await?.accept(probe).await.map(drop)
}

async fn client_request(probe: &mut Probe) -> Result<(), Halt> {
    let client = Client::take(probe).await?;
    client.accept(probe).await?;
    let (source, destination) = (probe.route.remote_gid.ip(), probe.route.local_gid.ip());
    match linux::against_request(source, destination, &client.req).next() {
        Some(objection) => probe.fail("a REQ that Linux would take", objected("one", objection)),
        None => Ok(()),
    }
}

async fn client_lost_req(probe: &mut Probe) -> Result<(), Halt> {
    let client = Client::take(probe).await?;
    let again =
        client.next(probe, &[Kind::Req], client.interval_and_a_half(probe) + probe.timeout).await;
    client.accept(probe).await?;
    match again {
        Some(again) if again.message() == client.req.message() => Ok(()),
        Some(_) => probe.fail("the same REQ again", "one that differs"),
        None => probe.fail("the same REQ again", probe.instead_of_silence("nothing".into())),
    }
}

async fn client_mra(probe: &mut Probe) -> Result<(), Halt> {
    let (client, mut mra) = (Client::take(probe).await?, Mra::default());
    let quiet = client.repeats(probe).await?;
    mra.set_local_comm_id(client.id).set_remote_comm_id(client.req.local_comm_id());
    mra.set_subject(MraSubject::REQ).set_service_timeout(TimeExponent::masked(25));
    probe.send("an MRA", Mad::new(client.req.tid(), &mra).as_bytes());
    let silence = client.stays_silent(probe, quiet).await;
    silence.and(client.accept(probe).await.map(drop))
}

async fn client_stray_rep(probe: &mut Probe) -> Result<(), Halt> {
    let client = Client::take(probe).await?;
    let mut stray = client.rep(probe);
    let other = CommId::new(!client.req.local_comm_id().get());
    stray.get_mut::<Rep>().expect("it was made as one").set_remote_comm_id(other);
    probe.send("a REP for another comm ID", stray.as_bytes());
    let answer = client.next(probe, &[Kind::Rtu], probe.timeout / 5).await;
    let accepted = client.accept(probe).await.map(drop);
    answer.map_or(accepted, |_| probe.fail("nothing", "an RTU"))
}

async fn client_repeated_rep(probe: &mut Probe) -> Result<(), Halt> {
    let client = Client::take(probe).await?;
    let rep = client.accept(probe).await?;
    match client.gets_rtu(probe, "the same REP again", &rep).await {
        // Once it has disconnected, Linux repeats nothing either.
        Err(_) if client.next(probe, &[Kind::Dreq], Duration::ZERO).await.is_some() => {
            Err(Halt::Skipped("the client disconnected first"))
        }
        result => result,
    }
}

async fn client_rejected(probe: &mut Probe) -> Result<(), Halt> {
    let client = Client::take(probe).await?;
    let quiet = client.repeats(probe).await?;
    probe.send("a REJ", client.rej().as_bytes());
    client.stays_silent(probe, quiet).await
}

async fn client_disconnect(probe: &mut Probe) -> Result<(), Halt> {
    let client = Client::take(probe).await?;
    client.accept(probe).await?;
    probe.goodbye = None;
    match client.gets_drep(probe, "a DREQ", client.req.local_comm_id()).await {
        // It disconnected first, and has had our DREP. Linux then ignores a DREQ.
        Err(_) if client.next(probe, &[Kind::Dreq], Duration::ZERO).await.is_some() => {
            Err(Halt::Skipped("the client disconnected first"))
        }
        result => result,
    }
}

async fn client_unknown_dreq(probe: &mut Probe) -> Result<(), Halt> {
    let client = Client::take(probe).await?;
    probe.goodbye = Some(client.rej());
    let id = CommId::new(probe.random.u32(1..));
    client.gets_drep(probe, "a DREQ for a random comm ID", id).await
}
