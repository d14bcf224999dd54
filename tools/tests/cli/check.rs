//! `check` over UDP. The Python package's tests hold each case against its own fault, on simulated time.

use crate::run::*;

#[test]
fn cepctl_listen_passes_and_the_evidence_is_kept() {
    let ((_server, address), pcap) = (listener(""), tempfile::NamedTempFile::new().unwrap());
    let checked = run(&format!("check {address} --pcap {}", pcap.path().display()));
    assert!(
        checked.status == 0
            && checked.stdout.contains("Linux's behaviour")
            && checked.stdout.ends_with("19 passed, 0 failed, 0 skipped\n"),
        "{checked:?}"
    );
    let messages = Ran::of(cepctl("decode --json").arg(pcap.path())).lines();
    assert_eq!(messages.iter().filter(|message| message["icrc"] == "bad").count(), 1);
}

#[test]
fn a_client_that_reconnects_passes() {
    let (ip, port) = free_socket();
    let address = format!("{ip}:7471 --udp-port {port} --json");
    let _client = Background::start(&mut cepctl(&format!("connect {address} --reconnect")));
    let cases = "--case client_handshake --case client_repeated_rep --case client_disconnect";
    assert_eq!(run(&format!("check --listen {address} {cases}")).json()[3]["passed"], 3);
}

#[test]
fn the_design_is_reset_before_each_case_and_held_to_its_time_scale() {
    let ((_server, address), junit) = (listener(""), tempfile::NamedTempFile::new().unwrap());
    let check = |reset| {
        let mut command = cepctl(&format!(
            "check {address} --case tid --case retry_timing --time-scale 4 --json"
        ));
        Ran::of(command.args(["--reset", reset, "--junit"]).arg(junit.path()))
    };
    let checked = check("echo $CEPCTL_CASE");
    assert!(checked.stderr.starts_with("tid\nretry_timing\ncepctl: 1 case failed"), "{checked:?}");
    assert_eq!(checked.lines()[1]["expected"], "a REP about every 2.15 s");
    let xml = std::fs::read_to_string(&junit).unwrap();
    assert!(xml.contains(r#"tests="2""#) && xml.contains(r#"failures="1""#), "{xml}");
    check("exit 3").complains(1, "--reset failed before the case tid");
    run(&format!("check {address} --time-scale 0")).complains(2, "time scale");
}
