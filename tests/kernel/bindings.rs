//! The C library in firmware, and the Python package. `tests/run` builds both into the lab's folder.

use rdma_cep_tests::lab;

use crate::Scene;
use crate::meeting::fresh_port;

pub(crate) const BINDINGS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../bindings");
const BOARD: &str = "203.0.113.2";

pub(crate) fn built(name: &str) -> String {
    lab::cache().expect("skipped cases do not run").join(name).display().to_string()
}

pub(crate) fn firmware_connects_and_accepts(Scene { host, kernel, .. }: Scene) {
    host.run("echo 1 >/proc/sys/net/ipv4/ip_forward");
    kernel.run(&format!("ip route replace {BOARD} via {}", host.ipv4));
    let script = "python3 /job/ucma_processes.py";
    let mut server = kernel.spawn(&format!("{script} welcome {} 7471", kernel.ipv4));
    server.expect("listening");
    let run =
        format!("FIRMWARE={} {BINDINGS}/c/firmware/run {}", built("firmware.elf"), kernel.ipv4);
    let mut board = host.spawn(&run);
    assert_eq!(board.line().0, "reply from QP 18: welcome");
    assert_eq!(server.succeed(), "from firmware\npassed\n");

    board.expect("listening");
    assert_eq!(kernel.run(&format!("{script} greet {BOARD} 7471")), "from firmware\npassed\n");
    assert_eq!(board.line().0, "request from QP 19: hello");
    let footprint = board.until("flash").0;
    let bytes: Vec<u32> = footprint.split(' ').filter_map(|word| word.parse().ok()).collect();
    assert!(bytes[0] <= 64 << 10 && bytes[1] <= 16 << 10, "{footprint}");
    board.succeed();
    host.run("echo 0 >/proc/sys/net/ipv4/ip_forward");
}

pub(crate) fn firmware_on_lwip_connects_and_accepts_also_after_a_reboot(
    Scene { host, kernel, .. }: Scene,
) {
    let (board, mut clients) = ("198.51.100.201", Vec::new());
    host.run("ip tuntap add lwip0 mode tap && ip link set lwip0 master br0 up");
    for boot in 1..=2 {
        let mut server =
            kernel.spawn(&format!("python3 /job/ucma_ladder.py server {} 7471 hold", kernel.ipv4));
        server.expect("listening");
        let mut firmware = host.spawn(&format!(
            "echo pid=$$; exec {} lwip0 {board} {} {boot}",
            built("lwip"),
            kernel.ipv4
        ));
        let pid = firmware.line().get("pid").to_owned();
        // Linux still has the connection that the board accepted before it lost its power.
        if boot == 2 {
            assert_eq!(firmware.line().0, "ended with outcome 3 and reason 10");
        }
        firmware.until("connected");
        assert!(server.succeed().ends_with("established(0) disconnected(0)\n"));
        clients.push(
            kernel.spawn(&format!("exec python3 /job/ucma_ladder.py client {board} 7471 hold")),
        );
        firmware.until("accepted");
        host.run(&format!("kill -9 {pid}"));
        firmware.finish();
    }
    assert!(clients[0].succeed().ends_with("disconnected(0)\n"));
    host.run("ip link delete lwip0");
}

pub(crate) fn the_python_client_reaches_linux(Scene { host, kernel, .. }: Scene) {
    let port = fresh_port();
    let mut server =
        kernel.spawn(&format!("python3 /job/ucma_processes.py welcome {} {port}", kernel.ipv4));
    server.expect("listening");
    let client = format!("{}/bin/python {BINDINGS}/python/examples/client.py", built("venv"));
    assert_eq!(host.run(&format!("{client} {}:{port}", kernel.ipv4)), "welcome\n");
    assert_eq!(server.succeed(), "hello\npassed\n");
}
