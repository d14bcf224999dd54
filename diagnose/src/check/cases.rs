//! The conformance cases. Each expects what Linux does.

use std::io;
use std::time::{Duration, Instant};

use rdma_cep::mad::{
    CommId, Kind, Mad, Mra, MraSubject, Qpn, Rej, RejSubject, RejectReason, ServiceId, TimeExponent,
};

use super::attempt::Attempt;
use super::probe::{Failure, Halt, Probe, describe};
use crate::output::text;

/// One test of another CM.
pub struct Case {
    /// What `--case` takes.
    pub name: &'static str,
    /// What is expected, in words.
    pub rule: &'static str,
    pub(super) run: fn(&mut Probe) -> Result<(), Halt>,
}

impl Case {
    /// Runs the case, then closes whatever it left open. `None` means that it was skipped.
    pub fn run(&self, probe: &mut Probe) -> io::Result<Option<Result<(), Failure>>> {
        probe.run(self.run)
    }
}

macro_rules! cases {
    ($($name:ident: $rule:literal,)*) => {
        /// The cases, in the order in which to run them.
        pub const CASES: &[Case] = &[$(Case { name: stringify!($name), rule: $rule, run: $name },)*];
    };
}
pub(super) use cases;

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
/// So long that no repeat disturbs a case, and so few that a lost goodbye costs the listener little.
const SLOW: u8 = 21;
const INTERVAL: Duration = TimeExponent::masked(BRISK).duration();
/// Enough for two repeats, or for an answer that should not come.
const QUIET: Duration = Duration::from_millis(1200);

fn established(probe: &mut Probe) -> Result<Attempt, Halt> {
    let mut attempt = probe.attempt(SLOW, 2);
    probe.request(&mut attempt)?;
    probe.confirm(&attempt)?;
    Ok(attempt)
}

/// A connection whose REP has come, and will be repeated briskly.
fn replied(probe: &mut Probe, retries: u8) -> Result<(Attempt, Mad), Halt> {
    let mut attempt = probe.attempt(BRISK, retries);
    let rep = probe.request(&mut attempt)?;
    Ok((attempt, rep))
}

fn is_rej(reason: RejectReason) -> impl Fn(&Mad) -> bool {
    move |mad| {
        mad.get::<Rej>()
            .is_some_and(|rej| (rej.reason(), rej.subject()) == (reason, RejSubject::REQ))
    }
}

fn dreq_gets_drep(probe: &mut Probe, attempt: &Attempt, what: &str) -> Result<(), Halt> {
    probe.send(what, attempt.dreq().as_bytes())?;
    let is_drep = |mad: &Mad| mad.kind() == Kind::Drep && mad.local_comm_id() == attempt.peer_id;
    probe.expect(attempt, "a DREP with the DREQ's comm IDs swapped", is_drep)?;
    probe.forget(attempt);
    Ok(())
}

fn handshake(probe: &mut Probe) -> Result<(), Halt> {
    let mut attempt = probe.attempt(SLOW, 2);
    probe.knock(&attempt)?;
    probe.request(&mut attempt)?;
    Ok(probe.confirm(&attempt)?)
}

fn tid(probe: &mut Probe) -> Result<(), Halt> {
    let mut attempt = probe.attempt(SLOW, 2);
    let tid = attempt.req.set_tid(fastrand::u64(1..)).tid();
    let rep = probe.request(&mut attempt)?;
    probe.confirm(&attempt)?;
    // A CM on umad cannot set the high half.
    if rep.tid() as u32 != tid as u32 {
        return probe.fail(
            &format!("a REP whose TID ends in {:08x}", tid as u32),
            format!("TID {:#018x}", rep.tid()),
        );
    }
    Ok(())
}

fn rtu(probe: &mut Probe) -> Result<(), Halt> {
    let (attempt, _) = replied(probe, 7)?;
    probe.confirm(&attempt)?;
    probe.expect_silence(&attempt, QUIET, "no more REPs")
}

fn disconnect(probe: &mut Probe) -> Result<(), Halt> {
    let attempt = established(probe)?;
    dreq_gets_drep(probe, &attempt, "a DREQ")
}

fn unknown_service(probe: &mut Probe) -> Result<(), Halt> {
    let mut attempt = probe.attempt(SLOW, 2);
    attempt.fields().set_service_id(ServiceId::new(0x10 << 56 | fastrand::u64(..1 << 48)));
    probe.track(&attempt, false);
    probe.send("a REQ for a random service ID", attempt.req.as_bytes())?;
    probe.expect(&attempt, "REJ 8 of the REQ", is_rej(RejectReason::INVALID_SERVICE_ID))?;
    probe.forget(&attempt);
    Ok(())
}

fn repeated_req(probe: &mut Probe) -> Result<(), Halt> {
    let mut attempt = probe.attempt(SLOW, 2);
    let rep = probe.request(&mut attempt)?;
    probe.send("the same REQ again", attempt.req.as_bytes())?;
    match probe.next(&attempt, QUIET)? {
        Some(mad) if mad.message() != rep.message() => {
            probe.fail("nothing, or the same REP", describe(&mad))
        }
        _ => Ok(probe.confirm(&attempt)?),
    }
}

fn lost_rtu(probe: &mut Probe) -> Result<(), Halt> {
    let (attempt, rep) = replied(probe, 7)?;
    probe.expect(&attempt, "the same REP again", |mad| mad.message() == rep.message())?;
    Ok(probe.confirm(&attempt)?)
}

fn retry_timing(probe: &mut Probe) -> Result<(), Halt> {
    let (attempt, _) = replied(probe, 7)?;
    let start = Instant::now();
    for _ in 0..3 {
        probe.expect(&attempt, "the REP again", |mad| mad.kind() == Kind::Rep)?;
    }
    let interval = start.elapsed() / 3;
    probe.confirm(&attempt)?;
    if !(INTERVAL * 2 / 3..INTERVAL * 7 / 4).contains(&interval) {
        return probe.fail(
            &format!("a REP about every {}", text::time(INTERVAL)),
            format!("one every {}", text::time(interval)),
        );
    }
    Ok(())
}

fn retry_count(probe: &mut Probe) -> Result<(), Halt> {
    let (attempt, _) = replied(probe, 2)?;
    let mut repeats = 0u32;
    // A listener may say that it gives up, with a REJ.
    while repeats <= 2
        && probe.next(&attempt, 2 * QUIET)?.is_some_and(|mad| mad.kind() == Kind::Rep)
    {
        repeats += 1;
    }
    match repeats {
        2 => Ok(()),
        3 => probe.fail("2 repeats of the REP", "a third"),
        fewer => probe.fail("2 repeats of the REP", text::count(fewer, "repeat")),
    }
}

fn mra(probe: &mut Probe) -> Result<(), Halt> {
    let (attempt, _) = replied(probe, 7)?;
    let mut mra = Mra::default();
    mra.set_local_comm_id(attempt.id()).set_remote_comm_id(attempt.peer_id);
    mra.set_subject(MraSubject::REP).set_service_timeout(TimeExponent::masked(SLOW));
    probe.send("an MRA that asks for 8.6 s", Mad::new(attempt.req.tid(), &mra).as_bytes())?;
    probe.expect_silence(&attempt, QUIET, "no REP meanwhile")?;
    Ok(probe.confirm(&attempt)?)
}

fn withdrawal(probe: &mut Probe) -> Result<(), Halt> {
    let (attempt, _) = replied(probe, 7)?;
    probe.send("REJ 4 with remote comm ID 0", attempt.withdrawal().as_bytes())?;
    probe.expect_silence(&attempt, QUIET, "no more REPs")
}

fn rejected_rep(probe: &mut Probe) -> Result<(), Halt> {
    let (attempt, _) = replied(probe, 7)?;
    let mut rej = Rej::default();
    rej.set_local_comm_id(attempt.id()).set_remote_comm_id(attempt.peer_id);
    rej.set_subject(RejSubject::REP).set_reason(RejectReason::CONSUMER);
    probe.send("REJ 28 of the REP", Mad::new(attempt.req.tid(), &rej).as_bytes())?;
    probe.expect_silence(&attempt, QUIET, "no more REPs")
}

fn repeated_dreq(probe: &mut Probe) -> Result<(), Halt> {
    let attempt = established(probe)?;
    dreq_gets_drep(probe, &attempt, "a DREQ")?;
    dreq_gets_drep(probe, &attempt, "the same DREQ again")
}

fn unknown_dreq(probe: &mut Probe) -> Result<(), Halt> {
    let attempt = Attempt { peer_id: CommId::new(fastrand::u32(1..)), ..probe.attempt(SLOW, 2) };
    dreq_gets_drep(probe, &attempt, "a DREQ with random comm IDs")
}

fn wrong_qpn(probe: &mut Probe) -> Result<(), Halt> {
    let attempt = established(probe)?;
    let wrong = Attempt { peer_qpn: Qpn::masked(attempt.peer_qpn.get() ^ 0x80_0000), ..attempt };
    probe.send("a DREQ for another QPN", wrong.dreq().as_bytes())?;
    probe.expect_silence(&attempt, QUIET, "nothing")
}

fn stale_qpn(probe: &mut Probe) -> Result<(), Halt> {
    let mut old = established(probe)?;
    let mut new = probe.attempt(SLOW, 2);
    new.fields()
        .set_local_ca_guid(old.fields().local_ca_guid())
        .set_local_qpn(old.fields().local_qpn());
    // Linux takes MADs on several threads, so give the RTU time to arrive first.
    probe.expect_silence(&old, QUIET / 4, "nothing")?;
    probe.track(&new, false);
    probe.send("a new REQ with the same GUID and QPN", new.req.as_bytes())?;
    probe.expect(&new, "REJ 10 of the new REQ", is_rej(RejectReason::STALE_CONNECTION))?;
    probe.expect(&old, "a DREQ on the old connection", |mad| mad.kind() == Kind::Dreq)?;
    [old, new].iter().for_each(|attempt| probe.forget(attempt));
    Ok(())
}

/// Silence proves something only if the same REQ, undamaged, is then answered.
fn dropped_until_mended(probe: &mut Probe, attempt: &mut Attempt) -> Result<(), Halt> {
    probe.track(attempt, false);
    probe.expect_silence(attempt, QUIET, "nothing")?;
    probe.request(attempt)?;
    Ok(probe.confirm(attempt)?)
}

fn bad_icrc(probe: &mut Probe) -> Result<(), Halt> {
    let mut attempt = probe.attempt(SLOW, 2);
    probe.send_with_bad_icrc("a REQ with a wrong ICRC", &attempt.req)?;
    dropped_until_mended(probe, &mut attempt)
}

fn class_version(probe: &mut Probe) -> Result<(), Halt> {
    let mut attempt = probe.attempt(SLOW, 2);
    let mut bytes = *attempt.req.as_bytes();
    bytes[2] = 3;
    probe.send("a REQ of class version 3", &bytes)?;
    dropped_until_mended(probe, &mut attempt)
}

fn reserved_bits(probe: &mut Probe) -> Result<(), Halt> {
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
    probe.request_as(&mut attempt, "a REQ with reserved bits set", &bytes)?;
    Ok(probe.confirm(&attempt)?)
}
