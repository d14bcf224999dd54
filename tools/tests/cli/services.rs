//! What `explain` reads in the services' private data, and in the first data packets.

use serde_json::{Value, json};

use crate::decode::{number, shown, tshark};
use crate::encode::encoded;
use crate::explain::{stories, told_of};
use crate::forms::{Frame, frames_of, pcap};
use crate::run::*;

fn explained(name: &str) -> Vec<Value> {
    Ran::of(cepctl("explain --json").arg(service_capture(name))).json()
}

#[test]
fn each_service_is_recognised_and_a_healthy_connection_has_no_finding() {
    for (name, service, request, reply) in [
        (
            "nvme-connect",
            "nvme",
            json!({"qid": 1, "cntlid": 1, "hrqsize": 128, "hsqsize": 127}),
            json!({"crqsize": 128}),
        ),
        ("nvme-no-pdata", "nvme", json!({"qid": 0, "hsqsize": 0}), json!({"crqsize": 1})),
        (
            "nfs-connect",
            "nfs",
            json!({"version": 1, "flags": 1, "send_size": 4096}),
            json!({"flags": 0, "receive_size": 4096}),
        ),
        ("nfs-no-pdata", "nfs", json!({"magic": "00000000"}), json!({"magic": "f6ab0e18"})),
        ("iser-login", "iser", json!({"flags": 0x80}), json!({"flags": 0x80})),
        (
            "srp-login",
            "srp",
            json!({"max_request": 8260, "immediate_offset": 68}),
            json!({"request_limit": 128, "max_request": 8276}),
        ),
        (
            "rds-connect",
            "rds",
            json!({"sender": "192.0.2.3", "minor_mask": 3}),
            json!({"sender": "192.0.2.2", "major_version": 3}),
        ),
        ("rsocket-connect", "rsockets", json!({"credits": 384}), json!({"buffer_length": 524_288})),
        ("tos", "", json!({}), json!({})),
        ("rc-good", "", json!({}), json!({})),
    ] {
        let lines = explained(name);
        let last = lines.last().unwrap();
        assert_eq!(
            (&lines[0]["findings"], last["service"].as_str().unwrap_or("")),
            (&json!({}), service),
            "{name}"
        );
        for (key, fields) in [("service_request", request), ("service_reply", reply)] {
            for (field, value) in fields.as_object().unwrap() {
                assert_eq!(&last[key][field], value, "{name}: {field}");
            }
        }
    }
}

#[test]
fn a_service_that_only_its_port_speaks_for_is_called_a_guess() {
    assert_eq!(
        ["iser-login", "nfs-connect"].map(|name| explained(name)[1]["service_is_guess"].clone()),
        [1, 0]
    );
    for command in ["decode", "explain"] {
        let text = |name| Ran::of(cepctl(command).arg(service_capture(name))).stdout;
        assert!(
            text("iser-login").contains("guess") && !text("nfs-connect").contains("guess"),
            "{command}"
        );
    }
}

#[test]
fn each_fault_is_told_with_its_values() {
    for (name, story, words) in [
        (
            "nvme-wrong-nqn",
            "disconnected service_refused",
            "frame 8, with status type 1, code 0x82: an invalid parameter at offset 256",
        ),
        (
            "nvme-reject-recfmt",
            "rejected application_rejected",
            "2, an unknown record format; the request has recfmt 1",
        ),
        (
            "nvme-reject-hsqsize",
            "rejected application_rejected",
            "4, a bad send queue size (HSQSIZE); the request has qid 0 and hsqsize 127",
        ),
        (
            "srp-reject-target",
            "rejected application_rejected",
            "0x10003, the target port ID is not this target's; the request has target_port 000000fffe000002000000fffe000009",
        ),
        (
            "srp-reject-length",
            "rejected application_rejected",
            "0x10002, the largest request is out of range; the request has max_request 0",
        ),
        (
            "rds-reject",
            "rejected application_rejected",
            "1, the version is incompatible; the request has major_version 9",
        ),
        (
            "rc-psn-ahead",
            "disconnected psn_mismatch nak",
            "PSN 0xd1fdca, and its peer expects 0xd1fdc5: that is 5 ahead",
        ),
        (
            "rc-psn-behind",
            "disconnected psn_mismatch never_acknowledged",
            "5 behind, so its packets are taken for duplicates",
        ),
        (
            "rc-bad-icrc",
            "disconnected data_bad_icrc never_acknowledged",
            "wrong ICRC, from frame 4 on",
        ),
        (
            "rc-wrong-qpn",
            "disconnected data_to_wrong_qpn never_acknowledged",
            "QPN 0x19, not to 0x18",
        ),
    ] {
        let lines = explained(name);
        assert_eq!(stories(&lines), [story], "{name}");
        assert!(
            lines[1]["findings"].to_string().contains(words),
            "{name}: {}",
            lines[1]["findings"]
        );
    }
}

/// NVMe's are the only private data that tshark reads.
#[test]
fn nvmes_fields_agree_with_tshark() {
    let mut compared = 0;
    for name in ["nvme-connect", "nvme-no-pdata", "nvme-reject-recfmt", "nvme-reject-hsqsize"] {
        let Some(theirs) = tshark(&service_capture(name)) else { return };
        let ours = Ran::of(cepctl("decode --json").arg(service_capture(name))).json();
        for (ours, layers) in ours.iter().zip(&theirs) {
            let part = ours["message"].as_str().unwrap().to_lowercase().replace("rep", "rsp");
            for (field, value) in ours["service_fields"].as_object().into_iter().flatten() {
                let field = format!("nvme-rdma.cm.{part}.{}", field.replace("reason", "status"));
                if let Some(shown) = shown(layers, &field) {
                    assert_eq!(number(&shown), value.as_u64(), "{name}: {field}");
                    compared += 1;
                }
            }
        }
    }
    assert!(compared >= 10, "{compared}");
}

#[test]
fn services_with_no_capture_here_are_known_by_their_port_or_their_mark() {
    let tcp = |port: u64| 0x0106_0000 | port;
    let ip_header = format!("0040{}", "00".repeat(34));
    for (service_id, pdata, service) in [
        (tcp(445), ip_header.clone(), "smb"),
        (tcp(1), ip_header + "911be90b1200", "lustre"),
        (1 << 60 | 0x48, "000000480000fff4".into(), "ipoib"),
    ] {
        let req = json!({"message": "REQ", "service_id": service_id, "pdata": pdata});
        assert_eq!(
            run_on("decode --json", &encoded(&req.to_string())).json()[0]["service"],
            service
        );
    }
}

#[test]
fn private_data_never_looks_like_a_number() {
    let text = Ran::of(cepctl("explain").arg(service_capture("nvme-reject-recfmt"))).stdout;
    assert!(text.contains("[00 00 02]") && !text.contains("0x000002"), "{text}");
}

/// A healthy connection, with `change` made to its first SEND.
fn with_first_send(change: impl FnOnce(&mut Vec<u8>)) -> Vec<Frame> {
    let mut frames = frames_of(&service_capture("rc-good"));
    change(&mut frames[3].bytes);
    frames
}

#[test]
fn data_that_does_not_keep_to_the_handshake_is_named() {
    const BTH: usize = 42;
    // A SEND that has more to come must fill the MTU.
    assert_eq!(told_of(&with_first_send(|send| send[BTH] = 0)), ["disconnected data_mtu"]);
    assert_eq!(
        told_of(&with_first_send(|send| send[15] = 104)),
        ["disconnected data_traffic_class"]
    );
    // A switch may set the congestion bits.
    assert_eq!(told_of(&with_first_send(|send| send[15] = 3)), ["disconnected"]);
    let own_psn = with_first_send(|send| send[BTH + 9..BTH + 12].copy_from_slice(&[0, 4, 0x56]));
    assert!(run_on("explain", &pcap(&own_psn, 1)).stdout.contains("its own starting PSN"));
}

#[test]
fn data_that_the_capture_missed_or_cut_is_no_fault() {
    let frames = frames_of(&service_capture("tos"));
    for missed in 3..frames.len() - 2 {
        assert_eq!(told_of(&[&frames[..missed], &frames[missed + 1..]].concat()), ["disconnected"]);
    }
    let nvme = frames_of(&service_capture("nvme-connect"));
    let snapped = crate::forms::pcap_as(&nvme, 1, false, false, 330);
    assert_eq!(stories(&run_on("explain --json", &snapped).lines()), ["established"; 2]);
}
