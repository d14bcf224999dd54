//! Connects from one address to another, and prints the reply's private data.
//!
//! `cargo run -p rdma-cep --example client -- 127.0.0.2 127.0.0.1:7471`

use rdma_cep::{ConnectParams, Endpoint, Qpn, transport::Udp};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arg = |n| std::env::args().nth(n).ok_or("usage: client LOCAL_IP PEER_IP:PORT");
    let endpoint = Endpoint::open(Udp::bind(arg(1)?.parse()?)?)?;
    let params = ConnectParams::new(Qpn::new(17)?).pdata(b"hello");
    let connection = endpoint.connect(arg(2)?.parse()?, &params).wait()?;
    println!("{}", connection.pdata().data().escape_ascii().to_string().trim_end_matches(r"\x00"));
    Ok(())
}
