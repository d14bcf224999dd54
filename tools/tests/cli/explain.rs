//! `explain`, on real captures and on ones that were changed to tell another story.

use serde_json::Value;

use crate::forms::{Frame, own_frames, pcap};
use crate::run::*;

/// Each connection's outcome, then the names of its findings.
fn stories(lines: &[Value]) -> Vec<String> {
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

fn told_of(frames: &[Frame]) -> Vec<String> {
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
    let pick =
        |indexes: &[usize]| indexes.iter().map(|&index| frames[index].clone()).collect::<Vec<_>>();
    let mut late = pick(&[0, 1, 2, 3, 4]);
    late[4].micros += 12_000_000;
    for (frames, expected) in [
        (pick(&[0, 0, 0]), "unanswered no_answer"),
        (pick(&[0, 0, 1, 2]), "established repeated_request"),
        (pick(&[0, 1, 2, 1, 2]), "established lost_rtu"),
        (pick(&[0, 1, 1, 1]), "half_open lost_rtu"),
        (pick(&[0, 1, 3, 4]), "disconnected lost_rtu"),
        (pick(&[0, 1, 2, 3, 3]), "disconnected no_drep"),
        (late, "disconnected late_drep"),
        (pick(&[3, 4]), "disconnected no_request"),
        (pick(&[37, 38, 40, 39]), "established data_before_rtu"),
    ] {
        assert_eq!(told_of(&frames), [expected]);
    }
}

#[test]
fn a_req_that_linux_would_drop_or_refuse_says_why() {
    const PAYLOAD: usize = 86;
    for (offset, value, words) in [
        (57, 1, "drop this request in silence: its Q_Key"),
        (45, 1, "drop this request in silence: the packet's P_Key"),
        (PAYLOAD + 49, 1, "REJ 12: its P_Key"),
        (PAYLOAD + 87, 9, "REJ 12: its remote GID"),
        (PAYLOAD + 71, 9, "send its reply to the local GID"),
        (PAYLOAD + 97, 1, "REJ 18"),
        (PAYLOAD + 140, 1, "REJ 28: the IP CM header's version"),
        (PAYLOAD + 156, 127, "REJ 28: its IP CM header names the source 127."),
        (PAYLOAD + 175, 9, "REJ 28: its IP CM header asks for"),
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
    run(&format!("bench --cycles 10000 --window 64 --json --pcap {}", file.path().display()))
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
