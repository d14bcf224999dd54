//! `explain`, on real captures and on ones that were changed to tell another story.

use std::io::Write;
use std::process::Stdio;

use serde_json::Value;

use crate::encode::encoded;
use crate::forms::{Frame, own_frames, pcap};
use crate::run::*;

/// Each connection's outcome, then the names of its findings.
pub(crate) fn stories(lines: &[Value]) -> Vec<String> {
    let story = |line: &Value| {
        let findings = line["findings"]
            .as_array()
            .unwrap()
            .iter()
            .map(|finding| finding["name"].as_str().unwrap());
        [line["outcome"].as_str().unwrap()]
            .into_iter()
            .chain(findings)
            .collect::<Vec<_>>()
            .join(" ")
    };
    assert_eq!(lines[0]["connections"], lines.len() - 1);
    lines[1..].iter().map(story).collect()
}

pub(crate) fn told_of(frames: &[Frame]) -> Vec<String> {
    stories(&run_on("explain --json", &pcap(frames, 1)).json())
}

#[test]
fn our_capture_tells_its_eleven_stories() {
    let expected = [
        "disconnected",
        "rejected application_rejected",
        "rejected no_listener",
        "disconnected slow_listener",
        "rejected application_rejected",
        "disconnected",
        "disconnected superseded",
        "rejected stale_qpn",
        "resolved",
        "not_resolved no_listener",
        "disconnected",
    ];
    assert_eq!(told_of(&own_frames()), expected);
}

#[test]
fn other_peoples_captures_tell_theirs() {
    for (name, expected) in [
        (
            "ib-erf-2008-ipoib-cm.pcap",
            &["established", "established", "established data_before_rtu"][..],
        ),
        ("rocev2-rxe-rping.pcap", &["disconnected"]),
        ("rocev2-rxe-perftest-crossed-dreq.pcap", &["disconnected", "disconnected crossed_dreqs"]),
    ] {
        if let Some(file) = foreign_capture(name) {
            assert_eq!(stories(&Ran::of(cepctl("explain --json").arg(file)).json()), expected);
        }
    }
}

#[test]
fn lost_repeated_and_late_messages_are_named() {
    let frames = own_frames();
    let pick = |indexes: &[usize]| {
        let in_turn = |(&index, turn): (&usize, u64)| Frame {
            micros: frames[0].micros + turn * 50_000,
            ..frames[index].clone()
        };
        indexes.iter().zip(0..).map(in_turn).collect::<Vec<_>>()
    };
    let mut late = pick(&[0, 1, 2, 3, 4]);
    late[4].micros += 12_000_000;
    for (frames, expected) in [
        (pick(&[0, 0, 0]), "unanswered no_answer"),
        (pick(&[0, 0, 1, 2]), "established repeated_request"),
        (pick(&[0, 1, 2, 1, 2]), "established lost_rtu"),
        (pick(&[0, 1]), "half_open no_rtu"),
        (pick(&[0, 1, 1, 1]), "half_open lost_rtu"),
        (pick(&[0, 1, 3, 4]), "disconnected no_rtu"),
        (pick(&[0, 1, 2, 3, 3]), "disconnected no_drep"),
        (late, "disconnected late_drep"),
        (pick(&[0, 1, 2, 3, 4, 3, 4]), "disconnected"),
        (pick(&[0, 1, 2, 3, 4, 3, 4, 3, 4, 3, 4, 3, 4, 3, 4]), "disconnected lost_drep"),
        // An MRA that comes after the REP shows no slow listener.
        (pick(&[9, 12, 11, 13]), "established"),
        (pick(&[3, 4]), "disconnected no_request"),
        (pick(&[37, 38, 40, 39]), "established data_before_rtu"),
    ] {
        assert_eq!(told_of(&frames), [expected]);
    }
}

#[test]
fn hex_is_given_no_times() {
    let hex = run_on("encode", b"{\"message\": \"DREQ\"}\n{\"message\": \"DREP\"}").stdout;
    let told = run_on("explain", hex.as_bytes()).stdout;
    assert!(told.contains("DREP") && !told.contains("0 us"), "{told}");
}

#[test]
fn a_req_that_linux_would_drop_or_refuse_says_why() {
    const PAYLOAD: usize = 86;
    for (offset, value, words) in [
        (57, 1, "drop the REQ in frame 1 in silence: the Q_Key"),
        (45, 1, "drop the REQ in frame 1 in silence: the BTH's P_Key"),
        (PAYLOAD + 49, 1, "REJ 12: the REQ's P_Key"),
        (PAYLOAD + 87, 9, "REJ 12: the REQ's remote GID"),
        (PAYLOAD + 71, 9, "send its reply to the local GID"),
        (PAYLOAD + 97, 1, "REJ 18"),
        (PAYLOAD + 140, 1, "REJ 28: the IP CM header's version"),
        (PAYLOAD + 156, 127, "REJ 28: the IP CM header names the source 127."),
        (PAYLOAD + 175, 9, "REJ 28: the IP CM header asks for"),
        (321, 0, "ICRC of frame 1 is wrong"),
    ] {
        let mut req = own_frames().swap_remove(0);
        req.bytes[offset] = value;
        let text = run_on("explain", &pcap(&[req], 1)).stdout;
        assert!(text.contains(words), "{words}: {text}");
    }
}

#[test]
fn ten_thousand_connections_stay_readable() {
    let file = tempfile::NamedTempFile::new().unwrap();
    run(&format!(
        "bench --cycles 10000 --window 64 --no-early-repeats --json --pcap {}",
        file.path().display()
    ))
    .json();
    let text = Ran::of(cepctl("explain").arg(file.path())).stdout;
    assert!(
        text.starts_with("10,000 connections in 50,000 CM messages: 10000 disconnected.")
            && text.lines().count() < 250,
        "{text}"
    );
}

#[test]
fn a_peers_bytes_cannot_become_markup_in_the_svg() {
    let (mut frames, svg) = (own_frames(), tempfile::NamedTempFile::new().unwrap());
    frames[18].bytes[170..][..12].copy_from_slice(b"<script>&\x07hi");
    assert_eq!(
        run_on(&format!("explain --svg {}", svg.path().display()), &pcap(&frames, 1)).status,
        0
    );
    let picture = std::fs::read_to_string(svg).unwrap();
    assert!(
        picture.contains(r"&lt;script&gt;&amp;\x07hi")
            && picture.matches("Connection ").count() >= 11
    );
}

#[test]
fn copies_of_a_packet_are_not_repeats_but_a_true_repeat_still_is() {
    let frames = own_frames();
    let later = |frame: &Frame, micros| Frame { micros: frame.micros + micros, ..frame.clone() };
    let routed = |frame: &Frame| {
        let mut copy = later(frame, 4);
        // Other MAC addresses, and one less to live.
        copy.bytes[..12].fill(2);
        let is_ipv4 = copy.bytes[14] >> 4 == 4;
        copy.bytes[if is_ipv4 { 22 } else { 21 }] -= 1;
        [frame.clone(), copy]
    };
    let twice: Vec<_> = frames.iter().flat_map(routed).collect();
    assert_eq!(told_of(&twice), told_of(&frames));
    assert_eq!(run_on("explain --json", &pcap(&twice, 1)).json()[0]["copies"], 64);

    let repeated = [
        frames[0].clone(),
        later(&frames[0], 500_000),
        later(&frames[1], 500_000),
        later(&frames[2], 500_000),
    ];
    assert_eq!(
        told_of(&repeated.each_ref().map(routed).concat()),
        ["established repeated_request"]
    );
}

#[test]
fn one_direction_is_named_and_what_was_answered_is_inferred() {
    let frames = own_frames();
    let sent_by = |side: &Frame| {
        let is_its = |frame: &&Frame| frame.bytes[26..30] == side.bytes[26..30];
        frames[..5].iter().filter(is_its).cloned().collect::<Vec<_>>()
    };
    for side in &frames[..2] {
        assert_eq!(told_of(&sent_by(side)), ["disconnected one_direction"]);
    }
}

#[test]
fn a_packet_that_was_answered_was_not_dropped_whatever_its_icrc() {
    let mut frames = own_frames()[..3].to_vec();
    frames[0].bytes[318..].fill(0);
    frames[2].bytes[318..].fill(0);
    assert_eq!(told_of(&frames), ["established bad_icrc"]);
    assert!(!run_on("explain", &pcap(&frames, 1)).stdout.contains("drops"));
}

#[test]
fn hosts_that_share_a_guid_are_named() {
    let talk = r#"
        {"message": "REQ", "source": "192.0.2.3", "local_comm_id": 1, "local_ca_guid": 7, "local_qpn": 5}
        {"message": "REP", "source": "192.0.2.2", "destination": "192.0.2.3", "local_comm_id": 9, "remote_comm_id": 1}
        {"message": "RTU", "source": "192.0.2.3", "local_comm_id": 1, "remote_comm_id": 9}
        {"message": "REQ", "source": "192.0.2.4", "local_comm_id": 2, "local_ca_guid": 7, "local_qpn": 5}
        {"message": "REJ", "source": "192.0.2.2", "destination": "192.0.2.4", "remote_comm_id": 2, "reason": 10}"#;
    let lines = run_on("explain --json --finding shared_guid", &encoded(talk)).json();
    let last = lines.last().unwrap();
    let finding =
        last["findings"].as_array().unwrap().iter().find(|it| it["name"] == "shared_guid");
    assert!(finding.unwrap()["text"].as_str().unwrap().contains("192.0.2.3"), "{last}");
}

#[test]
fn filters_choose_connections() {
    let count = |filter: &str| {
        Ran::of(cepctl(&format!("explain --json {filter}")).arg(own_capture())).json().len() - 1
    };
    let filters = [
        "--outcome rejected",
        "--outcome rejected --finding no_listener",
        "--port 51784",
        "--host 192.0.2.9",
        "--service nvme",
    ];
    assert_eq!(filters.map(count), [4, 1, 1, 0, 0]);
    assert_eq!(Ran::of(cepctl("explain --finding stale-qpn").arg(own_capture())).status, 2);
    assert!((1..11).contains(&count("--host 192.0.2.2")));
}

#[test]
fn five_thousand_failures_read_as_three_causes() {
    let attempt = |id: usize| {
        let ids = format!(r#""local_comm_id": {id}, "local_qpn": {id}"#);
        let req = format!(r#"{{"message": "REQ", "time": {id}, {ids}}}"#);
        let from = r#""source": "192.0.2.2", "destination": "192.0.2.1""#;
        let reason = [8, 8, 8, 28, 3][id % 5];
        format!(
            r#"{req} {{"message": "REJ", "time": {id}.1, {from}, "remote_comm_id": {id}, "reason": {reason}}}"#
        )
    };
    let capture = encoded(&(1..=5000).map(attempt).collect::<String>());
    let summary = run_on("explain --json --limit 0", &capture).json().remove(0);
    let causes = summary["causes"].as_array().unwrap().iter().map(|cause| &cause["connections"]);
    assert_eq!(causes.collect::<Vec<_>>(), [3000, 1000, 1000]);
    assert!(run_on("explain", &capture).stdout.contains("3,000 connections to 192.0.2.2"));
}

#[test]
fn ctrl_c_prints_what_was_read() {
    let mut explain = cepctl("explain --json");
    let mut explain = Background::start(explain.stdin(Stdio::piped()).stderr(Stdio::null()));
    // More than a pipe holds, so the reading has begun once all is written.
    let (frames, mut input) = (own_frames(), explain.child.stdin.take().unwrap());
    input.write_all(&pcap(&[&frames[..], &vec![frames[50].clone(); 20_000]].concat(), 1)).unwrap();
    explain.signal(rustix::process::Signal::INT);
    assert_eq!(explain.lines.take().unwrap().count(), 12);
    assert_eq!(explain.child.wait().unwrap().code(), Some(1));
}
