//! Every cell of the protocol's two state tables, through the whole manager.
//!
//! A cell lists what happens: the new state if it changes, `>MESSAGE` for what is sent, `ev` for an
//! event, `dup` for a counted duplicate and `wait` for a timer that moves. `-` is nothing at all.

use rdma_cep::mad::{AprStatus, CommId, MraSubject, RejSubject, SidrStatus};

use crate::pair::*;

/// A CEP in the state of a row, and the comm IDs and QPN that its peer would address it by.
struct Row {
    side: Side,
    ours: CommId,
    theirs: CommId,
    qpn: Qpn,
    /// The peer's REQ and REP, where it has sent them.
    log: Vec<Mad>,
}

fn delay(side: &mut Side) {
    side.call(|m, now, cid| m.delay(now, cid, TimeExponent::masked(22), &[])).unwrap();
}

fn propose(side: &mut Side) -> Result<(), CallError> {
    side.call(|m, now, cid| m.propose_path(now, cid, &other_path(), &[]))
}

fn row(name: &str) -> Row {
    let (mut a, mut p) = match name {
        "req_sent" | "mra_req_rcvd" | "req_rcvd" | "mra_req_sent" | "idle" => requested(),
        "rep_rcvd" | "mra_rep_sent" | "rep_sent" | "mra_rep_rcvd" => replied(),
        "sidr_req_sent" | "sidr_req_rcvd" | "sidr_answered" => pair(),
        _ => established(),
    };
    match name {
        "mra_req_rcvd" | "mra_req_sent" => {
            delay(&mut p);
            pass(&mut p, Mra, &mut a);
        }
        "mra_rep_sent" | "mra_rep_rcvd" => {
            delay(&mut a);
            pass(&mut a, Mra, &mut p);
        }
        "dreq_sent" | "dreq_rcvd" | "timewait" => {
            a.disconnects();
            pass(&mut a, Dreq, &mut p);
        }
        "lap_sent" | "lap_rcvd" | "mra_lap_rcvd" | "mra_lap_sent" => {
            propose(&mut a).unwrap();
            pass(&mut a, Lap, &mut p);
        }
        "sidr_req_sent" | "sidr_req_rcvd" | "sidr_answered" => {
            p.listen(&ListenParams::new(ServiceId::udp(PORT)).lookups(true)).unwrap();
            a.look_up(PORT, &ResolveParams::new());
            pass(&mut a, SidrReq, &mut p);
        }
        _ => {}
    }
    match name {
        "idle" => a.rejects(),
        "timewait" => p.disconnects(),
        "sidr_answered" => {
            p.call(|m, now, cid| m.answer(now, cid, &AnswerParams::resolved(PASSIVE_QPN))).unwrap()
        }
        "mra_lap_rcvd" | "mra_lap_sent" => {
            delay(&mut p);
            pass(&mut p, Mra, &mut a);
        }
        // The peer's REP is made, and held back.
        "req_sent" | "mra_req_rcvd" => p.accepts(),
        _ => {}
    }
    for side in [&mut a, &mut p] {
        side.sent();
        side.events();
    }
    let passive = [
        "req_rcvd",
        "mra_req_sent",
        "rep_sent",
        "mra_rep_rcvd",
        "up_passive",
        "dreq_rcvd",
        "timewait",
        "lap_rcvd",
        "mra_lap_sent",
        "sidr_req_rcvd",
        "sidr_answered",
    ];
    let (side, peer, qpn) =
        if passive.contains(&name) { (p, a, PASSIVE_QPN) } else { (a, p, ACTIVE_QPN) };
    // A CEP that has not spoken has an ID that nobody knows.
    let id = |side: &Side| side.log.first().map_or(CommId::new(0x5555), Mad::local_comm_id);
    Row { ours: id(&side), theirs: id(&peer), qpn, log: peer.log, side }
}

fn message(row: &Row, column: &str) -> Mad {
    macro_rules! addressed {
        ($type:ident $($setters:tt)*) => {
            Mad::new(9, mad::$type::default().set_local_comm_id(row.theirs).set_remote_comm_id(row.ours) $($setters)*)
        };
    }
    let logged = |kind| row.log.iter().find(|mad| mad.kind() == kind).copied();
    match column {
        "REQ" => logged(Req).unwrap(),
        "SIDR_REQ" => logged(SidrReq).unwrap(),
        "REP" => logged(Rep).unwrap_or_else(|| addressed!(Rep)),
        "MRA_REQ" => addressed!(
            Mra.set_subject(MraSubject::REQ).set_service_timeout(TimeExponent::masked(23))
        ),
        "MRA_REP" => addressed!(
            Mra.set_subject(MraSubject::REP).set_service_timeout(TimeExponent::masked(23))
        ),
        "MRA_LAP" => addressed!(
            Mra.set_subject(MraSubject::LAP).set_service_timeout(TimeExponent::masked(23))
        ),
        "REJ" => addressed!(Rej.set_subject(RejSubject::OTHER).set_reason(RejectReason::CONSUMER)),
        "REJ_10" => addressed!(Rej.set_reason(RejectReason::STALE_CONNECTION)),
        "RTU" => addressed!(Rtu),
        "DREQ" => addressed!(Dreq.set_remote_qpn(row.qpn)),
        "DREP" => addressed!(Drep),
        "LAP" => addressed!(Lap),
        "APR" => addressed!(Apr),
        "SIDR_REP" => Mad::new(9, mad::SidrRep::default().set_request_id(row.ours)),
        other => panic!("{other}"),
    }
}

/// What `act` does to the row's CEP, in the words of a cell. It returns `false` if refused.
fn observe(row: &mut Row, act: impl FnOnce(&mut Row) -> bool) -> String {
    let cid = row.side.cid();
    let duplicates =
        |side: &Side| Kind::ALL.iter().map(|&kind| side.count(Counter::Dup(kind))).sum::<u64>();
    let before = (row.side.state(cid), duplicates(&row.side), row.side.poll_timeout());
    let mut words = if act(row) { Vec::new() } else { vec!["no".to_owned()] };
    let side = &mut row.side;
    match side.state(cid) {
        Ok(state) if Ok(state) != before.0 => words.push(format!("{state:?}")),
        Ok(_) if side.poll_timeout() != before.2 => words.push("wait".into()),
        _ => {}
    }
    for mad in side.sent() {
        words.push(format!(
            ">{}{}",
            mad.kind(),
            mad.get::<mad::Rej>().map_or(String::new(), |rej| format!(
                "{}:{}",
                rej.reason().get(),
                rej.subject().get()
            ))
        ));
    }
    words.extend(side.events().iter().map(|_| "ev".into()));
    words.extend((before.1..duplicates(side)).map(|_| "dup".into()));
    if words.is_empty() { "-".into() } else { words.join(" ") }
}

/// Checks each cell but those marked `.`, which the peer has no means to reach.
fn check(table: &str, act: impl Fn(&mut Row, &str) -> bool) {
    let mut lines =
        table.trim().lines().map(|line| line.split('|').map(str::trim).collect::<Vec<_>>());
    let (columns, mut wrong) = (lines.next().unwrap(), Vec::new());
    for cells in lines {
        assert_eq!(cells.len(), columns.len(), "{}", cells[0]);
        for (column, cell) in columns.iter().zip(&cells).skip(1).filter(|(_, cell)| **cell != ".") {
            let seen = observe(&mut row(cells[0]), |row| act(row, column));
            wrong.extend(
                (seen != *cell).then(|| format!("{} x {column}: {seen:?}, not {cell:?}", cells[0])),
            );
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

fn receive(row: &mut Row, column: &str) -> bool {
    let mad = message(row, column);
    row.side.hears(&mad);
    true
}

#[test]
fn each_state_and_each_message_of_the_handshake() {
    check(
        "
        state        | REQ          | MRA_REQ | MRA_REP | REJ         | REJ_10      | REP            | RTU            | DREQ              | DREP
        idle         | .            | -       | -       | -           | -           | -              | -              | >DREP dup         | -
        req_sent     | .            | wait ev | -       | Closed ev   | Timewait ev | RepReceived ev | -              | >DREP dup         | -
        mra_req_rcvd | .            | dup     | -       | Closed ev   | Timewait ev | RepReceived ev | -              | >DREP dup         | -
        rep_rcvd     | .            | -       | -       | Timewait ev | Timewait ev | >MRA dup       | dup            | -                 | -
        mra_rep_sent | .            | -       | -       | Timewait ev | Timewait ev | >MRA dup       | dup            | -                 | -
        req_rcvd     | >MRA dup     | -       | -       | -           | -           | -              | -              | >DREP dup         | -
        mra_req_sent | >MRA dup     | -       | -       | Timewait ev | Timewait ev | dup            | dup            | -                 | -
        rep_sent     | >REP dup     | -       | wait ev | Timewait ev | Timewait ev | dup            | Established ev | DreqReceived ev   | -
        mra_rep_rcvd | >REP dup     | -       | dup     | Timewait ev | Timewait ev | dup            | Established ev | DreqReceived ev   | -
        up_active    | .            | -       | -       | Timewait ev | Timewait ev | >RTU dup       | dup            | DreqReceived ev   | -
        up_passive   | dup          | -       | -       | Timewait ev | Timewait ev | dup            | dup            | DreqReceived ev   | -
        dreq_sent    | .            | -       | -       | Timewait ev | Timewait ev | >RTU dup       | dup            | Timewait >DREP ev | Timewait ev
        dreq_rcvd    | dup          | -       | -       | -           | -           | dup            | dup            | dup               | -
        timewait     | >REJ10:0 dup | -       | -       | -           | -           | dup            | dup            | >DREP dup         | dup
        ",
        receive,
    );
}

#[test]
fn each_state_and_each_message_of_alternate_paths() {
    check(
        "
        state        | LAP      | APR     | MRA_LAP | REJ         | DREQ
        req_sent     | -        | -       | -       | .           | .
        rep_sent     | -        | -       | -       | .           | .
        rep_rcvd     | -        | -       | -       | .           | .
        up_passive   | ev       | -       | -       | Timewait ev | DreqReceived ev
        lap_sent     | -        | wait ev | wait ev | Timewait ev | DreqReceived ev
        mra_lap_rcvd | -        | wait ev | dup     | Timewait ev | DreqReceived ev
        lap_rcvd     | >MRA dup | -       | -       | Timewait ev | DreqReceived ev
        mra_lap_sent | >MRA dup | -       | -       | Timewait ev | DreqReceived ev
        dreq_sent    | -        | -       | -       | .           | .
        dreq_rcvd    | -        | -       | -       | .           | .
        timewait     | -        | -       | -       | .           | .
        ",
        receive,
    );
}

#[test]
fn each_state_and_each_message_of_look_ups() {
    check(
        "
        state         | SIDR_REQ      | SIDR_REP  | MRA_REQ | REJ | REP | RTU | DREP
        sidr_req_sent | .             | Closed ev | -       | -   | -   | -   | -
        sidr_req_rcvd | dup           | -         | -       | -   | -   | -   | -
        sidr_answered | >SIDR_REP dup | -         | -       | -   | -   | -   | -
        req_sent      | .             | -         | .       | .   | .   | .   | .
        up_active     | .             | -         | .       | .   | .   | .   | .
        ",
        receive,
    );
}

fn call(row: &mut Row, column: &str) -> bool {
    let side = &mut row.side;
    let result = match column {
        "accept" => side.call(|m, now, cid| m.accept(now, cid, &AcceptParams::new(PASSIVE_QPN))),
        "confirm" => side.call(|m, now, cid| m.confirm(now, cid, &[])),
        "reject" => side.call(|m, now, cid| m.reject(now, cid, &RejectParams::new())),
        "delay" => side.call(|m, now, cid| m.delay(now, cid, TimeExponent::masked(22), &[])),
        "notify" => side.call(Manager::notify_established),
        "disconnect" => side.call(|m, now, cid| m.disconnect(now, cid, &[])),
        "answer" => {
            side.call(|m, now, cid| m.answer(now, cid, &AnswerParams::resolved(PASSIVE_QPN)))
        }
        "propose" => propose(side),
        "answer_path" => side.call(|m, now, cid| m.answer_path(now, cid, AprStatus::SUCCESS, &[])),
        "migrate" => side.call(Manager::migrate),
        "refuse" => side
            .call(|m, now, cid| m.answer(now, cid, &AnswerParams::unresolved(SidrStatus::NO_QP))),
        "destroy" => side.call(Manager::destroy),
        "timer" => return side.poll_timeout().is_some() && !side.waits().is_zero(),
        "exhaust" => {
            let state = (side.is_in(), side.count(Counter::Timeout(Lap)));
            while side.poll_timeout().is_some()
                && (side.is_in(), side.count(Counter::Timeout(Lap))) == state
            {
                side.sent();
                side.waits();
            }
            return true;
        }
        other => panic!("{other}"),
    };
    assert!(matches!(result, Ok(()) | Err(CallError::WrongState { .. })), "{result:?}");
    result.is_ok()
}

#[test]
fn each_state_and_each_call() {
    check(
        "
        state         | accept       | confirm             | reject                | delay | notify         | disconnect     | answer                | propose   | answer_path | migrate
        idle          | no           | no                  | no                    | no    | -              | -              | no                    | no        | no          | no
        req_sent      | no           | no                  | Closed >REJ4:2 ev     | no    | no             | no             | no                    | no        | no          | no
        mra_req_rcvd  | no           | no                  | Closed >REJ4:2 ev     | no    | no             | no             | no                    | no        | no          | no
        req_rcvd      | RepSent >REP | no                  | Timewait >REJ28:0 ev  | >MRA  | no             | no             | no                    | no        | no          | no
        mra_req_sent  | RepSent >REP | no                  | Timewait >REJ28:0 ev  | >MRA  | no             | no             | no                    | no        | no          | no
        rep_sent      | no           | no                  | Timewait >REJ28:2 ev  | no    | Established ev | no             | no                    | no        | no          | no
        mra_rep_rcvd  | no           | no                  | Timewait >REJ28:2 ev  | no    | Established ev | no             | no                    | no        | no          | no
        rep_rcvd      | no           | Established >RTU ev | Timewait >REJ28:1 ev  | >MRA  | no             | no             | no                    | no        | no          | no
        mra_rep_sent  | no           | Established >RTU ev | Timewait >REJ28:1 ev  | >MRA  | no             | no             | no                    | no        | no          | no
        up_active     | no           | no                  | no                    | no    | -              | DreqSent >DREQ | no                    | wait >LAP | no          | no
        up_passive    | no           | no                  | no                    | no    | -              | DreqSent >DREQ | no                    | no        | no          | no
        lap_sent      | no           | no                  | no                    | no    | -              | DreqSent >DREQ | no                    | no        | no          | no
        lap_rcvd      | no           | no                  | no                    | >MRA  | -              | DreqSent >DREQ | no                    | no        | >APR        | no
        dreq_sent     | no           | no                  | no                    | no    | -              | -              | no                    | no        | no          | no
        dreq_rcvd     | no           | no                  | no                    | no    | -              | Timewait >DREP | no                    | no        | no          | no
        timewait      | no           | no                  | no                    | no    | -              | -              | no                    | no        | no          | no
        sidr_req_sent | no           | no                  | no                    | no    | no             | no             | no                    | no        | no          | no
        sidr_req_rcvd | no           | no                  | no                    | no    | no             | no             | Timewait >SIDR_REP ev | no        | no          | no
        ",
        call,
    );
}

#[test]
fn each_state_and_its_timer_and_its_destroy() {
    check(
        "
        state         | timer          | exhaust             | destroy   | refuse
        idle          | no             | -                   | -         | no
        req_sent      | wait >REQ      | Closed >REJ4:2 ev   | >REJ4:2   | no
        mra_req_rcvd  | wait >REQ      | Closed >REJ4:2 ev   | >REJ4:2   | no
        req_rcvd      | no             | -                   | >REJ28:0  | no
        mra_req_sent  | no             | -                   | >REJ28:0  | no
        rep_sent      | wait >REP      | Timewait >REJ4:2 ev | >REJ28:2  | no
        mra_rep_rcvd  | wait >REP      | Timewait >REJ4:2 ev | >REJ28:2  | no
        rep_rcvd      | no             | -                   | >REJ28:1  | no
        mra_rep_sent  | no             | -                   | >REJ28:1  | no
        up_active     | no             | -                   | >DREQ     | no
        lap_sent      | wait >LAP      | wait ev             | >DREQ     | no
        lap_rcvd      | no             | -                   | >DREQ     | no
        dreq_sent     | wait >DREQ     | Timewait ev         | -         | no
        dreq_rcvd     | no             | -                   | >DREP     | no
        timewait      | Closed ev      | Closed ev           | -         | no
        sidr_req_sent | wait >SIDR_REQ | Closed ev           | -         | no
        sidr_req_rcvd | no             | -                   | >SIDR_REP | Timewait >SIDR_REP ev
        sidr_answered | Closed         | Closed              | -         | no
        ",
        call,
    );
}

#[test]
fn a_listener_takes_only_requests_and_only_destroy() {
    let mut p = Side::new(2, 1, Config::default());
    let listener = p.listen_on(PORT);
    assert_eq!((p.state(listener), p.get_pdata(listener)), (Ok(State::Listening), Ok(None)));
    assert!(matches!(
        p.disconnect(NOW, listener, &[]),
        Err(CallError::WrongState { state: State::Listening, .. })
    ));

    let mut a = Side::new(1, 2, Config::default());
    a.open(1);
    assert_eq!(pass(&mut a, Req, &mut p), [EventKind::Request]);
    p.destroy(NOW, listener).unwrap();
    assert_eq!(p.is_in(), State::ReqReceived, "a request that was seen outlives its listener");
    a.open(2);
    pass(&mut a, Req, &mut p);
    assert_eq!(reason(&p.sends(Rej)), (8, RejSubject::REQ));
}
