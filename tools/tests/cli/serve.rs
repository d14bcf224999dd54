//! `serve`, `run` and `status`, over UDP. The kernel tests compare them with Linux.

use std::fs::{self, Permissions};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use rustix::process::Signal;
use tempfile::TempDir;

use crate::run::{Background, Ran, cepctl, free_socket, tool};

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/lab/ucma_processes.py");

struct Server {
    process: Background,
    folder: TempDir,
    ip: String,
}

impl Server {
    /// It may have 512 descriptors.
    fn start(options: &str) -> Self {
        let ((ip, port), folder) = (free_socket(), tempfile::tempdir().unwrap());
        let serve = format!("serve {ip} --via udp --udp-port {port} --json {options}");
        let mut command = Command::new("sh");
        command.args([
            "-c",
            &format!("ulimit -n 512; exec \"$0\" {serve}"),
            env!("CARGO_BIN_EXE_cepctl"),
        ]);
        let mut process =
            Background::start(command.env("CEPCTL_SOCKET", folder.path().join("cm.sock")));
        process.expect("serving");
        Self { process, folder, ip }
    }

    fn socket(&self) -> PathBuf {
        self.folder.path().join("cm.sock")
    }

    fn cepctl(&self, args: &str) -> Command {
        let mut command = cepctl(args);
        command.env("CEPCTL_SOCKET", self.socket()).env("XDG_CACHE_HOME", self.folder.path());
        command
    }

    /// `None` if there is no Python.
    fn script(&self, case: &str) -> Option<Command> {
        tool("python3", ["--version"])?;
        let mut command = self.cepctl("run -- python3 -B");
        command.args([SCRIPT, case, &self.ip]);
        Some(command)
    }

    /// A program that waits for the server to go.
    fn waiting_program(&self, case: &str) -> Option<Child> {
        let mut child = self.script(case)?.stdout(Stdio::piped()).spawn().unwrap();
        let mut line = String::new();
        BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        assert_eq!(line, "ready\n");
        Some(child)
    }
}

fn passes(cases: &[&str]) {
    let server = Server::start("");
    for case in cases {
        let Some(mut script) = server.script(case) else { return };
        let ran = Ran::of(&mut script);
        assert_eq!(ran.stdout, "passed\n", "{case}: {}", ran.stderr);
    }
}

#[test]
fn threads_forks_and_duplicates_share_a_channel_and_a_greedy_client_meets_its_limits() {
    passes(&["sharing", "relisten", "long_closed", "closing", "limits", "deaf"]);
}

#[test]
fn unread_events_go_with_their_id_and_the_others_keep_their_order() {
    passes(&["unread"]);
}

#[test]
fn a_dead_servers_unread_events_give_way_to_the_removal() {
    let server = Server::start("");
    let Some(program) = server.waiting_program("leftovers") else { return };
    server.process.signal(Signal::KILL);
    assert_eq!(program.wait_with_output().unwrap().stdout, b"passed\n");
}

#[test]
fn a_server_that_ends_removes_the_device_from_under_its_programs() {
    for signal in [Signal::KILL, Signal::TERM] {
        let mut server = Server::start("");
        let Some(program) = server.waiting_program("removal") else { return };
        server.process.signal(signal);
        assert_eq!(program.wait_with_output().unwrap().stdout, b"passed\n");
        if signal == Signal::TERM {
            let last = server.process.lines.take().unwrap().last().unwrap().unwrap();
            assert!(
                last.contains(r#""event":"counters""#) && !last.contains(r#""tx.dreq":0"#),
                "{last}"
            );
            assert!(server.process.child.wait().unwrap().success() && !server.socket().exists());
        }
    }
}

#[test]
fn status_lists_each_id_with_its_process() {
    let server = Server::start("");
    let Some(mut program) = server.waiting_program("removal") else { return };
    let rows = Ran::of(&mut server.cepctl("status --json")).json();
    let states: Vec<_> = rows.iter().map(|row| row["state"].as_str().unwrap()).collect();
    assert_eq!(states, ["listening", "established", "established"]);
    assert_eq!((&rows[1]["peer"], &rows[1]["remote_qpn"]), (&rows[0]["local"], &75.into()));
    assert!(rows.iter().all(|row| row["pid"] == program.id() && row["process"].is_string()));
    let table = Ran::of(&mut server.cepctl("status")).stdout;
    assert!(table.starts_with("STATE") && table.lines().count() == 4, "{table}");
    drop(server);
    program.wait().unwrap();
}

#[test]
fn run_ends_as_its_program_does() {
    let server = Server::start("");
    let end = |script| server.cepctl("run -- sh -c").arg(script).status().unwrap();
    assert_eq!((end("exit 7").code(), end("kill -TERM $$").signal()), (Some(7), Some(15)));
}

#[test]
fn what_cannot_be_run_says_why() {
    let server = Server::start("");
    Ran::of(&mut server.cepctl("run -- no-such-program")).complains(127, "no such program");
    Ran::of(server.cepctl("run --socket /nowhere/cm.sock -- true").env_remove("CEPCTL_SOCKET"))
        .complains(1, "start one with `cepctl serve");

    let [source, program] = ["main.c", "program"].map(|name| server.folder.path().join(name));
    fs::write(&source, "int main(void) { return 0; }").unwrap();
    let paths = [source.to_str().unwrap(), "-o", program.to_str().unwrap()];
    if tool("cc", ["-static"].iter().chain(&paths)).is_some() {
        Ran::of(server.cepctl("run").arg(&program)).complains(126, "statically linked");
    }
    // Only root can give a file away.
    if tool("cc", paths).is_some() && std::os::unix::fs::chown(&program, Some(65534), None).is_ok()
    {
        fs::set_permissions(&program, Permissions::from_mode(0o4755)).unwrap();
        Ran::of(server.cepctl("run").arg(&program)).complains(126, "setuid");
    }
}

#[test]
fn a_server_with_no_peer_waits_for_none_when_it_stops() {
    let (mut server, began) = (Server::start(""), std::time::Instant::now());
    server.process.signal(Signal::TERM);
    assert!(server.process.child.wait().unwrap().success());
    assert!(began.elapsed().as_secs() < 6, "it waited out its whole limit");
}

#[test]
fn the_socket_is_private_unless_it_is_opened_up_and_has_one_server() {
    for (options, mode) in [("", 0o600), ("--socket-mode 666", 0o666)] {
        let mut server = Server::start(options);
        assert_eq!(fs::metadata(server.socket()).unwrap().permissions().mode() & 0o777, mode);
        let (ip, port) = free_socket();
        let mut second = server.cepctl(&format!("serve {ip} --via udp --udp-port {port} --json"));
        Ran::of(&mut second).complains(1, "a server is already at");
        server.process.child.kill().and_then(|()| server.process.child.wait()).unwrap();
        Background::start(&mut second).expect("serving");
    }
}
