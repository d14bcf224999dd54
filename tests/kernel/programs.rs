//! Our programs against stock ones.

use serde_json::Value;

use crate::Scene;
use crate::meeting::fresh_port;

const DAT_CONF: &str = r#"printf '%s\n' 'scm u2.0 nonthreadsafe default libdaploscm.so.2 dapl.2.0 "rxe0 1" ""' 'cma u2.0 nonthreadsafe default libdaplofa.so.2 dapl.2.0 "eth0 0" ""' >/etc/dat.conf; export DAT_OVERRIDE=/etc/dat.conf DAPL_SCM_NETDEV=eth0;"#;

pub(crate) fn an_ordinary_user_reaches_rping(Scene { host, kernel, .. }: Scene) {
    let port = fresh_port();
    let _rping = kernel.spawn(&format!("rping -s -p {port}"));
    kernel.await_listener(port);
    // A lab that was started by an ordinary user has no other user to become.
    let user = "$(setpriv --reuid 65534 true 2>/dev/null && echo setpriv --reuid 65534 --regid 65534 --clear-groups)";
    let output = host.run(&format!(
        "{user} cepctl connect {}:{port} --hold 300ms --timeout 5s --json",
        kernel.ipv4
    ));
    let events: Vec<_> = output
        .lines()
        .map(|line| serde_json::from_str::<Value>(line).unwrap()["event"].clone())
        .collect();
    assert_eq!(events, ["reply", "established", "disconnected", "counters"]);
}

pub(crate) fn check_passes(Scene { host, kernel, .. }: Scene) {
    let port = fresh_port();
    let _listener =
        kernel.spawn(&format!("QUIET=1 rdmacm-bench serve {} {port} accept", kernel.ipv4));
    kernel.await_listener(port);
    assert!(
        host.run(&format!("cepctl check {}:{port}", kernel.ipv4))
            .ends_with("passed, 0 failed, 0 skipped\n")
    );
    let left = kernel.run("rdma resource show cm_id");
    assert!(
        left.lines()
            .filter(|line| line.contains(&format!(":{port}")))
            .all(|line| line.contains("LISTEN")),
        "{left}"
    );
}

pub(crate) fn check_passes_linuxs_client(Scene { host, kernel, .. }: Scene) {
    let port = fresh_port();
    let mut check = host.spawn(&format!("cepctl check --listen {}:{port}", host.ipv4));
    check.until("Checking");
    let _client =
        kernel.spawn(&format!("exec python3 /job/ucma_processes.py again {} {port}", host.ipv4));
    let (_, output) = check.finish();
    assert!(output.ends_with("9 passed, 0 failed, 0 skipped\n"), "{output}");
}

pub(crate) fn offloaded_batches_are_accepted(Scene { host, kernel, .. }: Scene) {
    let port = fresh_port();
    let _listener =
        kernel.spawn(&format!("QUIET=1 rdmacm-bench serve {} {port} accept", kernel.ipv4));
    kernel.await_listener(port);
    let bench = |count| {
        let output = host.run(&format!(
            "cepctl bench {}:{port} --window {count} --cycles {count} --no-early-repeats --json",
            kernel.ipv4
        ));
        let report: Value = serde_json::from_str(&output).unwrap();
        assert_eq!([&report["cycles"], &report["failed"]], [count, 0]);
        report
    };
    // Only the segments of one send are numbered like this. Repeats go singly, so if there were
    // none, Linux took every segment.
    let mut sniffer = host.spawn("tcpdump -Z root -nv -c 32 -i br0 udp dst port 4791");
    sniffer.until("listening on");
    assert_eq!(bench(32)["retries"], 0);
    (0..32).for_each(|id| drop(sniffer.until(&format!(", id {id},"))));
    bench(2000);
}

pub(crate) fn cmtime_completes(Scene { host, kernel, .. }: Scene) {
    let port = fresh_port();
    let mut listener =
        host.spawn(&format!("cepctl listen {}:{port} --count 200 --json", host.ipv4));
    listener.until("listening");
    assert!(
        kernel.run(&format!("cmtime -s {} -p {port} -c 200", host.ipv4)).contains("disconnect")
    );
    let output = listener.succeed();
    assert_eq!(
        [r#""established","#, r#""disconnected","#].map(|event| output.matches(event).count()),
        [200, 200]
    );
}

/// Its exit status is 0 even after most failures.
fn assert_dtestcm_completed(output: &str, count: usize) {
    let marks = [&format!("ALL {count} CONNECTED"), "Test Complete"];
    assert!(marks.iter().all(|mark| output.contains(mark)) && !output.contains("ERR"), "{output}");
}

fn dtestcm_is_the_client(Scene { host, kernel, .. }: Scene, via: &str, count: usize) {
    let mut server =
        host.spawn(&format!("udapl-peer {via} {} {} {count}", host.ipv4, host.link_local));
    server.expect("listening");
    let output = kernel.run(&format!("{DAT_CONF} dtestcm -h {} -c {count} -w", host.ipv4));
    assert_dtestcm_completed(&output, count);
    assert_eq!(server.succeed(), format!("completed {count}\n"));
}

pub(crate) fn dtestcm_completes_over_cma(scene: Scene) {
    dtestcm_is_the_client(scene, "udp", 200);
}

pub(crate) fn dtestcm_completes_over_scm(scene @ Scene { host, kernel, .. }: Scene) {
    dtestcm_is_the_client(scene, "socket", 100);

    let mut server = kernel.spawn(&format!("{DAT_CONF} stdbuf -oL dtestcm -P scm -c 100 -w"));
    let client = format!("udapl-peer socket {} {} 100 {}", host.ipv4, host.link_local, kernel.ipv4);
    let mut client = host.spawn(&client);
    let connected = server.until("CONNECTED").0;
    assert_eq!(client.say("disconnect").succeed(), "completed 100\n");
    let output = connected + &server.succeed();
    assert_dtestcm_completed(&output, 100);
}

pub(crate) fn the_socket_cm_moves_data_beside_ib_cm(Scene { kernel, .. }: Scene) {
    let options = format!("--socket -a {} -p {} -v -V", kernel.ipv4, fresh_port());
    let mut server = kernel.spawn(&format!("[ -d /sys/module/ib_cm ] && our-rping -s {options}"));
    server.expect("listening");
    assert_eq!(
        kernel
            .run(&format!("our-rping -c -C 10 {options}"))
            .matches("ping data: rdma-ping-")
            .count(),
        10
    );
    assert_eq!(server.succeed().matches("server ping data: rdma-ping-").count(), 10);
}

/// Packets for a host that does not answer ARP are held against the socket's send buffer.
pub(crate) fn unreachable_peers_delay_no_other(Scene { host, kernel, .. }: Scene) {
    let mut ours = host.spawn(&format!("cep-peer udp {}", host.ipv4));
    ours.expect("ready");
    for (silent_host, qpn) in
        (100..160).flat_map(|silent_host| (0..128).map(move |qpn| (silent_host, qpn)))
    {
        ours.say(&format!("connect 198.51.100.{silent_host} 1 {}", silent_host * 1000 + qpn));
    }
    ours.say(&format!("connect {} 1 1", kernel.ipv4));
    assert_eq!(ours.expect("rejected").get("reason"), "8");
}

pub(crate) fn the_examples_run(Scene { host, .. }: Scene) {
    let mut server = host.spawn("tokio_server 127.0.0.1:7471");
    server.expect("listening");
    assert_eq!(host.run("client 127.0.0.2 127.0.0.1:7471"), "welcome\n");
    server.until(" connected");
    server.until(" disconnected");
    assert_eq!(host.run("custom_stack").matches("Ended(Disconnected)").count(), 2);
}
