//! One JSON object a line, written as it is built: `decode` prints millions of them.

use std::fmt::Display;
use std::io::{self, Write};

use rdma_cep::mad::Value;

/// An object that is being written.
#[derive(Debug)]
pub struct Object(Vec<u8>);

impl Default for Object {
    fn default() -> Self {
        Self::new()
    }
}

impl Object {
    /// An object with no keys.
    pub fn new() -> Self {
        let mut bytes = Vec::with_capacity(1536);
        bytes.push(b'{');
        Self(bytes)
    }

    fn key(&mut self, parts: &[&str]) -> &mut Vec<u8> {
        self.0.extend_from_slice(if self.0.len() > 1 { b",\"" } else { b"\"" });
        parts.iter().for_each(|part| self.0.extend_from_slice(part.as_bytes()));
        self.0.extend_from_slice(b"\":");
        &mut self.0
    }

    /// Adds any JSON value. Keys are written as they are, without escapes.
    pub fn value(&mut self, key: &str, value: impl Into<serde_json::Value>) -> &mut Self {
        serde_json::to_writer(self.key(&[key]), &value.into()).expect("a Vec takes any write");
        self
    }

    /// Adds a string.
    pub fn text(&mut self, key: &str, value: impl Display) -> &mut Self {
        self.shown(&[key], value)
    }

    fn shown(&mut self, key: &[&str], value: impl Display) -> &mut Self {
        serde_json::to_writer(self.key(key), &format_args!("{value}"))
            .expect("a Vec takes any write");
        self
    }

    /// A field of a message. A path's fields are flattened, as in `primary_path_local_gid`, and a
    /// code's name is beside its number, as in `reason_name`.
    pub fn field(&mut self, name: &str, value: Value<'_>) -> &mut Self {
        self.nested(["", "", name], value)
    }

    fn nested(&mut self, key: [&str; 3], value: Value<'_>) -> &mut Self {
        match value {
            Value::Absent => {}
            Value::Number(number) | Value::Id(number) | Value::Code(number, _) => {
                self.key(&key).extend_from_slice(itoa::Buffer::new().format(number).as_bytes());
                if let Value::Code(_, Some(name)) = value {
                    self.shown(&[key[2], "_name"], name);
                }
            }
            Value::Bytes(bytes) => {
                let line = self.key(&key);
                let start = line.len() + 1;
                line.resize(start + bytes.len() * 2 + 1, b'"');
                const_hex::encode_to_slice(bytes, &mut line[start..][..bytes.len() * 2])
                    .expect("it has the length");
            }
            Value::Path(path) => path.for_each_field(|name, value| {
                self.nested([key[2], "_", name], value);
            }),
            // 64-bit IDs too are strings, since many readers of JSON would round them.
            other => return self.shown(&key, other),
        }
        self
    }

    /// Closes the object, and writes it as a line.
    pub fn write(&mut self, output: &mut impl Write) -> io::Result<()> {
        self.0.extend_from_slice(b"}\n");
        output.write_all(&self.0)
    }

    /// Closes the object, and gives it as a line.
    pub fn into_line(mut self) -> Vec<u8> {
        self.0.extend_from_slice(b"}\n");
        self.0.shrink_to_fit();
        self.0
    }

    /// Writes to standard output, which flushes at each line.
    pub fn print(&mut self) -> io::Result<()> {
        self.write(&mut io::stdout())
    }
}
