//! The conformance cases. Each expects what Linux does.

use std::time::Duration;

use rdma_cep::mad::{
    CommId, Kind, Mad, Mra, MraSubject, Qpn, Rej, RejSubject, RejectReason, ServiceId, TimeExponent,
};

use super::attempt::Attempt;
use super::case::{Case, cases};
use super::probe::{Halt, Probe, SLOW, describe};
use crate::output::text;

cases! {
    handshake: "a REQ gets a REP",
    tid: "the REP echoes the REQ's transaction ID",
    rtu: "the RTU stops the REP's repeats",
    disconnect: "a DREQ gets a DREP",
    unknown_service: "a REQ for a service with no listener gets REJ 8",
    repeated_req: "a repeated REQ opens no second connection",
    lost_rtu: "without an RTU, the same REP comes again",
    retry_timing: "the REP is repeated at the interval that the REQ names",
    retry_count: "the REP is repeated as often as the REQ allows",
    mra: "an MRA holds the REP's repeats back",
    withdrawal: "REJ 4 with only the GUID and our comm ID ends the connection",
    rejected_rep: "a REJ of the REP ends the connection",
    repeated_dreq: "a repeated DREQ gets the DREP again",
    unknown_dreq: "a DREQ for an unknown connection gets a DREP",
    wrong_qpn: "a DREQ that names another QP is dropped",
    stale_qpn: "a QPN that is offered twice gets REJ 10, and a DREQ on the old connection",
    bad_icrc: "a REQ with a wrong ICRC is dropped",
    class_version: "a REQ of another class version is dropped",
    reserved_bits: "reserved bits in a REQ are ignored",
}

/// The interval exponent of the cases that watch repeats: 537 ms, or 512 as Linux rounds it.
const BRISK: u8 = 17;
const INTERVAL: Duration = TimeExponent::masked(BRISK).duration();
/// Enough for two repeats, or for an answer that should not come.
const QUIET: Duration = Duration::from_millis(1200);

async fn established(probe: &mut Probe) -> Result<Attempt, Halt> {
    let mut attempt = probe.attempt(SLOW, 2);
    probe.request(&mut attempt).await?;
    probe.confirm(&attempt);
    Ok(attempt)
}

/// A connection whose REP has come, and will be repeated briskly.
async fn replied(probe: &mut Probe, retries: u8) -> Result<(Attempt, Mad), Halt> {
    let mut attempt = probe.attempt(BRISK, retries);
    let rep = probe.request(&mut attempt).await?;
    Ok((attempt, rep))
}

/// A connection whose REP has just been repeated, and how long it takes for two more to be missed.
/// Only then does silence prove that the repeats were stopped.
async fn repeating(probe: &mut Probe) -> Result<(Attempt, Duration), Halt> {
    let (attempt, _) = replied(probe, 7).await?;
    let (start, limit) = (probe.now(), probe.timeout.max(2 * probe.scaled(QUIET)));
    match probe.next(&attempt, limit).await {
        Some(mad) if mad.kind() == Kind::Rep => {
            Ok((attempt, probe.scaled(QUIET).max((probe.now() - start) * 9 / 4)))
        }
        _ => {
            probe.confirm(&attempt);
            Err(Halt::Skipped("the REP is never repeated, so there is nothing to stop"))
        }
    }
}

/// How long to wait for an answer that should not come.
fn quiet(probe: &Probe) -> Duration {
    probe.scaled(QUIET).max(probe.timeout / 5)
}

fn is_rej(reason: RejectReason) -> impl Fn(&Mad) -> bool {
    move |mad| {
        mad.get::<Rej>()
            .is_some_and(|rej| (rej.reason(), rej.subject()) == (reason, RejSubject::REQ))
    }
}

async fn dreq_gets_drep(probe: &mut Probe, attempt: &Attempt, what: &str) -> Result<(), Halt> {
    probe.send(what, attempt.dreq().as_bytes());
    let is_drep = |mad: &Mad| mad.kind() == Kind::Drep && mad.local_comm_id() == attempt.peer_id;
    probe.expect(attempt, "a DREP with the DREQ's comm IDs swapped", is_drep).await?;
    probe.forget(attempt);
    Ok(())
}

async fn handshake(probe: &mut Probe) -> Result<(), Halt> {
    let mut attempt = probe.attempt(SLOW, 2);
    probe.knock(&mut attempt).await?;
    probe.confirm(&attempt);
    Ok(())
}

async fn tid(probe: &mut Probe) -> Result<(), Halt> {
    let mut attempt = probe.attempt(SLOW, 2);
    let tid = attempt.req.set_tid(probe.random.u64(1..)).tid();
    let rep = probe.request(&mut attempt).await?;
    probe.confirm(&attempt);
    // A CM on umad cannot set the high half.
    if rep.tid() as u32 != tid as u32 {
        return probe.fail(
            &format!("a REP whose TID ends in {:08x}", tid as u32),
            format!("TID {:#018x}", rep.tid()),
        );
    }
    Ok(())
}

async fn rtu(probe: &mut Probe) -> Result<(), Halt> {
    let (attempt, quiet) = repeating(probe).await?;
    probe.confirm(&attempt);
    probe.expect_silence(&attempt, quiet, "no more REPs").await
}

async fn disconnect(probe: &mut Probe) -> Result<(), Halt> {
    let attempt = established(probe).await?;
    dreq_gets_drep(probe, &attempt, "a DREQ").await
}

async fn unknown_service(probe: &mut Probe) -> Result<(), Halt> {
    let mut attempt = probe.attempt(SLOW, 2);
    attempt.fields().set_service_id(ServiceId::new(0x10 << 56 | probe.random.u64(..1 << 48)));
    probe.track(&attempt, false);
    probe.send("a REQ for a random service ID", attempt.req.as_bytes());
    probe.expect(&attempt, "REJ 8 of the REQ", is_rej(RejectReason::INVALID_SERVICE_ID)).await?;
    probe.forget(&attempt);
    Ok(())
}

async fn repeated_req(probe: &mut Probe) -> Result<(), Halt> {
    let mut attempt = probe.attempt(SLOW, 2);
    let rep = probe.request(&mut attempt).await?;
    probe.send("the same REQ again", attempt.req.as_bytes());
    match probe.next(&attempt, quiet(probe)).await {
        Some(mad) if mad.message() != rep.message() => {
            probe.fail("nothing, or the same REP", describe(&mad))
        }
        _ => {
            probe.confirm(&attempt);
            Ok(())
        }
    }
}

async fn lost_rtu(probe: &mut Probe) -> Result<(), Halt> {
    let (attempt, rep) = replied(probe, 7).await?;
    probe.expect(&attempt, "the same REP again", |mad| mad.message() == rep.message()).await?;
    probe.confirm(&attempt);
    Ok(())
}

async fn retry_timing(probe: &mut Probe) -> Result<(), Halt> {
    let (attempt, _) = replied(probe, 7).await?;
    let (start, due) = (probe.now(), probe.scaled(INTERVAL));
    for _ in 0..3 {
        probe.expect(&attempt, "the REP again", |mad| mad.kind() == Kind::Rep).await?;
    }
    let interval = (probe.now() - start) / 3;
    probe.confirm(&attempt);
    if !(due * 2 / 3..due * 7 / 4).contains(&interval) {
        return probe.fail(
            &format!("a REP about every {}", text::time(due)),
            format!(
                "one every {}; if the design's clock is off on purpose, give a time scale",
                text::time(interval)
            ),
        );
    }
    Ok(())
}

async fn retry_count(probe: &mut Probe) -> Result<(), Halt> {
    let (attempt, _) = replied(probe, 2).await?;
    let (mut repeats, limit) = (0u32, probe.timeout.max(2 * probe.scaled(QUIET)));
    // A listener may say that it gives up, with a REJ.
    while repeats <= 2
        && probe.next(&attempt, limit).await.is_some_and(|mad| mad.kind() == Kind::Rep)
    {
        repeats += 1;
    }
    match repeats {
        2 => Ok(()),
        3 => probe.fail("2 repeats of the REP", "a third"),
        fewer => probe
            .fail("2 repeats of the REP", probe.instead_of_silence(text::count(fewer, "repeat"))),
    }
}

async fn mra(probe: &mut Probe) -> Result<(), Halt> {
    let (attempt, quiet) = repeating(probe).await?;
    let mut mra = Mra::default();
    mra.set_local_comm_id(attempt.id()).set_remote_comm_id(attempt.peer_id);
    mra.set_subject(MraSubject::REP).set_service_timeout(TimeExponent::masked(SLOW + 2));
    probe.send("an MRA that asks for 34 s", Mad::new(attempt.req.tid(), &mra).as_bytes());
    probe.expect_silence(&attempt, quiet, "no REP meanwhile").await?;
    probe.confirm(&attempt);
    Ok(())
}

async fn withdrawal(probe: &mut Probe) -> Result<(), Halt> {
    let (attempt, quiet) = repeating(probe).await?;
    probe.send("REJ 4 with remote comm ID 0", attempt.withdrawal().as_bytes());
    probe.expect_silence(&attempt, quiet, "no more REPs").await
}

async fn rejected_rep(probe: &mut Probe) -> Result<(), Halt> {
    let (attempt, quiet) = repeating(probe).await?;
    let mut rej = Rej::default();
    rej.set_local_comm_id(attempt.id()).set_remote_comm_id(attempt.peer_id);
    rej.set_subject(RejSubject::REP).set_reason(RejectReason::CONSUMER);
    probe.send("REJ 28 of the REP", Mad::new(attempt.req.tid(), &rej).as_bytes());
    probe.expect_silence(&attempt, quiet, "no more REPs").await
}

async fn repeated_dreq(probe: &mut Probe) -> Result<(), Halt> {
    let attempt = established(probe).await?;
    dreq_gets_drep(probe, &attempt, "a DREQ").await?;
    dreq_gets_drep(probe, &attempt, "the same DREQ again").await
}

async fn unknown_dreq(probe: &mut Probe) -> Result<(), Halt> {
    let attempt = Attempt { peer_id: CommId::new(probe.random.u32(1..)), ..probe.attempt(SLOW, 2) };
    dreq_gets_drep(probe, &attempt, "a DREQ with random comm IDs").await
}

async fn wrong_qpn(probe: &mut Probe) -> Result<(), Halt> {
    let attempt = established(probe).await?;
    let wrong = Attempt { peer_qpn: Qpn::masked(attempt.peer_qpn.get() ^ 0x80_0000), ..attempt };
    probe.send("a DREQ for another QPN", wrong.dreq().as_bytes());
    probe.expect_silence(&attempt, quiet(probe), "nothing").await?;
    dreq_gets_drep(probe, &attempt, "the right DREQ").await
}

async fn stale_qpn(probe: &mut Probe) -> Result<(), Halt> {
    let mut old = established(probe).await?;
    let mut new = probe.attempt(SLOW, 2);
    new.fields()
        .set_local_ca_guid(old.fields().local_ca_guid())
        .set_local_qpn(old.fields().local_qpn());
    // Linux takes MADs on several threads, so give the RTU time to arrive first.
    probe.expect_silence(&old, quiet(probe) / 4, "nothing").await?;
    probe.track(&new, false);
    probe.send("a new REQ with the same GUID and QPN", new.req.as_bytes());
    probe.expect(&new, "REJ 10 of the new REQ", is_rej(RejectReason::STALE_CONNECTION)).await?;
    probe.expect(&old, "a DREQ on the old connection", |mad| mad.kind() == Kind::Dreq).await?;
    [old, new].iter().for_each(|attempt| probe.forget(attempt));
    Ok(())
}

/// Silence proves something only if the same REQ, undamaged, is then answered.
async fn dropped_until_mended(probe: &mut Probe, attempt: &mut Attempt) -> Result<(), Halt> {
    probe.track(attempt, false);
    probe.expect_silence(attempt, quiet(probe), "nothing").await?;
    probe.request(attempt).await?;
    probe.confirm(attempt);
    Ok(())
}

async fn bad_icrc(probe: &mut Probe) -> Result<(), Halt> {
    let mut attempt = probe.attempt(SLOW, 2);
    probe.send_with_bad_icrc("a REQ with a wrong ICRC", &attempt.req);
    dropped_until_mended(probe, &mut attempt).await
}

async fn class_version(probe: &mut Probe) -> Result<(), Halt> {
    let mut attempt = probe.attempt(SLOW, 2);
    let mut bytes = *attempt.req.as_bytes();
    bytes[2] = 3;
    probe.send("a REQ of class version 3", &bytes);
    dropped_until_mended(probe, &mut attempt).await
}

async fn reserved_bits(probe: &mut Probe) -> Result<(), Halt> {
    let mut attempt = probe.attempt(SLOW, 2);
    let mut bytes = *attempt.req.as_bytes();
    // Offsets in the MAD: its header's, then the REQ's own, then the primary path's.
    let reserved = [
        (18, 0xff),
        (19, 0xff),
        (28, 0xff),
        (48, 0xff),
        (51, 0xff),
        (114, 0x0f),
        (115, 0xc0),
        (118, 0x07),
        (119, 0x07),
    ];
    reserved.into_iter().for_each(|(offset, bits)| bytes[offset] |= bits);
    probe.request_as(&mut attempt, "a REQ with reserved bits set", &bytes).await?;
    probe.confirm(&attempt);
    Ok(())
}
