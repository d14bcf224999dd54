//! Running `cepctl` and the tools that it is compared with.

use std::ffi::OsStr;
use std::io::{BufRead, BufReader, Lines, Write};
use std::net::UdpSocket;
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::atomic::{AtomicU8, Ordering};

use serde_json::Value;

pub(crate) fn own_capture() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/data/linux-6.1-to-6.12.pcap")
}

/// A capture of Linux's services, or of a first SEND. `tests/data/README.md` describes them.
pub(crate) fn service_capture(name: &str) -> PathBuf {
    own_capture().with_file_name(format!("services/{name}.pcap"))
}

/// Goes past the test harness, which would hide it.
fn say_skipped(why: &str) {
    let test = std::thread::current().name().unwrap_or_default().to_owned();
    std::io::stderr().write_all(format!("skipped: {test} {why}\n").as_bytes()).unwrap();
}

/// One of other people's captures, which are not part of the project.
pub(crate) fn foreign_capture(name: &str) -> Option<PathBuf> {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../shared/captures").join(name);
    path.exists().then_some(path).or_else(|| {
        say_skipped(&format!("has no {name}"));
        None
    })
}

/// The output of another program, or `None` if it is not installed. `tests/run` installs them all.
pub(crate) fn tool(program: &str, args: impl IntoIterator<Item: AsRef<OsStr>>) -> Option<Vec<u8>> {
    let Ok(output) = Command::new(program).args(args).output() else {
        assert!(std::env::var_os("RDMA_CEP_LAB").is_none(), "{program} is missing");
        say_skipped(&format!("needs {program}"));
        return None;
    };
    assert!(output.status.success(), "{program}: {}", String::from_utf8_lossy(&output.stderr));
    Some(output.stdout)
}

pub(crate) fn cepctl(args: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_cepctl"));
    command.args(args.split_whitespace());
    command
}

#[derive(Debug)]
pub(crate) struct Ran {
    pub(crate) status: i32,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

impl Ran {
    pub(crate) fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Self { status: output.status.code().unwrap(), stdout, stderr }
    }

    pub(crate) fn lines(&self) -> Vec<Value> {
        self.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// It must have succeeded with nothing to complain of.
    #[track_caller]
    pub(crate) fn json(&self) -> Vec<Value> {
        assert_eq!((self.status, self.stderr.as_str()), (0, ""));
        self.lines()
    }

    /// It must have ended with `status`, and one line that holds `words`.
    #[track_caller]
    pub(crate) fn complains(&self, status: i32, words: &str) {
        assert!(
            self.status == status
                && self.stderr.contains(words)
                && self.stderr.lines().count() == 1,
            "{words}: {self:?}"
        );
    }
}

pub(crate) fn run(args: &str) -> Ran {
    Ran::of(&mut cepctl(args))
}

/// Runs `args` on a file that holds `bytes`. Its name says nothing of what they are.
pub(crate) fn run_on(args: &str, bytes: &[u8]) -> Ran {
    let mut file = tempfile::Builder::new().prefix("my capture ").tempfile().unwrap();
    file.write_all(bytes).unwrap();
    Ran::of(cepctl(args).arg(file.path()))
}

/// A loopback address that no other test has, and a UDP port that is free on it.
pub(crate) fn free_socket() -> (String, u16) {
    static NEXT: AtomicU8 = AtomicU8::new(1);
    let ip = format!("127.0.1.{}", NEXT.fetch_add(1, Ordering::Relaxed));
    let port = UdpSocket::bind((ip.as_str(), 0)).unwrap().local_addr().unwrap().port();
    (ip, port)
}

/// A `cepctl` that prints JSON in the background, and is killed when dropped.
pub(crate) struct Background {
    pub(crate) child: Child,
    pub(crate) lines: Option<Lines<BufReader<ChildStdout>>>,
}

impl Background {
    pub(crate) fn start(command: &mut Command) -> Self {
        let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
        Self { lines: Some(BufReader::new(child.stdout.take().unwrap()).lines()), child }
    }

    #[track_caller]
    pub(crate) fn expect(&mut self, event: &str) -> Value {
        let line: Value =
            serde_json::from_str(&self.lines.as_mut().unwrap().next().expect(event).unwrap())
                .unwrap();
        assert_eq!(line["event"], event, "{line}");
        line
    }

    pub(crate) fn signal(&self, signal: rustix::process::Signal) {
        rustix::process::kill_process(rustix::process::Pid::from_child(&self.child), signal)
            .unwrap();
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

/// Starts a listener on UDP, and gives it with the arguments that reach it.
pub(crate) fn listener(options: &str) -> (Background, String) {
    // It would otherwise inherit what the tests ignore, as they do under `nohup`.
    listener_with_signals("--default-signal", options)
}

/// The same, where `signals` is a flag of `env`.
pub(crate) fn listener_with_signals(signals: &str, options: &str) -> (Background, String) {
    let (ip, port) = free_socket();
    let address = format!("{ip}:7471 --udp-port {port}");
    let listen = cepctl(&format!("listen {address} --json {options}"));
    let mut listener = Background::start(
        Command::new("env").arg(signals).arg(listen.get_program()).args(listen.get_args()),
    );
    listener.expect("listening");
    (listener, address)
}
