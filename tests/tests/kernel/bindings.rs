//! The C library in firmware, and the Python package. `tests/run` builds both into the lab's folder.

use rdma_cep_tests::lab;

use crate::Scene;
use crate::meeting::fresh_port;

const BINDINGS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../bindings");
const BOARD: &str = "203.0.113.2";

fn built(name: &str) -> String {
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

pub(crate) fn the_python_client_reaches_linux(Scene { host, kernel, .. }: Scene) {
    let port = fresh_port();
    let mut server =
        kernel.spawn(&format!("python3 /job/ucma_processes.py welcome {} {port}", kernel.ipv4));
    server.expect("listening");
    let client = format!("{}/bin/python {BINDINGS}/python/examples/client.py", built("venv"));
    assert_eq!(host.run(&format!("{client} {}:{port}", kernel.ipv4)), "welcome\n");
    assert_eq!(server.succeed(), "hello\npassed\n");
}
