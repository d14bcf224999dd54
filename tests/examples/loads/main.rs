//! Loads for `tests/compare`, written as a user would write them. Each prints its figures on one line.
//!
//! | Arguments | Figures |
//! |---|---|
//! | `threads ACCEPTORS` | Those of its [orders](orders), with at least that many threads that accept |
//! | `tasks udp`, `tasks ethernet`, `tasks umad IP` | Those of its orders |
//! | `tasks client` | The same, with the listener in another process |
//! | `latency STORM` | The median and 99th percentile of a connect in µs, beside that many other cycles at a time |
//! | `hold N` | Resident bytes for each connection and side; CPU µs in an idle second; the bytes again, after the close |
//! | `fill N PID` | The bytes that process `PID`, which listens, takes for each connection; the bytes again, after the close |
//! | `serve` | None: it is a `Driver` that accepts for ever |

mod driver;
mod ends;
mod memory;
mod orders;
mod tasks;
mod threads;

use std::time::{Duration, Instant};
use std::{process, thread};

use rdma_cep::Endpoint;

use self::tasks::Tasks;
use self::threads::Threads;

/// Ends the process, with whatever threads and tasks are still at work.
fn report(figures: &[f64]) -> ! {
    println!("{}", figures.iter().map(f64::to_string).collect::<Vec<_>>().join(" "));
    process::exit(0)
}

fn latency(storm: usize) -> ! {
    let tasks = Tasks::open(&["udp"]);
    thread::spawn(move || tasks.run_for_ever(storm));
    let (client, start) = (Endpoint::open(ends::udp(3)).unwrap(), Instant::now());
    let mut times = Vec::new();
    while start.elapsed() < Duration::from_secs(2) {
        times.push(threads::time_one_cycle(&client));
    }
    times.sort();
    report(&[50, 99].map(|percent| times[times.len() * percent / 100].as_secs_f64() * 1e6))
}

fn main() {
    let args: Vec<_> = std::env::args().skip(1).collect();
    let number = |text: &str| text.parse().unwrap();
    match args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["threads", acceptors] => orders::obey(Threads::open(number(acceptors))),
        ["tasks", ref via @ ..] => orders::obey(Tasks::open(via)),
        ["latency", storm] => latency(number(storm)),
        ["hold", count] => report(&memory::hold(number(count))),
        ["fill", count, listener] => report(&memory::fill(number(count), listener)),
        ["serve"] => driver::serve(),
        _ => panic!("there is no load {args:?}"),
    }
}
