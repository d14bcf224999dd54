//! `--exec` and `--reconnect`.

use std::path::Path;

use rustix::process::Signal;
use serde_json::Value;

use crate::run::*;

/// A program that keeps what it is told in `told`, and then runs `script`.
fn program(folder: &Path, script: &str) -> String {
    let path = folder.join("program");
    let text = format!("cd {}; input=$(cat); echo \"$input\" >>told; {script}", folder.display());
    std::fs::write(&path, text).unwrap();
    format!("sh {}", path.display())
}

fn told(folder: &Path) -> Vec<Value> {
    let text = std::fs::read_to_string(folder.join("told")).unwrap();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn listener_with(program: &str, options: &str) -> (Background, String) {
    let (ip, port) = free_socket();
    let address = format!("{ip}:7471 --udp-port {port} --json");
    let mut listener =
        Background::start(cepctl(&format!("listen {address} {options} --exec")).arg(program));
    listener.expect("listening");
    (listener, address)
}

#[test]
fn each_program_learns_its_qp_in_time_and_the_listeners_chooses_the_reply() {
    let [ours, theirs] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let script = r#"sleep 0.1; echo '{"qpn": 4660, "pdata": "c0ffee"}'; echo >>finished"#;
    let (_server, address) =
        listener_with(&program(theirs.path(), script), "--psn 9 --initiator-depth 2");
    let mut connect = cepctl(&format!("connect {address} --qpn 17 --pdata $(reboot) --exec"));
    let lines = Ran::of(connect.arg(program(ours.path(), "echo noise"))).json();
    assert!(lines[0]["pdata"].as_str().unwrap().starts_with("c0ffee00"));
    // The DREP has waited for the listener's program.
    assert_eq!(std::fs::read(theirs.path().join("finished")).unwrap().len(), 2);

    let (ours, theirs) = (told(ours.path()), told(theirs.path()));
    let events = ours.iter().chain(&theirs).map(|it| it["event"].as_str().unwrap());
    assert_eq!(events.collect::<Vec<_>>(), ["reply", "ended", "request", "ended"]);
    for (own, peers) in
        [("qpn", "dest_qp_num"), ("rq_psn", "sq_psn"), ("max_rd_atomic", "max_dest_rd_atomic")]
    {
        assert_eq!((&ours[0][own], &ours[0][peers]), (&theirs[1][peers], &theirs[1][own]), "{own}");
    }
    assert_eq!(
        (&theirs[1]["qpn"], &theirs[0]["rq_psn"], &theirs[1]["why"]),
        (&4660.into(), &9.into(), &"peer".into())
    );
    assert!(theirs[0]["pdata"].as_str().unwrap().starts_with(&const_hex::encode("$(reboot)")));
}

#[test]
fn a_failure_or_a_wrong_answer_rejects_and_is_named() {
    let too_long = format!(r#"echo '{{"pdata": "{}"}}'"#, "00".repeat(197));
    for (script, words, runs) in [
        ("exit 3", "exit status: 3", 1),
        ("echo hello", "one JSON object", 2),
        (r#"echo '{"qpn": 16777216}'"#, "\"qpn\" is wrong", 2),
        (r#"echo '{"qp": 1}'"#, "use qpn, psn, pdata or reject", 2),
        (&too_long, "196", 2),
    ] {
        let folder = tempfile::tempdir().unwrap();
        let (mut server, address) = listener_with(&program(folder.path(), script), "--count 1");
        assert_eq!(run(&format!("connect {address}")).lines()[0]["reason"], 28);
        server.expect("request");
        let warning = server.expect("warning");
        assert!(warning["text"].as_str().unwrap().contains(words), "{warning}");
        assert!(server.child.wait().unwrap().success() && told(folder.path()).len() == runs);
    }
    let (mut server, address) = listener("");
    run(&format!("connect {address} --exec false")).complains(1, "the reply is rejected");
    server.expect("request");
    assert_eq!(server.expect("rejected")["reason"], 28);
    assert!(
        run(&format!("connect {address} --exec ./none")).stderr.contains("there is no program")
    );
}

#[test]
fn a_slow_program_draws_an_mra_and_holds_up_nobody_else() {
    let folder = tempfile::tempdir().unwrap();
    let script =
        r#"case $input in *'"pdata":"51'*) until [ -e go ]; do sleep 0.05; done; sleep 1;; esac"#;
    let (mut server, address) = listener_with(&program(folder.path(), script), "");
    let mut slow = Background::start(&mut cepctl(&format!("connect {address} --pdata-hex 51")));
    server.expect("request");
    assert_eq!(run(&format!("connect {address}")).json()[1]["event"], "established");
    std::fs::write(folder.path().join("go"), "").unwrap();
    let lines =
        ["reply", "established", "disconnected", "counters"].map(|event| slow.expect(event));
    assert_eq!(lines[3]["rx.mra"], 1);
}

#[test]
fn a_client_connects_again_after_a_refusal_and_after_a_disconnect() {
    let (mut server, address) = listener("--reject --count 1");
    let mut client =
        Background::start(&mut cepctl(&format!("connect {address} --reconnect --json")));
    client.expect("rejected");
    assert!(server.child.wait().unwrap().success());
    for _ in 0..2 {
        let mut server = Background::start(&mut cepctl(&format!("listen {address} --json")));
        for event in ["listening", "request", "established"] {
            server.expect(event);
        }
        server.signal(Signal::TERM);
        assert!(server.child.wait().unwrap().success());
    }
    client.signal(Signal::TERM);
    assert!(client.child.wait().unwrap().success());
}

#[test]
fn a_mistake_in_a_cards_flags_is_named() {
    let card = "--via ethernet --interface lo --mac 02:00:00:00:00:01";
    run(&format!("listen 0.0.0.0:1 {card}")).complains(2, "no wildcard");
    run(&format!("listen 192.0.2.1:1 {card} --vlan 4095")).complains(2, "1 to 4094");
    run(&format!("listen 192.0.2.1:1 {card} --gateway ::1")).complains(2, "IP version");
    run(&format!("listen 192.0.2.1:1 {}", card.replace("lo ", "none0 ")))
        .complains(1, "no interface");
    run("listen 127.0.0.1:1 --vlan 5").complains(2, "need --via ethernet");
}

#[test]
fn a_refusal_has_the_programs_reason_and_private_data_in_both_roles() {
    let [ours, theirs] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let refusal = r#"echo '{"reject": 3, "pdata": "6e6f"}'"#;
    let (_server, address) = listener_with(&program(theirs.path(), refusal), "");
    let line = run(&format!("connect {address}")).lines().remove(0);
    assert!(line["reason"] == 3 && line["pdata"].as_str().unwrap().starts_with("6e6f00"), "{line}");
    assert_eq!(told(theirs.path()).len(), 1, "a program that refuses has no QP to stop");

    let (mut server, address) = listener_with("true", "");
    let mut connect = cepctl(&format!("connect {address} --exec"));
    assert_eq!(Ran::of(connect.arg(program(ours.path(), refusal))).status, 1);
    server.expect("request");
    let line = server.expect("rejected");
    assert!(line["reason"] == 3 && line["pdata"].as_str().unwrap().starts_with("6e6f00"), "{line}");
}

#[test]
fn a_qpn_is_given_to_one_connection_at_a_time_and_never_to_a_management_qp() {
    let folder = tempfile::tempdir().unwrap();
    let (mut server, address) =
        listener_with(&program(folder.path(), r#"echo '{"qpn": 4660}'"#), "");
    let first = Background::start(&mut cepctl(&format!("connect {address} --hold 60s")));
    server.expect("request");
    server.expect("established");
    assert_eq!(run(&format!("connect {address}")).status, 1);
    server.expect("request");
    assert!(server.expect("warning")["text"].as_str().unwrap().contains("QPN 0x1234 belongs"));
    server.expect("rejected");
    first.signal(Signal::TERM);
    server.expect("disconnected");
    assert_eq!(run(&format!("connect {address}")).status, 0);

    for qpn in [0, 1, 0xff_ffff] {
        let refused = run(&format!("connect {address} --qpn {qpn}"));
        assert!(refused.status == 2 && refused.stderr.contains("use 2 to 0xfffffe"), "{refused:?}");
    }
    let (_server, address) = listener_with(&program(folder.path(), r#"echo '{"qpn": 1}'"#), "");
    assert_eq!(run(&format!("connect {address}")).status, 1);
}

#[test]
fn an_mra_is_sent_at_once_or_withheld_also_from_a_peer_that_repeats_itself() {
    let mras = |script: &str, when: &str, options: &str| {
        let (_server, address) = listener_with(script, &format!("--mra {when}"));
        let lines = run(&format!("connect {address} {options}")).json();
        lines.last().unwrap()["rx.mra"].as_u64().unwrap()
    };
    let brisk = "--response-timeout 15 --packet-life 0";
    assert_eq!([mras("true", "0s", ""), mras("sleep 0.7", "never", brisk)], [1, 0]);
    assert_ne!(mras("sleep 0.7", "1m", brisk), 0);
}

#[test]
fn the_timers_of_connect_reach_both_qps() {
    let [ours, theirs] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let (_server, address) = listener_with(&program(theirs.path(), ""), "--min-rnr-timer 5");
    let mut connect =
        cepctl(&format!("connect {address} --ack-timeout 9 --min-rnr-timer 12 --exec"));
    assert_eq!(Ran::of(connect.arg(program(ours.path(), ""))).status, 0);
    let timers =
        |folder: &Path| ["timeout", "min_rnr_timer"].map(|key| told(folder)[0][key].clone());
    assert_eq!([timers(ours.path()), timers(theirs.path())], [[9, 12], [9, 5]]);
}
