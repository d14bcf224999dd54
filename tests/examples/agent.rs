//! Runs the lab's commands on one of its machines: `agent IP`.
//!
//! A connection's first line is a shell command, and the rest is its input. Closing the connection
//! kills the command. It trusts whoever connects, so it is only for the lab's own namespace.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::thread;

use rustix::process::{Pid, Signal, kill_process_group};

fn main() -> io::Result<()> {
    let ip = std::env::args().nth(1).ok_or(io::Error::other("usage: agent IP"))?;
    for stream in TcpListener::bind((ip, 2222))?.incoming() {
        let stream = stream?;
        thread::spawn(|| serve(stream));
    }
    Ok(())
}

fn serve(mut stream: TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let (mut input, mut command) = (BufReader::new(stream.try_clone()?), String::new());
    input.read_line(&mut command)?;
    let output = || stream.try_clone().map(OwnedFd::from);
    let mut shell = Command::new("bash");
    let mut child = shell
        .args(["-c", &command])
        .process_group(0)
        .stdin(Stdio::piped())
        .stdout(output()?)
        .stderr(output()?)
        .spawn()?;
    drop(shell);
    let (group, mut stdin) = (Pid::from_child(&child), child.stdin.take().expect("it is piped"));
    thread::spawn(move || {
        for line in input.lines().map_while(Result::ok) {
            let _ = writeln!(stdin, "{line}");
        }
        kill_process_group(group, Signal::KILL)
    });
    let status = child.wait()?;
    writeln!(stream, "lab-exit {}", status.code().unwrap_or(-1))?;
    stream.shutdown(Shutdown::Both)
}
