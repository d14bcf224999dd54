//! A command that runs on a machine in the lab.

use std::io::{BufRead, BufReader, Write};
use std::net::{Shutdown, TcpStream};

use super::PATIENCE;

/// The agent's last line, before the exit status.
const EXIT: &str = "lab-exit ";

/// Its input and its output, which includes standard error.
#[derive(Debug)]
pub struct Process {
    stream: BufReader<TcpStream>,
    /// Both directions, for a failure to show.
    transcript: String,
}

/// A line of the form `word key=value key=value`.
#[derive(Debug, Clone)]
pub struct Line(pub String);

impl Line {
    /// The value of `key`.
    #[track_caller]
    pub fn get(&self, key: &str) -> &str {
        let value = self.0.split(' ').find_map(|word| word.strip_prefix(key)?.strip_prefix('='));
        value.unwrap_or_else(|| panic!("no {key} in {:?}", self.0))
    }

    /// Its first word.
    pub fn word(&self) -> &str {
        self.0.split(' ').next().unwrap_or_default()
    }
}

impl Process {
    pub(super) fn new(stream: TcpStream, host: &str, command: &str) -> Self {
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.set_nodelay(true).unwrap();
        let mut process =
            Self { stream: BufReader::new(stream), transcript: format!("on {host}:\n") };
        process.say(command);
        process
    }

    /// Writes a line to its input.
    pub fn say(&mut self, line: &str) -> &mut Self {
        self.transcript += &format!("> {line}\n");
        self.stream.get_mut().write_all(format!("{line}\n").as_bytes()).unwrap();
        self
    }

    /// The next line of its output.
    #[track_caller]
    pub fn line(&mut self) -> Line {
        let mut bytes = Vec::new();
        let read = self.stream.read_until(b'\n', &mut bytes);
        assert!(matches!(read, Ok(1..)), "no more output ({read:?}) {}", self.transcript);
        let line = String::from_utf8_lossy(&bytes);
        // A long line is cut, so that a failure's last words are not buried.
        self.transcript += &format!("{:.300}\n", line.trim_end());
        Line(line.trim_end().into())
    }

    /// The next line, which must begin with `word`.
    #[track_caller]
    pub fn expect(&mut self, word: &str) -> Line {
        let line = self.line();
        assert!(line.word() == word, "expected {word} {}", self.transcript);
        line
    }

    /// Reads on until a line holds `text`.
    #[track_caller]
    pub fn until(&mut self, text: &str) -> Line {
        loop {
            let line = self.line();
            if line.0.contains(text) {
                return line;
            }
        }
    }

    /// Waits for it to exit, and gives its status and the rest of its output.
    #[track_caller]
    pub fn finish(&mut self) -> (i32, String) {
        let mut output = String::new();
        loop {
            let Line(line) = self.line();
            match line.split_once(EXIT) {
                Some((rest, status)) => return (status.parse().unwrap(), output + rest),
                None => output += &(line + "\n"),
            }
        }
    }

    /// As [`finish`](Self::finish), for a command that must succeed.
    #[track_caller]
    pub fn succeed(&mut self) -> String {
        let (status, output) = self.finish();
        assert!(status == 0, "it failed {}", self.transcript);
        output
    }

    /// The same, but for a race in the stock rping. As it exits, it may close the channel that its
    /// own thread is about to read, and then fails although all went well.
    #[track_caller]
    pub fn succeed_as_stock(&mut self) -> String {
        let (status, output) = self.finish();
        let has_only_raced = output.contains("rdma_get_cm_event: Bad file descriptor")
            && !["error", "failed", "mismatch"].iter().any(|word| output.contains(word));
        assert!(status == 0 || has_only_raced, "it failed {}", self.transcript);
        output
    }
}

impl Drop for Process {
    /// Has the agent kill it, and waits until it is gone and its ports are free.
    fn drop(&mut self) {
        let _ = self.stream.get_ref().shutdown(Shutdown::Write);
        let _ = std::io::copy(&mut self.stream, &mut std::io::sink());
    }
}
