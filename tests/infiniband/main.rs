//! Native InfiniBand, under the real OpenSM on a simulated subnet. `tests/lab/ib-fabric` describes it.

use std::collections::HashMap;
use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::{env, fs};

use libtest_mimic::{Arguments, Trial};
use rdma_cep::mad::sa::{PathRecord, SaMad};
use rdma_cep::mad::{Gid, Lid, Mad, PKey, Req, ServiceId};
use rdma_cep::transport::Umad;
use rdma_cep::{AcceptParams, ConnectParams, Endpoint, Outcome, Qpn, Target};
use rdma_cep_tests::lab::{self, Line, eventually};
use serde_json::Value;

const LAB: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/lab");
/// Every MAD of every node.
const LOG: &str = "/dev/umad.log";
const TO_B: &str = "cepctl connect [fe80::b1]:7001 --via umad";

fn shell(command: &str) -> Command {
    let build = env::current_exe().unwrap().ancestors().nth(2).unwrap().to_owned();
    let path = format!("{}:{LAB}:{}", build.display(), env::var("PATH").unwrap());
    let mut shell = Command::new("bash");
    shell.args(["-fc", &format!("exec {command}")]).env("PATH", path);
    shell
}

/// Whether it succeeded, and all that it printed.
fn attempt(command: &str) -> (bool, String) {
    let output = shell(command).output().unwrap();
    (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[track_caller]
fn run(command: &str) -> String {
    let (succeeded, output) = attempt(command);
    assert!(succeeded, "{command}: {output}");
    output
}

#[track_caller]
fn fails(command: &str, words: &str) {
    let (succeeded, output) = attempt(command);
    assert!(!succeeded && output.contains(words), "{command}: {output}");
}

fn objects(output: &str) -> Vec<Value> {
    output.lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
}

/// A command that has printed its first line. It is killed when dropped.
struct Background(Child);

impl Background {
    fn start(command: &str) -> Self {
        let mut child = shell(command).stdout(Stdio::piped()).spawn().unwrap();
        let mut output = BufReader::new(child.stdout.take().unwrap());
        assert_ne!(output.read_line(&mut String::new()).unwrap(), 0, "{command}");
        std::thread::spawn(move || std::io::copy(&mut output, &mut std::io::sink()));
        Self(child)
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

fn listen_on_b() -> Background {
    Background::start("ib-fabric on b cepctl listen [fe80::b1]:7001 --via umad --pdata welcome")
}

/// The log's lines that hold `words`, since the case began, each with its MAD.
fn logged(words: &str) -> Vec<(Line, Vec<u8>)> {
    let log = fs::read_to_string(LOG).unwrap();
    let lines = log.lines().filter(|line| line.contains(words)).map(|line| Line(line.into()));
    lines.map(|line| (line.clone(), const_hex::decode(line.get("hex")).unwrap())).collect()
}

fn a_connects_to_b_in_both_partitions() {
    let _b = listen_on_b();
    for (pkey, level, mtu) in [("0xffff", 0, 2048), ("0x8123", 3, 1024)] {
        let output = run(&format!("ib-fabric on a {TO_B} --pkey {pkey} --pdata hello"));
        assert!(output.contains("reply, private data \"welcome\""), "{output}");
        let (line, bytes) =
            logged("node=b dir=recv class=0x07 method=0x03 attr=0x0010").pop().unwrap();
        let mad = Mad::parse(&bytes).unwrap();
        let req = mad.get::<Req>().unwrap();
        assert!(mad.pdata().starts_with(b"hello\0"));
        assert_eq!(
            (req.primary_path().service_level().get(), req.mtu().bytes()),
            (level, Some(mtu))
        );
        let (rep, _) = logged("node=a dir=recv class=0x07 method=0x03 attr=0x0013").pop().unwrap();
        for packet in [line, rep] {
            assert_eq!((packet.get("sl"), packet.get("pkey")), (&*level.to_string(), pkey));
        }

        let (_, answer) = logged("node=a dir=recv class=0x03").pop().unwrap();
        let ours = SaMad::parse(&answer).unwrap().path_record().unwrap();
        is_saquerys(ours, pkey);
        let mut path = ours.path();
        path.set_subnet_local(true).set_ack_timeout(ours.packet_life().doubled());
        assert_eq!(req.primary_path(), path);
    }
}

fn is_saquerys(ours: &PathRecord, pkey: &str) {
    let query = format!("saquery -p --sgid-to-dgid fe80::a1-fe80::b1 --pkey {pkey}");
    let output = run(&format!("env -C /dev/ib-fabric SIM_HOST=sm ibsim-run {query}"));
    let fields = output.lines().filter_map(|line| line.trim().split_once(".."));
    let theirs: HashMap<_, _> =
        fields.map(|(name, value)| (name, value.trim_start_matches('.').to_lowercase())).collect();
    // It prints the selector, which is "exactly", in one byte with the value.
    let exactly = |value: u8| format!("{:#x}", 0x80 | value);
    let flow = ours.flow_label().get() << 8 | u32::from(ours.hop_limit());
    for (name, value) in [
        ("dgid", ours.remote_gid().to_string()),
        ("sgid", ours.local_gid().to_string()),
        ("dlid", ours.remote_lid().to_string()),
        ("slid", ours.local_lid().to_string()),
        ("hop_flow_raw", format!("{flow:#x}")),
        ("tclass", format!("{:#x}", ours.traffic_class())),
        ("num_path_revers", format!("{:#x}", u8::from(ours.reversible()) << 7)),
        ("pkey", ours.pkey().to_string()),
        ("sl", format!("{:#x}", ours.service_level().get())),
        ("mtu", exactly(ours.mtu().get())),
        ("rate", exactly(ours.packet_rate().get())),
        ("pkt_life", exactly(ours.packet_life().get())),
    ] {
        assert_eq!(theirs.get(name), Some(&value), "{name} of {output}");
    }
}

fn a_peer_outside_the_partition_has_no_path() {
    let to_c = "cepctl connect [fe80::c1]:7001 --via umad --pkey 0x8123";
    fails(&format!("ib-fabric on a {to_c} --json --pcap /dev/none.pcap"), r#""why":"no_path""#);
    fails(&format!("ib-fabric on c {TO_B} --pkey 0x8123"), "is not in partition 0x8123");
    fails("ib-fabric on a cepctl connect 192.0.2.1:7001 --via umad", "use the GID");
    let story = run("cepctl explain /dev/none.pcap");
    assert!(story.contains("no path from fe80::a1 to fe80::c1 in partition 0x8123"), "{story}");
}

fn a_stopped_sm_is_named_and_one_that_returns_is_used() {
    let _b = listen_on_b();
    run("ib-fabric sm stop");
    fails(&format!("ib-fabric on a {TO_B} --timeout 2s"), "no answer from the subnet manager");
    let asked = logged("node=a dir=send class=0x03").len();
    let mut waiting = shell(&format!("ib-fabric on a {TO_B} --timeout 100s"))
        .stdout(Stdio::null())
        .spawn()
        .unwrap();
    eventually("a query", || (logged("node=a dir=send class=0x03").len() > asked).then_some(()));
    run("ib-fabric sm start");
    assert!(waiting.wait().unwrap().success());
}

fn a_pulled_cable_is_named_at_either_end() {
    let _b = listen_on_b();
    for (node, words) in [("a", "the port is down"), ("b", "no path: check the peer's GID")] {
        run(&format!("ib-fabric link {node} down"));
        fails(&format!("ib-fabric on a {TO_B}"), words);
        run(&format!("ib-fabric link {node} up"));
        run(&format!("ib-fabric on a {TO_B}"));
    }
}

fn a_thousand_connections_make_one_query() {
    let _b = listen_on_b();
    let bench = "cepctl bench [fe80::b1]:7001 --via umad --cycles 1000 --window 1000 --json";
    let report = &objects(&run(&format!("ib-fabric on a {bench}")))[0];
    assert_eq!((&report["cycles"], &report["failed"]), (&1000.into(), &0.into()));
    assert_eq!(logged("node=a dir=send class=0x03").len(), 1);
}

fn a_recording_has_the_lids_the_level_and_the_partition() {
    let _b = listen_on_b();
    run(&format!("ib-fabric on a {TO_B} --pkey 0x8123 --pcap /dev/a.pcap"));
    let fields = "-e infiniband.lrh.slid -e infiniband.lrh.dlid -e infiniband.lrh.sl -e infiniband.bth.p_key";
    let read = run(&format!(
        "tshark -r /dev/a.pcap -T fields {fields} -e infiniband.mad.attributeid 2>/dev/null"
    ));
    let expected = [
        "10 1 0 65535 0x0035",
        "1 10 0 65535 0x0035",
        "10 20 3 33059 0x0010",
        "20 10 3 33059 0x0013",
    ];
    assert!(read.lines().map(|line| line.replace('\t', " ")).take(4).eq(expected), "{read}");

    let decoded = objects(&run("cepctl decode --json --paths /dev/a.pcap"));
    assert!(decoded.iter().all(|message| message["icrc"] == "good"));
    assert_eq!((&decoded[1]["message"], &decoded[1]["remote_lid"]), (&"SA".into(), &20.into()));
    let story = objects(&run("cepctl explain --json /dev/a.pcap")).pop().unwrap();
    assert_eq!((&story["active"], &story["outcome"]), (&"LID 10".into(), &"disconnected".into()));
    assert_eq!(story["findings"], Value::Array(Vec::new()));
}

fn ports_shows_the_subnet() {
    let port = objects(&run("ib-fabric on a cepctl ports --json")).pop().unwrap();
    let shown = ["gids", "lid", "sm_lid", "pkeys"].map(|key| port[key].to_string());
    assert_eq!(shown, [r#"["fe80::a1"]"#, "10", "1", "[65535,33059]"]);
}

fn programs_get_af_ib_and_routes() {
    let script = format!("python3 -B {LAB}/ucma_processes.py");
    let _servers = ["a", "b"].map(|node| {
        Background::start(&format!("ib-fabric on {node} cepctl serve --socket /dev/{node}.sock"))
    });
    let _b = Background::start(&format!(
        "cepctl run --socket /dev/b.sock -- {script} welcome_by_gid fe80::b1"
    ));
    assert_eq!(
        run(&format!("cepctl run --socket /dev/a.sock -- {script} connect_by_gid fe80::b1")),
        "passed\n"
    );
}

/// This process is on node a.
fn an_endpoint_takes_a_raw_service_and_a_path_of_its_own() {
    let gid = |text: &str| Gid::from(text.parse::<std::net::IpAddr>().unwrap());
    let (own, service) = (gid("fe80::a1"), ServiceId::new(0x1234_5678_9abc));
    let (endpoint, params) = (
        Endpoint::open(Umad::open(own.ip()).unwrap()).unwrap(),
        ConnectParams::new(Qpn::masked(17)),
    );
    let listener = endpoint.listen_on(service).unwrap();
    let connecting = endpoint.connect_to(&Target::gid(own, own, PKey::DEFAULT, service), &params);
    let request = listener.request().wait().unwrap();
    assert_eq!(request.peer_addr().to_string(), "[fe80::a1]:0");
    let _accepted =
        request.accept(&AcceptParams::new(Qpn::masked(18)).pdata(b"me")).wait().unwrap();
    assert!(connecting.wait().unwrap().pdata().data().starts_with(b"me"));

    // The packet reaches c, but the REQ in it is for a GID, or in a partition, that c lacks.
    let _c = Background::start("ib-fabric on c cepctl listen [::]:7001 --via umad");
    let mut path = *PathRecord::between(own, gid("fe80::b1"), PKey::DEFAULT)
        .set_mtu(rdma_cep::mad::Mtu::BYTES_1024);
    path.set_local_lid(Lid::new(10)).set_remote_lid(Lid::new(30));
    let outcome = |path: &PathRecord| {
        endpoint
            .connect_to(&Target::path(path, ServiceId::tcp(7001)), &params)
            .wait()
            .err()?
            .outcome()
    };
    assert_eq!(outcome(&path).and_then(Outcome::reject_reason).map(|it| it.get()), Some(12));
    assert_eq!(outcome(path.set_remote_gid(gid("fe80::c1"))), None);
}

fn main() {
    let mut arguments = Arguments::from_args();
    arguments.test_threads = Some(1);
    if lab::cache().is_none() {
        eprintln!("skipped: the fabric tests need the lab, which tests/run sets up");
        let skipped = Trial::test("fabric", || Err("run tests/run".into())).with_ignored_flag(true);
        libtest_mimic::run(&arguments, vec![skipped]).exit();
    }
    if env::var_os("IB_FABRIC").is_none() {
        let (fabric, is_root) =
            (Path::new(LAB).join("ib-fabric"), rustix::process::geteuid().is_root());
        let mut up = Command::new(if is_root { "env" } else { "sudo" });
        up.args((!is_root).then_some("-E")).arg(format!("UMAD_LOG={LOG}"));
        up.arg(format!("PATH={}:/usr/sbin", env::var("PATH").unwrap()));
        up.arg(&fabric).arg("up").arg(&fabric).args(["on", "a"]).arg(env::current_exe().unwrap());
        panic!("cannot start the fabric: {}", up.args(env::args_os().skip(1)).exec());
    }
    macro_rules! trials {
        ($($case:ident,)*) => {
            vec![$(Trial::test(stringify!($case), || {
                fs::write(LOG, "")?;
                $case();
                Ok(())
            })),*]
        };
    }
    let trials = trials![
        a_connects_to_b_in_both_partitions,
        a_peer_outside_the_partition_has_no_path,
        a_stopped_sm_is_named_and_one_that_returns_is_used,
        a_pulled_cable_is_named_at_either_end,
        a_thousand_connections_make_one_query,
        a_recording_has_the_lids_the_level_and_the_partition,
        ports_shows_the_subnet,
        programs_get_af_ib_and_routes,
        an_endpoint_takes_a_raw_service_and_a_path_of_its_own,
    ];
    libtest_mimic::run(&arguments, trials).exit();
}
