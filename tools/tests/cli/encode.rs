//! `encode`, as the inverse of `decode`.

use std::path::Path;

use rdma_cep::mad::Kind;

use crate::decode::{shown, tshark};
use crate::run::*;

/// The pcap file of some JSON objects.
pub(crate) fn encoded(json: &str) -> Vec<u8> {
    let file = tempfile::NamedTempFile::new().unwrap();
    run_on(&format!("encode --pcap {}", file.path().display()), json.as_bytes()).json();
    std::fs::read(file).unwrap()
}

/// The MAD in each line of hex that `encode` prints.
fn mads(json: &str) -> Vec<String> {
    let ran = run_on("encode", json.as_bytes());
    assert_eq!(ran.stderr, "");
    // A packet ends with its MAD and its ICRC.
    let mad = |line: &str| {
        if line.len() == 512 { line.into() } else { line[line.len() - 520..][..512].into() }
    };
    ran.stdout.lines().map(mad).collect()
}

fn comes_back_whole(file: &Path) {
    let original = const_hex::encode(std::fs::read(file).unwrap());
    let decoded = Ran::of(cepctl("decode --json").arg(file));
    let (json, mut rest) = (decoded.stdout, original.as_str());
    let (mads, again) = (mads(&json), const_hex::encode(encoded(&json)));
    assert!(!mads.is_empty() && mads.len() == json.lines().count(), "{file:?}");
    for mad in mads {
        rest = rest.split_once(&mad).unwrap_or_else(|| panic!("{file:?} lacks {mad}")).1;
        assert!(again.contains(&mad));
    }
}

#[test]
fn every_message_of_every_capture_comes_back_byte_for_byte() {
    let services = std::fs::read_dir(own_capture().with_file_name("services")).unwrap();
    let foreign = [
        "ib-erf-2008-ipoib-cm.pcap",
        "rocev2-rxe-rping.pcap",
        "rocev2-rxe-perftest-crossed-dreq.pcap",
    ];
    let files = services.map(|entry| entry.unwrap().path()).chain([own_capture()]);
    files
        .chain(foreign.into_iter().filter_map(foreign_capture))
        .for_each(|file| comes_back_whole(&file));
}

#[test]
fn so_does_any_message_at_all_with_its_reserved_bits() {
    let mut random = fastrand::Rng::with_seed(17);
    let mut message = |kind: &Kind| {
        let mut mad = [0; 256];
        // Mostly zeros half of the time, since many fields are shown only when they are set.
        let is_sparse = random.bool();
        mad.fill_with(|| if is_sparse && random.u8(..) > 8 { 0 } else { random.u8(..) });
        mad[..4].copy_from_slice(&[1, 7, 2, 3]);
        mad[16..18].copy_from_slice(&(*kind as u16).to_be_bytes());
        const_hex::encode(mad)
    };
    let lines: Vec<_> = Kind::ALL.iter().cycle().take(2000).map(&mut message).collect();
    let back = mads(&run_on("decode --json", lines.join("\n").as_bytes()).stdout);
    assert_eq!(back.len(), lines.len());
    back.iter().zip(&lines).for_each(|(back, line)| assert_eq!(back, line));
}

#[test]
fn an_edited_message_has_a_right_icrc_and_tshark_sees_the_edit() {
    let mut req = Ran::of(cepctl("decode --json").arg(own_capture())).json().swap_remove(0);
    req["starting_psn"] = 0x123456.into();
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, encoded(&format!("\u{feff}{req:#}"))).unwrap();
    assert_eq!(Ran::of(cepctl("decode --json").arg(file.path())).json(), [req]);
    if let Some(frames) = tshark(file.path()) {
        assert_eq!(shown(&frames[0], "infiniband.cm.req.startpsn").unwrap(), "0x123456");
    }
}

#[test]
fn what_cannot_be_encoded_is_named() {
    for (json, words) in [
        ("", "the input is empty"),
        (r#"{"message": "REQ"} {"message": "HELLO"}"#, "object 2: \"message\" must name one"),
        (r#"{"message": "RTU", "psn": 1}"#, "has no field \"psn\""),
        (r#"{"message": "REQ", "local_qpn": 16777216}"#, "local_qpn"),
        (r#"{"message": "REQ", "port": 80}"#, "port does not agree with service_id"),
        (r#"{"message": "RTU", "pdata": "xyz"}"#, "pdata takes bytes in hex"),
        (r#"{"message": "RTU", "source": "::1"}"#, "IP addresses of one version"),
        ("REQ", "not a JSON object"),
    ] {
        run_on("encode", json.as_bytes()).complains(1, words);
    }
}

#[test]
fn an_array_gives_what_its_objects_do() {
    let (rtu, drep) = (r#"{"message": "RTU"}"#, r#"{"message": "DREP"}"#);
    assert_eq!(
        mads(&format!("[\n  {rtu},\n  {drep}\n]\n[{rtu}]")),
        mads(&[rtu, drep, rtu].join("\n"))
    );
    run_on("encode", format!("[{rtu},").as_bytes()).complains(1, "ends inside an array");
    run_on("encode", b"[]").complains(1, "empty");
    run_on("encode", b"[\n[]]").complains(1, "at line 2");
}
