//! What `cepctl` knows about other people's connections, as a library.
//!
//! | Module | Job |
//! |---|---|
//! | [`capture`] | Reading packets out of captures and hex dumps |
//! | [`decode`], [`encode`] | From messages to text or JSON, and from that JSON back to packets |
//! | [`explain`] | Sorting packets into connections, and saying how each went |
//! | [`services`] | The private data of NVMe, NFS and others |
//! | [`check`] | Testing another CM against Linux's behaviour |
//! | [`output`] | JSON lines, words and ladder diagrams |
//!
//! ```no_run
//! use rdma_cep_diagnose::explain::{Options, read};
//!
//! let file = std::fs::File::open("a.pcap")?;
//! let (stories, _summaries) = read(vec![file], Options { udp_port: 4791, keeps_repeats: false });
//! for story in stories.iter() {
//!     story.ladder().write_text(&mut std::io::stdout())?;
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
#![allow(missing_debug_implementations, reason = "a capture's stories are too large to print")]

pub mod capture;
pub mod check;
pub mod decode;
pub mod encode;
pub mod explain;
pub mod output;
pub mod services;
