//! The rate of cycles through each interface, against that of `Driver`.

use rdma_cep_tests::cycles::Cycles;
use rdma_cep_tests::lab::Host;

use crate::figures::{Figures, bench_rate, printed_rate};
use crate::load::{Load, Rerun, WIDE};
use crate::table::{Column, grouped, print_head, print_row, two_digits};

const HOST_ROUNDS: usize = 5;
const GUEST_ROUNDS: usize = 3;
const IDLE: usize = 100_000;
const COLUMNS: [&str; 3] = ["One at a time", "1,000 at a time", "The same beside 100,000 idle"];
const BENCH: &str = "cepctl bench --json --window $WINDOW --cycles $CYCLES --idle $IDLE";
/// About how long a row is timed in one round.
const SECONDS: f64 = 0.2;
/// A new `Driver` first has to grow its tables, so a run as short as that would understate its rate.
const DRIVER_SECONDS: f64 = 0.8;

struct Row<'a> {
    name: &'static str,
    load: Box<dyn Load + 'a>,
    seconds: f64,
    /// What its last cell says in place of a figure.
    excuse: Option<String>,
}

impl<'a> Row<'a> {
    fn new(name: &'static str, load: impl Load + 'a) -> Self {
        Self { name, load: Box::new(load), seconds: SECONDS, excuse: None }
    }

    fn driver(name: &'static str, machine: &'a Host, command: String) -> Self {
        Self {
            seconds: DRIVER_SECONDS,
            ..Self::new(name, Rerun::new(machine, command, bench_rate))
        }
    }

    fn limited_by(self, limit: &str) -> Self {
        Self { excuse: Some(format!("None: {limit}")), ..self }
    }
}

/// Runs `script` on one core, and in a network of its own. It must have no single quote.
fn alone(script: &str) -> String {
    format!(
        "ulimit -n $(ulimit -Hn); exec taskset -c 0 unshare --net sh -ec 'ip link set lo up; {script}'"
    )
}

fn on_the_host(host: &Host) -> Vec<Row<'_>> {
    let staying = |name, script: &str| Row::new(name, host.spawn(&alone(script)));
    let python =
        |form| format!("python -B \"{}/benches/cycles.py\" {form}", env!("CARGO_MANIFEST_DIR"));
    let listen = |flags| {
        format!(
            "cepctl listen 127.0.0.1:1 {flags} >/dev/null & \
             until ss -lun | grep -q :4791; do sleep 0.1; done; loads tasks client"
        )
    };
    let ethernet = "ip link add card1 up type veth peer name card2; ip link set card2 up; \
                    loads tasks ethernet";
    let socket = alone(&format!("{BENCH} --via socket"));
    let librdmacm = alone(
        "cepctl run --soft -- sh -c \"QUIET=1 rdmacm-bench serve 127.0.0.1 7471 accept & \
         until cepctl status | grep -q listening; do sleep 0.01; done; \
         rdmacm-bench connect 127.0.0.1 7471 $CYCLES $WINDOW && kill \\$!\"",
    );
    vec![
        Row::driver("`Driver`", host, alone(BENCH)),
        staying("`Endpoint` on tokio", "loads tasks udp"),
        staying("`Endpoint`, blocking", "loads threads 1"),
        Row::new("`Manager`, in memory", Cycles::default()),
        staying("C", "c-cycles"),
        staying("Python's `Manager`, in memory", &python("manager")),
        staying("Python's `Endpoint`, blocking", &python("threads")),
        staying("Python's `aio.Endpoint`", &python("asyncio")),
        Row::new("The socket CM", Rerun::new(host, socket, bench_rate))
            .limited_by("two addresses have 28,232 TCP ports"),
        staying("Ethernet", ethernet),
        staying("`cepctl listen`", &listen("")),
        staying("`cepctl listen --exec true`", &listen("--exec true")),
        Row::new("librdmacm under `cepctl run`", Rerun::new(host, librdmacm, printed_rate))
            .limited_by("a user has 65,536 IDs"),
    ]
}

fn in_the_guest(guest: &Host) -> Vec<Row<'_>> {
    guest.set_kernel_cm(false);
    let umad = guest.spawn(&format!("exec loads tasks umad {}", guest.ipv4));
    vec![
        Row::driver("In the guest, `Driver`", guest, BENCH.into()),
        Row::new("In the guest, umad", umad),
    ]
}

/// The rows of one machine. The first is its `Driver`.
struct Group<'a> {
    rows: Vec<Row<'a>>,
    rounds: usize,
    columns: Vec<Figures>,
}

impl<'a> Group<'a> {
    fn new(rows: Vec<Row<'a>>, rounds: usize) -> Self {
        Self { rows, rounds, columns: Vec::new() }
    }

    fn with_idle(&mut self) -> impl Iterator<Item = &mut Row<'a>> {
        self.rows.iter_mut().filter(|row| row.excuse.is_none())
    }

    /// Excuses each row that would take over `patience` seconds to open the idle connections.
    fn excuse_the_slow(&mut self, patience: f64) {
        for row in &mut self.rows {
            let rate =
                self.columns.iter().map(|column| column.median(row.name)).fold(0.0, f64::max);
            // A connect is three of a cycle's five messages.
            let seconds = 0.6 * IDLE as f64 / rate;
            if seconds > patience {
                row.excuse
                    .get_or_insert(format!("Left out: they take about {seconds:.0} s to open"));
            }
        }
    }

    fn print(&self) {
        let driver = self.rows[0].name;
        for row in &self.rows {
            let cell = |figures: &Figures| match &row.excuse {
                Some(excuse) if !figures.0.contains_key(row.name) => excuse.clone(),
                _ => {
                    let ratio = two_digits(figures.ratio(row.name, driver));
                    format!("{ratio} ({})", grouped(figures.median(row.name)))
                }
            };
            print_row([row.name.into()].into_iter().chain(self.columns.iter().map(cell)));
        }
    }
}

/// Times the rows in turn, round after round. Each run is sized by the rate of that row's last one.
fn measure<'a, 'b: 'a>(
    rows: impl Iterator<Item = &'a mut Row<'b>>,
    rounds: usize,
    window: usize,
) -> Figures {
    let warm_up = |row: &'a mut Row<'b>| (row.load.rate(window, 100_usize.div_ceil(window)), row);
    let (mut rows, mut figures) = (rows.map(warm_up).collect::<Vec<_>>(), Figures::default());
    for _ in 0..rounds {
        for (rate, row) in &mut rows {
            *rate = row.load.rate(window, (*rate * row.seconds / window as f64).ceil() as usize);
            figures.add(row.name, *rate);
        }
    }
    figures
}

/// A row is timed beside idle connections only if it can open them in about `patience` seconds.
pub(crate) fn compare(host: &Host, guest: &Host, patience: f64) {
    let mut groups =
        [Group::new(on_the_host(host), HOST_ROUNDS), Group::new(in_the_guest(guest), GUEST_ROUNDS)];
    for group in &mut groups {
        for window in [1, WIDE] {
            group.columns.push(measure(group.rows.iter_mut(), group.rounds, window));
        }
        group.excuse_the_slow(patience);
    }
    // Some loads take minutes to open their idle connections, so they all do that at once.
    for row in groups.iter_mut().flat_map(Group::with_idle) {
        row.load.begin_holding(IDLE);
    }
    for row in groups.iter_mut().flat_map(Group::with_idle) {
        row.load.await_holding();
    }
    for group in &mut groups {
        let rounds = group.rounds;
        let figures = measure(group.with_idle(), rounds, WIDE);
        group.columns.push(figures);
    }
    let title = Column::Words("Ratio to `Driver` (cycles a second)");
    print_head([title].into_iter().chain(COLUMNS.map(Column::Numbers)));
    groups.iter().for_each(Group::print);
}
