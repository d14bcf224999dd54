//! What idle connections cost, and what is left of that once they have closed.

use std::time::Duration;
use std::{fs, process, thread};

use rdma_cep::Endpoint;
use rdma_cep_tests::resident_bytes;

use crate::ends::{BATCH, connect_a_batch, listener_address, open_idle, udp};

const SECOND: Duration = Duration::from_secs(1);

/// The CPU time of the endpoints' threads, in µs.
fn background_cpu() -> f64 {
    let threads = fs::read_dir("/proc/self/task").unwrap().map(|task| task.unwrap().path());
    let nanos = threads.filter(|task| !task.ends_with(process::id().to_string())).map(|task| {
        let stat = fs::read_to_string(task.join("schedstat")).unwrap();
        stat.split(' ').next().unwrap().parse::<f64>().unwrap()
    });
    nanos.sum::<f64>() / 1000.0
}

pub(crate) fn hold(count: usize) -> [f64; 3] {
    let (server, client) = (Endpoint::open(udp(1)).unwrap(), Endpoint::open(udp(2)).unwrap());
    let listener = server.listen(listener_address()).unwrap();
    let before = resident_bytes("self");
    let bytes_each = || (resident_bytes("self") - before) / (2 * count) as f64;
    let held = open_idle(&client, &listener, count);
    // The workers wake once more, for the timers that the handshakes began.
    thread::sleep(6 * SECOND);
    let (holding, cpu) = (bytes_each(), background_cpu());
    thread::sleep(SECOND);
    let idle = background_cpu() - cpu;
    drop(held);
    // Timewait passes, and then the delay before the tables shrink.
    thread::sleep(20 * SECOND);
    [holding, idle, bytes_each()]
}

pub(crate) fn fill(count: usize, listener: &str) -> [f64; 2] {
    let (client, before) = (Endpoint::open(udp(2)).unwrap(), resident_bytes(listener));
    let batches = (0..count / BATCH).flat_map(|_| connect_a_batch(&client, listener_address()));
    let held: Vec<_> = batches.map(|wait| wait.wait().unwrap()).collect();
    let bytes_each = || (resident_bytes(listener) - before) / count as f64;
    let holding = bytes_each();
    drop(held);
    thread::sleep(20 * SECOND);
    [holding, bytes_each()]
}
