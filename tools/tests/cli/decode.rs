//! `decode`, and the codec under it, against tshark.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::Stdio;

use rdma_cep::mad::roce::{Flow, Packet};
use rdma_cep::mad::{Mad, Message};
use serde_json::Value;

use crate::forms::{self, own_frames, pcap};
use crate::run::*;

/// For each message: tshark's name for it, then our field and tshark's, in pairs. The word of the
/// flow label and the packet rate is left out: tshark 4.0 takes 12 bits for the label, and reads the
/// rate from the label's first byte.
const FIELDS: [(&str, &str, &str); 6] = [
    (
        "REQ",
        "req",
        "local_comm_id . service_id .serviceid local_ca_guid .localcaguid local_qkey .localqkey local_qpn .localqpn \
         responder_resources .responderres initiator_depth .initdepth remote_response_timeout .remoteresptout \
         transport_type .transpsvctype flow_control .e2eflowctrl starting_psn .startpsn \
         local_response_timeout .localresptout retry_count .retrcount pkey .pkey mtu .pppmtu \
         rnr_retry_count .rnrretrcount max_cm_retries .maxcmretr srq .srq primary_path_local_lid .prim_locallid \
         primary_path_remote_lid .prim_remotelid \
         primary_path_traffic_class .prim_tfcclass primary_path_hop_limit .prim_hoplim \
         primary_path_service_level .prim_sl primary_path_subnet_local .prim_subnetlocal \
         primary_path_ack_timeout .prim_localacktout \
         primary_path_local_gid .prim_localgid primary_path_remote_gid .prim_remotegid pdata .private",
    ),
    (
        "REP",
        "rep",
        "local_comm_id . remote_comm_id .remotecommid local_qkey .localqkey local_qpn .localqpn starting_psn .startpsn \
         responder_resources .respres initiator_depth .initdepth target_ack_delay .tgtackdelay failover .failoveracc \
         flow_control .e2eflowctrl rnr_retry_count .rnrretrcount srq .srq local_ca_guid .localcaguid pdata .private",
    ),
    ("RTU", "rtu", "local_comm_id .localcommid remote_comm_id .remotecommid pdata .private"),
    (
        "REJ",
        "rej",
        "local_comm_id .localcommid remote_comm_id .remotecommid subject .msgrej reason .reason pdata .private",
    ),
    ("DREQ", "dreq", "local_comm_id .localcommid remote_comm_id .remotecommid pdata .private"),
    ("DREP", "drsp", "local_comm_id .localcommid remote_comm_id .remotecommid pdata .private"),
];

/// Every field that tshark shows, frame by frame.
pub(crate) fn tshark(file: &Path) -> Option<Vec<Value>> {
    let output = tool(
        "tshark",
        ["-r", file.to_str().unwrap(), "-Y", "infiniband.mad.mgmtclass == 7", "-T", "ek"],
    )?;
    let lines = output.lines().map(|line| serde_json::from_str::<Value>(&line.unwrap()).unwrap());
    Some(lines.filter_map(|line| line.get("layers").cloned()).collect())
}

pub(crate) fn shown(layers: &Value, field: &str) -> Option<String> {
    let layer = field.split('.').next().unwrap();
    let value = layers[layer].get(format!("{layer}_{}", field.replace('.', "_")))?;
    Some(value.as_str().map_or_else(|| value.to_string(), Into::into))
}

pub(crate) fn number(text: &str) -> Option<u64> {
    text.strip_prefix("0x")
        .map_or_else(|| text.parse().ok(), |hex| u64::from_str_radix(hex, 16).ok())
}

/// Compares every message of `file`, and says how many there were.
fn agrees_with_tshark(file: &Path) -> Option<usize> {
    let (ours, theirs) = (Ran::of(cepctl("decode --json").arg(file)).json(), tshark(file)?);
    assert_eq!(ours.len(), theirs.len());
    for (ours, layers) in ours.iter().zip(&theirs) {
        let text =
            |name: &str| ours[name].as_str().map_or_else(|| ours[name].to_string(), Into::into);
        let same_number = |name: &str, field: &str| {
            assert_eq!(
                number(&text(name)),
                shown(layers, field).and_then(|own| number(&own)),
                "{field} of {ours}"
            )
        };
        same_number("frame", "frame.number");
        same_number("tid", "infiniband.mad.transactionid");
        let kind =
            rdma_cep::mad::Kind::ALL.iter().find(|kind| kind.name() == ours["message"]).unwrap();
        assert_eq!(
            (number(&shown(layers, "infiniband.mad.attributeid").unwrap()), &ours["icrc"]),
            (Some(*kind as u64), &"good".into())
        );

        let Some((_, prefix, pairs)) = FIELDS.iter().find(|(name, ..)| *name == kind.name()) else {
            // tshark knows no fields of an MRA or of SIDR, and shows their bytes.
            let data = shown(layers, "infiniband.mad.data").unwrap().replace(':', "");
            let first_id = ours
                [if kind.name() == "SIDR_REP" { "remote_comm_id" } else { "local_comm_id" }]
            .as_u64()
            .unwrap();
            assert!(
                data.starts_with(&format!("{first_id:08x}")) && data.ends_with(&text("pdata")),
                "{ours}"
            );
            continue;
        };
        for pair in pairs.split_whitespace().collect::<Vec<_>>().chunks(2) {
            let (name, field) =
                (pair[0], format!("infiniband.cm.{prefix}{}", pair[1].trim_end_matches('.')));
            if name.ends_with("_gid") {
                let gid = shown(layers, &field).or_else(|| {
                    Some(format!("::ffff:{}", shown(layers, &format!("{field}_ipv4"))?))
                });
                assert_eq!(Some(text(name)), gid);
            } else if name == "pdata" && ours.get("port").is_some() {
                let [source, port] =
                    ["ip_source_port", "port"].map(|name| ours[name].as_u64().unwrap());
                assert_eq!(
                    ours["primary_path_flow_label"],
                    (31 * source + port) & 0xfffff,
                    "as Linux makes it"
                );
                same_number("ip_source_port", "infiniband.cm.req.ip_cm.sport");
                same_number("port", "infiniband.cm.req.serviceid.dport");
                let ip = |end| {
                    [4, 6].iter().find_map(|version| {
                        shown(layers, &format!("infiniband.cm.req.ip_cm.{end}{version}"))
                    })
                };
                assert_eq!(
                    [ip("sip"), ip("dip")],
                    ["ip_source", "ip_destination"].map(|name| Some(text(name)))
                );
                assert_eq!(
                    shown(layers, "infiniband.cm.req.ip_cm.private").unwrap().replace(':', ""),
                    text(name)[72..]
                );
            } else if name == "pdata" {
                assert_eq!(shown(layers, &field).unwrap().replace(':', ""), text(name));
            } else if name != "service_id" || ours.get("port").is_none() {
                same_number(name, &field);
            }
        }
        if *prefix == "dreq" {
            same_number("remote_qpn", "infiniband.cm.req.remoteqpneecn");
        }
    }
    Some(ours.len())
}

#[test]
fn our_capture_agrees_with_tshark() {
    assert!(agrees_with_tshark(&own_capture()).is_none_or(|messages| messages == 40));
}

#[test]
fn other_peoples_captures_agree_with_tshark() {
    for (name, count) in [
        ("ib-erf-2008-ipoib-cm.pcap", 9),
        ("rocev2-rxe-rping.pcap", 5),
        ("rocev2-rxe-perftest-crossed-dreq.pcap", 12),
    ] {
        assert!(
            foreign_capture(name)
                .and_then(|file| agrees_with_tshark(&file))
                .is_none_or(|messages| messages == count)
        );
    }
}

#[test]
fn linuxs_messages_rebuild_from_their_fields_to_the_same_bytes_and_icrc() {
    macro_rules! rebuild {
        ($type:ident from $old:ident: $($get:ident $set:ident)*) => {{
            let mut new = rdma_cep::mad::$type::default();
            $(new.$set($old.$get());)*
            *new.set_pdata($old.pdata()).unwrap()
        }};
    }
    let (frames, mut messages) = (own_frames(), 0);
    for (ip, packet) in frames
        .iter()
        .filter_map(|frame| Some((&frame.bytes[14..], Packet::parse(&frame.bytes[14..]).ok()?)))
    {
        let (old, tid) = (Mad::parse(packet.frame().mad()).unwrap(), 0);
        let mut new = match old.message() {
            Message::Req(m) => Mad::new(tid, rebuild!(Req from m: local_comm_id set_local_comm_id service_id set_service_id
                local_ca_guid set_local_ca_guid local_qpn set_local_qpn starting_psn set_starting_psn pkey set_pkey
                responder_resources set_responder_resources initiator_depth set_initiator_depth mtu set_mtu srq set_srq
                remote_response_timeout set_remote_response_timeout local_response_timeout set_local_response_timeout
                max_cm_retries set_max_cm_retries retry_count set_retry_count rnr_retry_count set_rnr_retry_count
                flow_control set_flow_control ece_vendor set_ece_vendor primary_path set_primary_path).set_qp_type(m.qp_type().unwrap())),
            Message::Rep(m) => Mad::new(tid, &rebuild!(Rep from m: local_comm_id set_local_comm_id remote_comm_id set_remote_comm_id
                local_ca_guid set_local_ca_guid local_qpn set_local_qpn starting_psn set_starting_psn srq set_srq
                responder_resources set_responder_resources initiator_depth set_initiator_depth failover set_failover
                target_ack_delay set_target_ack_delay flow_control set_flow_control rnr_retry_count set_rnr_retry_count
                ece_vendor set_ece_vendor)),
            Message::Mra(m) => Mad::new(tid, &rebuild!(Mra from m: local_comm_id set_local_comm_id remote_comm_id set_remote_comm_id
                subject set_subject service_timeout set_service_timeout)),
            Message::Rej(m) => Mad::new(tid, &rebuild!(Rej from m: local_comm_id set_local_comm_id remote_comm_id set_remote_comm_id
                subject set_subject reason set_reason)),
            Message::Rtu(m) => Mad::new(tid, &rebuild!(Rtu from m: local_comm_id set_local_comm_id remote_comm_id set_remote_comm_id)),
            Message::Dreq(m) => Mad::new(tid, &rebuild!(Dreq from m: local_comm_id set_local_comm_id remote_comm_id set_remote_comm_id
                remote_qpn set_remote_qpn)),
            Message::Drep(m) => Mad::new(tid, &rebuild!(Drep from m: local_comm_id set_local_comm_id remote_comm_id set_remote_comm_id)),
            Message::SidrReq(m) => Mad::new(tid, &rebuild!(SidrReq from m: request_id set_request_id pkey set_pkey service_id set_service_id)),
            Message::SidrRep(m) => Mad::new(tid, &rebuild!(SidrRep from m: request_id set_request_id status set_status qpn set_qpn
                service_id set_service_id qkey set_qkey ece_vendor set_ece_vendor)),
            other => panic!("{other:?}"),
        };
        assert_eq!(new.set_tid(old.tid()).as_bytes(), old.as_bytes());
        let flow = Flow::new(packet.source(), packet.destination()).unwrap();
        assert_eq!((packet.verify(), flow.verify(packet.frame())), (Ok(()), Ok(())));
        if packet.source().is_ipv4() {
            assert_eq!(
                flow.wrap(packet.frame(), u16::from_be_bytes([ip[4], ip[5]])).as_bytes(),
                ip
            );
        }
        messages += 1;
    }
    assert_eq!(messages, 40);
}

fn without_packet(mut line: Value) -> Value {
    ["time", "source", "destination", "carrier"]
        .iter()
        .for_each(|key| drop(line.as_object_mut().unwrap().remove(*key)));
    line
}

#[test]
fn every_form_of_file_gives_the_same_messages_and_agrees_with_tshark() {
    let expected: Vec<_> = Ran::of(cepctl("decode --json").arg(own_capture()))
        .json()
        .into_iter()
        .map(without_packet)
        .collect();
    for (form, bytes) in forms::all() {
        let mut file = tempfile::NamedTempFile::new().unwrap();
        file.write_all(&bytes).unwrap();
        let piped = Ran::of(cepctl("decode - --json").stdin(file.reopen().unwrap())).json();
        assert!(piped.into_iter().map(without_packet).eq(expected.iter().cloned()), "{form}");
        assert!(agrees_with_tshark(file.path()).is_none_or(|messages| messages == 40), "{form}");
    }
}

#[test]
fn a_compressed_file_reads_as_the_plain_one() {
    let (path, expected) =
        (own_capture(), Ran::of(cepctl("decode --json").arg(own_capture())).json());
    let packed = ["xz", "zstd"].map(|program| tool(program, ["-c", path.to_str().unwrap()]));
    let padded = [forms::gzip(&std::fs::read(&path).unwrap()), vec![0; 1000]].concat();
    for bytes in packed.into_iter().flatten().chain([padded]) {
        assert_eq!(run_on("decode --json", &bytes).json(), expected);
    }
}

#[test]
fn a_pcapng_may_have_any_resolution_and_any_comment() {
    let frames = own_frames();
    let lines = run_on("decode --json", &forms::pcapng_in_picoseconds(&frames)).json();
    let last = (frames[65].micros - frames[0].micros) as f64 / 1e6;
    assert_eq!((lines.len(), &lines[39]["time"]), (40, &last.into()));
}

#[test]
fn a_capture_with_no_cm_says_what_it_has() {
    let mut iwarp = own_frames().swap_remove(0);
    iwarp.bytes[23] = 6;
    iwarp.bytes[46] = 0x50;
    iwarp.bytes[54..70].copy_from_slice(b"MPA ID Req Frame");
    let mut other = iwarp.clone();
    other.bytes[54] = b'X';
    for (frames, words) in [
        (&[iwarp][..], "it has iWARP"),
        (&own_frames()[41..60], "19 RDMA data packets"),
        (&[other], "`tcpdump -i mlx5_0` or `ibdump`"),
    ] {
        run_on("explain", &pcap(frames, 1)).complains(0, words);
    }
}

#[test]
fn a_file_that_is_cut_short_gives_what_it_holds_and_a_warning() {
    for (form, bytes) in forms::all() {
        let ran = run_on("decode --json", &bytes[..bytes.len() * 2 / 3 + 1]);
        ran.complains(0, "cut short");
        assert!((10..40).contains(&ran.lines().len()), "{form}");
    }
}

#[test]
fn what_is_wrong_with_a_file_is_named() {
    let frames = own_frames();
    let mut absurd = pcap(&frames, 1);
    absurd[32..36].fill(0xf0);
    let mut absurd_block = forms::all().into_iter().find(|(form, _)| *form == "pcapng").unwrap().1;
    absurd_block[44..48].fill(0xf0);
    let mut wrong_class = frames[0].clone();
    wrong_class.bytes[64] = 3;
    for (bytes, status, words) in [
        (forms::pcap_as(&frames, 1, false, false, 96), 1, "snap length of 96 bytes"),
        (pcap(&frames, 105), 1, "link type 105"),
        (pcap(&frames[41..60], 1), 0, "no CM traffic in its 19 frames"),
        (absurd, 1, "claims to be"),
        (absurd_block, 1, "claims to be"),
        (pcap(&[wrong_class.clone()], 1), 0, "class version is 0x03"),
        (const_hex::encode(&wrong_class.bytes[62..318]).into(), 1, "class version is 0x03"),
        (b"0107 0203".to_vec(), 1, "4 bytes of hex"),
        (b"hello \x1b[2J".to_vec(), 1, "line 1 has \"hello\""),
        (vec![0, 1, 2, 3, 4], 1, "not a pcap"),
        (Vec::new(), 1, "empty"),
    ] {
        run_on("decode", &bytes).complains(status, words);
    }
    run("decode /nonexistent").complains(1, "cannot open /nonexistent");
}

#[test]
fn the_text_names_fields_reasons_and_a_bad_icrc() {
    let mut frames = own_frames();
    frames[8].bytes[300] ^= 1;
    let text = run_on("decode", &pcap(&frames, 1)).stdout;
    for part in [
        "8 (invalid service ID)",
        "192.0.2.3:51784 to 192.0.2.2",
        "\"no\"",
        "ICRC BAD",
        "icrc_expected",
    ] {
        assert!(text.contains(part), "{part}");
    }
}

#[test]
fn a_pipe_is_decoded_as_it_comes_and_a_closed_one_ends_quietly() {
    for command in ["decode --json", "explain --json"] {
        let mut child = cepctl(command)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let (mut input, output, file) =
            (child.stdin.take().unwrap(), child.stdout.take().unwrap(), pcap(&own_frames(), 1));
        input.write_all(&file).unwrap();
        if command.starts_with("decode") {
            assert_eq!(BufReader::new(&mut { output }).lines().take(40).count(), 40);
        } else {
            drop(output);
        }
        let _ = input.write_all(&file[24..]);
        drop(input);
        let ended = child.wait_with_output().unwrap();
        assert!(ended.status.success() && ended.stderr.is_empty(), "{ended:?}");
    }
}
